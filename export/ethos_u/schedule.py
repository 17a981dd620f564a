"""Runs a model in parts: command streams on the emulator, and the operators between them as a graph would.

Every array here has an axis in front of its tensor's shape, with one entry for each sample or one for all.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np

from qjax.emulator import NotEmulated, Observer
from qjax.graph import Graph, Node, Tensor, execute
from qjax.graph.blame import blaming
from qjax.graph.control import arguments, callees
from qjax.graph.interpret import frozen_step
from qjax.graph.state import stalls, with_updates
from qjax.graph.verify import verify_runnable
from qjax.ops.streaming import frames_per_run
from qjax.targets.ethos_u.compiled import ETHOS_U

from .operator import Arena, NpuOperator, fresh
from .variables import ArenaVariables

State = dict[str, np.ndarray]


class Frame:
    """One inference on a batch. Indexing gives a tensor's values as they stand."""

    def __init__(self, graph: Graph, state: State, arena: Arena, observe: Observer | None) -> None:
        self.keys, self.state, self.arena, self.observe = graph.memory.keys, dict(state), arena, observe
        self.samples = arena.samples
        self.values: dict[Tensor, np.ndarray] = {}
        self.stops: list[tuple[np.ndarray, State]] = []
        """For each node that can stall: the samples on which it does, and the state just after it."""

    def __getitem__(self, tensor: Tensor) -> np.ndarray:
        if tensor in self.arena:
            return self.arena[tensor]
        value = self.state[self.keys[tensor]] if tensor in self.keys else self.values.get(tensor)
        if value is None:
            value = np.asarray(tensor.data)[None]
        return np.broadcast_to(value, (self.samples, *tensor.shape))

    def __setitem__(self, tensor: Tensor, value: np.ndarray) -> None:
        if self.observe and tensor.scale is not None:
            self.observe(np.broadcast_to(value, (self.samples, *tensor.shape)))
        if tensor in self.arena:
            self.arena[tensor] = value
        elif tensor in self.keys:
            self.state[self.keys[tensor]] = value
        else:
            self.values[tensor] = value

    def update(self, tensors: Iterable[Tensor], values: Iterable[np.ndarray]) -> None:
        for tensor, value in zip(tensors, values, strict=True):
            self[tensor] = value


_Part = Callable[[Frame], None]


def _uses_npu(graph: Graph, node: Node) -> bool:
    inner = (each for callee in callees(graph, node) for each in callee.nodes)
    return node.op == ETHOS_U or any(_uses_npu(graph, each) for each in inner)


class Schedule:
    """`groups` lists the nodes of each part. By default the graph's own order is cut around the NPU's."""

    def __init__(self, graph: Graph, groups: Iterable[Sequence[Node]] | None = None) -> None:
        graph.verify()
        setups = [node for node in graph.nodes if node.op == "CALL_ONCE" and _uses_npu(graph, node)]
        if setups:
            graph = graph.replace(nodes=[node for node in graph.nodes if node not in setups])
        self._variables = ArenaVariables(graph)
        self.graph = graph = self._variables.graph
        self._setups = [self._setup(node) for node in setups]
        self.npu_operators: list[NpuOperator] = [
            operator for setup in self._setups for operator in setup.npu_operators
        ]
        """Those of subgraphs too, each of which has an arena of its own."""
        self._in_arena: list[NpuOperator] = []
        self._parts: list[_Part] = []
        for group in [graph.nodes] if groups is None else groups:
            for alone, members in itertools.groupby(group, self._runs_alone):
                nodes = list(members)
                self._parts += map(self._single, nodes) if alone else [self._operators(nodes)]

    @property
    def assumptions(self) -> tuple[str, ...]:
        """The arithmetic that its streams leave to the silicon."""
        programs = (operator.program for operator in self.npu_operators)
        return tuple(dict.fromkeys(each for program in programs for each in program.assumptions))

    def initial_state(self, samples: int) -> State:
        state: State = jax.device_get(self.graph.init_state(samples))
        keys = self.graph.memory.keys
        for tensor in self._variables.tensors:  # nothing clears them on a board
            state[keys[tensor]] = fresh((samples, *tensor.shape), tensor.dtype)
        for setup in self._setups:
            assigned, written = setup.run(setup.initial_state(1), [], 1)
            owners = [*setup.graph.memory.keys, *map(self._variables.find, setup.graph.outputs)]
            arrays = [*(assigned[key] for key in setup.graph.memory.keys.values()), *written]
            for owner, value in zip(owners, arrays, strict=True):
                if owner in keys:
                    state[keys[owner]] = value.reshape(1, *state[keys[owner]].shape[1:]).repeat(samples, 0)
        return state

    def run(self, state: State, inputs: Sequence[np.ndarray], samples: int) -> tuple[State, list[np.ndarray]]:
        """The state after one frame, and the outputs."""
        frame = self.run_frame(state, inputs, samples)
        if frame.stops:
            return frame.state, [frame.state[frame.keys[i]] for i in range(len(self.graph.outputs))]
        return frame.state, [frame[tensor] for tensor in self.graph.outputs]

    def run_frame(
        self, state: State, inputs: Sequence[np.ndarray], samples: int, observe: Observer | None = None
    ) -> Frame:
        """One inference. `observe` is shown the inputs, and all that the NPU and the CPU hand on."""
        frame = Frame(self.graph, state, Arena(self._in_arena, samples), observe)
        frame.update(self.graph.inputs, inputs)
        for part in self._parts:
            part(frame)
        if frame.stops:
            # Where the device stalls, what comes after is undone and the last outputs are held.
            state = frame.state | {frame.keys[i]: frame[t] for i, t in enumerate(self.graph.outputs)}
            for stopped, earlier in reversed(frame.stops):
                state = {key: np.where(stopped, earlier[key].T, now.T).T for key, now in state.items()}
            frame.state = state
        return frame

    def _setup(self, node: Node) -> "Schedule":
        """For a CALL_ONCE that uses the NPU. Its outputs are the variables that it writes in the arena."""
        (callee,) = callees(self.graph, node)
        shared = {"subgraphs": self.graph.subgraphs, "arithmetic": self.graph.arithmetic}
        return Schedule(callee.replace(outputs=self._variables.written_by(callee), **shared))

    def _runs_alone(self, node: Node) -> bool:
        return stalls(node) or _uses_npu(self.graph, node)

    def _single(self, node: Node) -> _Part:
        with blaming(node):
            try:
                if node.op == ETHOS_U:
                    return self._command_stream(node)
                return self._stall(node) if stalls(node) else self._control_flow(node)
            except NotEmulated as error:
                limit = str(error)  # `blaming` would make it look like a fault of the file
        raise NotEmulated(f"{node.place}: {limit}")

    def _command_stream(self, node: Node) -> _Part:
        operator = NpuOperator(node, alone=sum(each.op == ETHOS_U for each in self.graph.nodes) == 1)
        self.npu_operators.append(operator)
        self._in_arena.append(operator)

        def run(frame: Frame) -> None:
            inputs = {tensor: frame[tensor] for tensor in operator.copied_in}
            results = operator.run(frame.arena, inputs, frame.observe)
            frame.update(results, results.values())

        return run

    def _operators(self, nodes: list[Node]) -> _Part:
        graph = self.graph
        verify_runnable(graph, nodes)
        handles = {node.output for node in graph.nodes if node.op == "VAR_HANDLE"}
        made = [t for node in nodes for t in node.outputs if t not in handles and t not in graph.variables]
        known = {*made, *handles, *graph.variables, *graph.folded}
        read = dict.fromkeys(tensor for node in nodes for tensor in node.inputs)
        given = [t for t in read if t and t.data is None and t not in known]
        members = set(nodes)
        wanted = [t for t in made if t in graph.outputs or not members.issuperset(graph.consumers[t])]

        def sample(state: execute.State, values: list[jax.Array]) -> tuple[execute.State, list[jax.Array]]:
            operands = dict(zip(given, values, strict=True))
            state, results = execute.Executor(graph, graph.memory).run_nodes(nodes, operands, wanted, state)
            # The native kernels give flat results, and XLA would compile a copy to reshape each.
            return state, [jax.numpy.ravel(result) for result in results]

        batch = jax.jit(lambda size, *arrays: jax.vmap(sample, axis_size=size)(*arrays), static_argnums=0)

        def run(frame: Frame) -> None:
            state, results = jax.device_get(batch(frame.samples, frame.state, [frame[t] for t in given]))
            frame.state = state
            frame.update(wanted, (x.reshape(len(x), *t.shape) for x, t in zip(results, wanted, strict=True)))

        return run

    def _stall(self, node: Node) -> _Part:
        defined = with_updates(node)

        @jax.jit
        @jax.vmap
        def shift(*operands: jax.Array) -> jax.Array | np.ndarray:
            return frozen_step(self.graph.arithmetic)(defined, operands)[0]

        def run(frame: Frame) -> None:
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
            raise NotEmulated(
                "its subgraphs use both variables and the NPU, which cannot be emulated together"
            )
        self.npu_operators += [operator for callee in inner for operator in callee.npu_operators]

        def call(callee: Schedule, values: list[np.ndarray]) -> list[np.ndarray]:
            shaped = [x.reshape(1, *t.shape) for x, t in zip(values, callee.graph.inputs, strict=True)]
            return callee.run({}, shaped, 1)[1]

        def sample(frame: Frame, index: int) -> list[np.ndarray]:
            values = [frame[tensor][index] for tensor in arguments(node)]
            if node.op == "IF":
                return call(inner[0 if frame[node.inputs[0]][index].item() else 1], values)
            if node.op != "WHILE":
                return call(inner[0], values)
            while call(inner[0], values)[0].item():
                values = call(inner[1], values)
            return values

        def run(frame: Frame) -> None:
            results = [sample(frame, index) for index in range(frame.samples)]
            for position, tensor in enumerate(node.outputs):
                frame[tensor] = np.stack([each[position].reshape(tensor.shape) for each in results])

        return run
