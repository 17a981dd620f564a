"""The registers of the Ethos-U85's DMA."""

import math

import numpy as np

from qjax.emulator.datapath.transfers import IndexedTransfer, Transfer
from qjax.emulator.decoder import Decoder
from qjax.emulator.memory import SHRAM, Span
from qjax.emulator.stream import NotEmulated, StreamError

_INDEX_TYPE = np.dtype("<i4")
_OUT_OF_RANGE = "a gather or a scatter takes the nearest row for an index that is out of range"


def decode_transfer(decoder: Decoder, number: int) -> Transfer | IndexedTransfer:
    registers = decoder.registers
    dimensions = 1 + registers.choice("DMA0_SRC_REGION", 9, 2, options=3)
    planes, rows, length = shape = decoder.transfer_shape(dimensions)
    gathers, scatters = (bool(registers.field(f"DMA0_{end}_REGION", 11)) for end in ("SRC", "DST"))
    if gathers and scatters:
        raise StreamError("a transfer can be indexed at its source or at its destination, but not at both")

    def span(end: str, indexed: bool) -> Span:
        plane_stride = registers.stride(f"DMA0_{end}_STRIDE1") if dimensions > 2 else 0
        row_stride = registers.stride(f"DMA0_{end}_STRIDE0") if dimensions > 1 or indexed else 0
        # The planes of an indexed end may all be the same rows.
        candidates = (planes if plane_stride else 1, registers.field("DMA0_IDX_MAX", 0, 31) + 1, length)
        return decoder.transfer_end(end, candidates if indexed else shape, plane_stride, row_stride)

    source, destination = span("SRC", gathers), span("DST", scatters)
    if not (gathers or scatters):
        return decoder.copy(number, source, destination)
    if SHRAM in (source.region, destination.region):
        raise NotEmulated("a gather or a scatter through the memory for tables is not emulated")
    if math.prod(source.shape) > decoder.shadow.sizes[source.region]:
        raise NotEmulated("a gather or a scatter whose source is larger than its region is not emulated")
    skip = registers.stride("DMA0_IDX_SKIP1") if dimensions > 2 else 0
    indices = Span(
        region=registers.field("DMA0_IDX_REGION", 0, 3),
        address=registers.address("DMA0_IDX"),
        shape=(planes, rows),
        strides=(rows * _INDEX_TYPE.itemsize + skip, _INDEX_TYPE.itemsize),
        dtype=_INDEX_TYPE,
    )
    indices.check("the list of indices", decoder.shadow.sizes)
    known = decoder.shadow.values(indices)
    in_range = known is not None and 0 <= known.min() <= known.max() <= registers.field("DMA0_IDX_MAX", 0, 31)
    return IndexedTransfer(source, destination, indices, scatters, () if in_range else (_OUT_OF_RANGE,))
