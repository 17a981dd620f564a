"""How an ONNX operator is given its meaning in JAX."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import TypeVar

from jax import Array

from qjax.typing import PyTree

Function = Callable[..., Array]
F = TypeVar("F", bound=Callable[..., PyTree])


class Unsupported(Exception):
    """An operator is used in a way that qjax cannot read. The argument says which, as in "with mode 'x'"."""


@dataclasses.dataclass(frozen=True)
class Definition:
    function: Callable[..., PyTree]
    """Takes the node's inputs by position, with None for an absent one, and its attributes by name. So an
    attribute that a later opset made an input is one parameter. It may also ask for `opset`, and for
    `output_count`. It gives an array, a list for a sequence, or a tuple for several outputs."""
    static: frozenset[str]
    """The inputs that must be constants, such as shapes. They arrive as Python numbers and lists."""
    parameters: tuple[str, ...]

    def is_static(self, position: int) -> bool:
        return position < len(self.parameters) and self.parameters[position] in self.static


DEFINITIONS: dict[str, Definition] = {}


def define(names: str, static: str = "") -> Callable[[F], F]:
    """Decorate a function to make it the meaning of the operators in `names`."""

    def register(function: F) -> F:
        parameters = tuple(inspect.signature(function).parameters)
        DEFINITIONS.update(
            dict.fromkeys(names.split(), Definition(function, frozenset(static.split()), parameters))
        )
        return function

    return register
