"""Norms, softmax and GELU in int16: found however they are written, near the float model, and exact."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import qjax
from qjax import training
from qjax.net.formats import Decision
from qjax.targets.legalize.forms.finding import find_norms
from support.oracles import assert_equal, tflm
from support.promise import assert_exact, decibels

DEPTH = 32
GAIN = np.linspace(0.5, 2, DEPTH, dtype=np.float32)
NORM = {"norm": {"gain": GAIN, "shift": GAIN / 3}}
U55, U85 = "ethos-u55-128", "ethos-u85-256"


def mean(x):
    return x.mean(-1, keepdims=True)


def layer_norm(x, gain, shift):
    return (x - mean(x)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-12) * gain + shift


def as_in_keras(x, gain, shift):
    factor = jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-3) * gain
    return x * factor + (shift - mean(x) * factor)


def by_hand(norm):
    return lambda p, x: norm(x, **p["norm"]), NORM


def of_linen(module):
    params = {"norm": {"scale": GAIN, "bias": GAIN / 3}}
    return lambda p, x: module.apply({"params": p["norm"]}, x), params


class Holder(nnx.Module):
    def __init__(self, norm):
        self.norm = norm

    def __call__(self, x):
        return self.norm(x)


STYLES = {
    "by hand": lambda: by_hand(layer_norm),
    "gain first": lambda: by_hand(
        lambda x, gain, shift: gain * (x - mean(x)) / (x.std(-1, keepdims=True, ddof=1) + 1e-6) + shift
    ),
    "power": lambda: by_hand(lambda x, gain, shift: x * (mean(x**2) + 1e-5) ** -0.5 * (1 + gain)),
    "einsum": lambda: by_hand(
        lambda x, gain, shift: gain * x * jax.lax.rsqrt(jnp.einsum("btd,btd->bt", x, x)[..., None] + 1e-5)
    ),
    "as in Keras": lambda: by_hand(as_in_keras),
    "Linen": lambda: of_linen(nn.LayerNorm()),
    "groups": lambda: of_linen(nn.GroupNorm(4)),
    "NNX": lambda: (Holder(nnx.RMSNorm(DEPTH, rngs=nnx.Rngs(0))), None),
    "Equinox": lambda: (lambda p, x: jax.vmap(jax.vmap(p["norm"]))(x), {"norm": eqx.nn.LayerNorm(DEPTH)}),
}


def tokens(rng, spread):
    """Rows whose sizes differ by `spread`. The largest has an outlier channel, and the first is padding."""
    x = rng.normal(size=(16, 12, DEPTH)) * np.geomspace(1, spread / 8, 12)[:, None]
    x[:, -1, 3], x[:, 0] = spread * 3, 0
    return x.astype(np.float32)


def wide_norm(style, x, target):
    model, params = STYLES[style]()
    return qjax.trace(model, x, params=params, target=target, activations={"*norm*": "int16"})


def frozen_outputs(net, params, x):
    """By TFLM, which is quicker here than compiling `apply`."""
    graph = net.freeze(params)
    report = qjax.check(graph)
    assert report.ok
    assert not [warning for warning in report.warnings if warning.rule.startswith("differs")]
    return graph.outputs[0].dequantize(jax.tree.leaves(tflm(graph, graph.inputs[0].quantize(x)))[0])


@pytest.mark.parametrize("style", STYLES)
def test_a_pattern_reaches_the_whole_norm(style, rng):
    net = wide_norm(style, tokens(rng, 10), U85)
    assert len(find_norms(net.source.graph)) == 1
    computing = [node for node in net.plan.graph.nodes if not node.operator.keeps_scale]
    narrow = {node.op for node in computing if node.output.dtype != np.int16}
    assert narrow == {"QUANTIZE", "RSQRT"}
    assert all(node.output.dtype == np.int8 for node in computing if node.op == "RSQRT")


def test_version_1_keeps_the_names_of_a_norms_statistics(rng):
    net = wide_norm("by hand", tokens(rng, 10), U85)
    first = net.for_params({"model": NORM, "ranges": {"input": {}}})
    assert first.plan.formats.version == 1
    wide = [node.op for node in first.plan.graph.nodes if node.name.startswith("norm")]
    assert wide == ["DEPTHWISE_CONV_2D", "RESHAPE"]


@pytest.mark.parametrize("corrects", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_norm_keeps_small_rows_beside_outliers_and_padding(corrects, rng):
    """It is scored on its calibration data, so that no range clips and the form's own error shows."""
    x = tokens(rng, 300)
    net = wide_norm("by hand", x, U85)
    # Bias correction must leave the form's own sums alone.
    found = frozen_outputs(net, training.calibrate(net, x, repair=False, correct_bias=corrects), x)
    expected = layer_norm(x, **NORM["norm"])
    assert min(decibels(found[:, row], expected[:, row]) for row in range(12)) > 38


def test_exact_gelu_in_int16_stays_on_the_npu():
    x = np.linspace(-9, 9, 4096, dtype=np.float32).reshape(8, 512)
    net = qjax.trace(lambda x: jax.nn.gelu(x, approximate=False), x, target=U85, activations="int16")
    found = frozen_outputs(net, training.calibrate(net, x, "minmax", repair=False), x)
    # Nearer than the tanh form, and within a few of the result's steps.
    np.testing.assert_allclose(found, jax.nn.gelu(x, approximate=False), atol=4 * 9 / 32767)


def all_wide(net):
    decisions = [Decision("activations", node.output.name, "int16") for node in net.source.graph.nodes]
    return net.in_formats(net.plan.formats.with_decisions(decisions))


def test_a_final_softmax_keeps_its_operator_and_its_logits():
    net = all_wide(qjax.trace(lambda x: jax.nn.softmax(2 * x), np.zeros((1, 10), np.float32), logits=True))
    assert [node.output.dtype for node in net.plan.graph.nodes if node.op == "SOFTMAX"] == [np.int8]


@pytest.mark.slow
@pytest.mark.parametrize(("style", "spread"), [("gain first", 300), ("as in Keras", 30), ("groups", 30)])
def test_other_norms_are_near_the_model(style, spread, rng):
    x, (model, params) = tokens(rng, spread), STYLES[style]()
    net = wide_norm(style, x, U55)
    assert decibels(frozen_outputs(net, training.calibrate(net, x, repair=False), x), model(params, x)) > 30


@pytest.mark.slow
def test_softmax_keeps_spread_attention_and_its_masks(rng):
    """In int8 each of 300 equal probabilities rounds to 1/256. The first row is masked throughout."""
    visible = np.tri(4, 300, 296, dtype=bool) & (np.arange(4) > 0)[:, None]

    def model(x):
        return 2 * jax.nn.softmax(jnp.where(visible, x, -1e9))

    x = (rng.normal(size=(8, 4, 300)) * [[1], [0.3], [2], [8]]).astype(np.float32)
    net = all_wide(qjax.trace(model, x))
    params = training.calibrate(net, x, repair=False)
    found, expected = frozen_outputs(net, params, x), model(x)
    assert min(decibels(found[:, row], expected[:, row]) for row in range(4)) > 28
    assert not found[:, 1:][:, ~visible[1:]].any()
    np.testing.assert_allclose(net.apply_float(params, x), expected, atol=1e-5)
    assert_exact(net, params, x[:2])


@pytest.mark.slow
def test_a_norm_keeps_the_models_gradient_rule(rng):
    def model(p, x):
        return x * jax.lax.stop_gradient(jax.lax.rsqrt(mean(x * x) + 1e-6)) * p["norm"]["gain"]

    x = rng.normal(size=(8, 4, DEPTH)).astype(np.float32)
    net = qjax.trace(model, x, params=NORM, activations={"*norm*": "int16"})
    params = training.calibrate(net, 1.5 * x, repair=False)
    found, outputs = jax.jit(jax.grad(lambda x: _loss(net.apply(params, x)), has_aux=True))(x)
    assert decibels(found, jax.grad(lambda x: _loss(model(NORM, x))[0])(x)) > 30
    assert_equal(outputs, frozen_outputs(net, params, x))


def _loss(outputs):
    return jnp.square(outputs).sum(), outputs
