"""The block tables' interface, limits and lifetime."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import slotmap
from slotmap import BlockTable, MultiGroupBlockTable, SlotMappingMode
from slotmap.integrations.vllm import BlockTables
from tests.block_table.model import capture, kernels_of, simple_tables, stall, vectors
from tests.support.child_process import ENVIRONMENT


@pytest.mark.parametrize(
    "ids",
    [
        [6, 4, 2],
        (6, np.int16(4), 2),
        range(6, 0, -2),
        np.arange(2, 7, 2, dtype=np.uint8)[::-1],
        np.array([6, 4, 2], dtype=">i4"),
        torch.tensor([6, 0, 4, 0, 2], dtype=torch.int32)[::2],
        torch.tensor([-6, -4, -2])._neg_view(),
    ],
)
def test_ids_come_in_many_containers(ids):
    table = BlockTable(8, 1, 4, 8, device="cpu", kernel_block_size=4)
    table.add_row(block_ids=ids, row_idx=np.int64(0))
    assert table.get_numpy_array().tolist() == [[12, 13, 8, 9, 4, 5, 0, 0]]
    table.truncate_row(0, 1)
    assert table.num_blocks_per_row.tolist() == [2]


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([1, -1], ValueError, "must be 0 to 1073741823, got -1 at index 1"),
        ([2**30], ValueError, "must be 0 to 1073741823, got 1073741824"),
        ([10**5000], ValueError, "or more"),
        (np.array([2**63], np.uint64), ValueError, "must be 0 to"),
        ([1.0], TypeError, "must be an integer, got float"),
        ([True], TypeError, "must be an integer, got bool"),
        ([torch.tensor(1)], TypeError, "must be an integer, got Tensor"),
        ([np.array(1)], TypeError, "must be an integer, got numpy.ndarray"),
        (np.ones(1), TypeError, "integer dtype, got float64"),
        (torch.ones(1), TypeError, "got torch.float32"),
        (b"12", TypeError, "got bytes"),
        (range(10**30), ValueError, "capacity is 4"),
        (np.broadcast_to(1, 10**12), ValueError, "capacity is 4"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_bad_ids_are_refused(ids, error, message):
    table = BlockTable(8, 1, 4, 8, device="cpu", kernel_block_size=4)
    table.add_row([2**30 - 1], 0)
    with pytest.raises(error, match=f"add_row: .*block_ids.*{message}"):
        table.add_row(ids, 0)
    assert table.get_numpy_array()[0, :3].tolist() == [2**31 - 2, 2**31 - 1, 0]


def test_an_id_that_edits_the_table_while_it_is_read_cannot_overflow_the_row():
    table = BlockTable(4, 1, 2, 8, device="cpu")

    class Meddler:
        def __index__(self):
            table.add_row([1, 2], 0)
            del ids[1:]
            return 3

    ids = [Meddler()]
    with pytest.raises(ValueError, match="capacity"):
        table.append_row(ids, 0)
    ids = [Meddler(), 4]
    with pytest.raises(ValueError, match="must not change"):
        table.add_row(ids, 0)
    assert table.get_numpy_array().tolist() == [[1, 2]]


def test_rows_change_only_through_the_methods():
    table = BlockTable(4, 2, 2, 8, device="cpu")
    views = table.get_numpy_array(), table.num_blocks_per_row
    table.add_row([5], 1)
    table.get_cpu_tensor().fill_(9)
    for view in views:
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 1
        with pytest.raises(ValueError, match="WRITEABLE"):
            view.setflags(write=True)
    del table
    assert [view.tolist() for view in views] == [[[0, 0], [5, 0]], [0, 1]]


def test_widths_cover_128_tokens_and_slot_rows_are_aligned(device):
    modes = [SlotMappingMode.TOKEN_TO_KV_SLOT] * 3 + [SlotMappingMode.NONE]
    sizes = [16, 48, 256, 16]
    tables = MultiGroupBlockTable(2, 5, True, device, sizes, [16, 48, 64, 16], [3] * 4, 1, modes)
    assert [table.block_table.gpu.shape[1] for table in tables] == [8, 8, 12, 3]
    adapter = BlockTables(sizes, 2, 5, [3] * 4, device)
    assert [table.gpu.shape[1] for table in adapter.block_tables] == [3] * 4
    for row in (*tables.get_slot_mapping(5), *adapter.slot_mappings):
        assert row.data_ptr() % 128 == 0


def test_a_table_built_in_inference_mode_works_outside_it(device):
    with torch.inference_mode():
        tables = simple_tables(device)
        tables.get_slot_mapping(8), tables.get_input_block_tables(1)
    assert tables.get_slot_mapping(8).fill_(1).sum() == 8
    assert tables.get_input_block_tables(1)[0].fill_(1).sum() == 32


@pytest.mark.parametrize(
    ("num_rows", "length", "num_tokens"), [(16_384, 128, 16_384), (1, 10**7, 8), (1, 2**20, 2**20)]
)
def test_sizes_far_above_real_use(device, num_rows, length, num_tokens):
    tables = simple_tables(device, (16,), num_rows, num_tokens, length // 16)
    for row in range(num_rows):
        tables.add_row([range(row * length // 16, (row + 1) * length // 16)], row)
    per_row = num_tokens // num_rows
    rows = torch.arange(num_rows, device=device).flip(0)
    positions = torch.arange(length - per_row, length, device=device).repeat(num_rows)
    starts = torch.arange(num_rows + 1, device=device) * per_row
    (gathered,), slots = tables.prepare(rows, starts, positions)
    assert torch.equal(slots[0], rows.repeat_interleave(per_row) * length + positions)
    assert torch.equal(gathered.flip(0).flatten().cpu(), torch.arange(gathered.numel()).int())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_rows": 2**20 + 1}, "max_num_reqs must be 1 to 1048576"),
        ({"num_tokens": 2**24 + 1}, "max_num_batched_tokens must be 1 to 16777216"),
        ({"capacity": 2**28 + 1}, "max_num_blocks must be 1 to 268435456"),
        ({"num_rows": 2**20, "capacity": 2**12}, "widths must be at most 2147483648"),
        ({"block_sizes": [4] * 17, "num_tokens": 2**24}, "groups must be at most 268435456"),
        ({"block_sizes": []}, "block_sizes must have at least 1 entry"),
        ({"cp_world_size": 2, "cp_rank": 2}, "cp_rank must be 0 to 1"),
        ({"cp_world_size": 2, "cp_kv_cache_interleave_size": 3}, "must divide a sharded group's"),
    ],
)
def test_sizes_past_the_limits_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        simple_tables("cpu", **options)


def test_a_constructor_takes_numpy_s_scalars():
    table = BlockTable(np.int8(4), np.int64(2), np.uint32(3), np.int32(8), np.True_, "cpu")
    assert (table.block_table.gpu.shape, table.slot_mapping.gpu.shape) == ((2, 3), (8,))


TOO_LARGE = """
import os, resource, slotmap
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * os.sysconf("SC_PAGE_SIZE") + 5 * 2**28, -1))
table = slotmap.BlockTable(2**27, 1, 1, 8, device="cpu", kernel_block_size=1)
for call in (
    lambda: slotmap.BlockTable(16, 2**20, 2**11, 8, device="cpu"),
    lambda: slotmap.BlockTable(16, 2**17, 2**10, 2**24, device="cpu"),
    lambda: [slotmap.BlockTable(16, 1, 1, 2**24, device="cpu") for _ in range(5)],
    lambda: table.add_row([0], 0),
):
    try:
        call()
    except (MemoryError, RuntimeError) as error:
        print(error)
"""


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan aborts instead")
def test_a_table_too_large_for_memory_says_what_and_how_much():
    """The first table takes 1 GiB of the 1.25 that the process may add."""
    environment = ENVIRONMENT | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, "-c", TOO_LARGE], env=environment, text=True)
    rows, tables, slots, ids = output.splitlines()
    assert "no memory for a block table on cpu: 1048576 rows of 2048 blocks" in rows
    assert "take 8,192 MiB on the host" in rows
    assert "512 MiB on the device" in tables
    assert "the slots 128 MiB" in slots
    assert "add_row: no host memory for the 536870912 bytes" in ids


def test_the_adapter_serves_a_model_without_attention(device):
    adapter = BlockTables([], 4, 8, [], device)
    rows, starts, positions = vectors(device, [0], [0, 2], [0, 1])
    adapter.append_block_ids(0, (), overwrite=True)
    adapter.apply_staged_writes()
    assert adapter.gather_block_tables(rows, 2) == adapter.get_dummy_block_tables(2) == ()
    assert adapter.compute_slot_mappings(rows, starts, positions, 3).shape == (0, 3)
    assert adapter.get_dummy_slot_mappings(5).shape == (0, 5)
    assert (adapter.num_kv_cache_groups, adapter.input_block_tables) == (0, [])


def test_the_adapter_s_own_tables_can_be_its_out(device):
    adapter = BlockTables([4], 2, 8, [3], device)
    adapter.append_block_ids(0, ([1, 2, 3],), overwrite=True)
    adapter.apply_staged_writes()
    full, empty = vectors(device, [0, 0], [1])
    adapter.gather_block_tables(full, 2, out=tuple(adapter.input_block_tables))
    assert adapter.input_block_tables[0].sum() == 12
    adapter.gather_block_tables(empty, 1)
    assert adapter.input_block_tables[0].sum() == 0


def test_the_adapter_imports_neither_vllm_nor_cuda():
    code = (
        "import sys, torch, slotmap.integrations.vllm;"
        "assert 'vllm' not in sys.modules and not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_tables_refuse_to_be_duplicated(duplicate):
    tables = simple_tables("cpu")
    for table in (tables, tables[0], BlockTables([4], 1, 1, [1], "cpu")):
        with pytest.raises(TypeError, match="cannot be pickled or copied"):
            duplicate(table)


def test_a_dropped_table_is_freed_at_once_and_its_groups_live_on(device):
    tables = simple_tables(device)
    group, dropped = tables[0], weakref.ref(tables)
    gc.disable()
    try:
        del tables
        assert dropped() is None
    finally:
        gc.enable()
    group.add_row([3], 0)
    group.commit_block_table()
    assert group.compute_slot_mapping(1, *vectors(device, [0, 1], [1])).tolist() == [13]


def test_two_threads_share_a_table(device):
    tables, wrong = simple_tables(device, (4, 4), capacity=64), []

    def serve(row):
        rows, starts, positions = vectors(device, [row], [0, 1], [255])
        out = torch.empty(2, 1, dtype=torch.int64, device=device)
        for block in range(row, 1000, 2):
            tables.add_row([np.full(63, row), torch.full((63,), row)], row)
            tables.append_row([[block], [block]], row)
            tables.commit_block_table()
            tables.compute_slot_mapping(1, starts, positions, idx_mapping=rows, out=out)
            wrong.append(out.tolist() != [[block * 4 + 3]] * 2)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        threads = [threading.Thread(target=serve, args=(row,)) for row in (0, 1)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert wrong == [False] * 1000


def test_a_copy_of_the_host_s_rows_is_a_state_that_they_had():
    tables, is_over = simple_tables("cpu", (4, 4), num_rows=2, capacity=2**16), threading.Event()
    tables.set_rows([[[block] * 2**16] * 2 for block in (1, 2)])

    def swap():
        while not is_over.is_set():
            tables.swap_row(0, 1)

    def rows(copies):
        return [[np.unique(row).tolist() for row in copy.numpy()[:, ::512]] for copy in copies]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(swap)
        try:
            groups = [rows(tables.get_cpu_tensor()) for _ in range(200)]
            singles = [rows([tables[0].get_cpu_tensor()])[0] for _ in range(200)]
        finally:
            is_over.set()
            sys.setswitchinterval(interval)
    states = [[1], [2]], [[2], [1]]
    assert [copy for copy in singles if copy not in states] == []
    assert [pair for pair in groups if pair[0] != pair[1] or pair[0] not in states] == []


DAEMONS = """
import sys, threading, time, numpy as np, slotmap

class Slow:
    def __index__(self):
        time.sleep(0.001)
        return 1

    def __del__(self, sleep=time.sleep):
        sleep(0.1)  # Python is finalizing by now, and every daemon gets to ask for the GIL

def loop(call):
    call()
    started.release()
    while True:
        call()

table = slotmap.BlockTable(1, 1, 2048, 1, device=sys.argv[1])
started, sys.slow = threading.Semaphore(0), Slow()
ids, index = np.arange(2048), type("Index", (), {"__index__": Slow.__index__})()
for call in (
    lambda: table.add_row(ids, 0),
    lambda: table.set_rows([[index]]),
    table.commit_block_table,
):
    threading.Thread(target=loop, args=(call,), daemon=True).start()
    started.acquire()
"""


def test_python_exits_cleanly_while_daemon_threads_use_a_table(device):
    command = [sys.executable, "-c", DAEMONS, device.type]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["step", "commit", "fill", "free function"])
def test_a_launch_that_a_full_stream_blocks_lets_other_threads_run(kind):
    tables = simple_tables("cuda")
    rows, starts, positions, out = vectors("cuda", [0], [0, 1], [1], [0])
    plain = tables[0].block_table.gpu, starts, positions, 4
    call = {
        "step": lambda: tables.prepare(rows, starts, positions),
        "commit": lambda: (tables.add_row([[3]], 0), tables.commit_block_table()),
        "fill": tables.warmup_compute_slot_mapping,
        "free function": lambda: slotmap.compute_slot_mapping(*plain, out=out),
    }[kind]
    call()
    torch.cuda.synchronize()
    calls_done, seen, is_over = [0], [], threading.Event()

    def watch():
        while not is_over.wait(0.01):
            seen.append(calls_done[0])

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        stall(1000)
        for _ in range(5000):
            call()
            calls_done[0] += 1
    finally:
        is_over.set()
        watcher.join()
    # The watcher woke again and again during the one call that found the queue full.
    assert max(Counter(count for count in seen if 0 < count < 5000).values(), default=0) >= 10


@pytest.mark.gpu
def test_a_thread_that_edits_behind_a_blocked_launch_loses_nothing():
    tables = simple_tables("cuda", capacity=4096)
    batch = vectors("cuda", [0], [0, 1], [0])

    def grow(row):
        for block in range(4096):
            tables.append_row([[block]], row)
            tables.prepare(*batch)

    stall(300)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(grow, (0, 1)))
    assert tables[0].get_device_tensor(2).tolist() == [list(range(4096))] * 2


@pytest.mark.gpu
def test_a_table_can_be_dropped_while_a_side_stream_uses_it():
    tables, side = simple_tables("cuda"), torch.cuda.Stream()
    *batch, out = vectors("cuda", [0, 2], [3, 4], [[0, 0]])
    torch.zeros(1, dtype=torch.int32, device="cuda").fill_(77)  # loading a kernel may synchronize
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        stalled = stall(300)
        tables.add_row([[7, 2]], 0)
        tables.commit_block_table()
        tables.compute_slot_mapping(1, *batch, out=out)
    del tables
    others = [torch.empty(128, dtype=torch.int32, device="cuda").fill_(77) for _ in range(200)]
    assert not stalled.query()
    torch.cuda.synchronize()
    assert out.tolist() == [[31, 8]]
    assert (torch.cat(others) == 77).all()


@pytest.mark.gpu
def test_a_decode_step_is_one_launch_with_no_allocation_and_no_wait():
    tables = simple_tables("cuda", (4, 8, 16, 32))
    batch = vectors("cuda", [1, 0], [0, 1, 2], [0, 0])
    tables.prepare(*batch)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    stalled = stall(300)
    for block in range(30):
        tables.append_row([[block]] * 4, 0)
        tables.prepare(*batch)
    assert not stalled.query()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations

    tables.append_row([[1]] * 4, 1)
    (kernel,) = kernels_of(lambda: tables.prepare(*batch))
    assert "step_kernel" in kernel


@pytest.mark.gpu
def test_what_a_graph_cannot_replay_is_refused_and_the_capture_goes_on():
    tables = simple_tables("cuda")
    rows, starts, positions = vectors("cuda", [0], [0, 1], [1])
    tables.add_row([[3]], 0)

    def record():
        for call in (
            tables.commit_block_table,
            lambda: tables.prepare(rows, starts, positions),
            tables.clear,
            tables.num_unmapped,
            lambda: simple_tables("cuda"),
        ):
            with pytest.raises(RuntimeError, match="during graph capture"):
                call()
        return tables.compute_slot_mapping(1, starts, positions)

    graph, slots = capture(record)
    graph.replay()
    assert slots.tolist() == [[-1]]
    tables.commit_block_table()
    graph.replay()
    assert slots.tolist() == [[13]]
