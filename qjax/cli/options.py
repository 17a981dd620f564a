"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from .values import Meaning

File = Annotated[
    Path,
    typer.Argument(
        help="A .tflite (plain, gzipped or as a C array), .onnx, .keras or .h5 model.", metavar="FILE"
    ),
]
InputShapes = Annotated[
    list[str] | None,
    typer.Option(
        "--input-shape",
        help="An input's shape with its batch axis, such as 1,96,96,3. Repeat it for each input, or name them.",
        metavar="[NAME=]SHAPE",
    ),
]
Signature = Annotated[
    str | None, typer.Option(help="Which model to take, of a file with several.", metavar="KEY")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TargetName = Annotated[
    str | None, typer.Option("--target", "-t", help="Such as ethos-u55-128, or a .py file that defines one.")
]
Inputs = Annotated[
    list[Path] | None,
    typer.Option(
        "--input",
        "-i",
        help="For each input a .npy, .csv, .wav or raw .bin file, a picture, or a folder; or one .npz.",
        metavar="PATH",
    ),
]
Arrays = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="A .npz file for the outputs; for one, also .npy or raw .bin."),
]
PixelRange = Annotated[
    tuple[float, float] | None,
    typer.Option(help="The real values that pixels 0 and 255 stand for.", metavar="LOW HIGH"),
]
Values = Annotated[
    Meaning | None,
    typer.Option(
        help="What the stored numbers are, where their type says otherwise: `integers` are the input's own."
    ),
]
Rescale = Annotated[
    tuple[float, float] | None,
    typer.Option(help="The real values are the stored ones times GAIN, plus OFFSET.", metavar="GAIN OFFSET"),
]
Clip = Annotated[bool, typer.Option("--clip", help="Take data that is mostly outside the input's range.")]
Columns = Annotated[str | None, typer.Option(help="The columns of a CSV file to read, such as 2-4 or x,y,z.")]
Stream = Annotated[bool, typer.Option("--stream", help="Samples are consecutive frames, and state is kept.")]
Arithmetic = Annotated[str, typer.Option(help="Whose integers: tflm or litert.")]
Sram = Annotated[
    str | None, typer.Option(help="The SRAM that the model may take, such as 256K.", metavar="SIZE")
]
Flash = Annotated[str | None, typer.Option(help="The flash that it may take, such as 2M.", metavar="SIZE")]
Cycles = Annotated[
    str | None,
    typer.Option(help="The NPU's cycles that an inference may take, such as 2e6.", metavar="COUNT"),
]
Latency = Annotated[str | None, typer.Option(help="The same as a time, such as 20ms.", metavar="TIME")]
MemoryMode = Annotated[str | None, typer.Option(help="Vela's memory mode, such as Shared_Sram.")]
SystemConfig = Annotated[str | None, typer.Option(help="Vela's system configuration.")]
Config = Annotated[
    Path | None, typer.Option(help="A vendor's .ini file with memory modes and system configurations.")
]
Optimise = Annotated[str | None, typer.Option(help="Vela's goal: Performance or Size.")]
