"""The steps of a loop run as one `lax.scan`, with the file's integers and the gradients of the unrolled graph."""

import contextlib
import dataclasses
import functools
from unittest import mock

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import qjax
from qjax import export, training
from qjax.frontend.checks.values import compiled
from qjax.graph.loops import schedule
from qjax.net.plan.loops import schedule_of
from support.models import ARCHITECTURES, Case, as_if_trained
from support.oracles import assert_equal, tflm
from support.promise import assert_exact, dequantized

STEPS, FEATURES, UNITS = 7, 3, 4
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def of_function(function, steps=STEPS):
    rng = np.random.default_rng(0)
    shapes = {"input": (FEATURES, UNITS), "state": (UNITS, UNITS), "bias": (UNITS,), "head": (UNITS, 2)}
    params = {name: rng.normal(0, 0.6, shape).astype(np.float32) for name, shape in shapes.items()}
    return Case(function, [(steps, FEATURES)], params)


def elman(p, h, x):
    return jnp.tanh(x @ p["input"] + h @ p["state"] + p["bias"])


def scanned(cell, every_step=False, reverse=False):
    def model(p, x):
        def step(h, frame):
            h = cell(p, h, frame)
            return h, h

        last, states = lax.scan(step, jnp.zeros((len(x), UNITS)), x.swapaxes(0, 1), reverse=reverse)
        return (states.swapaxes(0, 1) if every_step else last) @ p["head"]

    return model


def python_loop(p, x):
    h = jnp.tanh(x[:, 0] @ p["input"])
    states = [h]
    for t in range(1, x.shape[1]):
        h = lax.stop_gradient(0.5 * h) + elman(p, h, x[:, t]) * (1 + t / 10)
        states.append(h)
    return states[3], h


def two_steps_back(p, x):
    states = [jnp.tanh(x[:, t] @ p["input"]) for t in range(2)]
    for t in range(2, x.shape[1]):
        states.append(elman(p, states[-1], x[:, t]) * states[-2])
    return states[-1] @ p["head"]


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.05, 0.05),))


@jax.custom_jvp
def spike(x):
    return (x > 0).astype(x.dtype)


spike.defjvps(lambda tangent, _, x: tangent / (1 + 4 * x * x))


def truncated(p, h, x):
    return elman(p, lax.stop_gradient(h), x) + 0.5 * h


def clipping(p, h, x):
    return jnp.tanh(clip_gradient(x @ p["input"] + h @ p["state"]))


def spiking(p, h, x):
    return 0.8 * h - spike(h - 0.2) + x @ p["input"]


class Layers(nnx.Module):
    def __init__(self, cell, depth=1, both_ways=False, every_step=False):
        rngs, width = nnx.Rngs(0), UNITS * (1 + both_ways)

        def layer(features):
            rnns = [nnx.RNN(cell(features, UNITS, rngs=rngs)) for _ in range(1 + both_ways)]
            return nnx.Bidirectional(*rnns) if both_ways else rnns[0]

        self.layers = nnx.List([layer(width if index else FEATURES) for index in range(depth)])
        self.head, self.every_step = nnx.Linear(width, 2, rngs=rngs), every_step

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x if self.every_step else x[:, -1])


def of_layers(*arguments, steps=STEPS, **options):
    return Case(as_if_trained(Layers(*arguments, **options)), [(steps, FEATURES)])


def of_linen(cell):
    module = linen.Sequential([linen.Conv(UNITS, (3,)), linen.RNN(cell(UNITS), reverse=True), linen.Dense(2)])
    params = module.init(jax.random.key(0), np.zeros((1, STEPS, FEATURES), np.float32))
    return Case(module.apply, [(STEPS, FEATURES)], params)


MODELS = {
    "last step": (lambda: of_function(scanned(elman)), 1),
    "every step, reversed": (lambda: of_function(scanned(elman, every_step=True, reverse=True), 12), 1),
    "python loop": (lambda: of_function(python_loop), 1),
    "stop_gradient": (lambda: of_function(scanned(truncated, every_step=True)), 1),
    "custom_vjp": (lambda: of_function(scanned(clipping, every_step=True)), 1),
    "custom_jvp": (lambda: of_function(scanned(spiking)), 1),
    "custom_vjp of the state": (lambda: of_function(scanned(lambda *a: clip_gradient(elman(*a)))), 1),
    # The next step and the output both read the rule's result, and it must clip the sum of their gradients.
    "custom_vjp across steps": (lambda: of_function(scanned(lambda *a: clip_gradient(elman(*a)), True)), 0),
    "two steps back": (lambda: of_function(two_steps_back), 0),
    "gru": (lambda: of_layers(nnx.GRUCell), 1),
    "stacked lstm": (lambda: of_layers(nnx.OptimizedLSTMCell, depth=2, steps=5), 2),
    "bidirectional": (lambda: of_layers(nnx.SimpleCell, depth=2, both_ways=True, every_step=True), 4),
    "linen gru": (lambda: of_linen(linen.GRUCell), 1),
    "linen lstm": (lambda: of_linen(linen.LSTMCell), 1),
}
"""Each with the number of its recurrences that can be rolled."""


def names(*quick):
    return [name if name in quick else slow(name) for name in MODELS]


@functools.cache
def calibrated(name, **options):
    case = MODELS[name][0]()
    net, (x,) = case.trace(**options), case.batch(np.random.default_rng(1))
    return net, training.calibrate(net, [x]), 1.5 * x  # Some values are clipped, so ranges have gradients.


@contextlib.contextmanager
def never_rolling():
    with mock.patch.object(schedule, "FEWEST_NODES", np.inf):
        yield


def recurrences(net):
    return [loop for loop in schedule_of(net.plan, net.plan.results, net.source.rules).loops if loop.carried]


def equations(jaxpr):
    """All of them, those of loops and calls too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def gradient_of(apply):
    return jax.grad(
        lambda params, x: sum(jnp.sin(1 + y).sum() for y in jax.tree.leaves(apply(params, x))), (0, 1)
    )


def gradients(apply, params, x):
    return compiled(jax.jit(gradient_of(apply)).lower(params, x))(params, x)


def assert_same_sums(found, expected):
    """Equal but for the order of float32 additions."""
    (params, x), (expected_params, expected_x) = found, expected
    for ours, theirs in ((x, expected_x), *((params[key], expected_params[key]) for key in params)):
        ours, theirs = (
            np.concatenate([np.ravel(g) for g in jax.tree.leaves(tree)]) for tree in (ours, theirs)
        )
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs).max())


@pytest.mark.parametrize("name", names("every step, reversed"))
@pytest.mark.exhaustive
def test_a_rolled_net_gives_the_integers_of_its_file(name):
    net, params, x = calibrated(name)
    assert len(recurrences(net)) == MODELS[name][1]
    assert_exact(net, params, x, emulate=False)


@pytest.mark.parametrize("name", names("last step"))
@pytest.mark.exhaustive
def test_gradients_are_those_of_the_unrolled_graph(name):
    net, params, x = calibrated(name)
    assert net.source.rules.refusal is None
    with never_rolling():
        unrolled = MODELS[name][0]().trace()
        assert not recurrences(unrolled)
        expected = gradients(unrolled.apply, params, x)
    assert any(np.any(g) for g in jax.tree.leaves(expected[0]["ranges"]))
    assert_same_sums(gradients(net.apply, params, x), expected)


@pytest.mark.parametrize("name", names("custom_vjp"))
def test_float_gradients_are_the_models(name):
    case = MODELS[name][0]()
    net, (x,) = case.trace(), case.batch(np.random.default_rng(1))
    params = {"model": net.params["model"]}

    def model(params, x):
        if case.params is not None:
            return case.model(params["model"], x)
        return net.to_model(params)(x)

    assert len(recurrences(net)) == MODELS[name][1]
    assert_same_sums(gradients(net.apply_float, params, x), gradients(model, params, x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"activations": "int16"},
        {"weights": "int4"},
        {"activations": "uint8", "target": "ethos-n-2020", "rewrite": False},
        {"target": "ethos-u85-256"},
        {"weights": {"*": "int8", "*dense_h*": "float32"}},
    ],
    ids=str,
)
def test_other_formats(options):
    case = of_layers(nnx.GRUCell, every_step=True)
    net, (x,) = case.trace(**options), case.batch(np.random.default_rng(1))
    params = training.calibrate(net, [x])
    assert recurrences(net)
    if "float32" not in str(options):
        assert_exact(net, params, x, emulate=False)
    with never_rolling():
        assert_equal(net.apply(params, x), case.trace(**options).apply(params, x))


@pytest.mark.slow
def test_steps_that_a_rewrite_gives_weights_of_their_own_stay_unrolled():
    net = of_layers(nnx.GRUCell).trace(activations="uint8", target="ethos-n-2020")
    assert len(net.plan.weights) > STEPS and not recurrences(net)


@pytest.mark.slow
def test_a_loaded_file_is_rolled_and_trains(tmp_path):
    net, params, x = calibrated("gru")
    export.save(net.freeze(params), tmp_path / "model.tflite")
    graph = export.load(tmp_path / "model.tflite")
    integers = graph.inputs[0].quantize(x)
    expected = tflm(tmp_path / "model.tflite", integers)
    assert any(e.primitive.name == "scan" for e in equations(jax.make_jaxpr(graph)(integers).jaxpr))
    assert_equal(graph(integers), expected)
    again = qjax.trace(graph)
    assert recurrences(again)
    assert_equal(again.apply(again.params, x), dequantized(graph, expected))


@pytest.mark.slow
def test_parameters_of_version_1():
    net, _, x = calibrated("gru")
    first = net.in_formats(dataclasses.replace(net.plan.formats, version=1))
    params = training.calibrate(first, [x])
    assert net.for_params(params).plan is first.plan and recurrences(first)
    assert_exact(net, params, x, emulate=False)


class Streaming(nnx.Module):
    """Each call takes several steps, and goes on from the state that the last call left."""

    def __init__(self):
        self.cell = nnx.GRUCell(FEATURES, UNITS, rngs=nnx.Rngs(0))
        self.state = nnx.Variable(jnp.zeros((1, UNITS)))

    def __call__(self, x):
        self.state[...], outputs = lax.scan(self.cell.__call__, self.state[...], x.swapaxes(0, 1))
        return outputs.swapaxes(0, 1)


@pytest.mark.slow
def test_a_state_that_outlasts_the_call(rng):
    frames = rng.uniform(-1, 1, (3, 1, STEPS, FEATURES)).astype(np.float32)
    net = qjax.trace(Streaming(), frames[0])
    params = training.calibrate(net, list(frames))
    graph = net.freeze(params)
    integers = graph.inputs[0].quantize(frames)
    expected = tflm(graph, integers[:, 0])
    assert recurrences(net) and net.source.state
    assert_equal(lax.scan(graph.step, graph.init_state(), integers)[1][:, 0], expected)
    trained = lax.scan(functools.partial(net.step, params), net.init_state(), frames)[1]
    assert_equal(trained[:, 0], dequantized(graph, expected))


class Regularised(nnx.Module):
    """Dropout and BatchNorm before the loop, and dropout after it."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.norm = nnx.Linear(FEATURES, FEATURES, rngs=rngs), nnx.BatchNorm(FEATURES, rngs=rngs)
        self.drop, self.head = nnx.Dropout(0.25, rngs=rngs), nnx.Linear(UNITS, 2, rngs=rngs)
        self.rnn = nnx.RNN(nnx.SimpleCell(FEATURES, UNITS, rngs=rngs))

    def __call__(self, x):
        return self.head(self.drop(self.rnn(self.drop(self.norm(self.first(x))))))


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_training_mode_is_that_of_the_unrolled_graph(weights):
    case = Case(as_if_trained(Regularised()), [(12, FEATURES)])
    net, (x,) = case.trace(weights=weights), case.batch(np.random.default_rng(1))
    params = training.calibrate(net, [x], adaround=False)

    def trained(net):
        def loss(params, x):
            y, stats = net.train_apply(params, net.stats, jax.random.key(0), x)
            return jnp.sin(1 + y).sum(), (y, stats)

        traced = jax.jit(jax.grad(loss, (0, 1), has_aux=True)).trace(params, x)
        scans = [e for e in equations(traced.jaxpr.jaxpr) if e.primitive.name == "scan"]
        return len(scans), *compiled(traced.lower())(params, x)

    scans, found, (y, stats) = trained(net)
    with never_rolling():
        other_scans, expected, (expected_y, expected_stats) = trained(case.trace(weights=weights))
    assert scans > other_scans
    jax.tree.map(np.testing.assert_array_equal, (y, stats), (expected_y, expected_stats))
    assert_same_sums(found, expected)


def sharded(function, *arguments):
    mesh, rows = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,)), jax.P("batch")
    specs = (*[jax.P()] * (len(arguments) - 1), rows)
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=rows))(*arguments)


def explicitly_sharded(function, *arguments):
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,))):
        *others, x = jax.tree.map(np.asarray, arguments)
        return jax.jit(function)(*others, jax.device_put(x, jax.P("batch")))


def twice(function, *arguments):
    return jax.vmap(function)(*jax.tree.map(lambda x: np.stack([x, x]), arguments))[1]


def exported(function, *arguments):
    return jax.export.export(jax.jit(function))(*arguments).call(*arguments)


def with_64_bits(function, *arguments):
    with jax.enable_x64(True):
        return function(*arguments)


def without_kernels(function, *arguments):
    with mock.patch.dict("os.environ", QJAX_BACKEND="xla"):
        lowered = jax.jit(lambda *arguments: function(*arguments)).lower(*arguments)
    assert "custom_call @qjax" not in lowered.as_text()
    return lowered.compile()(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("way", [sharded, twice, exported, with_64_bits, without_kernels])
def test_under_transformations(way):
    net, params, x = calibrated("every step, reversed")
    graph = net.freeze(params)
    integers = graph.inputs[0].quantize(x)
    expected = tflm(graph, integers)
    assert_equal(way(graph.__call__, integers), expected)
    assert_equal(way(net.apply, params, x), dequantized(graph, expected))


@pytest.mark.slow
@pytest.mark.parametrize("way", [sharded, without_kernels])
def test_gradients_under_transformations(way):
    net, params, x = calibrated("every step, reversed")
    apply = functools.partial(sharded, net.apply) if way is sharded else jax.checkpoint(net.apply)
    found = gradients(apply, params, x) if way is sharded else way(gradient_of(apply), params, x)
    assert_same_sums(found, gradients(net.apply, params, x))


@pytest.mark.slow
def test_under_an_explicit_mesh(rng):
    case = of_function(scanned(elman, every_step=True))
    net, (x,) = case.trace(), case.batch(rng)
    params = training.calibrate(net, [x])
    graph = net.freeze(params)
    integers = graph.inputs[0].quantize(x)
    assert recurrences(net)
    assert_equal(explicitly_sharded(graph.__call__, integers), tflm(graph, integers))
    assert_same_sums(explicitly_sharded(gradient_of(net.apply), params, x), gradients(net.apply, params, x))


def test_the_programs_are_as_long_for_more_steps():
    def lengths(steps):
        case = of_function(scanned(elman, every_step=True), steps)
        net, (x,) = case.trace(), case.batch(np.random.default_rng(1))
        params = training.calibrate(net, [x], "minmax")
        graph = net.freeze(params)
        of_model = jax.grad(lambda model: net.apply({**params, "model": model}, x).sum())
        jaxprs = jax.make_jaxpr(of_model)(params["model"]), jax.make_jaxpr(graph)(graph.inputs[0].quantize(x))
        return [len(list(equations(closed.jaxpr))) for closed in jaxprs]

    assert lengths(14) == lengths(28)


@pytest.mark.parametrize("name", ["resnet", slow("transformer"), slow("mobilenet_v3")])
def test_layers_with_weights_of_their_own_are_no_loop(name):
    net = ARCHITECTURES[name]().trace()
    assert not schedule_of(net.plan, net.plan.results).loops
