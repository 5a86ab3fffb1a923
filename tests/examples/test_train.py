"""examples/train.py, and the plot of its logs."""

import json
import math
import re
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from slotmap.mhc import _eager

EXAMPLES = Path(__file__).parents[2] / "examples"
train, plot = (
    SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))
    for name in ("train", "plot_losses")
)
FLAGS = {"slotmap": [], "reference": ["--reference"], "no mHC": ["--no-mhc"]}
STEPS = 12


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Of a short run of each form, on the GPU if there is one."""
    folder = tmp_path_factory.mktemp("logs")
    for form, flags in FLAGS.items():
        train.main([*flags, "--size", "small", "--steps", str(STEPS), "--log", str(folder / form)])
    return {form: folder / form for form in FLAGS}


def test_each_form_learns_and_slotmap_follows_the_reference(logs):
    runs = {form: json.loads(path.read_text()) for form, path in logs.items()}
    for form, run in runs.items():
        assert run["form"] == form and len(run["losses"]) == STEPS
        assert run["losses"][0] == pytest.approx(math.log(256), abs=0.1)
        assert run["held_out_loss"] < run["losses"][0] - 1
    tolerance = 0.03 if torch.cuda.is_available() else 1e-3  # bf16 and fp32
    assert runs["slotmap"]["losses"] == pytest.approx(runs["reference"]["losses"], abs=tolerance)


@pytest.mark.parametrize(("form", "fused_calls"), [("slotmap", 4), ("reference", 0), ("no mHC", 0)])
def test_slotmaps_form_alone_calls_its_ops(form, fused_calls):
    model = train.make_model(train.SIZES["small"], form, 0, torch.device("cpu"))
    with mock.patch.object(_eager, "_run_on_cpu", wraps=_eager._run_on_cpu) as run:
        model(torch.zeros(1, train.SIZES["small"].context + 1, dtype=torch.long))
    ops = [call.args[0] for call in run.call_args_list]
    assert ops.count("post_pre") == fused_calls and bool(ops) == bool(fused_calls)


def test_the_forms_start_alike_in_the_gpus_precision():
    windows = torch.randint(256, (4, train.SIZES["small"].context + 1))
    grads = []
    for form in FLAGS:
        model = train.make_model(train.SIZES["small"], form, 0, torch.device("cpu"))
        model.dtype = torch.bfloat16
        model(windows).backward()
        grads.append(model.embedding.weight.grad)
    assert max((grad - grads[0]).norm() / grad.norm() for grad in grads) < 0.05


def test_the_last_tenth_of_a_file_is_held_out(tmp_path, capsys):
    text, log = tmp_path / "text", tmp_path / "log"
    text.write_bytes(b"ab" * 450 + b"xy" * 50)
    flags = ["--no-mhc", "--size", "small", "--steps", "30"]
    train.main([*flags, "--text", str(text), "--log", str(log)])
    run, printed = json.loads(log.read_text()), capsys.readouterr()
    assert run["losses"][-1] < 2 < 4 < run["held_out_loss"]
    assert "30/30" in printed.err and f"held-out loss {run['held_out_loss']:.3f}" in printed.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text", "absent"], "cannot read --text: .*absent"),
        (["--text", "short"], r"--text must have at least \d+ bytes, got 5"),
        (["--steps", "3"], "--steps must be more than 3, got 3"),
        (["--log", "absent/log"], "--log must name a file in a folder that exists"),
        (["--reference", "--no-mhc"], "not allowed with"),
    ],
)
def test_bad_arguments_are_named(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("short").write_text("Hello")
    assert_refused(train, flags, message, capsys)


def assert_refused(script, arguments, message, capsys):
    with pytest.raises(SystemExit):
        script.main(list(map(str, arguments)))
    assert re.search(message, capsys.readouterr().err)


def test_the_plot_has_each_form_and_the_table_its_seeds(logs, tmp_path, capsys):
    run = json.loads(logs["slotmap"].read_text())
    other = tmp_path / "other"
    other.write_text(json.dumps(run | {"seed": 1, "held_out_loss": 9.0}))
    plot.main([*map(str, logs.values()), str(other), "--out", str(tmp_path / "losses.svg")])
    assert all(form in (tmp_path / "losses.svg").read_text() for form in FLAGS)
    loss = run["held_out_loss"]
    assert f"| slotmap | 2 | {(loss + 9) / 2:.3f} ({loss:.3f} to 9.000)" in capsys.readouterr().out


def test_logs_that_do_not_belong_together_are_refused(logs, tmp_path, capsys):
    run, other, out = json.loads(logs["slotmap"].read_text()), tmp_path / "log", tmp_path / "a.svg"
    for text, message in [
        (json.dumps(run | {"setup": run["setup"] | {"hidden": 1}}), "must have the setup of the"),
        (json.dumps(run), "repeats seed 0 of slotmap"),
        (json.dumps({"form": "slotmap", "setup": run["setup"]}), "is not a log of train.py"),
        ("[", "is not a log of train.py"),
    ]:
        other.write_text(text)
        assert_refused(plot, [logs["slotmap"], other, "--out", out], message, capsys)
    assert_refused(plot, [logs["slotmap"], "--out", tmp_path / "no/a.svg"], "cannot write", capsys)
    assert not out.exists()
