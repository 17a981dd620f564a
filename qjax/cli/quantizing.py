"""`convert --calibrate`: a float file's models, quantized on data."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import qjax
from qjax.errors import QjaxError
from qjax.export.outputs import protect
from qjax.graph import Graph, signatures
from qjax.graph.expand import keeping_state
from qjax.graph.expand.weights import has_integer_activations
from qjax.graph.passes.shapes import require_sizes
from qjax.text import printable

from .inputs import DataSet
from .printing import tell
from .running import samples_at_once
from .values import Reading


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """The command's options. Without `activations`, calibration may choose wider ones than int8."""

    target: qjax.Target | None
    weights: str | None
    activations: str | None
    feedback: str | None
    stream: bool

    def quantized(self, model: Graph, paths: Sequence[Path], reading: Reading, output: Path) -> Graph:
        """Each signature of the file is calibrated on the same `paths`, from which a `.npz` gives it its own arrays."""
        graphs, pairs = signatures.parted(model), _feedback_pairs(self.feedback)
        if all(map(has_integer_activations, graphs)):
            raise QjaxError("--calibrate quantizes a float model, and this one is quantized already")
        data = {
            g: _data(g, paths, reading, len(graphs) > 1) for g in graphs if not has_integer_activations(g)
        }
        protect(output, [path for each in data.values() for path in each.files])
        from qjax import training  # It loads Optax, which the other commands need not wait for.

        trace = qjax.trace if self.target is None else functools.partial(qjax.trace, target=self.target)
        frozen = {}
        for graph, samples in data.items():
            source = keeping_state(graph) if self.stream else graph
            net = trace(source, weights=self.weights or "int8", activations=self.activations, feedback=pairs)
            if net.source.state and not self.stream:
                raise QjaxError(
                    "the model keeps state between calls, so it is calibrated on consecutive frames: if the "
                    "samples are that, pass --stream"
                )
            if graph.memory.tensors and not net.source.state:
                tell(
                    "recurrent layers will start each sequence from zero: if samples are one stream, pass --stream"
                )
            size = 1 if net.source.state else samples_at_once(graph)
            frozen[graph] = net.freeze(training.calibrate(net, samples.announce().batches(size)))
        return frozen[model] if model in frozen else signatures.joined([frozen.get(g, g) for g in graphs])


def formats_as_json(graph: Graph) -> dict[str, object]:
    return {
        "inputs": {tensor.name: tensor.dtype.name for tensor in graph.inputs},
        "outputs": {tensor.name: tensor.dtype.name for tensor in graph.outputs},
        "activations": _activation_types(graph),
    }


def formats_as_text(graph: Graph, named: bool) -> str:
    inputs, outputs = (", ".join(t.dtype.name for t in ends) for ends in (graph.inputs, graph.outputs))
    counts = ", ".join(f"{count} {dtype}" for dtype, count in _activation_types(graph).items())
    is_wider = not named and not {"int16", "float32"}.isdisjoint(_activation_types(graph))
    way_back = " (--activations int8 asks for int8 throughout)" if is_wider else ""
    return printable(
        f"quantized: it takes {inputs} and gives {outputs}; the activations are {counts}{way_back}"
    )


def _activation_types(graph: Graph) -> dict[str, int]:
    types = (tensor.dtype.name for node in graph.nodes for tensor in node.outputs)
    return dict(collections.Counter(types).most_common())


def _data(graph: Graph, paths: Sequence[Path], reading: Reading, has_others: bool) -> DataSet:
    try:
        require_sizes(graph)
        return DataSet(paths, graph.inputs, reading)
    except QjaxError as error:
        if not has_others:
            raise
        raise QjaxError(
            f"for the signature {', '.join(signatures.keys(graph))}: {error}\n"
            "  fix: give one .npz with an array for the inputs of every signature, or choose one with --signature"
        ) from None


def _feedback_pairs(text: str | None) -> dict[int | str, int | str] | None:
    if text is None:
        return None
    pairs = [] if text == "none" else [pair.split(":") for pair in text.split(",")]
    try:
        return {int(state): int(result) for state, result in pairs}
    except ValueError:
        raise QjaxError(
            f"--feedback is {text!r}, and must be INPUT:OUTPUT positions such as 1:1,2:2, or none"
        ) from None
