"""Describes runs of operators to the kernels, and plans the memory between them."""

import ctypes
import enum
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..core.operator import Call
from ..fixedpoint.rounding import wide
from ..fixedpoint.scales import namespace
from ..typing import Array
from .library import Library
from .views import View

Integers = Array | int
Pair = Sequence[int]
Image = Sequence[int]
"""Height, width and channels. Element-wise steps see a tensor as (size, 1, 1)."""


class Kind(enum.IntEnum):
    CONVOLUTION = 0
    DEPTHWISE = 1
    ADD = 2
    MAX_POOL = 3
    AVERAGE_POOL = 4
    MEAN = 5
    PAD = 6
    TABLE = 7
    MULTIPLY = 8
    SOFTMAX = 9
    JOIN = 10
    RESIZE = 11
    SUM = 12
    MOVE = 13
    MATMUL = 14
    ANY_ADD = 15
    ANY_MULTIPLY = 16
    SQUARED_DIFFERENCE = 17
    MAXIMUM = 18
    MINIMUM = 19
    CONVOLUTION16 = 20
    DEPTHWISE16 = 21
    REQUANTIZE = 22
    INTERPOLATE = 23
    LOGISTIC = 24
    TANH = 25
    INVERSE_ROOT = 26
    TABLE16 = 27


@dataclass(frozen=True, eq=False)
class Step:
    """One operator on one sample. The first group of fields is `Description` in kernels/step.h."""

    kind: Kind
    input: Image
    output: Image
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    before: Pair = (0, 0)
    """Padding above and to the left; the output's size implies the rest."""
    unsigned_input: bool = False
    unsigned_output: bool = False
    unsigned_weights: bool = False
    in_float64: bool = False
    """The multiplier and the shift are the low and the high word of a float64 factor."""
    second_size: int = 0
    """Bytes of the second operand. In ADD and MULTIPLY it repeats along the first."""
    constant_second: bool = False
    """That operand is `weights`."""
    constant_input: bool = False
    """The first operand is `weights`."""
    input_width: int = 1
    """Bytes of an element."""
    second_width: int = 1
    output_width: int = 1
    wide_sums: bool = False
    """Products are summed in 48 bits, and the bias has as many."""
    transposed: tuple[bool, bool] = (False, False)
    """For each operand of a product of matrices."""
    view: View = field(default_factory=View)

    # `Numbers` in kernels/step.h. In training, these and all below are traced.
    input_zero: Integers = 0
    second_zero: Integers = 0
    """Of the weights, or of the second operand."""
    output_zero: Integers = 0
    bounds: tuple[Integers, Integers] = (-128, 127)
    addend_rescaling: Sequence[Integers] = (0, 0, 0, 0)
    """Multiplier and shift for each addend. A negative multiplier subtracts."""

    bias: Integers = 0
    multiplier: Integers = 0
    shift: Integers = 0
    weights: Array = field(default_factory=lambda: np.zeros(1, np.int8))
    """OHWI for a convolution, HWC for a depthwise one, a table, or a constant operand."""

    @property
    def output_bytes(self) -> int:
        return math.prod(self.output) * self.output_width

    def rescaled(self, multiplier: Integers, shift: Integers) -> "Step":
        return replace(self, multiplier=multiplier, shift=shift)

    def description(self) -> list[int]:
        # 255 less a zero point of 0 is the one weight that two int8 terms cannot hold.
        two_terms = isinstance(self.second_zero, int | np.ndarray | np.integer) and np.all(self.second_zero)
        unsigned_terms = 2 if two_terms else 3
        weight_terms = unsigned_terms if self.unsigned_weights else 0
        window = (*self.kernel, *self.stride, *self.dilation, *self.before)
        types = (self.unsigned_input, self.unsigned_output, weight_terms)
        operands = (self.second_size, self.constant_second, self.constant_input)
        widths = (self.input_width, self.second_width, self.output_width, self.wide_sums)
        layout = (*operands, *widths, *self.transposed, *self.view.fields())
        return [self.kind, *self.input, *self.output, *window, *types, self.in_float64, *layout]

    def numbers(self) -> Array:
        scalars = (self.input_zero, self.second_zero, self.output_zero, *self.bounds, *self.addend_rescaling)
        parts = [(value, 1) for value in scalars]
        parts += [(value, self.output[2]) for value in (self.bias, self.multiplier, self.shift)]
        if self.wide_sums:
            parts.append((wide(self.bias) >> 32, self.output[2]))
        xp = namespace(*(value for value, _ in parts))
        return xp.concatenate([xp.broadcast_to(_flat_int32(value), (size,)) for value, size in parts])


Constants = Sequence[Array | None]
"""For each operand, its value if all samples share it. None where it changes with the sample, or is absent."""

Plan = Callable[[], Step]
"""Makes a step. That costs more than choosing it, and needs the call to be valid."""


def plain_step(call: Call, kind: Kind, image: Image, output: Image, **fields: Any) -> Step:
    """A step with the types, zero points and bounds of a call."""
    return Step(
        kind,
        image,
        output,
        unsigned_input=call.input.dtype == np.uint8,
        unsigned_output=call.output.dtype == np.uint8,
        input_width=call.input.dtype.itemsize,
        output_width=call.output.dtype.itemsize,
        input_zero=call.input.zero_point,
        output_zero=call.output.zero_point,
        bounds=call.bounds(),
        **fields,
    )


def _flat_int32(value: Integers) -> Array:
    return namespace(value).asarray(value).astype(np.int32).reshape(-1)


@dataclass(frozen=True, eq=False)
class Link:
    """A step, and the tensors that it reads and writes, under any names."""

    step: Step
    inputs: tuple[Hashable, ...]
    output: Hashable


def outline(links: Sequence[Link], buffers: Sequence[Hashable]) -> np.ndarray:
    """The run as `Outline` in kernels/program.h. Tensors that are not among `buffers` share an arena."""
    last_use = {name: index for index, link in enumerate(links) for name in link.inputs}
    places = {name: (index, 0) for index, name in enumerate(buffers)}
    live: list[tuple[int, int, int]] = []  # Start, end and last use.
    arena = 0
    fields: list[int] = []
    for index, link in enumerate(links):
        if link.output not in places:
            live = sorted(span for span in live if span[2] >= index)
            size = -(-link.step.output_bytes // 64) * 64
            start = 0
            for taken, end, _ in live:
                if start + size <= taken:
                    break
                start = end
            live.append((start, start + size, last_use.get(link.output, index)))
            places[link.output] = (-1, start)
            arena = max(arena, start + size)
        for name in (link.inputs[0], link.inputs[-1], link.output):
            fields += places[name]
        fields += link.step.description()
    return np.array([len(links), arena, *fields], np.int32)


def pack(library: Library, links: Sequence[Link], buffers: Sequence[Hashable]) -> np.ndarray:
    """The run with its weights in the kernels' own layout: the first argument of `qjax_run`."""
    described = outline(links, buffers)
    arrays = [np.ascontiguousarray(a) for link in links for a in (link.step.numbers(), link.step.weights)]
    addresses = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    program = np.zeros(library.functions.qjax_pack(described.ctypes.data, None, None) // 4, np.int32)
    library.functions.qjax_pack(described.ctypes.data, addresses, program.ctypes.data)
    return program
