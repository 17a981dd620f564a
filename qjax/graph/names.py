"""Names that tell tensors apart. Ranges are stored under them, and Vela reports by them."""

import dataclasses
import re
from collections.abc import Iterable

from .ir import Node, Tensor

LONGEST = 64
"""Characters. Beyond this a name loses its outer scopes."""
_PYTHON_PACKAGE = re.compile(r"(?<![^/])(?:[a-z_]\w*\.)+(?=_?[A-Z])")
"""What stands before the class in `torch.nn.modules.linear.Linear_fc`."""


class Names:
    """Hands out each name once, and numbers the repeats: `conv`, `conv_2`, `conv_3`.

    Args:
        taken: Names that are in use already.
        reserved: Names that will be asked for later, so that no repeat may be given one.
        first: The number of the first repeat.
    """

    def __init__(self, taken: Iterable[str] = (), reserved: Iterable[str] = (), first: int = 2) -> None:
        self._taken, self._reserved, self._first = set(taken), set(reserved), first
        self._next: dict[str, int] = {}

    def unique(self, wanted: str) -> str:
        name = wanted
        while not name or name in self._taken or (name != wanted and name in self._reserved):
            number = self._next.get(wanted, self._first)
            self._next[wanted] = number + 1
            name = f"{wanted or 'tensor'}_{number}"
        self._taken.add(name)
        return name


def unique_names(tensors: Iterable[Tensor]) -> dict[Tensor, str]:
    """Each tensor's name, with a number where an earlier tensor has it."""
    tensors = list(tensors)
    names = Names(reserved=(tensor.name for tensor in tensors), first=1)
    return {tensor: names.unique(tensor.name) for tensor in tensors}


def renamed_apart(tensors: Iterable[Tensor], settled: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """A copy with a name of its own for each of `tensors` but those that are `settled`, which keep theirs."""
    settled = set(settled)
    names = Names(taken=(tensor.name for tensor in settled))
    return {t: dataclasses.replace(t, name=names.unique(t.name)) for t in tensors if t not in settled}


def shortened(name: str) -> str:
    """The first of the names that are joined by semicolons, or its inner scopes if that is still long."""
    name = name.partition(";")[0]
    if len(name) <= LONGEST:
        return name
    name = _PYTHON_PACKAGE.sub("", name[-16 * LONGEST :])
    if len(name) <= LONGEST:
        return name
    return name[-LONGEST - 1 :].partition("/")[2] or name[-LONGEST:]


def with_names_shortened(message: str, node: Node) -> str:
    """A message about a node, in which its tensors have short names if a converter gave them long ones."""
    long = {tensor.name for tensor in node.tensors if ";" in tensor.name or node.alias}
    for name in sorted(long, key=len, reverse=True):
        message = message.replace(name, shortened(name))
    return message
