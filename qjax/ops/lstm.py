"""UNIDIRECTIONAL_SEQUENCE_LSTM. Its results are the sequence, the last output and the last cell state.

TFLM has the plain cell, and LiteRT's kernel rounds differently. A cell with a coupled input gate,
peepholes, a projection or layer normalisation exists only in LiteRT, and so follows that.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ..core.operator import ACTIVATIONS, Call, Family, Spec
from ..errors import QjaxError
from ..fixedpoint import q15, q31
from ..fixedpoint.rounding import narrow, rescale, rescale_wide, shift_right_half_away, wide
from ..fixedpoint.scales import divide, double, multiplier_of_product, namespace, quantize_multiplier, single
from ..typing import Array
from .accumulate import dot_with_zero_points
from .registry import define
from .sigmoids import logistic_int16, tanh_int16
from .tables import look_up

PROJECTION, PROJECTION_BIAS, HIDDEN, CELL = 16, 17, 18, 19
GATE_SCALE = 2.0**-12
"""Of the int16 sums that go into a gate."""

_Present = dict[int | None, Array]
"""The operands that are present, by position."""
_Step = Callable[[Array, Array, Array], tuple[Array, Array]]
"""From an input and the hidden and cell states to the next two states."""


@dataclasses.dataclass(frozen=True)
class Gate:
    """Where a gate's operands are."""

    number: int
    weights: int
    recurrent: int
    peephole: int | None
    bias: int
    norm: int


GATES = [Gate(i, 1 + i, 5 + i, peephole, 12 + i, 20 + i) for i, peephole in enumerate((9, 10, None, 11))]
INPUT, FORGET, CANDIDATE, OUTPUT = GATES


def _by_position(operands: Sequence[Array | None]) -> _Present:
    if len(operands) not in (20, 24):
        raise QjaxError(f"it has {len(operands)} operands, and must have 20 or 24")
    return {index: x for index, x in enumerate(operands) if x is not None}


def is_plain(present: Collection[int | None]) -> bool:
    """Whether the operands at these positions make the cell that TFLM has."""
    return INPUT.weights in present and {9, 10, 11, 16, 17, 20, 21, 22, 23}.isdisjoint(present)


def _over_time(call: Call, step: _Step, present: _Present) -> tuple[Array, ...]:
    x, hidden, cell = present[0], present[HIDDEN], present[CELL]
    if x.ndim != 3:
        raise QjaxError(f"the input has shape {x.shape}, and must have three axes")
    frames = x if call["time_major"] else x.swapaxes(0, 1)

    def advance(state: tuple[Array, ...], frame: Array) -> tuple[tuple[Array, ...], Array]:
        new_hidden, new_cell = step(frame, *state)
        state = new_hidden.astype(hidden.dtype), new_cell.astype(cell.dtype)
        return state, state[0]

    start: tuple[Array, ...] = tuple(jnp.reshape(part, (frames.shape[1], -1)) for part in (hidden, cell))
    last, sequence = lax.scan(advance, start, frames)
    sequence = sequence if call["time_major"] else sequence.swapaxes(0, 1)
    return sequence, last[0].reshape(hidden.shape), last[1].reshape(cell.shape)


def _clipped(x: Array, limit: Array | float, enabled: bool) -> Array:
    return jnp.clip(x, -limit, limit) if enabled else x


def _real(call: Call, *operands: Array) -> tuple[Array, ...]:
    present, name = _by_position(operands), call["activation"]
    if name != "TANH" and name not in ACTIVATIONS:
        raise QjaxError(f"the activation is {name}, and must be TANH or one of {', '.join(ACTIVATIONS)}")

    def squash(x: Array) -> Array:
        return jnp.tanh(x) if name == "TANH" or call.quantized else jnp.clip(x, *ACTIVATIONS[name])

    def times(x: Array, weights: Array) -> Array:
        return x * weights if weights.ndim == 1 else jnp.matmul(x, weights.T, precision=lax.Precision.HIGHEST)

    def step(x: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
        def total(gate: Gate, cell: Array) -> Array:
            z = times(x, present[gate.weights]) + times(hidden, present[gate.recurrent])
            if gate.peephole in present:
                z += cell * present[gate.peephole]
            if gate.norm in present:
                z = (z - z.mean(-1, keepdims=True)) * lax.rsqrt(z.var(-1, keepdims=True) + 1e-8)
                z *= present[gate.norm]
            return z + present[gate.bias]

        forget = jax.nn.sigmoid(total(FORGET, cell))
        admit = jax.nn.sigmoid(total(INPUT, cell)) if INPUT.weights in present else 1 - forget
        cell = forget * cell + admit * squash(total(CANDIDATE, cell))
        cell = _clipped(cell, call["cell_clip"], call["cell_clip"] > 0)
        always_tanh = call.arithmetic == "tflm" and is_plain(present)
        emit = jax.nn.sigmoid(total(OUTPUT, cell))
        result: Array = emit * (jnp.tanh(cell) if always_tanh else squash(cell))
        if PROJECTION in present:
            result = times(result, present[PROJECTION]) + present.get(PROJECTION_BIAS, 0)
            result = _clipped(result, call["proj_clip"], call["proj_clip"] > 0)
        return result, cell

    return _over_time(call, step, present)


def _int16(x: Array) -> Array:
    return narrow(jnp.clip(x, -(2**15), 2**15 - 1))


def _cell_power(scale: Array) -> Array:
    xp = namespace(scale)
    return narrow(xp.round(xp.log2(double(scale))))


def _tflm_step(call: Call, present: _Present) -> _Step:
    if call["activation"] != "TANH":
        raise QjaxError(f"the activation is {call['activation']}, and TFLM's integer LSTM takes only TANH")
    specs, out = call.inputs, call.inputs[HIDDEN]
    cell_scale, xp = specs[CELL].scale, namespace(specs[CELL].scale)
    left = _cell_power(cell_scale) + 12
    limit = narrow(xp.minimum(divide(np.float32(call["cell_clip"]), cell_scale), 2**15 - 1))

    def dense(x: Array, spec: Spec, weights: int, bias: Array | int) -> Array:
        total = dot_with_zero_points(x, present[weights], spec, specs[weights]) + bias
        rounding = rescale_wide if x.dtype == np.int16 else rescale
        return _int16(rounding(total, *multiplier_of_product(spec.scale, specs[weights].scale, GATE_SCALE)))

    def step(x: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
        def opened(gate: Gate, function: Callable[..., Array]) -> Array:
            total = dense(x, specs[0], gate.weights, present[gate.bias])
            total += dense(hidden, out, gate.recurrent, 0)
            return function(_int16(total), 3, 0)

        kept = rescale(
            opened(FORGET, logistic_int16) * narrow(cell), *quantize_multiplier(np.float64(2**-15))
        )
        admitted = opened(INPUT, logistic_int16) * opened(CANDIDATE, tanh_int16)
        admitted = rescale(admitted, *quantize_multiplier(divide(2.0**-30, cell_scale)))
        cell = _clipped(_int16(_int16(kept) + _int16(admitted)), limit, call["cell_clip"] > 0)
        squashed = tanh_int16(cell, 3 << xp.maximum(left, 0), xp.maximum(-left, 0))
        result = rescale(
            squashed * opened(OUTPUT, logistic_int16), *quantize_multiplier(divide(2.0**-30, out.scale))
        )
        return jnp.clip(result + out.zero_point, *out.limits), cell

    return step


def _float32_multiplier(a: ArrayLike, b: ArrayLike, divisor: ArrayLike) -> tuple[Array, Array]:
    """As `multiplier_of_product`, in the precision of LiteRT's LSTM."""
    return quantize_multiplier(single(divide(single(double(a) * double(b)), divisor)))


def _layer_norm(z: Array, weights: Array, bias: Array, scale: Array) -> Array:
    count = z.shape[-1]
    mean = lax.div(wide(z).sum(-1, keepdims=True) * 1024, np.int64(count))
    variance = wide(z * z).sum(-1, keepdims=True) * (2**20 // count) - mean * mean
    variance = narrow(lax.div(variance, np.int64(2**20)))
    variance = jnp.where(variance < 1, max(1, int(np.float32(10000) * scale)), variance)
    weighted = wide(rescale(1024 * z - mean, *q31.inverse_sqrt(variance)) * narrow(weights) + bias)
    multiplier, shift = quantize_multiplier(double(scale))
    return _int16(rescale(jnp.sign(weighted) * ((jnp.abs(weighted) + 512) >> 10), multiplier, shift + 12))


def _litert_step(call: Call, present: _Present) -> _Step:
    specs, out, formats = call.inputs, call.inputs[HIDDEN], call["intermediates"]
    normalised = FORGET.norm in present
    if len(formats) != 5 or any(scale is None for scale, _ in formats[0 if normalised else 4 :]):
        raise QjaxError("LiteRT's integer LSTM needs five intermediate tensors with scales")
    if any(isinstance(spec.scale, jax.Array) for spec in specs if spec):
        raise QjaxError("this kind of LSTM must have constant scales")
    power = int(_cell_power(specs[CELL].scale))
    if not -15 <= power <= -9:
        raise QjaxError(f"the cell state has the scale 2**{power}, and must have one from 2**-15 to 2**-9")
    inner = Spec(None, np.dtype(np.int8), np.float32(formats[4][0]), np.int32(formats[4][1]))
    cell_limit = int(min(np.float32(call["cell_clip"]) / specs[CELL].scale, 2**15 - 1))

    def through(table: np.ndarray, x: Array) -> Array:
        return narrow(look_up(table, x + 2**15))

    def dense(x: Array, spec: Spec, weights: int, bias: Array | int, scale: ArrayLike) -> Array:
        total = dot_with_zero_points(x, present[weights], spec, specs[weights]) + bias
        return rescale(total, *_float32_multiplier(spec.scale, specs[weights].scale, scale))

    def step(x: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
        def opened(gate: Gate, cell: Array) -> Array:
            scale = np.float32(formats[gate.number][0] if normalised else GATE_SCALE)
            z = _int16(dense(x, specs[0], gate.weights, 0 if normalised else present[gate.bias], scale))
            z = _int16(z + dense(hidden, out, gate.recurrent, 0, scale))
            if gate.peephole is not None and gate.peephole in present:
                factor = _float32_multiplier(2.0**power, specs[gate.peephole].scale, scale)
                z = _int16(z + rescale(narrow(present[gate.peephole]) * cell, *factor))
            if normalised:
                z = _layer_norm(z, present[gate.norm], present[gate.bias], specs[gate.norm].scale)
            return through(q15.tanh_table(3) if gate is CANDIDATE else q15.logistic_table(), z)

        cell = narrow(cell)
        forget = opened(FORGET, cell)
        admit = opened(INPUT, cell) if INPUT.weights in present else q15.ONE - forget
        admitted = shift_right_half_away(admit * opened(CANDIDATE, cell), 30 + power)
        cell = _clipped(
            _int16(shift_right_half_away(forget * cell, 15) + admitted), cell_limit, cell_limit > 0
        )
        product = opened(OUTPUT, cell) * through(q15.tanh_table(15 + power), cell)
        result = rescale(product, *quantize_multiplier(single(divide(2.0**-30, inner.scale))))
        if PROJECTION not in present:
            return jnp.clip(result + inner.zero_point, *inner.limits), cell
        # Before a projection, the kernel uses this zero point with the opposite sign.
        mirrored = dataclasses.replace(inner, zero_point=-inner.zero_point)
        result = jnp.clip(result + mirrored.zero_point, *inner.limits).astype(np.int8)
        result = dense(result, mirrored, PROJECTION, present.get(PROJECTION_BIAS, 0), out.scale)
        limit = int(min(np.float32(call["proj_clip"]) / call.output.scale, 127))
        return _clipped(jnp.clip(result + out.zero_point, *out.limits), limit, limit > 0), cell

    return step


def _integer(call: Call, *operands: Array) -> tuple[Array, ...]:
    present = _by_position(operands)
    types = tuple(present[index].dtype.name for index in (0, HIDDEN, CELL, FORGET.weights))
    is_wide = types == ("int16", "int16", "int16", "int8") and is_plain(present)
    if not is_wide and types != ("int8", "int8", "int16", "int8"):
        raise QjaxError(
            f"its input, output state, cell state and weights are {', '.join(types)}, and must be"
            " int8, int8, int16, int8; a plain cell may have an int16 input and output state"
        )
    follows_tflm = is_wide or (call.arithmetic == "tflm" and is_plain(present))
    return _over_time(call, (_tflm_step if follows_tflm else _litert_step)(call, present), present)


_ATTRS = {"activation": "TANH", "cell_clip": 0.0, "proj_clip": 0.0, "time_major": False, "intermediates": ()}

define(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    _real,
    _integer,
    attrs=_ATTRS,
    fuses_activation=False,
    family=Family.RECURRENT,
    parameters=(*range(1, 18), *range(20, 24)),
    state=(HIDDEN, CELL),
)
