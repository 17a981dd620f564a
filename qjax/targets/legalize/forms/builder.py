"""Emits the nodes of a form, each with its type and, where that is known without data, its range."""

import dataclasses

import numpy as np

from ....graph import Node, Tensor
from ....graph.builder import Builder
from ....graph.names import Names

INT8, INT16 = np.dtype(np.int8), np.dtype(np.int16)


@dataclasses.dataclass(frozen=True)
class Span:
    """A range from `low` to `high`, times `size ** degree`, where the range of the tensor `of` reaches `size`.

    Calibration sees only the float model. In that an estimate is exact and a pole does not saturate, so it
    would give the steps of a form ranges that do not suit their integers.
    """

    low: float
    high: float
    of: str | None = None
    degree: float = 0.0

    def power(self, exponent: float, factor: float = 1.0) -> "Span":
        """From zero to `factor * high ** exponent`."""
        return Span(0, factor * self.high**exponent, self.of, self.degree * exponent)


@dataclasses.dataclass(frozen=True)
class Limit:
    """A form is right only while a tensor's magnitude is at most `largest`. Calibration refuses data beyond it."""

    largest: float
    cause: str
    """With a `{}` for the magnitude that was seen."""
    fix: str


@dataclasses.dataclass
class Notes:
    """What the planner must know of the new nodes. The keys are names of tensors."""

    types: dict[str, np.dtype] = dataclasses.field(default_factory=dict)
    """The type that the node which writes it runs in."""
    spans: dict[str, Span] = dataclasses.field(default_factory=dict)
    """They hold for its conversions too."""
    narrowed: dict[str, Span] = dataclasses.field(default_factory=dict)
    """These hold only for its conversion to int8."""
    softmaxes: dict[str, Node] = dataclasses.field(default_factory=dict)
    """The softmax that read it, and is gone."""
    smoothed: list[str] = dataclasses.field(default_factory=list)
    """Products with one factor for each channel, which calibration chooses."""
    limits: dict[str, Limit] = dataclasses.field(default_factory=dict)
    unclipped: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """For a constant that clips integers to a narrower type: the values with which it clips nothing."""


class FormBuilder(Builder):
    """A builder for what replaces one node."""

    def __init__(self, original: Node, names: Names, notes: Notes) -> None:
        super().__init__(original.name, original.source, names=names)
        self.notes = notes

    def step(self, op: str, *operands: Tensor | float, span: Span | None = None, **attrs: object) -> Tensor:
        """An elementwise node in int16. Without a `span`, its range is calibrated."""
        inputs = [x if isinstance(x, Tensor) else self.constant([x]) for x in operands]
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        return self.noted(self.op(op, inputs, shape, like=None, **attrs), INT16, span)

    def table(self, op: str, x: Tensor, reads: Span, gives: Span) -> Tensor:
        """A function of one element in int8, for which the runtimes and the NPU have the same table."""
        self.notes.narrowed[x.name] = reads
        return self.noted(self.op(op, [x], x.shape), INT8, gives)

    def noted(self, result: Tensor, dtype: np.dtype, span: Span | None = None) -> Tensor:
        self.notes.types[result.name] = dtype
        if span is not None:
            self.notes.spans[result.name] = span
        return result

    def finish(self, original: Node, span: Span | None = None) -> None:
        """The last node so far takes the place of `original`, and writes its result."""
        result = self.noted(original.output, INT16, span)
        last = self.nodes[-1]
        self.nodes[-1] = dataclasses.replace(
            last, outputs=(result,), name=original.name, alias=original.alias
        )
