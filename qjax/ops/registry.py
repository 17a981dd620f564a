"""The table of all operators."""

from collections.abc import Callable
from typing import Any, NoReturn

from ..core.operator import Call, Family, Function, Operator, Scale
from ..errors import QjaxError

OPERATORS: dict[str, Operator] = {}


def define(name: str, *args: Any, **kwargs: Any) -> Operator:
    """Add an operator to the table. The arguments are those of `Operator`."""
    assert name not in OPERATORS, name
    OPERATORS[name] = Operator(name, *args, **kwargs)
    return OPERATORS[name]


def define_movement(
    name: str, family: Family, real: Function, integer: Function | None = None, **traits: Any
) -> None:
    """Add an operator that only moves values. It takes any type, and its results keep the input's scale."""
    define(name, real, integer, Scale.SAME, family=family, **traits)


def lookup(name: str) -> Operator:
    if name not in OPERATORS:
        raise QjaxError(f"qjax has no operator {name}; docs/operators.md lists those that it has")
    return OPERATORS[name]


def _not_defined(call: Call, *operands: object) -> NoReturn:
    raise QjaxError("qjax has no definition of this operator; docs/operators.md lists those that it has")


UNDEFINED = Operator("UNDEFINED", _not_defined, family=Family.OTHER)
"""Answers for control flow, custom operators and all others without a definition: it has no trait."""


def traits_of(name: str) -> Operator:
    """The operator, or `UNDEFINED`, so that any node can be asked."""
    return OPERATORS.get(name, UNDEFINED)


def names_in(*families: Family) -> frozenset[str]:
    return names_where(lambda operator: operator.family in families)


def names_where(holds: Callable[[Operator], object]) -> frozenset[str]:
    return frozenset(name for name, operator in OPERATORS.items() if holds(operator))
