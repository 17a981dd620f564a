"""The builder infers shapes and formats, and names are made unique in one way."""

import numpy as np
import pytest

from qjax import QjaxError
from qjax.graph import Graph, Tensor
from qjax.graph.builder import Builder
from qjax.graph.names import Names, renamed_apart
from support import oracles
from support.graphs import random_inputs


@pytest.mark.parametrize("format_", [(np.float32,), (np.int8, 0.5, -3)])
def test_one_program_builds_float_and_integer_graphs(rng, format_):
    b, x = Builder("stem", names=Names()), Tensor("x", (1, 4, 6, 2), *format_)
    pooled = b.op("MAX_POOL_2D", [b.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0)], 2.0)], window=(2, 2))
    halves = b.several("SPLIT", (b.integers(3), pooled), 2, num_splits=2)
    graph = Graph([x], [b.binary("MAXIMUM", *halves)], b.nodes)
    assert [tensor.name for tensor in halves] == ["stem/split", "stem/split_2"]
    (data,) = random_inputs(rng, graph)
    padded = np.pad(x.dequantize(data), [(0, 0), (1, 1), (0, 0), (0, 0)], constant_values=2)
    expected = padded.reshape(4, 3, 2, 3, 4).max(axis=(2, 4))[..., None]
    np.testing.assert_array_equal(graph.outputs[0].dequantize(oracles.tflm(graph, data)), expected)


def test_a_computed_result_has_the_builders_format_and_a_moved_one_its_inputs():
    x, like = Tensor("x", (1, 4), np.int8, 0.5), Tensor("", (), np.int8, 0.25, 7)
    b = Builder(like=like)
    assert [y.scale for y in (b.binary("ADD", x, x), b.reshape(x, (4, 1)))] == [0.25, 0.5]


def test_operands_that_do_not_fit_are_blamed_on_the_layer():
    with pytest.raises(QjaxError, match=r"model\.py:3  head  ADD: .* do not broadcast"):
        Builder("head", "model.py:3").op("ADD", [Tensor("x", (size,), np.float32) for size in (2, 3)])


def test_a_repeat_never_takes_a_name_that_is_in_use_or_reserved():
    names = Names(taken=["a_2"], reserved=["a_3"])
    assert [names.unique(name) for name in ("a", "a", "a_3", "")] == ["a", "a_4", "a_3", "tensor_2"]
    old, new = (Tensor("a", (), np.float32) for _ in range(2))
    assert {key: t.name for key, t in renamed_apart([new, old], settled=[old]).items()} == {new: "a_2"}
