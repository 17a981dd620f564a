import numpy as np
import pytest

from qjax.training.calibration.histogram import METHODS, Histogram, choose_span

INT8, INT16 = np.dtype(np.int8), np.dtype(np.int16)


def histogram_of(*parts):
    histogram = Histogram()
    for part in parts:
        histogram.add(np.asarray(part, np.float32))
    return histogram


def squared_error(values, low, high):
    step = (high - low) / 255
    return np.mean(np.square(np.clip(np.round(values / step) * step, low, high) - values))


@pytest.mark.parametrize("method", METHODS)
def test_order_and_batching_do_not_matter(rng, method):
    values = rng.standard_t(3, 20_000)
    growing = np.array_split(values[np.argsort(np.abs(values))], 17)
    assert choose_span(histogram_of(*growing), method, INT8) == choose_span(
        histogram_of(values), method, INT8
    )


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_percentile_is_numpys_at_any_magnitude_despite_an_outlier(rng, size):
    values = np.append(rng.normal(size=200_000), 1e9) * size
    span = choose_span(histogram_of(values), "percentile", INT8)
    np.testing.assert_allclose(span, np.percentile(values, [0.01, 99.99]), rtol=0.02)


def test_least_squares_matches_a_search_over_the_values_themselves(rng):
    values = rng.laplace(size=300_000).astype(np.float32)
    found = squared_error(values, *choose_span(histogram_of(values), "mse", INT8))
    factors = np.linspace(0.5, 1, 6)
    best = min(squared_error(values, a * values.min(), b * values.max()) for a in factors for b in factors)
    assert found < 1.02 * best
    assert found < squared_error(values, values.min(), values.max())


def test_entropy_drops_an_outlier_and_keeps_the_bulk(rng):
    values = np.append(np.maximum(rng.normal(size=100_000), 0), 200)
    low, high = choose_span(histogram_of(values), "entropy", INT8)
    assert low == 0
    assert 2.5 < high < 50


@pytest.mark.parametrize("method", METHODS)
def test_evenly_spread_values_are_hardly_clipped(rng, method):
    span = choose_span(histogram_of(rng.uniform(-1, 3, 50_000)), method, INT8)
    np.testing.assert_allclose(span, (-1, 3), rtol=0.07)


def test_int16_has_steps_to_spare_for_the_tails(rng):
    values = rng.laplace(size=100_000)
    assert choose_span(histogram_of(values), "mse", INT16)[1] == pytest.approx(np.abs(values).max())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("values", [[], [0, 0], [5], [-2, -2], [0, 1, 2, 3], [-3, 7], [100, 101, 102]])
def test_a_few_distinct_values_are_all_held(method, values):
    low, high = choose_span(histogram_of(values * 50), method, INT8)
    assert (low, high) == pytest.approx((min([0, *values]), max([0, *values])), rel=0.01)


def test_memory_does_not_grow_with_the_data(rng):
    histogram = histogram_of(*(rng.uniform(1, 2, 1000) for _ in range(50)))
    centres, counts = histogram.nonzero()
    assert (len(centres), counts.sum()) == (128, 50_000)
