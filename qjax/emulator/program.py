"""Decodes a command stream once, into steps that then run on any number of samples."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qjax.emulator.activation import Activation, decode_activation
from qjax.emulator.elementwise import Elementwise, decode_elementwise
from qjax.emulator.memory import CONSTANTS, SHRAM, FeatureMap, Memory, Shadow, Span, feature_map
from qjax.emulator.stream import NotEmulated, Registers, StreamError, operations, read_payload
from qjax.emulator.weights import Kernels, joined_kernel
from qjax.emulator.windows import Convolution, Pool, decode_convolution, decode_pool

MAX_REGION_SIZE = 1 << 28
_ELEMENTS_IN_CACHE = 1 << 16

Observer = Callable[[np.ndarray], None]
"""Is shown what each operation writes, with one row for each sample."""


@dataclass(frozen=True)
class _Operation:
    compute: Convolution | Pool | Elementwise
    activation: Activation
    ofm: FeatureMap

    def __str__(self) -> str:
        return f"{self.compute} to {self.ofm}"

    def run(self, memory: Memory, samples: int) -> None:
        elements = max(math.prod(each.shape) for each in (self.ofm, *self.compute.inputs))
        step = max(1, _ELEMENTS_IN_CACHE // elements)
        for start in range(0, samples, step):
            some = {region: rows[start : start + step] for region, rows in memory.items()}
            some[CONSTANTS] = memory[CONSTANTS]
            self.ofm.write(some, self.activation(self.compute(some)))


@dataclass(frozen=True)
class _Transfer:
    source: Span
    destination: Span
    constants: np.ndarray | None  # what it moves, where that is the same for every sample

    def run(self, memory: Memory, samples: int) -> None:
        moved = self.source.view(memory) if self.constants is None else self.constants
        self.destination.view(memory)[...] = moved


@dataclass(frozen=True)
class Program:
    """A decoded command stream, every access of which lies within its region."""

    accelerator: str
    assumptions: tuple[str, ...]  # arithmetic that the stream leaves to the silicon
    sizes: Mapping[int, int]
    _constants: np.ndarray
    _steps: tuple[_Operation | _Transfer, ...]

    @property
    def operations(self) -> list[str]:
        """What the registers ask for, as one line for each operation."""
        return [str(step) for step in self._steps if isinstance(step, _Operation)]

    def run(self, memory: Memory, observe: Observer | None = None) -> None:
        """Runs in place. `memory` has a contiguous uint8 array of samples x bytes for each region in `sizes`."""
        samples = len(next(iter(memory.values())))
        for region, size in self.sizes.items():
            rows = memory.get(region)
            is_bytes = rows is not None and rows.dtype == np.uint8 and rows.flags.c_contiguous
            if not is_bytes or memory[region].shape != (samples, size):
                raise StreamError(f"region {region} must be a contiguous uint8 array of {samples}x{size}")
        if samples:
            for step in self._steps:
                step.run({**memory, CONSTANTS: self._constants}, samples)
                if observe and isinstance(step, _Operation):
                    for span in step.ofm.spans:
                        observe(span.view(memory))


def decode(
    payload: bytes,
    constants: bytes,
    sizes: Mapping[int, int],
    results: Sequence[tuple[int, int, int]] | None = None,
) -> Program:
    """Decodes a driver payload whose region 0 is `constants`, and whose other regions have `sizes` in bytes.

    `results` lists the (region, address, size) of all that will be read after a run; by default, everything.
    """
    for region, size in sizes.items():
        if not (0 < region < 8 and 0 <= size <= MAX_REGION_SIZE):
            raise NotEmulated(
                f"region {region} of {size} bytes is beyond the limit of {MAX_REGION_SIZE} bytes"
            )
    stream = read_payload(payload)
    registers = Registers(stream.npu)
    shadow = Shadow(constants, {**sizes, SHRAM: stream.npu.shram_size})
    kernels = functools.cache(joined_kernel)  # The stripes of a cascade share their weight streams.
    steps: dict[int, _Operation | _Transfer] = {}
    for number, (offset, name, parameter) in enumerate(operations(stream.commands, registers), start=1):
        try:
            if name == "DMA_START":
                steps[number] = _decode_transfer(registers, shadow, number)
            elif name in ("CONV", "DEPTHWISE", "POOL", "ELEMENTWISE"):
                steps[number] = _decode_operation(name, parameter, registers, shadow, kernels)
                shadow.needed.add(number)
            # The others wait or signal, which changes nothing where operations run one after another.
        except StreamError as error:
            raise type(error)(f"{name} at byte {offset} of the command stream: {error}") from None
    for region, address, size in [(r, 0, size) for r, size in sizes.items()] if results is None else results:
        span = Span(region, address, (size,))
        span.check("a result", shadow.sizes)
        shadow.note_read(span)
    return Program(
        accelerator=stream.npu.name,
        assumptions=_assumptions([step for step in steps.values() if isinstance(step, _Operation)]),
        sizes=dict(sizes),
        _constants=np.frombuffer(constants, np.uint8)[None],
        _steps=tuple(step for number, step in steps.items() if number in shadow.needed),
    )


def _decode_operation(
    name: str, mode: int, registers: Registers, shadow: Shadow, kernels: Kernels
) -> _Operation:
    height, width, depth = (registers[f"OFM_{axis}_M1"] + 1 for axis in ("HEIGHT", "WIDTH", "DEPTH"))
    ofm = feature_map(registers, "OFM", (height, width, depth), shadow.sizes)
    compute: Convolution | Pool | Elementwise
    if name == "ELEMENTWISE":
        compute = decode_elementwise(registers, mode, ofm, shadow)
    elif name == "POOL":
        compute = decode_pool(registers, mode, ofm, shadow)
    else:
        compute = decode_convolution(registers, ofm, shadow, kernels, depthwise=name == "DEPTHWISE")
    activation = decode_activation(registers, ofm, shadow)
    for ifm in compute.inputs:
        for span in ifm.spans:
            shadow.note_read(span)
    for span in ofm.spans:
        shadow.note_write(span)
    return _Operation(compute, activation, ofm)


def _decode_transfer(registers: Registers, shadow: Shadow, number: int) -> _Transfer:
    dimensions = {end: registers.choice(f"DMA0_{end}_REGION", 9, 2, options=3) for end in ("SRC", "DST")}
    length = registers.address("DMA0_LEN")
    rows = registers["DMA0_SIZE0"] if max(dimensions.values()) > 0 else 1
    planes = registers["DMA0_SIZE1"] if max(dimensions.values()) > 1 else 1
    if not length * rows * planes:
        raise StreamError("the transfer is empty")

    def span(end: str) -> Span:
        internal = registers.field(f"DMA0_{end}_REGION", 8)
        row_skip = registers.stride("DMA0_SKIP0") if dimensions[end] > 0 else 0
        plane_skip = registers.stride("DMA0_SKIP1") if dimensions[end] > 1 else rows * row_skip
        return Span(
            region=SHRAM if internal else registers.field(f"DMA0_{end}_REGION", 0, 3),
            address=registers.address(f"DMA0_{end}"),
            shape=(planes, rows, length),
            strides=(rows * length + plane_skip, length + row_skip, 1),
        )

    source, destination = span("SRC"), span("DST")
    source.check("the source", shadow.sizes)
    destination.check_writable("the destination", shadow.sizes)
    if shadow.is_constant(source):
        return _Transfer(source, destination, shadow.transfer_constants(number, source, destination))
    if SHRAM in (source.region, destination.region):
        raise StreamError("only constants can pass through SHRAM")
    shadow.note_read(source)
    shadow.note_write(destination)
    shadow.needed.add(number)
    return _Transfer(source, destination, None)


def _assumptions(steps: list[_Operation]) -> tuple[str, ...]:
    found = [step.compute.assumption for step in steps if step.compute.assumption]
    built_in = filter(None, (step.activation.built_in for step in steps))
    found += [f"the built-in int16 {name} interpolates the table that TFLM uses" for name in built_in]
    return tuple(dict.fromkeys(found))
