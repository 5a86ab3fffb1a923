"""Random DeepSeek models in SGLang's real server. A first run compiles kernels for minutes."""

import contextlib
import importlib.util
import math
import re
from functools import partial

import pytest

from benchmarks.models.deepseek import MODELS
from benchmarks.models.deepseek_sglang import SETTINGS, Server
from benchmarks.models.engine_process import EngineFailed, EngineProcess, read_tally
from slotmap import mhc
from slotmap.integrations.sglang._fp8 import QUANTIZER

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("sgl_kernel"), reason="needs SGLang"),
]

PATIENCE_S = 900
REQUESTS, LENGTH, NEW_TOKENS = 32, 128, 4
BOUNDARY = {"v4": "mhc_fused_post_pre", "v41": "_post_fusion"}


def running(model, log, plugin, prepare=None, **settings):
    make = partial(Server, MODELS[model], ("--decode-log-interval", "1"), prepare)
    return contextlib.closing(EngineProcess(make, plugin, SETTINGS | settings, log))


def generate(server, requests=REQUESTS):
    server.ask("generate", requests, LENGTH, NEW_TOKENS)
    answers = server.answer(PATIENCE_S)
    logprobs = [row[0] for one in answers for row in one["meta_info"]["output_token_logprobs"]]
    assert len(logprobs) == requests * NEW_TOKENS and all(map(math.isfinite, logprobs))
    return [answer["output_ids"] for answer in answers]


@pytest.mark.parametrize("model", BOUNDARY)
def test_the_server_answers_from_its_graphs_with_and_without_the_plugin(model, tmp_path):
    with (
        running(model, tmp_path / "sglang", plugin=False) as stock,
        running(model, tmp_path / "slotmap", plugin=True) as ours,
    ):
        expected, got = generate(stock), generate(ours)
        generate(ours, requests=1)  # V4.1 has other streams for one token
    for side in "sglang", "slotmap":
        log = (tmp_path / side).read_text()
        assert re.search("Decode batch.*cuda graph: True", log)
        assert ("slotmap is live in SGLang" in log) == (side == "slotmap")

    # A random model's best tokens are close, so rounding changes many. Chance would keep none.
    same = sum(mine[:2] == theirs[:2] for mine, theirs in zip(got, expected, strict=True))
    print(f"{model}: {same} of {REQUESTS} begin alike")
    assert same >= REQUESTS // 4
    assert len({tuple(tokens) for tokens in got}) > REQUESTS // 2


def transpose_combs_once_there_is(file):
    right = mhc.post_pre

    def post_pre(*args, **kwargs):
        new = right(*args, **kwargs)
        return new._replace(comb_mix=new.comb_mix.mT.contiguous()) if file.exists() else new

    mhc.post_pre = post_pre


@pytest.mark.parametrize("model", BOUNDARY)
def test_verifying_passes_a_healthy_model_and_stops_a_wrong_one(model, tmp_path):
    log, bug = tmp_path / "log", tmp_path / "bug"
    prepare = partial(transpose_combs_once_there_is, bug)
    with running(model, log, True, prepare, SLOTMAP_VERIFY="1") as server:
        generate(server)
        generate(server, requests=1)
        bug.touch()
        with pytest.raises(EngineFailed, match="an engine failed"):
            generate(server)
    tally = read_tally(log.read_text())
    print(f"{model}: {tally}")
    assert tally["calls"][BOUNDARY[model]] >= NEW_TOKENS * MODELS[model]["num_hidden_layers"]
    assert tally["calls"][QUANTIZER] >= NEW_TOKENS * MODELS[model]["num_hidden_layers"]
    assert "the model runs without CUDA graphs" in log.read_text()
    assert "cuda graph: True" not in log.read_text()
    assert re.search(
        rf"differs from SGLang in {BOUNDARY[model]}: result \d is off", log.read_text()
    )
