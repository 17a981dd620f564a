"""Ranges that follow a moving average of what training sees."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from ...typing import Array
from ..plan.plan import Plan
from . import ranges

Moving = Mapping[str, Array]
"""`low` and `high` for each of `plan.ranges_by_name`, and the `steps` that they have seen. Beside them is the
average `size` that `growth` estimated, from which later growth is measured. Version 1 has none."""

SLOWEST = 0.02
"""The weight of a new batch in the average. The first hundred batches weigh more."""


def unseen(plan: Plan) -> Moving:
    zeros = np.zeros(len(plan.learned_ranges), np.float32)
    fields = ("low", "high") if plan.formats.version == 1 else ("low", "high", "size")
    return {**dict.fromkeys(fields, zeros), "steps": np.float32(0)}


def updated(moving: Moving, spans: Sequence[tuple[Array, Array]], sizes: Array) -> Moving:
    """After a batch in which the ranges had these lowest and highest values, and these estimated sizes."""
    weight = jnp.maximum(2 / (moving["steps"] + 2), SLOWEST)
    ends = jnp.asarray(spans, np.float32).reshape(-1, 2)
    seen = {"low": ends[:, 0], "high": ends[:, 1], "size": sizes}
    averages = {name: moving[name] + weight * (seen[name] - moving[name]) for name in seen if name in moving}
    return {**averages, "steps": moving["steps"] + 1}


def formats(plan: Plan, moving: Moving) -> tuple[Array, Array]:
    """The scales and zero points that cover the averages. Run it in float64."""
    order = plan.ranges_by_name
    low, high = moving["low"] - np.array([range_.headroom for range_ in order], np.float32), moving["high"]
    if plan.formats.version > 1:
        # Zeros at the end of a range would count as clipped, and have no gradient.
        silent = (low >= 0) & (high <= 0)
        low, high = jnp.where(silent, -np.float32([r.signed for r in order]), low), jnp.where(silent, 1, high)
    return ranges.formats_covering(low, high, [range_.dtype for range_ in order])
