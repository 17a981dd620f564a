"""The support cases that Apache TVM's Ethos-N integration and Arm's Vela published in 2020."""

import numpy as np
import pytest

import qjax
from qjax.graph import Graph, Node, Tensor
from support.graphs import indices
from support.oracles import assert_equal, litert
from support.placement import left_on_cpu

U55 = "ethos-u55-128"
ETHOS_N = pytest.mark.parametrize("target", ["ethos-n-2020", "ethos-n78"])


def tensor(shape, dtype="uint8", scale=1.0, zero_point=0, constant=False):
    data = np.ones(shape, dtype) if constant else None
    return Tensor("tensor", shape, dtype, None if dtype == "float32" else scale, zero_point, data=data)


def graph_of(*nodes):
    written = {y for node in nodes for y in node.outputs}
    inputs = [x for node in nodes for x in node.inputs if x.data is None and x not in written]
    return Graph(inputs, nodes[-1].outputs, nodes)


def single(op, inputs, output, **attrs):
    return graph_of(Node(op, inputs, [output], attrs))


def sigmoid(shape, dtype="uint8", scale=1 / 256, zero_point=0):
    x, y = tensor(shape, dtype, 0.02, 64), tensor(shape, dtype, scale, zero_point)
    return single("LOGISTIC", [x], y)


def messages(graph, target):
    return [violation.message for violation in qjax.check(graph, target).violations]


@ETHOS_N
@pytest.mark.parametrize("shape", [(1, 16, 16, 16), (1, 8, 8)])
def test_dequantize_sigmoid_and_quantize_are_on_the_npu(shape, target):
    x, real, result = tensor(shape, "uint8", 0.02, 64), tensor(shape, "float32"), tensor(shape, "float32")

    def placement(y):
        nodes = (
            Node("DEQUANTIZE", [x], [real]),
            Node("LOGISTIC", [real], [result]),
            Node("QUANTIZE", [result], [y]),
        )
        return qjax.check(graph_of(*nodes), target).placement

    assert placement(tensor(shape, "uint8", 1 / 256)) == ["npu"] * 3
    assert placement(tensor(shape, "uint8", 1.0)) == ["cpu"] * 3


@pytest.mark.parametrize("target", ["ethos-n-2020", U55])
@pytest.mark.parametrize("shape", [(1, 16, 16, 16), (1, 8, 8)])
def test_the_three_become_one_integer_sigmoid(shape, target):
    x, y = tensor(shape, "uint8", 0.02, 64), tensor(shape, "uint8", 1 / 256)
    real, result = tensor(shape, "float32"), tensor(shape, "float32")
    graph = graph_of(
        Node("DEQUANTIZE", [x], [real]), Node("LOGISTIC", [real], [result]), Node("QUANTIZE", [result], [y])
    )
    net = qjax.trace(graph, target=target)
    fused = net.freeze(net.params)
    report = qjax.check(fused, target)
    assert [node.op for node in fused.nodes] == ["LOGISTIC"] and report.ok and len(report.rewrites) == 1
    values = np.resize(np.arange(256, dtype=np.uint8), (4, *shape[1:]))
    assert_equal(litert(fused, values), litert(graph, values))


def convolution_and_reshape(new_shape, result_shape):
    x, y = tensor((1, 15, 4, 1), scale=0.5), tensor((1, 15, 4, 1))
    weights, bias = tensor((1, 1, 1, 1), constant=True), tensor((1,), "int32", 0.5, constant=True)
    reshape = Node("RESHAPE", [y, indices(new_shape)], [tensor(result_shape)])
    return graph_of(Node("CONV_2D", [x, weights, bias], [y]), reshape)


@pytest.mark.parametrize("target", ["ethos-n-2020", "ethos-n78", "ethos-u-2020", U55])
@pytest.mark.parametrize("shape", [(1, 60), (1, 30, 2), (1, 4, 15, 1), (1, 12, 5, 1), (1, -1, 2, 1)])
def test_a_convolution_and_a_reshape_are_on_the_npu(shape, target):
    graph = convolution_and_reshape(shape, np.zeros(60).reshape(shape).shape)
    assert qjax.check(graph, target).placement == ["npu", "npu"]


@ETHOS_N
def test_sigmoid_needs_a_batch_of_1(target):
    assert messages(sigmoid((2, 4, 4, 4)), target) == ["the batch is 2, and must be 1"]


def test_sigmoid_on_int8_came_after_2020():
    graph = sigmoid((1, 4, 4, 4), "int8", zero_point=-128)
    assert messages(graph, "ethos-n-2020") == ["tensor has type int8, and must be uint8 or int32"]
    assert messages(graph, "ethos-n78") == []


@ETHOS_N
def test_sigmoid_has_a_fixed_output_scale(target):
    expected = "the output has scale 1 and zero point 0, and must have scale 1/256 and zero point 0"
    assert messages(sigmoid((1, 4, 4, 4), scale=1.0), target) == [expected]


def test_only_2020_has_a_rule_on_dimensions_below_minus_one():
    graph = convolution_and_reshape((1, 15, -2), (1, 15, 4, 1))
    assert messages(graph, "ethos-n-2020") == ["a dimension of the new shape is -2, and must be at least -1"]
    assert messages(graph, "ethos-n78") == []
    five_axes = convolution_and_reshape((1, 1, 15, 4, 1), (1, 1, 15, 4, 1))
    assert messages(five_axes, "ethos-n78") == ["tensor has rank 5, and must have rank 4 at most"]


def relu(shape=(1, 8, 8, 8), dtype="uint8", scale=1.0):
    return single("RELU", [tensor(shape, dtype, scale)], tensor(shape, dtype, scale))


def by_scalar(dtype, constant, shape=(1, 8, 8, 8)):
    return single("MUL", [tensor(shape, dtype), tensor((), dtype, constant=constant)], tensor(shape, dtype))


def strided_slice(begin=(127, 2, 2, 0), end=(0, 7, -3, 0), strides=(1, 1, 1, 1), extra=(), **masks):
    bounds = [
        tensor((4,), "int32") if values is None else indices(values) for values in (begin, end, strides)
    ]
    inputs = [tensor((1, 10, 10, 10)), *bounds, *extra]
    return single("STRIDED_SLICE", inputs, tensor((1, 5, 5, 10)), **{"begin_mask": 1, "end_mask": 9, **masks})


WHOLE = (1, 8, 8, 8)
# Each case's graph, and whether it is on the NPU in 2020 and with Vela 5.2.
VELA_CASES = {
    "unknown dimension": (relu((1, 8, -1, 8)), False, False),
    "constant scalar": (by_scalar("uint8", True), True, True),
    "computed scalar": (by_scalar("uint8", False), True, False),
    "scalar output": (by_scalar("uint8", False, ()), False, False),
    "scalar output of arrays": (single("MUL", [tensor(WHOLE), tensor(WHOLE)], tensor(())), False, False),
    "scalar input": (single("RELU", [tensor(())], tensor(WHOLE)), False, False),
    "rank 5": (relu((1, 1, 8, 8, 8)), False, True),
    "float32": (relu(dtype="float32"), False, False),
    "int32 relu": (relu(dtype="int32"), False, False),
    "int32 product": (by_scalar("int32", True), True, True),
    "int32 product with a computed scalar": (by_scalar("int32", False), True, False),
    "dimension 0": (relu((1, 8, 8, 0)), False, False),
    "dimension 65535": (relu((1, 2, 2, 65535)), True, True),
    "dimension 65536": (relu((1, 2, 2, 65536)), False, True),
    "no activation": (single("ADD", [tensor(WHOLE)] * 2, tensor(WHOLE), activation=77), False, False),
    "infinite scale": (relu(scale=np.inf), False, False),
    "slice": (strided_slice(), True, True),
    "new axis": (strided_slice(new_axis_mask=2), True, True),
    "shrink": (strided_slice(shrink_axis_mask=3), True, True),
    "new axis and shrink": (strided_slice(new_axis_mask=2, shrink_axis_mask=3), False, True),
    "computed begin": (strided_slice(begin=None), False, False),
    "stride 2": (strided_slice(strides=(1, 1, 2, 1)), False, True),
    "fifth input": (strided_slice(extra=[indices([1, 1, 1, 1])]), False, False),
    "ellipsis": (strided_slice(ellipsis_mask=1), False, True),
}


@pytest.mark.parametrize(("graph", "in_2020", "now"), VELA_CASES.values(), ids=VELA_CASES)
def test_the_cases_of_vela(graph, in_2020, now):
    reports = qjax.check(graph, "ethos-u-2020"), qjax.check(graph, U55)
    assert [report.ok for report in reports] == [in_2020, now]
    assert all("must" in violation.message for report in reports for violation in report.violations)
    assert (left_on_cpu(graph, U55) == []) == now


@pytest.mark.parametrize(
    ("change", "shape", "by_vela"),
    [
        ({"begin": (0, 7, 2, 0)}, (1, 0, 5, 10), None),
        ({"end": (0, 7, 2, 0)}, (1, 5, 0, 10), None),
        ({"begin_mask": 0}, (0, 5, 5, 10), []),
        ({"end_mask": 0}, (0, 5, 5, 0), []),
    ],
)
def test_an_end_at_or_before_its_begin(change, shape, by_vela):
    """Vela fails on an empty slice, or clamps its bounds and compiles another slice. Neither is support."""
    graph = strided_slice(**change)
    empty = graph.with_tensors({graph.outputs[0]: tensor(shape)})
    assert left_on_cpu(empty, U55) == by_vela
    for target in ("ethos-u-2020", U55):
        assert [violation.rule for violation in qjax.check(graph, target).violations] == ["slice.empty"]
        assert not qjax.check(empty, target).ok


def test_an_operator_as_a_fused_activation_is_refused():
    graph = single("RELU", [tensor(WHOLE)], tensor(WHOLE), activation="CONV_2D")
    assert messages(graph, "ethos-u-2020")[0].startswith("the fused activation is CONV_2D, and must be NONE")
