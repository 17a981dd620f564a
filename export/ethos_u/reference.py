"""What every tensor of a graph holds on the inputs that a compiled file is verified with."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from qjax.graph import Graph, Tensor

from . import probes
from .schedule import Schedule, State

Values = Mapping[Tensor, np.ndarray]
"""One frame. Each array has an axis of samples in front of its tensor's shape."""

FRAMES = 12
"""For a model with state."""
_FEWEST_SAMPLES, _MOST_SAMPLES = 6, 32
_ELEMENTS = 1 << 24
"""Between those two, there are as many samples as have this many activations."""
_CANDIDATES = 3
"""Drawn for each sample that is kept."""


def computed_tensors(graph: Graph) -> list[Tensor]:
    """The results of its nodes, but for handles, variables and shape arithmetic."""
    left_out = {*graph.variables, *graph.folded}
    return [t for t in graph.producers if t not in left_out and t.file_type != "RESOURCE"]


def exposing(graph: Graph, tensors: Collection[Tensor]) -> Graph:
    """The graph with these tensors as further outputs."""
    return graph.replace(outputs=dict.fromkeys((*graph.outputs, *tensors)), signatures=())


class Reference:
    """Runs a graph in its own integer arithmetic. `frames` has the values of its inputs and all its results."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._schedule = Schedule(exposing(graph, computed_tensors(graph)))
        self._substituting: dict[tuple[Tensor, ...], Schedule] = {}
        self._layers = [t for t in self._schedule.graph.outputs if t.scale is not None]
        self._length = FRAMES if graph.memory.tensors else 1
        elements = self._length * sum(tensor.size for tensor in self._layers)
        self.samples = int(np.clip(_ELEMENTS // max(elements, 1), _FEWEST_SAMPLES, _MOST_SAMPLES))
        self._filled = probes.filled_histories(np.random.default_rng(1), graph, self.samples // 2)
        self.frames = list(self._run(self._schedule, self._chosen_inputs()))

    @property
    def idle(self) -> list[Tensor]:
        """The results that are the same on every input, so that a fault of their layer might not show."""
        first = self.frames[0]
        return [t for t in self._layers if all((frame[t] == first[t][0]).all() for frame in self.frames)]

    def initial_state(self, schedule: Schedule) -> State:
        """Half of the samples start with full histories, whose far ends so few frames would never reach."""
        state = schedule.initial_state(self.samples)
        for key in self._filled.keys() & state.keys():
            filled = self._filled[key].reshape(-1, *state[key].shape[1:])
            state[key] = np.concatenate([state[key][len(filled) :], filled])
        return state

    def _run(self, schedule: Schedule, inputs: Sequence[Values]) -> Iterator[Values]:
        graph, state = schedule.graph, self.initial_state(schedule)
        for given in inputs:
            frame = schedule.run_frame(state, [given[tensor] for tensor in graph.inputs], self.samples)
            state = frame.state
            yield {tensor: frame[tensor] for tensor in (*graph.inputs, *graph.outputs)}

    def _chosen_inputs(self) -> list[Values]:
        graph, rng = self.graph, np.random.default_rng(0)
        count = _CANDIDATES * self.samples
        drawn = [{t: probes.draw(rng, graph, t, count) for t in graph.inputs} for _ in range(self._length)]

        def selected(rows: Sequence[int]) -> list[Values]:
            return [{tensor: x[list(rows)] for tensor, x in frame.items()} for frame in drawn]

        shares = np.zeros((count, len(self._layers)))
        for start in range(0, count, self.samples):
            rows = range(start, start + self.samples)
            for frame in self._run(self._schedule, selected(rows)):
                for column, tensor in enumerate(self._layers):
                    shares[rows, column] += probes.unclipped_share(tensor, frame[tensor])
        return selected(probes.choose(shares, self.samples))

    def substituting(self, given: Sequence[Values]) -> list[Values]:
        """As `frames`, if the layers after some tensors read the `given` values in place of the graph's.

        Those tensors themselves keep what the graph computes from the values before them.
        """
        key = tuple(given[0])
        stand_ins = {tensor: dataclasses.replace(tensor) for tensor in key}
        if key not in self._substituting:
            whole = self._schedule.graph
            nodes = [
                dataclasses.replace(node, inputs=tuple(stand_ins.get(t, t) for t in node.inputs))
                for node in whole.nodes
            ]
            cut = whole.replace(inputs=(*whole.inputs, *stand_ins.values()), nodes=nodes)
            self._substituting[key] = Schedule(cut)
        schedule = self._substituting[key]
        added = schedule.graph.inputs[len(self.graph.inputs) :]
        inputs = [
            {**frame, **dict(zip(added, values.values(), strict=True))}
            for frame, values in zip(self.frames, given, strict=True)
        ]
        return list(self._run(schedule, inputs))
