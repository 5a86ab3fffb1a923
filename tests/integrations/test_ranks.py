"""Every rank has the same plugin, or those that have one stop. Over gloo."""

import logging
import re

import pytest
import torch.distributed as dist

from slotmap.integrations import _ranks
from slotmap.integrations._engine import Plugin
from tests.support.gloo import run_on_two_processes


class Log(logging.Logger):
    def handle(self, record):
        self.line = record.getMessage()


def join(parts=("a", "b"), verifier=None):
    log = Log("")
    _ranks.join(Plugin("Toy 2.1", parts, verifier, log), range(2))
    return log.line


def meet(mesh):
    rank, build = dist.get_rank(), _ranks.build()

    def anew():
        dist.barrier()
        dist.group.WORLD.get_group_store().delete_key(f"slotmap/{rank}")
        dist.barrier()

    assert join() == f"slotmap is live in Toy 2.1: a, b (rank {rank}, no GPU, build {build})"
    anew()
    with pytest.raises(
        RuntimeError, match=f"a,b of build {re.escape(build)} on rank 0; a of .* on rank 1"
    ):
        join(("a", "b")[: 2 - rank])
    anew()
    with pytest.raises(
        RuntimeError, match=rf"on rank 0; .*{re.escape(build)} with SLOTMAP_VERIFY=1 on rank 1"
    ):
        join(verifier=rank or None)
    anew()
    if rank:
        _ranks._C.SOURCES_FINGERPRINT = "another"
    with pytest.raises(RuntimeError, match=r"on rank 1\.") as error:
        join()
    assert len(set(re.findall(r"build (\S+)", str(error.value)))) == 2
    anew()
    _ranks.PATIENCE_S = 0.2
    if rank:
        with pytest.raises(RuntimeError, match="no plugin on rank 0; a,b of build"):
            join()


def test_ranks_must_agree():
    run_on_two_processes(meet)
