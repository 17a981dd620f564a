"""The native forward and backward passes of training, against XLA's."""

import gradient_cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradient_cases import trainable
from native_cases import WITH_GRADIENTS, backend, function

from qjax.graph import Tensor
from qjax.native.operators import kind_of
from qjax.native.steps import Kind
from qjax.ops.registry import names_where
from support.graphs import random_values, single_operator

pytestmark = pytest.mark.usefixtures("kernels")


def assert_close(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4 * np.abs(theirs).max())


def gradients(name, loss, point, instruction_set=""):
    with backend(name, instruction_set):
        lowered = jax.jit(jax.grad(lambda point: loss(point), has_aux=True)).lower(point)
        return lowered.compile()(point), lowered.as_text()


def assert_as_in_xla(loss, point, entry_point="qjax_pack_and_run"):
    """Returns the text of the native program."""
    (expected, expected_integers), _ = gradients("xla", loss, point)
    (actual, integers), text = gradients("native", loss, point)
    assert entry_point in text
    np.testing.assert_array_equal(integers, expected_integers)
    assert_close(actual, expected)
    return text


@pytest.mark.parametrize("family", WITH_GRADIENTS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_integers_and_gradients_are_those_of_xla(rng, family, seed):
    assert_as_in_xla(*trainable(rng, family(rng, "uint8" if seed % 4 == 3 else "int8")))


def assert_native_backward(rng, graph, **options):
    assert_as_in_xla(*trainable(rng, graph, **options), "qjax_gradient")


@pytest.mark.parametrize("family", gradient_cases.FAMILIES)
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))])
@pytest.mark.exhaustive
def test_each_kernel_with_each_type(rng, family, seed):
    assert_native_backward(rng, family(rng, gradient_cases.TYPES[seed % 3]))


@pytest.mark.slow
@pytest.mark.parametrize("adj_y", [False, True])
@pytest.mark.parametrize(("adj_x", "shared"), [(False, False), (True, False), (False, True)])
def test_each_layout_of_a_matrix_product(rng, adj_x, adj_y, shared):
    assert_native_backward(rng, gradient_cases.matmul(rng, "int8", (adj_x, adj_y), shared))


@pytest.mark.slow
@pytest.mark.parametrize("op", ["MAXIMUM", "MINIMUM"])
def test_equal_operands_share_the_gradient(rng, op):
    a, b = (Tensor(name, (1, 37), np.int8, 0.1, 3) for name in "ab")
    graph = single_operator(op, [a, b], (np.int8, 0.1, 3))
    assert_native_backward(rng, graph, given=list(rng.integers(-1, 2, (2, 3, 37), np.int8)))


@pytest.mark.slow
@pytest.mark.parametrize("family", [gradient_cases.dense, gradient_cases.binary, gradient_cases.quantize])
def test_clipped_results_that_pass_their_gradient_on(rng, family):
    assert_native_backward(rng, family(rng, "int8"), passes_clipped=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", gradient_cases.TYPES)
def test_quantizing_floats(rng, dtype):
    assert_native_backward(rng, gradient_cases.quantize(rng, dtype, "float32"))


@pytest.mark.slow
@pytest.mark.parametrize("family", gradient_cases.FAMILIES)
def test_with_only_some_cotangents_wanted(rng, family):
    graph = family(rng, "int8")
    for moving in range(min(2, len(graph.nodes[0].inputs))):
        if graph.nodes[0].inputs[moving].dtype != np.int32:
            loss, point = trainable(rng, graph)

            def of_one(real, loss=loss, point=point, moving=moving):
                return loss(([real if i == moving else x for i, x in enumerate(point[0])], *point[1:]))

            assert_as_in_xla(of_one, point[0][moving], "qjax_gradient")


@pytest.mark.slow
def test_threads_share_the_work_and_the_gradients_repeat(rng):
    for graph in gradient_cases.large(rng):
        loss, point = trainable(rng, graph, batch=35)
        with backend("native"):
            native = jax.jit(jax.grad(loss, has_aux=True))
            first, *others = (jax.tree.leaves(native(point)[0]) for _ in range(6))
        assert_close(first, gradients("xla", loss, point)[0][0])
        assert all(all(map(np.array_equal, first, other)) for other in others)


@pytest.mark.slow
@pytest.mark.parametrize("family", [gradient_cases.dense, gradient_cases.binary, gradient_cases.matmul])
def test_a_batch_of_batches(rng, family):
    graph = family(rng, "int8")
    samples = [random_values(rng, (2, 3, *x.shape[1:]), x.dtype) for x in graph.inputs]
    point = trainable(rng, graph, given=[x[0] for x in samples])[1]
    is_mapped = [0 if x in graph.inputs else None for x in graph.nodes[0].inputs]
    reals = [x if axis is None else np.stack([x, x]) for x, axis in zip(point[0], is_mapped, strict=True)]

    def of_batch(samples, reals, *range_):
        return trainable(np.random.default_rng(0), graph, given=samples)[0]((reals, *range_))

    def loss(point):
        losses, integers = jax.vmap(of_batch, (0, is_mapped, None, None))(samples, *point)
        return losses @ np.float32([1, -2]), integers

    assert_as_in_xla(loss, (reals, *point[1:]), "qjax_gradient")


@pytest.mark.parametrize("family", [gradient_cases.dense, gradient_cases.binary, gradient_cases.convolution])
def test_the_backward_pass_is_one_call_and_no_fusion(rng, family):
    loss, point = trainable(rng, family(rng, "int8"))
    pullback = jax.eval_shape(lambda point: jax.vjp(loss, point, has_aux=True)[1], point)
    with backend("native"):
        text = jax.jit(lambda pullback: pullback(np.float32(1))).lower(pullback).compile().as_text()
    assert text.count(" custom-call(") == 1
    assert " fusion(" not in text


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
