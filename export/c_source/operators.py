"""The methods of TFLM's `MicroMutableOpResolver` that register a model's operators."""

from ai_edge_litert import schema_py_generated as schema

from ..tflite import options

_REGULAR = """
    ABS ADD ADD_N ARG_MAX ARG_MIN ASSIGN_VARIABLE AVERAGE_POOL_2D BATCH_TO_SPACE_ND BROADCAST_ARGS
    BROADCAST_TO CALL_ONCE CAST CEIL CIRCULAR_BUFFER CONCATENATION CONV_2D COS DEPTH_TO_SPACE
    DEPTHWISE_CONV_2D DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL EXP EXPAND_DIMS FILL
    FLOOR FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER GATHER_ND GREATER GREATER_EQUAL HARD_SWISH IF
    L2_NORMALIZATION L2_POOL_2D LEAKY_RELU LESS LESS_EQUAL LOG LOG_SOFTMAX LOGICAL_AND LOGICAL_NOT LOGICAL_OR
    LOGISTIC MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL PACK PAD PRELU QUANTIZE
    READ_VARIABLE REDUCE_ALL REDUCE_MAX REDUCE_MIN RELU RELU6 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
    REVERSE_V2 ROUND RSQRT SELECT_V2 SHAPE SIN SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V
    SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM SVDF TANH TRANSPOSE TRANSPOSE_CONV UNPACK
    VAR_HANDLE WHILE ZEROS_LIKE
"""
_SIGNAL = """
    Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSpectralSubtraction FilterBankSquareRoot
    Framer Irfft OverlapAdd PCAN Rfft Stacker Window
"""

REGISTRATIONS = {
    **{op: "Add" + op.title().replace("_", "") for op in _REGULAR.split()},
    **{f"Signal{name}": f"Add{name}" for name in _SIGNAL.split()},
    "BATCH_MATMUL": "AddBatchMatMul",
    "CUMSUM": "AddCumSum",
    "PADV2": "AddPadV2",
    "TFLM_DECODE": "AddDecode",
    "TFLite_Detection_PostProcess": "AddDetectionPostprocess",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "AddUnidirectionalSequenceLSTM",
    "ethos-u": "AddEthosU",
}


def operator_name(model: schema.ModelT, operator: schema.OperatorT) -> str:
    """The name of an operator in an unpacked flatbuffer."""
    code = model.operatorCodes[operator.opcodeIndex]
    name = options.operator_name(max(code.builtinCode, code.deprecatedBuiltinCode))
    return code.customCode.decode(errors="replace") if name == "CUSTOM" else name


def operator_names(model: schema.ModelT) -> list[str]:
    """The distinct operators of all subgraphs, sorted."""
    return sorted({operator_name(model, op) for graph in model.subgraphs for op in graph.operators or ()})


def variable_count(model: schema.ModelT) -> int:
    """How many resource variables the interpreter must be given room for."""
    handles = (
        operator.builtinOptions
        for graph in model.subgraphs
        for operator in graph.operators or ()
        if operator_name(model, operator) == "VAR_HANDLE"
    )
    return len({(handle.container, handle.sharedName) for handle in handles})
