"""The last stage of every operation: zero point, clamp, and a table or a built-in function."""

from dataclasses import dataclass

import numpy as np

from qjax.emulator.memory import SHRAM, FeatureMap, Shadow, immediate
from qjax.emulator.stream import NotEmulated, Registers, StreamError

_TANH, _SIGMOID, _FIRST_TABLE = 3, 4, 16
_TABLE_MEMORY, _TABLE_SLOT = 2048, 256
_FORCED_TYPES: dict[int, np.dtype] = {2: np.dtype(np.uint8), 3: np.dtype(np.int8), 5: np.dtype(np.int16)}

# About 65536 * sigmoid(i / 24). Vela loads these points on NPUs without the built-in functions, and TFLM's
# int16 kernels interpolate the same ones.
# fmt: off
_SIGMOID_POINTS = np.array([
    32768, 33451, 34133, 34813, 35493, 36169, 36843, 37513, 38180, 38841, 39498, 40149, 40794, 41432, 42064,
    42688, 43304, 43912, 44511, 45102, 45683, 46255, 46817, 47369, 47911, 48443, 48964, 49475, 49975, 50464,
    50942, 51409, 51865, 52311, 52745, 53169, 53581, 53983, 54374, 54755, 55125, 55485, 55834, 56174, 56503,
    56823, 57133, 57433, 57724, 58007, 58280, 58544, 58800, 59048, 59288, 59519, 59743, 59959, 60168, 60370,
    60565, 60753, 60935, 61110, 61279, 61441, 61599, 61750, 61896, 62036, 62172, 62302, 62428, 62549, 62666,
    62778, 62886, 62990, 63090, 63186, 63279, 63368, 63454, 63536, 63615, 63691, 63765, 63835, 63903, 63968,
    64030, 64090, 64148, 64204, 64257, 64308, 64357, 64405, 64450, 64494, 64536, 64576, 64614, 64652, 64687,
    64721, 64754, 64786, 64816, 64845, 64873, 64900, 64926, 64950, 64974, 64997, 65019, 65039, 65060, 65079,
    65097, 65115, 65132, 65149, 65164, 65179, 65194, 65208, 65221, 65234, 65246, 65258, 65269, 65280, 65291,
    65301, 65310, 65319, 65328, 65337, 65345, 65352, 65360, 65367, 65374, 65381, 65387, 65393, 65399, 65404,
    65410, 65415, 65420, 65425, 65429, 65433, 65438, 65442, 65445, 65449, 65453, 65456, 65459, 65462, 65465,
    65468, 65471, 65474, 65476, 65479, 65481, 65483, 65485, 65488, 65489, 65491, 65493, 65495, 65497, 65498,
    65500, 65501, 65503, 65504, 65505, 65507, 65508, 65509, 65510, 65511, 65512, 65513, 65514, 65515, 65516,
    65517, 65517, 65518, 65519, 65520, 65520, 65521, 65522, 65522, 65523, 65523, 65524, 65524, 65525, 65525,
    65526, 65526, 65526, 65527, 65527, 65528, 65528, 65528, 65529, 65529, 65529, 65529, 65530, 65530, 65530,
    65530, 65531, 65531, 65531, 65531, 65531, 65532, 65532, 65532, 65532, 65532, 65532, 65533, 65533, 65533,
    65533, 65533, 65533, 65533, 65533, 65534, 65534, 65534, 65534, 65534, 65534, 65534, 65534, 65534, 65534,
    65535,
])
# fmt: on


@dataclass(frozen=True)
class Activation:
    zero_point: int
    low: int
    high: int
    table: np.ndarray | None = None  # the result for each value from `low` to `high`
    built_in: str | None = None

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Takes int64 values, and may overwrite them."""
        if self.built_in:
            values = _tanh(values) if self.built_in == "tanh" else _sigmoid(values)
        if self.zero_point:
            values += self.zero_point
        np.clip(values, np.int64(self.low), np.int64(self.high), out=values)
        return values if self.table is None else self.table[values - self.low]


def decode_activation(registers: Registers, ofm: FeatureMap, shadow: Shadow) -> Activation:
    function, forced = registers.field("ACTIVATION", 0, 5), registers.field("ACTIVATION", 12, 3)
    if function not in (0, _TANH, _SIGMOID, *range(_FIRST_TABLE, _FIRST_TABLE + 8)) or forced in (1, 4, 6, 7):
        raise StreamError(f"ACTIVATION has the reserved value {registers['ACTIVATION']:#x}")
    dtype = _FORCED_TYPES.get(forced, ofm.dtype)
    limits = np.iinfo(dtype)
    if dtype.itemsize == 4 and not function:  # neither the zero point nor the 16-bit limits apply
        return Activation(0, limits.min, limits.max)
    low, high = (
        min(max(immediate(registers, f"ACTIVATION_{end}", dtype), limits.min), limits.max)
        for end in ("MIN", "MAX")
    )
    low = min(low, high)
    if function >= _FIRST_TABLE:
        table = _read_table(function - _FIRST_TABLE, dtype, ofm.dtype, shadow)
        return Activation(ofm.zero_point, low, high, table[low - limits.min : high + 1 - limits.min])
    if function and dtype != np.int16:
        raise NotEmulated(
            f"the built-in tanh and sigmoid are emulated for int16 only, and the OFM is {dtype}"
        )
    return Activation(ofm.zero_point, low, high, built_in={_TANH: "tanh", _SIGMOID: "sigmoid"}.get(function))


def _read_table(slot: int, index_type: np.dtype, result_type: np.dtype, shadow: Shadow) -> np.ndarray:
    """The result for every value of `index_type`, from the lowest up."""
    size = {(1, 1): 256, (1, 4): 1024, (2, 2): 2048}.get((index_type.itemsize, result_type.itemsize))
    if size is None:
        raise StreamError(f"the NPU has no lookup table from {index_type} to {result_type}")
    address = shadow.sizes[SHRAM] - _TABLE_MEMORY + slot * _TABLE_SLOT
    data = shadow.constant("the lookup table", SHRAM, address, size)
    if index_type.itemsize == 1:
        return np.frombuffer(data, result_type)
    base, slope = np.frombuffer(data, "<i2").astype(np.int32).reshape(512, 2, 1).swapaxes(0, 1)
    interpolated = base + (slope * np.arange(128, dtype=np.int32) + 64) // 128
    return interpolated.clip(-32768, 32767).astype(np.int16).ravel()


def _interpolate(magnitude: np.ndarray, fraction_bits: int, saturated: int) -> np.ndarray:
    """The sigmoid, with `16 + fraction_bits` fractional bits."""
    index = np.minimum(magnitude >> fraction_bits, 254)
    below, above = _SIGMOID_POINTS[index], _SIGMOID_POINTS[index + 1]
    between = (below << fraction_bits) + (magnitude & (1 << fraction_bits) - 1) * (above - below)
    return np.where(magnitude >> fraction_bits > 254, saturated, between)


def _sigmoid(values: np.ndarray) -> np.ndarray:
    """From steps of 1/12288 to steps of 1/32768."""
    upper = _interpolate(np.abs(values), 9, saturated=32767 << 10) + 512 >> 10
    return np.where(values < 0, 32768 - upper, upper)


def _tanh(values: np.ndarray) -> np.ndarray:
    """From steps of 1/12288 to steps of 1/32768, as 2 sigmoid(2x) - 1."""
    upper = (_interpolate(np.abs(values), 8, saturated=65535 << 8) + 128 >> 8) - 32768
    return np.where(values < 0, -upper, upper)
