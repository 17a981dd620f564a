"""LSTM, GRU and RNN, each as a scan over its cell."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...tflite import limits
from .definition import Unsupported, define

State = tuple[Array, ...]
Activation = Callable[[Array], Array]

_ACTIVATIONS: dict[str, Activation] = {"relu": jax.nn.relu, "sigmoid": jax.nn.sigmoid, "tanh": jnp.tanh}
_OPERATORS_PER_GATE = 4


@dataclasses.dataclass(frozen=True)
class _Direction:
    """The parameters of one direction. Each array has its gates along axis 0."""

    index: int
    input_weights: Array
    state_weights: Array
    input_bias: Array
    state_bias: Array
    activations: Sequence[Activation]

    def gates(self, x: Array, hidden: Array, count: int) -> list[Array]:
        bias = self.input_bias + self.state_bias
        return jnp.split(x @ self.input_weights.T + bias + hidden @ self.state_weights.T, count, -1)


Cell = Callable[[_Direction, State, Array], State]


def _run(
    cell: Cell,
    x: Array,
    parameters: tuple[Array, Array, Array | None],
    lengths: Array | None,
    first: Sequence[Array | None],
    direction: str,
    activations: Sequence[str],
) -> tuple[Array, ...]:
    """The outputs of all steps, and then each part of the last state. `x` is [steps, batch, features]."""
    (input_weights, state_weights, bias), (steps, batch, _) = parameters, x.shape
    count, rows, units = state_weights.shape
    limits.require(
        count * steps * rows // units * _OPERATORS_PER_GATE, limits.OPERATORS, "the count of operators"
    )
    if unknown := [name for name in activations if name.lower() not in _ACTIVATIONS]:
        raise Unsupported(f"with the activation {unknown[0]}")
    functions = [_ACTIVATIONS[name.lower()] for name in activations]
    biases = jnp.zeros((count, 2 * rows)) if bias is None else bias
    results = []
    for index in range(count):
        own = functions[len(functions) // count * index :]
        input_bias, state_bias = jnp.split(biases[index], 2)
        weights = _Direction(index, input_weights[index], state_weights[index], input_bias, state_bias, own)
        state = tuple(jnp.zeros((batch, units), x.dtype) if part is None else part[index] for part in first)
        results.append(
            _scan(cell, weights, state, x, lengths, backwards=direction == "reverse" or index == 1)
        )
    outputs, *states = zip(*results, strict=True)
    return jnp.stack(outputs, 1), *map(jnp.stack, states)


def _scan(
    cell: Cell, weights: _Direction, state: State, x: Array, lengths: Array | None, backwards: bool
) -> tuple[Array, ...]:
    def step(state: State, given: tuple[Array, Array]) -> tuple[State, Array]:
        new = cell(weights, state, given[0])
        if lengths is None:
            return new, new[0]
        within = (given[1] < lengths)[:, None]
        kept = tuple(jnp.where(within, *pair) for pair in zip(new, state, strict=True))
        return kept, jnp.where(within, new[0], 0)

    last, outputs = lax.scan(step, state, (x, jnp.arange(len(x), dtype=jnp.int32)), reverse=backwards)
    return outputs, *last


def _require_steps_first(layout: int) -> None:
    if layout:
        raise Unsupported("with layout 1, which ONNX Runtime does not run")


@define("RNN")
def rnn(
    x: Array,
    input_weights: Array,
    state_weights: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    hidden: Array | None = None,
    *,
    activations: list[str] | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Array, ...]:
    def cell(weights: _Direction, state: State, x: Array) -> State:
        return (weights.activations[0](*weights.gates(x, state[0], 1)),)

    _require_steps_first(layout)
    names = activations or ["Tanh"] * len(input_weights)
    return _run(cell, x, (input_weights, state_weights, bias), lengths, [hidden], direction, names)


@define("GRU")
def gru(
    x: Array,
    input_weights: Array,
    state_weights: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    hidden: Array | None = None,
    *,
    activations: list[str] | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Array, ...]:
    def cell(weights: _Direction, state: State, x: Array) -> State:
        (gate, squash, *_), (old,) = weights.activations, state
        from_input = jnp.split(x @ weights.input_weights.T + weights.input_bias, 3, -1)
        matrices, biases = jnp.split(weights.state_weights, 3), jnp.split(weights.state_bias, 3)
        update, reset = (gate(from_input[at] + (old @ matrices[at].T + biases[at])) for at in range(2))
        if linear_before_reset:
            recalled = reset * (old @ matrices[2].T + biases[2])
        else:
            recalled = (reset * old) @ matrices[2].T + biases[2]
        return ((1 - update) * squash(from_input[2] + recalled) + update * old,)

    _require_steps_first(layout)
    names = activations or ["Sigmoid", "Tanh"] * len(input_weights)
    return _run(cell, x, (input_weights, state_weights, bias), lengths, [hidden], direction, names)


@define("LSTM")
def lstm(
    x: Array,
    input_weights: Array,
    state_weights: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    hidden: Array | None = None,
    memory: Array | None = None,
    peepholes: Array | None = None,
    *,
    activations: list[str] | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> tuple[Array, ...]:
    def cell(weights: _Direction, state: State, x: Array) -> State:
        (gate, squash, squash_output, *_), (old_hidden, old) = weights.activations, state
        admit, emit, keep, candidate = weights.gates(x, old_hidden, 4)
        peep = [0.0] * 3 if peepholes is None else jnp.split(peepholes[weights.index], 3)
        admitted = gate(admit + peep[0] * old)
        kept = 1 - admitted if input_forget else gate(keep + peep[2] * old)
        new = kept * old + admitted * squash(candidate)
        return gate(emit + peep[1] * new) * squash_output(new), new

    _require_steps_first(layout)
    names = activations or ["Sigmoid", "Tanh", "Tanh"] * len(input_weights)
    return _run(cell, x, (input_weights, state_weights, bias), lengths, [hidden, memory], direction, names)
