"""A net's `apply_float`, called inside another model, is traced to the operators that it came from."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import qjax
from qjax import export, training
from qjax.export import tflite
from qjax.graph import Graph, Tensor
from qjax.graph.builder import Builder
from support.models import ConvBlock, Linear, as_if_trained
from support.oracles import litert
from support.promise import assert_exact, decibels

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (8, 6, 6, 2)).astype(np.float32)
HEAD = {"kernel": RNG.normal(size=(2, 3)).astype(np.float32)}
OPERATORS = ["CONV_2D", "DEPTHWISE_CONV_2D", "HARD_SWISH", "SPLIT_V", "MUL", "AVERAGE_POOL_2D", "RESHAPE"]


def backbone_file():
    b, x = Builder(), Tensor("x", (1, 6, 6, 2), np.float32)

    def layer(op, x, shape, **attrs):
        b.layer = op.lower()
        constants = [b.constant(np.cos(np.arange(np.prod(s)) ** 2.0).reshape(s) / 2) for s in (shape, (4,))]
        return b.op(op, [x, *constants], **attrs)

    y = layer("DEPTHWISE_CONV_2D", layer("CONV_2D", x, (4, 3, 3, 2), activation="RELU6"), (1, 3, 3, 4))
    y = b.binary("MUL", *b.split(b.op("HARD_SWISH", [y]), 3, [2, 2]))
    y = b.reshape(b.op("AVERAGE_POOL_2D", [y], window=(6, 6)), (1, 2))
    return tflite.read(tflite.write(Graph([x], [y], b.nodes)))


FILE = backbone_file()
BACKBONE = qjax.trace(FILE)


def operators(net):
    return [node.op for node in net.source.graph.nodes]


def with_head(backbone):
    def model(p, x):
        return backbone.apply_float(p["backbone"], x) @ p["head"]["kernel"]

    return qjax.trace(model, X, params={"backbone": backbone.params, "head": HEAD})


def test_the_operators_and_names_come_back():
    net = with_head(BACKBONE)
    assert operators(net) == [*OPERATORS, "FULLY_CONNECTED"]
    names = [node.name for node in net.source.graph.nodes]
    assert names == [*(f"backbone/{node.name}" for node in FILE.nodes), "head"]
    np.testing.assert_allclose(net.apply_float(net.params, X), litert(FILE, X) @ HEAD["kernel"], atol=1e-5)


def test_weights_that_are_closed_over_do_not_train():
    net = qjax.trace(lambda p, x: BACKBONE.apply_float(BACKBONE.params, x) @ p["kernel"], X, params=HEAD)
    assert operators(net) == [*OPERATORS, "FULLY_CONNECTED"]
    assert net.source.graph.nodes[0].name == FILE.nodes[0].name
    assert net.params["model"].keys() == HEAD.keys()


@pytest.mark.parametrize(
    ("call", "copies"),
    [
        (lambda f, x: jax.vmap(lambda one: f(one[None])[0])(x), 1),
        (lambda f, x: jax.jit(jax.checkpoint(f))(x), 1),
        (lambda f, x: f(jnp.stack([x, -x], 1).reshape(-1, 6, 6, 2)).reshape(len(x), -1), 2),
    ],
)
def test_other_ways_to_call_it(call, copies):
    net = qjax.trace(lambda x: call(lambda x: BACKBONE.apply_float(BACKBONE.params, x), x), X)
    assert operators(net).count("DEPTHWISE_CONV_2D") == operators(net).count("HARD_SWISH") == copies
    assert len({node.inputs[1] for node in net.source.graph.nodes if node.op == "CONV_2D"}) == 1


@pytest.mark.slow
def test_an_integer_file_trains_inside_a_new_model():
    file = tflite.read(tflite.write(BACKBONE.freeze(training.calibrate(BACKBONE, [X]))))
    net = with_head(qjax.trace(file))
    assert operators(net) == [*OPERATORS, "FULLY_CONNECTED"]
    params = training.calibrate(net, [X])
    assert_exact(net, params, X)
    assert decibels(net.apply(params, X), litert(FILE, X) @ HEAD["kernel"]) > 20
    gradients = jax.grad(lambda p: net.apply(p, X).sum())(params)["model"]["backbone"]["model"]
    assert all(gradient.any() for gradient in gradients.values())


class Classifier(nnx.Module):
    def __init__(self, backbone):
        self.run, self.backbone = (
            backbone.apply_float,
            nnx.data(jax.tree.map(nnx.Param, backbone.params["model"])),
        )
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        self.head = Linear(4, 3, rngs=nnx.Rngs(0))

    def __call__(self, x):
        weights = jax.tree.map(lambda p: p[...], self.backbone, is_leaf=lambda p: isinstance(p, nnx.Param))
        x = nnx.relu(self.norm(self.run({"model": weights}, x)))
        return self.head(self.dropout(x.mean((1, 2))))


@pytest.mark.slow
def test_a_head_with_batch_norm_and_dropout():
    backbone = qjax.trace(FILE.cut(FILE.nodes[1].name))
    net = qjax.trace(as_if_trained(Classifier(backbone)), X)
    assert operators(net) == [*OPERATORS[:2], "MEAN", "RESHAPE", "FULLY_CONNECTED"]
    params = training.calibrate(net, [X])
    _, stats = net.train_apply(params, net.stats, jax.random.key(0), X)
    weights = {name: param[...] for name, param in net.to_model(params).backbone.items()}
    features = backbone.apply_float({"model": weights}, X).mean((0, 1, 2))
    expected = 0.99 * net.stats["model"]["norm"]["mean"][...] + 0.01 * features
    np.testing.assert_allclose(stats["model"]["norm"]["mean"][...], expected, atol=2e-4)


def test_a_traced_module_keeps_its_folded_batch_norm():
    block = as_if_trained(ConvBlock(2, 2, nnx.Rngs(0), groups=2))
    net = with_head(qjax.trace(block, X))
    assert [(node.op, node.name) for node in net.source.graph.nodes] == [
        ("DEPTHWISE_CONV_2D", "backbone/conv"),
        ("FULLY_CONNECTED", "head"),
    ]
    np.testing.assert_allclose(net.apply_float(net.params, X), block(X) @ HEAD["kernel"], atol=1e-5)


@pytest.mark.slow
def test_its_gradient_rules_are_kept():
    def inner(p, x):
        y = x.mean((1, 2)) @ p["kernel"][:, :2]
        return y * jax.lax.stop_gradient(y)

    net = with_head(qjax.trace(inner, X, params=HEAD))
    assert operators(net) == ["MEAN", "RESHAPE", "FULLY_CONNECTED", "MUL", "FULLY_CONNECTED"]
    found = jax.grad(lambda p: net.apply_float(p, X).sum())(net.params)["model"]["backbone"]["model"]
    expected = jax.grad(lambda p: (inner(p, X) @ HEAD["kernel"]).sum())(HEAD)
    np.testing.assert_allclose(found["kernel"], expected["kernel"], atol=1e-5)


@pytest.mark.slow
def test_a_public_file_keeps_its_cycles(zoo):
    original = qjax.trace(export.load(zoo("mlperf_kws_dscnn_int8")))
    x = jax.ShapeDtypeStruct(original.skeleton.inputs[0].shape, np.float32)
    net = qjax.trace(original.apply_float, x, params=original.params)
    assert operators(net) == operators(original)
    assert export.estimate(net).cycles == pytest.approx(export.estimate(original).cycles, rel=0.01)
