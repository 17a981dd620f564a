"""What defines an operator, and what one use of it knows."""

import dataclasses
import enum
import functools
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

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

PASSES_CLIPPED = "passes_clipped"
"""The attribute by which `Spec.passes_clipped` reaches a derivative."""


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    """An operand or a result, apart from its values.

    `scale` (float32) and `zero_point` (int32) are NumPy values in a frozen graph and JAX values in
    training, scalars or vectors along `axis`. They are None for an ordinary array. A result's `shape` is
    None when the operator is called as a function.
    """

    # `| Any` stands for `| None`, as in typeshed: each kernel knows which of its operands have these.
    shape: tuple[int, ...] | Any
    dtype: np.dtype
    scale: Array | Any = None
    zero_point: Array | Any = None
    axis: int = 0
    passes_clipped: bool = False
    """Of a result: its clipped elements pass their gradient on, as well as to the end of the range."""

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest integer of the type, within int32."""
        info = np.iinfo(self.dtype)
        return max(info.min, -(2**31)), min(info.max, 2**31 - 1)

    def quantize(self, real: ArrayLike) -> Array:
        """The int32 that stands for `real`, saturated."""
        return quantize_real(real, self.scale, self.zero_point, *self.limits)


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One use of an operator. `call["stride"]` is an attribute; an absent optional operand is None."""

    attrs: Mapping[str, Any]
    inputs: tuple[Spec | Any, ...]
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

    def bounds(self) -> tuple[Array | int, Array | int]:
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


Function = Callable[..., Array | Sequence[Array]]
"""From a `Call` and the operands to the result, or to several."""

FixedScale = Mapping[str, tuple[float, int]]
"""The scale and zero point that the runtimes require of a result, by type name."""


class Family(enum.Enum):
    """What kind of work an operator does. Each is in exactly one family."""

    ELEMENTWISE = "a function of the elements at one position, other than the five below"
    CLAMP = "ReLU and its bounded forms"
    SIGMOID = "the logistic function and tanh"
    COMPARISON = "a comparison of two arrays"
    CONVERSION = "to, from or between quantized formats"
    CAST = "the same numbers in another type"
    CONVOLUTION = "a convolution: plain, depthwise or transposed"
    MATMUL = "a product of matrices, with or without weights"
    RECURRENT = "a layer with weights and a state"
    POOL = "one result for each window of an image"
    RESIZE = "an image at another size"
    REDUCTION = "one result for all elements along some axes"
    NORMALIZATION = "each row, normalized along the last axis"
    RESHAPE = "the same elements in the same order"
    REARRANGE = "the elements in another order, or repeated"
    PAD = "an array with a border"
    SLICE = "a regular part of an array"
    JOIN = "several arrays as one"
    SPLIT = "one array as several"
    GATHER = "the elements that indices pick"
    SEARCH = "the positions of the largest or smallest elements"
    SHAPE = "a result that depends on its operand's shape alone"
    BUFFER = "the latest inputs, kept in its result between calls"
    OTHER = "none of these"


_ELEMENTWISE_FUNCTIONS = (Family.ELEMENTWISE, Family.CLAMP, Family.SIGMOID, Family.CONVERSION)


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    """An operator, defined once. Its primitive, gradient and batching rule are derived from this.

    Names, operands and layouts are TensorFlow Lite's. Both functions take a `Call` and the operands, and
    return an array or a tuple of them. They leave out the fused activation, which `evaluate` applies.

    Passes ask an operator for its operands' roles and its traits, and hold no lists of names. The defaults
    suit an elementwise operator.
    """

    name: str
    real: Function
    """The meaning on ordinary arrays: it runs float graphs, and is the surrogate that gives gradients."""
    integer: Function | None = None
    """The device's arithmetic, traced with 64-bit types on. Constant operands are NumPy arrays. A result
    wider than its type is saturated. None if `real` is right for the integers as they are."""
    scale: Scale | FixedScale = Scale.OWN
    attrs: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """Every attribute, with its default."""
    family: Family = Family.ELEMENTWISE

    # The roles of the operands, by position.

    data: int = 0
    """The main input."""
    static: tuple[int, ...] = ()
    """Those that must be constants, such as shapes and axes. Both functions get them as NumPy arrays."""
    parameters: tuple[int, ...] = ()
    """Those that steer the operator but may be computed, such as a slice's start or PReLU's slopes."""
    weights: tuple[int, int] | None = None
    """The weights, and their axis of output channels."""
    bias: int | None = None
    """The one whose scale is the product of the input's and the weights'."""
    axes: int | None = None
    """The one that lists the axes to act on."""
    result_shape: int | None = None
    """The one that states the result's shape. If it is computed, TFLM trusts the graph's shape instead."""
    state: tuple[int, ...] = ()
    """Variables that it changes in place. Their new values are further results."""

    # Types.

    signatures: tuple[str, ...] = ()
    """`int8` is the type of all operands and the result; `int16,int8>int16` lists them in turn. Empty for
    an operator that takes any type."""
    same_type: tuple[int, ...] = ()
    """Operands that must have one type. All inputs of a join or an elementwise operator must anyway."""
    result_kinds: tuple[str | None, ...] = (None,)
    """NumPy's kinds of type that each result may have, or None for the input's type. The last repeats."""
    may_widen: bool = False
    """An integer result may have another integer type than the input."""
    channel_scales: bool = False
    """Other tensors than weights and a bias may have a scale for each channel."""

    # How values and gradients behave.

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
    pole: Callable[[float], tuple[float, float]] | None = None
    """For a function without a bound at zero: from the least input to the bounds of the results."""
    homogeneous: bool = False
    """Equalization may pass a positive factor on each channel through it, unless it reduces the channels."""
    max_gain: float = math.inf
    """The most steps of the result that one step of an input, or of the accumulator, may make. Runtimes
    refuse or overflow beyond this, and a finer result would gain no precision."""
    gives_probabilities: bool = False
    """Its input holds logits."""
    off_by_zero_point: bool = False
    """The runtimes' integer form strays from the real meaning unless the zero point is 0."""

    @property
    def is_elementwise(self) -> bool:
        """Each element of the result depends on the operands' elements at its position alone."""
        return self.family in (*_ELEMENTWISE_FUNCTIONS, Family.COMPARISON, Family.CAST)

    @property
    def is_lookup(self) -> bool:
        """It is a quantized function of one element, so a table of its results can stand for it."""
        is_unary = self.family in _ELEMENTWISE_FUNCTIONS and self.operand_counts == (1, 1)
        return is_unary and self.integer is not None

    @property
    def keeps_scale(self) -> bool:
        return self.scale is Scale.SAME

    @property
    def is_product(self) -> bool:
        """Its accumulator has the product of two operands' scales."""
        return self.weights is not None or self.combines == "product"

    @property
    def sums_products(self) -> bool:
        return self.family in (Family.CONVOLUTION, Family.MATMUL, Family.RECURRENT)

    @property
    def is_depthwise(self) -> bool:
        return self.weights is not None and self.weights[1] != 0

    @property
    def is_transposed(self) -> bool:
        return self.family is Family.CONVOLUTION and self.result_shape is not None

    @functools.cached_property
    def operand_counts(self) -> tuple[int, float]:
        """The fewest and the most operands of a node, which are those that `real` takes."""
        if self.family is Family.BUFFER:
            return 1, 1  # The buffer, which `real` takes too, is the node's result.
        _, *arguments = inspect.signature(self.real).parameters.values()
        named = [argument for argument in arguments if argument.kind <= argument.POSITIONAL_OR_KEYWORD]
        required = sum(argument.default is argument.empty for argument in named)
        is_variadic = any(argument.kind == argument.VAR_POSITIONAL for argument in arguments)
        return max(required, 1), math.inf if is_variadic else len(named)

    def feature_operands(self, count: int) -> list[int]:
        """Which of `count` operands hold data, as opposed to weights, shapes and parameters."""
        others = {*self.static, *self.parameters, *self.state, self.bias}
        if self.weights is not None:
            others.add(self.weights[0])
        return [index for index in range(count) if index not in others]

    def same_type_operands(self, count: int) -> list[int]:
        """Which of `count` operands must have one type."""
        if not self.same_type and (self.is_elementwise or self.family is Family.JOIN):
            return self.feature_operands(count)
        return [index for index in self.same_type if index < count]

    def kinds_of_result(self, index: int) -> str | None:
        return self.result_kinds[min(index, len(self.result_kinds) - 1)]

    def takes(self, dtype: np.dtype) -> bool:
        """Whether one of its signatures has a main input of this type."""
        return any(re.split("[,>]", signature)[0] == dtype.name for signature in self.signatures)

    def evaluate(self, call: Call, *operands: Array | None) -> tuple[jax.Array, ...]:
        """The results as the device computes them. Quantized operands need 64-bit types on."""
        function = self.integer if call.quantized and self.integer else self.real
        results = as_tuple(function(call, *operands))
        call = self.as_clamped(call)
        return tuple(_finish(call, spec, result) for spec, result in zip(call.outputs, results, strict=True))

    def as_clamped(self, call: Call) -> Call:
        """The call whose `activation` is the clamp of the results."""
        return call if self.fuses_activation else dataclasses.replace(call, attrs={})


def as_tuple(results: Array | Sequence[Array]) -> tuple[Array, ...]:
    return tuple(results) if isinstance(results, Sequence) else (results,)


def _finish(call: Call, spec: Spec, result: Array) -> jax.Array:
    result = jnp.asarray(result)
    clamped = call.activation != ACTIVATIONS["NONE"]
    # The runtimes ignore the scales of int32 arithmetic, in its clamp too.
    is_scaled = spec.scale is not None and not (clamped and spec.dtype.itemsize >= 4)
    if is_scaled and (clamped or result.dtype.itemsize > spec.dtype.itemsize):
        low, high = call.bounds() if clamped else spec.limits
        result = jnp.clip(result, jnp.asarray(low, result.dtype), jnp.asarray(high, result.dtype))
    elif clamped:
        for bound, beyond in zip(call.activation, (jnp.less_equal, jnp.greater_equal), strict=True):
            if np.isfinite(bound):
                limit = np.asarray(bound, result.dtype)
                result = jnp.where(beyond(result, limit), limit, result)
    return result.astype(spec.dtype)
