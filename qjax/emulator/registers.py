"""Commands and registers, and the names that all Ethos-U NPUs give them."""

import struct
from collections.abc import Iterator, Mapping

from qjax.emulator.stream import Npu, StreamError

DATA_FOLLOWS = 0x4000
"""The bit of a command's code which says that it takes a second word."""


def numbered(first: int, names: str, prefix: str = "") -> dict[int, str]:
    """Names for consecutive codes. A dash leaves one out."""
    return {first + i: prefix + name for i, name in enumerate(names.split()) if name != "-"}


_TILES = "ZERO_POINT WIDTH0_M1 HEIGHT0_M1 HEIGHT1_M1"
_ADDRESSING = "BASE0 BASE1 BASE2 BASE3 STRIDE_X STRIDE_Y STRIDE_C"
COMMON_OPERATIONS = {
    **numbered(0, "STOP IRQ CONV DEPTHWISE - POOL ELEMENTWISE"),
    **numbered(16, "DMA_START DMA_WAIT KERNEL_WAIT PMU_MASK"),
}
COMMON_REGISTERS = {
    **numbered(0x100, "PAD_TOP PAD_LEFT PAD_RIGHT PAD_BOTTOM DEPTH_M1 PRECISION - UPSCALE", "IFM_"),
    **numbered(0x109, f"{_TILES} - - REGION", "IFM_"),
    **numbered(
        0x111, "WIDTH_M1 HEIGHT_M1 DEPTH_M1 PRECISION BLK_WIDTH_M1 BLK_HEIGHT_M1 BLK_DEPTH_M1", "OFM_"
    ),
    **numbered(0x118, "ZERO_POINT - WIDTH0_M1 HEIGHT0_M1 HEIGHT1_M1 - - REGION", "OFM_"),
    **numbered(0x120, "KERNEL_WIDTH_M1 KERNEL_HEIGHT_M1 KERNEL_STRIDE - ACC_FORMAT"),
    **numbered(0x125, "ACTIVATION ACTIVATION_MIN ACTIVATION_MAX WEIGHT_REGION SCALE_REGION"),
    **numbered(0x12F, "BLOCKDEP DMA0_SRC_REGION DMA0_DST_REGION DMA0_SIZE0 DMA0_SIZE1"),
    **numbered(0x180, f"BROADCAST - - - - PRECISION - - - {_TILES} - - REGION", "IFM2_"),
    **numbered(DATA_FOLLOWS | 0x00, _ADDRESSING, "IFM_"),
    **numbered(DATA_FOLLOWS | 0x10, _ADDRESSING, "OFM_"),
    **numbered(DATA_FOLLOWS | 0x20, "WEIGHT_BASE WEIGHT_LENGTH SCALE_BASE SCALE_LENGTH OFM_SCALE"),
    **numbered(DATA_FOLLOWS | 0x30, "SRC DST LEN", "DMA0_"),
    **numbered(DATA_FOLLOWS | 0x80, _ADDRESSING, "IFM2_"),
    **numbered(DATA_FOLLOWS | 0x90, "WEIGHT1_BASE WEIGHT1_LENGTH"),
}


def signed(value: int, bits: int) -> int:
    """The low `bits` of `value` as a two's complement number."""
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


class Registers:
    """The NPU's registers. They start at zero, and keep their values from one operation to the next."""

    def __init__(self, npu: Npu, names: Mapping[int, str]) -> None:
        self.npu, self._names = npu, names
        self._values = dict.fromkeys(names.values(), 0)

    def __getitem__(self, name: str) -> int:
        return self._values[name]

    def field(self, name: str, first: int, bits: int = 1) -> int:
        return self._values[name] >> first & (1 << bits) - 1

    def choice(self, name: str, first: int, bits: int, options: int) -> int:
        """A field of which only the first `options` values have a meaning."""
        value = self.field(name, first, bits)
        if value >= options:
            raise self.reserved(name, first, bits)
        return value

    def reserved(self, name: str, first: int, bits: int) -> StreamError:
        value = self.field(name, first, bits)
        return StreamError(f"{name} is {self[name]:#x}, which has the reserved value {value} at bit {first}")

    def address(self, name: str) -> int:
        return self.field(name, 0, self.npu.address_bits)

    def stride(self, name: str) -> int:
        return signed(self._values[name], self.npu.address_bits)

    def follow(self, commands: bytes, operations: Mapping[int, str]) -> Iterator[tuple[int, str, int]]:
        """Yields each operation's byte offset, name and parameter, with the registers as it finds them."""
        words = struct.unpack_from(f"<{len(commands) // 4}I", commands)
        index = 0
        while index < len(words):
            offset, code, value = 4 * index, words[index] & 0xFFFF, words[index] >> 16
            if code not in self._names and code not in operations:
                raise StreamError(f"the command stream has an unknown command {code:#06x} at byte {offset}")
            if code & DATA_FOLLOWS:
                index += 1
                if index == len(words):
                    break
                value = value << 32 | words[index]
            if code in self._names:
                self._values[self._names[code]] = value
            elif operations[code] == "STOP":
                return
            else:
                yield offset, operations[code], value
            index += 1
        raise StreamError("the command stream is truncated: it ends without a STOP command")
