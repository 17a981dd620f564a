"""Other forms of operators without weights."""

import dataclasses
import math

import numpy as np

from qjax.core.operator import Family
from qjax.graph import Node, Tensor
from qjax.graph.builder import around
from qjax.ops.accumulate import INT32_CODE
from qjax.targets.ethos_u.costs import COSTS
from qjax.targets.legalize.rewrites import Rewriter
from qjax.targets.rules import operands as on

from ..copies import can_be_copied, pooled_copy, unit_weights
from .form import Setting, form

_LONGEST = 2**16
"""Of an axis that the NPU takes."""
_MOST_SHUFFLED = 64
_INDEX = Tensor("", (), np.int32)
_STRIPE = 2**17
"""Elements that fit a small SRAM."""


def _keeps_format(node: Node) -> bool:
    return can_be_copied(node.inputs[0]) and on.same_format(node.inputs[0], node.output)


@form(on.BINARY, "the same with a copy of its constant in SRAM")
def constant_in_sram(b: Rewriter, node: Node, setting: Setting) -> Tensor | None:
    """The NPU reads an operand again for each block that it is broadcast to, and flash is slow."""

    def is_broadcast(x: Tensor) -> bool:
        return x.data is not None and 1 < x.size <= node.output.size // 16 and can_be_copied(x)

    if not any(map(is_broadcast, node.inputs)):
        return None
    return b.again([pooled_copy(b, x) if is_broadcast(x) else x for x in node.inputs], node.output.shape)


@form("PAD SLICE", "the same with the last two axes as one")
def merged_rows(b: Rewriter, node: Node, setting: Setting) -> Tensor | None:
    """A layer takes in padding or a slice for nothing. Before a reshape it is a copy, of few channels at a time."""
    x, y = node.inputs[0], node.output
    readers = setting.graph.consumers[y]
    is_copied = bool(readers) and all(reader.operator.family is Family.RESHAPE for reader in readers)
    if not is_copied or len(x.shape) < 2 or on.all_constant(node.inputs[1:]) or not _keeps_format(node):
        return None
    *outer, width, depth = x.shape
    if depth != y.shape[-1] or depth > COSTS.depth_block // 4 or max(width, y.shape[-2]) * depth > _LONGEST:
        return None
    rows = b.reshape(x, (*outer, width * depth))
    if node.op == "PAD":
        *others, last, _ = np.reshape(node.inputs[1].data, (-1, 2))
        return b.pad(rows, [*others, last * depth])
    *others, (start, size), _ = zip(on.integers(node.inputs[1]), y.shape, strict=True)
    return b.slice(rows, dict(enumerate([*others, (start * depth, size * depth)])))


@form("GATHER", "a slice")
def gathered_run(b: Rewriter, node: Node, setting: Setting) -> Tensor | None:
    x, indices = node.inputs
    if indices.data is None or node.attrs["batch_dims"] or not _keeps_format(node):
        return None
    first, *_ = positions = on.integers(indices)
    if first < 0 or positions != list(range(first, first + len(positions))):
        return None
    _, outer, size, inner = around(x.shape, node.attrs["axis"] % len(x.shape))
    depth = max(n for n in range(1, min(inner, 256) + 1) if inner % n == 0)
    rows = inner // depth
    return b.slice(b.reshape(x, (1, outer, size * rows, depth)), {2: (first * rows, len(positions) * rows)})


@form("TRANSPOSE", "a 1x1 convolution with weights of 0 and 1")
def shuffle(b: Rewriter, node: Node, setting: Setting) -> Tensor | None:
    """For one that stays within a few elements, as a shuffle of channels does."""
    x = node.inputs[0]
    if node.inputs[1].data is None or not _keeps_format(node):
        return None
    order = [axis % len(x.shape) for axis in on.integers(node.inputs[1])]
    kept = next((axis for axis, source in enumerate(order) if axis != source), len(order))
    depth = math.prod(x.shape[kept:])
    if not 1 < depth <= _MOST_SHUFFLED or x.size < 4 * depth**2:
        return None
    sources = np.arange(depth).reshape(x.shape[kept:]).transpose([axis - kept for axis in order[kept:]])
    image = _as_image(b, x, depth)
    ones = unit_weights(b, x, (depth, 1, 1, depth), 1.0)
    picks = np.eye(depth, dtype=np.int32)[sources.ravel()].reshape(ones.shape) + ones.zero_point
    weights = dataclasses.replace(ones, data=picks.astype(ones.dtype))
    return b.window("CONV_2D", (image, weights, b.constant(np.zeros(depth), np.int32, x.scale)))


def _as_image(b: Rewriter, x: Tensor, depth: int) -> Tensor:
    """Rows of `depth` elements, as an image that is as square as can be."""
    count = x.size // depth
    height = max(n for n in range(1, math.isqrt(count) + 1) if count % n == 0)
    return b.reshape(x, (1, height, count // height, depth))


@form("TRANSPOSE", "the same on a copy")
def transpose_apart(b: Rewriter, node: Node, setting: Setting) -> Tensor | None:
    """An Ethos-U85 transposes as a layer writes. That layer then works on very small blocks."""
    x, layer = node.inputs[0], setting.only_producer(node.inputs[0])
    if layer is None or layer.op not in on.WEIGHTED or not _keeps_format(node):
        return None
    return b.again((pooled_copy(b, x), node.inputs[1]), node.output.shape)


@form(on.RESIZES, "a concatenation of copies")
def repeated_pixel(b: Rewriter, node: Node, setting: Setting) -> Tensor | None:
    """Vela spreads one pixel by adding it to an image of zeros, which it reads from flash."""
    y = node.inputs[0]
    if y.shape[1:3] != (1, 1) or not _keeps_format(node):
        return None
    for axis in (2, 1):
        y = b.concat([y] * node.output.shape[axis], axis)
    return y


@form(on.POOLS, "a pool over blocks of the input, with stride 1")
def pooled_blocks(b: Rewriter, node: Node, setting: Setting) -> Tensor | None:
    """Vela runs a pool with a stride above 3 once for each position of its result."""
    x, (down, across), (batch, rows, columns, depth) = node.inputs[0], on.kernel(node), node.output.shape
    is_tiling = all(
        n == 1 or k == s
        for n, k, s in zip((rows, columns), (down, across), node.attrs["stride"], strict=True)
    )
    if not is_tiling or not on.strides_beyond(node, 3) or on.is_padded(node):
        return None
    x = b.slice(x, {1: (0, rows * down), 2: (0, columns * across)})
    if node.op == "MAX_POOL_2D" and min(down, columns) > 1:
        # A maximum may be taken along one side at a time, which moves no data.
        x = b.reshape(x, (1, batch * rows, down, columns * across * depth))
        x, down = b.op(node.op, [x], (1, batch * rows, 1, x.shape[3]), window=(1, down), stride=(1, 1)), 1
    x = b.transpose(b.reshape(x, (batch * rows, down, columns, across * depth)), (0, 2, 1, 3))
    x = b.reshape(x, (1, batch * rows * columns, down * across, depth))
    return b.again([x], (*x.shape[:2], 1, depth), window=(1, down * across), stride=(1, 1), padding="VALID")


@form("ARG_MAX", "the same along the width, after a transpose")
def arg_max_along_width(b: Rewriter, node: Node, setting: Setting) -> Tensor | None:
    """Along the channels, Vela compares one element at a time."""
    x = node.inputs[0]
    if not can_be_copied(x) or node.inputs[1].data is None or on.reduced_axes(node) != [len(x.shape) - 1]:
        return None
    image = _as_image(b, x, x.shape[-1])
    if image.shape[2] < COSTS.depth_block:
        return None
    # In stripes, so that no second copy of the whole input is needed.
    height, results = max(_STRIPE * image.shape[1] // image.size, math.ceil(image.shape[1] / 64)), []
    for start in range(0, image.shape[1], height):
        stripe = b.slice(image, {1: (start, min(height, image.shape[1] - start))})
        operands = b.transpose(stripe, (0, 1, 3, 2)), b.integers(2)
        results.append(b.op(node.op, operands, stripe.shape[:3], like=_INDEX, output_type=INT32_CODE))
    y = b.concat(results, 1)
    return y if y.dtype == node.output.dtype else b.op("CAST", [y], y.shape, like=node.output)


@form("MEAN", "sums of several elements in int16, and the mean of those")
def mean_of_sums(b: Rewriter, node: Node, setting: Setting) -> Tensor | None:
    """The sums are exact. Each is of a power of two, which changes only the shift of the mean's multiplier."""
    x = node.inputs[0]
    if x.dtype != np.int8 or not can_be_copied(x) or node.inputs[1].data is None:
        return None
    axes = on.reduced_axes(node)
    if not axes or axes != list(range(axes[0], axes[-1] + 1)):
        return None
    _, outer, count, inner = around(x.shape, axes[0], axes[-1])
    group = math.gcd(count, 128 if inner == 1 else 16)
    if group < 4 or (count == group and inner > 1):
        return None
    sums, left = Tensor("", (), np.int16, x.scale / group), count // group
    if inner == 1:
        op, image, shape = "CONV_2D", _as_image(b, x, group), (1, 1, 1, group)
        result, stride = (*image.shape[:3], 1), (1, 1)
    else:
        op, image, shape = (
            "DEPTHWISE_CONV_2D",
            b.reshape(x, (outer, group, left, inner)),
            (1, group, 1, inner),
        )
        result, stride = (outer, 1, left, inner), (1, 1)
    operands = (
        image,
        unit_weights(b, x, shape, 1 / group),
        b.constant(np.zeros(result[3]), np.int32, sums.scale),
    )
    y = b.op(op, operands, result, like=sums, stride=stride, padding="VALID")
    y = b.reshape(y, (1, outer, left, inner))
    return b.op("MEAN", (y, b.integers([2])), (1, outer, 1, inner), keep_dims=True)
