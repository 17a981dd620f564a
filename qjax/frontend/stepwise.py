"""Reads a model that comes as a list of steps, as a file's does, into a float graph.

Each step is a JAX function and is traced alone, so that its nodes and its faults can be put down to it.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from ..graph import Graph, Tensor
from ..typing import PyTree
from .jaxpr.arithmetic import apply
from .jaxpr.moves import remake
from .jaxpr.one_sample import SamplesMix, of_one_sample
from .jaxpr.reading import Reader
from .jaxpr.terms import Term, stamp
from .lower.building import build
from .models.pytree import from_pytree


@dataclasses.dataclass(frozen=True)
class Assembled:
    graph: Graph
    """Each node has the name of its step as its `source`."""
    holders: dict[str, Tensor]
    """The tensor that has a named value, in any layout. A value that was fused away has none."""
    masks: list[int]
    """The positions of the inputs that hold zeros and ones."""


def new_input(name: str, shape: Sequence[int], dtype: np.dtype) -> Term:
    return Term("input", (), {}, tuple(shape), dtype, live=True, source=name)


def run_step(name: str, function: Callable[..., PyTree], operands: PyTree) -> PyTree:
    """The terms of `function(*operands)`, whose operands are a tree of terms."""
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*abstract)
    terms = Reader().read(jaxpr, jax.tree.leaves(operands), name)
    return jax.tree.unflatten(jax.tree.structure(results), [stamp(_with_plain_zeros(y), name) for y in terms])


def _with_plain_zeros(term: Term) -> Term:
    """`where(x != 0, a, x)` as `where(x != 0, a, 0)`, which is known as a mask. PyTorch's models build theirs so."""
    if term.op in ("reshape", "expand"):
        return remake(term, [_with_plain_zeros(term.args[0])])
    if term.op == "select" and (test := term.args[0]).op == "ne" and test.args[1].number == 0:
        return apply("select", test, term.args[1], 0) if test.args[0] is term.args[2] else term
    return term


@dataclasses.dataclass(frozen=True)
class Steps:
    """What the steps computed."""

    inputs: Mapping[str, Term]
    outputs: Sequence[Term]
    values: Mapping[str, Term]
    """All that have a name."""

    def for_one_sample(self, axes: Mapping[str, int], size: int) -> "Steps | None":
        """None unless the given axes of the named inputs are a batch of `size` independent samples."""
        try:
            new = of_one_sample(self.outputs, {self.inputs[name]: axis for name, axis in axes.items()}, size)
        except SamplesMix:
            return None
        values = {name: new[inner] for name, x in self.values.items() if (inner := _unmoved(x)) in new}
        inputs = {name: new.get(x, x) for name, x in self.inputs.items()}
        return Steps(inputs, [new[y] for y in self.outputs], values)

    def assembled(self, low_precision: bool) -> Assembled:
        """`low_precision` says that constants were rounded to 16-bit floats."""
        names, inputs = list(self.inputs), list(self.inputs.values())
        sizes = [y.shape or (1,) for y in self.outputs]
        built = build(from_pytree({}, []), names, inputs, self.outputs, low_precision, sizes)
        terms = {name: _unmoved(x) for name, x in self.values.items()}
        views = built.views(inputs, {term: term for term in terms.values()})
        holders = {name: views[term].tensor for name, term in terms.items() if term in views}
        return Assembled(built.graph, holders, built.masks)


def _unmoved(x: Term) -> Term:
    while x.op in ("reshape", "transpose"):
        x = x.args[0]
    return x
