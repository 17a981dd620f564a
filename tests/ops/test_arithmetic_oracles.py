"""Every computing operator, in every type, against the runtime that defines it."""

import collections
import functools
import math
import re

import jax
import numpy as np
import pytest

from qjax.core.operator import Call
from qjax.core.reproducible import reproducible
from qjax.graph import Tensor
from qjax.ops.libm import libm
from support import oracles
from support.arithmetic import Draw, as_arguments, run_as_training, side_by_side
from support.graphs import single_operator
from support.references import ONLY_ON_THE_NPU, USES, in_litert, in_tflm
from support.settings import environment

WITH_A_RUNTIME = [use for use in USES if use not in ONLY_ON_THE_NPU]
WITH_SCALES = [(op, signature) for op, signature in WITH_A_RUNTIME if re.search(r"int(8|16)", signature)]
WITHOUT_SCALES = [use for use in WITH_A_RUNTIME if use not in WITH_SCALES]
FLOAT_TABLES = {("GELU", "int8"), ("EXP", "int16"), ("LOGISTIC", "uint8"), ("TANH", "int16")}
WITH_GEOMETRY = {op for op, _ in USES if re.search("CONV|POOL|RESIZE|MATMUL|CONNECTED|MEAN|SUM", op)}


@pytest.fixture(autouse=True)
def xla_backend():
    """These tests are of the definitions. The native kernels are held to them elsewhere."""
    with environment(QJAX_BACKEND="xla"):
        yield


def references(op, signature):
    """Pairs of an arithmetic and the runtime that it must equal."""
    pairs = [("tflm", oracles.tflm if in_tflm(op, signature) else oracles.litert)]
    # qjax's own arithmetic differs from LiteRT's for these: see test_arithmetic_references.py.
    if (op, signature) in (("FULLY_CONNECTED", "uint8"), ("GELU", "int16")):
        pairs = []
    return pairs + [("litert", oracles.litert)] * in_litert(op, signature)


def assert_same(graph, actual, expected):
    expected = expected if isinstance(expected, tuple) else (expected,)
    actual = actual if isinstance(actual, tuple) else (actual,)
    for node, ours, theirs in zip(graph.nodes, actual, expected, strict=True):
        assert ours.shape == theirs.shape
        if theirs.dtype.kind == "f" and node.op != "DEQUANTIZE":
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-4, err_msg=repr(node))
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=f"{graph.arithmetic}: {node}")


def compare(rng, uses, count, *, traced=False):
    """Run `count` random nodes of each use, in one graph for each arithmetic and runtime."""
    groups = collections.defaultdict(list)
    for use in uses:
        first = int(rng.integers(2))
        draws = [Draw(rng, *use, extreme=i % 2) for i in range(first, first + count)]
        for reference in references(*use):
            groups[reference] += draws
    results = {}
    for (arithmetic, runtime), draws in groups.items():
        graph, inputs = side_by_side(draws)
        graph = graph.replace(arithmetic=arithmetic)
        arguments = (as_arguments(graph), *inputs) if traced else inputs
        lowered = jax.jit(functools.partial(run_as_training, graph) if traced else graph).lower(*arguments)
        text = lowered.as_text()
        if not traced and not any("float" in signature for _, signature in uses):
            assert not re.search(r"\b(\d+x)*b?f(16|32|64)\b", text)
        if text not in results:
            # Only float code is at the optimiser's mercy.
            options = None if traced else {"xla_backend_optimization_level": 0}
            results[text] = lowered.compile(options)(*arguments)
        assert_same(graph, results[text], runtime(graph, *inputs))


@pytest.mark.parametrize("signature", sorted({signature for _, signature in WITHOUT_SCALES}))
def test_plain_types_equal_the_runtime(rng, signature):
    compare(rng, [use for use in WITHOUT_SCALES if use[1] == signature], 1)


@pytest.mark.parametrize("use", WITH_SCALES, ids="-".join)
def test_frozen_graph_equals_the_runtime(rng, use):
    compare(rng, [use], 1)


@pytest.mark.parametrize(
    "use",
    [pytest.param(use, marks=[] if use in FLOAT_TABLES else pytest.mark.slow) for use in WITH_SCALES],
    ids="-".join,
)
def test_traced_scales_equal_the_runtime(rng, use):
    compare(rng, [use], 1, traced=True)


def test_traced_erfc_has_the_bits_of_the_c_library(rng):
    x = np.concatenate(
        [rng.uniform(-6, 9, 100_000), rng.normal(0, 1e-3, 1000), [0, 30, -30, np.inf, -np.inf]]
    )
    x = x.astype(np.float32)
    (actual,) = reproducible(lambda values: [libm("erfc", Call({}, (), ()), values)], jax.numpy.asarray(x))
    np.testing.assert_array_equal(actual, np.float32([math.erfc(value) for value in x]))


@pytest.mark.parametrize("approximate", [False, True])
def test_both_forms_of_gelu_with_traced_scales(approximate):
    x = Tensor("x", (1, 256), np.int8, 0.03, -5)
    graph = single_operator("GELU", [x], (np.int8, 0.016, -110), approximate=approximate)
    every = np.arange(-128, 128, dtype=np.int8)[None]
    actual = jax.jit(functools.partial(run_as_training, graph))(as_arguments(graph), every)
    assert_same(graph, actual, oracles.litert(graph, every))


@pytest.mark.slow
@pytest.mark.parametrize("use", [use for use in WITH_SCALES if use[0] in WITH_GEOMETRY], ids="-".join)
def test_more_shapes_equal_the_runtime(rng, use):
    compare(rng, [use], 4)
