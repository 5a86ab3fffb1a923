"""SGLang's published source with the plugin, and with its own torch code for its kernels."""

import contextlib
import importlib
import os
from unittest import mock

from benchmarks.models.sglang_source import HOPPER, KERNELS, MODELS, on_one_rank
from slotmap.integrations.sglang._plugin import register


def model(name):
    return importlib.import_module(f"{MODELS}.{name}")


def kernels(name="mhc"):
    return importlib.import_module(f"{KERNELS}.{name}")


@contextlib.contextmanager
def with_plugin(platform=HOPPER, values=None):
    with on_one_rank(platform, values=values), mock.patch.dict(os.environ, SLOTMAP_SGLANG="1"):
        register()
        yield


@contextlib.contextmanager
def in_plain_torch():
    """Without the plugin, and with SGLang's own torch code in place of each of its kernels."""
    switches = ("USE_TILELANG_MHC_PRE", "USE_TILELANG_MHC_POST", "DEEPGEMM_HC_PRENORM")
    with on_one_rank(), mock.patch.dict(os.environ, {f"SGLANG_OPT_{s}": "0" for s in switches}):
        references = importlib.import_module("sglang.test.kernels.mhc")
        combine = model("deepseek_v4_mhc").combine_premix
        kernels().hc_split_sinkhorn = references.hc_split_sinkhorn_torch
        kernels().mhc_combine = lambda x, pre, n, dtype: combine(x.unflatten(1, (n, -1)), pre).to(
            dtype
        )
        head = model("deepseek_v4").hc_head_torch
        kernels("mhc_head").fused_hc_head = lambda *args, **kwargs: head(*args, **kwargs)
        yield
