"""Finds where a model in training mode drops values."""

import dataclasses
from collections.abc import Sequence

from .recognised import Dropout
from .terms import Shape, Term, carried, moves_units, ordered, reshape, unexpanded
from .views import View


@dataclasses.dataclass(frozen=True)
class Drop:
    rate: float
    mask_shape: Shape
    place: str
    """The user's line."""

    def beneath(self, x: Term) -> tuple[Term, "Drop"]:
        """The same dropout before the reshapes and transposes that end `x`, since those get merged."""
        mask, inner = self.mask_shape, x.args[0] if x.args else x
        if x.op == "transpose":
            mask = tuple(mask[x["order"].index(axis)] for axis in range(x.ndim))
        elif moves_units(x):
            mask = carried(mask, x.shape, inner.shape, 1)
        elif x.op == "reshape" and mask == x.shape:
            mask = inner.shape
        else:
            return x, self
        return Drop(self.rate, mask, self.place).beneath(inner)

    def on(self, view: View) -> Dropout:
        """The same decisions, over the axes of the tensor behind a view."""
        shared = [
            run for runs, size in zip(view.axes, self.mask_shape, strict=True) if size == 1 for run in runs
        ]
        shape, stride = [], view.tensor.size
        for size in view.tensor.shape:
            stride //= size
            inside = [run.size for run in shared if stride <= run.stride < stride * size]
            shape.append(1 if inside == [size] else size)
        return Dropout(view.tensor.name, self.rate, tuple(shape))


def as_dropout(primitive: str, args: Sequence[Term], place: str) -> tuple[Term, Drop] | None:
    """The term that an equation drops values from, if it selects or multiplies by a Bernoulli mask."""
    if primitive not in ("select_n", "mul") or sum(arg.live for arg in args) != 1:
        return None
    mask = next((arg for arg in args if arg.random), None)
    if mask is None:
        return None
    draws = (term for term in ordered([mask], lambda term: term.random) if term.op == "lt")
    keep = next((term.args[1].number for term in draws), None)
    if keep is None:
        return None
    x = next(arg for arg in args if arg.live)
    if primitive == "select_n":
        scaled = x.args[0] if x.op == "reshape" else x
        if scaled.op not in ("div", "mul"):
            return None
        x = reshape(next(arg for arg in scaled.args if arg.live), x.shape)
    return x, Drop(round(1 - keep, 6), unexpanded(mask).shape, place)
