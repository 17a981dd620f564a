"""Exact GELU for a target that has no table for it in int16."""

from ....graph import Node
from .builder import FormBuilder, Span

# With `n = clip(x / REACH, -1, 1)`, these give the least largest error of `x * sigmoid(n * (A - n²) * (B + n²))`
# from GELU. It is 5e-5, which is half a step of an int16 range that reaches 3.3.
REACH, A, B = 4.37291128, 7.1221968, 0.97974976
_ROOM = 1.01


def from_sigmoid(b: FormBuilder, node: Node) -> None:
    x, largest = node.inputs[0], _ROOM * (A - 1) * (B + 1)
    near = b.step("MUL", x, 1 / REACH, span=Span(-_ROOM, _ROOM), activation="RELU_N1_TO_1")
    square = b.step("MUL", near, near, span=Span(0, _ROOM))
    falling = b.step("SUB", A, square, span=Span(0, _ROOM * A))
    rising = b.step("ADD", square, B, span=Span(0, _ROOM * (B + 1)))
    slope = b.step("MUL", falling, rising, span=Span(0, largest))
    b.step("MUL", x, b.step("LOGISTIC", b.step("MUL", near, slope, span=Span(-largest, largest))))
    b.finish(node)
