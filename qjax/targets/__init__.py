"""What an NPU or a runtime supports, as data, and the check of a model against it."""

from .catalogue import TARGETS, target
from .checking import check, partition
from .definition import Rule, ScalePolicy, Target, rule
from .legalize.search import fit
from .report import Finding, Part, Report, Rewrite

__all__ = [
    "TARGETS",
    "Finding",
    "Part",
    "Report",
    "Rewrite",
    "Rule",
    "ScalePolicy",
    "Target",
    "check",
    "fit",
    "partition",
    "rule",
    "target",
]
