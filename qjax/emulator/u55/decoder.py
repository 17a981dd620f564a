"""What the registers of an Ethos-U55 or U65 ask of the datapath."""

import numpy as np

from qjax.emulator.datapath.activation import Activation, read_table, s_curve, table_size
from qjax.emulator.datapath.convolution import Convolution
from qjax.emulator.datapath.elementwise import Elementwise, Mode, Operand, Scalar
from qjax.emulator.datapath.operation import Compute, Operation, Output
from qjax.emulator.datapath.pooling import Pool, Pooling
from qjax.emulator.datapath.scaling import Rounding, Scale
from qjax.emulator.datapath.transfers import Transfer
from qjax.emulator.decoder import Decoder
from qjax.emulator.memory import SHRAM, FeatureMap, Span
from qjax.emulator.registers import COMMON_OPERATIONS, COMMON_REGISTERS, DATA_FOLLOWS, numbered
from qjax.emulator.stream import NotEmulated, StreamError
from qjax.emulator.u55.built_in import built_in_table
from qjax.emulator.u55.weights import Traversal, decode_scales, joined_kernel

_ROUNDINGS = (Rounding.DOUBLE, Rounding.TRUNCATE, Rounding.NATURAL)
_POOLINGS = (Pooling.MAX, Pooling.SUM, Pooling.DEPTH_SUM)
_BUILT_IN = {3: "tanh", 4: "sigmoid"}
_TABLES = range(16, 24)
_TABLE_MEMORY, _TABLE_SLOT = 2048, 256  # at the end of SHRAM
_FORCED_TYPES: dict[int, np.dtype] = {2: np.dtype(np.uint8), 3: np.dtype(np.int8), 5: np.dtype(np.int16)}


class U55Decoder(Decoder):
    OPERATIONS = COMMON_OPERATIONS
    REGISTERS = COMMON_REGISTERS | {
        0x10D: "IFM_IB_END",
        0x123: "PARALLEL_MODE",
        0x12D: "AB_START",
        0x181: "IFM2_SCALAR",
        0x18D: "IFM2_IB_START",
        **numbered(DATA_FOLLOWS | 0x25, "OPA_SCALE OPB_SCALE"),
        **numbered(DATA_FOLLOWS | 0x33, "DMA0_SKIP0 DMA0_SKIP1"),
        **numbered(DATA_FOLLOWS | 0x92, "SCALE1_BASE SCALE1_LENGTH"),
    }
    ELEMENT_SIZES = 3

    def operation(self, name: str, parameter: int) -> Operation:
        ofm = self.feature_map("OFM", self.ofm_shape)
        compute: Compute
        if name == "ELEMENTWISE":
            compute, scale = self._elementwise(parameter, ofm)
        elif name == "POOL":
            compute, scale = self._pool(parameter)
        else:
            compute, scale = self._convolution(depthwise=name == "DEPTHWISE"), self._output_scale()
        output = Output(ofm, scale, self._activation(ofm))
        return Operation(compute, output, assumptions=self._assumptions(compute))

    def transfer(self, number: int) -> Transfer:
        registers = self.registers
        dimensions = {end: 1 + registers.choice(f"DMA0_{end}_REGION", 9, 2, 3) for end in ("SRC", "DST")}
        _, rows, length = shape = self.transfer_shape(max(dimensions.values()))

        def span(end: str) -> Span:
            row_skip = registers.stride("DMA0_SKIP0") if dimensions[end] > 1 else 0
            plane_skip = registers.stride("DMA0_SKIP1") if dimensions[end] > 2 else rows * row_skip
            return self.transfer_end(end, shape, rows * length + plane_skip, length + row_skip)

        return self.copy(number, span("SRC"), span("DST"))

    def _assumptions(self, compute: Compute) -> tuple[str, ...]:
        found = []
        if isinstance(compute, Pool) and compute.mode == Pooling.AVERAGE:
            found.append("a padded average pool divides as TFLM does, to the nearest and away from zero")
        if isinstance(compute, Pool) and compute.mode == Pooling.DEPTH_SUM and self.ofm_shape[2] > 1:
            found.append("a sum over the depth that has several output channels writes the same to each")
        if function := _BUILT_IN.get(self.registers.field("ACTIVATION", 0, 5)):
            found.append(f"the built-in int16 {function} interpolates the table that TFLM uses")
        return tuple(found)

    def _rounding(self, name: str) -> Rounding:
        return _ROUNDINGS[self.registers.choice(f"{name}_PRECISION", 14, 2, len(_ROUNDINGS))]

    def _multiplier_and_shift(self, name: str) -> tuple[int, int]:
        return self.registers.field(name, 0, 32), self.registers.field(name, 32, 6)

    def _channels_of_cores(self) -> list[int]:
        """For each core that has work, its number of output channels. They take turns."""
        channels = self.ofm_shape[2]
        cores = 1 + self.registers.choice("PARALLEL_MODE", 0, 1, options=self.npu.weight_streams)
        return [len(range(core, channels, cores)) for core in range(min(cores, channels))]

    def _output_scale(self) -> Scale:
        """With the bias, for each channel or for all."""
        if self.registers.field("OFM_PRECISION", 8):
            return Scale(*self._multiplier_and_shift("OFM_SCALE"), self._rounding("OFM"))
        counts = self._channels_of_cores()
        records = np.empty((3, sum(counts)), np.int64)
        for core, count in enumerate(counts):
            records[:, core :: len(counts)] = decode_scales(self.constants("SCALE", core), count)
        bias, multiplier, shift = records
        return Scale(multiplier, shift, self._rounding("OFM"), bias)

    def _convolution(self, depthwise: bool) -> Convolution:
        registers, window = self.registers, self.convolution_window(depthwise)
        counts = self._channels_of_cores()
        block = registers.field("OFM_BLK_DEPTH_M1", 0, 7) + 1
        subkernel = 4 if registers.field("KERNEL_STRIDE", 5) else 8
        streams = []
        for core, count in enumerate(counts):
            traversal = Traversal(
                shape=(count, *window.kernel_size, 1 if depthwise else window.ifm.shape[2]),
                output_block=max(1, len(range(core, block, len(counts)))),
                output_lanes=4 if self.npu.macs == 32 else 8,
                subkernel=(subkernel // window.dilation[0], subkernel // window.dilation[1]),
                input_bits=8 * window.ifm.dtype.itemsize,
                depthwise=depthwise,
                part_kernel_first=not depthwise and bool(registers.field("KERNEL_STRIDE", 2)),
            )
            streams.append((self.constants("WEIGHT", core), traversal))
        return Convolution(window, self.kernel(window.ifm, joined_kernel, tuple(streams)), depthwise)

    def _pool(self, code: int) -> tuple[Pool, Scale]:
        if code >= len(_POOLINGS):
            raise StreamError(f"there is no pooling mode {code}")
        mode, channels = _POOLINGS[code], self.ofm_shape[2]
        window = self.window(self.registers["IFM_DEPTH_M1"] + 1 if mode == Pooling.DEPTH_SUM else channels)
        if mode == Pooling.SUM and window.padded != window.inside:  # only then does the NPU itself divide
            return Pool(window, Pooling.AVERAGE, channels), Scale()
        if mode == Pooling.MAX and not self.registers.field("OFM_PRECISION", 8):
            return Pool(window, mode, channels), Scale()
        return Pool(window, mode, channels), self._output_scale()

    def _elementwise(self, code: int, ofm: FeatureMap) -> tuple[Elementwise, Scale]:
        if code > Mode.SHL:
            raise StreamError(f"there is no elementwise mode {code}")
        mode, rounding, ifm = Mode(code), self._rounding("OFM"), self.feature_map("IFM", ofm.shape)
        multiplier, shift = self._multiplier_and_shift("OFM_SCALE")
        if 4 in (ifm.dtype.itemsize, ofm.dtype.itemsize):  # 32-bit operations only shift
            multiplier = 1
        scale = Scale(multiplier, shift, rounding)
        operands: tuple[Operand, ...]
        if mode == Mode.LRELU:
            operands = Operand(ifm), Operand(ifm, scale)
        elif mode in (Mode.ABS, Mode.CLZ):
            operands = (Operand(ifm),)
        else:
            sources = [ifm, self._second_input()][:: -1 if self.registers.field("IFM2_BROADCAST", 6) else 1]
            is_scaled = mode in (Mode.ADD, Mode.SUB) and ofm.dtype.itemsize < 4
            operands = tuple(map(Operand, sources, self._input_scales(ifm) if is_scaled else (None, None)))
        scales_result = mode in (Mode.MUL, Mode.ADD, Mode.SUB, Mode.ABS)
        return Elementwise(mode, operands, rounding), scale if scales_result else Scale()

    def _second_input(self) -> FeatureMap | Scalar:
        if not self.registers.field("IFM2_BROADCAST", 7):
            return self.feature_map("IFM2", self.broadcast_shape("IFM2"))
        dtype = self.element_type("IFM2")
        return Scalar(self.immediate("IFM2_SCALAR", dtype) - self.immediate("IFM2_ZERO_POINT", dtype), dtype)

    def _input_scales(self, ifm: FeatureMap) -> tuple[Scale, Scale]:
        """Those of an ADD or a SUB."""
        scaled = self.registers.choice("IFM_PRECISION", 8, 2, options=3)
        if not scaled:
            return Scale(self.registers.field("OPA_SCALE", 0, 16)), Scale(
                self.registers.field("OPB_SCALE", 0, 16)
            )
        # Both operands are shifted left for headroom. One is then scaled, and the other halved.
        headroom = 20 if ifm.dtype.itemsize == 1 else 15
        multiplier, shift = self._multiplier_and_shift("OPA_SCALE")
        one = Scale(multiplier, shift, self._rounding("IFM"), first_shift=31 - headroom)
        other = Scale(1 << headroom - 1)
        return (one, other) if scaled == 1 else (other, one)

    def _activation(self, ofm: FeatureMap) -> Activation:
        function, forced = self.registers.field("ACTIVATION", 0, 5), self.registers.field("ACTIVATION", 12, 3)
        if function not in (0, *_BUILT_IN, *_TABLES) or forced not in (0, *_FORCED_TYPES):
            raise StreamError(f"ACTIVATION has the reserved value {self.registers['ACTIVATION']:#x}")
        dtype = _FORCED_TYPES.get(forced, ofm.dtype)
        if dtype.itemsize == 4 and not function:  # neither the zero point nor the 16-bit limits apply
            return Activation(0, (np.iinfo(dtype).min, np.iinfo(dtype).max))
        if function in _TABLES:
            table = self._table(_TABLES.index(function), dtype, ofm.dtype)
            return Activation.through(table, dtype, ofm.zero_point, self.limits(dtype))
        if not function:
            return Activation(ofm.zero_point, self.limits(dtype))
        if dtype != np.int16:
            raise NotEmulated(
                f"the built-in tanh and sigmoid are emulated for int16 only, and the OFM is {dtype}"
            )
        return s_curve(_BUILT_IN[function], built_in_table(), ofm.zero_point, self.limits(dtype))

    def _table(self, slot: int, index_type: np.dtype, result_type: np.dtype) -> np.ndarray:
        if (index_type.itemsize, result_type.itemsize) not in ((1, 1), (1, 4), (2, 2)):
            raise StreamError(f"the NPU has no lookup table from {index_type} to {result_type}")
        address = self.npu.shram_size - _TABLE_MEMORY + slot * _TABLE_SLOT
        data = self.shadow.constant("the lookup table", SHRAM, address, table_size(index_type, result_type))
        return read_table(data, index_type, result_type)
