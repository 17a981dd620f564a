"""How long tracing takes: MobileNetV2, and a residual network at one and ten times its depth.

Run it as `python benchmarks/tracing.py`. The peer is what every JAX user pays already: compiling and
running the model once under `jax.jit`.
"""

import time

import jax
import numpy as np
from flax import nnx

import qjax

MOBILENET_V2 = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]
"""Expansion, channels, repeats and stride of each stage."""

RANDOM, RNGS = np.random.default_rng(0), nnx.Rngs(0)


def kernel(key, shape, dtype):
    return jax.numpy.asarray(RANDOM.normal(size=shape) / np.sqrt(np.prod(shape[:-1])), dtype)


def block(inputs, outputs, size=1, stride=1, groups=1, activation=nnx.relu6):
    options = {"feature_group_count": groups, "use_bias": False, "kernel_init": kernel, "rngs": RNGS}
    conv = nnx.Conv(inputs, outputs, (size, size), stride, **options)
    return nnx.Sequential(conv, nnx.BatchNorm(outputs, use_running_average=True, rngs=RNGS), activation)


class InvertedResidual(nnx.Module):
    def __init__(self, inputs, outputs, expansion, stride):
        wide = inputs * expansion
        widen = [block(inputs, wide)] if expansion > 1 else []
        narrow = block(wide, outputs, activation=lambda x: x)
        self.body = nnx.Sequential(*widen, block(wide, wide, 3, stride, wide), narrow)

    def __call__(self, x):
        y = self.body(x)
        return x + y if x.shape == y.shape else y


def mobilenet_v2():
    layers, width = [block(3, 32, 3, 2)], 32
    for expansion, channels, repeats, stride in MOBILENET_V2:
        for index in range(repeats):
            layers.append(InvertedResidual(width, channels, expansion, 1 if index else stride))
            width = channels
    head = nnx.Linear(1280, 1000, kernel_init=kernel, rngs=RNGS)
    return nnx.Sequential(*layers, block(width, 1280), lambda x: x.mean((1, 2)), head)


def residual(depth):
    return nnx.Sequential(*(InvertedResidual(8, 8, 2, 1) for _ in range(depth)))


def seconds(function):
    start, used = time.perf_counter(), time.process_time()
    function()
    return time.perf_counter() - start, time.process_time() - used


def measure(name, model, shape):
    x = np.zeros(shape, np.float32)
    tracing = seconds(lambda: qjax.trace(model, x))
    compiling = seconds(lambda: nnx.jit(lambda model, x: model(x))(model, x).block_until_ready())
    print(f"{name:24}{tracing[0]:8.1f}{tracing[1]:8.1f}{compiling[0]:8.1f}{compiling[1]:8.1f}")


if __name__ == "__main__":
    print(f"{'seconds':24}{'trace':>8}{'CPU':>8}{'jit':>8}{'CPU':>8}")
    measure("MobileNetV2, 224x224", mobilenet_v2(), (1, 224, 224, 3))
    for depth in (10, 100):
        measure(f"{depth} residual blocks", residual(depth), (1, 16, 16, 8))
