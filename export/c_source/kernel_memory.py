"""What each of TFLM's kernels takes from the arena, beyond its tensors."""

import dataclasses
import enum
import math
from collections.abc import Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.targets.rules.rule import names
from qjax.targets.runtimes.cmsis_nn import runs_reversed

from ..tflite.types import DTYPES

ALIGNMENT = 16
_RECORD, _SMALL_RECORD = 224, 112
"""Bounds on an operator's node, options and fixed record, as measured with TFLM's recording allocator."""
_WITH_A_SMALL_RECORD = names(
    """ABS ARG_MAX ARG_MIN ASSIGN_VARIABLE CAST DEQUANTIZE EXPAND_DIMS HARD_SWISH LEAKY_RELU LOGISTIC MAXIMUM
    MINIMUM PACK QUANTIZE READ_VARIABLE RELU RELU6 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT SLICE
    SPLIT SPLIT_V SQUEEZE TANH TRANSPOSE UNPACK VAR_HANDLE"""
)
_CHANNEL_WISE = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
_TABLE = 2 * 513
_HELIUM_CHANNEL_BLOCK = 124


class Kernels(enum.Enum):
    """A build of TFLM. CMSIS-NN for a core with neither extension needs no more than with DSP."""

    REFERENCE = enum.auto()
    DSP = enum.auto()
    HELIUM = enum.auto()


@dataclasses.dataclass(frozen=True)
class Step:
    """An operator of an unpacked flatbuffer, with its tensors."""

    op: str
    inputs: Sequence[schema.TensorT]
    outputs: Sequence[schema.TensorT]
    options: schema.Conv2DOptionsT | schema.DepthwiseConv2DOptionsT | schema.TransposeConvOptionsT
    """Only those of convolutions are read."""

    @property
    def dtype(self) -> str:
        return str(DTYPES.get(self.outputs[0].type)) if self.outputs else ""

    @property
    def channels(self) -> int:
        return [1, *ints(self.outputs[0].shape)][-1]

    @property
    def is_per_channel(self) -> bool:
        quantization = self.inputs[1].quantization
        return quantization is not None and np.size(quantization.scale) > 1


def aligned(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit


def ints(vector: Sequence[int] | None) -> list[int]:
    return [] if vector is None else [int(value) for value in vector]


def _count(tensor: schema.TensorT) -> int:
    return math.prod(ints(tensor.shape))


def tensor_bytes(tensor: schema.TensorT) -> int:
    return aligned(_count(tensor) * (DTYPES.get(tensor.type, np.dtype(np.int32)).itemsize or 4))


def scratch(step: Step, kernels: Kernels) -> list[int]:
    """The buffers that a kernel asks for while it runs."""
    if kernels is not Kernels.REFERENCE and step.dtype in ("int8", "int16") and step.op in _CMSIS_SCRATCH:
        return [size for size in _CMSIS_SCRATCH[step.op](step, kernels is Kernels.HELIUM) if size]
    op, inputs, outputs = step.op, step.inputs, step.outputs
    if op == "TRANSPOSE_CONV":
        return [_count(outputs[0]) * (8 if step.dtype == "int16" else 4)]
    if op in ("MEAN", "SUM"):
        return [4 * _count(outputs[0]), 32, 32]
    if op in ("REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL", "MIRROR_PAD"):
        return [32, 32]
    if op == "SVDF":
        return [4 * inputs[0].shape[0] * inputs[1].shape[0], 4 * _count(outputs[0])]
    if op == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        return [tensor_bytes(inputs[19])] * 4
    if op == "TFLite_Detection_PostProcess":
        boxes, detections = inputs[0].shape[1], _count(outputs[1])
        return [4 * _count(inputs[1]), 16 * boxes, *[4 * (boxes + detections)] * 9]
    if op in ("ethos-u", "ADD_N"):
        return [8 * (len(inputs) + len(outputs))] * 2
    if op in _CHANNEL_WISE and inputs[1].type == schema.TensorType.INT4:
        return [_count(inputs[1])]
    return []


def kept(step: Step, kernels: Kernels) -> int:
    """What a kernel keeps for the interpreter's life."""
    record = _SMALL_RECORD if step.op in _WITH_A_SMALL_RECORD else _RECORD
    return record + _kept_by_all(step) + (0 if kernels is Kernels.REFERENCE else _weight_sums(step, kernels))


def _kept_by_all(step: Step) -> int:
    op, inputs = step.op, step.inputs
    if op == "FULLY_CONNECTED" and not step.is_per_channel:
        return 0
    if op in _CHANNEL_WISE:
        return 2 * aligned(4 * step.channels)  # a multiplier and a shift for each channel
    if op == "SOFTMAX" and step.dtype == "int16":
        return 2 * aligned(_TABLE)
    if op == "BATCH_MATMUL":
        return tensor_bytes(inputs[0]) + tensor_bytes(inputs[1]) + 256
    if op == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        return 1024
    if op == "ASSIGN_VARIABLE":
        return tensor_bytes(inputs[1])
    return 256 if op == "ELU" else 0  # its table


def _weight_sums(step: Step, kernels: Kernels) -> int:
    """CMSIS-NN sums each row of some weights once, in advance."""
    if step.op == "UNIDIRECTIONAL_SEQUENCE_LSTM" and step.dtype in ("int8", "int16"):
        return 8 * aligned(step.channels * (8 if step.dtype == "int16" else 4))
    has_sums = step.op == "SVDF" or (step.op == "FULLY_CONNECTED" and not _is_pointwise(step))
    if has_sums and kernels is Kernels.HELIUM and step.dtype == "int8":
        return aligned(4 * int(step.inputs[1].shape[0]))
    return 0


def _is_pointwise(dense: Step) -> bool:
    """CMSIS-NN runs such a dense layer as a 1x1 convolution."""
    return len(ints(dense.outputs[0].shape)) > 2 and dense.inputs[1].shape[-1] % 4 == 0


def _patches(length: int, dtype: str, helium: bool) -> int:
    """A convolution copies a few input patches of `length` values: four with Helium, else two as int16."""
    if dtype == "int16":
        return 8 * aligned(length, 8) if helium else 4 * length
    return 4 * aligned(length, 16 if helium else 4)


def _convolution(step: Step, helium: bool) -> list[int]:
    _, height, width, depth = ints(step.inputs[1].shape)
    channels = int(step.inputs[0].shape[-1])
    dilated = (step.options.dilationHFactor, step.options.dilationWFactor) != (1, 1)
    if step.dtype == "int8" and (height, width, depth) == (1, 1, channels) and not dilated:
        return [0 if helium else 4 * channels]  # Only Arm Compiler's build asks for it.
    return [_patches(height * width * channels, step.dtype, helium)]


def _depthwise(step: Step, helium: bool) -> list[int]:
    _, height, width, filters = ints(step.inputs[1].shape)
    channels, window = int(step.inputs[0].shape[-1]), height * width
    if step.dtype == "int8" and helium and channels == 1 < filters:
        return [_patches(window, "int8", helium) + window * filters]
    if filters != channels or (step.options.dilationHFactor, step.options.dilationWFactor) != (1, 1):
        return []
    if step.dtype == "int16":
        return [8 * channels * window + 8 if helium else 2 * channels * window] if window < 512 else []
    if helium:
        return [4 * _HELIUM_CHANNEL_BLOCK * window]
    packed = step.inputs[1].type == schema.TensorType.INT4
    return [] if (height, width) == (3, 3) and not packed else [2 * channels * window]


def _transposed(step: Step, helium: bool) -> list[int]:
    if step.dtype == "int16":
        return [8 * _count(step.outputs[0])]
    filters, height, width, channels = ints(step.inputs[1].shape)
    down, across = step.options.strideH, step.options.strideW
    if runs_reversed((down, across), channels):
        return [_patches(height * width * channels, "int8", helium), _count(step.inputs[1])]
    row = (int(step.inputs[2].shape[2]) - 1) * across + max(width, down, across)
    return [4 * row * filters * max(height, down)]


def _dense(step: Step, helium: bool) -> list[int]:
    if step.dtype != "int8" or not _is_pointwise(step):
        return []
    depth = int(step.inputs[1].shape[-1])
    return [0 if step.is_per_channel else 8 * step.channels, 0 if helium else 4 * depth]


_CMSIS_SCRATCH = {
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _depthwise,
    "TRANSPOSE_CONV": _transposed,
    "FULLY_CONNECTED": _dense,
    "AVERAGE_POOL_2D": lambda step, helium: [0 if helium else 4 * step.channels],
    "BATCH_MATMUL": lambda step, helium: [4 * step.channels if helium else 0],
}
