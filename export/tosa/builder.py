"""The building blocks in TOSA operators. A uint8 value is held as the int8 that is 128 lower."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import SupportsInt, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qjax.graph.builder import replaced

from ..lowering.builder import FormatBuilder, Inexpressible, Operand, Shape, Value, unbroadcast
from .flatbuffer import DOUBLE_ROUND, SINGLE_ROUND, TYPE_CODES, Field, Operation
from .level import MOST_PARTS, check_tensor, check_window

INT8, INT16, INT32, INT48 = np.dtype(np.int8), np.dtype(np.int16), np.dtype(np.int32), np.dtype(np.int64)
Factor: TypeAlias = tuple[ArrayLike, ArrayLike]
"""A multiplier and a shift, for all channels or for each."""
ONE = (2**30, 1)
"""The factor that changes nothing."""

_SAME = {
    **{"abs": "ABS", "add": "ADD", "sub": "SUB", "max": "MAXIMUM", "min": "MINIMUM", "clz": "CLZ"},
    **{"and": "BITWISE_AND", "or": "BITWISE_OR", "xor": "BITWISE_XOR", "not": "BITWISE_NOT"},
    **{"shift_left": "LOGICAL_LEFT_SHIFT", "shift_right_logical": "LOGICAL_RIGHT_SHIFT", "div": "INTDIV"},
}
_COMPARISONS = {"eq": "EQUAL", "gt": "GREATER", "ge": "GREATER_EQUAL"}


def check_type(dtype: np.dtype) -> None:
    if dtype.name not in TYPE_CODES:
        raise Inexpressible(f"it computes in {dtype}, which the integer profile lacks")


def held(value: ArrayLike, dtype: np.dtype) -> np.ndarray:
    """What the file holds for values of a type."""
    if dtype == np.uint8:
        return (np.asarray(value).astype(np.int32) - 128).astype(np.int8)
    return np.asarray(value).astype(dtype)


class TosaBuilder(FormatBuilder):
    def __init__(self) -> None:
        self.operations: dict[str, Operation] = {}
        self._known: dict[Hashable, Value] = {}
        self._names = (f"qjax/{count}" for count in itertools.count())

    def _add(self, key: Hashable, operation: Operation) -> Value:
        if key not in self._known:
            check_type(operation.dtype)
            check_tensor(operation.shape, operation.dtype)
            name = next(self._names)
            self.operations[name] = dataclasses.replace(operation, name=name)
            self._known[key] = Value(name, operation.shape, operation.dtype)
        return self._known[key]

    def constant(self, x: Operand, op: str = "CONST") -> Value:
        check_type(x.dtype)
        if isinstance(x, Value):
            return x
        data = held(x, x.dtype)
        key = (op, data.dtype, data.shape, data.tobytes())
        return self._add(key, Operation(op, (), "", data.shape, data.dtype, data=data))

    def shape(self, sizes: ArrayLike) -> Value:
        return self.constant(np.array(sizes, np.int64).reshape(-1), "CONST_SHAPE")

    def emit(
        self,
        op: str,
        operands: Sequence[Operand],
        shape: Sequence[int],
        dtype: DTypeLike,
        **attributes: Field,
    ) -> Value:
        """The result of an operator. Equal operators are written once."""
        check_window(op, [x.shape for x in operands], attributes)
        inputs = tuple(self.constant(x).name for x in operands)
        operation = Operation(op, inputs, "", tuple(map(int, shape)), np.dtype(dtype), attributes)
        return self._add((op, inputs, operation.shape, operation.dtype, *attributes.items()), operation)

    def placeholder(self, shape: Shape, dtype: np.dtype) -> Value:
        return Value(next(self._names), shape, dtype)

    def each(
        self,
        op: str,
        *operands: Operand | int,
        dtype: DTypeLike = INT32,
        extra: Sequence[Operand] = (),
        **attributes: Field,
    ) -> Value:
        """An elementwise operator. A Python number among the operands is int32."""
        arrays = [np.asarray(x, np.int32) if isinstance(x, int) else x for x in operands]
        arrays = [x if isinstance(x, Value) else unbroadcast(np.asarray(x)) for x in arrays]
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        ranked = [self.with_rank(x, len(shape)) for x in arrays]
        return self.emit(op, [*ranked, *extra], shape, dtype, **attributes)

    def multiply(self, a: Operand | int, b: Operand | int, shift: int = 0) -> Value:
        """The int32 product, shifted right with ties going up."""
        return self.each("MUL", a, b, extra=[np.array([shift], np.int8)])

    def shift_right(self, x: Operand, count: Operand | int, rounding: bool = True) -> Value:
        return self.each("ARITHMETIC_RIGHT_SHIFT", x, count, round=rounding)

    def rescale(
        self,
        x: Operand,
        factor: Factor = ONE,
        dtype: DTypeLike = INT32,
        *,
        zero_points: tuple[SupportsInt, SupportsInt] = (0, 0),
        once: bool = False,
        unsigned: tuple[bool, bool] = (False, False),
    ) -> Operand:
        """`rescale`, the same rounded once or, for int48, `rescale_wide`, between zero points. It saturates."""
        dtype, (before, after) = np.dtype(dtype), map(int, zero_points)
        if dtype == INT32 and x.dtype.itemsize < 4 and self._is_slice(x):
            # Vela loses the offset of a slice where it cannot fuse a widening RESCALE.
            before = before - 128 if x.dtype == np.uint8 else before
            x = self.emit("CAST", [x], x.shape, INT32)
            if factor is ONE and not after:
                return self.widen(x, before)
        if before and x.dtype.itemsize > 1:
            x, before = self.each("SUB", self.rescale(x) if x.dtype == INT16 else x, before), 0
        if after and dtype.itemsize > 1:
            y = self.each("ADD", self.rescale(x, factor, zero_points=(before, 0), once=once), after)
            return y if dtype == INT32 else self.rescale(y, dtype=dtype)
        multiplier, shift = (np.asarray(part, np.int64).ravel() for part in np.broadcast_arrays(*factor))
        if x.dtype == INT48:
            multiplier, shift, once = np.minimum((multiplier + 2**15) >> 16, 2**15 - 1), 15 - shift, True
        else:
            shift = 31 - shift
        if multiplier.min() < 0 or shift.min() < 2:
            raise Inexpressible(
                f"its scales differ by a factor of 2**{31 - shift.min()}, beyond what RESCALE takes"
            )
        # TOSA requires a value to have fewer bits than the shift, and a dead channel's bias may have 31.
        vanishes = (shift > 62) | (multiplier == 0)
        multiplier, shift = np.where(vanishes, 0, multiplier), np.where(vanishes, 62, shift)
        zeros = [
            np.array([zero], np.uint8).view(np.int8) if raw else held([zero], type_)
            for zero, type_, raw in zip((before, after), (x.dtype, dtype), unsigned, strict=True)
        ]
        return self.emit(
            "RESCALE",
            [x, multiplier.astype(INT16 if x.dtype == INT48 else INT32), shift.astype(INT8), *zeros],
            x.shape,
            dtype,
            scale32=bool(x.dtype != INT48),
            rounding_mode=SINGLE_ROUND if once else DOUBLE_ROUND,
            per_channel=multiplier.size > 1,
            input_unsigned=unsigned[0],
            output_unsigned=unsigned[1],
        )

    def _is_slice(self, x: Operand) -> bool:
        source = self.operations.get(x.name) if isinstance(x, Value) else None
        if source and source.op == "RESHAPE":
            source = self.operations.get(source.inputs[0])
        return source is not None and source.op == "SLICE"

    def widen(self, x: Operand, zero_point: SupportsInt = 0) -> Operand:
        """`x` less its zero point, as int32."""
        if not isinstance(x, Value):
            return x.astype(INT32) - np.int32(int(zero_point))
        if x.dtype == INT32:
            return self.each("SUB", x, int(zero_point)) if zero_point else x
        return self.rescale(x, zero_points=(zero_point, 0))

    def clamp(self, x: Operand, low: SupportsInt, high: SupportsInt) -> Operand:
        limits, low, high = np.iinfo(x.dtype), int(low), int(high)
        if low <= limits.min and high >= limits.max:
            return x
        if x.dtype == INT32:
            return self.each("MINIMUM", self.each("MAXIMUM", x, low), high)
        ends = [held(bound, x.dtype).tobytes().ljust(8, b"\0") for bound in (low, high)]
        return self.emit("CLAMP", [x], x.shape, x.dtype, min_val=ends[0], max_val=ends[1])

    def look_up(self, table: np.ndarray, x: Operand) -> Operand:
        """`table[x - lowest]` for an 8-bit `x`. Entries wider than TOSA's 8 bits come in parts."""
        if table.dtype.itemsize == 1 and table.dtype != bool:
            return self.emit("TABLE", [x, table], x.shape, table.dtype)
        lowest = int(table.min())
        above = table.astype(np.int64) - max(lowest, 0)
        count = math.ceil(int(np.abs(above).max()).bit_length() / 8)
        count = min(count + 1 if lowest < 0 else max(count, 1), 4)

        def byte(place: int, dtype: DTypeLike) -> Operand:
            return self.widen(self.look_up((above >> 8 * place).astype(dtype), x))

        total = byte(count - 1, np.int8 if lowest < 0 else np.uint8)
        for place in reversed(range(count - 1)):
            part = byte(place, np.uint8)
            total = self.each("ADD", self.each("LOGICAL_LEFT_SHIFT", total, 8), part)
        total = self.each("ADD", total, lowest) if lowest > 0 else total
        return self._narrowed(total, table.dtype)

    def _narrowed(self, x: Operand, dtype: np.dtype) -> Operand:
        """int32 values in a type that holds them."""
        return self.cast(x, dtype) if dtype in (bool, INT32) else self.rescale(x, dtype=dtype)

    def apply(self, name: str, *operands: Operand) -> Operand:
        operands = tuple(x if isinstance(x, Value) else np.asarray(x) for x in operands)
        dtype = operands[-1].dtype
        check_type(dtype)
        if name == "ne":
            return self.apply("not", self.apply("eq", *operands))
        if name in ("lt", "le"):
            return self.apply(name.replace("l", "g"), *reversed(operands))
        if name == "select_n":
            return self.each("SELECT", operands[0], operands[2], operands[1], dtype=dtype)
        if dtype.kind == "b" and name in ("and", "or", "xor", "not"):
            return self.each(f"LOGICAL_{name.upper()}", *operands, dtype=bool)
        if dtype != INT32:
            result = self.apply(name, *(self.cast(x, INT32) for x in operands))
            if name in _COMPARISONS:
                return result
            return self._narrowed(result, dtype) if name in ("max", "min") else self.cast(result, dtype)
        if name.startswith("shift") and not isinstance(operands[1], Value) and not operands[1].any():
            return operands[0]
        match name:
            case "mul":
                return self.multiply(operands[0], operands[1])
            case "neg":
                return self.each("SUB", 0, *operands)
            case "sign":
                return self.clamp(operands[0], -1, 1)
            case "rem":
                quotient = self.each("INTDIV", *operands)
                return self.each("SUB", operands[0], self.multiply(quotient, operands[1]))
            case "shift_right_arithmetic":
                return self.shift_right(operands[0], operands[1], rounding=False)
        if name in _COMPARISONS:
            return self.each(_COMPARISONS[name], *operands, dtype=bool)
        if name not in _SAME:
            raise Inexpressible(f"the integer profile has no {name}")
        return self.each(_SAME[name], *operands)

    def cast(self, x: Operand, dtype: DTypeLike) -> Operand:
        dtype = np.dtype(dtype)
        if not isinstance(x, Value):
            return x.astype(dtype)
        for type_ in (x.dtype, dtype):
            check_type(type_)
        if x.dtype == dtype:
            return x
        if x.dtype != bool and dtype == INT32:
            return self.widen(x)
        if x.dtype == np.uint8:
            return self.cast(self.widen(x), dtype)
        if dtype == np.uint8:
            x = self.each("BITWISE_XOR", self.cast(x, INT32), 128)
        return self.emit("CAST", [x], x.shape, dtype)

    def reshape(self, x: Operand, shape: Shape) -> Operand:
        if not isinstance(x, Value):
            return x.reshape(shape)
        source = self.operations.get(x.name)
        if source and source.op == "RESHAPE" and source.inputs[0] in self.operations:
            x = Value(source.inputs[0], self.operations[source.inputs[0]].shape, x.dtype)
        return x if x.shape == tuple(shape) else self.emit("RESHAPE", [x, self.shape(shape)], shape, x.dtype)

    def transpose(self, x: Operand, order: Sequence[int]) -> Operand:
        if not isinstance(x, Value):
            return x.transpose(order)
        return self.emit("TRANSPOSE", [x], [x.shape[axis] for axis in order], x.dtype, perms=tuple(order))

    def broadcast(self, x: Operand, shape: Shape) -> Operand:
        if not isinstance(x, Value):
            return np.broadcast_to(x, shape)
        if x.shape == shape:
            return x
        return self.emit("TILE", [x, self.shape(np.floor_divide(shape, x.shape))], shape, x.dtype)

    def slice(self, x: Operand, starts: Sequence[int], stops: Sequence[int], steps: Sequence[int]) -> Operand:
        counts = [len(range(*bounds)) for bounds in zip(starts, stops, steps, strict=True)]
        shape = tuple((count - 1) * step + 1 for count, step in zip(counts, steps, strict=True))
        if shape != x.shape:
            x = self.emit("SLICE", [x, self.shape(starts), self.shape(shape)], shape, x.dtype)
        for axis, (count, step) in enumerate(zip(counts, steps, strict=True)):
            if count != x.shape[axis]:
                # TOSA has no strides: cut the axis into groups, and keep the first of each.
                shape = x.shape
                widths = [(0, step - 1 if other == axis else 0) for other in range(x.ndim)]
                groups = (math.prod(shape[:axis]), count, step, math.prod(shape[axis + 1 :]))
                x = self.reshape(self.pad(x, widths, np.zeros((), x.dtype)), groups)
                x = self.reshape(self.along(x, 2, 0, 1), replaced(shape, axis, count))
        return x

    def concatenate(self, parts: Sequence[Operand], axis: int) -> Operand:
        if len(parts) > MOST_PARTS:
            runs = [parts[start : start + MOST_PARTS] for start in range(0, len(parts), MOST_PARTS)]
            return self.concatenate([self.concatenate(run, axis) for run in runs], axis)
        shape = replaced(parts[0].shape, axis, sum(x.shape[axis] for x in parts))
        return self.emit("CONCAT", parts, shape, parts[0].dtype, axis=axis) if len(parts) > 1 else parts[0]

    def pad(self, x: Operand, widths: Sequence[tuple[int, int]], fill: np.ndarray) -> Operand:
        operands = [x, self.shape(widths), np.asarray(fill, x.dtype).reshape(1)]
        return self.emit("PAD", operands, np.add(x.shape, np.sum(widths, axis=1)).tolist(), x.dtype)

    def take(self, x: Operand, indices: Operand, axis: int) -> Operand:
        shape = replaced(x.shape, axis, indices.size)
        if not isinstance(indices, Value):
            # An Ethos-U55 has no GATHER.
            if np.array_equal(indices, np.arange(x.shape[axis])[::-1]):
                return self.emit("REVERSE", [x], shape, x.dtype, axis=axis)
            runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
            if len(runs) <= MOST_PARTS:
                return self.concatenate([self.along(x, axis, run[0], run[-1] + 1) for run in runs], axis)
        elif not isinstance(x, Value) and x.ndim == 1 and x.size <= 256:
            index = self.rescale(indices, dtype=np.uint8)
            return self.look_up(np.pad(x, (0, 256 - x.size), "edge"), index)
        if x.dtype == bool:
            return self.cast(self.take(self.cast(x, INT8), indices, axis), bool)
        before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        places = self.broadcast(self.reshape(indices, (1, indices.size)), (before, indices.size))
        rows = self.reshape(x, (before, x.shape[axis], after))
        gathered = self.emit("GATHER", [rows, places], (before, indices.size, after), x.dtype)
        return self.reshape(gathered, shape)

    def reduce(self, kind: str, x: Operand, axes: Sequence[int]) -> Operand:
        if kind == "prod":
            return self.reduce_by_halves(kind, x, axes)
        if kind == "sum" and x.dtype != INT32:
            return self.cast(self.reduce(kind, self.cast(x, INT32), axes), x.dtype)
        op = {"max": "ANY", "min": "ALL"}[kind] if x.dtype == bool else kind.upper()
        for axis in axes:
            x = self.emit(f"REDUCE_{op}", [x], replaced(x.shape, axis, 1), x.dtype, axis=axis)
        return x

    def matmul(
        self, a: Operand, b: Operand, dtype: np.dtype, zero_points: Sequence[SupportsInt] = (0, 0)
    ) -> Operand:
        if {a.dtype.itemsize, b.dtype.itemsize} != {dtype.itemsize // 4}:
            rows, columns = self.reshape(a, (*a.shape, 1)), self.reshape(b, (b.shape[0], 1, *b.shape[1:]))
            products = self.apply("mul", self.cast(rows, dtype), self.cast(columns, dtype))
            return self.reshape(self.reduce("sum", products, [2]), (*a.shape[:2], b.shape[2]))
        zeros = [np.array([zero], x.dtype) for zero, x in zip(zero_points, (a, b), strict=True)]
        return self.emit("MATMUL", [a, b, *zeros], (*a.shape[:2], b.shape[2]), dtype)
