"""Random operators for each kernel of the backward pass, as functions that have a gradient."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from native_cases import CHANNELS, activation, image, pair, pick, window

from qjax.core.binding import bind
from qjax.core.qarray import QArray
from qjax.graph import Tensor
from qjax.native.gradients import gradient_call
from qjax.ops.registry import OPERATORS
from support.graphs import indices, random_format, random_inputs, random_values, single_operator

TYPES = ("int8", "int16", "uint8")


def _operand(tensor, values, real):
    if tensor.scale is None:
        return QArray(values + real if tensor.data is None else tensor.data)
    scale, stored_as = jnp.asarray(tensor.spec.scale), tensor.dtype
    return QArray(values, scale, tensor.spec.zero_point, real, tensor.axis, stored_as)


def trainable(rng, graph, batch=3, given=None, passes_clipped=False):
    """The node as a function of real values and of its result's range, and a point at which to call it."""
    (node,) = graph.nodes
    inputs = dict(zip(graph.inputs, given or random_inputs(rng, graph, batch), strict=True))
    integers = [inputs[t][:, None] if t in inputs else t.data for t in node.inputs]
    operator = OPERATORS[node.op]
    direction = rng.standard_normal((batch, *node.output.shape)).astype(np.float32)

    def one_sample(integers, reals, scale, zero_point):
        operands = list(map(_operand, node.inputs, integers, reals))
        output = dataclasses.replace(node.output.spec, passes_clipped=passes_clipped)
        if not isinstance(operator.scale, Mapping):
            output = dataclasses.replace(output, scale=scale, zero_point=zero_point)
        (result,) = bind(operator, operands, [output], node.attrs)
        return result.real, result.values

    def loss(point):
        axes = [0 if t in inputs else None for t in node.inputs]
        real, values = jax.vmap(one_sample, (axes, axes, None, None))(
            list(map(jnp.asarray, integers)), *point
        )
        return (real * direction).sum(), values

    reals = [np.zeros(values.shape, np.float32) for values in integers]
    return loss, (reals, np.float32(node.output.scale), np.float32(node.output.zero_point))


def native_call(loss, point):
    """The call of the kernels in the gradient of a `trainable` node, with arrays as arguments. Or None."""
    traced = jax.make_jaxpr(lambda: jax.grad(loss, has_aux=True)(point))()
    (equation,) = (e for e in traced.eqns if e.primitive.name == "qjax_derivative")
    names = traced.jaxpr.debug_info.with_unknown_names()
    up_to_it = ClosedJaxpr(traced.jaxpr.replace(outvars=equation.invars, debug_info=names), traced.consts)
    return gradient_call(equation.params["kernel"], jax.jit(jaxpr_as_fun(up_to_it))())


def tensor(rng, name, shape, dtype):
    """Its values reach from about 1 to 6, whatever the type."""
    unit = 2.0 ** (8 - 8 * np.dtype(dtype).itemsize)
    return Tensor(name, tuple(shape), *random_format(rng, dtype, 0.01 * unit, 0.05 * unit))


def reach(x):
    return x.scale * 2 ** (8 * x.dtype.itemsize - 1)


def result(rng, dtype, size):
    """A format that clips some results of about this size."""
    steps = 2 ** (8 * np.dtype(dtype).itemsize - 1)
    return dtype, size * pick(rng, (0.3, 0.6, 1)) / steps, random_format(rng, dtype)[2]


def layer(rng, op, x, shape, axis=0, **attrs):
    unsigned, filters = x.dtype == np.uint8, shape[axis]
    scale = rng.uniform(0.005, 0.01, 1 if unsigned or rng.random() < 0.2 else filters)
    data = random_values(rng, shape, x.dtype if unsigned else np.int8)
    operands = [x, Tensor.constant("w", data, scale=scale, zero_point=120 * unsigned, axis=axis)]
    if rng.random() < 0.8:
        bias, wide = rng.integers(-999, 999, filters), np.int64 if x.dtype == np.int16 else np.int32
        operands.append(Tensor.constant("b", bias, wide, scale=x.scale * scale))
    output = result(rng, x.dtype, reach(x) * np.sqrt(data.size / filters) / 2)
    return single_operator(op, operands, output, activation=activation(rng), **attrs)


def dense(rng, dtype, sizes=None):
    rows, units, depth = sizes or (pick(rng, (1, 7, 50)), *pair(rng, (*CHANNELS, 150)))
    x = tensor(rng, "x", (1, rows, depth), dtype)
    return layer(rng, "FULLY_CONNECTED", x, (units, depth), keep_num_dims=bool(rng.integers(2)))


def _windowed(rng, dtype, channels=None):
    size, least, attrs = window(rng)
    shape = image(rng, dtype, channels, least=np.add(least, 4)).shape
    return tensor(rng, "x", shape, dtype), size, attrs


def convolution(rng, dtype):
    x, size, attrs = _windowed(rng, dtype, pick(rng, (1, 3, None, None)))
    return layer(rng, "CONV_2D", x, (pick(rng, CHANNELS), *size, x.shape[3]), **attrs)


def depthwise(rng, dtype):
    x, size, attrs = _windowed(rng, dtype)
    return layer(rng, "DEPTHWISE_CONV_2D", x, (1, *size, x.shape[3]), 3, **attrs)


def winograd(rng, dtype):
    """A 3x3 convolution that is large enough for that form."""
    channels, filters = pair(rng, CHANNELS[5:])
    x = tensor(rng, "x", (1, *pair(rng, (9, 10, 13, 16)), channels), dtype)
    attrs = {"stride": (1, 1), "padding": pick(rng, ("SAME", "VALID"))}
    return layer(rng, "CONV_2D", x, (filters, 3, 3, channels), **attrs)


def pooling(rng, dtype):
    x = tensor(rng, "x", image(rng, dtype).shape, dtype)
    attrs = {"window": pair(rng, (1, 2, 3)), "stride": pair(rng, (1, 2)), "activation": activation(rng)}
    op = pick(rng, ("MAX_POOL_2D", "AVERAGE_POOL_2D"))
    return single_operator(op, [x], (x.dtype, x.scale, x.zero_point), padding="SAME", **attrs)


def _constant(rng, x):
    data = random_values(rng, x.shape, x.dtype)
    return Tensor.constant(x.name, data, scale=x.scale, zero_point=x.zero_point)


def matmul(rng, dtype, adjoints=None, shared=False):
    """Of two stacks of matrices, or of a stack and one constant matrix."""
    dtype = "int8" if dtype == "uint8" else dtype
    adj_x, adj_y = adjoints or pair(rng, (False, True))
    rows, units, depth = (pick(rng, (1, 5, 16, 33, 70, 101)) for _ in range(3))
    a = tensor(rng, "a", (1, 2, *((depth, rows) if adj_x else (rows, depth))), dtype)
    b = tensor(rng, "b", (1, 1 if shared else 2, *((units, depth) if adj_y else (depth, units))), dtype)
    output = result(rng, dtype, reach(a) * reach(b) * np.sqrt(depth) / 2)
    operands = [a, _constant(rng, b) if shared else b]
    return single_operator("BATCH_MATMUL", operands, output, adj_x=adj_x, adj_y=adj_y)


def binary(rng, dtype, op=None, shapes=None):
    """Each operand may repeat along any axes, and one may be a constant."""
    op = op or pick(rng, ("ADD", "SUB", "MUL"))
    whole = image(rng, dtype).shape
    shapes = shapes or [[side if rng.random() < 0.7 else 1 for side in whole] for _ in range(2)]
    a, b = (tensor(rng, name, shape, dtype) for name, shape in zip("ab", shapes, strict=True))
    if OPERATORS[op].keeps_scale:
        output = (a.dtype, a.scale, a.zero_point)
        b = Tensor("b", b.shape, *output)
    else:
        sizes = {"MUL": reach(a) * reach(b), "SQUARED_DIFFERENCE": (reach(a) + reach(b)) ** 2}
        output = result(rng, dtype, sizes.get(op, reach(a) + reach(b)))
    b = _constant(rng, b) if b.shape[0] != 1 or rng.random() < 0.4 else b
    attrs = {"activation": activation(rng)} if "activation" in OPERATORS[op].attrs else {}
    return single_operator(op, pick(rng, ([a, b], [b, a])), output, **attrs)


def other_binary(rng, dtype):
    ops = ("MAXIMUM", "MINIMUM") if dtype == "uint8" else ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE")
    return binary(rng, dtype, pick(rng, ops))


def reduction(rng, dtype):
    x = tensor(rng, "x", image(rng, dtype).shape, dtype)
    operands = [x, indices(pick(rng, ([1, 2], [2, 1], [1], [2], [-1], [-1])))]
    output = result(rng, dtype, reach(x) / 2)
    return single_operator(
        pick(rng, ("MEAN", "MEAN", "SUM")), operands, output, keep_dims=bool(rng.integers(2))
    )


def _fixed(op, dtype):
    return dtype, *OPERATORS[op].scale[dtype]


def softmax(rng, dtype):
    x = tensor(rng, "x", (1, 3, 5, pick(rng, (*CHANNELS[1:], 197))), dtype)
    return single_operator("SOFTMAX", [x], _fixed("SOFTMAX", dtype), beta=pick(rng, (1.0, 0.3, 20.0)))


def sigmoid(rng, dtype):
    op = pick(rng, ("LOGISTIC", "TANH"))
    return single_operator(op, [tensor(rng, "x", image(rng, dtype).shape, dtype)], _fixed(op, dtype))


def curve(rng, dtype):
    x = tensor(rng, "x", image(rng, dtype).shape, dtype)
    op = pick(rng, ("RELU", "LEAKY_RELU") if dtype == "uint8" else ("GELU", "RSQRT", "EXP", "RELU"))
    return single_operator(op, [x], result(rng, dtype, reach(x)))


def quantize(rng, dtype, source=None):
    shape, source = image(rng, dtype, least=(3, 3)).shape, source or pick(rng, (*TYPES, "float32"))
    x = Tensor("x", shape, np.float32) if source == "float32" else tensor(rng, "x", shape, source)
    return single_operator("QUANTIZE", [x], result(rng, dtype, 2.0 if x.scale is None else reach(x)))


FAMILIES = (
    dense,
    convolution,
    depthwise,
    winograd,
    pooling,
    matmul,
    binary,
    other_binary,
    reduction,
    softmax,
    sigmoid,
    curve,
    quantize,
)


def large(rng):
    """Operators with work for several threads, at a batch of 35."""
    x = tensor(rng, "x", (1, 24, 24, 12), "int8")
    yield layer(rng, "CONV_2D", x, (20, 3, 3, 12))
    yield layer(rng, "CONV_2D", x, (20, 3, 3, 12), stride=(2, 1))
    yield layer(rng, "DEPTHWISE_CONV_2D", x, (1, 3, 3, 12), 3)
    yield dense(rng, "int16", (21, 70, 100))
    yield dense(rng, "int8", (1, 200, 530))
    yield dense(rng, "int8", (12, 40, 320))
    for other in ((1, 24, 24, 13), (1, 1, 1, 13), (24, 24, 1), (13,), (1, 1)):
        yield binary(rng, "int8", "MUL", [(1, 24, 24, 13), other])
    yield single_operator("SOFTMAX", [x], _fixed("SOFTMAX", "int8"))
    yield single_operator("QUANTIZE", [x], result(rng, "int8", reach(x)))
    yield single_operator("MAX_POOL_2D", [x], (x.dtype, x.scale, x.zero_point), window=(3, 3), stride=(1, 1))
    wide = tensor(rng, "x", (1, 90, 200), "int8")
    yield single_operator("MEAN", [wide, indices([2])], result(rng, "int8", reach(wide) / 2))
