"""Where an Ethos-U85 keeps an operation's inputs and results: in memory, in a chain, or in its accumulators."""

import enum
import math

import numpy as np

from qjax.emulator.datapath.elementwise import Scalar
from qjax.emulator.decoder import Decoder
from qjax.emulator.memory import ACCUMULATORS, MAX_ELEMENTS, FeatureMap, Shape
from qjax.emulator.registers import signed
from qjax.emulator.stream import NotEmulated, StreamError

_SCALAR = 8  # as a broadcast mode
_ACCUMULATOR_TYPE = np.dtype(np.int64)


class Storage(enum.IntEnum):
    TILES_2X2, TILES_3X1, CHAINED, NONE = range(4)


class FeatureMaps:
    """The NPU passes blocks along a chain. Whole feature maps, one operation after another, give the same."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._registers = decoder, decoder.registers
        self._held: dict[int, FeatureMap] = {}  # by region, what each of the NPU's own buffers holds

    def storage(self, name: str) -> Storage:
        storage = Storage(self._registers.field(f"{name}_PRECISION", 14, 2))
        if storage == Storage.TILES_3X1:
            raise NotEmulated(f"the {name} is in 3x1 tiles, which are not emulated")
        return storage

    def require_in_memory(self, name: str) -> None:
        if (storage := self.storage(name)) != Storage.TILES_2X2:
            raise StreamError(
                f"this operation reads its {name} from memory, but its storage is {storage.name}"
            )

    def in_memory(self, name: str, shape: Shape) -> FeatureMap:
        self.require_in_memory(name)
        return self._decoder.feature_map(name, shape)

    def operand(self, name: str) -> FeatureMap | Scalar:
        """An input of an elementwise operation."""
        decoder, storage = self._decoder, self.storage(name)
        dtype, zero_point = decoder.element_type(name), decoder.zero_point(name)
        if dtype.itemsize == 8:
            raise NotEmulated(f"an elementwise operation on a 64-bit {name} is not emulated")
        is_scalar = self._registers.choice(f"{name}_BROADCAST", 0, 4, options=_SCALAR + 1) == _SCALAR
        if is_scalar != (storage == Storage.NONE):
            raise StreamError(f"{name}_BROADCAST and {name}_PRECISION disagree on whether it is a scalar")
        if is_scalar:
            value = self._registers.field("OP_SCALAR", 0, 8 * dtype.itemsize)
            return Scalar(
                (signed(value, 8 * dtype.itemsize) if dtype.kind == "i" else value) - zero_point, dtype
            )
        shape = decoder.broadcast_shape(name)
        if storage == Storage.TILES_2X2:
            return decoder.feature_map(name, shape)
        wanted = FeatureMap.packed(self._chain_region(name), shape, dtype, zero_point)
        held = self._held.get(self._chain_region(name))
        if held is None or (math.prod(held.shape), held.dtype.itemsize) != (math.prod(shape), dtype.itemsize):
            raise StreamError(f"the {name} is {wanted} from a chain buffer that holds {held or 'nothing'}")
        return wanted

    def ofm(self, shape: Shape) -> FeatureMap:
        decoder, storage = self._decoder, self.storage("OFM")
        if storage == Storage.NONE:
            raise StreamError("the operation writes its results, but the OFM's storage is NONE")
        if storage == Storage.CHAINED:
            dtype = decoder.element_type("OFM")
            return self._hold(self._chain_region("OFM"), shape, dtype, decoder.zero_point("OFM"))
        return decoder.feature_map("OFM", shape)

    def take_accumulators(self) -> FeatureMap | None:
        """What the last operation left in them. Any that uses them next overwrites it."""
        return self._held.pop(ACCUMULATORS, None)

    def keep_accumulators(self) -> FeatureMap:
        shape = self._decoder.ofm_shape
        block = [self._registers[f"OFM_BLK_{axis}_M1"] + 1 for axis in ("HEIGHT", "WIDTH", "DEPTH")]
        if any(size > limit for size, limit in zip(shape, block, strict=True)):
            sizes = ("x".join(map(str, each)) for each in (shape, block))
            raise NotEmulated("it would keep {} accumulators, and a block has {}".format(*sizes))
        return self._hold(ACCUMULATORS, shape, _ACCUMULATOR_TYPE, 0)

    def _chain_region(self, name: str) -> int:
        return ACCUMULATORS - 1 - self._registers.field(f"{name}_REGION", 0, 3)

    def _hold(self, region: int, shape: Shape, dtype: np.dtype, zero_point: int) -> FeatureMap:
        held, sizes = FeatureMap.packed(region, shape, dtype, zero_point), self._decoder.buffer_sizes
        # As many elements must reach memory in the end.
        if math.prod(shape) > min(max(self._decoder.shadow.sizes.values()), MAX_ELEMENTS):
            raise StreamError(f"the operation would hand on {held}, which no region could take")
        sizes[region] = max(sizes.get(region, 0), math.prod(shape) * dtype.itemsize)
        self._held[region] = held
        return held
