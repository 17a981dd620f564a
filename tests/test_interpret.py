"""One loop evaluates a graph, and the step decides what a value is."""

import numpy as np
import pytest

from qjax import QjaxError
from qjax.graph import Graph, Tensor
from qjax.graph.builder import Builder
from qjax.graph.interpret import float_step, frozen_step, interpret, quantized_step
from support import oracles


@pytest.fixture(scope="module")
def graph():
    """`(x + x) * x`, in a format that cannot hold every result."""
    b, x = Builder(), Tensor("x", (1, 3), np.int8, 0.5, -3)
    return Graph([x], [b.binary("MUL", b.binary("ADD", x, x), x)], b.nodes)


def evaluated(graph, x, step, then=None):
    values = {graph.inputs[0]: x}
    interpret(graph.nodes, values, step, then)
    return values[graph.outputs[0]]


def test_a_step_may_compute_anything(graph):
    text = evaluated(graph, "x", lambda node, operands: [f"{node.op}({', '.join(operands)})"])
    assert text == "MUL(ADD(x, x), x)"


def test_the_float_step_does_not_clip_unless_told_to(graph):
    x = np.float32([[0.25, 2, 40]])
    assert evaluated(graph, x, float_step).tolist() == [[0.125, 8, 3200]]
    assert evaluated(graph, x, float_step, lambda _, y: y.clip(max=3)).tolist() == [[0.125, 3, 3]]


def test_both_integer_steps_equal_the_runtime(graph):
    x = np.int8([[-2, 1, 77]])
    expected = oracles.tflm(graph, x)
    np.testing.assert_array_equal(evaluated(graph, x, frozen_step("tflm")), expected)
    step = quantized_step({tensor: tensor.spec for tensor in graph.tensors}, "tflm")
    np.testing.assert_array_equal(evaluated(graph, graph.inputs[0].holding(x), step).values, expected)


@pytest.mark.parametrize(("reshaped", "op"), [(False, "VAR_HANDLE"), (True, "RESHAPE")])
def test_a_handle_is_not_taken_for_an_array(reshaped, op):
    b, handle = Builder(), Tensor("handle", (), np.int32, file_type="RESOURCE")
    b.add("VAR_HANDLE", [], [handle], {"shared_name": "total"})
    result = b.reshape(handle, (1,)) if reshaped else handle
    with pytest.raises(QjaxError, match=f"{op}: .*variable's handle"):
        Graph([], [result], b.nodes)()
