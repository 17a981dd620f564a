"""Files that are not plain float or integer graphs: each runs as in LiteRT, saves, and can be quantized."""

import dataclasses

import file_forms as forms
import jax
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from file_forms import floats, kernel, model, one_layer
from small_models import packed

import qjax
from qjax import QjaxError, export, training
from qjax.export import tflite
from qjax.graph import Graph, Node, Tensor, signatures
from qjax.graph.expand import keeping_state
from qjax.graph.passes.variables import with_variables
from support.graphs import indices, random_inputs
from support.oracles import assert_equal, litert
from support.zoo import ZOO

slow = pytest.mark.slow


def as_tuple(arrays):
    return arrays if isinstance(arrays, tuple) else (arrays,)


def from_fresh_state(file, inputs):
    """LiteRT's outputs, with a new interpreter for each sample."""
    if len(inputs[0]) == 1 or tflite.read(file).inputs[0].shape[0] != 1:
        return as_tuple(litert(file, *inputs))
    samples = [as_tuple(litert(file, *(x[i : i + 1] for x in inputs))) for i in range(len(inputs[0]))]
    return tuple(map(np.concatenate, zip(*samples, strict=True)))


def decibels(ours, theirs):
    pairs = list(zip(as_tuple(ours), as_tuple(theirs), strict=True))
    assert [np.shape(a) for a, _ in pairs] == [np.shape(b) for _, b in pairs]
    return min(10 * np.log10(np.sum(b**2) / (np.sum((a - b) ** 2) + 1e-30)) for a, b in pairs)


def check(rng, file, hybrid=False, least=25):
    """A hybrid file rounds its inputs, and the float model that is quantized does not."""
    file = file if isinstance(file, bytes) else tflite.write(file)
    graph = tflite.read(file, "litert")
    inputs = random_inputs(rng, graph, 8)
    expected = from_fresh_state(file, inputs)
    assert decibels(graph(*inputs), expected) > 100
    assert_equal(from_fresh_state(tflite.publish(graph), inputs), expected)
    net = qjax.trace(graph)
    assert decibels(net.apply_float(net.params, *inputs), expected) > (30 if hybrid else 100)
    frozen = net.freeze(training.calibrate(net, [tuple(inputs)]))
    assert all(tensor.dtype.kind != "f" for tensor in frozen.tensors)
    outputs = from_fresh_state(
        tflite.publish(frozen), [t.quantize(x) for t, x in zip(frozen.inputs, inputs, strict=True)]
    )
    assert decibels(tuple(map(Tensor.dequantize, frozen.outputs, outputs)), expected) > least
    assert [tensor.name for tensor in frozen.outputs] == [tensor.name for tensor in graph.outputs]
    return frozen


def test_float16_weights_are_quantized_as_weights(rng):
    def layers(b, x):
        halves = [b.constant(kernel(rng, *shape).data, np.float16) for shape in ((3, 5), (3,))]
        return b.op("FULLY_CONNECTED", [x, *(b.op("DEQUANTIZE", [t], t.shape, like=x) for t in halves)])

    assert [node.op for node in check(rng, model((1, 5), layers)).nodes] == ["FULLY_CONNECTED"]


def hybrid_layers(rng, name):
    image, rows = floats("x", 1, 4, 4, 4), floats("x", 1, 3, 8)
    axis = 0 if "channels" in name else None
    rounding = {"asymmetric_quantize_inputs": "asymmetric" in name}
    match name.split()[0]:
        case "dense":
            operands = [rows, kernel(rng, 5, 8, hybrid=True, axis=axis), kernel(rng, 5)]
            return one_layer("FULLY_CONNECTED", operands, (1, 3, 5), keep_num_dims=True, **rounding)
        case "convolution":
            operands = [image, kernel(rng, 2, 3, 3, 4, hybrid=True, axis=axis), kernel(rng, 2)]
            return one_layer("CONV_2D", operands, (1, 4, 4, 2), activation="RELU")
        case "depthwise":
            operands = [image, kernel(rng, 1, 3, 3, 4, hybrid=True, axis=3), kernel(rng, 4)]
            return one_layer("DEPTHWISE_CONV_2D", operands, (1, 4, 4, 4))
        case "transposed":
            operands = [
                indices([1, 8, 8, 2]),
                kernel(rng, 2, 3, 3, 4, hybrid=True, axis=0),
                image,
                kernel(rng, 2),
            ]
            return one_layer("TRANSPOSE_CONV", operands, (1, 8, 8, 2), stride=(2, 2))
        case "product":
            depth, height = (3, 8) if "flipped" in name else (8, 3)
            operands = [rows, kernel(rng, depth, 5, hybrid=True)]
            return one_layer("BATCH_MATMUL", operands, (1, height, 5), adj_x="flipped" in name, **rounding)


@pytest.mark.parametrize(
    "name",
    [
        "dense asymmetric",
        *(
            pytest.param(name, marks=slow)
            for name in (
                *(
                    "dense",
                    "dense channels",
                    "convolution",
                    "convolution channels",
                    "depthwise",
                    "transposed",
                ),
                *("product asymmetric", "product flipped"),
            )
        ),
    ],
)
def test_hybrid_layers(rng, name):
    check(rng, hybrid_layers(rng, name), hybrid=True)


@slow
@pytest.mark.parametrize("op", ["GATHER", "EMBEDDING_LOOKUP"])
def test_a_table_of_bytes_in_a_float_model(rng, op):
    ids, table, y = Tensor("ids", (3,), np.int32), kernel(rng, 6, 4, hybrid=True), floats("y", 3, 4)
    rows = Tensor("rows", (3, 4), np.int8, table.scale)
    nodes = [Node(op, [table, ids], [rows]), Node("DEQUANTIZE", [rows], [y])]
    file = tflite.write(Graph([ids], [y], nodes if op == "GATHER" else [Node(op, [ids, table], [y])]))
    x, net = np.int32([5, 0, 2]), qjax.trace(tflite.read(file))
    assert decibels(net.apply(training.calibrate(net, [x]), x), litert(file, x)) > 35


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        ("float16", {"blocks": {0: 2, 3: 2}, "compressed": (3,)}),
        pytest.param("float32", {"compressed": (0, 2, 3), "order": [3, 1, 0, 2]}, marks=slow),
        pytest.param("int8", {"blocks": {3: 4}, "compressed": (3,)}, marks=slow),
    ],
)
def test_sparse_weights(rng, dtype, layout):
    check(rng, forms.densified(rng, dtype, **layout))


def diagonal():
    weights = Tensor.constant("kernel", [[2, 0], [0, 3]], np.float32)
    return forms.sparse(one_layer("FULLY_CONNECTED", [floats("x", 1, 2), weights, None], (1, 2)), weights)


def test_a_layer_may_read_sparse_weights_itself_and_they_stay_sparse():
    graph, ones = tflite.read(packed(diagonal())), np.ones((1, 2), np.float32)
    assert graph(ones).tolist() == litert(tflite.publish(graph), ones).tolist() == [[2, 3]]
    assert tflite.read(tflite.publish(graph)).nodes[0].inputs[1].encoding.kind == "sparse"


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("arrayIndices", [0, 2]),
        ("arrayIndices", [-1, 1]),
        ("arraySegments", [0, 3, 2]),
        ("arraySegments", [0, 2]),
    ],
)
def test_sparse_indices_that_do_not_fit_are_refused(field, values):
    file = diagonal()
    getattr(file.subgraphs[0].tensors[1].sparsity.dimMetadata[1], field).values = values
    with pytest.raises(QjaxError, match="damaged: the indices of the sparse tensor kernel"):
        tflite.read(packed(file))


def test_a_small_sparse_file_cannot_ask_for_a_huge_tensor():
    file = diagonal()
    file.subgraphs[0].tensors[1].shape = [2, 2**27]
    with pytest.raises(QjaxError, match=r"dense bytes of kernel.*above qjax's limit"):
        tflite.read(packed(file))


def test_composites_share_their_weights(rng):
    frozen = check(rng, forms.composite(rng))
    assert len({node.inputs[1] for node in frozen.nodes if node.op == "FULLY_CONNECTED"}) == 1
    assert not frozen.subgraphs


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(pytest.param(options, marks=slow) for options in ({"last": True}, {"updates": True}, {"bound": 2})),
    ],
    ids=str,
)
def test_a_loop_of_keras(rng, options):
    frozen = check(rng, forms.keras_loop(rng, 3, **options))
    joins = [node for node in frozen.nodes if node.op == "CONCATENATION"]
    assert len(joins) == (0 if options.get("last") else 1)
    assert qjax.check(frozen).ok


@slow
def test_a_branch_on_a_constant_inside_a_loop_inside_a_loop(rng):
    def loop(condition, body):
        """Two steps. The arguments are the numbers of its subgraphs."""
        carried = [[Tensor("count", (), np.int32), floats("x", 1, 3)] for _ in range(2)]
        attrs = {"cond_subgraph_index": condition, "body_subgraph_index": body}
        return carried[0][1], Node("WHILE", [indices(0), carried[0][1]], carried[1], attrs)

    def counting(x, nodes, count):
        later = Tensor("later", (), np.int32)
        return Graph(
            [count, x], [later, nodes[-1].outputs[-1]], [*nodes, Node("ADD", [count, indices(1)], [later])]
        )

    count, flag, x = Tensor("count", (), np.int32), Tensor("flag", (), bool), floats("x", 1, 3)
    condition = Graph([count, x], [flag], [Node("LESS", [count, indices(2)], [flag])])
    count, flag, x = Tensor("count", (), np.int32), Tensor("flag", (), bool), floats("x", 1, 3)
    branch = Node("IF", [flag, x], [floats("y", 1, 3)], {"then_subgraph_index": 4, "else_subgraph_index": 5})
    inner = counting(x, [Node("LESS", [count, indices(1)], [flag]), branch], count)
    (y, nested), (x, main) = loop(6, 3), loop(1, 2)
    branches = [model((1, 3), lambda b, x: forms.dense(b, rng, x, 3)) for _ in range(2)]
    subgraphs = [
        condition,
        counting(y, [nested], Tensor("count", (), np.int32)),
        inner,
        *branches,
        condition.replace(),
    ]
    frozen = check(rng, Graph([x], main.outputs[1:], [main], subgraphs=subgraphs))
    assert [node.op for node in frozen.nodes] == ["FULLY_CONNECTED"] * 4


def test_the_output_of_a_loop_has_its_true_shape(rng):
    assert tflite.read(tflite.write(forms.keras_loop(rng, 7))).outputs[0].shape == (1, 7, 4)


@slow
def test_a_loop_that_is_too_long_is_refused(rng):
    graph = tflite.read(tflite.write(forms.keras_loop(rng, bound=2**31 - 1)))
    with pytest.raises(QjaxError, match="WHILE: it has more steps than qjax's limit of 2,048"):
        qjax.trace(graph)


def test_a_loop_that_ends_by_its_input_is_refused_by_name(rng):
    graph = forms.keras_loop(rng, open_length=True)
    loop, length = graph.nodes[-2], Tensor("length", (), np.int32)
    graph = graph.replace(
        inputs=[*graph.inputs, length],
        nodes=[
            *graph.nodes[:-2],
            dataclasses.replace(loop, inputs=(loop.inputs[0], length, *loop.inputs[2:])),
            graph.nodes[-1],
        ],
    )
    graph = tflite.read(tflite.write(graph))
    with pytest.raises(QjaxError, match=r"WHILE: its course depends on the input's values"):
        qjax.trace(graph)
    with pytest.raises(QjaxError, match=r"WHILE: .* its length depends on the input's values"):
        graph(np.zeros((1, 5, 3), np.float32), np.int32(2))


SEQUENCES = {
    "lstm": lambda rng: forms.lstm(rng, cell_clip=0.5),
    "lstm with everything": lambda rng: forms.lstm(
        rng, "coupled", "peephole", "projection", proj_clip=0.4, activation="RELU"
    ),
    "lstm with layer norm": lambda rng: forms.lstm(rng, "norm"),
    "hybrid lstm": lambda rng: forms.lstm(
        rng, "peephole", "projection", hybrid=True, asymmetric_quantize_inputs=True
    ),
    "bidirectional lstm, stacked": lambda rng: forms.bidirectional_lstm(
        rng, second="stacked", time_major=True
    ),
    "bidirectional lstm, linked": lambda rng: forms.bidirectional_lstm(
        rng, "coupled", second="linked", merge_outputs=True
    ),
    "rnn": lambda rng: forms.rnn(rng, activation="RELU"),
    "hybrid bidirectional rnn": lambda rng: forms.bidirectional_rnn(rng, hybrid=True, merge_outputs=True),
    "bidirectional rnn, linked": lambda rng: forms.bidirectional_rnn(rng, second="linked", time_major=True),
    "bidirectional rnn, stacked": lambda rng: forms.bidirectional_rnn(rng, second="stacked"),
}


@pytest.mark.parametrize(
    "name", [name if name == "lstm" else pytest.param(name, marks=slow) for name in SEQUENCES]
)
def test_a_fused_layer_over_a_sequence(rng, name):
    frozen = check(rng, SEQUENCES[name](rng), hybrid="hybrid" in name, least=20)
    assert not frozen.memory.tensors


def with_resource_variable(rng):
    x, old = floats("x", 1, 5), floats("old", 1, 5)
    y, new = floats("y", 1, 5), floats("new", 1, 5)
    nodes = [Node("ADD", [x, old], [y]), Node("TANH", [y], [new])]
    return with_variables(Graph([x, old], [y, new], nodes), [rng.uniform(-1, 1, (1, 5))])


STREAMS = {
    "rnn": lambda rng: forms.rnn(rng, None),
    "lstm": lambda rng: forms.lstm(rng, steps=None),
    "sequence of one": lambda rng: forms.lstm(rng, steps=1),
    "svdf": forms.svdf,
    "hybrid svdf": lambda rng: forms.svdf(rng, hybrid=True),
    "resource variable": with_resource_variable,
}


@pytest.mark.parametrize(
    "name", [name if name == "rnn" else pytest.param(name, marks=slow) for name in STREAMS]
)
def test_a_model_of_one_frame_keeps_its_state(rng, name):
    file = tflite.write(STREAMS[name](rng))
    graph = tflite.read(file)
    (frames,) = random_inputs(rng, graph, 16)
    expected = litert(file, frames)
    assert decibels(jax.lax.scan(graph.step, graph.init_state(), frames[:, None])[1][:, 0], expected) > 100
    net = qjax.trace(graph)
    frozen = net.freeze(training.calibrate(net, list(frames[:, None])))
    outputs = litert(tflite.publish(frozen), frozen.inputs[0].quantize(frames))
    assert decibels(frozen.outputs[0].dequantize(outputs), expected) > 25


@slow
def test_a_layer_that_takes_a_stream_in_chunks_can_keep_its_state(rng):
    file = tflite.write(forms.rnn(rng, 2))
    net = qjax.trace(keeping_state(tflite.read(file)))
    chunks = rng.standard_normal((8, 2, 5), np.float32)
    frozen = net.freeze(training.calibrate(net, list(chunks[:, None])))
    outputs = litert(tflite.publish(frozen), frozen.inputs[0].quantize(chunks))
    assert decibels(frozen.outputs[0].dequantize(outputs), litert(file, chunks)) > 25


def test_a_sequence_that_is_too_long_is_refused(rng):
    with pytest.raises(QjaxError, match="it has 100,000 steps, and qjax's limit for unrolling is 2,048"):
        qjax.trace(forms.lstm(rng, steps=100_000))


def test_all_that_is_unsupported_is_listed_at_once(rng):
    graph = forms.composite(rng)
    inner, x, y = graph.subgraphs[0], graph.outputs[0], floats("z", 1, 4, 3)
    inner = inner.replace(nodes=[inner.nodes[0], dataclasses.replace(inner.nodes[1], op="ATAN2")])
    between = floats("w", 1, 4, 3)
    nodes = [Node("FlexErf", [a], [b], {"custom_options": b""}) for a, b in ((x, between), (between, y))]
    graph = tflite.read(
        tflite.write(graph.replace(outputs=[y], nodes=[*graph.nodes, *nodes], subgraphs=[inner]))
    )
    for use in (qjax.trace, lambda graph: graph(np.zeros((1, 4, 3), np.float32))):
        with pytest.raises(
            QjaxError, match=r"no operator FlexErf.*and 1 more like it\)\n.*no operator ATAN2"
        ):
            use(graph)


def test_each_signature_is_quantized_or_the_file_is_refused(rng, tmp_path):
    models = {"first": forms.composite(rng), "second": forms.keras_loop(rng, 4)}
    path, x = tmp_path / "both.tflite", rng.standard_normal((8, 4, 3), np.float32)
    export.save(signatures.joined([forms.signed(graph, key) for key, graph in models.items()]), path)
    with pytest.raises(QjaxError, match=r"signatures 'first', 'second'.*\n.*signature='first'"):
        qjax.trace(export.load(path))
    with pytest.raises(QjaxError, match="no signature 'third'; it has 'first', 'second'"):
        export.load(path, signature="third")
    with pytest.raises(QjaxError, match="signatures 'first', 'second'"):
        export.save(export.load(path), tmp_path / "both.tosa")
    nets = [qjax.trace(export.load(path, signature=key)) for key in models]
    frozen = [net.freeze(training.calibrate(net, [x])) for net in nets]
    interpreter = Interpreter(model_content=tflite.publish(signatures.joined(frozen)))
    for (key, original), graph in zip(models.items(), frozen, strict=True):
        y = interpreter.get_signature_runner(key)(features=graph.inputs[0].quantize(x[:1]))["result"]
        assert y.dtype == np.int8
        assert decibels(graph.outputs[0].dequantize(y), litert(original, x[:1])) > 25


@slow
def test_a_file_from_the_field(rng):
    path = ZOO.parent / "field" / "aeq_sdpa_composite_float.tflite"
    if not path.exists():
        pytest.skip("no folder `field` of third-party models beside QJAX_ZOO")
    check(rng, path.read_bytes())
