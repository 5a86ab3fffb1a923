"""What must not change a bit: the batch, the fusing of ops, and the layout in memory."""

import itertools
from dataclasses import fields, replace

import pytest
import torch

from slotmap import mhc
from tests.mhc.cases import PRE_MIXES, assert_same_bits, capture, make_case, select, small

# On both sides of every choice that the launchers make on an H100: a second tile, an idle share,
# a second round of them, splitk or sm90_fused, the pipelines wrapping, and a second pass.
PROJECTION_SIZES = [2, 8, 9, 17, 32, 33, 56, 57, 256, 257, 264, 265, 449, 897, 2600]
# And of each split of a token over CTAs, with a norm and without.
SPLIT_SIZES = [49, 50, 66, 67, 79, 80, 98, 99, 100, 132, 133, 143, 144, 197, 198, 395, 396]
BATCH_SIZES = PROJECTION_SIZES + SPLIT_SIZES


def every_op(case):
    return (
        *case.post_pre("own", stream_mean=True),
        *case.post_pre("carried", norm_weight=None),
        *case.pre("own"),
        *case.pre("first"),
        *mhc.post_collapse(*case.post_args, case.pre_mix, norm_weight=case.gain, stream_mean=True),
        *mhc.coefficients(case.residual, *case.weights),
        mhc.post(*case.post_args),
        mhc.collapse(case.residual, case.pre_mix, norm_weight=case.gain),
        mhc.head(case.residual, *case.head_weights, norm_weight=case.gain),
    )


@pytest.mark.parametrize(
    ("hidden", "n", "dtype"),
    [
        (4096, 4, torch.bfloat16),
        (5120, 4, torch.bfloat16),
        (7168, 4, torch.bfloat16),
        (2816, 4, torch.bfloat16),
        (8192, 4, torch.bfloat16),
        (2816, 4, torch.float16),
        (1001, 6, torch.float32),
        (4100, 2, torch.bfloat16),
    ],
)
def test_a_token_does_not_depend_on_its_batch(mhc_gpu, hidden, n, dtype):
    case = make_case(max(BATCH_SIZES), hidden, n, dtype)
    alone = every_op(case.rows(0))
    for size in BATCH_SIZES:
        places = [0, size // 2, size - 1]
        order = torch.arange(size, device="cuda")
        order[places] = 0
        results = every_op(case.rows(order))
        for place in places:
            assert_same_bits(select(results, place), alone)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "hidden"),
    [small(11, 2240), small(3, 8192), small(43, 1024), (200, 1536), (200, 5120), (200, 7104)],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_plan_gives_the_same_bits(force_plan, tokens, hidden, dtype):
    case = make_case(tokens, hidden, dtype=dtype)
    expected = every_op(case)
    for plan in ("splitk", "sm90_fused"):
        force_plan(plan)
        assert_same_bits(every_op(case), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [1024, 7168])
def test_the_number_of_clusters_does_not_matter(force_plan, hidden):
    case = make_case(300, hidden)
    expected = every_op(case)
    for clusters in (1, 2, 5):
        force_plan("sm90_fused", max_clusters=clusters)
        assert_same_bits(every_op(case), expected)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf, 3e38])
@pytest.mark.parametrize("hidden", [small(128), 1000, 5120])
def test_bad_rows_leave_the_others_alone(mhc_gpu, hidden, poison):
    case = make_case(37, hidden)
    expected = select(every_op(case), slice(0, None, 2))
    for tensor in (*case.post_args, case.pre_mix):
        tensor[1::2] = poison
    assert_same_bits(select(every_op(case), slice(0, None, 2)), expected)


@pytest.mark.parametrize("form", PRE_MIXES)
@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize(
    ("tokens", "hidden"),
    [
        small(3, 1088),
        *itertools.product([3, 300], [1000, 1024, 2816, 4096, 5120, 7168, 8192, 24576]),
    ],
)
def test_fused_equals_unfused(mhc_gpu, tokens, hidden, has_norm, form):
    case = make_case(tokens, hidden)
    gain = case.gain if has_norm else None
    fused = case.post_pre(form, norm_weight=gain, stream_mean=True)

    residual = mhc.post(*case.post_args)
    pre = replace(case, residual=residual).pre(form, norm_weight=gain)
    assert_same_bits(fused[:5], (residual, *pre))

    coefficients = mhc.coefficients(residual, *case.weights)
    mix = coefficients.pre_mix if form == "own" else case.mix(form)
    split = mhc.post_collapse(*case.post_args, mix, norm_weight=gain, stream_mean=True)
    assert_same_bits(fused, (split.residual, split.layer_input, *coefficients, split.stream_mean))
    assert_same_bits(mhc.collapse(residual, mix, norm_weight=gain), fused.layer_input)


@pytest.mark.parametrize("tokens", [small(5), 200, 300])
def test_in_place_equals_out_of_place(mhc_device, tokens):
    case = make_case(tokens, 1024, device=mhc_device)
    for call in (
        lambda case, **out: case.post_pre(**out),
        lambda case, **out: (mhc.post(*case.post_args, **out),),
        lambda case, **out: mhc.post_collapse(*case.post_args, case.pre_mix, **out),
    ):
        expected = call(case)
        copy = replace(case, residual=case.residual.clone())
        results = call(copy, out=copy.residual)
        assert results[0] is copy.residual
        assert_same_bits(results, expected)


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@pytest.mark.parametrize("layout", [strided, misaligned])
def test_any_layout_equals_a_packed_copy(mhc_device, layout):
    case = make_case(10, 1024, device=mhc_device)
    expected = every_op(case)
    for field in fields(case):
        moved = replace(case, **{field.name: layout(getattr(case, field.name))})
        assert_same_bits(every_op(moved), expected)
    out = layout(torch.zeros_like(case.residual))
    case.post_pre(out=out)
    assert_same_bits(out, expected[0])


@pytest.mark.emulate
def test_an_expanded_residual_equals_its_copy(mhc_device):
    case = make_case(10, 1024, device=mhc_device)
    case.residual = case.x.unsqueeze(1).expand(-1, 4, -1)
    assert_same_bits(every_op(case), every_op(replace(case, residual=case.residual.contiguous())))


def test_leading_dimensions_are_tokens(mhc_device):
    case = make_case(6, 1024, device=mhc_device)
    grid = torch.arange(6, device=mhc_device).view(2, 3)
    assert_same_bits(every_op(case.rows(grid)), select(every_op(case), grid))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.emulate
def test_zero_tokens(mhc_device):
    case = make_case(1, 4096, device=mhc_device)
    none = slice(0, 0)
    expected, empty = select(every_op(case), none), case.rows(none)
    assert_same_bits(every_op(empty), expected)
    if mhc_device.type == "cuda":
        graph, results = capture(lambda: every_op(empty))
        graph.replay()
        assert_same_bits(results, expected)


def test_offsets_past_32_bits(mhc_gpu):
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    case = make_case(150_000, 7168)
    last = slice(-11, None)
    for call in (
        lambda case: case.post_pre("own", stream_mean=True),
        lambda case: case.pre("carried"),
        lambda case: mhc.post_collapse(*case.post_args, case.pre_mix, norm_weight=case.gain),
    ):
        assert_same_bits(select(call(case), last), call(case.rows(last)))
    del case
    torch.cuda.empty_cache()


@pytest.mark.parametrize("rank", [2, 3, 4, 9])
def test_any_number_of_leading_dimensions(mhc_device, rank):
    case, tokens = make_case(6, 64, device=mhc_device), (2, *[1] * (rank - 2), 3)
    inputs = [tensor.unflatten(0, tokens) for tensor in case.post_args]
    got = mhc.post_pre(*inputs, *case.weights, norm_weight=case.gain)
    assert_same_bits(got[:5], [tensor.unflatten(0, tokens) for tensor in case.post_pre()[:5]])
