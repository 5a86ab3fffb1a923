"""`slotmap.compute_slot_mapping`, eagerly and as a torch op."""

from functools import partial

import pytest
import torch

import slotmap
from tests.block_table.model import capture, kernels_of, vectors

POISON = 2**30


def random_call(device, counts, block_size=6, dtype=torch.int32):
    """The arguments, and the slots that they must give."""
    table = torch.randint(2**31, (len(counts), 10))
    rows = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    positions = torch.randint(10 * block_size, rows.shape)
    slots = table[rows, positions // block_size] * block_size + positions % block_size
    tensors = (table, torch.tensor([0, *counts]).cumsum(0), positions)
    return (*(t.to(device, dtype) for t in tensors), block_size), slots.to(device)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("counts", [[1] * 300, [700], [0, 3, 0, 0, 400, 1, 1, 0]])
def test_slots_follow_the_formula(device, dtype, counts):
    (*tensors, block_size), expected = random_call(device, counts, dtype=dtype)
    assert torch.equal(slotmap.compute_slot_mapping(*tensors, block_size), expected)
    strided = [torch.stack((t, t + 1), dim=-1)[..., 0] for t in tensors]
    assert torch.equal(slotmap.compute_slot_mapping(*strided, block_size), expected)


def test_unused_blocks_and_stale_slots_never_leak(device):
    *inputs, out = vectors(device, [[7, 2, POISON]], [0, 2], [15, 16], [99, 99, 99])
    slots = slotmap.compute_slot_mapping(*inputs, 16, out=out)
    assert out.tolist() == [7 * 16 + 15, 2 * 16, -1]
    assert slots.shape == (2,) and slots.data_ptr() == out.data_ptr()


def test_tokens_without_a_block_get_no_slot(device):
    table, starts = vectors(device, [[3, -1, 2**61], [0, 1, 2]], [1, 6, 7, 99])
    # Before the first request; negative; fine; two bad ids; past the width; id 0; no such row.
    (positions,) = vectors(device, [0, -1, 1, 4, 8, 12, 2, 0])
    slots = slotmap.compute_slot_mapping(table, starts, positions, 4)
    assert slots.tolist() == [-1, -1, 13, -1, -1, -1, 2, -1]


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("has_starts", [False, True])
@pytest.mark.parametrize("has_mapping", [False, True])
def test_every_form_of_batch_follows_the_formula(device, dtype, has_starts, has_mapping):
    table = torch.randint(2**20, (300, 10), dtype=torch.int32)
    rows = torch.randint(300, (280,)) if has_mapping else torch.arange(280)
    counts = torch.randint(4, (280,)) if has_starts else torch.ones(280, dtype=torch.int64)
    positions = torch.randint(60, (int(counts.sum()),))
    expected = table[rows.repeat_interleave(counts), positions // 6] * 6 + positions % 6
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    out = torch.zeros(2000, 2, dtype=dtype, device=device)[:, 1]
    slots = slotmap.compute_slot_mapping(
        table.to(device),
        starts.to(device) if has_starts else None,
        positions.to(device),
        6,
        out=out,
        idx_mapping=rows.to(device) if has_mapping else None,
    )
    assert slots.dtype == dtype and slots.tolist() == expected.tolist()
    assert (out[len(positions) :] == -1).all()


def test_a_decode_token_without_a_row_gets_no_slot(device):
    table, rows, positions = vectors(device, [[7], [2]], [1, -1, 2, -5, 0], [3] * 6)
    mapped = slotmap.compute_slot_mapping(table, None, positions, 4, idx_mapping=rows)
    assert mapped.tolist() == [11, -1, -1, -1, 31, -1]
    assert slotmap.compute_slot_mapping(table, None, positions, 4).tolist() == [31, 11] + [-1] * 4
    unmapped = slotmap.compute_slot_mapping(table, None, positions, 4, idx_mapping=rows[:0])
    assert unmapped.tolist() == [-1] * 6


def test_a_slot_too_large_for_int32_is_padding(device):
    table, starts, positions = vectors(device, [[2**27 - 1, 2**27, 2**28]], [0, 3], [15, 16, 32])
    out = positions.int()
    slotmap.compute_slot_mapping(table, starts, positions, 16, out=out)
    assert out.tolist() == [2**31 - 1, -1, -1]


@pytest.mark.sanitize
@pytest.mark.parametrize("block_size", [1, 6, 16, 2**31 - 1])
def test_an_int64_id_has_its_slot_as_far_as_int64_holds_it(device, block_size):
    last = (2**63 - 1) // block_size
    ids = [2**31, 2**32 + 1, last - 1, last, min(last + 1, 2**63 - 1), 2**62, 2**63 - 1]
    for offset in (0, block_size - 1):
        table, positions = vectors(device, [[block] for block in ids], [offset] * len(ids))
        exact = [block * block_size + offset for block in ids]
        slots = slotmap.compute_slot_mapping(table, None, positions, block_size)
        assert slots.tolist() == [slot if slot < 2**63 else -1 for slot in exact]


def test_query_start_loc_must_cover_idx_mapping(device):
    table, two = vectors(device, [[7]], [0, 0])
    with pytest.raises(ValueError, match="query_start_loc must have at least 3 entries, got 2"):
        slotmap.compute_slot_mapping(table, two, two, 4, idx_mapping=two)


@pytest.mark.gpu
def test_a_decode_into_int32_is_one_launch_that_a_graph_can_replay():
    table, rows, positions, out = vectors("cuda", [[7], [2]], [1, 0], [3, 0], [0] * 3)
    step = partial(slotmap.compute_slot_mapping, table, None, positions, 4, idx_mapping=rows)
    step = partial(step, out=(out := out.int()))
    (kernel,) = kernels_of(step)
    assert "plain_mapping_kernel" in kernel
    graph, _ = capture(step)
    rows[0] = -1
    graph.replay()
    assert out.tolist() == [-1, 28, -1]


def test_a_decode_with_rows_and_int32_slots_compiles(device):
    torch.compiler.reset()
    table, rows, positions, out = vectors(device, [[7], [2]], [1, 0], [3, 0], [0] * 3)
    out, ops = out.int(), torch.ops.slotmap
    torch.library.opcheck(ops.compute_slot_mapping, (table, None, positions, 4, rows))
    torch.library.opcheck(ops.compute_slot_mapping_out, (table, None, positions, 4, out, rows))
    function = torch.compile(slotmap.compute_slot_mapping, fullgraph=True, backend="aot_eager")
    assert function(table, None, positions, 4, idx_mapping=rows).tolist() == [11, 28]
    assert function(table, None, positions, 4, idx_mapping=rows, out=out).tolist() == [11, 28]
    assert out.tolist() == [11, 28, -1]


def test_opcheck(device):
    arguments, slots = random_call(device, [2, 5])
    torch.library.opcheck(torch.ops.slotmap.compute_slot_mapping, arguments)
    torch.library.opcheck(
        torch.ops.slotmap.compute_slot_mapping_out, (*arguments, slots.new_zeros(9))
    )


@pytest.mark.parametrize("has_out", [False, True])
def test_one_compiled_graph_serves_every_batch(device, has_out):
    torch.compiler.reset()
    function = torch.compile(
        slotmap.compute_slot_mapping, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for number, counts in enumerate([[2, 5], [9, 1, 4, 8], [30, 0, 1]]):
        arguments, expected = random_call(device, counts)
        out = expected.new_zeros(40) if has_out else None
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert torch.equal(function(*arguments, out=out), expected)
        assert out is None or (out[len(expected) :] == -1).all()


def test_export(device):
    class Module(torch.nn.Module):
        def forward(self, table, starts, positions):
            return slotmap.compute_slot_mapping(table, starts, positions, 6)

    shapes = (None, None, {0: torch.export.Dim("tokens")})
    program = torch.export.export(
        Module(), random_call(device, [2, 5])[0][:3], dynamic_shapes=shapes
    )
    arguments, expected = random_call(device, [20, 3])
    assert "slotmap.compute_slot_mapping" in str(program.graph)
    assert torch.equal(program.module()(*arguments[:3]), expected)


def test_eager_calls_skip_the_dispatcher_and_work_in_every_mode(device):
    arguments, expected = random_call(device, [2, 5])
    with torch.autograd.profiler.profile() as profile:
        slotmap.compute_slot_mapping(*arguments)
    assert not [event for event in profile.function_events if "slotmap" in event.name]
    for mode in (torch.inference_mode(), torch.autocast(device.type), torch.device(device)):
        with mode:
            assert torch.equal(slotmap.compute_slot_mapping(*arguments), expected)
