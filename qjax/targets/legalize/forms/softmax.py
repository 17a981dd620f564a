"""Softmax in int16 from elementwise operators, for a target whose own int16 softmax is not the runtime's.

In int8 a probability is a multiple of 1/256, so attention that is spread over hundreds of tokens rounds away.
"""

from ....graph import Node
from .builder import FormBuilder, Span
from .rows import as_rows, inverse_root, row_maxima, row_sums

FARTHEST = 6.5
"""`exp(-FARTHEST)` rounds to zero in int8."""
ROOM = 2 / 253
"""Two steps. A row's largest score would otherwise lie at the end of each range, and have no gradient."""
LOWEST_MAXIMUM, LEAST_POWER = -1e15, 2.0**-22
"""In float, these make a row that is masked throughout uniform, and not NaN. In integers they change nothing."""


def from_squares(b: FormBuilder, node: Node) -> None:
    """An int8 table gives `exp(d / 2)` for the distance `d` from the row's maximum, and its square has 16 bits."""
    scores, half_beta = as_rows(b, node.inputs[0]), node.attrs["beta"] / 2
    b.notes.softmaxes[node.inputs[0].name] = node
    highest = row_maxima(b, scores)
    # The product has a range of its own, which keeps the constant out of that of the scores.
    like_scores = Span(-1, 1, highest.name, 1)
    highest = b.step("MAXIMUM", b.step("MUL", highest, 1, span=like_scores), LOWEST_MAXIMUM, span=like_scores)
    distances = b.step("SUB", scores, highest, span=Span(-FARTHEST / half_beta, 0))
    halves = Span(-FARTHEST, FARTHEST * ROOM)
    # ELU is `exp(x) - 1` below zero. TFLM has it in int8, where it has no EXP.
    less_one = b.table("ELU", b.step("MUL", distances, half_beta, span=halves), halves, Span(-1, ROOM))
    unit = Span(0, 1.1)
    roots = b.step("ADD", less_one, 1 + LEAST_POWER, span=unit)
    powers = b.step("MUL", roots, roots, span=unit)
    sums = Span(0, 1.05 * scores.shape[-1])
    inverse, _ = inverse_root(b, row_sums(b, powers, 1, sums), sums)
    b.reshape(b.step("MUL", powers, b.step("MUL", inverse, inverse, span=unit)), node.output.shape)
    b.finish(node)
