"""The building blocks that a format provides."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Shape = tuple[int, ...]


class Inexpressible(Exception):
    """The format has no exact form for this. The message says why."""


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array that the file computes, with its shape for one sample."""

    name: str
    shape: Shape
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Operand = Any
"""A `Value`, or a NumPy array for a constant."""


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def unbroadcast(x: np.ndarray) -> np.ndarray:
    """The smallest array of the same rank that broadcasts to `x`."""
    for axis, size in enumerate(x.shape):
        if size > 1 and (x.strides[axis] == 0 or np.all(x == x.take([0], axis))):
            x = x.take([0], axis)
    return x


class Builder(abc.ABC):
    """Collects a file's operators. Each method has at least one `Value` among its operands."""

    @abc.abstractmethod
    def placeholder(self, shape: Shape, dtype: np.dtype) -> Value:
        """A value that nothing computes, so that the search for refusals can go on."""

    @abc.abstractmethod
    def apply(self, name: str, *operands: Operand) -> Operand:
        """The elementwise JAX primitive `name`, with NumPy's broadcasting."""

    @abc.abstractmethod
    def cast(self, x: Operand, dtype: Any) -> Operand:
        """Integers wrap."""

    @abc.abstractmethod
    def reshape(self, x: Operand, shape: Shape) -> Operand: ...

    @abc.abstractmethod
    def transpose(self, x: Operand, order: Sequence[int]) -> Operand: ...

    @abc.abstractmethod
    def broadcast(self, x: Operand, shape: Shape) -> Operand:
        """To a shape of the same rank."""

    @abc.abstractmethod
    def slice(self, x: Operand, starts: Sequence[int], stops: Sequence[int], steps: Sequence[int]) -> Operand:
        """Steps are positive."""

    @abc.abstractmethod
    def concatenate(self, parts: Sequence[Operand], axis: int) -> Operand: ...

    @abc.abstractmethod
    def pad(self, x: Operand, widths: Sequence[tuple[int, int]], fill: np.ndarray) -> Operand: ...

    @abc.abstractmethod
    def take(self, x: Operand, indices: Operand, axis: int) -> Operand:
        """`indices` is an int32 vector, within the axis."""

    @abc.abstractmethod
    def reduce(self, kind: str, x: Operand, axes: Sequence[int]) -> Operand:
        """The sum, prod, max or min. The axes stay, with size 1."""

    @abc.abstractmethod
    def matmul(self, a: Operand, b: Operand, dtype: np.dtype) -> Operand:
        """Of two stacks of matrices, each with three axes."""

    def convolve(self, x: Operand, weights: Operand, dtype: np.dtype, **geometry: Any) -> Operand:
        """NHWC by OHWI, with `stride`, `dilation` and `padding`."""
        raise Inexpressible("it needs a kind of convolution that the format lacks")

    def along(self, x: Operand, axis: int, start: int, stop: int, step: int = 1) -> Operand:
        """A slice of one axis."""
        if isinstance(x, np.ndarray):
            return x.take(range(start, stop, step), axis)
        if not range(start, stop, step):
            return np.zeros(replaced(x.shape, axis, 0), x.dtype)
        starts, steps = replaced((0,) * x.ndim, axis, start), replaced((1,) * x.ndim, axis, step)
        return self.slice(x, starts, replaced(x.shape, axis, stop), steps)

    def reduce_by_halves(self, kind: str, x: Operand, axes: Sequence[int]) -> Operand:
        """`reduce`, from elementwise operators."""
        name = {"sum": "add", "prod": "mul"}.get(kind, kind)
        for axis in axes:
            while (size := x.shape[axis]) > 1:
                half = size // 2
                joined = self.apply(name, self.along(x, axis, 0, half), self.along(x, axis, half, 2 * half))
                x = (
                    self.concatenate([joined, self.along(x, axis, size - 1, size)], axis)
                    if size % 2
                    else joined
                )
        return x
