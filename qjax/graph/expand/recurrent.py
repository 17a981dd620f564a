"""Writes TensorFlow Lite's fused recurrent layers with float inputs as plain operators, step by step."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from ...core.operator import ACTIVATIONS
from ...errors import QjaxError
from ...ops import lstm
from .. import limits
from ..blame import blaming
from ..builder import Builder, swapped
from ..control import G
from ..ir import Node, Tensor
from ..names import Names

_Operands = Mapping[int, Tensor]
"""Those that are present, by their position in a layer of one direction."""
_Sources = Sequence[tuple[Tensor, _Operands]]
"""The inputs of a layer, each with the weights that multiply it."""


def _cell_of(node: Node) -> str:
    """LSTM, RNN or SVDF, for each kind of layer that is made of them."""
    return node.op.removeprefix("UNIDIRECTIONAL_SEQUENCE_").removeprefix("BIDIRECTIONAL_SEQUENCE_")


def is_layer(node: Node) -> bool:
    """Whether `unrolled` writes it out. An LSTM's `kernel_type` is an early form with joined weights."""
    has_floats = bool(node.inputs and node.inputs[0] and node.inputs[0].dtype == np.float32 and node.outputs)
    is_builtin = "custom_options" not in node.attrs
    return _cell_of(node) in _CELLS and has_floats and is_builtin and not node.attrs.get("kernel_type")


def _time_axis(node: Node) -> int | None:
    if _cell_of(node) == node.op:
        return None
    if len(node.inputs[0].shape) != 3:
        raise QjaxError(f"the input has shape {node.inputs[0].shape}, and must have three axes")
    return 0 if node.attrs.get("time_major") else 1


def _steps(node: Node) -> int:
    axis = _time_axis(node)
    return 1 if axis is None else node.inputs[0].shape[axis]


def result_shapes(node: Node) -> list[tuple[int, ...]]:
    """The shapes of a layer's results for its input, whose length may differ from the stated results'."""
    x, axis = node.inputs[0], _time_axis(node)
    rows, features = x.shape[0 if axis is None else 1 - axis], x.shape[-1]
    weights = node.inputs[lstm.FORGET.weights if _cell_of(node) == "LSTM" else 1]
    states = [tensor.shape for tensor in node.inputs if tensor and tensor.variable]
    if features != weights.shape[-1] or any(len(shape) > 1 and shape[0] != rows for shape in states):
        raise QjaxError(
            f"its weights {weights.shape} and its state {states} do not fit an input of {x.shape}"
        )
    return [(*x.shape[:-1], tensor.shape[-1]) for tensor in node.outputs]


def streaming_variables(nodes: Sequence[Node]) -> set[Tensor]:
    """The states that a call moves on by one step only, and that so have a use only if they are kept."""
    steps: collections.Counter[Tensor] = collections.Counter()
    for node in filter(is_layer, nodes):
        with blaming(node):
            steps.update({tensor: _steps(node) for tensor in node.inputs if tensor and tensor.variable})
    return {tensor for tensor, count in steps.items() if count == 1}


def unrolled(graph: G, kept: Collection[Tensor], number: int = 0) -> G:
    """One graph of a model, with plain operators in the place of its recurrent layers.

    Args:
        graph: The model or a subgraph.
        kept: The states that last from call to call, and become resource variables. Others start at zero.
        number: The graph's place in the model, which keeps its variables apart from those of others.
    """
    states = {t for node in graph.nodes if is_layer(node) for t in node.inputs if t and t.variable}
    unroller = _Unroller(graph.arithmetic)
    b, handles, results = unroller.b, dict[Tensor, Tensor](), dict[Tensor, Tensor]()
    for index, tensor in enumerate(t for t in graph.variables if t in states and t in kept):
        b.layer, attrs = tensor.name, {"container": f"{number}/{index}", "shared_name": tensor.name}
        handle = Tensor(b.name("handle"), (), np.int32, file_type="RESOURCE")
        handles[tensor] = b.add("VAR_HANDLE", (), [handle], attrs).output
        first = Tensor(tensor.name, tensor.shape, np.float32)
        unroller.state[tensor] = b.add("READ_VARIABLE", [handle], [first]).output
    for node in graph.nodes:
        if is_layer(node):
            with blaming(node):
                results.update(zip(node.outputs, unroller.layer(swapped(node, results)), strict=False))
        else:
            read = {t: unroller.whole_state(t) for t in node.inputs if t in states}
            b.nodes.append(swapped(node, collections.ChainMap(read, results)))
    outputs = [unroller.whole_state(t) if t in states else results.get(t, t) for t in graph.outputs]
    for tensor, handle in handles.items():
        b.add("ASSIGN_VARIABLE", [handle, unroller.whole_state(tensor)], (), name=f"{tensor.name}/write")
    return graph.replace(nodes=b.nodes, outputs=outputs)


class _Unroller:
    """None stands for a tensor of zeros, such as a first state. Nothing is computed from it."""

    node: Node

    def __init__(self, arithmetic: str) -> None:
        self.arithmetic, self.b = arithmetic, Builder(names=Names())
        self.state: dict[Tensor, Tensor] = {}
        """The present value of each variable that is not zero."""

    def whole_state(self, variable: Tensor) -> Tensor:
        if variable not in self.state:
            return Tensor.constant(variable.name, np.zeros(variable.shape, np.float32))
        return self.b.reshape(self.state[variable], variable.shape)

    def layer(self, node: Node) -> list[Tensor]:
        self.node, self.b.layer = node, node.name
        if not 0 < _steps(node) <= limits.LOOP_STEPS:
            raise QjaxError(
                f"it has {_steps(node):,} steps, and qjax's limit for unrolling is {limits.LOOP_STEPS:,}\n"
                "  fix: load the model with `input_shapes` for a shorter sequence, or for one step, which streams"
            )
        shapes, present = result_shapes(node), {i: t for i, t in enumerate(node.inputs) if t is not None}
        if node.op.startswith("BIDIRECTIONAL"):
            results = self._both_directions(present)
        else:
            results = [self._direction([(present[0], present)], backwards=False)]
        self.b.layer = node.name
        if len(results) != len(shapes):
            raise QjaxError(f"it has {len(shapes)} result(s), and must have {len(results)}")
        return [self.b.reshape(result, shape) for result, shape in zip(results, shapes, strict=True)]

    def _both_directions(self, present: Mapping[int, Tensor]) -> list[Tensor]:
        layout = _BIDIRECTIONAL[_cell_of(self.node)]
        second_input, results = present.get(layout.second_input), []
        for backwards in (False, True):
            own, further = (
                {
                    1 + i: present[position]
                    for i, position in enumerate(positions[backwards])
                    if position in present
                }
                for positions in (layout.operands, layout.second_weights)
            )
            # Without weights of its own, a second input is what the backward layer reads.
            x = second_input if backwards and second_input and not further else present[0]
            if x is second_input and _cell_of(self.node) == "RNN" and _time_axis(self.node) == 1:
                raise QjaxError(
                    "LiteRT ignores its second input when the batch comes first: convert it time-major"
                )
            sources = [(x, own), (second_input, further)] if second_input and further else [(x, own)]
            results.append(self._direction(sources, backwards))
        return [self.b.concat(results, 2)] if self.node.attrs.get("merge_outputs") else results

    def _direction(self, sources: _Sources, backwards: bool) -> Tensor:
        b, axis, steps = self.b, _time_axis(self.node), range(_steps(self.node))
        b.layer = name = f"{self.node.name}/backward" if backwards else self.node.name
        step, results = _CELLS[_cell_of(self.node)](self, sources), {}
        for time in reversed(steps) if backwards else steps:
            limits.require(len(b.nodes), limits.OPERATORS, "the operators of the unrolled model")
            b.layer = f"{name}/step_{time}"
            y = step(time)
            results[time] = y if axis is None else b.reshape(y, (*y.shape[:axis], 1, *y.shape[axis:]))
        b.layer = name
        return b.concat([results[time] for time in steps], axis or 0)

    def _dense(self, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        asymmetric = weights.scale is not None and self.node.attrs.get("asymmetric_quantize_inputs", False)
        rows = self.b.reshape(x, (x.size // weights.shape[1], weights.shape[1]))
        return self.b.op(
            "FULLY_CONNECTED",
            [rows, weights, bias],
            (rows.shape[0], weights.shape[0]),
            asymmetric_quantize_inputs=asymmetric,
        )

    def _from_inputs(self, sources: _Sources, weights: int, bias: Tensor | None) -> list[Tensor]:
        """What the inputs add at each step. One layer computes it for all steps."""
        (x, own), *further = sources
        total, axis = self._dense(x, own[weights], bias), _time_axis(self.node)
        for other, operands in further:
            total = self.b.binary("ADD", total, self._dense(other, operands[weights]))
        if axis is None or x.shape[axis] == 1:
            return [total]
        shapes = [(x.shape[1 - axis], total.shape[1])] * x.shape[axis]
        return self.b.several(
            "UNPACK", [self.b.reshape(total, (*x.shape[:2], total.shape[1]))], shapes, axis=axis
        )

    def _held(self, variable: Tensor, rows: int) -> Tensor | None:
        if not variable.variable:
            raise QjaxError(f"its state {variable.name} must be a variable tensor")
        value = self.state.get(variable)
        return None if value is None else self.b.reshape(value, (rows, variable.size // rows))

    def _plus_product(self, total: Tensor, x: Tensor | None, weights: Tensor | None) -> Tensor:
        """Weights with one axis are the diagonal of a matrix."""
        if x is None or weights is None:
            return total
        product = self._times(x, weights) if len(weights.shape) == 1 else self._dense(x, weights)
        return self.b.binary("ADD", total, product)

    def _times(self, x: Tensor, weights: Tensor) -> Tensor:
        if weights.scale is not None:
            weights = self.b.op("DEQUANTIZE", [weights], weights.shape, like=x)
        return self.b.binary("MUL", x, weights)

    def _activated(self, x: Tensor, name: str) -> Tensor:
        if name != "TANH" and name not in ACTIVATIONS:
            raise QjaxError(f"the activation is {name}, and must be TANH or one of {', '.join(ACTIVATIONS)}")
        return x if name == "NONE" else self.b.op(name, [x], x.shape)

    def _clipped(self, x: Tensor, limit: float) -> Tensor:
        """By scaling round a fused clamp: MINIMUM and MAXIMUM would stretch the range of `x` to the limit."""
        if limit <= 0:
            return x
        return self.b.binary("MUL", self.b.binary("MUL", x, 1 / limit, activation="RELU_N1_TO_1"), limit)

    def _normalized(self, x: Tensor) -> Tensor:
        b = self.b
        mean = functools.partial(b.op, "MEAN", shape=(x.shape[0], 1), keep_dims=True)
        centred = b.binary("SUB", x, mean([x, b.integers([1])]))
        variance = b.binary("ADD", mean([b.binary("MUL", centred, centred), b.integers([1])]), 1e-8)
        return b.binary("MUL", centred, b.op("RSQRT", [variance], variance.shape))

    def lstm(self, sources: _Sources) -> Callable[[int], Tensor]:
        b, attrs, present = self.b, self.node.attrs, sources[0][1]
        gates = [gate for gate in lstm.GATES if gate.weights in present]
        biases = {gate: None if gate.norm in present else present[gate.bias] for gate in gates}
        inputs = {gate: self._from_inputs(sources, gate.weights, biases[gate]) for gate in gates}
        # TFLM runs only the plain cell in float, and squashes its result with tanh whatever the activation.
        in_tflm = (
            self.node.operator.state and lstm.is_plain(present) and present[lstm.FORGET.weights].scale is None
        )
        last = "TANH" if in_tflm and self.arithmetic == "tflm" else attrs["activation"]

        def step(time: int) -> Tensor:
            rows = inputs[lstm.FORGET][time].shape[0]
            hidden, cell = (self._held(present[position], rows) for position in (lstm.HIDDEN, lstm.CELL))

            def total(gate: lstm.Gate, cell: Tensor | None) -> Tensor:
                z = self._plus_product(inputs[gate][time], hidden, present[gate.recurrent])
                z = self._plus_product(z, cell, present.get(gate.peephole) if gate.peephole else None)
                if gate.norm in present:
                    z = b.binary(
                        "ADD", self._times(self._normalized(z), present[gate.norm]), present[gate.bias]
                    )
                return z

            def opened(gate: lstm.Gate, cell: Tensor | None) -> Tensor:
                z = total(gate, cell)
                return b.op("LOGISTIC", [z], z.shape)

            forget = opened(lstm.FORGET, cell)
            is_coupled = lstm.INPUT not in gates
            admit = (
                b.binary("SUB", b.number(1, forget), forget, like=forget)
                if is_coupled
                else opened(lstm.INPUT, cell)
            )
            new = b.binary("MUL", admit, self._activated(total(lstm.CANDIDATE, cell), attrs["activation"]))
            cell = new if cell is None else b.binary("ADD", b.binary("MUL", forget, cell), new)
            cell = self._clipped(cell, attrs.get("cell_clip", 0))
            result = b.binary("MUL", opened(lstm.OUTPUT, cell), self._activated(cell, last))
            if lstm.PROJECTION in present:
                result = self._dense(result, present[lstm.PROJECTION], present.get(lstm.PROJECTION_BIAS))
                result = self._clipped(result, attrs.get("proj_clip", 0))
            self.state[present[lstm.HIDDEN]], self.state[present[lstm.CELL]] = result, cell
            return result

        return step

    def rnn(self, sources: _Sources) -> Callable[[int], Tensor]:
        present = sources[0][1]
        recurrent, variable, inputs = present[2], present[4], self._from_inputs(sources, 1, present[3])

        def step(time: int) -> Tensor:
            total = self._plus_product(inputs[time], self._held(variable, inputs[time].shape[0]), recurrent)
            self.state[variable] = self._activated(total, self.node.attrs["activation"])
            return self.state[variable]

        return step

    def svdf(self, sources: _Sources) -> Callable[[int], Tensor]:
        b, attrs, present = self.b, self.node.attrs, sources[0][1]
        time_weights, variable, inputs = present[2], present[4], self._from_inputs(sources, 1, None)
        (rows, filters), memory = inputs[0].shape, time_weights.shape[1]

        def step(time: int) -> Tensor:
            history = b.reshape(inputs[time], (rows, filters, 1))
            if memory > 1:
                earlier = b.reshape(self.whole_state(variable), (rows, filters, memory))
                history = b.concat([b.slice(earlier, {2: (1, memory - 1)}), history], 2)
            self.state[variable], units = history, filters // attrs["rank"]
            products = b.reshape(self._times(history, time_weights), (rows, units, attrs["rank"] * memory))
            total = b.op("SUM", [products, b.integers([2])], (rows, units))
            total = b.binary("ADD", total, present[3]) if 3 in present else total
            return self._activated(total, attrs["activation"])

        return step


_CELLS = {"LSTM": _Unroller.lstm, "RNN": _Unroller.rnn, "SVDF": _Unroller.svdf}


@dataclasses.dataclass(frozen=True)
class _Layout:
    """Where a bidirectional layer has the operands of its forward and its backward half, from the weights on."""

    operands: tuple[Sequence[int], Sequence[int]]
    second_input: int
    second_weights: tuple[Sequence[int], Sequence[int]]


_BIDIRECTIONAL = {
    "LSTM": _Layout(([*range(1, 18), 35, 36], [*range(18, 35), 37, 38]), 39, (range(40, 44), range(44, 48))),
    "RNN": _Layout((range(1, 5), range(5, 9)), 9, ([10], [11])),
}
