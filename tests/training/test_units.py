"""Models whose inputs or outputs are in physical units, with default options."""

import logging
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import qjax
from qjax import export, training
from qjax.errors import QjaxError, QjaxWarning
from support.promise import assert_exact

MEAN, STD = np.float32([101_325, 20, 0.01]), np.float32([300, 5, 0.005])
RNG = np.random.default_rng(0)
W1, W2, W3 = (np.float32(RNG.normal(size=s) / np.sqrt(s[0])) for s in [(3, 16), (16, 3), (24, 16)])
KERNEL = np.float32(RNG.normal(size=(3, 3, 16)) / 3)
slow = pytest.mark.slow


def readings(seed, *shape):
    return np.float32(MEAN + STD * np.random.default_rng(seed).normal(size=(*shape, 3)))


def noise(seed, *shape):
    return np.float32(np.random.default_rng(seed).normal(size=(*shape, 3)))


def windows(seed, count):
    """Each drifts about a level of its own."""
    return (readings(seed, count, 8) + readings(seed + 9, count, 1)) / 2


def mlp(z):
    return jax.nn.relu(z @ W1) @ W2


def standard(x):
    return (x - MEAN) / STD


def convolved(z):
    kernel = KERNEL.astype(z.dtype)
    y = jax.lax.conv_general_dilated(z, kernel, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
    return jax.nn.relu(y).mean(1) @ W2


def recurrent(x):
    h = jnp.tanh(standard(x[:, 0]) @ W1)
    for step in range(1, 4):
        h = jnp.tanh(x[:, step] @ (W1 / STD[:, None]) - (MEAN / STD) @ W1 + 0.5 * h)
    return h @ W2


def by_column(x):
    return mlp(jnp.stack([(x[:, i] - MEAN[i]) / STD[i] for i in range(3)], -1))


def channels_first(seed, count):
    return windows(seed, count).transpose(0, 2, 1)


def several(seed, count):
    return tuple(np.split(readings(seed, count), [1], axis=1))


def case(name, model, data, *marks):
    return pytest.param(model, data, id=name, marks=marks)


CASES = [
    case("in and out", lambda x: MEAN + STD * mlp(standard(x)), readings),
    case("standardised", lambda x: mlp(standard(x)), readings, slow),
    case(
        "in the weights",
        lambda x: jax.nn.relu(x @ (W1 / STD[:, None]) - (MEAN / STD) @ W1) @ W2,
        readings,
        slow,
    ),
    case("by column", by_column, readings, slow),
    case("clipped", lambda x: mlp(jnp.clip(standard(x), -2, 2)), readings, slow),
    case("convolved", lambda x: convolved(standard(x)), windows, slow),
    case("channels first", lambda x: convolved(standard(x.transpose(0, 2, 1))), channels_first, slow),
    case("flattened", lambda x: jax.nn.relu(standard(x).reshape(-1, 24) @ W3) @ W2, windows, slow),
    case("less its mean", lambda x: mlp((x - x.mean(1, keepdims=True)) / STD).max(1), windows, slow),
    case("by its own statistics", lambda x: mlp(jax.nn.standardize(x, 1, epsilon=1e-6)), windows, slow),
    case("differences", lambda x: convolved((x[:, 1:] - x[:, :-1]) / STD), windows, slow),
    case("recurrent", recurrent, windows, slow),
    case("two inputs", lambda a, b: mlp(standard(jnp.concatenate([a, b], 1))), several, slow),
    case("forecast", lambda x: x[:, -1] + STD * convolved(standard(x)), windows, slow),
    case("offset", lambda z: 1013 + 3 * mlp(z), noise, slow),
    case("scaled", lambda z: mlp(z) * np.float32([300, 0.5, 1]), noise, slow),
    case("joined", lambda z: jnp.concatenate([300 * mlp(z)[:, :1], jax.nn.sigmoid(mlp(z))], 1), noise, slow),
    case("bounded", lambda z: MEAN + STD * jnp.tanh(mlp(z)), noise, slow),
    case("two outputs", lambda z: {"a": 1013 + 3 * mlp(z)[:, 0], "b": MEAN + STD * mlp(z)}, noise, slow),
]


def arguments(batch):
    return batch if isinstance(batch, tuple) else (batch,)


def calibrated(model, data, **options):
    net = qjax.trace(model, *arguments(data(0, 2)), **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", QjaxWarning)
        return net, training.calibrate(net, [data(1, 512)])


def worst_db(found, wanted):
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True)
    shares = [np.square(np.float64(a) - b).mean(0) / np.float64(b).var(0) for a, b in pairs]
    return -10 * np.log10(max(map(np.max, shares)))


@pytest.mark.parametrize(("model", "data"), CASES)
def test_every_channel_keeps_its_signal_and_the_file_is_exact(model, data, caplog):
    net, params = calibrated(model, data)
    unseen = arguments(data(2, 256))
    outputs = net.apply(params, *unseen)
    # In float32, `jax.nn.standardize` of such pressures is itself only 16 to 25 dB from the truth.
    with jax.enable_x64(True):
        wanted = jax.tree.map(np.asarray, model(*map(np.float64, unseen)))
    assert worst_db(outputs, wanted) > 20
    graph = assert_exact(net, params, *unseen, trained=outputs, emulate=False)
    assert qjax.check(graph).ok
    assert "chose:" in caplog.text and "cost:" in caplog.text


@pytest.fixture(scope="module")
def forecaster():
    return calibrated(lambda x: MEAN + STD * mlp(standard(x)), readings)


@slow
def test_a_float_boundary_is_announced_and_survives_saving_and_compiling(forecaster, tmp_path):
    net, params = forecaster
    graph, x = net.freeze(params), readings(3, 16)
    assert graph.inputs[0].dtype == np.float32
    export.save(graph, tmp_path / "plain.tflite")
    export.compile(graph, tmp_path / "compiled.tflite", net.target)
    for name in ("plain.tflite", "compiled.tflite"):
        loaded = export.load(tmp_path / name)
        report = qjax.check(loaded, net.target)
        assert report.ok and "boundary.float" in [warning.rule for warning in report.warnings]
        assert [part.device for part in report.partition] in (["cpu", "npu"], ["cpu", "npu", "cpu"])
        outputs = graph.outputs[0].dequantize(export.emulate(loaded, net.target)(x))
        np.testing.assert_array_equal(outputs, net.apply(params, x))


@slow
def test_the_decisions_are_saved_with_the_parameters(forecaster, tmp_path):
    (net, params), x = forecaster, readings(3, 16)
    training.save(tmp_path / "saved", net, params)
    fresh = qjax.trace(lambda x: MEAN + STD * mlp(standard(x)), x[:1])
    fresh, restored = training.restore(tmp_path / "saved", fresh)
    np.testing.assert_array_equal(fresh.apply(restored, x), net.apply(params, x))
    named = qjax.trace(lambda x: MEAN + STD * mlp(standard(x)), x[:1], activations="int8")
    with pytest.raises(QjaxError, match="as calibration chose"):
        named.apply(params, x)


@slow
def test_a_small_offset_stays_on_the_npu():
    net, params = calibrated(lambda z: 1013 + 3 * mlp(z), noise)
    assert set(qjax.check(net, params=params).placement) == {"npu"}


@slow
@pytest.mark.parametrize("options", [{"pin_inputs": (800.0, 0)}, {"activations": "int8"}], ids=str)
def test_what_the_user_named_stays_and_is_warned_of(options):
    net = qjax.trace(lambda x: mlp(standard(x)), readings(0, 1), **options)
    with pytest.warns(QjaxWarning, match=r"(?s)dB at the outputs.*largest cause.*own units"):
        params = training.calibrate(net, [readings(1, 256)])
    assert net.freeze(params).inputs[0].dtype == np.int8


class Normalised(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm = nnx.BatchNorm(3, epsilon=1e-9, use_running_average=True, rngs=rngs)
        self.norm.mean[...], self.norm.var[...] = MEAN, STD**2
        self.hidden, self.head = nnx.Linear(3, 16, rngs=rngs), nnx.Linear(16, 3, rngs=rngs)

    def __call__(self, x):
        return MEAN + STD * self.head(nnx.relu(self.hidden(self.norm(x))))


@slow
def test_it_trains_and_resumes(tmp_path):
    net, params = calibrated(Normalised(), readings)
    x = readings(4, 256)
    y = MEAN + STD * mlp(standard(x))

    def loss(params, x, y):
        return jnp.square((net.apply(params, x) - y) / STD).mean()

    trained = training.fit(params, loss, [(x, y)] * 150, optax.adam(2e-2), checkpoint=tmp_path / "run")
    assert loss(trained, x, y) < 0.05 * loss(params, x, y)
    _, restored = training.restore(tmp_path / "run", net)
    np.testing.assert_array_equal(net.apply(restored, x), net.apply(trained, x))
    live, _ = net.train_apply(trained, net.stats, jax.random.key(0), x)
    assert worst_db(live, y) > 8


def test_a_model_that_is_fine_in_int8_is_left_alone(caplog):
    with caplog.at_level(logging.INFO, "qjax"):
        net, params = calibrated(mlp, noise)
    plain = training.calibrate(net, [noise(1, 512)], repair=False)
    jax.tree.map(np.testing.assert_array_equal, params, plain)
    assert caplog.text == ""
