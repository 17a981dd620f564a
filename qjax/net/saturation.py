"""Tells the user when training presses against a pinned output range, which cannot follow it."""

import functools
import warnings
import weakref
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import QjaxWarning
from ..graph import Tensor
from .plan.plan import Plan

WORTH_TELLING = 0.05
"""The share of a batch's outputs that lie at an end of the range."""

_TOLD: weakref.WeakSet[Tensor] = weakref.WeakSet()


def watched(plan: Plan, results: Sequence[jax.Array]) -> list[jax.Array]:
    """`results`, the values of `plan.results`. Differentiating a pinned one looks for saturation."""
    return [_watched(plan, tensor, values) for tensor, values in zip(plan.results, results, strict=True)]


def _watched(plan: Plan, tensor: Tensor, values: jax.Array) -> jax.Array:
    range_ = plan.ranges.get(tensor)
    if tensor not in plan.pinned_outputs or range_ is None or range_.fixed is None:
        return values
    scale, zero_point = range_.fixed
    low, high = (scale * (end - zero_point) for end in tensor.spec.limits)

    @jax.custom_jvp
    def unchanged(values: jax.Array) -> jax.Array:
        return values

    @unchanged.defjvp
    def look(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
        # An end that the layer could not pass in float either, as after a ReLU, holds nothing back.
        at_high = (primals[0] > high - scale / 2) & (high + 2 * scale < range_.ceiling)
        at_low = (primals[0] < low + scale / 2) & (low > 0 or range_.signed)
        jax.debug.callback(functools.partial(_tell, tensor, low, high), jnp.mean(at_high | at_low))
        return primals[0], tangents[0]

    return unchanged(values)


def _tell(tensor: Tensor, low: float, high: float, share: np.ndarray) -> None:
    if share > WORTH_TELLING and tensor not in _TOLD:
        _TOLD.add(tensor)
        warnings.warn(
            f"output {tensor.name} is pinned to the range {low:.4g} to {high:.4g}, and {float(share):.0%} of a "
            "batch's values lie at its ends, where they no longer learn\n"
            "  fix: give it a larger scale in `pin_outputs`, or leave it out so that the range follows training",
            QjaxWarning,
            stacklevel=1,
        )
