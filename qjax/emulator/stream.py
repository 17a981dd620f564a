"""Reads the driver's payload: which NPU it is for, and where its commands lie."""

import struct
from dataclasses import dataclass

from qjax.errors import QjaxError


class StreamError(QjaxError):
    """A command stream is damaged, or asks for what the NPU cannot do."""


class NotEmulated(StreamError):
    """A command stream may be right, but is beyond what the emulator runs."""


@dataclass(frozen=True)
class Npu:
    """What differs between configurations, as far as a stream's meaning goes."""

    product: str
    macs: int
    weight_streams: int = 1  # one for each core of a U65, or for each weight decoder of a U85
    shram_size: int = 48 * 1024  # a U85 lets the stream address only its tables
    address_bits: int = 40

    @property
    def name(self) -> str:
        return f"ethos-{self.product}-{self.macs}"


# Keyed by the product and the logarithm of the MACs per cycle, as the configuration word has them.
_NPUS = {
    (0, 5): Npu("u55", 32, shram_size=16 * 1024, address_bits=32),
    (0, 6): Npu("u55", 64, shram_size=16 * 1024, address_bits=32),
    (0, 7): Npu("u55", 128, shram_size=24 * 1024, address_bits=32),
    (0, 8): Npu("u55", 256, address_bits=32),
    (1, 8): Npu("u65", 256),
    (1, 9): Npu("u65", 512, weight_streams=2),
    (2, 7): Npu("u85", 128, shram_size=2048),
    (2, 8): Npu("u85", 256, shram_size=2048),
    (2, 9): Npu("u85", 512, weight_streams=2, shram_size=2048),
    (2, 10): Npu("u85", 1024, weight_streams=4, shram_size=2048),
    (2, 11): Npu("u85", 2048, weight_streams=4, shram_size=2048),
}


@dataclass(frozen=True)
class Payload:
    npu: Npu
    commands: bytes
    separate_io: bool = False  # inputs lie one after another in region 3, and outputs in region 4


def read_payload(payload: bytes) -> Payload:
    """Takes the `COP1` or `COP2` wrapping off a command stream."""
    if payload[:4] not in (b"COP1", b"COP2"):
        raise StreamError(f"the Ethos-U payload starts with {payload[:4]!r}, not with COP1 or COP2")
    return _read_cop1(payload) if payload[:4] == b"COP1" else _read_cop2(payload)


def _read_cop1(payload: bytes) -> Payload:
    npu, position = None, 4
    while True:
        action, high, low = struct.unpack("<BBH", _cut(payload, position, 4))
        position += 4
        if action == 1:
            npu = _identify(_cut(payload, position, 8)[:4])
            position += 8
        elif action == 2:
            if npu is None:
                raise StreamError("the Ethos-U payload does not say which NPU it was compiled for")
            return Payload(npu, _cut(payload, position, 4 * (high << 16 | low)))
        elif action not in (3, 4, 5):  # two requests for debug output, and the no-op
            raise StreamError(
                f"the Ethos-U payload has an unknown driver action {action} at byte {position - 4}"
            )


def _read_cop2(payload: bytes) -> Payload:
    kind, size = struct.unpack("<II", _cut(payload, 16, 8))
    entry = _cut(payload, 24, size)
    metadata_size, magic, configuration, features = struct.unpack("<I4s8x4s4xI", _cut(entry, 0, 28))
    if kind != 1 or magic != b"VEUM":
        raise StreamError("the COP2 payload does not begin with a command stream from Vela")
    commands = _cut(entry, 4 + metadata_size, size - 4 - metadata_size)
    return Payload(_identify(configuration), commands, separate_io=bool(features & 2))


def _cut(data: bytes, start: int, size: int) -> bytes:
    if size < 0 or start + size > len(data):
        raise StreamError(
            f"the Ethos-U payload is truncated: it has {len(data)} bytes and needs {start + size}"
        )
    return data[start : start + size]


def _identify(configuration: bytes) -> Npu:
    word = int.from_bytes(configuration, "little")
    product, log_macs = word >> 28, word & 15
    if (product, log_macs) not in _NPUS:
        raise StreamError(f"the Ethos-U payload is for an unknown NPU (configuration word {word:#010x})")
    return _NPUS[product, log_macs]
