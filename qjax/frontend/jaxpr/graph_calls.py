"""A net that is called inside another model is read as its operators, and not as the JAX code that runs them.

That code is written for speed on a CPU: a depthwise convolution is a sum of shifted products. So `apply_float`
wraps it in a call that carries the net's float graph, and each node of that graph becomes a term.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ...core.jaxprs import CALLS, body_of
from ...core.operator import Family
from ...core.primitive import Kernel, Tangents, make_primitive
from ...core.promotion import standard_promotion
from ...graph import Graph, Node, Tensor
from ...graph.batches import is_batched
from ...graph.interpret import float_spec, float_step, interpret
from ...typing import Array, PyTree
from .moves import along, concat, reshape
from .primitives import convert
from .terms import REAL, Term, held_as, literal, make, squeezed, type_of

V = TypeVar("V")

_mark_p = make_primitive("graph")
"""Its kernel says what the call round it computes. It takes an input only so that it is always traced."""


@dataclasses.dataclass(frozen=True)
class Scope:
    """A leaf of the called net's parameters. Its path in the calling model tells where that holds them all."""

    leaf: int
    """Its position in the calling model."""
    depth: int
    """The length of its path within the called net's `params["model"]`."""


@dataclasses.dataclass(frozen=True)
class Operation:
    """Runs a node in float. It stands where other `primitive` terms have an `Equation`."""

    node: Node
    scope: Scope | None

    def operands(self, given: Sequence[V]) -> list[V | np.ndarray | None]:
        """All the node's operands, from those that are terms."""
        remaining = iter(given)
        return [
            None if t is None else t.data if _is_built_in(t) else next(remaining) for t in self.node.inputs
        ]

    def __call__(self, xp: ModuleType, *args: Array) -> Sequence[jax.Array]:
        arrays = [jnp.asarray(x, held_as(x.dtype)) for x in args]
        with standard_promotion():
            return list(map(jnp.asarray, float_step(self.node, self.operands(arrays))))


def _is_built_in(tensor: Tensor) -> bool:
    """A constant of shapes, axes, indices or booleans, which neither trains nor is quantized."""
    return tensor.data is not None and float_spec(tensor).dtype.kind != "f"


@dataclasses.dataclass(frozen=True, eq=False)
class GraphCall(Kernel):
    """A call whose operands are the leaves of a net's parameters and statistics, and then a batch of inputs."""

    graph: Graph
    results: Sequence[Tensor]
    leaves: PyTree
    """The parameters and the statistics, as a pair of trees of `jax.ShapeDtypeStruct`."""
    constants: Callable[[PyTree, PyTree], Mapping[str, Term]]
    """From those, as terms, to the constants that depend on them, by name."""
    has_rules: bool
    """The call's gradient is not that of its nodes."""

    def __repr__(self) -> str:
        return f"{len(self.graph.nodes)} operators"

    def compute(self, *operands: Array) -> Sequence[Array]:
        return []

    def tangent(self, operands: Sequence[Array], results: Sequence[Array], tangents: Tangents) -> Tangents:
        return []

    def wrap(self, function: Callable[..., Sequence[Array]]) -> Callable[..., Sequence[Array]]:
        """`function(params, stats, inputs)`, which computes `results`, as a call that `on` recognises."""

        def apply_float(params: PyTree, stats: PyTree, inputs: Sequence[Array]) -> Sequence[Array]:
            _mark_p.bind(inputs[0], kernel=self, levels=())
            return function(params, stats, inputs)

        return jax.jit(apply_float)

    @staticmethod
    def on(equation: core.JaxprEqn) -> "GraphCall | None":
        """None for any other equation, and for a call that `grad` or `vmap` has made into something else."""
        if equation.primitive.name not in CALLS:
            return None
        marks = (inner for inner in body_of(equation).eqns if inner.primitive is _mark_p)
        call: GraphCall | None = next((mark.params["kernel"] for mark in marks), None)
        return call if call and call._batch_size(equation) else None

    def _batch_size(self, equation: core.JaxprEqn) -> int | None:
        shapes, results = ([type_of(v).shape for v in side] for side in (equation.invars, equation.outvars))
        leaves = [leaf.shape for leaf in jax.tree.leaves(self.leaves)]
        if len(shapes) != len(leaves) + len(self.graph.inputs) or len(results) != len(self.results):
            return None
        inputs = list(zip(self.graph.inputs, shapes[len(leaves) :], strict=True))
        size = next((int(np.prod(shape)) // t.size for t, shape in inputs if is_batched(t)), 1)
        expected = [
            *leaves,
            *((size, *t.shape) if is_batched(t) else t.shape for t in self.graph.inputs),
            *((size * (t.shape or (1,))[0], *t.shape[1:]) for t in self.results),
        ]
        return size if list(map(squeezed, expected)) == list(map(squeezed, shapes + results)) else None

    def read(
        self, equation: core.JaxprEqn, args: Sequence[Term], note: Callable[[list[Term]], list[Term]]
    ) -> list[Term]:
        """The results. `note` is shown those of each node. Every sample of a batch has nodes of its own."""
        flat, structure = jax.tree.flatten_with_path(self.leaves)
        leaves = [reshape(x, like.shape) for x, (_, like) in zip(args, flat, strict=False)]
        named = self.constants(*jax.tree.unflatten(structure, leaves))
        constants = {
            t: named[t.name] if t.name in named else literal(t.dequantize(t.data))
            for t in self.graph.tensors
            if t.data is not None
        }
        trained = ((min(x.leaves), path) for x, (path, _) in zip(leaves, flat, strict=True) if x.leaves)
        scope = next((Scope(index, len(_without_box(path)) - 1) for index, path in trained), None)

        def step(node: Node, operands: Sequence[Term | None]) -> list[Term]:
            return note(_terms_of(Operation(node, scope), operands))

        size, samples = self._batch_size(equation) or 1, []
        for row in range(size):
            values = dict(constants)
            for tensor, x in zip(self.graph.inputs, args[len(leaves) :], strict=True):
                rows = (
                    along(reshape(x, (size, *tensor.shape[1:])), 0, row, row + 1) if is_batched(tensor) else x
                )
                values[tensor] = reshape(rows, tensor.shape)
            interpret(self.graph.nodes, values, step)
            samples.append([reshape(values[t], t.shape or (1,)) for t in self.results])
        columns = zip(zip(*samples, strict=True), equation.outvars, strict=True)
        return [reshape(concat(column, 0), type_of(variable).shape) for column, variable in columns]


def _without_box(path: jax.tree_util.KeyPath) -> jax.tree_util.KeyPath:
    return path[:-1] if path[-1:] == (jax.tree_util.GetAttrKey("value"),) else path


def _terms_of(operation: Operation, operands: Sequence[Term | None]) -> list[Term]:
    node = operation.node
    given = [x for x in operands if x is not None]
    args = [x for x, tensor in zip(given, filter(None, node.inputs), strict=True) if not _is_built_in(tensor)]
    dtypes = [held_as(float_spec(tensor).dtype) for tensor in node.outputs]
    # The calling model's formats decide where conversions go, and whether integers are real numbers.
    is_cast = node.operator.family is Family.CAST and dtypes == [REAL]
    if is_cast or node.operator.family is Family.CONVERSION:
        return [convert(given[0], REAL)]
    if not args:
        with jax.ensure_compile_time_eval():
            return list(map(literal, operation(np)))
    return [
        make("primitive", args, tensor.shape, dtype, name=node.op, run=operation, index=index)
        for index, (tensor, dtype) in enumerate(zip(node.outputs, dtypes, strict=True))
    ]
