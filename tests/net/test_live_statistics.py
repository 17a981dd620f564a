"""`train_apply`: BatchNorm on the batch's statistics, dropout and moving ranges."""

import itertools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import qjax
from qjax import QjaxError, training
from support.models import ConvBlock, Linear
from support.promise import assert_exact, decibels

RNG = np.random.default_rng(0)
Y = np.arange(48) % 3
X = (RNG.normal(0, 1, (48, 6, 6, 2)) + RNG.normal(0, 1, (3, 6, 6, 2))[Y]).astype(np.float32) * 20 + 10


class Small(nnx.Module):
    def __init__(self, rate):
        rngs = nnx.Rngs(0)
        self.block = ConvBlock(2, 6, rngs, stride=2)
        self.block.norm.momentum = 0.8
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.head = Linear(54, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.block(x).reshape(len(x), -1)))


def untrained(model):
    model.eval()
    net = qjax.trace(model, X[:1])
    return net, training.calibrate(net, [X])


def test_statistics_and_outputs_are_those_of_flax_in_training_mode():
    model = Small(0.0)
    net, params = untrained(model)
    stats = net.stats
    model.train()
    for _ in range(6):
        outputs, stats = net.train_apply(params, stats, jax.random.key(0), X)
        expected = model(X)
    # Calibration saw activations twenty times as large, so this also needs the ranges to have moved.
    assert decibels(outputs, expected) > 30
    ours = net.with_stats(stats).to_model(params).block.norm
    np.testing.assert_allclose(ours.mean[...], model.block.norm.mean[...], atol=0.2)
    np.testing.assert_allclose(ours.var[...], model.block.norm.var[...], rtol=0.02)


@pytest.mark.filterwarnings("error::qjax.QjaxWarning")
def test_dropout_follows_the_key_and_differs_between_samples():
    model = nnx.Sequential(Linear(2, 64, rngs=nnx.Rngs(0)), nnx.sigmoid, nnx.Dropout(0.25, rngs=nnx.Rngs(0)))
    model.eval()
    x = np.full((32, 2), 0.1, np.float32)
    net = qjax.trace(model, x[:1])
    params = training.calibrate(net, [x], repair=False)
    first, again, other = (
        np.asarray(net.train_apply(params, net.stats, jax.random.key(seed), x, moving_ranges=False)[0])
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert not np.array_equal(first[0], first[1])
    assert np.mean(first == 0) == pytest.approx(0.25, abs=0.03)
    assert first.mean() == pytest.approx(float(net.apply(params, x).mean()), rel=0.05)


@pytest.mark.slow
def test_a_model_trains_from_scratch_and_freezes_exactly():
    net, params = untrained(Small(0.1))

    def loss(params, stats, key, x, y):
        logits, stats = net.train_apply(params, stats, key, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), stats

    params, stats = training.fit_with_stats(
        params, net.stats, loss, itertools.repeat((X, Y)), optax.adam(1e-2), steps=60
    )
    graph = assert_exact(net.with_stats(stats), params, X)
    assert np.mean(np.argmax(graph(graph.inputs[0].quantize(X)), axis=1) == Y) == 1
    with pytest.raises(QjaxError, match="not this net's"):
        net.with_stats(stats["model"])
