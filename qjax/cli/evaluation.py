"""Several files scored on one data set."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

import qjax
from qjax import export
from qjax.data.samples import squeezed
from qjax.errors import QjaxError
from qjax.graph import Graph, Tensor
from qjax.graph.expand.weights import has_integer_activations
from qjax.targets.ethos_u.compiled import compiled_for
from qjax.text import table
from qjax.training.analysis.labels import Score
from qjax.training.analysis.scores import Evaluation, Tally

from . import labels as label_files
from .inputs import Batch, DataSet
from .printing import tell
from .running import Runner, real_values, samples_at_once
from .values import Reading

Model = tuple[Path, Graph]


@dataclasses.dataclass
class Result:
    """One row of the table."""

    file: Path
    against: str | None = None
    """What it is compared with."""
    nearness: Evaluation | None = None
    score: float | None = None
    float_score: float | None = None

    def to_dict(self) -> dict[str, object]:
        figures = {
            name: getattr(self.nearness, name, None) for name in ("db", "worst_db", "cosine", "agreement")
        }
        figures = {name: None if x is None or math.isnan(x) else x for name, x in figures.items()}
        scores = {"score": self.score, "float_score": self.float_score}
        return {"file": str(self.file), "against": self.against, **figures, **scores}


def as_text(results: Sequence[Result], samples: int) -> str:
    columns = {
        "db": ("dB", ".1f"),
        "worst_db": ("worst channel", ".1f"),
        "cosine": ("cosine", ".4f"),
        "agreement": ("agreement", ".1%"),
        "score": ("top-1", ".1%"),
        "float_score": ("reference's top-1", ".1%"),
        "against": ("reference", ""),
    }
    rows = [result.to_dict() for result in results]
    columns = {key: column for key, column in columns.items() if any(row[key] is not None for row in rows)}
    lines = [["file", *(title for title, _ in columns.values())]]
    for row in rows:
        cells = ("-" if row[key] is None else format(row[key], form) for key, (_, form) in columns.items())
        lines.append([str(row["file"]), *cells])
    sides = "<" + "".join(">" if form else "<" for _, form in columns.values())
    varied = all(result.nearness is None or result.nearness.varied for result in results)
    note = "" if varied else "; the outputs do not vary, so the dB say little"
    return f"{table(lines, sides)}\n\n{samples:,} sample(s){note}"


class Contestant:
    """A file with its own view of the data, since files may differ in size, layout and type."""

    def __init__(
        self, model: Model, paths: Sequence[Path] | None, reading: Reading, origin: Graph, shared: bool
    ) -> None:
        self.file, self.graph = model
        if len(self.graph.inputs) != len(origin.inputs):
            raise QjaxError(
                f"{self.file} takes {len(self.graph.inputs)} input(s), and another file {len(origin.inputs)}"
            )
        try:
            self.data = DataSet(paths, self.graph.inputs, reading, origin.inputs, shared)
        except QjaxError as error:
            raise QjaxError(f"for {self.file}: {error}") from None

    def runner(self, stream: bool) -> Callable[[Batch], Batch]:
        run = Runner(export.emulate(self.graph) if compiled_for(self.graph) else self.graph, stream)
        return lambda batch: real_values(self.graph.outputs, run(batch))

    def float_twin(self) -> Callable[[Batch], Batch]:
        """The file's own weights, with no activation rounded."""
        graph = self.graph
        if not has_integer_activations(graph):
            raise QjaxError("its activations are floats already")
        if compiled_for(graph) or graph.memory.tensors:
            raise QjaxError("it is compiled" if compiled_for(graph) else "it keeps state")
        net = qjax.trace(graph, target="litert" if graph.arithmetic == "litert" else "tflm", rewrite=False)

        def run(batch: Batch) -> Batch:
            outputs = net.apply_float(net.params, *real_values(graph.inputs, batch))
            return tuple(map(np.asarray, jax.tree.leaves(outputs)))

        return run


class Comparison:
    """Opening it checks the files, the data and the labels against each other; `results` then runs them."""

    def __init__(
        self,
        models: Sequence[Model],
        reference: Model | None,
        paths: Sequence[Path] | None,
        reading: Reading,
        stream: bool,
    ) -> None:
        everyone = [*models, *filter(None, [reference])]
        # The first integer input says what stored integers and pixels stand for, in the float files too.
        origin = next((g for _, g in everyone if any(t.scale is not None for t in g.inputs)), models[0][1])
        opened = [Contestant(model, paths, reading, origin, reference is not None) for model in everyone]
        self._files, self._reference = opened[: len(models)], opened[-1] if reference else None
        self._stream, self._labels = stream, np.empty(0)
        self.data = opened[0].data.announce()
        for other in opened[1:]:
            if other.data.count != self.data.count:
                raise QjaxError(
                    f"the data is {self.data.count:,} samples for {opened[0].file}, and {other.data.count:,} for "
                    f"{other.file}: evaluate them one at a time"
                )
            if other.data.notes() != self.data.notes():
                tell(f"for {other.file}: {'; '.join(other.data.notes()) or 'the data is taken as it is'}")

    def label(self, path: Path | None, class_list: Path | None) -> None:
        """Takes the labels from `path`, or else from the subfolders, if the data has any."""
        graph, listing = self._files[0].graph, self.data.listing
        classes = label_files.Classes(_class_count(graph), class_list)
        if path and path.is_dir():
            if listing is None or not path.samefile(listing.path):
                raise QjaxError(f"--labels is the folder {path}, whose subfolders label only its own files")
            self._labels = label_files.from_subfolders(listing, classes)
        elif path:
            self._labels = label_files.from_file(path, self.data, classes)
        elif listing and listing.folder and any(map(listing.folder.subfolder, listing.folder.files)):
            try:
                self._labels = label_files.from_subfolders(listing, classes)
            except QjaxError as error:
                if class_list or not self._reference:
                    raise
                tell(f"there is no top-1 score: {error}")
        elif class_list:
            raise QjaxError("--classes numbers the labels, and there are none: pass --labels")

    def results(self) -> list[Result]:
        everyone = [*self._files, *filter(None, [self._reference])]
        size = min(samples_at_once(each.graph, self._stream) for each in everyone)
        rows = [_Row(each, self._reference, self._stream, len(self._labels) > 0) for each in self._files]
        run_reference = self._reference.runner(self._stream) if self._reference else None
        streams: list[Iterator[Batch]] = [each.data.batches(size, each is everyone[0]) for each in everyone]
        for index, batches in enumerate(zip(*streams, strict=True)):
            wanted = run_reference(batches[-1]) if run_reference else None
            for row, batch in zip(rows, batches, strict=False):
                row.add(batch, wanted, np.asarray(self._labels[index * size : (index + 1) * size]))
        return [row.result() for row in rows]


class _Row:
    """The sums for one file."""

    def __init__(self, model: Contestant, reference: Contestant | None, stream: bool, labelled: bool) -> None:
        self._model, self._reference, self._run = model, reference or model, model.runner(stream)
        self._against, self._twin = str(reference.file) if reference else None, None
        self._tally, self._scores = Tally(), (Score(), Score()) if labelled else None
        if reference:
            self._order = _matching_outputs(model, reference)
        else:
            self._order = list(range(len(model.graph.outputs)))
            try:
                self._twin, self._against = model.float_twin(), "itself, with float activations"
            except QjaxError as error:
                problem = f"{model.file} cannot be compared with itself in float, as {error}"
                if not labelled:
                    raise QjaxError(f"{problem}: pass --reference FILE or --labels Y") from None
                if has_integer_activations(model.graph):
                    tell(problem)

    def add(self, batch: Batch, wanted: Batch | None, labels: np.ndarray) -> None:
        found, wanted = self._run(batch), self._twin(batch) if self._twin else wanted
        if wanted is not None:
            wanted = tuple(wanted[i].reshape(y.shape) for i, y in zip(self._order, found, strict=True))
            self._tally.add(found, wanted)
        for score, outputs in zip(self._scores or (), (found, wanted), strict=False):
            if outputs is not None:
                score.add(_class_scores(self._model.graph, outputs[0]), labels)

    def result(self) -> Result:
        result = Result(self._model.file, self._against, self._tally.result() if self._against else None)
        if self._scores:
            result.score = self._scores[0].result()
            result.float_score = self._scores[1].result() if self._against else None
        return result


def _matching_outputs(model: Contestant, reference: Contestant) -> list[int]:
    """The place of each output among the reference's. Converters reorder outputs, so names and shapes come first."""
    ours, theirs = model.graph.outputs, reference.graph.outputs
    for key in (lambda tensor: tensor.name, _sizes):
        keys = [key(tensor) for tensor in theirs]
        if len(set(keys)) == len(keys) and sorted(map(key, ours)) == sorted(keys):
            order = [keys.index(key(tensor)) for tensor in ours]
            break
    else:
        order = list(range(len(theirs)))
    if list(map(_sizes, ours)) != [_sizes(theirs[i]) for i in order]:
        raise QjaxError(
            f"{model.file} has outputs of the shapes {[t.shape for t in ours]}, and {reference.file} "
            f"{[t.shape for t in theirs]}: the reference must be the same model"
        )
    return order


def _sizes(tensor: Tensor) -> tuple[int, ...]:
    return squeezed(tensor.shape)


def _ends_in_sigmoid(graph: Graph) -> bool:
    node = graph.producers.get(graph.outputs[0])
    while node and node.op in ("QUANTIZE", "DEQUANTIZE", "RESHAPE", "SQUEEZE"):
        node = graph.producers.get(node.inputs[0])
    return node is not None and node.op == "LOGISTIC"


def _channels(output: Tensor) -> int:
    """The last axis; or the only one that is longer than 1, as in a convolution's `(1, classes, 1, 1)`."""
    return output.shape[-1] if len(_sizes(output)) > 1 else output.size


def _class_count(graph: Graph) -> int | None:
    """None if the first output holds class numbers. One probability stands for two classes."""
    output = graph.outputs[0]
    if output.scale is None and output.dtype.kind != "f":
        return None
    return 2 if _channels(output) == 1 and _ends_in_sigmoid(graph) else _channels(output)


def _class_scores(graph: Graph, y: np.ndarray) -> np.ndarray:
    """With the classes along the last axis."""
    count, output = _class_count(graph), graph.outputs[0]
    if count is None:
        return y
    if count == 1:
        raise QjaxError(
            "the first output has one channel and is no probability, so there is no top class to hold against "
            "labels: leave them out"
        )
    y = y.reshape(-1, *_sizes(output))
    return np.stack([1 - y, y], -1) if _channels(output) == 1 else y
