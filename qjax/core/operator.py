"""What defines an operator, and what one use of it knows."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from ..errors import QjaxError
from ..fixedpoint.scales import quantize_real
from ..typing import Array

ACTIVATIONS: dict[str, tuple[float, float]] = {
    "NONE": (-np.inf, np.inf),
    "RELU": (0.0, np.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
}
"""The clamps that an operator with an `activation` attribute can fuse."""


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    """An operand or a result, apart from its values.

    `scale` (float32) and `zero_point` (int32) are NumPy values in a frozen graph and JAX values in
    training, scalars or vectors along `axis`. They are None for an ordinary array. A result's `shape` is
    None when the operator is called as a function.
    """

    shape: Any
    dtype: np.dtype
    scale: Array = None
    zero_point: Array = None
    axis: int = 0

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest integer of the type, within int32."""
        info = np.iinfo(self.dtype)
        return max(info.min, -(2**31)), min(info.max, 2**31 - 1)

    def quantize(self, real: Array) -> Array:
        """The int32 that stands for `real`, saturated."""
        return quantize_real(real, self.scale, self.zero_point, *self.limits)


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One use of an operator. `call["stride"]` is an attribute; an absent optional operand is None."""

    attrs: Mapping[str, Any]
    inputs: tuple[Any, ...]
    outputs: tuple[Spec, ...]
    arithmetic: str = "tflm"

    def __getitem__(self, name: str) -> Any:
        return self.attrs[name]

    @property
    def input(self) -> Spec:
        return self.inputs[0]

    @property
    def output(self) -> Spec:
        return self.outputs[0]

    @property
    def quantized(self) -> bool:
        return any(spec is not None and spec.scale is not None for spec in (*self.inputs, *self.outputs))

    @property
    def activation(self) -> tuple[float, float]:
        """The real bounds of the fused activation."""
        name = self.attrs.get("activation", "NONE")
        if name not in ACTIVATIONS:
            raise QjaxError(f"the fused activation is {name}, and must be one of {', '.join(ACTIVATIONS)}")
        return ACTIVATIONS[name]

    def bounds(self) -> tuple[Array, Array]:
        """The integers that the result is clamped to, by its type and the fused activation."""
        low, high = (
            limit if np.isinf(bound) else self.output.quantize(bound)
            for bound, limit in zip(self.activation, self.output.limits, strict=True)
        )
        return low, high


class Scale(enum.Enum):
    """Where the scale and zero point of a result come from when a model is traced."""

    OWN = "own range"
    SAME = "same as the input"
    """Shared by all real-valued operands and results."""


FixedScale = Mapping[str, tuple[float, int]]
"""The scale and zero point that the runtimes require of a result, by type name."""


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    """An operator, defined once. Its primitive, gradient and batching rule are derived from this.

    Names, operands and layouts are TensorFlow Lite's. Both functions take a `Call` and the operands, and
    return an array or a tuple of them. They leave out the fused activation, which `evaluate` applies.
    """

    name: str
    real: Callable[..., Any]
    """The meaning on ordinary arrays: it runs float graphs, and is the surrogate that gives gradients."""
    integer: Callable[..., Any] | None = None
    """The device's arithmetic, traced with 64-bit types on. Constant operands are NumPy arrays. A result
    wider than its type is saturated. None if `real` is right for the integers as they are."""
    scale: Scale | FixedScale = Scale.OWN
    attrs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Every attribute, with its default."""
    static: tuple[int, ...] = ()
    """Operands that must be constants, such as shapes and axes. Both functions get them as NumPy arrays."""
    weights: tuple[int, int] | None = None
    """The operand that holds weights, and its axis of output channels."""
    bias: int | None = None
    """The operand whose scale is the product of the input's and the weights'."""
    data: int = 0
    """The operand that holds the main input."""
    rounds_operand: bool = False
    """`real` costs nothing, so the gradient sees the value before rounding and not only the result."""
    fuses_activation: bool = True
    """False where `activation` means something else than a clamp of the results, as in an LSTM."""
    combines: Literal["sum", "product"] | None = None
    """How the sizes of its operands make that of its result. None if the first operand decides it."""
    degree: float = 1.0
    """Operands `c` times as large give a result about `c ** degree` times as large. Ranges follow that."""
    bounds: tuple[float, float] = (-np.inf, np.inf)
    """What no result lies outside of, whatever the operands."""

    def evaluate(self, call: Call, *operands: Array) -> tuple[Array, ...]:
        """The results as the device computes them. Quantized operands need 64-bit types on."""
        function = self.integer if call.quantized and self.integer else self.real
        results = as_tuple(function(call, *operands))
        call = self.as_clamped(call)
        return tuple(_finish(call, spec, result) for spec, result in zip(call.outputs, results, strict=True))

    def as_clamped(self, call: Call) -> Call:
        """The call whose `activation` is the clamp of the results."""
        return call if self.fuses_activation else dataclasses.replace(call, attrs={})


def as_tuple(results: Any) -> tuple[Array, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def _finish(call: Call, spec: Spec, result: Array) -> Array:
    result = jnp.asarray(result)
    clamped = call.activation != ACTIVATIONS["NONE"]
    if spec.scale is not None and (clamped or result.dtype.itemsize > spec.dtype.itemsize):
        low, high = call.bounds() if clamped else spec.limits
        result = jnp.clip(result, jnp.asarray(low, result.dtype), jnp.asarray(high, result.dtype))
    elif clamped:
        for bound, beyond in zip(call.activation, (jnp.less_equal, jnp.greater_equal), strict=True):
            if np.isfinite(bound):
                limit = np.asarray(bound, result.dtype)
                result = jnp.where(beyond(result, limit), limit, result)
    return result.astype(spec.dtype)
