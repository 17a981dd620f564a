"""Prints the table of docs/emulator.md: CPU time per sample on the emulator, beside TensorFlow Lite Micro's."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # TFLM has one thread

import numpy as np
from tflite_micro.python.tflite_micro import runtime

from qjax import export

MODELS = {
    "Autoencoder": "mlperf_ad_autoencoder_int8",
    "DS-CNN": "mlperf_kws_dscnn_int8",
    "ResNet-8": "mlperf_resnet8_int8",
    "MobileNetV1": "mlperf_vww_mobilenetv1_int8",
}
BATCH = 256


def timed(function: Callable[..., object], argument: object) -> float:
    start = time.process_time()
    function(argument)
    return time.process_time() - start


def emulated(path: Path, target: str) -> tuple[export.Emulator, float]:
    """The emulator of a compiled file, and the seconds that decoding it takes."""
    with tempfile.TemporaryDirectory() as folder:
        compiled = Path(folder) / "compiled.tflite"
        export.compile(path, compiled, target)
        return export.emulate(compiled), timed(export.emulate, compiled)


def measure(path: Path, targets: Sequence[str], rounds: int) -> Iterator[str]:
    """A row for each target."""
    npus, decoding = zip(*(emulated(path, target) for target in targets), strict=True)
    x = np.random.default_rng(0).integers(-128, 128, (BATCH, *npus[0].inputs[0].shape[1:]), np.int8)
    interpreter = runtime.Interpreter.from_bytes(path.read_bytes(), arena_size=2**20)

    def tflm(x: np.ndarray) -> np.ndarray:
        outputs = []
        for sample in x:
            interpreter.set_input(sample[None], 0)
            interpreter.invoke()
            outputs.append(interpreter.get_output(0))
        return np.concatenate(outputs)

    expected = tflm(x)
    seconds = [[timed(run, x) for run in (tflm, *npus)] for _ in range(rounds)]
    theirs, *times = (1e3 * statistics.median(each) / BATCH for each in zip(*seconds, strict=True))
    for npu, once, ours in zip(npus, decoding, times, strict=True):
        speeds = f"{ours:.3g} ms | {theirs:.3g} ms | {theirs / ours:.1f}"
        yield f"`{npu.target}` | {once:.2f} s | {speeds} | {np.count_nonzero(npu(x) != expected)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    zoo = os.environ.get("QJAX_ZOO", Path(__file__).parents[2] / "shared" / "zoo")
    parser.add_argument("--zoo", type=Path, default=zoo, help="the folder of models (default: $QJAX_ZOO)")
    parser.add_argument("--target", nargs="+", default=["ethos-u55-128", "ethos-u85-256"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    paths = {name: arguments.zoo / f"{file}.tflite" for name, file in MODELS.items()}
    if missing := [path.name for path in paths.values() if not path.exists()]:
        parser.error(f"give --zoo a folder that holds {', '.join(missing)}")
    print("| Model | NPU | Decoding, once | Emulator | TFLM | TFLM / emulator | Outputs that differ |")
    print("|---|---|---|---|---|---|---|")
    for name, path in paths.items():
        for row in measure(path, arguments.target, arguments.rounds):
            print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
