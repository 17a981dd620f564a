"""The models and data that the tests of the command line share."""

import numpy as np

from qjax.graph import Tensor

from .graphs import random_values, single_operator

RNG = np.random.default_rng(0)
X = random_values(RNG, (5, 4, 4, 3), np.int8)
WEIGHTS = random_values(RNG, (2, 3, 3, 3), np.int8)
U55 = ("--target", "ethos-u55-128")


def convolution():
    x = Tensor("pixels", (1, 4, 4, 3), np.int8, 1 / 255, -128)
    weights = Tensor.constant("w", WEIGHTS, scale=[0.01, 0.02])
    bias = Tensor.constant("b", [5, -7], np.int32, scale=np.float32(x.scale) * weights.scale)
    return single_operator("CONV_2D", [x, weights, bias], ("int8", 0.1, 3))


def float_convolution():
    inputs = [Tensor("x", (1, 4, 4, 3), np.float32), Tensor.constant("w", WEIGHTS / 100, np.float32)]
    return single_operator("CONV_2D", [*inputs, Tensor.constant("b", [1, 0], np.float32)], ("float32",))


def outputs_for(qjax, *inputs, command=("run",), model="model.tflite"):
    status, _, errors = qjax(*command, model, *(f"--input={path}" for path in inputs), "--output", "y.npz")
    assert status == 0, errors
    return next(iter(np.load("y.npz").values()))
