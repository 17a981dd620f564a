"""From a graph to its compiled file: run Vela, run what it made, and repair that if it is wrong."""

import dataclasses
import functools
from collections.abc import Hashable

import numpy as np

from qjax.emulator import NotEmulated
from qjax.errors import QjaxError
from qjax.graph import Graph, Tensor, signatures
from qjax.graph.builder import Builder
from qjax.graph.control import callees
from qjax.targets import Target, partition
from qjax.targets.ethos_u.compiled import compiled_for
from qjax.targets.ethos_u.deviations import is_misread, is_rounding
from qjax.targets.toolchain import COMMAND_STREAM

from .. import tflite
from ..lowering.nodes import unrunnable
from ..options import VelaOptions
from . import budgets
from .compiled import CompiledFile
from .reference import Reference
from .repair import Compile, Repairer, Trial
from .revision import Revision, with_exact_forms
from .savings.choosing import Measure, cheapest, has_candidates
from .vela import VelaError, VelaTimeout
from .verdict import DIFFERS, EQUAL, UNVERIFIED, Fault, Verdict
from .verification import Binary

_ALL_ON_CPU = "no operator runs on the NPU, so qjax would be compared with itself"
_OTHER_INTEGERS = "the NPU would give other integers than the graph"
_OTHER_SIGNATURES = (
    "its first signature ran right, and the others were not run: compile each alone, "
    "with `export.load(path, signature=...)` or --signature"
)
_WAY_OUT = 'build the layer from other operators, or leave it to the CPU with flags=["--ignore-ops={op}"]'


def run_vela(graph: Graph, target: Target, options: VelaOptions, steps: bool = False) -> Binary:
    """Compile the graph as it is."""
    graphs = (graph, *graph.subgraphs)
    # Vela would keep a source's memory plan beside its own, though it is for other tensors.
    plain = {
        tensor: dataclasses.replace(
            tensor, offset=None, shape_signature=None if is_misread(tensor) else tensor.shape_signature
        )
        for each in graphs
        for tensor in each.tensors
        if tensor.offset is not None or is_misread(tensor)
    }
    main, *others = (each.with_tensors(plain) for each in graphs)
    source = tflite.write(main.replace(subgraphs=others))
    compiled = budgets.compile_within(source, target, options, steps)
    if _sets_up_on_npu(graph, target):
        # Vela adds the cycles of every subgraph, and these run before the first call alone.
        each_call = main.replace(nodes=[node for node in main.nodes if node.op != "CALL_ONCE"], subgraphs=())
        cycles = budgets.compile_within(tflite.write(each_call), target, options).summary.cycles
        compiled = dataclasses.replace(compiled, summary=dataclasses.replace(compiled.summary, cycles=cycles))
    return Binary(graph, compiled)


def _sets_up_on_npu(graph: Graph, target: Target) -> bool:
    """Whether the graph calls subgraphs only to give its variables their first values, which the NPU writes."""
    callers = {node.op for node in graph.nodes if callees(graph, node)}
    return callers == {"CALL_ONCE"} and "ASSIGN_VARIABLE" in target.operators


def build(
    graph: Graph, target: Target, options: VelaOptions, *, verify: bool = True, steps: bool = False
) -> CompiledFile:
    """Compile a graph, run the result against it, and repair what Vela got wrong.

    A file that nothing repairs is returned all the same, with `verdict.faults`. Without `verify`, the file is
    what Vela makes of the graph as it is. `steps` asks for Vela's estimates for each operation.
    """
    if compiled_for(graph):
        raise QjaxError("Vela has compiled this model already: use the model that it was compiled from")
    if not isinstance(verify, bool):
        raise QjaxError(f"verify is {verify!r}, and must be True or False")
    graph.verify()
    try:
        plain = run_vela(graph, target, options, steps or (verify and has_candidates(graph)))
    except VelaError as error:
        if not verify or isinstance(error, VelaTimeout):
            raise
        run_vela(_trivial_graph(), target, options)  # This raises if the options are at fault.
        plain = None
    if plain and not verify:
        verdict = Verdict(UNVERIFIED, "verify=False, so the file was neither run nor repaired")
        return CompiledFile(target, Revision(graph, options), plain, verdict)

    kept = {_identity(graph): plain} if plain else {}
    measure = functools.partial(_measured, kept, target, options)

    def compile(revised: Graph, chosen: VelaOptions) -> Binary:
        known = kept.get(_identity(revised)) if chosen == options else None
        return known or run_vela(revised, target, chosen, steps)

    revision, binary, verdict = _judge(with_exact_forms(graph, target, options), target, compile, measure)
    if verdict.status == EQUAL and signatures.others(graph):
        verdict = dataclasses.replace(verdict, status=UNVERIFIED, reason=_OTHER_SIGNATURES)
    cycles = binary.compiled.summary.cycles + revision.saved_cycles
    extra_cycles = cycles - plain.compiled.summary.cycles if plain else None
    return CompiledFile(target, revision, binary, verdict, extra_cycles)


def build_for_figures(
    graph: Graph, target: Target, options: VelaOptions, steps: bool = False
) -> CompiledFile:
    """The file that `build` gives for a graph that needs no repair. It is not run, and so is not for a board."""
    plain = build(graph, target, options, verify=False, steps=steps or has_candidates(graph))
    kept = {_identity(graph): plain.binary}
    measure = functools.partial(_measured, kept, target, options)
    revision = cheapest(plain.revision, target, measure)
    return (
        plain
        if revision is None
        else dataclasses.replace(plain, revision=revision, binary=measure(revision.graph()))
    )


def _measured(kept: dict[Hashable, Binary], target: Target, options: VelaOptions, graph: Graph) -> Binary:
    if _identity(graph) not in kept:
        kept[_identity(graph)] = run_vela(graph, target, options, steps=True)
    return kept[_identity(graph)]


def _identity(graph: Graph) -> Hashable:
    return tuple((*each.inputs, *each.nodes, *each.outputs) for each in (graph, *graph.subgraphs))


def _trivial_graph() -> Graph:
    x, b = Tensor("x", (1, 4), np.dtype(np.int8), 1.0), Builder()
    return Graph((x,), (b.binary("ADD", x, x),), tuple(b.nodes))


def _judge(
    revision: Revision, target: Target, compile: Compile, measure: Measure
) -> tuple[Revision, Binary, Verdict]:
    """The revision with the repairs that running it calls for, its file, and the verdict."""
    graph = revision.original
    known = {n: Fault.at(n, found.message, found.fix) for n, found in revision.remaining.items()}
    roundings = tuple(fault for node, fault in known.items() if is_rounding(revision.remaining[node]))

    def concluded(status: str, reason: str, *faults: Fault) -> tuple[Revision, Binary, Verdict]:
        try:
            binary = compile(revision.graph(), revision.options)
        except VelaError as error:
            raise VelaError("\n".join([str(error), *(fault.describe("fix") for fault in faults)])) from None
        return revision, binary, Verdict(status, reason, roundings, faults)

    if wrong := [fault for fault in known.values() if fault not in roundings]:
        return concluded(DIFFERS, f"{_OTHER_INTEGERS}, in whatever form", *wrong)
    if target.emulation != COMMAND_STREAM:
        return concluded(UNVERIFIED, f"{target} is not emulated by its command stream")
    if not any(part.device == "npu" for part in partition(graph, target)):
        return concluded(UNVERIFIED, _ALL_ON_CPU)
    runnable, obstacle = _runnable_part(graph)
    try:
        reference = Reference(runnable)
    except QjaxError as error:
        return concluded(UNVERIFIED, f"qjax cannot run the graph: {error}")
    try:
        repairer = Repairer(reference, target, compile)
        faster = _running_right(cheapest(revision, target, measure), repairer)
        part, trial, fault = faster or repairer.repair(dataclasses.replace(revision, original=runnable))
    except NotEmulated as error:
        return concluded(UNVERIFIED, f"the emulator cannot run the file: {error}")
    revision = dataclasses.replace(part, original=graph)
    if fault:
        fault = dataclasses.replace(fault, fix=_WAY_OUT.format(op=fault.op))
        return concluded(DIFFERS, f"{_OTHER_INTEGERS}, and nothing repairs it", fault)
    if obstacle or trial.binary is None:
        return concluded(UNVERIFIED, f"the other layers ran right when compiled without this one: {obstacle}")
    return revision, trial.binary, _verdict_of_run(trial.binary, reference, roundings)


def _running_right(revision: Revision | None, repairer: Repairer) -> tuple[Revision, Trial, None] | None:
    """Cheaper forms are not worth a repair: unless the file is right as it is, the graph's own forms are taken."""
    if revision is None:
        return None
    part = dataclasses.replace(revision, original=repairer.reference.graph)
    try:
        trial = repairer.attempt(part)
    except NotEmulated:
        return None
    return None if trial.problem else (part, trial, None)


def _verdict_of_run(binary: Binary, reference: Reference, roundings: tuple[Fault, ...]) -> Verdict:
    if not binary.schedule.npu_operators:
        return Verdict(UNVERIFIED, _ALL_ON_CPU)
    inputs = f"{reference.samples} inputs"
    if len(reference.frames) > 1:
        inputs += f" of {len(reference.frames)} frames"
    reason = f"the emulated NPU ran the file, and gave the graph's integers on {inputs}"
    if roundings:
        reason += ", except that these layers can be one step off; test vectors are the NPU's"
    if idle := reference.idle:
        reason += f"; on none of them did {len(idle)} layer(s) vary, the first being {idle[0].name}"
    if assumptions := binary.schedule.assumptions:
        reason += f" (assuming that {', and that '.join(assumptions)})"
    return Verdict(DIFFERS if roundings else EQUAL, reason, roundings)


def _runnable_part(graph: Graph) -> tuple[Graph, str | None]:
    """The graph without the nodes that qjax cannot run, such as custom operators, and why not the first."""
    obstacles = unrunnable(graph)
    if not obstacles:
        return graph, None
    nodes = [node for node in graph.nodes if node not in obstacles]
    made = {tensor for node in nodes for tensor in node.outputs}
    read = {tensor for node in nodes for tensor in node.inputs}
    inputs = [*graph.inputs, *(tensor for node in obstacles for tensor in node.outputs)]
    outputs = dict.fromkeys([*graph.outputs, *(tensor for node in obstacles for tensor in node.inputs)])
    part = graph.replace(
        inputs=[tensor for tensor in inputs if tensor in read],
        outputs=[tensor for tensor in outputs if tensor in made],
        nodes=nodes,
        signatures=(),
    )
    return part, next(iter(obstacles.values()))
