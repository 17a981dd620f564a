"""The limits of TOSA's level 8K, which a conforming back end need not go beyond."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..lowering.builder import Inexpressible

MOST_AXES, MOST_PARTS = 6, 64
LARGEST_KERNEL, LARGEST_STRIDE, LARGEST_RESIZE = 8192, 8192, 256
LARGEST_TENSOR = 2**31 - 1

_KERNEL_AXES = {"CONV2D": slice(1, 3), "TRANSPOSE_CONV2D": slice(1, 3), "DEPTHWISE_CONV2D": slice(0, 2)}
"""Where the weights have their height and width."""


def check_tensor(shape: Sequence[int], dtype: np.dtype) -> None:
    if len(shape) > MOST_AXES:
        raise Inexpressible(f"it needs {len(shape)} axes, and TOSA has {MOST_AXES}")
    _at_most("a tensor's size in bytes", math.prod(shape) * dtype.itemsize, LARGEST_TENSOR)


def check_window(op: str, shapes: Sequence[Sequence[int]], attributes: Mapping[str, Any]) -> None:
    """Refuses a convolution or a pool beyond the level. `shapes` are those of its operands."""
    kernel = shapes[1][_KERNEL_AXES[op]] if op in _KERNEL_AXES else attributes.get("kernel", (1, 1))
    dilated = np.multiply(kernel, attributes.get("dilation", (1, 1)))
    _at_most("a side of the window, times its dilation,", int(dilated.max()), LARGEST_KERNEL)
    _at_most("the padding", max(attributes.get("pad") or attributes.get("out_pad") or [0]), LARGEST_KERNEL)
    _at_most("the stride", max(attributes.get("stride", [1])), LARGEST_STRIDE)


def _at_most(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise Inexpressible(
            f"{what} is {found:,}, and TOSA's level 8K allows {limit:,}; use two smaller layers"
        )
