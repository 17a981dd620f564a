"""`convert`."""

import dataclasses
import functools
from pathlib import Path
from typing import Annotated

import typer

import qjax
from qjax import export
from qjax.errors import QjaxError
from qjax.export.ethos_u.verdict import EQUAL
from qjax.export.options import SaveOptions
from qjax.export.outputs import protect
from qjax.targets.board import Board

from .. import options
from ..inputs import DataSet
from ..models import load
from ..printing import show, wrote
from ..running import samples_at_once
from ..values import Reading


def convert(
    file: options.File,
    destination: Annotated[
        Path | None, typer.Argument(help="The same as --output.", metavar="[OUTPUT]")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .tflite, .tosa, .onnx, .stablehlo or .cc file.")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option("--target", "-t", help="Compile for this NPU. With --calibrate, also quantize for it."),
    ] = None,
    calibrate: Annotated[list[Path] | None, typer.Option(help="Quantize a float model on this data.")] = None,
    weights: Annotated[str | None, typer.Option(help="With --calibrate: int2 to int8.")] = None,
    activations: Annotated[str | None, typer.Option(help="With --calibrate: int8, int16 or uint8.")] = None,
    feedback: Annotated[
        str | None,
        typer.Option(
            help="With --calibrate: which output is each input's next value, as in 1:1,2:2, or none."
        ),
    ] = None,
    qdq: Annotated[bool, typer.Option("--qdq", help="For .onnx: the QDQ form, which is not exact.")] = False,
    inputs: Annotated[list[Path] | None, typer.Option("--input", "-i", help="For .cc: test vectors.")] = None,
    arithmetic: options.Arithmetic = "tflm",
    pixel_range: options.PixelRange = None,
    values: options.Values = None,
    rescale: options.Rescale = None,
    clip: options.Clip = False,
    columns: options.Columns = None,
    sram: options.Sram = None,
    flash: options.Flash = None,
    memory_mode: options.MemoryMode = None,
    system_config: options.SystemConfig = None,
    config: options.Config = None,
    optimise: options.Optimise = None,
    verify: Annotated[
        bool, typer.Option(help="Run the compiled file on the emulator, and repair it.")
    ] = True,
    input_shapes: options.InputShapes = None,
    as_json: options.Json = False,
) -> None:
    """Write a model in another format, compile it for an NPU, or quantize it."""
    graph = load(file, input_shapes, arithmetic)
    board = (sram, flash, memory_mode, system_config, config)
    if (any(board) or optimise or not verify) and not target:
        raise QjaxError("a board's memory and Vela's options are for a compiled file, and need --target")
    chosen = qjax.target(target, *board) if target else None
    # A target without a compiler, such as tflm, still decides how a float model is quantized.
    compiles = chosen is not None and (chosen.accelerator is not None or not calibrate)
    output = output or destination or _default_output(file, bool(calibrate), compiles)
    protect(output, [file, target, config, *(calibrate or ()), *(inputs or ())])
    reading = Reading(pixel_range, values, rescale, clip, columns)
    if calibrate:
        if any(tensor.scale is not None and tensor.data is None for tensor in graph.tensors):
            raise QjaxError("--calibrate quantizes a float model, and this one is quantized already")
        from qjax import training  # It loads Optax, which the other commands need not wait for.

        pairs, data = _feedback_pairs(feedback), DataSet(calibrate, graph.inputs, reading).announce()
        protect(output, data.files)
        trace = qjax.trace if chosen is None else functools.partial(qjax.trace, target=chosen)
        net = trace(graph, weights=weights or "int8", activations=activations, feedback=pairs)
        graph = net.freeze(training.calibrate(net, data.batches(samples_at_once(graph))))
    elif weights or activations or feedback:
        raise QjaxError("--weights, --activations and --feedback need data: pass --calibrate data.npy")
    keywords = SaveOptions()
    if inputs:
        keywords["test_inputs"] = DataSet(inputs, graph.inputs, reading).announce().whole()
    if qdq:
        keywords["qdq"] = True
    result: dict[str, object] = {"output": str(output), "check": None}
    if not compiles:
        if optimise:
            raise QjaxError(f"--optimise is for Vela, which does not compile for {chosen}")
        export.save(graph, output, **keywords)
    elif qdq:
        raise QjaxError("--qdq is for a .onnx file, and a compiled model is none: leave out --target")
    else:
        test_inputs = keywords.get("test_inputs")
        compiled = export.compile(graph, output, chosen, verify, optimise=optimise, test_inputs=test_inputs)
        result |= {**compiled.to_dict(), "footprint": compiled.footprint.to_dict()}
    if chosen is None:
        show(as_json, result, wrote(output))
        return
    # `compile` has held the budgets, and where it found the file equal, no deviation of the NPU's is left.
    checked = qjax.check(graph, chosen.replace(board=Board()))
    if compiles and compiled.verdict.status == EQUAL:
        settled = {rule.id for rule in chosen.warnings}
        unsettled = [finding for finding in checked.warnings if finding.rule not in settled]
        checked = dataclasses.replace(checked, warnings=unsettled)
    text = f"{checked}\n\n{wrote(output)}" if checked.violations or checked.warnings else wrote(output)
    show(as_json, result | {"check": checked.to_dict()}, text)
    raise typer.Exit(0 if checked.ok else 1)


def _default_output(file: Path, quantized: bool, compiled: bool) -> Path:
    if not quantized and not compiled:
        raise QjaxError("say what to write: pass --output, whose suffix picks the format")
    stem = f"{file.stem}_quantized" if quantized else file.stem
    output = file.with_name(f"{stem}_vela.tflite" if compiled else f"{stem}.tflite")
    if output.exists():
        raise QjaxError(f"{output} exists already: pass --output to replace it, or to write elsewhere")
    return output


def _feedback_pairs(text: str | None) -> dict[int | str, int | str] | None:
    if text is None:
        return None
    pairs = [] if text == "none" else [pair.split(":") for pair in text.split(",")]
    try:
        return {int(state): int(result) for state, result in pairs}
    except ValueError:
        raise QjaxError(
            f"--feedback is {text!r}, and must be INPUT:OUTPUT positions such as 1:1,2:2, or none"
        ) from None
