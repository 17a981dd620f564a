"""The operators as functions, under JAX's transformations."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from qjax import QjaxError, ops
from qjax.graph import Graph, Node, Tensor
from support.graphs import single_operator
from support.oracles import assert_equal, tflm

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (4, 5, 5, 3)).astype(np.float32)
W = RNG.normal(0, 0.3, (6, 3, 3, 3)).astype(np.float32)
B = RNG.normal(0, 0.3, 6).astype(np.float32)


def layer(w, x, scale=0.04):
    return ops.dequantize(ops.conv_2d(ops.quantize(x, 0.01, 3), w, B, scale=scale, zero_point=-4))


def surrogate(w, x):
    return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "OHWI", "NHWC")) + B


def total(function):
    weighting = np.cos(np.arange(6, dtype=np.float32))
    return lambda *arguments: (function(*arguments) @ weighting).sum()


@pytest.fixture(scope="module")
def on_grid():
    return jax.jit(
        lambda: (ops.dequantize(ops.quantize_weights(W)), ops.dequantize(ops.quantize(X, 0.01, 3)))
    )()


@pytest.fixture(scope="module")
def expected():
    """What TFLM gives for `layer(W, X)`."""
    weights = ops.quantize_weights(W)
    x = Tensor("x", (1, 5, 5, 3), np.int8, 0.01, 3)
    bias_scale = np.float32(0.01) * np.asarray(weights.scale)
    inputs = [
        x,
        Tensor.constant("w", weights.values, scale=weights.scale),
        Tensor.constant("b", np.round(B / bias_scale), np.int32, scale=bias_scale),
    ]
    graph = single_operator("CONV_2D", inputs, ("int8", 0.04, -4))
    return graph.outputs[0].dequantize(tflm(graph, x.quantize(X)))


def sharded(w, x):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    specs = PartitionSpec(), PartitionSpec("data")
    return jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=specs[1])(w, x)


TRANSFORMED = {
    "plain": layer,
    "vmap": lambda w, x: jax.vmap(layer, (None, 0))(w, x[:, None])[:, 0],
    "vmap of weights": lambda w, x: jax.vmap(layer, (1, None))(jnp.stack([w * 2, w], axis=1), x)[1],
    "scan": lambda w, x: jax.lax.scan(lambda w, x: (w, layer(w, x)), w, x[:, None])[1][:, 0],
    "remat": jax.checkpoint(layer),
    "shard_map": sharded,
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_value_is_the_devices_and_gradient_is_the_surrogates(name, expected, on_grid):
    function = TRANSFORMED[name]
    value, gradients = jax.jit(lambda w, x: (function(w, x), jax.grad(total(function), (0, 1))(w, x)))(W, X)
    assert_equal(value, expected)
    for ours, theirs in zip(gradients, jax.grad(total(surrogate), (0, 1))(*on_grid), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_eager_calls_work_with_jit_disabled_and_strict_promotion(expected):
    with jax.disable_jit(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_equal(layer(W, X), expected)


def test_operators_are_primitives():
    names = {equation.primitive.name for equation in jax.make_jaxpr(layer)(W, X).eqns}
    assert {"qjax_quantize", "qjax_conv_2d", "qjax_dequantize"} <= names


def test_clipped_values_move_the_scale_and_not_the_input():
    def rounded(x, scale):
        return ops.dequantize(ops.quantize(x, scale)).sum()

    by_x, by_scale = jax.grad(rounded, (0, 1))(jnp.array([-100.0, 0.375, 63.5, 100.0]), 0.5)
    assert by_x.tolist() == [0, 1, 1, 0]
    assert by_scale == -128 + (1 - 0.75) + 0 + 127


def test_a_saturated_result_passes_no_gradient(on_grid):
    clipped = np.abs(surrogate(*on_grid) - 0.002 * 3.5) > 0.002 * 129
    tangent = jax.jit(lambda: jax.jvp(lambda x: layer(W, x, 0.002), (X,), (np.ones_like(X),))[1])()
    assert 0.5 < clipped.mean() < 1
    assert not np.any(np.asarray(tangent)[clipped]) and np.any(np.asarray(tangent)[~clipped])


@pytest.mark.parametrize("count", [1, 2], ids=["one operator", "a native run"])
def test_no_cache_keeps_the_weights_of_a_dead_graph(count):
    x, y, z = (Tensor(name, (1, 8), np.int8, scale=0.1) for name in "xyz")
    weights = Tensor.constant("w", RNG.integers(-99, 99, (8, 8)), np.int8, scale=0.01)
    nodes = [Node("FULLY_CONNECTED", (x, weights), (y,)), Node("RELU", (y,), (z,))][:count]
    graph = Graph(inputs=[x], outputs=nodes[-1].outputs, nodes=nodes)
    jax.jit(graph)(np.zeros((1, 8), np.int8))
    data = weakref.ref(weights.data)
    del graph, nodes, weights
    gc.collect()
    assert data() is None


def test_a_network_written_by_hand_follows_its_float_twin():
    depthwise, dense = RNG.normal(0, 0.3, (1, 3, 3, 6)), RNG.normal(0, 1, (4, 6)).astype(np.float32)
    mean, variance, gain = B / 2, np.abs(B) + 1, B + 1

    @jax.jit
    def quantized(x):
        weights, bias = ops.fold_batch_norm(W, B, mean, variance, gain, B)
        x = ops.conv_2d(ops.quantize(x, 0.01), weights, bias, scale=0.025, zero_point=-128, activation="relu")
        x = ops.relu6(ops.relu(ops.add(x, ops.depthwise_conv_2d(x, depthwise, scale=0.04), scale=0.06)))
        x = ops.mean(ops.average_pool_2d(ops.max_pool_2d(x, 2, 1), 2), (1, 2), keepdims=True)
        x = ops.dense(ops.sigmoid(ops.reshape(x, (-1, 6))), dense, scale=0.04)
        return ops.dequantize(ops.softmax(ops.tanh(x)))

    x = jax.nn.relu((surrogate(W, X) - mean) / np.sqrt(variance + 1e-5) * gain + B)
    spread = jax.lax.conv_general_dilated(
        x,
        depthwise.astype(np.float32),
        (1, 1),
        "SAME",
        dimension_numbers=("NHWC", "IHWO", "NHWC"),
        feature_group_count=6,
    )
    x = jax.lax.reduce_window(jax.nn.relu6(x + spread), -np.inf, jax.lax.max, (1, 2, 2, 1), (1,) * 4, "VALID")
    twin = jax.nn.softmax(jnp.tanh(jax.nn.sigmoid(x.mean((1, 2))) @ dense.T))
    np.testing.assert_allclose(quantized(X), twin, atol=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.quantize(X, 0.0), "must be positive"),
        (lambda: ops.quantize(X, 1.0, 300), "zero point is 300"),
        (lambda: ops.relu6(X), "call `qjax.ops.quantize` first"),
        (lambda: ops.apply("ADD", *[ops.quantize(X, 1.0)] * 2), "needs the `scale`"),
        (lambda: ops.apply("RELU6", ops.quantize(X, 1.0), slope=1), "no attribute slope"),
        (lambda: ops.conv_2d(ops.quantize(X[..., :2], 1.0), W, scale=1.0), "CONV_2D: weights of shape"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(QjaxError, match=message):
        call()
