"""Compiling a graph for a target: the file that a board loads."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from qjax.errors import QjaxError
from qjax.targets.toolchain import COMMAND_STREAM
from qjax.typing import Array

from . import c_source, outputs
from .arguments import Model, TargetLike, as_graph, choose_target
from .atomic import write_atomically
from .emulation import Emulator
from .ethos_u.building import build
from .ethos_u.compiled import CompiledFile
from .ethos_u.verdict import UNVERIFIED
from .options import SourceOptions, VelaOptions
from .usage import require_fit


def compile(
    graph: Model,
    path: str | os.PathLike[str],
    target: TargetLike = None,
    verify: bool = True,
    *,
    name: str | None = None,
    section: str | None = None,
    test_inputs: Array | Sequence[Array] | None = None,
    **options: Unpack[VelaOptions],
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
        name, section, test_inputs: For a `.cc` file, as in `save`.
        memory_mode, system_config, config: As in `qjax.target`. They take precedence over the target's.
        optimise: Vela's goal, "Performance" or "Size".
        arena_cache_size: The SRAM that Vela may plan with. By default it follows from the target's `sram`.
        flags: More of Vela's command line.
        time_limit: Seconds for one run of Vela.

    Returns:
        The file's bytes, its verdict and repairs, and the memory that it needs.
    """
    source, graph = graph, as_graph(graph, "compile")
    chosen = choose_target(graph, target)
    outputs.protect(path, [source, target, options.get("config"), chosen.board.config])
    suffix = Path(path).suffix.lower()
    if suffix not in (".tflite", ".cc"):
        raise QjaxError(f"cannot write {path}: the suffix of a compiled model must be .tflite or .cc")
    if suffix != ".cc" and any(option is not None for option in (name, section, test_inputs)):
        raise QjaxError(f"name, section and test_inputs are for a .cc file, and {path} is none")
    compiled = build(graph, chosen, options, verify=verify)
    if compiled.verdict.faults:
        raise QjaxError(f"nothing is written, since the file for {chosen} {compiled.verdict}")
    require_fit(compiled, options, verify)
    if suffix == ".cc":
        # A board's self-test must expect what the NPU gives, also where that is a step from the graph.
        runs = compiled.verdict.status != UNVERIFIED if verify else chosen.emulation == COMMAND_STREAM
        runner = Emulator(graph, chosen, compiled) if runs and test_inputs is not None else None
        contents = SourceOptions(name=name, section=section, test_inputs=test_inputs)
        c_source.save(graph, compiled.model, Path(path), contents, runner)
    else:
        write_atomically(path, compiled.model)
    print(compiled, file=sys.stderr)
    return compiled
