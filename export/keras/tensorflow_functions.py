"""What Keras 2 stores for `x + 3` or `tf.reshape(x, ...)` between layers, computed without TensorFlow."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import keras

from qjax.typing import Array, PyTree


def _binary(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return lambda x, y: function(jnp.asarray(x), jnp.asarray(y))


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, axis=None, keepdims=False: function(x, axis, keepdims=keepdims)


def _indexed(x: Array, slice_spec: object) -> Array:
    parts = slice_spec if isinstance(slice_spec, list | tuple) else [slice_spec]
    index: tuple = tuple(slice(p["start"], p["stop"], p["step"]) if isinstance(p, dict) else p for p in parts)
    return x[index]


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "__operators__.add": _binary(jnp.add),
    "__operators__.getitem": _indexed,
    "clip_by_value": lambda x, clip_value_min, clip_value_max: jnp.clip(x, clip_value_min, clip_value_max),
    "compat.v1.squeeze": lambda x, axis=None: jnp.squeeze(x, axis),
    "compat.v1.transpose": lambda x, perm=None: jnp.transpose(x, perm),
    "concat": lambda values, axis: jnp.concatenate(values, axis),
    "expand_dims": lambda x, axis: jnp.expand_dims(x, axis),
    "math.abs": jnp.abs,
    "math.add": _binary(jnp.add),
    "math.divide": _binary(jnp.divide),
    "math.exp": jnp.exp,
    "math.maximum": _binary(jnp.maximum),
    "math.minimum": _binary(jnp.minimum),
    "math.multiply": _binary(jnp.multiply),
    "math.negative": jnp.negative,
    "math.reduce_max": _reduction(jnp.max),
    "math.reduce_mean": _reduction(jnp.mean),
    "math.reduce_sum": _reduction(jnp.sum),
    "math.sigmoid": jax.nn.sigmoid,
    "math.square": jnp.square,
    "math.subtract": _binary(jnp.subtract),
    "math.tanh": jnp.tanh,
    "math.truediv": _binary(jnp.divide),
    "nn.bias_add": lambda x, bias, data_format=None: x + _along_channels(bias, x, data_format),
    "nn.relu": jax.nn.relu,
    "nn.relu6": jax.nn.relu6,
    "nn.silu": jax.nn.silu,
    "nn.softmax": lambda x, axis=None: jax.nn.softmax(x, -1 if axis is None else axis),
    "reshape": lambda x, shape: jnp.reshape(x, shape),
    "stack": lambda values, axis=0: jnp.stack(values, axis),
}
"""By their names under `tf`, and with TensorFlow's names for all arguments but the first."""


def _along_channels(bias: Array, x: Array, data_format: str | None) -> Array:
    trailing = x.ndim - 2 if (data_format or "").startswith("NC") else 0
    return jnp.asarray(bias).reshape(-1, *[1] * trailing)


class TensorFlowFunction(keras.Layer):
    """Stands for Keras 2's `TFOpLambda` and `SlicingOpLambda`."""

    def __init__(self, function: str, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.function, self.supports_masking = function, True
        self._allow_non_tensor_positional_args = True

    def call(self, first: PyTree, **others: PyTree) -> Array:
        return FUNCTIONS[self.function](first, **others)

    def compute_output_spec(self, first: PyTree, **others: PyTree) -> keras.KerasTensor:
        """Keras's own would trace the numbers in a list too, and a shape or a slice must stay known."""
        flat = keras.tree.flatten((first, others))
        tensors = {index: x for index, x in enumerate(flat) if isinstance(x, keras.KerasTensor)}

        def call(arrays: dict[int, Array]) -> Array:
            given = [arrays.get(index, x) for index, x in enumerate(flat)]
            argument, keywords = keras.tree.pack_sequence_as((first, others), given)
            return self.call(argument, **keywords)

        of_tensors = keras.Operation(name=self.name)
        of_tensors.call = call
        return of_tensors.compute_output_spec(tensors)


def hard_sigmoid_of_keras_2(x: Array) -> Array:
    """Keras 3 gave the name to a function with another slope."""
    return jnp.clip(0.2 * x + 0.5, 0, 1)
