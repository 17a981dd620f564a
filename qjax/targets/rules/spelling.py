"""Catches a misspelt operator in a rule or a target, which would otherwise match nothing."""

import difflib
from collections.abc import Iterable

from ...errors import QjaxError
from ...ops.registry import OPERATORS

_OTHER_BUILTINS = """
    ASSIGN_VARIABLE ATAN2 BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN BITCAST BITWISE_XOR BUCKETIZE
    CALL CALL_ONCE COMPLEX_ABS CONCAT_EMBEDDINGS CONV_3D CONV_3D_TRANSPOSE CUSTOM DELEGATE DENSIFY DILATE
    EMBEDDING_LOOKUP_SPARSE FAKE_QUANT HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_LOOKUP
    HASHTABLE_SIZE IF IMAG LOCAL_RESPONSE_NORMALIZATION LSH_PROJECTION LSTM MATRIX_DIAG MATRIX_SET_DIAG
    MULTINOMIAL NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 RANDOM_STANDARD_NORMAL RANDOM_UNIFORM
    READ_VARIABLE REAL REDUCE_WINDOW REVERSE_SEQUENCE RFFT2D RIGHT_SHIFT RNN SEGMENT_SUM SKIP_GRAM
    SPARSE_TO_DENSE UNIDIRECTIONAL_SEQUENCE_RNN UNIQUE UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN
    UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM VAR_HANDLE WHERE WHILE
"""
"""TensorFlow Lite's operators that have no definition in `ops`, apart from those taken from StableHLO."""


def require_operators(owner: str, names: Iterable[str]) -> None:
    """A custom operator can have any name, so only one that is nearly a built-in operator's is refused."""
    known = {*OPERATORS, *_OTHER_BUILTINS.split()}
    for name in sorted(set(names) - known, key=str):
        if not isinstance(name, str):
            raise QjaxError(f"{owner} lists the operator {name!r}, which must be a name such as 'CONV_2D'")
        close = difflib.get_close_matches(name.upper(), known, 1, 0.82)
        if close and not name.startswith(("STABLEHLO_", "Signal")):
            raise QjaxError(f"{owner} lists {name!r}, which is no operator (did you mean {close[0]}?)")
