"""The most that qjax reads. Each is far above what real models need, and is checked before allocating."""

import math
from collections.abc import Sequence

from qjax.errors import QjaxError

FILE_BYTES = 2**30
UNZIPPED_BYTES = 2**28
TENSOR_ELEMENTS = 2**28
RANK = 16
OPERATORS = 50_000
TENSORS = 200_000
SUBGRAPHS = 1_000


def require(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise QjaxError(f"{what}: {count:,} is above qjax's limit of {limit:,}")


def require_shape(shape: Sequence[int], name: str) -> None:
    require(len(shape), RANK, f"axes of {name}")
    require(math.prod(max(size, 1) for size in shape), TENSOR_ELEMENTS, f"elements of {name}")


class Budget:
    """Counts what is decoded. Parts of a flatbuffer can share their bytes, so a small one can expand."""

    def __init__(self, file_size: int) -> None:
        self.left = 4 * file_size + 2**16
        self.counts: dict[str, int] = {}

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise QjaxError("the model is damaged: it describes more than a file of its size can hold")

    def count(self, what: str, count: int, limit: int) -> None:
        """Add `count` tables of one kind."""
        self.counts[what] = self.counts.get(what, 0) + count
        require(self.counts[what], limit, f"the count of {what}")
        self.spend(32 * count)
