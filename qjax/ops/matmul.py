"""The product of two stacks of matrices, both of which may be computed."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.operator import Call, Family
from ..errors import QjaxError
from ..fixedpoint.rounding import narrow, rescale, rescale_wide, wide
from ..typing import Array
from .binary import product_multiplier
from .signatures import define_for


def _oriented(call: Call, a: Array, b: Array) -> tuple[Array, Array]:
    shapes = f"the operands have shapes {a.shape} and {b.shape}"
    if min(a.ndim, b.ndim) < 2:
        raise QjaxError(f"{shapes}, and must have two axes or more")
    a, b = (jnp.swapaxes(x, -1, -2) if call[flag] else x for x, flag in ((a, "adj_x"), (b, "adj_y")))
    stacks = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
    if a.shape[-1] != b.shape[-2] or any(1 != m != n != 1 for m, n in stacks):
        raise QjaxError(f"{shapes}, which do not multiply with adj_x={call['adj_x']}, adj_y={call['adj_y']}")
    return a, b


def _real(call: Call, a: Array, b: Array) -> Array:
    return jnp.matmul(*_oriented(call, a, b), precision=lax.Precision.HIGHEST)


def _bytes_of(x: Array) -> tuple[list[tuple[int, Array]], int]:
    """int8 arrays with their place values, and the constant that completes their sum to `x`."""
    if x.dtype == np.int8:
        return [(1, x)], 0
    return [(256, (x >> 8).astype(np.int8)), (1, ((x & 255) - 128).astype(np.int8))], 128


def _integer(call: Call, a: Array, b: Array) -> Array:
    """Only products of int8 are fast, so zero points are taken off afterwards and int16 is split in two."""
    a, b = _oriented(call, a, b)
    accumulator = wide if a.dtype == np.int16 else narrow
    (a_bytes, a_offset), (b_bytes, b_offset) = _bytes_of(a), _bytes_of(b)
    total = sum(
        a_place * b_place * accumulator(jnp.matmul(left, right, preferred_element_type=np.int32))
        for a_place, left in a_bytes
        for b_place, right in b_bytes
    )
    if call.output.dtype == np.int32:
        return jnp.asarray(total)
    a_zero, b_zero = (spec.zero_point for spec in call.inputs)
    rows = accumulator((accumulator(a) - a_offset).sum(axis=-1, keepdims=True))
    columns = accumulator((accumulator(b) - b_zero).sum(axis=-2, keepdims=True))
    total = total + rows * (b_offset - b_zero) + columns * (a_offset - a_zero)
    rounding = rescale_wide if a.dtype == np.int16 else rescale
    return rounding(total, *product_multiplier(call)) + call.output.zero_point


define_for(
    "int8 int16 int16,int8>int16 int8>int32 float32",
    "BATCH_MATMUL",
    _real,
    _integer,
    attrs={"adj_x": False, "adj_y": False},
    combines="product",
    family=Family.MATMUL,
    may_widen=True,
    channel_scales=True,
    max_gain=127,
)
