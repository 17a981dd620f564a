import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from training_cases import assert_same, classifier, correlated, dense_params, error, mlp, normal

import qjax
from qjax import QjaxError, QjaxWarning, export, training


def span(tensor):
    return tuple(tensor.dequantize(np.array([-128, 127], np.int8)))


def test_batches_of_any_sizes_from_a_generator_give_the_same_params():
    net, params, _ = classifier()
    pieces = (piece for piece in np.split(correlated(0, 256), [1, 1, 40, 47, 200]))
    assert_same(training.calibrate(net, pieces), params)


def test_a_loader_may_reuse_its_buffer():
    net, params, _ = classifier()

    def loader(buffer=np.zeros((8, 16), np.float32)):  # noqa: B008
        for piece in np.split(correlated(0, 256), 32):
            buffer[:] = piece
            yield buffer

    assert_same(training.calibrate(net, loader()), params)


def test_one_array_is_one_batch():
    net, params, _ = classifier()
    assert_same(training.calibrate(net, correlated(0, 256)), params)


def test_the_models_parameters_are_left_alone():
    net, params, _ = classifier()
    assert_same(params["model"], net.params["model"])


def test_minmax_covers_the_data_and_other_parameters_can_be_calibrated():
    net, params, _ = classifier("int8")
    x = correlated(3, 50)
    doubled = jax.tree.map(lambda leaf: 2 * np.asarray(leaf), params)
    graph = net.freeze(training.calibrate(net, [x], "minmax", params=doubled))
    for tensor, values in [(graph.inputs[0], x), (graph.outputs[0], mlp(doubled["model"], x))]:
        np.testing.assert_allclose(span(tensor), (values.min(), values.max()), atol=tensor.scale)


def with_value(value):
    x = correlated(0, 4)
    x[2, 5] = value
    return x


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no calibration data.*0 batches"),
        ([np.zeros((0, 16), np.float32)], "1 batches and 0 samples"),
        (None, "must yield input arrays"),
        ([with_value(0), with_value(np.nan)], r"batch 2: .*NaN, first at index \[2, 5\]"),
        ([with_value(np.inf)], "infinity"),
        ([np.zeros((4, 15), np.float32)], r"batch 1: .*shape \(4, 15\).*\(batch, 16\)"),
        ([np.zeros((4, 16), np.uint8)], "type uint8"),
        ([(with_value(0), np.zeros(4))], "2 arrays.*takes 1.*without labels"),
        (["photo.png"], "batch 1"),
    ],
)
def test_bad_data_is_refused(batches, message):
    with pytest.raises(QjaxError, match=message):
        training.calibrate(classifier()[0], batches)


def test_bad_arguments_are_refused():
    net, params, _ = classifier()
    with pytest.raises(QjaxError, match="minmax, percentile, mse, entropy"):
        training.calibrate(net, [with_value(0)], method="kl")
    with pytest.raises(QjaxError, match=r"qjax\.trace"):
        training.calibrate(mlp, [with_value(0)])
    with pytest.raises(QjaxError, match=r"layer0.* is not finite"):
        training.calibrate(
            net, [with_value(0)], params=jax.tree.map(lambda x: np.asarray(x) * np.nan, params)
        )


def test_nan_inside_the_model_names_the_layer():
    net = qjax.trace(jax.lax.rsqrt, np.ones((1, 4), np.float32))
    with pytest.raises(QjaxError, match=r"RSQRT.*NaN"):
        training.calibrate(net, [-np.ones((2, 4), np.float32)])


def test_infinite_padding_does_not_set_the_range():
    def pooled(x):
        x = jnp.pad(x, [(0, 0), (2, 1), (2, 1), (0, 0)], constant_values=-np.inf)
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 1, 1, 1), "VALID")

    x = normal(0, 8, 6, 6, 2) - 3
    net = qjax.trace(pooled, x[:1])
    np.testing.assert_allclose(net.apply(training.calibrate(net, [x]), x), pooled(x), atol=0.02)


def test_masked_logits_vanish_in_a_softmax():
    def attend(x):
        return jax.nn.softmax(jnp.where(np.arange(8) < 3, x, -np.inf))

    x = normal(0, 32, 8, scale=0.1)
    net = qjax.trace(attend, x[:1])
    found = np.asarray(net.apply(training.calibrate(net, [x]), x))
    assert not found[:, 3:].any()
    np.testing.assert_allclose(found, attend(x), atol=0.02)


@pytest.mark.parametrize("method", ["mse", "minmax"])
def test_a_token_of_padding_does_not_ruin_a_layer_norm(method):
    norm, x = nnx.LayerNorm(16, rngs=nnx.Rngs(0)), normal(0, 32, 4, 16)
    x[:, -1] = 0
    net = qjax.trace(norm, x[:1])
    assert error(net, training.calibrate(net, [x], method), x) < 0.001


def test_a_crushed_branch_of_a_concatenation_is_named():
    def head(boxes, scores):
        return jnp.concatenate([300 * boxes, jax.nn.sigmoid(scores)], axis=-1)

    boxes, scores = normal(0, 16, 4), normal(1, 16, 2)
    net = qjax.trace(head, boxes[:1], scores[:1], activations="int8")
    with pytest.warns(QjaxWarning, match=r"branch 1 .*LOGISTIC.*two outputs") as caught:
        training.calibrate(net, [(boxes, scores)])
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        training.calibrate(net, [(boxes / 300, scores)])


def test_a_dead_layer_and_extreme_weights_get_valid_scales():
    params = dense_params(16, 8, 8, 4)
    params["layer0"]["kernel"][:, :2] = [0, 1e-40]
    params["layer1"]["kernel"] *= 1e-7
    params["layer1"]["bias"][:] = -5
    x = correlated(0, 40)
    net = qjax.trace(mlp, x[:1], params=params, weights="int4")
    calibrated = training.calibrate(net, [x], equalise=True)
    assert qjax.check(net.freeze(calibrated)).ok
    np.testing.assert_allclose(net.apply(calibrated, x), mlp(params, x), atol=0.005)


def test_recalibrating_an_integer_file_keeps_its_weights(zoo):
    graph = export.load(zoo("tflm_hello_world_int8"))
    net = qjax.trace(graph)
    again = net.freeze(training.calibrate(net, [np.linspace(0, 3, 50, dtype=np.float32)[:, None]]))
    assert_same(*([node.inputs[1].data for node in g.nodes] for g in (graph, again)))
