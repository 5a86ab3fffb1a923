"""Every public block-table call, with one argument spoiled: it is right, or refused by name."""

import contextlib
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import slotmap
from slotmap.integrations.vllm import BlockTables
from tests.block_table.model import simple_tables, vectors

REFUSALS = (TypeError, ValueError, IndexError)
NOT_INTEGERS = ["1", 1.0, True, b"1", object(), {}, np.float32(1), torch.tensor(1), np.ones(2)]
BAD_INTEGERS = [-1, -(2**63), 2**31, 2**64, 10**5000]


def misaligned(tensor):
    memory = bytearray(b"\0" + tensor.cpu().numpy().tobytes())
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


def with_storage_of(num_bytes, offset):
    """`num_bytes` may count from the storage's end, as an index does."""

    def spoil(tensor):
        view = torch.stack([tensor] * (offset + 1))[offset]
        view.untyped_storage().resize_(num_bytes % view.untyped_storage().nbytes())
        return view

    return spoil


def elsewhere(tensor):
    if torch.cuda.is_available():
        return tensor.to("cpu" if tensor.is_cuda else "cuda")
    return tensor.to("meta")


def nested(tensor):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.nested.nested_tensor([tensor])


# Each of these must be refused, in an input or an output.
SPOILERS = [
    lambda t: t.tolist(),
    lambda t: t.cpu().numpy(),
    lambda t: t.float(),
    lambda t: t.short(),
    lambda t: t.bool(),
    lambda t: t.unsqueeze(0),
    lambda t: t.flatten()[0],
    lambda t: t.to("meta"),
    lambda t: t.to_sparse(),
    nested,
    misaligned,
    *(with_storage_of(num_bytes, offset) for num_bytes in (0, -1) for offset in (0, 1)),
]
OUT_SPOILERS = [
    lambda t: t._neg_view(),
    lambda t: t[..., :1].expand(t.shape),
    lambda t: t[..., :1],
]
# Each of these keeps an input's values, so it must not change the result.
DISGUISES = [
    lambda t: (-t)._neg_view(),
    lambda t: t.int(),
    lambda t: torch.stack((t, t + 1, t), dim=-1)[..., 2],
    lambda t: torch.nn.Parameter(t, requires_grad=False),
    lambda t: torch.cat((t.flatten()[:1], t.flatten())).int()[1:].view(t.shape),
]


class Calls:
    """Filled tables of every kind, and a valid call of each of their methods."""

    def __init__(self, device):
        self.single = slotmap.BlockTable(4, 4, 32, 8, device=device)
        self.multi = simple_tables(device, (4, 8), sliding_window_reach=[1, 0])
        self.adapter = BlockTables([4, 8], 4, 8, [32, 32], device, sliding_window_reach=[1, 0])
        for row, ids in enumerate([[7, 2], [5]]):
            self.single.add_row(ids, row)
            self.multi.add_row([ids, ids], row)
            self.adapter.append_block_ids(row, (ids, ids), True)
        self.commit()

        rows, starts, positions, computed = vectors(device, [1, 0], [0, 1, 3], [2, 3, 4], [6] * 4)
        batch = {"query_start_loc": starts, "positions": positions}
        mapped = {"idx_mapping": rows, **batch}
        window = {"num_reqs_padded": 3, "num_computed_tokens": computed}
        gather_out = tuple(rows.new_zeros(3, 32, dtype=torch.int32) for _ in range(2))
        plain = {"block_table": self.single.get_device_tensor(2).long(), "block_size": 4, **mapped}
        self.all = [
            (slotmap.compute_slot_mapping, {**plain, "out": rows.new_zeros(5)}),
            (self.multi.prepare, mapped | window),
            (self.multi.get_input_block_tables, {"num_reqs": 2}),
            (self.adapter.gather_block_tables, {"idx_mapping": rows, **window, "out": gather_out}),
            (
                self.adapter.compute_slot_mappings,
                {**mapped, "num_tokens_padded": 3, "out": rows.new_zeros(2, 5)},
            ),
            (self.adapter.get_dummy_block_tables, {"num_reqs": 2}),
            (self.adapter.get_dummy_slot_mappings, {"num_tokens": 2}),
        ]
        for table, ids, groups in ((self.single, [3], ()), (self.multi, [[3], [4]], (2,))):
            out = rows.new_zeros(*groups, 5)
            self.all += [
                (table.compute_slot_mapping, {"num_reqs": 2, **mapped, "out": out}),
                (table.add_row, {"block_ids": ids, "row_idx": 1}),
                (table.append_row, {"block_ids": ids, "row_idx": 1}),
                (table.truncate_row, {"row_idx": 0, "num_blocks": 1}),
                (table.clear_row, {"row_idx": 0}),
                (table.move_row, {"src": 0, "tgt": 1}),
                (table.swap_row, {"src": 0, "tgt": 1}),
                (table.commit_block_table, {"num_reqs": 2}),
                (table.get_slot_mapping, {"num_tokens": 2}),
                (table.get_device_tensor, {"num_reqs": 2}),
            ]

    def commit(self):
        self.single.commit_block_table()
        self.multi.commit_block_table()
        self.adapter.apply_staged_writes()

    def state(self):
        self.commit()
        tables = [t.block_table for t in (self.single, *self.multi)] + self.adapter.block_tables
        slots = [self.single.slot_mapping.gpu, self.multi.slot_mapping.gpu]
        return as_lists([*(t.gpu for t in tables), *slots, self.adapter.slot_mappings])


def as_lists(result):
    return result.tolist() if isinstance(result, torch.Tensor) else [as_lists(r) for r in result]


def spoiled_values(name, value):
    if isinstance(value, torch.Tensor):
        spoilers = SPOILERS + (OUT_SPOILERS if name == "out" else [])
        # The table decides the call's device, so an error about that names another argument.
        spoilers += [] if name == "block_table" else [elsewhere]
        return [spoil(value) for spoil in spoilers]
    if isinstance(value, int):
        return NOT_INTEGERS + BAD_INTEGERS
    spoiled_last = [[*value[:-1], last] for last in spoiled_values(name, value[-1])]
    if name == "block_ids" and isinstance(value[-1], int):
        return [*spoiled_last, None, 3, "3", {3}, value * 33, np.ones((1, 1), int)]
    return [*spoiled_last, value[:1], value * 2, 3]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, lambda: torch.device("cpu")])
def test_a_spoiled_argument_is_refused_by_name_and_changes_nothing(device, mode):
    """Under a torch function mode, `compute_slot_mapping` goes through its torch op."""
    calls = Calls(device)
    before = calls.state()
    for function, arguments in calls.all:
        for name, value in arguments.items():
            for spoiled in spoiled_values(name, value):
                with mode(), pytest.raises(REFUSALS, match=f"{name} .*must|{name} must"):
                    function(**arguments | {name: spoiled})
        assert calls.state() == before


def test_slots_may_have_either_width_and_gathered_tables_only_one(device):
    for function, arguments in Calls(device).all:
        if isinstance(out := arguments.get("out"), torch.Tensor):
            narrow = function(**arguments | {"out": out.int()})
            assert narrow.dtype == torch.int32 and narrow.tolist() == function(**arguments).tolist()
        elif out is not None:
            with pytest.raises(TypeError, match="out must have dtype"):
                function(**arguments | {"out": [table.long() for table in out]})


def test_a_disguised_tensor_gives_the_same_result(device):
    for function, arguments in Calls(device).all:
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor) and name != "out":
                expected = as_lists(function(**arguments))
                for disguise in DISGUISES:
                    assert as_lists(function(**arguments | {name: disguise(value)})) == expected


def test_an_output_that_shares_memory_with_an_input_is_refused(device):
    calls = Calls(device)
    for function, arguments in calls.all:
        if isinstance(out := arguments.get("out"), torch.Tensor):
            for name in {"positions", "query_start_loc", "idx_mapping"} & set(arguments):
                alias = out.flatten()[: len(arguments[name])]
                with pytest.raises(ValueError, match=f"{name} must not share memory with out"):
                    function(**arguments | {name: alias})
    starts, positions = vectors(device, [0, 1], [0])
    with pytest.raises(ValueError, match="positions must not share memory with the slot buffer"):
        calls.single.compute_slot_mapping(1, starts, calls.single.get_slot_mapping(1))
    with pytest.raises(ValueError, match="out must not share memory with the block table"):
        out = calls.single.block_table.gpu[0].view(torch.int64)
        calls.single.compute_slot_mapping(1, starts, positions, out=out)
    with pytest.raises(ValueError, match="out must not share memory with the block table"):
        out = tuple(table.gpu for table in calls.adapter.block_tables)
        calls.adapter.gather_block_tables(positions, 1, out=out)


def test_a_batch_that_does_not_fit_is_refused(device):
    tables = simple_tables(device)
    one, two, many = vectors(device, [0], [0, 1], [0] * 9)
    for message, call in {
        "query_start_loc must have at least 2": lambda: tables.prepare(one, one, one),
        "positions must have at most max_num_batched_tokens": lambda: tables.prepare(
            one, two, many
        ),
        "idx_mapping must have at most max_num_reqs": lambda: tables.prepare(many[:5], many, one),
        "num_reqs_padded must be 1 to 4": lambda: tables.prepare(one, two, one, num_reqs_padded=0),
        "num_reqs must be 0 to 4": lambda: tables.compute_slot_mapping(5, many, one),
        "idx_mapping must have at least 2": lambda: tables.compute_slot_mapping(
            2, many, one, idx_mapping=one
        ),
        "num_computed_tokens must have at least 4": lambda: tables.prepare(
            one, two, one, num_computed_tokens=two
        ),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(IndexError, match="row_idx must be a row from 0 to 3, got 4"):
        tables.clear_row(4)


CONSTRUCTORS = {
    slotmap.BlockTable: {
        "block_size": 4,
        "max_num_blocks_per_req": 2,
        "pin_memory": True,
        "kernel_block_size": 2,
        "cp_kv_cache_interleave_size": 1,
        "slot_mapping_mode": slotmap.SlotMappingMode.NONE,
        "cp_world_size": 2,
        "cp_rank": 1,
    },
    slotmap.MultiGroupBlockTable: {
        "pin_memory": True,
        "block_sizes": [4],
        "kernel_block_sizes": [2],
        "max_num_blocks": [2],
        "slot_mapping_modes": [slotmap.SlotMappingMode.NONE],
        "cp_sharded": [True],
        "sliding_window_reach": [0],
    },
    BlockTables: {
        "block_sizes": [4],
        "max_num_blocks_per_group": [2],
        "cp_size": 2,
        "cp_rank": 1,
        "cp_interleave": 1,
        "slot_mapping_enabled": [True],
        "dcp_sharded": [True],
        "sliding_window_reach": [0],
    },
}


@pytest.mark.parametrize("kind", CONSTRUCTORS)
def test_a_constructor_refuses_each_spoiled_argument_by_name(kind):
    valid = CONSTRUCTORS[kind] | {"max_num_reqs": 2, "max_num_batched_tokens": 8, "device": "cpu"}
    assert isinstance(kind(**valid), kind)
    for name, value in valid.items():
        spoiled = ["meta", 1.0, object(), np.ones(2), -1, 2**31, 2**64]
        if isinstance(value, list):
            spoiled += [[entry] for entry in spoiled]
        for entry in spoiled:
            with pytest.raises(REFUSALS, match=f"{name} must"):
                kind(**valid | {name: entry})


def test_garbage_indices_give_a_slot_of_a_request_that_holds_the_token(device):
    tables = simple_tables(device)
    for row in range(3):
        tables.add_row([[10 + row]], row)
    an_index = st.integers(-2, 9) | st.integers(-(2**63), 2**63 - 1)

    @settings(max_examples=200)
    @given(
        rows=st.lists(an_index, max_size=4),
        starts=st.lists(an_index, min_size=5, max_size=5),
        positions=st.lists(an_index, max_size=8),
    )
    def check(rows, starts, positions):
        tables.prepare(*vectors(device, rows, starts, positions))
        for t, slot in enumerate(tables.slot_mapping.gpu[0].tolist()):
            owners = [row for i, row in enumerate(rows) if starts[i] <= t < starts[i + 1]]
            is_real = t < min(len(positions), starts[len(rows)]) and 0 <= positions[t] < 4
            allowed = [(10 + row) * 4 + positions[t] for row in owners if is_real and 0 <= row < 3]
            assert slot == -1 or slot in allowed

    check()
