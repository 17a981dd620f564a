"""From terms that spell out a batch of several samples, as a file's may, to those of one sample.

The batch is followed by its stride: how many elements lie between a sample's value and the next sample's, in
row-major order. A reshape leaves that as it is, even where it merges the batch with other axes.
"""

import math
from collections.abc import Mapping, Sequence

from .arithmetic import apply, matmul, reduce
from .evaluation import ELEMENTWISE, REDUCTIONS
from .moves import along, concat, expand, pad, reshape, section, transpose
from .terms import REAL, Shape, Term, live_terms, make, replaced, stamp

Place = tuple[int, int]
"""The axis that holds the batch, and the batch's stride within that axis."""


class SamplesMix(Exception):
    """A term joins or reorders samples, so the axis was no batch."""


def of_one_sample(outputs: Sequence[Term], batched: Mapping[Term, int], size: int) -> dict[Term, Term]:
    """What each live term becomes. The inputs in `batched` have `size` samples along the given axes."""
    places: dict[Term, Place] = {}
    new: dict[Term, Term] = {}
    for x, axis in batched.items():
        places[x] = axis, 1
        new[x] = Term("input", (), {}, replaced(x.shape, axis, 1), x.dtype, live=True, source=x.source)
    for term in live_terms(outputs):
        if places.keys().isdisjoint(term.args):
            new.setdefault(term, term)
            continue
        places[term], wanted = _places(term, places, size)
        args = []
        for arg, place in zip(term.args, wanted, strict=True):
            if places.get(arg, place) != place:
                raise SamplesMix
            args.append(new[arg] if arg in places else _first_sample(arg, place, size))
        axis = places[term][0]
        shape = replaced(term.shape, axis, term.shape[axis] // size)
        new[term] = stamp(_rebuilt(term, args, shape, axis), term.source)
    return new


def _places(term: Term, places: Mapping[Term, Place], size: int) -> tuple[Place, list[Place | None]]:
    """Where the batch lies in the result, and where it must lie in each operand."""
    position, x = next((position, arg) for position, arg in enumerate(term.args) if arg in places)
    axis, within = place = places[x]
    others: list[Place | None] = [None] * (len(term.args) - 1)
    if term.op == "reshape":
        return _place_of(term.shape, within * math.prod(x.shape[axis + 1 :]), size), [place]
    if term.op == "transpose":
        return (term["order"].index(axis), within), [place]
    if term.op == "matmul" and axis in (0, position + 1):
        return place, [place if axis == 0 or side == position else None for side in range(2)]
    if term.op == "take" and position == 1:
        return (term["axis"], within), [None, place]
    acts_along = axis in term.params.get("axes", ()) or axis == term.params.get("axis")
    is_window = term.op in ("conv", "transpose_conv") and axis != 0
    if acts_along or is_window or term.op in ("matmul", "primitive") or term.shape[axis] != x.shape[axis]:
        raise SamplesMix
    if term.op in ELEMENTWISE or term.op in ("concat", "complex"):
        return place, [place if arg.shape[axis] > 1 else None for arg in term.args]
    return place, [place, *others]


def _place_of(shape: Shape, stride: int, size: int) -> Place:
    for axis, length in enumerate(shape):
        within, rest = divmod(stride, math.prod(shape[axis + 1 :]))
        if within and not rest and length % (within * size) == 0:
            return axis, within
    raise SamplesMix


def _first_sample(x: Term, place: Place | None, size: int) -> Term:
    """An operand that the samples do not reach, but which was repeated for each, such as a state of zeros."""
    if place is None:
        return x
    axis, within = place
    samples = reshape(x, (x.size // (size * (step := within * math.prod(x.shape[axis + 1 :]))), size, step))
    if x.live or not (samples.value == samples.value[:, :1]).all():
        raise SamplesMix
    return reshape(along(samples, 1, 0, 1), replaced(x.shape, axis, x.shape[axis] // size))


def _rebuilt(term: Term, args: Sequence[Term], shape: Shape, axis: int) -> Term:
    """By the constructors, since they spell things otherwise once an axis has size 1."""
    x = args[0]
    if term.op in ELEMENTWISE:
        params = {name: value for name, value in term.params.items() if name != "dtype"}
        return apply(term.op, *args, to=term.params.get("dtype"), **params)
    if term.op in REDUCTIONS:
        return reduce(term.op, x, term["axes"], None if term.dtype in (REAL, x.dtype) else term.dtype)
    match term.op:
        case "reshape":
            return reshape(x, shape)
        case "transpose":
            return transpose(x, term["order"])
        case "expand":
            return expand(x, shape)
        case "slice":
            return section(x, replaced(term["ranges"], axis, range(shape[axis])))
        case "concat":
            return concat(args, term["axis"])
        case "pad":
            return pad(x, args[1], term["widths"])
        case "matmul":
            return matmul(*args)
    return make(term.op, args, shape, term.dtype, **term.params)
