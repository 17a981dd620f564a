"""From learned ranges to scales that the runtimes and the target accept, whatever the optimizer did."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..fixedpoint.scales import Array, fence, single
from ..graph import Tensor
from ..targets.agreement import agreeing_output_scale, agreeing_weight_scale
from . import ranges
from .plan import HIGHEST_SCALE, Bias, Plan, Range

Format = tuple[Array, Array]
"""A scale and a zero point."""


def formats(
    plan: Plan, entries: Mapping[str, Any], constants: Mapping[Tensor, Array]
) -> dict[Tensor, Format]:
    """The format of every activation and constant but the biases. Run it `in_float64`."""
    learned = {r: ranges.activation_format(entries[r.name], r.dtype) for r in plan.learned_ranges}
    found: dict[Tensor, Format] = {tensor: r.fixed or learned[r] for tensor, r in plan.ranges.items()}
    for tensor, values in constants.items():
        if tensor in plan.weights:
            weights = plan.weights[tensor]
            found[tensor] = ranges.weight_scale(entries[tensor.name], weights, values), weights.zero_point
        elif tensor.scale is not None and tensor not in plan.ranges and tensor not in plan.biases:
            found[tensor] = _format_of_constant(lax.stop_gradient(values), tensor.dtype)

    def scale_of(tensor: Tensor) -> Array:
        return found[tensor][0] if tensor in found else tensor.spec.scale

    def change(tensors: tuple[Tensor, ...], function: Callable[..., Array], *others: Array) -> None:
        scale, zero_point = found[tensors[0]]
        found.update(dict.fromkeys(tensors, (_adjusted(scale, function, *others), zero_point)))

    for tensor, bias in plan.biases.items():
        needed = _widest_need(plan, bias, constants[tensor], scale_of(bias.output)) / scale_of(bias.input)
        change((bias.weights,), _at_least, needed)
    agreeing = {bias.weights: bias for bias in plan.biases.values() if bias.must_agree}
    factors = [t for r in plan.learned_ranges for t in r.product_of] + [*agreeing]
    factors += [bias.input for bias in plan.biases.values() if bias.must_agree]
    for tensor in dict.fromkeys(factors):
        range_ = plan.ranges.get(tensor)
        if range_ is None or range_.fixed is None:
            change(range_.members if range_ else (tensor,), _in_twelve_bits)
    for range_ in _in_order_of_dependence(plan):
        for floor in range_.floors:
            needed = math.prod(jnp.max(scale_of(tensor)) for tensor in floor.factors) / floor.limit
            change(range_.members, _at_least, needed)
        if range_.product_of:
            change(range_.members, _agreeing_with_mul, *map(scale_of, range_.product_of))
        # Without the fence XLA would compute the whole chain again for each scale.
        change(range_.members, fence)
    for tensor, bias in agreeing.items():
        change((tensor,), _agreeing_with_layer, scale_of(bias.input), scale_of(bias.output))
    return found


def _adjusted(scale: Array, function: Callable[..., Array], *others: Array) -> Array:
    """`function(scale, *others)`. The float32 pass only gives gradients, which go straight through."""
    return function(scale, *others) if scale.dtype == np.float64 else scale


def _at_least(scale: Array, needed: Array) -> Array:
    return jnp.maximum(scale, jnp.minimum(needed, HIGHEST_SCALE))


def _in_twelve_bits(scale: Array) -> Array:
    """The product of two such scales is exact in float32, so it cannot be rounded in two ways."""
    bits = fence(scale.astype(np.float32)).view(np.int32)
    return ((bits + 0xFFF) & ~0xFFF).view(np.float32).astype(np.float64)


def _agreeing_with_mul(scale: Array, first: Array, second: Array) -> Array:
    return agreeing_output_scale(single(first), single(second), scale).astype(np.float64)


def _agreeing_with_layer(scale: Array, data: Array, output: Array) -> Array:
    return agreeing_weight_scale(single(data), scale, single(output)).astype(np.float64)


def _widest_need(plan: Plan, bias: Bias, values: Array, output_scale: Array) -> Array:
    """The least accumulator scale at which the bias fits, and the rescaling to the result is not zero."""
    weights, size = plan.weights[bias.weights], jnp.abs(values)
    fits = (size.max() if weights.axis is None else size) / bias.limit
    return jnp.maximum(fits, output_scale * weights.lowest_multiplier)


def _format_of_constant(values: Array, dtype: np.dtype) -> Format:
    finite = jnp.where(jnp.isfinite(values), values, 0)
    low, high = finite.min(), finite.max()
    return ranges.format_covering(low, jnp.where((low == 0) & (high == 0), 1, high), dtype)


def _in_order_of_dependence(plan: Plan) -> list[Range]:
    """The ranges that have floors, each at the place where the last of those is known."""
    position = {tensor: index for index, tensor in enumerate(plan.graph.tensors)}
    bounded = [range_ for range_ in plan.learned_ranges if range_.floors]
    return sorted(bounded, key=lambda r: max((position[t] for f in r.floors for t in f.factors), default=0))
