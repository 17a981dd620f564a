"""The types that each computing operator takes. Any other is refused, since no runtime defines its result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..core.operator import Call, FixedScale, Function, Operator, Spec
from ..errors import QjaxError
from ..typing import Array
from .registry import define

ALL_TYPES = "int8 uint8 int16 float32"
QUANTIZED_TYPES = ("int8", "uint8", "int16")


def follows_litert(call: Call) -> bool:
    """Whether LiteRT's kernel is the reference: on request, and for uint8, which TFLM lacks."""
    return call.arithmetic == "litert" or call.output.dtype == np.uint8


def unary(function: Callable[[Array], Array]) -> Callable[[Call, Array], Array]:
    """A function of one array, as the real meaning of an operator."""
    return lambda call, x: function(x)


def _type_name(spec: Spec) -> str:
    # Floats of any width run the same code.
    return "float32" if jnp.issubdtype(spec.dtype, jnp.floating) else np.dtype(spec.dtype).name


def _matches(signature: str, operands: list[str], result: str) -> bool:
    before, _, after = signature.partition(">")
    wanted = before.split(",")
    if len(wanted) == 1:
        wanted *= len(operands)
    return operands == wanted and result == (after or before)


def _check(operator: Operator, call: Call) -> None:
    skipped = (*operator.static, operator.bias)
    data = {i: spec for i, spec in enumerate(call.inputs) if spec is not None and i not in skipped}
    order = sorted(data, key=lambda i: i != operator.data)
    operands, result = [_type_name(data[i]) for i in order], _type_name(call.output)
    signatures = operator.signatures
    if not any(_matches(signature, operands, result) for signature in signatures):
        known = "; ".join(signatures).replace(",", " and ").replace(">", " to ")
        raise QjaxError(
            f"no runtime defines {operator.name} from {' and '.join(operands)} to {result}: "
            f"use one of its types ({known})"
        )
    if operator.integer is None:
        return
    weights = operator.weights[0] if operator.weights else None
    for index, spec in (*data.items(), (-1, call.output)):
        which = "the result" if index < 0 else f"operand {index}"
        if _type_name(spec) in QUANTIZED_TYPES and spec.scale is None:
            raise QjaxError(f"{which} of {operator.name} is {spec.dtype}, and must have a scale")
        if index != weights and spec.scale is not None and np.size(spec.scale) > 1:
            raise QjaxError(f"{which} of {operator.name} has a scale per channel, and must have only one")


def define_for(
    types: str, name: str, real: Function, integer: Function | None = None, *args: Any, **kwargs: Any
) -> Operator:
    """`define`, for the signatures in `types` alone. `integer` serves 8 and 16 bits, and `real` the rest."""

    @functools.wraps(real)
    def checked_real(call: Call, *operands: Array) -> Array | Sequence[Array]:
        _check(operator, call)
        return real(call, *operands)

    def checked_integer(call: Call, *operands: Array) -> Array | Sequence[Array]:
        _check(operator, call)
        # The runtimes ignore a scale on a float or on a wider integer.
        quantized = _type_name(call.inputs[operator.data]) in QUANTIZED_TYPES
        return integer(call, *operands) if integer and quantized else real(call, *operands)

    checked = checked_integer if integer else None
    operator = define(name, checked_real, checked, *args, signatures=tuple(types.split()), **kwargs)
    return operator


def require_output(call: Call, formats: FixedScale) -> None:
    """Refuse a constant scale or zero point other than the one that the kernel is written for."""
    out = call.output
    scale, zero_point = formats[np.dtype(out.dtype).name]
    if not isinstance(out.scale, np.ndarray) or not isinstance(out.zero_point, np.ndarray):
        return
    if abs(out.scale / scale - 1) > 1e-3 or out.zero_point != zero_point:
        raise QjaxError(
            f"the result has scale {out.scale:.6g} and zero point {out.zero_point}, and must have "
            f"1/{1 / scale:g} and {zero_point}: use those, and requantize afterwards"
        )
