"""`calibrate` mends a transformer with outliers, and what it chooses is exact, stays on the NPU and trains."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import qjax
from qjax import training
from qjax.training.calibration.remedies.transformers import remedies
from support.promise import assert_exact, decibels

DEPTH, TOKENS = 16, 8
U55, U85 = "ethos-u55-128", "ethos-u85-256"


class Block(nnx.Module):
    """Pre-norm attention and a post-norm MLP. One token has a huge channel, and one norm a huge gain."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.positions = nnx.Param(jnp.zeros((TOKENS, DEPTH)).at[2, 5].set(300))
        self.norm, self.post_norm = nnx.RMSNorm(DEPTH, rngs=rngs), nnx.LayerNorm(DEPTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, DEPTH, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(DEPTH, 32, rngs=rngs), nnx.Linear(32, DEPTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.post_norm.scale[...] = self.post_norm.scale[...].at[7].set(60)
        self.up.kernel[...] = self.up.kernel[...].at[7].divide(60)

    def __call__(self, x):
        x = x + self.positions[...]
        x = x + self.attention(self.norm(x), mask=np.tri(TOKENS, dtype=bool))
        hidden = self.up(self.dropout(self.post_norm(x)))
        return self.down(jax.nn.gelu(hidden, approximate=False))


@pytest.fixture(scope="module")
def model():
    block = Block()
    block.eval()
    return block


X, UNSEEN = np.random.default_rng(0).normal(size=(2, 32, TOKENS, DEPTH)).astype(np.float32)


def with_rungs(net, rungs, without=None):
    decisions = [one for remedy in rungs for one in remedy.decisions if one.kind != without]
    return net.in_formats(net.plan.formats.with_decisions(decisions))


def frozen_decibels(net, params, expected):
    graph = net.freeze(params)
    return decibels(graph.outputs[0].dequantize(graph(graph.inputs[0].quantize(UNSEEN))), expected)


def test_every_rung_stays_on_the_npu(model):
    net = qjax.trace(model, X, target=U85)
    ladder = remedies(net)
    assert len(ladder) == 3
    assert "2 norms" in ladder[0].description
    assert qjax.check(with_rungs(net, ladder).skeleton).ok


def test_named_formats_are_left_alone(model):
    net = qjax.trace(model, X, target=U85, activations={"up": "int8", "norm": "int8"})
    wide = with_rungs(net, remedies(net))
    named = [node for node in wide.plan.graph.nodes if node.name in ("up", "norm", "norm/rsqrt", "norm/mean")]
    assert [node.output.dtype for node in named] == [np.int8] * 4
    assert not wide.plan.smoothing


def test_a_classifier_has_no_rungs():
    assert remedies(qjax.trace(lambda x: jax.nn.softmax(x @ np.ones((DEPTH, 3), np.float32)), X)) == []


@pytest.mark.slow
def test_calibration_mends_a_transformer_that_then_trains(model):
    net = qjax.trace(model, X, target=U55)
    params, expected = training.calibrate(net, X), model(UNSEEN)
    assert frozen_decibels(net, training.calibrate(net, X, repair=False), expected) < 8
    assert frozen_decibels(net, params, expected) > 20
    assert qjax.check(net.freeze(params)).ok

    first, _ = remedies(net)  # This NPU multiplies two activations only in int8.
    unsmoothed = with_rungs(net, [first], without="smoothing")
    assert net.for_params(params).plan.smoothing
    assert frozen_decibels(unsmoothed, training.calibrate(unsmoothed, X, repair=False), expected) < 14

    def loss(forward, params):
        outputs = forward(params, X)
        return jnp.square(outputs - UNSEEN).mean(), outputs

    found, outputs = jax.jit(jax.grad(lambda p: loss(net.apply, p), has_aux=True))(params)
    wanted, _ = jax.jit(jax.grad(lambda p: loss(net.apply_float, p), has_aux=True))(params)
    for layer in ("norm", "post_norm", "up", "down"):
        assert decibels(found["model"][layer], wanted["model"][layer]) > 12
    assert_exact(net, params, X, trained=outputs)

    # The remedies add ranges, and `stats` must still go round a training loop.
    _, stats = jax.eval_shape(net.train_apply, params, net.stats, jax.random.key(0), X)
    assert jax.tree.map(np.shape, stats) == jax.tree.map(np.shape, net.stats)
