"""The runtimes of the formats other than `.tflite`. Each takes a file's bytes and a batch."""

import functools
import os
import pickle
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from . import needs
from .oracles import RuntimeRefused
from .workers import start_worker


def tosa_python():
    """The interpreter that has `tosa-tools`."""
    if "QJAX_TOSA_PYTHON" in os.environ:
        return Path(os.environ["QJAX_TOSA_PYTHON"])
    environment = Path(__file__).parents[2] / ".venv-tosa"
    python = environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        needs.missing("no environment with tosa-tools: see docs/formats.md")
    return python


@functools.cache
def _tosa_worker():
    command = [tosa_python(), "-I", Path(__file__).with_name("tosa_worker.py")]
    return start_worker(command, OMP_NUM_THREADS="1")


def tosa_once(model, inputs, like):
    """One call of the reference model. The outputs have the shapes and types of the tensors in `like`."""
    worker = _tosa_worker()
    # TOSA's integers have no sign.
    arrays = [(x.tobytes(), x.dtype.name.replace("uint", "int"), x.shape) for x in map(_narrow, inputs)]
    try:
        pickle.dump((model, arrays), worker.stdin)
        worker.stdin.flush()
        reply = pickle.load(worker.stdout)
    except (EOFError, BrokenPipeError):
        _tosa_worker.cache_clear()
        reply = f"the process died with status {worker.wait()}"
    if isinstance(reply, str):
        raise RuntimeRefused(f"TOSA: {reply}")
    types = [np.int32 if tensor.dtype == np.int64 else tensor.dtype for tensor in like]
    return [np.frombuffer(y, dtype).reshape(t.shape) for y, dtype, t in zip(reply, types, like, strict=True)]


def _narrow(x):
    x = np.asarray(x)
    return x.astype(np.int32) if x.dtype == np.int64 else x


def _like_a_graph(outputs):
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def tosa_reference(model, graph, *inputs):
    pairs = [(x, tensor.shape[:1] == (1,)) for x, tensor in zip(inputs, graph.inputs, strict=True)]
    counts = [len(x) for x, batched in pairs if batched]
    if not counts:
        return _like_a_graph(tosa_once(model, inputs, graph.outputs))
    samples = ([x[i : i + 1] if batched else x for x, batched in pairs] for i in range(counts[0]))
    rows = [tosa_once(model, sample, graph.outputs) for sample in samples]
    return _like_a_graph(
        [np.concatenate([np.atleast_1d(y) for y in column]) for column in zip(*rows, strict=True)]
    )


def onnx_session(model, optimised=True):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def onnx_runtime(model, *inputs, optimised=True):
    session = onnx_session(model, optimised)
    feed = {port.name: np.asarray(x) for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return _like_a_graph(session.run(None, feed))
