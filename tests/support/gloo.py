"""Runs a function on two processes that talk on the loopback address: over gloo, or NCCL."""

import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

WORLD_SIZE = 2
# Of [batch, sequence, ...]. An older torch's Linear cannot take a sharded sequence.
OVER_TOKENS = Shard(1 if torch.__version__ >= "2.13" else 0)


def run_on_two_processes(function, *args, device="cpu"):
    """Calls `function(mesh, *args)` in each, and raises if either does. `mesh` is of both.

    Both start from one seed. `function` must be importable, and `args` picklable. Starting takes
    seconds, so give one call several cases. With `device="cuda"` they take turns on one GPU.
    """
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        torch.multiprocessing.spawn(_run, (store, device, function, args), nprocs=WORLD_SIZE)


def _run(rank, store, device, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if device == "cuda":  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts
        os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo"}
        os.environ |= {"NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
        torch.cuda.set_device(0)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store, timedelta(minutes=2), WORLD_SIZE, rank)
    function(init_device_mesh(device, (WORLD_SIZE,)), *args)
    dist.barrier()  # or one may close its sockets while the other still reads
    dist.destroy_process_group()
