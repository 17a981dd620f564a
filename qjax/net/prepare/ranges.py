"""The entries of `params["ranges"]`, and the scales that they stand for.

An entry holds what calibration found, which does not train, and a `stretch`, which does. A stretch is relative,
so a step of an optimizer means the same whatever the range's size. Every number is stored times `unit`, which has
no gradient: weight decay shrinks the two alike, and leaves the range as it was.

The entry of a weight or a bias may also hold corrections to that constant; see `corrected`.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ...core.portable import stop_gradient, without_last_bits
from ...core.qarray import along
from ...fixedpoint.scales import namespace
from ...typing import Array
from ..plan.plan import HIGHEST_SCALE, LOWEST_SCALE, Plan, Range, Tie, Weights

Entry = Mapping[str, Array]
Entries = Mapping[str, Entry]
"""By the name of the range, the weights or the bias."""

LEARNED = "stretch"
CORRECTIONS = ("gain", "input_gain", "nudge", "shift")
LARGEST_STRETCH = 4.0
"""Of a stretch that is a logarithm: a factor of 55 either way."""
LOWEST_PEAK = 2.0**-100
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


def stack(entries: Sequence[Entry], fields: Sequence[str]) -> dict[str, Array]:
    """These fields of many entries, as one entry with a first axis."""
    vectors = {name: _stacked([entry[name] for entry in entries]).astype(np.float32) for name in fields}
    return {name: x.reshape(-1, 2) if name == LEARNED else x.ravel() for name, x in vectors.items()}


def _stacked(arrays: Sequence[Array]) -> Array:
    return namespace(*arrays).stack(arrays) if arrays else np.zeros(0)


def finite(values: Array) -> Array:
    """With zeros for infinite masks and padding, which saturate and must not decide a range."""
    xp = namespace(values)
    return xp.where(xp.isfinite(values), values, 0)


def is_correction(entry: Entry) -> bool:
    """Whether an entry changes its constant before that is rounded."""
    return any(name in entry for name in CORRECTIONS)


def _entry(**values: Array | float) -> dict[str, Array]:
    return {
        name: namespace(value).asarray(value, np.float32) for name, value in {**values, "unit": 1}.items()
    }


def read(entry: Entry, name: str) -> Array:
    """The number that a field stands for. Only a stretch has a gradient."""
    unit = stop_gradient(entry["unit"])
    # Stacked entries have one unit for the two stretches of each range.
    unit = unit[:, None] if np.ndim(unit) == 1 and np.ndim(entry[name]) == 2 else unit
    value = namespace(entry[name], unit).nan_to_num(entry[name] / unit)
    return value if name == LEARNED else stop_gradient(value)


def _factor(entry: Entry) -> Array:
    """What a stretch that is a logarithm stands for."""
    stretch = read(entry, LEARNED)
    return namespace(stretch).exp(stretch.clip(-LARGEST_STRETCH, LARGEST_STRETCH))


def _limits(dtypes: Sequence[np.dtype]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The lowest and highest integer that a range of each type spans, and whether it is symmetric."""
    symmetric = np.array([dtype == np.int16 for dtype in dtypes], bool)
    lowest = np.array([np.iinfo(dtype).min for dtype in dtypes], np.float32)
    highest = np.array([np.iinfo(dtype).max for dtype in dtypes], np.float32)
    return np.where(symmetric, -highest, lowest), highest, symmetric


def extent(scale: Array | float, zero_point: Array | int, dtype: np.dtype) -> float:
    """The largest magnitude that a format holds."""
    info = np.iinfo(dtype)
    steps = info.max if dtype == np.int16 else max(info.max - zero_point, zero_point - info.min)
    return float(float(scale) * steps)


def formats_covering(low: Array, high: Array, dtypes: Sequence[np.dtype]) -> tuple[Array, Array]:
    """The scales and zero points whose integers span `low..high` and zero, with a type for each element."""
    xp, (lowest, highest, symmetric) = namespace(low, high), _limits(dtypes)
    high = xp.where((low >= 0) & (high <= 0), 1, high)
    low, high = xp.minimum(low, 0), xp.maximum(high, 0)
    # XLA would turn a division by a constant into this product, and NumPy would not.
    per_step = 1 / np.where(symmetric, highest, highest - lowest).astype(high.dtype)

    def scale_of(low: Array, high: Array) -> Array:
        width = xp.where(symmetric, xp.maximum(-low, high), high - low)
        return xp.clip(width * per_step, LOWEST_SCALE, HIGHEST_SCALE)

    # Ends of equal size put the zero point halfway between two integers.
    near_low, near_high = without_last_bits(low, 20), without_last_bits(high, 20)
    zero_point = xp.clip(lowest - near_low / scale_of(near_low, near_high), lowest, highest)
    zero_point = stop_gradient(xp.round(zero_point)) + (zero_point - stop_gradient(zero_point))
    return scale_of(low, high), xp.where(symmetric, 0, zero_point)


def activation_entry(scale: float, zero_point: float) -> dict[str, Array]:
    """The entry that starts at exactly this format. Each end of the range stretches by itself."""
    return _entry(scale=scale, zero_point=zero_point, stretch=np.zeros(2))


def entry_covering(range_: Range, low: float, high: float) -> dict[str, Array]:
    """The entry for activations from `low` to `high`."""
    info, low, high = np.iinfo(range_.dtype), min(float(low) - range_.headroom, 0), max(float(high), 0)
    # Activations that were always zero say nothing about their range.
    if low == high:
        low, high = -float(range_.signed), 1.0
    if range_.dtype == np.int16:
        return activation_entry(np.clip(max(-low, high) / info.max, LOWEST_SCALE, HIGHEST_SCALE), 0)
    scale = np.clip((high - low) / (info.max - info.min), LOWEST_SCALE, HIGHEST_SCALE)
    return activation_entry(scale, np.round(np.clip(info.min - low / scale, info.min, info.max)))


def activation_grid(range_: Range, entries: Entries) -> np.ndarray:
    """The step of a freshly calibrated range, and its two ends in steps."""
    scale, zero_point = range_.fixed or (entries[range_.name]["scale"], entries[range_.name]["zero_point"])
    limits = np.iinfo(range_.dtype)
    return np.array([scale, limits.min - float(zero_point), limits.max - float(zero_point)], np.float32)


def _calibrated_ends(entries: Entry, dtypes: Sequence[np.dtype]) -> tuple[Array, Array]:
    """Those of stacked entries. They are valid whatever the entries hold."""
    xp, (lowest, highest, symmetric) = namespace(*entries.values()), _limits(dtypes)
    scale = xp.clip(xp.abs(read(entries, "scale")), LOWEST_SCALE, HIGHEST_SCALE)
    zero_point = xp.where(symmetric, 0, xp.clip(xp.round(read(entries, "zero_point")), lowest, highest))
    return scale * (lowest - zero_point), scale * (highest - zero_point)


def stacked_extents(entries: Entry, dtypes: Sequence[np.dtype]) -> Array:
    """The largest magnitude that each range held when it was calibrated."""
    low, high = _calibrated_ends(entries, dtypes)
    return namespace(low).maximum(-low, high)


def activation_formats(plan: Plan, entries: Entry, sizes: Sequence[Array] | None) -> tuple[Array, Array]:
    """The scales and zero points of `plan.ranges_by_name`, from their stacked entries.

    `sizes` are the estimates of `growth`: for when the entries were measured, and for now. Version 1 has none,
    and its stretch is the logarithm of a factor for each end.
    """
    dtypes = [range_.dtype for range_ in plan.ranges_by_name]
    low, high = _calibrated_ends(entries, dtypes)
    if sizes is None:
        factor, (_, _, symmetric) = _factor(entries), _limits(dtypes)
        low = namespace(low).where(symmetric, 0, low * factor[:, 0])
        return formats_covering(low, high * factor[:, 1], dtypes)
    low, high = _following(plan, low, high, *map(stop_gradient, sizes))
    return formats_covering(*_tied(plan, *_stretched(plan, low, high, read(entries, LEARNED))), dtypes)


def _tied(plan: Plan, low: Array, high: Array) -> tuple[Array, Array]:
    """The ends of all ranges, with those that have a tie worked out from the others. Those have no gradient."""
    if not any(range_.tie for range_ in plan.ranges_by_name):
        return low, high
    xp, numbers = namespace(low), {range_: number for number, range_ in enumerate(plan.ranges_by_name)}
    ties = [range_.tie or Tie(0, 0) for range_ in numbers]
    sources = np.array(
        [0 if tie.source is None else numbers[plan.ranges[tie.source]] for tie in ties], np.int32
    )
    lows, highs, degrees = np.array([(tie.low, tie.high, tie.degree) for tie in ties], np.float32).T
    factors = xp.maximum(stop_gradient(xp.maximum(-low, high))[sources], LOWEST_SCALE) ** degrees
    is_tied = np.array([range_.tie is not None for range_ in numbers])
    return xp.where(is_tied, lows * factors, low), xp.where(is_tied, highs * factors, high)


def tied_entries(plan: Plan, entries: Entries) -> dict[str, Entry]:
    """Fresh entries for the ranges that have a tie, given those of the others."""
    found: dict[str, Entry] = {}
    for range_ in plan.learned_ranges:
        if (tie := range_.tie) is not None:
            factor = 1.0
            if tie.source is not None:
                entry = entries[plan.ranges[tie.source].name]
                factor = extent(entry["scale"], entry["zero_point"], tie.source.dtype) ** tie.degree
            found[range_.name] = entry_covering(range_, tie.low * factor, tie.high * factor)
    return found


def _following(plan: Plan, low: Array, high: Array, before: Array, now: Array) -> tuple[Array, Array]:
    """The ends after a change of size. Nothing is known of the sign of what is new, so both make room."""
    xp = namespace(low)
    results = {*plan.graph.outputs, *plan.results}
    margins = [
        MARGIN if results.isdisjoint(range_.tensors) else OUTPUT_MARGIN for range_ in plan.ranges_by_name
    ]
    known, size = before > 0, xp.maximum(-low, high)
    growth = now / xp.where(known, before, 1)
    added = xp.where(known, size * xp.maximum(growth / IGNORED_GROWTH - 1, 0), now) * np.array(
        margins, np.float32
    )
    # Where only zeros were seen, the entry is a placeholder until there is something else to hold.
    kept = xp.where(known, xp.minimum(growth * IGNORED_SHRINKING, 1), now <= 0)
    return _widened(plan, low * kept, high * kept, added, added)


def _stretched(plan: Plan, low: Array, high: Array, stretch: Array) -> tuple[Array, Array]:
    """The ends after what training has learned.

    A stretch only widens. While outputs are still wrong, clipping them would lower the loss, and what is clipped
    stops learning. Its magnitude counts, so that a step past zero does not leave it without a gradient.
    """
    xp = namespace(low)
    size = xp.minimum(xp.maximum(-low, high), 1e10)[:, None]
    stretch = STRETCH_SPEED * xp.clip(stretch, -1e3, 1e3)
    amount = xp.where(stretch < 0, -stretch, stretch)
    # Only the gradient is scaled, so that SGD moves the end of a large range no faster than that of a small one.
    held = stop_gradient(amount)
    amount = held + (amount - held) / (1 + (STRETCH_SPEED * size) ** 2 / STIFFEST)
    outwards = size * (amount + amount**2)
    return _widened(plan, low, high, outwards[:, 0], outwards[:, 1])


def _widened(plan: Plan, low: Array, high: Array, below: Array, above: Array) -> tuple[Array, Array]:
    """The ends moved outwards by these amounts, as far as values can lie there."""
    xp = namespace(low)
    signed = np.array([range_.signed for range_ in plan.ranges_by_name], bool)
    ceiling = np.array([range_.ceiling for range_ in plan.ranges_by_name], np.float32)
    below, above = xp.minimum(below, ceiling + low), xp.minimum(above, ceiling - high)
    return xp.where(signed & (below >= 0), low - below, low), xp.where(above >= 0, high + above, high)


def peak(weights: Weights, values: Array) -> Array:
    """The largest magnitude under each scale, and never zero."""
    xp = namespace(values)
    others = tuple(axis for axis in range(values.ndim) if axis != weights.axis)
    return xp.maximum(xp.abs(values).max(axis=others), LOWEST_PEAK)


def weight_entry(weights: Weights, values: Array, scale: Array | None = None) -> dict[str, Array]:
    """The entry that gives `values` this scale, or the one that clips none of them."""
    largest = peak(weights, values)
    scale = largest / weights.max_magnitude if scale is None else scale
    return _entry(scale=scale, peak=largest, stretch=np.zeros(largest.shape))


def weight_scale(entry: Entry, largest: Array, learned: np.ndarray) -> Array:
    """The scale follows the largest weight, so that it stays right when BatchNorm's factor moves."""
    xp = namespace(largest, *entry.values())
    steps_to_peak = xp.clip(
        xp.nan_to_num(xp.abs(read(entry, "peak") / read(entry, "scale"))), 2.0**-100, 2.0**20
    )
    scale = xp.maximum(largest, LOWEST_PEAK) / steps_to_peak
    return scale * xp.where(learned, _factor(entry), 1) if learned.any() else scale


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
    return np.asarray(widest * factors[np.argmin(errors, axis=0)].reshape(widest.shape))


def with_corrections(entry: Entry | None, **corrections: Array) -> dict[str, Array]:
    """A fresh entry, or none, with more corrections."""
    return {**(entry or {}), **_entry(**corrections)}


def keeping_zeros(entry: Entry) -> Entry:
    """A fresh entry, marked as `sparse` if it has a nudge."""
    return with_corrections(entry, sparse=np.ones(())) if "nudge" in entry else entry


def corrected(entry: Entry, weights: Weights | None, values: Array) -> Array:
    """A constant as it is rounded. Run it `in_float64`.

    Equalisation leaves a `gain` for each output channel and an `input_gain` for each input channel. Adaptive
    rounding leaves a `nudge` for each weight, as a share of the peak. Bias correction leaves a `shift`.
    In a `sparse` entry, zeros take no nudge, since an optimizer's noise may have changed it.
    """
    for name in ("gain", "input_gain"):
        if name in entry:
            values = values * read(entry, name)
    if weights is not None and "nudge" in entry:
        largest = peak(weights, stop_gradient(values))
        nudge = read(entry, "nudge") * along(largest, weights.axis or 0, values.ndim)
        values = values + (
            namespace(values, nudge).where(values == 0, 0, nudge) if "sparse" in entry else nudge
        )
    return values + read(entry, "shift") if "shift" in entry else values
