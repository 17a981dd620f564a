"""The gradient of a net is its float model's, whatever rules the model has of its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.lax import stop_gradient

import qjax
from qjax import training
from qjax.frontend import recognise
from qjax.frontend.checks import gradients
from qjax.frontend.gradients import gradient_pass
from qjax.frontend.lower import elementwise
from support.models import Linear

WIDTH = 6


def with_backward(function, backward):
    """`function`, whose gradient is `backward(x, gradient)`."""
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda x: (function(x), x), lambda x, gradient: (backward(x, gradient),))
    return custom


reverse = with_backward(lambda x: x, lambda x, g: -0.5 * g)
clip_gradient = with_backward(lambda x: x, lambda x, g: jnp.clip(g, -0.3, 0.3))
binary = with_backward(lambda x: jnp.where(x > 0, 1.0, -1.0), lambda x, g: g / (1 + x * x))
leaky_backward = jax.custom_jvp(jax.nn.relu)
leaky_backward.defjvps(lambda t, y, x: jnp.where(x > 0, t, 0.5 * t))
passed_sign = jax.custom_jvp(jnp.sign)
passed_sign.defjvps(lambda t, y, x: t)


@jax.custom_vjp
def gated(x, gate, scale):
    return x * jax.nn.sigmoid(gate) * scale


gated.defvjp(
    lambda x, gate, scale: (gated(x, gate, scale), (x, scale)),
    lambda saved, g: (g * saved[1], -g, (2 * g * saved[0]).sum(0)),
)


def dense(p, x):
    return x @ p["w"] + p["b"]


def truncated_recurrence(p, x):
    def turn(h, row):
        h = jnp.tanh(dense(p, stop_gradient(h)) + row * h)
        return h, reverse(h)

    return jax.lax.scan(turn, x, jnp.stack([x, -x]), reverse=True)[1].sum(0)


def own_softmax(p, x):
    powers = jnp.exp(dense(p, x) - stop_gradient(dense(p, x).max(-1, keepdims=True)))
    return powers / stop_gradient(powers.sum(-1, keepdims=True))


def own_layer_norm(p, x):
    x = dense(p, x)
    mean = x.mean(-1, keepdims=True)
    variance = (x * x).mean(-1, keepdims=True) - stop_gradient(mean) ** 2
    return (x - mean) * jax.lax.rsqrt(variance + 0.1) * p["s"]


def straight_through(function, x):
    return x + stop_gradient(function(x) - x)


# Each takes its parameters and [batch, WIDTH], and gives [batch, WIDTH].
BLOCKS = {
    "plain": lambda p, x: jnp.tanh(dense(p, x)),
    "stopped input": lambda p, x: dense(p, stop_gradient(x)),
    "stopped before a fused relu": lambda p, x: jax.nn.relu(stop_gradient(dense(p, x)) + p["s"]),
    "stopped before a folded scale": lambda p, x: stop_gradient(dense(p, x)) * p["s"],
    "stopped branch": lambda p, x: stop_gradient(jnp.tanh(dense(p, x))) + x,
    "common subexpression": lambda p, x: dense(p, stop_gradient(x)) * jnp.tanh(dense(p, x)),
    "stopped gate of a silu": lambda p, x: dense(p, x) * stop_gradient(jax.nn.sigmoid(dense(p, x))),
    "between reshapes": lambda p, x: dense(p, reverse(x.reshape(-1, 2, 3).mT).mT.reshape(x.shape)),
    "stopped weights": lambda p, x: dense(stop_gradient(p), x) + jnp.tanh(x @ p["w"].T),
    "reversed weights": lambda p, x: dense({**p, "w": reverse(p["w"])}, x),
    "reversed": lambda p, x: jax.nn.relu(reverse(dense(p, x))),
    "clipped twice": lambda p, x: dense(p, clip_gradient(x)) + jnp.tanh(clip_gradient(x)),
    "own relu": lambda p, x: leaky_backward(dense(p, x)),
    "straight-through clip": lambda p, x: straight_through(jax.nn.hard_tanh, dense(p, x)),
    "several arguments": lambda p, x: gated(x, dense(p, x), p["s"]),
    "softmax": own_softmax,
    "layer norm": own_layer_norm,
    "scan": truncated_recurrence,
    "loop": lambda p, x: jax.lax.fori_loop(0, 2, lambda _, h: jnp.tanh(dense(p, reverse(h))), x),
    "remat": lambda p, x: jax.checkpoint(jax.jit(jax.vmap(lambda x: reverse(dense(p, x)))))(x),
    "softplus": lambda p, x: jax.nn.softplus(dense(p, x)),
    "broadcast mean": lambda p, x: x * reverse(dense(p, x)).mean(-1, keepdims=True),
}
# These jump, so a rounded input flips some of their results.
JUMPS = {
    "binary": lambda p, x: binary(dense(p, x)) * p["s"][0],
    "sign": lambda p, x: passed_sign(dense(p, x)),
    "straight-through sign": lambda p, x: straight_through(jnp.sign, dense(p, x)),
}


def layer(random):
    w, b, s = (random.normal(size=shape) for shape in ((WIDTH, WIDTH), WIDTH, WIDTH))
    return jax.tree.map(np.float32, {"w": w / WIDTH**0.5, "b": b / 4, "s": 1 + s / 4})


def chain(*blocks, seed=0):
    """A model of these blocks between two dense layers, its parameters, and a batch."""
    random = np.random.default_rng(seed)
    blocks = (dense, *blocks, dense)

    def model(params, x):
        for index, block in enumerate(blocks):
            x = block(params[f"layer{index}"], x)
        return x

    params = {f"layer{index}": layer(random) for index in range(len(blocks))}
    return model, params, random.normal(size=(64, WIDTH)).astype(np.float32)


def gradient(function, *arguments):
    def loss(*arguments):
        outputs = jax.tree.leaves(function(*arguments))
        return sum(
            (y * (1 + np.cos(np.arange(y.size) + i)).reshape(y.shape)).sum() for i, y in enumerate(outputs)
        )

    return jax.jit(jax.grad(loss, range(len(arguments))))(*arguments)


def assert_gradients(found, expected, tolerance):
    for (path, want), got in zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(found), strict=True):
        # This asks for exactly zero where the model's is.
        error, size = np.linalg.norm(got - want), np.linalg.norm(want)
        assert error <= tolerance * size, f"{jax.tree_util.keystr(path)}: off by {error} of {size}"


def assert_float_gradients(model, params, *inputs, **options):
    net = qjax.trace(model, *inputs, params=params, **options)
    found = gradient(lambda p, *x: net.apply_float({"model": p}, *x), params, *inputs)
    assert_gradients(found, gradient(model, params, *inputs), 1e-3)
    return net


def calibrated(net, x, **options):
    """With room to spare, so that nothing is clipped."""
    return training.calibrate(net, [x, 1.3 * x], "minmax", **options)


def assert_integer_gradients(net, params, model, x, tolerance):
    found, for_input = gradient(net.apply, params, x)
    assert_gradients((found["model"], for_input), gradient(model, params["model"], x), tolerance)
    return found


def quick_then_slow(cases, quick):
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize("seed", quick_then_slow(range(6), quick=[1]))
def test_random_models_have_the_float_gradients(seed):
    random = np.random.default_rng(seed)
    model, params, x = chain(*(BLOCKS[name] for name in random.choice(list(BLOCKS), 2)), seed=seed)
    if seed % 2:
        name, part = random.choice(list(params)[1:]), random.choice(["w", "s"])
        params[name][part] *= 0
    # In int16, rounding is too fine to hide a wrong gradient.
    net = qjax.trace(model, x, params=params, activations="int16", target="tflm")
    assert_integer_gradients(net, calibrated(net, x), model, x, 0.06)


@pytest.mark.parametrize("name", quick_then_slow([*BLOCKS, *JUMPS], ["common subexpression", "layer norm"]))
def test_a_rule_survives_fusion(name):
    net = assert_float_gradients(*chain((BLOCKS | JUMPS)[name]))
    assert not net.source.rules.replays_all


def test_rules_change_no_integer_and_a_stopped_layer_learns_no_range():
    def block(rule, p, x):
        return dense(p, rule(jax.nn.relu(rule(x) * p["s"])))

    (model, params, x), (plain, _, _) = (
        chain(functools.partial(block, f)) for f in (stop_gradient, lambda x: x)
    )
    net, twin = (qjax.trace(function, x, params=params) for function in (model, plain))
    params = calibrated(twin, x)
    np.testing.assert_array_equal(net.apply(params, x), twin.apply(params, x))
    assert [(node.op, node.name, node.attrs) for node in net.skeleton.nodes] == [
        (node.op, node.name, node.attrs) for node in twin.skeleton.nodes
    ]
    found = assert_integer_gradients(net, params, model, x, 0.05)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(found["ranges"]["layer0"]))


@pytest.mark.parametrize("name", quick_then_slow(JUMPS, ["straight-through sign"]))
def test_the_ends_of_a_binary_activation_do_not_count_as_clipped(name):
    model, params, x = chain(JUMPS[name])
    net = qjax.trace(model, x, params=params)
    found, expected = gradient(net.apply, calibrated(net, x), x)[0], gradient(model, params, x)[0]
    assert_gradients(found["model"]["layer0"], expected["layer0"], 0.05)


def test_rules_on_outputs_and_a_strength_that_is_an_input():
    @jax.custom_vjp
    def weakened(x, strength):
        return x

    weakened.defvjp(lambda x, strength: (x, strength), lambda strength, g: (g * strength, 0 * strength))

    def model(p, x, strength):
        y = dense(p, x)
        return stop_gradient(y), y, weakened(y, strength), jnp.tile(reverse(y)[:, None], (1, 2, 1))

    _, params, x = chain()
    assert_float_gradients(model, params["layer0"], x, x[:, :1])


@pytest.mark.slow
def test_a_rule_before_the_final_softmax_reaches_the_logits():
    logits, params, x = chain(BLOCKS["plain"])
    net = qjax.trace(lambda p, x: jax.nn.softmax(reverse(logits(p, x))), x, params=params, logits=True)
    assert_integer_gradients(net, calibrated(net, x), lambda p, x: reverse(logits(p, x)), x, 0.05)


@pytest.mark.slow
def test_a_rule_survives_the_rewrites_of_a_target(rng):
    def model(p, x):
        convolve = functools.partial(jax.lax.conv, padding="SAME")
        x = reverse(convolve(x, p["first"], (1, 1)))
        return leaky_backward(convolve(x, p["second"], (4, 4))).mean((2, 3))

    params = {name: rng.normal(size=(2, 2, 5, 5)).astype(np.float32) for name in ("first", "second")}
    x = rng.normal(size=(8, 2, 8, 8)).astype(np.float32)
    assert assert_float_gradients(model, params, x).rewrites


@pytest.mark.slow
def test_a_rule_sees_the_models_values_between_equalised_layers():
    model, params, x = chain(lambda p, x: with_backward(jax.nn.relu, lambda x, g: g / (1 + x * x))(x))
    params["layer0"]["w"] *= np.geomspace(0.1, 3, WIDTH, dtype=np.float32)
    net = qjax.trace(model, x, params=params)
    params = calibrated(net, x, equalise=True)
    assert any("gain" in entry for entry in params["ranges"].values())
    assert_integer_gradients(net, params, model, x, 0.05)


def test_a_layer_of_zeros_has_the_slope_of_the_activation_after_it():
    activations = {
        "softplus": jax.nn.softplus,
        "maximum": lambda x: jnp.maximum(x, 0),
        "relu": jax.nn.relu,
        "abs": jnp.abs,
    }

    def model(p, x):
        return {name: function(dense(p[name], x)) for name, function in activations.items()}

    _, params, x = chain()
    params = dict.fromkeys(activations, jax.tree.map(np.zeros_like, params["layer0"]))
    net = qjax.trace(model, x, params=params)
    assert_integer_gradients(net, calibrated(net, x), model, x, 0.05)


def clipped_over_the_batch(p, x):
    return with_backward(lambda x: x, lambda x, g: g / jnp.maximum(jnp.linalg.norm(g) / 100, 1))(x)


def closing_over_a_parameter(p, x):
    return with_backward(lambda x: x, lambda x, g: g * p["s"])(x)


@pytest.mark.parametrize(
    ("block", "cause"), [(clipped_over_the_batch, "samples"), (closing_over_a_parameter, "closure")]
)
def test_a_rule_that_cannot_be_kept_is_refused_only_when_differentiated(block, cause):
    model, params, x = chain(block)
    net = qjax.trace(model, x, params=params)
    np.testing.assert_allclose(net.apply_float(net.params, x), model(params, x), atol=1e-5)
    line = block.__code__.co_firstlineno + 1
    with pytest.raises(qjax.QjaxError, match=rf"(?s)test_gradient_rules.py:{line}  custom_vjp.*{cause}"):
        gradient(net.apply_float, net.params, x)


def test_jaxs_own_rules_cost_the_trace_nothing(monkeypatch):
    monkeypatch.setattr(gradients, "compiled", lambda _: pytest.fail("a gradient was compiled"))
    functions = jax.nn.relu, jax.nn.relu6, jax.nn.softplus, jax.nn.softmax, jax.vmap(jax.nn.log_softmax)
    rules = recognise(lambda x: [function(x) for function in functions], [np.ones((1, 3), np.float32)]).rules
    assert not rules.found


def test_the_trace_check_catches_a_gradient_that_the_graph_lost(monkeypatch):
    monkeypatch.setattr(gradient_pass, "with_gradient", lambda x, like: x)
    model, params, x = chain(BLOCKS["stopped input"])
    assert "stop_gradient" in recognise(model, [x], params).rules.refusal


def test_the_trace_check_needs_a_finite_output():
    def model(x):
        return jnp.log(x - 1012.9) + jnp.log(1013.1 - x)

    recognise(model, [np.full((1, 3), 1013, np.float32)])
    with pytest.raises(qjax.QjaxError, match="NaN or infinite on every input"):
        recognise(model, [jax.ShapeDtypeStruct((1, 3), np.float32)])


def test_a_head_of_zeros_hides_no_fault_from_the_trace_check(monkeypatch):
    monkeypatch.setitem(elementwise.UNARY, "tanh", "LOGISTIC")
    model, params, x = chain(BLOCKS["plain"])
    params["layer2"] = jax.tree.map(np.zeros_like, params["layer2"])
    with pytest.raises(qjax.QjaxError, match="differs from the model"):
        recognise(model, [x], params)


def test_nan_in_a_sample_gives_nan_for_that_sample_alone():
    model, params, x = chain()
    net = qjax.trace(model, x, params=params)
    params, spoiled = calibrated(net, x), x.copy()
    spoiled[3, 2] = np.nan
    expected = np.array(net.apply(params, x))
    expected[3] = np.nan
    np.testing.assert_array_equal(net.apply(params, spoiled), expected)


class Normalised(nnx.Module):
    """Two layers with BatchNorm, and a function at each of three places."""

    def __init__(self, before_layer, before_norm, activation):
        self.functions = before_layer, before_norm, activation
        self.first, self.second, self.head = (Linear(WIDTH, WIDTH, rngs=nnx.Rngs(i)) for i in range(3))
        self.norm = nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0))

    def __call__(self, x):
        before_layer, before_norm, activation = self.functions
        return self.head(activation(self.norm(before_norm(self.second(before_layer(self.first(x)))))))


IN_TRAINING = {
    "stopped before the layer": (stop_gradient, jnp.asarray, jnp.tanh),
    "stopped before a folded norm": (jnp.asarray, stop_gradient, jnp.tanh),
    "scaled, then a fused activation": (lambda x: (x + 3 * stop_gradient(x)) / 4, reverse, leaky_backward),
    "straight-through sign": (jnp.asarray, jnp.asarray, lambda x: straight_through(jnp.sign, x) + x),
}


@pytest.mark.parametrize("name", quick_then_slow(IN_TRAINING, ["scaled, then a fused activation"]))
def test_rules_hold_in_training_mode(name):
    model, x = Normalised(*IN_TRAINING[name]), chain()[2]
    definition, weights, stats = nnx.split(model, nnx.Param, ...)
    net = qjax.trace(model, x, activations="int16", target="tflm")
    key, params = jax.random.key(0), calibrated(net, 3 * x)
    (found,) = gradient(lambda p: net.train_apply(p, net.stats, key, x, moving_ranges=False)[0], params)
    (expected,) = gradient(lambda w: nnx.merge(definition, w, stats, copy=True)(x), weights)
    expected = nnx.to_pure_dict(expected)
    for layer in ("first", "second"):
        assert_gradients(found["model"][layer]["kernel"], expected[layer]["kernel"], 0.05)
    assert_gradients(found["model"]["norm"], expected["norm"], 0.05)


def in_training(net, params, x):
    return net.train_apply(params, net.stats, jax.random.key(0), x, moving_ranges=False)[0]


def test_training_mode_keeps_rules_between_equalised_layers_and_with_two_results():
    @jax.custom_vjp
    def forked(x):
        return x, x

    # Run once for each result, this rule would give nothing: it needs both gradients at once.
    forked.defvjp(lambda x: ((x, x), x), lambda x, g: (jnp.abs(g[0]) * jnp.sign(g[1]) / (1 + x * x),))

    def model(p, x):
        x = with_backward(jax.nn.relu, lambda x, g: g / (1 + x * x))(dense(p["layer0"], x))
        return sum(forked(dense(p["layer1"], x)))

    _, params, x = chain(BLOCKS["plain"])
    params = {name: params[name] for name in ("layer0", "layer1")}
    params["layer0"]["w"] *= np.geomspace(0.1, 3, WIDTH, dtype=np.float32)
    net = qjax.trace(model, x, params=params)
    params = calibrated(net, x, equalise=True)
    assert any("gain" in entry for entry in params["ranges"].values())
    found = gradient(functools.partial(in_training, net), params, x)[0]["model"]
    assert_gradients(found, gradient(model, params["model"], x)[0], 0.05)


def noise_inside_a_rule(p, x, train=False):
    def dropped(x):
        return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), x / 0.5, 0) if train else x

    return dense(p, with_backward(dropped, lambda x, g: -g)(x))


def rule_after_a_broadcast(p, x):
    return reverse(jnp.tile(dense(p, x)[:, None], (1, 2, 1)))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (noise_inside_a_rule, "dropout or BatchNorm inside it"),
        (rule_after_a_broadcast, "the output .* ends in"),
    ],
)
def test_training_mode_refuses_a_rule_only_when_differentiated(model, cause):
    _, params, x = chain()
    net = qjax.trace(model, x, params=params["layer0"])
    forward, params = functools.partial(in_training, net), calibrated(net, x)
    assert jax.eval_shape(forward, params, x).shape == model(params["model"], x).shape
    with pytest.raises(qjax.QjaxError, match=cause):
        gradient(forward, params, x)


@pytest.mark.slow
def test_rules_under_shard_map():
    def sharded(net, **options):
        mesh, rows = jax.sharding.Mesh(np.array(jax.devices()), ("batch",)), jax.P("batch")
        function = lambda p, x: net.apply_float({"model": p}, x)  # noqa: E731
        return jax.shard_map(function, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows, **options)

    model, params, x = chain(BLOCKS["softplus"], BLOCKS["stopped before a fused relu"])
    net = qjax.trace(model, x, params=params)
    assert_gradients(gradient(sharded(net), params, x), gradient(model, params, x), 1e-3)

    model, params, x = chain(BLOCKS["own relu"])
    net = qjax.trace(model, x, params=params)
    assert_gradients(gradient(sharded(net, check_vma=False), params, x), gradient(model, params, x), 1e-3)
    with pytest.raises(qjax.QjaxError, match="check_vma=False"):
        gradient(sharded(net), params, x)
