"""What the registers of an Ethos-U85 ask of the datapath."""

import dataclasses
import math

from qjax.emulator.datapath.activation import Activation
from qjax.emulator.datapath.convolution import Convolution, MatrixProduct
from qjax.emulator.datapath.elementwise import Elementwise, Mode, Operand
from qjax.emulator.datapath.operation import Accumulators, Compute, Operation, Output
from qjax.emulator.datapath.pooling import Load, Pool, Pooling
from qjax.emulator.datapath.resizing import Resize, Sampling
from qjax.emulator.datapath.scaling import Rounding, Scale
from qjax.emulator.datapath.transfers import Step
from qjax.emulator.decoder import MAX_PRODUCTS, Decoder
from qjax.emulator.memory import FeatureMap, Shadow
from qjax.emulator.registers import COMMON_OPERATIONS, COMMON_REGISTERS, DATA_FOLLOWS, numbered, signed
from qjax.emulator.stream import NotEmulated, Npu, StreamError
from qjax.emulator.u85.feature_maps import FeatureMaps
from qjax.emulator.u85.output import decode_output, output_assumptions, scale_of
from qjax.emulator.u85.transfers import decode_transfer
from qjax.emulator.u85.weights import Traversal, decode_kernel, decode_scales

_FROM_ZERO, _FROM_KEPT, _FROM_IFM2 = range(3)  # where the accumulators start
_BILINEAR, _REPLICATE, _NEAREST = range(3)
_NO_POOLING, _ARG_MAX_X, _ARG_MAX_Y = 4, 6, 7
_POOLINGS = {
    0: Pooling.MAX,
    1: Pooling.AVERAGE,
    2: Pooling.DEPTH_SUM,
    3: Pooling.SUM,
    5: Pooling.MIN,
    _ARG_MAX_X: Pooling.ARG_MAX,
    _ARG_MAX_Y: Pooling.ARG_MAX,
}
_MICRO_BLOCKS = ((1, 1), (1, 2), (1, 4), (2, 2), (2, 4), (4, 4))
_UNARY = (Mode.ABS, Mode.CLZ, Mode.NOT)


class U85Decoder(Decoder):
    OPERATIONS = COMMON_OPERATIONS | {7: "RESIZE", DATA_FOLLOWS | 0x100: "BRANCH"}
    REGISTERS = COMMON_REGISTERS | {
        0x108: "IFM_BROADCAST",
        **numbered(0x12A, "X_SCALE_N_M1 Y_SCALE_N_M1 X_OFFSET Y_OFFSET", "RESIZE_"),
        0x12E: "WEIGHT_FORMAT",
        0x134: "DMA0_IDX_REGION",
        **numbered(DATA_FOLLOWS | 0x25, "IFM_SCALE IFM2_SCALE OP_SCALAR"),
        **numbered(DATA_FOLLOWS | 0x33, "SRC_STRIDE0 SRC_STRIDE1 DST_STRIDE0 DST_STRIDE1", "DMA0_"),
        **numbered(DATA_FOLLOWS | 0x37, "IDX IDX_MAX IDX_SKIP1", "DMA0_"),
        **numbered(DATA_FOLLOWS | 0x92, "WEIGHT2_BASE WEIGHT2_LENGTH WEIGHT3_BASE WEIGHT3_LENGTH"),
        **numbered(DATA_FOLLOWS | 0x96, "RESIZE_X_STEP RESIZE_Y_STEP"),
    }
    ELEMENT_SIZES = 4

    def __init__(self, npu: Npu, shadow: Shadow) -> None:
        super().__init__(npu, shadow)
        self._maps = FeatureMaps(self)

    def transfer(self, number: int) -> Step:
        return decode_transfer(self, number)

    def operation(self, name: str, parameter: int) -> Operation:
        if name == "BRANCH":
            raise NotEmulated("branches, which Vela makes of TOSA's conditions and loops, are not emulated")
        compute: Compute
        accumulators = Accumulators()
        if name == "ELEMENTWISE":
            compute, scale = self._elementwise(parameter)
            output = decode_output(self, self._maps, scale)
        elif name == "RESIZE":
            compute = self._resize(parameter)
            output = decode_output(self, self._maps, scale_of(self.registers, "OFM"))
        else:
            compute, accumulators, output = self._accumulation(name, parameter)
        assumptions = (*self._assumptions(compute, accumulators), *output_assumptions(self.registers, output))
        return Operation(compute, output, accumulators, assumptions)

    def _assumptions(self, compute: Compute, accumulators: Accumulators) -> list[str]:
        found = []
        mode = compute.mode if isinstance(compute, Pool | Elementwise) else None
        if isinstance(compute, Pool) and mode is Pooling.AVERAGE and compute.window.kernel_size != (1, 1):
            found.append("an average pool up to 8x8 divides as TFLM does, to the nearest and away from zero")
        if mode is Pooling.ARG_MAX:
            found.append("an arg max gives the first of equal values")
        if isinstance(compute, Elementwise) and self._ignores_a_scale(compute):
            found.append(
                "a product, a quotient and an operation on 32-bit values ignore their inputs' scales"
            )
        if mode is Mode.DIV:
            found.append("a division rounds towards zero, and gives -1 for a divisor of 0")
        if accumulators.bits and mode is None and compute.magnitude > 1 << accumulators.bits - 1:
            found.append(f"a {accumulators.bits}-bit accumulator that overflows keeps its low bits")
        return found

    def _ignores_a_scale(self, compute: Elementwise) -> bool:
        """Vela knows that the NPU cannot apply these, but writes them for int32 tensors that have a scale."""
        pairs = zip(("IFM", "IFM2"), compute.operands, strict=False)
        return any(
            not operand.scale and not scale_of(self.registers, name).is_identity for name, operand in pairs
        )

    def _accumulation(self, name: str, parameter: int) -> tuple[Compute, Accumulators, Output]:
        """A convolution or a pool. Its sums can start from earlier ones, and be left for the next."""
        registers = self.registers
        bits = 48 if registers.choice("ACC_FORMAT", 0, 2, options=2) else 32
        source = registers.choice("ACC_FORMAT", 4, 2, options=3)
        start = self._start(source)
        compute: Compute
        if name == "POOL" and parameter == _NO_POOLING:
            if start is None:
                raise NotEmulated(
                    "a pool without an input, whose accumulators start at zero, is not emulated"
                )
            compute, start = Load(start), None
        else:
            self._maps.require_in_memory("IFM")
            if name == "POOL":
                compute = self._pool(parameter)
            elif name == "CONV" and parameter & 1:
                if source == _FROM_IFM2:
                    raise StreamError("the IFM2 cannot be both the weights and the start of the accumulators")
                compute = self._matrix_product()
            else:
                compute = self._convolution(depthwise=name == "DEPTHWISE")
        keeps = registers.field("ACC_FORMAT", 6)
        mode = compute.mode if isinstance(compute, Pool) else None
        if mode in (Pooling.AVERAGE, Pooling.ARG_MAX) and (start or keeps):
            raise NotEmulated(f"an {mode.name} pool whose accumulators are handed on is not emulated")
        if keeps:
            output = Output(self._maps.keep_accumulators(), Scale(), Activation())
        elif mode == Pooling.AVERAGE:
            # Its divider takes the place of the scale. Vela 4.1 leaves the count's reciprocal there, and 5.2 a 1.
            output = decode_output(self, self._maps, Scale())
        else:
            scale = self._index_scale() if mode == Pooling.ARG_MAX else self._output_scale(bits)
            output = decode_output(self, self._maps, scale)
        return compute, Accumulators(bits, start), output

    def _start(self, source: int) -> FeatureMap | None:
        kept = self._maps.take_accumulators()
        if source == _FROM_ZERO:
            return None
        if source == _FROM_IFM2:
            return self._maps.in_memory("IFM2", self.ofm_shape)
        if kept is None:
            raise NotEmulated("it continues from accumulators that the operation before it did not keep")
        if kept.shape != self.ofm_shape:
            raise StreamError(f"it continues from accumulators of another shape, {kept}")
        return kept

    def _output_scale(self, accumulator_bits: int) -> Scale:
        """With the bias, for each channel or for all. The rounding is always the register's."""
        scale = scale_of(self.registers, "OFM")
        if self.registers.field("OFM_PRECISION", 8):
            return scale
        bias, multiplier, shift = decode_scales(self.constants("SCALE"), self.ofm_shape[2], accumulator_bits)
        return dataclasses.replace(scale, multiplier=multiplier, shift=shift, bias=bias)

    def _index_scale(self) -> Scale:
        """An arg max leaves its index 16 bits up. What lies below is not published, so it has to be cut off."""
        scale = scale_of(self.registers, "OFM")
        cuts = scale.rounding in (Rounding.FLOOR, Rounding.TRUNCATE)
        if not (
            self.registers.field("OFM_PRECISION", 8) and cuts and (scale.multiplier, scale.shift) == (1, 16)
        ):
            raise NotEmulated("an arg max whose result is more than its index is not emulated")
        return Scale()

    def _convolution(self, depthwise: bool) -> Convolution:
        registers, window = self.registers, self.convolution_window(depthwise)
        if registers.field("KERNEL_STRIDE", 5):
            raise NotEmulated("weights in sub-kernels of 4x4 are not emulated")
        order = Traversal(
            shape=(self.ofm_shape[2], *window.kernel_size, 1 if depthwise else window.ifm.shape[2]),
            macs=self.npu.macs,
            decoders=self.npu.weight_streams,
            output_block=registers.field("OFM_BLK_DEPTH_M1", 0, 10) + 1,
            micro_block=_MICRO_BLOCKS[registers.choice("ACC_FORMAT", 8, 3, len(_MICRO_BLOCKS))],
            stride=window.stride,
            dilation=window.dilation,
            input_bits=8 * window.ifm.dtype.itemsize,
            depthwise=depthwise,
            part_kernel_first=not depthwise and bool(registers.field("KERNEL_STRIDE", 2)),
            sparse=bool(registers.field("WEIGHT_FORMAT", 4)),
            fast=bool(registers.field("WEIGHT_FORMAT", 0)),
        )
        streams = tuple(self.constants("WEIGHT", number) for number in range(order.streams))
        return Convolution(window, self.kernel(window.ifm, decode_kernel, streams, order), depthwise)

    def _matrix_product(self) -> MatrixProduct:
        window = self.convolution_window(depthwise=False)
        if window.extent != (1, 1):
            raise StreamError(f"weights in the IFM2 make a 1x1 kernel, and this is {window}")
        if math.prod(self.ofm_shape) * window.ifm.shape[2] > MAX_PRODUCTS:
            raise NotEmulated(f"a product of {window.ifm} with {self.ofm_shape[2]} columns is too large")
        weights = self._maps.in_memory("IFM2", (1, self.ofm_shape[2], window.ifm.shape[2]))
        if weights.dtype.itemsize != window.ifm.dtype.itemsize:
            raise StreamError(f"a matrix product cannot take {window.ifm.dtype} with {weights.dtype}")
        return MatrixProduct(window, weights)

    def _pool(self, code: int) -> Pool:
        if code not in _POOLINGS:
            raise StreamError(f"there is no pooling mode {code}")
        mode, channels = _POOLINGS[code], self.ofm_shape[2]
        if mode == Pooling.DEPTH_SUM and channels > 1:
            raise NotEmulated("a sum over the depth that has several output channels is not emulated")
        window = self.window(self.registers["IFM_DEPTH_M1"] + 1 if mode == Pooling.DEPTH_SUM else channels)
        if window.ifm.dtype.itemsize == 8:
            raise StreamError("a pool cannot take a 64-bit IFM")
        if mode == Pooling.AVERAGE and max(window.extent) > 8:
            raise NotEmulated(f"an average pool beyond 8x8 is not emulated, and this is of {window}")
        if mode == Pooling.ARG_MAX and window.extent[0 if code == _ARG_MAX_X else 1] > 1:
            raise NotEmulated(f"an arg max over two axes is not emulated, and this is of {window}")
        return Pool(window, mode, channels)

    def _resize(self, code: int) -> Resize:
        registers, (height, width, depth) = self.registers, self.ofm_shape
        if code > _NEAREST:
            raise StreamError(f"there is no resizing mode {code}")
        shape = registers["KERNEL_HEIGHT_M1"] + 1, registers["KERNEL_WIDTH_M1"] + 1, depth
        ifm = self._maps.in_memory("IFM", shape)
        if ifm.dtype.itemsize >= 4:
            raise StreamError(f"a resize cannot take a {8 * ifm.dtype.itemsize}-bit IFM")
        if code == _REPLICATE and shape[:2] != (1, 1):
            raise NotEmulated(f"a resize that replicates more than one pixel is not emulated: {ifm}")
        rows, columns = self._sampling("Y", "HEIGHT", height), self._sampling("X", "WIDTH", width)
        return Resize(ifm, rows, columns, bilinear=code == _BILINEAR)

    def _sampling(self, axis: str, extent: str, count: int) -> Sampling:
        registers, name = self.registers, f"RESIZE_{axis}_STEP"
        unit = registers.field(f"RESIZE_{axis}_SCALE_N_M1", 0, 11) + 1
        step = registers.field(name, 32, 4) * unit + registers.field(name, 0, 11)
        # The register also has the distance from a block's first output to its last.
        across = registers.field(name, 36, 11) * unit + registers.field(name, 16, 11)
        block = registers.field(f"OFM_BLK_{extent}_M1", 0, 7) + 1
        if count > block and across != (block - 1) * step:
            raise StreamError(
                f"{name} has steps of {step}/{unit}, but {across}/{unit} for {block - 1} of them"
            )
        return Sampling(count, signed(registers[f"RESIZE_{axis}_OFFSET"], 12), step, unit)

    def _elementwise(self, code: int) -> tuple[Elementwise, Scale]:
        if code not in Mode.__members__.values():
            raise StreamError(f"there is no elementwise mode {code}")
        registers, mode = self.registers, Mode(code)
        first = self._maps.operand("IFM")
        sources = {"IFM": first}
        if mode not in _UNARY:  # LRELU takes its slopes from the two scales
            sources["IFM2"] = first if mode == Mode.LRELU else self._maps.operand("IFM2")
        takes_scales = mode not in (Mode.MUL, Mode.DIV) and first.dtype.itemsize < 4
        operands = tuple(
            Operand(source, scale_of(registers, name) if takes_scales else None)
            for name, source in sources.items()
        )
        scale = scale_of(registers, "OFM")
        compute = Elementwise(mode, operands, scale.rounding)
        if mode in (Mode.SHR, Mode.SHL, Mode.LSR, Mode.DIV):
            return compute, Scale()
        if mode == Mode.MUL and first.dtype.itemsize == 4:  # it only shifts
            return compute, dataclasses.replace(scale, multiplier=1)
        return compute, scale
