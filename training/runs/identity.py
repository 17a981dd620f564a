"""What makes a run the same run: where it started, its nets, and its optimizer."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from qjax.net.net import Net
from qjax.net.prepare import ranges
from qjax.typing import PyTree

from .description import Description
from .step import State, Step
from .trees import Arrays, leaves_by_path, to_arrays

TOLERANCE = 1e-4


@dataclasses.dataclass(frozen=True)
class Identity:
    start: Mapping[str, str]
    """A digest of each starting weight and statistic. Ranges are left out: calibration may see other batches."""
    key: list[int] | None
    trained: list[str]
    nets: list[Description]
    responses: list[list[list[float]]]
    """See `Optimizer.responses`."""
    steps: int | None

    @classmethod
    def of(cls, state: State, step: Step, nets: Sequence[Net], steps: int | None) -> "Identity":
        statistics = [net.stats["model"] for net in nets]
        return cls(
            _digests({"params": state.params, "stats": state.stats, "net": statistics}),
            None if step.key is None else to_arrays(step.key)[""].tolist(),
            [path for path, trains in leaves_by_path(step.mask).items() if trains],
            [Description.of(net) for net in nets],
            step.optimizer.responses(state.params, step.mask).tolist(),
            None if steps is None else int(steps),
        )

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Identity":
        return cls(**{**record, "nets": [Description(**net) for net in record["nets"]]})

    def starts_at(self, params: Arrays) -> bool:
        """Whether the starting weights are these."""
        ours = {path: digest for path, digest in self.start.items() if path.startswith("params")}
        stored = {f"params{path}": array for path, array in params.items()}
        return all(path in stored and _digest(stored[path]) == digest for path, digest in ours.items())

    def differences(self, saved: "Identity") -> Iterator[str]:
        for here, there in zip(self.nets, saved.nets, strict=False):
            if difference := here.difference(there):
                yield f"it has other formats or layers: {difference}"
        if len(self.nets) != len(saved.nets):
            yield f"its loss trained {len(saved.nets)} of qjax's nets, and this one trains {len(self.nets)}"
        for path, digest in self.start.items():
            if saved.start.get(path) != digest:
                yield f"it started from other weights or statistics, such as {path}"
        if self.key != saved.key:
            yield "it has another `key`"
        for path in sorted(set(self.trained) ^ set(saved.trained)):
            yield f"params{path} {'was frozen' if path in self.trained else 'trained'} in it, unlike here"
        if not self._responds_like(saved):
            yield "it has another optimizer, or another learning rate, schedule or other hyperparameter"

    def _responds_like(self, saved: "Identity") -> bool:
        here, there = np.array(self.responses), np.array(saved.responses)
        if self.steps is None or self.steps != saved.steps:
            # A longer run may stretch its schedule, so only the first rate that is not zero is compared.
            count = 1 + int(np.argmax(there.any(axis=(1, 2))))
            here, there = here[:count], there[:count]
        return here.shape == there.shape and np.allclose(here, there, TOLERANCE, 0, equal_nan=True)


def _digests(trees: Mapping[str, PyTree]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, tree in trees.items():
        no_ranges = jax.tree.map(lambda x: None if ranges.is_entry(x) else x, tree, is_leaf=ranges.is_entry)
        found |= {name + path: _digest(array) for path, array in to_arrays(no_ranges).items()}
    return found


def _digest(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()[:16]
