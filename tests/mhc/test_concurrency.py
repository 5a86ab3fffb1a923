"""Races: within a kernel, between kernels under PDL, and between streams."""

from dataclasses import replace

import pytest
import torch

from slotmap import mhc
from tests.mhc.cases import assert_same_bits, capture, make_case


def count_differences(results, expected):
    """On the GPU, so that the host does not wait between repeats."""
    return sum((a != b).any() for a, b in zip(results, expected, strict=True) if a is not None)


@pytest.mark.parametrize("form", ["own", "carried"])
def test_repeats_beside_other_work_give_the_same_bits(mhc_gpu, form):
    case = make_case(4096, 7168)
    expected = case.post_pre(form)
    matrix, side = torch.randn(2048, 2048, device="cuda").bfloat16(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    differences = 0
    for _ in range(1000):
        with torch.cuda.stream(side):
            (matrix @ matrix).relu_()
        differences += count_differences(case.post_pre(form), expected)
    torch.cuda.synchronize()
    assert differences == 0


def test_stages_that_run_far_apart_give_the_same_bits(mhc_gpu):
    """With a slow Sinkhorn and no other work, only flow control stops the statistics piling up."""
    case, config = make_case(4096, 1024), mhc.Config(sinkhorn_iters=2000)

    def run(rows):
        return mhc.coefficients(case.residual[rows], *case.weights, config=config)

    pieces = [run(slice(start, start + 256)) for start in range(0, 4096, 256)]
    assert_same_bits(run(slice(None)), [torch.cat(parts) for parts in zip(*pieces, strict=True)])


@pytest.mark.parametrize("static_weights", [False, True])
@pytest.mark.parametrize("tokens", [3, 70])
def test_a_chain_waits_for_each_producer(mhc_gpu, tokens, static_weights):
    case, config = make_case(tokens, 4096), mhc.Config(static_weights=static_weights)
    starts = [case.x.clone(), -case.x]

    def chain(after_each):
        def step(results):
            after_each()
            return results

        link = case
        for form in ("own", "carried"):
            new = step(link.post_pre(form, config=config))
            link = replace(link, x=new.layer_input, residual=new.residual, pre_mix=new.pre_mix)
            link = replace(link, post_mix=new.post_mix, comb_mix=new.comb_mix)
        split = step(mhc.post_collapse(*link.post_args, link.pre_mix, norm_weight=case.gain))
        mixes = step(mhc.coefficients(split.residual, *case.weights, config=config))
        residual = step(mhc.post(split.layer_input, split.residual, *mixes[:2]))
        return (step(mhc.head(residual, *case.head_weights, config=config)),)

    expected = []
    for start in starts:
        case.x.copy_(start)
        torch.cuda.synchronize()
        expected.append(chain(torch.cuda.synchronize))
    graph, results = capture(lambda: chain(lambda: None))
    differences = 0
    for replay in range(1000):
        case.x.copy_(starts[replay % 2])
        graph.replay()
        differences += count_differences(results, expected[replay % 2])
    assert differences == 0


def test_weights_written_by_the_kernel_ahead_are_seen(mhc_gpu):
    """Our own `post` writes them, since it lets its successor start at once and torch's do not."""
    case = make_case(8, 4096)
    source = make_case(28, 4096, dtype=torch.float32)
    source.x *= 0.01
    source.residual *= 0.01
    weights = torch.empty_like(source.residual)
    rows = weights.view(28, -1)
    case = replace(case, fn=rows[:24], scale=rows[24, :3], base=rows[25, :24], gain=weights[26, 0])

    def run(between):
        mhc.post(*source.post_args, out=weights)
        between()
        return case.post_pre()

    expected = []
    for _ in range(2):
        source.x.neg_()
        expected.append(run(torch.cuda.synchronize))
    graph, results = capture(lambda: run(lambda: None))
    differences = 0
    for replay in range(1000):
        source.x.neg_()
        graph.replay()
        differences += count_differences(results, expected[replay % 2])
    assert count_differences(*expected) > 0
    assert differences == 0


def test_record_stream_keeps_an_output_alive(mhc_gpu):
    case = make_case(8, 4096)
    other = replace(case, residual=-case.residual)
    expected = case.pre().layer_input.clone()
    seen, side = torch.empty_like(expected), torch.cuda.Stream()

    output = case.pre().layer_input
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        seen.copy_(output)
    output.record_stream(side)
    del output
    later = [other.pre() for _ in range(8)]
    torch.cuda.synchronize()
    assert not torch.equal(later[0].layer_input, expected)
    assert_same_bits(seen, expected)


def test_a_call_runs_on_the_current_stream(mhc_gpu):
    case = make_case(8, 4096)
    expected, late = case.pre(), replace(case, residual=torch.zeros_like(case.residual))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        late.residual.copy_(case.residual)
        results = late.pre()
    torch.cuda.synchronize()
    assert_same_bits(results, expected)
