"""Reads the driver's payload, and the commands in it."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from qjax.errors import QjaxError


class StreamError(QjaxError):
    """A command stream is damaged, or asks for what the NPU cannot do."""


class NotEmulated(StreamError):
    """A command stream may be right, but is beyond what the emulator runs."""


@dataclass(frozen=True)
class Npu:
    """What differs between configurations, as far as a stream's meaning goes."""

    name: str
    cores: int = 1
    output_lanes: int = 8
    shram_size: int = 48 * 1024
    address_bits: int = 32


# Keyed by the product and the logarithm of the MACs per cycle, as the configuration word has them.
_NPUS = {
    (0, 5): Npu("ethos-u55-32", output_lanes=4, shram_size=16 * 1024),
    (0, 6): Npu("ethos-u55-64", shram_size=16 * 1024),
    (0, 7): Npu("ethos-u55-128", shram_size=24 * 1024),
    (0, 8): Npu("ethos-u55-256"),
    (1, 8): Npu("ethos-u65-256", address_bits=40),
    (1, 9): Npu("ethos-u65-512", cores=2, address_bits=40),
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
    if product == 2:
        raise NotEmulated(
            f"this command stream is for ethos-u85-{1 << log_macs}, and only Ethos-U55 and U65 streams can be "
            "executed; emulate the model from before it was compiled, which runs by operator"
        )
    if (product, log_macs) not in _NPUS:
        raise StreamError(f"the Ethos-U payload is for an unknown NPU (configuration word {word:#010x})")
    return _NPUS[product, log_macs]


def _numbered(first: int, names: str, prefix: str = "") -> dict[int, str]:
    return {first + i: prefix + name for i, name in enumerate(names.split()) if name != "-"}


_DATA_FOLLOWS = 0x4000
_TILES = "ZERO_POINT WIDTH0_M1 HEIGHT0_M1 HEIGHT1_M1"
_ADDRESSING = "BASE0 BASE1 BASE2 BASE3 STRIDE_X STRIDE_Y STRIDE_C"
OPERATIONS = _numbered(0, "STOP IRQ CONV DEPTHWISE - POOL ELEMENTWISE") | _numbered(
    16, "DMA_START DMA_WAIT KERNEL_WAIT PMU_MASK"
)
REGISTERS = {
    **_numbered(0x100, "PAD_TOP PAD_LEFT PAD_RIGHT PAD_BOTTOM DEPTH_M1 PRECISION - UPSCALE", "IFM_"),
    **_numbered(0x109, f"{_TILES} IB_END - REGION", "IFM_"),
    **_numbered(
        0x111, "WIDTH_M1 HEIGHT_M1 DEPTH_M1 PRECISION BLK_WIDTH_M1 BLK_HEIGHT_M1 BLK_DEPTH_M1", "OFM_"
    ),
    **_numbered(0x118, "ZERO_POINT - WIDTH0_M1 HEIGHT0_M1 HEIGHT1_M1 - - REGION", "OFM_"),
    **_numbered(0x120, "KERNEL_WIDTH_M1 KERNEL_HEIGHT_M1 KERNEL_STRIDE PARALLEL_MODE ACC_FORMAT"),
    **_numbered(0x125, "ACTIVATION ACTIVATION_MIN ACTIVATION_MAX WEIGHT_REGION SCALE_REGION"),
    **_numbered(0x12D, "AB_START - BLOCKDEP DMA0_SRC_REGION DMA0_DST_REGION DMA0_SIZE0 DMA0_SIZE1"),
    **_numbered(0x180, f"BROADCAST SCALAR - - - PRECISION - - - {_TILES} IB_START - REGION", "IFM2_"),
    **_numbered(_DATA_FOLLOWS | 0x00, _ADDRESSING, "IFM_"),
    **_numbered(_DATA_FOLLOWS | 0x10, _ADDRESSING, "OFM_"),
    **_numbered(_DATA_FOLLOWS | 0x20, "WEIGHT_BASE WEIGHT_LENGTH SCALE_BASE SCALE_LENGTH"),
    **_numbered(_DATA_FOLLOWS | 0x24, "OFM_SCALE OPA_SCALE OPB_SCALE"),
    **_numbered(_DATA_FOLLOWS | 0x30, "SRC DST LEN SKIP0 SKIP1", "DMA0_"),
    **_numbered(_DATA_FOLLOWS | 0x80, _ADDRESSING, "IFM2_"),
    **_numbered(_DATA_FOLLOWS | 0x90, "WEIGHT1_BASE WEIGHT1_LENGTH SCALE1_BASE SCALE1_LENGTH"),
}


def signed(value: int, bits: int) -> int:
    """The low `bits` of `value` as a two's complement number."""
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


class Registers:
    """The NPU's registers. They start at zero, and keep their values from one operation to the next."""

    def __init__(self, npu: Npu) -> None:
        self.npu = npu
        self.values = dict.fromkeys(REGISTERS.values(), 0)

    def __getitem__(self, name: str) -> int:
        return self.values[name]

    def field(self, name: str, first: int, bits: int = 1) -> int:
        return self.values[name] >> first & (1 << bits) - 1

    def choice(self, name: str, first: int, bits: int, options: int) -> int:
        """A field of which only the first `options` values have a meaning."""
        value = self.field(name, first, bits)
        if value >= options:
            raise StreamError(
                f"{name} is {self[name]:#x}, which has the reserved value {value} at bit {first}"
            )
        return value

    def address(self, name: str) -> int:
        return self.field(name, 0, self.npu.address_bits)

    def stride(self, name: str) -> int:
        return signed(self.values[name], self.npu.address_bits)

    def scale(self, name: str) -> tuple[int, int]:
        """A multiplier and a right shift."""
        return self.field(name, 0, 32), self.field(name, 32, 6)


def operations(commands: bytes, registers: Registers) -> Iterator[tuple[int, str, int]]:
    """Yields each operation's byte offset, name and parameter, with `registers` as it finds them."""
    words = struct.unpack_from(f"<{len(commands) // 4}I", commands)
    index = 0
    while index < len(words):
        code, value = words[index] & 0xFFFF, words[index] >> 16
        if code in OPERATIONS:
            if OPERATIONS[code] == "STOP":
                return
            yield 4 * index, OPERATIONS[code], value
        elif code not in REGISTERS:
            raise StreamError(f"the command stream has an unknown command {code:#06x} at byte {4 * index}")
        elif code & _DATA_FOLLOWS:
            index += 1
            if index < len(words):
                registers.values[REGISTERS[code]] = value << 32 | words[index]
        else:
            registers.values[REGISTERS[code]] = value
        index += 1
    raise StreamError("the command stream is truncated: it ends without a STOP command")
