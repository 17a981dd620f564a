"""What adaptive rounding minimises: a layer's squared error on inputs that it has not seen.

The error on the calibration data is a quadratic in the weights, but its minimum fits that data's accidents. The
number of rows does not tell how badly, since deep in a network all positions of an image say much the same. So
the quadratic is damped by as much as does best on samples that are held out.

Arrays are (group, term, output channel), and inputs are (group, position, term), sample after sample.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

DAMPINGS = 4.0 ** np.arange(-5, 3)
"""The candidates, as multiples of a term's energy."""
HELD_OUT = 1 / 4
JUDGED_CHANNELS, FEWEST_JUDGED_ROWS, JUDGING_WORK = 96, 512, 1 << 28
"""A wide layer judges a damping by a part of its channels and of the rows that are held out."""
ROUNDING_PER_TERM = 4e-6
"""A damping must outweigh what float32 loses of the Hessian, or that may not be positive definite."""


@dataclasses.dataclass(frozen=True)
class Objective:
    """Weights that differ from `ideal` by `e` cost `e' hessian e`."""

    hessian: np.ndarray
    ideal: np.ndarray
    unseen: np.ndarray
    """The damping on the Hessian's diagonal, as (group, term, 1). It stands for inputs unlike those that were seen."""


def objective(inputs: np.ndarray, errors: np.ndarray, weights: np.ndarray) -> Objective:
    """For a layer whose `weights`, on these `inputs`, fall short of the wanted outputs by `errors`."""
    size = np.maximum(np.abs(inputs).max(axis=(1, 2), keepdims=True), 1e-30)  # Squares must not overflow.
    inputs, errors = inputs / size, errors / size
    held = int(inputs.shape[1] * HELD_OUT)
    parts = [(inputs[:, rows], errors[:, rows]) for rows in (slice(held), slice(held, None))]
    hessians, slopes = [x.mT @ x for x, _ in parts], [x.mT @ error for x, error in parts]
    hessian = hessians[0] + hessians[1]
    energy = np.diagonal(hessian, axis1=1, axis2=2)
    # A term that was quiet in these samples may not be in others.
    energy = (energy + np.maximum(energy.mean(axis=1, keepdims=True), 1e-6)) / 2
    for_ideal, for_rounding = _dampings(hessians[1], slopes[1], energy, *parts[0])
    change = np.linalg.solve(_damped(hessian, for_ideal * energy), slopes[0] + slopes[1])
    unseen = for_rounding * energy
    return Objective(_damped(hessian, unseen), weights + change, unseen[:, :, None])


def _damped(hessian: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
    damped, terms = hessian.copy(), np.arange(hessian.shape[1])
    damped[:, terms, terms] += diagonal
    return damped


def _dampings(
    hessian: np.ndarray, slope: np.ndarray, energy: np.ndarray, inputs: np.ndarray, errors: np.ndarray
) -> tuple[float, float]:
    """The best for the held-out `inputs`: to make up for `errors`, and to pass rounding errors on."""
    groups, rows, terms = inputs.shape
    candidates = DAMPINGS[ROUNDING_PER_TERM * terms <= DAMPINGS].tolist()
    if not rows:
        return candidates[-1], candidates[-1]
    step = -(-rows // max(JUDGING_WORK // (groups * terms**2), FEWEST_JUDGED_ROWS))
    channels = slice(None, None, -(-slope.shape[2] // JUDGED_CHANNELS))
    inputs, errors = inputs[:, ::step], errors[:, ::step, channels]
    sides = np.concatenate([inputs.mT, slope[..., channels]], axis=2)

    @functools.cache
    def costs(index: int) -> tuple[float, float]:
        factor = np.linalg.cholesky(_damped(hessian, candidates[index] * energy))
        whitened, change = np.split(_solve_lower(factor, sides), [inputs.shape[1]], axis=2)
        # A term's rounding error multiplies the part of its input that the other terms cannot predict.
        unpredicted = whitened * np.diagonal(factor, axis1=1, axis2=2)[:, :, None]
        return float(np.square(whitened.mT @ change - errors).sum()), float(np.square(unpredicted).sum())

    for_ideal = _downhill(lambda index: costs(index)[0], len(candidates))
    return candidates[for_ideal], candidates[_downhill(lambda index: costs(index)[1], len(candidates))]


def _downhill(cost: Callable[[int], float], count: int) -> int:
    """The index of a local minimum, found from the middle."""
    index = count // 2
    for step in (1, -1):
        while 0 <= index + step < count and cost(index + step) < cost(index):
            index += step
    return index


def _solve_lower(factor: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """`np.linalg.solve` for stacks of lower triangular matrices, in products that BLAS does quickly."""
    half = factor.shape[1] // 2
    if half < 32:
        return np.linalg.inv(factor) @ sides
    top = _solve_lower(factor[:, :half, :half], sides[:, :half])
    bottom = _solve_lower(factor[:, half:, half:], sides[:, half:] - factor[:, half:, :half] @ top)
    return np.concatenate([top, bottom], axis=1)
