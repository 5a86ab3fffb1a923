"""`make wheels`: fills dist/ with the sdist, and a wheel of it for each supported Python.

The arguments name interpreters. By default they are those on the path and in pyenv.
"""

import email
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.specifiers import SpecifierSet

DIST = Path("dist")
# Prints the version and the ABI of a Python that can build an extension, and fails in any other.
PROBE = """
import os, pip, platform, sysconfig
assert os.path.exists(sysconfig.get_path("include") + "/Python.h")
print(platform.python_version(), sysconfig.get_config_var("SOABI"))
"""


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def interpreters() -> Iterator[str]:
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for folder in [*map(Path, os.get_exec_path()), *sorted(pyenv.glob("versions/*/bin"))]:
        for file in sorted(folder.glob("python3.*")):
            if re.fullmatch(r"python3\.\d+t?", file.name):
                yield str(file)


def abi_of(python: str, supported: SpecifierSet) -> str | None:
    done = subprocess.run([python, "-c", PROBE], capture_output=True, text=True)
    version, _, abi = done.stdout.strip().partition(" ")
    return abi if abi.startswith("cpython") and version in supported else None


def check_contents(archive: Path, names: Iterable[str]) -> None:
    """The plugins' entry points and data files are listed by hand, and so are easily left out."""
    suffixes = ".py", ".pyi", ".ini", ".typed"
    files = (file for file in Path("slotmap").rglob("*") if file.suffix in suffixes)
    if missing := {"_slotmap_plugins.py", *map(str, files)}.difference(names):
        sys.exit(f"{archive.name} lacks {', '.join(sorted(missing))}")


def build_sdist() -> tuple[Path, SpecifierSet]:
    """With the versions of Python that it supports."""
    run(sys.executable, "-m", "build", "--sdist", "--outdir", DIST)
    [sdist] = DIST.iterdir()
    with tarfile.open(sdist) as archive:
        check_contents(sdist, (name.partition("/")[2] for name in archive.getnames()))
        metadata = archive.extractfile(f"{sdist.name.removesuffix('.tar.gz')}/PKG-INFO")
        assert metadata is not None
        return sdist, SpecifierSet(email.message_from_bytes(metadata.read())["Requires-Python"])


def build_wheel(python: str, sdist: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(python, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", "-w", folder, sdist)
        [plain] = Path(folder).glob("*.whl")
        run(sys.executable, "-m", "auditwheel", "repair", "-w", f"{folder}/tagged", plain)
        [wheel] = Path(folder).glob("tagged/*.whl")
        with zipfile.ZipFile(wheel) as archive:
            names = archive.namelist()
        check_contents(wheel, names)
        if bundled := [name for name in names if name.startswith("slotmap.libs/")]:
            sys.exit(f"{wheel.name} needs libraries beyond manylinux's: {', '.join(bundled)}")
        shutil.move(wheel, DIST)


def main(named: list[str]) -> None:
    shutil.rmtree(DIST, ignore_errors=True)
    sdist, supported = build_sdist()
    pythons: dict[str, str] = {}
    for python in named or interpreters():
        if abi := abi_of(python, supported):
            pythons.setdefault(abi, python)
        elif named:
            sys.exit(f"{python} must be a CPython {supported} with pip and its headers")
    if not pythons:
        sys.exit(f"found no CPython {supported} with pip and its headers")
    print("Building for", *pythons.values(), flush=True)
    for python in pythons.values():
        build_wheel(python, sdist)
    print(*sorted(DIST.iterdir()), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
