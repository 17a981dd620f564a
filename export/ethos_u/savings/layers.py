"""Other forms of convolutions. Each result is the sum of the same products, rescaled by the same multiplier."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from qjax.core.operator import Family
from qjax.graph import Node, Tensor
from qjax.graph.builder import Pads
from qjax.targets.ethos_u.costs import COSTS
from qjax.targets.legalize.rewrites import Rewriter, convolutions
from qjax.targets.rules import operands as on
from qjax.targets.rules.applying import breaches

from ..copies import pooled_copy
from .form import Setting, form

_WIDEST = 64
"""Channels that several pixels may make up together."""
_PROMISING = 0.8
"""A form is tried if a rough count gives it this share of the cycles, or less."""


def _rounds_by_option(node: Node) -> bool:
    """Without a bias, an attribute says how an int16 layer rounds, and the forms do not pass that on."""
    return node.inputs[0].dtype == np.int16 and on.bias(node) is None


def _plain(node: Node) -> Node | None:
    """The node as a CONV_2D with constant weights and one group, if it is one or has a single channel."""
    x, weights = node.inputs[:2]
    if not convolutions.is_plain(node) or on.is_grouped(node) or np.ptp(weights.zero_point):
        return None
    if _rounds_by_option(node):
        return None
    if node.op == "CONV_2D":
        return node
    if x.shape[3] > 1:
        return None
    data = weights.data.transpose(3, 1, 2, 0)
    turned = dataclasses.replace(weights, shape=data.shape, data=data, axis=0, shape_signature=None)
    attrs = {name: node.attrs[name] for name in ("stride", "dilation", "padding", "activation")}
    return Node("CONV_2D", (x, turned, on.bias(node)), node.outputs, attrs, node.name, node.source)


def _with_values(constant: Tensor, values: np.ndarray, copies: int = 1) -> Tensor:
    """Weights or a bias with other integers, for `copies` times the output channels."""
    scale = np.tile(constant.scale, copies) if np.ndim(constant.scale) else constant.scale
    zero_point = None if scale is None else np.ravel(constant.zero_point)[0]
    return Tensor.constant(
        f"{constant.name}/fitted", values, constant.dtype, scale=scale, zero_point=zero_point
    )


# A camera's bytes


def _as_bytes(b: Rewriter, x: Tensor, setting: Setting) -> Tensor | None:
    """`x` in uint8, if a QUANTIZE only takes 128 off its integers, and nothing since has done more than move them."""
    node = setting.only_producer(x)
    if node is None or x.dtype != np.int8 or node.inputs[0].scale != x.scale:
        return None
    before, like = node.inputs[0], Tensor("", (), np.uint8, x.scale, x.zero_point + 128)
    if node.op == "QUANTIZE":
        return before if before.dtype == np.uint8 and on.same_format(before, like) else None
    if node.operator.family is not Family.RESHAPE and node.op != "PAD":
        return None
    source = _as_bytes(b, before, setting)
    return source and b.op(node.op, (source, *node.inputs[1:]), x.shape, like=like, **node.attrs)


def _pixels(b: Rewriter, node: Node, x: Tensor, setting: Setting) -> Tensor:
    """What a layer can read for `x`. For uint8, Vela multiplies the scales in float32, which must round nothing."""
    products = np.float64(x.scale) * np.asarray(on.weights(node).scale, np.float64)
    source = _as_bytes(b, x, setting) if np.array_equal(products, products.astype(np.float32)) else None
    return source or x


def _unpadded(node: Node, setting: Setting) -> tuple[Tensor, list[tuple[int, int]]]:
    """A layer's input and its padding. Vela would merge a PAD into the layer, so that counts as padding too."""
    x, before = node.inputs[0], setting.only_producer(node.inputs[0])
    if before and before.op == "PAD" and before.inputs[1].data is not None and not on.is_padded(node):
        batch, rows, columns, channels = np.reshape(before.inputs[1].data, (4, 2)).tolist()
        if not any(batch + channels) and on.same_format(before.inputs[0], x):
            return before.inputs[0], [tuple(rows), tuple(columns)]
    return x, on.padding(node)


# Large strides


@form(convolutions.CONVOLUTIONS, "a stride-1 convolution over blocks of the input")
def blocks(b: Rewriter, node: Node, setting: Setting) -> Tensor | None:
    plain = _plain(node)
    if plain is None or not breaches(COSTS.slow, plain)[0] or np.any(on.weights(node).zero_point):
        return None
    y = convolutions.blocks_as_channels(b, plain)
    return y if isinstance(y, Tensor) else None


@form("CONV_2D", "one convolution for each row of patches")
def rows_of_patches(b: Rewriter, node: Node, setting: Setting) -> Tensor | None:
    """It moves no data, but reads the weights again for each row. So it is for few filters."""
    (x, weights), (down, across) = node.inputs[:2], node.attrs["stride"]
    batch, rows, columns, filters = node.output.shape
    is_tiling = on.kernel(node) == (down, across) and x.shape[1:3] == (rows * down, columns * across)
    if not (
        _plain(node) and is_tiling and down > 3 and on.dilation(node) == (1, 1) and filters <= 4 * columns
    ):
        return None
    x = b.reshape(_pixels(b, node, x, setting), (batch * rows, down, columns, across * x.shape[3]))
    weights = _with_values(weights, weights.data.reshape(filters, down, 1, -1))
    return b.window("CONV_2D", (x, weights, on.bias(node)), activation=node.attrs["activation"])


# Few channels in DRAM. A convolution reads those one pixel at a time, and most of them several times.


def _reads_dram(node: Node, setting: Setting) -> bool:
    """Whether a layer's few channels are those of an input of the model, which lies in DRAM."""
    x, producers = _unpadded(node, setting)[0], setting.graph.producers
    while x in producers and producers[x].operator.family is Family.RESHAPE:
        x = producers[x].inputs[0]
    return setting.arena_in_dram and node.inputs[0].shape[3] < COSTS.depth_block and x in setting.graph.inputs


def _on_copy(b: Rewriter, node: Node, setting: Setting, copy: Callable[[Tensor], Tensor]) -> Tensor | None:
    """The layer on a copy of its input, if that lies in DRAM."""
    plain = _plain(node)
    if plain is None or not _reads_dram(plain, setting):
        return None
    x, pads = _unpadded(plain, setting)
    return _padded(b, copy(x), (on.weights(plain), on.bias(plain)), pads, dict(plain.attrs))


@form(convolutions.CONVOLUTIONS, "the same on a copy of its input in SRAM")
def staged(b: Rewriter, node: Node, setting: Setting) -> Tensor | None:
    """An elementwise operator reads pixels in whole bursts, and Vela can run it in stripes with the layer."""
    return _on_copy(b, node, setting, lambda x: b.binary("MAXIMUM", x, x))


@form(convolutions.CONVOLUTIONS, "the same on a copy of its input's rows in SRAM")
def staged_by_rows(b: Rewriter, node: Node, setting: Setting) -> Tensor | None:
    def copy(x: Tensor) -> Tensor:
        rows = b.reshape(x, (*x.shape[:2], 1, x.shape[2] * x.shape[3]))
        return b.reshape(pooled_copy(b, rows), x.shape)

    return _on_copy(b, node, setting, copy)


# Few channels anywhere


@dataclasses.dataclass(frozen=True)
class _Folding:
    """`block` columns of the input become channels, and so do `count` columns of the result."""

    block: int
    count: int
    taps: int
    """The new kernel's width."""
    pads: tuple[int, int]
    """In blocks."""
    shift: int
    """Where the first result's window starts in the new kernel's columns."""


def _foldings(node: Node, width: int, before: int) -> list[_Folding]:
    step, size, columns = node.attrs["stride"][1], on.kernel(node)[1], node.output.shape[2]
    found = [_Folding(width, columns, 1, (0, 0), -before)]
    for count in range(1, min(columns, _WIDEST)):
        block = count * step
        if block > 1 and columns % count == 0 and width % block == 0:
            left = math.ceil(before / block)
            shift = left * block - before
            spare = left + width // block - columns // count + 1
            taps = max(math.ceil((shift + (count - 1) * step + size) / block), spare)
            found.append(_Folding(block, count, taps, (left, taps - spare), shift))
    return found


def _rough_cycles(rows: int, columns: int, filters: int, taps: int, depth: int) -> float:
    """A step takes 2x2 results, 8 filters, and 8 channels of 4 taps or 32 of one. A result takes time to write."""
    steps = min(math.ceil(taps / 4) * math.ceil(depth / 8), taps * math.ceil(depth / 32))
    positions = 4 * math.ceil(columns / 4) if rows == 1 else 4 * math.ceil(rows / 2) * math.ceil(columns / 2)
    return max(positions * math.ceil(filters / 8) * max(steps, 4), filters * taps * depth / 2)


@form(convolutions.CONVOLUTIONS, "a convolution with neighbouring pixels as channels")
def folded(b: Rewriter, node: Node, setting: Setting) -> Tensor | None:
    """The NPU works on 8 channels at a time, however few there are."""
    plain = _plain(node)
    if plain is None or on.dilation(node)[1] > 1 or node.inputs[0].shape[3] >= COSTS.depth_block:
        return None
    (x, pads), (_, rows, columns, filters) = _unpadded(plain, setting), node.output.shape
    (high, wide), depth = on.kernel(plain), x.shape[3]

    def cycles(way: _Folding) -> float:
        return _rough_cycles(
            rows, columns // way.count, way.count * filters, high * way.taps, way.block * depth
        )

    ways = [way for way in _foldings(plain, x.shape[2], pads[1][0]) if 1 < way.block <= _WIDEST // depth]
    best = min(ways, key=lambda way: (cycles(way), way.block), default=None)
    if best is None or cycles(best) > _PROMISING * _rough_cycles(rows, columns, filters, high * wide, depth):
        return None
    return _folded(b, plain, _pixels(b, plain, x, setting), pads[0], best)


def _folded(b: Rewriter, node: Node, x: Tensor, rows: tuple[int, int], way: _Folding) -> Tensor:
    weights, bias, (down, across) = on.weights(node), on.bias(node), node.attrs["stride"]
    filters, high, wide, depth = weights.shape
    columns = np.arange(way.taps * way.block) - way.shift - across * np.arange(way.count)[:, None]
    is_tap = ((columns >= 0) & (columns < wide))[:, :, None]
    values = np.where(is_tap, weights.data[:, :, columns.clip(0, wide - 1)], np.ravel(weights.zero_point)[0])
    values = values.transpose(2, 0, 1, 3, 4).reshape(way.count * filters, high, way.taps, -1)
    bias = bias and _with_values(bias, np.tile(bias.data.ravel(), way.count), way.count)
    x = b.reshape(x, (*x.shape[:2], x.shape[2] // way.block, way.block * depth))
    operands = _with_values(weights, values, way.count), bias
    return _padded(b, x, operands, [rows, way.pads], {**node.attrs, "stride": (down, 1)})


def _padded(
    b: Rewriter, x: Tensor, operands: tuple[Tensor, Tensor | None], pads: Pads, attrs: dict[str, object]
) -> Tensor:
    same = Node("CONV_2D", (x, *operands), (), {**attrs, "padding": "SAME"})
    if np.any(pads) and np.array_equal(on.padding(same), pads):
        return b.window("CONV_2D", same.inputs, **same.attrs)
    return b.window("CONV_2D", (b.pad_sides(x, pads), *operands), **{**attrs, "padding": "VALID"})


@form(on.WEIGHTED - {"TRANSPOSE_CONV"}, "the same on the bytes, without their conversion to int8")
def on_bytes(b: Rewriter, node: Node, setting: Setting) -> Tensor | None:
    """TFLM's layers take no uint8, and the NPU's do."""
    x = _pixels(b, node, node.inputs[0], setting)
    return None if x is node.inputs[0] else b.again((x, *node.inputs[1:]), node.output.shape)


@form("CONV_2D", "an ordinary convolution with zeros between its groups")
def one_group(b: Rewriter, node: Node, setting: Setting) -> Tensor | None:
    """Vela runs each group alone, and then copies its result."""
    weights = on.weights(node)
    if not on.is_grouped(node) or weights.shape[3] >= COSTS.depth_block or np.any(weights.zero_point):
        return None
    y = None if _rounds_by_option(node) else convolutions.one_group(b, node)
    return y if isinstance(y, Tensor) else None
