"""Emits the nodes that replace one node."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from ...fixedpoint.scales import Array
from ...graph import Node, Tensor
from .. import operands as on
from ..definition import names

MOST_JOINED = 10
"""The inputs that TFLM's concatenation takes."""

Result = Tensor | Sequence[Tensor] | None
Pads = Sequence[Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Strategy:
    ops: frozenset[str]
    description: str
    """What the operator becomes."""
    emit: Callable[["Builder", Node], Result]
    """Builds the node's results anew, or gives None if it does not apply."""
    last_resort: bool = False
    """It costs precision, so it is only for an operator that cannot stay as it is."""


STRATEGIES: list[Strategy] = []
"""For each operator, the cheaper ones come first."""


def strategy(ops: str | Collection[str], description: str, last_resort: bool = False) -> Callable[..., Any]:
    def register(emit: Callable[["Builder", Node], Result]) -> Callable[["Builder", Node], Result]:
        STRATEGIES.append(Strategy(names(ops), description, emit, last_resort))
        return emit

    return register


def replaced(shape: Sequence[int], axis: int, *sizes: int) -> tuple[int, ...]:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def around(shape: Sequence[int], first: int, last: int | None = None) -> tuple[int, int, int, int]:
    """`(1, outer, middle, inner)`, where the axes from `first` to `last` make up the width."""
    end = (first if last is None else last) + 1
    return 1, math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])


def smallest_factor(number: int) -> int:
    return next((factor for factor in range(2, math.isqrt(number) + 1) if number % factor == 0), number)


class Builder:
    def __init__(self, original: Node) -> None:
        self.original = original
        self.nodes: list[Node] = []

    def name(self, suffix: str) -> str:
        return f"{self.original.name}/{suffix.lower()}"

    def several(
        self, op: str, inputs: Iterable[Any], shapes: Iterable[Sequence[int]], **attrs: Any
    ) -> list[Tensor]:
        outputs = [Tensor(self.name(op), tuple(shape), self.original.output.dtype) for shape in shapes]
        self.nodes.append(Node(op, tuple(inputs), tuple(outputs), attrs, self.name(op), self.original.source))
        return outputs

    def op(self, op: str, inputs: Iterable[Any], shape: Sequence[int], **attrs: Any) -> Tensor:
        return self.several(op, inputs, [shape], **attrs)[0]

    def again(self, inputs: Iterable[Any], shape: Sequence[int], **changes: Any) -> Tensor:
        """The original operator, on other operands."""
        return self.op(self.original.op, inputs, shape, **{**self.original.attrs, **changes})

    def integers(self, values: Any) -> Tensor:
        return Tensor.constant(self.name("indices"), values, np.int32)

    def constant(self, values: Any) -> Tensor:
        return Tensor.constant(self.name("constant"), values, np.float32)

    def derived(self, function: Callable[[Array], Array], source: Tensor) -> Tensor:
        return Tensor.derived(f"{source.name}/fitted", function, source)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        shape = tuple(shape)
        if x.shape == shape:
            return x
        if x.data is not None and x.dtype.kind == "f":
            return self.derived(lambda values: values.reshape(shape), x)
        if x.data is not None:
            return Tensor.constant(x.name, x.data.reshape(shape))
        y = Tensor(self.name("reshape"), shape, x.dtype)
        self.nodes.append(Node("RESHAPE", (x, self.integers(shape)), (y,), {}, y.name, self.original.source))
        return y

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        shape, moved = [x.shape[axis] for axis in order], [axis for axis in order if x.shape[axis] > 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        return self.op("TRANSPOSE", (x, self.integers(order)), shape)

    def slice(self, x: Tensor, bounds: dict[int, tuple[int, int]]) -> Tensor:
        """`bounds` has a start and a size for some axes."""
        starts, sizes = zip(*(bounds.get(axis, (0, size)) for axis, size in enumerate(x.shape)), strict=True)
        return (
            x
            if sizes == x.shape
            else self.op("SLICE", (x, self.integers(starts), self.integers(sizes)), sizes)
        )

    def split(self, x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
        if len(sizes) == 1:
            return [x]
        shapes = [replaced(x.shape, axis, size) for size in sizes]
        return self.several(
            "SPLIT_V", (x, self.integers(sizes), self.integers(axis)), shapes, num_splits=len(sizes)
        )

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) > MOST_JOINED:
            groups = [tuple(parts[i : i + MOST_JOINED]) for i in range(0, len(parts), MOST_JOINED)]
            joined = {group: self.concat(group, axis) for group in dict.fromkeys(groups)}
            return self.concat([joined[group] for group in groups], axis)
        shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return parts[0] if len(parts) == 1 else self.op("CONCATENATION", parts, shape, axis=axis)

    def pad(self, x: Tensor, pads: Pads, value: float = 0.0) -> Tensor:
        if not np.any(pads):
            return x
        shape = [size + sum(pad) for size, pad in zip(x.shape, pads, strict=True)]
        if value:
            return self.op("PADV2", (x, self.integers(pads), self.constant([value])), shape)
        return self.op("PAD", (x, self.integers(pads)), shape)

    def pad_sides(self, x: Tensor, pads: Pads, value: float = 0.0) -> Tensor:
        return self.pad(x, [(0, 0), *pads, (0, 0)], value)

    def gather(self, x: Tensor, axis: int, indices: Iterable[int]) -> Tensor:
        indices = list(indices)
        if indices == list(range(x.shape[axis])):
            return x
        return self.op(
            "GATHER", (x, self.integers(indices)), replaced(x.shape, axis, len(indices)), axis=axis
        )

    def binary(self, op: str, a: Tensor, b: Tensor | float, **attrs: Any) -> Tensor:
        b = b if isinstance(b, Tensor) else self.constant([b])
        return self.op(op, (a, b), np.broadcast_shapes(a.shape, b.shape), **attrs)

    def window(self, op: str, inputs: Sequence[Any], **attrs: Any) -> Tensor:
        """A convolution or a pool. It has stride 1 and no padding unless `attrs` say otherwise."""
        attrs = {"stride": (1, 1), "padding": "VALID", **attrs}
        probe, x = Node(op, tuple(inputs), (), attrs), inputs[0]
        sides = zip(
            x.shape[1:3],
            on.padding(probe),
            on.kernel(probe),
            on.dilation(probe),
            attrs["stride"],
            strict=True,
        )
        sizes = [(size + sum(pad) - (k - 1) * d - 1) // step + 1 for size, pad, k, d, step in sides]
        channels = x.shape[3] if op in on.POOLS else inputs[1].shape[0 if op == "CONV_2D" else 3]
        return self.op(op, inputs, (x.shape[0], *sizes, channels), **attrs)

    def blur(self, x: Tensor, kernel: np.ndarray, **attrs: Any) -> Tensor:
        """Every channel, convolved with one fixed kernel."""
        weights = self.constant(np.broadcast_to(kernel[None, :, :, None], (1, *kernel.shape, x.shape[3])))
        return self.window("DEPTHWISE_CONV_2D", (x, weights, None), **attrs)

    def dense(self, x: Tensor, weights: Tensor, bias: Tensor | None = None, **attrs: Any) -> Tensor:
        shape = (*x.shape[:-1], weights.shape[0])
        return self.op("FULLY_CONNECTED", (x, weights, bias), shape, keep_num_dims=True, **attrs)

    def linear(self, x: Tensor, axis: int, matrix: Tensor) -> Tensor:
        """`matrix` (outputs by inputs), applied along one axis."""
        rows = self.transpose(self.reshape(x, around(x.shape, axis)), (0, 1, 3, 2))
        y = self.transpose(self.dense(rows, matrix), (0, 1, 3, 2))
        return self.reshape(y, replaced(x.shape, axis, matrix.shape[0]))
