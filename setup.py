"""Builds slotmap._C with CMake and Ninja. The build needs neither torch nor a GPU."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

DEFAULT_ARCHITECTURES = "8.0 9.0 10.0 12.0"
TEGRA_ARCHITECTURES = "8.7 11.0"  # Orin and Thor, which only an Arm host can have
# torch's names, each with enough code to serve the GPUs of that name.
NAMED_ARCHITECTURES = {
    "Kepler": "3.5",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0",
    "Volta": "7.0",
    "Volta+Tegra": "7.2",
    "Turing": "7.5",
    "Ampere": "8.0",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9",
    "Hopper": "9.0",
    "Blackwell": "10.0 12.0",
    "Blackwell+Tegra": "11.0",
    "Common": DEFAULT_ARCHITECTURES,
    "All": f"{DEFAULT_ARCHITECTURES} {TEGRA_ARCHITECTURES}",
}
THOR = {101, 110}  # its number before CUDA 13, and since
# The oldest target that takes each. Of several for one target, the first runs on the most GPUs.
SUFFIXES = {"": 80, "f": 100, "a": 90}


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def local_gpus() -> str:
    try:
        return output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(
            f"TORCH_CUDA_ARCH_LIST asks for this machine's GPUs, and nvidia-smi failed: {error}"
        )


def parse_architectures(listed: str) -> Iterator[tuple[int, str]]:
    """Yields each entry as a number and a suffix, such as (100, "f"). No PTX is ever built."""
    for entry in re.findall(r"[^\s;,]+", listed):
        name = entry.removesuffix("+PTX")
        if name in ("native", "Auto"):
            yield from parse_architectures(local_gpus())
        elif name in NAMED_ARCHITECTURES:
            yield from parse_architectures(NAMED_ARCHITECTURES[name])
        elif match := re.fullmatch(r"(\d+)\.(\d)([af]?)(\(\d+\.\d\))?", name):
            yield int(match[1] + match[2]), match[3]
        else:
            sys.exit(f"TORCH_CUDA_ARCH_LIST must hold entries such as 9.0 or Hopper, got {entry!r}")


def architectures(listed: str, known: set[int], platform: str) -> list[str]:
    """The machine code to build, as "80" or "100f", with an nvcc that has the `known` targets."""
    if not listed.strip():
        listed = "All" if platform.endswith("aarch64") else "Common"
    chosen: dict[int, set[str]] = {}
    for number, suffix in parse_architectures(listed):
        entry = f"{number / 10}{suffix}"
        if number < 80:  # containers set this variable for torch, which serves older GPUs too
            print(f"slotmap needs compute capability 8.0: leaving out {entry}", file=sys.stderr)
            continue
        if number in THOR:
            number = min(THOR & known, default=number)
        if number not in known or number < SUFFIXES[suffix]:
            targets = ", ".join(str(target / 10) for target in sorted(known) if target >= 80)
            sys.exit(f"TORCH_CUDA_ARCH_LIST names {entry}, and this nvcc builds for {targets}")
        chosen.setdefault(number, set()).add(suffix)
    if not chosen:
        sys.exit(f"TORCH_CUDA_ARCH_LIST must name compute capability 8.0 or later, got {listed!r}")
    return [f"{number}{min(chosen[number], key=list(SUFFIXES).index)}" for number in sorted(chosen)]


def installed(relative: str) -> Path | None:
    """Finds a file of a build requirement without importing the package that holds it."""
    return next((path for root in sys.path if (path := Path(root, relative)).exists()), None)


def find_nvcc() -> Path:
    nvcc = os.environ.get("CUDACXX") or installed("nvidia/cu13/bin/nvcc") or "nvcc"
    found = shutil.which(nvcc)
    if not found:
        sys.exit(f"cannot run {nvcc}: build with isolation, or set CUDACXX to a CUDA 13 compiler")
    return Path(found)


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        dlpack = installed("tvm_ffi/include/dlpack/dlpack.h")
        if dlpack is None:
            sys.exit("dlpack.h is missing: build with isolation, or install apache-tvm-ffi")
        nvcc = find_nvcc()
        known = set(map(int, re.findall(r"sm_(\d+)", output_of(nvcc, "--list-gpu-code"))))
        listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_CUDA_COMPILER": nvcc,
            # The CUDA wheels keep their libraries in lib, and nvcc looks in lib64.
            "CMAKE_CUDA_FLAGS": f'-L"{nvcc.parents[1] / "lib"}" {os.environ.get("CUDAFLAGS", "")}',
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "SLOTMAP_ARCHITECTURES": ";".join(
                architectures(listed, known, sysconfig.get_platform())
            ),
            "SLOTMAP_DLPACK_INCLUDE": dlpack.parents[1],
        }
        source = Path(__file__).resolve().parent
        kept = os.environ.get("SLOTMAP_BUILD_DIR")  # by `make build`, whose tools stay in place
        folder = Path(kept or self.build_temp)
        configure = ["cmake", "-G", "Ninja", "-S", str(source), "-B", str(folder)]
        if kept:  # another Python may have used the folder, and the kernels serve any
            configure += ["-U", "*Python*", "-U", "*PYTHON*"]
        else:  # an isolated build's tools are in a new folder each time
            configure.append("--fresh")
        if subprocess.run([*configure, *(f"-D{k}={v}" for k, v in options.items())]).returncode:
            sys.exit(
                f"CMake failed, as above. If {nvcc} refuses this system's compiler or headers, set "
                "CUDAHOSTCXX to an older g++, or CUDACXX to a newer nvcc"
            )
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        subprocess.run(["cmake", "--build", folder, "--parallel", jobs], check=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / target.name, target)


if __name__ == "__main__":
    setup(ext_modules=[Extension("slotmap._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
