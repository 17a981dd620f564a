"""Finds the first layer that Vela compiles wrongly, and something to give Vela instead.

Nearly all of Vela's faults come from merging neighbouring operators. So the repairs know no patterns: they put
a copy between the layer and a neighbour, or change an option, and keep the first change that runs right.
"""

import bisect
import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

from qjax.emulator import NotEmulated
from qjax.errors import QjaxError
from qjax.graph import Graph, Node, Tensor
from qjax.graph.builder import Builder, swapped
from qjax.graph.control import control_of
from qjax.targets import Target, partition
from qjax.targets.ethos_u.deviations import is_rounding

from ..options import VelaOptions
from .copies import can_be_copied, convolved_copy, pooled_copy
from .reference import Reference
from .revision import Revision
from .variables import misplaced
from .vela import VelaTimeout
from .verdict import Difference, Fault
from .verification import Binary, Verifier

Compile = Callable[[Graph, VelaOptions], Binary]
Copy = Callable[[Builder, Tensor], Tensor]

_SHOWN_OPERATIONS = 3


@dataclasses.dataclass(frozen=True)
class Trial:
    """A revision, or its first layers, compiled and run."""

    binary: Binary | None = None
    """None if Vela made no file."""
    problem: Difference | QjaxError | None = None

    @property
    def operations(self) -> list[str]:
        if self.binary is None or isinstance(self.problem, QjaxError):
            return []
        return [line for each in self.binary.schedule.npu_operators for line in each.program.operations]


class Repairer:
    """Tries revisions of the reference's graph."""

    def __init__(self, reference: Reference, target: Target, compile: Compile) -> None:
        self.reference, self.target, self.compile = reference, target, compile
        self.nodes = reference.graph.nodes

    def attempt(self, revision: Revision, count: int | None = None) -> Trial:
        """Compile and run the revision, or what stands for its first `count` nodes."""
        graph = revision.graph(count)
        if not graph.outputs:
            return Trial()
        rounded = {
            t for node, found in revision.remaining.items() if is_rounding(found) for t in node.outputs
        }
        # A float's last bit can decide how it is quantized.
        rounded |= {node.output for node in self.nodes if _quantizes_floats(node, revision.original)}
        verifier = Verifier(self.reference, lambda part: self.compile(part, revision.options), rounded)
        binary = None
        try:
            binary = verifier.compile(graph)
            return Trial(binary, verifier.first_difference(binary))
        except (NotEmulated, VelaTimeout):
            raise
        except QjaxError as error:
            return Trial(binary, error)

    def repair(self, revision: Revision) -> tuple[Revision, Trial, Fault | None]:
        """The revision with every repair that was found, its trial, and the fault that is left if any is."""
        trial, right = self.attempt(revision), 0
        if isinstance(trial.problem, Difference) and trial.binary and misplaced(trial.binary.loaded):
            revision = _with_variables_on_cpu(revision)
            trial = self.attempt(revision)
        while trial.problem:
            trials = {right: Trial(), len(self.nodes): trial}
            count = self._first_wrong(revision, trials, right)
            fault = self._fault(self.nodes[count - 1], trials[count], trials[count - 1])
            on_cpu = self._cpu_count(trials[count], revision.graph(count))
            for change, changed in _changes(
                revision, count, self._suspects(count, trials[count]), self.target
            ):
                outcome = self.attempt(changed, count)
                if not outcome.problem and outcome.binary and len(outcome.binary.cpu_nodes) <= on_cpu:
                    repairs = (*changed.repairs, dataclasses.replace(fault, fix=change))
                    revision = dataclasses.replace(changed, repairs=repairs)
                    break
            else:
                return revision, trial, fault
            trial = outcome if count == len(self.nodes) else self.attempt(revision)
            right = count
        return revision, trial, None

    def _first_wrong(self, revision: Revision, trials: dict[int, Trial], right: int) -> int:
        """A count of nodes that is wrong, where one fewer is right. The first `right` nodes are known to be right."""

        def is_wrong(count: int) -> bool:
            trials[count] = self.attempt(revision, count)
            return trials[count].problem is not None

        return bisect.bisect_left(range(len(self.nodes)), True, lo=right + 1, key=is_wrong)

    def _suspects(self, count: int, trial: Trial) -> list[Node]:
        """The node that brings the fault about, and the one whose result is wrong if that is another."""
        wrong = trial.problem.tensor if isinstance(trial.problem, Difference) else None
        earlier = [node for node in self.nodes[: count - 1] if any(t.name == wrong for t in node.outputs)]
        return [self.nodes[count - 1], *earlier]

    def _cpu_count(self, trial: Trial, graph: Graph) -> int:
        """The operators that are on the CPU before a repair, which may add none."""
        if trial.binary and isinstance(trial.problem, Difference):
            return len(trial.binary.cpu_nodes)
        return sum(len(part.nodes) for part in partition(graph, self.target) if part.device == "cpu")

    @staticmethod
    def _fault(node: Node, wrong: Trial, before: Trial) -> Fault:
        if isinstance(wrong.problem, Difference):
            message = wrong.problem.amount
        else:
            message = f"Vela's file cannot run: {wrong.problem}" if wrong.binary else str(wrong.problem)
        added = collections.Counter(wrong.operations) - collections.Counter(before.operations)
        return Fault.at(node, message, stream=tuple(added)[-_SHOWN_OPERATIONS:])


def _with_variables_on_cpu(revision: Revision) -> Revision:
    flags = [*(revision.options.get("flags") or ()), "--ignore-ops=READ_VARIABLE,ASSIGN_VARIABLE"]
    node = next(node for node in revision.original.nodes if control_of(node))
    message = "Vela writes the state at other addresses than it reads it from"
    repair = Fault.at(node, message, "the CPU keeps the state")
    options: VelaOptions = {**revision.options, "flags": flags}
    return dataclasses.replace(revision, options=options, repairs=(*revision.repairs, repair))


def _quantizes_floats(node: Node, graph: Graph) -> bool:
    return node.op == "QUANTIZE" and node.inputs[0].dtype.kind == "f" and node.inputs[0] in graph.producers


def _changes(
    revision: Revision, count: int, suspects: Sequence[Node], target: Target
) -> Iterator[tuple[str, Revision]]:
    """What may repair the first `count` nodes, each with a description. The cheaper in cycles come first."""
    producers = revision.original.producers

    def kept_apart(nodes: Iterable[Node], copy: Copy) -> Revision:
        return revision.replacing({node: _kept_apart(revision.nodes_for(node), copy) for node in nodes})

    for copy in (pooled_copy, convolved_copy):
        for node in suspects:
            operands = tuple(t for t in dict.fromkeys(node.inputs) if can_be_copied(t) and t in producers)
            # Vela reads through an operator that only moves values or chooses among them, so those are the likeliest.
            moved = tuple(tensor for tensor in operands if producers[tensor].operator.keeps_scale)
            for tensors in filter(None, dict.fromkeys([moved, operands])):
                nodes = _reading_copies(revision.nodes_for(node), tensors, copy)
                copied = " and ".join(tensor.name for tensor in tensors)
                yield f"{node.name} reads a copy of {copied}", revision.replacing({node: nodes})
            yield f"copies stand before and after {node.name}", kept_apart([node], copy)
    # Some faults show only once later layers have changed how Vela cuts the earlier ones into stripes.
    parents = [producers[t] for node in suspects for t in node.inputs if t in producers]
    movers = [node for node in revision.original.nodes[:count] if node.operator.keeps_scale]
    for nodes, which in ((parents, "that it reads"), (movers + parents, "up to it that only move values")):
        yield f"copies stand round it and the layers {which}", kept_apart([*nodes, *suspects], pooled_copy)
    options = revision.options
    if options.get("optimise") is None:
        smaller: VelaOptions = {**options, "optimise": "Size"}
        yield 'Vela was given optimise="Size"', dataclasses.replace(revision, options=smaller)
    flags = list(options.get("flags") or ())
    for flag in (flag for flag in target.toolchain.cautious_flags if flag not in flags):
        cautious: VelaOptions = {**options, "flags": [*flags, flag]}
        yield f"Vela was given {flag}", dataclasses.replace(revision, options=cautious)


def _reading_copies(nodes: Sequence[Node], tensors: Sequence[Tensor], copy: Copy) -> list[Node]:
    b = Builder(nodes[-1].name, nodes[-1].source)
    copies = {tensor: copy(b, tensor) for tensor in tensors}
    return [*b.nodes, *(swapped(node, copies) for node in nodes)]


def _kept_apart(nodes: Sequence[Node], copy: Copy) -> list[Node]:
    """The nodes, each of which reads and writes tensors of its own, with copies from and to the real ones."""

    def is_feature_map(tensor: Tensor) -> bool:
        return can_be_copied(tensor) and tensor.data is None and not tensor.variable

    result = []
    for node in nodes:
        own = {tensor: dataclasses.replace(tensor) for tensor in node.outputs if is_feature_map(tensor)}
        operands = list(filter(is_feature_map, dict.fromkeys(node.inputs)))
        result += _reading_copies([swapped(node, own)], operands, copy)
        for tensor, written in own.items():
            b = Builder(node.name, node.source)
            last = copy(b, written)
            result += [swapped(new, {last: tensor}) for new in b.nodes]
    return result
