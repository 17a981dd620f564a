"""Every operator, in every type, as TOSA and as ONNX, against the runtime that defines it."""

import jax
import movement_cases
import numpy as np
import pytest

from qjax import QjaxError
from qjax.export import onnx, tosa
from qjax.export.onnx import exact, qdq
from qjax.export.tosa import rules
from qjax.graph import Tensor
from qjax.ops.registry import OPERATORS
from support import oracles
from support.arithmetic import Draw, side_by_side
from support.formats import onnx_runtime, tosa_reference
from support.graphs import indices, random_format, random_inputs, single_operator
from support.references import ONLY_ON_THE_NPU, USES, in_litert, in_tflm

COMPUTING = [use for use in USES if use not in ONLY_ON_THE_NPU]
STATEFUL = {"SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM", "CIRCULAR_BUFFER"}
REFUSED_BY_BOTH = {"SCATTER_ND", "TOPK_V2", "TFLite_Detection_PostProcess"}
WITH_A_FORM = sorted({*rules.RULES, *exact.RULES})
WITH_QDQ = [
    use
    for use in COMPUTING
    if use[0] in (*qdq.FLOAT_RULES, "ADD", "MUL", "BATCH_MATMUL") and use[1] in ("int8", "uint8")
]


def as_tuple(arrays):
    return arrays if isinstance(arrays, tuple) else (arrays,)


def run(suffix, graph, inputs):
    if suffix == "tosa":
        return as_tuple(tosa_reference(tosa.write(graph), graph, *inputs))
    return as_tuple(onnx_runtime(onnx.write(graph), *inputs))


def reference(op, signature, arithmetic):
    """Where no runtime has this arithmetic for these types, the format must still follow the graph."""
    if arithmetic == "tflm" and (op, signature) in (("FULLY_CONNECTED", "uint8"), ("GELU", "int16")):
        return lambda graph, *inputs: graph(*inputs)
    return oracles.tflm if arithmetic == "tflm" and in_tflm(op, signature) else oracles.litert


def compare(rng, suffix, use, count, arithmetic="tflm"):
    first = int(rng.integers(2))
    graph, inputs = side_by_side([Draw(rng, *use, extreme=i % 2) for i in range(first, first + count)])
    graph = graph.replace(arithmetic=arithmetic)
    if suffix == "tosa" and "float32" in use[1]:
        with pytest.raises(QjaxError, match=f"TOSA cannot express {use[0]}:"):
            tosa.write(graph)
        return
    expected = as_tuple(reference(*use, arithmetic)(graph, *inputs))
    for node, ours, theirs in zip(graph.nodes, run(suffix, graph, inputs), expected, strict=True):
        assert ours.shape == theirs.shape
        if theirs.dtype.kind == "f" and node.op != "DEQUANTIZE":
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-4, err_msg=repr(node))
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=repr(node))


def quick_if(condition, value):
    return pytest.param(value, marks=[] if condition else pytest.mark.slow, id="-".join(value))


@pytest.mark.parametrize("suffix", ["tosa", "onnx"])
@pytest.mark.parametrize("use", [quick_if(use[1].startswith("int8"), use) for use in COMPUTING])
def test_computing_operator_equals_the_runtime(rng, suffix, use):
    compare(rng, suffix, use, 2)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["tosa", "onnx"])
@pytest.mark.parametrize(
    "use", [u for u in COMPUTING if u[0] in WITH_A_FORM and u[1][0] == "i" and in_litert(*u)], ids="-".join
)
def test_litert_arithmetic_is_followed(rng, suffix, use):
    compare(rng, suffix, use, 1, "litert")


@pytest.mark.parametrize("suffix", ["tosa", "onnx"])
@pytest.mark.parametrize(
    "case",
    [
        quick_if(dtype == "uint8", (op, dtype))
        for op in movement_cases.OPERATORS
        for dtype in ("uint8", "int16")
    ],
)
def test_moving_operator_equals_the_graph(rng, suffix, case):
    """The graph is held to the runtimes on these cases elsewhere. Each runtime lacks some of them."""
    graphs, inputs = zip(*(movement_cases.draw(rng, *case) for _ in range(2)), strict=True)
    if case[0] in REFUSED_BY_BOTH:
        with pytest.raises(QjaxError, match=f"cannot express {case[0]}:"):
            run(suffix, graphs[0], inputs[0])
        return
    if suffix == "tosa":
        # The profile has neither floats nor empty arrays.
        fit = [all(t.size and t.dtype.kind != "f" for t in (*g.inputs, *g.outputs)) for g in graphs]
        for graph in (graph for graph, fits in zip(graphs, fit, strict=True) if not fits):
            with pytest.raises(QjaxError, match="integer profile"):
                tosa.write(graph)
        graphs, inputs = ([x for x, fits in zip(side, fit, strict=True) if fits] for side in (graphs, inputs))
    if graphs:
        graph, inputs = movement_cases.side_by_side(graphs), [x for some in inputs for x in some]
        expected = jax.jit(graph).lower(*inputs).compile({"xla_backend_optimization_level": 0})(*inputs)
        oracles.assert_equal(run(suffix, graph, inputs), as_tuple(expected))


def test_every_operator_is_tested_or_refused():
    covered = {op for op, _ in COMPUTING} | set(movement_cases.OPERATORS) | STATEFUL | REFUSED_BY_BOTH
    assert covered == set(OPERATORS)
    assert set(WITH_A_FORM) <= set(OPERATORS) == set(qdq.RULES)


@pytest.mark.parametrize("suffix", ["tosa", "onnx"])
def test_huge_biases_and_extreme_multipliers(rng, suffix):
    """Converters leave them in dead channels. TOSA leaves the rescaling of such sums undefined."""
    x = Tensor("x", (1, 3, 3, 2), np.int8, 1.0, 0)
    scale = np.float32([1e-12, 1e-12, 0.9, 3.0, 1e-7])
    weights = Tensor.constant("w", rng.integers(-127, 128, (5, 1, 1, 2)), np.int8, scale=scale)
    values = [-(2**30) - 128, 2**30 + 2**29, 2**30 + 99, -(2**28) - 2**27, 2**30]
    bias = Tensor.constant("b", values, np.int32, scale=scale)
    graph = single_operator("CONV_2D", [x, weights, bias], (np.int8, 1.0, 5))
    inputs = random_inputs(rng, graph)
    oracles.assert_equal(run(suffix, graph, inputs), (oracles.tflm(graph, *inputs),))


@pytest.mark.parametrize("suffix", ["tosa", "onnx"])
def test_softmax_over_a_long_flat_row(rng, suffix):
    graph = single_operator("SOFTMAX", [Tensor("x", (1, 1500), np.int8, 0.002, 0)], (np.int8, 1 / 256, -128))
    (x,) = random_inputs(rng, graph, 2)
    # TFLM's shift is undefined here, so the graph decides.
    oracles.assert_equal(run(suffix, graph, [x]), (graph(x),))


@pytest.mark.parametrize("use", [quick_if(u[0] in qdq.FLOAT_RULES and u[1] == "int8", u) for u in WITH_QDQ])
def test_one_operator_in_qdq_form_is_close(rng, use):
    graph, inputs = side_by_side([Draw(rng, *use) for _ in range(2)])
    actual = as_tuple(onnx_runtime(onnx.write(graph, qdq=True), *inputs, optimised=False))
    expected = as_tuple(reference(*use, "tflm")(graph, *inputs))
    for ours, theirs in zip(actual, expected, strict=True):
        assert np.abs(ours.astype(int) - theirs).max() <= 1


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_resizing_by_whole_factors_in_tosa(rng, dtype):
    graphs = []
    for image, size, flags in [
        ((3, 4), (6, 8), {}),
        ((3, 4), (6, 8), {"half_pixel_centers": True}),
        ((3, 2), (12, 2), {"half_pixel_centers": True}),
        ((3, 4), (9, 7), {"align_corners": True}),
        ((2, 3), (6, 9), {}),
    ]:
        for op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
            format_ = random_format(rng, dtype)
            graphs.append(
                single_operator(op, [Tensor("x", (1, *image, 3), *format_), indices(size)], format_, **flags)
            )
    graph = movement_cases.side_by_side(graphs).replace(arithmetic="litert")
    inputs = random_inputs(rng, graph, 2)
    oracles.assert_equal(run("tosa", graph, inputs), oracles.litert(graph, *inputs))
