"""Random operators with odd sizes and extreme values, for every native path."""

import re

import jax
import numpy as np

from qjax.graph import Graph, Node, Tensor
from support.graphs import indices, random_format, random_values, single_operator
from support.settings import environment

CHANNELS = (1, 2, 3, 4, 5, 8, 13, 16, 24, 33, 64, 70)


def backend(name, instruction_set=""):
    return environment(QJAX_BACKEND=name, QJAX_INSTRUCTION_SET=instruction_set)


def run_on(name, graph, *inputs, instruction_set=""):
    """The graph's outputs from a fresh compilation, which must call the kernels if they are asked for."""
    with backend(name, instruction_set):
        lowered = jax.jit(graph.replace()).lower(*inputs)
        assert ("custom_call @qjax" in lowered.as_text()) == (name == "native")
        return lowered.compile()(*inputs)


def assert_all_native(graph):
    """No arithmetic is left to XLA."""
    with backend("native"):
        shapes = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in graph.inputs]
        text = jax.jit(graph.replace()).lower(*shapes).as_text()
    assert text.count("custom_call") == 1
    left = set(re.findall(r"stablehlo\.(\w+)", text))
    assert left <= {"constant", "custom_call", "reshape", "broadcast_in_dim"}


def pick(rng, options):
    return options[rng.integers(len(options))]


def pair(rng, options):
    return pick(rng, options), pick(rng, options)


def activation(rng):
    return pick(rng, ("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1"))


def image(rng, dtype, channels=None, least=(1, 1)):
    height, width = (int(side + rng.integers(pick(rng, (1, 6, 20)))) for side in least)
    return Tensor("x", (1, height, width, channels or pick(rng, CHANNELS)), *random_format(rng, dtype))


def weighted(rng, op, x, shape, axis, **attrs):
    """Scales that spread the results over the type, or now and then far outside or inside it."""
    filters = shape[axis]
    depth = int(np.prod(shape)) // filters
    weight_type = np.int8 if x.dtype == np.int16 else x.dtype
    data = random_values(rng, shape, weight_type)
    per_tensor = x.dtype == np.uint8 or rng.random() < 0.2
    scale = 0.01 * np.exp(rng.uniform(-1, 1, 1 if per_tensor else filters))
    bias = rng.integers(-5000, 5000, filters)
    output_scale = x.scale * np.sqrt(depth)
    style = pick(rng, ("plain", "plain", "ties", "large", "tiny"))
    if style == "ties":
        x = Tensor("x", x.shape, x.dtype, 1.0, x.zero_point)
        scale, output_scale = 2.0 ** rng.integers(-5, -2, scale.shape), 1.0
    if style == "large":
        output_scale = x.scale * 0.01
    if style in ("ties", "large"):
        data, bias = (rng.random(shape) < 2 / depth) * rng.choice([-1, 1], shape), bias // 100
    if style == "tiny":
        scale, bias = (
            scale * 2.0 ** -rng.integers(10, 26, scale.shape),
            rng.integers(-(2**30), 2**30, filters),
        )
    zero_point = 0
    if x.dtype == np.uint8:
        zero_point = 100 if style in ("ties", "large") else pick(rng, (0, 120, 255))
        data = data + 100 if style in ("ties", "large") else data
    bias_type = pick(rng, (np.int64, np.int64, np.int32)) if x.dtype == np.int16 else np.int32
    if bias_type is np.int64 and style == "tiny":
        bias = bias * 333
    weights = Tensor.constant("w", data, weight_type, scale=scale, zero_point=zero_point, axis=axis)
    biases = Tensor.constant("b", bias, bias_type, scale=np.float32(x.scale) * scale.astype(np.float32))
    output = (x.dtype, output_scale, random_format(rng, x.dtype)[2])
    return single_operator(op, [x, weights, biases], output, activation=activation(rng), **attrs)


def window(rng):
    size, dilation = (
        pick(rng, ((1, 1), (3, 3), (3, 3), (5, 5), pair(rng, range(1, 8)))),
        pair(rng, (1, 1, 1, 2, 3)),
    )
    attrs = {"stride": pair(rng, (1, 1, 2, 3)), "dilation": dilation, "padding": pick(rng, ("SAME", "VALID"))}
    span = [(side - 1) * step + 1 for side, step in zip(size, dilation, strict=True)]
    return size, span if attrs["padding"] == "VALID" else (1, 1), attrs


def convolution(rng, dtype):
    size, least, attrs = window(rng)
    groups, depth = pick(rng, (1, 1, 1, 1, 3)), pick(rng, CHANNELS)
    x = image(rng, dtype, groups * depth, least)
    return weighted(rng, "CONV_2D", x, (groups * pick(rng, CHANNELS), *size, depth), 0, **attrs)


def depthwise(rng, dtype):
    size, least, attrs = window(rng)
    x = image(rng, dtype, least=least)
    multiplier = pick(rng, (1, 1, 1, 3)) if x.shape[3] <= 16 else 1
    return weighted(rng, "DEPTHWISE_CONV_2D", x, (1, *size, x.shape[3] * multiplier), 3, **attrs)


def dense(rng, dtype):
    depth = pick(rng, (*CHANNELS, 333))
    x = Tensor("x", (1, pick(rng, (1, 1, 7, 50)), depth), *random_format(rng, dtype))
    graph = weighted(rng, "FULLY_CONNECTED", x, (pick(rng, (*CHANNELS, 301)), depth), 0, keep_num_dims=True)
    return graph.replace(arithmetic=pick(rng, ("tflm", "litert")))


def add(rng, dtype):
    x = image(rng, dtype)
    y = Tensor("y", x.shape, *random_format(rng, dtype, low=pick(rng, (1e-3, 1e-9))))
    output = (x.dtype, max(x.scale, y.scale) * pick(rng, (0.3, 1, 2, 1.7)), random_format(rng, dtype)[2])
    return single_operator("ADD", [x, y], output, activation=activation(rng))


def pool(rng, dtype):
    size, padding = pair(rng, range(1, 6)), pick(rng, ("SAME", "VALID"))
    x = image(rng, dtype, least=size if padding == "VALID" else (1, 1))
    attrs = {
        "window": size,
        "stride": pair(rng, (1, 2, 3)),
        "padding": padding,
        "activation": activation(rng),
    }
    op = pick(rng, ("MAX_POOL_2D", "AVERAGE_POOL_2D"))
    return single_operator(op, [x], (x.dtype, x.scale, x.zero_point), **attrs)


def mean(rng, dtype):
    x = image(rng, dtype)
    output = (x.dtype, x.scale * pick(rng, (0.1, 0.5, 1, 1.3)), random_format(rng, dtype)[2])
    axes = indices(pick(rng, ([1, 2], [2, 1], [1], [2], [-1])))
    return single_operator("MEAN", [x, axes], output, keep_dims=bool(rng.integers(2)))


def product(rng, dtype):
    """Of an image and another, a row or a scalar, on either side."""
    x = image(rng, dtype)
    kept = pick(rng, (0, 1, 1, 3))
    y = Tensor("y", (1,) * (4 - kept) + x.shape[4 - kept :], *random_format(rng, dtype))
    output = (x.dtype, 100 * x.scale * y.scale * pick(rng, (0.3, 1)), random_format(rng, dtype)[2])
    return single_operator("MUL", pick(rng, ([x, y], [y, x])), output, activation=activation(rng))


def function(rng, dtype, op=None):
    op = op or pick(rng, ("HARD_SWISH", "LEAKY_RELU", "QUANTIZE", "RELU6"))
    x = Tensor("x", image(rng, dtype).shape, *random_format(rng, dtype, 0.02, 0.06))
    if op in ("LOG", "SQRT", "RSQRT"):
        x = Tensor("x", x.shape, x.dtype, x.scale, np.iinfo(dtype).min)
    fixed = {"LOGISTIC": (1 / 256, -128), "TANH": (1 / 128, 0)}
    return single_operator(op, [x], (x.dtype, *fixed.get(op, random_format(rng, dtype, 0.01, 0.04)[1:])))


def in_a_run(graph):
    """The graph behind a pooling that changes nothing, so that its operator is part of a run."""
    x = graph.inputs[0]
    source = Tensor("source", x.shape, x.dtype, x.scale, x.zero_point)
    copy = Node("MAX_POOL_2D", [source], [x], {"window": (1, 1), "stride": (1, 1)})
    return Graph([source, *graph.inputs[1:]], graph.outputs, [copy, *graph.nodes])


def broadcast(rng, dtype, op=None, shape=None):
    """A sum or a product with a scalar, a row or a whole image, constant or computed, on either side."""
    x = image(rng, dtype) if shape is None else Tensor("x", shape, *random_format(rng, dtype))
    op, kept = op or pick(rng, ("ADD", "SUB", "MUL", "MUL")), pick(rng, (0, 1, 1, 2, 3))
    shape = (1,) * (4 - kept) + x.shape[4 - kept :]
    _, scale, zero_point = random_format(rng, dtype)
    y = Tensor("y", shape, x.dtype, scale, zero_point)
    if rng.random() < 0.5:
        y = Tensor.constant("y", random_values(rng, shape, dtype), dtype, scale=scale, zero_point=zero_point)
    spread = 100 * x.scale * scale if op == "MUL" else max(x.scale, scale)
    output = (x.dtype, spread * pick(rng, (0.03, 1, 2, 1.7)), random_format(rng, dtype)[2])
    graph = single_operator(op, pick(rng, ([x, y], [y, x])), output, activation=activation(rng))
    return in_a_run(graph.replace(inputs=[t for t in (x, y) if t.data is None]))


def softmax(rng, dtype):
    x = Tensor("x", (1, 3, 5, pick(rng, (*CHANNELS, 300))), *random_format(rng, dtype))
    output = (x.dtype, 1 / 256, np.iinfo(dtype).min)
    if x.dtype == np.int16:
        x, output = Tensor("x", x.shape, x.dtype, x.scale / 256, 0), (x.dtype, 1 / 32768, 0)
    return in_a_run(single_operator("SOFTMAX", [x], output, beta=pick(rng, (1.0, 1.0, 0.3, 4.0))))


def join(rng, dtype):
    x, axis = image(rng, dtype), pick(rng, (1, 2, 3, -1))
    like, parts = (x.dtype, x.scale, x.zero_point), [x]
    for index in range(rng.integers(1, 4)):
        shape = list(x.shape)
        shape[axis] = pick(rng, CHANNELS[:8])
        parts.append(pick(rng, (x, *[Tensor(f"y{index}", tuple(shape), *like)] * 3)))
    return in_a_run(single_operator("CONCATENATION", parts, like, axis=axis))


def resize(rng, dtype, shape=None):
    """Larger or smaller. The kernels take uint8 only at factors whose weights float32 holds exactly."""
    x = image(rng, dtype) if shape is None else Tensor("x", shape, *random_format(rng, dtype))
    mode = pick(rng, ({}, {"align_corners": True}, {"half_pixel_centers": True}))
    ends = int("align_corners" in mode)
    size = [
        (side - ends) * pick(rng, (1, 2, 4, 16)) + ends
        if x.dtype == np.uint8
        else rng.integers(1, 3 * side + 5)
        for side in x.shape[1:3]
    ]
    like = (x.dtype, x.scale, x.zero_point)
    return in_a_run(single_operator("RESIZE_BILINEAR", [x, indices(size)], like, **mode))


WITH_GRADIENTS = (convolution, depthwise, add, product, function, pool)
FAMILIES = (*WITH_GRADIENTS, dense, mean, broadcast, softmax, join, resize)


def network(rng, side=12, channels=10):
    """Convolutions with a residual sum, a table, padding, pooling and reshapes. It has three outputs."""
    nodes = []

    def then(graph, *inputs):
        (node,) = graph.with_tensors(dict(zip(graph.inputs, inputs, strict=True))).nodes
        nodes.append(node)
        return node.output

    def layer(op, x, shape, axis=0, **attrs):
        depth = np.prod(shape) / shape[axis]
        weights = Tensor.constant(
            "w", random_values(rng, shape, np.int8), scale=np.full(shape[axis], 0.01), axis=axis
        )
        bias = Tensor.constant(
            "b", rng.integers(-999, 999, shape[axis]), np.int32, scale=x.scale * weights.scale
        )
        return then(
            single_operator(op, [x, weights, bias], (np.int8, x.scale * 0.5 * depth**0.5, -9), **attrs), x
        )

    def like(x):
        return x.dtype, x.scale, x.zero_point

    first = Tensor("x", (1, side, side, 3), np.uint8, 0.02, 120)
    x = then(single_operator("QUANTIZE", [first], (np.int8, 0.02, -8)), first)
    x = then(single_operator("PAD", [x, indices([[0, 0], [1, 2], [2, 0], [0, 0]])], like(x)), x)
    stem = layer("CONV_2D", x, (channels, 3, 3, 3), padding="VALID", activation="RELU")
    x = layer("DEPTHWISE_CONV_2D", stem, (1, 3, 3, channels), 3)
    x = then(single_operator("RELU", [x], (np.int8, x.scale / 2, -128)), x)
    x = layer("CONV_2D", x, (channels, 1, 1, channels))
    x = then(single_operator("SUB", [x, stem], (np.int8, x.scale, 4)), x, stem)
    x = then(single_operator("MAX_POOL_2D", [x], like(x)), x)
    flat = then(single_operator("RESHAPE", [x, indices([1, x.size])], like(x)), x)
    return Graph([first], [layer("FULLY_CONNECTED", flat, (7, flat.size)), stem, flat], nodes)
