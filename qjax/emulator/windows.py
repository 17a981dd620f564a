"""Convolution, depthwise convolution and pooling: the operations that slide a window over the IFM."""

import math
from dataclasses import dataclass

import numpy as np

from qjax.emulator.memory import MAX_ELEMENTS, FeatureMap, Memory, Shadow, feature_map
from qjax.emulator.scaling import Scale, rounding_of
from qjax.emulator.stream import NotEmulated, Registers, StreamError
from qjax.emulator.weights import Kernels, Traversal, decode_scales

_NEAREST, _ZEROS = 1, 2
_MAX, _AVERAGE, _REDUCE_SUM = range(3)
_MAX_PATCH_ELEMENTS = 1 << 22
_MAX_PRODUCTS = 1 << 36  # of one operation on one sample: minutes on the fastest NPU


@dataclass(frozen=True)
class Window:
    """How a kernel moves over the IFM. Pairs are (vertical, horizontal)."""

    ifm: FeatureMap
    extent: tuple[int, int]  # dilation included
    stride: tuple[int, int]
    dilation: tuple[int, int]
    before: tuple[int, int]  # padding
    inside: tuple[int, int]  # the size of the upscaled IFM
    padded: tuple[int, int]
    upscale: int

    @property
    def kernel_size(self) -> tuple[int, int]:
        """Without the dilation."""
        return -(-self.extent[0] // self.dilation[0]), -(-self.extent[1] // self.dilation[1])

    def __str__(self) -> str:
        after = (p - i - b for p, i, b in zip(self.padded, self.inside, self.before, strict=True))
        padding = ",".join(map(str, (*self.before, *after)))
        return (
            f"{self.ifm} (kernel {self.extent[0]}x{self.extent[1]}, "
            f"stride {self.stride[0]}x{self.stride[1]}, padded {padding})"
        )

    def read(self, memory: Memory, dtype: type, padding: int = 0) -> np.ndarray:
        values = self.ifm.read(memory, dtype)
        if self.upscale == _NEAREST:
            values = values.repeat(2, 1).repeat(2, 2)
        elif self.upscale == _ZEROS:
            samples, height, width, depth = values.shape
            values, sparse = np.zeros((samples, 2 * height, 2 * width, depth), dtype), values
            values[:, ::2, ::2] = sparse
        return self.slide(values[:, : self.inside[0], : self.inside[1]], padding)

    def slide(self, values: np.ndarray, padding: int = 0) -> np.ndarray:
        """A view of samples x height x width x kernel rows x kernel columns x depth."""
        if self.padded != self.inside:
            (top, left), (height, width) = self.before, self.inside
            inner = values
            values = np.full((len(inner), *self.padded, inner.shape[3]), padding, inner.dtype)
            values[:, top : top + height, left : left + width] = inner
        values = np.ascontiguousarray(values)
        sample, row, column, channel = values.strides
        height, width = (
            (p - e) // s + 1 for p, e, s in zip(self.padded, self.extent, self.stride, strict=True)
        )
        (down, across), (kernel_down, kernel_across) = self.stride, self.dilation
        steps = (row * down, column * across, row * kernel_down, column * kernel_across)
        shape = (len(values), height, width, *self.kernel_size, values.shape[3])
        return np.ndarray(shape, values.dtype, values, strides=(sample, *steps, channel))


def _decode_window(registers: Registers, ofm: FeatureMap, depth: int, shadow: Shadow) -> Window:
    def axis(size: int, name: str, first: str, last: str, bit: int, high_bit: int) -> tuple[int, ...]:
        extent = registers[f"KERNEL_{name}_M1"] + 1
        stride = 1 + registers.field("KERNEL_STRIDE", bit) + 2 * registers.field("KERNEL_STRIDE", high_bit, 3)
        before, after = registers[f"IFM_PAD_{first}"], registers[f"IFM_PAD_{last}"]
        padded = (size - 1) * stride + extent
        dilation = 1 + registers.field("KERNEL_STRIDE", 3 + bit)
        return extent, stride, dilation, before, padded - before - after, padded

    extent, stride, dilation, before, inside, padded = zip(
        axis(ofm.shape[0], "HEIGHT", "TOP", "BOTTOM", 1, 9),
        axis(ofm.shape[1], "WIDTH", "LEFT", "RIGHT", 0, 6),
        strict=True,
    )
    products = math.prod(ofm.shape[:2]) * math.prod(extent) * depth
    if math.prod(padded) * depth > MAX_ELEMENTS or products > _MAX_PRODUCTS:
        raise NotEmulated(
            f"a kernel of {extent[0]}x{extent[1]} on {padded[0]}x{padded[1]}x{depth} is too large"
        )
    upscale = registers.choice("IFM_UPSCALE", 0, 2, options=3)
    height, width = (-(-size // 2) if upscale else size for size in inside)
    ifm = feature_map(registers, "IFM", (height, width, depth), shadow.sizes)
    return Window(ifm, extent, stride, dilation, before, inside, padded, upscale)


def _cores(registers: Registers, channels: int) -> list[tuple[str, int]]:
    """For each core that has work, its registers' suffix and its number of channels. They take turns."""
    cores = 1 + registers.choice("PARALLEL_MODE", 0, 1, options=registers.npu.cores)
    return [("1" if core else "", len(range(core, channels, cores))) for core in range(min(cores, channels))]


def _stream(registers: Registers, shadow: Shadow, kind: str, core: str) -> bytes:
    region, address = registers.field(f"{kind}_REGION", 0, 3), registers.address(f"{kind}{core}_BASE")
    size = registers.field(f"{kind}{core}_LENGTH", 0, 32)
    return shadow.constant(f"the {kind.lower()} stream", region, address, size)


def _decode_scale(registers: Registers, channels: int, shadow: Shadow) -> tuple[np.ndarray | int, Scale]:
    """The bias and the scale, for each channel or for all."""
    if registers.field("OFM_PRECISION", 8):
        return 0, Scale(*registers.scale("OFM_SCALE"), rounding_of(registers, "OFM"))
    cores = _cores(registers, channels)
    records = np.empty((3, channels), np.int64)
    for index, (core, count) in enumerate(cores):
        records[:, index :: len(cores)] = decode_scales(_stream(registers, shadow, "SCALE", core), count)
    return records[0], Scale(records[1], records[2], rounding_of(registers, "OFM"))


@dataclass(frozen=True)
class Convolution:
    window: Window
    kernel: np.ndarray  # height x width x inputs x outputs, in a float type in which every sum is exact
    depthwise: bool
    bias: np.ndarray | int
    scale: Scale
    assumption = None

    def __str__(self) -> str:
        return f"{'DEPTHWISE' if self.depthwise else 'CONV'} of {self.window}"

    @property
    def inputs(self) -> list[FeatureMap]:
        return [self.window.ifm]

    def __call__(self, memory: Memory) -> np.ndarray:
        windows = self.window.read(memory, self.kernel.dtype.type)
        if self.depthwise:
            sums = np.einsum("nyxijc,ijc->nyxc", windows, self.kernel[:, :, 0])
        else:
            sums = self._multiply_patches(windows)
        accumulators = sums.astype(np.int64)
        accumulators += self.bias
        return self.scale(accumulators)

    def _multiply_patches(self, windows: np.ndarray) -> np.ndarray:
        height, width, _, outputs = self.kernel.shape
        parts: list[tuple[slice, slice]] = [np.s_[:, :]]
        if windows.size > _MAX_PATCH_ELEMENTS:
            parts = [np.s_[y : y + 1, x : x + 1] for y in range(height) for x in range(width)]
        sums = np.zeros((math.prod(windows.shape[:3]), outputs), self.kernel.dtype)
        for rows, columns in parts:
            patches = windows[:, :, :, rows, columns].reshape(len(sums), -1)
            sums += patches @ self.kernel[rows, columns].reshape(-1, outputs)
        return sums.reshape(*windows.shape[:3], outputs)


def decode_convolution(
    registers: Registers, ofm: FeatureMap, shadow: Shadow, kernels: Kernels, *, depthwise: bool
) -> Convolution:
    channels = ofm.shape[2]
    window = _decode_window(registers, ofm, channels if depthwise else registers["IFM_DEPTH_M1"] + 1, shadow)
    if window.ifm.dtype.itemsize == 4:
        raise StreamError("a convolution cannot take a 32-bit IFM")
    cores = _cores(registers, channels)
    block = registers.field("OFM_BLK_DEPTH_M1", 0, 7) + 1
    subkernel = 4 if registers.field("KERNEL_STRIDE", 5) else 8
    streams = []
    for index, (core, count) in enumerate(cores):
        traversal = Traversal(
            shape=(count, *window.kernel_size, 1 if depthwise else window.ifm.shape[2]),
            output_block=max(1, len(range(index, block, len(cores)))),
            output_lanes=registers.npu.output_lanes,
            subkernel=(subkernel // window.dilation[0], subkernel // window.dilation[1]),
            input_bits=8 * window.ifm.dtype.itemsize,
            depthwise=depthwise,
            part_kernel_first=not depthwise and bool(registers.field("KERNEL_STRIDE", 2)),
        )
        streams.append((_stream(registers, shadow, "WEIGHT", core), traversal))
    kernel = kernels(tuple(streams), window.ifm.magnitude)
    return Convolution(window, kernel, depthwise, *_decode_scale(registers, channels, shadow))


@dataclass(frozen=True)
class Pool:
    window: Window
    mode: int
    channels: int
    bias: np.ndarray | int = 0
    scale: Scale | None = None

    def __str__(self) -> str:
        return f"{('MAX', 'AVERAGE', 'SUM')[self.mode]} POOL of {self.window}"

    @property
    def inputs(self) -> list[FeatureMap]:
        return [self.window.ifm]

    @property
    def assumption(self) -> str | None:
        if self.mode == _AVERAGE and self.scale is None:
            return "a padded average pool divides as TFLM does, to the nearest and away from zero"
        if self.mode == _REDUCE_SUM and self.channels > 1:
            return "a sum over the depth that has several output channels writes the same to each"
        return None

    def __call__(self, memory: Memory) -> np.ndarray:
        if self.mode == _MAX:
            values = _reduce(np.maximum, self.window.read(memory, np.int64, padding=-(1 << 31)))
        else:
            values = _reduce(np.add, self.window.read(memory, np.int64))
        if self.mode == _REDUCE_SUM:
            values = values.sum(axis=3, keepdims=True)
        if self.scale is not None:
            return self.scale(values + self.bias)
        if self.mode == _AVERAGE:
            present = np.ones((1, *self.window.inside, 1), np.int64)
            counts = np.maximum(_reduce(np.add, self.window.slide(present)), 1)
            return np.sign(values) * ((np.abs(values) + counts // 2) // counts)
        return values


def _reduce(operation: np.ufunc, windows: np.ndarray) -> np.ndarray:
    height, width = windows.shape[3:5]
    if height * width > 64 or windows.size < 256 * height * width:
        return operation.reduce(windows, axis=(3, 4))
    result = windows[:, :, :, 0, 0].copy()  # a pass per position is faster than NumPy's short inner loops
    for position in range(1, height * width):
        operation(result, windows[:, :, :, position // width, position % width], out=result)
    return result


def decode_pool(registers: Registers, mode: int, ofm: FeatureMap, shadow: Shadow) -> Pool:
    if mode > _REDUCE_SUM:
        raise StreamError(f"there is no pooling mode {mode}")
    depth = registers["IFM_DEPTH_M1"] + 1 if mode == _REDUCE_SUM else ofm.shape[2]
    window = _decode_window(registers, ofm, depth, shadow)
    divides = mode == _AVERAGE and window.padded != window.inside
    if divides or (mode == _MAX and not registers.field("OFM_PRECISION", 8)):
        return Pool(window, mode, ofm.shape[2])
    return Pool(window, mode, ofm.shape[2], *_decode_scale(registers, ofm.shape[2], shadow))
