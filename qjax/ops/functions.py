"""The operators as functions of `QArray`s. Scales may be traced, and then have gradients."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ..core.binding import bind
from ..core.operator import Operator, Scale, Spec
from ..core.qarray import QArray
from ..core.reproducible import reproducible
from ..errors import QjaxError
from ..fixedpoint.scales import namespace
from ..typing import Array
from .registry import lookup
from .signatures import QUANTIZED_TYPES

Size = int | Sequence[int]


def _spec(dtype: DTypeLike, scale: ArrayLike, zero_point: ArrayLike, axis: int = 0) -> Spec:
    dtype = np.dtype(dtype)
    if dtype.kind not in "iu" or dtype.itemsize > 4:
        raise QjaxError(f"the type is {dtype}, and must be int8, uint8, int16 or int32")
    if not isinstance(scale, jax.core.Tracer):
        known = np.asarray(scale)
        if not np.all(np.isfinite(known) & (known > 0)):
            raise QjaxError(f"the scale is {scale}, and must be positive and finite")
    info = np.iinfo(dtype.name)
    if not isinstance(zero_point, jax.core.Tracer):
        given = np.asarray(zero_point)
        if not np.all((given >= info.min) & (given <= info.max) & (given == np.round(given))):
            raise QjaxError(f"the zero point is {zero_point}, and must be a whole number that {dtype} holds")
    # A JAX array is an operand of the primitive, so a new scale does not compile anything.
    scales = jnp.asarray(scale, np.float32)
    # An integer zero point has no gradient, so it need not be an operand unless it is traced.
    zeros = zero_point if isinstance(zero_point, jax.Array) else np.asarray(zero_point, np.int32)
    return Spec(None, dtype, scales, namespace(zeros).broadcast_to(zeros, scales.shape), axis)


def _pair(size: Size) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)


def _quantized(name: str, x: object) -> QArray:
    if not isinstance(x, QArray) or x.scale is None:
        raise QjaxError(f"{name} takes a QArray, and got {type(x).__name__}: call `qjax.ops.quantize` first")
    return x


def quantize(
    x: ArrayLike | QArray, scale: ArrayLike, zero_point: ArrayLike = 0, dtype: DTypeLike = "int8"
) -> QArray:
    """`round(x / scale) + zero_point`, saturated.

    ```python
    x = ops.quantize(images, scale=1 / 255, zero_point=-128)
    ```

    Args:
        x: Floats, or a `QArray`, which is rescaled in integers.
        scale: The real size of one step. If it is traced, it has a gradient.
        zero_point: The integer that stands for zero.
        dtype: `"int8"`, `"uint8"`, `"int16"` or `"int32"`.
    """
    operand = x if isinstance(x, QArray) else QArray(jnp.asarray(x, np.float32))
    return bind(lookup("QUANTIZE"), [operand], [_spec(dtype, scale, zero_point)], {})[0]


def quantize_weights(weights: Array, bits: int = 8, axis: int = 0, scale: ArrayLike | None = None) -> QArray:
    """Symmetric weights, with a scale for each channel.

    ```python
    int4 = ops.quantize_weights(jnp.ones((8, 3, 3, 3)), bits=4)
    ```

    Args:
        weights: Floats.
        bits: From 2 to 8. The integers are stored as int8.
        axis: The axis of the output channels.
        scale: One for each channel, or one for all. By default, the smallest that clip nothing.
    """
    if bits not in range(2, 9):
        raise QjaxError(f"bits is {bits}, and must be from 2 to 8")
    weights = jnp.asarray(weights, np.float32)
    top, axis = 2 ** (bits - 1) - 1, axis % weights.ndim
    if scale is None:
        others = tuple(i for i in range(weights.ndim) if i != axis)
        peaks = jax.lax.stop_gradient(jnp.abs(weights).max(others))
        (scale,) = reproducible(_scale_of, peaks, jnp.float32(top))
    spec = _spec(np.int8, scale, 0, axis)
    return bind(lookup("QUANTIZE"), [QArray(weights)], [spec], {"levels": (-top, top)})[0]


def _scale_of(peak: Array, top: Array) -> list[Array]:
    return [jnp.maximum(peak / top, 1e-12)]


def quantize_bias(bias: Array, scale: ArrayLike, stored_as: np.dtype | None = None) -> QArray:
    """Its rounding is far below a step of the result, so the gradient passes as if there were none."""
    scale = jax.lax.stop_gradient(jnp.asarray(scale))
    spec = Spec(None, np.dtype(np.int32), scale, np.zeros(scale.shape, np.int32))
    integers = bind(lookup("QUANTIZE"), [QArray(jax.lax.stop_gradient(bias))], [spec], {})[0].values
    return QArray(integers, scale, spec.zero_point, bias, stored_as=stored_as)


def dequantize(x: QArray) -> jax.Array:
    """`(x.values - x.zero_point) * x.scale` as float32, with the straight-through gradient.

    ```python
    floats = ops.dequantize(x)
    ```

    Args:
        x: The quantized array. One without a scale stands for its own values.
    """
    if isinstance(x, QArray) and x.scale is None:
        return jnp.asarray(x.values, np.float32)
    operand = _quantized("dequantize", x)
    (result,) = bind(lookup("DEQUANTIZE"), [operand], [Spec(None, np.dtype(np.float32))], {})
    return jnp.asarray(result.values)


def _result_spec(
    operator: Operator, x: QArray, scale: ArrayLike | None, zero_point: ArrayLike, wanted: DTypeLike | None
) -> Spec:
    dtype = x.dtype if wanted is None else np.dtype(wanted)
    if wanted is not None and dtype.kind != "f" and dtype.name not in QUANTIZED_TYPES:
        return Spec(None, dtype)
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
    *operands: object,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike = 0,
    dtype: DTypeLike | None = None,
    results: int = 1,
    **attrs: object,
) -> Any:
    """Any operator of docs/operators.md. It returns a `QArray`, or a tuple of several.

    ```python
    y = ops.apply("MUL", x, x, scale=0.1, zero_point=-5, activation="RELU")
    y = ops.apply("TRANSPOSE", y, (0, 2, 1, 3))
    ```

    Args:
        op: TensorFlow Lite's name for it.
        *operands: In TensorFlow Lite's order. Shapes and axes are plain integers, and a bias may be float.
        scale, zero_point: Those of the result. Leave them out where the operator dictates them.
        dtype: The result's type, by default the input's.
        results: How many it gives, as SPLIT gives several.
        **attrs: Its options, which docs/operators.md lists.
    """
    operator = lookup(op)
    if unknown := sorted(attrs.keys() - operator.attrs.keys()):
        raise QjaxError(f"{op} has no attribute {unknown[0]}; it has {', '.join(operator.attrs) or 'none'}")
    x = _quantized(op, operands[operator.data] if operator.data < len(operands) else None)

    def operand(index: int, given: object) -> QArray | None:
        if given is None or isinstance(given, QArray):
            return given
        if index == operator.bias and operator.weights:
            weights = _quantized(op, operands[operator.weights[0]])
            stored_as = np.dtype(np.int64) if x.dtype == np.int16 else None
            return quantize_bias(jnp.asarray(given, np.float32), x.scale * weights.scale, stored_as)
        values = given if isinstance(given, jax.core.Tracer) else np.asarray(given)
        if jnp.issubdtype(values.dtype, jnp.floating) and values.size:
            return _quantized(op, values)
        return QArray(values if values.dtype == bool else values.astype(np.int32))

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


def _window(stride: Size, dilation: Size, padding: str, activation: str | None) -> dict[str, Any]:
    steps = {"stride": _pair(stride), "dilation": _pair(dilation)}
    return {**steps, "padding": padding, "activation": _fused(activation)}


def conv_2d(
    x: QArray,
    weights: Array | QArray,
    bias: Array | QArray | None = None,
    *,
    scale: ArrayLike,
    zero_point: ArrayLike = 0,
    stride: Size = 1,
    dilation: Size = 1,
    padding: str = "SAME",
    activation: str | None = None,
) -> QArray:
    """A convolution.

    ```python
    y = ops.conv_2d(x, jnp.ones((8, 3, 3, 3)), scale=0.1, stride=2, activation="relu")
    ```

    Args:
        x: Images of shape (batch, height, width, channels).
        weights: Of shape (outputs, height, width, inputs). Floats are quantized to int8.
        bias: One float for each output channel, or None.
        scale, zero_point: Those of the result.
        stride, dilation: One number, or one each for height and width.
        padding: `"SAME"` or `"VALID"`.
        activation: `"relu"`, `"relu6"`, `"relu_n1_to_1"` or None.
    """
    window = _window(stride, dilation, padding, activation)
    return apply("CONV_2D", x, _weights(weights, 0), bias, scale=scale, zero_point=zero_point, **window)


def depthwise_conv_2d(
    x: QArray,
    weights: Array | QArray,
    bias: Array | QArray | None = None,
    *,
    scale: ArrayLike,
    zero_point: ArrayLike = 0,
    stride: Size = 1,
    dilation: Size = 1,
    padding: str = "SAME",
    activation: str | None = None,
) -> QArray:
    """A convolution of each channel by itself.

    ```python
    y = ops.depthwise_conv_2d(x, jnp.ones((1, 3, 3, 3)), scale=0.1)
    ```

    Args:
        x: Images of shape (batch, height, width, channels).
        weights: Of shape (1, height, width, outputs). Floats are quantized to int8.
        bias: One float for each output channel, or None.
        scale, zero_point: Those of the result.
        stride, dilation: One number, or one each for height and width.
        padding: `"SAME"` or `"VALID"`.
        activation: `"relu"`, `"relu6"`, `"relu_n1_to_1"` or None.
    """
    window = _window(stride, dilation, padding, activation)
    return apply(
        "DEPTHWISE_CONV_2D", x, _weights(weights, 3), bias, scale=scale, zero_point=zero_point, **window
    )


def dense(
    x: QArray,
    weights: Array | QArray,
    bias: Array | QArray | None = None,
    *,
    scale: ArrayLike,
    zero_point: ArrayLike = 0,
    activation: str | None = None,
) -> QArray:
    """A fully connected layer.

    ```python
    y = ops.dense(x, jnp.ones((10, 3)), jnp.zeros(10), scale=0.1)
    ```

    Args:
        x: The input. Its last axis is multiplied.
        weights: Of shape (outputs, inputs). Floats are quantized to int8.
        bias: One float for each output channel, or None.
        scale, zero_point: Those of the result.
        activation: `"relu"`, `"relu6"`, `"relu_n1_to_1"` or None.
    """
    attrs: dict[str, Any] = {"keep_num_dims": True, "activation": _fused(activation)}
    return apply(
        "FULLY_CONNECTED", x, _weights(weights, 0), bias, scale=scale, zero_point=zero_point, **attrs
    )


def fold_batch_norm(
    weights: Array,
    bias: Array | None,
    mean: Array,
    variance: Array,
    gain: Array,
    offset: Array,
    *,
    axis: int = 0,
    epsilon: float = 1e-5,
) -> tuple[jax.Array, jax.Array]:
    """The float weights and bias of one layer that equals a layer and the BatchNorm after it.

    ```python
    zeros, ones = jnp.zeros(10), jnp.ones(10)
    weights, bias = ops.fold_batch_norm(jnp.ones((10, 3)), None, zeros, ones, ones, zeros)
    ```

    Args:
        weights, bias: The layer's. The bias may be None.
        mean, variance: The BatchNorm's statistics, for each output channel.
        gain, offset: What it multiplies by and adds afterwards.
        axis: The weights' axis of output channels.
        epsilon: What it adds to the variance.
    """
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
    a: QArray, b: QArray, *, scale: ArrayLike, zero_point: ArrayLike = 0, activation: str | None = None
) -> QArray:
    """`a + b`.

    ```python
    y = ops.add(x, x, scale=2 / 255, zero_point=-128)
    ```

    Args:
        a, b: Arrays of one type, whose shapes broadcast.
        scale, zero_point: Those of the result.
        activation: `"relu"`, `"relu6"`, `"relu_n1_to_1"` or None.
    """
    return apply("ADD", a, b, scale=scale, zero_point=zero_point, activation=_fused(activation))


def multiply(
    a: QArray, b: QArray, *, scale: ArrayLike, zero_point: ArrayLike = 0, activation: str | None = None
) -> QArray:
    """`a * b`, element by element.

    ```python
    y = ops.multiply(x, x, scale=1 / 255, zero_point=-128)
    ```

    Args:
        a, b: Arrays of one type, whose shapes broadcast.
        scale, zero_point: Those of the result.
        activation: `"relu"`, `"relu6"`, `"relu_n1_to_1"` or None.
    """
    return apply("MUL", a, b, scale=scale, zero_point=zero_point, activation=_fused(activation))


def relu(x: QArray) -> QArray:
    """`max(x, 0)`.

    ```python
    y = ops.relu(x)
    ```

    Args:
        x: The input. The result has its format.
    """
    return apply("RELU", x, scale=_quantized("relu", x).scale, zero_point=x.zero_point)


def relu6(x: QArray) -> QArray:
    """`x`, clamped to the range from 0 to 6.

    ```python
    y = ops.relu6(x)
    ```

    Args:
        x: The input. The result has its format.
    """
    return apply("RELU6", x)


def max_pool_2d(x: QArray, window: Size, stride: Size | None = None, padding: str = "VALID") -> QArray:
    """The largest value in each window, in the input's format.

    ```python
    y = ops.max_pool_2d(x, 2)
    ```

    Args:
        x: Images of shape (batch, height, width, channels).
        window: One number, or one each for height and width.
        stride: Likewise. By default it is the window.
        padding: `"SAME"` or `"VALID"`.
    """
    return apply("MAX_POOL_2D", x, window=_pair(window), stride=_pair(stride or window), padding=padding)


def average_pool_2d(x: QArray, window: Size, stride: Size | None = None, padding: str = "VALID") -> QArray:
    """The mean of each window, in the input's format. Padding is not counted.

    ```python
    y = ops.average_pool_2d(x, 3, stride=1, padding="SAME")
    ```

    Args:
        x: Images of shape (batch, height, width, channels).
        window: One number, or one each for height and width.
        stride: Likewise. By default it is the window.
        padding: `"SAME"` or `"VALID"`.
    """
    return apply("AVERAGE_POOL_2D", x, window=_pair(window), stride=_pair(stride or window), padding=padding)


def mean(
    x: QArray,
    axis: Size,
    *,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike = 0,
    keepdims: bool = False,
) -> QArray:
    """The mean over some axes.

    ```python
    y = ops.mean(x, (1, 2))
    ```

    Args:
        x: The input.
        axis: One axis or several.
        scale, zero_point: Those of the result. Without a scale, they are the input's.
        keepdims: Whether those axes stay, with size 1.
    """
    if scale is None:
        scale, zero_point = _quantized("mean", x).scale, x.zero_point
    return apply("MEAN", x, np.atleast_1d(axis), scale=scale, zero_point=zero_point, keep_dims=keepdims)


def reshape(x: QArray, shape: Sequence[int]) -> QArray:
    """The same elements in another shape.

    ```python
    y = ops.reshape(x, (-1, 3))
    ```

    Args:
        x: The input.
        shape: The new sizes. One may be -1.
    """
    return apply("RESHAPE", x, shape)


def sigmoid(x: QArray) -> QArray:
    """The logistic function.

    ```python
    y = ops.sigmoid(x)
    ```

    Args:
        x: The input. The result has its type, and a fixed range from 0 to 1.
    """
    return apply("LOGISTIC", x)


def tanh(x: QArray) -> QArray:
    """The hyperbolic tangent.

    ```python
    y = ops.tanh(x)
    ```

    Args:
        x: The input. The result has its type, and a fixed range from -1 to 1.
    """
    return apply("TANH", x)


def softmax(x: QArray, beta: float = 1.0) -> QArray:
    """The softmax over the last axis.

    ```python
    y = ops.softmax(x)
    ```

    Args:
        x: The logits. The result has their type, and a fixed range from 0 to 1.
        beta: The factor on the logits.
    """
    return apply("SOFTMAX", x, beta=beta)
