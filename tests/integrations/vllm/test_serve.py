"""`vllm serve` itself, on the loopback address, with and without the plugin."""

import contextlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.models import deepseek, llama
from tests.integrations.vllm.engines import HOST, SETTINGS, START_S, Case, free_port

pytestmark = pytest.mark.gpu

NEW_TOKENS = 96  # with the prompt, they fill more than two blocks
LLAMA = {
    "max_model_len": 512,
    "max_num_seqs": 4,
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 2**26,
    "attention_backend": "TRITON_ATTN",
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
}
OURS = re.compile(r"hc|slot_mappings_kernel|gather_block_tables|apply_write", re.IGNORECASE)
WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(autouse=True)
def _needs_vllm():
    pytest.importorskip("vllm")


def flag(name, value):
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"


@contextlib.contextmanager
def serving(model, log, options, **settings):
    """Yields the server's address once it is healthy."""
    port = free_port()
    options = options | {"served_model_name": "random", "host": HOST, "port": port}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    with log.open("w") as file:
        server = subprocess.Popen(
            [*command, *map(flag, options, options.values())],
            env=os.environ | SETTINGS | settings,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        address, deadline = f"http://{HOST}:{port}", time.monotonic() + START_S
        while not is_healthy(address):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(1)
        yield address
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # with the engine's process
        server.wait()


def is_healthy(address):
    with contextlib.suppress(OSError), WITHOUT_PROXY.open(f"{address}/health", timeout=5):
        return True
    return False


def post(url, **body):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with WITHOUT_PROXY.open(request, timeout=START_S) as response:
        return json.loads(response.read() or "null")


def complete(address, prompt, max_tokens):
    options = {"model": "random", "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    answer = post(f"{address}/v1/completions", prompt=prompt, max_tokens=max_tokens, **options)
    return answer["choices"][0]["token_ids"]


def test_a_request_over_http_gets_the_same_tokens(tmp_path):
    llama.save_llama(model := tmp_path / "model")
    deepseek.save_tokenizer(model, llama.VOCABULARY)
    tokens, live, compiled_slots = {}, {}, {}
    for setting in "01":
        log, cache = tmp_path / f"{setting}.log", tmp_path / setting
        with serving(model, log, LLAMA, SLOTMAP_VLLM=setting, TRITON_CACHE_DIR=cache) as address:
            tokens[setting] = complete(address, list(range(3, 73)), NEW_TOKENS)
        live[setting] = log.read_text().count("slotmap is live in vLLM")
        compiled_slots[setting] = any(cache.rglob("_compute_slot_mappings_kernel.*"))
    assert len(tokens["0"]) == NEW_TOKENS
    assert tokens["1"] == tokens["0"]
    assert live == {"0": 0, "1": 1}
    assert compiled_slots == {"0": True, "1": False}


@pytest.mark.parametrize("case", [Case("v4", draft="mtp"), Case("v41", draft="dspark")], ids=str)
def test_nothing_that_we_replace_compiles_after_the_warm_up(case, tmp_path):
    """By vLLM's JIT monitor, which only warns here, so that it names vLLM's other kernels too."""

    def compiled():
        return set(re.findall(r"during inference: (\S+?)\.? ", log.read_text()))

    def request(seed):
        """Eleven at once over eight rows: prefills of odd lengths join decodes, in odd batches."""
        draw = random.Random(seed)
        prompt = prefix + draw.choices(range(deepseek.VOCABULARY), k=draw.randrange(1, 700))
        assert len(complete(address, prompt, 3 + 2 * seed)) == 3 + 2 * seed

    deepseek.save_tokenizer(model := case.save(tmp_path / "model"))
    options = case.options() | {"kernel_config": {"enable_jit_warmup": True}}
    options |= {"skip_tokenizer_init": False, "jit_monitor_mode": "warn"}
    log, prefix = tmp_path / "0.log", list(range(600))
    with serving(model, log, options, SLOTMAP_VLLM="1", VLLM_SERVER_DEV_MODE="1") as address:
        request(0)
        with ThreadPoolExecutor(11) as pool:
            list(pool.map(request, range(1, 12)))
        found = compiled()
        post(f"{address}/collective_rpc", method="run_vllms_collapse")
        with WITHOUT_PROXY.open(f"{address}/metrics") as page:
            metrics = page.read().decode()
    print(f"{case}: vLLM's own kernels that compiled: {sorted(found)}")
    assert not any(map(OURS.search, found))
    assert any(map(OURS.search, compiled()))
    for counter in "prefix_cache_hits", "spec_decode_num_draft_tokens":
        assert float(re.search(rf"^vllm:{counter}_total\S* (\S+)", metrics, re.MULTILINE)[1]) > 0
