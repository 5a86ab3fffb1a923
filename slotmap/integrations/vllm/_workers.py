"""The wrappers through which the plugin follows a worker, from its ranks' meeting to its steps."""

import math
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from slotmap.integrations import _ranks
from slotmap.integrations._engine import VERIFY, Plugin
from slotmap.integrations._patching import Around, Targets
from slotmap.integrations._verify import Mismatch, Verifier
from slotmap.integrations.vllm import _fp8, _neighbours

Function = Callable[..., Any]


def hooks(plugin: Plugin) -> Targets:
    def meet(initialize: Function, *args: Any, **kwargs: Any) -> None:
        initialize(*args, **kwargs)
        _ranks.join(plugin, _replica())
        _neighbours.may_micro_batch = _may_micro_batch()

    targets: Targets = {
        "vllm.distributed.parallel_state": {"ensure_model_parallel_initialized": Around(meet)}
    }
    _fp8.verifier = plugin.verifier
    if plugin.verifier is not None:
        targets |= _Verification(plugin, plugin.verifier).hooks()
    return targets


def _replica() -> range:
    """vLLM numbers a replica's ranks in a row. Other data-parallel replicas have other tokens."""
    from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group

    size = math.prod(group().world_size for group in (get_tp_group, get_pp_group, get_pcp_group))
    first = dist.get_rank() // size * size
    return range(first, first + size)


def _may_micro_batch() -> bool:
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    return config is not None and config.parallel_config.use_ubatching


def _padding() -> Tensor | None:
    from vllm.forward_context import get_forward_context, is_forward_context_available

    return get_forward_context().is_padding if is_forward_context_available() else None


class _Verification:
    """Runs the model eagerly, and compares the steps that follow the warm-up."""

    def __init__(self, plugin: Plugin, verifier: Verifier) -> None:
        self._logger, self._verifier, self._is_warm = plugin.logger, verifier, False
        verifier.padding = _padding

    def hooks(self) -> Targets:
        return {
            "vllm.engine.arg_utils": {"EngineArgs.create_engine_config": Around(self._configure)},
            "vllm.v1.worker.gpu_worker": {
                "Worker.compile_or_warm_up_model": Around(self._warm_up),
                "Worker.execute_model": Around(self._execute),
                "Worker.sample_tokens": Around(self._step),  # which runs the draft
                "Worker.shutdown": Around(self._shut_down),
            },
        }

    def _configure(self, create: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._logger.warning(
            "%s=1: a graph's replay cannot be checked, so the model runs without CUDA graphs or "
            "torch.compile, and slowly.",
            VERIFY,
        )
        args[0].enforce_eager = True
        return create(*args, **kwargs)

    def _warm_up(self, warm_up: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not args[0].model_config.enforce_eager:
            raise RuntimeError(
                f"{VERIFY}=1 cannot check CUDA graphs: set it where the engine starts too, or "
                "pass --enforce-eager"
            )
        self._is_warm = False
        times = warm_up(*args, **kwargs)
        self._is_warm = True
        return times

    def _execute(self, execute: Function, /, *args: Any, **kwargs: Any) -> Any:
        output = self._step(execute, *args, **kwargs)
        _, scheduled = *args, *kwargs.values()
        if not scheduled.total_num_scheduled_tokens:  # the last request has ended
            self._verifier.report()
        return output

    def _step(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_warm:
            return run(*args, **kwargs)
        try:
            with self._verifier.step():
                return run(*args, **kwargs)
        except Mismatch as mismatch:
            if dist.get_world_size() == 1:
                raise
            # vLLM only logs an `Exception` from a worker whose answer it does not wait for.
            self._logger.error("%s", mismatch)
            raise SystemExit(1) from mismatch

    def _shut_down(self, shut_down: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._verifier.report()
        return shut_down(*args, **kwargs)
