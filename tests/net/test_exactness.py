"""`apply` gives the frozen graph's integers however it is run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import qjax
from qjax import training
from support.models import ConvBlock, as_if_trained
from support.oracles import assert_equal, tflm
from support.promise import assert_exact


@pytest.fixture(scope="module")
def million():
    """4,096 channels of folded BatchNorm over a million weights, and what TFLM gives for them."""
    rng = np.random.default_rng(0)
    model = as_if_trained(ConvBlock(256, 4096, nnx.Rngs(0), size=1, activation=None))
    x = rng.uniform(-1, 1, (4, 2, 2, 256)).astype(np.float32)
    net = qjax.trace(model, x[:1])
    params = training.calibrate(net, [x])
    # As after training: the stretches are not zero, so their exponentials are not exact.
    params = jax.tree.map(
        lambda p: np.float32(p + rng.normal(0, 0.05, p.shape) * (not np.any(p))), jax.device_get(params)
    )
    graph = net.freeze(params)
    return net, params, x, graph.outputs[0].dequantize(tflm(graph, graph.inputs[0].quantize(x)))


def under_grad(net, params, x):
    return jax.grad(lambda p: (lambda y: (jnp.sum(y**2), y))(net.apply(p, x)), has_aux=True)(params)[1]


def sharded(net, params, x):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    return jax.jit(net.apply)(params, jax.device_put(x, NamedSharding(mesh, PartitionSpec("data"))))


def without_jit(net, params, x):
    with jax.disable_jit():
        return net.apply(params, x)


def with_64_bits(net, params, x):
    with jax.enable_x64(True):
        return under_grad(net, params, x.astype(np.float64))


WAYS = {
    "eager": lambda net, params, x: net.apply(params, x),
    "jit": lambda net, params, x: jax.jit(net.apply)(params, x),
    "closed over": lambda net, params, x: jax.jit(lambda x: net.apply(params, x))(x),
    "all constant": lambda net, params, x: jax.jit(lambda: net.apply(params, x))(),
    "grad": under_grad,
    "jit of grad": lambda net, params, x: jax.jit(under_grad, static_argnums=0)(net, params, x),
    "vmap": lambda net, params, x: jax.vmap(lambda x: net.apply(params, x[None])[0])(x),
    "vmap of params": lambda net, params, x: jax.vmap(net.apply, (0, None))(
        jax.tree.map(lambda p: np.stack([p, p]), params), x
    )[1],
    "scan": lambda net, params, x: jax.lax.scan(lambda p, x: (p, net.apply(p, x)), params, x[:, None])[1][
        :, 0
    ],
    "remat": lambda net, params, x: jax.jit(lambda p: jax.vjp(jax.checkpoint(net.apply), p, x)[0])(params),
    "sharded": sharded,
    "jit disabled": without_jit,
    "64 bits": with_64_bits,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_million_folded_weights(way, million):
    net, params, x, expected = million
    assert_equal(WAYS[way](net, params, x), expected)


@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-n-2020"])
def test_ranges_stay_valid_whatever_the_optimizer_does(target, rng):
    first, second = (as_if_trained(ConvBlock(4, 4, nnx.Rngs(seed))) for seed in (0, 1))
    x = rng.uniform(-1, 1, (4, 4, 4, 4)).astype(np.float32)
    activations = "uint8" if target == "ethos-n-2020" else "int8"
    net = qjax.trace(lambda x: second(first(x)) + x, x[:1], target=target, activations=activations)
    params = training.calibrate(net, [x])
    for size in (0.01, 1, 1e30):
        ranges = jax.tree.map(
            lambda p, size=size: np.float32(p + rng.normal(0, size, p.shape)), params["ranges"]
        )
        assert qjax.check(assert_exact(net, {**params, "ranges": ranges}, x)).ok


def test_freezing_compiles_nothing(caplog):
    x = np.ones((1, 2, 2, 3), np.float32)
    net = qjax.trace(as_if_trained(ConvBlock(3, 5, nnx.Rngs(0))), x)
    params = training.calibrate(net, [x])
    with jax.log_compiles():
        net.freeze(params)
    assert not caplog.records


def test_ties_fall_alike_in_freeze_and_apply(rng):
    """XLA regroups constant factors, and NumPy does not. Ends of equal size give a zero point of -0.5."""
    ends = rng.uniform(0.1, 1, 8).astype(np.float32)

    def model(params, x):
        y = x @ (params["w"] / 6 * 9)
        return [y * np.float32([end, -end] * 32) for end in ends]

    x = rng.normal(size=(8, 4)).astype(np.float32)
    net = qjax.trace(model, x[:1], params={"w": rng.normal(size=(4, 64)).astype(np.float32)})
    params = training.calibrate(net, [x])
    on_host, compiled = net.constants(jax.device_get(params["model"])), net.constants(params["model"])
    for tensor, values in on_host.items():
        assert isinstance(values, np.ndarray)
        np.testing.assert_array_equal(values, compiled[tensor])
    assert_exact(net, params, x)
