"""Keras on its JAX back end, and models whose every weight matters."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np

layers = keras.layers


def _zeros(self, shape, dtype=None, **options):
    return np.zeros(shape, dtype or "float32")


# These compile a program for each shape, and `randomised` replaces what they give.
for _name in ("VarianceScaling", "Orthogonal", "RandomUniform"):
    getattr(keras.initializers, _name).__call__ = _zeros


def randomised(model, seed=0):
    """Gives `model` weights that keep the size of its activations, with no zeros or ones to hide a fault."""
    random = np.random.default_rng(seed)
    for variable in (v for v in model.weights if v.dtype == "float32"):
        if variable.ndim > 1:
            fan_in = np.prod(variable.shape[: 2 if variable.shape[-1] == 1 and variable.ndim == 4 else -1])
            variable.assign(random.normal(size=variable.shape) / np.sqrt(fan_in))
        else:
            is_factor = variable.name in ("gamma", "moving_variance", "variance")
            variable.assign(random.uniform(-0.3, 0.3, variable.shape) + is_factor)
    return model


def normalising(model, x):
    """Gives each BatchNorm the statistics of `x`. Without them a deep random model forgets its input."""
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    variables = jax.tree.map(np.array, (model.trainable_variables, model.non_trainable_variables))
    _, values = jax.jit(lambda variables: model.stateless_call(*variables, x, training=True))(variables)
    for variable, value in zip(model.non_trainable_variables, values, strict=True):
        variable.assign(value)
    return model


def predicted(model, *inputs):
    """Keras's own float outputs. The model keeps its state."""
    with keras.StatelessScope():
        return jax.jit(lambda *xs: model(*xs, training=False))(*inputs)


def assert_close(ours, theirs):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4 * np.abs(b).max())
