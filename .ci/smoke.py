"""A short use of each library that the demo leaves out, such as Linen, Orbax, Keras and ONNX Runtime.

`.ci/run` runs it in an empty folder, on the lowest versions that `pyproject.toml` allows.
"""

import itertools
import os
import subprocess
import sys
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"

import flax.linen as nn
import jax
import keras
import numpy as np
import onnx
import optax
import soundfile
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

keras.Sequential([keras.Input((64,)), keras.layers.Dense(3)]).save("dense.h5")
relu = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["" : 13]> relu (float[1, 64] x) => (float[1, 64] y) { y = Relu(x) }'
)
onnx.save(relu, "relu.onnx")
Path("sounds").mkdir()
for index, sound in enumerate(x.reshape(8, -1)[:, :64]):
    soundfile.write(f"sounds/{index}.wav", sound, 16_000)

Path("images").mkdir()
Image.fromarray(pixels[0]).save("images/sample.png")
for command in (
    "--help",
    "convert --help",
    "convert dense.h5 --calibrate sounds --output dense.tflite",
    "convert relu.onnx --calibrate sounds --output relu.tflite",
    "inspect linen.tflite",
    "run linen.tflite --input images --pixel-range 0 1 --output linen.npz",
    "report linen.tflite --target ethos-u55-128 --output linen.html",
):
    subprocess.run([Path(sys.executable).with_name("qjax"), *command.split()], check=True)
