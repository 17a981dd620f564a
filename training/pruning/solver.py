"""The sparse weights that best keep a layer's outputs.

The objective is that of adaptive rounding, and of Optimal Brain Compression and SparseGPT: a quadratic in the
weights. It is solved by the alternating direction method of multipliers (Boza, 2024), which takes only products of
matrices. Weights go a few at a time, so that each choice sees how the others made up for the last.

Arrays are (group, term, output channel), and inputs are (group, position, term).
"""

from collections.abc import Callable

import numpy as np

from ..calibration.objective import objective
from ..calibration.rounding import BLOCK

Select = Callable[[np.ndarray, int], np.ndarray]
"""From a score for each weight, and the number to remove, to which weights are kept."""

CHOOSING_STEPS, REFINING_STEPS = 20, 20
PENALTY = 1.0
"""On the gap between the dense and the sparse weights, where the Hessian's diagonal is 1."""


def pruned(
    weights: np.ndarray, float_inputs: np.ndarray, inputs: np.ndarray, select: Select, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The new weights, and which are kept. On `inputs` they give nearly what `weights` do on `float_inputs`."""
    terms = weights.shape[1]
    parts = [slice(block[0], block[-1] + 1) for block in np.array_split(np.arange(terms), -(-terms // BLOCK))]
    ideal, sizes, inverses = np.empty_like(weights), np.empty_like(weights[..., :1]), []
    energy = np.zeros_like(weights[:, :1])
    for part in parts:
        errors = (float_inputs[..., part] - inputs[..., part]) @ weights[:, part]
        goal = objective(inputs[..., part], errors, weights[:, part])
        size = sizes[:, part] = np.sqrt(np.diagonal(goal.hessian, axis1=1, axis2=2))[..., None]
        hessian, ideal[:, part] = goal.hessian / size / size.mT, goal.ideal * size
        energy += np.sum(ideal[:, part] * (hessian @ ideal[:, part]), axis=1, keepdims=True)
        inverses.append(PENALTY * np.linalg.inv(hessian + PENALTY * np.eye(size.shape[1], dtype=np.float32)))
    # The next layer may amplify a quiet channel, so each channel's error counts relative to its own outputs.
    relative = 1 / np.sqrt(np.maximum(energy, 1e-30))
    dense, gap = ideal.copy(), np.zeros_like(ideal)
    for step in range(1, CHOOSING_STEPS + REFINING_STEPS + 1):
        wanted = dense + gap
        if step <= CHOOSING_STEPS:
            kept = select(np.abs(wanted) * relative, int(count * (1 - (1 - step / CHOOSING_STEPS) ** 3)))
        sparse = wanted * kept
        gap = wanted - sparse
        for part, inverse in zip(parts, inverses, strict=True):
            dense[:, part] = ideal[:, part] + inverse @ (sparse[:, part] - gap[:, part] - ideal[:, part])
    return sparse / sizes, kept


def thinned(weights: np.ndarray, inputs: np.ndarray, select: Select, count: int) -> np.ndarray:
    """Which weights are kept, if those cannot change to make up for the others."""
    energy = np.square(inputs, dtype=np.float64).mean(axis=1)[..., None]
    products = np.square(weights) * (energy + energy.mean(axis=1, keepdims=True) / 100 + 1e-30)
    return select(np.sqrt(products / np.maximum(products.sum(axis=1, keepdims=True), 1e-300)), count)
