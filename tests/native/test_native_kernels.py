"""The kernels that this processor runs, against the runtimes and against the XLA lowering."""

import numpy as np
import pytest
from native_cases import (
    FAMILIES,
    assert_all_native,
    broadcast,
    in_a_run,
    join,
    network,
    resize,
    run_on,
    softmax,
)

from qjax.graph import Tensor
from qjax.native import library
from support.graphs import indices, random_inputs, single_operator
from support.oracles import assert_equal, litert, tflm

pytestmark = pytest.mark.usefixtures("kernels")


def slow(values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", [0, 3, *slow(range(4, 12))])
def test_every_instruction_set_gives_the_integers_of_xla(rng, family, seed):
    graph = family(rng, "uint8" if seed % 4 == 3 else "int8")
    inputs = random_inputs(rng, graph, batch=3)
    expected = run_on("xla", graph, *inputs)
    for name in library.instruction_sets() if seed > 3 else [""]:
        assert_equal(run_on("native", graph, *inputs, instruction_set=name), expected)


@pytest.mark.parametrize(
    ("side", "channels", "batch"), [(12, 10, 1), (12, 10, 67), (200, 40, 1), (200, 40, 3)]
)
def test_a_run_is_split_by_rows_or_by_samples(rng, side, channels, batch):
    graph = network(rng, side, channels)
    graph = graph.replace(inputs=graph.nodes[0].outputs, nodes=graph.nodes[1:])
    inputs = random_inputs(rng, graph, batch)
    assert_equal(run_on("native", graph, *inputs), tflm(graph, *inputs))


@pytest.mark.parametrize("family", [broadcast, softmax, join, resize])
@pytest.mark.parametrize("seed", [0, 1, *slow(range(2, 60))])
def test_what_only_a_run_computes_equals_tflm(rng, family, seed):
    graph = family(rng, "int8")
    inputs = random_inputs(rng, graph, batch=3)
    assert_all_native(graph)
    assert_equal(run_on("native", graph, *inputs), tflm(graph, *inputs))


@pytest.mark.parametrize("op", ["SUB", *slow(["MUL"])])
@pytest.mark.parametrize(
    ("shape", "batch"), [((1, 331, 307, 13), 1), ((1, 2, 3, 3500), 3), ((1, 9, 9, 7), 601)]
)
def test_a_row_repeats_across_strips_and_threads(rng, op, shape, batch):
    graph = broadcast(rng, "int8", op, shape)
    inputs = random_inputs(rng, graph, batch)
    assert_equal(run_on("native", graph, *inputs), tflm(graph, *inputs))


@pytest.mark.parametrize(("dtype", "oracle"), [("int8", tflm), ("uint8", litert)])
@pytest.mark.parametrize(("shape", "batch"), [((1, 65, 90, 21), 1), ((1, 1, 3, 2), 301)])
@pytest.mark.parametrize("seed", [0, *slow(range(1, 8))])
def test_a_resize_keeps_rows_across_threads_and_samples(rng, dtype, oracle, shape, batch, seed):
    graph = resize(rng, dtype, shape)
    inputs = random_inputs(rng, graph, batch)
    assert_all_native(graph)
    assert_equal(run_on("native", graph, *inputs), oracle(graph, *inputs))


def test_a_uint8_resize_that_litert_rounds_in_float32(rng):
    x = Tensor("x", (1, 7, 5, 33), np.uint8, 0.1, 9)
    graph = in_a_run(single_operator("RESIZE_BILINEAR", [x, indices([30, 12])], (np.uint8, 0.1, 9)))
    inputs = random_inputs(rng, graph, batch=3)
    assert_equal(run_on("native", graph, *inputs), litert(graph, *inputs))


@pytest.mark.slow
@pytest.mark.parametrize("depth", [4095, 4096, 8192])
def test_a_long_softmax_of_equal_values(depth):
    x = Tensor("x", (1, 1, 1, depth), np.int8, 0.1, 0)
    graph = in_a_run(single_operator("SOFTMAX", [x], (np.int8, 1 / 256, -128)))
    equal = np.full(x.shape, 5, np.int8)
    assert_equal(run_on("native", graph, equal), run_on("xla", graph, equal))


def test_an_input_that_the_batch_shares(rng):
    x, shared = Tensor("x", (1, 5, 4, 3), np.int8, 0.1, 3), Tensor("shared", (4, 3), np.int8, 0.03, -7)
    graph = in_a_run(single_operator("MUL", [x, shared], (np.int8, 0.2, 1)))
    inputs = random_inputs(rng, graph, batch=6)
    assert_all_native(graph)
    assert_equal(run_on("native", graph, *inputs), tflm(graph, *inputs))


@pytest.mark.parametrize("lowering", ["native", "xla"])
@pytest.mark.parametrize(("arithmetic", "oracle"), [("tflm", tflm), ("litert", litert)])
def test_sums_beside_a_rounding_boundary(lowering, arithmetic, oracle):
    """They tell a float32 product of the scales from a float64 one, and one rounding from two."""
    x = Tensor("x", (1, 1), np.int8, 0.0137, 0)
    scale, output_scale = float(np.float32(1.3e-5)), float(np.float32(1.7))
    boundaries = np.round((np.arange(-120, 120) + 0.5) * output_scale / (x.scale * scale))
    sums = (boundaries[:, None] + np.arange(-20, 21, 4)).ravel()
    weights = Tensor.constant("w", np.ones((len(sums), 1)), np.int8, scale=scale)
    bias = Tensor.constant("b", sums, np.int32, scale=x.scale * scale)
    graph = single_operator("FULLY_CONNECTED", [x, weights, bias], (np.int8, output_scale, 0))
    zero = np.zeros((1, 1), np.int8)
    assert_equal(run_on(lowering, graph.replace(arithmetic=arithmetic), zero), oracle(graph, zero))
