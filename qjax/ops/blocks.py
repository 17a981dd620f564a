"""Operators that move blocks of pixels into channels or into the batch axis, and back."""

import math

import numpy as np

from ..core.operator import Call, Family
from ..errors import QjaxError
from ..typing import Array
from .axes import require_nhwc, size_pairs, sizes
from .padding import pad_with, stored_zero
from .registry import define_movement


def _space_to_depth(call: Call, x: Array) -> Array:
    require_nhwc(x)
    (batch, height, width, depth), block = x.shape, call["block_size"]
    if block < 1 or height % block or width % block:
        raise QjaxError(f"blocks of {block}x{block} do not tile an image of {height}x{width}")
    x = x.reshape(batch, height // block, block, width // block, block, depth).swapaxes(2, 3)
    return x.reshape(batch, height // block, width // block, block * block * depth)


def _depth_to_space(call: Call, x: Array) -> Array:
    require_nhwc(x)
    (batch, height, width, depth), block = x.shape, call["block_size"]
    if block < 1 or depth % block**2:
        raise QjaxError(f"{depth} channels do not divide into blocks of {block}x{block}")
    x = x.reshape(batch, height, width, block, block, depth // block**2).swapaxes(2, 3)
    return x.reshape(batch, height * block, width * block, depth // block**2)


def _block(x: Array, block_shape: np.ndarray) -> tuple[int, ...]:
    block = sizes(block_shape, "block shape")
    if len(block) != x.ndim - 2 or 0 in block:
        raise QjaxError(f"blocks of shape {block} do not fit an input of shape {x.shape}")
    return block


def _space_to_batch(x: Array, block_shape: np.ndarray, paddings: np.ndarray, fill: Array | int) -> Array:
    block = _block(x, block_shape)
    x = pad_with(x, [(0, 0), *size_pairs(paddings, "paddings", len(block)), (0, 0)], fill)
    batch, *image, depth = x.shape
    if np.mod(image, block).any():
        raise QjaxError(f"blocks of shape {block} do not tile a padded image of {tuple(image)}")
    counts = [size // side for size, side in zip(image, block, strict=True)]
    x = x.reshape(batch, *(size for pair in zip(counts, block, strict=True) for size in pair), depth)
    x = x.transpose(*range(2, x.ndim - 1, 2), 0, *range(1, x.ndim - 1, 2), x.ndim - 1)
    return x.reshape(batch * math.prod(block), *counts, depth)


def _space_to_batch_integer(call: Call, x: Array, block_shape: np.ndarray, paddings: np.ndarray) -> Array:
    # TFLM's kernel never sets the value that it pads with, which in a cleared arena is 0.
    is_unset = call.arithmetic == "tflm" and x.dtype == np.int8
    return _space_to_batch(x, block_shape, paddings, 0 if is_unset else stored_zero(call))


def _batch_to_space(call: Call, x: Array, block_shape: np.ndarray, crops: np.ndarray) -> Array:
    block = _block(x, block_shape)
    batch, left_over = divmod(x.shape[0], math.prod(block))
    counts, depth = x.shape[1:-1], x.shape[-1]
    image = [count * side for count, side in zip(counts, block, strict=True)]
    cuts = size_pairs(crops, "crops", len(block))
    if left_over or any(sum(cut) > size for cut, size in zip(cuts, image, strict=True)):
        raise QjaxError(f"blocks of shape {block} with crops {cuts} do not fit an input of shape {x.shape}")
    x = x.reshape(*block, batch, *counts, depth)
    interleaved = (axis for i in range(len(block)) for axis in (len(block) + 1 + i, i))
    x = x.transpose(len(block), *interleaved, x.ndim - 1).reshape(batch, *image, depth)
    return x[:, *(slice(before, size - after) for (before, after), size in zip(cuts, image, strict=True))]


define_movement("SPACE_TO_DEPTH", Family.REARRANGE, _space_to_depth, attrs={"block_size": 2})
define_movement("DEPTH_TO_SPACE", Family.REARRANGE, _depth_to_space, attrs={"block_size": 2})
define_movement(
    "SPACE_TO_BATCH_ND",
    Family.REARRANGE,
    lambda call, x, block, paddings: _space_to_batch(x, block, paddings, 0),
    _space_to_batch_integer,
    static=(1, 2),
)
define_movement("BATCH_TO_SPACE_ND", Family.REARRANGE, _batch_to_space, static=(1, 2))
