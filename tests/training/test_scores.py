"""The figures of `evaluate`, against their definitions in NumPy."""

import math

import numpy as np
import pytest

from qjax import QjaxError
from qjax.training.analysis.scores import Tally


def noisy(*shape, noise=0.1):
    generator = np.random.default_rng(0)
    reference = generator.normal(size=shape)
    return reference + noise * generator.normal(size=shape), reference


def test_batches_of_any_size_give_the_figures_of_the_whole():
    x, y = (values + np.array([1e6, 20, 0]) for values in noisy(50, 4, 3))
    tally = Tally()
    for rows in (slice(0, 1), slice(1, 1), slice(1, 30), slice(30, 50)):
        tally.add([x[rows]], [y[rows]])
    found, variance, error = tally.result(), y.var((0, 1)), np.square(x - y).mean((0, 1))
    assert found.db == pytest.approx(10 * np.log10(variance.sum() / error.sum()))
    np.testing.assert_allclose(found.channel_db[0], 10 * np.log10(variance / error))
    assert (found.worst_db, found.samples, found.varied) == (found.channel_db[0].min(), 50, True)


def test_cosine_and_agreement_are_means_over_samples():
    x, y = noisy(200, 5, noise=0.7)
    found = Tally().add([x], [y]).result()
    cosines = (x * y).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1)
    assert found.cosine == pytest.approx(cosines.mean())
    assert found.agreement == np.mean(x.argmax(1) == y.argmax(1)) < 0.9


def test_a_large_output_hides_no_small_one():
    x, y = noisy(500, 2, noise=0.01)
    found = Tally().add([300 * x, x * [1, 0]], [300 * y, y]).result()
    assert (found.worst_output, found.worst_channel) == (1, 1)
    assert found.worst_db == pytest.approx(0, abs=0.1)
    assert found.db == pytest.approx(6, abs=0.5)


def test_a_constant_channel_is_judged_by_the_others_signal():
    x, y = noisy(100, 3, noise=0.01)
    x[:, 1], y[:, 1] = 7.001, 7
    assert Tally().add([x], [y]).result().worst_db > 35
    x[:, 1] = 9
    assert Tally().add([x], [y]).result().worst_db < 0


def test_one_sample_is_marked():
    x, y = noisy(1, 1000)
    found = Tally().add([x + 50], [y + 50]).result()
    assert not found.varied and "do not vary" in repr(found)
    assert found.db == pytest.approx(20, abs=1)


def test_masks_do_not_count_and_lost_values_do():
    x, y = noisy(100, 3)
    x[:, 2], y[:, 2] = -30, -np.inf
    assert Tally().add([x], [y]).result().db == pytest.approx(Tally().add([x[:, :2]], [y[:, :2]]).result().db)
    x[0, 0] = np.nan
    assert Tally().add([x], [y]).result().db == -math.inf


def test_class_numbers_agree_or_not_and_have_no_decibels_beside_real_outputs():
    x, y = noisy(4)
    found = Tally().add([np.array([1, 2, 3, 900]), x], [np.array([1, 2, 3, 4]), y]).result()
    alone = Tally().add([x], [y]).result()
    assert (found.agreement, found.db) == (0.75, alone.db)
    assert math.isnan(alone.agreement)
    assert alone.cosine == pytest.approx(x @ y / np.linalg.norm(x) / np.linalg.norm(y))


def test_equal_zeros_are_exact():
    found = Tally().add([np.zeros((3, 2))], [np.zeros((3, 2))]).result()
    assert (found.db, found.worst_db, found.cosine, found.error) == (math.inf, math.inf, 1, 0)


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(QjaxError, match="cannot be compared"):
        Tally().add([np.zeros((3, 2))], [np.zeros((3, 1))])
    with pytest.raises(QjaxError, match="at least 1 sample"):
        Tally().result()
