"""Joins neighbouring operators into runs that the native kernels compute in one call."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import jax

from ..core.operator import Family
from ..core.primitive import CPU_FORMS, Kernel, Levels, make_primitive
from ..native import calls, chunks, library, plans, runs
from ..native.steps import Link, pack
from ..ops.registry import OPERATORS
from ..typing import Array
from .interpret import frozen_step, interpret
from .ir import Node, Tensor

_run_p = make_primitive("run")


def evaluate_fused(
    nodes: Sequence[Node], values: dict[Tensor, Array], wanted: Collection[Tensor], arithmetic: str
) -> None:
    """Interpret the nodes, and add at least the `wanted` results to `values`."""
    if jax.default_backend() != "cpu":
        return interpret(nodes, values, frozen_step(arithmetic))
    for members, outputs in fusible_groups(nodes, wanted, arithmetic):
        if not outputs:
            interpret(members, values, frozen_step(arithmetic))
            continue
        run = Run.of(members, outputs, arithmetic)
        results = _run_p.bind(*(values[tensor] for tensor in run.inputs), kernel=run, levels=())
        values.update(zip(outputs, results, strict=True))


def fusible_groups(
    nodes: Sequence[Node], wanted: Collection[Tensor], arithmetic: str
) -> Iterator[tuple[tuple[Node, ...], tuple[Tensor, ...]]]:
    """The nodes in groups. One that is worth a run comes with the results that are needed after it."""
    last_use = {tensor: index for index, node in enumerate(nodes) for tensor in node.inputs}
    end = 0
    for fusible, group in itertools.groupby(nodes, lambda node: _is_fusible(node, arithmetic)):
        members = tuple(group)
        end += len(members)
        pays = fusible and len(members) > 1 and any(plans.pays_alone(node.operator) for node in members)
        made = [node.output for node in members] if pays else []
        yield members, tuple(tensor for tensor in made if tensor in wanted or last_use.get(tensor, -1) >= end)


def _data(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.inputs if tensor is not None and tensor.data is None]


def _is_fusible(node: Node, arithmetic: str) -> bool:
    if node.op not in OPERATORS or len(node.outputs) != 1 or any(t.variable for t in _data(node)):
        return False
    if node.operator.family is Family.RESHAPE:
        x = node.inputs[0]
        return _data(node) == [x] and x.dtype == node.output.dtype and x.dtype.itemsize <= 2
    return _plan(node, arithmetic) is not None


def _plan(node: Node, arithmetic: str) -> Callable[[], runs.Steps] | None:
    constants = [None if tensor is None else tensor.data for tensor in node.inputs]
    return runs.plan(node.operator, node.call(arithmetic), constants)


@dataclasses.dataclass(frozen=True, eq=False)
class Run(Kernel):
    """The kernel of `qjax_run`. Wherever the native kernels cannot be used, it is its operators in turn."""

    nodes: tuple[Node, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    arithmetic: str

    @classmethod
    def of(cls, nodes: Sequence[Node], outputs: Sequence[Tensor], arithmetic: str) -> "Run":
        made = {node.output for node in nodes}
        inputs = dict.fromkeys(tensor for node in nodes for tensor in _data(node) if tensor not in made)
        return cls(tuple(nodes), tuple(inputs), tuple(outputs), arithmetic)

    def __repr__(self) -> str:
        return " ".join(f"qjax_{node.op.lower()}" for node in self.nodes)

    def compute(self, *operands: Array) -> list[Array]:
        values: dict[Tensor, Array] = {t: t.data for n in self.nodes for t in n.tensors if t.data is not None}
        values.update(zip(self.inputs, operands, strict=True))
        interpret(self.nodes, values, frozen_step(self.arithmetic))
        return [values[tensor] for tensor in self.outputs]

    def tangent(
        self, operands: Sequence[Array], results: Sequence[Array], tangents: Sequence[Array | None]
    ) -> list[None]:
        return [None] * len(results)

    def links(self) -> tuple[list[Link], dict[Tensor, Tensor]]:
        """The steps, and for each tensor the one that holds its bytes: a reshape moves none."""
        stored = {tensor: tensor for tensor in self.inputs}
        links = []
        for node in self.nodes:
            if node.operator.family is Family.RESHAPE:
                stored[node.output] = stored[node.inputs[0]]
                continue
            stored[node.output] = node.output
            steps = _plan(node, self.arithmetic)
            assert steps is not None
            for step, reads in steps():
                links.append(Link(step, tuple(stored[node.inputs[i]] for i in reads), node.output))
        return links, stored

    def packed(self, kernels: library.Library) -> "Packed | None":
        """None if the kernels cannot compute it, or would have nothing to do."""
        if not all(_is_fusible(node, self.arithmetic) for node in self.nodes):
            return None
        links, stored = self.links()
        written = list(dict.fromkeys(stored[t] for t in self.outputs if stored[t] not in self.inputs))
        if not written or sum(link.step.output_bytes + 64 for link in links) >= 2**31:
            return None
        return Packed(self, kernels, pack(kernels, links, [*self.inputs, *written]), written, stored)


@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """A run as a program of the kernels."""

    run: Run
    kernels: library.Library
    program: Array
    written: Sequence[Tensor]
    stored: Mapping[Tensor, Tensor]
    """For each tensor, the one that holds its bytes: a reshape moves none."""

    def compute(self, *operands: Array, all_mapped: bool) -> list[Array]:
        """`all_mapped` says that each enclosing `vmap` runs over all the operands."""
        inputs = [x.reshape(-1) for x in operands]
        inputs = inputs if all_mapped else calls.for_each_sample(*inputs)
        types = [jax.ShapeDtypeStruct((tensor.size,), tensor.dtype) for tensor in self.written]
        results = calls.call(self.kernels.target("qjax_run"), [self.program], inputs, types)
        flat = dict(zip((*self.run.inputs, *self.written), (*inputs, *results), strict=True))
        return [flat[self.stored[tensor]].reshape(tensor.shape) for tensor in self.run.outputs]


def _cpu_form(run: Run, levels: Levels) -> Callable[..., Sequence[Array]] | None:
    kernels = library.selected()
    if kernels is None:
        largest = max(tensor.size for tensor in (*run.inputs, *(node.output for node in run.nodes)))
        return chunks.forward_in_chunks(run.compute, largest)
    packed = run.packed(kernels)
    return None if packed is None else functools.partial(packed.compute, all_mapped=all(map(all, levels)))


CPU_FORMS[Run] = _cpu_form
