"""The two readers of a jaxpr in training mode. They know an equation by its place in the calls and loops."""

import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ...errors import QjaxError
from ..gradients.own_rules import is_own_rule
from ..jaxpr.dropout import Noise, is_dropout
from ..jaxpr.evaluation import ELEMENTWISE
from ..jaxpr.reading import CALLS, Equation, Reader
from ..jaxpr.terms import REAL, Term, held_as, ordered
from ..models.model import Model
from ..models.training_switches import ANY_KEY, Mark
from ..patterns.statistics import leaf_behind
from .replay import Norm

Place = tuple[int, ...]
Callers = tuple[int, ...]
"""The `id` of an equation, after those of the calls round it. Unlike a `Place`, it counts no turns of a loop."""


def _walk(equations: Sequence[Any], callers: Callers = ()) -> Iterator[tuple[Callers, Any]]:
    for equation in equations:
        path = (*callers, id(equation))
        yield path, equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _walk(inner.eqns, path)


def _inside(equation: Any) -> list[Any]:
    return [inner for _, inner in _walk([equation])][1:]


def draws_in(closed: Any) -> dict[Callers, tuple[int, ...]]:
    """The shape of each draw of random bits."""
    equations = _walk(closed.jaxpr.eqns)
    return {path: e.outvars[0].aval.shape for path, e in equations if e.primitive.name == "random_bits"}


class _Placing(Reader):
    def __init__(self) -> None:
        super().__init__()
        self._place = [0]
        self._callers: list[int] = []

    def _equation(self, parent: Any, equation: Any, args: list[Term], source: str) -> list[Term]:
        self._place[-1] += 1
        place = tuple(self._place)
        self._place.append(0)
        self._callers.append(id(equation))
        results = self._at(place, parent, equation, args, source)
        self._place.pop()
        self._callers.pop()
        return results

    def _at(self, place: Place, parent: Any, equation: Any, args: list[Term], source: str) -> list[Term]:
        return super()._equation(parent, equation, args, source)


class WithoutNoise(_Placing):
    """Reads what inference computes."""

    def __init__(self) -> None:
        super().__init__()
        self.results: dict[Place, list[Term]] = {}
        self.left_out: dict[Place, bool] = {}
        """For each step of noise, whether it belongs to a dropout."""
        self._noise = Noise()

    def _at(self, place: Place, parent: Any, equation: Any, args: list[Term], source: str) -> list[Term]:
        x = self._noise.without(equation.primitive.name, args)
        if x is not None and x.shape == equation.outvars[0].aval.shape:
            self.left_out[place] = is_dropout(equation.primitive.name, args)
            self.results[place] = [x]
        else:
            self.results[place] = super()._at(place, parent, equation, args, source)
        return self.results[place]


class AsWritten(_Placing):
    """Reads each equation on the data into a term of its own. Random draws are live too."""

    def __init__(
        self,
        plain: WithoutNoise,
        model: Model,
        leaves: Sequence[Term],
        stated: Mapping[int, Any],
        pairs: Collection[tuple[int, int]],
        shared_draws: Collection[Callers],
    ) -> None:
        super().__init__()
        self._plain, self._model, self._stated, self._shared_draws = plain, model, stated, shared_draws
        self._leaves = {leaf["index"]: leaf for leaf in leaves}
        self._pairs = [pair for pair in pairs if isinstance(stated.get(pair[0]), float)]
        self.twins: dict[Term, Term] = {}
        """For each term, the one that `plain` read at its place."""
        self.noise: set[Term] = set()
        self.rules: set[Term] = set()
        """The results of the model's own gradient rules."""
        self._dropped: set[Term] = set()
        """The noise that only zeroes values and scales the others up."""
        self.norms: list[Norm] = []
        self.norms_read: dict[Term, list[Norm]] = {}
        self._latest: dict[int, Norm] = {}
        """The last call of the BatchNorm that each statistic belongs to."""
        self._unread: set[int] = set()
        """The statistics that those calls have yet to use."""
        self._marked: list[Term] = []

    def _at(self, place: Place, parent: Any, equation: Any, args: list[Term], source: str) -> list[Term]:
        if mark := Mark.on(equation):
            return [self._at_mark(mark, args[0], source)]
        if equation.primitive.name == "random_bits":
            return [self._draw(place, equation, args[0])]
        is_rule = is_own_rule(equation) and any(arg.live for arg in args)
        if is_rule and self._is_opened(equation):
            raise QjaxError(
                f"{source}  `train_apply` cannot keep a gradient rule that has dropout or BatchNorm inside it\n"
                "  fix: move that step out of the function with the rule, or train with `net.apply`"
            )
        if self._is_opened(equation) or not any(arg.live for arg in args):
            results = super()._at(place, parent, equation, args, source)
        else:
            args = self._with_unmarked_norm(equation, args, source)
            if (
                equation.primitive.name == "conv_general_dilated"
                and max(equation.params["lhs_dilation"]) == 1
            ):
                # qjax's own float convolutions are many times as fast as XLA's on a CPU, if depthwise.
                results = super()._at(place, parent, equation, args, source)
            else:
                results = _literally(parent, equation, args)
            read = {index for arg in args for index in arg.leaves if index in self._latest}
            self._unread -= read
            for result in results if read else ():
                self.norms_read[result] = list(dict.fromkeys(self._latest[index] for index in sorted(read)))
        twins = self._plain.results[place]
        for result, twin in zip(results, twins, strict=True):
            if result.live and twin.live:
                self.twins.setdefault(result, twin)
        if place in self._plain.left_out:
            self.noise.add(results[0])
            if self._plain.left_out[place]:
                self._dropped.add(results[0])
        elif is_rule:
            self.rules.update(results)
        elif _is_relu(equation):
            return [self._before_dropout(results[0])]
        return results

    def _is_opened(self, equation: Any) -> bool:
        """Calls and loops are read through. A custom gradient stays whole, unless it hides what we look for."""
        return equation.primitive.name in (*CALLS, "scan", "while", "cond") or any(
            e.primitive.name == "random_bits" or Mark.on(e) for e in _inside(equation)
        )

    def _draw(self, place: Place, equation: Any, key: Term) -> Term:
        """Draws from equal keys stay equal."""
        data = np.asarray(jax.random.key_data(key.value))
        seed = zlib.crc32(repr(place).encode() if data.flat[-1] == ANY_KEY else data.tobytes())
        params = {"seed": np.uint32(seed), "shared": tuple(self._callers) in self._shared_draws}
        aval = equation.outvars[0].aval
        return Term("draw", (), params, aval.shape, aval.dtype, live=True)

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
        return self._norm(
            x, mean, variance, mark.feature_axes, momentum if live else None, mark.axis_name, *masks
        )

    def _with_unmarked_norm(self, equation: Any, args: list[Term], source: str) -> list[Term]:
        """A BatchNorm of another library starts where the data first meets one of its statistics."""
        for constant in (arg for arg in args if arg.leaves):
            for pair in self._pairs:
                if constant.leaves.isdisjoint(pair) or not self._unread.isdisjoint(pair):
                    continue
                (x,) = (arg for arg in args if arg.live)
                mean, variance = (self._leaves[index] for index in pair)
                compact = constant.args[0] if constant.op == "expand" else constant
                if equation.primitive.name not in ELEMENTWISE or compact.size != mean.size:
                    raise QjaxError(
                        f"{source}  {self._model.layer_names[pair[0]]} is not applied to the data channel by "
                        "channel, so it cannot be live\n  fix: name it as 'frozen' in `batch_norms`"
                    )
                features = [axis for axis, size in enumerate(compact.shape) if size > 1]
                marked = self._norm(x, mean, variance, features, self._stated[pair[0]])
                args = [marked if arg is x else arg for arg in args]
        return args

    def _norm(
        self,
        x: Term,
        mean: Term,
        variance: Term,
        features: Sequence[int],
        momentum: float | None,
        axis_name: Any = None,
        mask: Term | None = None,
    ) -> Term:
        marked = Term("reshape", (x,), {"shape": x.shape}, x.shape, x.dtype, live=True)
        norm = Norm(marked, mean, variance, tuple(features), momentum, axis_name, mask)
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


def _is_relu(equation: Any) -> bool:
    """It is a maximum with zero, or a custom gradient round nothing else."""
    steps = [e for e in _inside(equation) or [equation] if e.primitive.name not in CALLS]
    if equation.primitive.name in CALLS or len(steps) != 1 or steps[0].primitive.name != "max":
        return False
    return any(isinstance(atom, core.Literal) and not np.any(atom.val) for atom in steps[0].invars)


def _literally(parent: Any, equation: Any, args: Sequence[Term]) -> list[Term]:
    name, avals = equation.primitive.name, [variable.aval for variable in equation.outvars]
    if name in ELEMENTWISE and held_as(avals[0].dtype) == REAL:
        return [Term(name, tuple(args), {}, avals[0].shape, REAL, live=True)]
    params = {"name": name, "run": Equation(parent, equation)}
    return [
        Term("primitive", tuple(args), {**params, "index": index}, aval.shape, held_as(aval.dtype), live=True)
        for index, aval in enumerate(avals)
    ]
