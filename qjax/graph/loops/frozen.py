"""Runs nodes whose scales are known, with their loops rolled up."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import numpy as np
from jax import lax

from ...core.operator import Spec
from ...core.primitive import CPU_FORMS, Kernel, Levels, Tangents, make_primitive
from ...core.qarray import QArray
from ...native import library
from ...typing import Array
from ..fusion import Run, evaluate_fused, fusible_groups
from ..interpret import interpret, quantized_step
from ..ir import Node, Tensor
from .running import Runner
from .schedule import STEP, Block, Loop, rolled

_runs_p = make_primitive("run_of_step")


def evaluate_frozen(
    nodes: Sequence[Node], values: dict[Tensor, Array], wanted: Collection[Tensor], arithmetic: str
) -> None:
    """Interpret the nodes, and add at least the `wanted` results to `values`."""
    written = [tensor for node in nodes for tensor in node.outputs]
    in_place = any(tensor.variable or tensor in values for tensor in written)
    schedule = None if in_place else rolled(nodes, [tensor for tensor in written if tensor in wanted])
    if schedule is None or not schedule.loops:
        return evaluate_fused(nodes, values, wanted, arithmetic)

    def outside(block: Block, held: dict[Tensor, QArray], specs: Mapping[Tensor, Spec]) -> None:
        bare = {tensor: held[tensor].values for tensor in block.reads}
        evaluate_fused(block.nodes, bare, block.results, arithmetic)
        held.update({tensor: tensor.holding(bare[tensor]) for tensor in block.results})

    def inside(block: Block, held: dict[Tensor, QArray], specs: Mapping[Tensor, Spec]) -> None:
        (loop,) = (loop for loop in schedule.loops if loop.body is block)
        for members, outputs in fusible_groups(block.nodes, block.results, arithmetic):
            if outputs and jax.default_backend() == "cpu":
                _evaluate_run(loop, Run.of(members, outputs, arithmetic), held, specs)
            else:
                interpret(members, held, quantized_step(specs, arithmetic, differentiable=False))

    given = {tensor: tensor.holding(x) for tensor, x in values.items()}
    runner = Runner(schedule, given, {t: t.spec for t in (*values, *written)})
    runner.run(outside, inside)
    values.update({tensor: runner.value(tensor).values for tensor in schedule.wanted})


def _evaluate_run(loop: Loop, run: Run, values: dict[Tensor, QArray], specs: Mapping[Tensor, Spec]) -> None:
    known = {tensor: values[tensor] for node in run.nodes for tensor in node.inputs if tensor in values}
    formats = [(specs[node.output].scale, specs[node.output].zero_point) for node in run.nodes]
    leaves, structure = jax.tree.flatten((list(known.values()), formats))
    constants = tuple(None if isinstance(leaf, jax.Array) else leaf for leaf in leaves)
    kernel = _RunOfStep(loop, run, tuple(known), structure, constants)
    data = [values[tensor].values for tensor in (STEP, *run.inputs)]
    results = _runs_p.bind(*data, *(x for x in leaves if isinstance(x, jax.Array)), kernel=kernel, levels=())
    for tensor, y in zip(run.outputs, results, strict=True):
        values[tensor] = QArray(y, specs[tensor].scale, specs[tensor].zero_point, axis=specs[tensor].axis)


@dataclasses.dataclass(frozen=True, eq=False)
class _RunOfStep(Kernel):
    """A run within a loop. Its operands give the step in two ways, and each lowering reads one of them.

    First come the step's number and the run's inputs. The kernels pick a program by that number, so no multiplier
    or table is worked out at run time. The rest are the step's values and formats, for XLA's own code.
    """

    loop: Loop
    run: Run
    """That of the last step."""
    known: tuple[Tensor, ...]
    structure: jax.tree_util.PyTreeDef
    """Of the values of the `known` tensors, and the format of each node's result."""
    constants: tuple[Array | None, ...]
    """Its leaves. None where the leaf is an operand."""

    def __repr__(self) -> str:
        return repr(self.run)

    def compute(self, *operands: Array) -> list[Array]:
        rest = iter(operands[1 + len(self.run.inputs) :])
        known, formats = self.structure.unflatten(next(rest) if x is None else x for x in self.constants)
        values = dict(zip(self.known, known, strict=True))
        specs = {
            node.output: dataclasses.replace(node.output.spec, scale=scale, zero_point=zero_point)
            for node, (scale, zero_point) in zip(self.run.nodes, formats, strict=True)
        }
        interpret(self.run.nodes, values, quantized_step(specs, self.run.arithmetic, differentiable=False))
        return [values[tensor].values for tensor in self.run.outputs]

    def tangent(self, operands: Sequence[Array], results: Sequence[Array], tangents: Tangents) -> Tangents:
        return [None] * len(results)

    def run_of(self, step: Sequence[Node]) -> Run | None:
        """None if the step reads one tensor where the last step reads two, and so has fewer inputs."""
        twins = dict(zip(self.loop.body.nodes, step, strict=True))
        outputs = {node.output: twins[node].output for node in self.run.nodes}
        nodes = [twins[node] for node in self.run.nodes]
        run = Run.of(nodes, [outputs[tensor] for tensor in self.run.outputs], self.run.arithmetic)
        return run if len(run.inputs) == len(self.run.inputs) else None


def _cpu_form(kernel: _RunOfStep, levels: Levels) -> Callable[..., Sequence[Array]] | None:
    kernels, count = library.selected(), len(kernel.run.inputs)
    if kernels is None or any(level[0] for level in levels):
        return None
    programs = []
    for run in map(kernel.run_of, kernel.loop.steps):
        if run is None or (last := run.packed(kernels)) is None:
            return None
        programs.append(last.program)
    table = np.zeros((len(programs), max(map(len, programs))), programs[0].dtype)
    for row, program in zip(table, programs, strict=True):
        row[: len(program)] = program
    all_mapped = all(all(level[1 : 1 + count]) for level in levels)

    def compute(step: Array, *operands: Array) -> list[Array]:
        assert last is not None
        packed = dataclasses.replace(last, program=lax.dynamic_index_in_dim(table, step, keepdims=False))
        return packed.compute(*operands[:count], all_mapped=all_mapped)

    return compute


CPU_FORMS[_RunOfStep] = _cpu_form
