"""Comparisons, and operators on truth values."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from ..core.operator import Call, Family
from ..fixedpoint.rounding import rescale
from ..fixedpoint.scales import double, quantize_multiplier
from ..typing import Array
from .binary import NUMBERS, broadcasting, plain
from .conversion import centred
from .signatures import define_for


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


for _name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    _relation = getattr(jnp, _name.lower())
    _types = [f"{name}>bool" for name in NUMBERS.split()] + ["bool"] * (_name in ("EQUAL", "NOT_EQUAL"))
    define_for(
        " ".join(_types),
        _name,
        plain(_relation),
        broadcasting(functools.partial(_compare, _relation)),
        family=Family.COMPARISON,
        result_kinds=("b",),
    )

define_for("bool", "LOGICAL_AND", plain(jnp.logical_and))
define_for("bool", "LOGICAL_OR", plain(jnp.logical_or))
define_for("bool", "LOGICAL_NOT", lambda call, x: jnp.logical_not(x))
