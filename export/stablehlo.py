"""A graph as a serialised `jax.export` artifact, which runs wherever JAX does."""

import dataclasses
from collections.abc import Sequence

import jax
from jax.extend import mlir

from qjax.errors import QjaxError
from qjax.graph import Graph, Tensor
from qjax.graph.batches import is_batched

from .lowering.nodes import refuse, unrunnable

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
STABLEHLO_VERSION = "1.9.0"
"""JAX itself writes the version of four weeks before its release, which an older JAX cannot read."""


def write(graph: Graph, platforms: str | Sequence[str] = PLATFORMS) -> bytes:
    """The artifact of `graph`, or of `graph.step` if it streams. Its batch size is symbolic."""
    platforms = (platforms,) if isinstance(platforms, str) else tuple(dict.fromkeys(platforms))
    if not platforms or not set(platforms) <= set(PLATFORMS):
        raise QjaxError(f"platforms is {platforms!r}, and must be some of {', '.join(PLATFORMS)}")
    refuse("StableHLO", unrunnable(graph))
    (batch,) = jax.export.symbolic_shape("batch")
    rows = batch if any(map(is_batched, graph.inputs)) else 1

    def described(tensor: Tensor, shape: Sequence[object]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(tensor.dtype))

    inputs = [described(t, (batch, *t.shape[1:]) if is_batched(t) else t.shape) for t in graph.inputs]
    state = {key: described(t, (rows, *t.shape)) for key, t in graph.memory.tensors.items()}

    def model(*arguments: jax.Array) -> object:
        return graph(*arguments)

    if state:
        exported = jax.export.export(jax.jit(graph.step), platforms=platforms)(state, *inputs)
    else:
        exported = jax.export.export(jax.jit(model), platforms=platforms)(*inputs)
    portable = mlir.serialize_portable_artifact(exported.mlir_module(), STABLEHLO_VERSION)
    return bytes(dataclasses.replace(exported, mlir_module_serialized=portable).serialize())
