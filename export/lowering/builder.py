"""The building blocks that a format provides."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from qjax.core.operator import Call
from qjax.graph.builder import replaced
from qjax.ops.windows import Window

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


Operand: TypeAlias = Value | np.ndarray
"""A constant is a NumPy array."""

Results: TypeAlias = Operand | list[Operand]


@dataclasses.dataclass(frozen=True)
class Geometry:
    """Where a convolution's windows lie. Each field has the height, then the width."""

    stride: Sequence[int]
    dilation: Sequence[int]
    padding: Sequence[Sequence[int]]


IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "lt": np.less, "ge": np.greater_equal, "eq": np.equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}
"""JAX primitives whose constant operands are folded without compiling anything."""


def transposed_crop(call: Call, image: Shape, kernel: Shape) -> tuple[np.ndarray, np.ndarray]:
    """How many rows and columns a transposed convolution of `image` drops before and after its result."""
    result, stride = call.output.shape[1:3], call["stride"]
    window = Window(result, (kernel[0], kernel[1]), stride, (1, 1), call["padding"] == "SAME")
    before = np.array(window.padding)[:, 0]
    return before, np.subtract(image, 1) * stride + kernel - before - result


def unbroadcast(x: np.ndarray) -> np.ndarray:
    """The smallest array of the same rank that broadcasts to `x`."""
    for axis, size in enumerate(x.shape):
        if size > 1 and (x.strides[axis] == 0 or np.all(x == x.take([0], axis))):
            x = x.take([0], axis)
    return x


class FormatBuilder(abc.ABC):
    """Collects a file's operators. Apart from `cast` and `reshape`, a method needs a `Value` among its operands."""

    @abc.abstractmethod
    def placeholder(self, shape: Shape, dtype: np.dtype) -> Value:
        """A value that nothing computes, so that the search for refusals can go on."""

    @abc.abstractmethod
    def apply(self, name: str, *operands: Operand) -> Operand:
        """The elementwise JAX primitive `name`, with NumPy's broadcasting."""

    @abc.abstractmethod
    def cast(self, x: Operand, dtype: DTypeLike) -> Operand:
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

    def convolve(self, x: Operand, weights: Operand, dtype: np.dtype, geometry: Geometry) -> Operand:
        """NHWC by OHWI."""
        raise Inexpressible("it needs a kind of convolution that the format lacks")

    def with_rank(self, x: Operand, rank: int) -> Operand:
        """`x` with axes of size 1 in front, as broadcasting adds them."""
        return self.reshape(x, (1,) * (rank - x.ndim) + x.shape)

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
                if size % 2:
                    joined = self.concatenate([joined, self.along(x, axis, size - 1, size)], axis)
                x = joined
        return x
