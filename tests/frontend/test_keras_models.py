"""Keras models as they are. The oracle is Keras itself."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import qjax
from qjax import QjaxError, training
from support.keras_library import assert_close, keras, layers, normalising, predicted, randomised
from support.placement import left_on_cpu
from support.promise import assert_exact, decibels

RNG = np.random.default_rng(0)
X = RNG.normal(size=(16, 4)).astype(np.float32)
TOKENS = np.array([[1, 2, 0], [4, 0, 0], [1, 5, 3]], np.int32)
KEY = jax.random.key(0)


def sequential(*parts, shape=(4,), **options):
    return randomised(keras.Sequential([keras.Input(shape, **options), *parts]))


def with_a_frozen_backbone():
    backbone = keras.Sequential(
        [layers.Dense(4, name="fc"), layers.BatchNormalization(name="bn")], name="backbone"
    )
    model = sequential(backbone, layers.ReLU(), layers.Dense(4, name="head"), name="features")
    backbone.trainable = False
    return model


def paths(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree.leaves_with_path(tree)
    }


def changed(before, model):
    """The names of the layers and weights that are no longer as `before`."""
    pairs = zip(before, model.weights, strict=True)
    return {"/".join(new.path.split("/")[-2:]) for old, new in pairs if not np.array_equal(old, new)}


def test_layers_keep_their_names_and_only_trainable_weights_are_parameters():
    model = with_a_frozen_backbone()
    net = qjax.trace(model, X)
    assert paths(net.params["model"]) == {"head/kernel", "head/bias"}
    assert paths(net.stats["model"]) == {
        *(f"backbone/fc/{name}" for name in ("kernel", "bias")),
        *(f"backbone/bn/{name}" for name in ("gamma", "beta", "moving_mean", "moving_variance")),
    }
    assert [node.name for node in net.skeleton.nodes] == ["backbone/fc", "head"]
    assert net.skeleton.inputs[0].name == "features"
    assert_close(net.apply_float(net.params, X), predicted(model, X))


@pytest.mark.parametrize("given", ["arrays", "variables", "under jit and remat"])
def test_frozen_weights_of_a_stateless_call_are_no_parameters(given):
    model = with_a_frozen_backbone()
    variables = {"a": model.non_trainable_variables, "b": model.trainable_variables}

    def call(params, x):
        return model.stateless_call(params["b"], params["a"], x)[0]

    net = qjax.trace(
        jax.checkpoint(jax.jit(call)) if "jit" in given else call,
        X,
        params=variables if given == "variables" else jax.tree.map(np.array, variables),
    )
    assert paths(net.params["model"]) == {"b/0", "b/1"}
    assert len(paths(net.stats["model"])) == 6


def test_two_lists_that_are_not_for_keras_both_train():
    net = qjax.trace(lambda p, x: x @ p[0][0] + p[1][0], X, params=([X[:4]], [X[0]]))
    assert len(paths(net.params["model"])) == 2


class Subclassed(keras.Model):
    """Keras cannot copy it: it has no config, and holds a closure."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.heads = encoder, [layers.Dense(4, name="head"), layers.Dense(4, name="head")]
        self.second = lambda x: self.heads[1](x)

    def call(self, x, gain=1.0):
        return {"first": self.heads[0](self.encode(x)) * gain, "second": self.second(self.encode(x))}

    def encode(self, x):
        return self.encoder(x)


def test_a_subclassed_model_is_built_and_given_back_without_being_changed():
    model = Subclassed(layers.Dense(4, name="encoder"))
    net = qjax.trace(functools.partial(model, gain=2.0, training=False), X)
    assert not model.built and not model.weights
    assert {path.split("/")[0] for path in paths(net.params["model"])} == {"encoder", "head", "head_1"}
    params = jax.tree.map(lambda x: RNG.normal(size=x.shape).astype(np.float32), net.params["model"])
    trained = net.to_model({"model": params})
    assert type(trained) is Subclassed
    assert_close(trained(X, gain=2.0), net.apply_float({"model": params}, X))
    assert [node.name for node in qjax.trace(trained.encode, X).skeleton.nodes] == ["encoder"]


def test_several_inputs_and_outputs_keep_their_names():
    left, right, shared = keras.Input((4,), name="left"), keras.Input((4,), name="right"), layers.Dense(4)
    both = shared(left) - 2 * shared(right)
    outputs = [layers.Dense(4, activation="softmax", name="kind")(both), layers.ReLU(name="size")(both)]
    model = randomised(keras.Model([left, right], outputs))
    expected = predicted(model, [X, X[::-1]])
    for inputs in ((X, X[::-1]), ({"left": X, "right": X[::-1]},)):
        net = qjax.trace(model, *inputs)
        assert [t.name for t in (*net.skeleton.inputs, *net.skeleton.outputs)] == [
            "left",
            "right",
            "kind",
            "size",
        ]
        assert_close(net.apply_float(net.params, *inputs), expected)


def test_tokens_reach_an_embedding_through_an_input_that_is_float_by_default():
    model = sequential(layers.Embedding(6, 4, mask_zero=True), layers.GlobalAveragePooling1D(), shape=(3,))
    net = qjax.trace(model, TOKENS)
    assert_close(net.apply_float(net.params, TOKENS), predicted(model, TOKENS))


def test_another_back_end_is_refused(monkeypatch):
    model = sequential(layers.Dense(4))
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(QjaxError, match=r"(?s)'torch' back end.*KERAS_BACKEND"):
        qjax.trace(model, X)


OUTSIDE = {}


class ThroughAGlobal(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = OUTSIDE["layer"] = sequential(layers.Dense(4, name="outside"))

    def call(self, x):
        return OUTSIDE["layer"](x)


class Sampling(keras.Layer):
    def __init__(self, seeded):
        super().__init__()
        self.seed = keras.random.SeedGenerator(0) if seeded else None

    def call(self, x):
        return x + keras.ops.exp(x) * keras.random.normal(x.shape, seed=self.seed)


class Branching(keras.Layer):
    def call(self, x):
        return x if x.sum() > 0 else -x


def used_stateful():
    model = sequential(
        layers.Reshape((1, 4)), layers.SimpleRNN(4, stateful=True, name="memory"), batch_size=16
    )
    model.layers[1].states[0].assign(X)
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (ThroughAGlobal, "outside/kernel through a global name"),
        (lambda: Sampling(True), "take the noise as another input"),
        (lambda: Sampling(False), "take the noise as another input"),
        (Branching, r"test_keras_models.py:\d+  Python control flow"),
        (lambda: sequential(layers.Lambda(keras.ops.sort, name="ranks")), r"\(ranks\)  sort"),
        (used_stateful, r"(?s)memory holds another state.*reset_state"),
    ],
    ids=["global", "seeded noise", "unseeded noise", "branch", "operation", "state"],
)
def test_refusals_name_the_cause(make, cause):
    with pytest.raises(QjaxError, match=cause):
        qjax.trace(make(), X)


@pytest.mark.slow
def test_training_leaves_frozen_weights_and_the_users_model_as_they_were(tmp_path):
    model = with_a_frozen_backbone()
    model.compile("sgd", "mse")
    before, outputs = model.get_weights(), model.predict(X, verbose=0)
    net = qjax.trace(model, X)
    start = training.calibrate(net, [X])

    def loss(params, x):
        return jnp.square(net.apply(params, x) - x).mean()

    optimizer = optax.adamw(0.02, weight_decay=0.5)
    params = training.fit(start, loss, [X] * 5, optimizer, steps=5, progress=False)
    trained = net.to_model(params)
    assert changed(before, trained) == {"head/kernel", "head/bias"}
    assert not changed(before, model) and not trained.get_layer("backbone").trainable
    first, last = (net.freeze(p).nodes[0].inputs[1].data for p in (start, params))
    np.testing.assert_array_equal(first, last)
    held = training.trainable(params, frozen="backbone", net=net)["ranges"]
    assert not held["backbone/fc"]["stretch"] and held["head"]["stretch"]

    # The copy is a whole Keras model, and its own training frees no array of anyone else's.
    expected = net.apply_float(params, X)
    assert_close(trained.predict(X, verbose=0), expected)
    trained.save(tmp_path / "trained.keras")
    assert_close(predicted(keras.saving.load_model(tmp_path / "trained.keras", compile=False), X), expected)
    trained.fit(X, X, verbose=0)
    np.testing.assert_array_equal(net.apply_float(params, X), expected)
    np.testing.assert_array_equal(model.predict(X, verbose=0), outputs)


@pytest.mark.slow
def test_training_mode_follows_keras():
    x = keras.Input((4,))
    live = layers.BatchNormalization(momentum=0.6, name="live")(layers.Dense(4)(x))
    frozen = layers.BatchNormalization(trainable=False, name="frozen")(layers.Dense(4)(live))
    called = layers.BatchNormalization(name="called")(layers.Dense(4)(frozen), training=False)
    # Keras hands that `training=False` on to the layers that run later, so the dropout must not be last.
    dropping = layers.Identity()(layers.Dropout(0.5)(layers.Dense(4)(frozen)))
    model = randomised(keras.Model(x, [called, dropping]))
    net = qjax.trace(model, X)
    (outputs, dropped), stats = jax.jit(net.train_apply)(training.calibrate(net, [X]), net.stats, KEY, X)
    before = model.get_weights()
    expected, _ = model(X, training=True)
    assert decibels(outputs, expected) > 30
    assert 0.3 < np.mean(dropped == 0) < 0.7
    trained = net.with_stats(stats).to_model(net.params)
    assert changed(before, trained) == changed(before, model) == {"live/moving_mean", "live/moving_variance"}
    for ours, theirs in zip(trained.weights, model.weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.01)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*does not support masking", "ignore:the calibration data has only")
def test_a_masked_recurrent_layer_trains_with_dropout():
    model = sequential(layers.Embedding(6, 4, mask_zero=True), layers.SimpleRNN(4, dropout=0.2), shape=(3,))
    net = qjax.trace(model, TOKENS)
    params = training.calibrate(net, [TOKENS])
    assert decibels(net.apply(params, TOKENS), predicted(model, TOKENS)) > 30
    assert jax.eval_shape(net.train_apply, params, net.stats, KEY, TOKENS)[0].shape == (3, 4)


@pytest.mark.slow
def test_a_stateful_lstm_streams():
    model = sequential(layers.LSTM(4, stateful=True), shape=(1, 4), batch_size=4)
    frames = X.reshape(4, 4, 1, 4)
    net = qjax.trace(model, frames[0, :1])
    params = training.calibrate(net, list(frames))
    _, outputs = jax.lax.scan(functools.partial(net.step, params), net.init_state(4), frames)
    assert decibels(outputs, np.stack([model(frame) for frame in frames])) > 30
    assert net.to_model(params).layers[0].states[0].shape == (4, 4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the calibration data has only")
def test_mobilenet_v3_is_exact_and_on_the_npu():
    whole = keras.applications.MobileNetV3Small((32, 32, 3), 0.75, include_top=False, weights=None)
    # Its first two blocks have hard-swish, padding, depthwise layers and squeeze-and-excite.
    model = randomised(keras.Model(whole.input, whole.get_layer("expanded_conv_1_project_bn").output))
    images = RNG.uniform(0, 255, (4, 32, 32, 3)).astype(np.float32)
    net = qjax.trace(normalising(model, images), images)
    params = training.calibrate(net, [images])
    outputs = net.apply(params, images)
    assert decibels(outputs, predicted(model, images)) > 15
    graph = assert_exact(net, params, images, trained=outputs, emulate=False)
    assert left_on_cpu(graph, "ethos-u55-128") == []
