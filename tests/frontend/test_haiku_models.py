"""Haiku's transformed functions, with and without state. The oracle is Haiku itself."""

import functools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import QjaxError, training
from support.promise import decibels

RNG = np.random.default_rng(0)
X = RNG.normal(size=(16, 4)).astype(np.float32)
KEY = jax.random.key(0)


def initial(transformed, *arguments):
    """What `init` gives, with values that NumPy draws."""

    def drawn(like):
        return RNG.uniform(0.2, 1, like.shape).astype(like.dtype) if like.dtype.kind == "f" else np.int32(50)

    return jax.tree.map(drawn, jax.eval_shape(lambda: transformed.init(KEY, *arguments)))


def test_a_function_without_state():
    transformed = hk.transform(lambda x: hk.nets.MLP([4, 4])(x))
    params = initial(transformed, X)
    for model in (transformed, transformed.apply, hk.without_apply_rng(transformed).apply):
        net = qjax.trace(model, X, params=params)
        assert [node.name for node in net.skeleton.nodes] == ["mlp/~/linear_0", "mlp/~/linear_1"]
        jax.tree.map(np.testing.assert_array_equal, net.to_model(net.params), params)
    np.testing.assert_allclose(net.apply_float(net.params, X), transformed.apply(params, None, X), atol=1e-5)


@hk.transform_with_state
def normalising(x, is_training):
    y = hk.BatchNorm(True, True, 0.75)(hk.Linear(4)(x), is_training)
    z = hk.Linear(4)(y)
    return y, hk.dropout(hk.next_rng_key(), 0.5, z) if is_training else z


def test_statistics_are_no_parameters():
    params, state = initial(normalising, X, True)
    net = qjax.trace(normalising, X, params=(params, state))
    assert jax.tree.structure(net.params["model"]) == jax.tree.structure(params)
    jax.tree.map(np.testing.assert_array_equal, net.to_model(net.params), (params, state))
    expected, _ = normalising.apply(params, state, None, X, False)
    assert decibels(net.apply_float(net.params, X), expected) > 100
    with pytest.raises(QjaxError, match=r"params=\(params, state\)"):
        qjax.trace(normalising, X, params=params)


def test_state_that_a_call_writes_is_carried():
    @hk.transform_with_state
    def smoothing(x):
        level = 0.5 * hk.get_state("level", (1, 4), init=jnp.zeros) + hk.Linear(4)(x)
        hk.set_state("level", level)
        return level

    variables = initial(smoothing, X[:1])
    net = qjax.trace(smoothing, X[:1], params=variables)
    np.testing.assert_array_equal(net.init_state()["~/level"], variables[1]["~"]["level"])


@pytest.mark.slow
def test_training_mode_follows_haiku():
    params, state = initial(normalising, X, True)
    for average in state.values():
        average["hidden"] = average["average"]  # As after many steps.
    net = qjax.trace(functools.partial(normalising.apply, is_training=False), X, params=(params, state))
    (outputs, dropped), stats = jax.jit(net.train_apply)(training.calibrate(net, [X]), net.stats, KEY, X)
    (expected, _), after = jax.jit(normalising.apply, static_argnums=4)(params, state, KEY, X, True)
    assert decibels(outputs, expected) > 30
    assert 0.3 < np.mean(dropped == 0) < 0.7
    for name, ours in net.with_stats(stats).to_model(net.params)[1].items():
        for part in ("average", "hidden"):
            np.testing.assert_allclose(ours[part], after[name][part], atol=0.02)
