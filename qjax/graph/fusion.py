"""Joins neighbouring operators into runs that the native kernels compute in one call."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence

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
    last_use = {tensor: index for index, node in enumerate(nodes) for tensor in node.inputs}
    end = 0
    for fusible, group in itertools.groupby(nodes, lambda node: _is_fusible(node, arithmetic)):
        members = tuple(group)
        end += len(members)
        made = [node.output for node in members] if fusible else []
        outputs = tuple(tensor for tensor in made if tensor in wanted or last_use.get(tensor, -1) >= end)
        has_kernel = any(plans.pays_alone(node.operator) for node in members)
        if len(members) == 1 or not outputs or not has_kernel:
            interpret(members, values, frozen_step(arithmetic))
            continue
        inputs = tuple(dict.fromkeys(t for node in members for t in _data(node) if t not in made))
        run = Run(members, inputs, outputs, arithmetic)
        results = _run_p.bind(*(values[tensor] for tensor in inputs), kernel=run, levels=())
        values.update(zip(outputs, results, strict=True))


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


def _cpu_form(run: Run, levels: Levels) -> Callable[..., Sequence[Array]] | None:
    kernels = library.selected()
    if kernels is None:
        largest = max(tensor.size for tensor in (*run.inputs, *(node.output for node in run.nodes)))
        return chunks.forward_in_chunks(run.compute, largest)
    links, stored = run.links()
    written = list(dict.fromkeys(stored[t] for t in run.outputs if stored[t] not in run.inputs))
    if not written or sum(link.step.output_bytes + 64 for link in links) >= 2**31:
        return None
    buffers = [*run.inputs, *written]
    program = pack(kernels, links, buffers)

    def compute(*operands: Array) -> list[Array]:
        inputs = [x.reshape(-1) for x in operands]
        inputs = inputs if all(map(all, levels)) else calls.for_each_sample(*inputs)
        results = [jax.ShapeDtypeStruct((tensor.size,), tensor.dtype) for tensor in written]
        flat = dict(
            zip(
                buffers,
                inputs + calls.call(kernels.target("qjax_run"), [program], inputs, results),
                strict=True,
            )
        )
        return [flat[stored[tensor]].reshape(tensor.shape) for tensor in run.outputs]

    return compute


CPU_FORMS[Run] = _cpu_form
