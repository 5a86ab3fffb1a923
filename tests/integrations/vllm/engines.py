"""Small random DeepSeek models in the real engine, with any number of ranks on one GPU.

Each rank tells NCCL that it is a host of its own, so they talk over the loopback address. They take
turns on the GPU, which proves results and never speed. vLLM's fused all-reduces cannot run so.
"""

import contextlib
import json
import os
import socket
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from benchmarks.models import deepseek_vllm, kernels_run
from benchmarks.models.deepseek import MODELS, prompt
from benchmarks.models.deepseek_vllm import greedy
from benchmarks.models.engine_process import LOCAL, EngineProcess
from tests.support.child_process import ENVIRONMENT

START_S = 900
HOST = "127.0.0.1"
SETTINGS = deepseek_vllm.SETTINGS | LOCAL | {
    "VLLM_DP_MASTER_IP": HOST, "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1",
    "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_RAS_ENABLE": "0",
    "NCCL_MAX_NCHANNELS": "2", "NCCL_BUFFSIZE": str(2**24), "VLLM_PP_TRANSPORT": "nccl",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([ENVIRONMENT["PYTHONPATH"], str(Path(__file__).parents[3])]),
}  # fmt: skip
_FEWER_LAYERS = {
    "v4": {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4]},
    "v41": {
        "num_hidden_layers": 5, "compress_ratios": [0, 2, 2, 1, 1], "kv_source_layer_ids": [1, 3],
        "index_source_layer_ids": [1, 3, 4], "candidate_source_layer_id": 3,
    },
}  # fmt: skip
_DSPARK = {
    "dspark_target_layer_ids": [2, 3], "dspark_markov_rank": 256, "dspark_noise_token_id": 5,
    "dspark_block_size": 3,
}  # fmt: skip


@dataclass(frozen=True)
class Case:
    model: str
    tp: int = 1
    pp: int = 1
    dp: int = 1  # with expert parallelism
    draft: str | None = None

    def __str__(self):
        sizes = [f"{name}{size}" for name in ("tp", "pp", "dp") if (size := vars(self)[name]) > 1]
        return "-".join(filter(None, [self.model, *sizes, self.draft]))

    def config(self):
        """Widened, so that a rank has the shapes of a lone engine, and shares its compiles."""
        config = MODELS[self.model] | _FEWER_LAYERS[self.model]
        for key in "num_attention_heads", "o_groups", "moe_intermediate_size":
            config[key] *= self.tp
        config["n_routed_experts"] *= self.dp
        if self.draft:
            config |= {"num_nextn_predict_layers": 1} | (_DSPARK if self.draft == "dspark" else {})
            config["compress_ratios"] = [*config["compress_ratios"], 0]
        return config

    def options(self):
        """Prefix caching, and full and piecewise graphs, are as vLLM has them by default."""
        options = deepseek_vllm.OPTIONS | {
            "worker_cls": "tests.integrations.vllm.worker.Worker",
            "distributed_executor_backend": "mp" if self.tp * self.pp * self.dp > 1 else "uni",
            "tensor_parallel_size": self.tp, "pipeline_parallel_size": self.pp,
            "enable_expert_parallel": self.dp > 1, "disable_custom_all_reduce": True,
            "kv_cache_memory_bytes": 2**29, "gpu_memory_utilization": 0.02,
            "enable_prefix_caching": True,
            "compilation_config": {
                "decode_cudagraph_capture_request_sizes": [1, 8],
                "prefill_cudagraph_capture_token_sizes": [32, 512],
            },
        }  # fmt: skip
        if self.draft:
            options["speculative_config"] = {"method": self.draft, "num_speculative_tokens": 3}
            options["max_num_seqs"] = 8  # a draft captures a graph for every size up to this
        return options

    def save(self, folder):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config()))
        return folder


class Engine:
    def __init__(self, case, folder):
        import vllm

        self.llm = vllm.LLM(str(folder), **case.options())

    def workers(self, method, *args):
        return self.llm.collective_rpc(method, args=args)

    def serve(self, replica=0):
        """An eager prefill, graphs of 8 requests; a piecewise graph, graphs of 1; prefix hits.

        A second replica ends early, and then runs dummy batches.
        """
        self.llm.reset_prefix_cache()
        for seeds in range(8), [8], range(8):
            prompts = [prompt(100 * replica + seed, 512) for seed in seeds]
            outputs = self.llm.generate(prompts, greedy(max_tokens=6 - 2 * replica), use_tqdm=False)
        return sum(output.num_cached_tokens for output in outputs)

    def trace(self):
        """The kernels' names in the order of their starts: of an eager prefill, and of a graph."""
        self.llm.reset_prefix_cache()
        run = partial(self.llm.generate, [prompt(0, 600)], greedy(max_tokens=2), use_tqdm=False)
        with tempfile.TemporaryDirectory() as folder:
            kernels = kernels_run.record(run, Path(folder, "trace.json"))
        kernels.sort(key=lambda kernel: kernel["ts"])
        launches = [kernel["args"]["correlation"] for kernel in kernels]
        [(graph, _)] = Counter(launches).most_common(1)  # the one launch of many kernels
        prefill = [kernel["name"] for kernel in kernels[: launches.index(graph)]]
        return prefill, [k["name"] for k in kernels if k["args"]["correlation"] == graph]

    def idle(self):
        """Lets the workers see that the requests have ended, and waits for them."""
        self.llm.llm_engine.step()
        self.workers("check_health")


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(case, folder, plugin=True, **settings):
    """Yields an `EngineProcess` for each replica. Their logs are `folder / "0.log"` and so on."""
    pytest.importorskip("vllm")
    make, settings = partial(Engine, case, case.save(folder / "model")), SETTINGS | settings
    if case.model == "v41" and case.pp == 2:
        settings["VLLM_PP_LAYER_PARTITION"] = "1,4"  # no cache is shared across this cut
    if case.dp > 1:
        settings |= {"VLLM_DP_SIZE": str(case.dp), "VLLM_DP_MASTER_PORT": str(free_port())}
    with contextlib.ExitStack() as stack:
        engines = []
        for replica in map(str, range(case.dp)):
            if case.dp > 1:
                settings |= {"VLLM_DP_RANK": replica, "VLLM_DP_RANK_LOCAL": replica}
            engines.append(EngineProcess(make, plugin, settings, folder / f"{replica}.log"))
            stack.callback(engines[-1].close)
        yield engines


def serve(engines):
    return _ask_all(engines, "serve", lambda replica: [replica])


def on_workers(engines, *call):
    return [one for some in _ask_all(engines, "workers", lambda replica: call) for one in some]


def _ask_all(engines, method, arguments):
    """Replicas step together, so none may be waited for before all have been asked."""
    for replica, engine in enumerate(engines):
        engine.ask(method, *arguments(replica))
    return [engine.answer(START_S) for engine in engines]
