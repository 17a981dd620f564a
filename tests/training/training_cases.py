"""Small models for the tests of training. They are plain functions, which trace quickly."""

import functools
import itertools

import jax
import numpy as np
import optax

import qjax
from qjax import training


def convolve(x, kernel, stride=1):
    groups = x.shape[-1] // kernel.shape[2]
    numbers = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", None, None, numbers, groups)


def normal(seed, *shape, scale=1.0):
    return np.random.default_rng(seed).normal(0, scale, shape).astype(np.float32)


def dense_params(*sizes):
    return {
        f"layer{i}": {"kernel": normal(i, a, b, scale=a**-0.5), "bias": normal(10 + i, b, scale=0.1)}
        for i, (a, b) in enumerate(itertools.pairwise(sizes))
    }


def mlp(params, x):
    for index, layer in enumerate(params.values()):
        x = (jax.nn.relu(x) if index else x) @ layer["kernel"] + layer["bias"]
    return x


def correlated(seed, count, width=16):
    """Inputs like real ones: away from zero, and with most of their variance in a few directions."""
    return (
        normal(seed, count, 4) @ normal(99, 4, width, scale=0.5)
        + normal(seed + 1, count, width, scale=0.2)
        + 1
    )


@functools.cache
def classifier(weights="int4"):
    """`(net, params, loss)` for a two-layer perceptron."""
    net = qjax.trace(mlp, correlated(0, 1), params=dense_params(16, 24, 4), weights=weights)

    def loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(net.apply(params, x), y).mean()

    return net, training.calibrate(net, [correlated(0, 256)]), loss


def labelled(size=32):
    """Endless batches, the same at each call."""
    for seed in itertools.count():
        x = correlated(2 * seed, size)
        yield x, np.argmax((x - 1) @ normal(7, 16, 4), axis=1).astype(np.int32)


def integer_outputs(net, params, x):
    graph = net.freeze(params)
    return graph.outputs[0].dequantize(jax.jit(graph)(graph.inputs[0].quantize(x)))


def error(net, params, x):
    """Of the integer outputs, as a share of the float ones' mean square."""
    wanted = np.asarray(net.apply_float(net.params, x))
    return float(np.mean(np.square(net.apply(params, x) - wanted)) / np.mean(np.square(wanted)))


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def listed(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))
