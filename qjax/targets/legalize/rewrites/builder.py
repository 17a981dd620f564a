"""Emits the nodes that replace one node."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from ....graph import Node, Tensor
from ....graph.builder import Builder, Operands, Pads, Shape, around, replaced, swapped
from ...rules import operands as on
from ...rules.rule import names

Result = Tensor | Sequence[Tensor] | None
Emit = Callable[["Rewriter", Node], Result]


@dataclasses.dataclass(frozen=True)
class Strategy:
    ops: frozenset[str]
    description: str
    """What the operator becomes."""
    emit: Emit
    """Builds the node's results anew, or gives None if it does not apply."""
    last_resort: bool = False
    """It costs precision, so it is only for an operator that cannot stay as it is."""


STRATEGIES: list[Strategy] = []
"""For each operator, the cheaper ones come first."""


def strategy(
    ops: str | Collection[str], description: str, last_resort: bool = False
) -> Callable[[Emit], Emit]:
    """Decorate a function to add it to `STRATEGIES`."""

    def register(emit: Emit) -> Emit:
        STRATEGIES.append(Strategy(names(ops), description, emit, last_resort))
        return emit

    return register


def smallest_factor(number: int) -> int:
    return next((factor for factor in range(2, math.isqrt(number) + 1) if number % factor == 0), number)


class Rewriter(Builder):
    """A builder for what replaces one node. It has that node's name, source line and format."""

    def __init__(self, original: Node) -> None:
        super().__init__(original.name, original.source, like=original.output)
        self.original = original

    def again(self, inputs: Operands, shape: Shape | None = None, **changes: object) -> Tensor:
        """The original operator, on other operands."""
        return self.op(self.original.op, inputs, shape, **{**self.original.attrs, **changes})

    def pad_sides(self, x: Tensor, pads: Pads, value: float = 0.0) -> Tensor:
        return self.pad(x, [(0, 0), *pads, (0, 0)], value)

    def window(self, op: str, inputs: Operands, **attrs: object) -> Tensor:
        """A convolution or a pool. It has stride 1 and no padding unless `attrs` say otherwise."""
        probe = Node(op, tuple(inputs), (), {"stride": (1, 1), "padding": "VALID", **attrs})
        x = probe.inputs[0]
        sides = zip(x.shape[1:3], on.padding(probe), on.extent(probe), probe.attrs["stride"], strict=True)
        sizes = [(size + sum(pad) - extent) // step + 1 for size, pad, extent, step in sides]
        channels = x.shape[3] if op in on.POOLS else on.weights(probe).shape[0 if op == "CONV_2D" else 3]
        return self.op(op, probe.inputs, (x.shape[0], *sizes, channels), **probe.attrs)

    def blur(self, x: Tensor, kernel: np.ndarray, **attrs: object) -> Tensor:
        """Every channel, convolved with one fixed kernel."""
        weights = self.constant(np.broadcast_to(kernel[None, :, :, None], (1, *kernel.shape, x.shape[3])))
        return self.window("DEPTHWISE_CONV_2D", (x, weights, None), **attrs)

    def dense(
        self, x: Tensor, weights: Tensor, bias: Tensor | None = None, activation: str = "NONE"
    ) -> Tensor:
        inputs, shape = (x, weights, bias), (*x.shape[:-1], weights.shape[0])
        return self.op("FULLY_CONNECTED", inputs, shape, keep_num_dims=True, activation=activation)

    def linear(self, x: Tensor, axis: int, matrix: Tensor) -> Tensor:
        """`matrix` (outputs by inputs), applied along one axis."""
        rows = self.transpose(self.reshape(x, around(x.shape, axis)), (0, 1, 3, 2))
        y = self.transpose(self.dense(rows, matrix), (0, 1, 3, 2))
        return self.reshape(y, replaced(x.shape, axis, matrix.shape[0]))


def apply(strategy: Strategy, node: Node) -> list[Node] | None:
    """The nodes that a strategy puts in a node's place. They write the same output tensors."""
    builder = Rewriter(node)
    emitted = strategy.emit(builder, node)
    if emitted is None:
        return None
    results = [emitted] if isinstance(emitted, Tensor) else emitted
    renamed = {}
    for result, output in zip(results, node.outputs, strict=True):
        result = builder.reshape(result, output.shape)
        if not any(result in new.outputs for new in builder.nodes):
            result = builder.op("RESHAPE", (result, builder.integers(output.shape)), output.shape)
        renamed[result] = output
    *others, last = (swapped(new, renamed) for new in builder.nodes)
    return [*others, dataclasses.replace(last, name=node.name)]
