"""The last bits that random cases rarely reach, and the places where the two runtimes part."""

import jax
import numpy as np
import pytest

from qjax.fixedpoint.floats import rescale_as_float64, to_24_bits
from qjax.graph import Graph, Node, Tensor
from support.graphs import indices, random_values
from support.oracles import assert_equal, litert, tflm

EVERY_INT16 = np.arange(-(2**15), 2**15).astype(np.int16)[None]
EVERY_INT8 = np.arange(-128, 128).astype(np.int8)[None]
RUNTIMES = {"tflm": tflm, "litert": litert}
both_runtimes = pytest.mark.parametrize("arithmetic", RUNTIMES)


def graph_of(nodes, arithmetic="tflm"):
    inputs = dict.fromkeys(t for node in nodes for t in node.inputs if t.data is None)
    return Graph(list(inputs), [node.output for node in nodes], nodes, arithmetic=arithmetic)


def check(nodes, arithmetic, *inputs):
    graph = graph_of(nodes, arithmetic)
    expected = RUNTIMES[arithmetic](graph, *inputs)
    assert_equal(graph(*inputs), expected)
    return expected


def int16(scale, shape=EVERY_INT16.shape):
    return Tensor("t", shape, "int16", scale, 0)


@both_runtimes
def test_scales_are_combined_in_float64(rng, arithmetic):
    """In float32, about ten of the 65,536 results of each of these would move."""
    x, y = (int16(rng.uniform(1e-4, 2e-4)) for _ in range(2))
    factor, slope = (
        Tensor.constant("c", [101], t, scale=rng.uniform(0.005, 0.01)) for t in ("int16", "int8")
    )
    uses = [("RELU", x), ("ABS", x), ("QUANTIZE", x), ("MUL", x, factor), ("PRELU", x, slope), ("SUB", x, y)]
    nodes = [Node(op, operands, [int16(rng.uniform(2e-4, 3e-4))]) for op, *operands in uses]
    nodes.append(Node("LEAKY_RELU", [x], [int16(2.1e-4)], {"alpha": -0.7}))
    nodes.append(Node("SOFTMAX", [x], [int16(2**-15)], {"beta": 7.7}))
    check(nodes, arithmetic, EVERY_INT16, rng.permutation(EVERY_INT16, axis=1))


@both_runtimes
def test_int16_sigmoids_on_every_input(arithmetic):
    scales = [2.0**-12, 2.0**-11 * 1.0005, 3.7e-4]
    nodes = [Node(op, [int16(scale)], [int16(2**-15)]) for op in ("TANH", "LOGISTIC") for scale in scales]
    check(nodes, arithmetic, *[EVERY_INT16] * len(nodes))


def test_litert_tables_follow_this_machines_c_library(rng):
    x = int16(1.3 / 32768)
    nodes = [Node("GELU", [x], [int16(rng.uniform(1, 2) / 32768)], {"approximate": i % 2}) for i in range(8)]
    expected = check(nodes, "litert", EVERY_INT16)
    # qjax's own tables come from correctly rounded functions, which moves an entry now and then.
    difference = np.int32(graph_of(nodes)(EVERY_INT16)) - expected
    assert np.abs(difference).max() <= 1
    assert np.mean(difference != 0) < 0.005


def dense_near_ties(rng, dtype, scales):
    """A dense layer whose results are its biases, each within a few units of a rounding boundary."""
    x_scale, weight_scale, scale = np.float32(scales).astype(float)
    ties = (rng.integers(-120, 120, 512) + 0.5) * scale / (x_scale * weight_scale)
    zero = 128 if dtype == "uint8" else 0
    x = Tensor("x", (1, 1), dtype, x_scale, 0)
    weights = Tensor.constant("w", np.ones((512, 1)), dtype, scale=weight_scale)
    bias = Tensor.constant(
        "b", np.rint(ties) + rng.integers(-9, 9, 512), "int32", scale=x_scale * weight_scale
    )
    return Node("FULLY_CONNECTED", [x, weights, bias], [Tensor("y", (1, 512), dtype, scale, zero)])


def test_dense_layers_round_twice_in_tflm_and_in_float64_in_litert(rng):
    nodes = [dense_near_ties(rng, "int8", scales) for scales in [(1.3, 1.7, 3e6), (1, 1, 6), (1, 1, 16)]]
    inputs = [np.zeros((1, 1), np.int8)] * len(nodes)
    assert np.any(np.not_equal(check(nodes, "tflm", *inputs), check(nodes, "litert", *inputs)))
    check([dense_near_ties(rng, "uint8", (1.1, 1.9, 5e6))], "litert", np.zeros((1, 1), np.uint8))


def test_uint8_dense_layers_round_as_tflm_does_for_int8(rng):
    signed, unsigned = (
        dense_near_ties(np.random.default_rng(0), t, (1.3, 1.7, 3e6)) for t in ("int8", "uint8")
    )
    expected = tflm(graph_of([signed]), np.zeros((1, 1), np.int8)).astype(int) + 128
    assert_equal(graph_of([unsigned])(np.zeros((1, 1), np.uint8)), expected)


def test_float_roundings_from_integers(rng):
    x = rng.integers(-(2**47), 2**47, 4096) >> rng.integers(0, 47, 4096)
    factor = np.where(np.arange(4096) % 2, 1 / rng.integers(1, 13, 4096), 2 ** rng.uniform(-45, 12, 4096))
    with jax.enable_x64(True):
        rescaled, shortened = jax.jit(lambda x: (rescale_as_float64(x, factor), to_24_bits(x)))(x)
    assert_equal(rescaled, np.sign(x) * np.minimum(np.floor(np.abs(x * factor) + 0.5), 2**30))
    assert_equal(np.asarray(shortened), x.astype(np.float32).astype(np.int64))


def test_litert_adds_powers_of_two_by_shifting(rng):
    a, b = int16(2.0**-10), int16(2.0**-13)
    nodes = [Node(op, [a, b], [int16(2.0**-10)], {"pot_scale_int16": True}) for op in ("ADD", "SUB")]
    inputs = EVERY_INT16, rng.permutation(EVERY_INT16, axis=1)
    assert np.any(np.not_equal(check(nodes, "tflm", *inputs), check(nodes, "litert", *inputs)))


def test_relu6_rescales_in_litert_alone():
    x, y = Tensor("x", (1, 256), "int8", 0.1, 3), Tensor("y", (1, 256), "int8", 0.03, -128)
    results = [check([Node("RELU6", [x], [y])], arithmetic, EVERY_INT8) for arithmetic in RUNTIMES]
    assert np.any(results[0] != results[1])


@pytest.mark.parametrize(("op", "activation"), [("RELU_N1_TO_1", "RELU_N1_TO_1"), ("RELU_0_TO_1", "RELU")])
def test_int16_clamps_equal_a_fused_one(op, activation):
    """No runtime has these two for int16, though Vela places them."""
    x, pooled = (int16(1e-4, (1, 256, 256, 1)) for _ in range(2))
    pool = Node("MAX_POOL_2D", [x], [pooled], {"window": (1, 1), "stride": (1, 1), "activation": activation})
    values = EVERY_INT16.reshape(x.shape)
    assert_equal(
        graph_of([Node(op, [x], [pooled])])(values), np.minimum(tflm(graph_of([pool]), values), 10000)
    )


def test_uint8_resizing_has_the_bits_of_float32(rng):
    """Thirds and fifths of whole numbers land on ties, where float32's own errors decide."""
    x = Tensor("x", (1, 12, 15, 8), "uint8", 0.1, 7)
    uses = [((36, 50), "half_pixel_centers"), ((67, 43), "align_corners"), ((72, 25), "")]
    nodes = [
        Node(
            "RESIZE_BILINEAR",
            [x, indices(size)],
            [Tensor("y", (1, *size, 8), "uint8", 0.1, 7)],
            {flag: True} if flag else {},
        )
        for size, flag in uses
    ]
    check(nodes, "litert", random_values(rng, x.shape, "uint8"))


def test_a_stated_bias_type_picks_the_accumulator_without_a_bias(rng):
    x = int16(1e-4, (1, 64, 16))
    weights = Tensor.constant("w", random_values(rng, (16, 16), "int8"), scale=0.0123)
    nodes = [
        Node("FULLY_CONNECTED", [x, weights], [int16(4e-4, (64, 16))], {"quantized_bias_type": code})
        for code in (2, 4)
    ]
    narrow, wide = check(nodes, "tflm", random_values(rng, x.shape, "int16"))
    assert np.any(narrow != wide)


def test_dequantize_takes_scales_per_channel_and_float16(rng):
    values = random_values(rng, (1, 5, 3), "int8")
    per_channel = Tensor("x", values.shape, "int8", rng.uniform(0.01, 1, 5), rng.integers(-9, 9, 5), axis=1)
    halves = Tensor.constant("h", rng.standard_normal((1, 5, 3)), "float16")
    nodes = [Node("DEQUANTIZE", [x], [Tensor("y", values.shape, "float32")]) for x in (per_channel, halves)]
    nodes.append(
        Node("QUANTIZE", [nodes[0].output], [Tensor("q", values.shape, "int8", [0.3, 0.5, 0.7], 0, axis=2)])
    )
    graph = Graph([per_channel], [node.output for node in nodes], nodes)
    assert_equal(graph(values), litert(graph, values))


def test_inputs_that_the_runtimes_leave_undefined_saturate():
    def int8(scale, zero_point=0):
        return Tensor("t", (1, 4), "int8", scale, zero_point)

    x, divisor = int8(1.0), Tensor.constant("c", [[0, 0, 127, 0]], "int8", scale=1.0)
    uses = [("EXP", x), ("RSQRT", x), ("SQRT", x), ("DIV", x, divisor)]
    results = graph_of([Node(op, operands, [int8(1.0, 5)]) for op, *operands in uses])(
        np.int8([[-4, 0, 1, 100]])
    )
    assert np.concatenate(results).tolist() == [
        [5, 6, 8, 127],
        [127, 127, 6, 5],
        [5, 5, 6, 15],
        [-128, 5, 5, 127],
    ]


def test_float_softmax_of_a_fully_masked_row_is_uniform():
    x, y = (Tensor(name, (1, 4), "float32") for name in "xy")
    rows = np.float32([[-np.inf] * 4, [-np.inf, 1, 1, -np.inf]])
    assert graph_of([Node("SOFTMAX", [x], [y])])(rows).tolist() == [[0.25] * 4, [0, 0.5, 0.5, 0]]
