"""Serves a random DeepSeek model with `sglang serve`, over HTTP on the loopback address.

Only the weights are ours: no kernel has a stand-in. It needs no FlashInfer, and accepts kernel
wheels older than those that SGLang pins, so that it can run on an older torch.
"""

import json
import multiprocessing
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import torch

from benchmarks.models.deepseek import BATCHES, PREFILL, prompt, randomize

HOST = "127.0.0.1"

SETTINGS = {
    "HF_HUB_OFFLINE": "1", "SGLANG_DSV4_FP4_EXPERTS": "0",
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",  # of shapes that never run here
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    # Or a server whose scheduler has failed would linger for a minute.
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0", "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
}  # fmt: skip
OPTIONS = [
    "--host", HOST, "--load-format", "dummy", "--skip-tokenizer-init", "--skip-server-warmup",
    "--disable-radix-cache", "--sampling-backend", "pytorch", "--grammar-backend", "none",
    "--max-running-requests", str(max(BATCHES)), "--chunked-prefill-size", str(PREFILL),
    "--cuda-graph-bs-decode", *map(str, BATCHES),
    # A fixed size, so that several engines fit on one GPU.
    "--max-total-tokens", str(2**19), "--mem-fraction-static", "0.8",
    "--swa-full-tokens-ratio", "0.5", "--sleep-on-idle",
    "--watchdog-timeout", "900",  # a first step compiles its kernels
]  # fmt: skip


def _as_published(config: dict[str, Any]) -> dict[str, Any]:
    """SGLang needs the checkpoints' YaRN, and reads from them that scales are powers of two."""
    yarn = {"rope_type": "yarn", "factor": 16.0, "beta_fast": 32.0, "beta_slow": 1.0}
    yarn["original_max_position_embeddings"] = config["max_position_embeddings"] // 16
    config = config | {"rope_parameters": yarn}
    if "quantization_config" in config:
        config["quantization_config"] = config["quantization_config"] | {"scale_fmt": "ue8m0"}
    return config


class Server:
    """Starts the server, waits until it answers, and is then its client.

    It needs `SETTINGS` in the environment. `prepare` runs first in its scheduler.
    """

    def __init__(
        self,
        config: dict[str, Any],
        options: Sequence[str] = (),
        prepare: Callable[[], object] | None = None,
    ) -> None:
        self._folder = tempfile.TemporaryDirectory()
        Path(self._folder.name, "config.json").write_text(json.dumps(_as_published(config)))
        with socket.create_server((HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        options = ["--model-path", self._folder.name, "--port", str(self._port), *OPTIONS, *options]
        process = multiprocessing.Process(target=_serve, args=(options, prepare))
        process.start()
        while not self._answers():
            process.join(0.2)
            if process.exitcode is not None:
                raise RuntimeError(f"SGLang's server exited with {process.exitcode}")

    def generate(self, requests: int, length: int, new_tokens: int) -> list[dict[str, Any]]:
        """Greedily."""
        body = {
            "input_ids": [prompt(seed, length)["prompt_token_ids"] for seed in range(requests)],
            "sampling_params": {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True},
            "return_logprob": True,
        }
        return self._request("POST", "/generate", json.dumps(body))

    def _answers(self) -> bool:
        try:
            self._request("GET", "/model_info")
        except ConnectionError:
            return False
        return True

    def _request(self, method: str, path: str, body: str | None = None) -> Any:
        connection = HTTPConnection(HOST, self._port)  # which, unlike urllib, takes no proxy
        try:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"{path} answered {response.status}: {response.read()!r}")
            return json.load(response)
        finally:
            connection.close()


def _serve(options: list[str], prepare: Callable[[], object] | None) -> None:
    """`sglang serve`, with schedulers that make up their weights."""
    from sglang.cli import main, serve
    from sglang.srt.utils import kill_itself_when_parent_died

    run = serve._run_llm

    def run_llm(request: Any) -> None:
        from sglang.srt.entrypoints import http_server  # as in the command, after the plugins

        http_server.launch_server = partial(
            http_server.launch_server, run_scheduler_process_func=partial(_run_scheduler, prepare)
        )
        run(request)

    kill_itself_when_parent_died()
    serve._run_llm, sys.argv = run_llm, ["sglang", "serve", *options]
    main.main()


def _run_scheduler(prepare: Callable[[], object] | None, *args: Any, **kwargs: Any) -> None:
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader import loader

    loader.initialize_dummy_weights = _randomize
    if prepare is not None:
        prepare()
    run_scheduler_process(*args, **kwargs)


def _randomize(model: torch.nn.Module) -> None:
    for name, weight in model.named_parameters():
        if weight.dim():  # the cache's scales keep their defaults
            randomize(name, weight)
    torch.cuda.empty_cache()
