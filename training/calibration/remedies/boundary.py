"""Finds inputs and outputs whose channels have their own units or offsets, and keeps those out of int8."""

import functools
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from qjax.core.operator import Family
from qjax.graph import Graph, Node, Tensor
from qjax.graph.batches import is_batched
from qjax.graph.interpret import float_step
from qjax.net.formats import FLOAT, Decision
from qjax.net.plan import units
from qjax.net.plan.trails import ends_of, is_padded, takes_units, trails_of
from qjax.net.plan.units import RESTORED, STANDARDISED, Units
from qjax.net.prepare.ranges import activation_grid
from qjax.targets.legalize import pixels
from qjax.targets.rules.applying import violations_of
from qjax.targets.runtimes.tflite import TFLM
from qjax.typing import Array

from ..attempt import Attempt, Chunks
from .remedy import Remedy

FEW_LEVELS = 48
"""That a channel's values span. A normal variable over 48 levels keeps about 28 dB."""
IGNORED_SHARE = 0.02
"""Among many channels, a few that hardly move are no sign of units."""
FEW_CHANNELS = 16
"""More are features or classes, in which a faint channel matters little, unless the model joins them from parts."""
MOST_CHANNELS = 1024
"""The recipe holds a shift and a scale for each, in one key."""
COARSER = 3.0
"""An output's own step is the cause of its error if it is this many times what its layer's input brings."""


def levels(values: np.ndarray, axis: int, bits: int) -> float:
    """How many levels of one range for all of `values` the narrowest channels along `axis` span."""
    low, high = _ends(values, axis)
    spans = (high - low)[high > low]
    if not spans.size:
        return np.inf
    lowest, highest = min(low.min(), 0), max(high.max(), 0)
    step = (highest - lowest) / 255 if bits == 8 else max(highest, -lowest) / 32767
    return float(np.quantile(spans, IGNORED_SHARE, method="lower") / step)


def channel_axis(values: np.ndarray) -> int:
    """The axis whose channels are the least alike. The last is taken unless another is far worse."""
    last = values.ndim - 1
    return min(range(1, values.ndim), key=lambda axis: levels(values, axis, 8) * (1 if axis == last else 2))


def _ends(values: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    rows = np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis]).astype(np.float64)
    rows = np.where(np.isfinite(rows), rows, 0)
    return rows.min(axis=0), rows.max(axis=0)


def _with_channels(values: np.ndarray) -> np.ndarray:
    return values[:, None] if values.ndim == 1 else values


def _units(values: np.ndarray, axis: int, shifted: bool = True) -> Units:
    """Those that take each channel to -1..1."""
    low, high = _ends(values, axis)
    shift = (low + high) / 2 * shifted
    scale = np.maximum(high - shift, shift - low)
    # A constant channel must not take up the range of the weights that read it.
    scale = np.where(scale > 0, scale, scale[scale > 0].min(initial=1.0))
    return Units.parse(str(Units(axis, tuple(shift), tuple(scale))))


def _is_plain(node: Node) -> bool:
    """Whether it shifts, scales or moves values, which every CPU does to the same bits."""
    operator = node.operator
    is_arithmetic = operator.is_elementwise and operator.combines is not None and operator.degree == 1
    moves = operator.keeps_scale and operator.family not in (Family.POOL, Family.RESIZE, Family.REDUCTION)
    is_real = all(tensor.dtype.kind == "f" for tensor in node.outputs)
    return (is_arithmetic or moves) and is_real and not violations_of(node, TFLM, scaled=False)[0]


def _activations(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.inputs if tensor is not None and tensor.data is None]


def _for_each_sample(node: Node, rows: np.ndarray) -> np.ndarray:
    """The float results of a node with one computed operand."""

    def step(x: jax.Array) -> Array:
        operands = [None if t is None else x if t.data is None else t.data for t in node.inputs]
        return float_step(node, operands)[0]

    results = jax.vmap(step)(jnp.asarray(rows, np.float32).reshape(-1, *_activations(node)[0].shape))
    return np.asarray(results).reshape(-1, *node.output.shape[1:])


class Port:
    """What one input or output needs: decisions on its units, and the nodes that must be wider than 8 bits."""

    def __init__(self, role: str, tensor: Tensor) -> None:
        self.role, self.tensor = role, tensor
        self.decisions: list[Decision] = []
        self.wide: list[str] = []
        self.needs_float = False
        self.is_joined = False
        self.is_open = True
        """False if the user pinned it or named the format of one of those nodes."""


class Boundary:
    """Looks at the values on either side of a plainly calibrated net."""

    def __init__(self, attempt: Attempt, sample: Chunks) -> None:
        self._attempt, self._sample, self._net = attempt, sample, attempt.net
        self._graph: Graph = attempt.net.source.graph
        self._known: dict[str, np.ndarray] = {}
        self._held: set[Tensor] = set()
        """Tensors that are wide, so far."""

    def ports(self, outputs: dict[str, np.ndarray]) -> list[Port]:
        """Those that int8 would crush. `outputs` has the values of the tensors that the net is judged by."""
        plan, graph = self._net.plan, self._graph
        self._known.update(outputs)
        for position, tensor in enumerate(graph.inputs):
            if is_batched(tensor) and tensor.dtype.kind == "f":
                self._known[tensor.name] = np.concatenate([x[position][:count] for x, count in self._sample])
        ports = []
        for tensor, typed in zip(
            graph.inputs[: self._net.source.in_tree.num_leaves], plan.graph.inputs, strict=False
        ):
            if typed in plan.ranges and tensor.name in self._known and self._is_crushed(tensor):
                ports.append(self._opened(Port("input", tensor), typed))
                self._follow(ports[-1], tensor)
        for tensor, typed in zip(
            graph.outputs[: self._net.source.out_tree.num_leaves], plan.graph.outputs, strict=False
        ):
            if typed in plan.ranges and tensor.name in outputs and self._is_crushed(tensor):
                ports.append(self._opened(Port("output", tensor), typed))
                self._trace_back(ports[-1], tensor)
        return [port for port in ports if port.wide]

    def _opened(self, port: Port, typed: Tensor) -> Port:
        graph, range_ = self._net.plan.graph, self._net.plan.ranges[typed]
        is_state = not set(range_.tensors).isdisjoint(graph.outputs if port.role == "input" else graph.inputs)
        port.is_open = range_.fixed is None and not is_state
        return port

    def _values(self, tensor: Tensor) -> np.ndarray | None:
        """None for a tensor that a rewrite took away, or whose range is fixed."""
        if tensor.name not in self._known:
            self._known |= self._near_the_boundary
        values = self._known.get(tensor.name)
        return None if values is None else _with_channels(values)

    @functools.cached_property
    def _near_the_boundary(self) -> dict[str, np.ndarray]:
        graph = self._net.source.graph
        near = set(graph.inputs)
        for node in graph.nodes:
            if not near.isdisjoint(node.inputs) and _is_plain(node):
                near.update(node.outputs)
        last = set(graph.outputs)
        for node in reversed(graph.nodes):
            if not last.isdisjoint(node.outputs) and _is_plain(node):
                last.update(_activations(node))
        values = self._attempt.seen.values({tensor.name for tensor in near | last}, self._sample)
        is_folded = any(rewrite.rule == pixels.RULE for rewrite in self._net.plan.graph.rewrites)
        return values | self._folded({**self._known, **values}) if is_folded else values

    def _folded(self, known: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The values of the model's own arithmetic on an input, where the plan has left that to the first layer."""
        planned, found = {tensor.name for tensor in self._net.plan.graph.tensors}, {}
        for node in self._net.source.graph.nodes:
            operands = _activations(node)
            is_known = len(operands) == 1 and operands[0].name in known
            if is_known and node.output.name not in planned and _is_plain(node):
                y = _for_each_sample(node, known[operands[0].name])
                known[node.output.name] = found[node.output.name] = y
        return found

    def _is_crushed(self, tensor: Tensor) -> bool:
        values = self._values(tensor)
        return values is not None and levels(values, channel_axis(values), 8) < FEW_LEVELS

    def _widen(self, port: Port, tensor: Tensor, nodes: Iterable[Node], names: Iterable[str]) -> None:
        values = self._values(tensor)
        assert values is not None
        port.needs_float |= levels(values, channel_axis(values), 16) < FEW_LEVELS
        port.is_open &= all(map(self._net.plan.formats.leaves_open, nodes))
        port.wide += names

    def _follow(self, port: Port, tensor: Tensor) -> None:
        """Takes a crushed tensor to the linear layers that read it, or through the model's own arithmetic."""
        self._held.add(tensor)
        if found := self._standardising(tensor):
            layers, chosen = found
            port.decisions.append(Decision(STANDARDISED, tensor.name, str(chosen)))
            self._widen(port, tensor, layers, units.added_names(STANDARDISED, tensor))
            self._graph = units.standardised(self._graph, tensor, chosen)
        for node in self._graph.consumers.get(tensor, ()):
            is_own = node.output.name in port.wide
            if not is_own and _is_plain(node) and self._stays_at_the_boundary(node):
                self._widen(port, tensor, [node], [node.output.name])
                self._held.update(node.outputs)
                for result in filter(self._is_crushed, node.outputs):
                    self._follow(port, result)

    def _stays_at_the_boundary(self, node: Node) -> bool:
        """It reads nothing that the NPU computed, or else the NPU reads nothing that it computes."""
        graph = self._graph

        def is_early(tensor: Tensor) -> bool:
            producer = graph.producers.get(tensor)
            return tensor in self._held or producer is None or (_is_plain(producer) and reads_early(producer))

        @functools.cache
        def reads_early(one: Node) -> bool:
            return all(map(is_early, _activations(one)))

        return reads_early(node) or self._is_late(node)

    def _is_late(self, node: Node) -> bool:
        later = set(node.outputs)
        for reader in self._graph.nodes:
            if not later.isdisjoint(reader.inputs):
                if not _is_plain(reader):
                    return False
                later.update(reader.outputs)
        return True

    def _standardising(self, tensor: Tensor) -> tuple[list[Node], Units] | None:
        values = self._values(tensor)
        assert values is not None
        axes = sorted(range(1, len(tensor.shape)), key=lambda axis: levels(values, axis, 8))
        ways = [(values, axis) for axis in axes if values.shape[axis] <= MOST_CHANNELS]
        for rows, axis in [*ways, (values.reshape(-1, 1), -1)]:
            place = axis % len(tensor.shape)
            if layers := ends_of(self._graph, trails_of(self._graph, tensor, place, rows.shape[axis])):
                shifted = not any(is_padded(layer) and trail.shifts for layer, trail in layers.items())
                found = _units(rows, axis, shifted)
                return list(layers), Units(place, found.shift, found.scale)
        return None

    def _trace_back(self, port: Port, tensor: Tensor) -> None:
        """Takes a crushed output back through the model's own arithmetic, to the linear layers that give it."""
        node, values = self._graph.producers.get(tensor), self._values(tensor)
        if node is None or values is None or node.output.name in port.wide:
            return
        if takes_units(node) and values.shape[-1] <= MOST_CHANNELS and self._is_the_cause(tensor):
            chosen = _units(values, values.ndim - 1)
            port.decisions.append(Decision(RESTORED, tensor.name, str(chosen)))
            self._widen(port, tensor, [node], units.added_names(RESTORED, tensor))
        elif _is_plain(node) and self._is_late(node):
            self._widen(port, tensor, [node], [node.output.name])
            port.is_joined |= node.operator.family is Family.JOIN
            for operand in filter(self._is_crushed, _activations(node)):
                self._trace_back(port, operand)

    def _is_the_cause(self, tensor: Tensor) -> bool:
        """Whether a layer's result loses far more by its own rounding than by that of its input."""
        plan, entries = self._net.plan, self._attempt.activations
        layer = next((node for node in plan.graph.nodes if node.output.name == tensor.name), None)
        if layer is None or not takes_units(layer) or layer.inputs[0] not in plan.ranges:
            return False
        assert layer.operator.weights is not None
        before, own = (activation_grid(plan.ranges[t], entries)[0] for t in (layer.inputs[0], layer.output))
        weights = np.moveaxis(self._attempt.constants[layer.inputs[1]], layer.operator.weights[1], 0)
        norms = np.linalg.norm(weights.reshape(len(weights), -1), axis=1)
        return bool(own > COARSER * before * np.quantile(norms[norms > 0], IGNORED_SHARE, method="lower"))


def remedies(ports: Iterable[Port]) -> Iterator[Remedy]:
    """Integers at each port where 16 bits should do, and then float32 at all."""
    ports = [port for port in ports if port.is_open]
    if ports:
        yield _remedy(ports, [FLOAT if port.needs_float else "int16" for port in ports])
    if not all(port.needs_float for port in ports):
        yield _remedy(ports, [FLOAT] * len(ports))


def _remedy(ports: list[Port], dtypes: list[str]) -> Remedy:
    decisions, parts = [], []
    # Where two ports share a node, the later decision holds, and that must be the float one.
    for port, dtype in sorted(zip(ports, dtypes, strict=True), key=lambda pair: pair[1] == FLOAT):
        decisions += [*port.decisions, *(Decision("activations", name, dtype) for name in port.wide)]
        where = "the CPU" if dtype == FLOAT else "the NPU"
        boundary = "a float boundary (float32)" if dtype == FLOAT else "int16"
        parts.append(
            f"{boundary} for the {port.role} {port.tensor.name!r}, with its shift and scale on {where}"
        )
    return Remedy("; ".join(parts), tuple(decisions))
