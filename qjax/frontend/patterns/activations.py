"""Identifies activation functions by their values, however they were written.

An elementwise term that depends on one earlier term alone is a function of it. That function is evaluated
on a grid and compared with those that have operators, up to a factor and an offset.
"""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from ..jaxpr.arithmetic import apply
from ..jaxpr.evaluation import ELEMENTWISE
from ..jaxpr.terms import REAL, Term, compute

_FAR = np.geomspace(8.3, 1e7, 25)
_GRID = np.concatenate([-_FAR[::-1], np.linspace(-8, 8, 97) + 0.0137, _FAR])
_NEAR = np.abs(_GRID) < 8.2
_SLOPES = np.array([[0.37], [-1.9], [2.3]])
"""Stand-ins for a constant that trains or is not one number. The grid has a row for each."""
_INPUT = np.tile(_GRID, (len(_SLOPES), 1))
_LONGEST_CHAIN = 12
_MASK = 1e12
"""Values this large are a mask's. The grid misses the one input that it spares, and a fit would be all rounding."""

_SMOOTH: list[Callable[[Term], Term]] = [
    lambda x: apply("logistic", x),
    lambda x: apply("tanh", x),
    lambda x: apply("hard_swish", x),
    lambda x: apply("gelu", x, approximate=False),
    lambda x: apply("gelu", x, approximate=True),
    lambda x: apply("mul", x, apply("logistic", x)),
    lambda x: apply("elu", x),
    lambda x: apply("softplus", x),
    lambda x: apply("abs", x),
]


@dataclasses.dataclass(frozen=True)
class _Probe:
    values: np.ndarray
    constant: Term | None = None
    """What `_SLOPES` stood in for."""


def _scaled(x: Term, factor: float, offset: float) -> Term:
    return apply("add", apply("mul", x, factor), offset)


class Functions:
    """A rewriting rule. It must see operands before their users."""

    def __init__(self, low_precision: bool) -> None:
        # A model in bfloat16 has its constants rounded to three digits.
        self._tolerance = 4e-3 if low_precision else 2e-5
        self._probes: dict[Term, dict[Term, _Probe]] = {}
        x = Term("input", (), {}, (1,), REAL, live=True)
        self._curves = [self._of(build(x))[x].values[0] for build in _SMOOTH]

    def __call__(self, term: Term) -> Term:
        term = self._identified(term)
        self._of(term)  # Probing each term in turn keeps the recursion shallow.
        return term

    def _identified(self, term: Term) -> Term:
        joins = len({arg for arg in term.args if arg.live}) > 1
        inverts = term.op == "div" and term.args[1].live
        if term.dtype != REAL or not (joins or inverts or term.op == "select"):
            return term
        best, least = term, np.inf
        for x, probe in self._of(term).items():
            if x is not term and x.dtype == REAL and (np.abs(probe.values[:, _NEAR]) < _MASK).all():
                for cost, match in self._matches(x, probe):
                    if cost <= least:
                        best, least = match, cost
        return best if best.shape == term.shape else term

    def _of(self, term: Term) -> dict[Term, _Probe]:
        """`term` on the grid, as a function of each term that determines it, nearest first."""
        if term not in self._probes:
            self._probes[term] = {term: _Probe(_INPUT)}
            if term.op in ELEMENTWISE:
                known = {arg: self._of(arg) for arg in term.args if arg.live}
                common = [x for x in next(iter(known.values())) if all(x in of for of in known.values())]
                for x in common[:_LONGEST_CHAIN]:
                    probes = [known[arg][x] if arg.live else _constant(arg) for arg in term.args]
                    constants = {probe.constant for probe in probes} - {None}
                    if len(constants) <= 1 and all(c and c.dtype == REAL for c in constants):
                        # The grid stands only for real numbers: logic on it would raise.
                        operands = [probe.values for probe in probes]
                        values = compute(term, np, operands, np.float64) if x.dtype == REAL else _INPUT
                        values = np.broadcast_to(values, _INPUT.shape)
                        self._probes[term][x] = _Probe(values, next(iter(constants), None))
        return self._probes[term]

    def _close(self, values: np.ndarray, expected: np.ndarray) -> bool:
        """A formula may overflow far from zero where the function does not."""
        with np.errstate(all="ignore"):
            agrees = np.abs(values - expected) <= self._tolerance * (np.abs(expected) + 1)
        return bool((agrees | (~np.isfinite(values) & (np.abs(_GRID) > 50))).all())

    def _coefficients(self, values: np.ndarray, *curves: np.ndarray) -> list[float] | None:
        """The weights of the curves and of 1 whose sum is `values`, if there are any."""
        basis = np.stack([*curves, np.ones_like(values)], 1)
        weights = np.linalg.lstsq(basis[_NEAR], values[_NEAR], rcond=None)[0]
        whole = np.where(np.abs(weights - weights.round()) < self._tolerance, weights.round(), weights)
        return next((fit.tolist() for fit in (whole, weights) if self._close(values, basis @ fit)), None)

    def _matches(self, x: Term, probe: _Probe) -> Iterator[tuple[int, Term]]:
        """Each way to write the function, with the number of steps that it needs besides the operator."""
        values = probe.values[0]
        low, high = (end if abs(end) < 1e6 else np.sign(end) * np.inf for end in values[[0, -1]])
        rising, falling = np.maximum(_GRID, 0), np.minimum(_GRID, 0)
        if probe.constant is not None:
            if self._close(probe.values, np.where(_INPUT > 0, _INPUT, _SLOPES * _INPUT)):
                yield 0, apply("prelu", x, probe.constant)
        elif (fit := self._coefficients(values, _GRID)) and fit[0]:
            yield 0, _scaled(x, *fit)
        elif low < high and self._close(values, np.clip(_GRID, low, high)):
            yield 0, apply("min", apply("max", x, low), high)
        elif self._close(values, 1 - self._curves[0]):
            yield 1, apply("logistic", apply("neg", x))
        elif smooth := list(self._smooth(x, values)):
            yield from smooth
        elif (fit := self._coefficients(values, rising, falling)) and fit[0]:
            yield 1 + (fit[0] != 1), _scaled(_leaky(x, fit[1] / fit[0]), fit[0], fit[2])
        elif (fit := self._coefficients(values, rising, np.expm1(falling))) and fit[1]:
            yield 3, _exponential(x, *fit)

    def _smooth(self, x: Term, values: np.ndarray) -> Iterator[tuple[int, Term]]:
        for build, curve in zip(_SMOOTH, self._curves, strict=True):
            if (fit := self._coefficients(values, curve)) and fit[0]:
                yield (fit[0] != 1) + (fit[1] != 0), _scaled(build(x), *fit)


def _constant(term: Term) -> _Probe:
    return _Probe(_SLOPES, term) if term.number is None else _Probe(np.asarray(term.value).reshape(-1)[0])


def _leaky(x: Term, slope: float) -> Term:
    return apply("leaky_relu", x, alpha=float(np.float32(slope))) if slope else apply("max", x, 0)


def _exponential(x: Term, above: float, below: float, offset: float) -> Term:
    """SELU and its kind."""
    elu = _scaled(apply("elu", x), below, offset)
    return apply("add", elu, _scaled(apply("max", x, 0), above - below, 0))
