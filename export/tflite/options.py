"""Between an operator's options table and a node's attributes.

An attribute has the schema's name in snake case, but for the shorter names and pairs below.
"""

import functools
import re
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.errors import QjaxError
from qjax.graph import Node

from .limits import Budget
from .types import TYPE_CODES


@functools.cache
def names_of(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if not name.startswith("_")}


OPERATOR_NAMES = names_of(schema.BuiltinOperator)

_PAIRS = {
    "stride": ("strideH", "strideW"),
    "dilation": ("dilationHFactor", "dilationWFactor"),
    "window": ("filterHeight", "filterWidth"),
}
_SHORT_NAMES = {"fusedActivationFunction": "activation"}
_ENUMERATIONS = {
    "activation": schema.ActivationFunctionType,
    "padding": schema.Padding,
    "mode": schema.MirrorPadMode,
}

# Operators whose table is not named after them.
_TABLE_NAMES = {
    **dict.fromkeys(["AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"], "Pool2D"),
    **dict.fromkeys(["MAXIMUM", "MINIMUM"], "MaximumMinimum"),
    **dict.fromkeys(["MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"], "Random"),
    **dict.fromkeys(["MEAN", "SUM", "REDUCE_ALL", "REDUCE_ANY"], "Reducer"),
    **dict.fromkeys(["REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"], "Reducer"),
    "CONV_3D_TRANSPOSE": "Conv3D",
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
}
_UNIONS = {"builtinOptions": schema.BuiltinOptions, "builtinOptions2": schema.BuiltinOptions2}
_TABLES = {
    name.removesuffix("Options").lower(): (field, code, getattr(schema, f"{name}T"))
    for field, union in _UNIONS.items()
    for code, name in names_of(union).items()
    if code
}
_UNREADABLE = "options_of_a_newer_schema"


def operator_name(code: int) -> str:
    """An operator that is newer than the installed schema is known by its number."""
    return OPERATOR_NAMES.get(code, f"BUILTIN_{code}")


def operator_code(op: str) -> int:
    if re.fullmatch(r"BUILTIN_-?[0-9]+", op):
        return int(op.removeprefix("BUILTIN_"))
    if op not in OPERATOR_NAMES.values():
        raise QjaxError(
            "TensorFlow Lite has no such operator; a custom one needs the attribute custom_options"
        )
    return getattr(schema.BuiltinOperator, op)


def _table(op: str) -> tuple[str, int, type[Any]] | None:
    """The union that holds the operator's options, their code in it, and their generated class."""
    return _TABLES.get(_TABLE_NAMES.get(op, op).replace("_", "").lower())


@functools.cache
def _attribute_name(field: str) -> str:
    return _SHORT_NAMES.get(field) or re.sub("(?<=[a-z0-9])([A-Z])", r"_\1", field).lower()


def _stored_fields(op: str, operator: schema.Operator) -> dict[str, object]:
    table = _table(op)
    if table is None:
        has_options = operator.BuiltinOptionsType() or operator.BuiltinOptions2Type()
        return {_UNREADABLE: True} if has_options and op.startswith("BUILTIN_") else {}
    union, code, options_type = table
    accessor = union[0].upper() + union[1:]
    stored = getattr(operator, accessor)() if getattr(operator, f"{accessor}Type")() == code else None
    if stored is not None:
        return dict(vars(options_type.InitFromBuf(stored.Bytes, stored.Pos)))
    # Without a table the runtimes use zeros, where the schema's default is not always zero.
    return {field: False if value is True else value for field, value in vars(options_type()).items()}


def read_attrs(op: str, operator: schema.Operator, budget: Budget) -> dict[str, object]:
    """The attributes of a builtin operator, from its table in the file."""
    fields = _stored_fields(op, operator)
    attrs: dict[str, object] = {
        name: tuple(fields.pop(field) for field in pair)
        for name, pair in _PAIRS.items()
        if all(field in fields for field in pair)
    }
    for field, value in fields.items():
        name = _attribute_name(field)
        if name in _ENUMERATIONS and isinstance(value, int):
            value = names_of(_ENUMERATIONS[name]).get(value, value)
        if isinstance(value, np.ndarray | list | bytes):
            budget.spend(len(value))
        attrs[name] = tuple(np.asarray(value).tolist()) if isinstance(value, np.ndarray | list) else value
    return attrs


def _implied(node: Node) -> dict[str, int]:
    """Options that the runtimes or Vela read, and that follow from the operands and results."""
    operands = {index: tensor for index, tensor in enumerate(node.inputs) if tensor}
    implied = {"values_count": len(node.inputs), "num": len(node.outputs), "num_splits": len(node.outputs)}
    if not node.outputs or not operands:
        return implied
    result_type = TYPE_CODES.get(node.output.dtype, 0)
    implied |= dict.fromkeys(["output_type", "out_type"], result_type)
    if node.op == "DEPTHWISE_CONV_2D" and all(i in operands and operands[i].shape for i in (0, 1)):
        implied["depth_multiplier"] = operands[1].shape[-1] // max(operands[0].shape[-1], 1)
    bias = operands.get(3 if node.op == "TRANSPOSE_CONV" else 2)
    if bias and node.output.dtype == np.int16 and bias.dtype == np.int32:
        # Vela goes by this, and TFLM by the bias itself, to choose how the accumulator is rounded.
        implied["quantized_bias_type"] = schema.TensorType.INT32
    return implied


def written_attrs(node: Node) -> dict[str, Any]:
    """A node's attributes, with those that a file must spell out."""
    attrs: dict[str, Any] = {"pot_scale_int16": False, **_implied(node)}
    attrs |= {name: value for name, value in node.attrs.items() if value is not None}
    if node.op == "RESHAPE" and node.outputs and not any(node.inputs[1:]):
        attrs.setdefault("new_shape", node.output.shape)
    if node.op in ("PACK", "UNPACK", "SPLIT", "SPLIT_V"):
        attrs |= {name: _implied(node)[name] for name in ("values_count", "num", "num_splits")}
    return attrs


def write_attrs(node: Node, operator: schema.OperatorT) -> None:
    """Give an `OperatorT` the options table of a builtin operator. Vela needs even the empty ones."""
    if node.attrs.get(_UNREADABLE):
        raise QjaxError(
            "its options would be lost, since it is newer than this LiteRT: upgrade ai-edge-litert"
        )
    table = _table(node.op)
    if table is None:
        return
    union, code, options_type = table
    options, attrs = options_type(), written_attrs(node)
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
            if value not in names_of(_ENUMERATIONS[name]).values():
                raise QjaxError(f"a file cannot hold the {name} {value!r}")
            value = getattr(_ENUMERATIONS[name], value)
        if value is not None:
            setattr(options, field, list(value) if isinstance(value, tuple) else value)
    setattr(operator, union, options)
    setattr(operator, f"{union}Type", code)
