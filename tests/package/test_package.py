"""The built package: what it links, what importing it does, and `python -m slotmap`."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from slotmap import _C, __main__, mhc
from tests.support.child_process import ENVIRONMENT
from tests.support.gpu import has_hopper


def python(*args, env=ENVIRONMENT, **options):
    done = subprocess.run(
        [sys.executable, *args], env=env, capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_self_check_passes(device, tmp_path):
    env = ENVIRONMENT | {"CUDA_DISABLE_PTX_JIT": "1"}
    output = python("-m", "slotmap", "--device", device.type, env=env, cwd=tmp_path)
    assert output.count(": ok") >= 13 and "WRONG" not in output


def test_the_self_check_notices_a_wrong_result(monkeypatch, capsys):
    right = mhc.post_pre

    def wrong(*args, **options):
        result = right(*args, **options)
        return result._replace(comb_mix=result.comb_mix.mT)

    monkeypatch.setattr(mhc, "post_pre", wrong)
    monkeypatch.setattr(sys, "argv", ["slotmap", "--device", "cpu"])
    assert __main__._main() == 1
    assert capsys.readouterr().out.count("WRONG") == 12


def test_the_benchmark_flag_needs_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["slotmap", "--device", "cpu", "--bench"])
    assert __main__._main() == 1
    assert "--bench needs a GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_self_check_reaches_every_kernel_and_prints_the_chain():
    output = python("-m", "slotmap", "--bench")
    kernels = ["splitk", "backward", "reduce forked", "splitk forked", "post forked"]
    for name in kernels + ["sm90_fused"] * has_hopper():
        assert f", {name}: ok" in output
    assert "| V4.1, 5120 | side" in output


def test_the_extension_links_neither_torch_nor_cuda():
    dynamic = subprocess.run(["readelf", "-d", _C.__file__], capture_output=True, text=True).stdout
    needed = re.findall(r"NEEDED.*\[(.*)\]", dynamic)
    assert any(name.startswith("libc.so") for name in needed)
    assert not [name for name in needed if re.search("torch|c10|cuda|nvrtc|cublas", name)]


def test_the_extension_needs_no_newer_libstdcxx_than_torch_does():
    listing = subprocess.check_output(["readelf", "--version-info", _C.__file__], text=True)
    needed = re.findall(r"Name: ([A-Z]+)_([\d.]+)", listing)
    newest = {"GLIBCXX": [3, 4, 25], "CXXABI": [1, 3, 11], "GCC": [7, 0, 0]}
    assert "GLIBC" in dict(needed)
    assert [
        (name, version)
        for name, version in needed
        if name in newest and list(map(int, version.split("."))) > newest[name]
    ] == []


def test_the_extension_exports_nothing_that_could_meet_torch_s_runtimes():
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", _C.__file__], text=True)
    assert [line.split()[-1] for line in symbols.splitlines()] == ["PyInit__C"]


@pytest.mark.parametrize(
    ("code", "served"),
    [
        ("80", [80, 86, 89]),
        ("86", [86, 89]),
        ("87", [87]),
        ("90a", [90]),
        ("100", [100, 103]),
        ("100f", [100, 103]),
        ("100a", [100]),
        ("101", [101]),
        ("110", [110]),
        ("120", [120, 121]),
        ("120a", [120]),
        ("121", [121]),
    ],
)
def test_a_gpu_is_accepted_only_on_code_that_it_can_run(code, served):
    for gpu in (80, 86, 87, 89, 90, 100, 101, 103, 110, 120, 121):
        advice = f"code for sm_{code}. Build for it with TORCH_CUDA_ARCH_LIST={gpu / 10} pip"
        with nullcontext() if gpu in served else pytest.raises(RuntimeError, match=advice):
            _C.require_code(gpu, [code])


def test_an_old_gpu_is_not_told_to_build_again():
    with pytest.raises(RuntimeError, match=r"capability 7\.5, and the kernels need 8\.0 or later$"):
        _C.require_code(75, _C.built_architectures())


def test_an_old_driver_is_told_to_build_again_only_if_that_can_help():
    _C.require_driver(13000)
    advice = {0: "no NVIDIA driver", 11080: "11.8. Update the driver$", 12000: "the driver$"}
    if _C.CUDA_VERSION >= 13000:
        advice[12060] = "needs a driver for CUDA 13.0, .* 12.6. Update the driver$"
        advice[12080] = "or build with the toolkit of CUDA 12.8: CUDACXX="
    for version, message in advice.items():
        with pytest.raises(RuntimeError, match=message):
            _C.require_driver(version)


def test_a_child_forked_after_the_import_can_use_the_device(device):
    """Had the import initialized CUDA, the driver would refuse the child."""
    script = f"""
import os, sys, torch, slotmap, slotmap.integrations.vllm
assert not torch.cuda.is_initialized()
if os.fork() == 0:
    ones = torch.ones(1, 4, 8, device="{device}")
    print(slotmap.mhc.collapse(ones, ones[..., 0]).sum().item(), flush=True)
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python("-c", script).split() == ["32.0"]


@pytest.mark.gpu
def test_the_first_calls_of_a_process_can_be_captured():
    script = """
import torch
from slotmap import mhc
streams = [torch.ones(3, 4, hidden, device="cuda").bfloat16() for hidden in (1024, 1000)]
fns = [torch.zeros(24, s[0].numel(), device="cuda") for s in streams]
zeros, graph = torch.zeros(24, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    results = [mhc.pre(s, fn, zeros[:3], zeros) for s, fn in zip(streams, fns)]
graph.replay()
print(*(result.layer_input.unique().tolist() for result in results))
"""
    assert python("-c", script).split() == ["[2.0]", "[2.0]"]


SERVE = """
import resource, sys, torch, slotmap

def refuse(event, args):
    writes = event == "open" and args[2] & 3
    if writes or event in ("subprocess.Popen", "os.system", "os.fork", "os.posix_spawn"):
        raise AssertionError((event, args))

device = sys.argv[1]
torch.zeros(1, device=device)
children = resource.getrusage(resource.RUSAGE_CHILDREN)
sys.addaudithook(refuse)
slotmap.warmup(device)
for tokens, hidden in [(1, 4096), (33, 5120), (50, 1000)]:
    shapes = (tokens, 4, hidden), (24, 4 * hidden), (3,), (24,)
    residual, *weights = (torch.zeros(shape, device=device) for shape in shapes)
    assert slotmap.mhc.pre(residual.bfloat16(), *weights).post_mix.mean() == 1
table = slotmap.BlockTable(16, 2, 4, 8, device=device)
table.warmup_compute_slot_mapping()
assert table.get_slot_mapping(8).max() == -1
assert resource.getrusage(resource.RUSAGE_CHILDREN) == children
"""


def test_serving_starts_no_process_and_writes_no_file(device, tmp_path):
    """Ranks side by side, with a read-only home and no compiler, as on a serving host."""
    tmp_path.chmod(0o555)
    home = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME", "PATH"), str(tmp_path))
    # The driver makes its empty cache folder on its own account.
    env = ENVIRONMENT | home | {"CUDA_DISABLE_PTX_JIT": "1", "CUDA_CACHE_DISABLE": "1"}
    ranks = 8 if device.type == "cuda" else 2
    with ThreadPoolExecutor(ranks) as pool:
        args = "-B", "-c", SERVE, device.type
        list(pool.map(lambda _: python(*args, env=env, cwd=tmp_path), range(ranks)))
    assert not list(tmp_path.iterdir())
