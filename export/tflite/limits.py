"""The most that qjax reads. Each is far above what real models need, and is checked before allocating."""

from qjax.errors import QjaxError
from qjax.graph import limits

FILE_BYTES = 2**30
UNZIPPED_BYTES = 2**28
DENSE_BYTES = 2**28
"""Of all sparse tensors, with their zeros."""
TENSORS = 200_000
SUBGRAPHS = 1_000
TENSOR_ELEMENTS, RANK, OPERATORS = limits.TENSOR_ELEMENTS, limits.RANK, limits.OPERATORS

require, require_shape = limits.require, limits.require_shape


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
