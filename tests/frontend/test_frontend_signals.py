"""What has no operator of its own, but a known way round: spectra, quotients, sines and moving windows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax
from qjax import training
from support.promise import assert_exact, decibels
from support.recognition import assert_same, operators

RANDOM = np.random.default_rng(0)
FREQUENCIES = np.float32(1e-3) ** np.linspace(0, 1, 4, dtype=np.float32)
STARTS = np.array([-9, -2, 0, 3, 5, 9], np.int32)
"""Counted from the end, inside an axis of 6, and beyond both its ends."""


def normal(*shape):
    return RANDOM.normal(size=(128, *shape)).astype(np.float32)


def positions(limit, *shape):
    return RANDOM.integers(0, limit, (128, *shape), np.int32)


def test_the_power_of_a_padded_frame_is_two_dense_layers_and_no_root():
    recognised = assert_same(lambda x: jnp.abs(jnp.fft.rfft(x, 16)) ** 2, (2, 10))
    assert operators(recognised) == "FULLY_CONNECTED MUL FULLY_CONNECTED MUL ADD"
    assert recognised.graph.nodes[0].inputs[1].shape == (9, 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        lambda x: jnp.abs(jnp.fft.fft(x, axis=1, norm="ortho")[:, :3] / (2 + 1j)),
        lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x) * np.exp(1j * np.arange(3)), (4, 5)),
        lambda x: (lambda z: (z * z.conj() - jnp.exp(1j * x)).imag)(jnp.fft.ifft(x)),
    ],
)
def test_complex_arithmetic(model):
    assert_same(model, (4, 5))


def test_complex_numbers_cannot_leave_the_model():
    with pytest.raises(qjax.QjaxError, match="real and imaginary parts"):
        qjax.trace(jnp.fft.rfft, normal(8))


def test_a_negated_mask_on_an_embedding():
    tokens, table = np.array([[1, 0, 3], [0, 0, 2]], np.int32), jnp.asarray(normal(4))
    assert_same(lambda tokens: jnp.where(~(tokens != 0)[..., None], 0, table[tokens]), tokens)


def windows(x, start):
    rows = lax.dynamic_slice(x, (start, 1), (2, 3))
    written = (lax.dynamic_update_slice(x, -update, (start, start)) for update in (rows, rows[:1]))
    return rows, *written, jnp.roll(x, start, 0)


@pytest.mark.parametrize("model", [jax.vmap(windows), lambda x, i: [y[None] for y in windows(x[0], i[0])]])
def test_windows_at_an_inputs_index(model):
    x = normal(6, 5)[: len(STARTS)]
    found = qjax.frontend.recognise(model, [x, STARTS]).graph(x, STARTS)
    for ours, theirs in zip(found, jax.jit(jax.vmap(windows))(x, STARTS), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def on_the_npu(model, *inputs, emulate=True, **options):
    """The frozen graph, and each output's distance from the model in dB. It is exact in TFLM."""
    net = qjax.trace(model, *inputs, **options)
    params = training.calibrate(net, [inputs])
    found = net.apply(params, *inputs)
    graph = assert_exact(
        net, params, *(x[:4] for x in inputs), trained=[y[:4] for y in found], emulate=emulate
    )
    assert qjax.check(graph).ok and qjax.check(graph, "tflm").ok
    return graph, list(map(decibels, found, model(*inputs)))


@pytest.mark.slow
def test_a_magnitude_a_quotient_and_a_cosine_in_int8():
    def model(a, b, position):
        return jnp.abs(jnp.fft.rfft(a)), a / b, jnp.cos(position[..., None] * FREQUENCIES)

    b = normal(16)
    graph, found = on_the_npu(model, normal(16), b + np.sign(b) / 2, positions(1000, 4), activations="int8")
    assert min(found) > 33
    assert [t.dtype for t in (*graph.inputs, *graph.outputs)] == [np.int8, np.int8, np.int16, *[np.int8] * 3]


@pytest.mark.slow
def test_a_quotient_by_a_sum_of_roots_in_int16():
    def model(a, b):
        return [a / jnp.sqrt(b * b + 0.1).sum(1, keepdims=True)]

    assert min(on_the_npu(model, normal(4), normal(4), activations="int16")[1]) > 60


@pytest.mark.slow
def test_a_position_that_is_an_angle_and_an_index():
    def model(cache, x, position):
        rows = jnp.stack([x * jnp.sin(position * FREQUENCIES), x])
        return [jnp.roll(lax.dynamic_update_slice(cache, rows, (position, 0)), position, 1)]

    inputs = normal(6, 4), normal(4), positions(6)
    assert min(on_the_npu(jax.vmap(model), *inputs, target="ethos-u85-256", emulate=False)[1]) > 33


def test_a_position_beyond_int16_is_refused_and_the_fix_works():
    frequencies = np.float32([1, 2, 3, 4]) / 20_000
    table = np.cos(np.arange(60_000 * 4, dtype=np.float32)).reshape(-1, 4)
    places = np.linspace(0, 59_999, 64).astype(np.int32)

    def model(index, position):
        return jnp.sin(position[:, None] * frequencies) + 0.1 * jnp.asarray(table)[index]

    net = qjax.trace(lambda position: model(position, position), places[:1], target="ethos-u85-256")
    assert decibels(net.apply_float(net.params, places), model(places, places)) > 75
    with pytest.raises(qjax.QjaxError, match=r"(?s)test_frontend_signals.py:.*59,999.*position twice"):
        training.calibrate(net, [places])
    net = qjax.trace(model, places[:1], places[:1], target="ethos-u85-256")
    params = training.calibrate(net, [(places, places)])
    assert decibels(net.apply(params, places, places), model(places, places)) > 35


def test_a_quotient_is_left_alone_where_the_target_divides():
    net = qjax.trace(jnp.divide, normal(4), normal(4), target="tflm")
    assert [node.op for node in net.plan.graph.nodes] == ["DIV"]


def test_an_angle_that_int16_cannot_hold_is_refused():
    times = np.linspace(0, 1, 64, dtype=np.float32).reshape(16, 4)
    net = qjax.trace(lambda t: jnp.sin(60_000 * t), times[:1])
    with pytest.raises(qjax.QjaxError, match=r"(?s)test_frontend_signals.py:.*59,998 radians.*modulo"):
        training.calibrate(net, [times])


def test_the_u85_gets_no_quotient_since_vela_would_ignore_its_scales():
    net = qjax.trace(jnp.divide, normal(4), normal(4), target="ethos-u85-256")
    assert "DIV" not in [node.op for node in net.plan.graph.nodes] and qjax.check(net).ok
    first = net.for_params({"model": {}, "ranges": {"input": {}}})
    assert first.plan.formats.version == 1 and [node.op for node in first.plan.graph.nodes] == ["DIV"]


def test_a_matrix_product_of_two_rotations_has_a_scale_to_match():
    def scores(x, rotation):
        return (x * rotation) @ (x * rotation).mT

    graph = qjax.trace(scores, normal(4, 4), normal(4, 4)).plan.graph
    assert [node.op for node in graph.nodes if node.op != "RESHAPE"] == ["MUL", "QUANTIZE", "BATCH_MATMUL"]
