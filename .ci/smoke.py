"""A short use of each library that the demo leaves out: Linen, Orbax, TensorStore, ONNX, Matplotlib and Pillow.

`.ci/run` runs it in an empty folder, on the lowest versions that `pyproject.toml` allows.
"""

import itertools
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import onnx
import optax
from PIL import Image

import qjax
from qjax import export, training


class Cnn(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(4, (3, 3))(x)))
        return nn.Dense(3)(x.reshape(len(x), -1))


pixels = np.random.default_rng(0).integers(0, 256, (8, 6, 6, 3), np.uint8)
x = pixels.astype(np.float32) / 255
net = qjax.trace(Cnn().apply, x[:1], params=Cnn().init(jax.random.key(0), x[:1]))
params = training.calibrate(net, [x])


def loss(params, x):
    return (net.apply(params, x) ** 2).mean()


for steps in (2, 4):  # The second run resumes the first.
    trained = training.fit(params, loss, itertools.repeat((x,)), optax.adam(1e-3), steps, checkpoint="run")
training.save("trained.npz", net, trained)
for path in ("run", "trained.npz"):
    _, restored = training.restore(path, net)
    np.testing.assert_array_equal(net.apply(restored, x), net.apply(trained, x))

graph = net.freeze(trained)
for suffix in ("tflite", "tosa", "onnx", "stablehlo", "cc"):
    export.save(graph, f"linen.{suffix}")
onnx.checker.check_model("linen.onnx", full_check=True)

Path("images").mkdir()
Image.fromarray(pixels[0]).save("images/sample.png")
for command in (
    "--help",
    "convert --help",
    "inspect linen.tflite",
    "run linen.tflite --input images --pixel-range 0 1 --output linen.npz",
    "report linen.tflite --target ethos-u55-128 --output linen.html",
):
    subprocess.run([Path(sys.executable).with_name("qjax"), *command.split()], check=True)
