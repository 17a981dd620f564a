"""Rewrites terms, pass by pass, into those that have operators."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..jaxpr.arithmetic import apply, reduce, sum_of_squares
from ..jaxpr.evaluation import ELEMENTWISE
from ..jaxpr.moves import expand, remake, reshape
from ..jaxpr.terms import INDEX, LAYOUTS, REAL, Term, live_terms, make, scalar, stamp
from ..jaxpr.windows import averaged
from .activations import Functions
from .masks import simplify_selection
from .rows import Softmaxes, simplify_moments

Rule = Callable[[Term], Term]


@dataclasses.dataclass(frozen=True)
class Program:
    outputs: Sequence[Term]
    history: Sequence[Mapping[Term, Term]] = ()
    """For each pass so far, what became of each term that the outputs needed."""

    def image(self, term: Term) -> Term | None:
        """What the passes made of a live term as it was read. None if one merged it into a later step."""
        for new in self.history:
            if (rewritten := _image(term, new)) is None:
                return None
            term = rewritten
        return term

    def uses(self) -> collections.Counter[Term]:
        operands = (arg for term in live_terms(self.outputs) for arg in term.args)
        return collections.Counter([*self.outputs, *operands])

    def rewritten(self, rule: Rule, uses: collections.Counter[Term] | None = None) -> "Program":
        """`rule` sees each live term over its rewritten operands. `uses` counts the users of its results."""
        new: dict[Term, Term] = {}
        before = self.uses()
        for term in live_terms(self.outputs):
            result = _rebuilt(term, [new.get(arg, arg) for arg in term.args])
            new[term] = result = stamp(rule(result) if result.live else result, term.source)
            if uses is not None:
                uses[result] += before[term]
        return Program([new.get(term, term) for term in self.outputs], (*self.history, new))


def _image(term: Term, new: Mapping[Term, Term]) -> Term | None:
    if term in new or term.op not in ("reshape", "transpose"):
        return new.get(term)
    # Neighbouring layouts merge, so only the term beneath this one may have been needed.
    inner = _image(term.args[0], new)
    return None if inner is None else remake(term, [inner])


def _rebuilt(term: Term, args: Sequence[Term]) -> Term:
    if term.op in ELEMENTWISE and any(new is not old for new, old in zip(args, term.args, strict=True)):
        params = {name: value for name, value in term.params.items() if name != "dtype"}
        return apply(term.op, *args, to=term.params.get("dtype"), **params)
    return remake(term, args)


def _inside(rule: Rule) -> Rule:
    """The rule also sees a term that rebuilding has wrapped in a reshape or a broadcast."""

    def wrapped(term: Term) -> Term:
        if term.op in ("reshape", "expand") and term.args[0].source is None:
            inner = wrapped(term.args[0])
            return reshape(inner, term.shape) if term.op == "reshape" else expand(inner, term.shape)
        return rule(term)

    return wrapped


def simplify(program: Program, layers: Mapping[int, object], low_precision: bool) -> Program:
    """`layers` gives the layer of each leaf that is a running statistic."""
    for rule in (simplify_selection, Softmaxes(), Functions(low_precision), simplify_moments, _expanded):
        program = program.rewritten(_inside(rule))
    uses: collections.Counter[Term] = collections.Counter()
    program = program.rewritten(_inside(_Steps(uses, layers)), uses)
    return program.rewritten(_inside(_averages)).rewritten(_window_sums)


def _expanded(term: Term) -> Term:
    """Functions without an operator, in terms of those with one."""
    x = term.args[0] if term.args else term
    if term.op == "select" and term.dtype == INDEX:
        # TFLM selects only between real numbers.
        _, chosen, other = term.args
        return apply("add", other, apply("mul", apply("convert", x, to=INDEX), apply("sub", chosen, other)))
    if term.dtype != REAL:
        return term
    match term.op:
        case "sum":
            # Vela computes a SUM differently from TFLM, and a MEAN alike.
            return apply("mul", reduce("mean", x, term["axes"]), x.size // term.size)
        case "magnitude":
            return apply("sqrt", sum_of_squares(*term.args))
        case "log1p":
            return apply("log", apply("add", x, 1))
        case "expm1":
            return apply("sub", apply("exp", x), 1)
        case "exp2":
            return apply("exp", apply("mul", x, float(np.log(2))))
        case "pow" if not term.args[1].live or (x.number or 0) > 0:
            return apply("exp", apply("mul", apply("log", x), term.args[1]))
        case "softplus":
            # The logarithm sees only 0.5 to 1, where integers are fine enough for it.
            return apply("sub", apply("max", x, 0), apply("log", apply("logistic", apply("abs", x))))
        case "erf" | "erfc":
            # Within 4e-4, a twentieth of an int8 step.
            cubic = apply("mul", x, apply("add", apply("mul", apply("mul", x, x), 0.10091), 1.12838))
            return apply("tanh", cubic) if term.op == "erf" else apply("sub", 1, apply("tanh", cubic))
        case "sign":
            below = apply("select", apply("lt", x, 0), scalar(-1, x), 0)
            return apply("select", apply("gt", x, 0), scalar(1, x), below)
    return term


def _affine(x: Term, scale: Term | float, shift: Term | float) -> Term:
    scale, shift = (part if isinstance(part, Term) else scalar(part, x) for part in (scale, shift))
    if scale.number is not None and abs(scale.number - 1) < 1e-6:
        scale = scalar(1, x)
    return x if (scale.number, shift.number) == (1, 0) else apply("affine", x, scale, shift)


def _commutes(x: Term, scale: Term, shift: Term) -> bool:
    """An affine step after `x` can be taken before it, nearer to a layer that it folds into."""
    if x.op == "slice" and x.args[0].op == "transpose_conv":
        return x.shape[3] == x.args[0].shape[3] and all(part.size == part.shape[3] for part in (scale, shift))
    return x.op in ("reshape", "transpose") and scale.size == shift.size == 1


@dataclasses.dataclass(frozen=True)
class _Steps:
    """A rewriting rule: arithmetic with constants becomes `affine` and `clamp` terms, and runs are merged."""

    uses: collections.Counter[Term]
    layers: Mapping[int, object]

    def __call__(self, term: Term) -> Term:
        if term.dtype != REAL or sum(arg.live for arg in term.args) != 1:
            return term
        if term.op == "neg":
            return self._merged(term.args[0], scalar(-1, term), scalar(0, term))
        if term.op not in ("add", "sub", "mul", "div", "max", "min"):
            return term
        first = term.args[0].live
        x, constant = term.args if first else term.args[::-1]
        one, zero = scalar(1, x), scalar(0, x)
        match term.op:
            case "add":
                return self._merged(x, one, constant)
            case "sub" if first:
                return self._merged(x, one, apply("neg", constant))
            case "sub":
                return self._merged(x, scalar(-1, x), constant)
            case "mul":
                return self._merged(x, constant, zero)
            case "div" if first:
                return self._merged(x, apply("div", 1, constant), zero)
            case "max" | "min" if constant.number is not None:
                low, high = (constant.number, np.inf) if term.op == "max" else (-np.inf, constant.number)
                if x.op == "clamp" and self.uses[x] <= 1:
                    x, (low, high) = x.args[0], np.clip([x["low"], x["high"]], low, high).tolist()
                return apply("clamp", x, low=low, high=high) if low < high else term
        return term

    def _normalises(self, *constants: Term) -> set[object]:
        return {self.layers[leaf] for term in constants for leaf in term.leaves if leaf in self.layers}

    def _merged(self, x: Term, scale: Term, shift: Term) -> Term:
        if self.uses[x] > 1 or np.broadcast_shapes(x.shape, scale.shape, shift.shape) != x.shape:
            return _affine(x, scale, shift)
        if _commutes(x, scale, shift) and self.uses[x.args[0]] <= 1:
            ones = (1,) * x.args[0].ndim
            inside = (reshape(part, ones) if part.size == 1 else part for part in (scale, shift))
            return remake(x, [self._merged(x.args[0], *inside)])
        # A BatchNorm starts a term of its own, so that what it normalises stays known.
        if x.op == "affine" and self._normalises(scale, shift) <= self._normalises(*x.args[1:]):
            x, inner_scale, inner_shift = x.args
            shift = apply("add", apply("mul", inner_shift, scale), shift)
            return _affine(x, apply("mul", inner_scale, scale), shift)
        if x.op == "add" and scale.number == 1 and not self._normalises(shift):
            for side, other in (x.args, x.args[::-1]):
                if side.shape == x.shape and self._takes_bias(side):
                    return make("add", [self._merged(side, scale, shift), other], x.shape)
        if x.op == "matmul" and scale.size == 1 and shift.number == 0:
            # The scale of attention's scores folds into the queries.
            queries, keys = x.args
            if queries.live and keys.live and self._takes_bias(queries):
                return remake(x, [self._merged(queries, scale, shift), keys])
        return _affine(x, scale, shift)

    def _takes_bias(self, x: Term) -> bool:
        while self.uses[x] <= 1 and x.op in (*LAYOUTS, "affine"):
            x = x.args[0]
        return self.uses[x] <= 1 and x.op in ("conv", "matmul") and not all(arg.live for arg in x.args)


def _averages(term: Term) -> Term:
    """A sum over a window and the divisor that follows it."""
    if term.op != "affine" or term.args[0].op != "window_sum":
        return term
    return _affine(*averaged(term.args[0], term.args[1]), term.args[2])


def _window_sums(term: Term) -> Term:
    return _affine(*averaged(term, scalar(1, term)), 0) if term.op == "window_sum" else term
