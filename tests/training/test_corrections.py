"""Equalisation, bias correction and adaptive rounding."""

import functools
import itertools

import jax
import numpy as np
import pytest
from training_cases import classifier, convolve, correlated, error, integer_outputs, normal

import qjax
from qjax import training
from qjax.graph import Node, Tensor
from qjax.graph.interpret import float_step
from qjax.training import samples
from qjax.training.calibration import rounding
from qjax.training.calibration.layers import Layer
from qjax.training.calibration.objective import objective
from support.models import ARCHITECTURES

# These tests compare corrections, so nothing else may mend a poor result.
calibrate = functools.partial(training.calibrate, repair=False)


@pytest.mark.parametrize(
    ("op", "weights", "output", "attrs"),
    [
        ("CONV_2D", (6, 3, 2, 4), (4, 6, 6), {"stride": (2, 1)}),
        ("CONV_2D", (6, 2, 3, 2), (5, 2, 6), {"dilation": (2, 2), "padding": "VALID"}),
        ("DEPTHWISE_CONV_2D", (1, 3, 3, 8), (4, 3, 8), {"stride": (2, 2)}),
        ("TRANSPOSE_CONV", (3, 3, 4, 4), (14, 12, 3), {"stride": (2, 2)}),
        ("TRANSPOSE_CONV", (3, 3, 2, 4), (15, 7, 3), {"stride": (2, 1), "padding": "VALID"}),
        ("FULLY_CONNECTED", (5, 4), (7, 6, 5), {"keep_num_dims": True}),
    ],
)
def test_patches_times_matrices_is_the_layer(op, weights, output, attrs):
    x, kernel = Tensor("x", (1, 7, 6, 4), np.float32), Tensor.constant("w", normal(0, *weights))
    y, shape = Tensor("y", (1, *output), np.float32), Tensor.constant("shape", (1, *output), np.int32)
    node = Node(op, (shape, kernel, x) if op == "TRANSPOSE_CONV" else (x, kernel), (y,), attrs)
    layer, values = Layer(node, x, kernel, None, 3 * op.startswith("DEPTH"), False), normal(1, *x.shape)
    wanted = jax.jit(lambda v: float_step(node, [v if t is x else t.data for t in node.inputs])[0])
    products = layer.patches([values[None]]) @ layer.matrices(kernel.data)
    np.testing.assert_allclose(products.transpose(1, 0, 2).reshape(y.shape), wanted(values), atol=1e-5)
    np.testing.assert_array_equal(layer.from_matrices(layer.matrices(kernel.data)), kernel.data)


def test_adaptive_rounding_comes_close_to_the_best_integers():
    x, weights = correlated(0, 2000, 6)[None], normal(1, 1, 6, 40)
    integers, scale = rounding.round_adaptively(weights, np.ones((1, 1, 40), np.float32), (-1, 1), x, x)

    def cost(candidates):
        gap = candidates * scale - weights
        return np.sum(gap * (x.mT @ x @ gap), axis=-2)

    best = cost(np.array(list(itertools.product((-1, 0, 1), repeat=6)))[:, :, None]).min(axis=0)
    assert cost(integers).sum() < 1.25 * best.sum()
    assert cost(integers).sum() < 0.6 * cost(np.clip(np.rint(weights / scale), -1, 1)).sum()


def test_wide_layers_are_rounded_in_blocks_that_pass_their_error_on(monkeypatch):
    monkeypatch.setattr(rounding, "BLOCK", 16)
    x, weights = correlated(0, 2000, 50)[None], normal(1, 1, 50, 8)
    integers, scale = rounding.round_adaptively(weights, np.full((1, 1, 1), 0.4, np.float32), (-7, 7), x, x)
    adaptive, nearest = (
        np.mean(np.square(x @ (q * scale - weights))) for q in (integers, np.rint(weights / 0.4))
    )
    assert adaptive < 0.2 * nearest


def test_patches_of_many_chunks_are_a_sample_of_all_their_positions():
    x, kernel = Tensor("x", (1, 50, 2), np.float32), Tensor.constant("w", normal(0, 3, 2))
    node = Node(
        "FULLY_CONNECTED", (x, kernel), (Tensor("y", (1, 50, 3), np.float32),), {"keep_num_dims": True}
    )
    values = np.arange(40_000, dtype=np.float32).reshape(400, *x.shape)
    layer = Layer(node, x, kernel, None, 0, False)
    patches = layer.patches(np.split(values, [1, 150, 399]))
    np.testing.assert_array_equal(patches, layer.patches([values]))
    assert len(np.unique(patches[0, :, 0])) == patches.shape[1] < 20_000
    assert np.histogram(patches, 4, (0, 40_000))[0].min() > 0.2 * patches.size


def test_many_positions_of_few_samples_do_not_pass_for_much_data():
    def positions(seed, width):
        return np.repeat(normal(seed, 1, 40, width), 50, axis=1) + normal(seed + 1, 1, 2000, width, scale=0.1)

    # The errors have nothing to do with the inputs, so any change of the weights is for the worse.
    x, errors, weights = positions(0, 48), positions(2, 8), normal(4, 1, 48, 8)
    fitted = np.linalg.lstsq(x[0], errors[0])[0]
    assert np.square(objective(x, errors, weights).ideal - weights).sum() < 0.02 * np.square(fitted).sum()


def test_an_error_that_the_inputs_explain_is_made_up_for():
    x, weights, change = normal(0, 1, 2000, 150), normal(1, 1, 150, 200), normal(2, 1, 150, 200, scale=0.1)
    np.testing.assert_allclose(objective(x, x @ change, weights).ideal, weights + change, atol=2e-3)


def test_a_class_that_calibration_never_saw_keeps_its_score():
    weights = np.random.default_rng(0).standard_t(3, (1, 128, 60)).astype(np.float32)
    x, scale = normal(1, 1, 24, 128), 0.35 * weights.std(axis=1, keepdims=True)
    integers, scale = rounding.round_adaptively(weights, scale, (-7, 7), x, x)
    # An input of a class looks like that class's weights.
    kept = np.sum(weights * integers * scale, axis=1) / np.sum(weights * weights, axis=1)
    assert abs(np.median(kept) - 1) < 0.01


@pytest.mark.parametrize("rows", [1, 3, 4, 300])
@pytest.mark.parametrize("size", [0, 1e-25, 1, 1e25])
def test_rounding_stays_near_the_weights_on_inputs_that_tell_nothing(rows, size):
    x, weights = np.full((2, rows, 70), size, np.float32), normal(0, 2, 70, 5)
    weights[:, :, 0] = 0
    integers, scale = rounding.round_adaptively(weights, np.full((2, 1, 5), 0.4, np.float32), (-7, 7), x, x)
    assert np.mean(np.square(integers * scale - weights)) < 0.03
    assert not integers[:, :, 0].any()


def test_outputs_that_a_relu_clamps_give_way_to_those_that_it_passes():
    def model(params, x):
        return jax.nn.relu(convolve(x, params["kernel"]) + params["bias"])

    def images(seed):
        return normal(seed, 64, 6, 6, 16)

    params = {"kernel": normal(0, 3, 3, 1, 16, scale=1 / 3), "bias": np.full(16, -1.5, np.float32)}
    net = qjax.trace(model, images(0)[:1], params=params, weights="int2")
    found, wanted = (
        net.apply(calibrate(net, [images(1)]), images(2)),
        model(params, images(2)),
    )
    # Least squares over all outputs would shrink the few that pass.
    assert abs(np.mean(found) / np.mean(wanted) - 1) < 0.2


def test_corrections_keep_more_samples_of_a_large_model_as_far_as_memory_allows(monkeypatch):
    net, _, _ = classifier("int4")
    monkeypatch.setattr(samples, "KEPT_ELEMENTS", 24 * 32)

    def kept(**options):
        reservoir = samples.Reservoir(net, **options)
        assert len(list(reservoir.watching(samples.chunks(net, [[correlated(0, 640)]])))) == 20
        return sum(count for _, count in reservoir.chunks)

    assert (kept(), kept(for_corrections=True)) == (32, 256)
    monkeypatch.setattr(samples, "LIVE_ELEMENTS", 24 * 64)
    assert kept(for_corrections=True) == 64


def test_each_method_lowers_the_error_on_new_data():
    net, default, _ = classifier("int4")
    data, x = [correlated(0, 256)], correlated(50, 512)
    nearest = calibrate(net, data, adaround=False, correct_bias=False)
    unbiased = calibrate(net, data, adaround=False)
    assert error(net, unbiased, x) < 0.8 * error(net, nearest, x)
    assert error(net, default, x) < 0.5 * error(net, unbiased, x)
    means = [
        np.abs(np.mean(net.apply(p, x) - net.apply_float(p, x), axis=0)).max() for p in (nearest, unbiased)
    ]
    assert means[1] < 0.25 * means[0]


def separable(params, x):
    x = jax.nn.relu(convolve(x, params["expand"]) + params["bias"])
    x = jax.nn.relu(convolve(x, params["depthwise"], 2))
    return x.mean(axis=(1, 2)) @ params["head"]


def uneven_params():
    sizes = np.geomspace(0.02, 20, 6, dtype=np.float32)
    return {
        "expand": normal(0, 1, 1, 3, 6) * sizes,
        "bias": normal(1, 6, scale=0.2) * sizes,
        "depthwise": normal(2, 3, 3, 1, 12) / np.repeat(sizes, 2),
        "head": normal(3, 12, 4),
    }


@pytest.mark.parametrize("activations", ["int8", "uint8"])
@pytest.mark.slow
def test_equalisation_rescues_uneven_channels_and_the_file_agrees(activations):
    x = normal(4, 64, 6, 6, 3)
    net = qjax.trace(separable, x[:1], params=uneven_params(), activations=activations)
    plain = calibrate(net, [x], equalise=False, correct_bias=False)
    even = calibrate(net, [x], equalise=True, correct_bias=True, adaround=True)
    assert error(net, even, x) < min(0.05 * error(net, plain, x), 1e-3)
    np.testing.assert_array_equal(integer_outputs(net, even, x), net.apply(even, x))


@pytest.mark.parametrize(
    "between", [jax.nn.relu6, jax.nn.sigmoid, lambda x: x + jax.nn.relu(x), lambda x: x[:, ::-1]]
)
def test_equalisation_stops_where_a_factor_would_change_the_function(between):
    params = {
        "first": normal(0, 4, 6) * np.geomspace(0.1, 10, 6, dtype=np.float32),
        "second": normal(1, 6, 3),
    }
    x = normal(2, 8, 4)
    net = qjax.trace(lambda p, x: between(x @ p["first"]) @ p["second"], x[:1], params=params)
    assert error(net, calibrate(net, [x], equalise=True), x) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet_v3", "unet", "gru", "transformer", "detector"])
def test_all_methods_together_help_whole_architectures(rng, name):
    case = ARCHITECTURES[name]()
    net, data, batch = case.trace(weights="int3"), [case.batch(rng, 128)], case.batch(rng, 64)

    def gap(params):
        pairs = zip(*map(jax.tree.leaves, (net.apply(params, *batch), case(*batch))), strict=True)
        return sum(np.mean(np.square(found - wanted)) for found, wanted in pairs)

    nearest = calibrate(net, data, "minmax", adaround=False, correct_bias=False)
    assert gap(calibrate(net, data, equalise=True)) < gap(nearest)
