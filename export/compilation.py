"""Compiling a graph for a target: the file that a board loads."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qjax import targets
from qjax.errors import QjaxError
from qjax.graph import Graph
from qjax.targets.deviations import is_misread

from . import c_source, tflite, vela
from .atomic import write_atomically
from .loading import load
from .npu_operator import is_compiled

Model = Graph | str | os.PathLike[str]
TargetLike = targets.Target | str | os.PathLike[str] | None

_VELA_OPTIONS = (
    "memory_mode",
    "system_config",
    "optimise",
    "arena_cache_size",
    "config",
    "flags",
    "time_limit",
)
_C_OPTIONS = ("name", "section", "test_inputs")
_LARGEST_ARENA = 2**31 - 1


def as_graph(model: Model, function: str) -> Graph:
    if isinstance(model, str | os.PathLike):
        return load(model)
    if not isinstance(model, Graph):
        way_out = ": call `net.freeze(params)` first" if hasattr(model, "freeze") else ""
        raise QjaxError(f"{function} takes a Graph or a file's path, and got {type(model).__name__}{way_out}")
    return model


def choose_target(graph: Graph, target: TargetLike) -> targets.Target:
    if target is None and graph.target is None:
        raise QjaxError(f"this graph was not traced for a target, so name one: {', '.join(targets.TARGETS)}")
    return targets.target(graph.target if target is None else target)


def run_vela(
    graph: Graph, target: targets.Target, options: Mapping[str, Any], steps: bool = False
) -> vela.Compiled:
    """Compiles for the target's board: in its memory mode, and within its SRAM if Vela can."""
    for option in options:
        if option not in _VELA_OPTIONS:
            raise QjaxError(f"there is no option {option!r}; Vela's are {', '.join(_VELA_OPTIONS)}")
    if target.accelerator is None:
        raise QjaxError(f"Vela does not compile for {target}; it does for {', '.join(vela.ACCELERATORS)}")
    if is_compiled(graph):
        raise QjaxError("Vela has compiled this model already: use the model that it was compiled from")
    graph.verify()
    closed = {t: dataclasses.replace(t, shape_signature=None) for t in graph.tensors if is_misread(t)}
    given = {option: value for option, value in options.items() if value is not None}
    board: dict[str, Any] = {
        "memory_mode": target.memory_mode,
        "arena_cache_size": target.sram and min(target.sram, _LARGEST_ARENA),
    }
    return vela.compile_bytes(
        tflite.write(graph.with_tensors(closed)), target.accelerator, steps=steps, **board | given
    )


def compile(graph: Model, path: str | os.PathLike[str], target: TargetLike = None, **options: Any) -> None:
    """Write what Vela compiles from `graph`, the file that a board loads, as `.tflite` or `.cc`.

    ```python
    export.compile(graph, "model_vela.tflite", "ethos-u55-128", memory_mode="Sram_Only", optimise="Size")
    ```

    Vela's options are `memory_mode`, `system_config`, `optimise` ("Performance" or "Size"), `arena_cache_size`,
    `config` (an `.ini` file), `flags` (more of its command line) and `time_limit` in seconds. A `.cc` file
    also takes `name`, `section` and `test_inputs`, as in `save`.
    """
    graph = as_graph(graph, "compile")
    suffix = Path(path).suffix.lower()
    if suffix not in (".tflite", ".cc"):
        raise QjaxError(f"cannot write {path}: the suffix of a compiled model must be .tflite or .cc")
    c_options = {name: options.pop(name) for name in _C_OPTIONS if name in options and suffix == ".cc"}
    compiled = run_vela(graph, choose_target(graph, target), options)
    if suffix == ".cc":
        c_source.save(graph, compiled.model, path, **c_options)
    else:
        write_atomically(path, compiled.model)
