"""`inspect`, `check` and `report`."""

from pathlib import Path
from typing import Annotated

import typer

import qjax
from qjax import export
from qjax.errors import QjaxError
from qjax.export.outputs import protect

from .. import inspection, options
from ..inputs import DataSet
from ..models import load, load_as_stored, target_name
from ..printing import show, to_json, wrote
from ..running import real_values, samples_at_once
from ..values import Reading


def inspect(
    file: options.File,
    input_shapes: options.InputShapes = None,
    signature: options.Signature = None,
    as_json: options.Json = False,
) -> None:
    """List a model's inputs, outputs and operators."""
    graph = load_as_stored(file, input_shapes, signature)
    print(to_json(inspection.as_json(graph)) if as_json else inspection.as_text(graph))


def check(
    file: options.File,
    target: options.TargetName = None,
    sram: options.Sram = None,
    flash: options.Flash = None,
    cycles: options.Cycles = None,
    latency: options.Latency = None,
    memory_mode: options.MemoryMode = None,
    system_config: options.SystemConfig = None,
    config: options.Config = None,
    optimise: options.Optimise = None,
    input_shapes: options.InputShapes = None,
    signature: options.Signature = None,
    as_json: options.Json = False,
) -> None:
    """Say what would miss the NPU and how to fix it, and what would meet a budget that is missed."""
    graph = load(file, input_shapes, signature)
    board = (sram, flash, memory_mode, system_config, config)
    chosen = qjax.target(
        target_name(target, graph), *board, cycles=cycles, latency=latency, optimise=optimise
    )
    verdict = qjax.check(graph, chosen)
    show(as_json, verdict.to_dict(), verdict)
    raise typer.Exit(0 if verdict.ok else 1)


def report(
    file: options.File,
    target: options.TargetName = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .html file for the whole page.")
    ] = None,
    inputs: options.Inputs = None,
    pixel_range: options.PixelRange = None,
    values: options.Values = None,
    rescale: options.Rescale = None,
    clip: options.Clip = False,
    columns: options.Columns = None,
    sram: options.Sram = None,
    flash: options.Flash = None,
    cycles: options.Cycles = None,
    latency: options.Latency = None,
    memory_mode: options.MemoryMode = None,
    system_config: options.SystemConfig = None,
    config: options.Config = None,
    optimise: options.Optimise = None,
    input_shapes: options.InputShapes = None,
    signature: options.Signature = None,
    as_json: options.Json = False,
) -> None:
    """Give Vela's estimates of cycles and memory for each layer, or write a page that adds accuracy."""
    graph = load(file, input_shapes, signature)
    board = (sram, flash, memory_mode, system_config, config)
    chosen = qjax.target(
        target_name(target, graph), *board, cycles=cycles, latency=latency, optimise=optimise
    )
    if output:
        protect(output, [file, target, config, *(inputs or ())])
        batches = None
        if inputs:
            data = DataSet(
                inputs, graph.inputs, Reading(pixel_range, values, rescale, clip, columns)
            ).announce()
            batches = (real_values(graph.inputs, batch) for batch in data.batches(samples_at_once(graph)))
        # The page takes its title from a path.
        export.report(
            graph if input_shapes or signature else file,
            output,
            batches=batches,
            target=chosen,
        )
        show(as_json, {"output": str(output)}, wrote(output))
        verdict = qjax.check(graph, chosen, advice=False)
    elif inputs:
        raise QjaxError("the figures on accuracy are on the page: pass --output report.html")
    else:
        estimate, verdict = export.estimate(graph, chosen), qjax.check(graph, chosen)
        fits = not any(finding.rule.startswith("budget.") for finding in verdict.violations)
        figures = estimate.to_dict() | {"advice": [advice.to_dict() for advice in verdict.advice]}
        show(as_json, figures, estimate if fits else f"{estimate}\n\n{verdict}")
    raise typer.Exit(0 if verdict.ok else 1)
