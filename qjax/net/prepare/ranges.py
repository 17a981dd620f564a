"""The entries of `params["ranges"]`, and the scales that they stand for.

An entry holds what calibration found, which does not train, and a `stretch`, which does. A stretch is relative,
so a step of an optimizer means the same whatever the range's size. Every number is stored times `unit`, which has
no gradient: weight decay shrinks the two alike, and leaves the range as it was.

The entry of a weight or a bias may also hold corrections to that constant; see `corrected`.
"""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.qarray import along
from ...fixedpoint.scales import namespace
from ...typing import Array
from ..plan.plan import HIGHEST_SCALE, LOWEST_SCALE, Plan, Range, Weights

Entry = Mapping[str, Array]

LEARNED = "stretch"
CORRECTIONS = ("gain", "input_gain", "nudge", "shift")
LARGEST_STRETCH = 4.0
"""Of a stretch that is a logarithm: a factor of 55 either way."""
ACTIVATION_FIELDS = ("scale", "zero_point", "stretch", "unit")
WEIGHT_FIELDS = ("scale", "peak", "stretch", "unit")

STRETCH_SPEED = 3.0
"""A stretch of `s` moves an end of an activation's range outwards by `u + u**2` times its size, for `u = 3 * |s|`."""
STIFFEST = 30.0
"""Under SGD an end starts to move at most this many times as fast as a bias would. A large range would diverge."""
IGNORED_GROWTH, IGNORED_SHRINKING = 1.25, 4.0
"""Estimated changes within these factors leave a range as calibration chose it."""
MARGIN, OUTPUT_MARGIN = 1.5, 4.0
"""Trained weights line up with their inputs, and give more than their norm suggests. A hidden layer learns round
some clipping, and an output cannot."""


def is_entry(node: object) -> bool:
    """Whether a node of a pytree is one of these entries, or the recipe beside them."""
    if not isinstance(node, dict) or "unit" not in node:
        return False
    return LEARNED in node or is_correction(node) or any(str(key).startswith("version=") for key in node)


def joined(arrays: Sequence[Array]) -> Array:
    return jnp.concatenate([jnp.ravel(x) for x in arrays]) if arrays else jnp.zeros(0, np.float32)


def is_correction(entry: Entry) -> bool:
    return any(name in entry for name in CORRECTIONS)


def _entry(**values: Array) -> dict[str, Array]:
    return {
        name: namespace(value).asarray(value, np.float32) for name, value in {**values, "unit": 1}.items()
    }


def read(entry: Entry, name: str) -> Array:
    unit = lax.stop_gradient(entry["unit"])
    # Stacked entries have one unit for the two stretches of each range.
    unit = unit[:, None] if np.ndim(unit) == 1 and np.ndim(entry[name]) == 2 else unit
    value = jnp.nan_to_num(entry[name] / unit)
    return value if name == LEARNED else lax.stop_gradient(value)


def _factor(entry: Entry) -> Array:
    """What a stretch that is a logarithm stands for."""
    return jnp.exp(jnp.clip(read(entry, LEARNED), -LARGEST_STRETCH, LARGEST_STRETCH))


def extent(scale: Array, zero_point: Array, dtype: np.dtype) -> Array:
    """The largest magnitude that a format holds."""
    info = np.iinfo(dtype)
    return float(scale) * (
        info.max if dtype == np.int16 else max(info.max - zero_point, zero_point - info.min)
    )


def format_covering(low: Array, high: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """The scale and zero point whose integers span `low..high` and zero. int16 is symmetric."""
    xp = namespace(low, high)
    info = np.iinfo(dtype)
    low, high = xp.minimum(low, 0), xp.maximum(high, 0)
    if dtype == np.int16:
        scale = xp.clip(xp.maximum(-low, high) / info.max, LOWEST_SCALE, HIGHEST_SCALE)
        return scale, xp.zeros_like(scale)
    scale = xp.clip((high - low) / (info.max - info.min), LOWEST_SCALE, HIGHEST_SCALE)
    zero_point = xp.clip(info.min - low / scale, info.min, info.max)
    rounded = xp.round(zero_point)
    return scale, rounded if xp is np else lax.stop_gradient(rounded) + (
        zero_point - lax.stop_gradient(zero_point)
    )


def formats_covering(low: Array, high: Array, dtypes: Sequence[np.dtype]) -> tuple[Array, Array]:
    """`format_covering` for vectors, with a type for each element."""
    high = jnp.where((low >= 0) & (high <= 0), 1, high)
    scale, zero_point = low, low
    for dtype in dict.fromkeys(dtypes):
        chosen = np.array([other == dtype for other in dtypes])
        its_scale, its_zero_point = format_covering(low, high, dtype)
        scale, zero_point = jnp.where(chosen, its_scale, scale), jnp.where(chosen, its_zero_point, zero_point)
    return scale, zero_point


def activation_entry(scale: Array, zero_point: Array) -> dict[str, Array]:
    """The entry that starts at exactly this format. Each end of the range stretches by itself."""
    return _entry(scale=scale, zero_point=zero_point, stretch=np.zeros(2))


def entry_covering(range_: Range, low: Array, high: Array) -> dict[str, Array]:
    """The entry for activations from `low` to `high`."""
    low = low - range_.headroom
    # Activations that were always zero say nothing about their range.
    if low >= 0 >= high:
        low, high = -float(range_.signed), 1.0
    return activation_entry(*format_covering(low, high, range_.dtype))


def _calibrated_ends(entries: Entry, dtypes: Sequence[np.dtype]) -> tuple[Array, Array]:
    """Those of stacked entries. They are valid whatever the entries hold."""
    lowest, highest = (
        np.array([getattr(np.iinfo(dtype), end) for dtype in dtypes]) for end in ("min", "max")
    )
    symmetric = np.array([dtype == np.int16 for dtype in dtypes], bool)
    lowest, highest = np.where(symmetric, -highest, lowest).astype(np.float32), highest.astype(np.float32)
    scale = jnp.clip(jnp.abs(read(entries, "scale")), LOWEST_SCALE, HIGHEST_SCALE)
    zero_point = jnp.where(symmetric, 0, jnp.clip(jnp.round(read(entries, "zero_point")), lowest, highest))
    return scale * (lowest - zero_point), scale * (highest - zero_point)


def stacked_extents(entries: Entry, dtypes: Sequence[np.dtype]) -> Array:
    low, high = _calibrated_ends(entries, dtypes)
    return jnp.maximum(-low, high)


def activation_formats(plan: Plan, entries: Entry, sizes: Sequence[Array] | None) -> tuple[Array, Array]:
    """The scales and zero points of `plan.ranges_by_name`, from their stacked entries.

    `sizes` are the estimates of `growth`: for when the entries were measured, and for now. Version 1 has none,
    and its stretch is the logarithm of a factor for each end.
    """
    dtypes = [range_.dtype for range_ in plan.ranges_by_name]
    low, high = _calibrated_ends(entries, dtypes)
    if sizes is None:
        factor, symmetric = _factor(entries), np.array([dtype == np.int16 for dtype in dtypes], bool)
        return formats_covering(jnp.where(symmetric, 0, low * factor[:, 0]), high * factor[:, 1], dtypes)
    low, high = _following(plan, low, high, *map(lax.stop_gradient, sizes))
    return formats_covering(*_stretched(plan, low, high, read(entries, LEARNED)), dtypes)


def _following(plan: Plan, low: Array, high: Array, before: Array, now: Array) -> tuple[Array, Array]:
    """The ends after a change of size. Nothing is known of the sign of what is new, so both make room."""
    results = {*plan.graph.outputs, *plan.results}
    margins = [
        MARGIN if results.isdisjoint(range_.tensors) else OUTPUT_MARGIN for range_ in plan.ranges_by_name
    ]
    known, size = before > 0, jnp.maximum(-low, high)
    growth = now / jnp.where(known, before, 1)
    added = jnp.where(known, size * jnp.maximum(growth / IGNORED_GROWTH - 1, 0), now) * np.float32(margins)
    # Where only zeros were seen, the entry is a placeholder until there is something else to hold.
    kept = jnp.where(known, jnp.minimum(growth * IGNORED_SHRINKING, 1), now <= 0)
    return _widened(plan, low * kept, high * kept, added, added)


def _stretched(plan: Plan, low: Array, high: Array, stretch: Array) -> tuple[Array, Array]:
    """The ends after what training has learned.

    A stretch only widens. While outputs are still wrong, clipping them would lower the loss, and what is clipped
    stops learning. Its magnitude counts, so that a step past zero does not leave it without a gradient.
    """
    size = jnp.minimum(jnp.maximum(-low, high), 1e10)[:, None]
    stretch = STRETCH_SPEED * jnp.clip(stretch, -1e3, 1e3)
    amount = jnp.where(stretch < 0, -stretch, stretch)
    # Only the gradient is scaled, so that SGD moves the end of a large range no faster than that of a small one.
    held = lax.stop_gradient(amount)
    amount = held + (amount - held) / (1 + (STRETCH_SPEED * size) ** 2 / STIFFEST)
    outwards = size * (amount + amount**2)
    return _widened(plan, low, high, outwards[:, 0], outwards[:, 1])


def _widened(plan: Plan, low: Array, high: Array, below: Array, above: Array) -> tuple[Array, Array]:
    signed = np.array([range_.signed for range_ in plan.ranges_by_name], bool)
    ceiling = np.array([range_.ceiling for range_ in plan.ranges_by_name], np.float32)
    below, above = jnp.minimum(below, ceiling + low), jnp.minimum(above, ceiling - high)
    return jnp.where(signed & (below >= 0), low - below, low), jnp.where(above >= 0, high + above, high)


def peak(weights: Weights, values: Array) -> Array:
    """The largest magnitude under each scale, and never zero."""
    xp = namespace(values)
    others = tuple(axis for axis in range(values.ndim) if axis != weights.axis)
    return xp.maximum(xp.abs(values).max(axis=others), 2.0**-100)


def weight_entry(weights: Weights, values: Array, scale: Array | None = None) -> dict[str, Array]:
    """The entry that gives `values` this scale, or the one that clips none of them."""
    largest = peak(weights, values)
    scale = largest / weights.max_magnitude if scale is None else scale
    return _entry(scale=scale, peak=largest, stretch=np.zeros(largest.shape))


def weight_scale(entry: Entry, largest: Array, learned: Array) -> Array:
    """The scale follows the largest weight, so that it stays right when BatchNorm's factor moves."""
    steps_to_peak = jnp.clip(
        jnp.nan_to_num(jnp.abs(read(entry, "peak") / read(entry, "scale"))), 2.0**-100, 2.0**20
    )
    return largest / steps_to_peak * jnp.where(learned, _factor(entry), 1)


def least_error_scale(weights: Weights, values: np.ndarray) -> np.ndarray:
    """The scale, for each channel, that rounds and clips `values` with the least squared error."""
    widest = peak(weights, values) / weights.max_magnitude
    rows = (
        values.reshape(1, -1)
        if weights.axis is None
        else np.moveaxis(values, weights.axis, 0).reshape(widest.size, -1)
    )
    steps = rows / widest.reshape(-1, 1)
    low, high = (level - weights.zero_point for level in weights.levels)
    factors = np.linspace(1, 0.1, 46, dtype=np.float32)
    errors = [np.square(np.clip(np.round(steps / f), low, high) * f - steps).sum(axis=1) for f in factors]
    return widest * factors[np.argmin(errors, axis=0)].reshape(widest.shape)


def with_corrections(entry: Entry | None, **corrections: Array) -> dict[str, Array]:
    """A fresh entry, or none, with more corrections."""
    return {**(entry or {}), **_entry(**corrections)}


def corrected(entry: Entry, weights: Weights | None, values: Array) -> Array:
    """A constant as it is rounded. Run it `in_float64`.

    Equalisation leaves a `gain` for each output channel and an `input_gain` for each input channel. Adaptive
    rounding leaves a `nudge` for each weight, as a share of the peak. Bias correction leaves a `shift`.
    """
    for name in ("gain", "input_gain"):
        if name in entry:
            values = values * read(entry, name)
    if weights is not None and "nudge" in entry:
        largest = peak(weights, lax.stop_gradient(values))
        values = values + read(entry, "nudge") * along(largest, weights.axis or 0, values.ndim)
    return values + read(entry, "shift") if "shift" in entry else values
