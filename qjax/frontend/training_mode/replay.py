"""A model in training mode, as terms that can be run in float from any of the graph's tensors on."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from ..jaxpr.terms import Term
from ..lower.views import View
from ..models.model import Model

Behaviour = Literal["frozen"] | float
"""What a BatchNorm does in training: nothing, or follow the batches with this momentum."""


@dataclasses.dataclass(frozen=True, eq=False)
class Norm:
    """One call of a BatchNorm."""

    x: Term
    mean: Term
    """A leaf; or part of one, where layers are stacked for a scan."""
    variance: Term
    feature_axes: tuple[int, ...]
    momentum: float | None
    """None if it is frozen."""
    axis_names: Sequence[str] = ()
    mask: Term | None = None
    """The elements that count."""

    @property
    def operands(self) -> list[Term]:
        return [self.x] if self.mask is None else [self.mask, self.x]

    @property
    def leaves(self) -> frozenset[int]:
        return self.mean.leaves | self.variance.leaves


@dataclasses.dataclass(frozen=True, eq=False)
class Replay:
    """A graph from a file has no training mode, so its replay is empty."""

    model: Model | None = None
    inputs: Sequence[Term] = ()
    outputs: Sequence[Term] = ()
    views: Mapping[Term, View] = dataclasses.field(default_factory=dict)
    """The terms that have a tensor in the graph. What a dropout takes and what it gives have the same."""
    noise: Collection[Term] = ()
    """The steps that inference leaves out."""
    rules: Collection[Term] = ()
    """The results of the model's own gradient rules."""
    norms: Sequence[Norm] = ()
    """In the order of their calls."""
    norms_read: Mapping[Term, Sequence[Norm]] = dataclasses.field(default_factory=dict)
    """The calls whose statistics a term's constant operands are made of."""
    trained: Mapping[str, Term] = dataclasses.field(default_factory=dict)
    """The graph's constants that depend on leaves, by name."""
    refusal: str | None = None
    """Why the gradient rules cannot be kept in this mode, if they cannot."""
