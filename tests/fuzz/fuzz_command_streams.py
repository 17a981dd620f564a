"""Fuzzes the decoder of Ethos-U command streams, and runs what it accepts.

    python tests/fuzz/fuzz_command_streams.py CORPUS -max_total_time=120 -rss_limit_mb=2000 -timeout=10

An input is the payload's length in four bytes, the payload, and the constants.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import numpy as np

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("", "tflite")]

with atheris.instrument_imports(include=["qjax.emulator"]):
    from qjax import QjaxError, emulator, export

SIZES = {1: 4096, 2: 4096}


def seeds():
    from small_models import INT8, classifier

    from qjax.graph import Graph, Node, Tensor

    x, pooled, doubled = (Tensor("t", (1, size, size, 3), *INT8) for size in (4, 2, 2))
    y = Tensor("y", doubled.shape, np.int8, 1 / 256, -128)
    nodes = [
        Node("AVERAGE_POOL_2D", (x,), (pooled,)),
        Node("ADD", (pooled, pooled), (doubled,)),
        Node("LOGISTIC", (doubled,), (y,)),
    ]
    for graph, target in ((classifier(), "ethos-u55-128"), (Graph([x], [y], nodes), "ethos-u65-512")):
        with tempfile.TemporaryDirectory() as folder:
            export.compile(graph, Path(folder, "compiled.tflite"), target)
            operands = export.load(Path(folder, "compiled.tflite")).nodes[0].inputs
        payload, constants = (tensor.data.tobytes() for tensor in operands[:2])
        yield len(payload).to_bytes(4, "little") + payload + constants


def one_input(data):
    end = 4 + int.from_bytes(data[:4], "little")
    try:
        program = emulator.decode(data[4:end], data[end:], SIZES)
        program.run({region: np.zeros((1, size), np.uint8) for region, size in SIZES.items()})
    except QjaxError:
        return


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    for index, seed in enumerate(seeds()):
        (corpus / f"seed_{index}").write_bytes(seed)
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
