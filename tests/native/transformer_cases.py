"""Random uses of what transformers need beyond 8-bit layers: int16, any broadcast, batched products and moves."""

import numpy as np
from native_cases import (
    CHANNELS,
    activation,
    convolution,
    dense,
    depthwise,
    image,
    in_a_run,
    join,
    mean,
    pick,
    pool,
    softmax,
)

from qjax.graph import Tensor
from support.graphs import indices, random_format, random_values, single_operator

PAIRS = ("ADD", "SUB", "MUL", "SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM")
FUNCTIONS = ("LOGISTIC", "TANH", "GELU", "EXP", "LOG", "RSQRT", "RELU", "SQRT", "LEAKY_RELU")


def format_of(tensor):
    return tensor.dtype, tensor.scale, tensor.zero_point


def held_constant(rng, tensor):
    data = random_values(rng, tensor.shape, tensor.dtype)
    return Tensor.constant(tensor.name, data, tensor.dtype, scale=tensor.scale, zero_point=tensor.zero_point)


def one_may_be_constant(rng, a, b):
    return pick(rng, ([a, b], [a, b], [a, held_constant(rng, b)], [held_constant(rng, a), b]))


def any_broadcast(rng, dtype, op=None, shapes=None):
    """Each operand may lack any axis of the other."""
    op = op or pick(rng, [name for name in PAIRS if (dtype, name) != ("uint8", "SQUARED_DIFFERENCE")])
    if shapes is None:
        shape = np.array(image(rng, dtype).shape)
        shapes = [tuple(np.where(rng.random(4) < share, 1, shape).tolist()) for share in (0.2, 0.5)]
        shapes = shapes[:: pick(rng, (1, -1))]
    a, b = (Tensor(name, shape, *random_format(rng, dtype)) for name, shape in zip("ab", shapes, strict=True))
    if op in ("MAXIMUM", "MINIMUM"):
        b = Tensor("b", b.shape, *format_of(a))
        return single_operator(op, one_may_be_constant(rng, a, b), format_of(a))
    steps, larger = np.ptp([np.iinfo(dtype).min, np.iinfo(dtype).max]), max(a.scale, b.scale)
    spread = {"MUL": steps / 2 * a.scale * b.scale, "SQUARED_DIFFERENCE": steps * larger**2}.get(op, larger)
    output = (a.dtype, spread * pick(rng, (0.1, 1, 2, 1.7)), random_format(rng, dtype)[2])
    attrs = {} if op == "SQUARED_DIFFERENCE" else {"activation": activation(rng)}
    return single_operator(op, one_may_be_constant(rng, a, b), output, **attrs)


def matmul(rng, dtype, sizes=None, second_type=None):
    rows, depth, columns = sizes or (
        pick(rng, CHANNELS),
        pick(rng, (*CHANNELS, 255, 600)),
        pick(rng, CHANNELS),
    )
    stacks = pick(rng, (((), ()), ((3,), (3,)), ((2, 1), (1, 3)), ((2,), (1,))))
    adj_x, adj_y = (bool(flag) for flag in rng.integers(2, size=2))
    a = Tensor("a", (1, *stacks[0], *(rows, depth)[:: -1 if adj_x else 1]), *random_format(rng, dtype))
    b_format = random_format(rng, second_type or dtype)
    b = Tensor("b", (1, *stacks[1], *(depth, columns)[:: -1 if adj_y else 1]), *b_format)
    spread = np.iinfo(b.dtype).max * a.scale * b.scale * np.sqrt(depth)
    output = (a.dtype, spread * pick(rng, (0.2, 1, 3)), random_format(rng, dtype)[2])
    return single_operator("BATCH_MATMUL", one_may_be_constant(rng, a, b), output, adj_x=adj_x, adj_y=adj_y)


def matmul_by_bytes(rng, dtype):
    return matmul(rng, dtype, second_type="int8")


def total(rng, dtype):
    x = image(rng, dtype)
    output = (x.dtype, x.scale * pick(rng, (1, 2.5, 9)), random_format(rng, dtype)[2])
    return single_operator(
        "SUM", [x, indices(pick(rng, ([1, 2], [2], [-1], [2, 3])))], output, keep_dims=True
    )


def function_of_int16(rng, dtype, op=None, shape=None):
    op = op or pick(rng, FUNCTIONS)
    scale = pick(rng, (2.0**-12, 2.0**-11, *[random_format(rng, dtype, 1e-5, 3e-3)[1]] * 4))
    x = Tensor("x", shape or image(rng, dtype).shape, dtype, scale, 0)
    scales = {"LOGISTIC": 2.0**-15, "TANH": 2.0**-15, "RSQRT": 1e-5 / np.sqrt(scale), "LOG": 3e-4}
    output = (x.dtype, scales.get(op, scale * pick(rng, (0.4, 1, 1.3))), 0)
    return single_operator(op, [x], output, **({"alpha": 0.2} if op == "LEAKY_RELU" else {}))


def requantize(rng, dtype):
    """To or from int16."""
    source, target = (dtype, "int16")[:: pick(rng, (1, -1))]
    x = image(rng, source)
    gain = np.iinfo(target).max / np.iinfo(source).max * pick(rng, (0.3, 1, 1.9))
    return single_operator("QUANTIZE", [x], (np.dtype(target), x.scale / gain, random_format(rng, target)[2]))


def softmax_to_int16(rng, dtype):
    x = Tensor("x", (1, 7, pick(rng, (*CHANNELS, 300))), *random_format(rng, dtype))
    return single_operator("SOFTMAX", [x], (np.int16, 1 / 65536, -32768))


def transpose(rng, dtype):
    x = Tensor(
        "x", (1, *(pick(rng, CHANNELS[:9]) for _ in range(rng.integers(2, 5)))), *random_format(rng, dtype)
    )
    return single_operator(
        "TRANSPOSE", [x, indices([0, *rng.permutation(len(x.shape) - 1) + 1])], format_of(x)
    )


def box(rng, dtype):
    """A slice, whose strides may be negative."""
    x = image(rng, dtype, least=(2, 2))
    begin = np.array([rng.integers(side) for side in x.shape])
    if rng.random() < 0.4:
        size = [pick(rng, (-1, 1, side - start)) for side, start in zip(x.shape, begin, strict=True)]
        return single_operator("SLICE", [x, indices(begin), indices(size)], format_of(x))
    bounds = [indices(values) for values in (begin, [0] * 4, [1, *rng.choice([1, 1, 2, -1, -3], 3)])]
    return single_operator("STRIDED_SLICE", [x, *bounds], format_of(x), end_mask=15)


def join_with_a_constant(rng, dtype):
    x, axis = image(rng, dtype), pick(rng, (1, 2, 3))
    token = held_constant(rng, Tensor("token", (*x.shape[:axis], 2, *x.shape[axis + 1 :]), *format_of(x)))
    return in_a_run(
        single_operator("CONCATENATION", pick(rng, ([token, x], [x, token])), format_of(x), axis=axis)
    )


def pad(rng, dtype):
    x = image(rng, dtype)
    widths = indices([[0, 0], *rng.integers(3, size=(2, 2)), [0, 0]])
    return in_a_run(single_operator("PAD", [x, widths], format_of(x)))


OF_BOTH_WIDTHS = (any_broadcast, matmul, total, requantize, transpose, box, join_with_a_constant)
OF_INT16 = (convolution, depthwise, dense, pool, mean, softmax, join, pad, function_of_int16, matmul_by_bytes)
CASES = [
    *((family, "int8") for family in (*OF_BOTH_WIDTHS, softmax_to_int16)),
    *((family, "uint8") for family in (any_broadcast, total, requantize)),
    *((family, "int16") for family in (*OF_BOTH_WIDTHS, *OF_INT16)),
]
