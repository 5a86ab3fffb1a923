"""The chain's forms, its check and its tables. On the CPU a stand-in takes a graph's place."""

import importlib

import pytest
import torch

from benchmarks.mhc import chain as benchmark
from benchmarks.mhc import fp8, sglang_peer, vllm_peer
from benchmarks.mhc.forms import FORMS, suiting
from slotmap import _chain, reference
from slotmap._chain import Chain, Form, Model
from tests.integrations.sglang import source as sglang_source
from tests.integrations.vllm import source as vllm_source
from tests.support.late_streams import POOLED_STREAMS, late_streams

V4, V41 = Model("V4", 128, carries_mix=False), Model("V4.1", 128, carries_mix=True)
each_model = pytest.mark.parametrize("model", [V4, V41], ids=["V4", "V4.1"])


@pytest.fixture
def graphs(device, monkeypatch):
    return late_streams(device, monkeypatch)


@pytest.fixture
def measure(monkeypatch):
    """Measures on the CPU, by a clock on which a chain takes 100 µs, and 3 for each fork."""
    graphs = late_streams(torch.device("cpu"), monkeypatch)

    def capture(run, stream):
        result = graphs.capture(run)
        return 100 + 3 * len(graphs.forks), result

    monkeypatch.setattr(_chain, "_capture", capture)
    monkeypatch.setattr(_chain, "replay_us", float)
    return lambda model, forms: Chain(model, "cpu").measure(suiting(model, forms), 9)


@pytest.mark.parametrize(
    ("model", "form"),
    [(V4, "side"), (V41, "side"), (V41, "split"), (V4, "in_place"), (V41, "in_place")],
)
def test_a_form_on_a_side_stream_joins_and_keeps_the_bits(model, form, graphs, device):
    chain = Chain(model, device.type)
    inputs = chain.make_inputs(5)
    got = graphs.capture(lambda: chain.run(FORMS[form].boundary, *inputs))
    assert len(graphs.forks) == _chain.SUBLAYERS
    assert torch.equal(got, chain.run(FORMS["fused"].boundary, *inputs))


@each_model
def test_the_fp8_table_has_only_what_the_copy_adds(model, measure, monkeypatch):
    groups, quantize = [], reference._quantize
    monkeypatch.setattr(
        reference, "_quantize", lambda x, pair: (groups.append(pair[1].shape[1]), quantize(x, pair))
    )
    row = fp8.measure(Chain(model, "cpu"), 9)
    assert list(row.values())[3:] == [0, 0, 3, 0]
    assert groups == [4 if model is V41 else 1] * 2 * _chain.SUBLAYERS


@pytest.mark.parametrize(("form", "residuals"), [("side", _chain.SUBLAYERS), ("in_place", 1)])
def test_how_many_residuals_a_form_makes(form, residuals, graphs, device):
    chain, made = Chain(V41, device.type), []

    def boundary(*arguments):
        layer_input, state = FORMS[form].boundary(*arguments)
        made.append(state.residual)
        return layer_input, state

    inputs = chain.make_inputs(5)
    graphs.capture(lambda: (made.clear(), chain.run(boundary, *inputs)))
    assert len({residual.data_ptr() for residual in made}) == residuals


@each_model
def test_a_figure_is_for_one_sublayer_less_its_matmul(model, measure):
    cell = {"model": model.name, "hidden": 128, "tokens": 9}
    times = {"plain": 0, "fused": 0, "side": 3, "in_place": 3}
    assert measure(model, FORMS) == cell | times | ({"split": 3} if model.carries_mix else {})


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state._replace(comb_mix=state.comb_mix.mT),
        lambda state: state._replace(post_mix=state.post_mix * torch.nan),
        lambda state: state._replace(pre_mix=None),
    ],
    ids=["transposed", "NaN", "another model's mix"],
)
def test_a_wrong_form_gets_no_figure(spoil, measure):
    def wrong(x, state, weights, side):
        return FORMS["fused"].boundary(x, spoil(state), weights, side)

    with pytest.raises(RuntimeError, match=r"off the reference's by .*: wrong, V4\.1, 9 tokens"):
        measure(V41, {"wrong": Form(wrong)})


@each_model
def test_vllms_forms_pass_the_right_arguments(model, measure):
    """Through vLLM's dispatch, with the plugin's functions in place of its kernels."""
    forms = {
        "vllm": Form(vllm_peer.on_one_stream),
        "vllm_side": Form(vllm_peer.as_v41_runs),
    }
    vllm_peer._v41_ops.cache_clear()
    with vllm_source.imported("mhc"):
        importlib.import_module(vllm_source.V41_OPS).ampere_mhc_max_tokens = lambda: 48
        row = measure(model, forms)
    vllm_peer._v41_ops.cache_clear()
    assert (row["vllm"], row.get("vllm_side")) == (0, 3 if model.carries_mix else None)


@each_model
def test_sglangs_form_passes_the_right_arguments(model, measure):
    def combine_and_norm(flat, pre_mix, gain, eps):
        assert eps == _chain.CONFIG.norm_eps
        return reference.collapse(flat.unflatten(1, (4, -1)), pre_mix, norm_weight=gain)

    with sglang_source.with_plugin():
        sglang_source.kernels("hc_combine_norm").hc_combine_norm = combine_and_norm
        row = measure(model, {"sglang": Form(sglang_peer.boundary)})
    assert row["sglang"] == (3 if model.carries_mix else 0)


ROWS = [
    {"model": "V4", "hidden": 64, "tokens": 1, "vllm": 8.0, "fused": 4.0, "side": 2.0},
    {"model": "V4", "hidden": 64, "tokens": 8, "vllm": 16.0, "fused": 2.0, "side": 4.0},
    {"model": "V4", "hidden": 64, "tokens": 64, "vllm": 9.0, "fused": 10.0},
]


def test_the_table_of_times():
    assert list(_chain.tabulate(ROWS)) == [
        "| Model, H | Form  | 1   | 8    | 64   |",
        "| -------- | ----- | --- | ---- | ---- |",
        "| V4, 64   | vllm  | 8.0 | 16.0 | 9.0  |",
        "| V4, 64   | fused | 4.0 | 2.0  | 10.0 |",
        "| V4, 64   | side  | 2.0 | 4.0  |      |",
    ]


def test_the_table_of_speedups():
    assert list(benchmark.speedups([ROWS[0] | {"in_place": 1.0}, *ROWS[1:]]))[2:] == [
        "| vllm | V4 | one stream | 4.00 (2.00) | 0.90 (0.90) |  |",
        "| vllm | V4 | best form | 5.66 (4.00) | 0.90 (0.90) |  |",
        "| vllm | V4 | best form, or in place | 8.00 (8.00) | 0.90 (0.90) |  |",
    ]


@pytest.mark.gpu
def test_no_form_is_captured_on_its_side_stream():
    def boundary(x, state, weights, side):
        assert side != torch.cuda.current_stream()
        return x, state

    forms = {str(i): Form(boundary, is_mhc=False) for i in range(POOLED_STREAMS)}
    assert Chain(V4).measure(forms, 1).keys() > forms.keys()


def test_the_report_needs_a_gpu():
    with pytest.raises(ValueError, match="needs a GPU, got cpu"):
        _chain.report(torch.device("cpu"))


@pytest.mark.gpu
def test_the_report_has_a_line_for_each_model_and_form(capsys):
    _chain.report(torch.device("cuda"))
    lines = [line.split("|") for line in capsys.readouterr().out.splitlines() if "| V4" in line]
    forms = " ".join(cells[2].strip() for cells in lines)
    assert forms == "plain fused side plain fused side"
