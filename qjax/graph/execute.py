"""Runs a graph in JAX, with its control flow and its state."""

import functools
import itertools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..core.operator import Family
from ..errors import QjaxError
from ..ops.streaming import frames_per_run
from ..typing import Array
from .batches import batch_size, is_batched, joined, over_batch
from .blame import blaming
from .control import Control, callees, control_of
from .dataflow import Dataflow
from .folding import after_folding
from .interpret import interpret
from .ir import Node, Tensor
from .loops.frozen import evaluate_frozen
from .state import Handle, Memory, cleared, handle_of, stalls, with_updates
from .verify import verify_runnable

State = dict[str, Array]
Value = Array | Handle
Carried = list[jax.Array | None]
"""Values as JAX's control flow passes them on. A handle is no array, and has None in its place."""


class Executor:
    """Runs a model that has been verified. Its methods can be jitted."""

    def __init__(self, model: Dataflow, memory: Memory) -> None:
        self.model, self.memory = model, memory

    def initial_sample_state(self) -> State:
        """The state of one stream, with the shapes that the graph states, after every CALL_ONCE."""
        sample = _Sample(self, {key: cleared(tensor) for key, tensor in self.memory.tensors.items()})
        for node in self.model.nodes:
            if control_of(node) is Control.CALL_ONCE:
                verify_runnable(self.model, [node])
                sample.call(callees(self.model, node)[0], ())
        return {key: jnp.asarray(value) for key, value in sample.state.items()}

    def initial_state(self, streams: int) -> dict[str, jax.Array]:
        if not isinstance(streams, int | np.integer) or streams < 0:
            raise QjaxError(f"the batch size is {streams!r}, and must be a count of streams")
        state = self.initial_sample_state()
        return {key: jnp.broadcast_to(x, (streams, *x.shape)) for key, x in state.items()}

    def run(self, *inputs: Array) -> tuple[Array, ...]:
        """The outputs for a batch, from the initial state."""
        state = self.initial_sample_state()
        return over_batch(lambda *sample: _Sample(self, state).frame(sample)[1], self.model.inputs, inputs)

    def step(self, state: State, *inputs: Array) -> tuple[State, tuple[jax.Array, ...]]:
        """One frame of a batch of streams."""
        rows = batch_size(self.model.inputs, inputs)
        state = {key: jnp.broadcast_to(x, (rows, *x.shape[1:])) for key, x in state.items()}
        axes = [0 if is_batched(tensor) else None for tensor in self.model.inputs]
        samples = [x if axis is None else jnp.expand_dims(x, 1) for x, axis in zip(inputs, axes, strict=True)]
        frames = jax.vmap(lambda state, sample: _Sample(self, state).frame(sample), (0, axes), axis_size=rows)
        state, outputs = frames(state, samples)
        return state, tuple(joined(y) if 0 in axes else y[0] for y in outputs)

    def run_nodes(
        self, nodes: Sequence[Node], given: Mapping[Tensor, Array], wanted: Sequence[Tensor], state: State
    ) -> tuple[State, list[Array]]:
        """Some of the model's nodes, for one sample: the state after them, and the `wanted` values.

        `given` has what they read from inputs and other nodes; constants, variables and handles need not be in
        it. `state` starts as `initial_sample_state()`, and `memory.keys` finds a variable in it.
        """
        verify_runnable(self.model, nodes)
        for node in filter(stalls, nodes):
            raise QjaxError(f"{node.place}: it skips frames, so the model cannot be run in parts")
        sample = _Sample(self, state)
        values = sample.run(self.model, nodes, given, wanted)
        return sample.state, [_array(value) for value in values]


class _Sample:
    """Runs nodes for one sample. `state` always has the values after the last of them."""

    def __init__(self, executor: Executor, state: State) -> None:
        self.executor, self.model, self.memory = executor, executor.model, executor.memory
        self.state = dict(state)
        self.stops: list[tuple[Array, State]] = []
        """For each node that can stall: whether it does on this frame, and the state just after it."""

    def frame(self, inputs: Sequence[Array]) -> tuple[State, tuple[Array, ...]]:
        """The whole model. Where it stalls, what comes after is undone and the last outputs are held."""
        outputs = _carried(self.call(self.model, inputs), self.model.outputs)
        for tensor, value in zip(self.model.outputs, outputs, strict=True):
            if value is None:
                place = self.model.producers[tensor].place
                raise QjaxError(f"{place}: a model cannot return a variable's handle")
        arrays = tuple(map(_array, outputs))
        if not self.stops:
            return self.state, arrays
        held = [self.memory.keys[position] for position in range(len(arrays))]
        state = {**self.state, **dict(zip(held, arrays, strict=True))}
        for stopped, earlier in reversed(self.stops):
            state = {key: jnp.where(stopped, earlier[key], state[key]) for key in state}
        return state, tuple(state[key] for key in held)

    def call(self, graph: Dataflow, inputs: Sequence[Value]) -> list[Value]:
        given = dict(zip(graph.inputs, _each_shaped(inputs, graph.inputs), strict=True))
        return self.run(graph, graph.nodes, given, graph.outputs)

    def run(
        self, graph: Dataflow, nodes: Sequence[Node], given: Mapping[Tensor, Value], wanted: Sequence[Tensor]
    ) -> list[Value]:
        nodes, keys = [with_updates(node) for node in after_folding(nodes, graph.folded)], self.memory.keys
        read = [*wanted, *(tensor for node in nodes for tensor in node.inputs if tensor)]
        constants = {tensor: graph.folded.get(tensor, tensor).data for tensor in read}
        values: dict[Tensor, Value] = {tensor: x for tensor, x in constants.items() if x is not None}
        values.update({n.output: handle_of(n) for n in graph.nodes if control_of(n) is Control.VAR_HANDLE})
        values.update({tensor: self.state[keys[tensor]] for tensor in graph.variables})
        values.update(given)
        last_use = {tensor: index for index, node in enumerate(nodes) for tensor in node.inputs}
        end = 0
        for segment in _segments(nodes):
            end += len(segment)
            if control_of(segment[0]):
                with blaming(segment[0]):
                    interpret(segment, values, self._control_step)
            else:
                operands: dict[Tensor, Array] = {}
                for node in segment:
                    with blaming(node):
                        operands.update({t: _array(values[t]) for t in node.inputs if t in values})
                made = (tensor for node in segment for tensor in node.outputs)
                kept = {*wanted, *graph.variables, *(t for t in made if last_use.get(t, -1) >= end)}
                evaluate_frozen(segment, operands, kept, self.model.arithmetic)
                values.update(operands)
            self.state.update({keys[tensor]: _array(values[tensor]) for tensor in graph.variables})
            if stalls(segment[0]):
                self._count_frame(graph.producers[segment[0].output])
        return [values[tensor] for tensor in wanted]

    def _control_step(self, node: Node, given: Sequence[Value | None]) -> list[Value]:
        operands = [x for x in given if x is not None]
        match control_of(node):
            case Control.CALL_ONCE:
                return []  # The initial state has its effect.
            case Control.IF:
                results = self._branch(node, operands)
            case Control.WHILE:
                results = self._loop(node, operands)
            case Control.STABLEHLO_COMPOSITE:
                results = self.call(callees(self.model, node)[0], operands)
            case _:
                return self.memory.access(node, operands, self.state, _shaped)
        return _each_shaped(results, node.outputs)

    def _called(
        self, graph: Dataflow, state: State, inputs: Sequence[Value], like: Sequence[Tensor]
    ) -> tuple[State, Carried]:
        """What a subgraph leaves: the state, and its outputs, shaped `like` these."""
        inner = _Sample(self.executor, state)
        outputs = inner.call(graph, inputs)
        return inner.state, _carried(outputs, like)

    def _branch(self, node: Node, operands: list[Value]) -> list[Value]:
        branches = [
            functools.partial(self._called, graph, self.state, operands[1:], node.outputs)
            for graph in callees(self.model, node)
        ]
        self.state, results = jax.lax.cond(_array(operands[0]).reshape(()), *branches)
        return results

    def _loop(self, node: Node, operands: list[Value]) -> list[Value]:
        condition, body = callees(self.model, node)

        def with_handles(arrays: Carried) -> list[Value]:
            return [first if x is None else x for x, first in zip(arrays, operands, strict=True)]

        def tested(state: State, arrays: Carried) -> tuple[Array, State, Carried]:
            state, (goes_on,) = self._called(condition, state, with_handles(arrays), condition.outputs)
            return _array(goes_on).reshape(()), state, arrays

        def turn(carry: tuple[Array, State, Carried]) -> tuple[Array, State, Carried]:
            _, state, arrays = carry
            return tested(*self._called(body, state, with_handles(arrays), node.inputs))

        start = tested(self.state, _carried(operands, node.inputs))
        _, self.state, arrays = jax.lax.while_loop(lambda carry: carry[0], turn, start)
        return with_handles(arrays)

    def _count_frame(self, node: Node) -> None:
        key = self.memory.keys[node]
        self.state[key] = (self.state[key] + 1) % frames_per_run(node.attrs, node.output.shape)
        self.stops.append((self.state[key] != 0, dict(self.state)))


def _segments(nodes: Sequence[Node]) -> list[list[Node]]:
    """Runs of ordinary nodes, which may be fused, and on its own each node that needs the executor."""
    segments: list[list[Node]] = []
    for alone, group in itertools.groupby(nodes, _runs_alone):
        run = list(group)
        segments += [[node] for node in run] if alone else [run]
    return segments


def _runs_alone(node: Node) -> bool:
    return control_of(node) is not None or node.operator.family is Family.BUFFER


def _array(value: Value | None) -> Array:
    if value is None or isinstance(value, Handle):
        raise QjaxError("a variable's handle is used as an array: read the variable with READ_VARIABLE")
    return value


def _shaped(x: Array, tensor: Tensor) -> Array:
    return x if x.shape == tensor.shape else x.reshape(tensor.shape)


def _each_shaped(values: Sequence[Value], like: Sequence[Tensor]) -> list[Value]:
    return [x if isinstance(x, Handle) else _shaped(x, t) for x, t in zip(values, like, strict=True)]


def _carried(values: Sequence[Value], like: Sequence[Tensor]) -> Carried:
    return [None if isinstance(x, Handle) else jnp.asarray(x) for x in _each_shaped(values, like)]
