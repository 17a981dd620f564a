"""Finds BatchNorm's running statistics by what a model does with them, and by the habits of its library."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from ..jaxpr.evaluation import MOVEMENTS
from ..jaxpr.terms import Term, ordered
from ..models.model import MEANS, Model, Role

_DEVIATIONS = ("std", "running_std", "moving_std")
_HAIKU_BATCH_NORM = ("mean_ema", "var_ema")
_HAIKU_MODULES = ({"average", "hidden", "counter"}, {"u0", "sigma"})
"""The variables of `ExponentialMovingAverage` and of `SpectralNorm`."""


def with_statistics_found(model: Model, outputs: Sequence[Term]) -> Model:
    """`model`, in which no running statistic is a parameter."""
    if model.declares_roles:
        return model
    found = {index for pair in means_and_variances(model, outputs) for index in pair}
    found |= _haiku_state(model) | _keras_state(model, leaves_under(outputs))
    siblings = {leaf.path: index for index, leaf in enumerate(model.leaves)}
    for path, index in siblings.items():
        means = [siblings[mean] for name in MEANS if (mean := (*path[:-1], name)) in siblings]
        if means and path[-1] in _DEVIATIONS:
            found |= {index, *means}
    found &= model.positions(Role.PARAMETER)
    return model.with_role(Role.STATISTIC, found) if found else model


def _haiku_state(model: Model) -> set[int]:
    """Haiku's state is known by the names that its modules give it."""
    paths = {leaf.path for leaf in model.leaves}
    found = set()
    for index, leaf in enumerate(model.leaves):
        siblings = ({(*leaf.path[:-1], name) for name in names} for names in _HAIKU_MODULES)
        is_of_module = any(leaf.path in module and module <= paths for module in siblings)
        if is_of_module or any(str(key).endswith(_HAIKU_BATCH_NORM) for key in leaf.path):
            found.add(index)
    return found


def _keras_state(model: Model, read: Collection[int]) -> set[int]:
    """Keras passes `(trainable, non_trainable)` without names: the leaves of the second that are not `read`.

    Only training mode has a use for those, as for the averages of a BatchNorm with `renorm`.
    """
    paths = [leaf.path for leaf in model.leaves]
    if not all(len(path) == 2 and path[0] in (0, 1) and isinstance(path[1], int) for path in paths):
        return set()
    return {index for index, path in enumerate(paths) if path[0] == 1 and index not in read}


def means_and_variances(model: Model, outputs: Sequence[Term]) -> set[tuple[int, int]]:
    """The positions of two leaves such that one is subtracted, and the other's root divides the result."""
    terms = ordered(outputs, lambda term: not term.fixed)
    roots = (term for term in terms if term.op in ("sqrt", "rsqrt", "pow") and not term.live)
    variances = {leaf_behind(_without_epsilon(root.args[0])) for root in roots} - {None}
    if not variances:
        return set()
    factors = {
        index
        for term in terms
        if term.live and term.op not in ("add", "sub")
        for arg in term.args
        for index in arg.leaves
    }
    return {
        (mean, variance)
        for subtracted, divisors in _subtractions(terms)
        for variance in divisors & variances
        for mean in subtracted - factors - variances
        if model.leaves[mean].value.size == model.leaves[variance].value.size
    }


def leaves_under(outputs: Sequence[Term]) -> set[int]:
    """The positions of the leaves that some terms depend on."""
    return {index for term in ordered(outputs, lambda term: not term.fixed) for index in term.leaves}


def leaf_behind(term: Term) -> int | None:
    """The position of the leaf whose values a term only moves."""
    term = _unmoved(term)
    return term["index"] if term.op == "leaf" else None


def _unmoved(term: Term) -> Term:
    while term.op in (*MOVEMENTS, "stop_gradient"):
        term = term.args[0]
    return term


def _without_epsilon(term: Term) -> Term:
    term = _unmoved(term)
    varying = [arg for arg in term.args if not arg.fixed]
    return varying[0] if term.op in ("add", "max") and len(varying) == 1 else term


def _subtractions(terms: Iterable[Term]) -> Iterator[tuple[frozenset[int], frozenset[int]]]:
    """The leaves in a constant that is subtracted, and those in what it is multiplied or divided by."""
    for term in terms:
        if term.op == "sub":
            yield term.args[1].leaves, term.args[1].leaves
        if term.op in ("mul", "div"):
            for side, other in (term.args, term.args[::-1]):
                if (difference := _difference_in(side)) is not None:
                    yield difference.args[-1].leaves, other.leaves


def _difference_in(term: Term) -> Term | None:
    """The subtraction or negation that a term is, or is a multiple of."""
    term = _unmoved(term)
    if term.op == "mul" and sum(arg.live for arg in term.args) == 1:
        term = _unmoved(next(arg for arg in term.args if arg.live))
    return term if term.op in ("sub", "neg") else None
