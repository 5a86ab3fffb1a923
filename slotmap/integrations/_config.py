"""One `Config` for each set of constants, since an engine passes them anew in each call."""

from functools import cache
from typing import Any

from slotmap import mhc


@cache
def config(*constants: Any, **named: Any) -> mhc.Config:
    return mhc.Config(*constants, **named)
