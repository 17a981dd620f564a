"""Reads the Ethos-U85's fast weight format: a header, and then 8, 4 or 2 bits for each weight."""

import numpy as np

from qjax.emulator.stream import StreamError

_HEADER_SIZE = 32
_RAW, _SMALL_PALETTE = 1, 2  # flags in the header's first byte
_OFFSET_BYTE, _PALETTE_BYTE = 13, 14


def unpack(data: bytes, count: int) -> np.ndarray:
    """The first `count` weights that `data` holds."""
    if len(data) < _HEADER_SIZE:
        raise StreamError(f"the weights are truncated: their {len(data)} bytes end within the header")
    bits = 8 if data[0] & _RAW else 2 if data[0] & _SMALL_PALETTE else 4
    held = (len(data) - _HEADER_SIZE) * 8 // bits
    if held < count:
        raise StreamError(
            f"the weights are truncated: the operation needs {count} and the stream holds {held}"
        )
    body = np.frombuffer(data, np.uint8, -(-count * bits // 8), _HEADER_SIZE)
    if bits == 8:  # The offset was added to bring weights of nine bits into a byte.
        return body.view(np.int8).astype(np.int16) - np.frombuffer(data, np.int8, 1, _OFFSET_BYTE)
    indices = body[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return _palette(data)[indices.ravel()[:count]]


def _palette(data: bytes) -> np.ndarray:
    """Sixteen entries of nine bits, each with its sign in the lowest."""
    packed = int.from_bytes(data[_PALETTE_BYTE:_HEADER_SIZE], "little")
    codes = np.array([packed >> 9 * index & 511 for index in range(16)], np.int16)
    return np.where(codes & 1, -(codes >> 1), codes >> 1)
