"""Between an operator's options table and a node's attributes.

An attribute has the schema's name in snake case, but for the shorter names and pairs below.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema


def names_of(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if not name.startswith("_")}


OPERATOR_NAMES = names_of(schema.BuiltinOperator)

_PAIRS = {
    "stride": ("strideH", "strideW"),
    "dilation": ("dilationHFactor", "dilationWFactor"),
    "window": ("filterHeight", "filterWidth"),
}
_SHORT_NAMES = {"fusedActivationFunction": "activation"}
_ENUMERATIONS = {"activation": schema.ActivationFunctionType, "padding": schema.Padding}

# Operators whose table is not named after them.
_TABLE_NAMES = {
    "AVERAGE_POOL_2D": "Pool2D",
    "L2_POOL_2D": "Pool2D",
    "MAX_POOL_2D": "Pool2D",
    "L2_NORMALIZATION": "L2Norm",
    "MAXIMUM": "MaximumMinimum",
    "MINIMUM": "MaximumMinimum",
    **dict.fromkeys(
        ["MEAN", "SUM", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"], "Reducer"
    ),
}
_TABLES = {
    name.removesuffix("Options").lower(): (field, code, getattr(schema, f"{name}T"))
    for field, union in (
        ("builtinOptions", schema.BuiltinOptions),
        ("builtinOptions2", schema.BuiltinOptions2),
    )
    for code, name in names_of(union).items()
    if code
}


def _table(op: str) -> tuple[str, int, type] | None:
    return _TABLES.get(_TABLE_NAMES.get(op, op).replace("_", "").lower())


def _attribute_name(field: str) -> str:
    return _SHORT_NAMES.get(field) or re.sub("(?<=[a-z0-9])([A-Z])", r"_\1", field).lower()


def read_attrs(op: str, operator: Any) -> dict[str, Any]:
    """The attributes of a builtin operator, from its `OperatorT`."""
    options = operator.builtinOptions or operator.builtinOptions2
    fields = dict(vars(options)) if options else {}
    attrs: dict[str, Any] = {
        name: tuple(fields.pop(field) for field in pair)
        for name, pair in _PAIRS.items()
        if all(field in fields for field in pair)
    }
    for field, value in fields.items():
        name = _attribute_name(field)
        if name in _ENUMERATIONS and isinstance(value, int):
            value = names_of(_ENUMERATIONS[name]).get(value, value)
        attrs[name] = tuple(np.asarray(value).tolist()) if isinstance(value, np.ndarray | list) else value
    return attrs


def write_attrs(op: str, attrs: Mapping[str, Any], operator: Any) -> None:
    """Give an `OperatorT` the options table of a builtin operator."""
    table = _table(op)
    if table is None:
        return
    union, code, options_type = table
    options = options_type()
    paired = {
        field: value
        for name, pair in _PAIRS.items()
        if isinstance(attrs.get(name), tuple | list)
        for field, value in zip(pair, attrs[name], strict=False)
    }
    for field in vars(options):
        name = _attribute_name(field)
        value = paired.get(field, attrs.get(name))
        if name in _ENUMERATIONS and isinstance(value, str):
            value = getattr(_ENUMERATIONS[name], value)
        if value is not None:
            setattr(options, field, list(value) if isinstance(value, tuple) else value)
    setattr(operator, union, options)
    setattr(operator, f"{union}Type", code)
