"""The keywords that this package's functions pass on."""

import os
from collections.abc import Sequence
from typing import TypedDict

from qjax.targets.board import Size
from qjax.typing import Array


class VelaOptions(TypedDict, total=False):
    """How Vela compiles. These take precedence over the target's board."""

    memory_mode: str | None
    system_config: str | None
    config: str | os.PathLike[str] | None
    optimise: str | None
    arena_cache_size: Size | None
    flags: Sequence[str] | None
    time_limit: float | None


class SourceOptions(TypedDict, total=False):
    """What a `.cc` file holds besides the model."""

    name: str | None
    section: str | None
    test_inputs: Array | Sequence[Array] | None


class SaveOptions(SourceOptions, total=False):
    integer_io: bool
    qdq: bool
    platforms: str | Sequence[str]
