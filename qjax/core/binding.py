"""Applies an operator, through its primitive."""

import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.extend.core import Primitive

from ..errors import QjaxError
from .derivative import operator_tangents
from .kernel import Arguments, OperatorKernel
from .operator import PASSES_CLIPPED, Operator, Spec
from .primitive import make_primitive
from .qarray import QArray


@functools.cache
def operator_primitive(operator: Operator) -> Primitive:
    """The primitive `qjax_<name>` of an operator."""
    return make_primitive(operator.name.lower(), operator_tangents)


def bind(
    operator: Operator,
    operands: Sequence[QArray | None],
    outputs: Sequence[Spec],
    attrs: Mapping[str, object],
    *,
    arithmetic: str = "tflm",
    differentiable: bool = True,
) -> list[QArray]:
    """Apply an operator. JAX arrays become operands of its primitive; NumPy arrays are compiled in."""
    for index in operator.static:
        operand = operands[index] if index < len(operands) else None
        if operand is not None and isinstance(operand.values, jax.Array):
            raise QjaxError(f"operand {index} of {operator.name} is computed, and must be a constant")
    if any(spec.passes_clipped for spec in outputs):
        attrs = {**attrs, PASSES_CLIPPED: True}
    ranges = tuple((spec.scale, spec.zero_point) for spec in outputs)
    leaves, structure = jax.tree.flatten(Arguments(tuple(operands), ranges))
    kernel = OperatorKernel(
        operator,
        {**operator.attrs, **attrs},
        arithmetic,
        differentiable,
        tuple((spec.shape, np.dtype(spec.dtype), spec.axis) for spec in outputs),
        structure,
        tuple(None if isinstance(leaf, jax.Array) else np.asarray(leaf) for leaf in leaves),
    )
    live = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    flat = iter(operator_primitive(operator).bind(*live, kernel=kernel, levels=()))
    return [
        QArray(
            next(flat),
            spec.scale,
            spec.zero_point,
            next(flat) if kernel.has_real(spec) else None,
            spec.axis,
            np.dtype(spec.dtype) if np.dtype(spec.dtype).itemsize == 8 else None,
        )
        for spec in outputs
    ]
