"""The one loop that evaluates nodes, and the steps that say what a node computes."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from ..core.binding import bind
from ..core.operator import Call, Spec
from ..core.qarray import QArray
from ..errors import QjaxError
from ..ops.registry import lookup
from ..typing import Array
from .blame import blaming
from .ir import Node, Tensor

V = TypeVar("V")

Step: TypeAlias = Callable[[Node, Sequence[V | None]], Sequence[V]]
"""From a node and its operands, with None for an absent one, to its results."""


def interpret(
    nodes: Iterable[Node],
    values: MutableMapping[Tensor, V],
    step: Step[V],
    then: Callable[[Tensor, V], V] | None = None,
) -> None:
    """Evaluate nodes in order, for one sample, and add their results to `values`.

    ```python
    values = {**constants, graph.inputs[0]: x}
    interpret(graph.nodes, values, float_step)
    y = values[graph.outputs[0]]
    ```

    Args:
        nodes: What to evaluate.
        values: Has every tensor that the nodes read and do not write, constants included.
        step: Computes one node. It decides what a value is: an array, a `QArray`, a node of another format.
        then: Changes or observes each result before it is stored.
    """
    for node in nodes:
        operands = [None if tensor is None else values[tensor] for tensor in node.inputs]
        for tensor, result in zip(node.outputs, step(node, operands), strict=True):
            values[tensor] = result if then is None else then(tensor, result)


def float_spec(tensor: Tensor) -> Spec:
    """The tensor as `float_step` holds it: float32 if it is quantized, and never 64 bits wide."""
    dtype = np.dtype(np.float32) if tensor.scale is not None else tensor.dtype
    return Spec(tensor.shape, np.dtype(f"{dtype.kind}4") if dtype.itemsize == 8 else dtype)


def float_step(node: Node, operands: Sequence[Array | None]) -> Sequence[Array]:
    """The node's meaning on real numbers, whatever types the graph gives it: no rounding, and no clipping."""
    inputs = tuple(None if tensor is None else float_spec(tensor) for tensor in node.inputs)
    call = Call(node.attrs, inputs, tuple(map(float_spec, node.outputs)))
    with blaming(node):
        return lookup(node.op).evaluate(call, *operands)


def unrounded_step(node: Node, operands: Sequence[QArray | None]) -> list[QArray]:
    """`float_step` for values that are held without a scale."""
    return [QArray(y) for y in float_step(node, [None if x is None else x.values for x in operands])]


def quantized_step(
    specs: Mapping[Tensor, Spec], arithmetic: str, differentiable: bool = True
) -> Step[QArray]:
    """The device's arithmetic, with gradients. `specs` has the scales of the results, which may be traced."""

    def step(node: Node, operands: Sequence[QArray | None]) -> list[QArray]:
        return _bound(node, operands, [specs[t] for t in node.outputs], arithmetic, differentiable)

    return step


def frozen_step(arithmetic: str) -> Step[Array]:
    """The device's arithmetic on bare arrays, with the scales that the graph states, and no gradients."""

    def step(node: Node, operands: Sequence[Array | None]) -> list[Array]:
        held = [None if x is None else t.holding(x) for t, x in zip(node.inputs, operands, strict=True)]
        results = _bound(node, held, [t.spec for t in node.outputs], arithmetic, differentiable=False)
        return [result.values for result in results]

    return step


def _bound(
    node: Node, operands: Sequence[QArray | None], specs: list[Spec], arithmetic: str, differentiable: bool
) -> list[QArray]:
    """Bind a node's primitive, and hold the results to the shapes that the graph states."""
    with blaming(node):
        results = bind(
            lookup(node.op), operands, specs, node.attrs, arithmetic=arithmetic, differentiable=differentiable
        )
        for tensor, result in zip(node.outputs, results, strict=True):
            if result.shape != tensor.shape:
                raise QjaxError(f"it gives shape {result.shape}, but {tensor.name} has shape {tensor.shape}")
    return results
