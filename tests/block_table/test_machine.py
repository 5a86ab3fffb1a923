"""Random runs of edits, commits, steps and warm-ups, held against the plain-Python model."""

import math
import random
from itertools import accumulate

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch._subclasses import FakeTensorMode

from tests.block_table.model import RESHAPES, STORAGE_MOVES, Group, Model, capture, vectors

ROWS, TOKENS = 5, 24
CONTAINERS = [
    list,
    tuple,
    lambda ids: np.array(ids, np.int32),
    lambda ids: torch.tensor(ids).long(),
]


class Machine(RuleBasedStateMachine):
    """Hypothesis picks the rules and a seed, and the values come evenly from that seed.

    Its own values lean to 0 and to empty lists, with which most wrong edits look right.
    """

    def __init__(self, device):
        super().__init__()
        self.device = device
        self.results = []  # the latest that the tables returned
        self.saved = []  # a loss, the view that autograd saved for it, and what that held

    def draw_model(self, seed, *, can_split):
        self.random = random.Random(seed)
        choice = self.random.choice
        groups = [
            Group(
                block_size=choice([4, 16, 48, 128]),
                capacity=self.random.randint(2, 9),
                split=choice([1, 2, 4]) if can_split else 1,
                has_slots=self.chance(0.8),
                is_sharded=self.chance(0.6),
                reach=choice([0, 1, 20]),
            )
            for _ in range(choice([1, 2, 3]))
        ]
        cp_size = choice([1, 1, 2, 3])
        self.model = Model(groups, ROWS, cp_size, choice(range(cp_size)), choice([1, 2, 4]))

    def chance(self, probability):
        return self.random.random() < probability

    def draw_row(self):
        return self.random.randrange(ROWS)

    def draw_ids(self, at_most=5):
        pool = self.random.choice([range(3), range(2**20), range(2**20)])
        counts = [self.random.randint(0, at_most) for _ in self.model.groups]
        return [self.random.choices(pool, k=count) for count in counts]

    def draw_batch(self, *, is_valid=False):
        """Unless `is_valid`, some rows and positions are such as rule out a slot."""
        pool = range(ROWS) if is_valid else range(-2, ROWS + 1)
        rows, counts, positions = self.random.choices(pool, k=self.random.randint(0, ROWS)), [], []
        for row in rows:
            live = zip(self.model.groups, self.model.committed, strict=True)
            lengths = [len(table[row % ROWS]) * group.block_size for group, table in live]
            pool = range(min(lengths)) if is_valid else range(-1, max(lengths) * 3 // 2 + 1)
            counts.append(self.random.randint(0, 4) if pool else 0)
            positions += self.random.choices(pool, k=counts[-1])
        positions += [0] * self.random.randint(0, TOKENS - len(positions))
        return rows, list(accumulate(counts, initial=0)), positions

    def draw_num_computed(self):
        return self.random.choices(range(150), k=ROWS) if self.chance(0.5) else None

    def draw_dtype(self):
        return self.random.choice([torch.int32, torch.int64])

    def take_view(self):
        """A result, of which nothing here keeps a reference, or else a new view of a buffer."""
        if self.results and self.chance(0.7):
            return self.results.pop(self.random.randrange(len(self.results)))
        return self.random.choice(self.views())

    @rule()
    def change_a_view_in_place(self):
        self.random.choice(list(RESHAPES.values()))(self.take_view())

    @rule()
    def save_a_view_for_backward(self):
        view = self.take_view()
        weights = torch.ones(view.shape, device=self.device, requires_grad=True)
        self.saved = [*self.saved[-3:], ((weights * view).sum(), weights, view.float())]

    @rule()
    def move_a_storage(self):
        if self.chance(0.3):
            moves = list(STORAGE_MOVES.values())
            moves += [torch.Tensor.share_memory_] * (self.device.type == "cpu")
            self.random.choice(moves)(self.take_view())
            with pytest.raises(RuntimeError, match="must be built anew"):
                self.commit()
            self.results, self.saved = [], []
            self.build(self.random.random())

    @invariant()
    def a_gradient_is_right_or_refused(self):
        for loss, weights, values in self.saved:
            try:
                (gradient,) = torch.autograd.grad(loss, weights, retain_graph=True)
            except RuntimeError as error:
                assert "modified by an inplace operation" in str(error)
            else:
                assert torch.equal(gradient, values)

    def check_gathered(self, tables, rows, num_computed=None):
        for g, table in enumerate(tables):
            assert table.tolist() == self.model.gathered(g, rows, num_computed)[: len(table)]


class TablesMachine(Machine):
    @initialize(seed=st.integers())
    def build(self, seed):
        self.draw_model(seed, can_split=True)
        self.tables = self.model.build_tables(TOKENS, self.device)
        for group in self.model.groups:
            unit = 128 // math.gcd(128, group.block_size) if group.has_slots else 1
            group.capacity = math.ceil(group.capacity / unit) * unit
        for row in range(ROWS):
            self.model.set(row, self.draw_ids(at_most=2))
            self.tables.add_row(self.model.get(row), row)
        self.commit()
        self.all_gathered = self.tables.get_input_block_tables(ROWS)
        if self.device.type == "cuda":
            self.inputs = vectors(self.device, [0] * ROWS, [0] * (ROWS + 1), [0] * TOKENS)
            self.graph, _ = capture(lambda: self.tables.prepare(*self.inputs))

    def views(self):
        num_reqs, num_tokens = self.random.randint(0, ROWS), self.random.randint(0, TOKENS)
        group = self.random.choice(self.tables)
        return [
            *(table.get_slot_mapping(num_tokens) for table in (self.tables, group)),
            *(table.slot_mapping.gpu for table in (self.tables, group)),
            *self.tables.get_input_block_tables(num_reqs),
            group.get_device_tensor(num_reqs),
            group.block_table.gpu,
        ]

    @rule()
    def take_views_under_a_tracer(self):
        with FakeTensorMode(allow_non_fake_inputs=True):
            self.views()

    @rule()
    def set_rows(self):
        rows = []
        for row in range(self.random.randint(0, ROWS)):
            kept = [ids[: self.random.randint(0, 6)] for ids in self.model.get(row)]
            rows.append([a + b for a, b in zip(kept, self.draw_ids(at_most=2), strict=True)])
        if all(map(self.model.fits, rows)):
            self.tables.set_rows(rows)
            for row in range(ROWS):
                self.model.set(row, rows[row] if row < len(rows) else [[]] * len(self.tables))
        else:
            with pytest.raises(ValueError, match="capacity"):
                self.tables.set_rows(rows)

    @rule()
    def write(self):
        row, is_append, container = (
            self.draw_row(),
            self.chance(0.6),
            self.random.choice(CONTAINERS),
        )
        ids = self.draw_ids()
        result = (
            [a + b for a, b in zip(self.model.get(row), ids, strict=True)] if is_append else ids
        )
        method = self.tables.append_row if is_append else self.tables.add_row
        if self.model.fits(result):
            method([container(i) for i in ids], row)
            self.model.set(row, result)
        else:
            with pytest.raises(ValueError, match="capacity"):
                method([container(i) for i in ids], row)

    @rule()
    def edit_and_commit_one_group(self):
        row = self.draw_row()
        g = self.random.randint(0, len(self.tables) - 1)
        ids = self.draw_ids()[g][: self.model.groups[g].capacity]
        self.tables[g].add_row(ids, row)
        self.tables[g].commit_block_table()
        self.model.host[g][row] = ids
        self.model.committed[g] = list(self.model.host[g])

    @rule()
    def truncate(self):
        row = self.draw_row()
        counts = [self.random.randint(0, 6) for _ in self.model.groups]
        self.tables.truncate_row(row, counts[0] if len(set(counts)) == 1 else counts)
        self.model.set(row, [ids[:n] for ids, n in zip(self.model.get(row), counts, strict=True)])

    @rule()
    def clear_row(self):
        row = self.draw_row()
        self.tables.clear_row(row)
        self.model.set(row, [[]] * len(self.tables))

    @rule()
    def move_or_swap(self):
        src, tgt, is_swap = self.draw_row(), self.draw_row(), self.chance(0.5)
        (self.tables.swap_row if is_swap else self.tables.move_row)(src, tgt)
        moved = self.model.get(src)
        self.model.set(src, self.model.get(tgt) if is_swap else [[]] * len(moved))
        self.model.set(tgt, moved)

    @rule()
    def commit(self):
        self.tables.commit_block_table()
        self.model.commit()

    @rule()
    def map_slots_without_committing(self):
        dtype = self.draw_dtype()
        rows, starts, positions = self.draw_batch()
        mapping, *batch = vectors(self.device, rows, starts, positions, dtype=dtype)
        if self.chance(0.5):
            rows, mapping = list(range(len(rows))), None
        if self.chance(0.3):  # a decode
            starts, batch[0] = list(range(len(rows) + 1)), None
        self.tables.slot_mapping.gpu.fill_(7)
        slots = self.tables.compute_slot_mapping(len(rows), *batch, idx_mapping=mapping)
        assert slots.tolist() == self.tables.slot_mapping.gpu[:, : len(positions)].tolist()
        self.results = [slots]
        self.check_slots(rows, starts, positions)

    @rule()
    def prepare(self):
        dtype = self.draw_dtype()
        self.model.commit()
        rows, starts, positions = self.draw_batch()
        num_computed, num_padded = (
            self.draw_num_computed(),
            self.random.randint(len(rows), ROWS),
        )
        gathered, slots = self.tables.prepare(
            *vectors(self.device, rows, starts, positions, dtype=dtype),
            num_reqs_padded=num_padded,
            num_computed_tokens=num_computed and vectors(self.device, num_computed, dtype=dtype)[0],
        )
        assert [len(table) for table in gathered] == [num_padded] * len(self.tables)
        assert slots.tolist() == self.tables.slot_mapping.gpu[:, : len(positions)].tolist()
        self.check_gathered(gathered, rows, num_computed)
        self.check_gathered(self.all_gathered, rows, num_computed)
        self.results = [slots, *gathered]
        self.check_slots(rows, starts, positions)

    @precondition(lambda self: self.device.type == "cuda")
    @rule()
    def replay(self):
        if self.chance(0.7):
            self.commit()
        rows, starts, positions = self.draw_batch()
        for buffer, values, pad in zip(
            self.inputs, (rows, starts, positions), (-1, starts[-1], 3), strict=True
        ):
            buffer.copy_(torch.tensor(values + [pad] * (len(buffer) - len(values))))
        self.saved = []  # autograd sees no replay, of any kernel
        self.graph.replay()
        self.check_gathered(self.all_gathered, rows)
        self.check_slots(rows, starts, positions)

    @rule()
    def write_into_the_input_tables(self):
        num_reqs = self.random.randint(0, ROWS)
        for table in self.tables.get_input_block_tables(num_reqs):
            table.fill_(9)

    @rule()
    def write_into_any_view_and_step(self):
        self.take_view().fill_(9)
        self.prepare()

    @rule()
    def warm_up_or_clear(self):
        if self.chance(0.15):
            self.tables.clear()
            self.model.clear()
        else:
            self.tables.warmup_compute_slot_mapping()
        self.check_gathered(self.all_gathered, [])
        self.check_slots([], [0], [])

    def check_slots(self, *batch):
        assert self.tables.slot_mapping.gpu.tolist() == self.model.slots(*batch, TOKENS)
        assert self.tables.num_unmapped() == self.model.unmapped

    @invariant()
    def both_copies_agree_with_the_model(self):
        for g, group in enumerate(self.model.groups):
            table, lengths = self.tables[g], [len(ids) * group.split for ids in self.model.host[g]]
            assert table.get_numpy_array().tolist() == self.model.table(g, committed=False)
            assert table.num_blocks_per_row.tolist() == lengths
            assert table.block_table.gpu.tolist() == self.model.table(g, committed=True)


class AdapterMachine(Machine):
    """Drives vLLM's interface as vLLM does. Given vLLM's own class, it drives that too."""

    def __init__(self, device, peer_class=None):
        super().__init__(device)
        self.peer_class = peer_class

    @initialize(seed=st.integers())
    def build(self, seed):
        self.draw_model(seed, can_split=False)
        self.ours = self.model.build_adapter(TOKENS, self.device)
        self.peer = self.peer_class and self.model.build_adapter(
            TOKENS, self.device, self.peer_class
        )
        self.both = [tables for tables in (self.ours, self.peer) if tables is not None]

    def views(self):
        return [
            self.ours.get_dummy_slot_mappings(self.random.randint(0, TOKENS)),
            *self.ours.get_dummy_block_tables(self.random.randint(0, ROWS)),
            *(table.gpu[:] for table in self.ours.block_tables),
        ]

    def commit(self):
        for tables in self.both:
            tables.apply_staged_writes()
        self.model.commit()

    @rule()
    def append_and_apply(self):
        is_redirected = self.chance(0.1)
        for row in self.random.sample(range(ROWS), self.random.randint(0, ROWS)):
            ids, overwrite = self.draw_ids(), self.chance(0.5)
            result = [
                ([] if overwrite else old) + [0 if is_redirected else block for block in new]
                for old, new in zip(self.model.get(row), ids, strict=True)
            ]
            if not self.model.fits(result):  # vLLM is spared this, which leaves it half-edited
                with pytest.raises(RuntimeError, match="capacity"):
                    self.ours.append_block_ids(row, tuple(ids), overwrite)
                continue
            self.model.set(row, result)
            for tables in self.both:
                tables.redirect_writes_to_null_block = is_redirected
                tables.append_block_ids(row, tuple(ids), overwrite=overwrite)
        self.commit()

    @rule()
    def gather(self):
        has_out = self.chance(0.4)
        limit = 2 * ROWS if has_out else ROWS
        rows = self.random.choices(range(ROWS), k=self.random.randint(1, limit))
        num_padded = self.random.randint(len(rows), limit)
        num_computed = self.draw_num_computed()
        mapping, computed = vectors(self.device, rows, num_computed or [], dtype=torch.int32)
        for tables in self.both:
            options = {"num_computed_tokens": computed if num_computed else None}
            if has_out:
                out = tuple(t.new_full((limit, t.shape[1]), 9) for t in tables.input_block_tables)
                addresses = [table.data_ptr() for table in out]
                options["out"] = out
                options["out_ptrs"] = vectors(self.device, addresses, dtype=torch.uint64)[0]
            gathered = tables.gather_block_tables(mapping, num_padded, **options)
            assert [len(table) for table in gathered] == [num_padded] * len(gathered)
            padded_rows = rows + [-1] * (num_padded - len(rows))
            if tables is self.peer:
                gathered = [self.live_blocks(g, t, padded_rows) for g, t in enumerate(gathered)]
            elif not has_out:
                self.results = list(gathered)
            self.check_gathered(gathered, padded_rows, num_computed)
        if not has_out:
            self.check_gathered(self.ours.input_block_tables, rows, num_computed)

    def live_blocks(self, g, table, rows):
        """vLLM leaves a live row's tail stale."""
        table = table.clone()
        for req, row in enumerate(rows):
            if row >= 0:
                table[req, len(self.model.committed[g][row]) :] = 0
        return table

    @rule()
    def map_slots(self):
        has_out, has_dummy = self.chance(0.4), self.chance(0.3)
        rows, starts, positions = self.draw_batch(is_valid=True)
        if has_dummy and rows:
            rows[-1] = -1
        size = TOKENS + 7 * has_out
        batch = vectors(self.device, rows, [*starts, 0, 0], dtype=torch.int32)  # whole buffers
        batch += vectors(self.device, positions + [0] * size)
        expected = self.model.slots(rows, starts, positions, size)
        for tables in self.both:
            out = tables.slot_mappings.new_empty(len(expected), 48)[:, :size] if has_out else None
            buffer = (out if has_out else tables.slot_mappings).fill_(7)
            slots = tables.compute_slot_mappings(*batch, len(positions), out=out)
            assert buffer.tolist() == expected
            assert slots.tolist() == [row[: len(positions)] for row in expected]
            if tables is self.ours and not has_out:
                self.results = [slots]

    @rule()
    def dummy_run(self):
        num_reqs, num_tokens = self.random.randint(0, ROWS), self.random.randint(0, TOKENS)
        for tables in self.both:
            dummies = tables.get_dummy_block_tables(num_reqs)
            self.check_gathered(tables.input_block_tables, [])
            for dummy, table in zip(dummies, tables.input_block_tables, strict=True):
                dummy.fill_(9)
                assert (table == 9).sum() == num_reqs * table.shape[1]
            assert tables.get_dummy_slot_mappings(num_tokens).shape == (len(dummies), num_tokens)
            assert (tables.slot_mappings == -1).all()

    @rule()
    def clear_input_tables(self):
        for tables in self.both:
            if hasattr(tables, "clear_input_block_tables"):
                tables.clear_input_block_tables()
            else:  # vLLM 0.36 has only this way
                tables.get_dummy_block_tables(0)
            self.check_gathered(tables.input_block_tables, [])

    @invariant()
    def device_tables_agree_with_the_model(self):
        for g, table in enumerate(self.ours.block_tables):
            assert table.gpu.tolist() == self.model.table(g, committed=True)
            if self.peer:
                theirs = self.live_blocks(g, self.peer.block_tables[g].gpu, range(ROWS))
                assert torch.equal(table.gpu, theirs)


def run(machine, max_examples=60):
    chosen = settings(max_examples=max_examples, stateful_step_count=40)
    run_state_machine_as_test(machine, settings=chosen)


def test_tables_follow_the_model(device):
    run(lambda: TablesMachine(device))


def test_adapter_follows_the_model(device):
    run(lambda: AdapterMachine(device))


@pytest.mark.gpu
def test_adapter_agrees_with_vllm(monkeypatch):
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    theirs = pytest.importorskip("vllm.v1.worker.gpu.block_table").BlockTables
    assert theirs.__module__.startswith("vllm.")
    run(lambda: AdapterMachine(torch.device("cuda"), theirs), max_examples=20)
