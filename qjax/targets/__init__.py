"""What an NPU or a runtime supports, as data, and the check of a model against it."""

from .catalogue import TARGETS, target
from .checking import check_graph, partition
from .definition import Target
from .report import Finding, Part, Report, Rewrite
from .rules.rule import Rule, rule
from .scale_policy import ScalePolicy
from .toolchain import Toolchain

__all__ = [
    "TARGETS",
    "Finding",
    "Part",
    "Report",
    "Rewrite",
    "Rule",
    "ScalePolicy",
    "Target",
    "Toolchain",
    "check_graph",
    "partition",
    "rule",
    "target",
]
