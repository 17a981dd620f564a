"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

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
Sram = Annotated[
    str | None, typer.Option(help="The SRAM that the model may take, such as 256K.", metavar="SIZE")
]
Flash = Annotated[str | None, typer.Option(help="The flash that it may take, such as 2M.", metavar="SIZE")]
MemoryMode = Annotated[str | None, typer.Option(help="Vela's memory mode, such as Shared_Sram.")]
SystemConfig = Annotated[str | None, typer.Option(help="Vela's system configuration.")]
Config = Annotated[
    Path | None, typer.Option(help="A vendor's .ini file with memory modes and system configurations.")
]
Optimise = Annotated[str | None, typer.Option(help="Vela's goal: Performance or Size.")]
