"""The version of each operator that a runtime needs for a node's types and options.

A runtime refuses a version above those that it knows, so each feature has the lowest version that
brought it, and a node takes the highest among its features.
"""

from collections.abc import Mapping

import numpy as np

from qjax.graph import Node, Tensor

from .options import written_attrs


def _for(names: str, **features: int) -> dict[str, Mapping[str, int]]:
    return dict.fromkeys(names.split(), features)


# A type alone is that of the main input. `_features` says what the other names mean.
VERSIONS: dict[str, Mapping[str, int]] = {
    **_for(
        "ADD_N ASSIGN_VARIABLE ATAN2 BITCAST BITWISE_XOR BROADCAST_ARGS CALL_ONCE CEIL CUMSUM ELU EXPAND_DIMS"
        " FLOOR HARD_SWISH IF L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGICAL_AND LOGICAL_NOT LOGICAL_OR NEG"
        " ONE_HOT POW PRELU RANK READ_VARIABLE REDUCE_ALL REDUCE_ANY RELU_0_TO_1 RELU_N1_TO_1 RESHAPE"
        " RIGHT_SHIFT ROUND SCATTER_ND SHAPE SQUARE SQUEEZE STABLEHLO_COMPOSITE VAR_HANDLE WHILE"
        " ZEROS_LIKE"
    ),
    **_for("DEPTH_TO_SPACE GREATER L2_NORMALIZATION LESS_EQUAL LOG_SOFTMAX SPACE_TO_DEPTH", int8=2),
    **_for("SPLIT_V SQUARED_DIFFERENCE SUM", int8=2),
    **_for("AVERAGE_POOL_2D GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD", int8=2, int16=3),
    **_for("REDUCE_MAX REDUCE_MIN RELU6 RSQRT TANH TOPK_V2", int8=2, int16=3),
    **_for("EXP FLOOR_MOD LOG REDUCE_PROD SQRT", int8=2, int16=2),
    **_for("ABS", int8=2, uint8=2, int16=3, plain_int16=4, int32=5),
    **_for("ADD", int8=2, general_int16=3, int64=4, plain_int16=5, float16=6),
    **_for("ARG_MAX ARG_MIN", int8=2, bool=3),
    **_for("BATCH_MATMUL", int8=2, int16=3),
    **_for("BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND", int8=2, rank_3=3, int16=4),
    **_for("BROADCAST_TO", always=2, int8=3, int16=3),
    **_for("CAST", uint32=2, to_uint32=2, int8=3, to_int8=3, uint16=4, to_uint16=4, float16=5, to_float16=5,
           float64=5, to_float64=5, int4=6),
    **_for("CONCATENATION", int8=2, int16=3, uint32=4, int4=5, float16=6),
    **_for("CONV_2D", int8=3, int16=4, grouped=6, by_int4=7, quantized_bias_type=8),
    **_for("COS SIN", float16=2),
    **_for("DEPTHWISE_CONV_2D", dilated=2, int8=3, int16=5, by_int4=7),
    **_for("DEQUANTIZE", int8=2, int16=3, float16=3, per_channel=5, int4=6, int2=7, uint4=8),
    **_for("DIV", wide_broadcast=2),
    **_for("DYNAMIC_UPDATE_SLICE", int64_start=2, float16=3, int16=4, int4=5),
    **_for("EMBEDDING_LOOKUP", int4=4, per_channel=4, int2=5),
    **_for("EQUAL", int8=2, int16=5),
    **_for("FILL", bool=2, int8=3, int16=3, float16=4),
    **_for("FLOOR_DIV", float32=2, int8=3, int16=3),
    **_for("FULLY_CONNECTED", weights_format=2, int8=4, keep_num_dims=5, two_operands=6, int16=7, by_int4=10,
           quantized_bias_type=11, int16_by_int4=13, by_int2=14),
    **_for("GATHER", int8=2, bool=3, int16=4, batch_dims=5, by_int16=6, int4=7),
    **_for("GATHER_ND", int16=3, by_int16=4, bool=5),
    **_for("GELU", int8=2, uint8=2, float16=3),
    **_for("LEAKY_RELU", int16=2),
    **_for("MAXIMUM MINIMUM", int8=2, wide_broadcast=3, int16=4),
    **_for("MUL", int8=2, magnifying=3, int16=4, int64=5, plain_int16=7, uint32=7, float16=8),
    **_for("NOT_EQUAL", int8=2, int16=4),
    **_for("PACK", int8=2, int16=3, uint32=4),
    **_for("PAD PADV2", int8=2, int16=3, above_rank_4=4, bool=5),
    **_for("QUANTIZE", to_int16=2, to_per_channel=3, int4=4, to_int4=4),
    **_for("RANGE", int64=2),
    **_for("RELU", int8=2, uint8=2, int16=3),
    **_for("RESIZE_BILINEAR", int8=2, half_pixel_centers=3, int16=4),
    **_for("RESIZE_NEAREST_NEIGHBOR", int8=2, align_corners=3, half_pixel_centers=3, int16=4),
    **_for("REVERSE_V2", bool=2, int8=3),
    **_for("SELECT", int8=2, above_rank_4=3, uint32=4),
    **_for("SELECT_V2", uint32=2),
    **_for("SIGN", int32=2),
    **_for("SLICE", int8=2, int16=4, above_rank_4=5, uint32=6, int4=7, float16=8),
    **_for("SOFTMAX", int8=2, int16=3, float16=4),
    **_for("SPLIT", int8=2, int32=3, int16=4),
    **_for("STRIDED_SLICE", int8=2, bool=3, above_rank_4=4, ellipsis_mask=6, new_axis_mask=6, uint32=7,
           offset=8),
    **_for("SUB", int8=2, wide_broadcast=3, int64=4, general_int16=5),
    **_for("SVDF", int8=3),
    **_for("TILE", int8=3),
    **_for("TRANSPOSE", int8=2, bool=3, above_rank_4=4, int16=5, above_rank_5=6, int4=7, above_rank_6=8,
           float16=9),
    **_for("TRANSPOSE_CONV", by_int8=2, fourth_operand=3, fused=4, quantized_bias_type=5),
    **_for("UNIDIRECTIONAL_SEQUENCE_LSTM", diagonal_recurrent_tensors=4, int16=5),
    **_for("UNPACK", int8=2, uint8=2, bool=3, int16=4, float16=5),
}  # fmt: skip


def _type_name(tensor: Tensor) -> str:
    return (tensor.file_type or tensor.dtype.name).lower()


def _features(node: Node, data: Tensor) -> set[str]:
    attrs, result = written_attrs(node), node.output
    second, third, fourth = (*node.inputs, None, None, None)[1:4]
    kind, rank = _type_name(data), len(data.shape)
    conditions = {
        "always": True,
        kind: True,
        f"plain_{kind}": data.scale is None,
        f"to_{_type_name(result)}": True,
        f"rank_{rank}": True,
        **{f"above_rank_{lower}": True for lower in range(rank)},
        "per_channel": np.size(data.scale) > 1,
        "to_per_channel": np.size(result.scale) > 1,
        "general_int16": kind == "int16" and not attrs["pot_scale_int16"],
        "quantized_bias_type": kind == "int16" and attrs.get("quantized_bias_type"),
        "dilated": tuple(attrs.get("dilation", (1, 1))) != (1, 1),
        "fused": attrs.get("activation", "NONE") != "NONE",
        "two_operands": len(node.inputs) == 2,
        "fourth_operand": fourth is not None,
        "int64_start": third is not None and third.dtype == np.int64,
    }
    if second is not None:
        scales = [tensor.scale for tensor in (data, second, result)]
        conditions |= {
            f"by_{_type_name(second)}": True,
            f"{kind}_by_{_type_name(second)}": True,
            "grouped": data.shape[-1:] != second.shape[-1:],
            "wide_broadcast": data.shape != second.shape and len(result.shape) > 4,
            "magnifying": all(isinstance(s, float) for s in scales) and scales[0] * scales[1] >= scales[2],
        }
    return {name for name, holds in {**attrs, **conditions}.items() if np.any(holds)}


def version(node: Node) -> int:
    """What the node needs, and no less than the file that it came from asked for."""
    position = node.operator.data
    data = node.inputs[position] if position < len(node.inputs) else None
    if not VERSIONS.get(node.op) or data is None or not node.outputs:
        return node.version
    features = _features(node, data)
    return max(node.version, 1, *(needed for name, needed in VERSIONS[node.op].items() if name in features))
