"""Mixed precision: the formats that lose the least within a budget.

Errors of different layers nearly add up, and so do their costs. So the search measures each by itself, and
orders the possible narrowings by error added for cost saved. Vela then says how far down that list a model
must go, and the result is calibrated, frozen and put to Vela again.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from qjax.core.promotion import standard_promotion
from qjax.errors import QjaxError
from qjax.graph import Graph, Node
from qjax.graph.builder import replaced
from qjax.net.formats import Formats, Patterns, weights_of
from qjax.net.net import Net
from qjax.net.plan.plan import Range
from qjax.net.prepare import ranges
from qjax.net.prepare.skeleton import with_rounded_weights
from qjax.targets import Target, check_graph
from qjax.typing import Params, PyTree

from ..calibration.calibrate import calibrate, model_constants
from ..calibration.layers import layers_of
from ..samples import Reservoir, checked_batches, chunks, require_net, without_padding
from .budget import Budget
from .sensitivity import Sensitivity, outputs_on, relative_error

if TYPE_CHECKING:
    from qjax.export import Estimate

Widths = tuple[int, ...]
"""The bits of each layer's weights."""
Wide = frozenset[str]
"""The layers with int16 activations."""

PROBED_CHUNKS = 4
WORTHWHILE = 0.9
"""int16 must cut the error to this share, since it costs the device more in every way."""
REFILLS = 3


@dataclasses.dataclass(frozen=True, repr=False)
class Precision:
    """What `search_precision` chose. `weights` and `activations` are arguments for `qjax.trace`.

    ```python
    net = qjax.trace(model, x, weights=best.weights, activations=best.activations)
    ```
    """

    net: Net
    params: Params
    """Calibrated for `net`."""
    weights: dict[str, str]
    activations: dict[str, str]
    estimate: "Estimate"
    """Vela's figures for `net.freeze(params)`."""
    error: float
    """The squared error of the integer outputs on the data, as a share of the float outputs' mean square."""

    def __repr__(self) -> str:
        cost = self.estimate
        head = (
            f"{cost.file_size:,} bytes of flash, {cost.sram:,} bytes of SRAM and {cost.cycles:,} cycles on "
            f"{cost.target}; relative squared error {self.error:.3g}"
        )
        return f"{head}\nweights={self.weights}\nactivations={self.activations}"


def search_precision(
    net: Net,
    batches: Iterable[PyTree],
    *,
    flash: int | str | None = None,
    sram: int | str | None = None,
    cycles: int | None = None,
    weights: Sequence[str] = ("int2", "int3", "int4", "int6", "int8"),
    activations: Sequence[str] = ("int8", "int16"),
    params: Params | None = None,
) -> Precision:
    """Choose each layer's weight width and activation type, for the least error within a budget.

    ```python
    best = training.search_precision(net, batches, flash=60_000)
    graph = best.net.freeze(best.params)
    ```

    Args:
        net: Its own formats play no part.
        batches: Unlabelled inputs, as for `calibrate`.
        flash: The most bytes for the compiled file. It may be a size such as "256K", and by default is the
            target's budget.
        sram: The same for SRAM.
        cycles: The most cycles for one inference, by Vela's estimate.
        weights: The widths to choose from.
        activations: The types to choose from. An integer graph keeps its own.
        params: Search with these instead of `net.params`.
    """
    require_net(net, "search_precision")
    budget = Budget.parse(net.target, flash=flash, sram=sram, cycles=cycles)
    widths = _offered("weights", weights, [f"int{bits}" for bits in range(2, 9)])
    types = _offered("activations", activations, ["int8", "int16"])
    model = net.model_params(net.params if params is None else params)
    with standard_promotion():
        return _Search(net, model, batches, budget, widths, [8] if net.calibrated else types).best()


def _offered(argument: str, given: Sequence[str], known: list[str]) -> list[int]:
    """The bits of each format, widest first."""
    names = [given] if isinstance(given, str) else list(given)
    if not names or any(name not in known for name in names):
        raise QjaxError(f"`{argument}` is {given!r}, and must list some of {', '.join(known)}")
    return sorted({int(name.removeprefix("int")) for name in names}, reverse=True)


class _Search:
    def __init__(
        self,
        net: Net,
        model: PyTree,
        batches: Iterable[PyTree],
        budget: Budget,
        widths: list[int],
        types: list[int],
    ) -> None:
        self._given, self._model, self._budget, self._widths, self._types = net, model, budget, widths, types
        by_weights = collections.defaultdict(list)
        for node in net.source.graph.nodes:
            if slot := weights_of(node):
                by_weights[node.inputs[slot[0]]].append(node.name)
        self._layers = list(by_weights.values())
        self._layer_of = {name: index for index, names in enumerate(self._layers) for name in names}
        self._names = Patterns("", "", {node.name: node.name for node in net.source.graph.nodes})
        self._net = functools.cache(self._requantized)
        self._estimate = functools.cache(self._estimated)
        self._base = self._net(self._uniform(8), frozenset())
        reservoir = Reservoir(net)
        collections.deque(reservoir.watching(chunks(net, checked_batches(net, batches))), maxlen=0)
        self._sample = reservoir.chunks
        self._batches = [without_padding(net, *chunk) for chunk in self._sample]
        self._constants = model_constants(self._base, model)

    def best(self) -> Precision:
        plainest = frozenset(self._names.patterns if self._types == [16] else ())
        narrowest = self._uniform(self._widths[-1])
        if not self._fits(narrowest, plainest):
            return self._required([narrowest], plainest)  # It says by how much the budget is missed.
        self._probe = Sensitivity(self._base, self._constants, self._sample[:PROBED_CHUNKS])
        self._errors = self._weight_errors()
        path = self._path(plainest)
        plain = self._fitting(path, plainest)
        found = self._required(plain, plainest)
        if len(self._types) > 1 and (wider := self._with_int16(path, self._error_of(plain[0]))):
            other = self._confirmed(*wider)
            return other if isinstance(other, Precision) and other.error < WORTHWHILE * found.error else found
        return found

    def _uniform(self, bits: int) -> Widths:
        return (bits,) * len(self._layers)

    def _choice(self, widths: Widths, wide: Wide) -> tuple[dict[str, str], dict[str, str]]:
        weights = {name: f"int{widths[index]}" for name, index in self._layer_of.items()}
        if len(wide) in (0, len(self._names.patterns)):
            return weights, {"*": "int16" if wide else "int8"}
        # A pattern also matches the paths below it, so such layers are spelled out.
        named = (name for name in self._names.patterns if wide.intersection(self._names.matching([name])))
        return weights, {"*": "int8"} | {name: "int16" if name in wide else "int8" for name in named}

    def _requantized(self, widths: Widths, wide: Wide) -> Net:
        return self._given.in_formats(Formats.parse(*self._choice(widths, wide)))

    def _name_of(self, node: Node) -> str | None:
        """The model's layer that a node of a rewritten graph comes from."""
        return node.name if node.name in self._names.patterns else self._names.chosen([node.name])

    def _estimated(self, widths: Widths, wide: Wide) -> "Estimate":
        """Vela's figures without calibrating. They depend on the weights' integers, and hardly on scales."""
        net = self._net(widths, wide)
        known, filled = {t.name: values for t, values in self._constants.items()}, {}
        skeleton = {tensor.name: tensor for tensor in net.skeleton.tensors}
        for tensor, weights in net.plan.weights.items():
            values = known.get(tensor.name, net.plan.sources[tensor].data)
            placeholder, scale = skeleton[tensor.name], ranges.least_error_scale(weights, values)
            data = with_rounded_weights(tensor, weights, values, scale).data
            filled[placeholder] = dataclasses.replace(placeholder, data=data)
        return _vela(net.skeleton.with_tensors(filled), net.target, verify=False)

    def _weight_errors(self) -> list[dict[int, float]]:
        errors = [dict.fromkeys(self._widths, 0.0) for _ in self._layers]
        plan = self._base.plan
        for tensor, layer in {layer.weights: layer for layer in layers_of(plan).values()}.items():
            if (index := self._layer_of.get(self._name_of(layer.node) or "")) is None:
                continue
            for bits in self._widths:
                top = 2 ** (bits - 1) - 1
                weights = dataclasses.replace(plan.weights[tensor], levels=(-top, top), zero_point=0)
                errors[index][bits] += self._probe.of_weights(tensor, weights)
        return errors

    def _error_of(self, widths: Widths) -> float:
        return sum(errors[bits] for errors, bits in zip(self._errors, widths, strict=True))

    def _costs(self, wide: Wide) -> list[dict[int, float]]:
        """Each layer's share of the limits that the widest weights exceed, at each width."""
        tight = self._budget.exceeded(self._estimate(self._uniform(self._widths[0]), wide))
        costs = [dict.fromkeys(self._widths, 0.0) for _ in self._layers]
        for bits in self._widths if tight else ():
            nodes = self._net(self._uniform(bits), wide).skeleton.nodes
            for layer in self._estimate(self._uniform(bits), wide).layers:
                if (index := self._layer_of.get(self._name_of(nodes[layer.index]) or "")) is not None:
                    # Weights take SRAM as far as they are buffered there, so their size stands for both.
                    figures = {name: layer.cycles if name == "cycles" else layer.flash for name in tight}
                    costs[index][bits] += sum(figures[name] / self._budget.limits[name] for name in tight)
        return costs

    def _path(self, wide: Wide) -> list[Widths]:
        """From the widest weights to the narrowest, always by the least error for the cost that is saved."""
        costs, path = self._costs(wide), [self._uniform(self._widths[0])]

        def price(index: int, now: int, bits: int) -> float:
            added = max(self._errors[index][bits] - self._errors[index][now], 0)
            return added / max(costs[index][now] - costs[index][bits], 1e-12)

        while moves := [(i, old, new) for i, old in enumerate(path[-1]) for new in self._widths if new < old]:
            index, _, bits = min(moves, key=lambda move: price(*move))
            path.append(replaced(path[-1], index, bits))
        return path

    def _fits(self, widths: Widths, wide: Wide) -> bool:
        return not self._budget.exceeded(self._estimate(widths, wide))

    def _fitting(self, path: list[Widths], wide: Wide) -> list[Widths]:
        """The widths that seem to fit, the best first. The end of the path is known to."""
        low, high = 0, 0 if self._fits(path[0], wide) else len(path) - 1
        while low + 1 < high:
            middle = (low + high) // 2
            low, high = (low, middle) if self._fits(path[middle], wide) else (middle, high)
        # The last narrowing may have saved more than was needed, so some of those before it are undone.
        found = path[high:]
        for before, after in itertools.islice(reversed(list(itertools.pairwise(path[:high]))), REFILLS):
            index = int(np.flatnonzero(np.subtract(before, after))[0])
            wider = replaced(found[0], index, before[index])
            if self._error_of(wider) < self._error_of(found[0]) and self._fits(wider, wide):
                found.insert(0, wider)
        return found

    def _with_int16(self, path: list[Widths], weight_error: float) -> tuple[list[Widths], Wide] | None:
        """The use of int16 that promises the most, if any is worth its cost."""
        entries = jax.device_get(self._calibrated(self._base)["ranges"])
        errors = {r: self._probe.of_range(r, entries) for r in dict.fromkeys(self._base.plan.ranges.values())}
        goal, best = WORTHWHILE * (weight_error + sum(errors.values())), None
        off_npu = self._violations(self._base)
        for wide, left in self._int16_sets(errors):
            if weight_error + left >= goal or not self._stays_on_npu(path[0], wide, off_npu):
                continue
            if self._fits(path[0], wide) or self._fits(path[-1], wide):
                fitting = self._fitting(path, wide)
                if (error := self._error_of(fitting[0]) + left) < goal:
                    goal, best = WORTHWHILE * error, (fitting, wide)
        return best

    def _violations(self, net: Net) -> int:
        return len(check_graph(net.skeleton, self._given.target.replace(sram=None, flash=None)).violations)

    def _stays_on_npu(self, widths: Widths, wide: Wide, off_npu: int) -> bool:
        try:
            return self._violations(self._net(widths, wide)) <= off_npu
        except QjaxError:  # An operator has no int16 form.
            return False

    def _int16_sets(self, errors: Mapping[Range, float]) -> Iterator[tuple[Wide, float]]:
        """The layers around the 1, 2, 4... worst ranges, each with the error of the ranges that are left."""
        graph, worst = self._base.plan.graph, sorted(errors, key=errors.__getitem__, reverse=True)
        for count in (2**power for power in range((len(worst) - 1).bit_length())):
            members = [member for range_ in worst[:count] for member in range_.tensors]
            nodes = [node for m in members for node in (graph.producers.get(m), *graph.consumers[m]) if node]
            yield frozenset(filter(None, map(self._name_of, nodes))), sum(errors[r] for r in worst[count:])
        yield frozenset(self._names.patterns), 0.0

    def _calibrated(self, net: Net) -> Params:
        return calibrate(net, self._batches, params={"model": self._model})

    def _confirmed(self, candidates: list[Widths], wide: Wide) -> "Precision | Estimate":
        """The first candidate whose calibrated integers fit, or else the last one's estimate.

        Each failure doubles the stride.
        """
        for position in sorted({min(2**n - 1, len(candidates) - 1) for n in range(len(candidates) + 1)}):
            net = self._net(candidates[position], wide)
            params = self._calibrated(net)
            estimate = _vela(net.freeze(params), net.target)
            if not self._budget.exceeded(estimate):
                choice = self._choice(candidates[position], wide)
                return Precision(net, params, *choice, estimate, self._measured_error(net, params))
        return estimate

    def _required(self, candidates: list[Widths], wide: Wide) -> Precision:
        found = self._confirmed(candidates, wide)
        if isinstance(found, Precision):
            return found
        raise QjaxError(
            f"the budget cannot be met: with int{self._widths[-1]} weights and int{self._types[-1]} "
            f"activations throughout, Vela estimates {self._budget.describe(found)}. "
            "Raise the budget, or make the model smaller"
        )

    def _measured_error(self, net: Net, params: Params) -> float:
        def outputs(function: Callable[..., PyTree]) -> list[np.ndarray]:
            arguments = net.source.in_tree.unflatten
            return outputs_on(net, self._sample[:PROBED_CHUNKS], lambda x: function(params, *arguments(x)))

        return relative_error(outputs(net.apply), outputs(self._base.apply_float))


def _vela(graph: Graph, target: Target, verify: bool = True) -> "Estimate":
    from qjax.export import estimate  # Calibration and training need neither Vela nor LiteRT.

    return estimate(graph, target, verify=verify)
