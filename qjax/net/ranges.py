"""The entries of `params["ranges"]`, and the scales that they stand for.

An entry holds what calibration found, which does not train, and a `stretch`, which does: the logarithm of
the factor by which the range has grown since. A step of any optimizer is then a relative change, whatever
the range's size. Every number is stored times `unit`, which has no gradient: weight decay shrinks the two
alike, and leaves the range as it was.

The entry of a weight or a bias may also hold corrections to that constant; see `corrected`.
"""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..fixedpoint.scales import Array, namespace
from ..qarray import along
from .plan import HIGHEST_SCALE, LOWEST_SCALE, Range, Weights

Entry = Mapping[str, Array]

LEARNED = "stretch"
CORRECTIONS = ("gain", "input_gain", "nudge", "shift")
LARGEST_STRETCH = 4.0
"""A factor of 55 either way. With more, the floors of scales could grow from layer to layer."""
ACTIVATION_FIELDS = ("scale", "zero_point", "stretch", "unit")
WEIGHT_FIELDS = ("scale", "peak", "stretch", "unit")


def is_entry(node: object) -> bool:
    """Whether a node of a pytree is one of these entries."""
    return isinstance(node, dict) and "unit" in node and (LEARNED in node or is_correction(node))


def is_correction(entry: Entry) -> bool:
    return any(name in entry for name in CORRECTIONS)


def _entry(**values: Array) -> dict[str, Array]:
    return {
        name: namespace(value).asarray(value, np.float32) for name, value in {**values, "unit": 1}.items()
    }


def _read(entry: Entry, name: str) -> Array:
    value = jnp.nan_to_num(entry[name] / lax.stop_gradient(entry["unit"]))
    return (
        jnp.clip(value, -LARGEST_STRETCH, LARGEST_STRETCH) if name == "stretch" else lax.stop_gradient(value)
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
    xp = namespace(low, high)
    low = low - range_.headroom
    # Activations that were always zero say nothing about their range.
    high = xp.where((low >= 0) & (high <= 0), 1.0, high)
    return activation_entry(*format_covering(low, high, range_.dtype))


def activation_format(entry: Entry, dtype: np.dtype) -> tuple[Array, Array]:
    """The scale and zero point of an entry. They are valid whatever it holds."""
    info = np.iinfo(dtype)
    scale = jnp.clip(jnp.abs(_read(entry, "scale")), LOWEST_SCALE, HIGHEST_SCALE)
    growth = jnp.exp(_read(entry, "stretch"))
    if dtype == np.int16:
        return format_covering(0.0, scale * info.max * growth[1], dtype)
    zero_point = jnp.clip(jnp.round(_read(entry, "zero_point")), info.min, info.max)
    low, high = scale * (info.min - zero_point) * growth[0], scale * (info.max - zero_point) * growth[1]
    return format_covering(low, high, dtype)


def peak(weights: Weights, values: Array) -> Array:
    """The largest magnitude under each scale, and never zero."""
    xp = namespace(values)
    others = tuple(axis for axis in range(values.ndim) if axis != weights.axis)
    return xp.maximum(xp.abs(values).max(axis=others), 2.0**-100)


def weight_entry(weights: Weights, values: Array, scale: Array | None = None) -> dict[str, Array]:
    """The entry that gives `values` this scale, or the one that clips none of them."""
    largest = peak(weights, values)
    scale = largest / weights.reach if scale is None else scale
    return _entry(scale=scale, peak=largest, stretch=np.zeros(largest.shape))


def weight_scale(entry: Entry, largest: Array) -> Array:
    """The scale follows the largest weight, so that it stays right when BatchNorm's factor moves."""
    steps_to_peak = jnp.clip(
        jnp.nan_to_num(jnp.abs(_read(entry, "peak") / _read(entry, "scale"))), 2.0**-100, 2.0**20
    )
    return largest / steps_to_peak * jnp.exp(_read(entry, "stretch"))


def least_error_scale(weights: Weights, values: np.ndarray) -> np.ndarray:
    """The scale, for each channel, that rounds and clips `values` with the least squared error."""
    widest = peak(weights, values) / weights.reach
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
            values = values * _read(entry, name)
    if weights is not None and "nudge" in entry:
        values = values + _read(entry, "nudge") * along(peak(weights, values), weights.axis or 0, values.ndim)
    return values + _read(entry, "shift") if "shift" in entry else values
