"""Integer graphs of one layer that Vela compiles to far more cycles than it needs. The benchmark uses them too."""

import numpy as np

from qjax.graph import Graph, Node, Tensor
from qjax.targets.legalize.rewrites import Rewriter

U55, U85 = "ethos-u55-128", "ethos-u85-256"


def graph_of(shape, layer, dtype="int8", zero_point=-7, scale=0.9, input_scale=0.05):
    """`layer(b, x)` builds it. `scale` is that of what it computes."""
    x = Tensor("x", (1, *shape), dtype, input_scale, 0 if dtype == "int16" else zero_point)
    like = Tensor("", (), dtype, scale, {"int8": 5, "uint8": 133, "int16": 0}[dtype])
    b = Rewriter(Node("ADD", [x], [like], name="layer"))
    y = layer(b, x)
    return Graph([x], [y], b.nodes)


def convolution(filters, kernel, stride=(1, 1), padding="VALID", groups=1, op="CONV_2D"):
    def layer(b, x):
        rng, is_depthwise = np.random.default_rng(0), op != "CONV_2D"
        shape = (1, *kernel, filters) if is_depthwise else (filters, *kernel, x.shape[3] // groups)
        scales = rng.uniform(0.2, 0.4, filters) / np.sqrt(np.prod(shape) / filters)
        values = rng.normal(0, 30, shape).clip(-127, 127)
        weights = Tensor.constant("weights", values, np.int8, scale=scales, axis=3 * is_depthwise)
        bias_type = np.int64 if x.dtype == np.int16 else np.int32
        bias = Tensor.constant("bias", rng.normal(0, 900, filters), bias_type, scale=scales * x.scale)
        return b.window(op, (x, weights, bias), stride=stride, padding=padding)

    return layer


def mean(*axes):
    return lambda b, x: b.op("MEAN", (x, b.integers(axes)), keep_dims=True)


def pool(op, window):
    return lambda b, x: b.op(op, [x], window=window, stride=window)


def shifted(b, x):
    return b.binary("SUB", x, b.constant([[[[3, -40, 90]]]], np.int8, 0.04, 1))


def from_bytes(b, x):
    signed = b.op("QUANTIZE", [x], x.shape, like=Tensor("", (), np.int8, x.scale, x.zero_point - 128))
    moved = b.op("RESHAPE", (signed, b.integers(x.shape)), like=Tensor("", (), np.int8, x.scale, 0))
    b.like = Tensor("", (), np.int8, 0.9, 5)
    return convolution(16, (3, 3), (2, 2))(b, b.pad_sides(moved, [(1, 1), (1, 1)]))


def framed(b, x):
    frames = b.reshape(b.pad_sides(x, [(0, 0), (40, 40)]), (1, 1, -(-x.shape[2] // 80) + 1, 80))
    return convolution(16, (1, 2))(b, frames)


def channels_first(b, x):
    return b.transpose(convolution(160, (1, 1))(b, x), (0, 3, 1, 2))


def arg_max(b, x):
    return b.op("ARG_MAX", (x, b.integers(3)), x.shape[:3], like=Tensor("", (), np.int64), output_type=4)


LAYERS = {
    "patches": (U85, lambda: graph_of((58, 56, 3), convolution(96, (14, 14), (14, 14)))),
    "patches with few filters": (U55, lambda: graph_of((32, 32, 3), convolution(8, (4, 4), (4, 4)), "int16")),
    "one channel": (
        U55,
        lambda: graph_of((49, 40, 1), convolution(8, (10, 8), (2, 2), "SAME", op="DEPTHWISE_CONV_2D")),
    ),
    "raw audio": (U55, lambda: graph_of((1, 2000, 1), convolution(16, (1, 65), padding="SAME"))),
    "padded audio": (U55, lambda: graph_of((1, 4000, 1), framed)),
    "stem in DRAM": (U85, lambda: graph_of((64, 64, 3), convolution(8, (3, 3), (2, 2), "SAME"))),
    "stem on bytes": (U55, lambda: graph_of((32, 32, 3), from_bytes, "uint8", 0, input_scale=1 / 16)),
    "groups": (U55, lambda: graph_of((32, 32, 8), convolution(12, (1, 1), groups=2))),
    "constant for each channel": (U55, lambda: graph_of((32, 32, 3), shifted, scale=0.08)),
    "mean of an image": (U55, lambda: graph_of((28, 28, 16), mean(1, 2), scale=0.003)),
    "mean of each row": (U85, lambda: graph_of((197, 192), mean(2), scale=0.005)),
    "channel shuffle": (U85, lambda: graph_of((1024, 2, 6), lambda b, x: b.transpose(x, (0, 1, 3, 2)))),
    "transposed result": (U85, lambda: graph_of((3, 3, 288), channels_first)),
    "gather": (
        U85,
        lambda: graph_of((2, 24, 14, 14), lambda b, x: b.gather(b.reshape(x, (2, 1, 24, 14, 14)), 0, [1])),
    ),
    "one pixel resized": (
        U55,
        lambda: graph_of((1, 1, 64), lambda b, x: b.op("RESIZE_BILINEAR", (x, b.integers([17, 33])))),
    ),
    "max pool": (U85, lambda: graph_of((34, 32, 16), pool("MAX_POOL_2D", (4, 4)))),
    "average pool": (U55, lambda: graph_of((1, 500, 16), pool("AVERAGE_POOL_2D", (1, 5)))),
    "arg max": (U85, lambda: graph_of((96, 96, 21), arg_max)),
}
"""By name: a target on which it is slow, and a function that gives the graph."""
