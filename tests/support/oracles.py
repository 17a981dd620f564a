"""The outside runtimes that qjax is held to.

`tflm(model, x)` takes a graph, a path or a file's bytes, and a batch. It runs the samples in order through
one interpreter, so a streaming model sees them as consecutive frames, and returns what `graph(x)` would.
"""

import functools
import pickle
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.export import tflite
from qjax.graph import Graph

from . import needs
from .workers import start_worker


class RuntimeRefused(Exception):
    """The runtime reported an error, or died."""


@functools.cache
def _worker():
    command = [sys.executable, "-P", str(Path(__file__).with_name("runtime_worker.py"))]
    return start_worker(command)


def _ask(request):
    # A model that corrupts the heap can end the process during the next request, so try a fresh one too.
    for _ in range(2):
        worker = _worker()
        try:
            pickle.dump(request, worker.stdin)
            worker.stdin.flush()
            return pickle.load(worker.stdout)
        except (EOFError, BrokenPipeError):
            worker.wait()
            _worker.cache_clear()
    return f"the process died with status {worker.returncode}"


def model_bytes(model):
    if isinstance(model, Graph):
        return tflite.write(model)
    return model if isinstance(model, bytes) else Path(model).read_bytes()


def _run(runtime, model, *inputs):
    model = model_bytes(model)
    subgraph = schema.Model.GetRootAs(model).Subgraphs(0)
    tensors = [subgraph.Tensors(subgraph.Inputs(i)) for i in range(subgraph.InputsLength())]
    batched = [tensor.ShapeLength() > 0 and tensor.Shape(0) == 1 for tensor in tensors]
    pairs = [(np.array(x, order="C"), mapped) for x, mapped in zip(inputs, batched, strict=True)]
    count = max((len(x) for x, mapped in pairs if mapped), default=1)
    samples = [[x[i : i + 1] if mapped else x for x, mapped in pairs] for i in range(count)]
    reply = _ask((runtime, model, samples, subgraph.OutputsLength()))
    if isinstance(reply, str):
        raise RuntimeRefused(f"{runtime}: {reply}")
    outputs = tuple(
        np.concatenate([np.atleast_1d(part) for part in parts]) if any(batched) else parts[0]
        for parts in zip(*reply, strict=True)
    )
    return outputs[0] if len(outputs) == 1 else outputs


def tflm(model, *inputs):
    needs.tflm()
    return _run("tflm", model, *inputs)


litert = functools.partial(_run, "litert")
xnnpack = functools.partial(_run, "xnnpack")


def assert_equal(actual, expected):
    """The same values and shapes, for one array or a tuple of them."""
    as_tuple = lambda arrays: arrays if isinstance(arrays, tuple) else (arrays,)  # noqa: E731
    for ours, theirs in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_array_equal(ours, theirs)
