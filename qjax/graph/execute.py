"""Runs a graph: the program of one sample, mapped over the batch."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from ..definition import Spec
from ..errors import QjaxError
from ..fixedpoint.scales import Array
from ..ops.registry import lookup
from ..primitive import bind
from ..qarray import QArray
from .fusion import evaluate_fused
from .ir import Node, Tensor

if TYPE_CHECKING:
    from .graph import Graph


def is_batched(tensor: Tensor) -> bool:
    """An input without a leading 1 is shared by the whole batch."""
    return tensor.shape[:1] == (1,)


def accept_inputs(tensors: Sequence[Tensor], inputs: Sequence[Any]) -> list[Array]:
    """`inputs` as arrays, if they have the count, types and shapes that `tensors` ask for."""
    if len(inputs) != len(tensors):
        names = ", ".join(tensor.name for tensor in tensors)
        raise QjaxError(f"the model takes {len(tensors)} input(s) ({names}), and got {len(inputs)}")
    arrays = [_accept(tensor, x) for tensor, x in zip(tensors, inputs, strict=True)]
    sizes = {t.name: x.shape[0] for t, x in zip(tensors, arrays, strict=True) if is_batched(t)}
    if len(set(sizes.values())) > 1:
        raise QjaxError(f"the inputs must have one batch size, and have {sizes}")
    return arrays


def _accept(tensor: Tensor, x: Any) -> Array:
    x = x if isinstance(x, jax.Array) else np.asarray(x)
    if jnp.issubdtype(tensor.dtype, jnp.floating) and jnp.issubdtype(x.dtype, jnp.floating):
        x = x.astype(jax.dtypes.canonicalize_dtype(tensor.dtype))
    elif x.dtype not in (tensor.dtype, jax.dtypes.canonicalize_dtype(tensor.dtype)):
        quantize = tensor.scale is not None and jnp.issubdtype(x.dtype, jnp.floating)
        way_out = "quantize it with `graph.inputs[i].quantize`" if quantize else "convert it"
        raise QjaxError(f"input {tensor.name} has type {x.dtype}, and must be {tensor.dtype}: {way_out}")
    fixed = slice(1 if is_batched(tensor) else 0, None)
    if x.ndim != len(tensor.shape) or x.shape[fixed] != tensor.shape[fixed]:
        wanted = ", ".join(["batch"] * is_batched(tensor) + [str(size) for size in tensor.shape[fixed]])
        raise QjaxError(f"input {tensor.name} has shape {x.shape}, and must have shape ({wanted})")
    return x


def over_batch(program: Callable[..., Any], tensors: Sequence[Tensor], inputs: Sequence[Array]) -> Any:
    """The arrays that `program` gives for each sample, joined along axis 0.

    Mapping the program of one sample makes any batch size work, even where a reshape spells out the 1.
    """
    batched = [is_batched(tensor) for tensor in tensors]
    if not any(batched):
        return program(*inputs)
    samples = [jnp.expand_dims(x, 1) if mapped else x for x, mapped in zip(inputs, batched, strict=True)]
    outputs = jax.vmap(program, in_axes=[0 if mapped else None for mapped in batched])(*samples)
    return jax.tree.map(lambda y: jax.lax.collapse(y, 0, 2) if y.ndim > 1 else y, outputs)


@contextlib.contextmanager
def blaming(node: Node) -> Iterator[None]:
    """Say which node an error is about."""
    try:
        yield
    except QjaxError as error:
        raise QjaxError(f"{node.place}: {error}") from None


def apply_node(
    node: Node,
    operands: Sequence[QArray | None],
    outputs: Sequence[Spec],
    *,
    arithmetic: str,
    differentiable: bool,
) -> list[QArray]:
    """Bind a node's primitive, and hold the results to the shapes that the graph states."""
    with blaming(node):
        operator = lookup(node.op)
        results = bind(
            operator, operands, outputs, node.attrs, arithmetic=arithmetic, differentiable=differentiable
        )
        for tensor, result in zip(node.outputs, results, strict=True):
            if result.shape != tensor.shape:
                raise QjaxError(f"it gives shape {result.shape}, but {tensor.name} has shape {tensor.shape}")
    return results


def evaluate(nodes: Sequence[Node], values: dict[Tensor, Array], arithmetic: str) -> None:
    """Apply the nodes one by one, and add their results to `values`."""
    for node in nodes:
        operands = [tensor and tensor.holding(values[tensor]) for tensor in node.inputs]
        specs = [tensor.spec for tensor in node.outputs]
        results = apply_node(node, operands, specs, arithmetic=arithmetic, differentiable=False)
        values.update((tensor, result.values) for tensor, result in zip(node.outputs, results, strict=True))


def run_sample(graph: "Graph", *inputs: Array) -> tuple[Array, ...]:
    """The outputs for inputs that have exactly the graph's shapes."""
    values = {tensor: tensor.data for tensor in graph.tensors if tensor.data is not None}
    values.update(zip(graph.inputs, inputs, strict=True))
    evaluate_fused(graph.nodes, values, graph.outputs, graph.arithmetic, evaluate)
    return tuple(jnp.asarray(values[tensor]) for tensor in graph.outputs)


def run(graph: "Graph", *inputs: Array) -> tuple[Array, ...]:
    """The outputs for a batch."""
    return over_batch(lambda *sample: run_sample(graph, *sample), graph.inputs, inputs)
