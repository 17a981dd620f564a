"""Undoes Ethos-U's weight compression. Vela's own decoder ends the process on a truncated stream.

A stream is a series of slices. A slice has a header, perhaps a palette, and Golomb-Rice codes of weight
indices, which may alternate with codes of the lengths of runs of zeros. The codes come in chunks: the unary
parts of up to twelve, and one chunk later their remainders.
"""

from dataclasses import dataclass

import numpy as np

from qjax.emulator.stream import StreamError

_NO_RUNS, _END = 6, 7
_UNCOMPRESSED = 7
_SLACK = 64  # bytes after the end, so that a chunk can be read before its position is checked


class _Bits:
    """Fields of bits, least significant first."""

    def __init__(self, data: bytes) -> None:
        self.size = 8 * len(data)
        self.position = 0
        self.data = data + bytes(_SLACK)
        self._words = np.ndarray(len(self.data) - 3, "<u4", self.data, strides=(1,))

    def seek(self, position: int) -> None:
        if position > self.size:
            raise StreamError(f"the weights are truncated: their {self.size // 8} bytes end within a slice")
        self.position = position

    def damaged(self, fault: str) -> StreamError:
        return StreamError(f"the weights are damaged: {fault} before byte {self.position // 8}")

    def take(self, width: int) -> int:
        start = self.position
        self.seek(start + width)
        return int(self._words[start >> 3]) >> (start & 7) & (1 << width) - 1

    def gather(self, groups: list[int] | np.ndarray, width: int) -> np.ndarray:
        """The fields of groups that are listed as position, count, position, count..."""
        starts, counts = np.array(groups, np.int64).reshape(-1, 2).T
        before = np.cumsum(counts) - counts
        positions = np.repeat(starts - before * width, counts) + np.arange(counts.sum()) * width
        return self.words_at(positions) & (1 << width) - 1

    def words_at(self, positions: np.ndarray) -> np.ndarray:
        """At least 25 bits from each position on."""
        return self._words[positions >> 3] >> (positions & 7)


@dataclass(frozen=True)
class _Palette:
    values: np.ndarray  # the weight for each index
    index_bits: int
    has_runs: bool


def decompress(data: bytes, count: int) -> np.ndarray:
    """The `count` weights, of nine bits each, that `data` holds."""
    bits = _Bits(data)
    slices = [np.zeros(0, np.int16)]
    palette, total = None, 0
    while bits.position < bits.size:
        run_bits = bits.take(3)
        if run_bits == _END:
            bits.take(-bits.position % 8)
            palette = None
            continue
        length, weight_bits = bits.take(15) + 1, bits.take(3)
        truncated, new_palette = bits.take(1), bits.take(1)
        has_runs = run_bits != _NO_RUNS
        if new_palette:
            palette = _read_palette(bits, has_runs)
        if palette is None or palette.has_runs != has_runs or run_bits in (4, 5) or weight_bits == 6:
            raise bits.damaged("an invalid slice header")
        indices, runs = _read_slice(
            bits,
            length,
            weight_bits=palette.index_bits if weight_bits == _UNCOMPRESSED else weight_bits,
            unary=weight_bits != _UNCOMPRESSED,
            truncated=bool(truncated),
            run_count=length + new_palette if has_runs else 0,
            run_bits=run_bits,
        )
        size = length + int(runs.sum())
        total += size
        if total > count:
            raise StreamError(
                f"the weight stream holds more than the {count} weights that the operation needs"
            )
        if indices.max() >= len(palette.values):
            raise bits.damaged("an index beyond 9 bits")
        weights = palette.values[indices]
        if has_runs:  # a run follows each weight, and one more comes first after a new palette
            zeros_before = np.cumsum(runs if new_palette else np.concatenate([[0], runs]))[:-1]
            weights, nonzero = np.zeros(size, np.int16), weights
            weights[np.arange(length) + zeros_before] = nonzero
        slices.append(weights)
    if total < count:
        raise StreamError(
            f"the weights are truncated: the operation needs {count} and the stream holds {total}"
        )
    return np.concatenate(slices)


def _read_palette(bits: _Bits, has_runs: bool) -> _Palette:
    direct_offset, size, width = bits.take(5), bits.take(5), bits.take(3) + 2
    entries = [bits.take(width) for _ in range(size and size + 1)]
    codes = np.concatenate([entries, direct_offset + np.arange(512 - len(entries))]).astype(np.int16)
    index_bits = (len(entries) - 1).bit_length() if entries else width
    return _Palette(np.where(codes & 1, -(codes >> 1), codes >> 1), index_bits, has_runs)


def _read_slice(
    bits: _Bits, length: int, *, weight_bits: int, unary: bool, truncated: bool, run_count: int, run_bits: int
) -> tuple[np.ndarray, np.ndarray]:
    """The weight indices and the run lengths. The loop only finds where the fields lie; NumPy reads them."""
    if unary and not truncated and not run_count:
        return _read_plain_slice(bits, length, weight_bits), np.zeros(0, np.int64)
    chunk = 8 if not unary and weight_bits > 5 else 12
    run_chunk = 12 if run_bits < 3 else 8
    first_bits: list[int] = []
    second_bits: list[int] = []
    run_unary: list[int] = []
    weight_remainders: list[int] = []
    run_remainders: list[int] = []
    data, position = bits.data, bits.position
    weights = runs = weights_due = runs_due = 0
    while (weights < length or runs < run_count or weights_due or runs_due) and position <= bits.size:
        lead = weights - runs if run_count else 0
        has_weights = weights < length and lead < 8
        window = int.from_bytes(data[position >> 3 : (position >> 3) + 6], "little") >> (position & 7)
        new_weights = new_runs = ones = 0
        if has_weights and unary:
            first_bits += position, 12
            ones = (window & 0xFFF).bit_count()
            window >>= 12
            position += 12
        if runs < run_count and lead >= 0:
            run_unary += position, run_chunk
            new_runs = run_chunk - (window & (1 << run_chunk) - 1).bit_count()
            window >>= run_chunk
            position += run_chunk
        if has_weights:
            second_bits += position, ones
            new_weights = chunk if truncated else chunk - (window & (1 << ones) - 1).bit_count()
            position += ones
        if weights_due:
            weight_remainders += position, weights_due
            position += weights_due * weight_bits
        if runs_due:
            run_remainders += position, runs_due
            position += runs_due * run_bits
        weights_due = min(new_weights, length - weights) if new_weights else 0
        runs_due = min(new_runs, run_count - runs) if new_runs else 0
        weights += new_weights
        runs += new_runs
    bits.seek(position)

    indices = bits.gather(weight_remainders, weight_bits)
    if unary:  # a digit of 0, 1 or 2 from one or two bits; a 2 carries on unless the code is truncated
        digits = bits.gather(first_bits, 1)
        digits[digits == 1] += bits.gather(second_bits, 1)
        indices += (digits[:length] if truncated else _quotients(digits, digits < 2, length)) << weight_bits
    if not run_count:
        return indices, indices[:0]
    digits = bits.gather(run_unary, 1)
    quotients = _quotients(digits, digits == 0, run_count)
    return indices, bits.gather(run_remainders, run_bits) + (quotients << run_bits)


def _read_plain_slice(bits: _Bits, length: int, weight_bits: int) -> np.ndarray:
    """The indices of a slice without runs or truncation. Most are such, and this loop is a third as long."""
    data, position, end = bits.data, bits.position, bits.size
    starts: list[int] = []
    left, due = length, 0
    while left > 0 and position <= end:
        starts.append(position)
        window = int.from_bytes(data[position >> 3 : (position >> 3) + 4], "little") >> (position & 7)
        ones = (window & 0xFFF).bit_count()
        position += 12 + ones + due * weight_bits
        due = 12 - (window >> 12 & (1 << ones) - 1).bit_count()
        left -= due
    bits.seek(position + (due + left) * weight_bits)

    windows = bits.words_at(np.array(starts))
    digits = np.unpackbits(windows.astype("<u2").view(np.uint8).reshape(-1, 2), 1, 12, "little")
    second_counts = digits.sum(axis=1, dtype=np.int64)
    second_bits = np.unpackbits((windows >> 12).astype("<u2").view(np.uint8).reshape(-1, 2), 1, 12, "little")
    digits[digits == 1] += second_bits[np.arange(12) < second_counts[:, None]]
    counts = np.count_nonzero(digits < 2, axis=1)
    counts[-1] += left
    # A chunk's remainders follow the next chunk's digits.
    places = np.append((starts + second_counts + 12)[1:], position)
    remainders = bits.gather(np.stack([places, counts], axis=1), weight_bits)
    quotients = _quotients(digits.ravel().astype(np.int64), digits.ravel() < 2, length)
    return remainders + (quotients << weight_bits)


def _quotients(digits: np.ndarray, is_last: np.ndarray, count: int) -> np.ndarray:
    return np.diff(np.cumsum(digits)[is_last][:count], prepend=0)
