"""The model's inputs and outputs: pinned formats, state that is fed back, and logits."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence

import numpy as np

from ...core.operator import Family
from ...errors import QjaxError
from ...graph import Graph, Tensor
from .feedback import evident_state, possible_state
from .plan import HIGHEST_SCALE, LOWEST_SCALE

Pins = Mapping[int | str, Sequence[object]] | Sequence[object] | None
"""From position or name to `(scale, zero_point)` or `(scale, zero_point, dtype)`. One such tuple alone is
for the first."""


@dataclasses.dataclass(frozen=True)
class Pin:
    scale: float
    zero_point: int
    dtype: np.dtype | None

    def checked(self, tensor: Tensor, dtype: np.dtype) -> tuple[float, int]:
        if dtype.kind == "f":
            raise QjaxError(
                f"{tensor.name} stays in float, so its pin needs a type: (scale, zero_point, 'int8')"
            )
        low, high = (0, 0) if dtype == np.int16 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not low <= self.zero_point <= high:
            raise QjaxError(
                f"the zero point pinned on {tensor.name} is {self.zero_point}, and for {dtype} must be "
                f"from {low} to {high}"
            )
        return self.scale, self.zero_point


def _find(argument: str, tensors: Sequence[Tensor], key: int | str) -> int:
    names = [tensor.name for tensor in tensors]
    if key in names:
        position = names.index(key)
    elif isinstance(key, int) and -len(names) <= key < len(names):
        position = key % len(names)
    else:
        choices = ", ".join(f"{index} or {name!r}" for index, name in enumerate(names))
        raise QjaxError(f"`{argument}` names {key!r}, and must name one of: {choices}")
    if (dtype := tensors[position].dtype).kind != "f":
        raise QjaxError(f"`{argument}` names {names[position]}, whose {dtype} values have no scale")
    return position


def parse_pins(argument: str, tensors: Sequence[Tensor], pins: Pins) -> dict[int, Pin]:
    if pins is None:
        return {}
    entries = pins.items() if isinstance(pins, Mapping) else [(0, pins)]
    return {_find(argument, tensors, key): _parse_pin(argument, given) for key, given in entries}


def with_types(pins: Mapping[int, Pin], planned: Sequence[Tensor]) -> dict[int, Pin]:
    """The pins with the types that they have in a plan, so that wider layers beside them leave those alone."""
    return {
        position: dataclasses.replace(pin, dtype=planned[position].dtype) for position, pin in pins.items()
    }


def _parse_pin(argument: str, given: object) -> Pin:
    if isinstance(given, tuple | list) and len(given) in (2, 3):
        scale, zero_point = given[:2]
        has_type = len(given) == 3
        is_scale = isinstance(scale, numbers.Real) and LOWEST_SCALE <= float(scale) <= HIGHEST_SCALE
        is_type = not has_type or given[2] in ("int8", "uint8", "int16")
        if is_scale and isinstance(zero_point, numbers.Integral) and is_type:
            return Pin(float(np.float32(scale)), int(zero_point), np.dtype(given[2]) if has_type else None)
    raise QjaxError(
        f"`{argument}` has {given!r}, and needs a positive scale, a whole zero point and, if wanted, "
        "'int8', 'uint8' or 'int16': for example (1 / 255, -128)"
    )


def parse_feedback(
    graph: Graph, feedback: Mapping[int | str, int | str] | None, variables: int, version: int
) -> list[tuple[int, int]]:
    """Positions of an input and of an output that may be fed back to it.

    The last inputs and outputs stand for `variables` that the model writes, and are fed back in any case.
    """
    inputs, outputs = (side[: len(side) - variables] for side in (graph.inputs, graph.outputs))
    if feedback is not None:
        pairs = [(_find("feedback", inputs, i), _find("feedback", outputs, o)) for i, o in feedback.items()]
    elif version == 1:
        pairs = possible_state(graph)
    else:
        pairs = evident_state(graph.replace(inputs=inputs, outputs=outputs))
    pairs += [(len(inputs) + index, len(outputs) + index) for index in range(variables)]
    for state, result in ((graph.inputs[i], graph.outputs[o]) for i, o in pairs):
        if state.shape != result.shape:
            raise QjaxError(
                f"{result.name} has shape {result.shape}, so it cannot be fed back to {state.name}, "
                f"which has shape {state.shape}"
            )
    return [(i, o) for i, o in pairs if graph.inputs[i].dtype.kind == "f"]


def logits_of(graph: Graph) -> tuple[Tensor, ...]:
    """For each output, the input of the softmax or sigmoid that it ends in; else the output itself."""
    logits = []
    for output in graph.outputs:
        node = graph.producers.get(output)
        while node and node.operator.family in (Family.CONVERSION, Family.RESHAPE):
            node = graph.producers.get(node.inputs[0])
        logits.append(node.inputs[0] if node and node.operator.gives_probabilities else output)
    if tuple(logits) == graph.outputs:
        raise QjaxError("`logits=True` needs an output that ends in a softmax or a sigmoid, and none does")
    return tuple(logits)
