"""The commands. Each returns nothing if all is well, and exits with 1 if something misses the NPU or differs."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import qjax
from qjax import export
from qjax.errors import QjaxError
from qjax.export.ethos_u.verdict import EQUAL
from qjax.export.options import SaveOptions
from qjax.export.outputs import protect
from qjax.graph import Graph, Tensor
from qjax.targets.board import Board
from qjax.targets.ethos_u.compiled import compiled_for
from qjax.text import printable

from . import inspection, options, running
from .inputs import read_inputs

app = typer.Typer(
    help="Inspect, check, run and convert quantized models. Exit status: 0 fine, 1 something misses the NPU "
    "or differs, 2 bad input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


RANDOM_SAMPLES = 8


def _json(data: object) -> str:
    # JSON has no infinity, and a file can have an infinite scale.
    return json.dumps(json.loads(json.dumps(data), parse_constant=str))


def _show(as_json: bool, data: object, text: object) -> None:
    print(_json(data) if as_json else text)


def _target_name(name: str | None, graph: Graph) -> str:
    """The target that is named, or else the one that a compiled file is for."""
    name = name or next((npu for npu in compiled_for(graph) if npu in qjax.targets.TARGETS), None)
    if name is None:
        raise QjaxError(
            f"this file does not say which NPU it is for: pass --target, one of {', '.join(qjax.targets.TARGETS)}"
        )
    return name


def _wrote(path: Path) -> str:
    return printable(f"wrote {path}")


def _data(
    graph: Graph, paths: Sequence[Path] | None, pixel_range: tuple[float, float] | None
) -> list[np.ndarray]:
    if not paths and graph.inputs:
        raise QjaxError("there is no data to run on: pass --input X.npy")
    return read_inputs(paths or [], graph.inputs, pixel_range)


def _deliver(
    graph: Graph, outputs: list[np.ndarray], path: Path | None, as_json: bool, **more: object
) -> None:
    arrays = running.named(graph, outputs)
    listed = [{"name": name, "dtype": y.dtype.name, "shape": list(y.shape)} for name, y in arrays.items()]
    if path:
        running.save_outputs(path, arrays)
    elif as_json:
        listed = [{**entry, "values": y.tolist()} for entry, y in zip(listed, arrays.values(), strict=True)]
    _show(as_json, {"outputs": listed, **more}, _wrote(path) if path else running.preview(arrays))


@app.command()
def inspect(file: options.File, as_json: options.Json = False) -> None:
    """List a model's inputs, outputs and operators."""
    graph = export.load(file)
    print(_json(inspection.as_json(graph)) if as_json else inspection.as_text(graph))


@app.command()
def check(
    file: options.File,
    target: options.TargetName = None,
    sram: options.Sram = None,
    flash: options.Flash = None,
    memory_mode: options.MemoryMode = None,
    system_config: options.SystemConfig = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Say what would miss the NPU, why, and how to fix it."""
    graph = export.load(file)
    chosen = qjax.target(_target_name(target, graph), sram, flash, memory_mode, system_config, config)
    verdict = qjax.check(graph, chosen)
    _show(as_json, verdict.to_dict(), verdict)
    raise typer.Exit(0 if verdict.ok else 1)


@app.command()
def run(
    file: options.File,
    inputs: options.Inputs = None,
    output: options.Arrays = None,
    arithmetic: options.Arithmetic = "tflm",
    stream: options.Stream = False,
    pixel_range: options.PixelRange = None,
    as_json: options.Json = False,
) -> None:
    """Run a model with the device's integers."""
    graph = export.load(file, arithmetic)
    if output:
        protect(output, [file, *(inputs or ())])
        running.require_array_suffix(output, graph)
    _deliver(graph, running.run_all(graph, graph, _data(graph, inputs, pixel_range), stream), output, as_json)


@app.command()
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
    sram: options.Sram = None,
    flash: options.Flash = None,
    memory_mode: options.MemoryMode = None,
    system_config: options.SystemConfig = None,
    config: options.Config = None,
    optimise: options.Optimise = None,
    as_json: options.Json = False,
) -> None:
    """Run a model, or a file that Vela compiled, on the emulated NPU."""
    graph = export.load(file)
    if output:
        protect(output, [file, target, config, *(inputs or ())])
        running.require_array_suffix(output, graph)
    chosen = qjax.target(_target_name(target, graph), sram, flash, memory_mode, system_config, config)
    npu = export.emulate(graph, chosen, optimise=optimise)
    if compare and compiled_for(graph):
        raise QjaxError("a compiled file holds no graph to compare with: use the model it was compiled from")
    if compare and not inputs:
        running.tell(f"no --input, so running {RANDOM_SAMPLES} random samples")
        data = running.random_inputs(graph, RANDOM_SAMPLES)
    else:
        data = _data(graph, inputs, pixel_range)
    outputs = running.run_all(npu, graph, data, stream)
    compared, difference = compare and npu.comparable, None
    if compared:
        difference = next(filter(None, (npu.compare(*batch) for batch in running.batches(graph, data))), None)
    checked = qjax.check(graph, chosen) if chosen.board.has_budget else None
    too_large = [f for f in checked.violations if f.rule.startswith("budget.")] if checked else []
    details: dict[str, object] = {
        "emulation": npu.kind,
        "assumptions": list(npu.assumptions),
        "verdict": dataclasses.asdict(npu.verdict),
        "compared": compared,
    }
    if compared:
        details["difference"] = None if difference is None else dataclasses.asdict(difference)
    if not as_json:
        print(npu)
    _deliver(graph, outputs, output, as_json, **details)
    if compare and not as_json:
        print((difference or "no output differs") if npu.comparable else f"not compared: it {npu.verdict}")
    for finding in too_large:
        running.tell(f"the model does not fit: {finding.message}")
    raise typer.Exit(1 if difference or npu.verdict.faults or too_large else 0)


@app.command()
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
    sram: options.Sram = None,
    flash: options.Flash = None,
    memory_mode: options.MemoryMode = None,
    system_config: options.SystemConfig = None,
    config: options.Config = None,
    optimise: options.Optimise = None,
    verify: Annotated[
        bool, typer.Option(help="Run the compiled file on the emulator, and repair it.")
    ] = True,
    as_json: options.Json = False,
) -> None:
    """Write a model in another format, compile it for an NPU, or quantize it."""
    graph = export.load(file, arithmetic)
    board = (sram, flash, memory_mode, system_config, config)
    if (any(board) or optimise or not verify) and not target:
        raise QjaxError("a board's memory and Vela's options are for a compiled file, and need --target")
    chosen = qjax.target(target, *board) if target else None
    # A target without a compiler, such as tflm, still decides how a float model is quantized.
    compiles = chosen is not None and (chosen.accelerator is not None or not calibrate)
    output = output or destination or _default_output(file, bool(calibrate), compiles)
    protect(output, [file, target, config, *(calibrate or ()), *(inputs or ())])
    if calibrate:
        if any(tensor.scale is not None and tensor.data is None for tensor in graph.tensors):
            raise QjaxError("--calibrate quantizes a float model, and this one is quantized already")
        from qjax import training  # It loads Optax, which the other commands need not wait for.

        data, pairs = _data(graph, calibrate, pixel_range), _feedback_pairs(feedback)
        trace = qjax.trace if chosen is None else functools.partial(qjax.trace, target=chosen)
        net = trace(graph, weights=weights or "int8", activations=activations or "int8", feedback=pairs)
        graph = net.freeze(training.calibrate(net, list(running.batches(graph, data))))
    elif weights or activations or feedback:
        raise QjaxError("--weights, --activations and --feedback need data: pass --calibrate data.npy")
    keywords = SaveOptions()
    if inputs:
        keywords["test_inputs"] = _data(graph, inputs, pixel_range)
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
        _show(as_json, result, _wrote(output))
        return
    # `compile` has held the budgets, and where it found the file equal, no deviation of the NPU's is left.
    checked = qjax.check(graph, chosen.replace(board=Board()))
    if compiles and compiled.verdict.status == EQUAL:
        settled = {rule.id for rule in chosen.warnings}
        unsettled = [finding for finding in checked.warnings if finding.rule not in settled]
        checked = dataclasses.replace(checked, warnings=unsettled)
    text = f"{checked}\n\n{_wrote(output)}" if checked.violations or checked.warnings else _wrote(output)
    _show(as_json, result | {"check": checked.to_dict()}, text)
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


@app.command()
def report(
    file: options.File,
    target: options.TargetName = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .html file for the whole page.")
    ] = None,
    inputs: options.Inputs = None,
    pixel_range: options.PixelRange = None,
    sram: options.Sram = None,
    flash: options.Flash = None,
    memory_mode: options.MemoryMode = None,
    system_config: options.SystemConfig = None,
    config: options.Config = None,
    optimise: options.Optimise = None,
    as_json: options.Json = False,
) -> None:
    """Give Vela's estimates of cycles and memory for each layer, or write a page that adds accuracy."""
    graph = export.load(file)
    chosen = qjax.target(_target_name(target, graph), sram, flash, memory_mode, system_config, config)
    if output:
        protect(output, [file, target, config, *(inputs or ())])
        batches = None
        if inputs:
            data = running.batches(graph, _data(graph, inputs, pixel_range))
            batches = (tuple(map(Tensor.dequantize, graph.inputs, batch)) for batch in data)
        export.report(file, output, batches=batches, target=chosen, optimise=optimise)
        _show(as_json, {"output": str(output)}, _wrote(output))
    elif inputs:
        raise QjaxError("the figures on accuracy are on the page: pass --output report.html")
    else:
        estimate = export.estimate(graph, chosen, optimise=optimise)
        _show(as_json, estimate.to_dict(), estimate)
    raise typer.Exit(0 if qjax.check(graph, chosen).ok else 1)
