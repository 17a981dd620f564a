"""The element types of the file format, and other facts that reader and writer share."""

import numpy as np
from ai_edge_litert.schema_py_generated import TensorType

DTYPES = {
    getattr(TensorType, name.upper()): np.dtype(name)
    for name in (
        "bool",
        "float16",
        "float32",
        "float64",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "uint16",
        "uint32",
    )
}
TYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}

IDENTIFIER = b"TFL3"
MEMORY_PLAN = "OfflineMemoryAllocation"
"""Metadata that lists an arena offset for each tensor by index, after three header words."""
