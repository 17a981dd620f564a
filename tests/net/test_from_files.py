"""Training that starts from a `.tflite` file."""

import itertools

import jax
import numpy as np
import optax
import pytest

import qjax
from qjax import QjaxError, export, training
from qjax.export import tflite
from support.graphs import random_inputs
from support.models import calibrated
from support.oracles import assert_equal, litert
from support.promise import assert_exact, decibels
from support.zoo import zoo_names

UNTRAINABLE = ("vela", "svdf", "lstm", "esphome", "float")


@pytest.fixture(scope="module")
def loaded():
    _, net, params = calibrated("resnet", activations="int8")
    return tflite.read(tflite.write(net.freeze(params)))


def assert_same_integers(graph, frozen):
    for before, after in zip(graph.nodes, frozen.nodes, strict=True):
        for old, new in zip((*before.inputs, *before.outputs), (*after.inputs, *after.outputs), strict=True):
            # A shape that the file computes becomes a constant.
            if old is not None and (old.scale is not None or old.data is not None):
                np.testing.assert_array_equal(new.data, old.data)
                # No kernel reads a bias's own scale, which converters round in their own ways.
                if old.dtype.itemsize < 4:
                    np.testing.assert_array_equal(new.scale, old.scale)
                    np.testing.assert_array_equal(new.zero_point, old.zero_point)


def test_an_integer_graph_is_calibrated_already(loaded, rng):
    net = qjax.trace(loaded)
    x = loaded.inputs[0].dequantize(*random_inputs(rng, loaded))
    assert_same_integers(loaded, assert_exact(net, net.params, x))


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in zoo_names() if not any(word in str(n) for word in UNTRAINABLE)])
def test_public_models_give_back_their_integers(name, zoo):
    graph = export.load(zoo(name))
    net = qjax.trace(graph)
    assert_same_integers(graph, net.freeze(net.params))


@pytest.mark.slow
def test_fine_tuning_to_four_bits_on_the_logits(loaded, rng):
    net = qjax.trace(loaded, weights="int4", logits=True)
    x, y = rng.uniform(-1, 1, (12, 16, 16, 3)).astype(np.float32), np.arange(12) % 6

    def loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(net.apply(params, x), y).mean()

    params = training.fit(net.params, loss, itertools.repeat((x, y)), optax.adam(1e-2), steps=80)
    graph = net.freeze(params)
    assert graph.nodes[-1].op == "SOFTMAX"
    assert all(np.abs(node.inputs[1].data).max() <= 7 for node in graph.nodes if node.op == "CONV_2D")
    xq = graph.inputs[0].quantize(x)
    assert np.mean(np.argmax(graph(xq), axis=1) == y) > 0.9
    headless = graph.replace(nodes=graph.nodes[:-1], outputs=graph.nodes[-1].inputs, signatures=())
    assert_equal(net.apply(params, x), headless.outputs[0].dequantize(headless(xq)))


def test_a_float_file_is_calibrated_as_usual(zoo, rng):
    path = zoo("mlperf_ad_autoencoder_float")
    x = rng.normal(-30, 10, (32, 640)).astype(np.float32)
    net = qjax.trace(export.load(path))
    params = training.calibrate(net, [x])
    assert_exact(net, params, x)
    assert decibels(jax.device_get(net.apply(params, x)), litert(path, x)) > 25


@pytest.mark.parametrize(
    ("name", "message"), [("tflm_person_detect_vela", "ethos-u"), ("tflm_mnist_lstm_int8", "keeps state")]
)
def test_what_cannot_train_is_refused(name, message, zoo):
    with pytest.raises(QjaxError, match=message):
        qjax.trace(export.load(zoo(name)))
