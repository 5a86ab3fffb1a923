"""The training benchmarks must refuse to time what is wrong, and compare the right things."""

import importlib.util
import json

import pytest
import torch

from benchmarks import kernel_list
from benchmarks.mhc import training, training_boundary, training_host, training_step
from benchmarks.mhc.training_boundary import Step, make_inputs
from benchmarks.mhc.training_contenders import OURS, PEERS, Fused


@pytest.fixture(autouse=True)
def _check_in_parts(monkeypatch):
    monkeypatch.setattr(training_boundary, "CHECKED_AT_ONCE", 24)


def column(report, title):
    rows = [line.split("|") for line in report.splitlines() if line.startswith("|")]
    return [row[rows[0].index(f" {title} ")].strip() for row in rows[2:]]


@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("name", OURS)
def test_slotmap_passes_the_check(name, has_norm, device):
    step = Step(OURS[name](), make_inputs(1024, 64, has_norm, device.type))
    assert 0 < step.check() < training_boundary.TOLERANCE / 2


@pytest.mark.parametrize("streams", [1, 3, 8])
def test_other_shapes_pass_the_check(streams, device):
    step = Step(Fused(), make_inputs(260, 64, True, device.type, streams))
    assert step.inputs["residual"].shape[1] == streams and step.check() > 0


@pytest.mark.gpu
@pytest.mark.parametrize("package", PEERS)
def test_the_peers_pass_the_check(package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    for make in PEERS[package].values():
        assert Step(make(), make_inputs(4096, 128, True, "cuda")).check() > 0


def transpose_comb(t):
    return t | {"comb_mix": t["comb_mix"].mT}


def halve_fns_gradient(t):
    return t | {"fn": (t["fn"] + t["fn"].detach()) / 2}


def lose_one_tokens_gradient(t):
    return t | {"x": torch.cat([t["x"][:-1], t["x"][-1:].detach()])}


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (transpose_comb, "'result residual'"),
        (halve_fns_gradient, r"\{'gradient of fn': [\d.]+\}"),
        (lose_one_tokens_gradient, r"\{'gradient of x': [\d.]+\}"),
    ],
)
def test_a_fault_fails_the_check(fault, named):
    class Faulty(Fused):
        def forward(self, t):
            return super().forward(fault(t))

    with pytest.raises(AssertionError, match=f"Faulty is off by .*{named}"):
        Step(Faulty(), make_inputs(256, 64, False, "cpu")).check()


def test_the_speed_up_is_over_the_fastest_peer_of_the_shape():
    times = [(8, "post_pre", 1), (8, "A", 3), (8, "B", 2), (9, "post_pre", 2), (9, "A", 5)]
    rest = {"streams": 4, "hidden": 4, "forward_ms": 0.5, "peak_residuals": 3}
    rows = [{"tokens": tokens, "name": name, "both_ms": ms} | rest for tokens, name, ms in times]
    assert column(training.report(rows), "Speed-up") == ["2.00", "0.67", "1.00", "2.50", "1.00"]


def test_a_time_for_a_byte_is_over_the_first_shapes():
    rest = {"name": "post_pre", "tokens": 8, "peak_residuals": 3}
    names = "streams", "hidden", "forward_ms", "both_ms"
    figures = (4, 10, 5, 15), (1, 10, 4, 16), (4, 20, 5, 25)
    table = training.report([dict(zip(names, row, strict=True)) | rest for row in figures])
    assert column(table, "Backward, ms") == ["10.000", "12.000", "20.000"]
    assert column(table, "Forward, for a byte") == ["1.00", "2.00", "0.50"]
    assert column(table, "Backward, for a byte") == ["1.00", "3.00", "1.00"]


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--graphs", "--norm"]])
def test_a_run_counts_results_and_gradients_as_memory(flags, tmp_path):
    out = tmp_path / "results.json"
    training.main(["--hidden", "1024", "--tokens", "256", "--out", str(out), *flags, "--peers"])
    rows = json.loads(out.read_text())["rows"]
    assert [row["name"] for row in rows] == list(OURS)
    assert min(row["peak_residuals"] for row in rows) >= 2.5


def test_a_whole_step_runs_in_every_form(device, tmp_path, capsys):
    out, tokens = tmp_path / "results.json", 256 if torch.cuda.is_available() else 4
    flags = f"--shapes 128x{tokens} --context {tokens // 2} --layers 3 --rounds 1 --out {out}"
    with torch.compiler.set_stance("force_eager"):
        training_step.main(flags.split())
    (rows,) = json.loads(out.read_text())["shapes"].values()
    assert column(capsys.readouterr().out, "Form") == list(rows) == list(training_step.FORMS)
    if torch.cuda.is_available():
        for suffix, vectors in ("", 3), ("_fp32", 6):
            kept, recomputed = (rows[f + suffix]["kept_vectors"] for f in ("slotmap", "recomputed"))
            assert kept - recomputed == pytest.approx(vectors, abs=0.1)
        assert any("backward" in kernel["name"] for kernel in rows["slotmap"]["kernels"])


def test_a_form_that_loses_a_gradient_is_not_timed():
    steps = training_step.build(128, 4, ["plain", "slotmap"], 1, 4)
    steps["slotmap"].model.connections[1].register_forward_hook(
        lambda module, inputs, results: (results[0], results[1].detach(), *results[2:])
    )
    with (
        torch.compiler.set_stance("force_eager"),
        pytest.raises(AssertionError, match=r"off by \{'slotmap'"),
    ):
        training_step.check(steps)


def test_each_form_is_held_against_its_own_baseline():
    names = training_step.with_baselines(["recomputed", "slotmap_fp32", "slotmap"])
    assert names == ["plain", "recomputed", "plain_fp32", "slotmap_fp32", "slotmap"]
    rows = {name: {"ms": [ms]} for name, ms in zip(names, (10, 12, 20, 21, 11), strict=True)}
    overheads = column(training_step.report(rows), "Over plain")
    assert overheads == ["+0.0%", "+20.0%", "+0.0%", "+5.0%", "+10.0%"]


def test_the_kernel_list_charges_no_wait_and_leaves_out_what_both_forms_launch():
    ours = [(5, 16, "void slotmap::mhc::post<4>(Params)"), (0, 10, "gemm"), (20, 24, "post<4>()")]
    plain = [(0, 11, "gemm"), (11, 14, "add")]
    assert kernel_list.compare_kernels(*map(kernel_list.charge_kernels, (ours, plain))) == [
        {"name": "post<4>", "launches": 2, "us": 5},
        {"name": "add", "launches": -1, "us": 3},
    ]


def test_the_host_is_timed_in_every_form(device, monkeypatch, capsys):
    monkeypatch.setattr(training_host, "BOUNDARIES", 2)
    training_host.main(["--hidden", "64", "--tokens", "2", "--rounds", "1"])
    assert column(capsys.readouterr().out, "Form") == ["plain", *training_host.FORMS]
