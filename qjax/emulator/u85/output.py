"""The registers of the Ethos-U85's last stage: scales, activation, and the order in which it writes."""

import numpy as np

from qjax.emulator.datapath.activation import Activation, read_table, s_curve, table_size
from qjax.emulator.datapath.operation import AXES, Output
from qjax.emulator.datapath.scaling import Rounding, Scale
from qjax.emulator.decoder import Decoder
from qjax.emulator.memory import SHRAM, FeatureMap
from qjax.emulator.registers import Registers
from qjax.emulator.stream import StreamError
from qjax.emulator.u85.feature_maps import FeatureMaps, Storage

_ROUNDINGS = (
    Rounding.DOUBLE,
    Rounding.NATURAL,
    Rounding.DOUBLE_UP,
    Rounding.SYMMETRIC,
    Rounding.TRUNCATE,
    Rounding.FLOOR,
)
_TRANSPOSES = {0: AXES, 1: (1, 0, 2), 2: (0, 2, 1), 3: (1, 2, 0), 6: (2, 0, 1), 7: (2, 1, 0)}
_S_CURVES = {10: "tanh", 11: "sigmoid"}
# By the activation's function, the types of a table's index and of its result.
_TABLES = {
    1: ("uint8", "uint8"),
    4: ("int8", "int8"),
    5: ("int8", "int16"),
    7: ("int8", "int32"),
    8: ("int16", "int16"),
    9: ("int16", "int32"),
    **dict.fromkeys(_S_CURVES, ("int16", "int16")),
}


def scale_of(registers: Registers, name: str) -> Scale:
    """That of the `IFM`, the `IFM2` or the `OFM`. An input has only the first two roundings."""
    register = f"{name}_SCALE"
    rounding = _ROUNDINGS[registers.choice(register, 45, 3 if name == "OFM" else 1, len(_ROUNDINGS))]
    first_shift = 31 - registers.choice(register, 38, 5, options=31)
    return Scale(registers.field(register, 0, 31), registers.field(register, 32, 6), rounding, 0, first_shift)


def decode_output(decoder: Decoder, maps: FeatureMaps, scale: Scale) -> Output:
    registers = decoder.registers
    axes = _TRANSPOSES.get(registers.field("OFM_PRECISION", 11, 3))
    if axes is None:
        raise registers.reserved("OFM_PRECISION", 11, 3)
    reverse = registers.field("OFM_PRECISION", 9, 2)
    if (axes != AXES) + bool(reverse) + (maps.storage("OFM") == Storage.CHAINED) > 1:
        raise StreamError("the OFM can be transposed, reversed or chained, but only one of those")
    # The OFM's size is given before the transposition, and its tiles and strides after it.
    height, width, depth = (decoder.ofm_shape[axis] for axis in axes)
    ofm = maps.ofm((height, width, depth))
    return Output(ofm, scale, _activation(decoder, ofm), axes, reverse - 1 if reverse else None)


def output_assumptions(registers: Registers, output: Output) -> list[str]:
    if function := _S_CURVES.get(registers.field("ACTIVATION", 0, 5)):
        return [f"the int16 {function} interpolates its table as TFLM does"]
    if output.activation.limits is None and output.ofm.dtype.itemsize < 4:
        return ["a result that is not clamped keeps its low bits"]
    if output.activation.limits and output.activation.table is None and output.ofm.dtype.itemsize >= 4:
        return ["the 16-bit limits of a wider result are signed if it is"]
    return []


def _activation(decoder: Decoder, ofm: FeatureMap) -> Activation:
    registers = decoder.registers
    function, clamps = registers.field("ACTIVATION", 0, 5), not registers.field("ACTIVATION", 12)
    if not function:
        return Activation(ofm.zero_point, decoder.limits(ofm.dtype) if clamps else None)
    if function not in _TABLES:
        raise registers.reserved("ACTIVATION", 0, 5)
    index_type, result_type = map(np.dtype, _TABLES[function])
    if result_type != ofm.dtype:
        raise StreamError(f"the lookup table gives {result_type}, and the OFM is {ofm.dtype}")
    size = table_size(index_type, result_type)
    data = decoder.shadow.constant(
        "the lookup table", SHRAM, registers.field("ACTIVATION", 5, 3) * size, size
    )
    limits = decoder.limits(index_type) if clamps else (np.iinfo(index_type).min, np.iinfo(index_type).max)
    if function in _S_CURVES:
        return s_curve(_S_CURVES[function], data, ofm.zero_point, limits)
    return Activation.through(read_table(data, index_type, result_type), index_type, ofm.zero_point, limits)
