"""An engine in a process of its own, since the plugin cannot be taken out of one again."""

import contextlib
import multiprocessing
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# Keeps an engine to this host.
LOCAL = {
    "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo",
}  # fmt: skip


class EngineFailed(RuntimeError):
    pass


def read_tally(log: str) -> dict[str, Any] | None:
    """What `SLOTMAP_VERIFY=1` last said that it had compared."""
    pattern = r"calls of real requests \((.*)\)\. The worst error is (\S+) in a mix and (\S+)"
    for calls, mix, activation in re.findall(pattern, log)[-1:]:
        counts = {name: int(count) for name, count in map(str.split, calls.split(", "))}
        return {"calls": counts, "mix": float(mix), "activation": float(activation)}
    return None


class EngineProcess:
    """Starts `make()` at once, and then runs the methods of its result that it is asked for."""

    def __init__(
        self,
        make: Callable[[], Any],
        plugin: bool,
        settings: Mapping[str, str] | None = None,
        log: Path | None = None,
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._traceback_is = "above" if log is None else f"in {log}"
        environment = dict.fromkeys(("SLOTMAP_VLLM", "SLOTMAP_SGLANG"), str(int(plugin)))
        environment |= {"SLOTMAP_VERIFY": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        arguments = make, environment | LOCAL | dict(settings or {}), log, theirs
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()

    def ask(self, method: str, *args: Any) -> None:
        """Does not wait, so that several engines can work side by side."""
        with contextlib.suppress(ConnectionError):  # `answer` reports it
            self._pipe.send((method, args))

    def answer(self, patience_s: float | None = None) -> Any:
        try:
            if self._pipe.poll(patience_s):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise EngineFailed(f"an engine failed; its traceback is {self._traceback_is}") from None
        self.close()
        raise EngineFailed(f"an engine gave no answer in {patience_s} s")

    def call(self, method: str, *args: Any) -> Any:
        self.ask(method, *args)
        return self.answer()

    def close(self) -> None:
        if self._process.pid is not None and self._process.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with its workers
        self._process.kill()
        self._process.join()


def _serve(
    make: Callable[[], Any], environment: dict[str, str], log: Path | None, parent: Connection
) -> None:
    os.setpgid(0, 0)
    multiprocessing.current_process().daemon = False  # or vLLM could start no workers
    os.environ.update(environment)
    if log is not None:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), 2)
    os.dup2(2, 1)  # vLLM logs to stdout
    try:
        engine = make()
        while True:
            try:
                method, args = parent.recv()
            except EOFError:
                break
            parent.send(getattr(engine, method)(*args))
    except Exception:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(0)  # vLLM's shutdown calls a function that torch 2.11 lacks
