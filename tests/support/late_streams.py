"""Graphs in which a side stream is always late, so that a missing join gives a wrong result.

On a GPU the stream sleeps. On the CPU stand-ins take the place of streams: they keep CUDA's rules
for a capture, and a side stream's mixes are NaN until it is joined.
"""

import contextlib

import torch

from slotmap import mhc

POOLED_STREAMS = 32  # of each priority, which torch.cuda.Stream() deals in turn
_MIXES = ("post_mix", "comb_mix", "pre_mix")


def late_streams(device, monkeypatch):
    return (_Real if device.type == "cuda" else _Simulated)(monkeypatch)


class _Graphs:
    """`forks` has the stream of each slotmap call, since the capture began, that had one."""

    def __init__(self, monkeypatch):
        self.forks, self.main = [], None
        for name in ("pre", "post_pre", "coefficients"):
            monkeypatch.setattr(mhc, name, self._watch(getattr(mhc, name)))

    def _watch(self, function):
        def call(*args, **kwargs):
            current = torch.cuda.current_stream()
            side = kwargs.get("side_stream") or current
            if self.main is None or side == self.main:
                return function(*args, **kwargs)
            self.forks.append(side)
            if side != current:
                side.wait_stream(current)
            return self._run_late(side, function, args, kwargs)

        return call


class _Real(_Graphs):
    def capture(self, run):
        """Returns `run`'s results, from a replay."""
        run()
        main = torch.cuda.Stream(priority=-1)  # from another pool than any side stream
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=main):
            self.forks, self.main = [], torch.cuda.current_stream()
            try:
                results = run()
            finally:
                self.main = None
        graph.replay()
        self.graph = graph  # which owns the results' memory
        return results

    def _run_late(self, side, function, args, kwargs):
        with torch.cuda.stream(side):
            torch.cuda._sleep(1_000_000)
        return function(*args, **kwargs)


class _Simulated(_Graphs):
    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        graphs = self

        class Stream:
            def __init__(self, device=None):
                self.unfinished = []

            def wait_stream(self, other):
                if graphs.main is not None:
                    assert other in graphs.captured, "a join of a stream that was never forked"
                    graphs.captured.add(self)
                    graphs.unjoined.add(self)
                if self is graphs.main:
                    graphs.unjoined -= {self, other}
                    while other.unfinished:
                        torch.Tensor.copy_(*other.unfinished.pop())

        self.current, self.captured, self.unjoined = Stream(), set(), set()
        monkeypatch.setattr(torch.cuda, "Stream", Stream)
        monkeypatch.setattr(torch.cuda, "stream", self._switch_to)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: self.current)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: bool(self.main))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)

    @contextlib.contextmanager
    def _switch_to(self, stream):
        previous, self.current = self.current, stream
        yield
        self.current = previous

    def capture(self, run):
        self.forks, self.main, self.captured = [], self.current, {self.current}
        try:
            results = run()
        finally:
            self.main = None
        assert not self.unjoined, "the capture ended with a fork unjoined"
        return results

    def _run_late(self, side, function, args, kwargs):
        assert side in self.unjoined, "work on a stream that was not forked"
        kwargs.pop("side_stream", None)
        results = function(*args, **kwargs)
        for name in _MIXES:
            if (mix := getattr(results, name)) is not None:
                side.unfinished.append((mix, mix.clone()))
                mix.fill_(torch.nan)
        return results
