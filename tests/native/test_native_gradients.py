"""The native forward and backward passes of training, against XLA's."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from native_cases import WITH_GRADIENTS, backend, function

from qjax.core.binding import bind
from qjax.core.qarray import QArray
from qjax.graph import Tensor
from qjax.native.operators import kind_of
from qjax.native.steps import Kind
from qjax.ops.registry import OPERATORS, names_where
from support.graphs import random_inputs, random_values, single_operator

pytestmark = pytest.mark.usefixtures("kernels")


def trainable(rng, graph, batch=3, given=None):
    """The node as a function of real values and of its result's range, and a point at which to call it."""
    (node,) = graph.nodes
    inputs = dict(zip(graph.inputs, given or random_inputs(rng, graph, batch), strict=True))
    integers = [inputs[t][:, None] if t in inputs else t.data for t in node.inputs]
    direction = rng.standard_normal((batch, *node.output.shape)).astype(np.float32)

    def one_sample(integers, reals, scale, zero_point):
        operands = [
            QArray(values, jnp.asarray(t.spec.scale), t.spec.zero_point, real, t.axis)
            for t, values, real in zip(node.inputs, integers, reals, strict=True)
        ]
        output = dataclasses.replace(node.output.spec, scale=scale, zero_point=zero_point)
        (result,) = bind(OPERATORS[node.op], operands, [output], node.attrs)
        return result.real, result.values

    def loss(point):
        axes = [0 if t in inputs else None for t in node.inputs]
        real, values = jax.vmap(one_sample, (axes, axes, None, None))(
            list(map(jnp.asarray, integers)), *point
        )
        return (real * direction).sum(), values

    reals = [np.zeros(values.shape, np.float32) for values in integers]
    return loss, (reals, np.float32(node.output.scale), np.float32(node.output.zero_point))


def assert_close(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4 * np.abs(theirs).max())


def gradients(name, loss, point, instruction_set=""):
    with backend(name, instruction_set):
        lowered = jax.jit(jax.grad(lambda point: loss(point), has_aux=True)).lower(point)
        return lowered.compile()(point), lowered.as_text()


def assert_as_in_xla(loss, point):
    """Returns the text of the native program."""
    (expected, expected_integers), _ = gradients("xla", loss, point)
    (actual, integers), text = gradients("native", loss, point)
    assert "qjax_pack_and_run" in text
    np.testing.assert_array_equal(integers, expected_integers)
    assert_close(actual, expected)
    return text


@pytest.mark.parametrize("family", WITH_GRADIENTS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_integers_and_gradients_are_those_of_xla(rng, family, seed):
    assert_as_in_xla(*trainable(rng, family(rng, "uint8" if seed % 4 == 3 else "int8")))


@pytest.mark.slow
@pytest.mark.parametrize("op", sorted(names_where(lambda operator: kind_of(operator) is Kind.TABLE)))
def test_the_gradient_of_each_table(rng, op):
    assert "qjax_gradient" in assert_as_in_xla(*trainable(rng, function(rng, "int8", op)))


@pytest.mark.parametrize(
    ("image", "size", "dilation", "padding"),
    [((6, 5), (2, 3), (1, 1), "SAME"), ((9, 7), (3, 2), (2, 3), "VALID"), ((2, 2), (7, 1), (3, 1), "SAME")],
)
def test_stride_one_has_its_own_form_in_xla(rng, image, size, dilation, padding):
    x = Tensor("x", (1, *image, 5), np.int8, 0.05, -3)
    weights = Tensor.constant("w", random_values(rng, (3, *size, 5), np.int8), scale=np.full(3, 0.01))
    graph = single_operator("CONV_2D", [x, weights], (np.int8, 0.2, 0), dilation=dilation, padding=padding)
    assert "qjax_gradient" in assert_as_in_xla(*trainable(rng, graph))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_the_first_of_equal_maxima_takes_the_gradient(rng, padding):
    x = Tensor("x", (1, 7, 6, 11), np.int8, 0.1, 0)
    graph = single_operator("MAX_POOL_2D", [x], (np.int8, 0.1, 0), window=(3, 3), padding=padding)
    few_values = rng.integers(-1, 2, (3, 7, 6, 11), np.int8)
    assert "qjax_gradient" in assert_as_in_xla(*trainable(rng, graph, given=[few_values]))


def same_padded(rng, batch=3, side=6):
    x = Tensor("x", (1, side, side, 4), np.int8, 0.05, -3)
    weights = Tensor.constant("w", random_values(rng, (8, 3, 3, 4), np.int8), scale=np.full(8, 0.01))
    graph = single_operator("CONV_2D", [x, weights], (np.int8, 0.1, -100), activation="RELU")
    return trainable(rng, graph, batch)


def test_the_backward_pass_is_native_and_keeps_no_float_activation(rng):
    loss, point = same_padded(rng)
    assert "qjax_gradient" in gradients("native", loss, point)[1]
    pullback = jax.eval_shape(lambda point: jax.vjp(loss, point, has_aux=True)[1], point)
    inputs = [kept for kept in jax.tree.leaves(pullback) if kept.shape == point[0][0].shape]
    assert [kept.dtype for kept in inputs] == [np.int8]


@pytest.mark.parametrize("batch", [35, 37])
def test_a_large_batch_in_chunks(rng, batch):
    loss, point = same_padded(rng, batch=batch, side=32)
    (expected, _), text = gradients("xla", loss, point)
    assert "stablehlo.while" in text
    assert_close(gradients("native", loss, point)[0][0], expected)


@pytest.mark.slow
def test_forward_mode_vmap_and_second_derivatives_agree_with_the_gradient(rng):
    loss, point = same_padded(rng)
    direction = jax.tree.map(lambda x: random_values(rng, np.shape(x), np.float32), point)

    def gradient(factor):
        return jax.grad(lambda point: factor * loss(point)[0])(point)

    with backend("native"):
        expected = jax.jit(gradient)(1.0)
        slope = jax.jit(lambda: jax.jvp(lambda point: loss(point)[0], (point,), (direction,))[1])()
        mapped = jax.jit(jax.vmap(gradient))(jnp.array([2.0, 1.0]))
        again = jax.jit(jax.jacrev(lambda factor: gradient(factor)[1]))(3.0)
    assert_close(slope, sum(map(np.vdot, jax.tree.leaves(expected), jax.tree.leaves(direction))))
    assert_close(jax.tree.map(lambda x: x[1], mapped), expected)
    assert_close(again, expected[1])
