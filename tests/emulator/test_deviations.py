"""Where the stream differs from TFLM, `check` warns. For a near miss it does not, and nothing differs."""

import functools
import itertools

import jax
import numpy as np
import pytest
from side_by_side import defined_inputs, differences, differences_on, joined, reference, warnings

from qjax import export, targets
from qjax.export.ethos_u.revision import with_exact_forms
from qjax.fixedpoint.scales import quantize_multiplier
from qjax.graph import Graph, Node, Tensor
from qjax.targets.ethos_u import matching_scales
from qjax.targets.ethos_u.deviations import DEVIATIONS, is_rounding
from support.graphs import indices

TARGET = "ethos-u55-128"
A, B, C = np.float32([0.000233446, 0.000101361, 0.000144950])


def tensor(shape, dtype="int8", scale=0.1, zero_point=0):
    return Tensor("tensor", shape, dtype, scale, zero_point)


def graph_of(op, inputs, output, **attrs):
    return Graph(
        [each for each in inputs if each.data is None], [output], [Node(op, inputs, [output], attrs)]
    )


def all_values(op, dtype, scale, output_scale, *others, **attrs):
    shape = (1, 16, 2 ** (8 * np.dtype(dtype).itemsize - 4))
    return graph_of(op, [tensor(shape, dtype, scale), *others], tensor(shape, dtype, output_scale), **attrs)


def multiply(output_scale):
    return all_values("MUL", "int16", A, output_scale, Tensor.constant("factor", [9999], np.int16, scale=B))


def dense(op, dtype, weight_scale):
    """Accumulators near 2^27 at the steps of the result, where the last bits of the multiplier show."""
    steps = (np.arange(60, 120) + 0.5) * 1.37 / (0.0171 * weight_scale)
    sums = (steps[:, None] + np.arange(-20, 21, 4)).ravel()
    lead = (1,) if op == "FULLY_CONNECTED" else (1, 1, 1)
    weights = Tensor.constant("weights", np.zeros((len(sums), *lead)), dtype, scale=weight_scale)
    bias = Tensor.constant("bias", sums, np.int32, scale=0.0171 * weight_scale)
    return graph_of(
        op, [tensor((*lead, 1), dtype, 0.0171), weights, bias], tensor((*lead, len(sums)), dtype, 1.37)
    )


def reduction(op, shape, axes, keep_dims, scale=0.1):
    result = [1 if axis in axes else size for axis, size in enumerate(shape) if keep_dims or axis not in axes]
    return graph_of(op, [tensor(shape), indices(axes)], tensor(result, scale=scale), keep_dims=keep_dims)


def mirror(axis):
    amounts = np.zeros((4, 2), int)
    amounts[axis] = 1
    shape = np.array([1, 3, 3, 3])
    return graph_of(
        "MIRROR_PAD", [tensor(shape), indices(amounts)], tensor(shape + amounts.sum(1)), mode="REFLECT"
    )


def transpose(dtype):
    return graph_of("TRANSPOSE", [tensor((1, 3, 4), dtype), indices([0, 2, 1])], tensor((1, 4, 3), dtype))


def doubled_depth(activation):
    weights = Tensor.constant("weights", np.ones((1, 1, 1, 6)), np.uint8, scale=1.0)
    inputs = [tensor((1, 3, 3, 3), "uint8"), weights, Tensor.constant("bias", [0] * 6, np.int32, scale=0.1)]
    return graph_of("DEPTHWISE_CONV_2D", inputs, tensor((1, 3, 3, 6), "uint8"), activation=activation)


def computed_weights(bias):
    inputs = [tensor((1, 9), scale=2**-4), tensor((1, 9), scale=2**-4)]
    bias = Tensor.constant("bias", [bias], np.int32, scale=2**-8)
    return graph_of("FULLY_CONNECTED", [*inputs, bias], tensor((1, 1), scale=2))


def wide_bias(value):
    weights = Tensor.constant("weights", np.zeros((1, 1)), np.int8, scale=2**-8)
    bias = Tensor.constant("bias", [value], np.int64, scale=2**-24)
    return graph_of(
        "FULLY_CONNECTED", [tensor((1, 1), "int16", 2**-16), weights, bias], tensor((1, 1), "int16", 4)
    )


def matmul(*batch):
    inputs = [tensor((*batch, 2, 2), scale=2**-4) for _ in range(2)]
    return graph_of("BATCH_MATMUL", inputs, tensor((*batch, 2, 2), scale=0.5))


def sliced(zero_point):
    bounds = [indices([0, 1, 0]), indices([1, 2, 4])]
    return graph_of("SLICE", [tensor((1, 3, 4)), *bounds], tensor((1, 2, 4), zero_point=zero_point))


def softmax(dtype, scale, *result):
    return graph_of(
        "SOFTMAX", [tensor((1, 2000, 3), dtype, scale)], tensor((1, 2000, 3), dtype, *result), beta=1.0
    )


def tanh(output_scale):
    return all_values("TANH", "int8", 0.02, output_scale)


WEIGHT_SCALE = np.float32(1.234e-5)
AGREEING = matching_scales.agreeing_weight_scale(np.float32(0.0171), WEIGHT_SCALE, np.float32(1.37))

# The rule, a graph that breaks it, the range of its largest difference, and a near miss.
CASES = [
    ("multiplier", multiply(C), (1, 1), multiply(matching_scales.agreeing_output_scale(A, B, C))),
    ("multiplier", all_values("RELU", "int16", A, B), (1, 1), all_values("RELU", "int8", A, B)),
    (
        "multiplier",
        all_values("LEAKY_RELU", "int16", A, C, alpha=0.2),
        (1, 1),
        all_values("LEAKY_RELU", "int16", A, A, alpha=0.2),
    ),
    (
        "weight-scale",
        dense("FULLY_CONNECTED", "int8", WEIGHT_SCALE),
        (1, 1),
        dense("FULLY_CONNECTED", "int8", AGREEING),
    ),
    ("weight-scale", dense("CONV_2D", "uint8", WEIGHT_SCALE), (1, 1), dense("CONV_2D", "int8", WEIGHT_SCALE)),
    ("table", tanh(2**-6), (2, 255), tanh(2**-7)),
    ("table", all_values("EXP", "int8", 0.3, 0.1), (255, 255), all_values("EXP", "int8", 0.1, 0.1)),
    (
        "negative-slope",
        all_values("LEAKY_RELU", "int8", 0.1, 0.1, alpha=-0.5),
        (1, 1),
        all_values("LEAKY_RELU", "int8", 0.1, 0.1, alpha=-2.0),
    ),
    ("int16", softmax("int16", A, 2**-15), (1, 1), softmax("int8", 0.1, 2**-8, -128)),
    ("int16", all_values("RSQRT", "int16", A, 1e-3), (1000, 32767), all_values("RSQRT", "int8", 0.1, 0.03)),
    (
        "sum-axes",
        reduction("SUM", (1, 3, 4, 5), [1, 2], True),
        (2, 255),
        reduction("SUM", (1, 3, 1, 5), [1, 2], True),
    ),
    (
        "sum-rounding",
        reduction("SUM", (1, 9, 4), [2], True, 0.37),
        (1, 1),
        reduction("SUM", (1, 9, 4), [2], True, 0.19),
    ),
    (
        "dropped-axis",
        reduction("REDUCE_MAX", (1, 3, 4, 5), [2], False),
        (2, 255),
        reduction("REDUCE_MAX", (1, 3, 4, 5), [1, 2], False),
    ),
    (
        "dropped-axis",
        reduction("SUM", (1, 4, 6), [2], False),
        (2, 255),
        reduction("SUM", (1, 3, 4, 6), [3], False),
    ),
    ("mirror-axis", mirror(3), (2, 255), mirror(2)),
    ("transpose", transpose("uint8"), (128, 255), transpose("int8")),
    ("depth-multiplier", doubled_depth("RELU"), (128, 255), doubled_depth("NONE")),
    ("bias", computed_weights(5120), (10, 10), computed_weights(0)),
    ("bias-range", wide_bias(2**39), (16384, 16384), wide_bias(2**39 - 1)),
    ("matmul-rank", matmul(2, 1, 3), (2, 255), matmul(1, 2, 3)),
    ("format", sliced(7), (7, 7), sliced(0)),
    ("format", all_values("RELU6", "int8", 0.125, 0.0625), (48, 48), all_values("RELU6", "int8", 0.1, 0.1)),
]


def telling_inputs(rng, graph):
    inputs = defined_inputs(rng, graph, 4)
    limits = np.iinfo(inputs[0].dtype)
    if graph.inputs[0].size == 2**limits.bits and graph.nodes[0].op != "RSQRT":
        inputs[0][0].flat = np.arange(limits.min, limits.max + 1)
    return inputs


def test_warnings_are_for_the_operators_that_differ(rng):
    broken, near = [case[1] for case in CASES], [case[3] for case in CASES]
    assert [warnings(graph) for graph in broken] == [[f"differs.{case[0]}"] for case in CASES]
    assert [warnings(graph) for graph in near] == [[]] * len(CASES)
    found = differences(broken, [telling_inputs(rng, graph) for graph in broken], TARGET)
    outside = [
        (case[0], size)
        for case, size in zip(CASES, found, strict=True)
        if not case[2][0] <= size <= case[2][1]
    ]
    assert outside == []
    assert differences(near, [telling_inputs(rng, graph) for graph in near], TARGET) == [0] * len(CASES)


def test_compiling_gives_vela_an_exact_form_wherever_there_is_one(rng):
    graphs = [case[1] for case in CASES]
    revision = with_exact_forms(joined(graphs), targets.target(TARGET), {})
    left = [(found.rule, found.op, is_rounding(found)) for found in revision.remaining.values()]
    assert left == [
        ("differs.multiplier", "MUL", True),
        ("differs.weight-scale", "CONV_2D", True),
        ("differs.int16", "SOFTMAX", True),
        ("differs.int16", "RSQRT", False),
        ("differs.bias-range", "FULLY_CONNECTED", False),
    ]
    emulator = export.emulate(revision.graph(), TARGET, verify=False)
    found = differences_on(emulator, graphs, [telling_inputs(rng, graph) for graph in graphs])
    assert not emulator.cpu_operators
    assert [size == 0 for size in found] == [graph.nodes[0] not in revision.remaining for graph in graphs]


def first_warned(make):
    """The first graph that `check` warns of, as `make` is given random scales."""
    rng = np.random.default_rng(0)
    return next(graph for _ in itertools.count() if warnings(graph := make(*rng.uniform(0.01, 0.05, 3))))


def every_product(op, first, second, result):
    factors = Tensor.constant("factors", np.arange(-128, 128), np.int8, scale=second)
    return graph_of(
        op, [tensor((1, 256, 256), scale=first), factors], tensor((1, 256, 256), scale=4 * result)
    )


def every_sum(first, second, result):
    """With rows of (i, 1) as its input, its accumulators are 255 i + j."""
    columns = np.stack([np.full(256, 255), np.arange(256)]) - 128
    inputs = [
        tensor((1, 256, 2), scale=first, zero_point=-128),
        Tensor.constant("columns", columns[None], np.int8, scale=second, zero_point=-128),
    ]
    scale = first * second * (255 - 100 * result)
    return graph_of("BATCH_MATMUL", inputs, tensor((1, 256, 256), scale=scale, zero_point=-128))


def int16_prelu():
    slopes = Tensor.constant("slopes", np.arange(4096) % 255 - 127, np.int8, scale=2**-8, zero_point=3)
    return all_values("PRELU", "int16", 2**-10, 2**-9, slopes)


@pytest.mark.slow
def test_forms_that_make_up_for_velas_rounding(rng):
    def sigmoid(scale, *_):
        return graph_of(
            "LOGISTIC", [tensor((1, 16, 16), scale=scale)], tensor((1, 16, 16), "int8", 2**-8, -128)
        )

    makers = [sigmoid, every_sum, *(functools.partial(every_product, op) for op in ("MUL", "PRELU"))]
    graphs = [*map(first_warned, makers), int16_prelu()]
    inputs = [telling_inputs(rng, graph) for graph in graphs]
    for (x,) in inputs[1:4]:
        x[0] = np.arange(-128, 128)[:, None]
    inputs[1][0][0, :, 1] = -127
    emulator = export.emulate(joined(graphs), TARGET)
    assert emulator.verdict.status == "equal" and not emulator.cpu_operators
    assert differences_on(emulator, graphs, inputs) == [0] * 5
    assert differences(graphs[:4], inputs[:4], TARGET) == [1] * 4


def pool(padding):
    side = 4 if padding == "SAME" else 2
    return graph_of(
        "AVERAGE_POOL_2D",
        [tensor((1, 4, 4, 2))],
        tensor((1, side, side, 2)),
        window=(3, 3),
        stride=(1, 1),
        padding=padding,
    )


def resize(side, **attrs):
    return graph_of(
        "RESIZE_BILINEAR", [tensor((1, 3, 3, 2)), indices([side, side])], tensor((1, side, side, 2)), **attrs
    )


ASSUMED = [
    ("division", pool("SAME")),
    ("division", resize(6)),
    ("built-in", all_values("TANH", "int16", A, 2**-15)),
]


@pytest.mark.parametrize(("rule", "graph"), ASSUMED)
def test_what_is_assumed_is_reported_and_follows_tflm(rng, rule, graph):
    assert warnings(graph, kind="") == [f"assumed.{rule}"]
    emulator, inputs = export.emulate(graph, TARGET), telling_inputs(rng, graph)
    assert len(emulator.assumptions) == 1 and emulator.assumptions[0] in str(emulator)
    np.testing.assert_array_equal(emulator(*inputs), reference(graph, *inputs)[0])


def test_nothing_else_is_assumed():
    graph = joined(
        [pool("VALID"), resize(6, half_pixel_centers=True), resize(5, align_corners=True), tanh(2**-7)]
    )
    assert warnings(graph, kind="") == [] and export.emulate(graph, TARGET).assumptions == ()


def test_an_open_axis_that_vela_misreads_is_closed_for_it(rng):
    x, y = (Tensor(name, (5, 4), np.int8, 0.1, shape_signature=(-1, 4)) for name in "xy")
    graph = graph_of("ABS", [x], y)
    assert warnings(graph) == ["differs.open-axis"]
    assert differences([graph], [defined_inputs(rng, graph, 1)], TARGET) == [0]


def test_every_rule_has_a_case():
    tested = {f"differs.{case[0]}" for case in CASES} | {f"assumed.{rule}" for rule, _ in ASSUMED}
    assert tested | {"differs.open-axis"} == {rule.id for rule in DEVIATIONS}


def test_agreeing_scales_are_the_same_under_jit(rng):
    scales = np.exp(rng.uniform(-9, 0, (20, 3))).astype(np.float32)
    pairs = (
        (matching_scales.agreeing_output_scale, matching_scales.vela_product_ratio, 2),
        (matching_scales.agreeing_weight_scale, matching_scales.vela_weighted_ratio, 1),
    )
    for (choose, vela_ratio, position), wanted in itertools.product(pairs, scales):
        chosen = wanted.copy()
        chosen[position] = choose(*wanted)
        assert wanted[position] <= chosen[position] < 2.01 * wanted[position]
        assert quantize_multiplier(vela_ratio(*chosen)) == quantize_multiplier(
            matching_scales.tflm_ratio(*chosen)
        )
        with jax.enable_x64(True):
            assert jax.jit(choose)(*wanted) == chosen[position]
