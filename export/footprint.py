"""The memory that firmware must reserve for a compiled file."""

import dataclasses

from ai_edge_litert import schema_py_generated as schema

from qjax.targets.board import Board
from qjax.targets.footprint import Footprint

from . import vela_config
from .c_source import arena

_SRAM_AND_FLASH = "Ethos_U55_High_End_Embedded"
"""A system configuration without DRAM. Only its memories count here, and they suit every NPU."""


def footprint(model: bytes, configuration: vela_config.Configuration) -> Footprint:
    """The buffers of the `.tflite` file `model`, in the memories that `configuration` gives them."""
    unpacked = schema.ModelT.InitFromPackedBuf(model)
    return Footprint(
        memory_mode=configuration.mode.name,
        arena=arena.arena_size(unpacked),
        arena_in=configuration.arena_in,
        fast_scratch=arena.fast_scratch_size(unpacked),
        model=len(model),
        model_in=configuration.model_in,
    )


def footprint_of_vendors_file(model: bytes, accelerator: str, board: Board) -> Footprint:
    """A file does not record its memory mode. Where `board` names none, its scratch buffers tell the kind."""
    if board.memory_mode is None and board.config is None:
        dedicated = arena.fast_scratch_size(schema.ModelT.InitFromPackedBuf(model)) > 0
        board = dataclasses.replace(board, memory_mode="Dedicated_Sram" if dedicated else "Shared_Sram")
        if not dedicated and board.system_config is None:
            board = dataclasses.replace(board, system_config=_SRAM_AND_FLASH)
    return footprint(model, vela_config.configuration(accelerator, board))
