"""Integer models of clips, built layer by layer or at random, and the clips that a stream passes through."""

import numpy as np

from qjax.graph import Graph, Tensor
from qjax.graph.builder import Builder, replaced
from qjax.graph.names import Names
from qjax.targets import target

from .graphs import random_values


class ClipModel(Builder):
    """Its images are NHWC, with time along `axis`, 1 or 2. The scales keep the values spread over their type."""

    def __init__(self, rng, shape, axis=1, dtype=np.int8):
        super().__init__(names=Names())
        self.rng, self.axis, self.dtype = rng, axis, np.dtype(dtype)
        self.input = self.new_format("x", shape)

    def new_format(self, name="", shape=()):
        zero_point = int(self.rng.integers(-40, 40)) if self.dtype == np.int8 else 0
        scale = self.rng.uniform(2, 3) / np.iinfo(self.dtype).max
        return Tensor(name, shape, self.dtype, scale, zero_point)

    def graph(self, *outputs):
        return Graph([self.input], outputs, self.nodes).without_unused()

    def pair(self, time, other):
        return (time, other) if self.axis == 1 else (other, time)

    def weights(self, x, shape, axis=0):
        count = shape[axis]
        scales = self.rng.uniform(0.8, 1.2, count) / 70 / np.sqrt(np.prod(shape) / count)
        values = self.rng.integers(1, 128, shape) * self.rng.choice([-1, 1], shape)
        weights = Tensor.constant(self.name("weights"), values, np.int8, scale=scales, axis=axis)
        scales = np.float32(x.scale) * weights.scale
        bias = self.rng.normal(0, 0.3, count) / scales
        return weights, self.constant(bias, np.int32 if self.dtype == np.int8 else np.int64, scales)

    def window(self, op, inputs, depth, span, stride, padding, **attrs):
        sides = zip(inputs[0].shape[1:3], span, stride, strict=True)
        sizes = [(size - (1 if padding == "SAME" else k)) // step + 1 for size, k, step in sides]
        return self.op(op, inputs, (1, *sizes, depth), stride=stride, padding=padding, **attrs)

    def conv(self, x, size, filters=None, stride=1, dilation=1, padding="VALID", across=1, activation="NONE"):
        """Without `filters` it is depthwise. CAUSAL pads before the clip, and on both sides across it."""
        span = (size - 1) * dilation + 1
        if padding == "CAUSAL":
            pads = self.pair((span - 1, 0), ((across - 1) // 2, across // 2))
            x, padding = self.pad(x, [(0, 0), *pads, (0, 0)]), "VALID"
        kernel, depth = self.pair(size, across), x.shape[3]
        weights = (
            self.weights(x, (filters, *kernel, depth)) if filters else self.weights(x, (1, *kernel, depth), 3)
        )
        return self.window(
            "CONV_2D" if filters else "DEPTHWISE_CONV_2D",
            (x, *weights),
            filters or depth,
            self.pair(span, across),
            self.pair(stride, 1),
            padding,
            dilation=self.pair(dilation, 1),
            activation=activation,
            like=self.new_format(),
        )

    def pool(self, op, x, size, stride=1, padding="VALID", across=1):
        window = self.pair(size, across)
        return self.window(op, [x], x.shape[3], window, self.pair(stride, 1), padding, window=window)

    def dense(self, x, units, keep=True):
        """Without `keep`, the result is a matrix, as TensorFlow's converter leaves it."""
        shape = (*x.shape[:-1], units) if keep else (x.size // x.shape[-1], units)
        inputs = x, *self.weights(x, (units, x.shape[-1]))
        return self.op("FULLY_CONNECTED", inputs, shape, keep_num_dims=keep, like=self.new_format())

    def combine(self, op, a, b):
        return self.binary(op, a, b, like=self.new_format())

    def reduce(self, op, x, *axes):
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        like = self.new_format() if op == "MEAN" else x
        return self.op(op, (x, self.integers(axes)), shape, keep_dims=True, like=like)

    def crop(self, x, start, stop, step=1):
        bounds = replaced((0,) * 4, self.axis, start), replaced(x.shape, self.axis, stop)
        shape = replaced(x.shape, self.axis, len(range(x.shape[self.axis])[start:stop:step]))
        operands = map(self.integers, (*bounds, replaced((1,) * 4, self.axis, step)))
        return self.op("STRIDED_SLICE", (x, *operands), shape)

    def last(self, x, count=1):
        return self.slice(x, {self.axis: (x.shape[self.axis] - count, count)})

    def flat(self, x):
        return self.reshape(x, (1, x.size))


def random_clip_model(seed):
    """A graph that can be streamed, its axis of time, and a count of frames that its strides divide."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    axis, bands = pick(1, 2), pick(1, 1, 4)
    sides = int(rng.integers(12, 34)), bands
    m = ClipModel(rng, (1, *sides[:: 3 - 2 * axis], pick(2, 3)), axis, pick(np.int8, np.int8, np.int16))
    x, hop, other = m.input, 1, 3 - axis

    def convolved(x, filters, stride=1):
        size, dilation = pick(1, 2, 3, 3, 4), pick(1, 1, 2, 3, 5)
        fits = (size - 1) * dilation + 4 < x.shape[axis]
        padding = pick("VALID", "CAUSAL") if fits else "CAUSAL"
        across = pick(1, 3) if padding == "CAUSAL" and bands > 1 else 1
        return m.conv(x, size, filters, stride, dilation, padding, across, pick("NONE", "NONE", "RELU"))

    for number in range(rng.integers(2, 6)):
        m.layer, length, depth = f"layer_{number}", x.shape[axis], x.shape[3]
        stride = pick(1, 1, 2, 3) if length > 9 and hop < 3 else 1
        match pick("conv", "conv", "strided", "pool", "residual", "branches", "dense", "norm", "odd"):
            case "conv":
                x = convolved(x, pick(None, 3, 4))
            case "strided":
                x, hop = convolved(x, pick(None, 3, 4), stride), hop * stride
            case "pool" if length > 5:
                op = pick("MAX_POOL_2D", "AVERAGE_POOL_2D")
                x, hop = m.pool(op, x, pick(2, 3), stride), hop * stride
            case "residual":
                y = convolved(convolved(x, 3), depth)
                start = pick(length - y.shape[axis], (length - y.shape[axis]) // 2)
                x = m.combine(pick("ADD", "ADD", "MUL"), y, m.crop(x, start, start + y.shape[axis]))
            case "branches" if depth > 1:
                parts = [convolved(part, None) for part in m.split(x, 3, [1, depth - 1])]
                like, shortest = m.new_format(), min(part.shape[axis] for part in parts)
                x = m.concat([m.op("QUANTIZE", [m.last(y, shortest)], like=like) for y in parts], 3)
            case "dense":
                rows = m.reshape(x, pick(x.shape, (x.size // depth, depth)))
                x = m.reshape(m.dense(rows, 4, pick(True, False)), (*x.shape[:3], 4))
            case "norm":
                x = m.combine("SUB", x, m.reduce("MEAN", x, 3 if depth > 1 else other))
            case "odd" if length > 5:
                match pick("transposed", "across", "chomped", "replicated", "blocks", "subsampled"):
                    case "transposed":
                        y = m.op("TANH", [m.transpose(x, (0, 3, 1, 2))], like=_tanh_format(m.dtype))
                        x = m.transpose(y, (0, 2, 3, 1))
                    case "across":
                        x = m.conv(x, 1, 3, padding="SAME", across=3)
                    case "chomped":
                        y = m.conv(x, 3, 3, stride, padding="SAME", across=3)
                        x, hop = m.crop(y, 0, -1), hop * stride
                    case "replicated":
                        x = m.conv(m.concat([m.crop(x, 0, 1), m.crop(x, 0, 1), x], axis), 3, 3)
                    case "blocks" if stride > 1 and (axis == 2 or bands == 1):
                        blocks = replaced(x.shape[:3], axis, length // stride)
                        x, hop = (
                            m.reshape(m.last(x, blocks[axis] * stride), (*blocks, depth * stride)),
                            hop * stride,
                        )
                    case "subsampled":
                        x, hop = m.crop(x, 1, length, stride), hop * stride
    m.layer = "head"
    heads = {
        "sequence": lambda: m.dense(x, 3),
        "last": lambda: m.dense(m.flat(m.last(x)), 3),
        "mean": lambda: m.reduce("MEAN", x, *pick([axis], [1, 2])),
        "max": lambda: m.pool("MAX_POOL_2D", x, x.shape[axis], x.shape[axis]),
        "peak": lambda: m.pool("MAX_POOL_2D", x, x.shape[axis], across=x.shape[other]),
        "dense": lambda: m.dense(m.flat(x), 3),
    }
    outputs = [heads[name]() for name in rng.choice(list(heads), pick(1, 1, 2), replace=False)]
    return m.graph(*outputs).replace(target=pick(None, target("ethos-u55-128"))), axis, hop * pick(1, 1, 2)


def arbitrary_clip_model(seed):
    """Layers and moves along any axis, with no regard for time: a graph, its axis of time, and a count of frames."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def divisor(number):
        return pick(*(each for each in range(1, number + 1) if number % each == 0))

    time = pick(1, 2)
    sides = pick(12, 16, 18, 24), pick(1, 2, 4)
    m = ClipModel(rng, (1, *sides[:: 3 - 2 * time], pick(2, 4)), time)
    x = m.input
    for _ in range(rng.integers(2, 7)):
        axis = pick(time, time, 1, 2, 3)
        size = x.shape[axis]
        match pick("conv", "conv", "pool", "crop", "transpose", "reshape", "pad", "gather", "join", "reduce"):
            case "conv":
                x = m.conv(
                    x,
                    pick(1, 2, 3),
                    pick(None, 4),
                    pick(1, 1, 2, 3),
                    pick(1, 2),
                    pick("CAUSAL", "CAUSAL", "SAME"),
                )
            case "pool" if x.shape[time] > 3:
                x = m.pool("AVERAGE_POOL_2D", x, pick(1, 2, 3), pick(1, 2, 3), pick("VALID", "SAME"))
            case "crop" if x.shape[time] > 3:
                x = m.crop(x, pick(0, 1), x.shape[time] - pick(0, 1, 2), pick(1, 2, 3))
            case "transpose":
                x = m.transpose(x, (0, *(1 + rng.permutation(3)).tolist()))
            case "reshape":
                height = divisor(x.size)
                width = divisor(x.size // height)
                x = m.reshape(x, (1, height, width, x.size // height // width))
            case "pad":
                x = m.pad(x, [(0, 0), *((pick(0, 1, 2), pick(0, 0, 1)) for _ in range(3))], pick(0, 0.5))
            case "gather":
                x = m.gather(
                    x, axis, pick([0, 0, *range(size)], range(size)[::-1], np.repeat(range(size), 2))
                )
            case "join" if size > 1:
                first = int(rng.integers(1, size))
                x = m.concat([*m.split(x, axis, [first, size - first])[::-1], x][: pick(2, 3)], axis)
            case "reduce":
                y = m.reduce(pick("MEAN", "REDUCE_MAX"), x, axis)
                x = pick(y, m.combine("SUB", x, y))
    y = pick(m.op("QUANTIZE", [x], x.shape, like=m.new_format()), m.dense(m.flat(x), 3))
    return m.graph(y), time, pick(1, 1, 2, 3, 4, 6, 12)


def _tanh_format(dtype):
    return Tensor("", (), dtype, 1 / (np.iinfo(dtype).max + 1), 0)


def frames_and_clips(tensor, frames, axis, calls, rng):
    """Random frames for each call, and the latest clip after it. The stream starts from silence."""
    length, axis = tensor.shape[axis], axis % len(tensor.shape)
    signal = random_values(rng, replaced(tensor.shape, axis, calls * frames), tensor.dtype)
    padded = np.concatenate([tensor.quantize(np.zeros(tensor.shape)), signal], axis)
    clips = [padded.take(range(end, end + length), axis) for end in range(frames, calls * frames + 1, frames)]
    return np.concatenate(np.split(signal, calls, axis)), np.concatenate(clips)
