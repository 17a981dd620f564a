"""The numbers that a run reports."""

import dataclasses
import math
import numbers
from collections.abc import Mapping

import jax
import numpy as np

from qjax.errors import QjaxError

Columns = dict[str, list[float]]


@dataclasses.dataclass
class History:
    """What `fit` has measured, as columns by name. It is kept in checkpoints, so a resumed run's is whole.

    ```python
    history = training.History()
    params = training.fit(params, loss, data, optimizer, steps=2000, history=history)
    plt.plot(history.training["step"], history.training["loss"])
    ```

    Attributes:
        training: "step", "loss" and the loss's metrics, for each step.
        evaluation: "step" and the numbers that `evaluate` returned. One bare number is called "value".
        best_step: The step whose evaluation was best, if `fit` was given `best`.
    """

    training: Columns = dataclasses.field(default_factory=dict)
    evaluation: Columns = dataclasses.field(default_factory=dict)
    best_step: int | None = None


def add_row(columns: Columns, step: int, row: Mapping[str, float]) -> None:
    """Columns stay equally long: a number that a row lacks is NaN."""
    length, row = len(columns.get("step", ())), {**row, "step": step}
    for name in {**columns, **row}:
        if name not in columns:
            columns[name] = [math.nan] * length
        columns[name].append(row.get(name, math.nan))


def cut_after(columns: Columns, step: int) -> None:
    length = sum(found <= step for found in columns.get("step", ()))
    for column in columns.values():
        del column[length:]


def by_name(result: object) -> dict[str, object]:
    """The leaves of a dict, under names such as "test/accuracy"."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/") or "value": leaf
        for path, leaf in jax.tree.leaves_with_path(dict(result) if isinstance(result, Mapping) else result)
    }


def numbers_in(result: object) -> dict[str, float]:
    return {name: float(np.asarray(leaf)) for name, leaf in by_name(result).items() if _is_number(leaf)}


def _is_number(leaf: object) -> bool:
    return isinstance(leaf, numbers.Real) or (isinstance(leaf, jax.Array | np.ndarray) and not leaf.ndim)


def described(result: object) -> str:
    if isinstance(result, Mapping):
        return ", ".join(f"{name} {described(value)}" for name, value in result.items())
    is_real = _is_number(result) and not isinstance(result, numbers.Integral)
    return f"{float(np.asarray(result)):.5g}" if is_real else str(result)


def score(best: str, row: Mapping[str, float]) -> float:
    """The number of an evaluation that `best` names, such that higher is better."""
    name = best.removeprefix("-")
    if name not in row:
        raise QjaxError(
            f"`best` is {best!r}, and `evaluate` returned no number of that name: it returned "
            f"{', '.join(map(repr, row)) or 'none'}"
        )
    return row[name] if name == best else -row[name]
