"""The value that flows between quantized operators."""

import dataclasses
from typing import Any

import jax
import numpy as np

from ..fixedpoint.scales import namespace
from ..typing import Array


def along(parameter: Array, axis: int, rank: int) -> Array:
    """A scalar or per-channel parameter, shaped to broadcast against an array of `rank` axes."""
    if np.ndim(parameter) == 0:
        return parameter
    return parameter.reshape([-1 if i == axis else 1 for i in range(rank)])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QArray:
    """Integers with the scale and zero point that give them a meaning. A pytree.

    ```python
    q = qjax.ops.quantize(x, scale=0.05, zero_point=-3)
    q.values  # int8
    qjax.ops.dequantize(q)  # float32, and differentiable with respect to x and the scale
    ```

    Operators compute from `values` alone. `real` holds the same numbers as floats so that a gradient has
    something to attach to; under `jit` it is not computed unless it is read. Without a `scale`, `values`
    is an ordinary array.

    Args:
        values: The integers. Each stands for `(value - zero_point) * scale`.
        scale: A float32 scalar, or a vector with one for each channel.
        zero_point: The integer that stands for zero, in the shape of `scale`.
        real: The same numbers as floats, or None if no gradient is needed.
        axis: The axis that a scale for each channel runs along.
        stored_as: The type on the device, where JAX holds `values` in a narrower one (int64 biases).
    """

    values: Array
    scale: Array | Any = None
    zero_point: Array | Any = None
    real: Array | None = None
    axis: int = dataclasses.field(default=0, metadata={"static": True})
    stored_as: np.dtype | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.stored_as or self.values.dtype)

    def to_float(self) -> Array:
        """The real numbers that the integers stand for, without a gradient."""
        if self.scale is None:
            return self.values
        xp, rank = namespace(self.values, self.scale), self.values.ndim
        zero_point = xp.asarray(along(self.zero_point, self.axis, rank)).astype(np.int32)
        steps = self.values.astype(np.int32 if self.values.dtype.itemsize < 4 else self.values.dtype)
        return (steps - zero_point).astype(np.float32) * along(self.scale, self.axis, rank)
