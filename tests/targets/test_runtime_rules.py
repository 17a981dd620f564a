"""The targets `tflm` and `litert` say what those runtimes run."""

import numpy as np
import pytest

import qjax
from support import oracles
from support.random_operators import MAKERS, OPERATORS, random_operator


def runs(runtime, graph):
    try:
        getattr(oracles, runtime)(graph, *(np.full(x.shape, 100, x.dtype) for x in graph.inputs))
    except oracles.RuntimeRefused:
        return False
    return True


def assert_agreement(runtime, ops, rng):
    disagreements = []
    for op in ops:
        types = ["float32", "int8", "uint8", "int16"] if MAKERS[op][0] != ["bool"] else ["bool"]
        for dtype in types:
            graph = random_operator(rng, op, dtype)
            if (report := qjax.check(graph, runtime)).ok != runs(runtime, graph):
                disagreements.append(f"{op} {graph.nodes[0].inputs} {graph.outputs} {report.violations}")
    assert not disagreements, "\n".join(disagreements)


@pytest.mark.parametrize("runtime", ["tflm", "litert"])
def test_some_operators_in_every_type(runtime, rng):
    assert_agreement(runtime, ["CONV_2D", "GELU", "HARD_SWISH", "EXP", "TILE", "REDUCE_MAX"], rng)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["tflm", "litert"])
def test_every_operator_in_every_type(runtime, rng):
    assert_agreement(runtime, OPERATORS, rng)


def test_an_npu_target_warns_of_what_needs_litert(rng):
    def warned(op, dtype):
        report = qjax.check(random_operator(rng, op, dtype), "ethos-u85-128")
        assert report.ok
        return [warning.message for warning in report.warnings]

    assert warned("GELU", "int8") == ["TFLM has no GELU, so the uncompiled file needs LiteRT"]
    assert "uint8" in warned("ADD", "uint8")[0]
    assert warned("ADD", "int8") == []
