"""The two readers of a jaxpr in training mode."""

import dataclasses
import math
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax.extend import core

from ...core.jaxprs import CALLS
from ...errors import QjaxError
from ..gradients.own_rules import is_own_rule
from ..gradients.tape import TapeReader
from ..jaxpr.evaluation import ELEMENTWISE
from ..jaxpr.moves import reshape, unexpanded
from ..jaxpr.primitives import translate
from ..jaxpr.reading import Position, Reader, Visit
from ..jaxpr.terms import LAYOUTS, Term, ordered, type_of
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
    """Reads what inference computes: it leaves out the steps that drop values or add noise to them."""

    def __init__(self, expands_nets: bool) -> None:
        super().__init__(expands_nets)
        self.left_out: dict[Position, bool] = {}
        """For each step of noise, whether it belongs to a dropout."""
        self._unscaled: dict[Term, float] = {}
        """Terms that were multiplied by a mask and not yet divided by its share of ones, with that share."""

    def _equation(self, visit: Visit) -> list[Term]:
        x = self._without_noise(visit.name, visit.args)
        if x is None or x.shape != type_of(visit.equation.outvars[0]).shape:
            return super()._equation(visit)
        self.left_out[visit.position] = _is_dropout(visit.name, visit.args)
        return [x]

    def _without_noise(self, primitive: str, args: Sequence[Term]) -> Term | None:
        """What stands for an equation's result in inference, if the equation is part of some noise."""
        if primitive not in ("select_n", "mul", "div", "add") or sum(arg.live for arg in args) != 1:
            return None
        x = next(arg for arg in args if arg.live)
        noise = next((arg for arg in args if arg.random), None)
        if noise is None:
            if x in self._unscaled and _makes_up_for(self._unscaled[x], primitive, args):
                del self._unscaled[x]
                return x
            return None
        draws = (term for term in ordered([noise], lambda term: term.random) if term.op == "lt")
        keep = next((term.args[1].number for term in draws), None)
        if keep is None or not _is_plain_mask(noise):
            return x
        scaled = x.args[0] if x.op == "reshape" else x
        if _makes_up_for(keep, scaled.op, scaled.args):
            return reshape(next(arg for arg in scaled.args if arg.live), x.shape)
        self._unscaled[x] = keep
        return x


def _is_dropout(primitive: str, args: Sequence[Term]) -> bool:
    """Whether a step of noise only zeroes values, or scales up the rest."""
    return primitive != "add" and all(
        _is_plain_mask(arg) if arg.random else arg.live or arg.number == 0 or primitive != "select_n"
        for arg in args
    )


def _is_plain_mask(term: Term) -> bool:
    return _is_plain_mask(term.args[0]) if term.op in (*LAYOUTS, "convert") else term.op == "lt"


def _makes_up_for(keep: float, op: str, args: Sequence[Term]) -> bool:
    """It divides by `keep`, as nearly as a 16-bit float can."""
    numbers = [arg.number for arg in args if arg.number is not None]
    if op not in ("div", "mul") or len(numbers) != 1 or not keep:
        return False
    return math.isclose(numbers[0], keep if op == "div" else 1 / keep, rel_tol=0.01)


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
        elif visit.live and is_own_rule(visit.equation, self.expands_nets):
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
        axes, mask = tuple(mark.feature_axes), masks[0] if masks else None
        return self._started(Norm(x, mean, variance, axes, momentum if live else None, mark.axis_names, mask))

    def _with_unmarked_norm(self, visit: Visit) -> list[Term]:
        """The operands. A BatchNorm of another library starts where the data first meets one of its statistics."""
        args = visit.args
        for constant in (arg for arg in visit.args if arg.leaves):
            for pair, momentum in self._momenta.items():
                if constant.leaves.isdisjoint(pair) or not self._unread.isdisjoint(pair):
                    continue
                (x,) = (arg for arg in args if arg.live)
                mean, variance = (self._leaves[index] for index in pair)
                compact = unexpanded(constant)
                if visit.name not in ELEMENTWISE or compact.size != mean.size:
                    raise QjaxError(
                        f"{visit.source}  {self._model.layer_names[pair[0]]} is not applied to the data channel by "
                        "channel, so it cannot be live\n  fix: name it as 'frozen' in `batch_norms`"
                    )
                features = tuple(axis for axis, size in enumerate(compact.shape) if size > 1)
                marked = self._started(Norm(x, mean, variance, features, momentum))
                args = [marked if arg is x else arg for arg in args]
        return args

    def _started(self, norm: Norm) -> Term:
        """Notes a call of BatchNorm, and gives its input a term of its own."""
        x = norm.x
        marked = Term("reshape", (x,), {"shape": x.shape}, x.shape, x.dtype, live=True)
        norm = dataclasses.replace(norm, x=marked)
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
