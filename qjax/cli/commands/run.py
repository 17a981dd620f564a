"""`run`, `eval` and `emulate`: the commands that take a model through a data set."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import qjax
from qjax import export
from qjax.errors import QjaxError
from qjax.graph import Graph, Tensor
from qjax.graph.names import unique_names
from qjax.targets.ethos_u.compiled import compiled_for

from .. import options
from ..inputs import DataSet
from ..models import load, target_name
from ..outputs import Outputs
from ..printing import show, tell
from ..running import Runner, random_batches, samples_at_once
from ..values import Reading

RANDOM_SAMPLES = 8


def run(
    file: options.File,
    inputs: options.Inputs = None,
    output: options.Arrays = None,
    tensors: Annotated[
        list[str] | None,
        typer.Option(
            "--tensor", help="Give this tensor or layer in place of the outputs. Repeatable.", metavar="NAME"
        ),
    ] = None,
    arithmetic: options.Arithmetic = "tflm",
    stream: options.Stream = False,
    pixel_range: options.PixelRange = None,
    values: options.Values = None,
    rescale: options.Rescale = None,
    clip: options.Clip = False,
    columns: options.Columns = None,
    input_shapes: options.InputShapes = None,
    signature: options.Signature = None,
    as_json: options.Json = False,
) -> None:
    """Run a model with the device's integers."""
    whole = load(file, input_shapes, signature, arithmetic)
    graph = _cut(whole, tensors) if tensors else whole
    names = tensors if tensors and len(tensors) == len(graph.outputs) else _names(graph)
    data = DataSet(inputs, whole.inputs, Reading(pixel_range, values, rescale, clip, columns))
    with Outputs(names, output, data, [file]) as outputs:
        runner, used = Runner(graph, stream), _positions(graph.inputs, whole.inputs)
        for batch in data.announce().batches(samples_at_once(graph, stream)):
            outputs.add(runner(tuple(batch[position] for position in used)))
        outputs.deliver(as_json)


def evaluate(
    files: Annotated[list[Path], typer.Argument(help="Models, each a row of the table.", metavar="FILE...")],
    inputs: options.Inputs = None,
    labels: Annotated[
        Path | None,
        typer.Option(help="Each sample's class, in a .npy, .npz or text file. By default, its subfolder."),
    ] = None,
    classes: Annotated[
        Path | None, typer.Option(help="The classes' names in the model's order, one a line.")
    ] = None,
    reference: Annotated[
        Path | None, typer.Option(help="The model to compare with, usually the float one.", metavar="FILE")
    ] = None,
    arithmetic: options.Arithmetic = "tflm",
    stream: options.Stream = False,
    pixel_range: options.PixelRange = None,
    values: options.Values = None,
    rescale: options.Rescale = None,
    clip: options.Clip = False,
    columns: options.Columns = None,
    input_shapes: options.InputShapes = None,
    signature: options.Signature = None,
    as_json: options.Json = False,
) -> None:
    """Measure how near models are to a reference, and their top-1 accuracy."""
    from .. import evaluation  # It loads Optax, which the other commands need not wait for.

    models = [(file, load(file, input_shapes, signature, arithmetic)) for file in files]
    against = (reference, load(reference, input_shapes, signature, arithmetic)) if reference else None
    reading = Reading(pixel_range, values, rescale, clip, columns)
    comparison = evaluation.Comparison(models, against, inputs, reading, stream)
    comparison.label(labels, classes)
    results, data = comparison.results(), comparison.data
    summary = {
        "samples": data.count,
        "files": [result.to_dict() for result in results],
        "skipped": data.skipped,
    }
    show(as_json, summary, evaluation.as_text(results, data.count))


def emulate(
    file: options.File,
    target: options.TargetName = None,
    inputs: options.Inputs = None,
    output: options.Arrays = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Name the first tensor that differs from TFLM's.")
    ] = False,
    stream: options.Stream = False,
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
    """Run a model, or a file that Vela compiled, on the emulated NPU."""
    graph = load(file, input_shapes, signature)
    board = (sram, flash, memory_mode, system_config, config)
    chosen = qjax.target(
        target_name(target, graph), *board, cycles=cycles, latency=latency, optimise=optimise
    )
    if compare and compiled_for(graph):
        raise QjaxError("a compiled file holds no graph to compare with: use the model it was compiled from")
    data, size = None, samples_at_once(graph, stream)
    if inputs or not compare:
        data = DataSet(inputs, graph.inputs, Reading(pixel_range, values, rescale, clip, columns))
    outputs = Outputs(_names(graph), output, data, [file, target, config])
    npu = export.emulate(graph, chosen, optimise=optimise)
    if data is None:
        tell(f"no --input, so running {RANDOM_SAMPLES} random samples")
    compared, difference, runner = compare and npu.comparable, None, Runner(npu, stream)
    with outputs:
        for batch in data.announce().batches(size) if data else random_batches(graph, RANDOM_SAMPLES, size):
            outputs.add(runner(batch))
            if compared and difference is None:
                difference = npu.compare(*batch)
        details: dict[str, object] = {
            "emulation": npu.kind,
            "assumptions": list(npu.assumptions),
            "verdict": dataclasses.asdict(npu.verdict),
            "compared": compared,
        }
        if compared:
            details["difference"] = None if difference is None else dataclasses.asdict(difference)
        checked = qjax.check(graph, chosen, advice=False) if chosen.board.has_budget else None
        if not as_json:
            print(npu)
        outputs.deliver(as_json, **details)
    too_large = [f for f in checked.violations if f.rule.startswith("budget.")] if checked else []
    if compare and not as_json:
        print((difference or "no output differs") if npu.comparable else f"not compared: it {npu.verdict}")
    for finding in too_large:
        tell(f"the model does not fit: {finding.message}")
    raise typer.Exit(1 if difference or npu.verdict.faults or too_large else 0)


def _names(graph: Graph) -> list[str]:
    names = unique_names(dict.fromkeys(graph.outputs))
    return [names[tensor] for tensor in graph.outputs]


def _cut(graph: Graph, names: list[str]) -> Graph:
    try:
        return graph.cut(names)
    except QjaxError as error:
        raise QjaxError(str(error).replace("`outputs`", "--tensor")) from None


def _positions(some: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[int]:
    """A cut keeps only the inputs that it reads, and copies those that had a place in the arena."""
    names = [tensor.name for tensor in inputs]
    return [inputs.index(tensor) if tensor in inputs else names.index(tensor.name) for tensor in some]
