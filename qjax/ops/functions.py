"""The operators as functions of `QArray`s. Scales may be traced, and then have gradients."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.binding import bind
from ..core.operator import Operator, Scale, Spec
from ..core.qarray import QArray
from ..core.reproducible import reproducible
from ..errors import QjaxError
from ..typing import Array
from .registry import lookup

Size = int | Sequence[int]


def _spec(dtype: Any, scale: Array, zero_point: Array, axis: int = 0) -> Spec:
    dtype = np.dtype(dtype)
    if dtype.kind not in "iu" or dtype.itemsize > 4:
        raise QjaxError(f"the type is {dtype}, and must be int8, uint8, int16 or int32")
    if not isinstance(scale, jax.core.Tracer) and not np.all(np.isfinite(scale) & (np.asarray(scale) > 0)):
        raise QjaxError(f"the scale is {scale}, and must be positive and finite")
    info = np.iinfo(dtype)
    if not isinstance(zero_point, jax.core.Tracer):
        given = np.asarray(zero_point)
        if not np.all((given >= info.min) & (given <= info.max) & (given == np.round(given))):
            raise QjaxError(f"the zero point is {zero_point}, and must be a whole number that {dtype} holds")
    # A JAX array is an operand of the primitive, so a new scale does not compile anything.
    scale = jnp.asarray(scale, np.float32)
    # An integer zero point has no gradient, so it need not be an operand unless it is traced.
    zero_point = zero_point if isinstance(zero_point, jax.Array) else np.asarray(zero_point, np.int32)
    broadcast = jnp.broadcast_to if isinstance(zero_point, jax.Array) else np.broadcast_to
    return Spec(None, dtype, scale, broadcast(zero_point, scale.shape), axis)


def _pair(size: Size) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)


def _quantized(name: str, x: Any) -> QArray:
    if not isinstance(x, QArray) or x.scale is None:
        raise QjaxError(f"{name} takes a QArray, and got {type(x).__name__}: call `qjax.ops.quantize` first")
    return x


def quantize(x: Array | QArray, scale: Array, zero_point: Array = 0, dtype: Any = "int8") -> QArray:
    """`round(x / scale) + zero_point`, saturated. A `QArray` is rescaled in integers."""
    operand = x if isinstance(x, QArray) else QArray(jnp.asarray(x, np.float32))
    return bind(lookup("QUANTIZE"), [operand], [_spec(dtype, scale, zero_point)], {})[0]


def quantize_weights(weights: Array, bits: int = 8, axis: int = 0, scale: Array = None) -> QArray:
    """Symmetric weights with a scale for each channel along `axis`; by default one that clips nothing."""
    if bits not in range(2, 9):
        raise QjaxError(f"bits is {bits}, and must be from 2 to 8")
    weights = jnp.asarray(weights, np.float32)
    top, axis = 2 ** (bits - 1) - 1, axis % weights.ndim
    if scale is None:
        others = tuple(i for i in range(weights.ndim) if i != axis)
        (scale,) = reproducible(
            _scale_of, jax.lax.stop_gradient(jnp.abs(weights).max(others)), jnp.float32(top)
        )
    spec = _spec(np.int8, scale, 0, axis)
    return bind(lookup("QUANTIZE"), [QArray(weights)], [spec], {"levels": (-top, top)})[0]


def _scale_of(peak: Array, top: Array) -> list[Array]:
    return [jnp.maximum(peak / top, 1e-12)]


def quantize_bias(bias: Array, scale: Array, stored_as: Any = None) -> QArray:
    """Its rounding is far below a step of the result, so the gradient passes as if there were none."""
    scale = jax.lax.stop_gradient(jnp.asarray(scale))
    spec = Spec(None, np.dtype(np.int32), scale, np.zeros(scale.shape, np.int32))
    integers = bind(lookup("QUANTIZE"), [QArray(jax.lax.stop_gradient(bias))], [spec], {})[0].values
    return QArray(integers, scale, spec.zero_point, bias, stored_as=stored_as)


def dequantize(x: QArray) -> jax.Array:
    """`(x.values - x.zero_point) * x.scale` as float32, with the straight-through gradient."""
    return bind(lookup("DEQUANTIZE"), [_quantized("dequantize", x)], [Spec(None, np.dtype(np.float32))], {})[
        0
    ].values


def _result_spec(operator: Operator, x: QArray, scale: Array, zero_point: Array, dtype: Any) -> Spec:
    if (
        dtype is not None
        and np.dtype(dtype).kind != "f"
        and np.dtype(dtype).name not in ("int8", "uint8", "int16")
    ):
        return Spec(None, np.dtype(dtype))
    dtype = np.dtype(dtype or x.dtype)
    if scale is not None:
        return _spec(dtype, scale, zero_point)
    if operator.scale is Scale.SAME:
        return Spec(None, dtype, x.scale, x.zero_point)
    if operator.scale is Scale.OWN:
        raise QjaxError(f"{operator.name} needs the `scale` of its result")
    fixed_scale, fixed_zero_point = operator.scale[dtype.name]
    return Spec(None, dtype, np.asarray(fixed_scale, np.float32), np.asarray(fixed_zero_point, np.int32))


def apply(
    op: str,
    *operands: Any,
    scale: Array = None,
    zero_point: Array = 0,
    dtype: Any = None,
    results: int = 1,
    **attrs: Any,
) -> Any:
    """Any operator of docs/operators.md, with TensorFlow Lite's operands.

    ```python
    y = ops.apply("MUL", a, b, scale=0.1, zero_point=-5, activation="RELU")
    y = ops.apply("TRANSPOSE", y, (0, 2, 1, 3))
    ```

    `scale` and `zero_point` are the result's, and may be left out where the operator dictates them. Its
    type is the input's unless `dtype` is given. Shapes and axes are plain integers; a bias may be float.
    """
    operator = lookup(op)
    if unknown := sorted(attrs.keys() - operator.attrs.keys()):
        raise QjaxError(f"{op} has no attribute {unknown[0]}; it has {', '.join(operator.attrs) or 'none'}")
    x = _quantized(op, operands[operator.data] if operator.data < len(operands) else None)

    def operand(index: int, given: Any) -> QArray | None:
        if given is None or isinstance(given, QArray):
            return given
        if index == operator.bias and operator.weights:
            weights = _quantized(op, operands[operator.weights[0]])
            stored_as = np.dtype(np.int64) if x.dtype == np.int16 else None
            return quantize_bias(jnp.asarray(given, np.float32), x.scale * weights.scale, stored_as)
        given = given if isinstance(given, jax.core.Tracer) else np.asarray(given)
        if jnp.issubdtype(given.dtype, jnp.floating) and given.size:
            return _quantized(op, given)
        return QArray(given if given.dtype == bool else given.astype(np.int32))

    specs = [_result_spec(operator, x, scale, zero_point, dtype)] * results
    try:
        outputs = bind(operator, [operand(i, given) for i, given in enumerate(operands)], specs, attrs)
    except QjaxError as error:
        raise QjaxError(f"{op}: {error}") from None
    return outputs[0] if results == 1 else tuple(outputs)


def _fused(activation: str | None) -> str:
    return (activation or "none").upper()


def _weights(weights: Array | QArray, axis: int) -> QArray:
    if not isinstance(weights, QArray):
        return quantize_weights(weights, axis=axis)
    if np.size(weights.scale) > 1 and weights.axis != axis:
        raise QjaxError(
            f"the weights have their scales along axis {weights.axis}, and must have them along {axis}"
        )
    return weights


def conv_2d(
    x: QArray,
    weights: Array | QArray,
    bias: Array = None,
    *,
    scale: Array,
    zero_point: Array = 0,
    stride: Size = 1,
    dilation: Size = 1,
    padding: str = "SAME",
    activation: str | None = None,
) -> QArray:
    """NHWC by weights of shape (outputs, height, width, inputs). Float weights are quantized to int8."""
    attrs: dict[str, Any] = {
        "stride": _pair(stride),
        "dilation": _pair(dilation),
        "padding": padding,
        "activation": _fused(activation),
    }
    return apply("CONV_2D", x, _weights(weights, 0), bias, scale=scale, zero_point=zero_point, **attrs)


def depthwise_conv_2d(
    x: QArray,
    weights: Array | QArray,
    bias: Array = None,
    *,
    scale: Array,
    zero_point: Array = 0,
    stride: Size = 1,
    dilation: Size = 1,
    padding: str = "SAME",
    activation: str | None = None,
) -> QArray:
    """As `conv_2d`, with weights of shape (1, height, width, outputs)."""
    attrs: dict[str, Any] = {
        "stride": _pair(stride),
        "dilation": _pair(dilation),
        "padding": padding,
        "activation": _fused(activation),
    }
    return apply(
        "DEPTHWISE_CONV_2D", x, _weights(weights, 3), bias, scale=scale, zero_point=zero_point, **attrs
    )


def dense(
    x: QArray,
    weights: Array | QArray,
    bias: Array = None,
    *,
    scale: Array,
    zero_point: Array = 0,
    activation: str | None = None,
) -> QArray:
    """The last axis by weights of shape (outputs, inputs)."""
    attrs: dict[str, Any] = {"keep_num_dims": True, "activation": _fused(activation)}
    return apply(
        "FULLY_CONNECTED", x, _weights(weights, 0), bias, scale=scale, zero_point=zero_point, **attrs
    )


def fold_batch_norm(
    weights: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    gain: Array,
    offset: Array,
    *,
    axis: int = 0,
    epsilon: float = 1e-5,
) -> tuple[jax.Array, jax.Array]:
    """The float weights and bias of a layer and the BatchNorm after it. `axis` is that of the outputs."""
    moved = jnp.moveaxis(weights, axis, -1)
    arguments = (moved, 0.0 if bias is None else bias, mean, variance, gain, offset, epsilon)
    folded, new_bias = reproducible(_folded, *(jnp.asarray(x, np.float32) for x in arguments))
    return jnp.moveaxis(folded, -1, axis), new_bias


def _folded(
    weights: Array, bias: Array, mean: Array, variance: Array, gain: Array, offset: Array, epsilon: Array
) -> list[Array]:
    factor = gain / jnp.sqrt(variance + epsilon)
    return [weights * factor, (bias - mean) * factor + offset]


def add(
    a: QArray, b: QArray, *, scale: Array, zero_point: Array = 0, activation: str | None = None
) -> QArray:
    return apply("ADD", a, b, scale=scale, zero_point=zero_point, activation=_fused(activation))


def multiply(
    a: QArray, b: QArray, *, scale: Array, zero_point: Array = 0, activation: str | None = None
) -> QArray:
    return apply("MUL", a, b, scale=scale, zero_point=zero_point, activation=_fused(activation))


def relu(x: QArray) -> QArray:
    return apply("RELU", x, scale=_quantized("relu", x).scale, zero_point=x.zero_point)


def relu6(x: QArray) -> QArray:
    return apply("RELU6", x)


def max_pool_2d(x: QArray, window: Size, stride: Size | None = None, padding: str = "VALID") -> QArray:
    """The stride is the window unless given."""
    return apply("MAX_POOL_2D", x, window=_pair(window), stride=_pair(stride or window), padding=padding)


def average_pool_2d(x: QArray, window: Size, stride: Size | None = None, padding: str = "VALID") -> QArray:
    """As `max_pool_2d`. Padding is not counted."""
    return apply("AVERAGE_POOL_2D", x, window=_pair(window), stride=_pair(stride or window), padding=padding)


def mean(
    x: QArray, axis: Size, *, scale: Array = None, zero_point: Array = 0, keepdims: bool = False
) -> QArray:
    """In the input's format unless a scale is given."""
    if scale is None:
        scale, zero_point = _quantized("mean", x).scale, x.zero_point
    return apply("MEAN", x, np.atleast_1d(axis), scale=scale, zero_point=zero_point, keep_dims=keepdims)


def reshape(x: QArray, shape: Sequence[int]) -> QArray:
    return apply("RESHAPE", x, shape)


def sigmoid(x: QArray) -> QArray:
    return apply("LOGISTIC", x)


def tanh(x: QArray) -> QArray:
    return apply("TANH", x)


def softmax(x: QArray, beta: float = 1.0) -> QArray:
    """Over the last axis."""
    return apply("SOFTMAX", x, beta=beta)
