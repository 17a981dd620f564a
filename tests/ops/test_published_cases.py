"""Cases published with Arm NN and with Apache TVM's Ethos-N integration, on every way of running them."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import qjax
from qjax import export
from qjax.graph import Graph, Node, Tensor, fuse_conversions
from support import arm_nn_depthwise
from support.arithmetic import as_arguments, run_as_training
from support.graphs import indices, random_values
from support.oracles import assert_equal, litert, tflm
from support.settings import environment

NPU = "ethos-u55-128"


def assert_every_way_gives(expected, graph, x, tmp_path):
    path = tmp_path / "model.tflite"
    export.save(graph, path)
    assert_equal(litert(path, x), expected)
    if x.dtype != np.uint8:
        assert_equal(tflm(path, x), expected)
    if x.dtype != np.float32:
        assert_equal(export.emulate(path, NPU)(x), expected)
    with jax.disable_jit():
        assert_equal(graph(x), expected)
    for backend in ("xla", ""):
        with environment(QJAX_BACKEND=backend):
            assert_equal(jax.jit(export.load(path))(x), expected)
    assert_equal(jax.jit(functools.partial(run_as_training, graph))(as_arguments(graph), x), expected)


def assert_on_the_npu(graph, *targets):
    for target in targets:
        report = qjax.check(graph, target)
        assert report.ok, report


@pytest.mark.parametrize("name", ["FLOAT32_VALID_RELU", "UINT8_SAME", "INT8_PER_CHANNEL_SAME"])
def test_depthwise_convolution(name, tmp_path):
    case = getattr(arm_nn_depthwise, name)
    scale, values, expected = case.get("weight_scale"), case["input"], case["output"]
    x = Tensor("x", values.shape, values.dtype, scale and 1.0)
    weights = Tensor.constant("weights", case["weights"], scale=scale, axis=3 * np.ndim(scale))
    bias = Tensor.constant("bias", case["bias"], scale=scale)
    y = Tensor("y", expected.shape, expected.dtype, case.get("output_scale"))
    graph = Graph([x], [y], [Node("DEPTHWISE_CONV_2D", [x, weights, bias], [y], case["attrs"])])
    assert_every_way_gives(expected, graph, values, tmp_path)


def in_float(op, shape, source, target):
    x, y = Tensor("x", shape, *source), Tensor("y", shape, *target)
    before, after = (Tensor(name, shape, "float32") for name in ("before", "after"))
    steps = [("DEQUANTIZE", x, before), (op, before, after), ("QUANTIZE", after, y)]
    return Graph([x], [y], [Node(name, [operand], [result]) for name, operand, result in steps])


@pytest.mark.parametrize("shape", [(1, 16, 16, 16), (1, 8, 8)])
def test_sigmoid_loses_its_conversions_and_runs_on_the_npu(rng, shape, tmp_path):
    original = in_float("LOGISTIC", shape, ("uint8", 0.02, 64), ("uint8", 1 / 256, 0))
    graph = fuse_conversions(original)
    assert [(node.op, node.inputs, node.outputs) for node in graph.nodes] == [
        ("LOGISTIC", original.inputs, original.outputs)
    ]
    assert_on_the_npu(graph, NPU, "ethos-n-2020", "ethos-n78")
    x = rng.permutation(np.arange(4096)).astype(np.uint8).reshape(-1, *shape[1:])[:4]
    assert_every_way_gives(litert(original, x), graph, x, tmp_path)


@pytest.mark.parametrize("new_shape", [(1, 60), (1, 30, 2), (1, 4, 15, 1), (1, 12, 5, 1), (1, -1, 2, 1)])
def test_reshape_after_a_convolution_runs_on_the_npu(new_shape, tmp_path):
    rng = np.random.default_rng(0)
    x, convolved = (
        Tensor("x", (1, 15, 4, 1), "uint8", 0.5, 120),
        Tensor("convolved", (1, 15, 4, 1), "uint8", 1.1, 128),
    )
    weights = Tensor.constant(
        "weights", random_values(rng, (1, 3, 3, 1), "uint8"), scale=0.005, zero_point=130
    )
    convolution = Node(
        "CONV_2D", [x, weights, Tensor.constant("bias", [300], "int32", scale=0.0025)], [convolved]
    )
    values = random_values(rng, x.shape, "uint8")
    expected = litert(Graph([x], [convolved], [convolution]), values).reshape(new_shape)
    y = dataclasses.replace(convolved, name="y", shape=expected.shape)
    graph = Graph([x], [y], [convolution, Node("RESHAPE", [convolved, indices(new_shape)], [y])])
    assert_on_the_npu(graph, NPU, "ethos-n-2020", "ethos-n78")
    assert_every_way_gives(expected, graph, values, tmp_path)


@pytest.mark.parametrize(
    ("op", "source", "target"),
    [
        ("LOGISTIC", ("uint8", 0.02, 64), ("uint8", 1.0, 0)),
        ("LOGISTIC", ("uint8", 0.02, 64), ("int8", 1 / 256, -128)),
        ("RELU6", ("int8", 0.02, 0), ("int8", 0.03, 0)),
        ("SIN", ("int8", 0.02, 0), ("int8", 0.02, 0)),
    ],
)
def test_an_operator_without_a_fitting_integer_form_stays_in_float(op, source, target):
    graph = in_float(op, (1, 8), source, target)
    assert fuse_conversions(graph).nodes == graph.nodes


def test_floats_that_are_read_elsewhere_are_kept():
    graph = in_float("EXP", (1, 8), ("int8", 0.02, 0), ("int8", 0.05, -128))
    before, after, y = (node.output for node in graph.nodes)
    assert fuse_conversions(graph.replace(outputs=[y, after])).nodes == graph.nodes
    assert [node.op for node in fuse_conversions(graph.replace(outputs=[y, before])).nodes] == [
        "DEQUANTIZE",
        "EXP",
    ]
