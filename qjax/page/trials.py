"""Changes that might bring a net nearer to its float model. Each is calibrated and measured before it is advised."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from qjax.graph import Graph, Node
from qjax.net import Net
from qjax.net.formats import FLOAT, Formats, Patterns, weights_of
from qjax.net.plan.plan import Range
from qjax.net.steps import narrow_weights
from qjax.training import Evaluation, calibrate, evaluate
from qjax.training.analysis.attribution import Attribution
from qjax.training.precision.choices import Layers, stays_on_npu, traced_again, with_patterns
from qjax.typing import Params, PyTree

GOOD_DB = 30.0
"""If every channel has this much, nothing is tried."""
GAIN_DB, CHANNEL_GAIN_DB = 1.0, 3.0
MOST_NAMED, MOST_OF_THE_ERROR = 4, 0.9
"""A change names the few largest causes, until they make up this share of the error."""
PROMISING = 0.2
"""Taking away less than this share of the error cannot gain 1 dB."""


@dataclasses.dataclass(frozen=True)
class Change:
    action: str
    """What the user would do, as a sentence."""
    code: str = ""
    formats: Formats | None = None
    """None if they stay."""
    layers: frozenset[str] = frozenset()
    """Those that it widens."""
    repair: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Tried:
    change: Change
    graph: Graph
    before: Evaluation
    after: Evaluation
    helps: bool


def tried_changes(
    net: Net, params: Params, batches: Sequence[PyTree], blamed: Sequence[Attribution]
) -> list[Tried]:
    """`net` has the user's own formats. `blamed` has the causes at all outputs, and perhaps in one channel."""
    planned = net.for_params(params)
    before = evaluate(planned, params, batches)
    if min(before.db, before.worst_db) >= GOOD_DB or not before.varied:
        return []
    changes = [Change("Calibrate on data like this:", "training.calibrate(net, batches, params=params)")]
    changes += {change.code: change for found in blamed for change in _widenings(planned, found)}.values()
    asked = net.plan.formats.activations
    if asked.names_default and asked.default == "int8" and not planned.calibrated:
        left_open = Formats(planned.plan.formats.weights, Formats.parse("int8", None).activations)
        action = "Let calibration choose the types: trace without"
        changes.append(Change(action, "activations=", left_open, repair=True))
    tried: list[Tried] = []
    for change in changes:
        if change.formats is None or stays_on_npu(planned, change.formats):
            other = planned if change.formats is None else traced_again(planned, change.formats)
            calibrated = calibrate(other, batches, params={"model": params["model"]}, repair=change.repair)
            after = evaluate(other, calibrated, batches)
            # Every change is calibrated anew, so it must also do better than that alone, which comes first.
            helps = all(_is_better(after, rival) for rival in (before, *(one.after for one in tried[:1])))
            tried.append(Tried(change, other.freeze(calibrated), before, after, helps))
    return tried


def _is_better(after: Evaluation, before: Evaluation) -> bool:
    in_channel = after.worst_db >= before.worst_db + CHANNEL_GAIN_DB and after.db > before.db - GAIN_DB
    return after.db >= before.db + GAIN_DB or in_channel


def _widenings(net: Net, attribution: Attribution) -> Iterator[Change]:
    """Wider formats for the largest causes; and for all layers, where the error is spread over many."""
    layers, formats, errors = Layers(net), net.plan.formats, attribution.by_range()
    for parts in (_largest(errors, most) for most in (1, MOST_NAMED, len(errors))):
        if sum(map(errors.__getitem__, parts)) < PROMISING * sum(errors.values()):
            continue
        narrow = [part for part in parts if isinstance(part, Node) and narrow_weights(net.plan, [part])]
        heavy = layers.around(net.plan, narrow)
        weights = dict.fromkeys(sorted(heavy), "int8")
        if len(narrow) > MOST_NAMED:
            given = {"*": formats.weights.default, **formats.weights.patterns}
            weights = {pattern: "int8" for pattern, name in given.items() if name != FLOAT}
        coarse = [] if net.calibrated else list(filter(_has_eight_bit_activations, parts))
        wide = layers.names if len(coarse) > MOST_NAMED else layers.around(net.plan, coarse)
        changed = with_patterns(formats, weights, layers.int16_patterns(formats, wide))
        pairs = (changed.weights, formats.weights), (changed.activations, formats.activations)
        if differing := [new for new, old in pairs if new != old]:
            what = " and ".join(patterns.argument for patterns in differing)
            code = ", ".join(_argument(patterns, changed) for patterns in differing)
            yield Change(f"Trace with wider {what}:", code, changed, heavy | wide)


def _argument(patterns: Patterns, formats: Formats) -> str:
    """As it is given to `trace`. Naming the default would keep calibration from deciding as it has."""
    if patterns is formats.activations and formats.decisions and patterns.default == "int8":
        return f"activations={dict(patterns.patterns)}"
    return str(patterns)


def _largest(errors: Mapping[Range | Node, float], most: int) -> list[Range | Node]:
    """`errors` has the largest first."""
    parts: list[Range | Node] = []
    left = MOST_OF_THE_ERROR * sum(errors.values())
    for part, error in errors.items():
        if len(parts) < most and left > 0:
            parts.append(part)
            left -= error
    return parts


def _has_eight_bit_activations(part: Range | Node) -> bool:
    """A constant that is no weight has the type of its layer's activations."""
    if isinstance(part, Node):
        return not weights_of(part) and part.output.dtype.itemsize == 1
    return part.dtype.itemsize == 1
