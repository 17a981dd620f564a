"""Runs a graph: the program of one sample, mapped over the batch."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.binding import bind
from ..core.operator import Spec
from ..core.qarray import QArray
from ..errors import QjaxError
from ..ops.registry import lookup
from ..ops.streaming import frames_per_run
from ..typing import Array
from .blame import blaming
from .ir import Node, Tensor
from .passes.folding import with_constants
from .passes.fusion import evaluate_fused
from .state import STRUCTURAL, Handle, callees, cleared, handle_of, stalls, with_updates
from .verify import verify_runnable

if TYPE_CHECKING:
    from .graph import Graph

State = dict[str, Array]

_RUN_ALONE = STRUCTURAL | {"CIRCULAR_BUFFER"}


def is_batched(tensor: Tensor) -> bool:
    """An input without a leading 1 is shared by the whole batch."""
    return tensor.shape[:1] == (1,)


def accept_inputs(tensors: Sequence[Tensor], inputs: Sequence[Any]) -> list[Array]:
    """`inputs` as arrays, if they have the count, types and shapes that `tensors` ask for."""
    if len(inputs) != len(tensors):
        names = ", ".join(tensor.name for tensor in tensors)
        raise QjaxError(f"the model takes {len(tensors)} input(s) ({names}), and got {len(inputs)}")
    arrays = [_accept(tensor, x) for tensor, x in zip(tensors, inputs, strict=True)]
    sizes = {t.name: x.shape[0] for t, x in zip(tensors, arrays, strict=True) if is_batched(t)}
    if len(set(sizes.values())) > 1:
        raise QjaxError(f"the inputs must have one batch size, and have {sizes}")
    return arrays


def _accept(tensor: Tensor, x: Any) -> Array:
    x = x if isinstance(x, jax.Array) else np.asarray(x)
    if jnp.issubdtype(tensor.dtype, jnp.floating) and jnp.issubdtype(x.dtype, jnp.floating):
        x = x.astype(jax.dtypes.canonicalize_dtype(tensor.dtype))
    elif x.dtype not in (tensor.dtype, jax.dtypes.canonicalize_dtype(tensor.dtype)):
        quantize = tensor.scale is not None and jnp.issubdtype(x.dtype, jnp.floating)
        way_out = "quantize it with `graph.inputs[i].quantize`" if quantize else "convert it"
        raise QjaxError(f"input {tensor.name} has type {x.dtype}, and must be {tensor.dtype}: {way_out}")
    held_as = jax.dtypes.canonicalize_dtype(x.dtype)
    if isinstance(x, np.ndarray) and x.dtype != held_as and not np.array_equal(x, x.astype(held_as)):
        raise QjaxError(f"input {tensor.name} has values beyond {held_as}: turn on JAX's jax_enable_x64")
    fixed = slice(1 if is_batched(tensor) else 0, None)
    if x.ndim != len(tensor.shape) or x.shape[fixed] != tensor.shape[fixed]:
        wanted = ", ".join(["batch"] * is_batched(tensor) + [str(size) for size in tensor.shape[fixed]])
        raise QjaxError(f"input {tensor.name} has shape {x.shape}, and must have shape ({wanted})")
    return x


def over_batch(program: Callable[..., Any], tensors: Sequence[Tensor], inputs: Sequence[Array]) -> Any:
    """The arrays that `program` gives for each sample, joined along axis 0.

    Mapping the program of one sample makes any batch size work, even where a reshape spells out the 1.
    """
    batched = [is_batched(tensor) for tensor in tensors]
    if not any(batched):
        return program(*inputs)
    samples = [jnp.expand_dims(x, 1) if mapped else x for x, mapped in zip(inputs, batched, strict=True)]
    outputs = jax.vmap(program, in_axes=[0 if mapped else None for mapped in batched])(*samples)
    return jax.tree.map(_joined, outputs)


def _joined(samples: Array) -> Array:
    return jax.lax.collapse(samples, 0, 2) if samples.ndim > 1 else samples


def apply_node(
    node: Node,
    operands: Sequence[QArray | None],
    outputs: Sequence[Spec],
    *,
    arithmetic: str,
    differentiable: bool,
) -> list[QArray]:
    """Bind a node's primitive, and hold the results to the shapes that the graph states."""
    with blaming(node):
        operator = lookup(node.op)
        results = bind(
            operator, operands, outputs, node.attrs, arithmetic=arithmetic, differentiable=differentiable
        )
        for tensor, result in zip(node.outputs, results, strict=True):
            if result.shape != tensor.shape:
                raise QjaxError(f"it gives shape {result.shape}, but {tensor.name} has shape {tensor.shape}")
    return results


def evaluate(nodes: Sequence[Node], values: dict[Tensor, Array], arithmetic: str) -> None:
    """Apply the nodes one by one, and add their results to `values`."""
    for node in nodes:
        operands = [tensor and tensor.holding(values[tensor]) for tensor in node.inputs]
        specs = [tensor.spec for tensor in node.outputs]
        results = apply_node(node, operands, specs, arithmetic=arithmetic, differentiable=False)
        values.update((tensor, result.values) for tensor, result in zip(node.outputs, results, strict=True))


class _Interpreter:
    """Runs nodes for one sample. `state` always has the values after the last of them."""

    def __init__(self, model: "Graph", state: State) -> None:
        self.model, self.state, self.keys = model, dict(state), model.memory.keys
        self.stops: list[tuple[Array, State]] = []
        """For each node that can stall: whether it does on this frame, and the state just after it."""

    def call(self, graph: "Graph", inputs: Sequence[Any]) -> list[Any]:
        values = {tensor: _shaped(x, tensor) for tensor, x in zip(graph.inputs, inputs, strict=True)}
        return self.run(graph, graph.nodes, values, graph.outputs)

    def run(
        self, graph: "Graph", nodes: Sequence[Node], given: Mapping[Tensor, Any], wanted: Sequence[Tensor]
    ) -> list[Any]:
        folded = graph.folded
        nodes = [
            with_updates(with_constants(n, folded)) for n in nodes if folded.keys().isdisjoint(n.outputs)
        ]
        read = [*wanted, *(tensor for node in nodes for tensor in node.inputs if tensor)]
        values: dict[Tensor, Any] = {tensor: folded.get(tensor, tensor).data for tensor in read}
        values.update({node.output: handle_of(node) for node in graph.nodes if node.op == "VAR_HANDLE"})
        values.update({tensor: self.state[self.keys[tensor]] for tensor in graph.variables})
        values.update(given)
        last_use = {tensor: index for index, node in enumerate(nodes) for tensor in node.inputs}
        end = 0
        for alone, group in itertools.groupby(nodes, lambda node: node.op in _RUN_ALONE):
            for segment in [[node] for node in group] if alone else [list(group)]:
                end += len(segment)
                if segment[0].op in STRUCTURAL:
                    with blaming(segment[0]):
                        self._carry_out(segment[0], values)
                else:
                    later = [t for node in segment for t in node.outputs if last_use.get(t, -1) >= end]
                    kept = {*wanted, *graph.variables, *later}
                    evaluate_fused(segment, values, kept, self.model.arithmetic, evaluate)
                self.state.update({self.keys[tensor]: values[tensor] for tensor in graph.variables})
                if stalls(segment[0]):
                    self._count_frame(graph.producers[segment[0].output])
        return [values[tensor] for tensor in wanted]

    def _carry_out(self, node: Node, values: dict[Tensor, Any]) -> None:
        operands = [values[tensor] for tensor in node.inputs]
        if node.op == "READ_VARIABLE":
            values[node.output] = _shaped(self.state[self.keys[operands[0]]], node.output)
        elif node.op == "ASSIGN_VARIABLE":
            key = self.keys[operands[0]]
            self.state[key] = _shaped(operands[1], self.model.memory.tensors[key])
        elif node.op not in ("VAR_HANDLE", "CALL_ONCE"):
            results = {"IF": self._branch, "WHILE": self._loop}.get(node.op, self._inline)(node, operands)
            values.update((t, _shaped(x, t)) for t, x in zip(node.outputs, results, strict=True))

    def _called(self, graph: "Graph", state: State, inputs: Sequence[Any], like: Sequence[Tensor]) -> Any:
        """What a subgraph leaves: the state, and its outputs but for handles, shaped `like` these."""
        inner = _Interpreter(self.model, state)
        outputs = inner.call(graph, inputs)
        return inner.state, _arrays(outputs, like)

    def _inline(self, node: Node, operands: list[Any]) -> list[Any]:
        return self.call(callees(self.model, node)[0], operands)

    def _branch(self, node: Node, operands: list[Any]) -> list[Any]:
        branches = [
            functools.partial(self._called, graph, self.state, operands[1:], node.outputs)
            for graph in callees(self.model, node)
        ]
        self.state, results = jax.lax.cond(jnp.reshape(operands[0], ()), *branches)
        return results

    def _loop(self, node: Node, operands: list[Any]) -> list[Any]:
        condition, body = callees(self.model, node)

        def with_handles(arrays: Sequence[Array]) -> list[Any]:
            return [first if x is None else x for x, first in zip(arrays, operands, strict=True)]

        def tested(state: State, arrays: Sequence[Array]) -> Any:
            state, (goes_on,) = self._called(condition, state, with_handles(arrays), condition.outputs)
            return goes_on.reshape(()), state, arrays

        def turn(carry: Any) -> Any:
            return tested(*self._called(body, carry[1], with_handles(carry[2]), node.inputs))

        start = tested(self.state, _arrays(operands, node.inputs))
        _, self.state, arrays = jax.lax.while_loop(lambda carry: carry[0], turn, start)
        return with_handles(arrays)

    def _count_frame(self, node: Node) -> None:
        key = self.keys[node]
        self.state[key] = (self.state[key] + 1) % frames_per_run(node.attrs, node.output.shape)
        self.stops.append((self.state[key] != 0, dict(self.state)))

    def frame(self, inputs: Sequence[Array]) -> tuple[State, tuple[Array, ...]]:
        """The whole model. Where it stalls, what comes after is undone and the last outputs are held."""
        outputs = _arrays(self.call(self.model, inputs), self.model.outputs)
        if not self.stops:
            return self.state, tuple(outputs)
        held = [self.keys[position] for position in range(len(outputs))]
        state = {**self.state, **dict(zip(held, outputs, strict=True))}
        for stopped, earlier in reversed(self.stops):
            state = {key: jnp.where(stopped, earlier[key], state[key]) for key in state}
        return state, tuple(state[key] for key in held)


def _shaped(value: Any, tensor: Tensor) -> Any:
    return value if isinstance(value, Handle) or value.shape == tensor.shape else value.reshape(tensor.shape)


def _arrays(values: Sequence[Any], like: Sequence[Tensor]) -> list[Any]:
    pairs = zip(values, like, strict=True)
    return [None if isinstance(x, Handle) else jnp.asarray(_shaped(x, tensor)) for x, tensor in pairs]


def initial_sample_state(model: "Graph") -> State:
    """The state of one stream, with the shapes that the graph states, after every CALL_ONCE."""
    interpreter = _Interpreter(model, {key: cleared(t) for key, t in model.memory.tensors.items()})
    for node in model.nodes:
        if node.op == "CALL_ONCE":
            verify_runnable(model, [node])
            interpreter.call(callees(model, node)[0], ())
    return {key: jnp.asarray(value) for key, value in interpreter.state.items()}


def run_nodes(
    model: "Graph",
    nodes: Sequence[Node],
    given: Mapping[Tensor, Array],
    wanted: Sequence[Tensor],
    state: State,
) -> tuple[State, list[Array]]:
    """Some of a model's nodes, for one sample: the state after them, and the `wanted` values. Jittable.

    `given` has what they read from inputs and other nodes; constants, variables and handles need not be in
    it. `state` starts as `initial_sample_state(model)`, and `model.memory.keys` finds a variable in it.
    """
    model.verify()
    verify_runnable(model, nodes)
    for node in filter(stalls, nodes):
        raise QjaxError(f"{node.place}: it skips frames, so the model cannot be run in parts")
    interpreter = _Interpreter(model, state)
    values = interpreter.run(model, nodes, given, wanted)
    return interpreter.state, values


def run(model: "Graph", *inputs: Array) -> tuple[Array, ...]:
    """The outputs for a batch, from the initial state."""
    state = initial_sample_state(model)
    return over_batch(lambda *sample: _Interpreter(model, state).frame(sample)[1], model.inputs, inputs)


def initial_state(model: "Graph", batch_size: int) -> State:
    if not isinstance(batch_size, int | np.integer) or batch_size < 0:
        raise QjaxError(f"the batch size is {batch_size!r}, and must be a count of streams")
    return {
        key: jnp.broadcast_to(x, (batch_size, *x.shape)) for key, x in initial_sample_state(model).items()
    }


def _batch_size(model: "Graph", inputs: Sequence[Array]) -> int:
    return next((x.shape[0] for tensor, x in zip(model.inputs, inputs, strict=True) if is_batched(tensor)), 1)


def accept_state(model: "Graph", state: Any, inputs: Sequence[Array]) -> State:
    """`state`, if it is this model's, with one row or with one for each sample of `inputs`."""
    tensors, rows = model.memory.tensors, _batch_size(model, inputs)
    if not isinstance(state, Mapping) or state.keys() != tensors.keys():
        raise QjaxError("the state is not this model's: start from `graph.init_state()`")
    for key, tensor in tensors.items():
        dtype, shape = jax.dtypes.canonicalize_dtype(tensor.dtype), np.shape(state[key])
        if shape not in ((1, *tensor.shape), (rows, *tensor.shape)) or jnp.result_type(state[key]) != dtype:
            raise QjaxError(
                f"state {key} is {jnp.result_type(state[key])}{list(shape)}, and must be"
                f" {dtype}{[rows, *tensor.shape]}: start from `graph.init_state({rows})`"
            )
    return dict(state)


def step(model: "Graph", state: State, *inputs: Array) -> tuple[State, tuple[Array, ...]]:
    """One frame of a batch of streams."""
    rows = _batch_size(model, inputs)
    state = {key: jnp.broadcast_to(x, (rows, *x.shape[1:])) for key, x in state.items()}
    axes = [0 if is_batched(tensor) else None for tensor in model.inputs]
    samples = [x if axis is None else jnp.expand_dims(x, 1) for x, axis in zip(inputs, axes, strict=True)]

    def frame(state: State, sample: Sequence[Array]) -> Any:
        return _Interpreter(model, state).frame(sample)

    state, outputs = jax.vmap(frame, (0, axes), axis_size=rows)(state, samples)
    return state, tuple(_joined(y) if 0 in axes else y[0] for y in outputs)
