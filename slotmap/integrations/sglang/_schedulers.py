"""The wrappers through which the plugin follows a scheduler, from its ranks' meeting to its steps.

SGLang has a scheduler for each rank, which runs the model in its own process.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from slotmap.integrations import _ranks
from slotmap.integrations._engine import VERIFY, Plugin
from slotmap.integrations._patching import Around, Targets, do_nothing
from slotmap.integrations._verify import Verifier
from slotmap.integrations.sglang import _fp8
from slotmap.integrations.sglang._targets import OVERRIDDEN_SETTINGS
from slotmap.integrations.sglang._views import VIEWS

Function = Callable[..., Any]


def hooks(plugin: Plugin) -> Targets:
    def meet(initialize: Function, *args: Any, **kwargs: Any) -> None:
        initialize(*args, **kwargs)
        _ranks.join(plugin, _replica())
        if settings := [name for name in OVERRIDDEN_SETTINGS if os.environ.get(name)]:
            plugin.logger.warning(
                "slotmap's kernels run in place of those chosen by %s.", " and ".join(settings)
            )

    targets: Targets = {"sglang.srt.distributed.bootstrap": {"init_parallel_runtime": Around(meet)}}
    _fp8.verifier = plugin.verifier
    if plugin.verifier is not None:
        targets |= _Verification(plugin, plugin.verifier).hooks()
    return targets


def _replica() -> range:
    """The ranks that were launched together, which SGLang numbers in a row, stage by stage."""
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    first = dist.get_rank() - parallel.pp_rank * parallel.tp_size - parallel.tp_rank
    return range(first, first + parallel.pp_size * parallel.tp_size)


def _padding() -> Tensor | None:
    """Without graphs, SGLang pads a batch only to even out its ranks."""
    from sglang.srt.runtime_context import get_forward

    batch = get_forward().forward_batch
    if batch is None or batch._original_num_tokens is None:
        return None
    rows = torch.arange(len(batch.positions), device=batch.positions.device)
    return rows >= batch._original_num_tokens


class _Verification:
    """Runs the model eagerly, and compares the scheduler's batches, with their drafts."""

    def __init__(self, plugin: Plugin, verifier: Verifier) -> None:
        self._logger, self._verifier = plugin.logger, verifier
        verifier.padding, verifier.views = _padding, VIEWS

    def hooks(self) -> Targets:
        return {
            "sglang.srt.arg_groups.cuda_graph_hook": {
                "parse_cuda_graph_config": Around(self._configure),
            },
            # V4.1 captures the last layers of a prefill while it serves, whatever the settings.
            "sglang.srt.models.deepseek_v4_replay_tail": {
                "DecoderReplayTail.maybe_create": do_nothing,
            },
            "sglang.srt.managers.scheduler": {
                "Scheduler.init_model_worker": Around(self._load),
                "Scheduler.run_batch": Around(self._step),
                "Scheduler.on_idle": Around(self._idle),
            },
        }

    def _configure(self, parse: Function, /, server_args: Any) -> Any:
        from sglang.srt.arg_groups.overrides import declare_resolution

        self._logger.warning(
            "%s=1: a graph's replay cannot be checked, so the model runs without CUDA graphs, and "
            "slowly.",
            VERIFY,
        )
        declare_resolution(server_args, "slotmap", disable_cuda_graph=True)
        return parse(server_args)

    def _load(self, load: Function, /, *args: Any, **kwargs: Any) -> Any:
        from sglang.srt.model_executor.cuda_graph_config import cuda_graph_fully_disabled

        if not cuda_graph_fully_disabled():
            raise RuntimeError(
                f"{VERIFY}=1 cannot check CUDA graphs: set it where the server starts too, and "
                "choose no backend with --cuda-graph-backend-* or --cuda-graph-config"
            )
        return load(*args, **kwargs)

    def _step(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        with self._verifier.step():
            return run(*args, **kwargs)

    def _idle(self, idle: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._verifier.report()
        return idle(*args, **kwargs)
