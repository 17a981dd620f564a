"""Layers that start at zero or grow a hundredfold train as they do in float, in a loop of the user's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import qjax
from qjax import QjaxError, QjaxWarning, export, training
from support.promise import assert_exact


def normal(seed, *shape, size=1.0):
    return np.random.default_rng(seed).normal(0, size, shape).astype(np.float32)


def layer(seed, inputs, outputs, size=None):
    size = inputs**-0.5 if size is None else size
    return {"w": normal(seed, inputs, outputs, size=size), "b": np.zeros(outputs, np.float32)}


def dense(params, x):
    return x @ params["w"] + params["b"]


def mlp(params, x):
    for index, name in enumerate(sorted(params)):
        x = dense(params[name], jax.nn.relu(x) if index else x)
    return x


def residual(params, x):
    x = jax.nn.relu(dense(params["stem"], x))
    return dense(params["head"], x + params["gain"] * dense(params["branch"], x))


X = normal(0, 512, 16)
LABELS = np.arange(512) % 10
FEATURES = np.maximum((normal(1, 10, 16)[LABELS] + 0.7 * X) @ normal(2, 16, 128, size=0.25) + 0.5, 0)
TARGETS = np.tanh(X @ normal(3, 16, 8, size=0.3)) @ normal(4, 8, 4, size=0.6)
MODELS = {
    "head": (mlp, FEATURES, lambda size: {"a": layer(5, 128, 10, size)}),
    "two layers": (mlp, X, lambda size: {"a": layer(5, 16, 32, size or None), "b": layer(6, 32, 4, size)}),
    "five layers": (
        mlp,
        X,
        lambda size: {str(i): layer(i, 32 if i else 16, 4 if i == 4 else 32, size) for i in range(5)},
    ),
    "residual": (
        residual,
        X,
        lambda size: {
            "stem": layer(5, 16, 16),
            "branch": layer(6, 16, 16),
            "gain": normal(7, 16, size=size),
            "head": layer(8, 16, 4),
        },
    ),
}


def loss_of(outputs, targets):
    if targets.ndim == 1:
        return optax.softmax_cross_entropy_with_integer_labels(outputs, targets).mean()
    return jnp.mean((outputs - targets) ** 2)


@functools.cache
def net_of(name, weights="int8"):
    model, x, params = MODELS[name]
    return qjax.trace(model, x[:1], params=params(1.0), weights=weights)


@functools.partial(jax.jit, static_argnums=0)
def outputs_after_training(apply, params, x, targets, is_adam, rate):
    """One program serves SGD and Adam at any rate, so that the cases share it."""
    adam = optax.scale_by_adam()

    def step(carry, number):
        params, state = carry
        rows = (jnp.arange(64) + 64 * number) % len(x)
        gradients = jax.grad(lambda p: loss_of(apply(p, x[rows]), targets[rows]))(params)
        scaled, state = adam.update(gradients, state)
        params = jax.tree.map(lambda p, s, g: p - rate * jnp.where(is_adam, s, g), params, scaled, gradients)
        return (params, state), None

    return apply(jax.lax.scan(step, (params, adam.init(params)), jnp.arange(400))[0][0], x)


def both_trained(name, size, targets, optimizer, rate, weights="int8"):
    (model, x, start), net = MODELS[name], net_of(name, weights)
    params = training.calibrate(net, [x[:256]], params={"model": start(size)})
    rest = x, targets, optimizer == "adam", rate
    return outputs_after_training(net.apply, params, *rest), outputs_after_training(model, start(size), *rest)


@pytest.mark.parametrize("weights", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
@pytest.mark.parametrize("size", [0.0, 0.01, None])
@pytest.mark.parametrize(("optimizer", "rate"), [("adam", 1e-2), ("adam", 1e-3), ("sgd", 0.1)])
def test_a_new_head_classifies_as_in_float(size, optimizer, rate, weights):
    ours, floats = both_trained("head", size, LABELS, optimizer, rate, weights)
    assert np.mean(ours.argmax(1) == LABELS) >= np.mean(floats.argmax(1) == LABELS) - 0.01 > 0.9


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *(("two layers", size) for size in (0.0, 0.02, None)),
        pytest.param("residual", 0.0, marks=pytest.mark.slow),
        pytest.param("five layers", None, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    ("growth", "optimizer", "rate"),
    [(1, "adam", 3e-3), (100, "adam", 2e-2), (1, "sgd", 0.1), (30, "sgd", 1e-3)],
)
def test_regression_reaches_the_float_loss(name, size, growth, optimizer, rate):
    targets = growth * TARGETS
    ours, floats = (loss_of(y, targets) for y in both_trained(name, size, targets, optimizer, rate))
    assert ours <= 1.5 * floats + 0.01 * targets.var()


class ZeroStart(nnx.Module):
    def __init__(self):
        rngs, zeros = nnx.Rngs(0), nnx.initializers.zeros
        self.stem, self.branch = nnx.Linear(16, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, scale_init=zeros, use_running_average=True, rngs=rngs)
        self.after = nnx.Linear(8, 4, bias_init=nnx.initializers.ones, rngs=rngs)
        self.head = nnx.Linear(8, 4, kernel_init=zeros, bias_init=nnx.initializers.normal(), rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.stem(x))
        zero = self.norm(self.branch(x))
        return x + zero, self.after(zero), self.head(x), nnx.softmax(zero)


@pytest.mark.slow
def test_what_starts_at_zero_has_the_float_gradient_and_runs_on_the_device():
    net, x = qjax.trace(ZeroStart(), X[:1]), X[:64]
    params = training.calibrate(net, [2 * X])

    def gradient(apply, params):
        return jax.jit(jax.grad(lambda p: sum(jnp.mean((y - x[:, : y.shape[1]]) ** 2) for y in apply(p, x))))(
            params
        )

    ours, floats = (gradient(apply, params)["model"] for apply in (net.apply, net.apply_float))
    for name, leaf in [("norm", "scale"), ("norm", "bias"), ("head", "kernel"), ("head", "bias")]:
        wanted = floats[name][leaf]
        assert np.linalg.norm(ours[name][leaf] - wanted) < 0.05 * np.linalg.norm(wanted)
    assert not np.any(ours["branch"]["kernel"])
    for size in (0, 1e-12, 1e-7):
        params["model"]["norm"]["scale"] = jnp.full(8, size, np.float32)
        assert_exact(net, params, x)


def test_drift_in_many_layers_does_not_multiply_up():
    start = {f"{i:02}": layer(i, 16, 16, 0.35) for i in range(12)}
    net = qjax.trace(mlp, X[:1], params=start)
    params = training.calibrate(net, [X])
    drifted = {**params, "model": jax.tree.map(lambda leaf: 1.3 * leaf, params["model"])}
    before, after = (net.freeze(p).nodes[-2].output.scale for p in (params, drifted))
    assert 1.3 < after / before < 1.3**4


@pytest.fixture(scope="module")
def integer_file(tmp_path_factory):
    net = qjax.trace(mlp, X[:1], params=MODELS["two layers"][2](None))
    path = tmp_path_factory.mktemp("file") / "model.tflite"
    export.save(net.freeze(training.calibrate(net, [X])), path)
    return export.load(path)


def fine_tuned(net, targets):
    data = [(X, targets)] * 200
    return training.fit(net.params, lambda p, x, y: loss_of(net.apply(p, x), y), data, optax.adam(1e-2))


def test_a_file_widens_its_output_range(integer_file):
    net = qjax.trace(integer_file)
    targets = 3 * net.apply(net.params, X)
    params = fine_tuned(net, targets)
    assert loss_of(net.apply(params, X), targets) < 0.01 * targets.var()
    assert assert_exact(net, params, X).outputs[0].scale > 2.5 * integer_file.outputs[0].scale


def test_an_output_beyond_its_range_can_come_back():
    start = {"a": layer(0, 16, 4)}
    net = qjax.trace(mlp, X[:1], params=start)
    params, far = (
        training.calibrate(net, [X]),
        np.full((1, 16), 3, np.float32) * np.sign(start["a"]["w"][:, 0]),
    )
    assert net.apply(params, far)[0, 0] < 0.8 * net.apply_float(params, far)[0, 0]
    gradient = jax.grad(lambda params: net.apply(params, far)[0, 0])(params)
    np.testing.assert_array_equal(gradient["model"]["a"]["b"], [1, 0, 0, 0])
    assert gradient["ranges"][net.skeleton.outputs[0].name]["stretch"][1] > 0


def test_a_pinned_output_stays_and_says_when_it_holds_training_back(integer_file):
    pin = integer_file.outputs[0].scale, integer_file.outputs[0].zero_point
    net = qjax.trace(integer_file, pin_outputs=pin)
    with pytest.warns(QjaxWarning, match=r"(?s)is pinned to the range .* no longer learn.*pin_outputs"):
        params = fine_tuned(net, 5 * net.apply(net.params, X))
        jax.effects_barrier()
    output = net.freeze(params).outputs[0]
    assert (output.scale, output.zero_point) == pin
    with pytest.raises(QjaxError, match="keeps the types of its outputs"):
        qjax.trace(integer_file, pin_outputs=(*pin, "uint8"))
