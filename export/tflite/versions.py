"""The version of each operator that a runtime needs for a node's types and options."""

import numpy as np

from qjax.graph import Node

# By the type of the first input: (int8, int16). Every other type is version 1.
_BY_TYPE = {
    "ADD": (2, 4),
    "AVERAGE_POOL_2D": (2, 3),
    "CONV_2D": (3, 4),
    "DEPTHWISE_CONV_2D": (3, 5),
    "DEQUANTIZE": (2, 3),
    "FULLY_CONNECTED": (4, 7),
    "LOGISTIC": (2, 3),
    "MAX_POOL_2D": (2, 3),
    "MEAN": (2, 3),
    "RELU": (2, 3),
    "RELU6": (2, 3),
    "SOFTMAX": (2, 3),
}


def version(node: Node) -> int:
    if node.op not in _BY_TYPE:
        return 1
    dtype = node.inputs[0].dtype
    return _BY_TYPE[node.op][dtype == np.int16] if dtype in (np.int8, np.int16) else 1
