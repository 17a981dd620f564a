"""Compiling a graph for a target: the file that a board loads."""

import os
import sys
from pathlib import Path
from typing import Any

from qjax.errors import QjaxError
from qjax.targets.toolchain import COMMAND_STREAM

from . import c_source, outputs
from .arguments import Model, TargetLike, as_graph, choose_target
from .atomic import write_atomically
from .emulation import Emulator
from .ethos_u import CompiledFile, budgets, build
from .ethos_u.verdict import UNVERIFIED

_C_OPTIONS = ("name", "section", "test_inputs")


def compile(
    graph: Model, path: str | os.PathLike[str], target: TargetLike = None, verify: bool = True, **options: Any
) -> CompiledFile:
    """Write the file that a board loads, once the emulated NPU has run it against the graph.

    ```python
    compiled = export.compile(graph, "model_vela.tflite", "ethos-u55-128", optimise="Size")
    assert compiled.verdict.status == "equal"
    ```

    What Vela compiles wrongly is given to it in another form, with the same integers. If none helps, nothing is
    written. The verdict and the repairs are printed to `sys.stderr`.

    Args:
        graph: A graph, or the path of a model.
        path: A `.tflite` or a `.cc` file.
        target: A target or its name. By default the one that the graph was traced for.
        verify: If False, write what Vela makes of the graph as it is, right or wrong.
        options: Vela's are `memory_mode`, `system_config`, `optimise` ("Performance" or "Size"),
            `arena_cache_size`, `config` (an `.ini` file), `flags` (more of its command line) and `time_limit`
            in seconds. A `.cc` file also takes `name`, `section` and `test_inputs`, as in `save`.
    """
    source, graph = graph, as_graph(graph, "compile")
    chosen = choose_target(graph, target)
    outputs.protect(path, [source, target, options.get("config"), chosen.board.config])
    suffix = Path(path).suffix.lower()
    if suffix not in (".tflite", ".cc"):
        raise QjaxError(f"cannot write {path}: the suffix of a compiled model must be .tflite or .cc")
    c_options = {name: options.pop(name) for name in _C_OPTIONS if name in options and suffix == ".cc"}
    compiled = build(graph, chosen, options, verify=verify)
    if compiled.verdict.faults:
        raise QjaxError(f"nothing is written, since the file for {chosen} {compiled.verdict}")
    budgets.require_fit(compiled.footprint, chosen)
    if suffix == ".cc":
        # A board's self-test must expect what the NPU gives, also where that is a step from the graph.
        runs = compiled.verdict.status != UNVERIFIED if verify else chosen.emulation == COMMAND_STREAM
        needed = c_options.get("test_inputs") is not None
        runner = Emulator(graph, chosen, compiled) if runs and needed else None
        c_source.save(graph, compiled.model, path, runner=runner, **c_options)
    else:
        write_atomically(path, compiled.model)
    print(compiled, file=sys.stderr)
    return compiled
