"""Small models in the forms that converters write: hybrid, sparse, looped, and with fused recurrent layers."""

import itertools

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from small_models import packed, unpacked

from qjax.graph import Graph, Node, Signature, Tensor
from qjax.graph.builder import Builder
from qjax.graph.names import Names
from support.graphs import indices


def floats(name, *shape, signature=None, **fields):
    return Tensor(name, shape, np.float32, shape_signature=signature, **fields)


def kernel(rng, *shape, hybrid=False, axis=None):
    values = rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]) + 1)
    if not hybrid:
        return Tensor.constant("kernel", values, np.float32)
    others = tuple(i for i in range(len(shape)) if i != axis)
    scale = np.abs(values).max(others, keepdims=True) / 127
    return Tensor.constant("kernel", np.round(values / scale), np.int8, scale=scale, axis=axis or 0)


def model(shape, layers, signature=None):
    """`layers` takes a builder and the input, and returns the output."""
    b, x = Builder(names=Names()), floats("x", *shape, signature=signature)
    return Graph([x], [layers(b, x)], b.nodes)


def conv(b, rng, x, channels, size=3, **attrs):
    return b.op("CONV_2D", [x, kernel(rng, channels, size, size, x.shape[3]), kernel(rng, channels)], **attrs)


def dense(b, rng, x, units, **attrs):
    return b.op("FULLY_CONNECTED", [x, kernel(rng, units, x.shape[-1]), kernel(rng, units)], **attrs)


def one_layer(op, inputs, *shapes, **attrs):
    outputs = [floats(f"y{i}", *shape) for i, shape in enumerate(shapes)]
    fed = [t for t in inputs if t is not None and t.data is None and not t.variable]
    return Graph(fed, outputs, [Node(op, inputs, outputs, attrs)])


def lstm_operands(rng, features, hybrid, rows=1):
    """By position, for 5 features and 4 cells; and the width of the result."""
    width = 3 if "projection" in features else 4
    operands = {18: floats("hidden", rows, width, variable=True), 19: floats("cell", rows, 4, variable=True)}
    for gate in range("coupled" in features, 4):
        operands[1 + gate], operands[5 + gate] = (kernel(rng, 4, n, hybrid=hybrid) for n in (5, width))
        operands[12 + gate] = kernel(rng, 4)
        if "peephole" in features and gate != 2:
            operands[9 + min(gate, 2)] = kernel(rng, 4, hybrid=hybrid)
        if "norm" in features:
            operands[20 + gate] = kernel(rng, 4)
    if "projection" in features:
        operands[16], operands[17] = kernel(rng, width, 4, hybrid=hybrid), kernel(rng, width)
    return operands, width


def _sequence(steps, attrs):
    return (steps, 1) if attrs.get("time_major") else (1, steps)


def lstm(rng, *features, steps=2, hybrid=False, **attrs):
    """Without `steps`, the operator for one frame."""
    operands, width = lstm_operands(rng, features, hybrid)
    shape = _sequence(steps, attrs) if steps else (1,)
    inputs = [floats("x", *shape, 5), *map(operands.get, range(1, 24))]
    op = "UNIDIRECTIONAL_SEQUENCE_LSTM" if steps else "LSTM"
    return one_layer(op, inputs, (*shape, width), **{"activation": "TANH", **attrs})


def _both_directions(op, inputs, shape, width, attrs):
    shapes = [(*shape, 2 * width)] if attrs.get("merge_outputs") else [(*shape, width)] * 2
    return one_layer(op, inputs, *shapes, **{"activation": "TANH", "time_major": False, **attrs})


def bidirectional_lstm(rng, *features, second=None, hybrid=False, **attrs):
    """`second` is "stacked" for a second input with weights, and "linked" for one without."""
    (forward, width), (backward, _) = (lstm_operands(rng, features, hybrid) for _ in range(2))
    shape = _sequence(2, attrs)
    inputs = [floats("x", *shape, 5), *map(forward.get, range(1, 18)), *map(backward.get, range(1, 18))]
    inputs += [forward[18], forward[19], backward[18], backward[19], second and floats("second", *shape, 5)]
    inputs += [kernel(rng, 4, 5) if second == "stacked" else None for _ in range(8)]
    return _both_directions("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, shape, width, attrs)


def _rnn_operands(rng, hybrid):
    weights = [kernel(rng, 4, n, hybrid=hybrid) for n in (5, 4)]
    return [*weights, kernel(rng, 4), floats("hidden", 1, 4, variable=True)]


def rnn(rng, steps=2, hybrid=False, **attrs):
    shape = _sequence(steps, attrs) if steps else (1,)
    inputs = [floats("x", *shape, 5), *_rnn_operands(rng, hybrid)]
    op = "UNIDIRECTIONAL_SEQUENCE_RNN" if steps else "RNN"
    return one_layer(op, inputs, (*shape, 4), **{"activation": "TANH", **attrs})


def bidirectional_rnn(rng, second=None, hybrid=False, **attrs):
    shape = _sequence(2, attrs)
    inputs = [floats("x", *shape, 5), *_rnn_operands(rng, hybrid), *_rnn_operands(rng, hybrid)]
    inputs += [second and floats("second", *shape, 5)]
    inputs += [kernel(rng, 4, 5) if second == "stacked" else None for _ in range(2)]
    return _both_directions("BIDIRECTIONAL_SEQUENCE_RNN", inputs, shape, 4, attrs)


def svdf(rng, hybrid=False):
    weights = [kernel(rng, 6, n, hybrid=hybrid) for n in (5, 4)]
    inputs = [floats("x", 1, 5), *weights, kernel(rng, 3), floats("memory", 1, 24, variable=True)]
    return one_layer("SVDF", inputs, (1, 3), rank=2, activation="RELU")


def keras_loop(rng, steps=5, bound=None, updates=False, last=False, open_length=False):
    """A simple RNN as Keras's converter writes it, which leaves the length of the collected results open.

    Args:
        bound: Where the counter stops. By default at `steps`; with `open_length`, at the input's length.
        updates: The results are collected by DYNAMIC_UPDATE_SLICE, and not by slices that are joined.
        last: The model gives its last step only.
    """

    def carried():
        counters = [Tensor(name, (), np.int32) for name in ("time", "length")]
        results = (
            floats("results", steps, 1, 4) if updates else floats("results", 1, 1, 4, signature=(-1, -1, 4))
        )
        return [*counters, results, floats("hidden", 1, 4), floats("frames", steps, 1, 3)]

    b, given = Builder("cond", names=Names()), carried()
    limit = given[1] if open_length else indices(steps if bound is None else bound)
    condition = Graph(given, [b.op("LESS", [given[0], limit], (), like=Tensor("", (), bool))], b.nodes)

    b, given = Builder("body", names=Names()), carried()
    time, length, results, hidden, frames = given
    frame, later = b.op("GATHER", [frames, time], (1, 3)), b.op("ADD", [time, indices(1)], ())
    hidden = b.op("TANH", [b.binary("ADD", dense(b, rng, frame, 4), dense(b, rng, hidden, 4))])
    row = b.reshape(hidden, (1, 1, 4))

    def corner(first, rest):
        return b.op("CONCATENATION", [b.reshape(first, (1,)), indices([rest] * 2)], (3,))

    def of_open_length(op, *operands):
        return b.add(op, operands, [floats(b.name(op), 1, 1, 1, signature=(-1, -1, -1))]).output

    if updates:
        results = b.op("DYNAMIC_UPDATE_SLICE", [results, row, corner(time, 0)], results.shape)
    else:
        before = of_open_length("SLICE", results, indices([0, 0, 0]), corner(time, -1))
        after = of_open_length("SLICE", results, corner(later, 0), indices([-1, -1, -1]))
        results = b.add("CONCATENATION", [before, row, after], [carried()[2]]).output
    body = Graph(given, [later, length, results, hidden, frames], b.nodes)

    b = Builder(names=Names())
    x = floats("x", 1, steps, 3, signature=(1, -1, 3) if open_length else None)
    frames, length = b.op("TRANSPOSE", [x, indices([1, 0, 2])]), indices(0)
    blank, zeros = (b.constant(np.zeros(shape)) for shape in ((steps, 1, 4), (1, 4)))
    if open_length:
        length = b.op("GATHER", [b.op("SHAPE", [x], (3,), like=length), indices(1)], ())
        blank = b.op(
            "FILL", [b.op("PACK", [length, indices(1), indices(4)], (3,)), b.constant(0)], blank.shape
        )
    attrs = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    results = b.add(
        "WHILE", [indices(0), length, blank, zeros, frames], carried(), attrs, name="rnn"
    ).outputs[2]
    if last:
        bounds = indices([-1, 0, 0]), indices([0, 1, 4]), indices([1, 1, 1])
        y = b.op("STRIDED_SLICE", [results, *bounds], shrink_axis_mask=1)
    else:
        y = floats("y", 1, 1, 4, signature=(-1, -1, 4)) if not updates else floats("y", 1, steps, 4)
        b.add("TRANSPOSE", [results, indices([1, 0, 2])], [y])
    return Graph([x], [y], b.nodes, subgraphs=[condition, body])


def composite(rng, length=4):
    """One decomposition that is called twice."""
    inner = model((1, length, 3), lambda b, x: b.op("TANH", [dense(b, rng, x, 3, keep_num_dims=True)]))
    x, between, y = (floats(name, 1, length, 3) for name in ("x", "between", "y"))
    attrs = {"name": "block", "decomposition_subgraph_index": 1, "composite_attributes": (0,)}
    nodes = [Node("STABLEHLO_COMPOSITE", [a], [b], attrs) for a, b in ((x, between), (between, y))]
    return Graph([x], [y], nodes, subgraphs=[inner])


def signed(graph, key):
    return graph.replace(signatures=(Signature(key, {"features": 0}, {"result": 0}),))


def sparse(graph, tensor, blocks=None, compressed=(1,), order=None):
    """The unpacked file, with a constant stored as sparse. `blocks` has the block size of some axes."""
    blocks, values, file = blocks or {}, tensor.data, unpacked(graph)
    sizes = [(n // blocks[i], blocks[i]) if i in blocks else (n,) for i, n in enumerate(values.shape)]
    firsts = np.cumsum([0, *map(len, sizes)])[:-1]
    values = values.reshape(*itertools.chain(*sizes)).transpose(*firsts, *(firsts[i] + 1 for i in blocks))
    order = order or list(range(values.ndim))
    parts, levels, vector = [values.transpose(order)], [], schema.SparseIndexVector.Int32Vector
    for level, size in enumerate(parts[0].shape):
        kept = [[i for i in range(size) if level not in compressed or part[i].any()] for part in parts]
        parts = [part[i] for part, rows in zip(parts, kept, strict=True) for i in rows]
        ends, places = np.cumsum([0, *map(len, kept)]).tolist(), list(itertools.chain(*kept))
        stored = (
            schema.DimensionType.SPARSE_CSR,
            0,
            vector,
            schema.Int32VectorT(ends),
            vector,
            schema.Int32VectorT(places),
        )
        levels.append(
            schema.DimensionMetadataT(*stored)
            if level in compressed
            else schema.DimensionMetadataT(denseSize=size)
        )
    entry = file.subgraphs[0].tensors[graph.tensors.index(tensor)]
    entry.sparsity = schema.SparsityParametersT(order, list(blocks) or None, levels)
    file.buffers[entry.buffer].data = np.array(parts, values.dtype).view(np.uint8)
    return file


def densified(rng, dtype, **layout):
    """A convolution whose weights pass through DENSIFY, and then DEQUANTIZE unless they are float32."""
    values = rng.integers(-127, 128, (4, 3, 3, 4)) * (rng.random((4, 3, 3, 4)) < 0.3)
    scale = 0.01 if dtype == "int8" else None
    stored = Tensor.constant("stored", values if scale else values / 100, dtype, scale=scale)

    def layers(b, x):
        weights = b.add("DENSIFY", [stored], [Tensor("dense", stored.shape, dtype, scale)]).output
        weights = weights if dtype == "float32" else b.op("DEQUANTIZE", [weights], stored.shape, like=x)
        return b.op("CONV_2D", [x, weights, kernel(rng, 4)])

    return packed(sparse(model((1, 4, 4, 4), layers), stored, **layout))
