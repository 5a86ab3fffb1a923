"""Manifold-constrained hyper-connections (mHC): the residual path of DeepSeek-V4-class models.

`residual` is `[..., n, H]`: n streams of width H, in bf16, fp16 or fp32. The mixes are fp32.
`fn` is `[n * (n + 2), n * H]`, `scale` is `[3]` and `base` is `[n * (n + 2)]`.
`slotmap.reference` gives the maths of each function.
"""

from torch.serialization import add_safe_globals as _add_safe_globals

from slotmap.mhc import _flops  # noqa: F401 (it registers formulas)
from slotmap.mhc._config import DEFAULT_CONFIG as DEFAULT_CONFIG
from slotmap.mhc._config import Config
from slotmap.mhc._functions import coefficients, collapse, head, post, post_collapse, post_pre, pre
from slotmap.mhc._modules import HyperConnection, HyperHead
from slotmap.mhc._recompute import recompute_residuals
from slotmap.mhc._results import Coefficients as Coefficients
from slotmap.mhc._results import PostCollapse as PostCollapse
from slotmap.mhc._results import PostPre as PostPre
from slotmap.mhc._results import Pre as Pre

__all__ = [
    "Config",
    "HyperConnection",
    "HyperHead",
    "coefficients",
    "collapse",
    "head",
    "post",
    "post_collapse",
    "post_pre",
    "pre",
    "recompute_residuals",
]

# Pickles name a class by its module, and this name stays when files move. `torch.load` takes only
# the classes that it was told of, under each name that a release gave them.
for _stored in (Config, Coefficients, HyperConnection, HyperHead, PostCollapse, PostPre, Pre):
    _stored.__module__ = __name__
    _add_safe_globals([_stored, (_stored, f"slotmap._config.{_stored.__name__}")])
