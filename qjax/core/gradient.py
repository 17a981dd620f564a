"""The straight-through gradient that all operators share."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..typing import Array
from .operator import PASSES_CLIPPED, Call, Operator, Scale, Spec, as_tuple
from .primitive import sparse_jvp
from .qarray import QArray, along

RangeTangents = Sequence[Array | None]
"""Of a result's scale and zero point."""


def straight_through(
    operator: Operator,
    call: Call,
    operands: Sequence[QArray | None],
    results: Sequence[Array],
    operand_tangents: Sequence[Array | None],
    range_tangents: Sequence[RangeTangents],
) -> list[Array | None]:
    """The tangent of each result's real value, or None where it has none.

    Rounding counts as the identity, so the tangent is the float surrogate's at the dequantized operands.
    A clipped element follows the end of its range instead. Which elements those are is read off the exact
    results, so the surrogate's forward pass is not needed.
    """
    points = [None if operand is None else operand.to_float() for operand in operands]

    def surrogate(*reals: Array) -> tuple[Array, ...]:
        return as_tuple(operator.real(call, *reals))

    values, tangents = sparse_jvp(surrogate, points, operand_tangents)
    clamped = operator.as_clamped(call)
    return [
        clip_tangent(operator, clamped, spec, results[i], values[i], tangents[i], range_tangents[i])
        if _is_real(spec)
        else None
        for i, spec in enumerate(call.outputs)
    ]


def _is_real(spec: Spec) -> bool:
    return spec.scale is not None or jnp.issubdtype(spec.dtype, jnp.floating)


def clip_tangent(
    operator: Operator,
    call: Call,
    spec: Spec,
    result: Array,
    value: Array | None,
    tangent: Array,
    range_tangents: RangeTangents,
) -> Array:
    """The tangent of one result, after its clamps. `value` is the result before rounding, where that is known."""
    if tangent.dtype == jax.dtypes.float0:
        tangent = jnp.zeros(result.shape, np.float32)
    low, high = call.activation
    if spec.scale is None:
        return tangent if np.isinf(low) else jnp.where((result > low) & (result < high), tangent, 0)
    if operator.scale is not Scale.OWN and np.isinf(low):
        return tangent

    scale, zero_point = (along(part, spec.axis, result.ndim) for part in (spec.scale, spec.zero_point))
    zero = jnp.asarray(zero_point, np.float32)
    steps = result.astype(np.float32) - zero
    # Half a step, and a little for the last bit of the quotient.
    tie = 0.501
    active = None
    if np.isfinite(low):
        active = (steps > low / scale + tie) & (steps < high / scale - tie)
    if operator.scale is not Scale.OWN:
        assert active is not None
        return jnp.where(active, tangent, 0)

    def from_range(*slopes: Array) -> Array | int:
        """The tangent of a value with these slopes in the scale and in the zero point."""
        pairs = zip(slopes, range_tangents, strict=True)
        return sum(slope * along(move, spec.axis, result.ndim) for slope, move in pairs if move is not None)

    passed = tangent if call.attrs.get(PASSES_CLIPPED) else 0
    if operator.rounds_operand:
        assert value is not None
        rounding_error = steps - value / scale
        inside = jnp.abs(rounding_error) <= tie + jnp.abs(steps) * 2.0**-20
        tangent = jnp.where(inside, tangent, passed)
        if any(move is not None for move in range_tangents):
            tangent += from_range(jnp.where(inside, rounding_error, steps), jnp.where(inside, 0, -scale))
    else:
        # One tangent for each end leaves plain sums to the backward pass, which XLA runs faster than products.
        for limit, beyond in zip(spec.limits, (jnp.less_equal, jnp.greater_equal), strict=True):
            at_end = passed + from_range(np.float32(limit) - zero, -scale)
            tangent = jnp.where(beyond(result, limit), at_end, tangent)
    return tangent if active is None else jnp.where(active, tangent, 0)
