"""A traced model that would miss the NPU is rewritten, lands on it, and keeps the promise of exactness."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax
from qjax import training
from support.placement import left_on_cpu
from support.promise import assert_exact, decibels

U55 = "ethos-u55-128"
NHWC = ("NHWC", "HWIO", "NHWC")


def conv(kernel, stride=1, padding="SAME", groups=1, dilation=1):
    def model(params, x):
        y = lax.conv_general_dilated(
            x, params["w"], (stride,) * 2, padding, None, (dilation,) * 2, NHWC, groups
        )
        return jax.nn.relu(y)

    return model, kernel


def plain(function):
    return lambda params, x: function(x * params["w"]), (1,)


def bilinear(factor):
    return plain(
        lambda x: jax.image.resize(x, np.multiply(x.shape, (1, factor, factor, 1)).tolist(), "bilinear")
    )


def pool(window, stride, padding, operation=lax.max):
    start, gain = (-jnp.inf, 1) if operation is lax.max else (0.0, 1 / window**2)
    sides, steps = (1, window, window, 1), (1, stride, stride, 1)
    return plain(lambda x: lax.reduce_window(x, start, operation, sides, steps, padding) * gain)


def transposed(stride):
    return lambda params, x: lax.conv_transpose(x, params["w"], (stride, stride), "SAME"), (5, 5, 3, 4)


def case(name, model, shape, target=U55, activations="int8", quick=False):
    return pytest.param(
        *model, shape, target, activations, id=name, marks=[] if quick else [pytest.mark.slow]
    )


CASES = [
    case("padded stride 4", conv((7, 7, 3, 4), 4), (16, 16, 3), quick=True),
    case("depthwise stride 4", conv((5, 5, 1, 4), 4, groups=4), (16, 16, 4)),
    case("grouped stride 4", conv((4, 4, 2, 6), 4, groups=2), (16, 16, 4)),
    case("transposed stride 3", transposed(3), (4, 4, 3)),
    case("padded max pool of stride 4", pool(5, 4, "SAME"), (14, 14, 3)),
    case("tall pool", plain(lambda x: x.max(axis=1)), (300, 2, 3), activations="int16"),
    case("long mean", plain(lambda x: jnp.abs(x).mean(axis=1)), (5000, 3)),
    case("stride 4 after a pad", conv((11, 11, 3, 4), 4, [(2, 2), (2, 2)]), (23, 23, 3)),
    case("bilinear by 4", bilinear(4), (4, 4, 3)),
    case("bilinear on int16", bilinear(2), (4, 4, 3), activations="int16"),
    case("hard swish on int16", plain(jax.nn.hard_swish), (4, 6), activations="int16"),
    case("depth multiplier in 2020", conv((3, 3, 1, 8), groups=4), (8, 8, 4), "ethos-u-2020"),
    case("dilation 3 in 2020", conv((3, 3, 3, 4), dilation=3), (8, 8, 3), "ethos-u-2020"),
    case("tall kernel in 2020", conv((70, 1, 2, 3), padding="VALID"), (72, 2, 2), "ethos-u-2020"),
    case("kernel 11 and stride 4 on N78", conv((11, 11, 3, 4), 4), (16, 16, 3), "ethos-n78"),
    case("mean on N78", plain(lambda x: jax.nn.relu(x).mean(axis=(1, 2))), (25, 5, 4), "ethos-n78"),
    case("average pool on N78", pool(2, 2, "VALID", lax.add), (8, 8, 3), "ethos-n78"),
    case(
        "gate on N78",
        plain(lambda x: x * jax.nn.sigmoid(x.mean((1, 2), keepdims=True))),
        (7, 7, 4),
        "ethos-n78",
    ),
    case("dilation on N in 2020", conv((3, 3, 3, 4), 2, dilation=2), (8, 8, 3), "ethos-n-2020", "uint8"),
]


@pytest.mark.parametrize(("model", "weights", "shape", "target", "activations"), CASES)
def test_a_rewritten_model_is_on_the_npu_and_exact(model, weights, shape, target, activations, rng):
    x = rng.standard_normal((8, *shape), np.float32)
    own = {"w": rng.standard_normal(weights, np.float32) + 2 * (weights == (1,))}
    net = qjax.trace(model, x[:1], params=own, target=target, activations=activations)
    report = qjax.check(net)
    assert report.ok, report
    assert report.rewrites and "rewritten to fit" in str(report)
    assert all("test_fit_end_to_end.py:" in rewrite.source for rewrite in report.rewrites)

    params = training.calibrate(net, [x], method="minmax")
    (_, trained), gradient = jax.jit(
        jax.value_and_grad(lambda p: ((y := net.apply(p, x)).var(), y), has_aux=True)
    )(params)
    assert np.isfinite(gradient["model"]["w"]).all() and np.any(gradient["model"]["w"])
    assert decibels(trained, model(own, x)) > 22
    graph = assert_exact(net, params, x, trained=trained)
    assert qjax.check(graph).ok and qjax.check(graph).rewrites == report.rewrites
    assert activations == "uint8" or qjax.check(graph, "tflm").ok
    if net.target.accelerator:
        assert left_on_cpu(graph, target) == []


def test_rewriting_can_be_turned_off(rng):
    model, weights = conv((7, 7, 3, 4), 4)
    x, own = np.zeros((1, 16, 16, 3), np.float32), {"w": rng.standard_normal(weights, np.float32)}
    report = qjax.check(qjax.trace(model, x, params=own, rewrite=False))
    (violation,) = report.violations
    assert not report.rewrites and violation.rule == "window.stride"
    assert "test_fit_end_to_end.py:" in violation.source


def test_rules_on_scales_wait_for_calibration(rng):
    model, weights = conv((3, 3, 3, 4))
    x, own = rng.standard_normal((2, 4, 4, 3), np.float32), {"w": rng.standard_normal(weights, np.float32)}
    net = qjax.trace(model, x[:1], params=own, target="ethos-n78")
    for before in (qjax.check(net), qjax.check(net, params=net.params)):
        assert before.ok and "scale.ratio" in [entry.rule for entry in before.pending]
    after = qjax.check(net, params=training.calibrate(net, [x]))
    assert after.ok and not after.pending
