"""`calibrate` measures its result, mends what it can, and warns of the rest."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import training
from qjax.errors import QjaxWarning
from support.promise import assert_exact

RNG = np.random.default_rng(0)
W1, W2, W3 = (np.float32(RNG.normal(size=s) / np.sqrt(s[0])) for s in [(8, 32), (32, 32), (32, 4)])
SIZE = 128
WINDOW = np.float32(np.hanning(SIZE))
EDGES = np.geomspace(2, SIZE // 2, 14)
MEL = np.float32([np.interp(np.arange(SIZE // 2 + 1), EDGES[i : i + 3], [0, 1, 0]) for i in range(12)]).T
slow = pytest.mark.slow


def noise(seed, count):
    return np.float32(np.random.default_rng(seed).normal(size=(count, 8)))


def amplitudes(seed, count):
    """Over 60 dB."""
    rng = np.random.default_rng(seed)
    return np.float32(rng.choice([-1, 1], (count, 16)) * 10 ** rng.uniform(-3, 0, (count, 16)))


def sounds(seed, count):
    """A tone 30 dB above noise, at a loudness that varies by 40 dB."""
    rng = np.random.default_rng(seed)
    tones = np.sin(rng.uniform(0.1, 3, (count, 1, 1)) * np.arange(SIZE) + rng.uniform(0, 6, (count, 2, 1)))
    return np.float32(10 ** rng.uniform(-2, 0, (count, 1, 1)) * (tones + 0.03 * rng.normal(size=tones.shape)))


def spectrum(x):
    return jnp.abs(jnp.fft.rfft(x * WINDOW))


def with_an_outlier(x):
    """One hidden channel is a thousand times the others, and the next layer makes up for it."""
    gains = np.float32([1000] + [1] * 31)
    return jax.nn.relu(jax.nn.relu(x @ (W1 * gains)) @ (W2 * (gains == 1)[:, None])) @ W3


def case(name, model, data, *marks):
    return pytest.param(model, data, id=name, marks=marks)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        case("log of a square", lambda x: jnp.log(x * x + 1e-8), amplitudes, slow),
        case("log of a magnitude", lambda x: jnp.log(jnp.abs(x) + 1e-5), amplitudes, slow),
        case("log-mel", lambda x: jnp.log(spectrum(x) ** 2 @ MEL + 1e-6), sounds, slow),
        case("decibels", lambda x: 10 * jnp.log10(jnp.maximum(spectrum(x) ** 2 @ MEL, 1e-6)), sounds, slow),
        case("log-mel of magnitudes", lambda x: jnp.log(spectrum(x) @ MEL + 1e-6), sounds, slow),
        case("outlier", with_an_outlier, noise),
    ],
)
def test_a_wide_range_is_kept_on_the_npu(model, data):
    net, unseen = qjax.trace(model, data(0, 1)), data(2, 64)
    with warnings.catch_warnings():
        warnings.simplefilter("error", QjaxWarning)
        params = training.calibrate(net, [data(1, 256)])
    outputs, wanted = net.apply(params, unseen), model(unseen)
    assert np.square(outputs - wanted).mean() < 0.01 * wanted.var(0).mean()
    graph = assert_exact(net, params, unseen, trained=outputs, emulate=model is not with_an_outlier)
    assert set(qjax.check(graph).placement) == {"npu"}
    if model is with_an_outlier:
        assert graph.outputs[0].dtype == np.int8


@slow
def test_the_stages_of_a_logarithm_have_its_gradient():
    def model(x):
        return jnp.log(x * x + 1e-8)

    net, x = qjax.trace(model, amplitudes(0, 1)), amplitudes(2, 64)
    params = training.calibrate(net, [amplitudes(1, 256)])
    found, wanted = jax.grad(lambda x: net.apply(params, x).sum())(x), jax.grad(lambda x: model(x).sum())(x)
    assert np.quantile(np.abs(found / wanted - 1), 0.9) < 0.1


@slow
def test_a_named_format_is_kept_and_the_warning_names_the_layer():
    net = qjax.trace(with_an_outlier, noise(0, 1), activations="int8")
    first = net.skeleton.nodes[0].name
    with pytest.warns(
        QjaxWarning, match=rf"(?s)\d dB at the outputs.*result of .* {first} .*leave out `activations`"
    ):
        params = training.calibrate(net, [noise(1, 256)])
    assert {node.output.dtype.name for node in net.freeze(params).nodes} == {"int8"}


@pytest.mark.parametrize(
    ("data", "cause"),
    [(noise(1, 1), "only 1 sample"), (np.ones((32, 8), "f4"), "all alike")],
    ids=["one", "alike"],
)
def test_data_that_cannot_tell_is_warned_of(data, cause):
    with pytest.warns(QjaxWarning, match=cause):
        training.calibrate(qjax.trace(lambda x: x @ W1, data[:1]), [data])
