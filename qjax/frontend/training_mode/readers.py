"""The two readers of a jaxpr in training mode."""

import dataclasses
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax.extend import core

from ...errors import QjaxError
from ..gradients.own_rules import is_own_rule
from ..gradients.tape import TapeReader
from ..jaxpr.dropout import Noise, is_dropout
from ..jaxpr.evaluation import ELEMENTWISE
from ..jaxpr.primitives import translate
from ..jaxpr.reading import CALLS, Position, Reader, Visit
from ..jaxpr.terms import Term, ordered, type_of
from ..models.model import Model
from ..models.switches import ANY_KEY, Mark
from ..patterns.statistics import leaf_behind
from .replay import Behaviour, Norm

Callers = tuple[int, ...]
"""The `id` of an equation, after those of the calls round it. Unlike a `Position`, it counts no turns of a loop."""


def _walk(
    equations: Sequence[core.JaxprEqn], callers: Callers = ()
) -> Iterator[tuple[Callers, core.JaxprEqn]]:
    for equation in equations:
        path = (*callers, id(equation))
        yield path, equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _walk(inner.eqns, path)


def _inside(equation: core.JaxprEqn) -> list[core.JaxprEqn]:
    return [inner for _, inner in _walk([equation])][1:]


def draws_in(closed: core.ClosedJaxpr) -> dict[Callers, tuple[int, ...]]:
    """The shape of each draw of random bits."""
    equations = _walk(closed.jaxpr.eqns)
    return {path: type_of(e.outvars[0]).shape for path, e in equations if e.primitive.name == "random_bits"}


class WithoutNoise(Reader):
    """Reads what inference computes."""

    def __init__(self) -> None:
        super().__init__()
        self.left_out: dict[Position, bool] = {}
        """For each step of noise, whether it belongs to a dropout."""
        self._noise = Noise()

    def _equation(self, visit: Visit) -> list[Term]:
        x = self._noise.without(visit.name, visit.args)
        if x is None or x.shape != type_of(visit.equation.outvars[0]).shape:
            return super()._equation(visit)
        self.left_out[visit.position] = is_dropout(visit.name, visit.args)
        return [x]


class AsWritten(TapeReader):
    """Reads the tape of training mode, on which random draws are live too."""

    def __init__(
        self,
        plain: WithoutNoise,
        model: Model,
        leaves: Sequence[Term],
        stated: Mapping[int, Behaviour],
        pairs: Collection[tuple[int, int]],
        shared_draws: Collection[Callers],
    ) -> None:
        super().__init__(plain)
        self._plain, self._model, self._stated, self._shared_draws = plain, model, stated, shared_draws
        self._leaves = {leaf["index"]: leaf for leaf in leaves}
        self._momenta = {
            pair: momentum for pair in pairs if isinstance(momentum := stated.get(pair[0]), float)
        }
        self.refusal: str | None = None
        """Why the model's gradient rules cannot be kept, if they cannot."""
        self.noise: set[Term] = set()
        self._dropped: set[Term] = set()
        """The noise that only zeroes values and scales the others up."""
        self.norms: list[Norm] = []
        self.norms_read: dict[Term, list[Norm]] = {}
        self._latest: dict[int, Norm] = {}
        """The last call of the BatchNorm that each statistic belongs to."""
        self._unread: set[int] = set()
        """The statistics that those calls have yet to use."""
        self._marked: list[Term] = []

    def _equation(self, visit: Visit) -> list[Term]:
        if mark := Mark.on(visit.equation):
            return [self._at_mark(mark, visit.args[0], visit.source)]
        if visit.name == "random_bits":
            return [self._draw(visit)]
        results = super()._equation(visit)
        if visit.position in self._plain.left_out:
            self.noise.add(results[0])
            if self._plain.left_out[visit.position]:
                self._dropped.add(results[0])
        elif visit.live and is_own_rule(visit.equation):
            if self._is_opened(visit.equation):
                self.refusal = (
                    f"{visit.source}  `train_apply` cannot keep a gradient rule that has dropout or BatchNorm "
                    "inside it\n  fix: move that step out of the function with the rule, or train with `net.apply`"
                )
            else:
                self.rules.update(results)
        elif _is_relu(visit.equation):
            return [self._before_dropout(results[0])]
        return results

    def _is_opened(self, equation: core.JaxprEqn) -> bool:
        """A function with a custom gradient is opened too if it hides a draw or a BatchNorm."""
        return super()._is_opened(equation) or any(
            inner.primitive.name == "random_bits" or Mark.on(inner) for inner in _inside(equation)
        )

    def _whole(self, visit: Visit) -> list[Term]:
        visit = dataclasses.replace(visit, args=self._with_unmarked_norm(visit))
        results = None
        if visit.name == "conv_general_dilated" and max(visit.equation.params["lhs_dilation"]) == 1:
            # qjax's own float convolutions are many times as fast as XLA's on a CPU, if depthwise.
            results = translate(visit.equation, visit.args)
        results = results or super()._whole(visit)
        read = {index for arg in visit.args for index in arg.leaves if index in self._latest}
        self._unread -= read
        if read:
            norms = list(dict.fromkeys(self._latest[index] for index in sorted(read)))
            self.norms_read.update(dict.fromkeys(results, norms))
        return results

    def _draw(self, visit: Visit) -> Term:
        """Draws from equal keys stay equal."""
        data = np.asarray(jax.random.key_data(visit.args[0].value))
        seed = zlib.crc32(repr(visit.position).encode() if data.flat[-1] == ANY_KEY else data.tobytes())
        callers = tuple(map(id, (*visit.callers, visit.equation)))
        params = {"seed": np.uint32(seed), "shared": callers in self._shared_draws}
        bits = type_of(visit.equation.outvars[0])
        return Term("draw", (), params, bits.shape, bits.dtype, live=True)

    def _at_mark(self, mark: Mark, x: Term, source: str) -> Term:
        self._marked.append(x)
        if len(self._marked) < (4 if mark.masked else 3):
            return x
        (mean, variance, *masks, _), self._marked = self._marked, []
        stated = next((self._stated[index] for index in mean.leaves if index in self._stated), None)
        # Statistics that the model closes over are constants, so their layer is frozen.
        live = mark.live and stated != "frozen" and bool(mean.leaves)
        stored = all(part.leaves and leaf_behind(part) is not None for part in (mean, variance))
        obstacles = {
            "its statistics are computed from the model's variables": not stored,
            "it is mapped by `vmap`": x.shape != tuple(mark.shape),
            "what it normalises does not depend on the input": not x.live,
        }
        for obstacle in (text for text, applies in obstacles.items() if applies):
            if not live:
                return x
            raise QjaxError(
                f"{source}  `train_apply` cannot measure the batch for this BatchNorm: {obstacle}\n"
                "  fix: freeze it with `qjax.trace(..., batch_norms={pattern: 'frozen'})`, or train with `net.apply`"
            )
        momentum = stated if isinstance(stated, float) else mark.momentum
        mask = masks[0] if masks else None
        return self._norm(
            x, mean, variance, mark.feature_axes, momentum if live else None, mark.axis_names, mask
        )

    def _with_unmarked_norm(self, visit: Visit) -> list[Term]:
        """The operands. A BatchNorm of another library starts where the data first meets one of its statistics."""
        args = visit.args
        for constant in (arg for arg in visit.args if arg.leaves):
            for pair, momentum in self._momenta.items():
                if constant.leaves.isdisjoint(pair) or not self._unread.isdisjoint(pair):
                    continue
                (x,) = (arg for arg in args if arg.live)
                mean, variance = (self._leaves[index] for index in pair)
                compact = constant.args[0] if constant.op == "expand" else constant
                if visit.name not in ELEMENTWISE or compact.size != mean.size:
                    raise QjaxError(
                        f"{visit.source}  {self._model.layer_names[pair[0]]} is not applied to the data channel by "
                        "channel, so it cannot be live\n  fix: name it as 'frozen' in `batch_norms`"
                    )
                features = [axis for axis, size in enumerate(compact.shape) if size > 1]
                marked = self._norm(x, mean, variance, features, momentum)
                args = [marked if arg is x else arg for arg in args]
        return args

    def _norm(
        self,
        x: Term,
        mean: Term,
        variance: Term,
        features: Sequence[int],
        momentum: float | None,
        axis_names: Sequence[str] = (),
        mask: Term | None = None,
    ) -> Term:
        marked = Term("reshape", (x,), {"shape": x.shape}, x.shape, x.dtype, live=True)
        norm = Norm(marked, mean, variance, tuple(features), momentum, axis_names, mask)
        self.norms.append(norm)
        self._latest.update(dict.fromkeys(norm.leaves, norm))
        self._unread.update(norm.leaves)
        return marked

    def _before_dropout(self, relu: Term) -> Term:
        """ReLU commutes with dropout. Taken first, it stays part of the layer before, as on the device."""
        dropped = next((arg for arg in relu.args if arg in self.noise), None)
        if dropped is None:
            return relu

        def is_within(term: Term) -> bool:
            return term.live and (term in self.noise or self.twins.get(term) is not self.twins[dropped])

        steps = ordered([dropped], is_within)
        operands = {arg for term in steps for arg in term.args if arg.live and not is_within(arg)}
        if not self.rules.isdisjoint(steps):
            return relu
        if len(operands) != 1 or not self._dropped.issuperset(self.noise.intersection(steps)):
            return relu
        x, twin = operands.pop(), self.twins[relu]
        copies = {x: _copied(relu, {dropped: x})}
        self.twins[copies[x]] = twin
        for term in steps:
            copies[term] = _copied(term, copies)
            if term in self.noise:
                self.noise.add(copies[term])
                self.twins[copies[term]] = twin
        return copies[dropped]


def _copied(term: Term, replacements: Mapping[Term, Term]) -> Term:
    args = tuple(replacements.get(arg, arg) for arg in term.args)
    return Term(term.op, args, term.params, term.shape, term.dtype, live=True, source=term.source)


def _is_relu(equation: core.JaxprEqn) -> bool:
    """It is a maximum with zero, or a custom gradient round nothing else."""
    steps = [e for e in _inside(equation) or [equation] if e.primitive.name not in CALLS]
    if equation.primitive.name in CALLS or len(steps) != 1 or steps[0].primitive.name != "max":
        return False
    return any(isinstance(atom, core.Literal) and not np.any(atom.val) for atom in steps[0].invars)
