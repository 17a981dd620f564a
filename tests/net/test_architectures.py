"""Each family goes through trace, calibrate, a gradient, freeze, save, TFLM, Vela and the emulator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import export
from support.models import ARCHITECTURES, calibrated
from support.promise import assert_exact, decibels

QUICK = {"ds_cnn", "resnet", "gru_step"}
CASES = [
    pytest.param(name, "int8", marks=() if name in QUICK else pytest.mark.slow) for name in ARCHITECTURES
]
CASES += [("ds_cnn", "int16"), ("ds_cnn", "uint8")]
CASES += [
    pytest.param(name, activations, marks=pytest.mark.slow)
    for name in ("mobilenet_v3", "unet", "temporal", "lstm_step", "equinox")
    for activations in ("int16", "uint8")
]


@pytest.mark.parametrize(("name", "activations"), CASES)
def test_from_model_to_npu(name, activations, rng):
    case, net, params = calibrated(name, activations=activations)
    inputs = case.batch(rng)
    assert qjax.check(net).ok, qjax.check(net)

    def loss(params):
        outputs = net.apply(params, *inputs)
        return sum(
            jnp.sum(y * jnp.cos(jnp.arange(y.size).reshape(y.shape))) for y in jax.tree.leaves(outputs)
        ), outputs

    gradients, outputs = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(params))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert [path for path, leaf in jax.tree.leaves_with_path(gradients["model"]) if not leaf.any()] == []
    assert decibels(outputs, jax.device_get(jax.jit(lambda *x: case(*x))(*inputs))) > 20

    graph = assert_exact(net, params, *inputs, trained=outputs)
    assert all(layer.on_npu for layer in export.estimate(graph).layers)
    assert [node.op for node in graph.nodes] == [node.op for node in net.skeleton.nodes]


@pytest.mark.parametrize(
    ("name", "states"), [("gru_step", 1), pytest.param("lstm_step", 2, marks=pytest.mark.slow)]
)
def test_state_can_be_fed_back(name, states):
    _, net, params = calibrated(name, activations="int8")
    graph = net.freeze(params)
    inputs, outputs = (
        [(t.dtype, t.scale, t.zero_point) for t in side] for side in (graph.inputs, graph.outputs)
    )
    assert inputs[-states:] == outputs[-states:]
    assert len(set(inputs)) == len(inputs)


@pytest.mark.parametrize("name", ["gru", "lstm"])
def test_an_unrolled_cell_stores_its_weights_once(name):
    net = ARCHITECTURES[name]().trace()
    stored = {n.inputs[1] for n in net.skeleton.nodes if n.op == "FULLY_CONNECTED"}
    assert sum(tensor.size for tensor in stored) <= sum(x.size for x in jax.tree.leaves(net.params["model"]))


@pytest.mark.parametrize(("activations", "misses"), [("int8", False), ("int16", True)])
def test_attention_is_reported_before_training_where_it_misses_the_npu(activations, misses):
    net = ARCHITECTURES["transformer"]().trace(target="ethos-u55-128", activations=activations, rewrite=False)
    missed = [finding for finding in qjax.check(net).violations if finding.op == "BATCH_MATMUL"]
    by_vela = [
        layer for layer in export.estimate(net).layers if layer.op == "BATCH_MATMUL" and not layer.on_npu
    ]
    assert len(missed) == len(by_vela) == 2 * misses
    assert all("models.py:" in finding.source and finding.fix for finding in missed)
