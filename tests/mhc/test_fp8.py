"""`fp8_out`: the bits of a separate quantizer on our layer input, wherever there is one."""

import io
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import bfloat16, float8_e4m3fn, float8_e8m0fnu, float16, float32

from slotmap import _C, mhc, reference
from tests.mhc.calls import FORMS, make_call, tensors_of
from tests.mhc.cases import assert_same_bits, capture, make_case
from tests.mhc.test_side_stream import late  # noqa: F401
from tests.support.gpu import GPU, emulator

POISON = 0x7F  # NaN as a value
every_form = pytest.mark.parametrize(
    "form", [form for form in FORMS if form not in ("post", "coefficients")]
)
both_groups = pytest.mark.parametrize("group", [128, 32])
both_routes = pytest.mark.parametrize("through_op", [False, True], ids=["direct", "op"])


def on_kernels(test):
    return pytest.mark.gpu(pytest.mark.sanitize(pytest.mark.emulate(test)))


def quantized(layer_input, group, scale_dtype):
    """On the CPU in fp64, with the least power of two from 1e-10 up that brings a group to 448."""
    groups = layer_input.cpu().double().unflatten(-1, (-1, group))
    powers = torch.tensor([2.0**k for k in range(-60, 128) if 2.0**k >= 1e-10], dtype=torch.float64)
    scales = powers[torch.searchsorted(448 * powers, groups.abs().amax(-1))]
    values = (groups / scales.unsqueeze(-1)).flatten(-2)
    return values.float().to(float8_e4m3fn), scales.float().to(scale_dtype)


def poisoned(shape, dtype, device):
    *rows, columns = shape
    memory = torch.full((*rows, columns * dtype.itemsize), POISON, dtype=torch.uint8)
    return memory.to(device).view(dtype)


def is_poison(tensor):
    return bool((tensor.contiguous().view(torch.uint8) == POISON).all())


def make_pair(residual, group=128, scale_dtype=float32):
    *tokens, _, hidden = residual.shape
    return (
        poisoned((*tokens, hidden), float8_e4m3fn, residual.device),
        poisoned((*tokens, hidden // group), scale_dtype, residual.device),
    )


def layer_input_of(results):
    return getattr(results, "layer_input", results)


def assert_is_copy(pair, results):
    values, scales = pair
    expected = quantized(
        layer_input_of(results), values.shape[-1] // scales.shape[-1], scales.dtype
    )
    # A dimension of size 1 may have any stride, which a view as bytes would refuse.
    assert_same_bits([t.cpu().clone(memory_format=torch.contiguous_format) for t in pair], expected)


def uneven_case(tokens, hidden, n=4, dtype=bfloat16, device=GPU):
    """Every 8 columns of every token have a size of their own, so any wrong group shows."""
    case = make_case(tokens, hidden, n, dtype, "cpu")
    sizes = (2 ** (2 * torch.randn(tokens, hidden // 8))).clamp(max=500).repeat_interleave(8, -1)
    case = replace(
        case, x=(case.x * sizes).to(dtype), residual=(case.residual * sizes[:, None]).to(dtype)
    )
    return replace(case, **{name: tensor.to(device) for name, tensor in vars(case).items()})


def check(run, residual, group, is_fused=None):
    """Of the copy, with scales as a GEMM takes them and as bytes; and the results stay the same.

    Only the emulator can tell whether the copy took a launch of its own.
    """
    count_launches = lambda: len(emulator.take_launches()) if emulator else 0  # noqa: E731
    count_launches()
    expected, launches = run(), count_launches()
    tokens, _, hidden = residual.shape
    padded = poisoned((hidden // group, tokens + 3), float32, residual.device)
    for pair in (
        (make_pair(residual)[0], padded[:, :tokens].T),
        make_pair(residual, group, float8_e8m0fnu),
    ):
        assert_same_bits(run(fp8_out=pair), expected)
        assert_is_copy(pair, expected)
        if emulator and is_fused is not None:
            assert count_launches() == launches + (not is_fused)
    assert is_poison(padded[:, tokens:])


@every_form
@both_groups
@pytest.mark.emulate
@pytest.mark.parametrize("dtype", [bfloat16, float16, float32])
def test_every_function(form, group, dtype, device):
    op, arguments = make_call(form, device, hidden=256, dtype=dtype)
    check(partial(getattr(mhc, op), **arguments), arguments["residual"], group)


@every_form
def test_the_reference(form):
    op, arguments = make_call(form, "cpu", hidden=256, dtype=bfloat16)
    check(partial(getattr(reference, op), **arguments), arguments["residual"], 128)


@pytest.mark.emulate
@pytest.mark.parametrize("dtype", [bfloat16, float16, float32])
def test_the_ceiling_is_exact_at_every_size(dtype, device):
    """Each group's amax is 448 times a power of two, or the number on either side; or it is 0."""
    bits = torch.int32 if dtype == float32 else torch.int16
    edges = (448 * 2.0 ** torch.arange(-160, 120, dtype=torch.float64)).to(dtype)
    edges = edges[edges.isfinite()].view(bits)
    largest = torch.tensor([torch.finfo(dtype).max], dtype=dtype).view(bits)
    amax = torch.cat([(edges - 1).clamp(min=0), edges, edges + 1, largest]).view(dtype)
    rows = torch.rand(len(amax), 128).mul(2).sub(1).mul(amax[:, None]).to(dtype)
    rows[torch.arange(len(amax)), torch.randint(128, (len(amax),))] = -amax
    residual = rows.to(device)[:, None].expand(-1, 4, -1)
    check(partial(mhc.collapse, residual, "first"), residual, 128)


@pytest.mark.emulate
def test_every_value_rounds_to_the_nearest_and_ties_to_even(device):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(bfloat16)
    rows = every[(every.abs() < 448) & (every.abs() >= 2**-12)]
    rows = torch.cat([rows, rows.new_zeros(-len(rows) % 127)]).view(-1, 127)
    residual = torch.cat([rows, rows.new_full((len(rows), 1), 448)], 1).to(device)[:, None]
    check(partial(mhc.collapse, residual, "first"), residual, 128)


@on_kernels
@both_groups
@pytest.mark.parametrize("hidden", [768, 1152, 2560, 3072, 4096, 5120, 6144, 7168, 8192])
def test_splitk(force_plan, hidden, group):
    force_plan("splitk")
    case = uneven_case(3, hidden)
    check(case.post_pre, case.residual, group, is_fused=hidden != 1152)


@pytest.mark.gpu
@pytest.mark.emulate
@pytest.mark.parametrize(
    ("hidden", "group", "shares_gpu", "is_fused"),
    [
        (4096, 128, False, True),
        (4096, 32, False, True),
        (5120, 32, False, True),
        (5120, 128, False, False),
        (7168, 128, False, False),
        (4096, 128, True, False),
        (1152, 128, False, False),
    ],
)
def test_sm90_fused(force_plan, hidden, group, shares_gpu, is_fused):
    """One cluster takes five tiles, of which the last is short."""
    force_plan("sm90_fused", max_clusters=1)
    case = uneven_case(35, hidden)
    run = partial(case.post_pre, config=mhc.Config(shares_gpu=shares_gpu))
    check(run, case.residual, group, is_fused)
    assert _C.mhc_last_plan() == "sm90_fused"


@on_kernels
@pytest.mark.parametrize(("tokens", "hidden", "group"), [(11, 4096, 128), (59, 5120, 32)])
def test_one_launch_of_sm90_fused(force_plan, tokens, hidden, group):
    """Racecheck takes seconds for each tile of a cluster. In the second, a stage is used again."""
    force_plan("sm90_fused", max_clusters=1)
    case = uneven_case(tokens, hidden)
    pair = make_pair(case.residual, group)
    assert_is_copy(pair, case.post_pre(fp8_out=pair))
    assert _C.mhc_last_plan() == "sm90_fused"


@on_kernels
@both_groups
@pytest.mark.parametrize("has_post", [False, True])
@pytest.mark.parametrize(
    ("tokens", "hidden", "n", "has_norm", "is_fused"),
    [
        pytest.param(3, 1152, 4, False, True, id="vector"),
        pytest.param(3, 5120, 4, True, True, id="vector_norm"),
        pytest.param(3, 4352, 4, True, False, id="loop, whose parts end within a warp"),
        pytest.param(140, 2304, 4, True, True, id="loop"),
        pytest.param(3, 384, 3, True, False, id="generic"),
    ],
)
def test_post_collapse(tokens, hidden, n, has_norm, is_fused, has_post, group):
    case = uneven_case(tokens, hidden, n)
    function, inputs = (
        (mhc.post_collapse, case.post_args) if has_post else (mhc.collapse, [case.residual])
    )
    run = partial(function, *inputs, case.pre_mix, norm_weight=case.gain if has_norm else None)
    check(run, case.residual, group, is_fused)


@on_kernels
@pytest.mark.parametrize(("hidden", "n"), [(32, 4), (96, 4), (192, 4), (160, 8)])
def test_a_width_that_only_32_divides(hidden, n):
    case = uneven_case(5, hidden, n)
    values = make_pair(case.residual, 32)
    assert_is_copy(values, case.post_pre(fp8_out=values))


@pytest.mark.emulate
@pytest.mark.parametrize("dtype", [bfloat16, float16])
def test_a_narrow_layer_input_is_quantized_as_it_was_rounded(dtype, device):
    case = uneven_case(9, 512, dtype=float32, device=device)
    check(partial(case.post_pre, layer_input_dtype=dtype), case.residual, 32)


@pytest.mark.gpu
@pytest.mark.emulate
def test_a_call_of_several_passes():
    case = uneven_case(300, 128, n=8)
    wide = torch.randn(300, 16384, device=GPU).bfloat16()
    fn = torch.randn(80, 16384, device=GPU) / 128
    pair = make_pair(case.residual, 32)
    result = mhc.pre(case.residual, fn, case.scale, case.base, projection_input=wide, fp8_out=pair)
    assert_is_copy(pair, result)
    assert not emulator or len(emulator.take_launches()) > 4


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "group"), [(4096, 128), (7168, 128), (5120, 32)])
@pytest.mark.parametrize("tokens", [1, 100, 300, 2051])
def test_a_served_shape_at_any_batch_size_and_beside_nan(tokens, hidden, group):
    case = make_case(tokens + 1, hidden)
    case.gain *= 2 ** (2 * torch.randn(hidden // 8, device=GPU)).repeat_interleave(8)
    case.x[-1] = torch.nan
    split = partial(mhc.post_collapse, *case.post_args, case.pre_mix, norm_weight=case.gain)
    for run in (case.post_pre, split):
        pair = make_pair(case.residual, group)
        layer_input = run(fp8_out=pair).layer_input
        assert_is_copy([tensor[:-1] for tensor in pair], layer_input[:-1])


@pytest.mark.gpu
@pytest.mark.emulate
@pytest.mark.parametrize(
    ("form", "static", "plan"),
    [
        ("own", False, "reduce forked"),
        ("carried", False, "splitk forked"),
        ("carried", True, "post forked"),
    ],
)
def test_the_copy_needs_no_join(form, static, plan, late):  # noqa: F811
    case = uneven_case(3, 1024)
    pair, config = make_pair(case.residual), mhc.Config(static_inputs=static)
    late.stall()
    result = case.post_pre(form, fp8_out=pair, side_stream=late.stream, config=config)
    assert _C.mhc_last_plan() == plan
    assert_is_copy(pair, result)
    late.join()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [5, 2000])
def test_a_graph_makes_the_copy_at_each_replay(tokens):
    case = make_case(tokens, 4096)
    pair = make_pair(case.residual)
    graph, result = capture(lambda: case.post_pre(fp8_out=pair))
    for _ in range(2):
        case.x.normal_()
        graph.replay()
        assert_is_copy(pair, result)


def interleaved(device):
    """Each row of values is followed by its scales."""
    rows = poisoned((2, 3, 256 + 8), torch.uint8, device)
    return rows[..., :256].view(float8_e4m3fn), rows[..., 256:].view(float32)


LAYOUTS = {
    "interleaved": interleaved,
    "transposed": lambda device: (
        poisoned((256, 3, 2), float8_e4m3fn, device).permute(2, 1, 0),
        poisoned((8, 3, 2), float8_e8m0fnu, device).permute(2, 1, 0),
    ),
    "misaligned and sliced": lambda device: (
        poisoned((1 + 6 * 256,), float8_e4m3fn, device)[1:].view(2, 3, 256),
        poisoned((2, 6, 5), float32, device)[:, ::2, 1::2],
    ),
}


def call_by_route(through_op, function, **arguments):
    if not through_op:
        return function(**arguments)
    with torch.device("cpu"):  # a mode
        return function(**arguments)


@both_routes
@pytest.mark.emulate
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layout, through_op, device):
    _, arguments = make_call("post_pre", device, (2, 3), hidden=256, dtype=bfloat16)
    pair = LAYOUTS[layout](device)
    assert_is_copy(pair, call_by_route(through_op, mhc.post_pre, **arguments, fp8_out=pair))


@pytest.mark.emulate
def test_the_copy_may_take_the_memory_of_an_input(device):
    case = uneven_case(40, 256, device=device)
    run = partial(mhc.post_collapse, *case.post_args, case.pre_mix)
    expected = run()
    values = case.residual.view(float8_e4m3fn).flatten()[-40 * 256 :].view(40, 256)
    pair = values, case.x.view(float32).flatten()[-80:].view(40, 2)
    assert_same_bits(run(fp8_out=pair), expected)
    assert_is_copy(pair, expected)


@both_routes
@pytest.mark.emulate
@pytest.mark.parametrize("tokens", [(), (0,), (2, 0)])
def test_one_token_or_none(tokens, through_op, device):
    _, arguments = make_call("pre", device, tokens, hidden=128, dtype=bfloat16)
    pair = make_pair(arguments["residual"], 32)
    versions = [tensor._version for tensor in pair]
    result = call_by_route(through_op, mhc.pre, **arguments, fp8_out=pair)
    assert all(tensor._version > old for tensor, old in zip(pair, versions, strict=True))
    if not tokens:
        assert_is_copy(pair, result)


def frozen(tensor):
    with torch.inference_mode():
        return tensor.clone()


REFUSALS = [
    (lambda v, s: v, TypeError, r"fp8_out must be a tuple \(values, scales\), got Tensor"),
    (lambda v, s: (v, s, s), TypeError, "got one of 3"),
    (lambda v, s: (v, None), TypeError, r"fp8_out\[1\] must be a torch.Tensor, got NoneType"),
    (lambda v, s: (v.view(torch.float8_e5m2), s), TypeError, "float8_e4m3fn, got .*e5m2"),
    (lambda v, s: (v, s.half()), TypeError, "float32 or torch.float8_e8m0fnu, got torch.float16"),
    (lambda v, s: (v[1:], s), ValueError, r"\[0\] must have shape \[5, 256\], got \[4, 256\]"),
    (lambda v, s: (v, s[:, :4]), ValueError, r"\[5, 2\] for groups of 128 or \[5, 8\] for groups"),
    (lambda v, s: (v, s[1:]), ValueError, r"for groups of 32, got \[4, 8\]"),
    (lambda v, s: (v, s[:1].expand(5, 8)), ValueError, r"\[1\] must not overlap itself"),
    (lambda v, s: (v, v.view(float32).view(-1, 8)[:5]), ValueError, "must not overlap fp8_out"),
    (lambda v, s: (v, s.to("meta")), ValueError, r"fp8_out\[1\] must be on"),
    (lambda v, s: (v, frozen(s)), ValueError, "must be writable outside inference mode"),
    (lambda v, s: (v, s.clone().requires_grad_()), ValueError, "None when a gradient is needed"),
]


@both_routes
@pytest.mark.emulate
@pytest.mark.parametrize(("spoil", "error", "message"), REFUSALS)
def test_a_bad_pair_is_refused_before_anything_is_written(
    spoil, error, message, through_op, device
):
    _, arguments = make_call("post_pre", device, hidden=256)
    pair, out = make_pair(arguments["residual"], 32), poisoned((5, 4, 256), float32, device)
    with pytest.raises(error, match=f"mhc.post_pre: .*{message}"):
        call_by_route(through_op, mhc.post_pre, **arguments, out=out, fp8_out=spoil(*pair))
    assert all(map(is_poison, (*pair, out)))


@both_routes
def test_a_bad_call_leaves_a_good_pair_alone(through_op, device):
    _, arguments = make_call("post_pre", device, hidden=256)
    pair = make_pair(arguments["residual"])
    run = partial(call_by_route, through_op, mhc.post_pre, **arguments, fp8_out=pair)
    with pytest.raises(ValueError, match="out must have shape"):
        run(out=arguments["x"].clone())
    arguments["fn"].requires_grad_()
    with pytest.raises(ValueError, match="fp8_out must be None when a gradient is needed"):
        run()
    assert all(map(is_poison, pair))
    with torch.no_grad():
        assert_is_copy(pair, run())


@pytest.mark.parametrize(
    ("hidden", "message"),
    [
        (48, "needs a hidden size that 32 divides, got 48"),
        (160, r"shape \[5, 5\] for groups of 32"),
    ],
)
def test_a_group_must_divide_the_width(hidden, message, device):
    _, arguments = make_call("pre", device, hidden=hidden)
    with pytest.raises(ValueError, match=message):
        mhc.pre(**arguments, fp8_out=make_pair(arguments["residual"], hidden))


class Boundary(torch.nn.Module):
    """It makes its own pair, with transposed scales."""

    def __init__(self, scale_dtype):
        super().__init__()
        self.scale_dtype = scale_dtype

    def forward(self, x, residual, *rest):
        values = torch.empty_like(x, dtype=float8_e4m3fn)
        scales = x.new_empty(x.shape[1] // 128, x.shape[0], dtype=self.scale_dtype).T
        return mhc.post_pre(x, residual, *rest, fp8_out=(values, scales)), (values, scales)


@pytest.mark.parametrize("scale_dtype", [float32, float8_e8m0fnu])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(backend, scale_dtype, device):
    torch.compiler.reset()
    compile_whole = partial(torch.compile, backend=backend, fullgraph=True, dynamic=True)

    def into(values, memory, **arguments):  # Inductor writes to no input of e8m0
        return mhc.post_pre(**arguments, fp8_out=(values, memory.view(scale_dtype)))

    given, own = compile_whole(into), compile_whole(Boundary(scale_dtype))
    for tokens in (7, 33):
        _, arguments = make_call("post_pre", device, (tokens,), hidden=256, dtype=bfloat16)
        pair = make_pair(arguments["residual"], 32, scale_dtype)
        memory = pair[1] if scale_dtype == float32 else pair[1].view(torch.uint8)
        assert_is_copy(pair, given(pair[0], memory, **arguments))
        result, pair = own(*tensors_of(arguments))
        assert_is_copy(pair, result)


def test_exported_and_saved(device):
    inputs = tuple(tensors_of(make_call("post_pre", device, hidden=256, dtype=bfloat16)[1]))

    class Exported(Boundary):
        def forward(self, *inputs):
            result, pair = super().forward(*inputs)
            return result.layer_input, pair

    torch.export.save(torch.export.export(Exported(float32), inputs), file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue()))
    for each in (program, program.run_decompositions()):
        layer_input, pair = each.module()(*inputs)
        assert_is_copy(pair, layer_input)
