"""`evaluate` and `sensitivity`, on models whose faults are known."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from training_cases import classifier, correlated, dense_params, integer_outputs, mlp, normal

import qjax
from qjax import QjaxError, export, training
from qjax.net.formats import Decision
from qjax.training.analysis import attribution

X = correlated(4, 70)


def share(found, wanted):
    wanted = np.asarray(wanted, np.float64).reshape(-1, wanted.shape[-1])
    return np.square(np.reshape(found, wanted.shape) - wanted).mean() / wanted.var(0).mean()


def test_the_figures_are_those_of_the_frozen_graph_and_the_users_function():
    net, params, _ = classifier()
    found, wanted = np.asarray(integer_outputs(net, params, X)), np.asarray(mlp(params["model"], X))
    labels = np.where(np.arange(70) % 4, wanted.argmax(1), 0)
    result = training.evaluate(net, params, iter([X[:5], X[5:]]), labels)
    assert result.error == pytest.approx(share(found, wanted), rel=1e-3)
    assert result.agreement == np.mean(found.argmax(1) == wanted.argmax(1))
    assert result.score == np.mean(found.argmax(1) == labels)
    assert result.float_score == np.mean(wanted.argmax(1) == labels) < 1
    for form in ([labels[:5], labels[5:]], labels.tolist(), np.eye(4)[labels], labels[:, None]):
        assert training.evaluate(net, params, [X[:5], X[5:]], form) == result
    median = training.evaluate(net, params, [X], labels, lambda y, labels: np.median(y[labels == 0]))
    assert median.score == pytest.approx(np.median(found[labels == 0]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": np.zeros(69)}, "69 labels"),
        ({"labels": np.zeros(71)}, "70 samples"),
        ({"labels": np.full(70, 4)}, "classes 0 to 3"),
        ({"labels": np.zeros((70, 4))}, "do not fit"),
        ({"labels": ["cat"] * 70}, "class numbers"),
        ({"labels": 3}, "must be an array"),
        ({"metric": np.mean}, "needs `labels`"),
        ({"labels": np.zeros(70), "metric": lambda y, labels: y}, "one number"),
    ],
)
def test_labels_that_do_not_fit_are_refused(arguments, message):
    with pytest.raises(QjaxError, match=message):
        training.evaluate(*classifier()[:2], [X], **arguments)


def test_the_error_of_weights_is_that_of_the_users_function_with_just_those_rounded():
    net, params, _ = classifier()
    layers = training.sensitivity(net, params, [X])
    _, kernel, bias = net.freeze(params).nodes[0].inputs
    rounded = {"kernel": kernel.dequantize(kernel.data).T, "bias": bias.dequantize(bias.data)}
    alone = share(mlp({**params["model"], "layer0": rounded}, X), mlp(params["model"], X))
    assert {layer.name: layer.weights for layer in layers}["layer0"] == pytest.approx(alone, rel=1e-3)
    assert {layer.name for layer in layers} == {"input", "layer0", "layer1"}
    assert layers[0].error >= layers[1].error >= layers[2].error > 0


def calibrated(model, *inputs, **options):
    net = qjax.trace(model, *(x[:1] for x in inputs), activations="int8", **options)
    return net, training.calibrate(net, [inputs], "minmax", repair=False)


@pytest.fixture
def few_passes(monkeypatch):
    """As for a large model."""
    monkeypatch.setattr(attribution, "WORK", 0)
    monkeypatch.setattr(attribution, "FEWEST_PASSES", 1)


@pytest.mark.slow
def test_a_norm_is_blamed_on_its_squares_and_not_on_the_root_that_magnifies_their_error(few_passes):
    def model(params, x):
        x = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
        return mlp(params, x[:, 1:])

    x = normal(0, 32, 4, 16)
    x[:, 0, 0] = 22
    net, params = calibrated(model, x, params=dense_params(16, 4))
    layers = training.sensitivity(net, params, [x])
    assert layers[0].name == net.plan.graph.nodes[0].name and layers[0].op == "MUL"
    assert layers[0].db == pytest.approx(training.evaluate(net, params, [x]).db, abs=3)
    assert all(layer.db > layers[0].db + 15 for layer in layers if layer.op == "RSQRT")


@pytest.mark.slow
def test_a_cause_that_no_gradient_shows_is_found(few_passes):
    def model(params, x, pressure):
        return {"y": jnp.where(pressure > 1013, mlp(params, x), 0.0)}

    pressure = 1013 + normal(1, 70, 4)
    net, params = calibrated(model, X, pressure, params=dense_params(16, 4))
    worst = training.sensitivity(net, params, [(X, pressure)])[0]
    assert (worst.name, worst.op) == (net.plan.graph.inputs[1].name, "input")
    assert worst.db == pytest.approx(training.evaluate(net, params, [(X, pressure)]).db, abs=3)


@pytest.mark.slow
def test_estimates_are_near_the_measurements(request):
    net, params, _ = classifier()
    measured = {layer.name: layer for layer in training.sensitivity(net, params, [X])}
    request.getfixturevalue("few_passes")
    for layer in training.sensitivity(net, params, [X]):
        assert layer.weights == pytest.approx(measured[layer.name].weights, rel=0.15)
        assert layer.activations == pytest.approx(measured[layer.name].activations, rel=0.15)


class Smoother(nnx.Module):
    def __init__(self):
        self.level = nnx.Cache(jnp.zeros((1, 4)))

    def __call__(self, x):
        self.level[...] = 0.98 * self.level[...] + 0.02 * x
        return self.level[...]


@pytest.mark.slow
def test_the_error_of_a_state_piles_up_over_frames():
    frames = normal(0, 1, 8, 4) + normal(1, 100, 8, 4)
    net = qjax.trace(Smoother(), frames[0], activations="int8")
    params = training.calibrate(net, list(frames))
    _, found = jax.lax.scan(functools.partial(net.step, params), net.init_state(8), frames)
    _, wanted = jax.lax.scan(lambda level, x: (0.98 * level + 0.02 * x,) * 2, np.zeros((8, 4), "f4"), frames)
    result = training.evaluate(net, params, list(frames))
    assert result.error == pytest.approx(share(found, wanted), rel=1e-3)
    # One rounding of the state alone would leave about 45 dB.
    worst = training.sensitivity(net, params, list(frames))[0]
    assert worst.op != "input" and worst.db < 35


@pytest.mark.slow
def test_decisions_in_the_recipe_are_followed_and_a_loaded_file_is_measured(tmp_path):
    net = qjax.trace(mlp, X[:1], params=dense_params(16, 24, 4))
    decisions = [Decision("activations", node.output.name, "int16") for node in net.source.graph.nodes]
    wide = training.calibrate(net.in_formats(net.plan.formats.with_decisions(decisions)), [X])
    assert all(
        layer.activations < 1e-3 * layer.weights + 1e-7 for layer in training.sensitivity(net, wide, [X])
    )
    plain = training.calibrate(net, [X])
    assert training.evaluate(net, wide, [X]).db > training.evaluate(net, plain, [X]).db + 2

    export.save(net.freeze(plain), tmp_path / "model.tflite")
    loaded = qjax.trace(export.load(tmp_path / "model.tflite"))
    layers = training.sensitivity(loaded, loaded.params, [X])
    assert max(layer.weights for layer in layers) < 1e-10
    total = training.evaluate(loaded, loaded.params, [X]).error
    assert sum(layer.error for layer in layers) == pytest.approx(total, rel=0.25)


@pytest.mark.slow
def test_a_layer_is_not_blamed_for_cancelling_an_earlier_ones_error():
    x = correlated(0, 256)
    net = qjax.trace(mlp, x[:1], params=dense_params(16, 24, 4), weights={"layer0": "int2", "layer1": "int7"})
    errors = {one.name: one.weights for one in training.sensitivity(net, training.calibrate(net, [x]), [x])}
    assert errors["layer1"] < 0.1 * errors["layer0"]
