"""A model's score against labels, batch by batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np

from qjax.errors import QjaxError
from qjax.typing import PyTree

Metric = Callable[[PyTree, PyTree], float]


class Labels:
    """Hands out labels in step with the batches: from one array for all samples, or from an item for each batch."""

    def __init__(self, labels: PyTree) -> None:
        if isinstance(labels, list | tuple | range) and all(np.isscalar(label) for label in labels):
            labels = np.asarray(labels)
        items = [labels] if isinstance(labels, dict) or hasattr(labels, "__array__") else labels
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise QjaxError(
                f"`labels` is {type(labels).__name__}, and must be an array, or yield one for each batch"
            )
        self._items: Iterator[PyTree] = iter(items)
        self._waiting: PyTree = None
        self._taken = 0

    def take(self, count: int) -> PyTree:
        """The labels of the next `count` samples."""
        while _length(self._waiting) < count:
            if (item := next(self._items, None)) is None:
                found = self._taken + _length(self._waiting)
                raise QjaxError(f"`labels` has {found} labels, and `batches` has more samples")
            item = jax.tree.map(np.atleast_1d, item, is_leaf=lambda x: isinstance(x, list))
            self._waiting = _joined([self._waiting, item]) if _length(self._waiting) else item
        taken = jax.tree.map(lambda x: x[:count], self._waiting)
        self._waiting, self._taken = jax.tree.map(lambda x: x[count:], self._waiting), self._taken + count
        return taken

    def require_end(self) -> None:
        if _length(self._waiting) or _length(next(self._items, None)):
            raise QjaxError(f"`batches` has {self._taken} samples, and `labels` has more labels")


def _length(labels: PyTree) -> int:
    return min((len(np.atleast_1d(x)) for x in jax.tree.leaves(labels)), default=0)


def _joined(batches: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


class Score:
    """Top-1 accuracy of the first output; or a metric, for which all outputs and labels are kept.

    A metric such as an F1 score or an area under a curve is no mean over batches, so it is called once.
    """

    def __init__(self, metric: Metric | None = None) -> None:
        self._metric = metric
        self._kept: list[tuple[PyTree, PyTree]] = []
        self._right = self._count = 0

    def add(self, outputs: PyTree, labels: PyTree) -> None:
        if self._metric is not None:
            self._kept.append((jax.tree.map(np.atleast_1d, outputs), labels))
            return
        right = _is_right(np.atleast_1d(jax.tree.leaves(outputs)[0]), labels)
        self._right += int(right.sum())
        self._count += right.size

    def result(self) -> float:
        if self._metric is None:
            return self._right / self._count
        outputs, labels = zip(*self._kept, strict=True)
        value = self._metric(_joined(outputs), _joined(labels))
        if np.size(value) != 1 or np.asarray(value).dtype.kind not in "biuf":
            found = f"an array of shape {np.shape(value)}" if np.ndim(value) else type(value).__name__
            raise QjaxError(f"`metric` must return one number for all samples, and returned {found}")
        return float(np.asarray(value).item())


def _is_right(output: np.ndarray, labels: PyTree) -> np.ndarray:
    """For each position of an output, whether its top class is the label's."""
    way_out = "give class numbers, or a `metric` of your own"
    if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "biuf":
        raise QjaxError(f"top-1 accuracy needs one array of numbers as labels: {way_out}")
    if output.dtype.kind in "biu":
        chosen, classes = output, None
    elif output.ndim > 1 and output.shape[-1] > 1:
        chosen, classes = output.argmax(-1), output.shape[-1]
        if labels.size == output.size and _is_one_hot(rows := labels.reshape(output.shape)):
            labels = rows.argmax(-1)
    else:
        raise QjaxError("the first output has one channel, and so no top class: give a `metric` of your own")
    if labels.size != chosen.size:
        raise QjaxError(
            f"labels of shape {labels.shape} do not fit outputs of shape {output.shape}: {way_out}"
        )
    if classes is not None and (bad := labels[~np.isin(labels, np.arange(classes))]).size:
        raise QjaxError(f"a label is {bad[0]}, and the model has the classes 0 to {classes - 1}: {way_out}")
    return chosen == labels.reshape(chosen.shape)


def _is_one_hot(rows: np.ndarray) -> bool:
    return bool(np.isin(rows, (0, 1)).all() and (rows.sum(-1) == 1).all())
