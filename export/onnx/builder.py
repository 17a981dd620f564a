"""The building blocks in ONNX operators.

Every computed array has the batch as an extra first axis. Where a sample's own first axis is 1, the batch
takes its place, so most arrays have the shapes that a reader expects.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..lowering.builder import Builder, Inexpressible, Operand, Shape, Value, replaced, unbroadcast
from . import elementwise

Axes = tuple[int, ...]
"""The axes of a sample, in the order in which they follow the batch."""

CHANNELS_FIRST: Axes = (3, 1, 2)


@dataclasses.dataclass(frozen=True, eq=False)
class Array(Value):
    stored: Shape
    """The shape after the first axis. A reshape changes only `shape`, until someone reads the array."""
    batched: bool
    """Otherwise the first axis has size 1."""
    channels_first: bool = False


def type_code(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def is_batched(*operands: Operand) -> bool:
    return any(isinstance(x, Array) and x.batched for x in operands)


class OnnxBuilder(Builder):
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, onnx.TensorProto] = {}
        self.batch_source = ""
        """An input that has the batch as its first axis."""
        self._known: dict[Any, str] = {}
        self._names = (f"qjax/{count}" for count in itertools.count())

    def constant(self, x: Any, dtype: Any = None, owner: str = "") -> str:
        """Equal constants are written once for each `owner`."""
        x = np.asarray(x, dtype)
        key = (owner, x.dtype, x.shape, x.tobytes())
        if key not in self._known:
            self._known[key] = name = next(self._names)
            self.initializers[name] = numpy_helper.from_array(x, name)
        return self._known[key]

    def ints(self, values: Any) -> str:
        return self.constant(list(values), np.int64)

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        """The name of an operator's result. Equal operators are written once."""
        key = (op, inputs, repr(attributes))
        if key not in self._known:
            self._known[key] = name = next(self._names)
            self.nodes.append(helper.make_node(op, inputs, [name], f"{name}/{op}", **attributes))
        return self._known[key]

    def first_sizes(self, name: str, count: int) -> str:
        """The sizes of a value's first axes. Shape has no `end` before opset 15."""
        return self.node("Slice", self.node("Shape", name), self.ints([0]), self.ints([count]))

    def convert(self, name: str, source: Any, target: Any) -> str:
        return name if np.dtype(source) == target else self.node("Cast", name, to=type_code(target))

    def layout(self, *operands: Operand, keeping: Sequence[int] = ()) -> Axes:
        """The layout that costs these operands the least, and has the axes in `keeping`."""
        rank = max(x.ndim for x in operands)
        if 0 in keeping or any(x.ndim == rank and x.shape[:1] != (1,) for x in operands):
            return tuple(range(rank))
        if rank == 4 and any(isinstance(x, Array) and x.channels_first for x in operands):
            return CHANNELS_FIRST
        return tuple(range(1, rank))

    def read(self, x: Operand, axes: Axes) -> str:
        """The name of `x` in a layout."""
        shape = tuple(x.shape[axis] for axis in axes)
        if not isinstance(x, Array):
            return self.constant(x.transpose(0, *axes) if axes == CHANNELS_FIRST else x.reshape(1, *shape))
        if axes == CHANNELS_FIRST:
            return x.name if x.channels_first else self.node("Transpose", self.rows(x), perm=[0, 3, 1, 2])
        x = self._plain(x)
        return x.name if x.stored == shape else self.node("Reshape", x.name, self.ints((-1, *shape)))

    def rows(self, x: Operand) -> str:
        """The name of `x` with the batch and its own first axis joined."""
        if not isinstance(x, Array):
            return self.constant(x)
        x = self._plain(x)
        if x.stored == x.shape[1:]:
            return x.name
        return self.node("Reshape", x.name, self.ints((-1, *x.shape[1:])))

    def for_each_sample(self, x: Operand, axes: Axes) -> str:
        """As `read`, with a copy for each sample even if `x` does not depend on it."""
        if is_batched(x) or not self.batch_source:
            return self.read(x, axes)
        shape = self.first_sizes(self.batch_source, 1)
        if axes:
            shape = self.node("Concat", shape, self.ints([1] * len(axes)), axis=0)
        return self.node("Expand", self.read(x, axes), shape)

    def result(self, name: str, shape: Sequence[int], dtype: Any, axes: Axes, *sources: Operand) -> Array:
        stored = tuple(shape[axis] for axis in axes)
        return Array(
            name, tuple(shape), np.dtype(dtype), stored, is_batched(*sources), axes == CHANNELS_FIRST
        )

    def _plain(self, x: Array) -> Array:
        if not x.channels_first:
            return x
        name = self.node("Transpose", x.name, perm=[0, 2, 3, 1])
        return dataclasses.replace(x, name=name, stored=x.shape[1:], channels_first=False)

    def images(self, x: Operand) -> str:
        """The name of an NHWC array as NCHW, whatever its own first axis."""
        if x.shape[0] == 1:
            return self.read(x, CHANNELS_FIRST)
        return self.node("Transpose", self.rows(x), perm=[0, 3, 1, 2])

    def from_images(self, name: str, shape: Sequence[int], dtype: Any, source: Operand) -> Array:
        if shape[0] == 1:
            return self.result(name, shape, dtype, CHANNELS_FIRST, source)
        name = self.node("Reshape", self.node("Transpose", name, perm=[0, 2, 3, 1]), self.ints((-1, *shape)))
        return self.result(name, shape, dtype, (0, 1, 2, 3), source)

    def placeholder(self, shape: Shape, dtype: np.dtype) -> Array:
        return Array(next(self._names), shape, dtype, shape, True)

    def broadcasting(self, *operands: Operand) -> tuple[list[str], Shape, Axes]:
        """The names of an elementwise operator's operands, and the shape and layout of its result."""
        operands = tuple(x if isinstance(x, Array) else unbroadcast(np.asarray(x)) for x in operands)
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        ranked = [self.reshape(x, (1,) * (len(shape) - x.ndim) + x.shape) for x in operands]
        axes = self.layout(*ranked)
        names = [
            self.read(x, axes) if isinstance(x, Array) or x.size > 1 else self.constant(x.reshape(()))
            for x in ranked
        ]
        return names, shape, axes

    def apply(self, name: str, *operands: Operand) -> Operand:
        return elementwise.apply(self, name, *operands)

    def each(self, op: str, *operands: Operand, dtype: Any = None, **attributes: Any) -> Array:
        """An elementwise ONNX operator. The result has the last operand's type, or `dtype`."""
        names, shape, axes = self.broadcasting(*operands)
        name = self.node(op, *names, **attributes)
        return self.result(name, shape, dtype or operands[-1].dtype, axes, *operands)

    def cast(self, x: Operand, dtype: Any) -> Operand:
        if not isinstance(x, Array):
            return np.asarray(x).astype(dtype)
        return dataclasses.replace(x, name=self.convert(x.name, x.dtype, dtype), dtype=np.dtype(dtype))

    def reshape(self, x: Operand, shape: Shape) -> Operand:
        if not isinstance(x, Array):
            return x.reshape(shape)
        return x if x.shape == shape else dataclasses.replace(self._plain(x), shape=shape)

    def transpose(self, x: Operand, order: Sequence[int]) -> Operand:
        shape = [x.shape[axis] for axis in order]
        axes = self.layout(x, keeping=[0] * (order[0] != 0))
        target = tuple(sorted(axes))
        perm = [0, *(1 + axes.index(order[axis]) for axis in target)]
        name = self.read(x, axes)
        name = name if perm == sorted(perm) else self.node("Transpose", name, perm=perm)
        return self.result(name, shape, x.dtype, target, x)

    def broadcast(self, x: Operand, shape: Shape) -> Operand:
        axes = self.layout(x, keeping=[0] * (shape[0] != 1))
        name = self.node("Expand", self.read(x, axes), self.ints([1, *(shape[axis] for axis in axes)]))
        return self.result(name, shape, x.dtype, axes, x)

    def slice(self, x: Operand, starts: Sequence[int], stops: Sequence[int], steps: Sequence[int]) -> Operand:
        shape = tuple(len(range(*bounds)) for bounds in zip(starts, stops, steps, strict=True))
        cut = [axis for axis in range(x.ndim) if shape[axis] != x.shape[axis]]
        if not cut:
            return x
        axes = self.layout(x, keeping=cut)
        first, last, step = (self.ints(side[axis] for axis in cut) for side in (starts, stops, steps))
        where = self.ints(1 + axes.index(axis) for axis in cut)
        return self.result(
            self.node("Slice", self.read(x, axes), first, last, where, step), shape, x.dtype, axes, x
        )

    def concatenate(self, parts: Sequence[Operand], axis: int) -> Operand:
        axes = self.layout(*parts, keeping=[axis])
        read = self.for_each_sample if is_batched(*parts) else self.read
        name = self.node("Concat", *(read(x, axes) for x in parts), axis=1 + axes.index(axis))
        shape = replaced(parts[0].shape, axis, sum(x.shape[axis] for x in parts))
        return self.result(name, shape, parts[0].dtype, axes, *parts)

    def pad(self, x: Operand, widths: Sequence[tuple[int, int]], fill: np.ndarray) -> Operand:
        if x.dtype.itemsize == 2 and x.dtype.kind != "f":  # ONNX Runtime has no kernel for these
            return self.cast(self.pad(self.cast(x, np.int32), widths, fill), x.dtype)
        axes = self.layout(x, keeping=[axis for axis, pair in enumerate(widths) if any(pair)])
        pads = self.ints(np.transpose([(0, 0), *(widths[axis] for axis in axes)]).ravel())
        name = self.node("Pad", self.read(x, axes), pads, self.constant(fill, x.dtype))
        shape = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
        return self.result(name, shape, x.dtype, axes, x)

    def look_up(self, table: np.ndarray, index: Array) -> Array:
        """`table[index]`, in the layout that `index` has."""
        name = self.node("Gather", self.constant(table), index.name)
        return dataclasses.replace(index, name=name, dtype=table.dtype)

    def take(self, x: Operand, indices: Operand, axis: int) -> Operand:
        shape = replaced(x.shape, axis, indices.size)
        if not isinstance(indices, Array):
            axes = self.layout(x, keeping=[axis])
            name = self.node("Gather", self.read(x, axes), self.constant(indices), axis=1 + axes.index(axis))
            return self.result(name, shape, x.dtype, axes, x)
        if axis:
            order = [axis, *(other for other in range(x.ndim) if other != axis)]
            x = self.transpose(x, order) if isinstance(x, Array) else x.transpose(order)
            return self.transpose(self.take(x, indices, 0), np.argsort(order).tolist())
        axes = tuple(range(x.ndim))
        if is_batched(x):
            places = self.for_each_sample(
                self.reshape(self.cast(indices, np.int64), (indices.size, 1)), (0, 1)
            )
            name = self.node("GatherND", self.read(x, axes), places, batch_dims=1)
        else:
            name = self.node("Gather", self.rows(x), self.read(indices, (0,)))
        return self.result(name, shape, x.dtype, axes, x, indices)

    def reduce(self, kind: str, x: Operand, axes: Sequence[int]) -> Operand:
        if x.dtype.kind != "f" and x.dtype.itemsize < 4:
            return self.cast(self.reduce(kind, self.cast(x, np.int32), axes), x.dtype)
        if x.dtype.kind != "f" and (kind == "prod" or (x.dtype.itemsize == 8 and kind != "sum")):
            return self.reduce_by_halves(kind, x, axes)
        if x.dtype == np.int32 and kind == "sum":  # ONNX Runtime saturates where the device wraps
            return self.cast(self.reduce(kind, self.cast(x, np.int64), axes), x.dtype)
        layout = self.layout(x, keeping=axes)
        where = self.ints(1 + layout.index(axis) for axis in axes)
        name = self.node(f"Reduce{kind.title()}", self.read(x, layout), where, keepdims=1)
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return self.result(name, shape, x.dtype, layout, x)

    def unsigned(self, x: Operand) -> tuple[Operand, int]:
        """8-bit values as uint8, and what was added to them.

        ONNX Runtime's products of uint8 and int8 saturate on CPUs without VNNI. Those of two uint8 do not.
        """
        if x.dtype == np.uint8:
            return x, 0
        if not isinstance(x, Array):
            return (x.astype(np.int32) + 128).astype(np.uint8), 128
        return self.cast(self.each("Add", self.cast(x, np.int32), np.int32(128)), np.uint8), 128

    def matmul(self, a: Operand, b: Operand, dtype: np.dtype) -> Operand:
        axes = self.layout(a, b)
        zero_points = []
        if dtype == np.int32 and a.dtype.itemsize == b.dtype.itemsize == 1:
            (a, a_zero), (b, b_zero) = self.unsigned(a), self.unsigned(b)
            zero_points = [self.constant(zero, np.uint8) for zero in (a_zero, b_zero)]
        else:
            a, b = self.cast(a, dtype), self.cast(b, dtype)
        names = [
            self.read(x, axes) if isinstance(x, Array) else self.constant(x[0] if len(x) == 1 else x)
            for x in (a, b)
        ]
        name = self.node("MatMulInteger" if zero_points else "MatMul", *names, *zero_points)
        return self.result(name, (*a.shape[:2], b.shape[2]), dtype, axes, a, b)

    def convolve(
        self,
        x: Operand,
        weights: Operand,
        dtype: np.dtype,
        zero_points: Sequence[int] = (0, 0),
        **geometry: Any,
    ) -> Operand:
        if is_batched(weights):
            raise Inexpressible("its weights are computed from the input, so each sample has its own")
        zeros = []
        if dtype.kind != "f":
            if x.dtype.itemsize > 1 or weights.dtype.itemsize > 1:
                raise Inexpressible("ConvInteger takes only 8 bits")
            (x, x_added), (weights, added) = self.unsigned(x), self.unsigned(weights)
            zeros = [self.constant(zero, np.uint8) for zero in np.add(zero_points, (x_added, added))]
        filters = (
            self.images(weights)
            if isinstance(weights, Array)
            else self.constant(weights.transpose(0, 3, 1, 2))
        )
        stride, dilation, padding = (np.array(geometry[key]) for key in ("stride", "dilation", "padding"))
        name = self.node(
            "ConvInteger" if zeros else "Conv",
            *(self.images(x), filters, *zeros),
            dilations=dilation.tolist(),
            group=x.shape[3] // weights.shape[3],
            kernel_shape=list(weights.shape[1:3]),
            pads=padding.T.ravel().tolist(),
            strides=stride.tolist(),
        )
        room = x.shape[1:3] + padding.sum(axis=1) - (np.array(weights.shape[1:3]) - 1) * dilation - 1
        return self.from_images(
            name, (x.shape[0], *(room // stride + 1).tolist(), weights.shape[0]), dtype, x
        )
