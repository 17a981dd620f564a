"""Operators that only move values."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...tflite import limits
from .definition import Unsupported, define

Sizes = list[int] | None


@define("Reshape", static="shape")
def reshape(x: Array, shape: list[int], *, allowzero: int = 0) -> Array:
    return x.reshape(
        [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)]
    )


@define("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), -1)


@define("Squeeze", static="axes")
def squeeze(x: Array, axes: Sizes = None) -> Array:
    return jnp.squeeze(x, axes or None)


@define("Unsqueeze", static="axes")
def unsqueeze(x: Array, axes: list[int]) -> Array:
    return jnp.expand_dims(x, axes)


@define("Transpose")
def transpose(x: Array, *, perm: Sizes = None) -> Array:
    return jnp.transpose(x, perm)


@define("Expand", static="shape")
def expand(x: Array, shape: list[int]) -> Array:
    return jnp.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))


@define("Tile", static="repeats")
def tile(x: Array, repeats: list[int]) -> Array:
    return jnp.tile(x, repeats)


@define("Concat")
def concatenate(*pieces: Array, axis: int) -> Array:
    return jnp.concatenate([piece for piece in pieces if piece.size], axis)


@define("Slice", static="starts ends axes steps")
def strided_slice(
    x: Array, starts: list[int], ends: list[int], axes: Sizes = None, steps: Sizes = None
) -> Array:
    index = [slice(None)] * x.ndim
    bounds = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    for axis, start, end, step in bounds:
        size = x.shape[axis]
        start, end, step = (min(max(value, -size - 1), size) for value in (max(start, -size), end, step))
        index[axis] = slice(start, end, step)
    return x[tuple(index)]


def _pieces(x: Array, sizes: list[int], axis: int) -> list[Array]:
    if sum(sizes) != x.shape[axis]:
        raise ValueError(f"pieces of {sizes} do not make up an axis of {x.shape[axis]}")
    return jnp.split(x, list(itertools.accumulate(sizes[:-1])), axis)


def _chunks(whole: int, size: int) -> list[int]:
    limits.require(whole // size, limits.OPERATORS, "the count of pieces")
    return [min(size, whole - start) for start in range(0, whole, size)]


@define("Split", static="split")
def split_up(
    x: Array, split: Sizes = None, *, output_count: int, axis: int = 0, num_outputs: int = 0
) -> tuple[Array, ...]:
    return tuple(_pieces(x, split or _chunks(x.shape[axis], math.ceil(x.shape[axis] / output_count)), axis))


@define("SplitToSequence", static="split")
def split_to_sequence(
    x: Array, split: int | Sizes = None, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    pieces = _pieces(x, split if isinstance(split, list) else _chunks(x.shape[axis], split or 1), axis)
    return [piece.squeeze(axis) for piece in pieces] if split is None and not keepdims else pieces


@define("SequenceConstruct")
def sequence(*pieces: Array) -> list[Array]:
    return list(pieces)


@define("SequenceAt", static="position")
def sequence_at(pieces: list[Array], position: int | list[int]) -> Array:
    return pieces[np.asarray(position).item()]


@define("ConcatFromSequence")
def join_sequence(pieces: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    return jnp.stack(pieces, axis) if new_axis else jnp.concatenate(pieces, axis)


@define("Pad", static="pads value axes")
def pad(
    x: Array,
    pads: list[int],
    value: float | list[float] | None = None,
    axes: Sizes = None,
    *,
    mode: str = "constant",
) -> Array:
    chosen = axes or range(x.ndim)
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[list(chosen)] = np.reshape(pads, (2, -1)).T
    limits.require_shape(np.add(x.shape, np.maximum(widths, 0).sum(1, dtype=object)).tolist(), "its result")
    crops = np.maximum(-widths, 0).tolist()
    x = x[tuple(slice(low, size - high) for size, (low, high) in zip(x.shape, crops, strict=True))]
    widths = np.maximum(widths, 0)
    if mode == "constant":
        return jnp.pad(x, widths, constant_values=np.asarray(value or 0, x.dtype).item())
    if mode not in ("edge", "reflect", "wrap"):
        raise Unsupported(f"with mode {mode!r}")
    if mode != "edge":
        limits.require(int((widths.sum(1) // x.shape).max()), limits.OPERATORS, "the count of repeats")
    return jnp.pad(x, widths, mode)


@define("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return jnp.take(x, indices, axis)


@define("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    within = [slice(None) if at == axis % x.ndim else slice(size) for at, size in enumerate(indices.shape)]
    return jnp.take_along_axis(x[tuple(within)], indices, axis)


def _coordinates(indices: Array) -> tuple[Array, ...]:
    return tuple(jnp.unstack(indices, axis=-1))


@define("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    if batch_dims:
        return jax.vmap(lambda *sample: gather_nd(*sample, batch_dims=batch_dims - 1))(x, indices)
    return x[_coordinates(indices)]


@define("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    if reduction not in ("none", "add", "mul"):
        raise Unsupported(f"with the reduction {reduction!r}")
    places = x.at[_coordinates(indices)]
    if reduction == "none":
        return places.set(updates)
    return places.add(updates) if reduction == "add" else places.multiply(updates)


@define("OneHot", static="depth")
def one_hot(indices: Array, depth: float | list[float], values: Array, *, axis: int = -1) -> Array:
    count = int(np.asarray(depth).item())
    limits.require_shape([*indices.shape, count], "its result")
    is_hot = jnp.where(indices < 0, indices + count, indices)[..., None] == np.arange(count, dtype=np.int32)
    return jnp.moveaxis(jnp.where(is_hot, values[1], values[0]), -1, axis)


@define("Trilu", static="k")
def triangle(x: Array, k: int | list[int] | None = None, *, upper: int = 1) -> Array:
    return (jnp.triu if upper else jnp.tril)(x, np.asarray(k or 0).item())


@define("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, _, height, width = x.shape
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, -1, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, -1, height * blocksize, width * blocksize)


@define("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int) -> Array:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    return blocks.transpose(0, 3, 5, 1, 2, 4).reshape(batch, -1, rows, columns)
