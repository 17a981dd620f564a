"""JAX's elementwise primitives in ONNX operators, for the types that ONNX Runtime has kernels for."""

import numpy as np

from ..lowering.builder import Inexpressible, Operand, Value
from .arrays import ArrayBuilder

_SAME = {
    **{name: name.title() for name in ("abs", "add", "ceil", "cos", "div", "erf", "exp", "floor", "log")},
    **{name: name.title() for name in ("max", "min", "mul", "neg", "pow", "round", "sign", "sin", "sqrt")},
    **{"sub": "Sub", "tanh": "Tanh", "logistic": "Sigmoid"},
}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
_LOGIC = ("and", "or", "xor", "not")


def apply(builder: ArrayBuilder, name: str, *operands: Operand) -> Operand:
    operands = tuple(x if isinstance(x, Value) else np.asarray(x) for x in operands)
    dtype = operands[-1].dtype
    if name == "ne":
        return builder.each("Not", apply(builder, "eq", *operands))
    if dtype.kind == "b" and name in _LOGIC:
        return builder.each(name.title(), *operands)
    if dtype.kind == "f":
        return _of_floats(builder, name, *operands)
    if name in ("clz", "population_count") or name.startswith("shift"):
        return _of_bits(builder, name, *operands)
    if dtype.itemsize < 4 or dtype.kind == "u":
        wider = np.int32 if dtype.itemsize < 4 else np.int64
        first = int(name == "select_n")
        result = apply(builder, name, *operands[:first], *(builder.cast(x, wider) for x in operands[first:]))
        return result if name in _COMPARISONS else builder.cast(result, dtype)
    if name in _LOGIC:
        return builder.each(f"Bitwise{name.title()}", *operands)
    # Some versions of ONNX Runtime get these wrong for int64 beyond 32 bits.
    if name in ("max", "min") and dtype.itemsize == 8:
        return builder.each("Where", apply(builder, "gt" if name == "max" else "lt", *operands), *operands)
    if name == "sign":
        above, below = (apply(builder, side, *operands, np.zeros((), dtype)) for side in ("gt", "lt"))
        return builder.each("Sub", builder.cast(above, dtype), builder.cast(below, dtype))
    if name in ("div", "rem"):
        return _divide(builder, name, *operands)
    return _of_any(builder, name, *operands)


def _of_any(builder: ArrayBuilder, name: str, *operands: Operand) -> Operand:
    if name in _COMPARISONS:
        return builder.each(_COMPARISONS[name], *operands, dtype=bool)
    if name == "select_n" and operands[0].dtype == bool:
        return builder.each("Where", operands[0], operands[2], operands[1])
    if name not in _SAME:
        raise Inexpressible(f"ONNX has no {name} for {operands[-1].dtype}")
    return builder.each(_SAME[name], *operands)


def _of_floats(builder: ArrayBuilder, name: str, *operands: Operand) -> Operand:
    x, one = operands[0], np.ones((), operands[-1].dtype)
    match name:
        case "rem":
            return builder.each("Mod", *operands, fmod=1)
        case "rsqrt":
            return builder.each("Reciprocal", builder.each("Sqrt", x))
        case "erfc":
            return builder.each("Sub", one, builder.each("Erf", x))
        case "expm1":
            return builder.each("Sub", builder.each("Exp", x), one)
        case "log1p":
            return builder.each("Log", builder.each("Add", x, one))
        case "is_finite":
            return builder.each("Less", builder.each("Abs", x), one * np.inf, dtype=bool)
    return _of_any(builder, name, *operands)


def _divide(builder: ArrayBuilder, name: str, a: Operand, b: Operand) -> Operand:
    """As in XLA, a division by zero gives -1, and the lowest integer over -1 wraps. Both would trap."""
    if not isinstance(b, Value) and b.min() > 0:
        quotient = builder.each("Div", a, b)
    else:
        zero, one = np.zeros((), b.dtype), np.ones((), b.dtype)
        by_zero, by_minus_one = (builder.each("Equal", b, x, dtype=bool) for x in (zero, -one))
        safe = builder.each("Where", builder.each("Or", by_zero, by_minus_one), one, b)
        quotient = builder.each("Where", by_minus_one, builder.each("Neg", a), builder.each("Div", a, safe))
        quotient = builder.each("Where", by_zero, -one, quotient)
    return quotient if name == "div" else builder.each("Sub", a, builder.each("Mul", quotient, b))


def _of_bits(builder: ArrayBuilder, name: str, x: Operand, count: Operand | None = None) -> Operand:
    """ONNX shifts only unsigned integers, and counts no bits."""
    dtype, bits = x.dtype, 8 * x.dtype.itemsize
    arithmetic = name == "shift_right_arithmetic" and dtype.kind == "i"
    if isinstance(count, np.ndarray) and count.min() >= 0 and count.max() < bits - 1 and dtype.kind == "i":
        power = (1 << count.astype(np.int64)).astype(dtype)
        if not count.any():
            return x
        if name == "shift_left":
            return apply(builder, "mul", x, power)
        if arithmetic:
            return apply(builder, "div", apply(builder, "and", x, -power), power)

    def shifted(word: Operand, amount: Operand, direction: str = "RIGHT") -> Operand:
        return builder.each("BitShift", word, builder.cast(amount, np.uint64), direction=direction)

    def as_word(value: Operand) -> Operand:
        return builder.cast(builder.cast(value, f"uint{bits}"), np.uint64)

    if count is None:
        word = as_word(x)
        if name == "clz":
            for step in range(bits.bit_length() - 1):
                word = builder.each("BitwiseOr", word, shifted(word, np.asarray(2**step)))
        for width in (1, 2, 4, 8, 16, 32)[: bits.bit_length() - 1]:
            mask = np.asarray((2**64 - 1) // (2**width + 1), np.int64)
            halves = (builder.cast(half, np.int64) for half in (word, shifted(word, np.asarray(width))))
            total = builder.each("Add", *(apply(builder, "and", half, mask) for half in halves))
            word = builder.cast(total, np.uint64)
        ones = builder.cast(word, dtype)
        return apply(builder, "sub", np.asarray(bits, dtype), ones) if name == "clz" else ones
    if isinstance(count, Value):
        low_byte = builder.cast(builder.cast(count, np.uint8), np.int32)
        count = apply(builder, "min", low_byte, np.asarray(63, np.int32))
    else:
        count = np.minimum(count.astype(np.uint8), 63)
    if not arithmetic:
        return builder.cast(shifted(as_word(x), count, "LEFT" if name == "shift_left" else "RIGHT"), dtype)
    sign = apply(builder, "neg", builder.cast(apply(builder, "lt", x, np.zeros((), dtype)), dtype))
    positive = as_word(apply(builder, "xor", x, sign))
    return apply(builder, "xor", builder.cast(shifted(positive, count), dtype), sign)
