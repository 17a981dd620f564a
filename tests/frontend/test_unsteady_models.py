"""A deep model can be chaotic on inputs unlike its data, as a random EfficientNet is."""

import jax.numpy as jnp
import numpy as np
import pytest

import qjax

X = np.ones((1, 8), np.float32)


def chaotic_above_zero(factors, x):
    """The tent map doubles an error in each step, and leaves 0 alone."""
    y = jnp.clip(x, 0, 1)
    for _ in range(24):
        y = jnp.minimum(y, 1 - y) * factors[0] * factors[1]
    return y + jnp.tanh(x)


FACTORS = [np.array(1.3, np.float32), np.array(1.5, np.float32)]


@pytest.mark.slow
def test_the_check_uses_inputs_on_which_the_model_is_steady():
    net = qjax.trace(chaotic_above_zero, -X, params=FACTORS)
    np.testing.assert_allclose(net.apply_float(net.params, -X), np.tanh(-X), atol=1e-6)
