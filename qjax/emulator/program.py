"""Decodes a command stream once, into steps that then run on any number of samples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qjax.emulator.datapath.transfers import Step, Transfer
from qjax.emulator.memory import CONSTANTS, SHRAM, Memory, Shadow, Span
from qjax.emulator.stream import NotEmulated, StreamError, read_payload
from qjax.emulator.u55.decoder import U55Decoder
from qjax.emulator.u85.decoder import U85Decoder

MAX_REGION_SIZE = 1 << 28
_WAITS_AND_SIGNALS = ("IRQ", "DMA_WAIT", "KERNEL_WAIT", "PMU_MASK")
"""They change nothing where operations run one after another."""

Observer = Callable[[np.ndarray], None]
"""Is shown what each operation writes, with one row for each sample."""


@dataclass(frozen=True)
class Program:
    """A decoded command stream, every access of which lies within its region."""

    accelerator: str
    assumptions: tuple[str, ...]  # arithmetic that the stream leaves to the silicon
    sizes: Mapping[int, int]
    _buffer_sizes: Mapping[int, int]
    _constants: np.ndarray
    _steps: tuple[Step, ...]

    @property
    def operations(self) -> list[str]:
        """What the registers ask for, as one line for each operation."""
        return [str(step) for step in self._steps if not isinstance(step, Transfer)]

    def run(self, memory: Memory, observe: Observer | None = None) -> None:
        """Runs in place. `memory` has a contiguous uint8 array of samples x bytes for each region in `sizes`."""
        samples = len(next(iter(memory.values())))
        for region, size in self.sizes.items():
            rows = memory.get(region)
            is_bytes = rows is not None and rows.dtype == np.uint8 and rows.flags.c_contiguous
            if not is_bytes or memory[region].shape != (samples, size):
                raise StreamError(f"region {region} must be a contiguous uint8 array of {samples}x{size}")
        if not samples:
            return
        buffers = {region: np.empty((samples, size), np.uint8) for region, size in self._buffer_sizes.items()}
        memory = {**memory, **buffers, CONSTANTS: self._constants}
        for step in self._steps:
            step.run(memory, samples)
            if observe and not isinstance(step, Transfer):
                for span in step.writes:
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
    shadow = Shadow(constants, {**sizes, SHRAM: stream.npu.shram_size})
    decoder = (U85Decoder if stream.npu.product == "u85" else U55Decoder)(stream.npu, shadow)
    commands = decoder.registers.follow(stream.commands, decoder.OPERATIONS)
    steps: dict[int, Step] = {}
    for number, (offset, name, parameter) in enumerate(commands, start=1):
        if name in _WAITS_AND_SIGNALS:
            continue
        try:
            step = decoder.transfer(number) if name == "DMA_START" else decoder.operation(name, parameter)
        except StreamError as error:
            raise type(error)(f"{name} at byte {offset} of the command stream: {error}") from None
        steps[number] = step
        if not isinstance(step, Transfer) or step.constants is None:
            shadow.note_step(number, step.reads, step.writes)
    for region, address, size in [(r, 0, size) for r, size in sizes.items()] if results is None else results:
        span = Span(region, address, (size,))
        span.check("a result", shadow.sizes)
        shadow.note_read(span)
    return Program(
        accelerator=stream.npu.name,
        assumptions=tuple(dict.fromkeys(each for step in steps.values() for each in step.assumptions)),
        sizes=dict(sizes),
        _buffer_sizes=decoder.buffer_sizes,
        _constants=np.frombuffer(constants, np.uint8)[None],
        _steps=tuple(step for number, step in steps.items() if number in shadow.needed),
    )
