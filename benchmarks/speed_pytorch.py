"""A training step beside PyTorch's, which runs in a process and an environment of its own."""

import contextlib
import functools
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from speed_fresh import first_step, in_new_process
from speed_timing import alternate, heading, milliseconds, row, spread, turn
from speed_training import BATCH, quantized_step

MODELS = ("DS-CNN", "ResNet-8", "Eight dense layers")


@contextlib.contextmanager
def peer(python: str, model: str, mode: str) -> Iterator[tuple[float, Callable[[], float]]]:
    """The seconds to PyTorch's first step, and a function that has it take a turn."""
    command = [python, str(Path(__file__).with_name("speed_pytorch_peer.py")), model, mode, str(BATCH)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def answer() -> float:
            line = process.stdout.readline() if process.stdout else ""
            if not line:
                raise SystemExit(f"{python} could not train {model}: its environment needs torch and numpy")
            return float(line)

        def take_turn() -> float:
            print(file=process.stdin, flush=True)
            return answer()

        yield answer(), take_turn


def against_pytorch(python: str) -> None:
    times = ("qjax, ms", "Float, ms", "Quantization-aware, ms")
    ratios = ("Speed over float's", "Speed over quantization-aware")
    heading(f"A training step at batch {BATCH}, beside PyTorch", "Model", *times, *ratios)
    waits = {}
    for name in MODELS:
        ours = functools.partial(turn, quantized_step(name))
        ours()
        with (
            peer(python, name, "float") as (float_wait, in_float),
            peer(python, name, "quantized") as (quantized_wait, quantized),
        ):
            seconds = alternate({"qjax": ours, "float": in_float, "quantized": quantized})
        speeds = (spread(seconds[mode] / seconds["qjax"]) for mode in ("float", "quantized"))
        row(name, *map(milliseconds, seconds.values()), *speeds)
        waits[name] = (in_new_process(first_step, name)["seconds"], float_wait, quantized_wait)

    columns = ("qjax", "PyTorch in float", "PyTorch, quantization-aware")
    heading("Seconds from the float model to the end of the first step", "Model", *columns)
    for name, figures in waits.items():
        row(name, *(f"{wait:.2f}" for wait in figures))
