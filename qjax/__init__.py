"""Quantization for JAX: train on the integers that the NPU computes."""

import importlib
import pkgutil
from types import ModuleType

# In a checkout, `training` and `export` lie beside this folder: also look in an installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

from . import fixedpoint, ops
from .checking import check
from .errors import QjaxError, QjaxWarning
from .graph import Graph
from .net import Net, trace
from .streaming import stream
from .targets import Report, Rule, ScalePolicy, Target, target
from .typing import Params, Stats

__all__ = [
    "Graph",
    "Net",
    "Params",
    "QjaxError",
    "QjaxWarning",
    "Report",
    "Rule",
    "ScalePolicy",
    "Stats",
    "Target",
    "check",
    "fixedpoint",
    "ops",
    "stream",
    "target",
    "trace",
]


def __getattr__(name: str) -> ModuleType:
    """These load when first used, since they bring in the vendors' tools and other libraries."""
    if name in ("data", "export", "training"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
