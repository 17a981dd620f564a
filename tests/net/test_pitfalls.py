"""Kinds of fault that quantization toolkits are known for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import qjax
from qjax import QjaxWarning, training
from support.models import Conv, ConvBlock, Linear, as_if_trained
from support.oracles import xnnpack
from support.promise import assert_exact, decibels


def images(rng, low=-1, high=1, channels=3):
    return rng.uniform(low, high, (16, 6, 6, channels)).astype(np.float32)


def deployed(model, x, **options):
    """The frozen graph, its outputs and the float model's, once the promise is shown to hold."""
    net = qjax.trace(model, x[:1], **options)
    params = training.calibrate(net, [x])
    outputs = np.asarray(net.apply(params, x))
    graph = assert_exact(net, params, x, trained=outputs)
    assert qjax.check(graph).ok
    return graph, outputs, np.asarray(jax.jit(lambda x: model(x))(x))


def test_batch_norm_is_folded_before_the_weights_are_rounded(rng):
    model = as_if_trained(ConvBlock(3, 3, nnx.Rngs(0), activation=None))
    model.norm.scale[...] = jnp.array([0.01, 10, -1])
    graph, ours, theirs = deployed(model, images(rng), activations="int8")
    assert [node.op for node in graph.nodes] == ["CONV_2D"]
    assert np.abs(graph.nodes[0].inputs[1].data).max(axis=(1, 2, 3)).min() >= 120
    assert decibels(ours, theirs) > 30


def test_batch_norm_that_cannot_fold_stays_on_the_npu(rng):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        lambda x: nnx.max_pool(x, (2, 2)),
        nnx.BatchNorm(3, rngs=rngs),
        Conv(3, 4, (3, 3), rngs=rngs),
        nnx.relu,
        nnx.BatchNorm(4, rngs=rngs),
    )
    _, ours, theirs = deployed(as_if_trained(model), images(rng))
    assert decibels(ours, theirs) > 30


def test_a_concatenation_trains_on_the_scales_that_it_is_deployed_with(rng):
    conv = Conv(3, 3, (3, 3), rngs=nnx.Rngs(0))
    x = images(rng, 0, 1)
    graph, ours, theirs = deployed(lambda x: jnp.concatenate([x, 6 * conv(x)], -1), x, activations="int8")
    (joining,) = (node for node in graph.nodes if node.op == "CONCATENATION")
    assert len({(t.scale, t.zero_point) for t in (*joining.inputs, joining.output)}) == 1
    assert graph.inputs[0].scale < joining.output.scale / 4
    assert decibels(ours, theirs) > 30


def test_a_branch_that_a_concatenation_collapses_is_named(rng):
    class Heads(nnx.Module):
        def __init__(self, rngs):
            self.boxes, self.scores = Linear(3, 4, rngs=rngs), Linear(3, 2, rngs=rngs)

        def __call__(self, x):
            return jnp.concatenate([300 * self.boxes(x), nnx.sigmoid(self.scores(x))], -1)

    x = images(rng)
    with pytest.warns(QjaxWarning, match=r"(?s)scores.*two outputs"):
        training.calibrate(qjax.trace(Heads(nnx.Rngs(0)), x[:1], activations="int8"), [x])


@pytest.mark.parametrize("fill", [-np.inf, -1e9])
def test_padding_with_minus_infinity_leaves_the_range_to_the_data(fill, rng):
    def model(x):
        return nnx.max_pool(jnp.pad(x, ((0, 0), (2, 1), (0, 2), (0, 0)), constant_values=fill), (3, 3))

    graph, ours, theirs = deployed(model, images(rng, -2, -1))
    assert graph.outputs[0].scale < 2.1 / 255
    assert decibels(ours, theirs) > 40


def test_masked_logits_vanish_in_the_softmax(rng):
    mask = np.tril(np.ones((6, 6), bool))
    _, ours, theirs = deployed(
        lambda x: jax.nn.softmax(jnp.where(mask, x, -1e9)), images(rng)[..., 0], target="ethos-u85-256"
    )
    assert not ours[:, ~mask].any()
    assert np.abs(ours - theirs).max() < 0.02


@pytest.mark.slow
def test_a_padding_token_does_not_set_the_range_of_a_layer_norm(rng):
    x = rng.normal(0, 1, (16, 4, 16)).astype(np.float32)
    x[:, -1] = 0
    _, ours, theirs = deployed(nnx.LayerNorm(16, rngs=nnx.Rngs(0)), x)
    assert decibels(ours, theirs) > 28


def test_same_padding_is_real_zero(rng):
    graph, ours, theirs = deployed(Conv(3, 2, (3, 3), rngs=nnx.Rngs(0)), images(rng, 0, 1))
    assert graph.inputs[0].zero_point == -128
    assert decibels(ours, theirs) > 35


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_tiny_dead_and_subnormal_channels_get_valid_scales(activations, rng):
    model = Conv(3, 5, (1, 1), rngs=nnx.Rngs(0))
    model.kernel[...] = jnp.asarray(np.asarray(model.kernel[...]) * np.float32([1e-7, 0, 1e-40, 0, 1]))
    model.bias[...] = jnp.array([5.0, 0, 0, -3, 0])
    x = images(rng)
    graph, ours, theirs = deployed(model, x, activations=activations)
    np.testing.assert_allclose(ours, theirs, atol=0.05)
    for tensor in graph.tensors:
        assert np.all(np.asarray(tensor.scale) >= np.finfo(np.float32).tiny)
    np.testing.assert_allclose(
        graph.outputs[0].dequantize(xnnpack(graph, graph.inputs[0].quantize(x))), theirs, atol=0.08
    )


def test_dense_then_multiply_rounds_as_the_target_does(rng):
    rngs = nnx.Rngs(0)
    wide, single = Linear(8, 64, rngs=rngs), Linear(8, 1, rngs=rngs)
    x = rng.uniform(-1, 1, (512, 8)).astype(np.float32)
    graph, ours, theirs = deployed(lambda x: jnp.square(wide(x) * single(x)), x, activations="int16")
    assert qjax.check(graph).warnings == []
    assert decibels(ours, theirs) > 30
