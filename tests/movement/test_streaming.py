"""Operators with state, control flow, and the interface for streams."""

import dataclasses

import jax
import numpy as np
import pytest
from flatbuffers import flexbuffers
from movement_cases import FLAG, FLOAT, INDEX, side_by_side

from qjax import QjaxError
from qjax.core.binding import bind
from qjax.core.operator import Call
from qjax.export import tflite
from qjax.graph import Graph, Node, Tensor
from qjax.graph.execute import Executor
from qjax.graph.state import cleared, with_updates
from qjax.ops.registry import lookup
from support.graphs import indices, random_format, random_inputs, random_values
from support.oracles import assert_equal, litert, tflm

INT8 = (np.dtype(np.int8), 0.1, 3)
ORACLES = {"tflm": tflm, "litert": litert}


def stream(graph, *frames):
    """One stream's outputs, frame after frame, as the oracles return them."""
    _, outputs = jax.lax.scan(
        lambda state, x: graph.step(state, *x), graph.init_state(), [x[:, None] for x in frames]
    )
    return jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), outputs)


def check(rng, graph, arithmetic, oracle=None, frames=100):
    model = tflite.publish(graph)
    inputs = random_inputs(rng, graph, frames)
    ours, theirs = (
        stream(tflite.read(model, arithmetic), *inputs),
        (oracle or ORACLES[arithmetic])(model, *inputs),
    )
    if graph.outputs[0].dtype.kind == "f":
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), ours, theirs)
    else:
        assert_equal(ours, theirs)
    assert all(len(np.unique(y)) > 4 for y in jax.tree.leaves(theirs))


def weights(rng, shape, dtype, size=0.5):
    """Of about `size`."""
    if dtype == "float32":
        return Tensor.constant("w", size * rng.standard_normal(shape), dtype)
    scale = size * rng.uniform(1, 3) / np.iinfo(dtype).max
    return Tensor.constant("w", random_values(rng, shape, dtype), scale=scale)


def bias(rng, count, dtype, scale):
    if dtype == "float32":
        return weights(rng, (count,), dtype)
    return Tensor.constant(
        "b", np.round(rng.uniform(-1, 1, count) * min(0.5 / scale, 2**30)), dtype, scale=scale
    )


def svdf(rng, state_type, rank):
    is_float = state_type == "float32"
    x = Tensor("x", (1, 7), *(FLOAT if is_float else random_format(rng, "int8", 0.005, 0.02)))
    zero_point = int(rng.integers(-60, 60)) if state_type == "int8" else 0
    memory = FLOAT if is_float else (state_type, 3 / np.iinfo(state_type).max, zero_point)
    state = Tensor("state", (1, 4 * rank * 5), *memory, variable=True)
    time = weights(rng, (4 * rank, 5), state_type, 0.1)
    offsets = bias(rng, 4, "float32" if is_float else "int32", None if is_float else state.scale * time.scale)
    y = Tensor("y", (1, 4), *(FLOAT if is_float else ("int8", rng.uniform(0.01, 0.02), -5)))
    operands = (x, weights(rng, (4 * rank, 7), x.dtype.name), time, offsets, state)
    return Graph([x], [y], [Node("SVDF", operands, (y,), {"rank": rank, "activation": "RELU"})])


@pytest.mark.parametrize(
    ("state_type", "arithmetic"),
    [("int8", "tflm"), ("int16", "tflm"), ("int16", "litert"), ("float32", "tflm"), ("float32", "litert")],
)
def test_svdf(rng, state_type, arithmetic):
    check(rng, side_by_side(svdf(rng, state_type, rank) for rank in (1, 3)), arithmetic)


def lstm(rng, dtype, *features, power=-12, rows=1, **attrs):
    is_float, cells, depth = dtype == "float32", 6, 5
    width = 4 if "projection" in features else cells
    shape = (1, rows) if attrs.get("time_major") else (1, 3)

    def format_(size):
        if is_float:
            return FLOAT
        return (
            dtype,
            size * rng.uniform(1, 1.3) / np.iinfo(dtype).max,
            int(rng.integers(-9, 9)) * (dtype == "int8"),
        )

    narrow, middle = ("float32", "float32") if is_float else ("int8", "int16")
    offset_type = {"float32": "float32", "int8": "int32", "int16": "int64"}[dtype]
    x, out, inner = Tensor("x", (*shape, depth), *format_(2)), format_(1), format_(1)
    operands = {0: x}
    for gate in range("coupled" in features, 4):
        operands[1 + gate], operands[5 + gate] = (weights(rng, (cells, n), narrow) for n in (depth, width))
        if "peephole" in features and gate != 2:
            operands[9 + min(gate, 2)] = weights(rng, (cells,), middle, 0.2)
        scale = None if is_float else x.scale * operands[1 + gate].scale
        if "norm" in features:
            operands[20 + gate] = weights(rng, (cells,), middle)
            scale = None if is_float else operands[20 + gate].scale / 1024
        operands[12 + gate] = bias(rng, cells, offset_type, scale)
    if "projection" in features:
        operands[16] = weights(rng, (width, cells), narrow)
        operands[17] = bias(rng, width, offset_type, None if is_float else 4 * inner[1] * operands[16].scale)
    operands[18] = Tensor("hidden", (rows, width), *out, variable=True)
    operands[19] = Tensor(
        "cell", (rows, cells), *(FLOAT if is_float else ("int16", 2.0**power)), variable=True
    )
    steps = [("int16", rng.uniform(2, 4) * 1e-4)] * 4 + [inner if "projection" in features else out]
    between = () if is_float else tuple(Tensor("step", (0,), *step) for step in steps)
    y = Tensor("y", (*shape, width), *out)
    node = Node(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        tuple(map(operands.get, range(24))),
        (y,),
        attrs,
        intermediates=between,
    )
    return Graph([x], [y], [node])


@pytest.mark.parametrize(
    ("dtype", "arithmetic"),
    [("int8", "tflm"), ("int8", "litert"), ("int16", "tflm"), ("float32", "tflm"), ("float32", "litert")],
)
def test_lstm(rng, dtype, arithmetic):
    cells = [lstm(rng, dtype, power=-11, cell_clip=0.7), lstm(rng, dtype, power=-14, time_major=True, rows=2)]
    check(rng, side_by_side(cells), arithmetic)


@pytest.mark.slow
@pytest.mark.parametrize("arithmetic", ORACLES)
def test_lstm_at_every_scale_of_the_cell(rng, arithmetic):
    check(
        rng, side_by_side(lstm(rng, "int8", power=power) for power in range(-15, -8)), arithmetic, frames=500
    )


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_the_lstm_cells_that_only_litert_has(rng, dtype):
    cells = [lstm(rng, dtype, "coupled", "peephole"), lstm(rng, dtype, "norm", "projection", proj_clip=0.6)]
    check(rng, side_by_side(cells), "tflm", litert)


@pytest.mark.parametrize(
    "make",
    [lambda rng: svdf(rng, "int8", 2), pytest.param(lambda rng: lstm(rng, "int8"), marks=pytest.mark.slow)],
)
def test_training_gives_the_same_integers_and_a_gradient_like_the_float_layers(rng, make):
    graph = make(rng)
    node, (x,) = with_updates(graph.nodes[0]), random_inputs(rng, graph, 1)
    x = (x // 8 + np.int8(7 * graph.inputs[0].zero_point // 8)).astype(np.int8)
    held = [
        t and t.holding(cleared(t) if t.variable else x if t.data is None else t.data) for t in node.inputs
    ]
    operator, specs = lookup(node.op), [tensor.spec for tensor in node.outputs]

    def quantized(real, operands):
        operands = [dataclasses.replace(operands[0], real=real), *operands[1:]]
        result = bind(operator, operands, specs, node.attrs)[0]
        return result.real.sum(), result.values

    def plain(real):
        call = Call(node.attrs, tuple(t and t.spec for t in node.inputs), tuple(specs))
        return operator.real(call, real, *(q and q.to_float() for q in held[1:]))[0].sum()

    gradient, integers = jax.jit(jax.grad(quantized, has_aux=True))(held[0].to_float(), held)
    assert_equal(integers, tflm(graph, x))
    assert np.any(gradient)
    np.testing.assert_allclose(gradient, jax.jit(jax.grad(plain))(held[0].to_float()), rtol=1e-4, atol=1e-6)


def near_ties(graph, operands, target):
    """With weights scaled so that the multiplier is nearly 0.7, where its last bits decide many ties."""
    inputs = graph.nodes[0].inputs
    scales = {inputs[i]: 0.7 * target / inputs[source].scale for i, source in operands.items()}
    return graph.with_tensors({t: dataclasses.replace(t, scale=scale) for t, scale in scales.items()})


def svdf_near_ties(rng):
    graph = svdf(rng, "int16", 1)
    state = graph.nodes[0].inputs[4]
    graph = graph.with_tensors(
        {state: dataclasses.replace(state, scale=state.scale * rng.uniform(1, 1.0001))}
    )
    return near_ties(graph, {1: 0}, graph.nodes[0].inputs[4].scale)


def lstm_near_ties(rng):
    return near_ties(lstm(rng, "int8"), {i: 0 if i < 5 else 18 for i in range(1, 9)}, 2**-12)


@pytest.mark.slow
@pytest.mark.parametrize("arithmetic", ORACLES)
@pytest.mark.parametrize(("make", "count"), [(svdf_near_ties, 12), (lstm_near_ties, 3)])
def test_scales_are_combined_with_the_precision_of_the_runtimes(rng, make, count, arithmetic):
    check(rng, side_by_side(make(rng) for _ in range(count)), arithmetic, frames=2000)


def handle(name):
    tensor = Tensor(f"{name}/handle", (), np.int32, file_type="RESOURCE")
    return tensor, Node("VAR_HANDLE", (), (tensor,), {"container": "", "shared_name": name})


def delay_line(start=(5, -7, 9)):
    """Gives its last three inputs and the newest."""
    (inner, make_inner), (outer, make_outer) = handle("line"), handle("line")
    first = Tensor("first", (1, 3), *INT8, data=np.array([start], np.int8))
    setup = Graph([], [], [make_inner, Node("ASSIGN_VARIABLE", (inner, first), ())], name="setup")
    x, old, y, new = (Tensor(name, (1, n), *INT8) for name, n in (("x", 1), ("old", 3), ("y", 4), ("new", 3)))
    nodes = [
        Node("CALL_ONCE", (), (), {"init_subgraph_index": 1}),
        make_outer,
        Node("READ_VARIABLE", (outer,), (old,)),
        Node("CONCATENATION", (old, x), (y,), {"axis": 1}),
        Node("SLICE", (y, indices([0, 1]), indices([1, 3])), (new,)),
        Node("ASSIGN_VARIABLE", (outer, new), ()),
    ]
    return Graph([x], [y], nodes, subgraphs=[setup])


@pytest.mark.parametrize("arithmetic", ORACLES)
def test_resource_variables(rng, arithmetic):
    check(rng, delay_line(), arithmetic)


def test_a_plain_call_starts_from_the_initial_state():
    graph, x = delay_line(), np.array([[1], [2]], np.int8)
    for _ in range(2):
        assert jax.jit(graph)(x).tolist() == [[5, -7, 9, 1], [5, -7, 9, 2]]


def test_one_row_of_state_serves_any_batch_and_streams_stay_apart():
    graph, x = delay_line(), np.array([[1], [2]], np.int8)
    state, _ = graph.step(graph.init_state(), x)
    assert graph.step(state, 10 * x)[1].tolist() == [[-7, 9, 1, 10], [-7, 9, 2, 20]]
    with pytest.raises(QjaxError, match=r"state line is int8\[2, 1, 3\].*init_state\(3\)"):
        graph.step(state, np.zeros((3, 1), np.int8))
    with pytest.raises(QjaxError, match="not this model's"):
        graph.step({}, x)


def test_a_model_without_state_steps_too():
    x, y = Tensor("x", (1, 2), *INT8), Tensor("y", (1, 2), *INT8)
    graph = Graph([x], [y], [Node("REVERSE_V2", (x, indices([1])), (y,))])
    state, outputs = graph.step(graph.init_state(), np.array([[1, 2]], np.int8))
    assert (state, outputs.tolist()) == ({}, [[2, 1]])


def test_a_model_runs_in_parts():
    graph = delay_line()
    executor, given = Executor(graph, graph.memory), {graph.inputs[0]: np.int8([[1]])}
    state, (y,) = executor.run_nodes(graph.nodes[:4], given, graph.outputs, executor.initial_sample_state())
    state, _ = executor.run_nodes(graph.nodes[4:], {graph.outputs[0]: y}, [], state)
    assert state["line"].tolist() == [[-7, 9, 1]]


def buffers(*strides):
    """Circular buffers of three slots in a row. Each passes its oldest slot on."""
    x = frame = Tensor("x", (1, 1, 1, 2), *INT8)
    nodes = []
    for stride in strides:
        slots = Tensor("slots", (1, 3, 1, 2), *INT8, variable=True)
        options = {"custom_options": bytes(flexbuffers.Dumps({"cycles_max": stride}))}
        nodes.append(Node("CIRCULAR_BUFFER", (frame,), (slots,), options))
        frame = Tensor("oldest", x.shape, *INT8)
        nodes.append(Node("SLICE", (slots, indices([0] * 4), indices(x.shape)), (frame,)))
    return Graph([x], [frame], nodes)


def test_circular_buffer(rng):
    check(rng, buffers(1, 1), "tflm")


def test_a_circular_buffer_with_a_stride_holds_back_what_follows():
    # TFLM reports these frames as aborted, which its Python interface turns into an error.
    frames = np.arange(10, 22, dtype=np.int8).repeat(2).reshape(-1, 1, 1, 2)
    assert stream(buffers(2, 1), frames)[:, 0, 0, 0].tolist() == [3] * 7 + [11, 11, 13, 13, 15]


def counting_loop():
    """Adds `x` to itself `n` times, and then doubles or negates by whether `n` is odd."""

    def carried():
        return [Tensor("n", (1,), *INDEX), Tensor("total", (1, 2), *INDEX), Tensor("x", (1, 2), *INDEX)]

    def one_node(op, inputs, operands, like):
        result = Tensor(op, like.shape, bool if op == "GREATER" else like.dtype)
        return Graph(inputs, [result], [Node(op, operands, (result,))])

    tested, before, after, ends = carried(), carried(), carried(), carried()
    condition = one_node("GREATER", tested, (tested[0], indices([0])), tested[0])
    steps = [Node("ADD", (before[0], indices([-1])), (after[0],)), Node("ADD", before[1:], (after[1],))]
    body = Graph(before, [*after[:2], before[2]], steps)
    a, b, (n, y, x), odd = carried()[1], carried()[1], carried(), Tensor("odd", (1,), *FLAG)
    branches = [one_node("ADD", [a], (a, a), a), one_node("MUL", [b], (b, indices([-1])), b)]
    nodes = [
        Node("WHILE", (n, x, x), ends, {"cond_subgraph_index": 1, "body_subgraph_index": 2}),
        Node("IF", (odd, ends[1]), (y,), {"then_subgraph_index": 3, "else_subgraph_index": 4}),
    ]
    return Graph([n, x, odd], [y], nodes, subgraphs=[condition, body, *branches])


@pytest.mark.parametrize("arithmetic", ORACLES)
def test_each_sample_takes_its_own_way_through_while_and_if(rng, arithmetic):
    model, n = tflite.publish(counting_loop()), np.arange(8, dtype=np.int32)
    inputs = n, rng.integers(-99, 99, (8, 2), np.int32), n % 2 == 1
    assert_equal(jax.jit(tflite.read(model, arithmetic))(*inputs), ORACLES[arithmetic](model, *inputs))


def test_a_composite_runs_its_decomposition(rng):
    x, y, inner, reversed_ = (Tensor(name, (1, 9), *INT8) for name in "xyab")
    body = Graph([inner], [reversed_], [Node("REVERSE_V2", (inner, indices([1])), (reversed_,))])
    attrs = {"name": "mirror", "decomposition_subgraph_index": 1, "composite_attributes": (0,)}
    check(rng, Graph([x], [y], [Node("STABLEHLO_COMPOSITE", (x,), (y,), attrs)], subgraphs=[body]), "litert")


def test_a_branch_changes_a_variable_only_when_it_is_taken(rng):
    line = delay_line()
    passed, value, same = handle("line")[0], Tensor("value", (1, 3), *INT8), Tensor("same", (1, 3), *INT8)
    write = Graph([passed, value], [], [Node("ASSIGN_VARIABLE", (passed, value), ())])
    skip = Graph([handle("line")[0], same], [], [])
    flag, attrs = Tensor("flag", (1,), *FLAG), {"then_subgraph_index": 2, "else_subgraph_index": 3}
    nodes = (*line.nodes[:-1], Node("IF", (flag, *line.nodes[-1].inputs), (), attrs))
    graph = Graph([*line.inputs, flag], line.outputs, nodes, subgraphs=[*line.subgraphs, write, skip])
    check(rng, graph, "litert", frames=20)
