"""Weight widths, formats per layer, pinned inputs and outputs, and the messages about them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import qjax
from qjax import QjaxError, training
from support.models import ARCHITECTURES, Linear, calibrated
from support.oracles import tflm
from support.promise import assert_exact, decibels


class Mlp(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.body = nnx.List([Linear(8, 8, rngs=rngs) for _ in range(6)])
        self.head = Linear(8, 4, rngs=rngs)

    def __call__(self, x):
        for layer in self.body:
            x = x + layer(x) / 4 if layer is self.body[0] else nnx.relu(layer(x))
        return self.head(x)


X = np.random.default_rng(0).uniform(-1, 1, (32, 8)).astype(np.float32)
MODEL = Mlp()


def layers(graph):
    return {node.name: node for node in graph.nodes if node.op == "FULLY_CONNECTED"}


def test_each_layer_has_its_own_width():
    widths = {f"body/{i}": f"int{i + 2}" for i in range(1, 6)}
    net = qjax.trace(MODEL, X[:1], weights={"body": "int2", **widths})
    graph = assert_exact(net, training.calibrate(net, [X]), X)
    assert [np.abs(node.inputs[1].data).max() for node in layers(graph).values()] == [
        1,
        3,
        7,
        15,
        31,
        63,
        127,
    ]
    assert all(f"int{bits}" in str(net) for bits in range(2, 9))


def test_formats_meet_through_requantization():
    net = qjax.trace(MODEL, X[:1], activations={"*": "int16", "body/[23]": "int8"})
    params = training.calibrate(net, [X])
    graph = assert_exact(net, params, X)
    assert [node.output.dtype.name for node in layers(graph).values()] == ["int16"] * 2 + ["int8"] * 2 + [
        "int16"
    ] * 3
    assert sum(node.op == "QUANTIZE" for node in graph.nodes) == 2
    assert decibels(net.apply(params, X), net.apply_float(params, X)) > 25


def test_a_layer_stays_in_float_when_asked_and_is_reported():
    net = qjax.trace(MODEL, X[:1], weights={"head": "float32"})
    params = training.calibrate(net, [X])
    graph = net.freeze(params)
    assert "head" in [finding.name for finding in qjax.check(net).violations]
    np.testing.assert_allclose(net.apply(params, X), tflm(graph, graph.inputs[0].quantize(X)), atol=1e-5)


def test_an_int16_softmax_runs_in_int8_on_ethos_u_unless_the_user_insists():
    model = nnx.Sequential(MODEL.head, nnx.softmax)
    net = qjax.trace(model, X[:1], activations="int16")
    graph = assert_exact(net, training.calibrate(net, [X]), X)
    (rewrite,) = qjax.check(graph).rewrites
    assert rewrite.op == "SOFTMAX" and graph.outputs[0].dtype == np.int16
    for options in (
        {"activations": {"*": "int16", rewrite.name: "int16"}},
        {"activations": "int16", "rewrite": False},
    ):
        report = qjax.check(qjax.trace(model, X[:1], **options))
        assert not report.rewrites and [finding.op for finding in report.warnings] == ["SOFTMAX"]


def test_weights_that_a_rewrite_invents_keep_eight_bits():
    net = qjax.trace(
        lambda x: jax.image.resize(x, (len(x), 16, 16, 2), "bilinear"), np.zeros((1, 4, 4, 2)), weights="int2"
    )
    assert net.rewrites and "int2" not in str(net)


def test_pinned_ends_keep_their_formats():
    model = nnx.Sequential(MODEL.head, nnx.sigmoid)
    net = qjax.trace(model, X[:1], pin_inputs=(1 / 128, 128, "uint8"), pin_outputs={0: (0.01, -50)})
    graph = assert_exact(net, training.calibrate(net, [X]), X)
    found = [(t.dtype.name, t.scale, t.zero_point) for t in (*graph.inputs, *graph.outputs)]
    assert found == [("uint8", 1 / 128, 128), ("int8", float(np.float32(0.01)), -50)]


def test_bytes_that_the_model_casts_are_the_input(rng):
    pixels = rng.integers(0, 256, X.shape, np.uint8)
    net = qjax.trace(lambda x: MODEL.head(x.astype(jnp.float32) / 255), pixels[:1])
    params = training.calibrate(net, [pixels])
    graph = assert_exact(net, params, pixels)
    assert graph.inputs[0].dtype == np.uint8 and qjax.check(graph).ok
    assert decibels(net.apply(params, pixels), MODEL.head(pixels / np.float32(255))) > 35


def test_a_streaming_buffer_keeps_its_integers(rng):
    def model(frame, buffer):
        window = jnp.concatenate([buffer, frame[:, None]], axis=1)
        return MODEL.head(window.mean(axis=1)), window[:, 1:]

    buffers = rng.uniform(-3, 3, (32, 3, 8)).astype(np.float32)
    net = qjax.trace(model, X[:1], buffers[:1])
    graph = assert_exact(net, training.calibrate(net, [(X, buffers)]), X, buffers)
    stored = graph.inputs[1].quantize(buffers)
    np.testing.assert_array_equal(graph(graph.inputs[0].quantize(X), stored)[1][:, :2], stored[:, 1:])


def test_feedback_can_be_stated():
    net = qjax.trace(lambda x, state: nnx.relu(x + 3 * state), X[:1], X[:1], feedback={1: 0})
    graph = assert_exact(net, training.calibrate(net, [(X, X)]), X, X)
    assert graph.inputs[0].scale < graph.inputs[1].scale == graph.outputs[0].scale


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"haed": "int4"}}, "'haed' in `weights` matches no layer; the nearest are head"),
        ({"activations": {"tail/*": "int16"}}, "matches no layer"),
        ({"weights": "int9"}, "the formats are int2, int3"),
        ({"activations": "int4"}, "the formats are int8, int16, uint8"),
        ({"target": "ethos-u56"}, "ethos-u55-128"),
        ({"pin_inputs": (0, 0)}, "positive scale"),
        ({"pin_inputs": (0.1, 200)}, "from -128 to 127"),
        ({"pin_outputs": {"missing": (0.1, 0)}}, "must name one of: 0 or"),
        ({"feedback": {0: 0}}, "cannot be fed back"),
        ({"logits": True}, "softmax or a sigmoid"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(QjaxError, match=message):
        qjax.trace(MODEL.head if "weights" not in options else MODEL, X[:1], **options)


def test_bad_calls_are_named(rng):
    case, net, params = calibrated("ds_cnn", activations="int8")
    (x,) = case.batch(rng)
    other = ARCHITECTURES["temporal"]().trace().params
    broken = jax.tree.map(lambda p: np.full_like(p, np.nan), params)
    for call, message in [
        (lambda: net.apply(net.params, x), "calibrate first"),
        (lambda: net.freeze(net.params), "calibrate first"),
        (lambda: net.apply(params["model"], x), "what `training.calibrate` returns"),
        (lambda: net.apply(other, x), "not this model's"),
        (lambda: net.apply(params, x[0]), r"must have shape \(batch, 12, 10, 1\)"),
        (lambda: net.apply(params, x.astype(np.int8)), "must be float32"),
        (lambda: net.apply(params, x, x), "structure"),
        (lambda: net.freeze(broken), "is not finite"),
        (lambda: jax.jit(net.freeze)(params), "outside `jit`"),
        (lambda: net.freeze(params)(x), "quantize it"),
    ]:
        with pytest.raises(QjaxError, match=message):
            call()


def test_parameters_go_back_into_the_users_model():
    net = qjax.trace(MODEL, X[:1])
    doubled = jax.tree.map(lambda p: np.asarray(p) * 2, net.params)
    np.testing.assert_array_equal(net.to_model(doubled).head.kernel[...], 2 * MODEL.head.kernel[...])
    np.testing.assert_array_equal(net.params["model"]["head"]["kernel"], MODEL.head.kernel[...])
