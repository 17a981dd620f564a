"""`train_apply` against Flax itself in training mode."""

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import qjax
from qjax import QjaxError, training
from support.models import Conv, Linear, as_if_trained
from support.promise import decibels

RNG = np.random.default_rng(0)
KEY = jax.random.key(0)
ROWS = (RNG.normal(size=(32, 4)) * [1, 2, 3, 4] + 2).astype(np.float32)
IMAGES = (RNG.normal(size=(16, 4, 4, 1)) * 3 + 2).astype(np.float32)


class Model(nnx.Module):
    """Layers by name, and a function that calls them."""

    def __init__(self, call, **layers):
        self.call = call
        for name, layer in layers.items():
            setattr(self, name, layer)

    def __call__(self, x):
        return self.call(self, x)


def dense(inputs=4, outputs=4):
    return Linear(inputs, outputs, rngs=nnx.Rngs(int(RNG.integers(1000))))


def norm(features=4, momentum=0.6, **options):
    return nnx.BatchNorm(features, momentum=momentum, rngs=nnx.Rngs(0), **options)


def dropout(rate=0.5, **options):
    return nnx.Dropout(rate, **options)


def calibrated(model, x, **options):
    net = qjax.trace(model, x[:1], **options)
    return net, training.calibrate(net, [x], "minmax")


def abstractly(model, x, **options):
    """Runs `train_apply` as far as a refusal would come."""
    net, params = calibrated(model, x, **options)
    return jax.eval_shape(net.train_apply, params, net.stats, KEY, x)


def assert_statistics(found, expected):
    """They are measured on rounded activations, so they have as much noise as those."""
    close = jax.tree.map(lambda a, b: np.linalg.norm(a - b) <= 0.03 * np.linalg.norm(b), found, expected)
    assert jax.tree.all(close), close


def statistics_of(module):
    return nnx.to_pure_dict(nnx.state(module, nnx.BatchStat))


def folded_and_not():
    def call(m, x):
        x = nnx.relu(m.folded(m.conv(m.single(x))))
        x = m.rows(m.after_sum(x + jnp.tanh(x)))
        return m.second(m.first(m.head(x.mean((1, 2)))))

    norms = {"single": norm(1, 0.9), "folded": norm(3, 0.5), "after_sum": norm(3), "rows": norm(4, axis=1)}
    conv = Conv(1, 3, (3, 3), rngs=nnx.Rngs(0))
    return Model(call, conv=conv, head=dense(3), first=norm(), second=norm(), **norms), IMAGES


def shared_and_frozen():
    def call(m, x):
        x = nnx.relu(m.frozen(m.first(x), use_running_average=True))
        both = m.twice(m.shared(x)) + m.twice(m.shared(x * x / 4))
        return m.twice(m.last(both), use_running_average=True)

    return Model(call, first=dense(), shared=dense(), last=dense(), frozen=norm(), twice=norm()), ROWS


def scanned():
    def block(m, x):
        return jnp.tanh(m.norm(m.dense(x)))

    def call(m, x):
        return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, m.blocks)

    blocks = [Model(block, dense=dense(), norm=norm()) for _ in range(2)]
    stacked = nnx.merge(
        nnx.graphdef(blocks[0]), jax.tree.map(lambda *x: jnp.stack(x), *map(nnx.state, blocks))
    )
    return Model(call, blocks=stacked), ROWS


def masked():
    def call(m, x):
        return m.norm(m.dense(x), mask=x[:, :1] != 0)

    return Model(call, dense=dense(), norm=norm()), ROWS * (np.arange(32) % 2)[:, None].astype(np.float32)


def cropped():
    up = nnx.ConvTranspose(1, 2, (3, 3), strides=2, padding="VALID", rngs=nnx.Rngs(0))
    return Model(lambda m, x: m.norm(m.up(x)[:, 2:-2, 2:-2]), up=up, norm=norm(2)), IMAGES


@pytest.mark.parametrize(
    "make",
    [
        folded_and_not,
        *(pytest.param(m, marks=pytest.mark.slow) for m in (shared_and_frozen, scanned, masked, cropped)),
    ],
)
def test_the_first_step_gives_the_outputs_and_statistics_of_nnx(make):
    model, x = make()
    net, params = calibrated(as_if_trained(model), x)
    outputs, stats = net.train_apply(params, net.stats, KEY, x)
    model.train()
    assert decibels(outputs, nnx.jit(lambda model: model(x))(model)) > 25
    assert_statistics(stats["model"], statistics_of(model))


@pytest.mark.slow
def test_gradients_pass_through_the_statistics_of_the_batch():
    model = as_if_trained(nnx.Sequential(dense(), norm(), jnp.tanh, dense()))
    net, params = calibrated(model, ROWS, weights="float32", activations="float32")
    weights = RNG.normal(size=ROWS.shape)
    ours = jax.grad(lambda p: (net.train_apply(p, net.stats, KEY, ROWS)[0] * weights).sum())(params)["model"]
    model.train()
    theirs = nnx.to_pure_dict(nnx.grad(lambda model: (model(ROWS) * weights).sum())(model))
    assert decibels(*(jnp.concatenate([x.ravel() for x in jax.tree.leaves(g)]) for g in (ours, theirs))) > 80


def test_a_part_left_in_evaluation_mode_stays_frozen():
    model = Model(
        lambda m, x: m.head(m.body(x)), body=nnx.Sequential(dense(), norm(), dropout()), head=norm()
    )
    model.body.eval()
    net, params = calibrated(model, ROWS)
    outputs, stats = net.train_apply(params, net.stats, KEY, ROWS)
    assert decibels(outputs, model(ROWS)) > 25
    assert_statistics(stats["model"], statistics_of(model))


class LinenNet(linen.Module):
    rate: float = 0.0

    @linen.compact
    def __call__(self, x, train=False):
        x = linen.relu(linen.BatchNorm(True, name="stem")(linen.Dense(4)(x)))
        x = linen.BatchNorm(momentum=0.7, name="top")(linen.Dense(16)(x), not train)
        return linen.Dropout(self.rate)(x, deterministic=False) if train else x


@pytest.mark.slow
def test_linen_has_its_own_momentum_and_dropout_and_can_be_frozen_by_name():
    module = LinenNet(0.25)
    variables = module.init(KEY, ROWS)
    net, params = calibrated(jax.jit(module.apply), ROWS, params=variables, batch_norms={"stem": "frozen"})
    outputs, stats = net.train_apply(params, net.stats, KEY, ROWS)
    expected, after = LinenNet().apply(variables, ROWS, train=True, mutable="batch_stats")
    assert np.mean(outputs == 0) == pytest.approx(0.25, abs=0.06)
    assert decibels(outputs, np.where(outputs == 0, 0, expected / 0.75)) > 25
    assert_statistics(stats["model"], after)


@pytest.mark.slow
def test_dropout_acts_on_its_own_branch_and_is_not_clipped():
    def call(m, x):
        y = jnp.tanh(x)
        dropped = m.drop(y)
        hidden = nnx.relu(m.drop(m.first(x)))
        return y, dropped, y + dropped, m.second(dropped), hidden, m.again(m.drop(y) * 3), m.shared(y)

    layers = {
        "first": dense(),
        "second": dense(),
        "again": dropout(0.2),
        "shared": dropout(broadcast_dims=[0]),
    }
    model = Model(call, drop=dropout(), **layers)
    net, params = calibrated(model, ROWS, weights={"first": "int7"})
    (y, dropped, total, second, hidden, twice, shared), _ = net.train_apply(params, net.stats, KEY, ROWS)
    assert decibels(y, np.tanh(ROWS)) > 30
    np.testing.assert_array_equal(dropped, np.where(dropped == 0, 0, 2 * y))
    assert decibels((total, second), (y + dropped, model.second(dropped))) > 30
    assert decibels(hidden, np.where(hidden == 0, 0, 2 * nnx.relu(model.first(ROWS)))) > 25
    assert decibels(twice, np.where(twice == 0, 0, y * 7.5)) > 30
    assert [np.mean(x == 0) for x in (dropped, twice)] == pytest.approx([0.5, 0.6], abs=0.12)
    assert len(np.unique(shared[(y != 0).all(1)] == 0, axis=0)) == 1


def test_dropout_before_a_folded_batch_norm_counts_in_its_statistics():
    model = nnx.Sequential(dense(), dropout(rngs=nnx.Rngs(0)), norm(momentum=0.0))
    x = np.tile(ROWS, (128, 1))
    net, params = calibrated(model, x[:32])
    _, stats = net.train_apply(params, net.stats, KEY, x)
    model(x)
    np.testing.assert_allclose(stats["model"]["layers"][2]["var"], model.layers[2].var[...], rtol=0.1)


class Whitening(nnx.Module):
    def __init__(self):
        self.centre, self.use_running_average = nnx.BatchStat(jnp.ones(4)), True

    def __call__(self, x):
        if not self.use_running_average:
            self.centre[...] = (self.centre[...] + x.mean(0)) / 2
        return x - self.centre[...]


def two_ways(x, train=False):
    return jnp.tanh(x) if train else jax.nn.sigmoid(x)


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (Whitening, {}, "updates centre in a way of its own"),
        (lambda: two_ways, {}, r"test_training_mode.py:\d+ .* differs from inference"),
        (lambda: Model(lambda m, x: jax.vmap(m.norm)(x), norm=norm()), {}, "mapped by `vmap`"),
        (lambda: nnx.Sequential(dense(), dropout(), norm()), {"weights": "int4"}, "cannot round its weights"),
        (
            lambda: eqx.nn.Sequential([eqx.nn.Linear(4, 2, key=KEY), eqx.nn.Dropout(inference=True)]),
            {},
            "is Equinox's",
        ),
        (norm, {"batch_norms": {"stem": "frozen"}}, "matches no layer"),
        (norm, {"batch_norms": {"*": "off"}}, "must be 'frozen' or a momentum"),
    ],
    ids=["own statistics", "own branch", "vmap", "narrow weights", "equinox", "pattern", "value"],
)
def test_what_cannot_be_reproduced_is_refused(make, options, cause):
    with pytest.raises(QjaxError, match=cause):
        abstractly(make(), ROWS, **options)


def like_keras(variables, x):
    (kernel, gamma, beta), (mean, variance) = variables
    factor = jax.lax.rsqrt(variance + 1e-3) * gamma
    return x @ kernel * factor + (-mean * factor + beta)


def like_haiku(variables, x):
    params, state = variables
    factor = params["bn"]["scale"] * jax.lax.rsqrt(state["bn/~/var_ema"]["average"] + 1e-3)
    return (x @ params["linear"]["w"] - state["bn/~/mean_ema"]["average"]) * factor + params["bn"]["offset"]


def folded_by_hand(p, x):
    factor = p["g"] / jnp.sqrt(p["sigma2"] + 1e-3)
    return x @ (p["w"] * factor) + (p["b"] - p["mu"] * factor)


def with_unread_averages(variables, x):
    """Keras's `Normalization` reads copies of its variables, and `renorm` has some for training alone."""
    (kernel, gamma, beta), _ = variables
    return x @ kernel * gamma + beta


def with_a_moving_average(variables, x):
    (kernel, gamma, beta), state = variables
    return (x - state["ema"]["average"]) @ kernel * gamma + beta


KERNEL = RNG.normal(size=(4, 4)).astype(np.float32)
GAMMA, BETA, MEAN, VARIANCE = RNG.uniform(0.5, 2, (4, 4)).astype(np.float32)
KERAS = [KERNEL, GAMMA, BETA], [MEAN, VARIANCE]
HAIKU = (
    {"linear": {"w": KERNEL}, "bn": {"scale": GAMMA, "offset": BETA}},
    {f"bn/~/{name}_ema": {"average": x, "hidden": x} for name, x in (("mean", MEAN), ("var", VARIANCE))},
)


@pytest.mark.parametrize(
    ("function", "variables"),
    [
        (like_keras, KERAS),
        (like_haiku, HAIKU),
        (with_unread_averages, KERAS),
        (
            with_a_moving_average,
            (KERAS[0], {"ema": {"average": MEAN, "hidden": VARIANCE, "counter": np.array(3)}}),
        ),
        (folded_by_hand, {"w": KERNEL, "g": GAMMA, "b": BETA, "mu": MEAN, "sigma2": VARIANCE}),
    ],
)
def test_running_statistics_are_no_parameters_whatever_they_are_called(function, variables):
    net = qjax.trace(function, ROWS[:1], params=variables)
    trained, kept = (
        {x.tobytes() for x in jax.tree.leaves(tree["model"])} for tree in (net.params, net.stats)
    )
    assert trained == {x.tobytes() for x in (KERNEL, GAMMA, BETA)}
    assert kept == {MEAN.tobytes(), VARIANCE.tobytes()}


def test_a_batch_norm_of_another_library_is_live_once_its_momentum_is_stated():
    with pytest.raises(QjaxError, match="cannot tell how training updates them"):
        abstractly(like_keras, ROWS, params=KERAS)
    net, params = calibrated(like_keras, ROWS, params=KERAS, batch_norms={"*": 0.75})
    outputs, stats = net.train_apply(params, net.stats, KEY, ROWS)
    mean, variance = (ROWS @ KERNEL).mean(0), (ROWS @ KERNEL).var(0)
    assert decibels(outputs, like_keras((KERAS[0], [mean, variance]), ROWS)) > 30
    assert_statistics(stats["model"][1], [0.75 * MEAN + mean / 4, 0.75 * VARIANCE + variance / 4])


def test_nnx_optimizer_is_refused_a_net_but_not_a_module_that_holds_one():
    net = qjax.trace(jnp.tanh, ROWS[:1])
    with pytest.raises(QjaxError, match="a net holds no parameters"):
        nnx.Optimizer(net, optax.sgd(0.1), wrt=nnx.Param)
    holder = Model(None, net=net, head=dense())
    nnx.Optimizer(holder, optax.sgd(0.1), wrt=nnx.Param)
    assert nnx.clone(holder).net is net
