"""The program that wrote `version_1_run/` and `version_1_run.npz`, when qjax was at commit a7478a4.

The tests run `train` again on a copy of that folder. Today's qjax would write another version.
"""

import itertools
from pathlib import Path

import jax
import numpy as np
import optax

import qjax
from qjax import training

HERE = Path(__file__).parent
STEPS = 4
RANDOM = np.random.RandomState(0)
X, Y = RANDOM.randn(16, 6).astype(np.float32), RANDOM.randn(16, 2).astype(np.float32)
LAYERS = [
    {"kernel": RANDOM.randn(*shape).astype(np.float32) / 2, "bias": np.zeros(shape[1], np.float32)}
    for shape in ((6, 5), (5, 2))
]


def model(layers, x):
    first, last = layers
    return jax.nn.relu(x @ first["kernel"] + first["bias"]) @ last["kernel"] + last["bias"]


def traced(weights="int4"):
    return qjax.trace(model, X[:1], params=LAYERS, weights=weights)


def train(net, params, steps, folder):
    def loss(params, x, y):
        return optax.squared_error(net.apply(params, x), y).mean()

    optimizer = optax.partition(
        {True: optax.adam(1e-2), False: optax.set_to_zero()}, training.trainable(params)
    )
    return training.fit(params, loss, itertools.repeat((X, Y)), optimizer, steps, checkpoint=folder)


if __name__ == "__main__":
    net = traced()
    start = training.calibrate(net, [X])
    saved, later = train(net, start, STEPS, HERE / "version_1_run"), train(net, start, 2 * STEPS, None)
    np.savez(
        HERE / "version_1_run.npz", outputs=net.apply(saved, X), later_kernel=later["model"][0]["kernel"]
    )
    for marker in HERE.rglob("commit_success.txt"):
        marker.write_text("")  # Orbax notes the folder's absolute path here.
