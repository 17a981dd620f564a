"""Random uses of each computing operator, and the ways of running them."""

import dataclasses
import math

import jax
import numpy as np

from qjax.core.binding import bind
from qjax.core.qarray import QArray
from qjax.graph import Graph, Node, Tensor
from qjax.ops.registry import OPERATORS, names_where

from .graphs import indices, random_format, random_values

BATCH = 3
ACTIVATIONS = ("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")
COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
QUANTIZED = ("int8", "uint8", "int16")


class Draw:
    """Makes one node of an operator for a signature, with a batch of values for each computed operand."""

    def __init__(self, rng, op, signature, extreme=False):
        self.rng, self.op, self.extreme = rng, op, extreme
        operands, _, result = signature.partition(">")
        self.types, self.result = operands.split(","), result or operands
        self.type, self.values = self.types[0], {}
        self.quantized = self.type in QUANTIZED
        self.node = GENERATORS[op](self)

    def choice(self, *options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high):
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def sizes(self, count, low=1, high=5):
        return tuple(int(size) for size in self.rng.integers(low, high, count, endpoint=True))

    def format(self, dtype=None, span=None):
        """A format whose integers cover about `span`."""
        dtype = dtype or self.type
        if dtype not in QUANTIZED:
            return (np.dtype(dtype),)
        span = span or (self.between(0.02, 200) if self.extreme else self.between(1, 20))
        scale = span / 256 ** np.dtype(dtype).itemsize
        if self.extreme and self.rng.random() < 0.3:
            scale = 2.0 ** round(math.log2(scale))
        format_ = random_format(self.rng, dtype, scale, scale)
        if self.extreme or dtype == "int16":
            return format_
        return (*format_[:2], int(self.rng.integers(-40, 40)) + 128 * (dtype == "uint8"))

    def input(self, shape, format_=None):
        tensor = Tensor("x", shape, *(format_ or self.format()))
        values = random_values(self.rng, (BATCH, *shape[1:]) if shape[:1] == (1,) else shape, tensor.dtype)
        if tensor.scale is None and tensor.dtype.kind == "i":
            values = values % 201 - 100
        self.values[tensor] = values * 3 if tensor.dtype.kind == "f" else values
        return tensor

    def constant(self, shape, format_):
        tensor = self.input((*shape,) if shape[:1] != (1,) else (1, *shape[1:]), format_)
        values = self.values.pop(tensor)
        return dataclasses.replace(tensor, data=np.asarray(values[:1] if shape[:1] == (1,) else values))

    def finish(self, operands, output=None, **attrs):
        """The node. Unless given, its result's format follows the scale rule and the real results."""
        operator = OPERATORS[self.op]
        real = real_results(self.op, operands, self.values, attrs)
        if output is None and self.result in QUANTIZED and not isinstance(operator.scale, dict):
            data = operands[operator.data]
            finite = np.abs(real[np.isfinite(real)])
            span = 2 * max(float(np.quantile(finite, 0.9)), 0.01)
            own = self.format(self.result, span * self.between(*((0.2, 20) if self.extreme else (1, 2))))
            output = own if operator.scale.name == "OWN" else (data.dtype, data.scale, data.zero_point)
        elif output is None:
            output = (self.result, *(operator.scale[self.result] if self.result in QUANTIZED else ()))
        return Node(self.op, operands, [Tensor("y", real.shape, *output)], attrs)


def real_results(op, operands, values, attrs):
    """The float results for the first sample, to choose a scale by. XLA compiles nothing for them."""
    arrays = [
        t
        and t.dequantize(
            t.data if t.data is not None else values[t][:1] if t.shape[:1] == (1,) else values[t]
        )
        for t in operands
    ]
    with np.errstate(all="ignore"):
        return np.asarray(ESTIMATES[op](*arrays, **attrs))


def _elementwise(draw):
    format_ = draw.format(span=draw.between(0.5, 12) if draw.op == "EXP" else None)
    x = draw.input((1, 256 if draw.type != "int16" else 2048), format_)
    if x.dtype.itemsize == 1 and draw.quantized:
        draw.values[x][0] = np.arange(256).astype(x.dtype)
    if draw.op in ("SQRT", "RSQRT") or (draw.op == "LOG" and not draw.quantized):
        # The runtimes stop at a negative input.
        if draw.quantized and x.zero_point > 100:
            return _elementwise(draw)
        values = draw.values[x]
        draw.values[x] = np.maximum(values, x.zero_point) if draw.quantized else np.abs(values)
    if draw.op == "ROUND":
        draw.values[x][0] = np.arange(-64, 64, 0.5)
    attrs = {
        "GELU": {"approximate": draw.choice(False, True)},
        "LEAKY_RELU": {"alpha": draw.choice(0.01, 0.2, 0.0, -0.3, 1.7, draw.between(0.01, 1))},
    }
    if draw.op in ("TANH", "LOGISTIC") and draw.type == "int16" and draw.extreme and draw.choice(True, False):
        values, scale = draw.values.pop(x), draw.choice(2.0**-12, 2.0**-11) * draw.choice(1, 1.0005, 0.9995)
        x = dataclasses.replace(x, scale=scale)
        draw.values[x] = values
    rescales = draw.op.startswith("RELU") and draw.extreme and draw.type in ("int8", "uint8")
    output = draw.format() if rescales else None
    if draw.op == "HARD_SWISH" and draw.quantized:
        output = draw.format(span=256 * x.scale * draw.between(0.1, 4))
    return draw.finish([x], output, **attrs.get(draw.op, {}))


def _binary(draw):
    shape = (1, *draw.sizes(draw.choice(1, 2, 3), 4, 9))
    other = draw.choice(shape, shape, (1, *(draw.choice(1, n) for n in shape[1:])), shape[-1:], (1,))
    a = draw.input(shape)
    shared = OPERATORS[draw.op].scale.name == "SAME" or (draw.op in COMPARISONS and draw.choice(True, False))
    format_ = (a.dtype, a.scale, a.zero_point) if shared else draw.format(draw.types[-1])
    constant = len(other) < len(shape) or (draw.op == "PRELU" and draw.choice(True, False))
    b = draw.constant(other, format_) if constant else draw.input(other, format_)
    first, second = draw.values[a], b.data if constant else draw.values[b]
    if draw.op in ("DIV", "FLOOR_DIV", "FLOOR_MOD"):
        zero = b.zero_point or 0
        second[second == zero] = zero + 1 if zero < 100 else zero - 1
    if draw.op == "POW":
        first[...], second[...] = np.abs(first) % 9, np.abs(second) % 5
    if draw.op in COMPARISONS and other == shape:
        second[..., ::2] = first[..., ::2]
    attrs = {"activation": draw.choice(*ACTIVATIONS)} if "activation" in OPERATORS[draw.op].attrs else {}
    if draw.op == "ADD" and draw.type == "int32":
        attrs = {}  # TFLM ignores it.
    if draw.op in ("ADD", "SUB") and draw.type == "int16":
        attrs["pot_scale_int16"] = draw.choice(False, True)
    operands = [b, a] if draw.op in ("ADD", "SUB", "MUL") and draw.choice(True, False) else [a, b]
    output = None
    if draw.op in ("ADD", "SUB", "SQUARED_DIFFERENCE", "DIV") and draw.quantized:
        # The runtimes stop unless the scales are in these proportions.
        largest, steps = max(a.scale, b.scale), 256**a.dtype.itemsize
        scale = {
            "DIV": a.scale / b.scale / draw.between(*((10, 100) if steps == 256 else (3000, 20000))),
            "SQUARED_DIFFERENCE": largest**2 * steps * draw.between(0.1, 2),
        }.get(draw.op, largest * draw.between(0.1, 8) if draw.extreme else largest * draw.between(1, 2))
        output = (a.dtype, scale * 1.01, draw.format()[2])
        if draw.op == "DIV":
            # A quotient below a step is undefined there.
            small = np.abs(a.dequantize(first) / b.dequantize(second)) < 2 * scale
            lowest, highest = a.spec.limits
            first[small] = lowest if a.zero_point > (lowest + highest) / 2 else highest
    return draw.finish(operands, output, **attrs)


def _add_all(draw):
    shape, format_ = (1, *draw.sizes(2, 4, 9)), draw.format()
    return draw.finish([draw.input(shape, format_) for _ in range(draw.choice(2, 3, 5))])


def _rows(draw):
    x = draw.input((1, *draw.sizes(draw.choice(1, 2), 3, 6), draw.choice(5, 10, 37, 300)))
    if draw.op == "L2_NORMALIZATION":
        draw.values[x][0, 0] = x.zero_point or 0
        draw.values[x][1, 0, ..., 1:] = x.zero_point or 0
    output = ("int16", 1 / 65536, -32768) if draw.result != draw.type else None
    attrs = {"beta": draw.choice(1.0, 1.0, draw.between(0.1, 4))} if draw.op == "SOFTMAX" else {}
    return draw.finish([x], output, **attrs)


def _reduction(draw):
    x = draw.input((1, *draw.sizes(draw.choice(3, 4), 2, 3 if draw.op == "REDUCE_PROD" else 8)))
    rank = len(x.shape)
    axes = [axis - rank * draw.choice(0, 1) for axis in draw.sizes(draw.choice(1, 2, 2), 1, rank - 1)]
    if draw.op == "CUMSUM":
        flags = {name: draw.choice(False, True) for name in ("exclusive", "reverse")}
        return draw.finish([x, indices(axes[0])], **flags)
    if draw.op in ("REDUCE_ALL", "REDUCE_ANY"):
        draw.values[x] = (draw.rng.random(draw.values[x].shape) < 0.1) ^ (draw.op == "REDUCE_ALL")
    if draw.op == "REDUCE_PROD":
        draw.values[x] = draw.values[x] % 5 - 1
    return draw.finish([x, indices(axes)], keep_dims=draw.choice(False, True))


def _window(draw):
    attrs = {"stride": draw.sizes(2, 1, 3), "padding": draw.choice("SAME", "VALID")}
    return {**attrs, "activation": draw.choice(*ACTIVATIONS)}


def _pool(draw):
    window = draw.sizes(2, 1, 4)
    image = draw.choice(window, draw.sizes(2, 4, 11), draw.sizes(2, 4, 11))
    return draw.finish([draw.input((1, *image, *draw.sizes(1, 17, 40)))], window=window, **_window(draw))


def _weights_and_bias(draw, x, shape):
    axis = OPERATORS[draw.op].weights[1]
    if not draw.quantized:
        return [draw.constant(shape, draw.format()), draw.constant((shape[axis],), draw.format())]
    per_channel = draw.type != "uint8" and draw.choice(True, True, False)
    scale = np.float32([draw.between(0.001, 0.004) for _ in range(shape[axis] if per_channel else 1)])
    zero_point = int(draw.rng.integers(100, 156)) if draw.type == "uint8" else 0
    values = random_values(draw.rng, shape, draw.types[-1])
    weights = Tensor.constant("w", np.maximum(values, -127) if zero_point == 0 else values)
    weights = dataclasses.replace(weights, scale=scale, zero_point=zero_point, axis=axis)
    # TFLM reads the bias of these two as int64 whatever its type.
    only_wide = draw.op in ("DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
    dtype = "int32" if draw.type != "int16" else "int64" if only_wide else draw.choice("int32", "int64")
    limit = 16 * 256**x.dtype.itemsize
    values = draw.rng.integers(-limit, limit, shape[axis])
    bias = Tensor.constant("b", values, dtype, scale=scale * np.float32(x.scale), zero_point=0)
    return [weights, bias] if draw.op == "DEPTHWISE_CONV_2D" or draw.choice(True, True, False) else [weights]


def _convolution(draw):
    kernel, dilation = draw.sizes(2, 1, 3), draw.choice((1, 1), draw.sizes(2, 1, 3))
    groups, depth, filters = draw.choice(1, 1, 2, 3), *draw.sizes(2)
    x = draw.input((1, *draw.sizes(2, 7, 11), groups * depth))
    shape = (groups * filters, *kernel, depth)
    if draw.op == "DEPTHWISE_CONV_2D":
        shape = (1, *kernel, x.shape[3] * draw.choice(1, 1, 2, 3))
    operands = [x, *_weights_and_bias(draw, x, shape), None][:3]
    if operands[2] is None:
        return _convolution(draw)  # LiteRT needs a bias here.
    return draw.finish(operands, dilation=dilation, **_window(draw))


def _dense(draw):
    x = draw.input((1, *draw.sizes(draw.choice(0, 1, 2)), draw.choice(1, 7, 64)))
    operands = [x, *_weights_and_bias(draw, x, (draw.choice(2, 9, 33), x.shape[-1])), None][:3]
    return draw.finish(operands, keep_num_dims=draw.choice(False, True), activation=draw.choice(*ACTIVATIONS))


def _transposed(draw):
    x, kernel, attrs = draw.input((1, *draw.sizes(3))), draw.sizes(2), _window(draw)
    image = [
        (size - 1) * step + (1 if attrs["padding"] == "SAME" else taps) + int(draw.rng.integers(step))
        for size, step, taps in zip(x.shape[1:3], attrs["stride"], kernel, strict=True)
    ]
    filters = draw.choice(1, 3, 4)
    weights, *bias = _weights_and_bias(draw, x, (filters, *kernel, x.shape[3]))
    return draw.finish([indices([1, *image, filters]), weights, x, *bias], **attrs)


def _matmul(draw):
    rows, depth, columns = draw.sizes(3, 2, 12)
    stack, flags = draw.sizes(draw.choice(0, 1, 2), 1, 3), [draw.choice(False, True) for _ in range(2)]
    shapes = [
        pair[:: -1 if flag else 1]
        for pair, flag in zip(((rows, depth), (depth, columns)), flags, strict=True)
    ]
    a, format_ = draw.input((1, *stack, *shapes[0])), draw.format(draw.types[-1])
    if draw.type == "int16":
        format_ = (*format_[:2], 0)
    if draw.choice(True, False, False):
        b = draw.constant(shapes[1], format_)
    else:
        b = draw.input((1, *(draw.choice(1, size, size) for size in stack), *shapes[1]), format_)
    return draw.finish([a, b], adj_x=flags[0], adj_y=flags[1])


def _resize(draw):
    x = draw.input((1, *draw.sizes(2, 1, 7), 3))
    doubled = [size * 2 for size in x.shape[1:3]]
    size = draw.choice(doubled, [size - 1 for size in doubled], draw.sizes(2, 1, 20), draw.sizes(2, 1, 20))
    flags = draw.choice({}, {"align_corners": True}, {"half_pixel_centers": True})
    return draw.finish([x, indices(size)], **flags)


def _convert(draw):
    def format_(dtype, span):
        return (dtype, span / 2**20, 0) if dtype == "int32" else draw.format(dtype, span)

    span = draw.between(1, 20)
    x = draw.input((1, 512), format_(draw.type, span))
    if draw.type == "int32":
        draw.values[x] >>= 11
    output = format_(draw.result, span * draw.choice(1, draw.between(0.3, 3)))
    if draw.type == "float32" and draw.extreme:
        draw.values[x][0] = (np.arange(-256, 256) + np.float32(0.5)) * np.float32(output[1])
    return draw.finish([x], output)


def _each(names, value):
    return dict.fromkeys(names.split(), value)


def _elementwise_names(operands):
    names = names_where(
        lambda o: o.is_elementwise and o.signatures and o.operand_counts == (operands, operands)
    )
    return " ".join(sorted(names))


_ELEMENTWISE, _BINARY = _elementwise_names(1), _elementwise_names(2)
_REDUCTIONS = "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM"
_POOLS = "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D"

GENERATORS = {
    **_each(_ELEMENTWISE, _elementwise),
    **_each(_BINARY, _binary),
    **_each(f"{_REDUCTIONS} CUMSUM", _reduction),
    **_each("L2_NORMALIZATION LOG_SOFTMAX SOFTMAX", _rows),
    **_each(_POOLS, _pool),
    **_each("CONV_2D DEPTHWISE_CONV_2D", _convolution),
    **_each("DEQUANTIZE QUANTIZE", _convert),
    "ADD_N": _add_all,
    "BATCH_MATMUL": _matmul,
    "FULLY_CONNECTED": _dense,
    "RESIZE_BILINEAR": _resize,
    "TRANSPOSE_CONV": _transposed,
}


def _slid(x, size, stride, padding, dilation=(1, 1), **_):
    spans = [
        1 if padding == "SAME" else (taps - 1) * step + 1 for taps, step in zip(size, dilation, strict=True)
    ]
    return [(n - span) // step + 1 for n, span, step in zip(x.shape[1:3], spans, stride, strict=True)]


def _products(shape, x, weights, terms):
    """An array of the given shape, as large as a sum of `terms` random products may get."""
    return np.full(shape, 2 * np.sqrt(np.mean(np.square(x)) * np.mean(np.square(weights)) * terms))


def _reduced(function):
    return lambda x, axes, keep_dims: function(x, tuple({int(a) % x.ndim for a in axes}), keepdims=keep_dims)


# The shape of each result and about its size, from NumPy alone.
ESTIMATES = {
    **_each(f"{_ELEMENTWISE} L2_NORMALIZATION LOG_SOFTMAX SOFTMAX DEQUANTIZE QUANTIZE", lambda x, **_: x),
    **_each(_BINARY, lambda a, b, **_: a * b),
    **_each(_REDUCTIONS, _reduced(np.mean)),
    **_each(_POOLS, lambda x, window, **attrs: np.ones((1, *_slid(x, window, **attrs), x.shape[3]))),
    "PRELU": lambda x, alpha: np.where(x < 0, x * alpha, x),
    "EXP": np.exp,
    "LOG": np.log,
    "SQRT": np.sqrt,
    "RSQRT": lambda x: x**-0.5,
    "SUM": _reduced(np.sum),
    "CUMSUM": lambda x, axis, **_: np.cumsum(x, axis),
    "ADD_N": lambda *terms: sum(terms),
    "RESIZE_BILINEAR": lambda x, size, **_: np.ones((1, *size, x.shape[3])),
    "BATCH_MATMUL": lambda a, b, adj_x, adj_y: (a.mT if adj_x else a) @ (b.mT if adj_y else b),
    "CONV_2D": lambda x, w, b, **attrs: _products(
        (1, *_slid(x, w.shape[1:3], **attrs), len(w)), x, w, w[0].size
    ),
    "DEPTHWISE_CONV_2D": lambda x, w, b, **attrs: _products(
        (1, *_slid(x, w.shape[1:3], **attrs), w.shape[3]), x, w, w[..., 0].size
    ),
    "FULLY_CONNECTED": lambda x, w, b, keep_num_dims, **_: (
        (x if keep_num_dims else x.reshape(-1, w.shape[1])) @ w.T
    ),
    "TRANSPOSE_CONV": lambda shape, w, x, b=None, **_: _products(shape, x, w, w[0].size / 2),
}


def side_by_side(draws):
    """One graph that holds every draw's node, and its inputs."""
    values = {t: draw.values[t] for draw in draws for t in draw.node.inputs if t in draw.values}
    nodes = [draw.node for draw in draws]
    return Graph(list(values), [node.output for node in nodes], nodes), list(values.values())


def as_arguments(graph):
    """The scales, zero points and constants of a graph, to be passed through `jit` as training does."""
    static = {
        node.inputs[i] for node in graph.nodes for i in OPERATORS[node.op].static if i < len(node.inputs)
    }
    data = [None if tensor in static else tensor.data for tensor in graph.tensors]
    return [(t.spec.scale, t.spec.zero_point, values) for t, values in zip(graph.tensors, data, strict=True)]


def run_as_training(graph, arguments, *inputs):
    """The graph's outputs for a batch, from primitives whose scales are operands."""

    def sample(*inputs):
        specs, arrays, given = {}, {}, dict(zip(graph.inputs, inputs, strict=True))
        for t, (scale, zero_point, data) in zip(graph.tensors, arguments, strict=True):
            specs[t] = dataclasses.replace(t.spec, scale=scale, zero_point=zero_point)
            values = given.get(t, t.data if data is None else data)
            arrays[t] = QArray(values, scale, zero_point, axis=t.axis, stored_as=t.holding(None).stored_as)
        for node in graph.nodes:
            operands, outputs = [t and arrays[t] for t in node.inputs], [specs[t] for t in node.outputs]
            results = bind(OPERATORS[node.op], operands, outputs, node.attrs, arithmetic=graph.arithmetic)
            arrays.update(zip(node.outputs, results, strict=True))
        return tuple(arrays[tensor].values for tensor in graph.outputs)

    batched = [tensor.shape[:1] == (1,) for tensor in graph.inputs]
    samples = [x[:, None] if mapped else x for x, mapped in zip(inputs, batched, strict=True)]
    outputs = jax.vmap(sample, [0 if mapped else None for mapped in batched])(*samples)
    return tuple(jax.lax.collapse(y, 0, 2) for y in outputs)
