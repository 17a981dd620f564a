"""Which kernel computes which operator, and which tensors the kernels take."""

import math
from collections.abc import Sequence

import numpy as np

from ..core.operator import Family, Operator, Spec
from .steps import Kind

KINDS = {
    "CONV_2D": Kind.CONVOLUTION,
    "FULLY_CONNECTED": Kind.CONVOLUTION,
    "DEPTHWISE_CONV_2D": Kind.DEPTHWISE,
    "MAX_POOL_2D": Kind.MAX_POOL,
    "AVERAGE_POOL_2D": Kind.AVERAGE_POOL,
    "MEAN": Kind.MEAN,
    "ADD": Kind.ADD,
    "SUB": Kind.ADD,
    "MUL": Kind.MULTIPLY,
    "CONCATENATION": Kind.JOIN,
    "SOFTMAX": Kind.SOFTMAX,
    "PAD": Kind.PAD,
    "RESIZE_BILINEAR": Kind.RESIZE,
    "SUM": Kind.SUM,
    "TRANSPOSE": Kind.MOVE,
    "SLICE": Kind.MOVE,
    "STRIDED_SLICE": Kind.MOVE,
    "BATCH_MATMUL": Kind.MATMUL,
    "SQUARED_DIFFERENCE": Kind.SQUARED_DIFFERENCE,
    "MAXIMUM": Kind.MAXIMUM,
    "MINIMUM": Kind.MINIMUM,
}
"""A function of one element needs no row. For int16 or a broadcast, a plan may choose a more general kind."""

FUNCTIONS_OF_INT16 = {
    "QUANTIZE": Kind.REQUANTIZE,
    "RELU": Kind.REQUANTIZE,
    "GELU": Kind.INTERPOLATE,
    "EXP": Kind.INTERPOLATE,
    "LOG": Kind.INTERPOLATE,
    "LOGISTIC": Kind.LOGISTIC,
    "TANH": Kind.TANH,
    "RSQRT": Kind.INVERSE_ROOT,
}
"""Those that need less than a table of all 65536 results, which training would fill at every step."""

LARGEST_TENSOR = 2**28
"""Elements of one sample. The kernels count its bytes in 32 bits."""

DEEPEST_SUM = 2**16
"""Products in one sum of a batched product or an int16 layer. In XLA, twice as many can overflow."""


def kind_of(operator: Operator) -> Kind | None:
    """A function of one element is looked up in a table that the operator itself fills."""
    gives_floats = operator.kinds_of_result(0) == "f"
    return Kind.TABLE if operator.is_lookup and not gives_floats else KINDS.get(operator.name)


def subtracts(operator: Operator) -> bool:
    return operator.name == "SUB"


def slides(operator: Operator) -> bool:
    """Whether it moves a window over an image."""
    return operator.family in (Family.CONVOLUTION, Family.POOL)


def is_activation(spec: Spec | None) -> bool:
    """Whether the kernels take this tensor as data."""
    return spec is not None and is_quantized(spec, (np.int8, np.uint8, np.int16)) and spec.scale.size == 1


def is_quantized(spec: Spec, types: Sequence[type]) -> bool:
    """Whether it has a scale, one of these types, and a size that the kernels take."""
    if spec.scale is None or spec.dtype not in types:
        return False
    return spec.shape is None or 0 < math.prod(spec.shape) <= LARGEST_TENSOR
