"""The shapes that a node gives, found without computing or allocating its results."""

import dataclasses
import math
from collections.abc import Hashable

import jax
import numpy as np

from ..core.operator import Family, as_tuple
from ..core.promotion import standard_promotion
from ..errors import QjaxError
from ..typing import Array
from .ir import Node, Tensor

_LONGEST_SIDE, _LARGEST_IMAGE = 2**20, 2**28


def _refuse_absurd_image(node: Node) -> None:
    """These operators build tables as long as the image that they are asked for, even when only traced."""
    operator = node.operator
    if operator.family is Family.RESIZE or operator.is_transposed:
        size = node.inputs[operator.static[0]].data
        sides = [] if size is None else [abs(int(side)) for side in size.flat[:4]]
        if max(sides, default=0) > _LONGEST_SIDE or math.prod(sides) > _LARGEST_IMAGE:
            raise QjaxError(f"it asks for an image of {sides}, which is beyond qjax's limits")


def result_shapes(node: Node, arithmetic: str, *, stated: bool = True) -> list[tuple[int, ...]]:
    """The shapes that a node's operator gives. Without `stated`, it is not told those of the graph."""
    _refuse_absurd_image(node)
    operator, call = node.operator, node.call(arithmetic)
    if not stated:
        unshaped = tuple(dataclasses.replace(spec, shape=None) for spec in call.outputs)
        call = dataclasses.replace(call, outputs=unshaped)
    constants: dict[int, np.ndarray | None] = {}
    computed: dict[int, jax.ShapeDtypeStruct] = {}
    for index, tensor in enumerate(node.inputs):
        if tensor is None:
            constants[index] = None
        elif tensor.data is not None and (index in operator.static or _is_index(tensor)):
            constants[index] = tensor.data
        else:
            computed[index] = jax.ShapeDtypeStruct(tensor.shape, _traced_type(tensor))

    def results(arrays: dict[int, jax.Array]) -> tuple[Array, ...]:
        # The real-valued meaning has the same shapes as the integer function, and is far quicker to trace.
        operands = {**constants, **arrays}
        return as_tuple(operator.real(call, *(operands[index] for index in sorted(operands))))

    with standard_promotion():
        return [result.shape for result in jax.eval_shape(results, computed)]


def shape_key(node: Node) -> Hashable:
    """Equal for nodes that `verify_result_shapes` cannot tell apart."""

    def key(tensor: Tensor, is_static: bool) -> Hashable:
        is_read = tensor.data is not None and (is_static or _is_index(tensor))
        scales = None if tensor.scale is None else np.shape(tensor.scale)
        return tensor.shape, tensor.dtype, scales, tensor.axis, tensor.data.tobytes() if is_read else None

    inputs = (
        tensor and key(tensor, index in node.operator.static) for index, tensor in enumerate(node.inputs)
    )
    return node.op, repr(node.attrs), tuple(inputs), tuple(key(tensor, False) for tensor in node.outputs)


def _is_index(tensor: Tensor) -> bool:
    return tensor.scale is None and tensor.dtype.kind == "i"


def _traced_type(tensor: Tensor) -> np.dtype:
    is_real = tensor.scale is not None or tensor.dtype.kind == "f"
    return np.dtype(np.float32 if is_real else jax.dtypes.canonicalize_dtype(tensor.dtype))


def verify_result_shapes(node: Node, arithmetic: str) -> None:
    shapes = result_shapes(node, arithmetic)
    if len(shapes) != len(node.outputs):
        raise QjaxError(f"it has {len(node.outputs)} result(s), and must have {len(shapes)}")
    for tensor, shape in zip(node.outputs, shapes, strict=True):
        if shape != tensor.shape:
            raise QjaxError(f"it gives shape {shape}, but {tensor.name} has shape {tensor.shape}")
