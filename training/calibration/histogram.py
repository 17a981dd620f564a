"""The distribution of a stream of activations, and the ranges that each method takes from it."""

from collections.abc import Callable

import numpy as np

Span = tuple[float, float]

BINS = 1 << 16
PERCENTILE = 99.99
FACTORS = np.geomspace(1, 2.0**-8, 97)
"""How far the searches shrink each end of a range."""


class Histogram:
    """Counts of finite values by the top 16 bits of their float32.

    Such bins are under 1% wide at every magnitude, so an outlier costs no resolution, no bin ever moves,
    and the result does not depend on how the data is ordered or batched.
    """

    def __init__(self) -> None:
        self.low, self.high = np.inf, -np.inf
        self._bins, self._counts = np.zeros(0, np.int64), np.zeros(0, np.int64)

    def add(self, values: np.ndarray) -> None:
        """`values` must be finite."""
        if not values.size:
            return
        values = np.ascontiguousarray(values, np.float32).reshape(-1)
        self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
        counts = np.bincount(values.view(np.uint32) >> 16, minlength=BINS)
        counts[self._bins] += self._counts
        self._bins = np.flatnonzero(counts != 0)  # NumPy searches booleans several times as fast.
        self._counts = counts[self._bins]

    @property
    def span(self) -> Span:
        """The least range that holds every value, and zero."""
        return min(self.low, 0.0), max(self.high, 0.0)

    @property
    def _centres(self) -> np.ndarray:
        return ((self._bins << 16) | 0x8000).astype(np.uint32).view(np.float32).astype(np.float64)

    def keep_within(self, low: float, high: float) -> None:
        """Forgets the values outside, unless those are all."""
        kept = (self._centres >= low) & (self._centres <= high)
        if kept.any():
            self._bins, self._counts = self._bins[kept], self._counts[kept]
            edges = self._centres[:, None] * [1 - 2.0**-8, 1 + 2.0**-8]
            self.low, self.high = max(self.low, edges.min()), min(self.high, edges.max())

    def nonzero(self) -> tuple[np.ndarray, np.ndarray]:
        """The bins' centres in order, and their counts. Zero is left out, since every format holds it."""
        kept = self._bins % (BINS // 2) != 0
        centres = self._centres[kept]
        order = np.argsort(centres)
        return np.clip(centres[order], self.low, self.high), self._counts[kept][order]


def _min_max(histogram: Histogram, steps: int, symmetric: bool) -> Span:
    return histogram.span


def _percentile(histogram: Histogram, steps: int, symmetric: bool) -> Span:
    values, counts = histogram.nonzero()
    tail = counts.sum() * (1 - PERCENTILE / 100)
    first, last = (np.searchsorted(np.cumsum(c), tail, side="right") for c in (counts, counts[::-1]))
    low, high = histogram.span
    return min(values[first], 0.0) if first else low, max(values[-1 - last], 0.0) if last else high


def _least_squares(histogram: Histogram, steps: int, symmetric: bool) -> Span:
    values, counts = histogram.nonzero()

    def error(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        # The larger of the errors of clipping and of rounding, with few temporary arrays.
        errors = np.maximum(values, low[:, None])
        np.minimum(errors, high[:, None], out=errors)
        errors -= values
        errors *= errors
        rounding = np.minimum(np.square((high - low) / steps)[:, None] / 12, np.square(values))
        return np.maximum(errors, rounding, out=errors) @ counts

    return _search(error, histogram.span, symmetric)


def _entropy(histogram: Histogram, steps: int, symmetric: bool) -> Span:
    """The least Kullback-Leibler divergence between the clipped distribution and its quantized form."""
    values, counts = histogram.nonzero()
    cumulative = np.cumsum(counts) / counts.sum()
    levels, parts = min(steps, 255), 8

    def divergence(low: float, high: float) -> float:
        below = np.interp(np.linspace(low, high, levels * parts + 1), values, cumulative, left=0)
        inside = np.diff(below).reshape(levels, parts)
        clipped = inside.copy()
        clipped[0, 0] += below[0]
        clipped[-1, -1] += 1 - below[-1]
        used = clipped > 0
        # Not normalised again: a range that holds little of the data must not look like a perfect fit.
        spread = inside.sum(axis=1, keepdims=True) / np.maximum(used.sum(axis=1, keepdims=True), 1)
        return float(np.sum(clipped * np.log(np.where(used, clipped / np.maximum(spread, 1e-12), 1))))

    return _search(np.vectorize(divergence), histogram.span, symmetric)


def _search(cost: Callable[[np.ndarray, np.ndarray], np.ndarray], span: Span, symmetric: bool) -> Span:
    """Shrinks both ends together, and then each by itself."""

    def best(lows: np.ndarray | float, highs: np.ndarray | float) -> Span:
        lows, highs = np.broadcast_arrays(lows, highs)
        index = np.argmin(cost(lows, highs))
        return float(lows[index]), float(highs[index])

    lowest, highest = span
    if symmetric:
        extent = max(-lowest, highest)
        return best(-extent * FACTORS, extent * FACTORS)
    low, high = best(lowest * FACTORS, highest * FACTORS)
    if lowest < 0 < highest:
        low, high = best(low, highest * FACTORS)
        low, high = best(lowest * FACTORS, high)
    return low, high


METHODS = {"minmax": _min_max, "percentile": _percentile, "mse": _least_squares, "entropy": _entropy}


def choose_span(histogram: Histogram, method: str, dtype: np.dtype) -> Span:
    """The range that `method` gives to activations of an integer type."""
    if len(histogram.nonzero()[0]) < 2:
        return histogram.span
    return METHODS[method](histogram, 2 ** (8 * dtype.itemsize) - 1, dtype == np.int16)
