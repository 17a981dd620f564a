"""Every computing operator, in every type, against the runtime that defines it."""

import functools
import re

import jax
import numpy as np
import pytest

from support import oracles
from support.arithmetic import QUANTIZED, Draw, as_arguments, run_as_training, side_by_side
from support.references import ONLY_ON_THE_NPU, USES, in_litert, in_tflm

WITH_A_RUNTIME = [use for use in USES if use not in ONLY_ON_THE_NPU]
WITH_SCALES = [(op, signature) for op, signature in WITH_A_RUNTIME if re.search(r"int(8|16)", signature)]
QUICK_COMPILE = {"xla_backend_optimization_level": 0}


@pytest.fixture(autouse=True)
def xla_backend(monkeypatch):
    """These tests are of the definitions. The native kernels are held to them elsewhere."""
    monkeypatch.setenv("QJAX_BACKEND", "xla")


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


def compare(rng, op, signature, count, *, traced, options=None):
    first = int(rng.integers(2))
    graph, inputs = side_by_side(
        [Draw(rng, op, signature, extreme=i % 2) for i in range(first, first + count)]
    )
    results = {}
    for arithmetic, runtime in references(op, signature):
        graph = graph.replace(arithmetic=arithmetic)
        arguments = (as_arguments(graph), *inputs) if traced else inputs
        lowered = jax.jit(functools.partial(run_as_training, graph) if traced else graph).lower(*arguments)
        text = lowered.as_text()
        if not traced and "float" not in signature:
            assert not re.search(r"\b(\d+x)*b?f(16|32|64)\b", text)
        if text not in results:
            results[text] = lowered.compile(options)(*arguments)
        assert_same(graph, results[text], runtime(graph, *inputs))


@pytest.mark.parametrize(("op", "signature"), WITH_A_RUNTIME)
def test_frozen_graph_equals_the_runtime(rng, op, signature):
    compare(rng, op, signature, 2 if signature in QUANTIZED[::2] else 1, traced=False, options=QUICK_COMPILE)


@pytest.mark.parametrize(
    ("op", "signature"),
    [pytest.param(*use, marks=[] if use[1] == "int8" else pytest.mark.slow) for use in WITH_SCALES],
)
def test_traced_scales_equal_the_runtime(rng, op, signature):
    compare(rng, op, signature, 1, traced=True)


@pytest.mark.slow
@pytest.mark.parametrize(("op", "signature"), WITH_SCALES)
def test_more_cases_equal_the_runtime(rng, op, signature):
    compare(rng, op, signature, 4, traced=False, options=QUICK_COMPILE)
