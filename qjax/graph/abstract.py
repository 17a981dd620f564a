"""The shapes that a node gives, found without computing or allocating its results."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from ..core.operator import Call, as_tuple
from ..errors import QjaxError
from ..ops.registry import OPERATORS
from .ir import Node, Tensor

# These build tables as long as the image that this operand asks for, even when only traced.
_IMAGE_SIZE_OPERAND = {"RESIZE_BILINEAR": 1, "RESIZE_NEAREST_NEIGHBOR": 1, "TRANSPOSE_CONV": 0}
_LONGEST_SIDE, _LARGEST_IMAGE = 2**20, 2**28


def _refuse_absurd_image(node: Node) -> None:
    index = _IMAGE_SIZE_OPERAND.get(node.op)
    if index is not None and node.inputs[index].data is not None:
        sides = [abs(int(side)) for side in node.inputs[index].data.flat[:4]]
        if max(sides, default=0) > _LONGEST_SIDE or math.prod(sides) > _LARGEST_IMAGE:
            raise QjaxError(f"it asks for an image of {sides}, which is beyond qjax's limits")


def result_shapes(node: Node, arithmetic: str, *, stated: bool = True) -> list[tuple[int, ...]]:
    """The shapes that a node's operator gives. Without `stated`, it is not told those of the graph."""
    operator = OPERATORS[node.op]
    _refuse_absurd_image(node)
    outputs = tuple(t.spec if stated else dataclasses.replace(t.spec, shape=None) for t in node.outputs)
    call = Call(node.attrs, tuple(t and t.spec for t in node.inputs), outputs, arithmetic)
    # The real-valued meaning has the same shapes as the integer function, and is far quicker to trace.
    constants = {
        index: tensor and tensor.data
        for index, tensor in enumerate(node.inputs)
        if tensor is None or (tensor.data is not None and (index in operator.static or _is_index(tensor)))
    }
    computed = {
        index: jax.ShapeDtypeStruct(tensor.shape, _traced_type(tensor))
        for index, tensor in enumerate(node.inputs)
        if index not in constants
    }

    def results(arrays: dict[int, Any]) -> Any:
        operands = {**constants, **arrays}
        return as_tuple(operator.real(call, *(operands[index] for index in sorted(operands))))

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return [result.shape for result in jax.eval_shape(results, computed)]


def _is_index(tensor: Tensor) -> bool:
    return tensor.scale is None and tensor.dtype.kind == "i"


def _traced_type(tensor: Tensor) -> Any:
    is_real = tensor.scale is not None or tensor.dtype.kind == "f"
    return np.float32 if is_real else jax.dtypes.canonicalize_dtype(tensor.dtype)


def verify_result_shapes(node: Node, arithmetic: str) -> None:
    shapes = result_shapes(node, arithmetic)
    if len(shapes) != len(node.outputs):
        raise QjaxError(f"it has {len(node.outputs)} result(s), and must have {len(shapes)}")
    for tensor, shape in zip(node.outputs, shapes, strict=True):
        if shape != tensor.shape:
            raise QjaxError(f"it gives shape {shape}, but {tensor.name} has shape {tensor.shape}")
