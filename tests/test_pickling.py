"""A graph survives pickle, whatever it has cached."""

import copy
import pickle

import numpy as np
import pytest

import qjax
from qjax.export import tflite
from qjax.graph import Graph, Tensor
from qjax.graph.builder import Builder


@pytest.mark.parametrize(
    "target", [None, qjax.target("ethos-u85-256", sram="1M"), qjax.Target("mine", "FULLY_CONNECTED")]
)
def test_a_graph_that_has_run(target):
    b, x = Builder(), Tensor("x", (1, 4), np.float32)
    weights = b.derived(lambda w: w * 2, b.constant(np.eye(4)))
    graph = Graph([x], [b.op("FULLY_CONNECTED", [x, weights, None])], b.nodes, target=target)
    ones = np.ones((2, 4), np.float32)
    graph(ones)
    for again in (pickle.loads(pickle.dumps(graph)), copy.deepcopy(graph)):
        assert again.target == target
        assert tflite.write(again) == tflite.write(graph)
        np.testing.assert_array_equal(again(ones), 2 * ones)
