"""Array operations as instructions."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike, DTypeLike

from .instructions import (
    BOOL,
    INT32,
    INT64,
    MOST_AXES,
    TYPES,
    Instruction,
    InXla,
    Op,
    Shape,
    Unsupported,
    View,
    strides_of,
)

COMPARISONS = (Op.EQ, Op.NE, Op.LT, Op.LE)
BITWISE = (Op.AND, Op.OR, Op.XOR)
FOLDED: dict[Op, Callable[..., Any]] = {
    Op.ADD: np.add,
    Op.MUL: np.multiply,
    Op.MAX: np.maximum,
    Op.MIN: np.minimum,
    Op.EQ: np.equal,
    Op.LT: np.less,
    Op.AND: np.bitwise_and,
    Op.SELECT: lambda x, otherwise, condition: np.where(condition, x, otherwise),
}
"""On constant integers these are done at once. They are what JAX does to every index."""


class Builder:
    """Appends to `steps`. Only the carry of a loop changes once it is complete, so views may share buffers."""

    def __init__(self) -> None:
        self.steps: list[Instruction | InXla] = []
        self._scalars: dict[tuple[np.dtype, bytes], View] = {}

    def constant(self, value: ArrayLike, dtype: DTypeLike) -> View:
        data = np.array(value, dtype, order="C")
        if data.ndim:
            return View.new(data.dtype, data.shape, data)
        key = data.dtype, data.tobytes()
        if key not in self._scalars:
            self._scalars[key] = View.new(data.dtype, (), data)
        return self._scalars[key]

    def _emit(
        self, op: Op, result: View, *operands: View, scattered: View | None = None, detail: int = 0
    ) -> View:
        count = operands[-1].size
        if op in (Op.READ, Op.WRITE) and scattered is not None and len(scattered.axes()) > MOST_AXES:
            raise Unsupported
        if count:
            self.steps.append(Instruction(op, operands[0].dtype, count, result, operands, scattered, detail))
        return result

    def contiguous(self, x: View) -> View:
        if x.is_contiguous:
            return x._replace(strides=strides_of(x.shape))
        axes = x.axes()
        # The usual way to turn weights, and slow one element after another.
        swaps = len(axes) == 2 and axes[0][1] == 1 and axes[1][1] > 1 and x.dtype.itemsize == 4
        return self._emit(Op.TRANSPOSE if swaps else Op.READ, View.new(x.dtype, x.shape), x, scattered=x)

    def copy(self, x: View) -> View:
        return self.write(View.new(x.dtype, x.shape), x)

    def reshape(self, x: View, shape: Shape) -> View:
        axes, strides = x.axes(), []
        for size in shape:
            if size == 1:
                strides.append(0)
            elif not x.size or axes[0][0] % size:
                return self.contiguous(x)._replace(shape=shape, strides=strides_of(shape))
            else:
                rest, stride = axes[0][0] // size, axes[0][1]
                strides.append(rest * stride)
                axes[:1] = [(rest, stride)] if rest > 1 else []
        return x._replace(shape=shape, strides=tuple(strides))

    def write(self, to: View, x: View, combine: Op = Op.SET) -> View:
        """`to = combine(to, x)`. Where `to` is a broadcast, that is a reduction."""
        x = self.contiguous(x.broadcast(to.shape))
        return self._emit(Op.WRITE, to, x, scattered=to, detail=combine)

    def filled(self, value: View, shape: Shape) -> View:
        return self.copy(value.broadcast(shape))

    def take(self, x: View, indices: View) -> View:
        """The elements of a contiguous `x` at flat indices, which must be valid."""
        return self._emit(Op.TAKE, View.new(x.dtype, indices.shape), x, self.contiguous(indices), scattered=x)

    def put(self, to: View, indices: View, x: View, combine: Op) -> View:
        """`write` at flat indices. A negative index is skipped."""
        operands = self.contiguous(x), self.contiguous(indices)
        return self._emit(Op.PUT, to, *operands, scattered=to, detail=combine)

    def map(self, op: Op, first: View, *others: View | float) -> View:
        """An elementwise operation, with broadcasting. A number takes the type of `first`."""
        operands = [first, *(x if isinstance(x, View) else self.constant(x, first.dtype) for x in others)]
        if first.dtype.itemsize < 4 and op is not Op.SELECT and not (first.dtype == BOOL and op in BITWISE):
            if op is Op.SHIFT_RIGHT_LOGICAL:
                raise Unsupported
            wide = self.map(op, *(self.convert(x, INT32) for x in operands))
            return wide if op in COMPARISONS else self.convert(wide, first.dtype)
        shapes = {x.shape for x in operands}
        shape = first.shape if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        if op in FOLDED and first.dtype.kind != "f" and all(x.value is not None for x in operands):
            folded = FOLDED[op](*(x.once().value for x in operands))
            return self.constant(folded, folded.dtype).broadcast(shape)
        operands = [self.contiguous(x if x.shape == shape else x.broadcast(shape)) for x in operands]
        return self._emit(op, View.new(BOOL if op in COMPARISONS else first.dtype, shape), *operands)

    def where(self, condition: View, x: View, otherwise: View | float) -> View:
        return self.map(Op.SELECT, x, otherwise, condition)

    def clip(self, x: View, low: View | float, high: View | float) -> View:
        return self.map(Op.MIN, self.map(Op.MAX, x, low), high)

    def convert(self, x: View, dtype: np.dtype) -> View:
        """As in XLA: floats saturate and NaN is zero, while integers wrap."""
        if x.dtype == dtype:
            return x
        if (once := x.once()).shape != x.shape:
            return self.convert(once, dtype).broadcast(x.shape)
        if x.dtype.kind != "f" and (value := x.value) is not None:
            return self.constant(value.astype(dtype), dtype)
        if dtype == BOOL:
            return self.map(Op.NE, x, 0)
        if min(x.dtype.itemsize, dtype.itemsize) < 4 and INT32 not in (x.dtype, dtype):
            wide = self.convert(x, INT32)
            if x.dtype.kind == "f":
                wide = self.clip(wide, np.iinfo(dtype).min, np.iinfo(dtype).max)
            return self.convert(wide, dtype)
        return self._emit(Op.CONVERT, View.new(dtype, x.shape), self.contiguous(x), detail=TYPES[dtype])

    def reduce(self, combine: Op, x: View, axes: Sequence[int]) -> View:
        if x.dtype.itemsize < 4:
            if not math.prod(x.shape[axis] for axis in axes):
                raise Unsupported  # The result would be the wider type's limit.
            return self.convert(self.reduce(combine, self.convert(x, INT32), axes), x.dtype)
        low, high = (
            (-np.inf, np.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        )
        start = {Op.ADD: 0, Op.MAX: low, Op.MIN: high}[combine]
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        result = self.filled(self.constant(start, x.dtype), tuple(x.shape[axis] for axis in kept))
        self.write(result.broadcast(x.shape, kept), x, combine)
        return result

    def window_indices(self, x: View, starts: Sequence[View], shape: Shape) -> View:
        """The flat indices of a window of a contiguous `x`, moved inside it if need be."""
        first = self.constant(0, INT64)
        for start, room, size, stride in zip(starts, x.shape, shape, x.strides, strict=True):
            start = self.clip(self.convert(start, INT64), 0, room - size)
            first = self.map(Op.ADD, first, self.map(Op.MUL, start, stride))
        return self.map(Op.ADD, first, self.offsets(shape, x.strides))

    def offsets(self, shape: Shape, strides: Sequence[int]) -> View:
        """The flat index of each element of a view."""
        grid = np.indices(shape, np.int64, sparse=True)
        return self.constant(sum(steps * stride for steps, stride in zip(grid, strides, strict=True)), INT64)

    @contextlib.contextmanager
    def loop(self, goes_on: Callable[[], View]) -> Iterator[None]:
        """Repeats the instructions that are made inside it."""
        # The first jump goes nowhere. It marks where each turn begins.
        start, back = (Instruction(Op.JUMP, BOOL, 0, None, ()) for _ in range(2))
        start.target = back.target = start
        self.steps.append(start)
        self.steps.append(Instruction(Op.JUMP_UNLESS, BOOL, 1, None, (goes_on(),), target=back))
        yield
        self.steps.append(back)

    def assign(self, carry: Sequence[View], values: Sequence[View]) -> None:
        """Overwrites the carry of a loop, of which the values may be views."""
        changing = {x.buffer for x in carry}
        safe = [self.copy(x) if x.buffer in changing else x for x in values]
        for to, x in zip(carry, safe, strict=True):
            self.write(to, x)
