"""`convert`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

import qjax
from qjax import export
from qjax.errors import QjaxError
from qjax.export.ethos_u.verdict import EQUAL
from qjax.export.options import SaveOptions
from qjax.export.outputs import protect
from qjax.graph.control import STRUCTURAL
from qjax.graph.passes.shapes import require_sizes
from qjax.targets.board import Board

from .. import options
from ..inputs import DataSet
from ..models import load_as_stored
from ..printing import show, tell, wrote
from ..quantizing import Quantizer, formats_as_json, formats_as_text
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
    activations: Annotated[
        str | None,
        typer.Option(
            help="With --calibrate: int8, int16 or uint8. By default int8, or more where it is needed."
        ),
    ] = None,
    feedback: Annotated[
        str | None,
        typer.Option(
            help="With --calibrate: which output is each input's next value, as in 1:1,2:2, or none."
        ),
    ] = None,
    stream: Annotated[
        bool,
        typer.Option(
            "--stream",
            help="Write a model that takes consecutive frames, and keeps state. A model of clips becomes one.",
        ),
    ] = False,
    frames: Annotated[
        int | None, typer.Option(help="With --stream: the new frames in each call. By default 1.")
    ] = None,
    axis: Annotated[
        int | None, typer.Option(help="With --stream: the clip's axis of time. By default 1.")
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
    cycles: options.Cycles = None,
    latency: options.Latency = None,
    memory_mode: options.MemoryMode = None,
    system_config: options.SystemConfig = None,
    config: options.Config = None,
    optimise: options.Optimise = None,
    verify: Annotated[
        bool, typer.Option(help="Run the compiled file on the emulator, and repair it.")
    ] = True,
    input_shapes: options.InputShapes = None,
    signature: options.Signature = None,
    as_json: options.Json = False,
) -> None:
    """Write a model in another format, compile it for an NPU, quantize it, or make it stream."""
    graph = load_as_stored(file, input_shapes, signature, arithmetic)
    board = (sram, flash, memory_mode, system_config, config)
    if (any(board) or cycles or latency or optimise or not verify) and not target:
        raise QjaxError("a board's memory and Vela's options are for a compiled file, and need --target")
    chosen = qjax.target(target, *board, cycles=cycles, latency=latency) if target else None
    # A target without a compiler, such as tflm, still decides how a float model is quantized.
    compiles = chosen is not None and (chosen.accelerator is not None or not calibrate)
    # A model with a state of its own, or one that is fed back, is only calibrated as a stream.
    takes_frames = bool(calibrate) and (bool(graph.memory.tensors) or feedback not in (None, "none"))
    streams = stream and not takes_frames
    if not streams and (frames, axis) != (None, None):
        raise QjaxError("--frames and --axis are for a model of clips, without state, and need --stream")
    output = output or destination or _default_output(file, bool(calibrate), streams, compiles)
    protect(output, [file, target, config, *(calibrate or ()), *(inputs or ())])
    reading = Reading(pixel_range, values, rescale, clip, columns)
    if calibrate:
        graph = Quantizer(chosen, weights, activations, feedback, stream).quantized(
            graph, calibrate, reading, output
        )
    elif weights or activations or feedback:
        raise QjaxError("--weights, --activations and --feedback need data: pass --calibrate data.npy")
    quantized = graph
    if streams:
        graph = graph.replace(target=chosen) if chosen else graph
        graph = qjax.stream(graph, 1 if frames is None else frames, 1 if axis is None else axis)
        tell(_describe_stream(graph))
    if inputs or chosen:
        require_sizes(graph)
    keywords = SaveOptions()
    if inputs:
        vectors = DataSet(inputs, graph.inputs, reading).announce()
        protect(output, vectors.files)
        keywords["test_inputs"] = vectors.whole()
    if qdq:
        keywords["qdq"] = True
    result: dict[str, object] = {"output": str(output), "check": None}
    text = wrote(output)
    if calibrate:
        result["formats"], text = (
            formats_as_json(quantized),
            f"{formats_as_text(quantized, bool(activations))}\n{text}",
        )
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
        show(as_json, result, text)
        return
    # `compile` has held the budgets, and where it found the file equal, no deviation of the NPU's is left.
    checked = qjax.check(graph, chosen.replace(board=Board()))
    if compiles and compiled.verdict.status == EQUAL:
        settled = {rule.id for rule in chosen.warnings}
        unsettled = [finding for finding in checked.warnings if finding.rule not in settled]
        checked = dataclasses.replace(checked, warnings=unsettled)
    if streams:
        # The state was asked for, so it is no miss that the CPU copies it.
        missed = [finding for finding in checked.violations if finding.op not in STRUCTURAL]
        checked = dataclasses.replace(checked, violations=missed)
    text = f"{checked}\n\n{text}" if checked.violations or checked.warnings else text
    show(as_json, result | {"check": checked.to_dict()}, text)
    raise typer.Exit(0 if checked.ok else 1)


def _describe_stream(graph: qjax.Graph) -> str:
    shapes = ", ".join(str(tensor.shape) for tensor in graph.inputs)
    size = sum(tensor.size * tensor.dtype.itemsize for tensor in graph.memory.tensors.values())
    return f"streaming: a call takes {shapes}, and keeps {size:,} bytes of state"


def _default_output(file: Path, quantized: bool, streams: bool, compiled: bool) -> Path:
    if not (quantized or streams or compiled):
        raise QjaxError("say what to write: pass --output, whose suffix picks the format")
    stem = f"{file.stem}_quantized" if quantized else file.stem
    stem = f"{stem}_stream" if streams else stem
    output = file.with_name(f"{stem}_vela.tflite" if compiled else f"{stem}.tflite")
    if output.exists():
        raise QjaxError(f"{output} exists already: pass --output to replace it, or to write elsewhere")
    return output
