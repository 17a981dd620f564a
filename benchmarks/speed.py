"""Prints the tables of docs/speed.md. Each ratio is the median of several rounds, with their range."""

import argparse
import os
import platform
from pathlib import Path

import jax
import speed_inference
import speed_training

from qjax.native import library

ON_FILES = {
    "xnnpack": speed_inference.against_xnnpack,
    "reference": speed_inference.against_reference,
    "load": speed_inference.loading,
    "peak": speed_inference.share_of_peak,
}
ON_FLAX = {"training": speed_training.against_float, "scaling": speed_training.scaling}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--part", action="append", choices=[*ON_FILES, *ON_FLAX], help="only this part; may be repeated"
    )
    parser.add_argument(
        "--zoo",
        type=Path,
        default=os.environ.get("QJAX_ZOO"),
        help="the folder of .tflite files (default: $QJAX_ZOO)",
    )
    arguments = parser.parse_args()
    parts, zoo = (
        arguments.part or [*ON_FILES, *ON_FLAX],
        arguments.zoo or Path(__file__).parents[2] / "shared" / "zoo",
    )
    files = [speed_inference.path_of(zoo, name) for name in speed_inference.MODELS]
    if set(parts) & set(ON_FILES) and (missing := [file.name for file in files if not file.exists()]):
        parser.error(f"give --zoo a folder that holds {', '.join(missing)}, or run only --part training")

    kernels = library.selected()
    lowering = f"native kernels for {kernels.instruction_set}" if kernels else "XLA alone"
    print(f"{platform.machine()}, {speed_inference.CORES} cores, JAX {jax.__version__}, {lowering}")
    for part in parts:
        if part in ON_FILES:
            ON_FILES[part](zoo)
        else:
            ON_FLAX[part]()


if __name__ == "__main__":
    main()
