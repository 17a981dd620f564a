"""Holds a graph to what ONNX Runtime computes from its file, so that a wrong reading is never a wrong model."""

import contextlib
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from qjax.core.operator import Family, as_tuple
from qjax.errors import QjaxError
from qjax.frontend.checks.values import plain_settings
from qjax.frontend.jaxpr.sources import first_line
from qjax.frontend.jaxpr.windows import HUGE
from qjax.graph import Graph
from qjax.text import printable

from .files import needed_nodes

Shape = tuple[int, ...]
Feed = dict[str, np.ndarray]

_TOLERANCE, _HALF_PRECISION_TOLERANCE = 2e-3, 0.05
"""Of the largest magnitude of an output."""
_NEWEST_FORMAT = 10
"""ONNX Runtime refuses a file format that is newer than itself, though nothing that qjax reads needs one."""


class Reference:
    """ONNX Runtime on a model, for inputs of any shape. It takes the model over."""

    def __init__(
        self, model: onnx.ModelProto, inputs: Sequence[onnx.ValueInfoProto], low_precision: bool
    ) -> None:
        self._types = {x.name: helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in inputs}
        self._tolerance = _HALF_PRECISION_TOLERANCE if low_precision else _TOLERANCE
        graph = model.graph
        needed = needed_nodes(graph.node, [output.name for output in graph.output])
        graph.ClearField("node")
        graph.node.extend(needed)
        graph.ClearField("value_info")
        for x in inputs:
            x.type.tensor_type.ClearField("shape")
        for y in graph.output:
            y.ClearField("type")
        model.ir_version = min(model.ir_version, _NEWEST_FORMAT)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        try:
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
            )
        except Exception as error:  # Its errors have no common base.
            raise QjaxError(f"ONNX Runtime refuses it: {printable(first_line(error))}") from None

    def _run(self, feed: Feed) -> list[np.ndarray]:
        try:
            return self._session.run(None, {name: x.astype(self._types[name]) for name, x in feed.items()})
        except Exception as error:
            raise QjaxError(f"ONNX Runtime cannot run it: {printable(first_line(error))}") from None

    def _first_that_runs(
        self, samples: Sequence[Feed], shapes: Mapping[str, Shape]
    ) -> tuple[Feed, list[np.ndarray]]:
        """Outside the domain of its data, a model may give NaN, or index beyond a table."""
        feeds = [{name: np.broadcast_to(x, shapes[name]) for name, x in sample.items()} for sample in samples]
        for sample, feed in zip(samples[:-1], feeds, strict=False):
            with contextlib.suppress(QjaxError):
                outputs = self._run(feed)
                if not any(np.isnan(y).any() for y in outputs):
                    return sample, outputs
        return samples[-1], self._run(feeds[-1])

    def require_equal(self, graph: Graph, shapes: Mapping[str, Shape], masks: Collection[int]) -> Feed:
        """Gives the inputs that it compared on. `shapes` are the file's, which may have a larger batch."""
        # An integer that the graph takes as a real number is a mask, as a rule.
        cast = [
            i for i, x in enumerate(graph.inputs) if x.dtype.kind == "f" and self._types[x.name].kind in "iu"
        ]
        sample, expected = self._first_that_runs(_samples(graph, {*masks, *cast}), shapes)
        with plain_settings():
            found = as_tuple(graph(*sample.values()))
        for tensor, ours, theirs in zip(graph.outputs, found, expected, strict=True):
            if np.isnan(theirs).all():
                raise QjaxError(
                    f"its output {tensor.name!r} is NaN on every input that qjax tried: check its weights"
                )
            if (error := _error_in_batch(theirs, np.asarray(ours))) > self._tolerance:
                raise QjaxError(
                    f"qjax and ONNX Runtime differ by {error:.1%} in its output {tensor.name!r}, on random inputs\n"
                    "  fix: this is a fault of qjax; please report it"
                )
        return sample

    def require_independent_samples(self, sample: Feed, axes: Mapping[str, int]) -> None:
        """That the `axes` of the inputs, which the file leaves open, are a batch."""
        other = {name: np.flip(x) if x.dtype.kind != "f" else np.flip(x) / 2 for name, x in sample.items()}
        other = {name: other[name] if name in axes else x for name, x in sample.items()}
        pair = {name: np.concatenate([sample[name], other[name]], axis) for name, axis in axes.items()}
        try:
            together = self._run(sample | pair)
        except QjaxError:
            return  # The file spells out a batch of one, as the graph does.
        for both, first, second in zip(together, self._run(sample), self._run(other), strict=True):
            apart = np.sort(np.concatenate([first, second], None))
            if both.size != apart.size or _error(np.sort(both, None), apart) > self._tolerance:
                raise QjaxError(
                    f"the open first axis of {next(iter(axes))!r} is no batch, since its entries affect one another\n"
                    "  fix: give its length in input_shapes, or with --input-shape on the command line"
                )


def _samples(graph: Graph, masks: Collection[int]) -> list[Feed]:
    """Inputs to try in turn: any that the types and tables allow, and then small positive ones."""
    gathers = (node for node in graph.nodes if node.operator.family is Family.GATHER)
    rows = min((n.inputs[0].shape[n.attrs["axis"]] for n in gathers if n.inputs[1].data is None), default=2)
    random, samples = np.random.default_rng(0), []
    for is_positive, limit in ((False, rows), (True, min(rows, 2))):
        sample = {}
        for position, tensor in enumerate(graph.inputs):
            if tensor.dtype == bool or position in masks:
                x: np.ndarray = random.random(tensor.shape) < 0.75
            elif tensor.dtype.kind in "iu":
                x = random.integers(0, limit if tensor.dtype == np.int32 else 128, tensor.shape)
            else:
                x = random.uniform(0.05, 1, tensor.shape) if is_positive else random.normal(size=tensor.shape)
            sample[tensor.name] = values = np.array(x, tensor.dtype)
            if tensor.dtype.kind != "f" or position in masks:
                values.flat[0] = rows > 1  # A mask must not hide everything.
        samples.append(sample)
    return samples


def _error_in_batch(expected: np.ndarray, found: np.ndarray) -> float:
    """`expected` may hold the one sample that was `found` several times over, along one axis."""
    expected = np.atleast_1d(expected)
    longer = [
        axis
        for axis, sizes in enumerate(zip(expected.shape, found.shape, strict=False))
        if len(set(sizes)) > 1
    ]
    if expected.ndim != found.ndim or len(longer) > 1 or expected.size % found.size:
        return np.inf
    if not longer:
        return _error(expected, found)
    # The batch may have been merged with the axis before it, or with the one after it.
    count, axis = expected.size // found.size, longer[0]
    copies = np.concatenate([found] * count, axis), np.repeat(found, count, axis)
    return min(_error(expected, batch) for batch in copies)


def _error(expected: np.ndarray, found: np.ndarray) -> float:
    """The largest difference as a share of the largest magnitude; for integers, the share that differs."""
    if expected.dtype.kind != "f":
        return max(float(np.mean(expected != found)) - 0.02, 0)  # A near tie may go either way.
    expected, found = expected.astype(np.float64), found.astype(np.float64)
    # What a mask hides is hugely negative in the file, and minus infinity in the graph.
    usable = (np.abs(expected) < 1e30) & ~((expected < -HUGE / 2) & (found < -1e30))
    difference = np.nan_to_num(np.abs(found[usable] - expected[usable]), nan=np.inf)
    return float(difference.max(initial=0) / (np.abs(expected[usable]).max(initial=0) + 1e-6))
