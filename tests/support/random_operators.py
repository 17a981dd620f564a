"""Graphs of one random operator, with realistic scales. Nothing here traces with JAX.

`random_operator(rng)` is small, and of a type that some runtime defines. With `limits=True` its sizes and
attributes lie around the NPUs' limits, and it may have any type or lack a scale.
"""

import math

import numpy as np

from qjax.graph import Graph, Node, Tensor

ALL, SIGNED, BYTES = "int8 uint8 int16", "int8 int16", "int8 uint8"
MAKERS = {}
"""By operator: its usual types, and the function that draws its operands, result shapes and attributes."""

FIXED = {
    "LOGISTIC": {"int8": (2**-8, -128), "uint8": (2**-8, 0), "int16": (2**-15, 0)},
    "SOFTMAX": {"int8": (2**-8, -128), "uint8": (2**-8, 0), "int16": (2**-15, 0)},
    "TANH": {"int8": (2**-7, 0), "uint8": (2**-7, 128), "int16": (2**-15, 0)},
    "L2_NORMALIZATION": {"int8": (2**-7, 0), "uint8": (2**-7, 128)},
    "LOG_SOFTMAX": {"int8": (2**-4, 127), "uint8": (2**-4, 255)},
}


class Draw:
    """The random choices for one operator."""

    def __init__(self, rng, op, dtype, limits):
        self.rng, self.op, self.dtype, self.limits = rng, op, np.dtype(dtype), limits
        self.count = 0

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def rarely(self, probability=0.1):
        return self.limits and self.chance(probability)

    def near(self, *limits):
        return self.pick(*limits) + self.between(-1, 1)

    def shape(self, rank=None, long=(65536,)):
        """Mostly with a batch of 1. Around the limits, one axis may be about as long as one of `long`."""
        if rank is None:
            rank = self.pick(1, 2, 3, 4, 4, 4, 5, 6) if self.limits else self.pick(2, 3, 4, 4)
        stretched = bool(long) and self.rarely(0.25)
        shape = [self.between(1, 2 if stretched else 4 if rank > 4 else 9) for _ in range(rank)]
        if rank > 1 and not self.rarely(0.25):
            shape[0] = 1
        if stretched:
            # Vela unrolls the axes before the last three, which takes minutes if they are long.
            axis = self.between(max(int(rank > 1), rank - 3), rank - 1)
            shape[axis] = self.near(*long)
            if shape[axis] > 65000 and axis > 1 and rank <= 4 and self.chance(0.4):
                shape[axis - 1 : axis + 1] = 256, self.near(256)
        elif rank <= 4 and self.chance(0.3):
            shape[-1] = self.between(10, 40)
        return tuple(shape)

    def axis(self, rank):
        return self.between(0 if self.limits or rank == 1 else 1, rank - 1)

    def format(self, span=None):
        """A scale and a zero point for values that range over about `span`."""
        if self.dtype.name not in ALL or self.rarely(0.01):
            return {}
        steps = 2 ** (8 * self.dtype.itemsize)
        scale = (span or 8.0) * math.exp(self.rng.uniform(-1, 1)) / steps
        zero_point = np.iinfo(self.dtype).min + self.pick(0, steps // 2, self.between(0, 255))
        return {"scale": scale, "zero_point": 0 if steps > 256 else zero_point}

    def tensor(self, shape, dtype=None, **fields):
        self.count += 1
        return Tensor(f"tensor_{self.count}", shape, self.dtype if dtype is None else dtype, **fields)

    def values(self, shape, dtype):
        if np.dtype(dtype).kind in "fb":
            return self.rng.standard_normal(shape).round().astype(dtype)
        info = np.iinfo(dtype)
        return self.rng.integers(max(info.min, -32767), min(info.max, 32767), shape, dtype, endpoint=True)

    def input(self, shape, constant=False, **fields):
        data = self.values(shape, self.dtype) if constant else None
        return self.tensor(shape, data=data, **(fields or self.format()))

    def like(self, x, shape, constant=False):
        data = self.values(shape, x.dtype) if constant else None
        return self.tensor(shape, x.dtype, scale=x.scale, zero_point=x.zero_point, data=data)

    def output(self, shape, span=None):
        if fixed := FIXED.get(self.op, {}).get(self.dtype.name):
            return self.tensor(shape, scale=fixed[0], zero_point=fixed[1])
        return self.tensor(shape, **self.format(span))

    def integers(self, values):
        values = np.asarray(values, np.int32)
        return self.tensor(values.shape, np.int32, data=values)

    def activation(self):
        return self.pick("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")

    def weighted(self, x, shape, axis, out_shape):
        """Weights with `shape[axis]` channels, a bias and the result."""
        channels, fan_in = shape[axis], math.prod(shape) // shape[axis]
        output = self.output(out_shape, 8.0)
        if self.dtype.kind == "f":
            return self.input(shape, True), self.input((channels,), True), output
        legacy = self.dtype == np.uint8
        count = 1 if legacy or self.chance(0.2) else channels
        scale = np.exp(self.rng.uniform(-1, 0.5, count)) / (127 * math.sqrt(fan_in))
        data = self.rng.integers(-127, 128, shape, np.int8)
        data = (data.view(np.uint8) ^ 128) if legacy else data
        data = None if self.rarely(0.06) else data
        zero_point = self.between(100, 156) if legacy else 0
        weights = self.tensor(
            shape, np.uint8 if legacy else np.int8, scale=scale, zero_point=zero_point, axis=axis, data=data
        )
        wide = np.int64 if self.dtype == np.int16 and not self.rarely() else np.int32
        product = np.float32(x.scale or 1) * np.asarray(weights.scale, np.float32)
        data = np.round(self.rng.standard_normal(channels) / product).clip(-(2**30), 2**30).astype(wide)
        if wide == np.int64 and self.rarely(0.3):
            data[0] = self.near(2**40, 2**48)
        bias = self.tensor((channels,), wide, scale=product, data=None if self.rarely(0.03) else data)
        return weights, None if self.rarely() else bias, output

    def window(self, large):
        """An input's height and width, the output's, a kernel and the attributes."""
        kernel = [self.between(1, 5), self.between(1, 5)]
        if self.rarely(0.4):
            kernel[self.between(0, 1)] = self.near(*large)
        stride = [self.between(1, self.pick(2, 3, 6) if self.limits else 3) for _ in range(2)]
        stride = stride[:1] * 2 if self.chance(0.5) else stride
        dilated = "CONV" in self.op and self.chance(0.3)
        dilation = [self.between(1, 4 if self.limits else 3) if dilated else 1 for _ in range(2)]
        padding = self.pick("SAME", "VALID")
        reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
        sizes = [(r if padding == "VALID" or self.chance(0.7) else 1) + self.between(0, 10) for r in reach]
        spans = zip(sizes, reach if padding == "VALID" else (1, 1), stride, strict=True)
        attrs = {"stride": tuple(stride), "padding": padding, "activation": self.activation()}
        attrs |= {"dilation": tuple(dilation)} if "CONV" in self.op else {"window": tuple(kernel)}
        return sizes, [(size - r) // step + 1 for size, r, step in spans], kernel, attrs

    def batch(self):
        return 2 if self.rarely() else 1


def makes(ops, types=ALL):
    def register(maker):
        MAKERS.update({op: (types.split(), maker) for op in ops.split()})
        return maker

    return register


@makes("CONV_2D DEPTHWISE_CONV_2D")
def _convolution(d):
    sizes, out_sizes, kernel, attrs = d.window((8, 16, 64))
    batch, channels, groups = d.batch(), d.pick(1, 3, 8, d.between(1, 20)), d.pick(2, 3) if d.rarely() else 1
    if d.op == "CONV_2D":
        shape, axis = (groups * d.between(1, 20 // groups), *kernel, channels), 0
    else:
        shape, axis = (1, *kernel, channels * groups * d.pick(1, 1, 1, 2, 3)), 3
    x = d.input((batch, *sizes, channels * groups))
    *operands, y = d.weighted(x, shape, axis, (batch, *out_sizes, shape[axis]))
    return [x, *operands], [y], attrs


@makes("TRANSPOSE_CONV")
def _transposed_convolution(d):
    stride = [d.between(1, 4 if d.limits else 2) for _ in range(2)]
    stride = stride[:1] * 2 if d.chance(0.6) or not d.limits else stride
    kernel, sizes = (
        [d.pick(1, d.between(1, 5)) if d.limits else d.between(1, 5) for _ in "hw"] for _ in "ks"
    )
    padding, extra = d.pick("SAME", "VALID"), d.rarely()
    out_sizes = [
        size * step - extra * (step > 1) if padding == "SAME" else size * step + max(k - step, 0)
        for size, step, k in zip(sizes, stride, kernel, strict=True)
    ]
    x = d.input((d.batch(), *sizes, d.between(1, 12)))
    out_shape = (x.shape[0], *out_sizes, d.between(1, 12))
    weights, bias, y = d.weighted(x, (out_shape[3], *kernel, x.shape[3]), 0, out_shape)
    attrs = {"stride": tuple(stride), "padding": padding, "activation": d.activation()}
    return [d.integers(out_shape), weights, x, *filter(None, [bias])], [y], attrs


@makes("FULLY_CONNECTED")
def _dense(d):
    shape, keep = d.shape(long=()), d.chance(0.5)
    shape = (1, d.near(65536, 130000, 131500)) if d.rarely(0.15) else shape
    x, channels = d.input(shape), d.between(1, 2 if shape[-1] > 100 else 24)
    out_shape = (*shape[:-1], channels) if keep else (math.prod(shape[:-1]), channels)
    *operands, y = d.weighted(x, (channels, shape[-1]), 0, out_shape)
    return [x, *operands], [y], {"keep_num_dims": keep, "activation": d.activation()}


@makes("BATCH_MATMUL", SIGNED)
def _matmul(d):
    *outer, rows, depth = d.shape(d.between(2, 5) if d.limits else d.between(3, 4), long=())
    columns, adj_x, adj_y = d.between(1, 9), d.chance(0.3), d.chance(0.5)
    if d.rarely():
        outer, rows, depth, columns = [], 1, d.near(65536), 2
    other = [1] * len(outer) if d.rarely(0.3) else outer
    a = d.input((*outer, *(rows, depth)[:: -1 if adj_x else 1]))
    b = d.input((*other, *(depth, columns)[:: -1 if adj_y else 1]), d.chance(0.2))
    return (
        [a, b],
        [d.output((*outer, rows, columns), 30 * math.sqrt(depth))],
        {"adj_x": adj_x, "adj_y": adj_y},
    )


@makes("MAX_POOL_2D AVERAGE_POOL_2D")
def _pool(d):
    sizes, out_sizes, _, attrs = d.window((8, 9, 256))
    x = d.input((d.batch(), *sizes, d.between(1, 20)))
    return [x], [d.like(x, (x.shape[0], *out_sizes, x.shape[3]))], attrs


def _broadcasting(d):
    shape = d.shape()
    narrow = tuple(d.pick(1, size) for size in shape)
    other = d.pick(shape, shape, narrow, shape[-1:], ())
    constant = d.chance(0.3) or (len(other) < len(shape) and not d.rarely(0.5))
    operands = [(tuple(d.pick(1, s) if n > 1 else s for s, n in zip(shape, narrow, strict=True)), False)]
    operands = [*(operands if other is narrow else [(shape, False)]), (other, constant)]
    return shape, operands[:: d.pick(1, 1, -1)]


@makes("ADD SUB MUL")
@makes("SQUARED_DIFFERENCE", SIGNED)
@makes("DIV", "int8 int32")
def _arithmetic(d):
    shape, operands = _broadcasting(d)
    attrs = {} if d.op == "SQUARED_DIFFERENCE" else {"activation": d.activation()}
    attrs |= {"pot_scale_int16": False} if d.op in ("ADD", "SUB") else {}
    y = d.output(shape, 12 if d.op in ("ADD", "SUB") else 40)
    return [d.input(*operand) for operand in operands], [y], attrs


@makes("MAXIMUM MINIMUM")
def _extremum(d):
    shape, operands = _broadcasting(d)
    y = d.output(shape)
    return [d.input(*operand) if d.rarely() else d.like(y, *operand) for operand in operands], [y], {}


@makes("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", "int8 int32")
@makes("LOGICAL_AND LOGICAL_OR", "bool")
def _comparison(d):
    shape, operands = _broadcasting(d)
    return [d.input(*operand) for operand in operands], [d.tensor(shape, bool)], {}


@makes("SELECT SELECT_V2", SIGNED)
def _select(d):
    y = d.output(d.shape())
    other = d.like(y, (), True) if d.op == "SELECT_V2" and d.chance(0.5) else d.like(y, y.shape)
    mask = d.tensor(y.shape, bool, data=d.values(y.shape, bool) if d.chance(0.3) else None)
    return [mask, d.like(y, y.shape), other], [y], {}


@makes("RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU LOGISTIC TANH SOFTMAX")
@makes("HARD_SWISH GELU L2_NORMALIZATION LOG_SOFTMAX", BYTES)
@makes("ABS EXP LOG RSQRT SQRT", SIGNED)
@makes("ELU", "int8")
@makes("NEG", "int32")
@makes("SIN FLOOR", "float32")
@makes("LOGICAL_NOT", "bool")
def _unary(d):
    x = d.input(d.shape(long=(256, 65536)))
    if d.op in ("LOG", "RSQRT", "SQRT") and x.scale:
        x = d.input(x.shape, scale=x.scale, zero_point=0 if d.dtype == np.int16 else np.iinfo(d.dtype).min)
    keeps = d.op.startswith("RELU") and (d.op != "RELU" or d.chance(0.5))
    attrs = {
        "LEAKY_RELU": {"alpha": d.pick(0.01, 0.2, 0.5, *(0.0, 1.0, 1.5, -0.5) * d.limits)},
        "SOFTMAX": {"beta": d.pick(1.0, 1.0, 0.5)},
        "GELU": {"approximate": d.chance(0.5)},
    }
    return [x], [d.like(x, x.shape) if keeps else d.output(x.shape)], attrs.get(d.op, {})


@makes("PRELU", BYTES)
def _prelu(d):
    x = d.input(d.shape(long=()))
    shape = d.pick(x.shape[-1:], (1,) * len(x.shape[1:-1]) + x.shape[-1:], (1,))
    y = d.output(x.shape)
    d.dtype = np.dtype(np.int8) if d.dtype == np.int16 else d.dtype
    return [x, d.input(shape, not d.rarely(), **d.format(d.pick(0.5, 3)))], [y], {}


@makes("QUANTIZE")
@makes("CAST", "int8 int32")
@makes("DEQUANTIZE")
def _conversion(d):
    x = d.input(d.shape(), **({"scale": 1e-7} if (d.op, d.dtype) == ("QUANTIZE", np.int32) else {}))
    usual = {"int8": ALL, "uint8": BYTES, "int16": SIGNED}.get(d.dtype.name, "int8").split()
    choices = {"DEQUANTIZE": ["float32"], "CAST": ["int8", "int16", "int32", "bool", "float32"]}
    d.dtype = np.dtype(d.pick(*choices.get(d.op, [*usual, *["int32", "uint8", "int16"] * d.rarely(0.3)])))
    scaled = d.op == "QUANTIZE" and d.dtype == np.int32
    return [x], [d.tensor(x.shape, scale=1e-4) if scaled else d.output(x.shape)], {}


@makes("MEAN SUM REDUCE_MAX REDUCE_MIN")
@makes("REDUCE_ALL REDUCE_ANY", "bool")
def _reduction(d):
    shape, keep = d.shape(long=(4096, 4096, 65536)), d.chance(0.5)
    axes = sorted({d.axis(len(shape)) for _ in range(d.between(1, 3))})
    if d.rarely(0.05):
        shape, axes = (1, 256, d.near(256), 2), [1, 2]
    out_shape = tuple(1 if i in axes else size for i, size in enumerate(shape) if keep or i not in axes)
    x, count = d.input(shape), math.prod(shape[axis] for axis in axes)
    y = d.like(x, out_shape) if "REDUCE" in d.op else d.output(out_shape, 4 * count ** (d.op == "SUM"))
    return [x, d.integers([axis - len(shape) * d.chance(0.2) for axis in axes])], [y], {"keep_dims": keep}


@makes("ARG_MAX ARG_MIN", BYTES)
def _arg_max(d):
    x = d.input(d.shape(long=(127, 127, 32768)))
    axis, wide = d.pick(len(x.shape) - 1, d.axis(len(x.shape))), d.rarely(0.3)
    y = d.tensor(x.shape[:axis] + x.shape[axis + 1 :], np.int64 if wide else np.int32)
    return [x, d.integers(axis)], [y], {"output_type": 4 if wide else 2}


@makes("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR")
def _resize(d):
    aligned, centred = d.pick((False, False), (True, False), (False, True), *[(True, True)] * d.rarely())
    sizes = [d.between(1, 6), d.between(1, 6)]
    factors = [d.pick(2, 2, 4, *(1, 3, 8, 16) * d.limits)] * 2
    if d.rarely(0.3):
        factors[d.between(0, 1)] = d.pick(1, 1, 2, 0.5, 1.5, 1024, 2048, 4096)
    pairs = zip(sizes, factors, strict=True)
    out_sizes = [max(int((size - aligned) * factor + aligned), 1) for size, factor in pairs]
    x = d.input((d.batch(), *sizes, d.between(1, 2 if max(factors) > 16 else 20)))
    y = d.like(x, (x.shape[0], *out_sizes, x.shape[3]))
    return [x, d.integers(out_sizes)], [y], {"align_corners": aligned, "half_pixel_centers": centred}


@makes("RESHAPE SQUEEZE EXPAND_DIMS")
def _reshape(d):
    shape = d.shape()
    axis = d.between(1, len(shape))
    longer = (*shape[:axis], 1, *shape[axis:])
    if d.op == "SQUEEZE":
        x = d.input(longer)
        return [x], [d.like(x, shape)], {"squeeze_dims": (axis,)}
    x, flat = d.input(shape), (shape[0], math.prod(shape[1:]))
    target = longer if d.op == "EXPAND_DIMS" else d.pick(flat, (shape[0], *shape[:0:-1]), longer)
    return [x, d.integers(axis if d.op == "EXPAND_DIMS" else target)], [d.like(x, target)], {}


@makes("TRANSPOSE")
def _transpose(d):
    x = d.input(d.shape(long=(16384, 32768, 65536)))
    kept = int(not d.rarely(0.3))
    order = [*range(kept), *(d.rng.permutation(len(x.shape) - kept) + kept)]
    return [x, d.integers(order)], [d.like(x, [x.shape[axis] for axis in order])], {}


@makes("PAD PADV2 MIRROR_PAD")
def _pad(d):
    x, mode = d.input(d.shape()), d.between(0, 1)
    room = [min(size - 1 + mode, 3) if d.op == "MIRROR_PAD" else 3 for size in x.shape]
    room[0] *= d.rarely(0.3)
    pads = [[d.pick(0, d.between(0, most)) for _ in range(2)] for most in room]
    y = d.like(x, [size + sum(pad) for size, pad in zip(x.shape, pads, strict=True)])
    value = [d.like(x, (), not d.rarely())] if d.op == "PADV2" else []
    return (
        [x, d.integers(pads), *value],
        [y],
        {"mode": ("REFLECT", "SYMMETRIC")[mode]} if d.op[0] == "M" else {},
    )


@makes("SLICE STRIDED_SLICE")
def _slice(d):
    x = d.input(d.shape())
    begin = [d.pick(0, d.between(0, size - 1)) for size in x.shape]
    end = [d.pick(size, d.between(start + 1, size)) for start, size in zip(begin, x.shape, strict=True)]
    if d.op == "SLICE":
        sizes = np.subtract(end, begin)
        start = d.tensor((len(begin),), np.int32) if d.rarely() else d.integers(begin)
        return [x, start, d.integers(sizes)], [d.like(x, sizes)], {}
    rank = len(x.shape)
    strides = [d.pick(1, 2, 3, 4) if rank - i in (2, 3) or d.rarely() else 1 for i in range(rank)]
    sizes, attrs = [len(range(*bounds)) for bounds in zip(begin, end, strides, strict=True)], {}
    axis = d.axis(rank)
    if d.rarely():
        strides[axis], sizes[axis] = -1, x.shape[axis]
        attrs = {"begin_mask": 1 << axis, "end_mask": 1 << axis}
    elif d.chance(0.2) and rank > 1:
        strides[axis], end[axis], attrs = 1, begin[axis] + 1, {"shrink_axis_mask": 1 << axis}
        del sizes[axis]
    return [x, *map(d.integers, (begin, end, strides))], [d.like(x, sizes)], attrs


def _resized(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@makes("CONCATENATION SPLIT SPLIT_V PACK UNPACK")
def _join(d):
    shape = d.shape()
    axis, count = d.axis(len(shape)), d.between(2, 4)
    sizes = [d.between(1, 17)] * count if d.op == "SPLIT" else [d.between(1, 17) for _ in range(count)]
    stacked = d.op.endswith("PACK")
    whole = d.input(_resized(shape, axis, count if stacked else sum(sizes)))
    pieces = [d.like(whole, _resized(shape, axis, *[size] * (not stacked))) for size in sizes]
    if d.op == "CONCATENATION" and d.rarely():
        pieces[0] = d.input(pieces[0].shape)
    return {
        "CONCATENATION": (pieces, [whole], {"axis": axis}),
        "PACK": (pieces, [whole], {"axis": axis, "values_count": count}),
        "UNPACK": ([whole], pieces, {"axis": axis, "num": count}),
        "SPLIT": ([d.integers(axis), whole], pieces, {"num_splits": count}),
        "SPLIT_V": ([whole, d.integers(sizes), d.integers(axis)], pieces, {"num_splits": count}),
    }[d.op]


@makes("TILE REVERSE_V2 GATHER")
def _rearrange(d):
    x = d.input(d.shape(long=()))
    axis = d.axis(len(x.shape))
    if d.op == "REVERSE_V2":
        return [x, d.integers([axis])], [d.like(x, x.shape)], {}
    if d.op == "TILE":
        repeats = [d.pick(1, 1, 2, 3) if i or d.rarely() else 1 for i in range(len(x.shape))]
        return [x, d.integers(repeats)], [d.like(x, np.multiply(x.shape, repeats))], {}
    indices = d.integers(d.rng.integers(0, x.shape[axis], d.between(1, 5)))
    indices = d.tensor(indices.shape, d.pick(np.int32, np.int32, np.int64)) if d.rarely(0.4) else indices
    return [x, indices], [d.like(x, _resized(x.shape, axis, *indices.shape))], {"axis": axis}


@makes("SCATTER_ND", "int8")
def _scatter(d):
    rows, tail = d.between(2, 9), d.shape(d.between(1, 3), long=())
    indices = d.integers(d.rng.choice(rows, (d.between(1, rows), 1), replace=d.rarely(0.3)))
    indices = d.tensor(indices.shape, np.int32) if d.rarely() else indices
    x = d.input((indices.shape[0], *tail))
    return [indices, x, d.integers((rows, *tail))], [d.like(x, (rows, *tail))], {}


@makes("SPACE_TO_DEPTH DEPTH_TO_SPACE", BYTES)
def _blocks(d):
    block, (batch, height, width, depth) = d.between(2, 3), d.shape(4, long=())
    shapes = [(batch, height * block, width * block, depth), (batch, height, width, depth * block**2)]
    before, after = shapes[:: 1 if d.op == "SPACE_TO_DEPTH" else -1]
    x = d.input(before)
    return [x], [d.like(x, after)], {"block_size": block}


OPERATORS = tuple(sorted(MAKERS))
# These have the most limits.
_FREQUENT = (
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "AVERAGE_POOL_2D", "MAX_POOL_2D"),
    *("MEAN", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "TRANSPOSE", "STRIDED_SLICE", "BATCH_MATMUL"),
)


def random_operator(rng, op=None, dtype=None, limits=False):
    op = op or str(rng.choice(OPERATORS + 4 * _FREQUENT))
    types, maker = MAKERS[op]
    if dtype is None:
        unusual = limits and types != ["bool"] and rng.random() < 0.2
        wide = ["float32"] if "CONV" in op or op == "FULLY_CONNECTED" else ["int32", "int32", "float32"]
        dtype = rng.choice([*ALL.split(), *wide] if unusual else types)
    inputs, outputs, attrs = maker(Draw(rng, op, dtype, limits))
    computed = [tensor for tensor in inputs if tensor is not None and tensor.data is None]
    return Graph(computed, outputs, [Node(op, inputs, outputs, attrs)])
