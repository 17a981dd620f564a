"""The bytes of a TOSA file. The codes and the order of fields are those of its schema, `tosa.fbs`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import flatbuffers
import numpy as np

Field: TypeAlias = "int | np.uint8 | str | bytes | tuple[int, ...] | list[Field] | None"
"""What a table holds. A list has strings or tables, and a tuple has int32."""

_OPERATORS = """
    UNKNOWN ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D TRANSPOSE_CONV2D
    CLAMP ERF SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR BITWISE_XOR INTDIV LOGICAL_AND
    LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM MUL POW SUB TABLE ABS
    BITWISE_NOT CEIL CLZ COS EXP FLOOR LOG LOGICAL_NOT NEGATE RECIPROCAL RSQRT SIN SELECT EQUAL GREATER
    GREATER_EQUAL REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE
    REVERSE SLICE TILE TRANSPOSE GATHER SCATTER RESIZE CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP
    VARIABLE VARIABLE_WRITE VARIABLE_READ CONST_SHAPE
"""
_OPERATOR_CODES = {name: code for code, name in enumerate(_OPERATORS.split())}
"""An operator's table of attributes has the same code as the operator."""

TYPE_CODES = {"bool": 1, "int8": 3, "uint8": 3, "int16": 4, "int32": 5, "int64": 6}
"""TOSA's integers have no sign, and int64 stands for its int48."""

NEAREST, BILINEAR = 1, 2
SINGLE_ROUND, DOUBLE_ROUND = 1, 3
_PROPAGATE_NAN = 1

_CONVOLUTION = ("pad", "stride", "dilation", "local_bound", "acc_type")
_FIELDS = {
    "ARGMAX": ("axis", "nan_mode"),
    "ARITHMETIC_RIGHT_SHIFT": ("round",),
    "AVG_POOL2D": ("kernel", "stride", "pad", "acc_type"),
    "CLAMP": ("min_val", "max_val", "nan_mode"),
    "CONV2D": _CONVOLUTION,
    "DEPTHWISE_CONV2D": _CONVOLUTION,
    "MAX_POOL2D": ("kernel", "stride", "pad", "nan_mode"),
    "RESCALE": ("scale32", "rounding_mode", "per_channel", "input_unsigned", "output_unsigned"),
    "RESIZE": ("mode",),
    "TRANSPOSE": ("perms",),
    "TRANSPOSE_CONV2D": ("out_pad", "stride", "local_bound", "acc_type"),
    **dict.fromkeys(("CONCAT", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_SUM", "REVERSE"), ("axis",)),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), ("nan_mode",)),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN"), ("axis", "nan_mode")),
}


@dataclasses.dataclass(frozen=True)
class Operation:
    """An operator with its one result."""

    op: str
    inputs: tuple[str, ...]
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    attributes: Mapping[str, Field] = dataclasses.field(default_factory=dict)
    data: np.ndarray | None = None


def _packed(operation: Operation) -> bytes:
    data = np.ascontiguousarray(operation.data, operation.dtype.newbyteorder("<"))
    if operation.op == "CONST" and operation.dtype == np.int64:
        return data.reshape(-1).view(np.uint8).reshape(-1, 8)[:, :6].tobytes()
    return data.tobytes()


class _Offset(int):
    """Of something that is already in the buffer."""


class _Packer:
    def __init__(self) -> None:
        self.builder = flatbuffers.Builder(1024)
        self.builder.ForceDefaults(True)

    def _stored(self, value: Field) -> int | np.uint8 | None:
        """Scalars stay as they are, and all else is written to the buffer."""
        builder = self.builder
        if isinstance(value, str):
            return _Offset(builder.CreateSharedString(value))
        if isinstance(value, bytes):
            builder.Prep(8, len(value))
            return _Offset(builder.CreateByteVector(value))
        if isinstance(value, tuple):
            return _Offset(builder.CreateNumpyVector(np.array(value, "<i4")))
        if isinstance(value, list):
            items = [self._stored(item) for item in value]
            builder.StartVector(4, len(items), 4)
            for item in reversed(items):
                builder.PrependUOffsetTRelative(item)
            return _Offset(builder.EndVector())
        return value

    def table(self, *fields: Field) -> _Offset:
        builder, stored = self.builder, [self._stored(field) for field in fields]
        builder.StartObject(len(stored))
        for slot, value in enumerate(stored):
            if isinstance(value, _Offset):
                builder.PrependUOffsetTRelativeSlot(slot, value, 0)
            elif isinstance(value, bool | np.uint8):
                builder.PrependUint8Slot(slot, int(value), 0)
            elif value is not None:
                builder.PrependInt32Slot(slot, int(value), 0)
        return _Offset(builder.EndObject())

    def operator(self, operation: Operation) -> _Offset:
        given: dict[str, Field] = {"nan_mode": _PROPAGATE_NAN, "local_bound": False, **operation.attributes}
        attributes = self.table(*(given[field] for field in _FIELDS.get(operation.op, ())))
        code = _OPERATOR_CODES[operation.op]
        return self.table(code, np.uint8(code), attributes, list(operation.inputs), [operation.name])

    def tensor(self, operation: Operation) -> _Offset:
        data = b"" if operation.data is None else _packed(operation)
        code = TYPE_CODES[operation.dtype.name]
        return self.table(operation.name, operation.shape, code, data, False, False, "")


def pack(inputs: Sequence[Operation], operations: Sequence[Operation], outputs: Sequence[str]) -> bytes:
    """A file with one block. Of `inputs`, only the names, shapes and types are read."""
    packer = _Packer()
    block = packer.table(
        "main",
        [packer.operator(operation) for operation in operations],
        [packer.tensor(x) for x in (*inputs, *operations) if x.op != "CONST_SHAPE"],
        [x.name for x in inputs],
        list(outputs),
        [packer.table(x.name, x.shape[0], _packed(x)) for x in operations if x.op == "CONST_SHAPE"],
    )
    graph = packer.table(packer.table(1, 0, 0, False), [packer.table("main", [block])])
    packer.builder.Finish(graph, file_identifier=b"TOSA")
    return bytes(packer.builder.Output())
