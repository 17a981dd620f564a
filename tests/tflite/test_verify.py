"""A malformed graph is a QjaxError that names the node."""

import dataclasses

import jax
import numpy as np
import pytest
from small_models import INT8, classifier

from qjax import QjaxError
from qjax.graph import Graph, Node, Tensor
from qjax.graph.control import STRUCTURAL
from qjax.ops.registry import OPERATORS
from support.graphs import indices


def with_tensor(index, **changes):
    """The classifier, with a change to one of the first node's tensors: input, weights, bias, result."""
    graph = classifier()
    return graph.with_tensors({graph.tensors[index]: dataclasses.replace(graph.tensors[index], **changes)})


@pytest.mark.parametrize(
    ("index", "changes", "message"),
    [
        (0, {"shape": (1, 27)}, "four axes"),
        (0, {"shape": (1, -3, 3, 3)}, "negative size"),
        (0, {"scale": None}, "no scale"),
        (0, {"scale": 0.0}, "positive and finite"),
        (0, {"scale": np.nan}, "positive and finite"),
        (0, {"zero_point": 128}, "outside -128 to 127"),
        (0, {"dtype": np.float32}, "only integers can have a scale"),
        (0, {"dtype": np.uint8}, "takes uint8, and cannot give int8"),
        (1, {"scale": [0.1, 0.2], "zero_point": 0}, "2 scales and 2 zero points along axis 0"),
        (1, {"data": np.zeros(3, np.int8)}, r"its data is int8\[3\]"),
        (1, {"data": None}, "reads weights, which nothing before it writes"),
        (2, {"dtype": np.int8, "data": np.zeros(3, np.int8)}, "bias has type int8"),
        (2, {"shape": (1,), "data": np.zeros(1, np.int32), "scale": 1.0}, "1 element.* for 3 channels"),
        (3, {"shape": (1, 9, 1, 3)}, r"gives shape \(1, 3, 3, 3\)"),
        (3, {"data": np.zeros((1, 3, 3, 3), np.int8)}, "already has a value"),
    ],
)
def test_a_bad_tensor(index, changes, message):
    with pytest.raises(QjaxError, match=f"mixed  CONV_2D: .*{message}"):
        with_tensor(index, **changes).verify()


def test_running_verifies_first():
    with pytest.raises(QjaxError, match="positive and finite"):
        with_tensor(0, scale=-1.0)(np.zeros((1, 3, 3, 3), np.int8))


def test_use_before_definition():
    graph = classifier()
    with pytest.raises(QjaxError, match="y  FULLY_CONNECTED: it reads flat"):
        graph.replace(nodes=graph.nodes[::-1]).verify()
    with pytest.raises(QjaxError, match="nothing writes the output y"):
        graph.replace(nodes=graph.nodes[:-1]).verify()


def test_scales_for_each_channel_of_an_activation_are_refused():
    with pytest.raises(QjaxError, match=r"CONV_2D: .* has a scale (per|for each) channel"):
        with_tensor(0, scale=[0.1, 0.2, 0.3], zero_point=0, axis=3)(np.zeros((1, 3, 3, 3), np.int8))


@pytest.mark.parametrize(
    ("index", "message"), [(1, "in a cycle"), (2, r"calls subgraphs \[2\]"), (0, "calls")]
)
def test_bad_calls(index, message):
    caller = Graph([], [], [Node("CALL_ONCE", (), (), {"init_subgraph_index": index})])
    with pytest.raises(QjaxError, match=message):
        caller.replace(subgraphs=[caller]).verify()


def test_nested_calls_cannot_multiply_without_end():
    def calls(index):
        return Graph([], [], [Node("CALL_ONCE", (), (), {"init_subgraph_index": index})] * 30)

    with pytest.raises(QjaxError, match="more than 200000 operators"):
        calls(1).replace(subgraphs=[*map(calls, range(2, 9)), Graph([], [], [])]).verify()


@pytest.mark.parametrize(
    ("op", "operands", "message"),
    [
        ("FILL", [indices([2**20, 2**20]), indices(1)], "gives shape"),
        ("RANGE", [indices(0), indices(2**31 - 2), indices(1)], "gives shape"),
        ("RESIZE_NEAREST_NEIGHBOR", [indices([[[[1]]]]), indices([2**31 - 1] * 2)], "beyond qjax's limits"),
    ],
)
def test_constants_that_ask_for_absurd_results_allocate_nothing(op, operands, message):
    y = Tensor("y", (2,), np.int32)
    with pytest.raises(QjaxError, match=message):
        Graph([], [y], [Node(op, operands, [y])]).verify()


def random_node(rng, op):
    def tensor(may_be_constant):
        shape = tuple(rng.integers(0 if rng.random() < 0.1 else 1, 4, rng.integers(0, 5)))
        kind = [INT8, INT8, INT8, ("int8",), ("int16", 0.1), ("float32",), ("int32",), ("bool",)][
            rng.integers(8)
        ]
        if not may_be_constant or rng.random() < 0.6:
            return Tensor("t", shape, *kind)
        choice = rng.integers(3)
        if choice == 0:
            return Tensor("c", shape, *kind, data=np.ones(shape, kind[0]))
        return indices(rng.integers(-2, 4, rng.integers(0, 5))) if choice == 1 else None

    inputs = [tensor(True) for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 4, 5]))]
    outputs = [tensor(False) for _ in range(rng.choice([0, 1, 1, 1, 1, 1, 2]))]
    if outputs and inputs and inputs[0] and rng.random() < 0.8:
        outputs[0] = dataclasses.replace(inputs[0], data=None)
    return Node(op, inputs, outputs, name="suspect")


@pytest.mark.parametrize("count", [3, pytest.param(25, marks=pytest.mark.slow)])
@pytest.mark.exhaustive
def test_random_nodes_run_or_are_refused_by_name(rng, count):
    refused = 0
    for op in sorted(OPERATORS.keys() | STRUCTURAL) * count:
        node = random_node(rng, op)
        graph = Graph([t for t in node.inputs if t and t.data is None], node.outputs, [node])
        try:
            jax.eval_shape(graph, *(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in graph.inputs))
        except QjaxError as error:
            assert f"suspect  {op}" in str(error)
            refused += 1
    assert 0 < refused < count * (len(OPERATORS) + len(STRUCTURAL))
