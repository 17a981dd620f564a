"""Adaptive rounding: the integers that best keep a layer's outputs, rather than its weights.

The objective is AdaRound's (Nagel et al., 2020): the squared error between the float layer on float inputs
and the rounded layer on the inputs that it will really get. That is a quadratic in the integers, so it needs
no relaxation and no gradient steps. Each weight is rounded in turn to make up for those before it, as in GPTQ
(Frantar et al., 2023), and coordinate descent then improves the result.

Arrays are (group, term, output channel), and inputs are (group, position, term), sample after sample.
"""

from collections.abc import Callable

import numpy as np

from .objective import Objective, objective

BLOCK = 5000
"""The most terms that are solved for together."""
BATCH = 64
"""The terms that are rounded between two large products."""
SWEEPS = 2
SCALE_FACTORS = 0.8, 1.45
FEWEST_SCALES, MOST_SCALES, SEARCHED_WEIGHTS = 4, 48, 1 << 22
"""Each channel tries scales between those factors of its own: the fewer, the more weights the layer has."""
INT4_MAGNITUDE = 7
LARGEST_REFIT = 0.2
ON_LARGE_WEIGHTS, ALONG_WEIGHTS = 0.05, 100.0
"""A channel gives its rare large outputs for inputs that look like its weights, and a few samples hold none of
those. So on unseen inputs an error counts more if it is in a large weight, or changes the channel's gain."""


def round_adaptively(
    weights: np.ndarray,
    scale: np.ndarray,
    levels: tuple[int, int],
    float_inputs: np.ndarray,
    inputs: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The integers, and their scale: (group, 1, output channel), or (1, 1, 1) if the layer has one.

    Weights that are zero stay zero.
    """
    terms, kept = weights.shape[1], weights != 0
    if terms <= BLOCK:
        goal = objective(inputs, (float_inputs - inputs) @ weights, weights)
        return _with_best_scale(goal, kept, scale, levels)
    integers = np.empty_like(weights)
    owed = np.zeros((*inputs.shape[:2], weights.shape[2]), np.float32)
    for block in np.array_split(np.arange(terms), -(-terms // BLOCK)):
        part = slice(block[0], block[-1] + 1)
        owed += (float_inputs[..., part] - inputs[..., part]) @ weights[:, part]
        goal = objective(inputs[..., part], owed, weights[:, part])
        integers[:, part] = _descend(goal.hessian, goal.ideal / scale, kept[:, part], levels)
        owed += inputs[..., part] @ (weights[:, part] - integers[:, part] * scale)
    return integers, scale


def _with_best_scale(
    goal: Objective, kept: np.ndarray, scale: np.ndarray, levels: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Rounds at several scales, fits each scale to its integers, and keeps the best for each channel."""
    groups, terms, _ = goal.ideal.shape
    count = int(np.clip(SEARCHED_WEIGHTS // goal.ideal.size, FEWEST_SCALES, MOST_SCALES))
    # The middles of equal parts, so that a few candidates do not lie at the extremes.
    factors = np.geomspace(*SCALE_FACTORS, 2 * count + 1, dtype=np.float32)[1::2, None]
    # With finer steps, clipping pays less, and a smaller change of scale rounds the weights anew.
    factors **= min(1, INT4_MAGNITUDE / levels[1])
    unscaled = (goal.ideal / scale).astype(np.float32)[:, :, None]
    steps = unscaled / factors
    candidates = steps.reshape(groups, terms, -1)
    integers = _descend(goal.hessian, candidates, np.tile(kept, count), levels).reshape(steps.shape)
    weighted = _metric(goal, unscaled)

    def dot(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.sum(x * y, axis=(0, 1, 3) if scale.size == 1 else 1, keepdims=True)

    errors, slopes = steps - integers, weighted(integers)
    refit = np.clip(
        dot(errors, slopes) / np.maximum(dot(integers, slopes), 1e-20), -LARGEST_REFIT, LARGEST_REFIT
    )
    errors -= refit * integers
    best = np.argmin(dot(errors, weighted(errors)) * np.square(factors), axis=2, keepdims=True)
    factor = np.take_along_axis(factors * (1 + refit), best, axis=2)[:, :, 0]
    return np.take_along_axis(integers, best, axis=2)[:, :, 0], scale * factor


def _metric(goal: Objective, weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The product with each channel's own Hessian, for arrays of (group, term, candidate, output channel)."""
    squares, unseen = np.square(weights), goal.unseen[..., None]
    diagonal = ON_LARGE_WEIGHTS * unseen * squares / np.maximum(squares.mean(axis=1, keepdims=True), 1e-12)
    along = unseen * weights / np.sqrt(np.maximum(np.sum(unseen * squares, axis=1, keepdims=True), 1e-20))

    def weighted(x: np.ndarray) -> np.ndarray:
        shared = (goal.hessian @ x.reshape(*x.shape[:2], -1)).reshape(x.shape)
        return shared + diagonal * x + ALONG_WEIGHTS * along * np.sum(along * x, axis=1, keepdims=True)

    return weighted


def _descend(hessian: np.ndarray, steps: np.ndarray, kept: np.ndarray, levels: tuple[int, int]) -> np.ndarray:
    """Integers near `steps` in the Hessian's metric, and zero unless `kept`. The terms that matter most go first."""
    order = np.argsort(np.diagonal(hessian, axis1=1, axis2=2), axis=1)
    group = np.arange(len(order))[:, None]
    hessian = hessian[group[:, :, None], order[:, :, None], order[:, None, :]]
    steps = steps[group, order].astype(np.float32, copy=False)
    kept = kept[group, order]
    integers, errors = np.empty_like(steps), np.zeros_like(steps)
    for influence in (_influence(np.linalg.cholesky(hessian).mT), *[_influence(hessian)] * SWEEPS):
        for end in range(steps.shape[1], 0, -BATCH):
            batch = slice(max(end - BATCH, 0), end)
            inner, own = influence[:, batch, batch], errors[:, batch]
            from_others = steps[:, batch] + influence[:, batch] @ errors - inner @ own
            for row, term in reversed(list(enumerate(range(batch.start, end)))):
                wanted = from_others[:, row] + (inner[:, row, None] @ own)[:, 0]
                nearest = np.rint(wanted) * kept[:, term]
                integers[:, term] = np.minimum(np.maximum(nearest, levels[0]), levels[1])
                errors[:, term] = steps[:, term] - integers[:, term]
    return integers[group, np.argsort(order, axis=1)]


def _influence(matrix: np.ndarray) -> np.ndarray:
    """How far each term should move for an error of one step in each other term."""
    influence = np.ascontiguousarray(matrix / np.diagonal(matrix, axis1=1, axis2=2)[:, :, None], np.float32)
    terms = np.arange(matrix.shape[1])
    influence[:, terms, terms] = 0
    return influence
