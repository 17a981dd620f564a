"""The commands. Each returns nothing if all is well, and exits with 1 if something misses the NPU or differs."""

import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import qjax
from qjax.errors import QjaxError
from qjax.graph import Graph
from qjax.text import printable

from .. import compilation, cost, emulation, loading, page, saving
from . import inspection, running
from .inputs import read_inputs

app = typer.Typer(
    help="Inspect, check, run and convert quantized models. Exit status: 0 fine, 1 something misses the NPU "
    "or differs, 2 bad input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


File = Annotated[
    Path, typer.Argument(help="A .tflite model: plain, gzipped or as a C array.", metavar="FILE")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TargetName = Annotated[
    str | None, typer.Option("--target", "-t", help="Such as ethos-u55-128, or a .py file that defines one.")
]
Inputs = Annotated[
    list[Path] | None,
    typer.Option("--input", "-i", help="A .npy file or a folder of images for each input, or one .npz."),
]
Arrays = Annotated[Path | None, typer.Option("--output", "-o", help="A .npz file for the outputs.")]
PixelRange = Annotated[
    tuple[float, float] | None, typer.Option(help="The real values that pixels 0 and 255 stand for.")
]
Stream = Annotated[bool, typer.Option("--stream", help="Samples are consecutive frames, and state is kept.")]
Arithmetic = Annotated[str, typer.Option(help="Whose integers: tflm or litert.")]
Sram = Annotated[int | None, typer.Option(help="The board's SRAM, in bytes.")]
Flash = Annotated[int | None, typer.Option(help="The board's flash, in bytes.")]
MemoryMode = Annotated[str | None, typer.Option(help="Vela's memory mode, such as Shared_Sram.")]
SystemConfig = Annotated[str | None, typer.Option(help="Vela's system configuration.")]
Optimise = Annotated[str | None, typer.Option(help="Vela's goal: Performance or Size.")]

RANDOM_SAMPLES = 8


def tell(message: object) -> None:
    print(printable(message), file=sys.stderr)


def _show(as_json: bool, data: Any, text: object) -> None:
    # JSON has no infinity, and a file can have an infinite scale.
    print(json.dumps(json.loads(json.dumps(data), parse_constant=str)) if as_json else text)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _target(name: str | None, **board: Any) -> qjax.Target:
    if name is None:
        raise QjaxError(
            f"a file does not say which NPU it is for: pass --target, one of {', '.join(qjax.targets.TARGETS)}"
        )
    return qjax.target(name, **board)


def _data(
    graph: Graph, paths: Sequence[Path] | None, pixel_range: tuple[float, float] | None
) -> list[np.ndarray]:
    if not paths and graph.inputs:
        raise QjaxError("there is no data to run on: pass --input X.npy")
    return read_inputs(paths or [], graph.inputs, pixel_range, tell)


def _protect(output: Path | None, *sources: Path) -> None:
    if output and output.exists() and any(path.exists() and output.samefile(path) for path in sources):
        raise QjaxError(f"cannot write {output}: it is also read; choose another --output")


def _deliver(graph: Graph, outputs: list[np.ndarray], path: Path | None, as_json: bool, **more: Any) -> None:
    arrays = running.named(graph, outputs)
    listed = [{"name": name, "dtype": y.dtype.name, "shape": list(y.shape)} for name, y in arrays.items()]
    if path:
        running.save_outputs(path, arrays)
    elif as_json:
        listed = [{**entry, "values": y.tolist()} for entry, y in zip(listed, arrays.values(), strict=True)]
    _show(as_json, {"outputs": listed, **more}, f"wrote {path}" if path else running.preview(arrays))


@app.command()
def inspect(file: File, as_json: Json = False) -> None:
    """List a model's inputs, outputs and operators."""
    description = inspection.describe(loading.load(file))
    _show(as_json, description, inspection.as_text(description))


@app.command()
def check(
    file: File,
    target: TargetName = None,
    sram: Sram = None,
    flash: Flash = None,
    memory_mode: MemoryMode = None,
    as_json: Json = False,
) -> None:
    """Say what would miss the NPU, why, and how to fix it."""
    graph = loading.load(file)
    verdict = qjax.check(graph, _target(target, sram=sram, flash=flash, memory_mode=memory_mode))
    _show(as_json, verdict.to_dict(), verdict)
    raise typer.Exit(0 if verdict.ok else 1)


@app.command()
def run(
    file: File,
    inputs: Inputs = None,
    output: Arrays = None,
    arithmetic: Arithmetic = "tflm",
    stream: Stream = False,
    pixel_range: PixelRange = None,
    as_json: Json = False,
) -> None:
    """Run a model with the device's integers."""
    graph = loading.load(file, arithmetic)
    _protect(output, file, *inputs or ())
    if output:
        running.require_array_suffix(output, graph)
    _deliver(graph, running.run_all(graph, graph, _data(graph, inputs, pixel_range), stream), output, as_json)


@app.command()
def emulate(
    file: File,
    target: TargetName = None,
    inputs: Inputs = None,
    output: Arrays = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Name the first tensor that differs from TFLM's.")
    ] = False,
    stream: Stream = False,
    pixel_range: PixelRange = None,
    memory_mode: MemoryMode = None,
    system_config: SystemConfig = None,
    optimise: Optimise = None,
    as_json: Json = False,
) -> None:
    """Run a model, or a file that Vela compiled, on the emulated NPU."""
    graph = loading.load(file)
    _protect(output, file, *inputs or ())
    if output:
        running.require_array_suffix(output, graph)
    options = _given(memory_mode=memory_mode, system_config=system_config, optimise=optimise)
    npu = emulation.emulate(graph, target, **options)
    if compare and not inputs:
        tell(f"no --input, so comparing on {RANDOM_SAMPLES} random samples")
        data = running.random_inputs(graph, RANDOM_SAMPLES)
    else:
        data = _data(graph, inputs, pixel_range)
    outputs = running.run_all(npu, graph, data, stream)
    details: dict[str, Any] = {"emulation": npu.kind, "assumptions": list(npu.assumptions)}
    difference = None
    if compare:
        difference = next(filter(None, (npu.compare(*batch) for batch in running.batches(graph, data))), None)
        details["difference"] = difference and dataclasses.asdict(difference)
    if not as_json:
        print(npu)
    _deliver(graph, outputs, output, as_json, **details)
    if compare and not as_json:
        print(difference or "no output differs")
    raise typer.Exit(1 if difference else 0)


@app.command()
def convert(
    file: File,
    destination: Annotated[
        Path | None, typer.Argument(help="The same as --output.", metavar="[OUTPUT]")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .tflite, .tosa, .onnx, .stablehlo or .cc file.")
    ] = None,
    target: Annotated[
        str | None, typer.Option("--target", "-t", help="Compile with Vela for this NPU.")
    ] = None,
    calibrate: Annotated[list[Path] | None, typer.Option(help="Quantize a float model on this data.")] = None,
    weights: Annotated[str | None, typer.Option(help="With --calibrate: int2 to int8.")] = None,
    activations: Annotated[str | None, typer.Option(help="With --calibrate: int8, int16 or uint8.")] = None,
    qdq: Annotated[bool, typer.Option("--qdq", help="For .onnx: the QDQ form, which is not exact.")] = False,
    inputs: Annotated[list[Path] | None, typer.Option("--input", "-i", help="For .cc: test vectors.")] = None,
    arithmetic: Arithmetic = "tflm",
    pixel_range: PixelRange = None,
    memory_mode: MemoryMode = None,
    system_config: SystemConfig = None,
    optimise: Optimise = None,
    as_json: Json = False,
) -> None:
    """Write a model in another format, compile it for an NPU, or quantize it."""
    graph = loading.load(file, arithmetic)
    output = output or destination or _default_output(file, bool(calibrate), bool(target))
    _protect(output, file, *calibrate or (), *inputs or ())
    vela_options = _given(memory_mode=memory_mode, system_config=system_config, optimise=optimise)
    if vela_options and not target:
        raise QjaxError("--memory-mode, --system-config and --optimise are Vela's, and need --target")
    if calibrate:
        data = _data(_as_float_model(graph), calibrate, pixel_range)
        graph = _quantized(graph, data, _given(target=target, weights=weights, activations=activations))
    elif weights or activations:
        raise QjaxError("--weights and --activations need data: pass --calibrate data.npy")
    options = _given(
        qdq=qdq or None, test_inputs=tuple(_data(graph, inputs, pixel_range)) if inputs else None
    )
    if target:
        compilation.compile(graph, output, target, **vela_options, **options)
    else:
        saving.save(graph, output, **options)
    verdict = qjax.check(graph, target) if target else None
    text = f"wrote {output}" if verdict is None or verdict.ok else f"{verdict}\n\nwrote {output}"
    _show(as_json, {"output": str(output), "check": verdict and verdict.to_dict()}, text)
    raise typer.Exit(0 if verdict is None or verdict.ok else 1)


def _default_output(file: Path, quantized: bool, compiled: bool) -> Path:
    if not quantized and not compiled:
        raise QjaxError("say what to write: pass --output, whose suffix picks the format")
    output = file.with_name(file.stem + "_quantized" * quantized + "_vela" * compiled + ".tflite")
    if output.exists():
        raise QjaxError(f"{output} exists already: pass --output to replace it, or to write elsewhere")
    return output


def _as_float_model(graph: Graph) -> Graph:
    if any(tensor.scale is not None and tensor.data is None for tensor in graph.tensors):
        raise QjaxError("--calibrate quantizes a float model, and this one is quantized already")
    return graph


def _quantized(graph: Graph, data: Sequence[np.ndarray], options: dict[str, Any]) -> Graph:
    from qjax import training  # It loads Optax, which the other commands need not wait for.

    net = qjax.trace(graph, **options)
    return net.freeze(training.calibrate(net, list(running.batches(graph, data))))


@app.command()
def report(
    file: File,
    target: TargetName = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .html file for the whole page.")
    ] = None,
    inputs: Inputs = None,
    pixel_range: PixelRange = None,
    sram: Sram = None,
    flash: Flash = None,
    memory_mode: MemoryMode = None,
    system_config: SystemConfig = None,
    optimise: Optimise = None,
    as_json: Json = False,
) -> None:
    """Give Vela's estimates of cycles and memory for each layer, or write a page that adds accuracy."""
    graph = loading.load(file)
    _protect(output, file, *inputs or ())
    board = _target(target, sram=sram, flash=flash, memory_mode=memory_mode)
    options = _given(system_config=system_config, optimise=optimise)
    if output:
        batches = None
        if inputs:
            data = running.batches(graph, _data(graph, inputs, pixel_range))
            batches = (
                tuple(t.dequantize(x) for t, x in zip(graph.inputs, batch, strict=True)) for batch in data
            )
        page.report(file, output, batches=batches, target=board, **options)
        _show(as_json, {"output": str(output)}, f"wrote {output}")
    elif inputs:
        raise QjaxError("the figures on accuracy are on the page: pass --output report.html")
    else:
        estimate = cost.estimate(graph, board, **options)
        _show(as_json, estimate.to_dict(), estimate)
    raise typer.Exit(0 if qjax.check(graph, board).ok else 1)
