"""What Vela 5.2 compiles to far more cycles than its arithmetic needs."""

import math

from ...graph import Node
from ..rules import operands as on
from ..rules.rule import rule
from ..toolchain import Costs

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


COSTS = Costs(slow=(unrolled,), depth_block=16)
