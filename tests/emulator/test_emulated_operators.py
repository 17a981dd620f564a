"""Random operators give the runtimes' integers on the emulator, also those that `check` warns of."""

import numpy as np
import pytest
from side_by_side import as_vela_compiles, defined_inputs, differences_on, joined, on_npu

from qjax import export, targets
from qjax.export.ethos_u.revision import with_exact_forms
from qjax.export.ethos_u.vela import ACCELERATORS
from qjax.graph import Graph, Node, Tensor
from support import oracles
from support.graphs import random_inputs
from support.random_operators import OPERATORS

WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
HALVES = (OPERATORS[::2], OPERATORS[1::2])  # for a U85, Vela can take minutes over a hundred at once
LEGACY = ["--debug-force-legacy-core"]


# No form gives these the runtime's integers for every scale. The first are written, and the others refused.
ONE_STEP_OFF = {
    *((op, "int16") for op in ("MUL", "PRELU", "SOFTMAX")),
    *((op, "uint8") for op in (*WEIGHTED, "CONCATENATION")),
}
REFUSED = {("RSQRT", "int16"), ("DIV", "int8")}


def kind(graph):
    return graph.nodes[0].op, graph.outputs[0].dtype.name


def assert_exact(rng, target, count, ops=OPERATORS, verify=False, **options):
    """Without `verify`, Vela gets the exact forms but nothing is searched for, which is quicker."""
    graphs = on_npu(rng, target, count, ops)
    for graph in [graph for graph in graphs if kind(graph) in REFUSED]:
        assert export.estimate(graph, target, **options).verdict.faults
        graphs.remove(graph)
    revision = with_exact_forms(joined(graphs), targets.target(target), options)
    if verify:
        emulator = export.emulate(joined(graphs), target, **options)
    else:
        emulator = as_vela_compiles(revision.graph(), target, **options)
    assert not emulator.verdict.faults
    assert not emulator.cpu_operators or options.get("flags") == LEGACY
    rounded = [graph for graph in graphs if graph.nodes[0] in revision.remaining]
    assert set(map(kind, rounded)) <= ONE_STEP_OFF
    found = differences_on(emulator, graphs, [defined_inputs(rng, graph, 4) for graph in graphs])
    pairs = zip(graphs, found, strict=True)
    assert [(graph.nodes, size) for graph, size in pairs if size and size > (graph in rounded)] == []
    assert found.count(0) > 0.8 * count


@pytest.mark.parametrize("target", ACCELERATORS)
def test_a_sample_of_operators(rng, target):
    family = ACCELERATORS[6:] if "u85" in target else ACCELERATORS[:6]
    assert_exact(rng, target, 24, [*WEIGHTED, *OPERATORS[family.index(target) :: len(family)]])


def test_the_legacy_compiler(rng):
    ops = [*WEIGHTED, "ADD", "AVERAGE_POOL_2D", "MAX_POOL_2D", "SOFTMAX", "TANH", "RESIZE_BILINEAR", "MEAN"]
    assert_exact(rng, "ethos-u65-512", 33, ops, flags=LEGACY)


@pytest.mark.slow
@pytest.mark.parametrize("target", ACCELERATORS[:6])
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.exhaustive
def test_many_operators(rng, target, seed):
    assert_exact(rng, target, 110)


@pytest.mark.slow
@pytest.mark.parametrize("target", ACCELERATORS[6:])
def test_many_operators_on_the_u85(rng, target):
    for ops in HALVES * 2:
        assert_exact(rng, target, len(ops), ops)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "ops"), [("ethos-u55-128", OPERATORS), *(("ethos-u85-256", ops) for ops in HALVES)]
)
def test_verifying_refuses_no_operator_that_is_right(rng, target, ops):
    assert_exact(rng, target, len(ops), ops, verify=True)


def deep_stack(rng, dtype):
    """Convolutions whose feature maps are large enough to cascade, and whose weights come in many blocks."""
    unit, wide = (2.0**-4, np.int32) if dtype == np.int8 else (2.0**-12, np.int64)
    tensors, nodes = [Tensor("x", (1, 40, 12, 3), dtype, unit)], []
    for height, width, depth, dilation in [(3, 3, 45, 1), (9, 2, 35, 1), (5, 1, 70, 2), (1, 1, 5, 1)]:
        x = tensors[-1]
        data = rng.normal(0, 30, (depth, height, width, x.shape[3])).clip(-127, 127)
        scale = rng.uniform(0.5, 1, depth) / (30 * np.sqrt(data[0].size))
        weights = Tensor.constant("weights", data * (rng.random(data.shape) < 0.6), np.int8, scale=scale)
        bias = Tensor.constant("bias", rng.integers(-999, 999, depth), wide, scale=unit * weights.scale)
        tensors.append(Tensor("y", (1, 40, 12, depth), dtype, unit, -7 * (dtype == np.int8)))
        attrs = {"padding": "SAME", "dilation": (dilation, dilation)}
        nodes.append(Node("CONV_2D", (x, weights, bias), tensors[-1:], attrs))
    return Graph(tensors[:1], tensors[-1:], nodes)


@pytest.mark.parametrize(
    ("target", "dtype", "options"),
    [
        ("ethos-u55-32", np.int8, {"optimise": "Size"}),
        ("ethos-u65-512", np.int16, {"flags": ["--cop-format=COP2", "--separate-io-regions"]}),
        (
            "ethos-u85-512",
            np.int8,
            {"optimise": "Size", "flags": ["--cop-format=COP2", "--separate-io-regions"]},
        ),
        pytest.param("ethos-u85-128", np.int16, {"optimise": "Size"}, marks=pytest.mark.slow),
        pytest.param("ethos-u85-2048", np.int16, {"memory_mode": "Sram_Only"}, marks=pytest.mark.slow),
        pytest.param("ethos-u55-64", np.int16, {"optimise": "Size", "flags": LEGACY}, marks=pytest.mark.slow),
        pytest.param("ethos-u55-256", np.int8, {"flags": ["--cop-format=COP2"]}, marks=pytest.mark.slow),
        pytest.param("ethos-u55-128", np.int8, {"memory_mode": "Sram_Only"}, marks=pytest.mark.slow),
    ],
)
def test_schedules_and_formats(rng, target, dtype, options):
    graph = deep_stack(rng, dtype)
    (x,) = random_inputs(rng, graph, 2)
    oracles.assert_equal(export.emulate(graph, target, **options)(x), oracles.tflm(graph, x))
