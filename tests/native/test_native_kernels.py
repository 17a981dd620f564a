"""The kernels that this processor runs, against the runtimes and against the XLA lowering."""

import numpy as np
import pytest
from native_cases import FAMILIES, network, run_on

from qjax.graph import Tensor
from qjax.native import library
from support.graphs import random_inputs, single_operator
from support.oracles import assert_equal, litert, tflm

pytestmark = pytest.mark.usefixtures("kernels")


def slow(seeds):
    return [pytest.param(seed, marks=pytest.mark.slow) for seed in seeds]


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


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize(("arithmetic", "oracle"), [("tflm", tflm), ("litert", litert)])
def test_sums_beside_a_rounding_boundary(backend, arithmetic, oracle):
    """They tell a float32 product of the scales from a float64 one, and one rounding from two."""
    x = Tensor("x", (1, 1), np.int8, 0.0137, 0)
    scale, output_scale = float(np.float32(1.3e-5)), float(np.float32(1.7))
    boundaries = np.round((np.arange(-120, 120) + 0.5) * output_scale / (x.scale * scale))
    sums = (boundaries[:, None] + np.arange(-20, 21, 4)).ravel()
    weights = Tensor.constant("w", np.ones((len(sums), 1)), np.int8, scale=scale)
    bias = Tensor.constant("b", sums, np.int32, scale=x.scale * scale)
    graph = single_operator("FULLY_CONNECTED", [x, weights, bias], (np.int8, output_scale, 0))
    zero = np.zeros((1, 1), np.int8)
    assert_equal(run_on(backend, graph.replace(arithmetic=arithmetic), zero), oracle(graph, zero))
