"""`graph.cut` gives the values that the whole graph has at those tensors."""

import dataclasses

import numpy as np
import pytest

from qjax import QjaxError, export
from qjax.graph import Graph, Signature, Tensor
from qjax.graph.builder import Builder
from qjax.graph.layer_names import with_short_names
from qjax.graph.passes.variables import with_variables
from support.graphs import random_inputs
from support.oracles import assert_equal, litert, tflm
from support.zoo import zoo_path


def tensor(name, dtype=np.int8):
    return Tensor(name, (1, 4), dtype, *((0.1, 3) if dtype == np.int8 else ()))


def residual(dtype=np.int8):
    """stem = x * x; branch = stem * stem; sum = branch + stem; out = sum - y."""
    names = "x", "y", "m/stem/Relu;m/stem/Mul", "m/branch;m/other", "m/sum", "out"
    x, y, stem, branch, total, out = (tensor(name, dtype) for name in names)
    b = Builder()
    b.add("MUL", [x, x], [stem])
    b.add("MUL", [stem, stem], [branch])
    b.add("ADD", [branch, stem], [total])
    b.add("SUB", [total, y], [out])
    signature = Signature("run", {"x": 0, "y": 1}, {"out": 0})
    return with_short_names(Graph([x, y], [out], b.nodes, signatures=(signature,)))


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_the_parts_compute_what_the_whole_does(dtype):
    graph = residual(dtype)
    x, y = random_inputs(np.random.default_rng(0), graph)
    front, back = graph.cut("m/stem/Relu"), graph.cut("out", inputs=["y", "m/stem/Relu;m/stem/Mul"])
    assert [len(part.nodes) for part in (front, back)] == [1, 3]
    assert front.inputs == graph.inputs[:1]
    assert_equal(litert(back, y, litert(front, x)), litert(graph, x, y))
    assert graph.cut([graph.nodes[2].output, "x"]).outputs == (graph.nodes[2].output, graph.inputs[0])


@pytest.mark.parametrize(
    ("outputs", "inputs", "message"),
    [
        ("stem", None, "no tensor or layer 'stem'; the nearest are m/stem/Relu"),
        ([], None, "is empty"),
        (3, None, "neither a name nor a tensor"),
        (tensor("x"), None, "neither a name nor a tensor of this graph"),
        (["m/branch", "m/branch;m/other"], None, "names m/branch twice"),
        ("m/sum", "m/branch", "also depend on m/stem/Relu,"),
        ("out", "m/sum", "also depend on y,"),
        ("m/branch", "m/sum", "do not depend on m/sum"),
    ],
)
def test_refusals(outputs, inputs, message):
    with pytest.raises(QjaxError, match=message):
        residual().cut(outputs, inputs)


def test_a_layer_goes_before_its_weights_of_the_same_name():
    x, y = tensor("x", np.float32), tensor("fc/MatMul;fc/BiasAdd", np.float32)
    b = Builder()
    b.add("FULLY_CONNECTED", [x, Tensor.constant("fc/MatMul", np.eye(4), np.float32), None], [y])
    graph = Graph([x], [y], b.nodes)
    assert with_short_names(graph).cut("fc/MatMul").outputs == (y,)
    with pytest.raises(QjaxError, match="a constant"):
        graph.cut("fc/MatMul")


def test_a_plan_of_the_arena_is_dropped():
    graph = residual()
    # The sum may take the place of the branch, until the branch is an output.
    graph = graph.with_tensors({n.output: dataclasses.replace(n.output, offset=0) for n in graph.nodes[1:3]})
    (x,) = random_inputs(np.random.default_rng(0), graph)[:1]
    part = graph.cut(["m/branch", "m/sum"])
    assert_equal(tflm(part, x), part(x))


def test_shape_arithmetic_does_not_reach_past_the_cut():
    x, size = tensor("x", np.float32), Tensor("size", (2,), np.int32)
    b = Builder()
    b.add("SHAPE", [x], [size])
    square = b.op("MUL", [x, x])
    graph = Graph([x], [b.op("RESHAPE", [square, size], (1, 4))], b.nodes)
    assert [node.op for node in graph.cut(graph.outputs, square).nodes] == ["RESHAPE"]


def test_a_part_of_a_streaming_model_keeps_its_state():
    x, old, total, new, out = map(tensor, ["x", "old", "total", "new", "out"])
    b = Builder()
    b.add("ADD", [x, old], [total])
    b.add("MUL", [total, total], [out])
    b.add("SUB", [total, out], [new])
    graph = with_variables(Graph([x, old], [out, new], b.nodes), [np.full((1, 4), 0.5)])
    frames = np.random.default_rng(0).integers(-5, 15, (3, 1, 4)).astype(np.int8)

    def stream(graph):
        state, results = graph.init_state(), []
        for frame in frames:
            state, y = graph.step(state, frame)
            results.append(y)
        return np.stack(results)

    assert_equal(stream(graph.cut("total")), stream(graph.replace(outputs=[total])))
    stateless = graph.cut("out", "total")
    assert (len(stateless.nodes), stateless.subgraphs) == (1, ())


def test_a_zoo_file_is_cut_by_its_short_names():
    graph = export.load(zoo_path("mlperf_resnet8_int8"))
    (x,) = random_inputs(np.random.default_rng(0), graph, 1)
    middle = graph.nodes[7].name
    assert_equal(tflm(graph.cut(graph.outputs, middle), tflm(graph.cut(middle), x)), tflm(graph, x))
    compiled = export.load(zoo_path("tflm_person_detect_vela"))
    with pytest.raises(QjaxError, match="before it was compiled"):
        compiled.cut(compiled.outputs)
