"""Which runtime defines each computing operator in each type."""

from qjax.ops.registry import OPERATORS

from .arithmetic import COMPARISONS

SIGNATURES = {name: operator.signatures for name, operator in OPERATORS.items() if operator.signatures}
CONVERSIONS = {
    "DEQUANTIZE": ("int8>float32", "uint8>float32", "int16>float32"),
    "QUANTIZE": (
        *("float32>int8", "float32>uint8", "float32>int16", "int8", "int8>uint8", "int8>int16", "int8>int32"),
        *(
            "uint8",
            "uint8>int8",
            "uint8>int16",
            "int16",
            "int16>int8",
            "int16>int32",
            "int32>int8",
            "int32>int16",
        ),
    ),
}
USES = [
    (op, signature)
    for op, signatures in sorted({**SIGNATURES, **CONVERSIONS}.items())
    for signature in signatures
]

_NOT_IN_TFLM = {
    **dict.fromkeys(["GELU", "POW", "REDUCE_ANY", "REDUCE_PROD", "RELU_0_TO_1", "RELU_N1_TO_1", "SIGN"]),
    **dict.fromkeys(["EXP", "LOG", "SQRT"], "int8 int16"),
    **dict.fromkeys(["REDUCE_MAX", "REDUCE_MIN"], "int16 int32 int64"),
    **dict.fromkeys(
        ["ABS", "ADD_N", "CUMSUM", "FLOOR_DIV", "FLOOR_MOD", "MEAN", "NEG", "SUM"], "int32 int64"
    ),
    **dict.fromkeys(["ADD", "MUL", "SUB"], "int64"),
    # TFLM takes int16 for GREATER, but leaves its multipliers unset.
    **dict.fromkeys(COMPARISONS, "int16>bool"),
    **dict.fromkeys(["DIV", "RESIZE_BILINEAR"], "int16"),
    "BATCH_MATMUL": "int8>int32 int16,int8>int16",
    "QUANTIZE": "float32>uint8",
}
_NOT_IN_LITERT = {
    ("ADD_N", "int8"),
    ("CUMSUM", "int8"),
    ("QUANTIZE", "int8>int32"),
    ("SQUARED_DIFFERENCE", "int16"),
}
ONLY_ON_THE_NPU = {("RELU_0_TO_1", "int16"), ("RELU_N1_TO_1", "int16")}


def in_tflm(op, signature):
    if signature.startswith("uint8"):
        return (op, signature) in (("QUANTIZE", "uint8>int8"), ("DEQUANTIZE", "uint8>float32"))
    missing = _NOT_IN_TFLM.get(op, "")
    return missing is not None and signature not in missing.split()


def in_litert(op, signature):
    return (op, signature) not in _NOT_IN_LITERT | ONLY_ON_THE_NPU
