"""The `worker_cls` of the tests in the real engine. Only vLLM imports this, in each rank."""

import hashlib
import inspect
import os
from dataclasses import replace
from functools import partial

import torch
from vllm.config import ParallelConfig
from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
from vllm.model_executor.warmup import kernel_warmup
from vllm.platforms.interface import Platform
from vllm.v1.worker import gpu_worker

from benchmarks.models.deepseek import register_random_loader
from slotmap import mhc, reference
from slotmap.integrations.vllm import BlockTables, _fp8
from slotmap.integrations.vllm._plugin import register

register_random_loader()
# Every rank is on the first GPU.
ParallelConfig.get_local_gpu_index = lambda *args, **kwargs: 0
Platform.device_id_to_physical_device_id = classmethod(lambda *args: 0)
# torch 2.11's NCCL lacks these, and vLLM would then go on without its own communicators.
NCCLLibrary.exported_functions = [
    f for f in NCCLLibrary.exported_functions if not f.name.endswith(("Suspend", "Resume"))
]


class Oracle:
    """Works out a decoder layer's two boundaries again in torch, in CUDA graphs too.

    It takes the inputs and the attention's output that the layer really had, on up to 32 tokens, so
    the sublayers' noise does not enter. `tally` holds the worst token's error in an activation, as
    a share of its norm, and in a mix, and then the number of tokens checked.
    """

    def __init__(self, layer):
        self.tally, self._seen = torch.zeros(3, device="cuda"), {}
        layer.register_forward_pre_hook(self._before, with_kwargs=True)
        layer.register_forward_hook(self._after)
        # No hooks on the sublayers, which would turn the FP8 copies off.
        layer.attn.forward = partial(self._sublayer, layer.attn.forward, 1, "to_attn", "attended")
        layer.ffn.forward = partial(self._sublayer, layer.ffn.forward, 0, "to_ffn", None)

    def _sublayer(self, forward, index, before, after, /, *args, **kwargs):
        self._note(**{before: args[index]})
        output = forward(*args, **kwargs)
        self._note(**{after: output} if after else {})
        return output

    def _note(self, **tensors):
        self._seen |= {name: _some(tensor) for name, tensor in tensors.items()}

    def _before(self, layer, args, kwargs):
        given = inspect.signature(layer.forward).bind(*args, **kwargs).arguments
        self._note(**{n: given.get(n) for n in ("x", "residual", "post_mix", "res_mix", "pre_mix")})

    def _after(self, layer, args, outputs):
        seen, self._seen, carries = self._seen, {}, len(outputs) > 4
        streams = seen["x"]
        if seen["residual"] is not None:
            streams = reference.post(streams, seen["residual"], seen["post_mix"], seen["res_mix"])
        elif streams.dim() == 2:
            streams = torch.stack([streams] * 4, 1)
        pre_mix = "own" if not carries else "first" if seen["pre_mix"] is None else seen["pre_mix"]
        attn = reference.pre(
            streams, layer.hc_attn_fn, layer.hc_attn_scale, layer.hc_attn_base,
            pre_mix=pre_mix, norm_weight=layer.attn_norm.weight,
        )  # fmt: skip
        ffn = reference.post_pre(
            seen["attended"], streams, attn.post_mix, attn.comb_mix,
            layer.hc_ffn_fn, layer.hc_ffn_scale, layer.hc_ffn_base,
            pre_mix=attn.pre_mix if carries else "own", norm_weight=layer.ffn_norm.weight,
        )  # fmt: skip
        size = ffn.residual.flatten(1).float().norm(dim=1)
        is_sane = (size > 1e-2) & (size < 1e6)  # a graph's padding may hold anything
        expected = [attn.layer_input, ffn.layer_input, ffn.residual, ffn.post_mix, ffn.comb_mix]
        expected += [ffn.pre_mix] * carries
        got = seen["to_attn"], seen["to_ffn"], *map(_some, outputs[1:5])
        for index, pair in enumerate(zip(got, expected, strict=True)):
            ours, truth = (tensor.flatten(1).float() for tensor in pair)
            if is_mix := index >= 3:
                error = (ours - truth).abs().amax(1)
            else:
                error = (ours - truth).norm(dim=1) / truth.norm(dim=1).clamp(min=1e-6)
            self.tally[int(is_mix)].clamp_(min=torch.where(is_sane, error, 0).max())
        self.tally[2] += is_sane.sum()


def _some(tensor):
    return None if tensor is None else tensor[:: len(tensor) // 32 + 1].clone()


class Worker(gpu_worker.Worker):
    def init_device(self):
        os.environ["NCCL_HOSTID"] = f"rank-{os.getpid()}"  # NCCL refuses two on one host's GPU
        if not self.vllm_config.kernel_config.enable_jit_warmup:
            kernel_warmup._warmup_ll_bf16_router_gemm = lambda model: None  # 16 slow compiles
        if os.environ.get("TEST_PLUGIN_ON_RANK") == str(self.rank):
            os.environ["SLOTMAP_VLLM"] = "1"
            register()
        super().init_device()

    def load_model(self, **options):
        super().load_model(**options)
        models = {"model": self.get_model(), "draft": self.get_draft_model()}
        self.oracles = {
            f"{role}.{name}": Oracle(layer)
            for role, model in models.items()
            if model is not None and os.environ.get("TEST_ORACLE")
            for name, layer in model.named_modules()
            if hasattr(layer, "hc_ffn_fn")
        }

    @torch.inference_mode()
    def watch(self):
        """Forgets the warm-up, and from here on digests the last hidden states."""
        for oracle in self.oracles.values():
            oracle.tally.zero_()
        self.hidden, sample = [], self.model_runner.sample

        def keeping(hidden_states, batch, *rest):
            self.hidden.append(hidden_states[batch.logits_indices])
            return sample(hidden_states, batch, *rest)

        self.model_runner.sample = keeping

    def report(self):
        bits = b"".join(h.view(torch.uint8).cpu().numpy().tobytes() for h in self.hidden)
        return {
            "layers": {name: oracle.tally.tolist() for name, oracle in self.oracles.items()},
            "hidden": hashlib.sha256(bits).hexdigest() if bits else None,
            "has_our_tables": isinstance(self.model_runner.block_tables, BlockTables),
        }

    def transpose_one_comb(self, rank):
        """A planted bug, in the next boundary that runs outside a graph."""
        post_pre = mhc.post_pre

        def wrong(*args, config, **kwargs):
            if args[1].stride(-2) == 0:  # the first: its streams are alike, whichever way they mix
                return post_pre(*args, config=config, **kwargs)
            mhc.post_pre = post_pre
            return post_pre(*args, config=replace(config, transpose_comb=True), **kwargs)

        if self.rank == rank:
            mhc.post_pre = wrong

    def move_one_slot(self, rank):
        """A planted bug, in the next step alone."""
        compute = BlockTables.compute_slot_mappings

        def wrong(*args):
            BlockTables.compute_slot_mappings = compute
            slots = compute(*args)
            slots[-1, 5] += 1
            return slots

        if self.rank == rank:
            BlockTables.compute_slot_mappings = wrong

    def refuse_fp8_copies(self):
        """For steps outside a graph."""
        _fp8.prepare = lambda fn, residual: None

    def run_vllms_collapse(self):
        """A planted compile: an mHC kernel of vLLM's, at a width that it has not seen."""
        from vllm.model_executor.kernels.mhc.triton import _hc_head_reduce_store_kernel

        mix, streams, out = (torch.ones(size, device="cuda") for size in (4, 4 * 64, 64))
        strides = 4, 1, 4 * 64, 64, 1, 64, 1
        _hc_head_reduce_store_kernel[1, 1](mix, streams, out, 64, 4, *strides, BLOCK_H=64)
