"""The model's own gradient rules, kept beside a graph that has no operator for them.

Only a model that has a rule is read onto a tape. `paths.py` decides where that is replayed.
"""

import dataclasses
from collections.abc import Collection, Hashable, Mapping, Sequence

from jax.extend import core

from ..jaxpr.reading import Position, Reader, Visit
from ..jaxpr.terms import Term, live_terms, type_of
from ..lower.building import Built
from ..lower.views import View
from ..models.model import Model
from ..models.tracing import input_terms
from .own_rules import Rule, rules_in
from .tape import TapeReader


@dataclasses.dataclass(frozen=True, eq=False)
class GradientRules:
    """Empty where the graph's operators give the model's gradient by themselves."""

    found: Sequence[Rule] = ()
    """Those that the model states."""
    model: Model | None = None
    outputs: Sequence[Term] = ()
    """The end of the tape."""
    results: Collection[Term] = ()
    """The terms that rules give."""
    views: Mapping[Term, View] = dataclasses.field(default_factory=dict)
    """Where the traced graph holds terms of the tape, operands first."""
    replays_all: bool = False
    """No node's own gradient is used."""
    refusal: str | None = None
    """Why the rules cannot be kept, if they cannot."""

    def refused(self, cause: str, fix: str) -> "GradientRules":
        suspects = [rule for rule in self.found if rule.kind != "stop_gradient"] or self.found
        places = "\n".join(f"{rule.source}  {rule.kind}" for rule in suspects)
        which = "this gradient rule" if len(suspects) == 1 else "one of these gradient rules"
        return dataclasses.replace(self, refusal=f"{places}: qjax cannot keep {which}: {cause}\n  fix: {fix}")


def read_rules(
    model: Model, jaxpr: core.ClosedJaxpr, args: Sequence[Term], reader: Reader, built: Built, caller: str
) -> GradientRules:
    """The rules in a jaxpr that `reader` has read from `args`, the leaves and then the inputs, into `built`."""
    rules = rules_in(reader, model)
    if not rules:
        return GradientRules()
    given = [term for term in args if term.live]
    inputs, tape = input_terms(given, caller), _RuleReader(reader, rules)
    tape.twins.update(zip(inputs, given, strict=True))
    outputs = tape.read(jaxpr, [*args[: -len(given)], *inputs], caller)
    twins = {term: tape.twins[term] for term in live_terms(outputs) if term in tape.twins}
    stated = [rule for rule in dict.fromkeys(rules.values()) if rule.kind != "subgradient"]
    return GradientRules(stated, model, outputs, tape.rules, built.views(inputs, twins))


class _RuleReader(TapeReader):
    def __init__(self, earlier: Reader, rules: Collection[Position]) -> None:
        super().__init__(earlier)
        self._rule_positions = rules
        self._equal: dict[Hashable, list[Term]] = {}

    def _whole(self, visit: Visit) -> list[Term]:
        """Equal equations become one, but for rules: to clip a sum of gradients is not to clip each."""
        results = super()._whole(visit)
        if visit.position in self._rule_positions:
            self.rules.update(results)
            return results
        operands, twins = tuple(arg.key for arg in visit.args), tuple(self._earlier.results[visit.position])
        types = tuple(type_of(variable).dtype for variable in visit.equation.outvars)
        return self._equal.setdefault((visit.name, operands, twins, types), results)

    def _row(self, x: Term, turn: int) -> Term:
        row = super()._row(x, turn)
        if x in self.twins:
            self.twins.setdefault(row, super()._row(self.twins[x], turn))
        return row
