"""The paths that the 8-bit kernels choose by shape or by scale, on both sides of each condition."""

import numpy as np
import pytest
from native_cases import run_on

from qjax.graph import Tensor
from qjax.native import library
from support.graphs import random_inputs, single_operator
from support.oracles import assert_equal, litert, tflm

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture(params=["fastest", pytest.param("others", marks=pytest.mark.slow)])
def check(request):
    """Asserts that the kernels give an oracle's integers."""
    fastest, *others = library.instruction_sets()

    def check(graph, *inputs, oracle=tflm):
        expected = oracle(graph, *inputs)
        for name in [fastest] if request.param == "fastest" else others:
            assert_equal(run_on("native", graph, *inputs, instruction_set=name), expected)

    return check


def layer(op, x, weights, scales, biases, zero_point, **attrs):
    """The output has a scale of 1, so a channel's multiplier is its scale times the input's."""
    axis = 3 if op == "DEPTHWISE_CONV_2D" else 0
    weights = Tensor.constant("w", weights, np.int8, scale=scales, axis=axis)
    biases = Tensor.constant("b", biases, np.int32, scale=np.float32(x.scale) * np.float32(scales))
    return single_operator(op, [x, weights, biases], (np.int8, 1.0, zero_point), **attrs)


@pytest.mark.parametrize("shifts", [(1, 1), (2, 13), (14, 14), (15, 16), (0, 22)])
@pytest.mark.parametrize(("activation", "zero_point"), [("RELU", -128), ("NONE", 127), ("NONE", 3)])
@pytest.mark.parametrize("input_scale", [1.0, 1.01])  # Multipliers of 24 bits, with ties, and of all 31.
def test_the_sums_around_each_change_of_the_output(rng, check, shifts, activation, zero_point, input_scale):
    """A channel's bias lies at one change, or far outside the type, and the input sweeps across it."""
    channels = 2000
    x = Tensor("x", (1, 16, 16, 1), np.int8, input_scale, 0)
    fractions = np.where(rng.random(channels) < 0.1, 0.5, rng.uniform(0.5, 0.98, channels))
    scales = np.float32(fractions * 2.0 ** -rng.integers(shifts[0], shifts[1] + 1, channels))
    biases = np.round((rng.integers(-130, 130, channels) - zero_point + 0.5) / (x.scale * np.float64(scales)))
    biases[:40] = rng.choice([-1, 1], 40) * 2 ** rng.uniform(22, 30.9, 40)
    biases = np.clip(biases, 1000 - 2**31, 2**31 - 1000)
    ones = np.ones((channels, 1, 1, 1))
    graph = layer("CONV_2D", x, ones, scales, biases, zero_point, activation=activation)
    check(graph, np.arange(-128, 128, dtype=np.int8).reshape(x.shape))


def random_layer(rng, op, image, shape, channels, **attrs):
    """Now and then one channel has a multiplier so small, or so large, that the layer rounds another way."""
    x = Tensor("x", (1, *image), np.int8, 1.0, int(rng.integers(-128, 128)))
    scales = rng.uniform(0.003, 0.01, channels) / np.sqrt(np.prod(shape) / channels)
    scales[rng.integers(channels)] = rng.choice([1e-3, 1e-3, 1e-7, 0.7])
    weights, biases = rng.integers(-127, 128, shape), rng.integers(-5000, 5000, channels)
    return layer(op, x, weights, scales, biases, -9, activation=str(rng.choice(["NONE", "RELU"])), **attrs)


@pytest.mark.parametrize("filters", [1, 4, 8, 9, 16, 24, 32, 40, 64, 65, 96, 112, 144])
@pytest.mark.parametrize(
    ("image", "size", "stride"), [((7, 7, 20), 1, 1), ((41, 36, 3), 3, 2), ((30, 5, 100), 3, 1)]
)
def test_a_convolution_of_each_width(rng, check, filters, image, size, stride):
    shape = (filters, size, size, image[2])
    graph = random_layer(rng, "CONV_2D", image, shape, filters, stride=(stride, stride), padding="SAME")
    check(graph, *random_inputs(rng, graph, batch=3))


@pytest.mark.parametrize("channels", [8, 15, 16, 24, 32, 48, 64, 120, 144])
@pytest.mark.parametrize(
    ("sides", "stride", "padding"),
    [
        ((1, 1), (1, 1), "SAME"),
        ((37, 5), (1, 1), "SAME"),
        ((6, 8), (2, 2), "SAME"),
        ((7, 9), (1, 2), "SAME"),
        ((10, 70), (3, 1), "VALID"),
    ],
)
def test_a_3x3_depthwise_convolution_of_each_width(rng, check, channels, sides, stride, padding):
    image, shape = (*sides, channels), (1, 3, 3, channels)
    graph = random_layer(rng, "DEPTHWISE_CONV_2D", image, shape, channels, stride=stride, padding=padding)
    check(graph, *random_inputs(rng, graph, batch=3))


@pytest.mark.parametrize(("op", "dtype"), [("ADD", "int8"), ("SUB", "int8"), ("ADD", "uint8")])
@pytest.mark.parametrize(
    "scales",
    [(0.0391, 0.104, 0.0509), (0.7, 0.0013, 0.9), (1, 1, 2), (1, 0.25, 1), (0.1, 0.3, 0.2), (1, 0.77, 0.01)],
)
def test_a_sum_of_every_pair_of_bytes(rng, check, op, dtype, scales):
    """Some scales give no ties, some give nothing else, and the last leave too few bits for an estimate."""
    values = np.arange(256, dtype=np.uint8).view(dtype)
    first, second, output = ((dtype, scale, int(rng.choice(values))) for scale in scales)
    shape = (1, 256, 256, 1)
    graph = single_operator(op, [Tensor("a", shape, *first), Tensor("b", shape, *second)], output)
    inputs = (grid.reshape(shape) for grid in np.meshgrid(values, values))
    check(graph, *inputs, oracle=tflm if dtype == "int8" else litert)
