"""What Vela 5.2 compiles to far more cycles than its arithmetic needs."""

import math

from ...graph import Node
from ..rules import operands as on
from ..rules.rule import rule
from ..toolchain import Costs

_DEPTH_BLOCK = 16
_MOST_ZEROS = 16
"""Blocks fill a kernel up to its stride. With this many times the products, they are no longer the cheaper form."""


@rule("cost.stride", "CONV_2D", fix="reshape the blocks of the stride into channels")
def unrolled(node: Node) -> str | None:
    """The NPU has no stride above 3, so Vela runs such a convolution once for each position of its result."""
    stride, kernel = node.attrs["stride"], on.kernel(node)
    filled = math.prod(math.ceil(size / step) * step for size, step in zip(kernel, stride, strict=True))
    if not on.strides_beyond(node, 3) or filled > _MOST_ZEROS * math.prod(kernel):
        return None
    positions = math.prod(node.output.shape[:3])
    return f"stride is {on.by(stride)}, so Vela would read all weights for each of {positions} positions"


@rule("cost.patches", "CONV_2D", fix="reshape each patch into channels")
def patches_in_order(node: Node) -> str | None:
    """Patches that lie one after another in memory are rows of a matrix already, which the NPU reads faster."""
    (_, height, width, depth), (down, across) = node.inputs[0].shape, on.kernel(node)
    steps = zip((height, width), (down, across), node.attrs["stride"], strict=True)
    if on.is_padded(node) or down * across == 1 or not all(size == 1 or k == s for size, k, s in steps):
        return None
    # Cutting off what is left over takes a copy, which is slow with few channels.
    is_whole = depth >= _DEPTH_BLOCK or not (height % down or width % across)
    if not is_whole or not (height == 1 or width == across):
        return None
    return f"its {on.by((down, across))} patches lie one after another, and are read faster as channels"


COSTS = Costs(slow=(unrolled, patches_in_order), depth_block=_DEPTH_BLOCK)
