"""A loaded file's layers have short names, and patterns match those and the full ones."""

import itertools
import json

import jax
import numpy as np
import pytest
from stored_files import BLOCK, CASES, STEM, STORED, X, float_file

import qjax
from qjax import QjaxError, export, training
from qjax.graph import Graph, Node, Tensor
from qjax.graph.layer_names import with_short_names
from qjax.graph.names import LONGEST

SHORT = "model/activation/Relu"


def test_short_names_are_unique_and_short():
    module = "torchaudio.models.conformer.Layer/torch.nn.modules.container.Sequential_ffn/torch.nn.Linear_1"
    deep = "/".join(f"scope_{i}" for i in range(20))
    names = ["a/Relu;b", "a/Relu", "a/Relu;c", "", "", f"{module};2", deep, "x" * 100]
    tensors = [Tensor(name, (1,), np.float32) for name in ["x", *names]]
    nodes = [Node("ABS", [x], [y]) for x, y in itertools.pairwise(tensors)]
    found = with_short_names(Graph(tensors[:1], tensors[-1:], nodes)).nodes
    assert [node.name for node in found] == [
        *("a/Relu_1", "a/Relu", "a/Relu_2", "abs", "abs_1", "Layer/Sequential_ffn/Linear_1"),
        "/".join(f"scope_{i}" for i in range(13, 20)),
        "x" * LONGEST,
    ]
    assert [node.name if node.alias is None else node.alias for node in found] == names


def test_they_are_what_is_shown():
    net = qjax.trace(float_file(), activations={SHORT: "int16"})
    assert any(node.op == "QUANTIZE" for node in net.plan.graph.nodes) and net.rewrites
    with pytest.raises(QjaxError, match="the nearest are") as refusal:
        qjax.trace(float_file(), weights={"stem": "int4"})
    for text in (net, qjax.check(net), qjax.check(float_file(), net.target), refusal.value):
        assert SHORT in str(text) and "FusedBatchNorm" not in str(text)


@pytest.mark.parametrize("pattern", [SHORT, STEM, "*/batch_normalization/*"])
def test_either_name_matches_a_layer_and_what_it_is_rewritten_to(pattern):
    net = qjax.trace(float_file(), activations={pattern: "int16"}, weights={pattern: "int4"})
    *stem, _, block = net.skeleton.nodes
    assert (block.output.name, block.output.dtype) == (BLOCK, np.int8)
    assert len(stem) > 1 and {node.output.dtype.name for node in stem} == {"int16"}
    assert [np.abs(n.inputs[1].data).max() for n in (*stem, block) if n.operator.weights] == [7, 127]


@pytest.mark.parametrize("pattern", [SHORT, STEM])
def test_either_name_freezes_a_layer(pattern):
    net = qjax.trace(float_file(), rewrite=False)
    mask = training.trainable(net.params, frozen=pattern, net=net)["model"]
    assert {name for name, trains in mask.items() if not trains} == {"model/conv2d/Conv2D", "stem_bias"}


def test_a_saved_file_keeps_the_full_names(tmp_path):
    export.save(float_file(), tmp_path / "again.tflite")
    assert [node.output.name for node in export.load(tmp_path / "again.tflite").nodes] == [STEM, BLOCK]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_parameters_of_version_1_give_the_stored_outputs(name):
    is_list = lambda x: isinstance(x, list)  # noqa: E731
    stored = jax.tree.map(np.float32, json.loads(STORED.read_text())[name], is_leaf=is_list)
    net = CASES[name]()
    params = {"model": net.params["model"], "ranges": stored["ranges"]}
    jax.tree.map(np.testing.assert_array_equal, net.apply(params, X), stored["outputs"])
    assert net.freeze(params).outputs[0].name != "score"
