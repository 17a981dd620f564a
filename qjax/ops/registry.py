"""The table of all operators."""

from typing import Any

from ..core.operator import Operator
from ..errors import QjaxError

OPERATORS: dict[str, Operator] = {}


def define(name: str, *args: Any, **kwargs: Any) -> Operator:
    """Add an operator to the table. The arguments are those of `Operator`."""
    assert name not in OPERATORS, name
    OPERATORS[name] = Operator(name, *args, **kwargs)
    return OPERATORS[name]


def lookup(name: str) -> Operator:
    if name not in OPERATORS:
        raise QjaxError(f"qjax has no operator {name}; docs/operators.md lists those that it has")
    return OPERATORS[name]
