"""Both sides of each limit in the Ethos-N driver stack's SupportQueries.cpp."""

import numpy as np
import pytest

import qjax
from qjax.graph import Graph, Node, Tensor
from support.graphs import indices


def q(*shape, scale=1.0, zero_point=0, constant=False):
    return Tensor(
        "t", shape, np.uint8, scale, zero_point, data=np.ones(shape, np.uint8) if constant else None
    )


def node(op, inputs, *outputs, **attrs):
    return Node(op, inputs, outputs, attrs)


def conv(kernel=(3, 3), stride=(1, 1), op="CONV_2D", channels=4, filters=4, out_scale=2.0, **attrs):
    shape = (filters, *kernel, channels) if op == "CONV_2D" else (1, *kernel, filters)
    y = q(1, 12 // stride[0], 12 // stride[1], filters, scale=out_scale)
    return node(op, [q(1, 12, 12, channels), q(*shape, constant=True), None], y, stride=stride, **attrs)


def depthwise(*args, **kwargs):
    return conv(*args, op="DEPTHWISE_CONV_2D", **kwargs)


def transposed(stride, kernel=3, padding="SAME"):
    inputs = [indices([1, 8, 8, 2]), q(2, kernel, kernel, 2, constant=True), q(1, 4, 4, 2)]
    return node("TRANSPOSE_CONV", inputs, q(1, 8, 8, 2, scale=2.0), stride=(stride, stride), padding=padding)


def dense(*shape, scale=1.0):
    return node(
        "FULLY_CONNECTED", [q(*shape), q(2, 8, scale=scale, constant=True), None], q(shape[0], 2, scale=2.0)
    )


def pool(window, stride, padding, sides, op="MAX_POOL_2D"):
    attrs = {"window": (window, window), "stride": (stride, stride), "padding": padding}
    return node(op, [q(1, *sides, 4)], q(1, 1, 1, 4), **attrs)


def average(*args):
    return pool(*args, op="AVERAGE_POOL_2D")


def concat(axis, size, scale=1.0):
    shape = [1, 4, 4, 16]
    piece, whole = ([n if i == axis else s for i, s in enumerate(shape)] for n in (size, 2 * size))
    return node("CONCATENATION", [q(*piece), q(*piece)], q(*whole, scale=scale), axis=axis)


def pad(*amounts):
    return node("PAD", [q(1, 4, 4, 4), indices([[n, 0] for n in amounts])], q(*np.add((1, 4, 4, 4), amounts)))


def resize(side):
    return node("RESIZE_BILINEAR", [q(1, 4, 4, 2), indices([side, side])], q(1, side, side, 2))


def mean(side):
    return node("MEAN", [q(1, side, side, 4), indices([1, 2])], q(1, 4))


def split(size):
    return node("SPLIT", [indices(3), q(1, 2, 2, 2 * size)], q(1, 2, 2, size), q(1, 2, 2, size))


def unary(op, y=None, **attrs):
    return node(op, [q(1, 4, 4, 4)], y or q(1, 4, 4, 4), **attrs)


# A rule, a node that just keeps it, and one that just breaks it.
LIMITS = [
    ("conv.kernel", conv((9, 5)), conv((4, 3))),
    ("conv.kernel", depthwise((5, 5)), depthwise((5, 3))),
    ("conv.kernel", transposed(2, 9), transposed(2, 9, "VALID")),
    ("conv.stride", conv(stride=(2, 2)), conv(stride=(2, 1))),
    ("conv.stride", conv((7, 7), (2, 2)), conv((9, 7), (2, 2))),
    ("conv.stride", conv((1, 1), (2, 2)), depthwise((1, 1), (2, 2))),
    ("conv.dilation", conv(), conv(dilation=(2, 2))),
    ("depthwise.multiplier", depthwise(channels=1), depthwise(channels=2)),
    ("transpose-conv.stride", transposed(2), transposed(1)),
    ("scale.ratio", conv(out_scale=1.01 / 65536), conv(out_scale=1 / 65536)),
    ("dense.input", dense(1, 1, 1, 8), dense(2, 8)),
    ("weights.per-tensor", dense(1, 8), dense(1, 8, scale=[1.0, 0.5])),
    ("binary.broadcast", node("MUL", [q(1, 4), q(1, 4)], q(1, 4)), node("ADD", [q(1, 4), q(1, 1)], q(1, 4))),
    ("pool.average", average(3, 1, "SAME", (9, 9)), average(3, 1, "VALID", (9, 9))),
    ("pool.average", average(8, 1, "VALID", (8, 8)), average(6, 1, "VALID", (6, 6))),
    ("pool.average", average(3, 1, "SAME", (160, 160)), average(3, 1, "SAME", (168, 160))),
    ("mean.map", mean(7), mean(9)),
    ("pool.max", pool(2, 2, "VALID", (8, 8)), pool(2, 2, "VALID", (9, 9))),
    ("pool.max", pool(2, 2, "SAME", (9, 9)), pool(2, 2, "SAME", (9, 8))),
    ("pool.max", pool(3, 2, "VALID", (9, 9)), pool(3, 2, "VALID", (8, 8))),
    ("pool.max", pool(3, 2, "SAME", (8, 8)), pool(3, 2, "SAME", (9, 9))),
    ("pool.max", pool(3, 2, "VALID", (9, 417)), pool(3, 2, "VALID", (9, 419))),
    ("pool.max", pool(9, 1, "VALID", (20, 20)), pool(10, 1, "VALID", (20, 20))),
    ("pool.max", pool(17, 1, "SAME", (20, 20)), pool(18, 1, "SAME", (20, 20))),
    ("scale.fixed", unary("TANH", q(1, 4, 4, 4, scale=2**-7, zero_point=128)), unary("TANH")),
    ("scale.shared", unary("RELU"), unary("RELU", q(1, 4, 4, 4, scale=0.5))),
    ("leaky-relu.slope", unary("LEAKY_RELU", alpha=0.99), unary("LEAKY_RELU", alpha=1.0)),
    ("pieces", concat(3, 32), concat(3, 24)),
    ("pieces", split(16), split(8)),
    ("scale.requantize", concat(1, 3, 1.01 / 128), concat(1, 3, 1 / 128)),
    ("scale.requantize", unary("QUANTIZE"), unary("QUANTIZE", q(1, 4, 4, 4, scale=1 / 128))),
    ("resize.factor", resize(7), resize(9)),
    ("pad", pad(0, 7, 7, 0), pad(0, 8, 0, 0)),
    ("pad", pad(0, 1, 0, 0), pad(0, 0, 0, 1)),
    ("depth-to-space.block", unary("DEPTH_TO_SPACE", block_size=2), unary("DEPTH_TO_SPACE", block_size=4)),
    (
        "shape.depth",
        node("RELU", [q(1, 2, 2, 7168)], q(1, 2, 2, 7168)),
        node("RELU", [x := q(1, 2, 2, 7169)], x),
    ),
]


def broken(case, target="ethos-n78"):
    graph = Graph([x for x in case.inputs if x and x.data is None], case.outputs, [case])
    return [violation.rule for violation in qjax.check(graph, target).violations]


@pytest.mark.parametrize(("rule", "inside", "outside"), LIMITS, ids=[rule for rule, *_ in LIMITS])
def test_a_limit_of_ethos_n78(rule, inside, outside):
    assert (broken(inside), broken(outside)) == ([], [rule])


@pytest.mark.parametrize(
    ("case", "rule"),
    [(conv(out_scale=1.0), "scale.ratio"), (pool(3, 1, "SAME", (8, 8)), "pool.max"), (mean(7), "operator")],
)
def test_what_2020_lacked(case, rule):
    assert (broken(case), broken(case, "ethos-n-2020")) == ([], [rule])
