"""Passes of the float model over a clip: as it is, backwards, and with some of the device's errors added."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from qjax.graph import Node, Tensor
from qjax.graph.batches import is_batched
from qjax.graph.interpret import float_spec
from qjax.net import forward
from qjax.net.net import Net
from qjax.net.plan.sharing import ScaleRules
from qjax.net.prepare.operands import corrected, real_constants
from qjax.typing import Array, Params

from ..samples import size_of
from .clips import Clip
from .node_programs import Bounds, NodePrograms, difference, format_of, is_real, on_grid

Slot = tuple[Tensor, int]
"""An activation in one frame."""
Values = dict[Slot, Array]
"""Each has an axis of samples before its tensor's own shape."""
Errors = Sequence[Array | None]
"""What is added to each result of a step."""


class Cause(NamedTuple):
    """One source of error: the rounding of an input or of a node's results, or else of that node's constants."""

    tensor: Tensor
    """The input, or the node's first result."""
    constants: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A node in one frame. An input has no programs, and reads nothing."""

    programs: NodePrograms | None
    reads: Sequence[Slot]
    writes: Sequence[Slot]
    causes: Sequence[Cause]


def float_constants(net: Net, params: Params) -> dict[Tensor, Array]:
    """The unrounded value of each constant of the plan.

    Equalisation rescales the activations between two layers, so the float model needs its gains too.
    """
    model, stats, entries = jax.tree.map(np.asarray, (params["model"], net.source.stats, params["ranges"]))
    kept = ("gain", "input_gain", "unit")
    gains = {name: {key: entry[key] for key in kept if key in entry} for name, entry in entries.items()}
    constants = real_constants(net.plan, net.source.constants(model, stats))
    return forward.float_constants(net.plan, corrected(net.plan, gains, constants))


class Passes:
    """The steps of a net over some frames. State that a frame returns is the next frame's input."""

    def __init__(self, net: Net, params: Params, frames: int) -> None:
        self._net, graph, frozen = net, net.plan.graph, net.freeze_plan(params)
        self._frozen = dict(zip(graph.tensors, frozen.tensors, strict=True))
        self.constants = float_constants(net, params)
        # On the device once, and not at each call.
        on_device = {t: jax.device_put(x) for t, x in self.constants.items() if is_real(t)}
        rules, pairs = ScaleRules(graph.target), zip(graph.nodes, frozen.nodes, strict=True)
        programs = [NodePrograms(*pair, on_device, rules, graph.arithmetic) for pair in pairs]
        count = net.source.out_tree.num_leaves
        self._fed_back = dict(
            zip(graph.inputs[net.source.in_tree.num_leaves :], graph.outputs[count:], strict=True)
        )
        self.steps: list[Step] = []
        for frame in range(frames):
            for tensor in graph.inputs:
                if not frame or tensor not in self._fed_back:
                    causes = [] if tensor.scale is None else [Cause(tensor)]
                    self.steps.append(Step(None, (), [(tensor, frame)], causes))
            self.steps += [self._step(one, frame) for one in programs]
        self.outputs = [[self._slot(t, frame) for t in net.plan.results[:count]] for frame in range(frames)]
        """For each frame."""
        self._last_read = {slot: step for step in self.steps for slot in step.reads}
        for slots in self.outputs:
            for slot in slots:
                self._last_read.pop(slot, None)

    def _slot(self, tensor: Tensor, frame: int) -> Slot:
        return (
            self._slot(self._fed_back[tensor], frame - 1)
            if frame and tensor in self._fed_back
            else (tensor, frame)
        )

    def _step(self, programs: NodePrograms, frame: int) -> Step:
        node: Node = programs.node
        causes = [Cause(node.output, constants=True)] if programs.rounds_constants else []
        causes += [Cause(node.output)] if programs.rounds_result else []
        reads = [self._slot(tensor, frame) for tensor in programs.computed]
        return Step(programs, reads, [(tensor, frame) for tensor in node.outputs], causes)

    def in_float(self, clip: Clip) -> Values:
        values: Values = {}
        inputs, size = self._net.plan.graph.inputs, size_of(self._net, clip.frames[0])
        for step in self.steps:
            if step.programs is None:
                ((tensor, frame),) = step.writes
                x = np.asarray(clip.frames[frame][inputs.index(tensor)], float_spec(tensor).dtype)
                values[tensor, frame] = np.broadcast_to(
                    x[:, None] if is_batched(tensor) else x, (size, *tensor.shape)
                )
            else:
                results = step.programs.forward([values[slot] for slot in step.reads], size=size)
                values.update(zip(step.writes, results, strict=True))
        return values

    def errors(self, step: Step, cause: Cause, values: Values) -> Errors:
        """What a cause adds to a step's results, where all before it is exact."""
        results = [values[slot] for slot in step.writes]
        if step.programs is None:
            format_ = format_of(self._frozen[cause.tensor])
            assert format_ is not None
            return [difference(on_grid(cause.tensor, format_, results[0]), results[0])]
        program = step.programs.constants_error if cause.constants else step.programs.result_error
        return program([values[slot] for slot in step.reads], results)

    def backwards(
        self, values: Values, probes: Mapping[Slot, Array]
    ) -> Iterator[tuple[Step, list[Array | None]]]:
        """Each step that a gradient reaches from the `probes` at the outputs, with the gradients of its results."""
        gradients = dict(probes)
        for step in reversed(self.steps):
            found = [gradients.pop(slot, None) for slot in step.writes]
            if all(gradient is None for gradient in found):
                continue
            yield step, found
            if step.programs is not None and any(is_real(tensor) for tensor, _ in step.reads):
                earlier = step.programs.backward([values[slot] for slot in step.reads], found)
                for slot, gradient in zip(step.reads, earlier, strict=True):
                    if gradient is not None:
                        gradients[slot] = np.add(gradients[slot], gradient) if slot in gradients else gradient

    def disturbed(self, values: Values, causes: Collection[Cause]) -> Values:
        """The outputs that change when these causes add their errors."""
        changed: Values = {}
        for step in self.steps:
            active = [cause for cause in step.causes if cause in causes]
            results = [values[slot] for slot in step.writes]
            if step.programs is not None and any(slot in changed for slot in step.reads):
                bounds = [self._bounds(slot[0], values[slot]) for slot in step.writes]
                operands = [changed.get(slot, values[slot]) for slot in step.reads]
                results = step.programs.forward(operands, size=len(results[0]), bounds=bounds)
            elif not active:
                continue
            for cause in active:
                pairs = zip(results, self.errors(step, cause, values), strict=True)
                results = [y if error is None else np.add(y, error) for y, error in pairs]
            changed.update(zip(step.writes, results, strict=True))
            for slot in step.reads:
                if self._last_read.get(slot) is step:
                    changed.pop(slot, None)
        return changed

    def _bounds(self, tensor: Tensor, exact: Array) -> Bounds:
        """The device saturates, which limits what an error can do. What it clips of `exact` is a cause by itself."""
        frozen = self._frozen[tensor]
        if frozen.scale is None:
            return np.float32(-np.inf), np.float32(np.inf)
        low, high = frozen.dequantize(np.array(frozen.spec.limits, frozen.dtype)).tolist()
        exact = np.asarray(exact)
        return np.float32(exact.min(initial=low)), np.float32(exact.max(initial=high))
