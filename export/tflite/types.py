"""The element types of the file format, and other facts that reader and writer share."""

import numpy as np
from ai_edge_litert.schema_py_generated import TensorType

from qjax.errors import QjaxError

DTYPES = {
    getattr(TensorType, name.upper()): np.dtype(name)
    for name in (
        *("bool", "float16", "float32", "float64", "complex64", "complex128"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    )
}
TYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}

PACKED = {"INT4": (np.dtype(np.int8), 4), "UINT4": (np.dtype(np.uint8), 4), "INT2": (np.dtype(np.int8), 2)}
"""Types with several elements in a byte, lowest bits first: the type that holds one, and its bits."""

IDENTIFIER = b"TFL3"
MEMORY_PLAN = "OfflineMemoryAllocation"
"""Metadata that lists an arena offset for each tensor by index, after three header words."""


def unpack(stored: np.ndarray, file_type: str) -> np.ndarray:
    """The elements in the bytes of a packed type, with any that pad the last byte."""
    dtype, bits = PACKED[file_type]
    at_top = stored[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return at_top.view(dtype).ravel() >> (8 - bits)


def pack(values: np.ndarray, file_type: str) -> bytes:
    dtype, bits = PACKED[file_type]
    values = values.astype(dtype).ravel()
    fields = np.pad(values, (0, -values.size % (8 // bits))).view(np.uint8).reshape(-1, 8 // bits)
    stored = np.bitwise_or.reduce((fields & (2**bits - 1)) << np.arange(0, 8, bits, dtype=np.uint8), axis=1)
    if not np.array_equal(unpack(stored, file_type)[: values.size], values):
        raise QjaxError(f"values from {values.min()} to {values.max()} do not fit {file_type}")
    return stored.tobytes()
