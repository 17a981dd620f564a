"""Other forms of elementwise operators."""

import itertools
import math

import numpy as np

from ....fixedpoint.scales import namespace
from ....graph import Node
from ...rules import operands as on
from .builder import Result, Rewriter, smallest_factor, strategy
from .movement import tiled


@strategy(on.FUNCTIONS | on.BINARY | {"PRELU", "SELECT_V2"}, "the same on fewer axes")
def fewer_axes(b: Rewriter, node: Node) -> Result:
    """Neighbouring axes merge where each operand has both, or broadcasts along both."""
    shape = node.output.shape
    shapes = [(1,) * (len(shape) - len(x.shape)) + x.shape for x in node.inputs]
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    runs = [list(run) for _, run in itertools.groupby(axes, lambda axis: [s[axis] > 1 for s in shapes])]
    if runs and len(runs) < 3 and len(runs[-1]) > 1:
        runs[-1:] = runs[-1][:-1], runs[-1][-1:]
    merged = (tuple(math.prod(s[axis] for axis in run) for run in runs) for s in (*shapes, shape))
    *views, view = map(on.as_4d, merged)
    if view == shape or (len(shape) <= 4 and shape[:1] == (1,)):
        return None
    return b.again([b.reshape(x, own) for x, own in zip(node.inputs, views, strict=True)], view)


@strategy("SOFTMAX", "the same on rearranged rows")
def rearranged_rows(b: Rewriter, node: Node) -> Result:
    x = node.inputs[0]
    batch, rows = 1, x.size // x.shape[-1]
    while rows > 2**16:
        batch, rows = batch * smallest_factor(rows), rows // smallest_factor(rows)
    view = (batch, 1, rows, x.shape[-1])
    return None if view == x.shape or batch > 256 else b.again([b.reshape(x, view)], view)


@strategy("ADD SUB MUL", "a 1x1 depthwise convolution")
def per_channel(b: Rewriter, node: Node) -> Result:
    constant_first = node.inputs[0].data is not None
    x, constant = reversed(node.inputs) if constant_first else node.inputs
    is_per_channel = constant.data is not None and math.prod(constant.shape[:-1]) == 1
    if not is_per_channel or x.shape != node.output.shape or not x.shape:
        return None
    depth = x.shape[-1]
    sign = -1 if node.op == "SUB" and not constant_first else 1
    values = b.derived(lambda c: namespace(c).broadcast_to(sign * c.reshape(-1), (depth,)), constant)
    gain = b.constant(np.full(depth, -sign if node.op == "SUB" else 1))
    weights, bias = (values, None) if node.op == "MUL" else (gain, values)
    x = x if len(x.shape) == 4 and x.shape[0] == 1 else b.reshape(x, (1, x.size // depth, 1, depth))
    inputs = (x, b.reshape(weights, (1, 1, 1, depth)), bias)
    return b.window("DEPTHWISE_CONV_2D", inputs, activation=node.attrs["activation"])


@strategy(on.BINARY, "the same on copies of the smaller operand")
def explicit_broadcast(b: Rewriter, node: Node) -> Result:
    shape = node.output.shape
    if all(x.shape == shape for x in node.inputs):
        return None
    return b.again([x if x.shape == shape else tiled(b, x, shape) for x in node.inputs], shape)


@strategy("SUB", "the sum with the negated operand")
def subtract(b: Rewriter, node: Node) -> Result:
    first, second = node.inputs
    negated = b.binary("MUL", second, -1) if second.data is None else b.derived(lambda c: -c, second)
    return b.binary("ADD", first, negated, activation=node.attrs["activation"])


@strategy("NEG", "a product with -1")
def negate(b: Rewriter, node: Node) -> Result:
    return b.binary("MUL", node.inputs[0], -1)


@strategy("SQUARE SQUARED_DIFFERENCE", "a product of a value with itself")
def square(b: Rewriter, node: Node) -> Result:
    x = node.inputs[0] if node.op == "SQUARE" else b.binary("SUB", *node.inputs)
    return b.binary("MUL", x, x)


@strategy("DIV", "a product with the reciprocal")
def divide(b: Rewriter, node: Node) -> Result:
    x, divisor = node.inputs
    if divisor.data is None or not divisor.data.all():
        return None
    return b.binary("MUL", x, b.derived(lambda c: 1 / c, divisor), **node.attrs)


@strategy("ADD_N", "a chain of additions")
def add_all(b: Rewriter, node: Node) -> Result:
    total, *others = node.inputs
    for x in others:
        total = b.binary("ADD", total, x)
    return total


@strategy("RELU_N1_TO_1 RELU_0_TO_1", "a maximum and a minimum")
def clamp(b: Rewriter, node: Node) -> Result:
    low, high = node.operator.bounds
    return b.binary("MINIMUM", b.binary("MAXIMUM", node.inputs[0], low), high)


@strategy("PRELU LEAKY_RELU ABS", "the sum of its positive and its negative side")
def two_sides(b: Rewriter, node: Node) -> Result:
    x = node.inputs[0]
    below = b.binary("MUL", x, -1, activation="RELU")
    if node.op == "PRELU":
        return b.binary("SUB", b.op("RELU", [x], x.shape), b.binary("MUL", below, node.inputs[1]))
    below = below if node.op == "ABS" else b.binary("MUL", below, -node.attrs["alpha"])
    return b.binary("ADD", b.op("RELU", [x], x.shape), below)


@strategy("MAXIMUM MINIMUM", "one operand, and what the other exceeds it by", last_resort=True)
def extremum(b: Rewriter, node: Node) -> Result:
    first, second = node.inputs
    if any(x.data is not None and not np.all(np.abs(x.data) < 1e4) for x in node.inputs):
        return None
    excess = b.binary("SUB", first, second, activation="RELU")
    return b.binary("ADD", excess, second) if node.op == "MAXIMUM" else b.binary("SUB", first, excess)


@strategy("HARD_SWISH", "x * relu6(x + 3) / 6")
def hard_swish(b: Rewriter, node: Node) -> Result:
    x = node.inputs[0]
    return b.binary("MUL", x, b.binary("MUL", b.binary("ADD", x, 3, activation="RELU6"), 1 / 6))


@strategy("TANH", "2 * sigmoid(2x) - 1", last_resort=True)
def tanh(b: Rewriter, node: Node) -> Result:
    x = node.inputs[0]
    return b.binary("ADD", b.binary("MUL", b.op("LOGISTIC", [b.binary("MUL", x, 2)], x.shape), 2), -1)


@strategy("GELU", "x times the sigmoid of its cubic", last_resort=True)
def gelu(b: Rewriter, node: Node) -> Result:
    if not node.attrs["approximate"]:
        return None
    x, gain = node.inputs[0], math.sqrt(8 / math.pi)
    # Beyond 6 the sigmoid is 0 or 1 in float32, and the cubic would take up the whole range.
    near = b.binary("MINIMUM", b.binary("MAXIMUM", x, -6), 6)
    slope = b.binary("ADD", b.binary("MUL", b.binary("MUL", near, near), 0.044715 * gain), gain)
    return b.binary("MUL", x, b.op("LOGISTIC", [b.binary("MUL", near, slope)], x.shape))


@strategy("ELU", "relu(x) + exp(min(x, 0)) - 1", last_resort=True)
def elu(b: Rewriter, node: Node) -> Result:
    x = node.inputs[0]
    below = b.binary("ADD", b.op("EXP", [b.binary("MINIMUM", x, 0)], x.shape), -1)
    return b.binary("ADD", b.op("RELU", [x], x.shape), below)


@strategy(
    "L2_NORMALIZATION", "a product with the inverse square root of the sum of squares", last_resort=True
)
def l2_normalise(b: Rewriter, node: Node) -> Result:
    x = node.inputs[0]
    total = b.dense(b.binary("MUL", x, x), b.constant(np.ones((1, x.shape[-1]))))
    return b.binary("MUL", x, b.op("RSQRT", [b.binary("MAXIMUM", total, 1e-12)], total.shape))


@strategy("SELECT", "a select that broadcasts")
def select(b: Rewriter, node: Node) -> Result:
    shape = node.output.shape
    return b.op("SELECT_V2", node.inputs, shape) if node.inputs[0].shape == shape else None


@strategy("SELECT_V2", "a minimum, or products with the mask")
def constant_mask(b: Rewriter, node: Node) -> Result:
    mask, x, other = node.inputs
    if mask.data is None or (x.data is not None and other.data is not None):
        return None
    keep = mask.data.astype(bool)
    if x.data is not None:
        x, other, keep = other, x, ~keep
    if other.data is not None and np.isinf(other.data).any():
        if np.ptp(np.sign(other.data)) or not np.isinf(other.data).all():
            return None
        bound = b.constant(np.where(keep, -other.data, other.data))
        y = b.binary("MINIMUM" if other.data.min() < 0 else "MAXIMUM", x, bound)
    elif other.data is None:
        y = b.binary("ADD", b.binary("MUL", x, b.constant(keep)), b.binary("MUL", other, b.constant(~keep)))
    else:
        y = b.binary("ADD", b.binary("MUL", x, b.constant(keep)), b.derived(lambda c: c * ~keep, other))
    return y if y.shape == node.output.shape else None
