"""`net.intermediates` gives the frozen graph's integers, with the float model's gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import ops, training
from qjax.export import tflite
from qjax.net.formats import Decision
from qjax.net.plan.loops import schedule_of
from support.oracles import assert_equal, tflm

RNG = np.random.default_rng(0)
X = RNG.normal(size=(8, 4)).astype(np.float32)
PARAMS = {
    name: {"kernel": RNG.normal(0, 0.5, (4, 4)).astype(np.float32), "bias": np.full(4, 0.1, np.float32)}
    for name in ("fc1", "fc2")
}


def dense(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def mlp(p, x):
    return {"score": dense(p["fc2"], jax.nn.relu(dense(p["fc1"], x)))}


def calibrated(model, x=X, **options):
    net = qjax.trace(model, x, params=PARAMS, **options)
    return net, training.calibrate(net, [np.concatenate([x, -x]) * 1.5])  # So that nothing is clipped.


def assert_as_frozen(net, params, x):
    graph, found = net.freeze(params), net.intermediates(params, x)
    assert list(found) == [tensor.name for tensor in graph.tensors]
    computed = list(graph.producers)
    values = dict(zip(computed, tflm(graph.cut(computed), graph.inputs[0].quantize(x)), strict=True))
    values[graph.inputs[0]] = graph.inputs[0].quantize(x)
    for tensor in graph.tensors:
        q = found[tensor.name]
        assert q.dtype == tensor.dtype
        assert_equal(q.values, values.get(tensor, tensor.data))
        assert_equal(ops.dequantize(q), tensor.dequantize(values.get(tensor, tensor.data)))


def assert_near(found, expected):
    found, expected = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (found, expected))
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


def test_the_integers_are_those_of_the_frozen_graph():
    assert_as_frozen(*calibrated(mlp, weights={"fc2": "int4"}), X)


@pytest.mark.slow
def test_gradients_of_an_activation_and_of_weights():
    net, params = calibrated(mlp)

    def loss(params):
        found = net.intermediates(params, X)
        return sum(
            jnp.square(ops.dequantize(found[name])).sum() for name in ("fc1", "fc2/weights", "fc2/bias")
        )

    def float_loss(p):
        return sum(jnp.square(x).sum() for x in (jax.nn.relu(dense(p["fc1"], X)), *p["fc2"].values()))

    found, expected = jax.jit(jax.grad(loss))(params)["model"], jax.grad(float_loss)(PARAMS)
    jax.tree.map(assert_near, found, expected)


@pytest.mark.slow
def test_a_later_stop_gradient_leaves_a_tensor_its_own():
    net, params = calibrated(lambda p, x: dense(p["fc2"], jax.lax.stop_gradient(dense(p["fc1"], x))))

    def gradient(name):
        return jax.grad(lambda p: ops.dequantize(net.intermediates(p, X)[name]).sum())(params)["model"]["fc1"]

    assert_near(gradient("fc1"), jax.grad(lambda layer: dense(layer, X).sum())(PARAMS["fc1"]))
    assert not gradient("fc2")["kernel"].any()


@pytest.mark.slow
def test_each_step_of_a_loop():
    def states(p, x):
        def step(h, frame):
            h = jnp.tanh(dense(p["fc1"], frame) + dense(p["fc2"], h))
            return h, h

        return jax.lax.scan(step, x[:, 0], x.swapaxes(0, 1))[1]

    x = RNG.uniform(-1, 1, (8, 10, 4)).astype(np.float32)
    net, params = calibrated(lambda p, x: states(p, x)[-1], x)
    assert schedule_of(net.plan, net.plan.graph.tensors).loops
    assert_as_frozen(net, params, x)
    fifth = [node.output.name for node in net.skeleton.nodes if node.op == "TANH"][4]
    found = jax.jit(jax.grad(lambda p: ops.dequantize(net.intermediates(p, x)[fifth]).sum()))(params)
    assert_near(found["model"], jax.grad(lambda p: states(p, x)[4].sum())(PARAMS))


@pytest.mark.slow
def test_params_with_decisions_and_a_loaded_file():
    net = qjax.trace(mlp, X, params=PARAMS)
    wider = net.in_formats(net.plan.formats.with_decisions([Decision("activations", "fc1", "int16")]))
    params = training.calibrate(wider, [X])
    assert net.intermediates(params, X)["fc1"].dtype == np.int16
    assert_as_frozen(net, params, X)
    loaded = qjax.trace(tflite.read(tflite.write(net.freeze(params))))
    assert_as_frozen(loaded, loaded.params, X)
