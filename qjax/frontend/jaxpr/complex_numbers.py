"""Complex numbers as pairs of real terms, and Fourier transforms as products with constant matrices.

A `complex` term only holds the two parts together. It has no operator, so it must be gone by the outputs.
"""

from collections.abc import Callable

import numpy as np
from jax.extend import core

from .arithmetic import apply, full, matmul, sum_of_squares
from .moves import expand, move_axis, reshape
from .terms import REAL, Term, literal, make, type_of

Parts = tuple[Term, Term]
RealRule = Callable[[core.JaxprEqn, list[Term]], list[Term] | None]

LONGEST_TRANSFORM = 4096
"""The weights grow with the square of the length."""
_ON_EACH_PART = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "select_n", "broadcast_in_dim", "concatenate", "pad"),
    *(
        "dynamic_slice",
        "gather",
        "reshape",
        "rev",
        "slice",
        "split",
        "squeeze",
        "stack",
        "transpose",
        "unstack",
    ),
}


def is_complex(x: Term | core.Var | core.Literal) -> bool:
    return getattr(x.dtype if isinstance(x, Term) else type_of(x).dtype, "kind", None) == "c"


def translate(equation: core.JaxprEqn, args: list[Term], real_rule: RealRule) -> list[Term] | None:
    """The results of an equation that takes or gives complex numbers. `real_rule` translates one that does not."""
    name = equation.primitive.name
    if any(is_complex(x) and x.op != "complex" and not x.fixed for x in args):
        return None
    if name in _ON_EACH_PART:
        real = real_rule(equation, [_parts(x)[0] if is_complex(x) else x for x in args])
        imaginary = real_rule(equation, [_parts(x)[1] if is_complex(x) else x for x in args])
        return None if real is None or imaginary is None else list(map(_joined, real, imaginary))
    result = _RULES[name](equation, *map(_parts, args)) if name in _RULES else None
    if result is None:
        return None
    out = equation.outvars[0]
    shape = type_of(out).shape
    real_part, imaginary_part = (expand(reshape(x, x.shape or (1,) * len(shape)), shape) for x in result)
    return [_joined(real_part, imaginary_part) if is_complex(out) else real_part]


def _parts(x: Term) -> Parts:
    if x.op == "complex":
        return x.args[0], x.args[1]
    if is_complex(x):
        return literal(x.value.real), literal(x.value.imag)
    return _alone(x)


def _joined(real: Term, imaginary: Term) -> Term:
    return make("complex", [real, imaginary], real.shape, np.dtype(np.complex64))


def _alone(x: Term) -> Parts:
    return x, full(0, x.shape)


def _difference(a: Term, b: Term) -> Term:
    return apply("neg", b) if a.number == 0 else apply("sub", a, b)


def _conjugate(z: Parts) -> Parts:
    return z[0], apply("neg", z[1])


def _product(z: Parts, w: Parts) -> Parts:
    (a, b), (c, d) = z, w
    real = _difference(apply("mul", a, c), apply("mul", b, d))
    return real, apply("add", apply("mul", a, d), apply("mul", b, c))


def _quotient(z: Parts, w: Parts) -> Parts:
    (a, b), divisor = (z, w[0]) if w[1].number == 0 else (_product(z, _conjugate(w)), sum_of_squares(*w))
    return apply("div", a, divisor), apply("div", b, divisor)


def _magnitude(z: Parts) -> Term:
    live = [part for part in z if part.number != 0]
    return apply("abs", *live) if len(live) == 1 else apply("magnitude", *z)


def _exponential(z: Parts) -> Parts:
    size = apply("exp", z[0])
    return apply("mul", size, apply("cos", z[1])), apply("mul", size, apply("sin", z[1]))


def _converted(equation: core.JaxprEqn, z: Parts) -> Parts | None:
    is_real = z[0].dtype == REAL and type_of(equation.outvars[0]).dtype.kind in "fc"
    return z if is_real else None


def _times(x: Term, matrix: np.ndarray) -> Term:
    """The last axis of `x`, times a matrix."""
    shape = (*x.shape[:-1], matrix.shape[1])
    if x.number == 0:
        return full(0, shape)
    if x.op == "pad" and x.args[1].number == 0 and not np.any(x["widths"][:-1]):
        # A frame that is padded to the length of the transform needs no weights for its zeros.
        start, x = x["widths"][-1][0], x.args[0]
        matrix = matrix[start : start + x.shape[-1]]
    rows = reshape(x, (1, x.size // x.shape[-1], x.shape[-1]))
    return reshape(matmul(rows, literal(matrix[None], REAL)), shape)


def _along(z: Parts, axis: int, matrix: np.ndarray) -> Parts:
    """A complex matrix, applied along one axis."""
    # What rounding leaves of a zero would otherwise be scaled up to fill the integers of its channel.
    c, d = (np.where(np.abs(part) < 1e-12, 0, part) for part in (matrix.real, matrix.imag))
    a, b = (move_axis(part, axis, -1) for part in z)
    real, imaginary = apply("add", _times(a, c), _times(b, -d)), apply("add", _times(a, d), _times(b, c))
    return move_axis(real, -1, axis), move_axis(imaginary, -1, axis)


def _transform(equation: core.JaxprEqn, z: Parts) -> Parts | None:
    kind, lengths = equation.params["fft_type"].name, equation.params["fft_lengths"]
    if max(lengths) > LONGEST_TRANSFORM:
        return None
    *others, last = lengths
    if kind == "RFFT":
        z = _along(z, -1, np.fft.rfft(np.eye(last)))
    each = np.fft.ifft if kind.startswith("I") else np.fft.fft
    for axis, length in enumerate(others if "R" in kind else lengths, -len(lengths)):
        z = _along(z, axis, each(np.eye(length)))
    if kind == "IRFFT":
        bins = np.eye(last // 2 + 1)
        return _alone(_along(z, -1, np.fft.irfft(bins, last) - 1j * np.fft.irfft(1j * bins, last))[0])
    return z


_RULES: dict[str, Callable[..., Parts | None]] = {
    "abs": lambda equation, z: _alone(_magnitude(z)),
    "complex": lambda equation, a, b: (a[0], b[0]),
    "conj": lambda equation, z: _conjugate(z),
    "convert_element_type": _converted,
    "div": lambda equation, z, w: _quotient(z, w),
    "exp": lambda equation, z: _exponential(z),
    "fft": _transform,
    "imag": lambda equation, z: _alone(z[1]),
    "mul": lambda equation, z, w: _product(z, w),
    "real": lambda equation, z: _alone(z[0]),
}
