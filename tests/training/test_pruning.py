"""`prune`, and zeros that stay zero."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from training_cases import assert_same, convolve, correlated, dense_params, error, labelled, mlp, normal

import qjax
from qjax import QjaxError, QjaxWarning, export, training
from qjax.net.formats import weights_of
from qjax.net.masks import masks_of
from support import models
from support.onnx_models import Model
from support.promise import assert_exact
from support.zoo import zoo_path

DATA = correlated(0, 256)
U85 = "ethos-u85-256"


def weights(graph, depthwise=False):
    """The steps from zero of each layer's exported weights."""
    nodes = [node for node in graph.nodes if weights_of(node) and node.operator.is_depthwise == depthwise]
    tensors = dict.fromkeys(node.inputs[weights_of(node)[0]] for node in nodes)
    return [tensor.data.astype(int) - np.ravel(tensor.zero_point)[0] for tensor in tensors]


def most_in_four(values):
    return max(
        np.count_nonzero(values[..., at : at + 4], axis=-1).max() for at in range(0, values.shape[-1], 4)
    )


def assert_two_of_four(graph):
    assert {most_in_four(values) for values in weights(graph)} - {1} == {2}


def kernels(model):
    return [np.asarray(layer["kernel"]).T for layer in model.values()]


def assert_zeros_stay(net, params, wanted):
    for found in (weights(net.freeze(params)), kernels(net.to_model(params))):
        for ours, theirs in zip(found, wanted, strict=True):
            assert (theirs == 0).any() and not ours[theirs == 0].any()


def perceptron(model=None, **options):
    return qjax.trace(mlp, DATA[:1], params=model or dense_params(16, 24, 4), **options)


def loss_of(net):
    return lambda params, x, y: optax.softmax_cross_entropy_with_integer_labels(
        net.apply(params, x), y
    ).mean()


def fitted(net, params, optimizer=None):
    return training.fit(params, loss_of(net), labelled(), optimizer or optax.adam(1e-2), 5)


def thinned(model, share=0.5):
    """As another tool would prune it."""

    def thin(x):
        return np.where(np.abs(x) > np.quantile(np.abs(x), share), x, 0) if x.ndim > 1 else x

    return jax.tree.map(thin, model)


@functools.cache
def pruned(sparsity="2:4", weights="int4"):
    net = perceptron(weights=weights)
    return net, training.prune(net, net.params, iter([DATA]), sparsity)


def test_the_other_weights_make_up_for_those_removed():
    (net, params), unseen = pruned(0.5, "int8"), correlated(50, 256)
    assert [np.mean(kernel == 0) for kernel in kernels(params["model"])] == [0.5, 0.5]
    by_size = training.calibrate(net, [DATA], params={"model": thinned(net.params["model"])})
    assert error(net, params, unseen) < error(net, by_size, unseen) / 4


def test_zeros_survive_an_optimizer_that_moves_every_leaf(tmp_path):
    net, params = pruned()
    assert_two_of_four(net.freeze(params))
    start, noise = kernels(params["model"]), np.random.default_rng(0)
    shaken = jax.tree.map(lambda x: (0.3 * x + noise.normal(0, 0.03, x.shape)).astype(np.float32), params)
    assert all(kernel.all() for kernel in kernels(shaken["model"]))
    assert_zeros_stay(net, shaken, start)
    assert_exact(net, shaken, DATA[:4], emulate=False)
    assert_zeros_stay(net, training.calibrate(net, [DATA], params=shaken, equalise=True), start)
    assert_zeros_stay(net, serialization.from_bytes(net.params, serialization.to_bytes(shaken)), start)
    training.save(tmp_path / "net.npz", net, shaken)
    restored = training.restore(tmp_path / "net.npz", perceptron())
    assert_same(masks_of(restored[1]), masks_of(shaken))
    assert_zeros_stay(*restored, start)


@pytest.mark.slow
def test_fit_trains_only_the_weights_that_are_left():
    net, params = pruned()
    trained = fitted(net, params, optax.chain(optax.adamw(1e-2), optax.add_noise(1e-4, 0, key=0)))
    for before, after in zip(kernels(params["model"]), kernels(trained["model"]), strict=True):
        np.testing.assert_array_equal(after != before, before != 0)
    assert_zeros_stay(net, trained, kernels(params["model"]))


def test_pruning_again_keeps_the_earlier_zeros():
    net, params = pruned(0.5, "int8")
    assert_same(training.prune(net, params, [DATA], 0.25)["model"], params["model"])
    further = training.prune(net, params, [DATA], {"layer0": jnp.float32(0.75)})
    assert [np.mean(kernel == 0) for kernel in kernels(further["model"])] == [0.75, 0.5]
    assert_same(further["model"]["layer1"], params["model"]["layer1"])
    both = training.prune(net, further, [DATA], "2:4")
    assert_two_of_four(net.freeze(both))
    assert_zeros_stay(net, both, kernels(further["model"]))


def test_dense_lets_zeros_train_again():
    net, params = pruned(0.5, "int8")
    params = training.calibrate(net, [DATA], params=training.prune(net, params, [DATA], {"layer1": "dense"}))
    first, second = kernels(net.to_model({**params, "model": dense_params(16, 24, 4)}))
    assert np.mean(first == 0) == 0.5 and second.all()


@pytest.mark.parametrize("options", [{"weights": "int4"}, {"activations": "uint8"}])
def test_zeros_that_a_model_came_with_stay(options):
    model = thinned(dense_params(16, 24, 4))
    net = perceptron(model, **options)
    params = training.calibrate(net, [DATA])
    assert_zeros_stay(net, params, kernels(model))
    assert_zeros_stay(net, {**params, "model": dense_params(16, 24, 4)}, kernels(model))


def test_zeros_that_a_file_came_with_stay_and_those_of_rounding_train(tmp_path):
    net = perceptron(weights="int4")
    params = training.prune(net, net.params, [DATA], {"layer0": 0.5})
    export.save(net.freeze(params), tmp_path / "model.tflite")
    graph = export.load(tmp_path / "model.tflite")
    loaded = qjax.trace(graph)
    moved = {**loaded.params, "model": jax.tree.map(lambda x: x + 1, loaded.params["model"])}
    before, after = weights(graph), weights(loaded.freeze(moved))
    assert not after[0][before[0] == 0].any()
    assert (before[1] == 0).any() and after[1][before[1] == 0].all()


@pytest.mark.parametrize(
    "start",
    [np.zeros((16, 16)), np.eye(16), normal(0, 16, 16) * (np.arange(16) < 12)],
    ids=["zero", "identity", "new"],
)
def test_a_layer_that_only_starts_at_zero_is_not_held(start):
    model = dense_params(16, 16, 16)
    model["layer1"]["kernel"] = start.astype(np.float32)
    net = perceptron(model, weights="int4")
    params = training.calibrate(net, [DATA], repair=False)
    assert all(
        kernel.all() for kernel in kernels(net.to_model({**params, "model": dense_params(16, 16, 16)}))
    )
    # Training leaves the weights behind a dead unit at zero, and the optimizer's state must still fit.
    model["layer1"]["kernel"] = normal(1, 16, 16) * (np.arange(16) > 2)[:, None]
    again = training.calibrate(net, [DATA], params={**params, "model": model}, repair=False)
    assert jax.tree.structure(again) == jax.tree.structure(params)


def test_a_net_without_zeros_has_nothing_to_hold():
    params = training.calibrate(perceptron(weights="int4"), [DATA], repair=False)
    assert not masks_of(params) and not any("sparse" in entry for entry in params["ranges"].values())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::qjax.QjaxWarning")
def test_layers_that_start_at_zero_get_a_pattern_and_still_train():
    def gated(p, x):
        return (x + (x @ p["branch"]) * p["gain"]) @ p["head"]

    model = {
        "branch": normal(0, 16, 16),
        "gain": np.zeros(16, np.float32),
        "head": np.zeros((16, 16), np.float32),
    }
    net = qjax.trace(gated, DATA[:1], params=model)
    trained = fitted(net, training.prune(net, net.params, [DATA], "2:4"))
    assert [np.mean(trained["model"][name] == 0) for name in model] == [0.5, 0, 0.5]
    assert_two_of_four(net.freeze(trained))


@pytest.mark.parametrize(("depth", "left"), [(2, 2), (3, 2), (6, 4), (7, 4)])
def test_a_last_group_is_filled_up_with_zeros(depth, left):
    net = qjax.trace(mlp, DATA[:1, :depth], params=dense_params(depth, 8))
    (kernel,) = kernels(training.prune(net, net.params, [DATA[:, :depth]], "2:4")["model"])
    assert most_in_four(kernel) == 2 and set(np.count_nonzero(kernel, axis=1)) == {left}


def test_tied_weights_are_sparse_in_both_directions():
    net = qjax.trace(lambda w, x: jax.nn.relu(x @ w) @ w.T, DATA[:1], params=normal(0, 16, 8))
    params = training.prune(net, net.params, [DATA], "2:4")
    assert_two_of_four(net.freeze(params))
    np.testing.assert_array_equal(params["model"], np.where(params["model"] == 0, 0, net.params["model"]))


def test_depthwise_layers_take_only_a_fraction():
    def separable(p, x):
        return convolve(convolve(x, p["depthwise"]), p["pointwise"])

    x, model = (
        normal(0, 16, 6, 6, 8),
        {"depthwise": normal(1, 3, 3, 1, 8), "pointwise": normal(2, 1, 1, 8, 8)},
    )
    net = qjax.trace(separable, x[:1], params=model)
    assert jax.tree.map(lambda w: np.mean(w == 0), training.prune(net, net.params, [x], "2:4")["model"]) == {
        "depthwise": 0,
        "pointwise": 0.5,
    }
    assert np.mean(training.prune(net, net.params, [x], 0.25)["model"]["depthwise"] == 0) == 0.25
    with pytest.raises(QjaxError, match=r"depthwise cannot be pruned: 2:4 lies along input channels"):
        training.prune(net, net.params, [x], {"depthwise": "2:4"})


def test_weights_that_are_no_parameters_are_named():
    def adapted(p, x):
        return jax.nn.relu(x @ (p["base"] + p["down"] @ p["up"])) @ p["head"]

    model = {
        "base": normal(0, 16, 8),
        "down": normal(1, 16, 2),
        "up": normal(2, 2, 8),
        "head": normal(3, 8, 4),
    }
    net = qjax.trace(adapted, DATA[:1], params=model)
    with pytest.warns(QjaxWarning, match="stayed dense"):
        params = training.prune(net, net.params, [DATA], 0.5)
    assert [np.mean(params["model"][name] == 0) for name in model] == [0, 0, 0, 0.5]
    closed = qjax.trace(lambda x: x @ model["base"], DATA[:1])
    with pytest.raises(QjaxError, match="cannot be pruned: its weights are fixed"):
        training.prune(closed, closed.params, [DATA], 0.5)


@pytest.mark.parametrize(
    ("sparsity", "message"),
    [
        *((bad, "must be '2:4'") for bad in (1, 1.5, -0.1, 50, np.nan, True, None, "1:4", "50%", [0.5], 1j)),
        ({}, "names no layer"),
        ({0: 0.5}, "must be text"),
        ({"*": 0.5, "layer1": 2}, r"sparsity\['layer1'\]` is 2"),
        ({"layer7": 0.5}, "matches no layer; the nearest are layer"),
    ],
)
def test_a_bad_sparsity_is_refused_before_data_is_read(sparsity, message):
    net, params = pruned()
    batches = iter([DATA])
    with pytest.raises(QjaxError, match=message):
        training.prune(net, params, batches, sparsity)
    assert next(batches) is DATA


def test_other_bad_arguments():
    net, params = pruned()
    for arguments, message in [
        ((mlp, params, [DATA]), "takes the net"),
        ((net, None, [DATA]), "`params` must be"),
        ((net, params, []), "no calibration data"),
        ((net, params, itertools.islice(labelled(), 1)), "without labels"),
    ]:
        with pytest.raises(QjaxError, match=message):
            training.prune(*arguments, "2:4")


def test_params_of_version_1_can_be_pruned():
    net = perceptron()
    old = net.in_formats(dataclasses.replace(net.plan.formats, version=1))
    assert_two_of_four(old.freeze(training.prune(old, training.calibrate(old, [DATA]), [DATA], "2:4")))


def assert_prunes(net, *inputs):
    """2:4 in the exported weights, also after every parameter has moved."""
    params = training.prune(net, net.params, [inputs], "2:4")
    assert_two_of_four(net.freeze({**params, "model": jax.tree.map(lambda x: x + 0.05, params["model"])}))
    return params


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gru", "equinox"])
def test_two_of_four_in_architectures(name):
    case = models.ARCHITECTURES[name]()
    assert_prunes(case.trace(), *case.batch(np.random.default_rng(0), 32))


@pytest.mark.slow
def test_the_search_for_formats_keeps_masks():
    net, params = pruned(0.5, "int8")
    params = training.prune(net, params, [DATA], {"layer1": "dense"})
    found = training.search_precision(net, [DATA], min_db=5, params=params)
    assert_same(masks_of(found.params), masks_of(params))


@pytest.mark.slow
def test_two_of_four_follows_a_rewrite():
    x = normal(0, 32, 16, 16, 3)
    net = qjax.trace(lambda w, x: convolve(x, w, 4), x[:1], params=normal(1, 6, 6, 3, 8))
    assert weights(net.skeleton)[0].shape == (8, 2, 2, 48)
    assert_prunes(net, x)


@pytest.mark.slow
def test_two_of_four_in_an_onnx_file(tmp_path):
    m = Model()
    y = m.Flatten(m.Relu(m.Conv(m.input("x", (1, 8, 5, 5)), m.weights(6, 8, 3, 3))))
    assert_prunes(
        qjax.trace(export.load(m.save(tmp_path, [m.MatMul(y, m.weights(54, 4))]))), normal(0, 32, 8, 5, 5)
    )


@pytest.mark.slow
def test_two_of_four_in_keras():
    from support.keras_library import keras, layers, randomised

    steps = [
        layers.Conv2D(8, 3),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Flatten(),
        layers.Dense(4),
    ]
    model, x = randomised(keras.Sequential([keras.Input((5, 5, 8)), *steps])), normal(0, 32, 5, 5, 8)
    net = qjax.trace(model, x[:1])
    assert np.mean(net.to_model(assert_prunes(net, x)).get_weights()[0] == 0) == 0.5


@pytest.mark.slow
def test_live_batch_norm_ignores_removed_weights():
    case = models.ARCHITECTURES["ds_cnn"]()
    net, (x,) = case.trace(), case.batch(np.random.default_rng(0), 32)
    params = training.prune(net, net.params, [x], 0.5)
    filled = jax.tree.map(lambda w: jnp.where(w == 0, 1, w) if w.ndim > 1 else w, params["model"])

    def run(params):
        return net.train_apply(params, net.stats, jax.random.key(0), x)

    assert_same(run({**params, "model": filled}), run(params))


@pytest.mark.slow
def test_a_pruned_backbone_keeps_its_zeros_under_a_new_head():
    backbone, params = pruned()
    model = {"backbone": params, "head": np.zeros((4, 4), np.float32) + np.eye(4, dtype=np.float32)}
    net = qjax.trace(
        lambda p, x: jax.nn.relu(backbone.apply_float(p["backbone"], x)) @ p["head"], DATA[:1], params=model
    )
    *body, head = weights(net.freeze(fitted(net, training.calibrate(net, [DATA]))))
    assert [most_in_four(values) for values in (*body, head)] == [2, 2, 4]


@pytest.mark.slow
def test_vela_runs_a_pruned_file_in_its_sparse_mode():
    net = qjax.trace(export.load(zoo_path("mlperf_resnet8_int8")), target=U85)
    x = np.random.default_rng(0).uniform(0, 255, (32, 32, 32, 3)).astype(np.float32)
    graphs = (net.freeze(params) for params in (net.params, assert_prunes(net, x)))
    dense, sparse = (export.estimate(graph, U85, verify=False).cycles for graph in graphs)
    assert sparse <= 0.75 * dense
