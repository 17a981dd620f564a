"""What a compiled model takes of each of a board's memories."""

import dataclasses

SRAM, DRAM, FLASH = "SRAM", "DRAM", "flash"


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The buffers that firmware must reserve for a compiled model, in bytes, and the memory that each is in."""

    memory_mode: str
    arena: int
    """TFLM's arena: the tensors, the kernels' scratch and the interpreter's records."""
    arena_in: str
    fast_scratch: int
    """The NPU's own buffer, which is always in SRAM. It is 0 where the NPU works in the arena alone."""
    model: int
    """The whole file, with its weights and command streams."""
    model_in: str

    def buffers(self, memory: str) -> dict[str, int]:
        """The size of each buffer that is in `memory` while the model runs."""
        places = [
            ("arena", self.arena, self.arena_in),
            ("fast scratch", self.fast_scratch, SRAM),
            ("model", self.model, self.model_in),
        ]
        return {name: size for name, size, place in places if size and place == memory}

    @property
    def sram(self) -> int:
        return sum(self.buffers(SRAM).values())

    @property
    def dram(self) -> int:
        return sum(self.buffers(DRAM).values())

    @property
    def flash(self) -> int:
        """A board stores the file even where it copies it to RAM to run it."""
        return self.model

    def contents(self, memory: str) -> str:
        return " + ".join(f"{name} {size:,}" for name, size in self.buffers(memory).items())

    def to_dict(self) -> dict[str, int | str]:
        return {**dataclasses.asdict(self), "sram": self.sram, "dram": self.dram, "flash": self.flash}

    def __str__(self) -> str:
        totals = {SRAM: self.sram, DRAM: self.dram}
        parts = [f"{memory} {size:,} ({self.contents(memory)})" for memory, size in totals.items() if size]
        return f"bytes in {self.memory_mode}: {', '.join([*parts, f'flash {self.flash:,}'])}"
