"""Adaptive rounding: the integers that best keep a layer's outputs, rather than its weights.

The objective is AdaRound's (Nagel et al., 2020): the squared error between the float layer on float inputs
and the rounded layer on the inputs that it will really get. That is a quadratic in the integers, so it needs
no relaxation and no gradient steps. Each weight is rounded in turn to make up for those before it, as in GPTQ
(Frantar et al., 2023), and coordinate descent then improves the result.

Arrays are (group, term, output channel), and inputs are (group, position, term).
"""

import numpy as np

BLOCK = 1024
"""The most terms that are solved for together."""
SWEEPS = 2
SCALE_FACTORS = np.array([1, 0.94, 1.06, 0.88, 1.12, 0.82, 1.2, 0.75, 1.3], np.float32)
SEARCH_WORK = 1 << 27
"""Layers with more multiplications than this in a sweep keep the scale that they came with."""


def round_adaptively(
    weights: np.ndarray,
    scale: np.ndarray,
    levels: tuple[int, int],
    float_inputs: np.ndarray,
    inputs: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The integers, and their scale: (group, 1, output channel), or (1, 1, 1) if the layer has one."""
    terms = weights.shape[1]
    search = terms <= BLOCK and weights.size * terms <= SEARCH_WORK
    integers = np.empty_like(weights)
    owed = np.zeros((*inputs.shape[:2], weights.shape[2]), np.float32)
    for block in np.array_split(np.arange(terms), -(-terms // BLOCK)):
        part = slice(block[0], block[-1] + 1)
        owed += float_inputs[..., part] @ weights[:, part]
        hessian, ideal = _least_squares(inputs[..., part], owed, weights[:, part])
        integers[:, part], scale = _nearest(
            hessian, ideal, scale, levels, SCALE_FACTORS[: None if search else 1]
        )
        owed -= inputs[..., part] @ (integers[:, part] * scale)
    return integers, scale


def _least_squares(
    inputs: np.ndarray, wanted: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The objective's Hessian and its real minimum. The fewer the data, the more it is held to `weights`."""
    _, positions, terms = inputs.shape
    size = np.maximum(np.abs(inputs).max(axis=(1, 2), keepdims=True), 1e-30)  # Squares must not overflow.
    inputs, wanted = inputs / size, wanted / size
    hessian = (inputs.mT @ inputs).astype(np.float64)
    energy = np.trace(hessian, axis1=1, axis2=2)[:, None, None] / terms
    damping = np.maximum(energy, 1e-6) * (0.005 + 0.1 * terms / positions)
    hessian += damping * np.eye(terms)
    return hessian, np.linalg.solve(hessian, inputs.mT @ wanted + damping * weights)


def _nearest(
    hessian: np.ndarray, ideal: np.ndarray, scale: np.ndarray, levels: tuple[int, int], factors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    groups, terms, channels = ideal.shape
    scales = scale[:, :, None] * factors[:, None]
    steps = (ideal[:, :, None] / scales).reshape(groups, terms, -1).astype(np.float32)
    integers = _descend(hessian, steps, levels)
    errors = steps - integers
    costs = np.sum(errors * (hessian.astype(np.float32) @ errors), axis=1).reshape(groups, 1, -1, channels)
    costs = costs * np.square(factors[:, None])
    best = np.argmin(
        costs.sum(axis=(0, 3), keepdims=True) if scale.size == 1 else costs, axis=2, keepdims=True
    )
    chosen = np.take_along_axis(integers.reshape(groups, terms, -1, channels), best, axis=2)
    return chosen[:, :, 0], np.take_along_axis(scales, best, axis=2)[:, :, 0]


def _descend(hessian: np.ndarray, steps: np.ndarray, levels: tuple[int, int]) -> np.ndarray:
    """Integers near `steps` in the Hessian's metric. The terms that matter most are rounded first."""
    order = np.argsort(np.diagonal(hessian, axis1=1, axis2=2), axis=1)[:, :, None]
    hessian = np.take_along_axis(np.take_along_axis(hessian, order, axis=1), order.mT, axis=2)
    steps = np.take_along_axis(steps, order, axis=1)
    integers, errors = np.empty_like(steps), np.zeros_like(steps)
    for matrix in (np.linalg.cholesky(hessian).mT, *[hessian] * SWEEPS):
        influence = np.ascontiguousarray(
            matrix / np.diagonal(matrix, axis1=1, axis2=2)[:, :, None], np.float32
        )
        for term in reversed(range(steps.shape[1])):
            errors[:, term] = 0
            wanted = steps[:, term] + (influence[:, term, None] @ errors)[:, 0]
            integers[:, term] = np.minimum(np.maximum(np.rint(wanted), levels[0]), levels[1])
            errors[:, term] = steps[:, term] - integers[:, term]
    return np.take_along_axis(integers, np.argsort(order, axis=1), axis=1)
