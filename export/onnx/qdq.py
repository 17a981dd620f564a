"""The QDQ form: float operators between DequantizeLinear and QuantizeLinear. Its integers are not exact."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from qjax.core.operator import ACTIVATIONS, Call, Family, Spec
from qjax.ops.reductions import resolve_axes
from qjax.ops.registry import OPERATORS, lookup, names_in
from qjax.ops.windows import Window
from qjax.targets.rules.rule import names

from ..lowering.builder import Inexpressible, Operand, Results, Value, transposed_crop
from ..lowering.equations import replay
from ..lowering.nodes import Rule, from_definition
from . import exact
from .arrays import CHANNELS_FIRST, Array
from .builder import OnnxBuilder

FLOAT = np.dtype(np.float32)
_SMALL = (np.int8, np.uint8, np.int16)
_ON_IMAGES = (Family.CONVOLUTION, Family.POOL, Family.RESIZE)
_ON_STORED_VALUES = names("CAST ZEROS_LIKE SCATTER_ND SVDF UNIDIRECTIONAL_SEQUENCE_LSTM CIRCULAR_BUFFER")
"""These have no float meaning that a scale on each side would capture, and stay in integers."""


def _format(builder: OnnxBuilder, spec: Spec, dtype: np.dtype, owner: str = "") -> list[str]:
    return [builder.constant(spec.scale), builder.constant(spec.zero_point, dtype, owner)]


def _weights(builder: OnnxBuilder, x: Operand, spec: Spec, order: tuple[int, ...]) -> str:
    """A constant with its axes in `order`, as floats."""
    if isinstance(x, Value):
        raise Inexpressible("its weights or its bias are computed; save the exact form")
    x = x.transpose(order)
    if spec.scale is None:
        return builder.constant(x)
    if x.dtype == np.int64:
        # ONNX has no int64 bias. One beyond int32 is stored as floats.
        if np.abs(x).max() >= 2**31:
            return builder.constant(x * spec.scale, FLOAT)
        x = x.astype(np.int32)
    axis = {"axis": order.index(spec.axis)} if spec.scale.ndim else {}
    # ONNX Runtime rewrites the zero point of weights in place, and fails if others share it.
    stored = builder.constant(x)
    return builder.node("DequantizeLinear", stored, *_format(builder, spec, x.dtype, stored), **axis)


def _bias(builder: OnnxBuilder, call: Call, op: str, bias: Operand | None) -> list[str]:
    operator = lookup(op)
    if bias is None or operator.bias is None:
        return []
    spec = call.inputs[operator.bias]
    if bias.dtype.kind != "f":
        scale = call.inputs[operator.data].scale * call.inputs[1].scale
        spec = Spec(spec.shape, spec.dtype, scale, np.zeros(np.shape(scale), np.int32))
    return [_weights(builder, bias if isinstance(bias, Value) else bias.ravel(), spec, (0,))]


def _dequantized(builder: OnnxBuilder, x: Operand, spec: Spec) -> Operand:
    if x is None or spec.scale is None or x.dtype.kind == "f":
        return x
    if not isinstance(x, Value):
        with_batch = dataclasses.replace(spec, axis=spec.axis + 1)
        name = _weights(builder, x[None], with_batch, tuple(range(x.ndim + 1)))
        return Array(name, x.shape, FLOAT, x.shape, batched=False)
    if spec.scale.ndim:
        raise Inexpressible("a computed operand has a scale for each channel; save the exact form")
    name = builder.node("DequantizeLinear", x.name, *_format(builder, spec, x.dtype))
    return dataclasses.replace(x, name=name, dtype=FLOAT)


def _quantized(builder: OnnxBuilder, x: Operand, spec: Spec) -> Operand:
    if spec.scale is None or spec.dtype.kind == "f" or x.dtype.kind != "f":
        return builder.cast(x, spec.dtype)
    if not isinstance(x, Value):
        return np.asarray(spec.quantize(x), spec.dtype)
    name = builder.node("QuantizeLinear", x.name, *_format(builder, spec, spec.dtype))
    return dataclasses.replace(x, name=name, dtype=spec.dtype)


def _clipped(builder: OnnxBuilder, x: Operand, activation: str) -> Operand:
    low, high = ACTIVATIONS.get(activation, (0.0, 1.0))
    if np.isinf(high):
        return x if np.isinf(low) else builder.each("Relu", x)
    return builder.each("Clip", x, np.asarray(low, FLOAT), np.asarray(high, FLOAT))


def _convolution(
    builder: OnnxBuilder, op: str, call: Call, x: Array, weights: Operand, bias: Operand | None = None
) -> Results:
    order = (3, 0, 1, 2) if op == "DEPTHWISE_CONV_2D" else (0, 3, 1, 2)
    window = Window.of(call, call.input, call.inputs[1].shape[1:3])
    name = builder.node(
        "Conv",
        builder.images(x),
        _weights(builder, weights, call.inputs[1], order),
        *_bias(builder, call, op, bias),
        dilations=list(window.dilation),
        group=x.shape[3] // weights.shape[order[1]],
        kernel_shape=list(window.size),
        pads=np.transpose(window.padding).ravel().tolist(),
        strides=list(window.stride),
    )
    return builder.from_images(name, call.output.shape, FLOAT, x)


def _transposed(
    builder: OnnxBuilder,
    op: str,
    call: Call,
    shape: np.ndarray,
    weights: Operand,
    x: Array,
    bias: Operand | None = None,
) -> Results:
    size, stride = weights.shape[1:3], call["stride"]
    before, after = transposed_crop(call, x.shape[1:3], size)
    name = builder.node(
        "ConvTranspose",
        builder.images(x),
        _weights(builder, weights, call.inputs[1], (3, 0, 1, 2)),
        *_bias(builder, call, op, bias),
        kernel_shape=list(size),
        output_padding=np.maximum(-after, 0).tolist(),
        pads=[*before.tolist(), *np.maximum(after, 0).tolist()],
        strides=list(stride),
    )
    return builder.from_images(name, call.output.shape, FLOAT, x)


def _dense(
    builder: OnnxBuilder, op: str, call: Call, x: Array, weights: Operand, bias: Operand | None = None
) -> Results:
    filters = _weights(builder, weights, call.inputs[1], (0, 1))
    name = builder.node("Gemm", x.name, filters, *_bias(builder, call, op, bias), transB=1)
    return dataclasses.replace(x, name=name, shape=(x.shape[0], weights.shape[0]), stored=(weights.shape[0],))


def _softmax(builder: OnnxBuilder, op: str, call: Call, x: Array) -> Results:
    if call.attrs.get("beta", 1) != 1:
        x = builder.each("Mul", x, np.asarray(call["beta"], FLOAT))
    axes = builder.layout(x, keeping=[x.ndim - 1])
    name = "Softmax" if op == "SOFTMAX" else "LogSoftmax"
    name = builder.node(name, builder.read(x, axes), axis=1 + axes.index(x.ndim - 1))
    return builder.result(name, x.shape, FLOAT, axes, x)


def _mean(builder: OnnxBuilder, op: str, call: Call, x: Array, axes: np.ndarray) -> Results:
    over = resolve_axes(axes, x.ndim)
    return builder.reduce("mean", x, over) if over else x


def _resize(builder: OnnxBuilder, op: str, call: Call, x: Array, size: np.ndarray) -> Results:
    linear, corners, centred = op == "RESIZE_BILINEAR", call["align_corners"], call["half_pixel_centers"]
    if corners and centred:
        return _real(builder, op, call, x, size)
    images, factors = builder.images(x), size.ravel() / x.shape[1:3]
    target = [builder.constant([1, 1, *factors], FLOAT)]
    if np.any(factors % 1):
        sizes = builder.node("Concat", builder.first_sizes(images, 2), builder.ints(size.ravel()), axis=0)
        target = ["", sizes]
    coordinates = "half_pixel" if centred else "asymmetric"
    name = builder.node(
        "Resize",
        images,
        "",
        *target,
        coordinate_transformation_mode="align_corners" if corners else coordinates,
        mode="linear" if linear else "nearest",
        nearest_mode="round_prefer_ceil" if corners or centred else "floor",
    )
    return builder.from_images(name, call.output.shape, FLOAT, x)


def _each(name: str, builder: OnnxBuilder, op: str, call: Call, *operands: Operand) -> Results:
    attributes: dict[str, float | str] = {}
    if op == "LEAKY_RELU":
        attributes["alpha"] = float(call["alpha"])
    if op == "GELU":
        attributes["approximate"] = "tanh" if call["approximate"] else "none"
    return builder.each(name, *operands, dtype=None, **attributes)


def _real(builder: OnnxBuilder, op: str, call: Call, *operands: Operand) -> Results:
    return replay(builder, functools.partial(lookup(op).real, call), *operands)


_ELEMENTWISE = {
    **{"LOGISTIC": "Sigmoid", "HARD_SWISH": "HardSwish", "LEAKY_RELU": "LeakyRelu", "PRELU": "PRelu"},
    **{"GELU": "Gelu", "ELU": "Elu"},
}
FLOAT_RULES: dict[str, Rule] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _convolution),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), exact.pool),
    **dict.fromkeys(("SOFTMAX", "LOG_SOFTMAX"), _softmax),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _resize),
    **dict.fromkeys(names_in(Family.CLAMP), lambda builder, op, call, x: _clipped(builder, x, op)),
    **{op: functools.partial(_each, name) for op, name in _ELEMENTWISE.items()},
    "TRANSPOSE_CONV": _transposed,
    "FULLY_CONNECTED": _dense,
    "MEAN": _mean,
}


def _arranged(builder: OnnxBuilder, op: str, operands: Sequence[Operand]) -> list[Operand]:
    """The operands in the layout that their operator takes, so that DequantizeLinear feeds it directly."""
    x = operands[lookup(op).data]
    if op == "FULLY_CONNECTED":
        x = builder.reshape(x, (x.size // operands[1].shape[1], operands[1].shape[1]))
        return [builder.result(builder.rows(x), x.shape, x.dtype, (1,), x), *operands[1:]]
    alike = [y for y in operands if y is x or (isinstance(y, Array) and y.ndim == x.ndim)]
    axes = builder.layout(*alike)
    if op in FLOAT_RULES and lookup(op).family in _ON_IMAGES and x.shape[0] == 1:
        axes = CHANNELS_FIRST
    moved = {id(y): builder.result(builder.read(y, axes), y.shape, y.dtype, axes, y) for y in alike}
    return [moved.get(id(y), y) if isinstance(y, Array) else y for y in operands]


def _between_conversions(builder: OnnxBuilder, op: str, call: Call, *operands: Operand) -> Results:
    operator = lookup(op)
    specs = [spec for i, spec in enumerate((*call.inputs, *call.outputs)) if spec and i != operator.bias]
    scaled = [spec for spec in specs if spec.scale is not None and spec.dtype.kind != "f"]
    fits = all(spec.dtype in _SMALL for spec in scaled) and all(np.size(s.scale) == 1 for s in call.outputs)
    # A reshape that changes the zero point adds a constant, which a float reshape would leave out.
    shifts = operator.family is Family.RESHAPE and len({int(np.sum(s.zero_point)) for s in scaled}) > 1
    if (
        op in _ON_STORED_VALUES
        or shifts
        or not fits
        or not (scaled or call.inputs[operator.data].dtype == FLOAT)
    ):
        return exact.RULES.get(op, from_definition)(builder, op, call, *operands)
    reals = _arranged(builder, op, operands)
    for index, spec in enumerate(call.inputs):
        if index == operator.data or not (operator.weights and op in FLOAT_RULES):
            reals[index] = _dequantized(builder, reals[index], spec)
    results = FLOAT_RULES.get(op, _real)(builder, op, call, *reals)
    outputs = []
    for y, spec in zip(results if isinstance(results, list) else [results], call.outputs, strict=True):
        y = _quantized(builder, _clipped(builder, y, call.attrs.get("activation", "NONE")), spec)
        if op == "FULLY_CONNECTED" and isinstance(y, Value) and y.shape[0] > 1:
            name = builder.node("Reshape", y.name, builder.ints((-1, *y.shape)))
            y = builder.result(name, y.shape, y.dtype, (0, 1), y)
        outputs.append(builder.reshape(y, spec.shape))
    return outputs


RULES: dict[str, Rule] = dict.fromkeys(OPERATORS, _between_conversions)
