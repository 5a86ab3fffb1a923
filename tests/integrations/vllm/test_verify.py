"""`SLOTMAP_VERIFY=1` in vLLM's published source. test_ranks.py has it in the real engine."""

import importlib
import logging
from types import SimpleNamespace

import pytest
import torch

from slotmap.integrations._engine import Plugin
from slotmap.integrations._verify import Mismatch, Verifier
from slotmap.integrations.vllm import BlockTables, _workers
from slotmap.integrations.vllm._twin_tables import TwinTables
from tests.integrations.vllm import source as vllm_source


class Theirs:
    """As vLLM's tables, with no context parallelism: stale tails, and no end to a row."""

    def __init__(self, block_sizes, rows, tokens, widths, device):
        self.sizes, self.dcp_sharded = block_sizes, torch.ones(len(widths), dtype=torch.bool)
        self.tables = [torch.full((rows, width), 99, dtype=torch.int32) for width in widths]
        self.num_blocks = SimpleNamespace(gpu=torch.zeros(len(widths), rows, dtype=torch.int32))
        self.apply_staged_writes = lambda: None

    def append_block_ids(self, row, ids, overwrite):
        for table, lengths, new in zip(self.tables, self.num_blocks.gpu, ids, strict=True):
            lengths[row] = len(new) + (0 if overwrite else lengths[row])
            table[row, lengths[row] - len(new) : lengths[row]] = torch.tensor(new)

    def gather_block_tables(self, rows, padded, out, pointers, computed):
        for table, gathered in zip(self.tables, out, strict=True):
            gathered[: len(rows)] = table[rows]

    def compute_slot_mappings(self, rows, starts, positions, padded, out):
        rows, slots = (
            rows.repeat_interleave(starts.diff()),
            torch.full((len(self.sizes), padded), -1),
        )
        for group, (table, size) in enumerate(zip(self.tables, self.sizes, strict=True)):
            real = table[rows, positions // size] * size + positions % size
            slots[group, : len(rows)] = real.where(rows >= 0, -1)
        return slots


@pytest.fixture
def verifier():
    return Verifier("vLLM", logging.getLogger("toy"))


def step(verifier):
    """The second request's last position is past its row in the first group."""
    tables = TwinTables.of(Theirs, verifier)([4, 8], 3, 8, [3, 2], torch.device("cpu"))
    tables.append_block_ids(2, ([5], [6]), True)
    tables.append_block_ids(2, ([7], [8]), False)
    tables.append_block_ids(0, ([3], [4]), True)
    tables.apply_staged_writes()
    rows, starts = (torch.tensor(v, dtype=torch.int32) for v in ([2, 0, -1], [0, 2, 4, 5]))
    with verifier.step():
        tables.gather_block_tables(rows, 3)
        return tables.compute_slot_mappings(rows, starts, torch.tensor([3, 4, 3, 4, 0]), 6)


def test_tables_that_differ_by_design_alone_agree(verifier, caplog):
    assert step(verifier)[1].tolist() == [51, 52, 35, 36, -1, -1]
    assert "(BlockTables.gather_block_tables 1, BlockTables.compute_slot_mappings 1)" in caplog.text


@pytest.mark.parametrize(
    ("method", "at"),
    [("compute_slot_mappings", at) for at in ((0, 1), (1, 3), (0, 4), (1, 5))]
    + [("gather_block_tables", at) for at in ((0, (0, 1)), (1, (1, 0)))],
)
def test_one_wrong_entry_stops_the_step(method, at, verifier, monkeypatch):
    right = getattr(BlockTables, method)

    def wrong(*args):
        result = right(*args)
        result[at[0]][at[1]] += 1
        return result

    monkeypatch.setattr(BlockTables, method, wrong)
    with pytest.raises(Mismatch, match=f"BlockTables.{method}: entry"):
        step(verifier)


def test_the_published_source_takes_every_hook(monkeypatch):
    monkeypatch.setenv("SLOTMAP_VERIFY", "1")
    with vllm_source.imported("1"):
        tables = importlib.import_module("vllm.v1.worker.gpu.block_table").BlockTables
    assert issubclass(tables, TwinTables) and tables._theirs.__module__.startswith("vllm.")


@pytest.mark.parametrize(("ranks", "error"), [(1, Mismatch), (2, SystemExit)])
def test_only_steps_after_the_warm_up_are_compared(ranks, error, verifier, monkeypatch):
    plugin = Plugin("vLLM", ("mhc",), verifier, logging.getLogger("toy"))
    hooks = _workers.hooks(plugin)["vllm.v1.worker.gpu_worker"]
    worker = SimpleNamespace(model_config=SimpleNamespace(enforce_eager=False))
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: ranks)

    def execute(run):
        scheduled = SimpleNamespace(total_num_scheduled_tokens=1)
        return hooks["Worker.execute_model"].wrapper(lambda *_: run(), worker, scheduled)

    def warm_up():
        run = lambda worker: execute(lambda: verifier.is_comparing)  # noqa: E731
        return hooks["Worker.compile_or_warm_up_model"].wrapper(run, worker)

    with pytest.raises(RuntimeError, match="cannot check CUDA graphs"):
        warm_up()
    worker.model_config.enforce_eager = True
    assert warm_up() is False
    assert execute(lambda: verifier.is_comparing)
    with pytest.raises(error):
        execute(
            lambda: verifier.compare_exactly("f", torch.ones(1), torch.zeros(1), torch.tensor(True))
        )
