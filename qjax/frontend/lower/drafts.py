"""Drafts nodes, names them, and moves data where an operator needs another layout."""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ...core.operator import Operator
from ...graph import Tensor
from ...graph.builder import MOST_JOINED
from ...graph.names import Names
from ...ops.registry import lookup
from ..jaxpr.terms import INDEX, REAL, Shape, Term, long_axes, squeezed
from .views import Frame, Run, View, constant_in_frame, frame_order, framed_shape, merged

Operand = Tensor | Term | np.ndarray | None
"""An activation, a constant that may train, a constant of shapes or axes, or nothing."""


class Refusal(Exception):
    """A term has no integer form. The arguments are the cause and a way out."""


@dataclasses.dataclass(eq=False)
class Draft:
    """A node that later steps may still be folded into."""

    op: str
    operands: list[Operand]
    output: Tensor
    attrs: dict[str, object]
    source: str | None
    more_outputs: Sequence[Tensor] = ()

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.output, *self.more_outputs)

    @property
    def operator(self) -> Operator:
        return lookup(self.op)


def indices(*values: int | Sequence[int]) -> np.ndarray:
    return np.array(values, INDEX)


class Drafts:
    """The nodes so far, and where their tensors hold each term. `building.py` makes a graph of them."""

    def __init__(
        self, layer_of: Callable[[Term], str | None], paths: Sequence[Sequence[object]] = ()
    ) -> None:
        self.paths = paths
        """Of the model's leaves."""
        self.called: dict[Hashable, Draft] = {}
        """The nodes of the nets that the model calls, since several terms may be the results of one."""
        self.by_output: dict[Tensor, Draft] = {}
        self.views: dict[Term, View] = {}
        self.readers: collections.Counter[Tensor] = collections.Counter()
        """How many terms read each tensor. One that has a single reader may be changed in place."""
        self.names = Names(first=1)
        self.source: str | None = None
        self._layer_of = layer_of
        self._layers: dict[Tensor, tuple[int, str]] = {}
        self._moved: dict[Hashable, Tensor] = {}
        self._before_reshape: dict[Tensor, Tensor] = {}
        self._held: dict[Tensor, list[Term]] = collections.defaultdict(list)
        self._overwritten: set[Term] = set()

    def place(self, term: Term, view: View) -> None:
        self.views[term] = view
        self._held[view.tensor].append(term)

    def overwrite(self, tensor: Tensor) -> None:
        """A later step is folded into the tensor's node, so the terms that it held so far are gone."""
        self._overwritten.update(self._held.pop(tensor, ()))

    def holding(self, term: Term) -> View | None:
        """Where the finished graph has the values of a term, if it has them."""
        if term in self.views:
            return None if term in self._overwritten else self.views[term]
        inner = self.holding(term.args[0]) if term.op in ("reshape", "transpose") else None
        if inner is None:
            return None
        return inner.reshaped(term.shape) if term.op == "reshape" else inner.transposed(term["order"])

    def input(self, name: str, shape: Shape, dtype: np.dtype) -> Tensor:
        tensor = Tensor(self.names.unique(name), shape, dtype)
        self._layers[tensor] = 0, tensor.name
        return tensor

    def emit(
        self,
        op: str,
        operands: Sequence[Operand],
        shape: Sequence[int],
        dtype: np.dtype | None = None,
        layer: Term | None = None,
        **attrs: object,
    ) -> Tensor:
        """Add a node. It is named after the parameters in `layer`, or else the latest layer that it reads."""
        data = [operand for operand in operands if isinstance(operand, Tensor)]
        if layer is None:
            layer = next((x for x in operands if isinstance(x, Term) and self._layer_of(x)), None)
        if layer is None:
            origin = max(self._layers[tensor] for tensor in data)
            name = self.names.unique(f"{origin[1]}/{op.lower()}")
        else:
            name = self.names.unique(self._layer_of(layer) or op.lower())
            origin = len(self.by_output) + 1, name
        output = Tensor(name, tuple(shape), data[0].dtype if dtype is None else dtype)
        self._layers[output] = origin
        self.by_output[output] = Draft(op, list(operands), output, attrs, self.source)
        return output

    def emit_layer(
        self,
        name: str,
        op: str,
        operands: Sequence[Operand],
        results: Sequence[tuple[Shape, np.dtype]],
        attrs: dict[str, object],
    ) -> Draft:
        """Add a node that has a name already, with results of these shapes and types."""
        first, *others = (Tensor(self.names.unique(name), shape, dtype) for shape, dtype in results)
        draft = Draft(op, list(operands), first, attrs, self.source, others)
        self._layers.update(dict.fromkeys(draft.outputs, (len(self.by_output) + 1, first.name)))
        self.by_output.update(dict.fromkeys(draft.outputs, draft))
        return draft

    def _once(self, op: str, x: Tensor, operand: Sequence[int], shape: Shape) -> Tensor:
        key = op, x, tuple(operand)
        if key not in self._moved:
            self._moved[key] = self.emit(op, [x, indices(*operand)], shape)
        return self._moved[key]

    def reshaped(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        shape = tuple(shape)
        if x.shape != shape:
            x = self._before_reshape.get(x, x)
        if x.shape == shape:
            return x
        y = self._once("RESHAPE", x, shape, shape)
        self._before_reshape[y] = x
        return y

    def joined(self, pieces: Sequence[Tensor | Term], axis: int) -> Tensor:
        if len(pieces) == 1 and isinstance(pieces[0], Tensor):
            return pieces[0]
        if len(pieces) > MOST_JOINED and all(isinstance(piece, Tensor) for piece in pieces[::MOST_JOINED]):
            starts = range(0, len(pieces), MOST_JOINED)
            return self.joined([self.joined(pieces[at : at + MOST_JOINED], axis) for at in starts], axis)
        shape = list(pieces[0].shape)
        shape[axis] = sum(piece.shape[axis] for piece in pieces)
        return self.emit("CONCATENATION", pieces, shape, axis=axis)

    def arranged(self, view: View, order: Sequence[int] | None, shape: Sequence[int]) -> Tensor:
        """A tensor of `shape` that holds the view with its axes in `order`."""
        runs = view.runs(order)
        x = self._in_order(view.tensor, [run for run in runs if run.stride])
        return self.reshaped(self._repeated(x, runs) if view.repeats else x, shape)

    def in_frame(self, term: Term, frame: Frame) -> Tensor:
        """A tensor that holds a live term in this layout."""
        return self.arranged(self.views[term], frame_order(frame, term.ndim), framed_shape(frame, term.shape))

    def operand(self, term: Term, frame: Frame) -> Tensor | Term:
        """`in_frame` for a term that may be a constant."""
        return self.in_frame(term, frame) if term.live else constant_in_frame(term, frame)

    def _in_order(self, x: Tensor, runs: list[Run]) -> Tensor:
        if len(merged(runs)) <= 1:
            return x
        stored = sorted(runs, key=lambda run: -run.stride)
        if len(x.shape) > 4 or tuple(run.size for run in stored) != squeezed(x.shape):
            runs = merged(runs)
            stored = sorted(runs, key=lambda run: -run.stride)
            sizes = [run.size for run in stored]
            x = self.reshaped(x, [1, *sizes] if len(sizes) < 4 else sizes)
        long = long_axes(x.shape)
        order = [axis for axis in range(len(x.shape)) if axis not in long]
        order += [long[stored.index(run)] for run in runs]
        return self._once("TRANSPOSE", x, order, tuple(x.shape[axis] for axis in order))

    def _repeated(self, x: Tensor, runs: list[Run]) -> Tensor:
        """Carry out the repeats among `runs`. NPUs do that as a resize, or else by joining copies."""
        between, factors = [1], []
        for run in merged(runs):
            if run.stride:
                between[-1] *= run.size
            else:
                factors.append(run.size)
                between.append(1)
        if x.dtype != REAL:
            ones = [size for pair in zip(between, [1] * len(between), strict=True) for size in pair][:-1]
            many = [size for pair in zip(between, [*factors, 1], strict=True) for size in pair][:-1]
            return self._once("BROADCAST_TO", self.reshaped(x, ones), many, tuple(many))
        if len(factors) == 2 and factors[0] == factors[1] in (2, 4, 8):
            return self._resized(self.reshaped(x, (1, *between)), *factors)
        for index in reversed(range(len(factors))):
            outer, factor = math.prod(between[: index + 1]), factors[index]
            if outer == 1 or factor in (2, 4, 8):
                x = self._resized(self.reshaped(x, (1, 1, outer, x.size // outer)), 1, factor)
            else:
                x = self.joined([self.reshaped(x, (1, outer, x.size // outer))] * factor, 2)
        return x

    def _resized(self, x: Tensor, down: int, across: int) -> Tensor:
        size = x.shape[1] * down, x.shape[2] * across
        return self._once("RESIZE_NEAREST_NEIGHBOR", x, size, (1, *size, x.shape[3]))
