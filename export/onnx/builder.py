"""The building blocks in ONNX operators."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from qjax.graph.builder import replaced

from ..lowering.builder import Geometry, Inexpressible, Operand, Shape, Value
from . import elementwise
from .arrays import ArrayBuilder, is_batched


class OnnxBuilder(ArrayBuilder):
    def apply(self, name: str, *operands: Operand) -> Operand:
        return elementwise.apply(self, name, *operands)

    def transpose(self, x: Operand, order: Sequence[int]) -> Operand:
        shape = [x.shape[axis] for axis in order]
        axes = self.layout(x, keeping=[0] if order[0] != 0 else [])
        target = tuple(sorted(axes))
        perm = [0, *(1 + axes.index(order[axis]) for axis in target)]
        name = self.read(x, axes)
        name = name if perm == sorted(perm) else self.node("Transpose", name, perm=perm)
        return self.result(name, shape, x.dtype, target, x)

    def broadcast(self, x: Operand, shape: Shape) -> Operand:
        axes = self.layout(x, keeping=[0] if shape[0] != 1 else [])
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
        name = self.node("Slice", self.read(x, axes), first, last, where, step)
        return self.result(name, shape, x.dtype, axes, x)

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

    def look_up(self, table: np.ndarray, index: Operand) -> Operand:
        """`table[index]`, in the layout that `index` has."""
        if not isinstance(index, Value):
            return table[index]
        name = self.node("Gather", self.constant(table), index.name)
        return dataclasses.replace(index, name=name, dtype=table.dtype)

    def take(self, x: Operand, indices: Operand, axis: int) -> Operand:
        shape = replaced(x.shape, axis, indices.size)
        if not isinstance(indices, Value):
            axes = self.layout(x, keeping=[axis])
            name = self.node("Gather", self.read(x, axes), self.constant(indices), axis=1 + axes.index(axis))
            return self.result(name, shape, x.dtype, axes, x)
        if axis:
            order = [axis, *(other for other in range(x.ndim) if other != axis)]
            x = self.transpose(x, order) if isinstance(x, Value) else x.transpose(order)
            return self.transpose(self.take(x, indices, 0), np.argsort(order).tolist())
        axes = tuple(range(x.ndim))
        if is_batched(x):
            places = self.reshape(self.cast(indices, np.int64), (indices.size, 1))
            column = self.for_each_sample(places, (0, 1))
            name = self.node("GatherND", self.read(x, axes), column, batch_dims=1)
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
        if not isinstance(x, Value):
            return (x.astype(np.int32) + 128).astype(np.uint8), 128
        return self.cast(self.each("Add", self.cast(x, np.int32), np.asarray(128, np.int32)), np.uint8), 128

    def matmul(self, a: Operand, b: Operand, dtype: np.dtype) -> Operand:
        axes = self.layout(a, b)
        zero_points = []
        if dtype == np.int32 and a.dtype.itemsize == b.dtype.itemsize == 1:
            (a, a_zero), (b, b_zero) = self.unsigned(a), self.unsigned(b)
            zero_points = [self.constant(zero, np.uint8) for zero in (a_zero, b_zero)]
        else:
            a, b = self.cast(a, dtype), self.cast(b, dtype)
        names = [
            self.read(x, axes) if isinstance(x, Value) else self.constant(x[0] if len(x) == 1 else x)
            for x in (a, b)
        ]
        name = self.node("MatMulInteger" if zero_points else "MatMul", *names, *zero_points)
        return self.result(name, (*a.shape[:2], b.shape[2]), dtype, axes, a, b)

    def convolve(
        self, x: Operand, weights: Operand, dtype: np.dtype, geometry: Geometry, zero_points: Shape = (0, 0)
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
            if isinstance(weights, Value)
            else self.constant(weights.transpose(0, 3, 1, 2))
        )
        stride, dilation, padding = map(np.array, (geometry.stride, geometry.dilation, geometry.padding))
        name = self.node(
            "ConvInteger" if zeros else "Conv",
            self.images(x),
            filters,
            *zeros,
            dilations=dilation.tolist(),
            group=x.shape[3] // weights.shape[3],
            kernel_shape=list(weights.shape[1:3]),
            pads=padding.T.ravel().tolist(),
            strides=stride.tolist(),
        )
        room = x.shape[1:3] + padding.sum(axis=1) - (np.array(weights.shape[1:3]) - 1) * dilation - 1
        shape = (x.shape[0], *(room // stride + 1).tolist(), weights.shape[0])
        return self.from_images(name, shape, dtype, x)
