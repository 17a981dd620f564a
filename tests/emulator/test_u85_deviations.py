"""Where the Ethos-U85's stream differs from TFLM, `check` warns and `compile` gives Vela an exact form."""

import jax
import numpy as np
import pytest
import test_deviations as u55
from side_by_side import differences, differences_on, joined, warnings
from test_deviations import all_values, graph_of, telling_inputs, tensor

import qjax
from qjax import QjaxError, export, training
from qjax.graph import Graph, Tensor
from qjax.graph.builder import Builder
from qjax.targets.ethos_u import deviations, u85_deviations
from qjax.training.calibration.remedies.transformers import remedies
from support import oracles
from support.graphs import indices, random_inputs
from support.placement import left_on_cpu

TARGET = "ethos-u85-256"
MASK, REAL = Tensor("", (), bool), Tensor("", (), np.float32)


def int16_convolution(bias_type):
    """Its channels have three different shifts."""
    rng, scales = np.random.default_rng(0), np.array([1e-3, 1.3e-3, 3e-3, 7e-3])
    weights = Tensor.constant("weights", rng.integers(-127, 128, (4, 3, 3, 2)), np.int8, scale=scales)
    bias = Tensor.constant("bias", [9999, -9999, 5, 0], bias_type, scale=3e-4 * scales)
    x, y = tensor((1, 16, 16, 2), "int16", 3e-4), tensor((1, 16, 16, 4), "int16", 3.7e-4)
    return graph_of("CONV_2D", [x, weights, bias], y, padding="SAME", activation="RELU6")


def every_pair(op, first, second, dtype="int8"):
    columns = Tensor.constant("columns", np.arange(-128, 128), dtype, scale=second)
    return graph_of(op, [tensor((1, 256, 256), dtype, first), columns], Tensor("mask", (1, 256, 256), bool))


def transposed(side):
    weights = Tensor.constant("weights", np.full((2, side, 4, 2), 2), np.int8, scale=[2**-2, 2**-3])
    bias = Tensor.constant("bias", [4, 8], np.int32, scale=[2**-5, 2**-6])
    x, y = (tensor((1, size, size, 2), scale=2**-3, zero_point=3) for size in (3, 9))
    return graph_of("TRANSPOSE_CONV", [indices(y.shape), weights, x, bias], y, stride=(3, 3), padding="SAME")


def int32_product(activation, scale=None):
    x, y = (Tensor(name, (1, 64), np.int32, scale) for name in "xy")
    return graph_of(
        "MUL", [x, Tensor.constant("factor", [99], np.int32, scale=scale)], y, activation=activation
    )


def nearest(centred):
    x, y = tensor((1, 5, 6, 2)), tensor((1, 15, 14, 2))
    return graph_of("RESIZE_NEAREST_NEIGHBOR", [x, indices([15, 14])], y, half_pixel_centers=centred)


def int16_matmul(first):
    """At `ROUNDED`, the float32 product of the scales has another 16-bit multiplier than the exact one."""
    x, y = tensor((1, 16, 2), "int16", first), tensor((1, 2, 16), "int16", 1.1e-4)
    return graph_of("BATCH_MATMUL", [x, y], tensor((1, 16, 16), "int16", 1e-3))


def any_of_rows(keep_dims):
    x, y = Tensor("x", (1, 9, 2), bool), Tensor("y", (1, 9, 1)[: 2 + keep_dims], bool)
    return graph_of("REDUCE_ANY", [x, indices([2])], y, keep_dims=keep_dims)


def quotient(dtype, scale):
    x, y = (Tensor(name, (1, 64), dtype, scale) for name in "xy")
    return graph_of("DIV", [x, Tensor.constant("divisor", [7], dtype, scale=scale)], y)


ROUNDED = 1.1748e-04
# The rule, a graph that breaks it, and a near miss.
CASES = [
    ("narrow-bias", int16_convolution(np.int32), int16_convolution(np.int64)),
    ("comparison", every_pair("LESS", 0.0013, 0.0011), every_pair("LESS", 0.1, 0.1)),
    ("comparison", every_pair("EQUAL", 0.0013, 0.0011), every_pair("EQUAL", 0.1, 0.1)),
    ("comparison", every_pair("LESS", 1e-4, 0.1, "int16"), every_pair("LESS", 0.1, 0.1, "int16")),
    ("short-kernel", transposed(1), transposed(2)),
    ("wide-clamp", int32_product("RELU"), int32_product("NONE")),
    ("wide-scales", int32_product("NONE", 0.5), int32_product("NONE")),
    ("nearest", nearest(False), nearest(True)),
    ("weight-scale", int16_matmul(ROUNDED), int16_matmul(1e-4)),
    ("dropped-axis", any_of_rows(False), any_of_rows(True)),
]


def inputs_for(rng, graph):
    return random_inputs(rng, graph) if graph.inputs[0].dtype == bool else telling_inputs(rng, graph)


def test_warnings_are_for_the_operators_that_differ(rng):
    rules, broken, near = zip(
        *CASES, ("quotient", quotient(np.int8, 0.1), quotient(np.int32, None)), strict=True
    )
    assert [warnings(graph, TARGET) for graph in broken] == [[f"differs.{rule}"] for rule in rules]
    assert [warnings(graph, TARGET) for graph in near] == [[]] * len(near)
    assert all(differences(broken, [inputs_for(rng, graph) for graph in broken], TARGET))
    assert differences(near, [inputs_for(rng, graph) for graph in near], TARGET) == [0] * len(near)


def test_the_exact_forms_give_the_runtimes_integers(rng):
    graphs = [broken for _, broken, _ in CASES] + [int32_product("RELU6", scale) for scale in (None, 0.5)]
    npu = export.emulate(joined(graphs), TARGET)
    assert npu.verdict.status == "equal" and not npu.cpu_operators
    assert differences_on(npu, graphs, [inputs_for(rng, graph) for graph in graphs]) == [0] * len(graphs)


def test_a_quotient_with_scales_is_refused_with_a_way_out(tmp_path):
    graph, path = quotient(np.int8, 0.1), tmp_path / "model.tflite"
    with pytest.raises(QjaxError, match="--ignore-ops=DIV"):
        export.compile(graph, path, TARGET)
    assert export.compile(graph, path, TARGET, flags=["--ignore-ops=DIV"]).binary.cpu_nodes


@pytest.mark.slow
def test_a_warning_of_the_u55_is_kept_only_where_this_stream_differs_too(rng):
    graphs = [case[1] for case in u55.CASES]
    # Vela makes a sum with several output channels of this one, which no source defines.
    undefined = [
        g for g in graphs if g.nodes[0].op == "SUM" and warnings(g, TARGET) == ["differs.dropped-axis"]
    ]
    defined = [graph for graph in graphs if graph not in undefined]
    found = differences(defined, [telling_inputs(rng, graph) for graph in defined], TARGET)
    assert [size > 0 for size in found] == [bool(warnings(graph, TARGET)) for graph in defined]
    assert found.count(0) == 3

    # These have no exact form on either NPU.
    inexact = {("MUL", "int16"), ("CONV_2D", "uint8"), ("SOFTMAX", "int16"), ("RSQRT", "int16")}
    graphs = [g for g in graphs if (g.nodes[0].op, g.outputs[0].dtype.name) not in inexact] + [
        u55.int16_prelu()
    ]
    npu = export.emulate(joined(graphs), TARGET)
    assert npu.verdict.status == "equal" and not npu.cpu_operators
    assert differences_on(npu, graphs, [telling_inputs(rng, graph) for graph in graphs]) == [0] * len(graphs)


def test_masks_keep_their_meaning_between_the_cpu_and_the_npu(rng):
    b, x, given = Builder(), tensor((1, 4, 8)), Tensor("given", (1, 4, 8), bool)
    on_npu, also_output = (b.binary("LESS", x, limit, like=MASK) for limit in (0.5, 2.0))
    on_cpu = b.binary("LESS", b.op("DEQUANTIZE", [x], like=REAL), 0.55, like=MASK)
    outputs = [b.op("CAST", [mask], like=REAL) for mask in (on_npu, given)]
    outputs += [b.op("SELECT_V2", [mask, x, b.number(1, x)], like=x) for mask in (on_cpu, also_output)]
    graph = Graph([x, given], [*outputs, also_output], b.nodes)
    inputs = random_inputs(rng, graph)
    npu, plain = (export.emulate(graph, TARGET, verify=verify) for verify in (True, False))
    expected = oracles.tflm(graph, *inputs)
    oracles.assert_equal(npu(*inputs), expected)
    assert npu.verdict.status == "equal" and sorted(npu.cpu_operators) == sorted(plain.cpu_operators)
    assert not any(np.array_equal(*pair) for pair in zip(plain(*inputs)[2:4], expected[2:4], strict=True))


def test_check_says_that_vela_fails_on_int64():
    graph = graph_of("CAST", [Tensor("x", (1, 4), np.int64)], Tensor("y", (1, 4), np.int32))
    assert [finding.rule for finding in qjax.check(graph, TARGET).fatal] == ["vela.int64"]
    assert left_on_cpu(graph, TARGET) is None


def arg_max():
    return graph_of("ARG_MAX", [tensor((1, 4, 9)), indices(2)], Tensor("y", (1, 4), np.int32), output_type=2)


ASSUMED = [
    ("division", u55.pool("VALID")),
    ("division", quotient(np.int32, None)),
    ("ties", arg_max()),
    ("built-in", all_values("TANH", "int16", u55.A, 2**-15)),
]


def test_what_is_assumed_is_reported(rng):
    graphs = [graph for _, graph in ASSUMED]
    assert [warnings(graph, TARGET, "") for graph in graphs] == [[f"assumed.{rule}"] for rule, _ in ASSUMED]
    assert len(export.emulate(joined(graphs), TARGET, verify=False).assumptions) == len(ASSUMED)


def test_every_rule_of_its_own_has_a_case():
    tested = {f"differs.{case[0]}" for case in CASES} | {f"assumed.{rule}" for rule, _ in ASSUMED}
    own = {rule.id for rule in u85_deviations.DEVIATIONS if rule not in deviations.DEVIATIONS}
    assert own <= tested | {"differs.quotient"}


@pytest.mark.slow
def test_a_transformer_in_its_int16_forms_verifies(rng, tmp_path):
    shapes = {"qkv": (16, 48), "up": (16, 32), "down": (32, 16)}
    params = {name: rng.normal(0, 0.25, shape).astype(np.float32) for name, shape in shapes.items()}

    def norm(x):
        return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-6)

    def block(p, x):
        q, k, v = jax.numpy.split(norm(x) @ p["qkv"], 3, -1)
        x = x + jax.nn.softmax(q @ k.swapaxes(1, 2) / 4) @ v
        return x + jax.nn.gelu(norm(x) @ p["up"], approximate=False) @ p["down"]

    x = rng.normal(size=(16, 8, 16)).astype(np.float32)
    net = qjax.trace(block, x, params=params, target=TARGET)
    decisions = [decision for remedy in remedies(net) for decision in remedy.decisions]
    net = net.in_formats(net.plan.formats.with_decisions(decisions))
    graph = net.freeze(training.calibrate(net, x, "minmax", repair=False, correct_bias=False))
    assert {node.output.dtype.name for node in graph.nodes if node.op == "BATCH_MATMUL"} == {"int16"}
    compiled, xq = export.compile(graph, tmp_path / "model.tflite"), graph.inputs[0].quantize(x)
    assert compiled.verdict.status == "equal" and not compiled.binary.cpu_nodes
    oracles.assert_equal(export.emulate(tmp_path / "model.tflite")(xq), oracles.tflm(graph, xq))
