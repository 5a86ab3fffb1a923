"""`python -m slotmap`: describes the build and the device, and checks the kernels there."""

import argparse
import sys
from collections.abc import Iterator

import torch

import slotmap
from slotmap import _C, _chain
from slotmap._selfcheck import check_kernels
from slotmap._warmup import resolve_device


def _describe(device: torch.device) -> Iterator[str]:
    cuda = f"{_C.CUDA_VERSION // 1000}.{_C.CUDA_VERSION % 1000 // 10}"
    architectures = ", ".join(f"sm_{code}" for code in _C.built_architectures())
    yield f"slotmap {slotmap.__version__}, built with CUDA {cuda} for {architectures}"
    yield f"torch {torch.__version__}, Python {sys.version.split()[0]}"
    if device.type == "cpu":
        yield "device: the CPU, so no GPU kernel is checked"
        return
    major, minor = torch.cuda.get_device_capability(device)
    yield f"device: {device}, {torch.cuda.get_device_name(device)}, sm_{major}{minor}"


def _main() -> int:
    parser = argparse.ArgumentParser("python -m slotmap", description=__doc__)
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default a GPU if there is one")
    parser.add_argument(
        "--bench", action="store_true", help="then time an mHC boundary between matmuls"
    )
    options = parser.parse_args()
    try:
        device = resolve_device(options.device)
        if options.bench and device.type == "cpu":
            raise ValueError("--bench needs a GPU, got the CPU")
        for line in _describe(device):
            print(line)
        slotmap.warmup(device)
    except (ValueError, RuntimeError) as error:
        print(error, file=sys.stderr)
        return 1

    all_right = True
    for name, is_right in check_kernels(device):
        print(f"{name}: {'ok' if is_right else 'WRONG'}", flush=True)
        all_right &= is_right
    if all_right and options.bench:
        _chain.report(device)
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(_main())
