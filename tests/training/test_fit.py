import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from training_cases import assert_same, classifier, correlated, error, integer_outputs, labelled

import qjax
from qjax import QjaxError, training


def scales(net, params):
    return [np.asarray(t.scale) for t in net.freeze(params).tensors if t.scale is not None]


def square(params, x):
    return jnp.mean(jnp.square(params["w"] - x))


def toy(data, steps, loss=square, **options):
    return training.fit({"w": np.zeros(2, np.float32)}, loss, data, optax.sgd(0.25), steps, **options)


ONES = (np.ones(2, np.float32),)


@pytest.mark.slow
def test_three_level_weights_learn_and_the_file_agrees():
    net, params, loss = classifier("int2")
    trained = training.fit(
        params, loss, labelled(), optax.adam(optax.cosine_decay_schedule(1e-2, 1500)), 1500
    )
    x, y = next(labelled(500))
    outputs = integer_outputs(net, trained, x)
    assert np.mean(outputs.argmax(axis=1) == y) > 0.85 > np.mean(net.apply(params, x).argmax(axis=1) == y)
    np.testing.assert_array_equal(outputs, net.apply(trained, x))
    assert all(np.any(trained["ranges"][f"layer{i}/weights"]["stretch"]) for i in range(2))


@pytest.mark.slow
def test_a_range_that_clips_learns_to_widen_and_a_frozen_one_does_not():
    net, _, _ = classifier("int8")
    narrow, x = training.calibrate(net, [correlated(0, 64) / 3]), correlated(9, 64)
    learned, frozen = (
        training.fit(narrow, training.distillation_loss(net), [x] * 150, optax.adam(1e-2), ranges=ranges)
        for ranges in ("learned", "frozen")
    )
    assert_same(frozen["ranges"], narrow["ranges"])
    # A frozen range still follows the weights before it, so only the input's must stay as it was.
    before, widened, held = (net.freeze(params).inputs[0].scale for params in (narrow, learned, frozen))
    assert widened > 2 * before and held == before
    assert error(net, learned, x) < min(0.03 * error(net, narrow, x), error(net, frozen, x))


@pytest.mark.parametrize(
    "optimizer",
    [optax.adamw(0.1, weight_decay=1.0), optax.chain(optax.add_decayed_weights(1.0), optax.adam(0.1))],
)
def test_weight_decay_leaves_the_ranges_alone_in_fit(optimizer):
    _, params, _ = classifier()
    decayed = training.fit(params, lambda params, x: x.sum(), [ONES] * 20, optimizer)
    assert_same(decayed["ranges"], params["ranges"])
    assert (
        np.abs(decayed["model"]["layer0"]["kernel"]).mean()
        < 0.5 * np.abs(params["model"]["layer0"]["kernel"]).mean()
    )


def test_weight_decay_leaves_the_ranges_alone_in_a_loop_of_ones_own():
    net, params, _ = classifier()
    decayed = {**params, "ranges": jax.tree.map(lambda leaf: np.asarray(leaf) * 0.3, params["ranges"])}
    for found, wanted in zip(scales(net, decayed), scales(net, params), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_the_mask_finds_ranges_anywhere_in_a_tree():
    _, params, _ = classifier()
    mask = training.trainable({"student": params, "unit": 1.0})
    moving = {path[-1].key for path, trains in jax.tree.leaves_with_path(mask) if trains}
    assert moving == {"kernel", "bias", "stretch", "unit"}
    assert not mask["student"]["ranges"]["layer0/weights"]["unit"]


@pytest.mark.parametrize("size", [0.0, 1.0, 1e4, 1e30])
def test_ranges_are_valid_whatever_the_optimizer_did(rng, size):
    net, params, _ = classifier()
    wild = jax.tree.map(lambda leaf: np.float32(size * rng.normal(size=leaf.shape)), params["ranges"])
    graph = net.freeze({**params, "ranges": wild})
    assert all(
        np.all((scale > 1e-38) & np.isfinite(scale)) for scale in scales(net, {**params, "ranges": wild})
    )
    assert qjax.check(graph).ok


@pytest.mark.slow
def test_distillation_needs_no_labels_and_takes_them_for_a_task():
    net, _, labelled_loss = classifier("int2")
    params = training.calibrate(net, [correlated(0, 256)], adaround=False, correct_bias=False)
    x, y = next(labelled(256))
    loss = training.distillation_loss(net, temperature=2.0)
    trained = training.fit(params, loss, labelled(), optax.adam(optax.cosine_decay_schedule(3e-3, 300)), 300)
    assert jax.jit(loss)(trained, x) < 0.5 * jax.jit(loss)(params, x)
    task = training.distillation_loss(
        net, task=lambda logits, y: optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    )
    wanted = error(net, params, x) + jax.jit(labelled_loss)(params, x, y)
    np.testing.assert_allclose(jax.jit(task)(params, x, y), wanted, rtol=1e-4)
    with pytest.raises(QjaxError, match=r"teacher's outputs.*shape"):
        training.distillation_loss(net, lambda x: x)(params, x)


def test_a_temperature_is_refused_for_probabilities():
    net = qjax.trace(jax.nn.softmax, correlated(0, 1))
    with pytest.raises(QjaxError, match="logits=True"):
        training.distillation_loss(net, temperature=2.0)


def test_it_reads_no_more_batches_than_it_needs_and_evaluates_periodically(capsys):
    data = iter([ONES] * 9)
    toy(data, 5, evaluate=lambda params: {"w": params["w"][0]}, every=2)
    assert len(list(data)) == 4
    assert capsys.readouterr().out.splitlines() == [
        "step 2: w 0.4375",
        "step 4: w 0.68359",
        "step 5: w 0.7627",
    ]


@pytest.mark.parametrize(
    ("loss", "value", "message"),
    [
        (square, np.nan, r"step 3 .*batch contains NaN"),
        (square, 1e30, r"step 3 .*loss is inf.*learning rate"),
        (lambda p, x: jnp.nan_to_num(square(p, x)), np.inf, r"step 3 .*parameters are not finite"),
    ],
)
def test_it_stops_at_the_step_that_is_not_finite(loss, value, message):
    with pytest.raises(training.TrainingStopped, match=message) as caught:
        toy([ONES, ONES, (np.full(2, value, np.float32),), ONES], 4, loss)
    assert (caught.value.step, caught.value.params["w"][0]) == (2, 0.4375)


def test_nan_in_an_input_stops_training_although_it_rounds_to_an_integer():
    _, params, loss = classifier()
    x, y = next(labelled())
    with pytest.raises(QjaxError, match=r"step 2 .*NaN"):
        training.fit(params, loss, [(x, y), (x * np.nan, y)], optax.sgd(0.1))


def test_data_that_runs_out_is_reported_with_the_numbers_and_nothing_is_lost():
    with pytest.raises(
        training.TrainingStopped, match="ran out after 2 batches, and `steps` is 10"
    ) as caught:
        toy(iter([ONES] * 2), 10)
    assert caught.value.params["w"][0] == 0.4375


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": [ONES] * 3}, "after 3 batches, and `steps` is 10"),
        ({"data": []}, "empty.*0 batches.*10"),
        ({"data": iter(()), "steps": None}, "empty"),
        ({"data": 3}, "must yield"),
        ({"steps": -1}, "`steps` is -1"),
        ({"steps": 2.5}, "whole number"),
        ({"every": 0}, "`every` is 0"),
        ({"ranges": "ema"}, "'learned' or 'frozen'"),
        ({"loss": lambda p, x: p["w"] - x}, r"one number.*shape \(2,\)"),
        ({"loss": None}, "must be a function"),
        ({"devices": ["cpu"]}, "must be a mesh"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(QjaxError, match=message):
        toy(**{"data": itertools.repeat(ONES), "steps": 10, **arguments})


def test_an_optimizer_that_was_not_called_is_refused():
    with pytest.raises(QjaxError, match=r"optax\.adam\(1e-4\)"):
        training.fit({}, square, [ONES], optax.adam)


def test_stats_are_carried_and_each_step_has_its_own_key():
    def loss(params, stats, key, x):
        return square(params, x), jnp.roll(stats, 1).at[0].set(jax.random.uniform(key))

    start = {"w": np.zeros(2, np.float32)}, np.zeros(3, np.float32)
    params, stats = training.fit_with_stats(*start, loss, [ONES] * 3, optax.sgd(0.25))
    assert params["w"][0] == 1 - 0.75**3
    assert len({0.0, *stats.tolist()}) == 4
    with pytest.raises(QjaxError, match=r"\(loss, stats\)"):
        training.fit_with_stats(*start, lambda p, s, k, x: square(p, x), [ONES], optax.sgd(0.25))
