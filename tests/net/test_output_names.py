"""The keys of what a model returns name the outputs of its graph and its file."""

import collections

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import qjax
from qjax import training
from qjax.export import tflite

RNG = np.random.default_rng(0)
X = RNG.normal(size=(8, 4)).astype(np.float32)
PARAMS = {name: {"kernel": RNG.normal(size=(4, 4)).astype(np.float32)} for name in ("fc1", "fc2")}
Pair = collections.namedtuple("Pair", "first second")


def traced(arrange, example=X, **options):
    def model(p, given):
        x = given["h"] if isinstance(given, dict) else given
        return arrange(x @ p["fc1"]["kernel"], x @ p["fc2"]["kernel"])

    return qjax.trace(model, example, params=PARAMS, **options)


@pytest.mark.parametrize(
    ("arrange", "names"),
    [
        (lambda a, b: {"valence": a, "arousal": b}, ["arousal", "valence"]),
        (lambda a, b: {"fc2": a, "fc1": b}, ["fc1", "fc2"]),
        (lambda a, b: {"same": a, "again": a}, ["again", "same"]),
        (lambda a, b: {"boxes": [a, b]}, ["boxes_0", "boxes_1"]),
        (lambda a, b: (a, {"fc1": b}), ["fc1_2", "fc1"]),
        (Pair, ["first", "second"]),
        (lambda a, b: (a, b), ["fc1", "fc2"]),
    ],
)
def test_names(arrange, names):
    graph = traced(arrange).skeleton
    assert [tensor.name for tensor in graph.outputs] == names
    assert len({tensor.name for tensor in graph.tensors}) == len(graph.tensors)


def test_a_signature_gives_each_output_under_its_key():
    """One of them has the name of the input, as state does."""
    net = traced(lambda a, b: {"h": a, "arousal": b}, {"h": X}, pin_outputs={"arousal": (0.125, 1)})
    params = training.calibrate(net, [{"h": X}])
    graph = net.freeze(params)
    assert (graph.outputs[0].scale, graph.outputs[0].zero_point) == (0.125, 1)
    kernels = OpResolverType.BUILTIN_REF
    runner = Interpreter(model_content=tflite.write(graph), experimental_op_resolver_type=kernels)
    found = runner.get_signature_runner()(h=graph.inputs[0].quantize(X[:1]))
    for tensor, (key, expected) in zip(graph.outputs, net.apply(params, {"h": X[:1]}).items(), strict=True):
        np.testing.assert_array_equal(tensor.dequantize(found[key]), expected)
