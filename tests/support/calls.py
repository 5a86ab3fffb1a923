"""Records which of slotmap's mHC functions a patched model calls."""

from contextlib import contextmanager

import pytest

from slotmap import mhc
from slotmap.mhc import _seam


class Calls(list):
    def take(self):
        names = " ".join(self)
        self.clear()
        return names


@contextmanager
def record_calls(marked="norm_weight"):
    """The mHC functions called so far. "+" says that the `marked` argument was given."""
    calls = Calls()

    def spy(name, function):
        def record(*args, **kwargs):
            calls.append(name + "+" * (kwargs.get(marked) is not None))
            return function(*args, **kwargs)

        return record

    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in ("pre", "post_pre", "post", "collapse", "head"):
            monkeypatch.setattr(mhc, name, spy(name, getattr(mhc, name)))
        monkeypatch.setattr(_seam, "pre_with_residual", spy("pre", _seam.pre_with_residual))
        yield calls
