"""`fit_with_stats(frozen=...)` holds the moving ranges of the frozen layers."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import qjax
from qjax import QjaxError, training
from support.models import Linear

X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)


class Model(nnx.Module):
    def __init__(self):
        self.backbone, self.head = Linear(4, 8, rngs=nnx.Rngs(0)), Linear(8, 2, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.head(nnx.relu(self.backbone(x)))


@pytest.fixture(scope="module")
def calibrated():
    net = qjax.trace(Model(), X[:1])
    return net, training.calibrate(net, [X])


def formats(net, params, stats):
    """Those of the input, the backbone's result and the head's."""
    graph = net.with_stats(stats).freeze(params)
    return [(t.scale, t.zero_point) for t in (graph.inputs[0], graph.nodes[0].output, graph.outputs[0])]


@pytest.mark.slow
def test_frozen_layers_keep_their_ranges(calibrated, tmp_path):
    net, params = calibrated
    move = jax.jit(lambda stats, x: net.train_apply(params, stats, jax.random.key(0), x)[1])

    def loss(params, stats, key, x):
        y, stats = net.train_apply(params, stats, key, x)
        return y.mean(), stats, {"outputs": y[0, 0]}

    def fit(stats, steps, **options):
        data, still = [(5 * X,)] * steps, optax.sgd(0.0)
        return training.fit_with_stats(params, stats, loss, data, still, frozen="backbone", **options)[1]

    history, start = training.History(), formats(net, params, net.stats)
    held = fit(net.stats, 2, history=history, checkpoint=tmp_path)
    found = formats(net, params, held)
    assert found[:2] == start[:2]
    assert found[2][0] > 2 * start[2][0]
    # The step itself ran in the held ranges, which clip this batch.
    assert history.training["outputs"][-1] == net.with_stats(held).apply(params, 5 * X)[0, 0]
    assert formats(*training.restore(tmp_path, net), training.restore(tmp_path, net)[0].stats) == found

    # Let go, they start from the next batch. Held again, they keep that average.
    moved = move(held, 3 * X)
    assert formats(net, params, moved)[:2] == formats(net, params, move(net.stats, 3 * X))[:2] != start[:2]
    assert formats(net, params, fit(moved, 1))[:2] == formats(net, params, moved)[:2]


def test_statistics_that_fit_two_nets_are_refused(calibrated):
    net, params = calibrated

    def loss(params, stats, key, x):
        y, stats = net.train_apply(params["a"], stats, key, x)
        return y.mean(), stats

    with pytest.raises(QjaxError, match="cannot tell which net stats belongs to"):
        training.fit_with_stats(
            {"a": params, "b": params}, net.stats, loss, [(X,)], optax.sgd(0.1), frozen="a/backbone"
        )
