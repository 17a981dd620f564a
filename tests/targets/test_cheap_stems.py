"""What `trace` does for a model's first layer: patches as a dense layer, and normalising pixels for nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import qjax
from qjax import export, training
from support.models import Conv, ConvBlock, as_if_trained
from support.oracles import assert_equal, litert, tflm, xnnpack
from support.promise import assert_exact, decibels

U55, U85 = "ethos-u55-128", "ethos-u85-256"
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
slow = pytest.mark.slow


def imagenet(x):
    return (x / 255 - MEAN) / STD


def centred(x):
    return x / 127.5 - 1


def stem(normalise, padding="SAME", stride=(2, 2), layout="NHWC"):
    def model(params, x):
        numbers = (layout, "HWIO", "NHWC")
        x = normalise(x.astype(jnp.float32))
        return (
            jax.lax.conv_general_dilated(x, params["w"], stride, padding, None, None, numbers) + params["b"]
        )

    return model


def layer(*shape):
    rng = np.random.default_rng(0)
    return {"w": rng.normal(0, 0.2, shape).astype(np.float32), "b": np.linspace(-1, 1, shape[-1], dtype="f")}


def pixels(rng, shape, dtype="uint8"):
    return (rng.integers(0, 256, shape) - 128 * (dtype == "int8")).astype(dtype)


def cycles(net):
    """Of the graph as it is, so that nothing which `compile` does counts."""
    estimate = export.estimate(net, verify=False)
    assert all(each.on_npu for each in estimate.layers)
    return estimate.cycles


def ops(graph):
    return [node.op for node in graph.nodes]


def assert_trains_and_runs(model, weights, x, least_db=33, **options):
    net = qjax.trace(model, x[:1], params=weights, **options)
    params = training.calibrate(net, [x])

    def with_gradient(function):
        def loss(p):
            y = function(p)
            return jnp.sum(y * jnp.cos(jnp.arange(y.size).reshape(y.shape))), y

        return jax.jit(jax.grad(loss, has_aux=True))

    ours, y = with_gradient(lambda p: net.apply(p, x))(params)
    theirs, expected = with_gradient(lambda p: model(p, x))(weights)
    assert decibels(y, expected) > least_db
    assert decibels(ours["model"], theirs) > 20
    assert decibels(net.apply_float(params, x), expected) > 100
    graph = assert_exact(net, params, x, trained=y)
    assert ops(graph) == ops(net.skeleton)
    return graph


@pytest.mark.parametrize("target", [U55, pytest.param(U85, marks=slow)])
@pytest.mark.parametrize(
    ("shape", "kernel", "activations"),
    [
        ((58, 60, 3), (14, 14), "int8"),
        pytest.param((32, 32, 3), (4, 4), "int16", marks=slow),
        pytest.param((1, 4000, 1), (1, 80), "int8", marks=slow),
        pytest.param((1, 601, 64), (1, 2), "int8", marks=slow),
    ],
)
def test_patches_cost_what_a_dense_layer_does(shape, kernel, activations, target):
    def dense(params, x):
        (down, across), rows, columns = kernel, shape[0] // kernel[0], shape[1] // kernel[1]
        x = x[:, : rows * down, : columns * across].reshape(len(x), rows, down, columns, -1)
        return x.swapaxes(2, 3).reshape(len(x), rows * columns, -1) @ params["w"].reshape(-1, 48)

    x, options = np.zeros((1, *shape), "f"), {"target": target, "activations": activations}
    models = stem(lambda x: x, "VALID", kernel), dense
    ours, reference = (qjax.trace(f, x, params=layer(*kernel, shape[2], 48), **options) for f in models)
    assert cycles(ours) <= 1.3 * cycles(reference)
    assert [rewrite.rule in ("cost.stride", "cost.patches") for rewrite in ours.rewrites] == [True]


@slow
@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "activations"),
    [((23, 22, 3), (5, 5), (5, 5), "int8"), ((1, 500, 1), (1, 50), (1, 20), "int16")],
)
def test_large_strides_stay_exact(shape, kernel, stride, activations, rng):
    x, weights = rng.normal(size=(8, *shape)).astype("f"), layer(*kernel, shape[2], 8)
    graph = assert_trains_and_runs(
        stem(lambda x: x, "VALID", stride), weights, x, 28, activations=activations
    )
    assert [node.attrs["stride"] for node in graph.nodes if node.op == "CONV_2D"] == [(1, 1)]


FREE = {
    "centred": (centred, "SAME", "uint8", {}),
    "factor": (lambda x: x / 255, "SAME", "uint8", {}),
    "imagenet": (imagenet, "VALID", "uint8", {}),
    "signed": (lambda x: (x + 128) / 255, "SAME", "int8", {}),
    "inverted": (lambda x: 1 - x / 255, ((1, 1), (1, 1)), "uint8", {}),
    "one mean": (lambda x: (x - 120) / (255 * STD), "SAME", "uint8", {}),
    "pinned": (centred, "SAME", "float32", {"pin_inputs": (1.0, -128)}),
    "calibrated": (centred, "SAME", "float32", {}),
    "int16": (imagenet, "VALID", "uint8", {"activations": "int16"}),
}


@pytest.mark.parametrize("name", FREE)
def test_normalising_adds_no_work(name):
    normalise, padding, dtype, options = FREE[name]
    x = np.zeros((1, 32, 32, 3), dtype)
    ours, alone = (
        qjax.trace(stem(f, padding), x, params=layer(3, 3, 3, 8), **options) for f in (normalise, lambda x: x)
    )
    assert [op for op in ops(ours.skeleton) if op != "RESHAPE"] == ops(alone.skeleton)
    if name == "centred":
        assert cycles(ours) == cycles(alone)


@pytest.mark.parametrize(
    "name", ["centred", *(pytest.param(name, marks=slow) for name in ("imagenet", "inverted", "calibrated"))]
)
def test_normalised_pixels_train_and_run(name, rng):
    normalise, padding, dtype, options = FREE[name]
    x = pixels(rng, (8, 12, 12, 3), dtype)
    graph = assert_trains_and_runs(stem(normalise, padding), layer(3, 3, 3, 8), x, **options)
    integers = graph.inputs[0].quantize(x)
    assert dtype == "float32" or np.array_equal(integers, x)
    for runtime in (litert, xnnpack):
        assert np.abs(runtime(graph, integers).astype(int) - graph(integers)).max() <= 1


@pytest.mark.parametrize("dtype", ["uint8", pytest.param("float32", marks=slow)])
def test_the_half_level_that_no_zero_point_holds_is_not_lost(dtype, rng):
    """Weights of one sign add it up, and in a dim image it is much of the signal."""
    weights = jax.tree.map(np.abs, layer(3, 3, 3, 8)) | {"b": np.zeros(8, "f")}
    x, model = rng.integers(120, 136, (16, 12, 12, 3)).astype(dtype), stem(centred)
    net = qjax.trace(model, x[:1], params=weights)
    params = training.calibrate(net, [x], repair=False)
    y, unpadded = net.apply(params, x), np.s_[:, :-1, :-1]
    assert decibels(y[unpadded], model(weights, x)[unpadded]) > (35 if dtype == "uint8" else 28)
    assert "ADD" not in ops(assert_exact(net, params, x, trained=y))


@slow
def test_batch_norm_counts_the_half_level_once(rng):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.conv = nnx.Conv(3, 8, (3, 3), kernel_init=nnx.initializers.uniform(0.2), rngs=rngs)
            self.norm = nnx.BatchNorm(8, rngs=rngs)

        def __call__(self, x):
            return self.norm(self.conv(centred(x.astype(jnp.float32))))

    model, x = Model(nnx.Rngs(0)), rng.integers(120, 136, (16, 12, 12, 3)).astype("uint8")
    net = qjax.trace(model, x[:1])
    y, _ = net.train_apply(training.calibrate(net, [x], repair=False), net.stats, jax.random.key(0), x)
    model.train()
    assert decibels(y[:, 1:-1, 1:-1], model(x)[:, 1:-1, 1:-1]) > 30


def test_channels_first_pixels_are_only_transposed():
    def normalise(x):
        return (x / 255 - MEAN[:, None, None]) / STD[:, None, None]

    x = np.zeros((1, 3, 16, 16), np.int8)
    net = qjax.trace(stem(normalise, "VALID", layout="NCHW"), x, params=layer(3, 3, 3, 8))
    assert [op for op in ops(net.skeleton) if op != "RESHAPE"] == ["TRANSPOSE", "CONV_2D"]


@pytest.mark.parametrize("normalise", [lambda x: x - 255 * MEAN, pytest.param(imagenet, marks=slow)])
def test_a_shift_for_each_channel_before_padding_is_cheap(normalise):
    x = np.zeros((1, 64, 64, 3), np.int8)
    ours, alone = (qjax.trace(stem(f), x, params=layer(3, 3, 3, 8)) for f in (normalise, lambda x: x))
    assert cycles(ours) <= 2.2 * cycles(alone)


@slow
@pytest.mark.parametrize("normalise", [imagenet, lambda x: x / 255 + 1])
def test_offsets_that_no_zero_point_holds_are_computed(normalise, rng):
    graph = assert_trains_and_runs(stem(normalise), layer(3, 3, 3, 8), pixels(rng, (8, 12, 12, 3)))
    assert {"DEPTHWISE_CONV_2D", "ADD"} & set(ops(graph))


def test_a_plan_does_not_depend_on_the_values_of_a_learned_normalisation():
    def model(params, x):
        return stem(lambda x: x * params["gain"] + params["shift"], "VALID")(params, x)

    nets = [
        qjax.trace(model, np.zeros((1, 8, 8, 3), np.uint8), params={**layer(3, 3, 3, 4), **values})
        for values in ({"gain": np.ones(3, "f"), "shift": np.zeros(3, "f")}, {"gain": STD**4, "shift": -MEAN})
    ]
    first, second = ([(t.name, t.zero_point) for t in net.skeleton.producers] for net in nets)
    assert first == second


@slow
def test_the_file_trains_again_and_saves_as_onnx(rng, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    x, weights = pixels(rng, (8, 12, 12, 3)), layer(3, 3, 3, 8)
    net = qjax.trace(stem(centred), x[:1], params=weights)
    export.save(net.freeze(training.calibrate(net, [x])), tmp_path / "model.tflite")
    graph = export.load(tmp_path / "model.tflite")
    again = qjax.trace(graph)
    assert decibels(again.apply_float(again.params, x.astype("f")), stem(centred)(weights, x)) > 33
    assert ops(again.freeze(again.params)) == ops(graph)
    assert_equal(again.freeze(again.params)(x), graph(x))
    export.save(graph, tmp_path / "model.onnx", qdq=True)
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    (y,) = session.run(None, {session.get_inputs()[0].name: x})
    assert np.abs(y.astype(int) - graph(x)).max() <= 1


@slow
def test_batch_norm_after_the_stem_trains(rng):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.stem, self.head = ConvBlock(3, 8, rngs, stride=2), Conv(8, 4, (4, 4), 4, rngs=rngs)

        def __call__(self, x):
            return self.head(self.stem(centred(x.astype(jnp.float32))))

    model, x = as_if_trained(Model(nnx.Rngs(0))), pixels(rng, (16, 16, 16, 3))
    net = qjax.trace(model, x[:1])
    y, _ = net.train_apply(training.calibrate(net, [x]), net.stats, jax.random.key(0), x)
    model.train()
    assert decibels(y, model(x)) > 25


@slow
def test_normalised_frames_stream(rng, recwarn):
    x = pixels(rng, (64, 16, 8, 1))
    net = qjax.trace(stem(centred, ((0, 0), (1, 1)), (1, 1)), x[:1], params=layer(3, 3, 1, 4))
    graph = net.freeze(training.calibrate(net, [x]))
    streaming = qjax.stream(graph)
    assert not [warning for warning in recwarn if "whole clip" in str(warning.message)]
    assert "ADD" not in ops(streaming)
    assert_equal(tflm(streaming, x[0][:, None])[-1], graph(x[:1])[0])
