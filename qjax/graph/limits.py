"""The largest graph that qjax reads or writes out. Each limit is checked before memory is allocated."""

import math
from collections.abc import Sequence

from ..errors import QjaxError

TENSOR_ELEMENTS = 2**28
RANK = 16
OPERATORS = 50_000
LOOP_STEPS = 2_048
"""Of a loop or a recurrent layer that is unrolled. Those of nested loops multiply."""


def require(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise QjaxError(f"{what}: {count:,} is above qjax's limit of {limit:,}")


def require_shape(shape: Sequence[int], name: str) -> None:
    require(len(shape), RANK, f"axes of {name}")
    require(math.prod(max(size, 1) for size in shape), TENSOR_ELEMENTS, f"elements of {name}")
