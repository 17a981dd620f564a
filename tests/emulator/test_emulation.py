"""`emulate`, `compile` and `estimate`, as a user meets them."""

import dataclasses
import functools
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from flatbuffers import flexbuffers

import qjax
from qjax import QjaxError, emulator, export, targets
from qjax.export import emulation, tflite
from qjax.export.ethos_u import vela
from qjax.export.ethos_u.building import run_vela
from qjax.export.ethos_u.operator import with_reshapes
from qjax.graph import Graph, Node, Tensor
from support import oracles
from support.graphs import indices, random_inputs

TARGET, U85 = "ethos-u55-128", "ethos-u85-256"
INT8 = (np.int8, 0.125, 3)


def convolution(name, x, depth, line):
    rng = np.random.default_rng(line)
    scale = np.linspace(1, 2, depth) / (150 * np.sqrt(9 * x.shape[3]))
    weights = Tensor.constant(
        "weights", rng.integers(-127, 128, (depth, 3, 3, x.shape[3])), np.int8, scale=scale
    )
    bias = Tensor.constant("bias", rng.integers(-999, 999, depth), np.int32, scale=x.scale * weights.scale)
    result = Tensor(f'{name}, "out"', (*x.shape[:3], depth), *INT8)
    return Node("CONV_2D", (x, weights, bias), (result,), {"padding": "SAME"}, name, f"model.py:{line}")


@functools.cache
def model():
    """The NPU, the CPU and the NPU again. Both NPU parts write into the concatenation."""
    stem = convolution("stem", Tensor("x", (1, 8, 8, 3), *INT8), 24, 1)
    flipped = Node(
        "GATHER", (stem.output, indices([5, 0, 9])), [Tensor("some", (1, 8, 8, 3), *INT8)], {"axis": 3}
    )
    head = convolution("head", flipped.output, 4, 3)
    both = Node("CONCATENATION", (stem.output, head.output), [Tensor("y", (1, 8, 8, 28), *INT8)], {"axis": 3})
    return Graph(stem.inputs[:1], both.outputs, [stem, flipped, head, both])


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    path = tmp_path_factory.mktemp("compiled") / "model_vela.tflite"
    export.compile(model(), path, TARGET)
    return path


def test_cpu_operators_run_between_the_npus_parts(rng, tmp_path, monkeypatch):
    export.save(model(), tmp_path / "model.tflite")
    npu = export.emulate(tmp_path / "model.tflite", TARGET)
    assert (npu.kind, npu.target, npu.cpu_operators, npu.assumptions) == (
        "command stream",
        TARGET,
        ("GATHER",),
        (),
    )
    (x,) = random_inputs(rng, model(), 5)
    expected = oracles.tflm(model(), x)
    oracles.assert_equal(npu(x), expected)
    assert npu(x[:0]).shape == (0, 8, 8, 28) and npu.compare(x) is None
    monkeypatch.setattr(emulation, "_MEMORY_AT_ONCE", 1)
    oracles.assert_equal(npu(x), expected)


def test_a_compiled_file_runs_as_it_is(rng, compiled):
    (x,) = random_inputs(rng, model())
    oracles.assert_equal(export.emulate(compiled)(x), oracles.tflm(model(), x))
    with pytest.raises(QjaxError, match=f"compiled for {TARGET}, and ethos-u65-256 would refuse it"):
        export.emulate(compiled, "ethos-u65-256")


def test_compiling_to_c_stores_the_same_bytes(compiled, tmp_path):
    export.compile(model(), tmp_path / "model.cc", TARGET, name="net")
    streams = [export.load(path).nodes[0].inputs[0].data for path in (tmp_path / "model.cc", compiled)]
    np.testing.assert_array_equal(*streams)


@pytest.mark.parametrize("target", ["ethos-n78", "ethos-u-2020"])
def test_other_npus_are_emulated_by_operator(rng, target):
    npu, (x,) = export.emulate(model(), target), random_inputs(rng, model())
    assert npu.kind == "by operator" and "by operator" in str(npu) and npu.assumptions
    assert ("GATHER" in npu.cpu_operators) == (qjax.check(model(), target).placement[1] == "cpu")
    oracles.assert_equal(npu(x), oracles.tflm(model(), x))
    with pytest.raises(QjaxError, match="cannot be verified"):
        npu.compare(x)


def test_a_cpu_operator_may_be_left_with_the_other_side_of_a_reshape(rng):
    x, total, flat = Tensor("x", (1, 6), *INT8), Tensor("total", (1, 6), *INT8), Tensor("flat", (6,), *INT8)
    real, last = Tensor("real", (1, 6), np.float32), Tensor("last", (6,), *INT8)
    nodes = [
        Node("ADD", (x, x), (total,)),
        Node("DEQUANTIZE", (total,), (real,)),
        Node("RESHAPE", (total, indices([6])), (flat,)),
        Node("ADD", (flat, flat), (last,)),
    ]
    graph = Graph([x], [real, last], nodes)
    merged = graph.replace(nodes=[*nodes[:1], nodes[2], Node("DEQUANTIZE", (flat,), (real,)), nodes[3]])
    (data,) = random_inputs(rng, graph)
    oracles.assert_equal(with_reshapes(merged)(data), oracles.tflm(graph, data))


def test_compare_names_the_first_tensor_that_differs(rng):
    stem = convolution("stem", Tensor("x", (1, 4, 4, 3), *INT8), 4, 1)
    total = Tensor("total", (1, 1, 1, 4), np.int8, 1.0)
    summed = Node("SUM", (stem.output, indices([1, 2])), [total], {"keep_dims": True}, "pool", "model.py:2")
    head = convolution("head", total, 4, 3)
    graph = Graph(stem.inputs[:1], head.outputs, [stem, summed, head])
    difference = export.emulate(graph, TARGET, verify=False).compare(*random_inputs(rng, graph))
    assert (difference.tensor, difference.op, difference.size) == ("total", "SUM", 16)
    assert str(difference).startswith("model.py:2  pool  SUM")


def stream(model, frames):
    state, outputs = model.init_state(), []
    for frame in frames:
        state, output = model.step(state, frame)
        outputs.append(output)
    return np.stack(outputs)


def test_a_streaming_model_keeps_its_state(rng):
    x, before, total = (Tensor(name, (1, 6), *INT8) for name in ("x", "before", "total"))
    handle = Tensor("handle", (), np.int32, file_type="RESOURCE")
    nodes = [
        Node("VAR_HANDLE", (), (handle,), {"container": "", "shared_name": "sum"}),
        Node("READ_VARIABLE", (handle,), (before,)),
        Node("ADD", (before, x), (total,)),
        Node("ASSIGN_VARIABLE", (handle, total), ()),
    ]
    frames = rng.integers(-20, 20, (5, 2, 6), np.int8)
    npu = export.emulate(Graph([x], [total], nodes), TARGET)
    assert "ADD" not in npu.cpu_operators
    np.testing.assert_array_equal(stream(npu, frames), np.cumsum(frames - 3, axis=0) + 3)


def test_a_u85_keeps_its_variables_in_the_arena(rng):
    x, before, total = (Tensor(name, (1, 6), *INT8) for name in ("x", "before", "total"))
    start = Tensor("start", (1, 6), *INT8, data=np.arange(6, dtype=np.int8)[None])

    def handle():
        result = Tensor("handle", (), np.int32, file_type="RESOURCE")
        return Node("VAR_HANDLE", (), (result,), {"container": "box", "shared_name": "sum"})

    first, later = handle(), handle()
    setup = Graph([], [], [first, Node("ASSIGN_VARIABLE", (first.output, start), ())], name="setup")
    nodes = [
        Node("CALL_ONCE", (), (), {"init_subgraph_index": 1}),
        later,
        Node("READ_VARIABLE", (later.output,), (before,)),
        Node("ADD", (before, x), (total,)),
        Node("ASSIGN_VARIABLE", (later.output, total), ()),
    ]
    graph = Graph([x], [total], nodes, subgraphs=[setup])
    npu = export.emulate(graph, U85, verify=False)
    assert npu.cpu_operators == ("CALL_ONCE",)
    oracles.assert_equal(npu.init_state(2)["sum"], graph.init_state(2)["sum"])
    frames = rng.integers(-20, 20, (5, 1, 6), np.int8)
    oracles.assert_equal(stream(npu, frames)[:, 0], oracles.tflm(graph, frames[:, 0]))


def test_a_stride_in_time_holds_back_the_npu(rng):
    x, slots = Tensor("x", (1, 1, 1, 2), *INT8), Tensor("slots", (1, 3, 1, 2), *INT8, variable=True)
    options = {"custom_options": bytes(flexbuffers.Dumps({"cycles_max": 2}))}
    head = convolution("head", slots, 4, 1)
    graph = Graph([x], head.outputs, [Node("CIRCULAR_BUFFER", (x,), (slots,), options), head])
    frames = rng.integers(-128, 128, (6, 3, 1, 1, 2), np.int8)
    np.testing.assert_array_equal(stream(export.emulate(graph, TARGET), frames), stream(graph, frames))


def carried():
    return [Tensor("n", (1,), np.int32), Tensor("x", (1, 2), *INT8)]


def is_positive(n):
    return Node("GREATER", (n, indices([0])), [Tensor("more", (1,), bool)])


COUNTS, PAIRS = np.int32([0, 1, 4]), np.int8([[4, 1]] * 3)


def test_each_sample_takes_its_own_branch():
    def branch(op):
        x, y = carried()[1], carried()[1]
        return Graph([x], [y], [Node(op, (x, x), (y,))])

    (n, x), y = carried(), carried()[1]
    test = is_positive(n)
    choice = Node("IF", (test.output, x), (y,), {"then_subgraph_index": 1, "else_subgraph_index": 2})
    graph = Graph([n, x], [y], [test, choice], subgraphs=[branch("ADD"), branch("SUB")])
    assert export.emulate(graph, TARGET)(COUNTS, PAIRS).tolist() == [[3, 3], [5, -1], [5, -1]]
    assert [layer.on_npu for layer in export.estimate(graph, TARGET).layers] == [False, False]


def test_each_sample_takes_its_own_way_through_a_loop():
    inputs, outputs, tested, before, after = (carried() for _ in range(5))
    test = is_positive(tested[0])
    steps = [Node("ADD", (before[0], indices([-1])), after[:1]), Node("ADD", before[1:] * 2, after[1:])]
    loop = Node("WHILE", inputs, outputs, {"cond_subgraph_index": 1, "body_subgraph_index": 2})
    subgraphs = [Graph(tested, test.outputs, [test]), Graph(before, after, steps)]
    # Vela's present compiler fails on the condition's boolean output.
    npu = export.emulate(
        Graph(inputs, outputs[1:], [loop], subgraphs=subgraphs), TARGET, flags=["--debug-force-legacy-core"]
    )
    assert npu(COUNTS, PAIRS).tolist() == [[4, 1], [5, -1], [19, -29]]


def test_estimates_are_mapped_to_the_layers():
    cost = export.estimate(model(), TARGET)
    assert [(layer.name, layer.source, layer.on_npu) for layer in cost.layers[:3]] == [
        ("stem", "model.py:1", True),
        ("some", None, False),
        ("head", "model.py:3", True),
    ]
    assert [layer.macs for layer in cost.layers[:3:2]] == [8 * 8 * 27 * 24, 8 * 8 * 27 * 4]
    assert sum(layer.cycles for layer in cost.layers) == cost.cycles > 0
    assert 24 * 27 < cost.layers[0].flash < cost.flash < cost.file_size
    assert cost.peak and all(8 * 8 * 28 < layer.sram <= cost.sram for layer in cost.peak)
    assert "estimates" in str(cost) and json.loads(json.dumps(cost.to_dict()))["cycles"] == cost.cycles


def test_a_net_is_estimated_before_calibration():
    weights = np.linspace(-1, 1, 60, dtype=np.float32).reshape(12, 5)
    net = qjax.trace(
        lambda params, x: x @ params["dense"], np.zeros((1, 12), np.float32), params={"dense": weights}
    )
    (layer,) = export.estimate(net).layers
    assert (layer.op, layer.macs) == ("FULLY_CONNECTED", 60) and "test_emulation.py:" in layer.source


def test_velas_failure_is_reported_in_its_words_and_writes_nothing(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(b"old")
    with pytest.raises(QjaxError, match=r"Section Memory_Mode\.Roomy not found") as error:
        export.compile(model(), path, qjax.target(TARGET, memory_mode="Roomy"))
    assert "Traceback" not in str(error.value) and path.read_bytes() == b"old"


def test_vela_has_a_time_limit():
    with pytest.raises(QjaxError, match=r"within 0\.01 s"):
        export.emulate(model(), TARGET, time_limit=0.01)


def test_a_crash_of_vela_is_an_error():
    x, y = Tensor("x", (1, 0, 4), *INT8), Tensor("y", (1, 0, 4), *INT8)
    with pytest.raises(QjaxError, match="Vela crashed"):
        vela.compile_bytes(tflite.write(Graph([x], [y], [Node("ADD", (x, x), (y,))])), TARGET)


MISTAKES = {
    "no NPU to emulate": lambda path: export.emulate(model(), "tflm"),
    "unknown target": lambda path: export.emulate(model(), "ethos-u56"),
    "name one": lambda path: export.emulate(model()),
    "takes a Graph or a file's path": lambda path: export.emulate(3, TARGET),
    "no option 'optimize'": lambda path: export.emulate(model(), TARGET, optimize="Size"),
    "'Performance' or 'Size'": lambda path: export.emulate(model(), TARGET, optimise="Speed"),
    "without Vela": lambda path: export.emulate(model(), "ethos-n78", optimise="Size"),
    "optimise can have no effect": lambda path: export.emulate(path, optimise="Size"),
    "compiled this model already": lambda path: export.estimate(path, TARGET),
    "does not compile for ethos-n78": lambda path: export.compile(model(), path, "ethos-n78"),
    "must be .tflite or .cc": lambda path: export.compile(model(), path.with_suffix(".onnx"), TARGET),
    "no graph to compare with": lambda path: export.emulate(path).compare(np.zeros((1, 8, 8, 3), np.int8)),
    "must be int8": lambda path: export.emulate(path)(np.zeros((1, 8, 8, 3))),
    "must have shape": lambda path: export.emulate(path)(np.zeros((1, 8, 8), np.int8)),
    "outside `jit`": lambda path: jax.jit(export.emulate(path))(np.zeros((1, 8, 8, 3), np.int8)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(compiled, message):
    with pytest.raises(QjaxError, match=message):
        MISTAKES[message](compiled)


@pytest.mark.parametrize(("offset", "message"), [(None, "no address"), (10**6, "of the scratch area")])
def test_a_tensor_outside_the_arena_is_refused(compiled, offset, message):
    graph = export.load(compiled)
    moved = graph.with_tensors({graph.inputs[0]: dataclasses.replace(graph.inputs[0], offset=offset)})
    with pytest.raises(QjaxError, match=message):
        export.emulate(moved)


@pytest.mark.parametrize("target", [TARGET, "ethos-u85-512"])
@pytest.mark.parametrize("rounds", [300, pytest.param(6000, marks=pytest.mark.slow)])
def test_random_damage_runs_or_is_refused(rng, target, rounds):
    payload, constants, *scratch = run_vela(model(), targets.target(target), {}).loaded.nodes[0].inputs[:4]
    sizes = {region: tensor.size for region, tensor in enumerate(scratch, start=1)}
    refused = 0
    for _ in range(rounds):
        parts = [payload.data.copy(), constants.data.copy()]
        damaged = parts[rng.integers(2)]
        damaged[rng.integers(0, damaged.size, 2)] = rng.integers(0, 256, 2)
        try:
            program = emulator.decode(*(part.tobytes() for part in parts), sizes)
        except QjaxError:
            refused += 1
        else:
            program.run({region: np.zeros((2, size), np.uint8) for region, size in sizes.items()})
    assert 0.2 * rounds < refused < rounds


def test_the_emulator_shares_no_code_with_the_operators():
    script = """
import sys, types
sys.modules["qjax"] = package = types.ModuleType("qjax")
package.__path__ = sys.argv[1:]
import qjax.emulator
print(sorted({name.split(".")[1] for name in sys.modules if name.startswith("qjax.")}))
"""
    done = subprocess.run(
        [sys.executable, "-c", script, *qjax.__path__], capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == "['emulator', 'errors']"
