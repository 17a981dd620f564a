"""One limit of a target, as data."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping

from ...errors import QjaxError
from ...graph import Node, Tensor
from .spelling import require_operators

Predicate = Callable[..., str | bool | None]
Producers = Mapping[Tensor, Node]


def names(ops: str | Iterable[str]) -> frozenset[str]:
    """Operators' names, from a collection or from text with spaces between them."""
    return frozenset(ops.split() if isinstance(ops, str) else ops)


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """One limit of a target.

    ```python
    Rule(
        "conv.stride",
        "CONV_2D DEPTHWISE_CONV_2D",
        "The stride is 1.",
        lambda node: node.attrs["stride"] == (1, 1) or f"stride is {node.attrs['stride']}, and must be 1",
        fix="pool after a stride-1 convolution",
    )
    ```

    Args:
        id: What findings call it.
        ops: TensorFlow Lite's names of the operators that it is about, or None for all.
        sentence: The limit, in words.
        predicate: Takes a node. It gives True or None if the node keeps the rule, and otherwise False, or
            text with the value found and the value required.
        fix: What to do about a breach.
        needs_scales: Whether the verdict depends on trained scales, so that it is pending until there are
            some. A function says so for each node.
        needs_producers: The predicate also takes a mapping from each tensor to the node that writes it.
        fatal: The target's compiler does not leave such a node to the CPU: it stops, and compiles nothing.
    """

    id: str
    ops: Collection[str] | None
    sentence: str
    predicate: Predicate
    fix: str = ""
    needs_scales: bool | Callable[[Node], bool] = False
    needs_producers: bool = False
    fatal: bool = False

    def __post_init__(self) -> None:
        if not callable(self.predicate):
            raise QjaxError(f"the predicate of rule {self.id} is {self.predicate!r}, and must be a function")
        if self.ops is not None:
            object.__setattr__(self, "ops", names(self.ops))
            require_operators(f"rule {self.id}", self.ops)

    def applies_to(self, node: Node) -> bool:
        return self.ops is None or node.op in self.ops

    def waits(self, node: Node) -> bool:
        return self.needs_scales(node) if callable(self.needs_scales) else self.needs_scales

    def complaint(self, node: Node, producers: Producers | None = None) -> str | None:
        """How a node breaks the rule, if it does."""
        verdict = self.predicate(node, producers or {}) if self.needs_producers else self.predicate(node)
        if isinstance(verdict, str):
            return verdict or None
        return None if verdict is None or verdict else f"it breaks the rule: {self.sentence}"


def rule(
    id: str,
    ops: Collection[str] | None,
    sentence: str | None = None,
    fix: str = "",
    needs_scales: bool | Callable[[Node], bool] = False,
    needs_producers: bool = False,
) -> Callable[[Predicate], Rule]:
    """Decorate a predicate to make it a `Rule`. Its docstring is the sentence, unless one is given.

    ```python
    @rule("conv.stride", "CONV_2D", "The stride is at most 2.", fix="pool after the convolution")
    def stride(node):
        if max(node.attrs["stride"]) > 2:
            return f"stride is {node.attrs['stride']}, and must be at most 2"
    ```

    The arguments are those of `Rule`.
    """

    def decorate(predicate: Predicate) -> Rule:
        stated = sentence or " ".join((predicate.__doc__ or id).split())
        return Rule(id, ops, stated, predicate, fix, needs_scales, needs_producers)

    return decorate
