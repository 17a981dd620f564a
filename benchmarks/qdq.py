"""How far the QDQ form of a model is from its exact integers in ONNX Runtime.

python benchmarks/qdq.py MODEL.tflite...
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

from qjax import export

SAMPLES = 8


def outputs(path, inputs, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = level, 1
    # Without this, its fused kernels saturate on an x86 CPU that has no VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options)
    feed = {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return np.concatenate([y.ravel() for y in session.run(None, feed)]).astype(np.float64)


def main():
    levels = onnxruntime.GraphOptimizationLevel
    print("| Model | As written: largest, share that differs | Fused by ONNX Runtime |\n|---|---|---|")
    for model in map(Path, sys.argv[1:]):
        graph, rng = export.load(model), np.random.default_rng(0)
        inputs = [
            rng.integers(
                np.iinfo(t.dtype).min, np.iinfo(t.dtype).max, (SAMPLES, *t.shape[1:]), t.dtype, endpoint=True
            )
            for t in graph.inputs
        ]
        with tempfile.TemporaryDirectory() as folder:
            export.save(graph, f"{folder}/exact.onnx")
            export.save(graph, f"{folder}/qdq.onnx", qdq=True)
            exact = outputs(f"{folder}/exact.onnx", inputs, levels.ORT_ENABLE_ALL)
            differences = [
                np.abs(outputs(f"{folder}/qdq.onnx", inputs, level) - exact)
                for level in (levels.ORT_DISABLE_ALL, levels.ORT_ENABLE_ALL)
            ]
        cells = " | ".join(f"{d.max():g}, {np.mean(d > 0):.1%}" for d in differences)
        print(f"| {model.stem} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
