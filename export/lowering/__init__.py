"""What the TOSA and ONNX writers share: an operator's own code, replayed on a format's building blocks."""

from .builder import FormatBuilder, Inexpressible, Operand, Results, Value
from .equations import replay
from .nodes import Rule, from_definition, lower, refuse, table_of, unrunnable

__all__ = [
    "FormatBuilder",
    "Inexpressible",
    "Operand",
    "Results",
    "Rule",
    "Value",
    "from_definition",
    "lower",
    "refuse",
    "replay",
    "table_of",
    "unrunnable",
]
