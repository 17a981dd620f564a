"""The exact forms, by the warning that each answers."""

import collections
import dataclasses
from collections.abc import Callable

from qjax.graph import Node
from qjax.targets.legalize.rewrites import Rewriter, Strategy
from qjax.targets.legalize.rewrites.builder import Result
from qjax.targets.rules.rule import names

Emit = Callable[[Rewriter, Node], Result]


@dataclasses.dataclass(frozen=True)
class Form:
    strategy: Strategy
    for_vela_only: bool
    """Its scales make up for Vela's rounding. It is exact on the NPU, whatever the warnings say of its nodes."""


FORMS: dict[str, list[Form]] = collections.defaultdict(list)
"""By the id of the warning. The cheaper ones come first."""


def form(
    warnings: str, ops: str | frozenset[str], description: str, for_vela_only: bool = False
) -> Callable[[Emit], Emit]:
    def register(emit: Emit) -> Emit:
        for warning in warnings.split():
            FORMS[f"differs.{warning}"].append(Form(Strategy(names(ops), description, emit), for_vela_only))
        return emit

    return register
