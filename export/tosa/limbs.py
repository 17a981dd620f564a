"""64-bit and unsigned 32-bit integers, which TOSA lacks, as int32 arrays that each hold 16 bits.

This is what lets any operator's definition be replayed. It is exact and slow, so the operators that NPUs
have hardware for come from rules that never need it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from ..lowering.builder import IN_NUMPY, Inexpressible, Operand, Shape, Value
from .builder import INT32, TosaBuilder

BITS, MASK = 16, 0xFFFF
ZERO = np.zeros((), np.int32)
Limbs = Sequence[Operand]
"""Each from 0 to MASK, the lowest first."""


@dataclasses.dataclass(frozen=True, eq=False)
class Wide(Value):
    limbs: Limbs


@dataclasses.dataclass(frozen=True, eq=False)
class Product(Wide):
    """`(a * b + addend) >> shift` of narrow factors. It gets limbs only if TOSA's MUL cannot give it."""

    factors: tuple[Operand, ...]
    addend: int = 0
    shift: int = 0

    @property
    def is_rounded_q31(self) -> bool:
        return len(self.factors) == 2 and (self.addend, self.shift) == (2**30, 31)


def _factors(x: Operand) -> tuple[Operand, ...]:
    if isinstance(x, Product):
        return () if x.addend or x.shift else x.factors
    if isinstance(x, Value) or not np.array_equal(x, x.astype(INT32)):
        return ()
    return (x.astype(INT32),)


def _as_product(name: str, x: Operand, y: Operand) -> Product | None:
    if name == "mul" and len(_factors(x)) == len(_factors(y)) == 1:
        return Product("", np.broadcast_shapes(x.shape, y.shape), x.dtype, (), _factors(x) + _factors(y))
    if isinstance(x, Product) and not x.shift and not isinstance(y, Value) and y.size == 1:
        if name == "add" and not x.addend:
            return dataclasses.replace(x, addend=y.item())
        if name == "shift_right_arithmetic":
            return dataclasses.replace(x, shift=y.item())
    return None


def _is_wide(dtype: np.dtype) -> bool:
    return dtype in (np.int64, np.uint64, np.uint32, np.uint16)


def _is_zero(x: Operand) -> bool:
    return not isinstance(x, Value) and not np.any(x)


def _is_short_divisor(x: Operand) -> bool:
    return not isinstance(x, Value) and bool(np.all((x > 0) & (x < 2**15)))


_IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    **IN_NUMPY,
    **{"shift_left": np.left_shift, "shift_right_arithmetic": np.right_shift},
    "shift_right_logical": lambda x, count: (x.astype(np.uint32) >> count.astype(np.uint32)).astype(np.int32),
}


class LimbBuilder(TosaBuilder):
    """TOSA's own int48 values are plain `Value`s, which only RESCALE reads."""

    def _narrow(self, name: str, *operands: Operand | int) -> Operand:
        arrays = [np.asarray(x, np.int32) if isinstance(x, int) else x for x in operands]
        if not any(isinstance(x, Value) for x in arrays):
            with np.errstate(over="ignore"):
                return np.asarray(_IN_NUMPY[name](*arrays))
        zeros = [_is_zero(x) for x in arrays]
        if name in ("mul", "and") and any(zeros):
            return arrays[zeros.index(True)]
        if name in ("add", "or", "xor") and any(zeros):
            return arrays[zeros.index(False)]
        return super().apply(name, *arrays)

    def _limbs(self, x: Operand) -> list[Operand]:
        """Of `x` extended to 64 bits."""
        if isinstance(x, Product):
            limbs = functools.reduce(self._product, map(self._limbs, x.factors))
            if x.addend:
                limbs = self._carried(self._pairwise("add", limbs, self._limbs(np.asarray(x.addend))))
            if x.shift:
                count = np.asarray(min(x.shift, 63), INT32)
                limbs = self._shifted("shift_right_arithmetic", limbs, count, signed=True)
            return list(self._wide(limbs, x.dtype, x.shape).limbs)
        if isinstance(x, Wide):
            return list(x.limbs)
        if not isinstance(x, Value):
            return [np.asarray(x.astype(np.int64) >> BITS * i & MASK, np.int32) for i in range(4)]
        x = super().cast(x, INT32)
        high = self._narrow("shift_right_logical", x, BITS)
        sign = self._narrow("and", self._narrow("shift_right_arithmetic", x, 31), MASK)
        return [self._narrow("and", x, MASK), high, sign, sign]

    def _wide(self, limbs: Limbs, dtype: np.dtype, shape: Shape | None = None) -> Wide:
        shape = np.broadcast_shapes(*(x.shape for x in limbs)) if shape is None else shape
        kept = [self.with_rank(x, len(shape)) for x in limbs[: dtype.itemsize // 2]]
        kept += [np.zeros((1,) * len(shape), np.int32)] * (4 - len(kept))
        return Wide("", tuple(shape), dtype, kept)

    def _full(self, x: Operand) -> list[Operand]:
        """Limbs that have the whole shape of `x`."""
        return [self.broadcast(limb, x.shape) for limb in self._limbs(x)]

    def _carried(self, sums: Limbs) -> list[Operand]:
        limbs: list[Operand] = []
        carry: Operand = ZERO
        for total in sums:
            total = self._narrow("add", total, carry)
            limbs.append(self._narrow("and", total, MASK))
            carry = self._narrow("shift_right_arithmetic", total, BITS)
        return limbs

    def _pairwise(self, name: str, a: Limbs, b: Limbs) -> list[Operand]:
        return [self._narrow(name, *pair) for pair in zip(a, b, strict=True)]

    def _select(self, which: Operand, no: Limbs, yes: Limbs) -> list[Operand]:
        return [self._narrow("select_n", which, *pair) for pair in zip(no, yes, strict=True)]

    def _product(self, a: Limbs, b: Limbs) -> list[Operand]:
        sums: list[Operand] = [ZERO] * 5
        for i in range(4):
            for j in range(4 - i):
                product = self._narrow("mul", a[i], b[j])  # TOSA keeps the low 32 bits
                sums[i + j] = self._narrow("add", sums[i + j], self._narrow("and", product, MASK))
                high = self._narrow("shift_right_logical", product, BITS)
                sums[i + j + 1] = self._narrow("add", sums[i + j + 1], high)
        return self._carried(sums[:4])

    def _quotient(self, limbs: Limbs, divisor: Operand) -> list[Operand]:
        """Long division by a number of at most 15 bits."""
        digits: list[Operand] = []
        rest: Operand = ZERO
        for limb in reversed(limbs):
            rest = self._narrow("add", self._narrow("shift_left", rest, BITS), limb)
            digits.append(self.each("INTDIV", rest, divisor))
            rest = self._narrow("sub", rest, self._narrow("mul", digits[-1], divisor))
        return digits[::-1]

    def _less(self, a: Limbs, b: Limbs, signed: bool) -> Operand:
        """The borrow that is left after subtracting."""
        borrow: Operand = ZERO
        for place, pair in enumerate(zip(a, b, strict=True)):
            first, second = (self._narrow("xor", x, 0x8000 if signed and place == 3 else 0) for x in pair)
            difference = self._narrow("add", self._narrow("sub", first, second), borrow)
            borrow = self._narrow("shift_right_arithmetic", difference, 31)
        return self._narrow("lt", borrow, 0)

    def _shifted(self, name: str, limbs: Limbs, count: Operand, signed: bool) -> list[Operand]:
        """By whole limbs, then by bits. The count is below 64."""
        left = name == "shift_left"
        fill: Operand = ZERO
        if signed and name == "shift_right_arithmetic":
            fill = self._narrow("mul", self._narrow("shift_right_logical", limbs[3], 15), MASK)
        line = list(limbs[::-1] if left else limbs)
        for places in (2, 1):
            moves = self._narrow("and", count, BITS * places)
            moved = [*line[places:], *[fill] * places]
            if not _is_zero(moves):
                always = not isinstance(moves, Value) and moves.all()
                line = moved if always else self._select(self._narrow("lt", 0, moves), line, moved)
        bits = self._narrow("and", count, BITS - 1)
        rest = self._narrow("sub", BITS, bits)
        forth, back = ("shift_left", "shift_right_logical") if left else ("shift_right_logical", "shift_left")

        def joined(own: Operand, neighbour: Operand) -> Operand:
            both = self._narrow("or", self._narrow(forth, own, bits), self._narrow(back, neighbour, rest))
            return self._narrow("and", both, MASK)

        line = list(map(joined, line, [*line[1:], fill]))
        return line[::-1] if left else line

    def _count_bits(self, name: str, limbs: Limbs) -> Operand:
        total: Operand = ZERO
        for limb in limbs:
            limb = self.constant(limb)
            if name == "clz":
                zeros = self._narrow("sub", self.each("CLZ", limb), BITS)
                below = self._narrow("select_n", self._narrow("eq", limb, 0), 0, total)
                total = self._narrow("add", zeros, below)
                continue
            for width, mask in ((1, 0x5555), (2, 0x3333), (4, 0x0F0F), (8, 0x00FF)):
                halves = (limb, self._narrow("shift_right_logical", limb, width))
                limb = self._narrow("add", *(self._narrow("and", half, mask) for half in halves))
            total = self._narrow("add", total, limb)
        return total

    def apply(self, name: str, *operands: Operand) -> Operand:
        dtype = operands[-1].dtype
        if not _is_wide(dtype) or name in ("ne", "le"):
            return super().apply(name, *operands)
        if dtype == np.int64 and len(operands) == 2 and (product := _as_product(name, *operands)):
            return product
        shape, signed = np.broadcast_shapes(*(x.shape for x in operands)), dtype.kind == "i"
        zero, one = np.zeros((), dtype), np.ones((), dtype)
        if name == "select_n":
            which, no, yes = operands
            return self._wide(self._select(which, self._limbs(no), self._limbs(yes)), dtype, shape)
        a, b = self._limbs(operands[0]), self._limbs(operands[-1])
        match name:
            case "lt" | "gt":
                less = self._less(a, b, signed) if name == "lt" else self._less(b, a, signed)
                return self.broadcast(self.with_rank(less, len(shape)), shape)
            case "ge":
                return super().apply("not", self.apply("lt", *operands))
            case "eq":
                differs = functools.reduce(functools.partial(self._narrow, "or"), self._pairwise("xor", a, b))
                return self._narrow("eq", differs, 0)
            case "max" | "min":
                takes_second = self.apply("lt" if name == "max" else "gt", *operands)
                return self.apply("select_n", takes_second, *operands)
            case "neg":
                return self.apply("sub", zero, *operands)
            case "abs":
                return self.apply("max", *operands, self.apply("neg", *operands))
            case "sign":
                return self.apply("min", self.apply("max", *operands, -one), one)
            case "div" if _is_short_divisor(operands[1]):
                size = self._quotient(self._limbs(self.apply("abs", operands[0])), b[0])
                return self.apply("mul", self._wide(size, dtype, shape), self.apply("sign", operands[0]))
            case "add" | "sub":
                limbs = self._carried(self._pairwise(name, a, b))
            case "and" | "or" | "xor":
                limbs = self._pairwise(name, a, b)
            case "not":
                limbs = [self._narrow("xor", limb, MASK) for limb in a]
            case "mul":
                limbs = self._product(a, b)
            case "shift_left" | "shift_right_logical" | "shift_right_arithmetic":
                limbs = self._shifted(name, a, self._narrow("min", b[0], 63), signed)
            case "clz" | "population_count":
                limbs = [self._count_bits(name, a[: dtype.itemsize // 2])]
            case _:
                raise Inexpressible(f"the integer profile has no {name} of 64 bits")
        return self._wide(limbs, dtype, shape)

    def cast(self, x: Operand, dtype: DTypeLike) -> Operand:
        dtype = np.dtype(dtype)
        if not isinstance(x, Value) or not (isinstance(x, Wide) or _is_wide(dtype)):
            return super().cast(x, dtype)
        if dtype == np.int64 and not isinstance(x, Wide):
            return Product("", x.shape, dtype, (), (super().cast(x, INT32),))
        if isinstance(x, Product) and dtype == INT32 and x.is_rounded_q31:
            y = self.multiply(x.factors[0], x.factors[1], 31)
            return self.broadcast(self.with_rank(y, x.ndim), x.shape)
        if _is_wide(dtype):
            return self._wide(self._limbs(x), dtype, x.shape)
        if dtype.kind == "b":
            return self.apply("ne", x, np.zeros((), x.dtype))
        low, high, *_ = self._limbs(x)
        word = self._narrow("or", low, self._narrow("shift_left", high, BITS))
        return super().cast(self.broadcast(word, x.shape), dtype)

    def _limbwise(self, x: Operand, move: Callable[[Operand], Operand]) -> Operand:
        if not (_is_wide(x.dtype) and (isinstance(x, Wide) or not isinstance(x, Value))):
            return move(x)
        return self._wide([move(self.constant(limb)) for limb in self._full(x)], x.dtype)

    def reshape(self, x: Operand, shape: Shape) -> Operand:
        move = functools.partial(super().reshape, shape=shape)
        return self._limbwise(x, move) if isinstance(x, Wide) else move(x)

    def transpose(self, x: Operand, order: Sequence[int]) -> Operand:
        return self._limbwise(x, functools.partial(super().transpose, order=order))

    def broadcast(self, x: Operand, shape: Shape) -> Operand:
        return dataclasses.replace(x, shape=shape) if isinstance(x, Wide) else super().broadcast(x, shape)

    def slice(self, x: Operand, starts: Sequence[int], stops: Sequence[int], steps: Sequence[int]) -> Operand:
        return self._limbwise(x, functools.partial(super().slice, starts=starts, stops=stops, steps=steps))

    def take(self, x: Operand, indices: Operand, axis: int) -> Operand:
        return self._limbwise(x, functools.partial(super().take, indices=indices, axis=axis))

    def concatenate(self, parts: Sequence[Operand], axis: int) -> Operand:
        if not any(isinstance(x, Wide) for x in parts):
            return super().concatenate(parts, axis)
        columns = zip(*map(self._full, parts), strict=True)
        return self._wide([self.concatenate(column, axis) for column in columns], parts[0].dtype)

    def pad(self, x: Operand, widths: Sequence[tuple[int, int]], fill: np.ndarray) -> Operand:
        if not isinstance(x, Wide):
            return super().pad(x, widths, fill)
        pairs = zip(self._full(x), self._limbs(fill), strict=True)
        return self._wide([self.pad(limb, widths, np.asarray(part)) for limb, part in pairs], x.dtype)

    def reduce(self, kind: str, x: Operand, axes: Sequence[int]) -> Operand:
        if not isinstance(x, Wide):
            return super().reduce(kind, x, axes)
        for axis in axes:
            if kind == "sum" and x.shape[axis] < 2**15:
                sums = [self.reduce(kind, limb, [axis]) for limb in self._full(x)]
                x = self._wide(self._carried(sums), x.dtype)
            else:
                x = self.reduce_by_halves(kind, x, [axis])
        return x
