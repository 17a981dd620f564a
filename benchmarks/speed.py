"""Prints the tables of docs/speed.md. A ratio with a range is the median of several rounds."""

import argparse
import os
import platform
import shutil
import time
from pathlib import Path

import jax
import speed_inference
import speed_pytorch
import speed_training
import speed_transformer
import speed_waiting
from speed_timing import CORES

from qjax.native import library

ON_FILES = {
    "xnnpack": speed_inference.against_xnnpack,
    "reference": speed_inference.against_reference,
    "peak": speed_inference.share_of_peak,
}
ON_FLAX = {
    "first-calls": speed_waiting.first_calls,
    "memory": speed_waiting.memory,
    "training": speed_training.against_float,
    "vit": speed_transformer.vit_tiny,
}
PARTS = [*ON_FILES, "pytorch", *ON_FLAX]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="only this part; may be repeated")
    parser.add_argument(
        "--zoo",
        type=Path,
        default=os.environ.get("QJAX_ZOO", Path(__file__).parents[2] / "shared" / "zoo"),
        help="the folder of .tflite files (default: $QJAX_ZOO)",
    )
    parser.add_argument(
        "--torch",
        metavar="PYTHON",
        help="the Python of an environment with torch and numpy; without it, the part pytorch is left out",
    )
    arguments = parser.parse_args()
    arguments.part = arguments.part or [part for part in PARTS if arguments.torch or part != "pytorch"]
    if "pytorch" in arguments.part and not shutil.which(arguments.torch or ""):
        parser.error("give --torch the Python of an environment that has torch and numpy")
    files = [speed_inference.path_of(arguments.zoo, name) for name in speed_inference.MODELS]
    if set(arguments.part) & set(ON_FILES) and (
        missing := [file.name for file in files if not file.exists()]
    ):
        parser.error(
            f"give --zoo a folder that holds {', '.join(missing)}, or choose other parts with --part"
        )
    return arguments


def main() -> None:
    arguments = parse_arguments()
    kernels = library.selected()
    lowering = f"native kernels for {kernels.instruction_set}" if kernels else "XLA alone"
    print(f"{platform.machine()}, {CORES} cores, JAX {jax.__version__}, {lowering}")
    for part in arguments.part:
        start = time.perf_counter()
        if part in ON_FILES:
            ON_FILES[part](arguments.zoo)
        elif part in ON_FLAX:
            ON_FLAX[part]()
        else:
            speed_pytorch.against_pytorch(arguments.torch)
        print(f"\nThe part {part} took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
