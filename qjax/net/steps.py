"""Cuts a plan into steps between the tensors that hold values of the model in training mode.

A tensor can hold several of those in turn: what a dropout takes and what it gives, or two calls that are
equal in inference. So a step names the values that it reads, and a node may be part of several steps.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Sequence

from ..errors import QjaxError
from ..frontend.gradients.paths import nodes_between
from ..frontend.jaxpr.terms import Term, live_terms, ordered
from ..frontend.training_mode.replay import Norm, Replay
from ..graph import Node, Tensor
from .plan.plan import Plan

INT8_MAGNITUDE = 127


def narrow_weights(plan: Plan, nodes: Iterable[Node]) -> list[Tensor]:
    """Those of fewer than 8 bits."""
    weights = (tensor for node in nodes for tensor in node.inputs if tensor in plan.weights)
    return [tensor for tensor in weights if plan.weights[tensor].max_magnitude < INT8_MAGNITUDE]


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    tensor: Tensor
    nodes: Sequence[Node] = ()
    """The plan's nodes that lead to `tensor`. An input and a dropout have none."""
    sources: dict[Tensor, "Step"] = dataclasses.field(default_factory=dict)
    """The step that gives each activation which the nodes read."""
    norms: Sequence[Norm] = ()
    """The calls of BatchNorm that are folded into the nodes' constants."""
    term: Term | None = None
    """The value of the model that it gives. A conversion of an output has none."""
    replayed: bool = False
    """The term is computed in float instead, since noise lies on the way, which no node can add."""
    replays_gradient: bool = False
    """The nodes give the values, and the term the gradient, since a gradient rule lies on the way."""

    @property
    def values(self) -> "Step":
        """The earliest step with the same values. A rule alone changes none."""
        return self.sources[self.tensor].values if self.replays_gradient and not self.nodes else self


class Steps:
    """What `train_apply` does, in order."""

    def __init__(self, plan: Plan, replay: Replay, ruled: Collection[Tensor]) -> None:
        """`ruled` are the tensors whose gradient is not that of their nodes in inference either."""
        self._plan, self._replay, self._ruled = plan, replay, ruled
        by_name = {tensor.name: tensor for tensor in plan.graph.tensors}
        terms = live_terms([*(term for norm in replay.norms for term in norm.operands), *replay.outputs])
        # A value that the model computes and never uses gets no step, even if some tensor equals it.
        names = {term: replay.views[term].tensor.name for term in terms if term in replay.views}
        self._tensors = {term: by_name[name] for term, name in names.items() if name in by_name}
        self._held = {*self._tensors.values(), *plan.graph.inputs}
        self._positions = {node: position for position, node in enumerate(plan.graph.nodes)}
        self.refusal = replay.refusal
        """Why the gradient rules cannot be kept, if they cannot."""
        self._equal: dict[tuple[object, ...], Step] = {}
        self._updated = {index for norm in replay.norms if norm.momentum is not None for index in norm.leaves}
        inputs = itertools.zip_longest(plan.graph.inputs, replay.inputs)
        self.inputs = [Step(tensor, term=term) for tensor, term in inputs]
        self.of = {step.term: step for step in self.inputs if step.term}
        """For each term that has a tensor, the step whose result holds it."""
        self._first = {step.tensor: step for step in self.inputs}
        self.order: list[Norm | Step] = [*self.inputs]
        """The steps, with each call of BatchNorm before those that use it."""
        norms = {norm.x: norm for norm in replay.norms}
        for term in terms:
            if term in norms:
                self.order.append(norms[term])
            elif term in self._tensors and term not in self.of:
                self.of[term] = self._step(self._tensors[term], term)
        self.results = [self._result(*pair) for pair in itertools.zip_longest(plan.results, replay.outputs)]

    @property
    def replays(self) -> bool:
        """Whether some layer is computed from the model's own parameters, beside or in place of its nodes."""
        steps = (step for step in self.order if isinstance(step, Step))
        return any(step.nodes and (step.norms or step.replayed) for step in steps)

    def _result(self, tensor: Tensor, output: Term | None) -> Step:
        nodes, operands = self._nodes_to(tensor) if tensor not in self._held else ([], [tensor])
        region, sources = self._between([output] if output else [], operands)
        if output and (self._norms_in(region) or any(term in self._replay.noise for term in region)):
            raise QjaxError(
                f"{output.source}  the output {tensor.name} ends in dropout or BatchNorm that `train_apply` "
                "cannot place\n  fix: return the layer's result as it is, or train with `net.apply`"
            )
        if tensor in self._plan.graph.outputs and any(term in self._replay.rules for term in region):
            self.refusal = (
                f"`train_apply` cannot place the gradient rule that the output {tensor.name} ends in\n"
                "  fix: apply the rule before the output is broadcast, or train with `net.apply`"
            )
        step = Step(tensor, nodes, {operand: next(iter(sources[operand])) for operand in operands})
        self.order.append(step)
        return step

    def _step(self, tensor: Tensor, term: Term) -> Step:
        region, sources = self._between(term.args, [tensor], look_further=False)
        nodes: list[Node] = []
        if tensor not in sources:
            nodes, operands = self._nodes_to(tensor)
            region, sources = self._between(term.args, operands)
        region.append(term)
        norms = self._norms_in(region)
        chosen = {operand: next(iter(steps)) for operand, steps in sources.items()}
        values = [{step.values for step in steps} for steps in sources.values()]
        noisy = any(t in self._replay.noise for t in region) or any(len(steps) > 1 for steps in values)
        ruled = (
            any(t in self._replay.rules for t in region)
            or any(len(steps) > 1 for steps in sources.values())
            or (bool(nodes) and tensor in self._ruled)
        )
        if not (nodes or noisy or ruled):
            return chosen[tensor]
        # Constants can hold the statistics of only one call of each BatchNorm.
        repeated = any(a.leaves & b.leaves for a, b in itertools.combinations(norms, 2))
        if noisy or repeated:
            self._require_wide_weights(nodes)
            step = Step(tensor, nodes, chosen, norms, term, replayed=True)
        elif ruled:
            step = Step(tensor, nodes, chosen, norms, term, replays_gradient=True)
        else:
            key = tensor, *chosen.values(), *norms
            if key in self._equal:
                return self._equal[key]
            step = self._equal[key] = Step(tensor, nodes, chosen, norms, term)
        self._first.setdefault(tensor, step)
        self.order.append(step)
        return step

    def _norms_in(self, region: Sequence[Term]) -> list[Norm]:
        """A BatchNorm that is frozen in all its calls is an ordinary constant."""
        read = dict.fromkeys(norm for term in region for norm in self._replay.norms_read.get(term, ()))
        return [norm for norm in read if norm.leaves & self._updated]

    def _nodes_to(self, tensor: Tensor) -> tuple[list[Node], list[Tensor]]:
        """The nodes since the last tensors that hold a term, and those tensors."""
        nodes, operands = nodes_between(self._plan.graph, self._held, tensor)
        return sorted(nodes, key=self._positions.__getitem__), operands

    def _between(
        self, roots: Iterable[Term], wanted: Collection[Tensor], look_further: bool = True
    ) -> tuple[list[Term], dict[Tensor, dict[Step, None]]]:
        """The terms from `roots` back to those that the `wanted` tensors hold, and the steps of the latter."""
        region: dict[Term, None] = {}
        sources: dict[Tensor, dict[Step, None]] = {}
        roots = list(roots)

        def is_new(term: Term) -> bool:
            return term.live and term not in self.of and term not in region

        while roots:
            passed = ordered(roots, is_new)
            region |= dict.fromkeys(passed)
            reached = (*roots, *(arg for term in passed for arg in term.args))
            others = []
            for term in dict.fromkeys(term for term in reached if term in self.of and term not in region):
                if self.of[term].tensor in wanted:
                    sources.setdefault(self.of[term].tensor, {})[self.of[term]] = None
                else:
                    others.append(term)
            if not look_further or len(sources) == len(wanted):
                return list(region), sources
            # The graph skips a value that the model passes through, as a fused softmax skips its maximum.
            region |= dict.fromkeys(others)
            roots = [arg for term in others for arg in term.args]
        if look_further:
            sources |= {tensor: {self._first[tensor]: None} for tensor in wanted if tensor not in sources}
        return list(region), sources

    def _require_wide_weights(self, nodes: Sequence[Node]) -> None:
        """A replayed layer does not round its weights, which is no small matter if they are narrow."""
        for node in nodes:
            if narrow_weights(self._plan, [node]):
                raise QjaxError(
                    f"{node.place}: a dropout lies between this layer and a step that is folded into it, so "
                    "`train_apply` cannot round its weights\n"
                    "  fix: move the dropout behind the BatchNorm and the activation, or give the layer int8 weights"
                )
