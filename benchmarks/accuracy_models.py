"""Fashion-MNIST, and the float models of the accuracy benchmark. Running this file trains and caches them."""

import functools
import gzip
import os
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

DATA = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "qjax" / "accuracy"
FLOAT_STEPS, FLOAT_BATCH = 6000, 32


@functools.cache
def fashion_mnist(split: str) -> tuple[np.ndarray, np.ndarray]:
    """The images, from 0 to 1, and the labels of `"train"` or `"t10k"`."""
    images = gzip.decompress((DATA / f"{split}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((DATA / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28, 1)
    return pixels / np.float32(255), np.frombuffer(labels, np.uint8, offset=8).astype(np.int32)


def training_batches(seed: int, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    images, labels = fashion_mnist("train")
    generator = np.random.default_rng(seed)
    while True:
        order = generator.permutation(len(images))
        for rows in order[: len(order) // size * size].reshape(-1, size):
            yield images[rows], labels[rows]


def accuracy(predict) -> float:
    """Percent of the 10,000 test images that `predict` scores highest for the right class."""
    images, labels = fashion_mnist("t10k")
    guesses = [np.argmax(predict(batch), axis=-1) for batch in np.split(images, 100)]
    return 100 * float(np.mean(np.concatenate(guesses) == labels))


def shifted_products(x, kernel, strides, padding, *, feature_group_count, **_):
    """A square convolution in a form that XLA trains faster on a CPU. Only the float training uses it."""
    size, side = x.shape[1], kernel.shape[0]
    reach = (size - 1) // strides[0] * strides[0] + 1
    x = jnp.pad(x, [(0, 0), *jax.lax.padtype_to_pads((size, size), (side, side), strides, padding), (0, 0)])
    taps = [
        jax.lax.slice(x, (0, i, j, 0), (len(x), i + reach, j + reach, x.shape[3]), (1, *strides, 1))
        for i in range(side)
        for j in range(side)
    ]
    if feature_group_count > 1:
        return sum(tap * weights for tap, weights in zip(taps, kernel.reshape(side * side, -1), strict=True))
    patches = jnp.concatenate(taps, axis=-1)
    products = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return products.reshape(*patches.shape[:3], -1)


class ConvNorm(nnx.Module):
    def __init__(self, inputs, outputs, size, stride, rngs, **options):
        self.conv = nnx.Conv(inputs, outputs, (size, size), stride, use_bias=False, rngs=rngs, **options)
        self.norm = nnx.BatchNorm(outputs, momentum=0.97, rngs=rngs)

    def __call__(self, x):
        return self.norm(self.conv(x))


class Residual(nnx.Module):
    def __init__(self, inputs, outputs, stride, rngs):
        self.first = ConvNorm(inputs, outputs, 3, stride, rngs)
        self.second = ConvNorm(outputs, outputs, 3, 1, rngs)
        self.shortcut = ConvNorm(inputs, outputs, 1, stride, rngs) if stride > 1 else None

    def __call__(self, x):
        y = self.second(nnx.relu(self.first(x)))
        return nnx.relu(y + (self.shortcut(x) if self.shortcut else x))


class ResNet8(nnx.Module):
    def __init__(self, rngs):
        self.stem = ConvNorm(1, 12, 3, 2, rngs)
        self.blocks = nnx.List(
            [Residual(12, 12, 1, rngs), Residual(12, 24, 2, rngs), Residual(24, 48, 2, rngs)]
        )
        self.head = nnx.Linear(48, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=(1, 2)))


class DSCNN(nnx.Module):
    def __init__(self, rngs):
        layers = [ConvNorm(1, 32, 3, 2, rngs)]
        for stride in (1, 2, 1, 1):
            layers.append(ConvNorm(32, 32, 3, stride, rngs, feature_group_count=32))
            layers.append(ConvNorm(32, 32, 1, 1, rngs))
        self.layers = nnx.List(layers)
        self.head = nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, x):
        for layer in self.layers:
            x = nnx.relu(layer(x))
        return self.head(x.mean(axis=(1, 2)))


MODELS = {"resnet": ResNet8, "dscnn": DSCNN}


def _train(name: str, seed: int) -> nnx.State:
    model = MODELS[name](nnx.Rngs(seed))
    model.set_attributes(conv_general_dilated=shifted_products)
    graphdef, params, stats = nnx.split(model, nnx.Param, ...)
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(FLOAT_STEPS, 1e-2, 0.1), weight_decay=0.02)

    def loss(params, stats, x, y):
        model = nnx.merge(graphdef, params, stats, copy=True)
        value = optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()
        return value, nnx.state(model, nnx.Not(nnx.Param))

    @jax.jit
    def step(params, stats, state, x, y):
        gradients, stats = jax.grad(loss, has_aux=True)(params, stats, x, y)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), stats, state

    state = optimizer.init(params)
    for _, batch in zip(range(FLOAT_STEPS), training_batches(seed, FLOAT_BATCH), strict=False):
        params, stats, state = step(params, stats, state, *batch)
    return nnx.merge_state(params, stats)


def float_model(name: str, seed: int) -> nnx.Module:
    """The trained model, made of ordinary Flax layers and in evaluation mode."""
    path = CACHE / f"{name}-{seed}.npz"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        np.savez(path.with_suffix(".partial.npz"), *jax.tree.leaves(_train(name, seed)))
        path.with_suffix(".partial.npz").replace(path)
    graphdef, state = nnx.split(MODELS[name](nnx.Rngs(seed)))
    model = nnx.merge(graphdef, jax.tree.structure(state).unflatten(map(jnp.asarray, np.load(path).values())))
    model.eval()
    return model


if __name__ == "__main__":
    for seed in range(3):
        for name in MODELS:
            model = float_model(name, seed)
            score = accuracy(jax.jit(lambda x, model=model: model(x)))
            print(f"{name} seed {seed}: {score:.2f}% after {time.process_time():.0f} CPU seconds", flush=True)
