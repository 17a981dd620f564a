"""The nets behind `stored/version_1.pickle`. To write that file, run this one with commit a7478a4 installed."""

import itertools
import pickle
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import qjax
from qjax import export, training

STORED = Path(__file__).parent / "stored"
X = np.float32(np.arange(8 * 32).reshape(8, 4, 4, 2) * 37 % 101 / 40 - 1)


class Model(nnx.Module):
    """Its weights come from the stored `params`, and its statistics are exact in float32."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv, self.norm = nnx.Conv(2, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.gate, self.head = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 3, rngs=rngs)
        self.norm.mean[...], self.norm.var[...] = np.float32([0.25, 0, -0.5, 1]), np.float32([1, 2, 0.5, 3])

    def __call__(self, x):
        x = nnx.relu(self.norm(self.conv(x))).mean((1, 2))
        return self.head(x * nnx.sigmoid(self.gate(x)) + x)


CASES = {
    "int4": lambda: qjax.trace(Model(), X[:1], weights="int4"),
    "int16": lambda: qjax.trace(Model(), X[:1], activations="int16"),
    "uint8": lambda: qjax.trace(Model(), X[:1], activations="uint8"),
    "moving": lambda: qjax.trace(Model(), X[:1]),
    "file": lambda: qjax.trace(export.load(STORED / "version_1.bin")),
}


def integers(graph):
    return [(t.name, t.scale, t.zero_point, t.data) for t in graph.tensors]


def trained(name):
    net, stats = CASES[name](), None
    params = net.params if name == "file" else training.calibrate(net, [X / 2])
    data, adam = itertools.repeat((X,)), optax.adam(2e-2)
    params = training.fit(params, lambda p, x: ((net.apply(p, x) - 2) ** 2).mean(), data, adam, 20)
    if name == "moving":
        stats = net.train_apply(params, net.stats, jax.random.key(0), X)[1]
        net = net.with_stats(stats)
        export.save(net.freeze(params), STORED / "version_1.tflite")
        (STORED / "version_1.tflite").rename(STORED / "version_1.bin")
    return jax.device_get((params, stats, integers(net.freeze(params)), net.apply(params, X)))


if __name__ == "__main__":
    (STORED / "version_1.pickle").write_bytes(pickle.dumps({name: trained(name) for name in CASES}))
