"""A node's meaning on real numbers, whatever types the graph gives it."""

from collections.abc import Mapping

import jax
import numpy as np

from ..core.operator import Call, Spec
from ..ops.registry import lookup
from .blame import blaming
from .ir import Node, Tensor


def float_spec(tensor: Tensor) -> Spec:
    dtype = np.dtype(np.float32) if tensor.scale is not None else tensor.dtype
    return Spec(tensor.shape, np.dtype(f"{dtype.kind}4") if dtype.itemsize == 8 else dtype)


def float_node(node: Node, values: Mapping[Tensor, jax.Array]) -> dict[Tensor, jax.Array]:
    """A node's results for one sample, with no rounding and no clipping to a range."""
    inputs = tuple(tensor and float_spec(tensor) for tensor in node.inputs)
    call = Call(node.attrs, inputs, tuple(map(float_spec, node.outputs)))
    with blaming(node):
        results = lookup(node.op).evaluate(call, *(tensor and values[tensor] for tensor in node.inputs))
    return dict(zip(node.outputs, results, strict=True))
