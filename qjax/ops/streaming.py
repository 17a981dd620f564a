"""Operators that remember earlier frames. Each returns the new value of its state after its result."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.operator import Call, Family, Spec
from ..errors import QjaxError
from ..fixedpoint.rounding import narrow, rescale
from ..fixedpoint.scales import multiplier_of_product
from ..typing import Array
from .accumulate import dot_with_zero_points
from .custom import custom_option
from .registry import define, define_movement


def _remember(state: Array, newest: Array, time_weights: Array) -> Array:
    """The state as (batch, filter, time), one frame later."""
    history = state.reshape(*newest.shape, time_weights.shape[1])
    return jnp.concatenate([history[:, :, 1:], newest[:, :, None].astype(state.dtype)], axis=2)


def _sum_over_time(call: Call, products: Array, bias: Array | None) -> Array:
    batch, filters, _ = products.shape
    if call["rank"] < 1 or filters % call["rank"]:
        raise QjaxError(f"the rank is {call['rank']}, and must divide the {filters} filters")
    total = products.reshape(batch, filters // call["rank"], -1).sum(axis=2, dtype=products.dtype)
    return total if bias is None else total + bias


def _svdf_real(
    call: Call, x: Array, weights: Array, time_weights: Array, bias: Array | None, state: Array
) -> tuple[Array, Array]:
    history = _remember(state, jnp.matmul(x, weights.T, precision=lax.Precision.HIGHEST), time_weights)
    total = _sum_over_time(call, history * time_weights, bias)
    if not call.quantized:
        total = jnp.clip(total, *call.activation)
    return total, history.reshape(state.shape)


def _svdf_integer(
    call: Call, x: Array, weights: Array, time_weights: Array, bias: Array | None, state: Array
) -> tuple[Array, Array]:
    """As in the runtimes, the state wraps when its zero point is added, and the activation is ignored."""
    source, features, time, _, memory = call.inputs
    symmetric = Spec(features.shape, features.dtype, features.scale, np.int32(0))
    newest = rescale(
        dot_with_zero_points(x, weights, source, symmetric),
        *multiplier_of_product(source.scale, features.scale, memory.scale),
    )
    zero = 0 if call.arithmetic == "litert" and state.dtype == np.int16 else memory.zero_point
    history = _remember(state, jnp.clip(newest, *memory.limits) + zero, time_weights)
    total = _sum_over_time(call, (narrow(history) - zero) * narrow(time_weights), bias)
    result = rescale(total, *multiplier_of_product(memory.scale, time.scale, call.output.scale))
    return result + call.output.zero_point, history.reshape(state.shape)


def frames_per_run(attrs: Mapping[str, object], shape: tuple[int, ...]) -> int:
    """How many frames a CIRCULAR_BUFFER collects before the operators after it run."""
    stated = int(custom_option(attrs, "cycles_max", 0))
    if stated >= 2**31 or (stated <= 0 and shape[2:] == (2, 96)):
        raise QjaxError("its stride in time is not stated: give it the option cycles_max")
    if stated > 0:
        return stated
    # Without the option, TFLM goes by the count of slots.
    return 1 if shape[1] in (5, 13, 25) else 2


def _circular_buffer(call: Call, x: Array, buffer: Array) -> Array:
    if buffer.ndim != 4 or x.shape != (1, 1, *buffer.shape[2:]) or buffer.shape[0] != 1:
        raise QjaxError(f"a frame of shape {x.shape} is not one slot of a buffer of shape {buffer.shape}")
    return jnp.concatenate([buffer[:, 1:], x], axis=1)


define(
    "SVDF",
    _svdf_real,
    _svdf_integer,
    attrs={"rank": 1, "activation": "NONE"},
    fuses_activation=False,
    family=Family.RECURRENT,
    parameters=(1, 2, 3),
    state=(4,),
)
define_movement("CIRCULAR_BUFFER", Family.BUFFER, _circular_buffer, attrs={"custom_options": b""})
