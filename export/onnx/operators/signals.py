"""Fourier transforms. ONNX holds a complex number as a last axis of two."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...tflite import limits
from .definition import Unsupported, define


def _unpaired(x: Array) -> Array:
    return x[..., 0] if x.shape[-1] == 1 else lax.complex(x[..., 0], x[..., 1])


def _transformed(z: Array, length: int | None, axis: int, onesided: int) -> Array:
    spectrum = (jnp.fft.rfft if onesided else jnp.fft.fft)(z, length, axis)
    return jnp.stack([spectrum.real, spectrum.imag], -1)


@define("DFT", static="dft_length axis")
def fourier_transform(
    x: Array,
    dft_length: int | None = None,
    axis: int | None = None,
    *,
    opset: int,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    axis = ((1 if opset < 20 else -2) if axis is None else axis) % x.ndim
    if not inverse:
        return _transformed(_unpaired(x), dft_length, axis, onesided)
    if onesided:
        raise Unsupported("that is inverse and one-sided")
    signal = jnp.fft.ifft(_unpaired(x), dft_length, axis)
    return jnp.stack([signal.real, signal.imag], -1)


@define("STFT", static="frame_step frame_length")
def short_time_transform(
    x: Array,
    frame_step: int,
    window: Array | None = None,
    frame_length: int | None = None,
    *,
    onesided: int = 1,
) -> Array:
    signal = x if x.ndim == 2 else _unpaired(x)
    length = np.asarray(frame_length).item() if window is None else window.size
    starts = range(0, signal.shape[1] - length + 1, np.asarray(frame_step).item())
    limits.require(len(starts), limits.OPERATORS, "the count of frames")
    frames = jnp.stack([signal[:, start : start + length] for start in starts], 1)
    return _transformed(frames if window is None else frames * window, None, -1, onesided)
