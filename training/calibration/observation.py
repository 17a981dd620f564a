"""Runs the float model over calibration data, and chooses each activation's range from what it sees."""

import collections
import itertools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence

import jax
import numpy as np

from qjax.core.operator import Family
from qjax.errors import QjaxError
from qjax.frontend.checks.values import compiled
from qjax.graph import Tensor
from qjax.graph.loops.schedule import Schedule
from qjax.net import forward
from qjax.net.net import Net
from qjax.net.plan.loops import schedule_of
from qjax.net.plan.plan import Plan, Range
from qjax.net.plan.units import boundary_names
from qjax.net.prepare import ranges
from qjax.net.prepare.ranges import Entries, Entry
from qjax.net.prepare.repeats import distinct
from qjax.typing import Array

from ..samples import Inputs, size_of, unpadded
from .histogram import Histogram, Span, choose_span

FEW_LEVELS = 8
ROOM = 2 / 255
"""Two steps of an 8-bit range."""

STRAYING = 1.5
"""Each standardised channel fills its range, so any reading beyond those of calibration would be clipped."""

FEW_CHUNKS = 8
"""Up to so many, optimising the float model takes XLA longer than it saves."""

Observer = Callable[[Sequence[Array], Inputs], Sequence[Array]]
_OBSERVERS = weakref.WeakKeyDictionary[Plan, dict[Hashable, Observer]]()


def judged_tensors(net: Net) -> list[Tensor]:
    """The outputs, or the scores behind them: probabilities saturate, and a class number hides how near it was."""
    graph, judged = net.plan.graph, []
    for output in graph.outputs[: net.source.out_tree.num_leaves]:
        tensor = scores = output
        while (node := graph.producers.get(tensor)) and node.inputs[0].data is None:
            operator, tensor = node.operator, node.inputs[0]
            if operator.gives_probabilities or operator.family is Family.SEARCH:
                scores = tensor
            elif operator.family not in (Family.CONVERSION, Family.RESHAPE, Family.CAST):
                break
        judged.append(scores)
    return judged


def _schedule(net: Net) -> Schedule:
    learned = [t for range_ in net.plan.observed_ranges for t in range_.tensors if t.data is None]
    limited = [node.output for node in net.plan.limits]
    return schedule_of(net.plan, list(dict.fromkeys([*learned, *limited, *judged_tensors(net)])))


def _observer(
    net: Net, positions: Sequence[int], optimised: bool, constants: Sequence[Array], chunk: Inputs
) -> Observer:
    """The float model, for arguments like the last two. `positions` finds `plan.sources` among the constants."""
    known, key = _OBSERVERS.setdefault(net.plan, {}), (*positions, optimised, *map(jax.typeof, chunk))
    if key not in known:
        schedule = _schedule(net)
        alive = weakref.proxy(net.plan)  # The cache must not keep its own key alive.

        def observe(constants: Sequence[Array], inputs: Inputs) -> Sequence[Array]:
            by_tensor = {tensor: constants[i] for tensor, i in zip(alive.sources, positions, strict=True)}
            return forward.observe_float(alive, by_tensor, inputs, schedule)

        known[key] = jax.jit(observe) if optimised else compiled(jax.jit(observe).lower(constants, chunk))
    return known[key]


def _copies_in(plan: Plan, range_: Range) -> list[Tensor]:
    """All but one of a range's tensors, if they only hold its values in other orders. They need no histogram."""

    def is_copy(tensor: Tensor) -> bool:
        node = plan.graph.producers.get(tensor)
        reorders = node is not None and node.operator.family in (Family.RESHAPE, Family.REARRANGE)
        return (
            node is not None
            and reorders
            and node.inputs[0] in range_.tensors
            and node.inputs[0].size == tensor.size
        )

    copies = list(filter(is_copy, range_.tensors))
    return copies if len(copies) == len(range_.tensors) - 1 else []


class Observations:
    """What each range of a net had to hold."""

    def __init__(
        self, net: Net, constants: Mapping[Tensor, Array], stream: Iterable[tuple[Inputs, int]]
    ) -> None:
        self._net = net
        self._plan = plan = net.plan
        self.warnings: list[str] = []
        """What `entries` found amiss."""
        self._histograms = {range_: Histogram() for range_ in plan.observed_ranges}
        self._copies = {tensor for range_ in self._histograms for tensor in _copies_in(plan, range_)}
        self._spans: dict[Tensor, Span] = {}
        self._inner_spans: dict[Tensor, Span] = {}
        """What every sample spans: the highest of their minima, and the lowest of their maxima."""
        self.samples = 0
        for tensor, values in forward.float_constants(plan, constants).items():
            if tensor in plan.ranges:
                known = np.asarray(values)
                self._widen(tensor, known[np.isfinite(known)])
        arrays, positions = distinct([constants[tensor] for tensor in plan.sources])
        self._on_device = jax.device_put(arrays)
        # All chunks go through one program, so that their order cannot change a value's last bit.
        stream = iter(stream)
        first = list(itertools.islice(stream, FEW_CHUNKS + 1))
        optimised = len(first) > FEW_CHUNKS
        self._observe = _observer(net, positions.tolist(), optimised, self._on_device, first[0][0])
        for inputs, count in itertools.chain(first, stream):
            results = self._results(inputs, count)
            self._require_limits(results)
            for tensor in filter(results.__contains__, plan.graph.tensors):
                if plan.ranges.get(tensor) in self._histograms:
                    self._add(tensor, results[tensor], count)
            self.samples += count

    def _require_limits(self, results: Mapping[Tensor, np.ndarray]) -> None:
        for node, limit in self._plan.limits.items():
            if (size := np.abs(results[node.output]).max(initial=0)) > limit.largest:
                raise QjaxError(f"{node.place}: {limit.cause.format(f'{size:,.0f}')}\n  fix: {limit.fix}")

    def _results(self, inputs: Inputs, count: int) -> dict[Tensor, np.ndarray]:
        results: dict[Tensor, np.ndarray] = {}
        stacks = self._observe(self._on_device, inputs)
        for group, stack in zip(_schedule(self._net).wanted_in_groups, stacks, strict=True):
            by_tensor = unpadded(stack, count, size_of(self._net, inputs)).swapaxes(0, 1)
            results.update(zip(group, by_tensor, strict=True))
        return results

    def values(self, names: Collection[str], sample: Iterable[tuple[Inputs, int]]) -> dict[str, np.ndarray]:
        """The float values of those named tensors that have a learned range or are judged, a row for each sample."""
        parts = collections.defaultdict(list)
        for chunk in sample:
            for tensor, values in self._results(*chunk).items():
                if tensor.name in names:
                    parts[tensor.name].append(values.reshape(-1, *tensor.shape[1:]).copy())
        return {name: np.concatenate(pieces) for name, pieces in parts.items()}

    def _add(self, tensor: Tensor, values: np.ndarray, samples: int) -> None:
        if not np.isfinite(values).all():
            if np.isnan(values).any():
                node = self._plan.graph.producers[tensor]
                raise QjaxError(
                    f"{node.place}: the float model gives NaN here on the calibration data; "
                    "prepare the data as it was in training, and check the weights"
                )
            values = values[np.isfinite(values)]  # Masks and padding saturate.
        elif values.size and values.size % samples == 0:
            rows, (low, high) = values.reshape(samples, -1), self._inner_spans.get(tensor, (-np.inf, np.inf))
            self._inner_spans[tensor] = max(low, rows.min(axis=1).max()), min(high, rows.max(axis=1).min())
        self._widen(tensor, values)
        if tensor not in self._copies:
            self._histograms[self._plan.ranges[tensor]].add(values)

    def _widen(self, tensor: Tensor, values: np.ndarray) -> None:
        low, high = self._spans.get(tensor, (np.inf, -np.inf))
        if values.size:
            self._spans[tensor] = min(low, float(values.min())), max(high, float(values.max()))

    @property
    def silent(self) -> list[Range]:
        """The ranges that held nothing but zeros."""
        return [
            range_
            for range_ in self._plan.observed_ranges
            if not any(any(self._spans.get(tensor, ())) for tensor in range_.tensors)
        ]

    def entries(self, method: str) -> dict[str, Entry]:
        """The activations' part of `params["ranges"]`."""
        entries: dict[str, Entry] = {}
        for range_ in self._plan.observed_ranges:
            self._forget_poles(range_, entries)
            low, high = self._with_room(range_, *self._span(range_, method))
            entries[range_.name] = ranges.entry_covering(range_, low, high)
            self._note_crushed_branches(range_, float(entries[range_.name]["scale"]))
        return entries

    def _forget_poles(self, range_: Range, entries: Entries) -> None:
        """What comes of an input that rounds to zero saturates on the device, so it must not set the range.

        A token of padding in a LayerNorm would otherwise give 1,000, where all others give about 1.
        """
        node = self._plan.graph.producers.get(range_.tensors[0])
        if node is None or node.operator.pole is None:
            return
        source = self._plan.ranges.get(node.inputs[0])
        if source is not None and (source.fixed or source.name in entries):
            step = float(ranges.activation_grid(source, entries)[0])
            self._histograms[range_].keep_within(*node.operator.pole(step / 2))

    def _span(self, range_: Range, method: str) -> Span:
        graph = self._plan.graph
        if self._holds_readings(range_):
            low, high = self._histograms[range_].span
            return low * STRAYING, high * STRAYING
        # The largest scores are the ones that count, so they are never clipped; nor is a constant.
        readers = [node.operator for tensor in range_.tensors for node in graph.consumers[tensor]]
        is_softmax = any(reader.gives_probabilities and not reader.is_elementwise for reader in readers)
        scores = is_softmax or any(tensor in graph.outputs for tensor in range_.tensors)
        spans = [choose_span(self._histograms[range_], "minmax" if scores else method, range_.dtype)]
        spans += [self._spans[m] for m in range_.tensors if m.data is not None and m in self._spans]
        return min(low for low, _ in spans), max(high for _, high in spans)

    def _holds_readings(self, range_: Range) -> bool:
        """Whether it is at a boundary that takes units off or puts them on."""
        graph, names = self._plan.graph, boundary_names(self._plan.formats)
        is_port = range_.dtype == np.int16 and not {*graph.inputs, *graph.outputs}.isdisjoint(range_.tensors)
        return bool(names) and (is_port or any(t.name.startswith(names) for t in range_.tensors))

    def _with_room(self, range_: Range, low: float, high: float) -> Span:
        """Moves an end on which values pile up, since an integer at the end counts as clipped and stops learning.

        A layer with zero weights gives its bias for every sample, and a branch of zeros adds to a ReLU's zeros.
        """
        first = range_.tensors[0]
        if first not in self._plan.graph.producers or first not in self._inner_spans:
            return low, high
        (lowest, highest), (inner_low, inner_high) = self._spans[first], self._inner_spans[first]
        room, several = ROOM * (high - low), self.samples > 1
        if range_.signed and lowest < low + room and (lowest == 0 or (several and inner_low == lowest)):
            low -= room
        if (
            high < range_.ceiling
            and highest > high - room
            and (highest == 0 or (several and inner_high == highest))
        ):
            high += room
        return low, high

    def _note_crushed_branches(self, range_: Range, scale: float) -> None:
        graph = self._plan.graph
        for node in (graph.producers.get(tensor) for tensor in range_.tensors):
            if node is None or node.operator.family is not Family.JOIN or len(node.inputs) < 2:
                continue
            spans = {t: self._spans[t] for t in node.inputs if t.data is None and t in self._spans}
            widths = {tensor: high - low for tensor, (low, high) in spans.items() if high > low}
            branch = min(widths, key=widths.__getitem__, default=None)
            if branch is not None and (width := widths[branch]) < scale * (FEW_LEVELS - 1):
                (low, high), (lowest, highest) = self._spans[branch], self._spans[node.output]
                self.warnings.append(
                    f"{node.place}: branch {node.inputs.index(branch)} ({self._origin(branch)}) spans "
                    f"{low:.3g} to {high:.3g}, and keeps about {int(width / scale) + 1} level(s) of the "
                    f"range {lowest:.3g} to {highest:.3g} that the branches share. Return them as two outputs, "
                    "or bring them to like sizes before joining them"
                )

    def _origin(self, tensor: Tensor) -> str:
        """The layer that computed a tensor's values, before they were moved or requantized."""
        node = self._plan.graph.producers.get(tensor)
        if node is None:
            return f"input {tensor.name}"
        if node.operator.family in (Family.CONVERSION, Family.RESHAPE) and node.inputs[0].data is None:
            return self._origin(node.inputs[0])
        return node.place
