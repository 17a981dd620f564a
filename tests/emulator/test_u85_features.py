"""What only an Ethos-U85 does, each from a graph of which Vela makes it, against an outside runtime."""

import itertools

import numpy as np
import pytest
from side_by_side import as_vela_compiles, differences_on, joined

from qjax import export
from qjax.graph import Graph, Node, Tensor
from support import oracles
from support.graphs import indices, random_inputs, random_values, single_operator
from support.models import calibrated
from support.promise import assert_exact

INT8, INT16, BOOL = (np.int8, 0.125, 3), (np.int16, 2.0**-11, 0), (bool, None, None)


def run_all(rng, graphs, inputs=None, macs=256):
    """Holds each graph to the runtime. Returns the emulator, and the operations of its stream as one text."""
    npu = as_vela_compiles(joined(graphs), f"ethos-u85-{macs}")
    assert not npu.cpu_operators
    inputs = inputs or [random_inputs(rng, graph, 3) for graph in graphs]
    assert differences_on(npu, graphs, inputs) == [0] * len(graphs)
    return npu, "\n".join(line for each in npu._schedule.npu_operators for line in each.program.operations)


def layer(rng, op, x, shape, weights_are_inputs=False, **attrs):
    """A convolution whose outputs keep the format of `x`, and mostly stay in range."""
    channels = shape[3] if op == "DEPTHWISE_CONV_2D" else shape[0]
    scale = 1 / (70 * np.sqrt(np.prod(shape) / channels))
    data = None if weights_are_inputs else rng.integers(-127, 128, shape, np.int8)
    weights = Tensor("weights", shape, np.int8, scale, 0, data=data)
    wide = np.int32 if x.dtype == np.int8 else np.int64
    bias = Tensor.constant("bias", rng.integers(-999, 999, channels), wide, scale=x.scale * weights.scale)
    return single_operator(op, [x, weights, bias], (x.dtype, x.scale, x.zero_point), **attrs)


@pytest.mark.parametrize("format_", [INT8, INT16], ids=["int8", "int16"])
def test_chains_and_kept_accumulators(rng, format_):
    def image():
        return Tensor("x", (1, 13, 14, 5), *format_)

    first = layer(rng, "CONV_2D", image(), (20, 3, 3, 5), padding="SAME")
    other, total, product, least = (Tensor("t", first.outputs[0].shape, *format_) for _ in range(4))
    half = Tensor("half", (), format_[0], 2.0**-7, 0, data=np.array(64, format_[0]))
    chain = [
        Node("SUB", (other, first.outputs[0]), (total,)),
        Node("MUL", (half, total), (product,)),
        Node("MINIMUM", (product, other), (least,)),
    ]
    pool = {"filter": (5, 4), "stride": (4, 5), "padding": "SAME"}
    graphs = [
        Graph([*first.inputs, other], [least], [*first.nodes, *chain]),
        layer(rng, "CONV_2D", image(), (7, 5, 3, 5), stride=(4, 5), padding="SAME"),
        layer(rng, "DEPTHWISE_CONV_2D", image(), (1, 2, 4, 5), stride=(5, 4), padding="VALID"),
        single_operator("MAX_POOL_2D", [image()], format_, **pool),
        single_operator("AVERAGE_POOL_2D", [image()], format_, **pool),
    ]
    npu, operations = run_all(rng, graphs)
    buffers = npu._schedule.npu_operators[0].program._buffer_sizes
    assert len(buffers) > 2 and "onto int64" in operations and not npu.assumptions


def test_matrix_products(rng):
    def product(format_, depth):
        a, b = Tensor("a", (1, 2, 5, depth), *format_), Tensor("b", (1, 2, depth, 7), *format_)
        span = 2 ** (8 * a.dtype.itemsize - 1) * format_[1] ** 2 * np.sqrt(depth)
        return single_operator("BATCH_MATMUL", [a, b], (format_[0], 2.0 ** round(np.log2(span)), format_[2]))

    x = Tensor("x", (1, 4, 5, 3), *INT8)
    computed_weights = layer(rng, "CONV_2D", x, (6, 2, 2, 3), weights_are_inputs=True, padding="VALID")
    _, operations = run_all(rng, [product(INT8, 9), product(INT8, 700), product(INT16, 300)], macs=1024)
    assert "MATMUL of int16" in operations
    _, operations = run_all(rng, [computed_weights], [random_inputs(rng, computed_weights, 1)])
    assert "COPY of int32" in operations


def test_transposes_and_reversals(rng):
    def block(dtype):
        return Tensor("x", (1, 3, 18, 21), *dtype)

    orders = list(itertools.permutations((1, 2, 3)))[1:]
    int32 = (np.int32, None, None)
    graphs = [
        *(
            single_operator("TRANSPOSE", [block(f), indices((0, *o))], f)
            for o in orders
            for f in (INT8, int32)
        ),
        *(single_operator("REVERSE_V2", [block(INT16), indices([axis])], INT16) for axis in (1, 2, 3)),
    ]
    _, operations = run_all(rng, graphs, macs=128)
    assert all(
        word in operations for word in ("as WHC", "as HCW", "as WCH", "as CHW", "as CWH", "C reversed")
    )


def test_indices_differ_from_sample_to_sample(rng):
    def gather(data, dtype):
        table = Tensor("table", (9, 6) if data is not None else (1, 9, 6), *INT8, data=data)
        attrs = {"axis": 0} if data is not None else {"axis": 1, "batch_dims": 1}
        rows, picked = Tensor("rows", (1, 4), dtype), Tensor("picked", (1, 4, 6), *INT8)
        inputs = [rows] if data is not None else [table, rows]
        return Graph(inputs, [picked], [Node("GATHER", (table, rows), (picked,), attrs)])

    embedding = random_values(rng, (9, 6), np.int8)
    updates = Tensor("updates", (1, 6), *INT8)
    graphs = [
        gather(embedding, np.int32),
        gather(embedding, np.int64),
        gather(None, np.int32),
        single_operator("SCATTER_ND", [indices([[2]]), updates, indices([4, 6])], INT8),
    ]
    inputs = [random_inputs(rng, graph, 3) for graph in graphs]
    for arrays in inputs[:3]:
        arrays[-1] = arrays[-1] % 9
    npu, operations = run_all(rng, graphs, inputs)
    assert "GATHER" in operations and "SCATTER" in operations
    assert ["out of range" in each for each in npu.assumptions] == [True]


def test_functions_of_every_int16(rng):
    def unary(op, scale, result=(np.int16, 2.0**-15, 0), **attrs):
        return single_operator(op, [Tensor("x", (1, 256, 256), np.int16, scale, 0)], result, **attrs)

    # At 1/12288 and its multiples, every step of the tables is reached, and both their ends.
    graphs = [unary(op, scale) for op in ("TANH", "LOGISTIC") for scale in (2.0**-12, 1 / 3072, 0.003)]
    graphs.append(unary("LEAKY_RELU", 2.0**-12, (np.int16, 2.0**-11, 0), alpha=0.25))
    every = np.arange(-32768, 32768, dtype=np.int16).reshape(1, 256, 256)
    npu, operations = run_all(rng, graphs, [[every]] * len(graphs), macs=2048)
    assert "LRELU" in operations and len(npu.assumptions) == 2


def test_ties_and_extremes(rng):
    x = Tensor("x", (1, 6, 5), *INT8)
    graphs = [
        single_operator("ARG_MAX", [x, indices(2)], (np.int32, None, None), output_type=2),
        single_operator("SOFTMAX", [Tensor("x", (1, 6, 5), *INT8)], (np.int8, 1 / 256, -128), beta=1.0),
        single_operator("CAST", [Tensor("x", (1, 9), np.int32, 1.0, 0)], (np.int8, 1.0, 0)),
    ]
    extremes = rng.choice(np.array([-128, -128, 127], np.int8), (3, 6, 5))
    npu, _ = run_all(rng, graphs, [[extremes], [extremes], random_inputs(rng, graphs[2], 3)], macs=512)
    assert sorted(npu.assumptions) == [
        "a result that is not clamped keeps its low bits",
        "an arg max gives the first of equal values",
    ]


def test_an_int64_result_may_end_beyond_the_scratch_area(rng):
    x, y = Tensor("x", (1, 60), np.int8, 1.0, 0), Tensor("y", (1, 60), np.int64, 1.0, 0)
    run_all(rng, [Graph([x], [y], [Node("CAST", (x,), (y,))])])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "activations", "macs"),
    [
        ("transformer", "int16", 1024),
        ("mobilenet_v3", "int8", 128),
        ("unet", "int16", 512),
        ("shufflenet", "int8", 2048),
        ("lstm_step", "int16", 256),
    ],
)
def test_traced_architectures(rng, name, activations, macs):
    case, net, params = calibrated(name, activations=activations, target=f"ethos-u85-{macs}")
    batch = case.batch(rng)
    graph = assert_exact(net, params, *batch, emulate=False)  # holds the graph to TFLM, or else to LiteRT
    inputs = [tensor.quantize(x) for tensor, x in zip(graph.inputs, batch, strict=True)]
    npu = export.emulate(graph)
    assert (npu.kind, npu.verdict.status, npu.cpu_operators) == ("command stream", "equal", ())
    oracles.assert_equal(npu(*inputs), graph(*inputs))
