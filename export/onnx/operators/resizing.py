"""Resize, as constant indices or a constant matrix for each axis. The front end knows those that have operators."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...tflite import limits
from .definition import Unsupported, define

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _positions(old: int, new: int, scale: np.float32, mode: str) -> np.ndarray:
    """Where in the input each element of the result lies. In float32, which decides ONNX Runtime's ties."""
    steps = np.arange(new, dtype=np.float32)
    centred = (steps + 0.5) / scale - 0.5
    match mode:
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return centred if new > 1 else steps
        case "half_pixel_symmetric":
            return centred + old / 2 * (1 - new / (scale * old))
        case "align_corners":
            return steps * (old - 1) / max(new - 1, 1)
        case "asymmetric":
            return steps / scale
    raise Unsupported(f"with the coordinates {mode!r}")


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def _interpolation(old: int, at: np.ndarray, width: float, cubic: float | None, outside: bool) -> np.ndarray:
    """The matrix from `old` elements to those `at` the given positions, with a filter that is `width` times wider."""
    margin = math.ceil(2 * width) + 1
    taps = np.arange(-margin, old + margin)
    distance = np.abs(taps[:, None] - at.astype(np.float64)) / width
    weights = np.maximum(1 - distance, 0) if cubic is None else _cubic(distance, cubic)
    matrix = weights[margin:-margin].copy()
    if outside:  # What lies beyond an edge counts as the edge.
        matrix[0] += weights[:margin].sum(0)
        matrix[-1] += weights[-margin:].sum(0)
    return (matrix / matrix.sum(0)).astype(np.float32)


@define("Resize Upsample", static="roi scales sizes")
def resize(
    x: Array,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    opset: int,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    if opset < 11:
        scales, coordinate_transformation_mode, nearest_mode = scales or roi, "asymmetric", "floor"
    if keep_aspect_ratio_policy != "stretch":
        raise Unsupported(f"with the policy {keep_aspect_ratio_policy!r}")
    for axis, wanted in zip(axes or range(x.ndim), sizes or scales or (), strict=True):
        old = x.shape[axis]
        scale = np.float32(wanted / old if sizes else wanted)
        new = int(wanted if sizes else old * scale)
        if new < 1:
            raise ValueError(f"it resizes an axis to {new}")
        if (new, scale) == (old, 1):
            continue
        limits.require_shape([x.size // old, new], "its result")
        if mode != "nearest":
            limits.require_shape([3 * old + 4, new], "the matrix that resizes it")
        at = _positions(old, new, scale, coordinate_transformation_mode)
        if mode == "nearest":
            x = jnp.take(x, np.clip(_ROUNDINGS[nearest_mode](at), 0, old - 1).astype(np.int32), axis)
        else:
            width = max(1 / float(scale), 1.0) if antialias else 1.0
            matrix = _interpolation(
                old, at, width, cubic_coeff_a if mode == "cubic" else None, not exclude_outside
            )
            x = jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 0)), -1, axis)
    return x
