"""Ordinary torch calls on the tensors that a table hands out, and on those that it is given."""

import contextlib
import multiprocessing

import pytest
import torch
from torch._subclasses import FakeTensorMode

import slotmap
from slotmap import BlockTable, _torch, mhc
from slotmap.integrations.vllm import BlockTables
from tests.block_table.model import RESHAPES, STORAGE_MOVES, simple_tables, vectors


class Tables:
    """A table of each kind with the row [7, 2] committed, in blocks of 16."""

    def __init__(self, device):
        self.device = device
        self.single = BlockTable(16, 2, 4, 8, device=device)
        self.multi = simple_tables(device, (16, 16), num_rows=2, capacity=8)
        self.adapter = BlockTables([16, 16], 2, 8, [8, 8], device)
        self.single.add_row([7, 2], 0)
        self.multi.add_row([[7, 2]] * 2, 0)
        self.adapter.append_block_ids(0, ([7, 2],) * 2, overwrite=True)
        self.single.commit_block_table()
        self.multi.commit_block_table()
        self.adapter.apply_staged_writes()

    def batch(self, positions):
        return vectors(self.device, [0], [0, len(positions)], positions)

    def step(self, *positions, **options):
        return self.single.compute_slot_mapping(1, *self.batch(positions)[1:], **options)

    def group_step(self, *positions):
        return self.multi[1].compute_slot_mapping(1, *self.batch(positions)[1:])

    def prepare(self, *positions):
        return self.multi.prepare(*self.batch(positions))

    def gather(self, **options):
        return self.adapter.gather_block_tables(self.batch([])[0], 1, **options)

    def map_padded(self, *positions, **options):
        return self.adapter.compute_slot_mappings(*self.batch(positions), 2, **options)

    def run_all(self, *positions):
        """Every result that a caller can see after a step, as lists."""
        self.step(*positions), self.prepare(*positions), self.gather(), self.map_padded(*positions)
        return {name: hand_out(self).tolist() for name, hand_out in HANDED_OUT.items()}


@pytest.fixture
def tables(device):
    return Tables(device)


# Every way to get a tensor from a table. The first word names the table.
HANDED_OUT = {
    "single step": lambda t: t.step(15, 16),
    "single get_slot_mapping": lambda t: t.single.get_slot_mapping(2),
    "single slot_mapping": lambda t: t.single.slot_mapping.gpu,
    "single get_device_tensor": lambda t: t.single.get_device_tensor(2),
    "single block_table": lambda t: t.single.block_table.gpu,
    "multi prepare, slots": lambda t: t.prepare(15, 16)[1],
    "multi prepare, gathered": lambda t: t.prepare(15, 16)[0][1],
    "multi get_input_block_tables": lambda t: t.multi.get_input_block_tables(2)[1],
    "multi slot_mapping": lambda t: t.multi.slot_mapping.gpu,
    "multi get_device_tensor": lambda t: t.multi.get_device_tensor(2)[1],
    "multi step of a group": lambda t: t.group_step(15, 16),
    "adapter gather": lambda t: t.gather()[1],
    "adapter slots": lambda t: t.map_padded(15, 16),
    "adapter dummy tables": lambda t: t.adapter.get_dummy_block_tables(2)[1],
    "adapter dummy slots": lambda t: t.adapter.get_dummy_slot_mappings(8),
}
ATTRIBUTES = {
    "adapter block_tables": lambda t: t.adapter.block_tables[1].gpu,
    "adapter input_block_tables": lambda t: t.adapter.input_block_tables[1],
    "adapter slot_mappings": lambda t: t.adapter.slot_mappings,
}
STEPS = {"single": Tables.step, "multi": Tables.prepare, "adapter": Tables.map_padded}


@pytest.mark.parametrize("change", RESHAPES)
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_result_changed_in_place_does_not_come_back(tables, device, change, is_kept):
    kept = []
    for hand_out in (HANDED_OUT | ATTRIBUTES).values():
        kept.append(hand_out(tables))
        RESHAPES[change](kept[-1])
        if not is_kept:
            kept.clear()
    assert tables.step(0, 1).tolist() == [112, 113]
    assert tables.run_all(0, 1) == Tables(device).run_all(0, 1)


def assert_healed(tables):
    tables.single.commit_block_table()
    tables.adapter.apply_staged_writes()
    assert tables.run_all(0, 17) == Tables(tables.device).run_all(0, 17)
    assert tables.adapter.block_tables[1].gpu.tolist() == [[7, 2] + [0] * 6, [0] * 8]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", HANDED_OUT | ATTRIBUTES)
def test_a_write_to_any_result_is_healed(device, name, mode):
    with mode():
        tables = Tables(device)
        view = (HANDED_OUT | ATTRIBUTES)[name](tables)
        for value in (9, -1):  # the second time through a view that has been held for steps
            view.fill_(value)
            assert_healed(tables)


def test_a_write_is_healed_under_a_torch_that_counts_none(device, monkeypatch):
    monkeypatch.setattr(_torch, "version_property", _torch.EVER_NEW_VERSION)
    tables = Tables(device)
    for hand_out in HANDED_OUT.values():
        hand_out(tables).data.fill_(9)
        assert_healed(tables)


def test_a_write_to_one_group_is_healed_through_either_table(tables):
    for writer, healer in ((tables.multi, tables.multi[1]), (tables.multi[1], tables.multi)):
        view = writer.get_device_tensor(2)[-1].fill_(9)
        healer.commit_block_table()
        assert not (view == 9).any()


@pytest.mark.sanitize
def test_a_table_larger_than_a_launch_is_healed_along_with_its_pending_edits(device):
    table = BlockTable(1, 3, 20_000, 8, device=device)
    table.set_rows([range(9000), [5], range(19_000)])
    table.commit_block_table()
    table.truncate_row(2, 10_000)
    table.block_table.gpu.fill_(-3)
    table.append_row([6], 1)
    table.commit_block_table()
    assert torch.equal(table.block_table.gpu.cpu(), table.get_cpu_tensor())


def test_a_write_costs_the_adapter_only_the_rows_that_it_returns(tables):
    """vLLM's DeepSeek-V4 clamps a gather's result every step. `.data` shows what is rewritten."""
    whole = tables.adapter.input_block_tables[1]
    whole.data[1] = 5
    tables.gather()[1].fill_(9)
    tables.adapter.apply_staged_writes()
    assert tables.gather()[1].tolist() == [[7, 2] + [0] * 6]
    assert whole[1].tolist() == [5] * 8
    assert not tables.adapter.gather_block_tables(tables.batch([])[0], 2)[1][1].any()


def test_the_table_does_not_take_its_own_writes_for_a_caller_s(tables):
    """Or every step would rewrite everything, this mark that no counter shows included."""
    (_, gathered), _ = tables.prepare(0)
    views = gathered, tables.multi[1].block_table.gpu
    for view in views:
        view.data[0, -1] = 5
    for _ in range(2):
        tables.multi[1].append_row([3], 0)
        tables.multi[1].commit_block_table()
        tables.multi.append_row([[4], [4]], 0)
        tables.prepare(0)
    assert [view[0].tolist() for view in views] == [[7, 2, 3, 4, 3, 4, 0, 5]] * 2


def test_two_results_that_are_held_at_once_are_two_objects(tables):
    held = [tables.step(15, 16) for _ in range(4)]
    held[0].unsqueeze_(0)
    assert [result.shape for result in held] == [(1, 2), (2,), (2,), (2,)]


@pytest.mark.parametrize("takes_real_tensors", [False, True])
def test_a_fake_result_does_not_come_back(tables, takes_real_tensors):
    batch = tables.batch([15, 16])
    for call in (
        lambda: tables.single.get_slot_mapping(2),
        lambda: tables.single.compute_slot_mapping(1, *batch[1:]),
        lambda: tables.multi.prepare(*batch),
    ):
        # The strict mode refuses to make a view of a real tensor.
        with (
            contextlib.suppress(AssertionError),
            FakeTensorMode(allow_non_fake_inputs=takes_real_tensors),
        ):
            call()
    (gathered, _), slots = tables.prepare(0, 1)
    results = tables.step(0, 1), tables.single.get_slot_mapping(2), slots[1], gathered[0, :2]
    assert {type(result) for result in results} == {torch.Tensor}
    assert [result.tolist() for result in results] == [[112, 113]] * 3 + [[7, 2]]


def test_export_leaves_nothing_behind(tables, device):
    class Module(torch.nn.Module):
        def forward(self, x):
            return x + tables.single.get_slot_mapping(2)

    torch.export.export(Module(), (torch.zeros(2, device=device),))
    assert tables.step(0, 1).tolist() == tables.single.get_slot_mapping(2).tolist() == [112, 113]


def test_a_view_made_in_inference_mode_serves_autograd_afterwards(tables, device):
    with torch.inference_mode():
        tables.step(16)
    weights = torch.zeros(128, device=device, requires_grad=True)
    weights[tables.step(15)].sum().backward()
    assert weights.grad.nonzero().flatten().tolist() == [127]


@pytest.mark.parametrize("move", STORAGE_MOVES)
@pytest.mark.parametrize("name", HANDED_OUT | ATTRIBUTES)
def test_a_table_whose_storage_has_moved_says_so(tables, name, move):
    STORAGE_MOVES[move]((HANDED_OUT | ATTRIBUTES)[name](tables))
    for kind, step in STEPS.items():
        if name.startswith(kind):
            with pytest.raises(RuntimeError, match=r"storage of .* was moved or resized"):
                step(tables, 0, 1)
        else:
            step(tables, 0, 1)


@pytest.mark.parametrize("name", HANDED_OUT | ATTRIBUTES)
def test_shared_memory_moves_the_storage_on_the_cpu_alone(tables, device, name):
    (HANDED_OUT | ATTRIBUTES)[name](tables).share_memory_()
    if device.type == "cuda":
        assert tables.run_all(0, 1) == Tables(device).run_all(0, 1)
    else:
        with pytest.raises(RuntimeError, match="share_memory_"):
            STEPS[name.split()[0]](tables, 0, 1)


def test_a_clone_may_go_through_a_queue_and_a_result_may_not():
    tables, queue = Tables(torch.device("cpu")), multiprocessing.SimpleQueue()
    queue.put(tables.step(15, 16).clone())
    assert queue.get().tolist() == [127, 32]
    queue.put(tables.step(0, 1))
    assert queue.get().tolist() == [112, 113]
    with pytest.raises(RuntimeError, match=r"the slot buffer .* multiprocessing queue"):
        tables.step(0, 1)


def test_nothing_writes_to_a_storage_that_has_moved(tables):
    multi, adapter = tables.multi, tables.adapter
    for view in (multi.get_input_block_tables(1)[0], adapter.slot_mappings):
        view.untyped_storage().resize_(0)
    for call in (
        multi.commit_block_table,
        multi[0].commit_block_table,
        multi.clear,
        multi.warmup_compute_slot_mapping,
        lambda: multi.get_input_block_tables(1),
        adapter.apply_staged_writes,
        adapter.clear_input_block_tables,
        tables.gather,
        lambda: adapter.get_dummy_block_tables(1),
        lambda: adapter.get_dummy_slot_mappings(1),
    ):
        with pytest.raises(RuntimeError, match="must be built anew"):
            call()
    assert multi[0].get_numpy_array()[0, :2].tolist() == [7, 2]  # to build it from


def commit_an_edit(tables):
    tables.multi.append_row([[3], [3]], 0)
    tables.multi.commit_block_table()


def plain_step(tables, out, mode=contextlib.nullcontext):
    with mode():
        table = tables.single.get_device_tensor(1)
        slotmap.compute_slot_mapping(table, *tables.batch([16])[1:], 16, out=out)


def new(shape, dtype=torch.int64):
    return lambda tables: torch.zeros(shape, dtype=dtype, device=tables.device)


# A tensor that autograd saves, and a call that then writes to it.
OVERWRITES = {
    "slots": (lambda t: t.step(15), lambda t, _: t.step(16)),
    "slots, by a group": (lambda t: t.prepare(15)[1], lambda t, _: t.group_step(16)),
    "slots, by all groups": (lambda t: t.group_step(15), lambda t, _: t.prepare(16)),
    "slots, padded": (lambda t: t.step(15), lambda t, _: t.single.warmup_compute_slot_mapping()),
    "slots, cleared": (lambda t: t.step(15), lambda t, _: t.single.clear()),
    "the adapter's slots": (lambda t: t.map_padded(15), lambda t, _: t.map_padded(16)),
    "dummy slots": (lambda t: t.map_padded(15), lambda t, _: t.adapter.get_dummy_slot_mappings(1)),
    "table": (lambda t: t.multi[1].block_table.gpu, lambda t, _: commit_an_edit(t)),
    "table, cleared": (lambda t: t.single.get_device_tensor(1), lambda t, _: t.single.clear()),
    "gathered": (lambda t: t.prepare(15)[0][1], lambda t, _: t.prepare(16)),
    "gathered, by a group": (lambda t: t.prepare(15)[0][1], lambda t, _: t.multi[1].clear()),
    "the adapter's gathered": (lambda t: t.gather()[1], lambda t, _: t.gather()),
    "dummy tables": (lambda t: t.gather()[1], lambda t, _: t.adapter.get_dummy_block_tables(1)),
    "gathered, zeroed": (
        lambda t: t.gather()[1],
        lambda t, _: t.adapter.clear_input_block_tables(),
    ),
    "out": (new(2), lambda t, out: t.step(16, out=out)),
    "the adapter's out": (new((2, 2)), lambda t, out: t.map_padded(16, out=out)),
    "a gather's out": (new((2, 1, 8), torch.int32), lambda t, out: t.gather(out=tuple(out))),
    "the function's out": (new(2, torch.int32), plain_step),
    "the op's out": (new(2), lambda t, out: plain_step(t, out, lambda: t.device)),
}


@pytest.mark.parametrize("name", OVERWRITES)
def test_autograd_sees_every_write(tables, device, name):
    make, overwrite = OVERWRITES[name]
    weights, indices = torch.zeros(128, device=device, requires_grad=True), make(tables)
    total = weights[indices].sum()
    with torch.inference_mode():
        overwrite(tables, indices)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_autograd_is_told_of_no_write_that_did_not_happen(tables, device):
    weights = torch.zeros(128, device=device, requires_grad=True)
    total = weights[tables.step(15)].sum() + weights[tables.single.get_device_tensor(1)].sum()
    tables.single.commit_block_table()
    tables.step(16, out=new(1)(tables))
    total.backward()
    assert weights.grad.nonzero().flatten().tolist() == [0, 2, 7, 127]


def test_an_out_made_in_inference_mode_has_no_version_and_needs_none(tables):
    with torch.inference_mode():
        out = new(1)(tables)
        assert tables.step(15, out=out).tolist() == [127]


@pytest.mark.parametrize(
    ("num_bytes", "error", "message"),
    [(0, TypeError, "must have memory"), (24, ValueError, "must lie within its storage of 24")],
)
def test_a_view_that_reaches_past_its_storage_is_refused(tables, device, num_bytes, error, message):
    starts, positions = torch.tensor([0, 2], device=device), torch.arange(4, device=device)[2:]
    positions.untyped_storage().resize_(num_bytes)
    with pytest.raises(error, match=f"positions {message}"):
        tables.single.compute_slot_mapping(1, starts, positions)


@pytest.mark.parametrize("num_bytes", [0, 24 * 32 * 4])
def test_a_weight_that_has_been_freed_is_refused(device, num_bytes):
    """FSDP keeps each parameter as a view of one storage, which it resizes."""
    fn = torch.zeros(2, 24, 32, device=device)[1]
    residual, scale, base = (torch.zeros(size, device=device) for size in [(1, 4, 8), 3, 24])
    fn.untyped_storage().resize_(num_bytes)
    with pytest.raises((TypeError, ValueError), match=r"fn must (have memory|lie within)"):
        mhc.pre(residual, fn, scale, base)
