"""Q-format numbers against real arithmetic, on every input."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax.fixedpoint import Fixed, exp, inv_sqrt, log, tanh

FORMATS = [(np.int8, bits) for bits in range(1, 7)] + [(np.int16, bits) for bits in range(1, 15)]
FUNCTIONS = {
    exp: lambda xp, x: xp.exp(x),
    log: lambda xp, x: xp.log(x),
    inv_sqrt: lambda xp, x: x**-0.5,
    tanh: lambda xp, x: xp.tanh(x),
}
OPERATIONS = [lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: a / b]


def every(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def saturated(steps, dtype):
    return np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max)


@pytest.mark.parametrize(("dtype", "bits"), FORMATS)
def test_functions_are_within_half_a_step_on_every_input(dtype, bits):
    raw = every(dtype)
    x = Fixed(raw, bits)
    results = {function: np.asarray(function(x).raw) for function in FUNCTIONS}
    for function, real in FUNCTIONS.items():
        valid = raw > 0 if function in (log, inv_sqrt) else np.full(raw.shape, True)
        with np.errstate(over="ignore"):
            expected = saturated(real(np, raw[valid].astype(np.longdouble) / 2**bits) * 2**bits, dtype)
        assert results[function].dtype == dtype
        assert np.abs(results[function][valid] - expected).max() <= 0.5
    assert np.all(results[log][raw <= 0] == raw[0])
    assert np.all(results[inv_sqrt][raw <= 0] == raw[-1])


@pytest.mark.parametrize(("dtype", "bits"), FORMATS)
def test_arithmetic_rounds_to_nearest_with_ties_up(rng, dtype, bits):
    """Every pair at 8 bits. At 16, every number beside the extremes, small numbers and random ones."""
    a = every(dtype)[:, None]
    b = (
        a.T
        if dtype == np.int8
        else np.array([[-32768, -3, -1, 0, 1, 2, 32767, *rng.choice(a[:, 0], 5)]], dtype)
    )
    first, second = np.broadcast_arrays(a.astype(float), b.astype(float))
    with np.errstate(all="ignore"):
        steps = [first + second, first - second, first * second / 2**bits, first * 2**bits / second]
        expected = [saturated(np.floor(np.nan_to_num(part) + 0.5), dtype) for part in steps]
    for operation, wanted in zip(OPERATIONS, expected, strict=True):
        result = operation(Fixed(a, bits), Fixed(b, bits))
        assert (result.dtype, result.frac_bits) == (dtype, bits)
        np.testing.assert_array_equal(result.raw, wanted)


@pytest.mark.parametrize(("dtype", "bits"), FORMATS)
def test_representable_values_convert_unchanged(dtype, bits):
    values = (every(dtype) / 2**bits).astype(np.float32)
    number = Fixed.from_float(values, bits, dtype)
    np.testing.assert_array_equal(number.raw, every(dtype))
    np.testing.assert_array_equal(number.to_float(), values)


def test_conversion_rounds_and_saturates_alike_under_jit():
    x = np.float32([0.125, -0.125, 0.12499999, 0.375, 31.8, 32, -32.2, 1e30, np.inf, -np.inf])
    expected = [1, -1, 0, 2, 127, 127, -128, 127, 127, -128]
    for convert in (Fixed.from_float, jax.jit(Fixed.from_float, static_argnums=(1, 2))):
        number = convert(x, 2, "int8")
        assert number.raw.tolist() == expected
        assert (number.to_float() * 4).tolist() == expected
    assert jax.jit(lambda x: Fixed.from_float(x, 2).to_float())(np.nan) == 0


@pytest.mark.parametrize("source", [(np.int8, 1), (np.int8, 6), (np.int16, 1), (np.int16, 14)])
def test_convert_gives_the_nearest_number_of_the_other_format(source):
    raw = every(source[0])
    for dtype, bits in FORMATS:
        result = Fixed(raw, source[1]).convert(bits, dtype)
        assert (result.dtype, result.frac_bits) == (dtype, bits)
        np.testing.assert_array_equal(
            result.raw, saturated(np.floor(raw * 2.0 ** (bits - source[1]) + 0.5), dtype)
        )


def test_negation_saturates_and_rows_can_be_taken():
    assert [row.raw.tolist() for row in -Fixed(np.int8([[-128, 3], [127, 0]]), 3)] == [[127, -3], [-127, 0]]


def everything(a, b):
    return tanh(log(exp(a) + b) * inv_sqrt(b) - a / b)


def test_vmap_changes_nothing_and_no_float_is_computed(rng):
    a, b = (Fixed(rng.integers(-2000, 2000, (4, 9)).astype(np.int16), 10) for _ in range(2))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        np.testing.assert_array_equal(jax.jit(jax.vmap(everything))(a, b).raw, jax.jit(everything)(a, b).raw)
        assert jax.eval_shape(lambda: a + b[0]).shape == (4, 9)
    assert not re.search(r"f(16|32|64)\b", jax.jit(lambda a, b: everything(a, b).raw).lower(a, b).as_text())


def test_gradient_is_the_real_functions_where_nothing_saturates():
    x, y = np.float32([0.25, 0.5, 1.5]), np.float32([1.25, -0.75, 2.0])
    pairs = [(operation, operation) for operation in OPERATIONS]
    pairs += [(lambda a, b, f=f: f(a), lambda a, b, g=g: g(jnp, a)) for f, g in FUNCTIONS.items()]

    def gradients(x, y):
        def fixed(function):
            return lambda *xs: function(*(Fixed.from_float(x, 4) for x in xs)).convert(9, "int16").to_float()

        return [[jax.vmap(jax.grad(f, (0, 1)))(x, y) for f in (fixed(ours), real)] for ours, real in pairs]

    for ours, real in jax.jit(gradients)(x, y):
        np.testing.assert_allclose(ours, real, rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda a: a, 9.0),
        (lambda a: a, np.inf),
        (lambda a: a * a, 3.0),
        (lambda a: a / a, 0.0),
        (exp, 7.0),
        (log, 0.0),
        (inv_sqrt, -1.0),
    ],
)
def test_gradient_is_zero_where_the_result_saturates(function, x):
    assert jax.jit(jax.grad(lambda x: function(Fixed.from_float(x, 4)).to_float()))(x) == 0


def test_a_number_can_be_carried_through_scan_with_its_gradient():
    def total(xs):
        step = lambda carry, x: (carry + x * x, None)  # noqa: E731
        return jax.lax.scan(step, Fixed.from_float(0, 4), Fixed.from_float(xs, 4))[0].to_float()

    value, gradient = jax.jit(jax.value_and_grad(total))(np.float32([0.5, 1, 1.5]))
    assert value == 3.5
    assert gradient.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda a: a + a.convert(5), "int8 with 4 fraction bits and the other int8 with 5"),
        (lambda a: a / a.convert(4, "int16"), "the other int16 with 4"),
        (lambda a: a * 2, "combined with int"),
        (lambda a: np.ones(2) - a, "combined with ndarray"),
        (lambda a: jnp.ones(2) * a, "combined with"),
        (lambda a: a + Fixed.from_float([1, 2, 3], 4), "do not broadcast"),
        (lambda a: exp(1.0), "takes a Fixed"),
        (lambda a: a.convert(7), "from 1 to 6"),
        (lambda a: Fixed.from_float(1, 0, "int16"), "from 1 to 14"),
        (lambda a: Fixed.from_float(1, 2.5), "frac_bits is 2.5"),
        (lambda a: Fixed.from_float(1, 4, "uint8"), "int8 or int16"),
        (lambda a: Fixed.from_float(1, 4, "q7"), "int8 or int16"),
        (lambda a: Fixed.from_float("one", 4), "real numbers"),
        (lambda a: Fixed.from_float([np.nan], 4), "NaN"),
        (lambda a: Fixed([1, 2], 4), "int8 or int16"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(qjax.QjaxError, match=message):
        mistake(qjax.fixedpoint.Fixed.from_float([1, 2], 4))
