"""Runs a model in parts: command streams on the emulator, and the operators between them as a graph would.

Every array here has an axis in front of its tensor's shape, with one entry for each sample or one for all.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np

from qjax.errors import QjaxError
from qjax.graph import Graph, Node, Tensor, execute
from qjax.graph.blame import blaming
from qjax.graph.state import arguments, callees, stalls, with_updates
from qjax.graph.verify import verify_runnable
from qjax.ops.streaming import frames_per_run

from .npu_operator import ETHOS_U, NpuOperator

State = dict[str, np.ndarray]


class _Frame:
    """One run on a batch."""

    def __init__(self, graph: Graph, state: State, inputs: Sequence[np.ndarray], samples: int) -> None:
        self.keys, self.state, self.samples = graph.memory.keys, dict(state), samples
        self.values = dict(zip(graph.inputs, inputs, strict=True))
        self.arena: dict[int, np.ndarray] = {}
        self.stops: list[tuple[np.ndarray, State]] = []
        """For each node that can stall: the samples on which it does, and the state just after it."""

    def __getitem__(self, tensor: Tensor) -> np.ndarray:
        value = self.state[self.keys[tensor]] if tensor in self.keys else self.values.get(tensor)
        if value is None:
            value = np.asarray(tensor.data)[None]
        return np.broadcast_to(value, (self.samples, *tensor.shape))

    def __setitem__(self, tensor: Tensor, value: np.ndarray) -> None:
        if tensor in self.keys:
            self.state[self.keys[tensor]] = value
        else:
            self.values[tensor] = value


_Part = Callable[[_Frame], None]


class Schedule:
    """`groups` lists the nodes of each part. By default the graph's own order is cut around the NPU's."""

    def __init__(self, graph: Graph, groups: Iterable[Sequence[Node]] | None = None) -> None:
        graph.verify()
        self.graph = graph
        self.npu_operators: list[NpuOperator] = []
        self._parts: list[_Part] = []
        for group in [graph.nodes] if groups is None else groups:
            for alone, members in itertools.groupby(group, self._runs_alone):
                nodes = list(members)
                self._parts += map(self._single, nodes) if alone else [self._operators(nodes)]

    def run(self, state: State, inputs: Sequence[np.ndarray], samples: int) -> tuple[State, list[np.ndarray]]:
        frame = _Frame(self.graph, state, inputs, samples)
        for part in self._parts:
            part(frame)
        outputs = [frame[tensor] for tensor in self.graph.outputs]
        if not frame.stops:
            return frame.state, outputs
        # Where the device stalls, what comes after is undone and the last outputs are held.
        held = [frame.keys[position] for position in range(len(outputs))]
        state = {**frame.state, **dict(zip(held, outputs, strict=True))}
        for stopped, earlier in reversed(frame.stops):
            state = {key: np.where(stopped, earlier[key].T, now.T).T for key, now in state.items()}
        return state, [state[key] for key in held]

    def _runs_alone(self, node: Node) -> bool:
        return stalls(node) or (node.op != "CALL_ONCE" and self._uses_npu(node))

    def _uses_npu(self, node: Node) -> bool:
        inner = (each for callee in callees(self.graph, node) for each in callee.nodes)
        return node.op == ETHOS_U or any(map(self._uses_npu, inner))

    def _single(self, node: Node) -> _Part:
        with blaming(node):
            if node.op == ETHOS_U:
                return self._command_stream(node)
            return self._stall(node) if stalls(node) else self._control_flow(node)

    def _command_stream(self, node: Node) -> _Part:
        operator = NpuOperator(node)
        self.npu_operators.append(operator)

        def run(frame: _Frame) -> None:
            inputs = {tensor: frame[tensor] for tensor in operator.inputs}
            for tensor, value in operator.run(inputs, frame.samples, frame.arena).items():
                frame[tensor] = value

        return run

    def _operators(self, nodes: list[Node]) -> _Part:
        graph = self.graph
        verify_runnable(graph, nodes)
        handles = {node.output for node in graph.nodes if node.op == "VAR_HANDLE"}
        made = [t for node in nodes for t in node.outputs if t not in handles and t not in graph.variables]
        known = {*made, *handles, *graph.variables, *graph.folded}
        given = list(
            dict.fromkeys(t for n in nodes for t in n.inputs if t and t.data is None and t not in known)
        )
        members = set(nodes)
        wanted = [t for t in made if t in graph.outputs or not members.issuperset(graph.consumers[t])]

        def sample(state: execute.State, values: list[jax.Array]) -> tuple[execute.State, list[jax.Array]]:
            return execute.run_nodes(graph, nodes, dict(zip(given, values, strict=True)), wanted, state)

        batch = jax.jit(lambda size, *arrays: jax.vmap(sample, axis_size=size)(*arrays), static_argnums=0)

        def run(frame: _Frame) -> None:
            state, results = jax.device_get(batch(frame.samples, frame.state, [frame[t] for t in given]))
            frame.state = state
            frame.values.update(zip(wanted, results, strict=True))

        return run

    def _stall(self, node: Node) -> _Part:
        defined = with_updates(node)

        @jax.jit
        @jax.vmap
        def shift(*operands: jax.Array) -> jax.Array:
            values = dict(zip(defined.inputs, operands, strict=True))
            execute.evaluate([defined], values, self.graph.arithmetic)
            return values[node.output]

        def run(frame: _Frame) -> None:
            frame[node.output] = np.asarray(shift(*(frame[tensor] for tensor in defined.inputs)))
            count = (frame.state[frame.keys[node]] + 1) % frames_per_run(node.attrs, node.output.shape)
            frame.state[frame.keys[node]] = count
            frame.stops.append((count != 0, dict(frame.state)))

        return run

    def _control_flow(self, node: Node) -> _Part:
        """A node whose subgraphs have NPU operators. Each sample takes its own way through it."""
        inner = [
            Schedule(callee.replace(subgraphs=self.graph.subgraphs, arithmetic=self.graph.arithmetic))
            for callee in callees(self.graph, node)
        ]
        if any(callee.graph.memory.tensors for callee in inner):
            raise QjaxError("its subgraphs use both variables and the NPU, which cannot be emulated together")
        self.npu_operators += [operator for callee in inner for operator in callee.npu_operators]

        def call(callee: Schedule, values: list[np.ndarray]) -> list[np.ndarray]:
            shaped = [x.reshape(1, *t.shape) for x, t in zip(values, callee.graph.inputs, strict=True)]
            return callee.run({}, shaped, 1)[1]

        def sample(frame: _Frame, index: int) -> list[np.ndarray]:
            values = [frame[tensor][index] for tensor in arguments(node)]
            if node.op == "IF":
                return call(inner[0 if frame[node.inputs[0]][index].item() else 1], values)
            if node.op != "WHILE":
                return call(inner[0], values)
            while call(inner[0], values)[0].item():
                values = call(inner[1], values)
            return values

        def run(frame: _Frame) -> None:
            results = [sample(frame, index) for index in range(frame.samples)]
            for position, tensor in enumerate(node.outputs):
                frame[tensor] = np.stack([each[position].reshape(tensor.shape) for each in results])

        return run
