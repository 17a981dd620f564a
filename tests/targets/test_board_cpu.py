"""What a board's CPU runs: `check` names the forms that its kernels get wrong, and `trace` writes others."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import export, training
from qjax.graph import Graph, Node, Tensor
from qjax.net.plan.planner import plan_float_graph
from qjax.targets.legalize.dilation import fold_dilations
from support import oracles
from support.board import self_test
from support.graphs import indices, single_operator

U55 = "ethos-u55-128"
RNG = np.random.default_rng(0)


def data(shape, dtype="int8", name="x"):
    return Tensor(name, shape, dtype, 0.1, 0)


def weights(*shape, per_channel=True):
    scale = np.linspace(0.01, 0.02, shape[0]) if per_channel else 0.01
    return Tensor.constant("w", RNG.integers(-127, 128, shape), np.int8, scale=scale)


def bias(count, dtype):
    return Tensor.constant("b", np.zeros(count), dtype, scale=0.001)


def one(op, inputs, shape, dtype="int8", zero_point=0, **attrs):
    y = Tensor("y", shape, dtype, 0.5, zero_point)
    return Graph([t for t in inputs if t and t.data is None], [y], [Node(op, inputs, [y], attrs)])


def transposed(size, dtype="int8", channels=3, has_bias=True, **attrs):
    shape = (1, 8, 8, 2)
    sums = [bias(2, np.int32 if dtype == "int8" else np.int64)] if has_bias else []
    inputs = [indices(shape), weights(2, size, size, channels), data((1, 4, 4, channels), dtype), *sums]
    return one("TRANSPOSE_CONV", inputs, shape, dtype, stride=(2, 2), padding="SAME", **attrs)


def dense(shape, dtype, per_channel, bias_type):
    inputs = [data(shape, dtype), weights(3, shape[-1], per_channel=per_channel), bias(3, bias_type)]
    return one("FULLY_CONNECTED", inputs, (*shape[:-1], 3), dtype, keep_num_dims=True)


def maximum(shape):
    return one("MAXIMUM", [data((1, 3, 4, 5)), data(shape, name="z")], (1, 3, 4, 5))


# Each verdict was measured with TFLM 90b983c and CMSIS-NN 4ab83cc.
FORMS = [
    ("cmsis.dense-scales", dense((1, 8), "int16", True, np.int64)),
    ("cmsis.dense-bias", dense((1, 8), "int16", False, np.int32)),
    ("cmsis.dense-rank", dense((1, 2, 8), "int8", False, np.int32)),
    (None, dense((1, 2, 7), "int8", False, np.int32)),
    (None, dense((1, 2, 8), "int8", True, np.int32)),
    (None, dense((1, 8), "int16", False, np.int64)),
    ("cmsis.transpose-conv-shape", transposed(4)),
    (None, transposed(4, channels=17)),
    (None, transposed(3)),
    ("cmsis.transpose-conv-activation", transposed(2, activation="RELU")),
    (None, transposed(2, activation="RELU", zero_point=-128)),
    ("cmsis.transpose-conv-bias", transposed(2, "int16", has_bias=False)),
    (
        "cmsis.groups",
        one(
            "CONV_2D",
            [data((1, 2, 2, 4), "int16"), weights(4, 1, 1, 2), bias(4, np.int64)],
            (1, 2, 2, 4),
            "int16",
        ),
    ),
    ("cmsis.rank", one("BATCH_MATMUL", [data((1, 2, 2, 3, 3))] * 2, (1, 2, 2, 3, 3))),
    ("cmsis.broadcast", maximum((1, 3, 1, 1))),
    (None, maximum((1, 3, 1, 5))),
]


@pytest.mark.parametrize(("rule", "graph"), FORMS)
def test_check_names_what_cmsis_nn_gets_wrong(rule, graph):
    assert [warning.rule for warning in qjax.check(graph, "tflm").warnings] == ([rule] if rule else [])
    assert not qjax.check(graph, "litert").warnings


def test_only_what_stays_on_the_cpu_is_held_to_its_kernels():
    def rules(graph):
        return {warning.rule for warning in qjax.check(graph, U55).warnings}

    assert "cmsis.dense-scales" not in rules(dense((1, 8), "int16", True, np.int64))
    assert "cmsis.rank" in rules(
        one("BATCH_MATMUL", [data((1, 2, 2, 3, 3), "int16")] * 2, (1, 2, 2, 3, 3), "int16")
    )


@pytest.mark.parametrize("classes", [511, 512])
def test_a_wide_int8_softmax_is_refused_exactly_where_tflm_aborts(classes):
    graph = single_operator("SOFTMAX", [data((1, classes))], ("int8", 1 / 256, -128))
    try:
        runs = oracles.tflm(graph, np.zeros((1, classes), np.int8)) is not None
    except oracles.RuntimeRefused:
        runs = False
    assert qjax.check(graph, "tflm").ok == runs == (classes < 512)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def upsampling(kernel):
    return lambda x: jax.lax.conv_transpose(x, kernel, (2, 2), "SAME")


DENSE, COLUMN, GROUPED, WIDE = normal(8, 3), normal(8, 1), normal(3, 3, 2, 4), normal(8, 600) / 100
BY_4, BY_2 = upsampling(normal(4, 4, 3, 2)), upsampling(normal(2, 2, 3, 2))
NHWC = ("NHWC", "HWIO", "NHWC")
MODELS = {
    "dense": (lambda x: x @ DENSE, (8,), "int16"),
    "one output": (lambda x: x @ COLUMN, (3, 8), "int8"),
    "4x4 upsampling": (BY_4, (4, 4, 3), "int8"),
    "clamped upsampling": (lambda x: jax.nn.relu(BY_2(x)), (4, 4, 3), "int16"),
    "groups": (
        lambda x: jax.lax.conv_general_dilated(x, GROUPED, (1, 1), "SAME", None, None, NHWC, 2),
        (4, 4, 4),
        "int16",
    ),
    "maximum": (lambda x: jnp.maximum(x, x[:, :, :1, :1]), (3, 4, 5), "int8"),
    "600 classes": (lambda x: jax.nn.softmax(x @ WIDE), (8,), "int8"),
}


def traced(name, target="tflm", **options):
    model, shape, activations = MODELS[name]
    return qjax.trace(model, normal(1, *shape), target=target, activations=activations, **options)


def cpu_faults(report):
    return [f.rule for f in report.warnings + report.violations if f.rule.startswith(("cmsis.", "softmax."))]


@pytest.mark.parametrize("name", MODELS)
def test_trace_writes_forms_that_the_cpu_computes(name):
    net = traced(name)
    report = qjax.check(net)
    assert report.ok and not cpu_faults(report) and net.rewrites


def test_trace_mends_what_an_npu_leaves_to_the_cpu():
    x, y = (Tensor(name, (1, 2, 2, 3, 3), np.float32) for name in "xy")
    graph = Graph([x], [y], [Node("BATCH_MATMUL", [x, x], [y])])
    assert cpu_faults(qjax.check(qjax.trace(graph, activations="int16", rewrite=False))) == ["cmsis.rank"]
    net = qjax.trace(graph, activations="int16")
    assert "cpu" in qjax.check(net).placement and not cpu_faults(qjax.check(net))
    assert [node.op for node in traced("dense", U55).skeleton.nodes] == ["FULLY_CONNECTED"]


def test_the_first_version_of_params_keeps_its_plan():
    x, y = Tensor("x", (1, 8), np.float32), Tensor("y", (1, 3), np.float32)
    graph = Graph([x], [y], [Node("FULLY_CONNECTED", [x, Tensor.constant("w", DENSE.T), None], [y])])
    formats = dataclasses.replace(traced("dense").plan.formats, version=1)
    plan = plan_float_graph(graph, formats, qjax.target("tflm"), {}, {}, (), True)
    assert [node.op for node in plan.graph.nodes] == ["FULLY_CONNECTED"]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_traced_models_pass_their_self_test_with_cmsis_nn(name, tmp_path):
    net, (model, shape, _) = traced(name), MODELS[name]
    x = normal(16, *shape)
    graph = net.freeze(training.calibrate(net, [x]))
    xq = graph.inputs[0].quantize(x)
    expected = np.asarray(model(x))
    error = graph.outputs[0].dequantize(oracles.tflm(graph, xq)) - expected
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(expected)
    export.save(graph, tmp_path / "model.cc", test_inputs=xq)
    assert self_test(tmp_path) is None


def dilated(shape, pads, crops, dtype=np.float32, format_=(), sequence_axis=None):
    """A convolution with dilation 2, as TensorFlow's converter can leave it."""

    def tensor(name, sizes):
        return Tensor(name, sizes, dtype, *format_)

    block, count = indices([2] * len(pads)), 2 ** len(pads)
    sides = [(size + sum(pad)) // 2 for size, pad in zip(shape[1:-1], pads, strict=True)]
    x, before = tensor("x", shape), tensor("before", (count, *sides, 2))
    after = tensor("after", (count, *(side - 2 for side in sides), 2))
    y = tensor("y", (1, *(2 * (side - 2) - sum(crop) for side, crop in zip(sides, crops, strict=True)), 2))
    ends, kernel, reshapes = [before, after], [2, 3, 3, 2], [[], []]
    if sequence_axis:
        ends = [tensor(f"{t.name}_4d", np.insert(t.shape, sequence_axis, 1)) for t in ends]
        kernel[sequence_axis] = 1
        reshapes = [
            [Node("RESHAPE", [a, indices(b.shape)], [b])] for a, b in ((before, ends[0]), (ends[1], after))
        ]
    constants = (
        [weights(*kernel), bias(2, np.int32)]
        if format_
        else [Tensor.constant("w", normal(*kernel)), Tensor.constant("b", normal(2))]
    )
    nodes = [
        Node("SPACE_TO_BATCH_ND", [x, block, indices(pads)], [before]),
        *reshapes[0],
        Node("CONV_2D", [ends[0], *constants], [ends[1]], {"padding": "VALID"}),
        *reshapes[1],
        Node("BATCH_TO_SPACE_ND", [after, block, indices(crops)], [y]),
    ]
    return Graph([x], [y], nodes)


@pytest.mark.parametrize(
    ("graph", "ops"),
    [
        (dilated((1, 8, 7, 2), [[2, 2], [2, 3]], [[0, 0], [0, 1]]), "CONV_2D"),
        (dilated((1, 8, 8, 2), [[0, 0], [0, 0]], [[0, 0], [0, 0]]), "CONV_2D"),
        (dilated((1, 8, 2), [[4, 0]], [[0, 0]], sequence_axis=1), "RESHAPE PAD CONV_2D RESHAPE"),
        (dilated((1, 8, 2), [[2, 2]], [[0, 0]], sequence_axis=2), "RESHAPE CONV_2D RESHAPE"),
        (
            dilated((1, 8, 8, 2), [[2, 2], [2, 2]], [[3, 0], [0, 0]]),
            "PAD SPACE_TO_BATCH_ND CONV_2D BATCH_TO_SPACE_ND",
        ),
    ],
)
def test_tensorflows_dilation_becomes_one_convolution(graph, ops):
    folded, _ = fold_dilations(graph)
    assert [node.op for node in folded.nodes] == ops.split()
    x = normal(*graph.inputs[0].shape)
    np.testing.assert_allclose(oracles.litert(folded, x), oracles.litert(graph, x), atol=1e-5)


def test_a_converted_dilation_is_right_in_tflm_and_an_int8_one_is_named():
    form = (1, 8, 8, 2), [[2, 2], [2, 2]], [[0, 0], [0, 0]]
    source, x = dilated(*form), RNG.random((8, 8, 8, 2), np.float32)
    net = qjax.trace(source, target="tflm")
    graph = net.freeze(training.calibrate(net, [x]))
    y = graph.outputs[0].dequantize(oracles.tflm(graph, graph.inputs[0].quantize(x)))
    assert np.abs(y - oracles.litert(source, x)).max() < 2 * graph.outputs[0].scale
    for target in ("tflm", U55):
        warnings = qjax.check(dilated(*form, np.int8, (0.1, -128)), target).warnings
        assert any("one dilated convolution" in warning.message for warning in warnings)
        assert not qjax.check(dilated(*form, np.int8, (0.1, 0)), target).warnings
