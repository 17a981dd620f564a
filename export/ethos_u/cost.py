"""Vela's estimates of cycles and memory, mapped back to a model's layers."""

import dataclasses
from typing import Unpack

from qjax.graph import Graph, Node
from qjax.graph.control import STRUCTURAL, callees
from qjax.net import Net
from qjax.targets import Target
from qjax.targets.budgets import Footprint
from qjax.text import printable
from qjax.typing import Params

from ..arguments import Model, TargetLike, as_graph, choose_target, frozen
from ..options import VelaOptions
from . import vela
from .building import build, build_for_figures, run_vela
from .compiled import CompiledFile
from .revision import Revision
from .verdict import Verdict


@dataclasses.dataclass(frozen=True)
class LayerCost:
    """Vela's estimates for one operator. Memory is in bytes."""

    index: int
    """The operator's position in `graph.nodes`."""
    name: str
    op: str
    source: str | None
    """The user's `file:line`, if traced."""
    on_npu: bool
    cycles: int
    """0 on the CPU, of which Vela has no model, and for an operator that it merged into another."""
    macs: int
    sram: int
    """All that is in use while it runs, not only its own tensors."""
    flash: int
    """Its compressed weights and their scales, or its constants as they are."""


@dataclasses.dataclass(frozen=True, repr=False)
class Estimate:
    """Vela's estimates for one inference. None is a measurement, and the CPU's time is not in them."""

    target: str
    system_config: str
    memory_mode: str
    clock_hz: float
    cycles: int
    macs: int
    sram: int
    """All that the firmware must reserve there, as is `dram`."""
    flash: int
    """The weights, as Vela counts them."""
    dram: int
    file_size: int
    """The whole compiled file, which is what a board has to store."""
    layers: tuple[LayerCost, ...]
    compiled: CompiledFile = dataclasses.field(compare=False)
    """The file that all this describes."""

    @property
    def footprint(self) -> Footprint:
        return self.compiled.footprint

    @property
    def verdict(self) -> Verdict:
        return self.compiled.verdict

    @property
    def seconds(self) -> float:
        return self.cycles / self.clock_hz

    @property
    def peak(self) -> tuple[LayerCost, ...]:
        """The layers that run while the most SRAM is in use."""
        most = max((layer.sram for layer in self.layers), default=0)
        return tuple(layer for layer in self.layers if most and layer.sram == most)

    def to_dict(self) -> dict[str, object]:
        """Everything, in types that JSON has."""
        fields = {name: value for name, value in vars(self).items() if name != "compiled"}
        return {
            **fields,
            "layers": [dataclasses.asdict(layer) for layer in self.layers],
            "peak": [layer.index for layer in self.peak],
            "footprint": self.footprint.to_dict(),
            **self.compiled.to_dict(),
        }

    def __str__(self) -> str:
        peak = self.peak
        lines = [
            f"Vela's estimates for {self.target} ({self.system_config}, {self.memory_mode})",
            f"  cycles  {self.cycles:,} ({1e3 * self.seconds:.3g} ms at {self.clock_hz / 1e6:g} MHz)",
            f"  SRAM    {self.sram / 1024:,.1f} KiB",
            *([f"  DRAM    {self.dram / 1024:,.1f} KiB"] if self.dram else []),
            f"  flash   {self.flash / 1024:,.1f} KiB (the compiled file has {self.file_size / 1024:,.1f} KiB)",
            f"  {self.footprint}",
            self.compiled.findings,
            "",
            f"{'cycles':>12} {'SRAM':>11}  {'flash':>10}  layer (* at the SRAM peak)",
        ]
        for layer in self.layers:
            cycles = f"{layer.cycles:,}" if layer.on_npu else "CPU"
            place = printable("  ".join(part for part in (layer.source, layer.name[:60], layer.op) if part))
            lines.append(
                f"{cycles:>12} {layer.sram:>11,}{'*' if layer in peak else ' '} {layer.flash:>10,}  {place}"
            )
        return "\n".join(lines)

    __repr__ = __str__


def estimate(
    model: Net | Model,
    target: TargetLike = None,
    *,
    params: Params | None = None,
    verify: bool = True,
    **options: Unpack[VelaOptions],
) -> Estimate:
    """Vela's estimates of cycles, SRAM and flash, for each layer and in total.

    ```python
    cost = export.estimate(graph, "ethos-u55-128")
    print(cost.cycles, cost.sram, [layer.name for layer in cost.peak])
    ```

    The estimates are for the file that `compile` would write.

    Args:
        model: A net, a graph, or the path of a model.
        target: A target or its name. By default the one that the model was traced for.
        params: What a net is frozen with. Without them its weights are taken as they stand, with placeholders
            for the scales.
        verify: As in `compile`. False is quicker, and leaves out what repairs cost and cheaper forms save.
        options: Vela's, as in `compile`.
    """
    graph = frozen(model, params) if isinstance(model, Net) else as_graph(model, "estimate")
    chosen = choose_target(graph, target)
    return _described(build(graph, chosen, options, verify=verify, steps=not graph.subgraphs))


def estimate_without_running(graph: Graph, target: Target, options: VelaOptions) -> Estimate:
    """For a search: with what cheaper forms save, and without what repairs would cost."""
    return _described(build_for_figures(graph, target, options, steps=not graph.subgraphs))


def _described(compiled: CompiledFile) -> Estimate:
    graph, chosen = compiled.graph, compiled.target
    revision, binary = compiled.revision, compiled.binary
    summary = binary.compiled.summary
    if graph.subgraphs:
        # Vela reports the layers of only the subgraph that it compiles last.
        binary = run_vela(_without_subgraphs(binary.graph), chosen, revision.options, steps=True)
    return Estimate(
        target=chosen.name,
        system_config=summary.system_config,
        memory_mode=summary.memory_mode,
        clock_hz=summary.clock_hz,
        cycles=summary.cycles,
        macs=summary.macs,
        sram=compiled.footprint.sram,
        flash=summary.flash,
        dram=compiled.footprint.dram,
        file_size=len(compiled.model),
        layers=_layers(revision, binary.compiled.steps),
        compiled=compiled,
    )


def _without_subgraphs(graph: Graph) -> Graph:
    """The main graph, with an operator unknown to Vela for each IF and WHILE, and no CALL_ONCE."""
    nodes = [
        dataclasses.replace(node, op="subgraph", attrs={"custom_options": b""})
        if callees(graph, node)
        else node
        for node in graph.nodes
        if node.op != "CALL_ONCE"
    ]
    return graph.replace(nodes=nodes, subgraphs=())


def _layers(revision: Revision, steps: tuple[vela.Step, ...]) -> tuple[LayerCost, ...]:
    by_node = revision.steps_by_node(steps)
    return tuple(_layer(index, node, by_node[node]) for index, node in enumerate(revision.original.nodes))


def _layer(index: int, node: Node, steps: list[vela.Step]) -> LayerCost:
    on_npu = node.op not in STRUCTURAL and all(step.on_npu for step in steps)
    constants = [t for t in set(node.inputs) if t and t.data is not None]
    stored = sum(t.data.nbytes for t in constants if t.scale is not None or not on_npu)
    return LayerCost(
        index=index,
        name=node.name,
        op=node.op,
        source=node.source,
        on_npu=on_npu,
        cycles=sum(step.cycles for step in steps),
        macs=sum(step.macs for step in steps),
        sram=max((step.sram for step in steps), default=0),
        flash=sum(step.weights for step in steps) or (stored if steps else 0),
    )
