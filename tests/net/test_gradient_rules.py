"""The gradient of a net is its float model's, whatever rules the model has of its own."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

import qjax
from qjax import training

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
    "rewritten sum": lambda p, x: x * reverse(dense(p, x)).mean(-1, keepdims=True),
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
    found = gradient(lambda p, *x: net.apply_float({**net.params, "model": p}, *x), params, *inputs)
    assert_gradients(found, gradient(model, params, *inputs), 1e-3)
    return net


def assert_integer_gradients(model, params, x, tolerance, calibration=None, **options):
    net = qjax.trace(model, x, params=params, **options)
    calibrated = training.calibrate(net, [x, 2 * x, -2 * x], "minmax", **(calibration or {}))
    found, for_input = gradient(net.apply, calibrated, x)
    assert_gradients((found["model"], for_input), gradient(model, params, x), tolerance)
    return found


def test_a_stopped_layer_gets_no_gradient():
    found = assert_integer_gradients(*chain(BLOCKS["stopped input"]), 0.1)
    assert not any(np.any(x) for x in jax.tree.leaves(found["ranges"]["layer0"]))
