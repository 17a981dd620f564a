"""That no computing operator is missing or untested, and that misuse is refused."""

import pytest

from qjax import QjaxError
from qjax.graph import Tensor
from qjax.ops.registry import OPERATORS
from support.arithmetic import GENERATORS
from support.graphs import indices, single_operator
from support.references import USES

COMPUTING_IN_TFLM = """
ABS ADD ADD_N AVERAGE_POOL_2D BATCH_MATMUL CEIL CONV_2D COS CUMSUM DEPTHWISE_CONV_2D DEQUANTIZE DIV ELU EQUAL
EXP FLOOR FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GREATER GREATER_EQUAL HARD_SWISH L2_NORMALIZATION L2_POOL_2D
LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN
MINIMUM MUL NEG NOT_EQUAL PRELU QUANTIZE REDUCE_ALL REDUCE_MAX REDUCE_MIN RELU RELU6 RESIZE_BILINEAR ROUND
RSQRT SIN SOFTMAX SQRT SQUARE SQUARED_DIFFERENCE SUB SUM TANH TRANSPOSE_CONV
"""
COMPUTING_IN_VELA_ALONE = "GELU REDUCE_ANY RELU_0_TO_1 RELU_N1_TO_1"


def test_every_computing_operator_is_defined_and_has_random_cases():
    tested = {op for op, _ in USES}
    assert {*COMPUTING_IN_TFLM.split(), *COMPUTING_IN_VELA_ALONE.split()} <= tested
    assert tested == set(GENERATORS) <= set(OPERATORS)


INT8, INT16, UINT8, FLOAT = ("int8", 0.1, 0), ("int16", 0.1, 0), ("uint8", 0.1, 0), ("float32",)


def x(format_, *shape):
    return Tensor("x", shape or (1, 4, 4, 2), *format_)


@pytest.mark.parametrize(
    ("op", "operands", "result", "attrs", "message"),
    [
        ("HARD_SWISH", [x(INT16)], INT16, {}, r"HARD_SWISH from int16 to int16: .*\(int8; uint8; float32\)"),
        ("NEG", [x(INT8)], INT8, {}, "NEG from int8 to int8"),
        ("ADD", [x(INT8), x(UINT8)], INT8, {}, "from int8 and uint8 to int8"),
        ("MAXIMUM", [x(INT8), x(INT8)], INT16, {}, "to int16"),
        ("FULLY_CONNECTED", [x(FLOAT), x(INT8, 3, 2)], FLOAT, {}, "from float32 and int8 to float32"),
        ("TANH", [x(("int8",))], ("int8",), {}, "operand 0 of TANH is int8, and must have a scale"),
        (
            "MUL",
            [x(INT8), x(("int8", [0.1, 0.2], 0), 2)],
            INT8,
            {},
            "operand 1 of MUL has a scale per channel",
        ),
        ("SUB", [x(INT8), x(INT8, 3)], INT8, {}, "do not broadcast"),
        ("SOFTMAX", [x(INT8)], INT8, {}, "scale 0.1 and zero point 0, and must have 1/256 and -128"),
        ("LOG_SOFTMAX", [x(INT8)], INT8, {}, "must have 1/16 and 127"),
        ("QUANTIZE", [x(FLOAT)], ("int8", None), {}, "the integer must have a scale"),
        ("QUANTIZE", [x(("int8",))], INT8, {}, "must each have one scale"),
        ("DEQUANTIZE", [x(INT8)], INT8, {}, "must be a float"),
        ("DEQUANTIZE", [x(("int8",))], FLOAT, {}, "must have a scale"),
        ("ADD_N", [x(INT8), x(("int8", 0.2, 0))], INT8, {}, "one scale and zero point"),
        ("SUM", [x(INT8), indices([4])], INT8, {}, "the input has only 4"),
        ("CUMSUM", [x(FLOAT), indices([1, 2])], FLOAT, {}, "must be one axis"),
        ("BATCH_MATMUL", [x(INT8), x(INT8)], INT8, {}, "do not multiply"),
        ("RESIZE_BILINEAR", [x(INT8), indices([0, 8])], INT8, {}, "two positive numbers"),
        (
            "RESIZE_BILINEAR",
            [x(INT8), indices([8, 8])],
            INT8,
            {"align_corners": True, "half_pixel_centers": True},
            "only one may be",
        ),
        (
            "TRANSPOSE_CONV",
            [indices([1, 8, 8, 5]), x(INT8, 3, 2, 2, 2), x(INT8)],
            INT8,
            {},
            "do not lead from",
        ),
    ],
)
def test_misuse_is_refused(op, operands, result, attrs, message):
    with pytest.raises(QjaxError, match=message):
        single_operator(op, operands, result, **attrs)
