"""Ways in which block tables have corrupted a KV cache elsewhere."""

import gc

import pytest
import torch

import slotmap
from slotmap import BlockTable, MultiGroupBlockTable
from slotmap.integrations.vllm import BlockTables
from tests.block_table.model import capture, simple_tables, stall, vectors


def replayable(device, call):
    """`call` as a graph replay on a GPU, and as itself on the CPU."""
    if device.type == "cpu":
        return call
    graph, result = capture(call)
    return lambda: (graph.replay(), result)[1]


def test_a_shorter_batch_leaves_no_stale_slots(device):
    table = BlockTable(4, 2, 4, 8, device=device)
    table.add_row([7, 2], 0)
    table.add_row([5], 1)
    table.commit_block_table()
    starts, positions = vectors(device, [0, 5, 6], [0, 1, 2, 3, 4, 0, 0, 0])
    step = replayable(device, lambda: table.compute_slot_mapping(2, starts, positions))
    assert step().tolist() == [28, 29, 30, 31, 8, 20, -1, -1]
    starts[1:] = 1
    positions[0] = 5
    assert step().tolist() == [9] + [-1] * 7


def test_a_decode_past_its_blocks_does_not_reach_the_owner_of_block_0(device):
    table = BlockTable(4, 2, 4, 8, device=device)
    table.set_rows([[0], [5]])
    table.commit_block_table()
    positions, out = vectors(device, [0, 4], [7] * 3000, dtype=torch.int32)
    step = replayable(device, lambda: table.compute_slot_mapping(2, None, positions, out=out))
    assert step().tolist() == [0, -1] and (out[2:] == -1).all()
    assert table.num_unmapped() == 1


@pytest.mark.sanitize
def test_a_slot_that_int32_cannot_hold_is_counted_and_does_not_wrap(device):
    tables = simple_tables(device, (16, 32))
    tables.set_rows([[[2**27 - 1]] * 2, [[2**28], [1]]])
    tables.commit_block_table()
    positions, out = vectors(device, [15, 0], [[7] * 3000] * 2, dtype=torch.int32)
    tables.compute_slot_mapping(2, None, positions, out=out)
    assert out[:, :2].tolist() == [[2**31 - 1, -1], [-1, 32]] and (out[:, 2:] == -1).all()
    assert tables.num_unmapped() == 2


def test_captured_slots_are_sized_in_tokens(device):
    table = BlockTable(4, 2, 8, 64, device=device)
    starts, positions = vectors(device, [0, 0, 0], [0] * 64)
    written = torch.zeros(1 + 17 * 4, dtype=torch.int64, device=device)  # the first takes padding

    def write_cache():
        slots = table.compute_slot_mapping(2, starts, positions)
        assert slots.shape == table.get_slot_mapping(64).shape == (64,)
        written.index_fill_(0, slots + 1, 1)

    step = replayable(device, write_cache)
    table.add_row(range(1, 9), 0)
    table.add_row(range(9, 17), 1)
    table.commit_block_table()
    starts.copy_(torch.tensor([0, 30, 40]))
    positions[:40] = torch.tensor([*range(30), *range(10)])
    step()
    assert written[1:].nonzero().flatten().tolist() == [*range(4, 34), *range(36, 46)]


def test_a_dummy_run_has_no_slots(device):
    table = BlockTable(4, 2, 4, 8, device=device)
    captured = table.get_slot_mapping(8)
    assert captured.tolist() == [-1] * 8
    table.add_row([7, 2], 0)
    table.commit_block_table()
    starts, positions = vectors(device, [0, 8], range(8))
    for dummy_run in (
        table.warmup_compute_slot_mapping,
        lambda: table.compute_slot_mapping(0, starts, positions),
        lambda: table.compute_slot_mapping(1, starts, positions[:0]),
    ):
        table.compute_slot_mapping(1, starts, positions)
        assert captured.tolist() == [28, 29, 30, 31, 8, 9, 10, 11]
        dummy_run()
        assert captured.tolist() == [-1] * 8
        assert table.get_slot_mapping(8).data_ptr() == captured.data_ptr()


def test_vacated_rows_lose_their_ids(device):
    tables = simple_tables(device)
    tables.add_row([[5, 6]], 2)
    tables.commit_block_table()
    tables.move_row(2, 0)
    tables.commit_block_table()
    assert tables[0].get_device_tensor(3)[:, :3].tolist() == [[5, 6, 0], [0, 0, 0], [0, 0, 0]]

    tables.prepare(*vectors(device, [0, 0, 0], [0] * 4, []))
    (gathered,), _ = tables.prepare(*vectors(device, [0], [0, 0], []), num_reqs_padded=4)
    assert gathered[0, :2].tolist() == [5, 6]
    assert gathered.shape[0] == 4 and not gathered[1:].any()


def test_rows_that_a_runner_has_padded_come_back(device):
    table = BlockTable(4, 2, 4, 8, device=device)
    batch = vectors(device, [0, 1, 2], [0, 0])
    for _ in range(3):
        table.set_rows([[1], [3]])
        table.commit_block_table()
        assert table.compute_slot_mapping(2, *batch).tolist() == [4, 12]
        table.get_device_tensor(2)[1:].fill_(0)


def test_a_commit_heals_what_a_graph_will_read(device):
    tables = simple_tables(device)
    tables.add_row([[7, 2]], 0)
    tables.commit_block_table()
    batch = vectors(device, [0], [0, 1], [4])
    (gathered,), _ = tables.prepare(*batch, num_reqs_padded=4)
    written = gathered, tables[0].block_table.gpu
    for table in written:
        table.fill_(9)
    step = replayable(device, lambda: tables.prepare(*batch))  # a capture must not count as healing
    for _ in range(2):
        tables.commit_block_table()
        assert step()[1].tolist() == [[8]]
        assert [table.sum().item() for table in written] == [7 + 2] * 2
        for table in written:
            table.fill_(9)


def test_an_edit_to_the_start_of_a_row_is_uploaded(device):
    table = BlockTable(4, 1, 5, 8, device=device)
    for ids in ([3, 4, 5], [0, 0, 5, 6]):
        table.add_row(ids, 0)
        table.commit_block_table(1)
    assert table.get_device_tensor(1).tolist() == [[0, 0, 5, 6, 0]]


def test_an_overflow_names_the_row_and_changes_no_group(device):
    tables = MultiGroupBlockTable(3, 8, True, device, [32, 32], [32, 32], [8, 4])
    tables.add_row([[9], [1, 2, 3]], 2)
    with pytest.raises(ValueError, match="row 2 of group 1, whose capacity is 4 blocks"):
        tables.append_row([[8], [4, 5]], 2)
    tables.commit_block_table()
    assert [t[2, :4].tolist() for t in tables.get_device_tensor(3)] == [[9, 0, 0, 0], [1, 2, 3, 0]]


@pytest.mark.parametrize(
    ("rank", "expected"),
    [(0, [640, 704, 767, -1, -1, 1152, 1216]), (1, [-1, -1, -1, 640, 712, -1, -1])],
)
def test_context_parallelism_with_split_blocks(device, rank, expected):
    table = BlockTable(128, 1, 2, 8, True, device, 64, 128, cp_world_size=2, cp_rank=rank)
    table.add_row([5, 9], 0)
    table.commit_block_table()
    batch = vectors(device, [0, 7], [0, 64, 127, 128, 200, 256, 320])
    assert table.compute_slot_mapping(1, *batch).tolist() == expected
    assert table.num_unmapped() == 0


def test_a_replicated_group_is_not_sharded(device):
    tables = simple_tables(device, (4, 4), cp_world_size=2, cp_rank=1, cp_sharded=[True, False])
    tables.add_row([[3, 5], [3, 5]], 0)
    _, slots = tables.prepare(*vectors(device, [0], [0, 6], range(6)))
    assert slots.tolist() == [[-1, 12, -1, 13, -1, 14], [12, 13, 14, 15, 20, 21]]


@pytest.mark.gpu
@pytest.mark.parametrize("pin_memory", [True, False])
@pytest.mark.parametrize("num_blocks", [3, 2000, 20_000])
def test_the_host_can_run_ahead(pin_memory, num_blocks):
    table = BlockTable(1, 1, num_blocks, num_blocks, pin_memory, "cuda")
    starts, positions = vectors("cuda", [0, num_blocks], range(num_blocks))
    ids = torch.randint(2**31, (50, num_blocks))
    seen = torch.zeros_like(ids, device="cuda")
    stall()
    for round_ids, out in zip(ids, seen, strict=True):
        table.add_row(round_ids, 0)
        table.commit_block_table()
        table.compute_slot_mapping(1, starts, positions, out=out)
    assert torch.equal(seen.cpu(), ids)


def test_a_graph_outlives_the_loss_of_all_device_memory(device):
    def live_tensors():
        return {id(found): found for found in gc.get_objects() if type(found) is torch.Tensor}

    before = live_tensors()
    tables = simple_tables(device, (4, 8))
    buffers = [tensor for key, tensor in live_tensors().items() if key not in before]
    assert len(buffers) > 4  # the private ones too
    batch = vectors(device, [1], [0, 2], [3, 4, 0])
    step = replayable(device, lambda: tables.prepare(*batch, num_reqs_padded=4))
    tables.add_row([[1, 1, 1], [1, 1, 1]], 1)
    tables.commit_block_table()
    for buffer in buffers:
        buffer.fill_(-1)
    step()  # its results mean nothing, but it must stay in bounds

    tables.clear()
    tables.add_row([[7, 2], [5]], 1)
    tables.commit_block_table()
    gathered, slots = step()
    assert slots.tolist() == [[31, 8, -1], [43, 44, -1]]
    assert [table.sum().item() for table in gathered] == [9, 5]
    assert tables.num_unmapped() == 0


def test_an_idle_rank_has_no_tokens(device):
    tables, adapter = simple_tables(device), BlockTables([4], 4, 8, [4], device)
    rows, starts, positions = vectors(device, [], [0], [])

    def idle_step():
        adapter.apply_staged_writes()
        return [
            tables.prepare(rows, starts, positions)[1],
            tables[0].compute_slot_mapping(0, starts, positions, out=positions.new_empty(0)),
            slotmap.compute_slot_mapping(tables[0].get_device_tensor(0), starts, positions, 4),
            *adapter.gather_block_tables(rows, 0),
            adapter.compute_slot_mappings(rows, starts, positions, 0),
        ]

    for step in (idle_step, replayable(device, idle_step)):
        assert [result.numel() for result in step()] == [0] * 5


def test_slots_have_64_bits(device):
    table = BlockTable(2**20, 1, 8192, 2, device=device)
    table.add_row([1] * 8191 + [2**31 - 1], 0)
    table.commit_block_table()
    slots = table.compute_slot_mapping(1, *vectors(device, [0, 2], [2**33 - 1, 2**33]))
    assert slots.tolist() == [2**51 - 1, -1]


@pytest.mark.gpu
def test_offsets_into_a_table_have_64_bits():
    table = BlockTable(1, 2**15, 2**16, 1, device="cuda")  # 8 GiB
    table.add_row(range(2**16), 2**15 - 1)
    table.commit_block_table()
    rows, starts, positions = vectors("cuda", [2**15 - 1], [0, 1], [2**16 - 1])
    assert table.compute_slot_mapping(1, starts, positions, idx_mapping=rows).item() == 2**16 - 1


@pytest.mark.gpu
def test_no_load_runs_ahead_of_its_producer():
    """Each launch's positions are the slots of the one before, over 1,000 replays."""
    table = BlockTable(1, 1, 4096, 4096, device="cuda")
    table.add_row([*range(1, 4096), 0], 0)
    table.commit_block_table()
    starts, a, b = vectors("cuda", [0, 4096], range(4096), range(4096))

    def two_hops():
        table.compute_slot_mapping(1, starts, a, out=b)
        slotmap.compute_slot_mapping(table.block_table.gpu, starts, b, 1, out=a)

    graph, _ = capture(lambda: [two_hops() for _ in range(4)])
    for _ in range(1000):
        graph.replay()
    assert a.tolist() == [(position + 8000) % 4096 for position in range(4096)]


@pytest.mark.gpu
def test_new_slots_are_not_reused_while_a_side_stream_reads_them():
    table, starts, positions = vectors("cuda", [[7]], [0, 2], [0, 1])
    slots, side = slotmap.compute_slot_mapping(table, starts, positions, 4), torch.cuda.Stream()
    seen = torch.zeros_like(slots)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        stall()
        seen.copy_(slots)
    slots.record_stream(side)
    del slots
    slotmap.compute_slot_mapping(table, starts, positions, 8)
    side.synchronize()
    assert seen.tolist() == [28, 29]
