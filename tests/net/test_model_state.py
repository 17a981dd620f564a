"""State that a model writes in its call, or that it takes and returns."""

import functools
import warnings

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import qjax
from qjax import QjaxError, QjaxWarning, export, training
from support.models import Linear, numpy_normal
from support.oracles import assert_equal, tflm
from support.promise import decibels

FRAMES = np.random.default_rng(0).normal(size=(100, 1, 4)).astype(np.float32)


class Smoother(nnx.Module):
    """Its sum grows to ten times a frame, so calibration has to carry it."""

    def __init__(self, streams=1):
        self.dense = Linear(12, 4, rngs=nnx.Rngs(0))
        self.window = nnx.Cache(jnp.ones((streams, 2, 4)))
        self.total = nnx.Cache(jnp.zeros((streams, 4)))
        self.calls, self.gain = nnx.Variable(jnp.array(0)), nnx.Variable(jnp.full(4, 0.5))

    def __call__(self, x):
        window = jnp.concatenate([self.window[...], x[:, None]], axis=1)
        self.window[...] = window[:, 1:]
        self.total[...] = 0.9 * self.total[...] + jnp.abs(self.dense(window.reshape(len(x), -1)))
        self.calls[...] += 1
        return self.total[...] * self.gain[...]


def decoder():
    attention = nnx.MultiHeadAttention(2, 4, decode=True, kernel_init=numpy_normal, rngs=nnx.Rngs(0))
    attention.init_cache((1, 100, 4))
    return attention


def assert_streams(net, frames, expected, floor):
    """Returns the parameters and the graph's outputs."""
    params = training.calibrate(net, list(frames))
    graph = net.freeze(params)
    integers = graph.inputs[0].quantize(frames)
    _, outputs = jax.lax.scan(graph.step, graph.init_state(), integers)
    assert_equal(outputs[:, 0], tflm(graph, integers[:, 0]))
    assert decibels(graph.outputs[0].dequantize(outputs), expected) > floor
    return params, graph.outputs[0].dequantize(outputs)


def frame_by_frame(module, frames):
    return nnx.scan(lambda module, x: (module, module(x)))(module, frames)[1]


def test_a_module_that_writes_a_cache_streams(tmp_path):
    net = qjax.trace(Smoother(streams=3), FRAMES[:3, 0])
    assert set(net.init_state()) == {"window", "total"} and set(net.stats["model"]) == {"gain"}
    params, outputs = assert_streams(net, FRAMES, frame_by_frame(Smoother(), FRAMES), 30)
    _, trained = jax.lax.scan(functools.partial(net.step, params), net.init_state(), FRAMES)
    assert_equal(trained, outputs)
    assert_equal(net.apply(params, FRAMES[0]), outputs[0])
    export.save(net.freeze(params), tmp_path / "smoother.tflite")
    assert set(export.load(tmp_path / "smoother.tflite").init_state()) == {"window", "total"}
    with pytest.raises(QjaxError, match="a batch for each frame"):
        training.calibrate(net, [FRAMES[:, 0]])
    with pytest.raises(QjaxError, match="cannot carry the state"):
        net.train_apply(params, net.stats, jax.random.key(0), FRAMES[0])


@pytest.mark.slow
def test_attention_decodes_with_its_cache():
    frames = FRAMES[:, None]
    assert_streams(qjax.trace(decoder(), frames[0]), frames, frame_by_frame(decoder(), frames), 20)


class Ring(nnx.Module):
    def __init__(self):
        self.frames, self.at = nnx.Cache(jnp.zeros((1, 3, 4), jnp.bfloat16)), nnx.Cache(jnp.array(0))

    def __call__(self, x):
        self.frames[...] = self.frames[...].at[:, self.at[...]].set(x.astype(jnp.bfloat16))
        self.at[...] = jnp.where(self.at[...] == 2, 0, self.at[...] + 1)
        return self.frames[...].astype(jnp.float32).mean(1)


@pytest.mark.slow
def test_a_ring_buffer_streams():
    assert_streams(qjax.trace(Ring(), FRAMES[0]), FRAMES, frame_by_frame(Ring(), FRAMES), 30)


def test_a_cache_that_the_call_makes_is_refused():
    class Lazy(nnx.Module):
        def __call__(self, x):
            self.last = nnx.Cache(x)
            return jnp.tanh(x)

    with pytest.raises(QjaxError, match="makes its cache last during the call"):
        qjax.trace(Lazy(), FRAMES[0])


class LinenDelay(linen.Module):
    @linen.compact
    def __call__(self, x):
        last = self.variable("cache", "last", jnp.zeros, (1, 4))
        y = linen.Dense(4)(x) + last.value
        last.value = x
        return y


@pytest.mark.slow
def test_a_collection_that_linen_writes_streams():
    module = LinenDelay()
    variables = module.init(jax.random.key(0), np.zeros((1, 4), np.float32))
    delayed = np.concatenate([np.zeros_like(FRAMES[:1]), FRAMES[:-1]])
    expected = FRAMES @ variables["params"]["Dense_0"]["kernel"] + delayed
    assert_streams(qjax.trace(module.apply, FRAMES[0], params=variables), FRAMES, expected, 30)
    wrapped = qjax.trace(lambda v, x: module.apply(v, x, mutable="cache")[0], FRAMES[0], params=variables)
    assert set(wrapped.init_state()) == {"cache/last"} and set(wrapped.params["model"]) == {"params"}


def test_an_input_that_only_looks_like_state_keeps_its_own_range():
    cell, small = nnx.OptimizedLSTMCell(4, 4, rngs=nnx.Rngs(0)), FRAMES[:, 0] / 4

    def step(x, memory, hidden):
        return cell((memory, hidden), x / 100)[0]

    with pytest.warns(QjaxWarning, match="feedback="):
        net = qjax.trace(step, *[small[:1]] * 3)
    inputs = 400 * small, small, small
    params = training.calibrate(net, [inputs])
    assert decibels(net.apply(params, *inputs), step(*inputs)) > 25
    graph = net.freeze(params)
    assert graph.inputs[1].scale == graph.outputs[0].scale
    with warnings.catch_warnings(action="error", category=QjaxWarning):
        qjax.trace(step, *[small[:1]] * 3, feedback={1: 0, 2: 1})
