"""What the search for advice chooses from."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

from qjax.graph import Graph
from qjax.net import Net
from qjax.targets import Target
from qjax.targets.advice import Change
from qjax.targets.footprint import SRAM

from ..ethos_u.cost import Estimate

CALIBRATED, PRUNED = 0.03, 0.06
"""Margins. Calibration rounds weights in its own way, and pruning also moves those that remain."""


@dataclasses.dataclass(frozen=True)
class Subject:
    """A model that misses a budget."""

    estimate: Estimate
    target: Target
    net: Net | None
    """What the graph comes from, if that is at hand."""
    missed: Collection[str]
    verify: bool = True

    @property
    def graph(self) -> Graph:
        return self.estimate.compiled.graph

    @property
    def is_traced(self) -> bool:
        """If so, its owner follows advice by tracing and calibrating again, which gives other integers."""
        return self.graph.target is not None

    @property
    def is_float(self) -> bool:
        return all(tensor.scale is None for node in self.graph.nodes for tensor in node.outputs)

    @property
    def moved_by_weights(self) -> set[str]:
        """Vela drops its buffers for weights when SRAM is short, so they take SRAM only if they live there."""
        return {"flash", "cycles", *(["sram"] if self.estimate.footprint.model_in == SRAM else [])}


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A change, and how it is made for a trial."""

    change: Change
    edit: Callable[[Graph], Graph] = lambda graph: graph
    """It raises a `QjaxError` if the graph cannot be changed so."""
    board: dict[str, str] = dataclasses.field(default_factory=dict)
    margin: float = 0.0
    """The share of a budget to keep spare, where following the advice gives other weights than `edit` does."""


@dataclasses.dataclass(frozen=True, eq=False)
class Ladder:
    """Changes of one kind, from the mildest to the strongest."""

    steps: Sequence[Step]
    moves: Collection[str]
    """The figures that they can lower."""
    usual: int = 0
    """The position of the step to try first. Those after it tend to cost much accuracy."""
