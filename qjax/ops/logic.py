"""Comparisons, and operators on truth values."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from ..core.operator import Call, Family
from ..fixedpoint.rounding import rescale
from ..fixedpoint.scales import double, quantize_multiplier
from ..typing import Array
from .binary import NUMBERS, define_binary, plain
from .conversion import centred
from .signatures import define_for, unary


def _compare(relation: Callable[[Array, Array], Array], call: Call, *operands: Array) -> Array:
    """The runtimes compare real values rounded to 1/256, so nearer ones may count as equal."""
    if call.input.dtype == np.int16 and relation not in (jnp.equal, jnp.not_equal):
        # LiteRT orders int16 by its integers, whatever their scales.
        return relation(*operands)
    a, b = (
        rescale(centred(call, x, i) << 8, *quantize_multiplier(double(call.inputs[i].scale)))
        for i, x in enumerate(operands)
    )
    return relation(a, b)


def _define_comparison(name: str, relation: Callable[[Array, Array], Array], more_types: str = "") -> None:
    types = " ".join(f"{number}>bool" for number in NUMBERS.split()) + more_types
    integer = functools.partial(_compare, relation)
    define_binary(types, name, plain(relation), integer, family=Family.COMPARISON, result_kinds=("b",))


_define_comparison("EQUAL", jnp.equal, " bool")
_define_comparison("NOT_EQUAL", jnp.not_equal, " bool")
_define_comparison("LESS", jnp.less)
_define_comparison("LESS_EQUAL", jnp.less_equal)
_define_comparison("GREATER", jnp.greater)
_define_comparison("GREATER_EQUAL", jnp.greater_equal)
define_binary("bool", "LOGICAL_AND", plain(jnp.logical_and))
define_binary("bool", "LOGICAL_OR", plain(jnp.logical_or))
define_for("bool", "LOGICAL_NOT", unary(jnp.logical_not))
