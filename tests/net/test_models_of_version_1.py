"""Models that qjax now reads differently still give the stored integers with `params` of version 1.

`stored/models_of_version_1.json` has the ranges that version 1 calibrated on `X`, and its outputs.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import qjax

X = np.cos(np.arange(16, dtype=np.float32)).reshape(4, 4).round(2)
W = np.sin(np.arange(16, dtype=np.float32) ** 2).reshape(4, 4).round(2)
VARIABLES = [W, W[1] + 2], [W[2], W[3] + 2]


def unnamed_statistics(variables, x):
    (kernel, gamma), (mean, variance) = variables
    return (x @ kernel - mean) * gamma / jnp.sqrt(variance + 1e-3)


class Cached(nnx.Module):
    def __init__(self):
        self.kernel, self.last = nnx.Param(jnp.asarray(W)), nnx.Cache(jnp.ones((1, 4)))

    def __call__(self, x):
        y = jnp.tanh(x @ self.kernel[...] + self.last[...])
        self.last[...] = y[:1]
        return y


CASES = {
    "statistics": lambda: (qjax.trace(unnamed_statistics, X, params=VARIABLES), VARIABLES, [X]),
    "cache": lambda: (qjax.trace(Cached(), X), {"kernel": W}, [X]),
    "guessed state": lambda: (qjax.trace(lambda x, h: jnp.tanh(x @ W + h @ W.T), X, X), {}, [3 * X, X]),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:output 0 has the shape")
@pytest.mark.parametrize("name", CASES)
def test_stored_parameters_give_the_stored_outputs(name):
    stored = json.loads((Path(__file__).parent / "stored" / "models_of_version_1.json").read_text())[name]
    net, model, inputs = CASES[name]()
    ranges = jax.tree.map(np.float32, stored["ranges"], is_leaf=lambda x: isinstance(x, list))
    outputs = jax.jit(net.apply)({"model": model, "ranges": ranges}, *inputs)
    np.testing.assert_array_equal(outputs, np.float32(stored["outputs"]))
