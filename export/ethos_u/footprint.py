"""The memory that firmware must reserve for a compiled file."""

import dataclasses

from ai_edge_litert import schema_py_generated as schema

from qjax.graph import Graph
from qjax.targets.board import Board
from qjax.targets.footprint import Footprint

from .. import tflite
from ..c_source import arena
from . import vela_config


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


def footprint_of_compiled_graph(graph: Graph, board: Board) -> Footprint:
    """A file does not record its memory mode. Where `board` names none, its scratch buffers tell the kind."""
    model = tflite.file_of(graph)
    dedicated = arena.fast_scratch_size(schema.ModelT.InitFromPackedBuf(model)) > 0
    if board.memory_mode is None and board.config is None:
        board = dataclasses.replace(board, memory_mode="Dedicated_Sram" if dedicated else "Shared_Sram")
    # Only the memories of the default system configuration count here: the U65's has DRAM, and the U55's flash.
    needs_dram = dedicated or (board.memory_mode or "").lower().startswith("dedicated")
    return footprint(model, vela_config.configuration("ethos-u65" if needs_dram else "ethos-u55", board))
