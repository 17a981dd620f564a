"""ONNX nodes, and the layouts in which their results hold a sample's arrays.

Every computed array has the batch as an extra first axis. Where a sample's own first axis is 1, the batch
takes its place, so most arrays have the shapes that a reader expects.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from ..lowering.builder import FormatBuilder, Operand, Shape, Value, unbroadcast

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


def type_code(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _stored(x: Value) -> Array:
    assert isinstance(x, Array), "this builder makes no other values"
    return x


def is_batched(*operands: Operand) -> bool:
    return any(isinstance(x, Array) and x.batched for x in operands)


class ArrayBuilder(FormatBuilder):
    """The part of the ONNX builder that emits nodes, tracks layouts, and applies elementwise operators."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, onnx.TensorProto] = {}
        self.batch_source = ""
        """An input that has the batch as its first axis."""
        self._known: dict[Hashable, str] = {}
        self._names = (f"qjax/{count}" for count in itertools.count())

    def constant(self, x: ArrayLike, dtype: DTypeLike | None = None, owner: str = "") -> str:
        """Equal constants are written once for each `owner`."""
        x = np.asarray(x, dtype)
        key = (owner, x.dtype, x.shape, x.tobytes())
        if key not in self._known:
            self._known[key] = name = next(self._names)
            self.initializers[name] = numpy_helper.from_array(x, name)
        return self._known[key]

    def ints(self, values: Iterable[int]) -> str:
        return self.constant(list(values), np.int64)

    def node(self, op: str, *inputs: str, **attributes: object) -> str:
        """The name of an operator's result. Equal operators are written once."""
        key = (op, inputs, repr(attributes))
        if key not in self._known:
            self._known[key] = name = next(self._names)
            node = helper.make_node(op, inputs, [name], f"{name}/{op}")
            node.attribute.extend(helper.make_attribute(*pair) for pair in sorted(attributes.items()))
            self.nodes.append(node)
        return self._known[key]

    def first_sizes(self, name: str, count: int) -> str:
        """The sizes of a value's first axes. Shape has no `end` before opset 15."""
        return self.node("Slice", self.node("Shape", name), self.ints([0]), self.ints([count]))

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
        if not isinstance(x, Value):
            return self.constant(x.transpose(0, *axes) if axes == CHANNELS_FIRST else x.reshape(1, *shape))
        if axes == CHANNELS_FIRST:
            if _stored(x).channels_first:
                return x.name
            return self.node("Transpose", self.rows(x), perm=[0, 3, 1, 2])
        x = self._plain(x)
        return x.name if x.stored == shape else self.node("Reshape", x.name, self.ints((-1, *shape)))

    def rows(self, x: Operand) -> str:
        """The name of `x` with the batch and its own first axis joined."""
        if not isinstance(x, Value):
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

    def result(
        self, name: str, shape: Sequence[int], dtype: DTypeLike, axes: Axes, *sources: Operand
    ) -> Array:
        stored, batched = tuple(shape[axis] for axis in axes), is_batched(*sources)
        return Array(name, tuple(shape), np.dtype(dtype), stored, batched, axes == CHANNELS_FIRST)

    def _plain(self, value: Value) -> Array:
        x = _stored(value)
        if not x.channels_first:
            return x
        name = self.node("Transpose", x.name, perm=[0, 2, 3, 1])
        return dataclasses.replace(x, name=name, stored=x.shape[1:], channels_first=False)

    def images(self, x: Operand) -> str:
        """The name of an NHWC array as NCHW, whatever its own first axis."""
        if x.shape[0] == 1:
            return self.read(x, CHANNELS_FIRST)
        return self.node("Transpose", self.rows(x), perm=[0, 3, 1, 2])

    def from_images(self, name: str, shape: Sequence[int], dtype: DTypeLike, source: Operand) -> Array:
        if shape[0] == 1:
            return self.result(name, shape, dtype, CHANNELS_FIRST, source)
        name = self.node("Reshape", self.node("Transpose", name, perm=[0, 2, 3, 1]), self.ints((-1, *shape)))
        return self.result(name, shape, dtype, (0, 1, 2, 3), source)

    def placeholder(self, shape: Shape, dtype: np.dtype) -> Array:
        return Array(next(self._names), shape, dtype, shape, True)

    def broadcasting(self, *operands: Operand) -> tuple[list[str], Shape, Axes]:
        """The names of an elementwise operator's operands, and the shape and layout of its result."""
        operands = tuple(x if isinstance(x, Value) else unbroadcast(x) for x in operands)
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        ranked = [self.with_rank(x, len(shape)) for x in operands]
        axes = self.layout(*ranked)
        names = [
            self.read(x, axes) if isinstance(x, Value) or x.size > 1 else self.constant(x.reshape(()))
            for x in ranked
        ]
        return names, shape, axes

    def each(
        self, op: str, *operands: Operand, dtype: DTypeLike | None = None, **attributes: object
    ) -> Array:
        """An elementwise ONNX operator. The result has the last operand's type, or `dtype`."""
        names, shape, axes = self.broadcasting(*operands)
        name = self.node(op, *names, **attributes)
        return self.result(name, shape, dtype or operands[-1].dtype, axes, *operands)

    def cast(self, x: Operand, dtype: DTypeLike) -> Operand:
        if not isinstance(x, Value):
            return np.asarray(x).astype(dtype)
        name = x.name if x.dtype == dtype else self.node("Cast", x.name, to=type_code(dtype))
        return dataclasses.replace(x, name=name, dtype=np.dtype(dtype))

    def reshape(self, x: Operand, shape: Shape) -> Operand:
        if not isinstance(x, Value):
            return x.reshape(shape)
        return x if x.shape == shape else dataclasses.replace(self._plain(x), shape=shape)
