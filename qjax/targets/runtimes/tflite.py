"""The operators and types that TensorFlow Lite Micro (TFLM) and LiteRT have."""

from collections.abc import Mapping

import numpy as np

from ...graph import Node, Tensor
from ..definition import Target
from ..report import Finding
from ..rules import general
from ..rules import operands as on
from ..rules.applying import finding, violations_of
from ..rules.rule import Rule, names, rule
from ..toolchain import Toolchain
from . import cmsis_nn

# From the types of the data that a runtime takes to its operators. "" is for those with no such limit.
_TFLM = {
    "float32": "ADD_N CEIL COS EXP FLOOR FLOOR_DIV FLOOR_MOD L2_POOL_2D LOG NEG ROUND SIN SQRT SQUARE",
    "float32 int8": """ARG_MAX ARG_MIN BATCH_TO_SPACE_ND CUMSUM DEPTH_TO_SPACE ELU GATHER GATHER_ND HARD_SWISH
        L2_NORMALIZATION LOG_SOFTMAX MIRROR_PAD REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR SPACE_TO_BATCH_ND
        SPACE_TO_DEPTH SVDF""",
    "float32 int8 int16": """ABS AVERAGE_POOL_2D BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D EXPAND_DIMS
        FULLY_CONNECTED LEAKY_RELU LOGISTIC MAX_POOL_2D MEAN RELU RELU6 RESIZE_NEAREST_NEIGHBOR RSQRT SELECT_V2
        PRELU SOFTMAX SUM TANH TRANSPOSE TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM""",
    "float32 int8 int32": "DIV EQUAL GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL",
    "float32 int8 int16 int32": """ADD CAST CONCATENATION GREATER MAXIMUM MINIMUM MUL PACK PAD PADV2 SLICE SPLIT
        SPLIT_V SQUARED_DIFFERENCE STRIDED_SLICE SUB UNPACK""",
    "int8 uint8 int16": "DEQUANTIZE",
    "": """ASSIGN_VARIABLE BROADCAST_ARGS BROADCAST_TO CALL_ONCE DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP FILL IF
        LOGICAL_AND LOGICAL_NOT LOGICAL_OR QUANTIZE READ_VARIABLE REDUCE_ALL RESHAPE REVERSE_V2 SHAPE SQUEEZE
        VAR_HANDLE WHILE ZEROS_LIKE CIRCULAR_BUFFER TFLM_DECODE TFLite_Detection_PostProcess ethos-u
        SignalDelay SignalEnergy SignalFftAutoScale SignalFilterBank SignalFilterBankLog
        SignalFilterBankSpectralSubtraction SignalFilterBankSquareRoot SignalFramer SignalIrfft
        SignalOverlapAdd SignalPCAN SignalRfft SignalStacker SignalWindow""",
}
_LITERT = {
    "float32": "CEIL COS FLOOR L2_POOL_2D ROUND SIN",
    "float32 int8": "ELU",
    "float32 int8 uint8": "HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX RELU_0_TO_1 RELU_N1_TO_1",
    "float32 int8 int16": "BATCH_MATMUL EXP LOG RSQRT SQRT",
    "float32 int8 int32": "SQUARED_DIFFERENCE",
    "float32 int8 int16 int32": "ABS NEG",
    "float32 int8 uint8 int32": "ARG_MAX ARG_MIN DEPTH_TO_SPACE SCATTER_ND SPACE_TO_DEPTH",
    "float32 int8 uint8 int16": """AVERAGE_POOL_2D CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED GELU LEAKY_RELU
        LOGISTIC MAX_POOL_2D PRELU RELU RELU6 RESIZE_BILINEAR SOFTMAX TANH TRANSPOSE_CONV""",
    "int8 uint8 int16": "DEQUANTIZE",
    "": """ADD ADD_N ASSIGN_VARIABLE ATAN2 BATCH_TO_SPACE_ND BIDIRECTIONAL_SEQUENCE_LSTM
        BIDIRECTIONAL_SEQUENCE_RNN BITCAST BITWISE_XOR BROADCAST_ARGS BROADCAST_TO BUCKETIZE CALL_ONCE CAST
        COMPLEX_ABS CONCATENATION CONV_3D CONV_3D_TRANSPOSE CUMSUM DENSIFY DILATE DIV DYNAMIC_UPDATE_SLICE
        EMBEDDING_LOOKUP EMBEDDING_LOOKUP_SPARSE EQUAL EXPAND_DIMS FAKE_QUANT FILL FLOOR_DIV FLOOR_MOD GATHER
        GATHER_ND GREATER GREATER_EQUAL HASHTABLE_LOOKUP IF IMAG LESS LESS_EQUAL LOCAL_RESPONSE_NORMALIZATION
        LOGICAL_AND LOGICAL_NOT LOGICAL_OR LSH_PROJECTION LSTM MATRIX_DIAG MATRIX_SET_DIAG MAXIMUM MEAN MINIMUM
        MIRROR_PAD MUL MULTINOMIAL NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 NOT_EQUAL ONE_HOT PACK PAD
        PADV2 POW QUANTIZE RANDOM_STANDARD_NORMAL RANDOM_UNIFORM RANGE RANK READ_VARIABLE REAL REDUCE_ALL
        REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_WINDOW RESHAPE RESIZE_NEAREST_NEIGHBOR
        REVERSE_SEQUENCE REVERSE_V2 RFFT2D RIGHT_SHIFT RNN SELECT SELECT_V2 SHAPE SIGN SKIP_GRAM SLICE
        SPACE_TO_BATCH_ND SPARSE_TO_DENSE SPLIT SPLIT_V SQUARE SQUEEZE STABLEHLO_ADD STABLEHLO_COMPOSITE
        STABLEHLO_GATHER STABLEHLO_MAXIMUM STABLEHLO_MINIMUM STABLEHLO_MULTIPLY STABLEHLO_PAD
        STABLEHLO_REDUCE_WINDOW STABLEHLO_RNG_BIT_GENERATOR STABLEHLO_SCATTER STRIDED_SLICE SUB SUM SVDF TILE
        TOPK_V2 TRANSPOSE UNIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN UNIQUE UNPACK
        UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM VAR_HANDLE WHERE
        WHILE ZEROS_LIKE AudioSpectrogram Mfcc TFLite_Detection_PostProcess""",
}
_MEASURED_TYPES = names("float32 int8 uint8 int16 int32")


def _data(node: Node) -> Tensor:
    return node.inputs[1] if node.op in ("SELECT", "SELECT_V2", "SCATTER_ND") else on.main_input(node)


def _type_rule(types: str, ops: str) -> Rule:
    allowed = types.split()

    def predicate(node: Node) -> str | None:
        found = _data(node).dtype.name
        if found in _MEASURED_TYPES and found not in allowed:
            return f"the data is {found}, and must be {on.either(allowed)}"
        return None

    sentence = f"The data is {on.either(allowed)}."
    return Rule(f"type.{'-'.join(allowed)}", ops, sentence, predicate, "give this layer one of those types")


def _rank_rule(most: int, ops: str) -> Rule:
    def predicate(node: Node) -> str | None:
        return on.at_most("the rank", max(len(tensor.shape) for tensor in on.feature_maps(node)), most)

    return Rule(f"rank.{most}", ops, f"The rank is at most {most}.", predicate, "merge axes with a reshape")


@rule("weights.hybrid", on.WEIGHTED, fix="quantize the activations too")
def no_hybrids(node: Node) -> str | None:
    """Float data has float weights."""
    return on.type_among([on.weights(node)], "float32") if _data(node).dtype.kind == "f" else None


def _runtime(name: str, table: Mapping[str, str], *rules: Rule) -> Target:
    typed = [_type_rule(types, ops) for types, ops in table.items() if types]
    every = (*typed, *rules, general.consistent, general.activation_rule("TANH", "SIGN_BIT"))
    return Target(name, " ".join(table.values()), every, toolchain=Toolchain(emulation=None), npu=False)


def _result_rule(ops: str, results: Mapping[str, str], sentence: str) -> Rule:
    """`results` has the types of the result for some types of the data."""

    def predicate(node: Node) -> str | None:
        types = results.get(_data(node).dtype.name)
        return None if types is None else on.type_among(node.outputs, types)

    return Rule(f"result.{ops.split()[0].lower()}", ops, sentence, predicate, "give the result another type")


@rule("concatenation.inputs", "CONCATENATION", fix="concatenate in steps")
def few_inputs(node: Node) -> str | None:
    """It has at most 10 inputs."""
    return on.at_most("the number of inputs", len(node.inputs), 10)


@rule("conv.bias", "CONV_2D", fix="give it a bias of zeros")
def has_bias(node: Node) -> str | None:
    """It has a bias."""
    return "the bias is left out, and must be given" if node.inputs[2:] == (None,) else None


def pads_batches(node: Node) -> bool:
    """Whether a node is a SPACE_TO_BATCH_ND that pads."""
    if node.op != "SPACE_TO_BATCH_ND" or node.inputs[2].data is None:
        return False
    return bool(node.inputs[2].data.any())


@rule(
    "space-to-batch.padding",
    "SPACE_TO_BATCH_ND",
    fix="quantize the float model with qjax, which writes one dilated convolution; "
    "or load this file with arithmetic='litert' and compile it for an NPU",
)
def padding_value(node: Node) -> str | None:
    """In int8, it does not pad, or its zero point is 0."""
    x = node.inputs[0]
    if x.dtype == np.int8 and x.zero_point and pads_batches(node):
        return (
            f"TFLM pads it with 0, which is wrong, and LiteRT and the NPU with the zero point, {x.zero_point}: "
            "it should be one dilated convolution"
        )
    return None


TFLM = _runtime(
    "tflm",
    _TFLM,
    no_hybrids,
    few_inputs,
    cmsis_nn.softmax_classes,
    _rank_rule(4, "PRELU"),
    _rank_rule(5, "PAD PADV2 SLICE"),
    _result_rule("ARG_MAX ARG_MIN", dict.fromkeys(["float32", "int8"], "int32"), "The result is int32."),
    _result_rule(
        "QUANTIZE",
        {"float32": "int8 int16", "uint8": "int8", "int16": "int8 int16 int32", "int32": "int8 int16"},
        "Only int8 is converted to uint8, and uint8 only to int8.",
    ),
).replace(cpu_rules=cmsis_nn.RULES)
LITERT = _runtime(
    "litert",
    _LITERT,
    has_bias,
    _rank_rule(5, "PAD PADV2"),
    _result_rule(
        "QUANTIZE",
        {"int8": "int8 uint8 int16", "uint8": "int8 uint8 int16", "int16": "int8 int16 int32"},
        "Only int16 is converted to int32, and int16 not to uint8.",
    ),
)
TARGETS = (TFLM, LITERT)


def needs_litert(node: Node, index: int, on_npu: bool) -> list[Finding]:
    """A warning if TFLM, which runs the model on a board, cannot run a node itself."""
    ignored = ("malformed", "shape.consistent", cmsis_nn.softmax_classes.id)
    lacking = [found for found in violations_of(node, TFLM)[0] if found.rule not in ignored]
    if not lacking:
        return []
    detail = "" if lacking[0].rule == "operator" else f" like this one ({lacking[0].message})"
    missing = f"{node.op}{detail}"
    if lacking[0].rule.startswith("type.") and _data(node).dtype.name == "uint8":
        missing = "kernels for uint8 data"
    other = "nor has LiteRT" if violations_of(node, LITERT)[0] else "so the uncompiled file needs LiteRT"
    fix = "none is needed on the NPU" if on_npu else "replace it, or give TFLM a kernel for it"
    return [finding(node, index, "runtime.tflm", f"TFLM has no {missing}, {other}", fix)]
