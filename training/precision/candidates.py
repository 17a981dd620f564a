"""The formats that a search can choose from, with their expected errors and costs.

Errors of different layers nearly add up, and so do their costs. So each is found by itself, and the possible
narrowings of weights are put in order of error added for cost saved.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from qjax.graph import Graph, Node, Tensor
from qjax.graph.builder import replaced
from qjax.net.formats import Decision, Formats, weights_of
from qjax.net.masks import Masks, without_ranges
from qjax.net.net import Net
from qjax.net.plan.plan import Range, Weights
from qjax.net.prepare import ranges
from qjax.net.prepare.rounding import simulate_weights
from qjax.net.prepare.skeleton import with_rounded_weights
from qjax.targets import Target
from qjax.typing import Array, Params, PyTree

from ..analysis.attribution import Attribution
from ..analysis.clips import clips_from_chunks
from ..analysis.passes import float_constants
from ..calibration.calibrate import calibrate
from ..calibration.remedies.widening import float_graph, widened
from ..samples import Inputs, without_padding
from .budget import Budget
from .choices import Layers, stays_on_npu, with_patterns

if TYPE_CHECKING:
    from qjax.export import Estimate

Widths = tuple[int, ...]
"""The bits of each layer's weights."""
Wide = frozenset[str]
"""The layers with int16 activations, beyond those that calibration chose."""

REFILLS = 3


@dataclasses.dataclass(frozen=True)
class Problem:
    """The checked arguments of a search."""

    model: PyTree
    masks: Masks
    sample: Sequence[tuple[Inputs, int]]
    budget: Budget
    widths: list[int]
    types: list[int]
    """Like `widths`, the bits to choose from, widest first."""

    @property
    def params(self) -> Params:
        return without_ranges(self.model, self.masks)


class Candidates:
    """All that differ from `base` in the widths of weights, and in more layers with int16 activations."""

    def __init__(self, base: Net, problem: Problem, wide: Wide = frozenset()) -> None:
        """`base` has int8 weights, and calibration's decisions if any. The `wide` layers are int16 in all."""
        self.base, self.problem, self._layers = base, problem, Layers(base)
        self._index = {name: i for i, names in enumerate(self._layers.sharing_weights) for name in names}
        self.widest, self.narrowest = (self._uniform(problem.widths[end]) for end in (0, -1))
        self.plainest = self._layers.names if problem.types == [16] else wide
        self.batches = [without_padding(base, *chunk) for chunk in problem.sample]
        self.estimate = functools.cache(self._estimate)
        self._scale = functools.cache(self._least_error_scale)

    def with_decisions(self, decisions: Sequence[Decision]) -> "Candidates":
        """Those that start from what calibration decided. Where patterns can say the same, they do."""
        decided = self.base.in_formats(self.base.plan.formats.with_decisions(decisions))
        formats, nodes = decided.plan.formats, decided.source.graph.nodes
        wide = frozenset(node.name for node in nodes if formats.dtype_of(node) == np.int16)
        only_types = all(decision.kind == "activations" for decision in decisions)
        if only_types and _types(self.net(self.widest, wide)) == _types(decided):
            return Candidates(self.base, self.problem, wide)
        return Candidates(decided, self.problem)

    def _uniform(self, bits: int) -> Widths:
        return (bits,) * len(self._layers.sharing_weights)

    def arguments(self, widths: Widths, wide: Wide) -> tuple[dict[str, str], dict[str, str]]:
        """`weights` and `activations` for `trace`."""
        formats = self.base.plan.formats
        weights = {name: f"int{widths[index]}" for name, index in self._index.items()}
        if formats.decisions:
            return weights, {"*": "int16"} if wide == self._layers.names else {}
        return weights, {"*": "int8"} | self._layers.int16_patterns(formats, wide)

    def _formats(self, widths: Widths, wide: Wide) -> Formats:
        formats = with_patterns(self.base.plan.formats, *self.arguments(widths, wide))
        if not formats.decisions or wide == self._layers.names:
            return formats
        # A pattern would override the decisions for the steps that calibration has put in a layer.
        nodes = [node for node in float_graph(self.base).nodes if self._layers.name_of(node) in wide]
        return formats.with_decisions([*formats.decisions, *widened(self.base, nodes)])

    def net(self, widths: Widths, wide: Wide) -> Net:
        return self.base.in_formats(self._formats(widths, wide))

    def calibrated(self, net: Net) -> Params:
        return calibrate(net, self.batches, params=self.problem.params, repair=False)

    def _estimate(self, widths: Widths, wide: Wide) -> "Estimate":
        """Vela's figures without calibrating. They depend on the weights' integers, and hardly on scales."""
        net, filled = self.net(widths, wide), {}
        constants = float_constants(net, {"model": self.problem.model, "ranges": {}})
        skeleton = {tensor.name: tensor for tensor in net.skeleton.tensors}
        for tensor, weights in net.plan.weights.items():
            values, placeholder = np.asarray(constants[tensor]), skeleton[tensor.name]
            data = with_rounded_weights(
                tensor, weights, values, ranges.least_error_scale(weights, values)
            ).data
            filled[placeholder] = dataclasses.replace(placeholder, data=data)
        return vela_estimate(net.skeleton.with_tensors(filled), net.target, runs=False)

    def fits(self, widths: Widths, wide: Wide) -> bool:
        budget = self.problem.budget
        return not (budget.limits and budget.exceeded(self.estimate(widths, wide)))

    @functools.cached_property
    def _attribution(self) -> Attribution:
        net = self.net(self._uniform(8), self.plainest)
        return Attribution(net, self.calibrated(net), clips_from_chunks(net, self.problem.sample))

    def _layer_of(self, node: Node) -> int | None:
        return self._index.get(self._layers.name_of(node) or "")

    @functools.cached_property
    def _weights(self) -> dict[Tensor, int]:
        """The layer of each of the model's own weights in the plan."""
        plan = self._attribution.plan
        found = {
            t: self._layer_of(plan.graph.consumers[t][0]) for t, one in plan.weights.items() if one.trained
        }
        return {tensor: index for tensor, index in found.items() if index is not None}

    def _least_error_scale(self, tensor: Tensor, bits: int) -> np.ndarray:
        return ranges.least_error_scale(
            self._with_bits(tensor, bits), np.asarray(self._attribution.constants[tensor])
        )

    def _with_bits(self, tensor: Tensor, bits: int) -> Weights:
        top = 2 ** (bits - 1) - 1
        weights = self._attribution.plan.weights[tensor]
        zero = 128 if tensor.dtype == np.uint8 else 0
        return dataclasses.replace(weights, levels=(zero - top, zero + top), zero_point=zero)

    @functools.cached_property
    def _errors(self) -> list[dict[int, float]]:
        """What each layer's weights cause at each width, rounded to the nearest level."""

        def rounded(tensor: Tensor) -> dict[int, Array]:
            values = np.asarray(self._attribution.constants[tensor])
            return {
                bits: simulate_weights(
                    tensor, self._with_bits(tensor, bits), values, self._scale(tensor, bits)
                )
                for bits in (self.problem.widths if tensor in self._weights else ())
            }

        errors = [dict.fromkeys(self.problem.widths, 0.0) for _ in self._layers.sharing_weights]
        for (tensor, bits), error in self._attribution.with_other_weights(rounded).items():
            errors[self._weights[tensor]][bits] += error
        return errors

    def error_of(self, widths: Widths) -> float:
        return sum(errors[bits] for errors, bits in zip(self._errors, widths, strict=True))

    def _costs(self, wide: Wide) -> list[dict[int, float]]:
        """Each layer's share of the limits that the widest weights exceed, at each width; or else its bits."""
        budget, widths = self.problem.budget, self.problem.widths
        costs = [dict.fromkeys(widths, 0.0) for _ in self._layers.sharing_weights]
        if self.fits(self.widest, wide):
            for (tensor, index), bits in itertools.product(self._weights.items(), widths):
                costs[index][bits] += tensor.size * bits
            return costs
        tight = budget.exceeded(self.estimate(self.widest, wide))
        for bits in widths:
            nodes = self.net(self._uniform(bits), wide).skeleton.nodes
            for layer in self.estimate(self._uniform(bits), wide).layers:
                if (found := self._layer_of(nodes[layer.index])) is not None:
                    # SRAM is tight here only if the weights live there, so their size stands for both.
                    figures = {name: layer.cycles if name == "cycles" else layer.flash for name in tight}
                    costs[found][bits] += sum(figures[name] / budget.limits[name] for name in tight)
        return costs

    def path(self, wide: Wide) -> list[Widths]:
        """From the widest weights to the narrowest, always by the least error for the cost that is saved."""
        if self.widest == self.narrowest:
            return [self.widest]
        costs, path, widths = self._costs(wide), [self.widest], self.problem.widths

        def price(index: int, now: int, bits: int) -> tuple[float, int]:
            added = max(self._errors[index][bits] - self._errors[index][now], 0)
            return added / max(costs[index][now] - costs[index][bits], 1e-12), -bits

        while moves := [(i, old, new) for i, old in enumerate(path[-1]) for new in widths if new < old]:
            index, _, bits = min(moves, key=lambda move: price(*move))
            path.append(replaced(path[-1], index, bits))
        return path

    def fitting(self, path: list[Widths], wide: Wide) -> list[Widths]:
        """The widths that seem to fit, the best first. The end of the path is taken to."""
        low, high = 0, 0 if self.fits(path[0], wide) else len(path) - 1
        while low + 1 < high:
            middle = (low + high) // 2
            low, high = (low, middle) if self.fits(path[middle], wide) else (middle, high)
        # The last narrowing may have saved more than was needed, so some of those before it are undone.
        found = path[high:]
        for before, after in itertools.islice(reversed(list(itertools.pairwise(path[:high]))), REFILLS):
            index = changed_layer(before, after)
            wider = replaced(found[0], index, before[index])
            if self.error_of(wider) < self.error_of(found[0]) and self.fits(wider, wide):
                found.insert(0, wider)
        return found

    @functools.cached_property
    def _activation_errors(self) -> dict[Range | Node, float]:
        """Of what int16 would mend, the largest first: ranges, and the constants of layers without weights."""
        errors = self._attribution.by_range().items()
        return {part: error for part, error in errors if not (isinstance(part, Node) and weights_of(part))}

    @property
    def activation_error(self) -> float:
        return sum(self._activation_errors.values())

    def int16_sets(self) -> Iterator[tuple[Wide, float]]:
        """The layers around the 1, 2, 4... worst ranges, and then all; each with the error that is left."""
        if len(self.problem.types) == 1:
            return
        errors, plan, left = self._activation_errors, self._attribution.plan, {}
        worst = [part for part in errors if isinstance(part, Node) or part.dtype != np.int16]
        for count in (2**power for power in range((len(worst) - 1).bit_length())):
            wide = self.plainest | (self._layers.around(plan, worst[:count]) & self._layers.widenable)
            left[wide] = sum(errors[part] for part in worst[count:])
        left[self._layers.names] = 0.0
        yield from (pair for pair in left.items() if pair[0] != self.plainest)

    def is_possible(self, wide: Wide) -> bool:
        """Whether these layers stay on the NPU in int16, and some weights then fit the budget."""
        if not stays_on_npu(self.base, self._formats(self.widest, wide)):
            return False
        return self.can_fit(wide)

    def can_fit(self, wide: Wide) -> bool:
        """Whether some weights fit the budget. Narrow ones are tried only for a limit that they can move."""
        if self.fits(self.widest, wide):
            return True
        is_hopeless = self.problem.budget.is_beyond_weights(self.estimate(self.widest, wide))
        return not is_hopeless and self.fits(self.narrowest, wide)


def _types(net: Net) -> list[tuple[str, np.dtype]]:
    return [(tensor.name, tensor.dtype) for tensor in net.plan.graph.tensors]


def changed_layer(before: Widths, after: Widths) -> int:
    return int(np.flatnonzero(np.subtract(before, after))[0])


def vela_estimate(graph: Graph, target: Target, runs: bool = True) -> "Estimate":
    from qjax.export.ethos_u import cost  # Calibration and training need neither Vela nor LiteRT.

    return cost.estimate(graph, target) if runs else cost.estimate_without_running(graph, target, {})
