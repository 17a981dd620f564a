"""Changes that might bring a net nearer to its float model. Each is calibrated and measured before it is advised."""

import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence

from qjax.errors import QjaxWarning
from qjax.graph import Graph, Node
from qjax.net import Net
from qjax.net.formats import FLOAT, Formats, Patterns, weights_of
from qjax.net.plan.plan import Range
from qjax.net.steps import narrow_weights
from qjax.training import Evaluation, calibrate, evaluate
from qjax.training.analysis.attribution import Attribution
from qjax.training.calibration.calibrate import LOGGER
from qjax.training.precision.choices import Layers, stays_on_npu, traced_again, with_patterns
from qjax.typing import Params, PyTree

GOOD_DB = 30.0
"""If every channel has this much, nothing is tried."""
GAIN_DB, CHANNEL_GAIN_DB, LOST_DB = 1.0, 3.0, 6.0
MOST_NAMED, MOST_OF_THE_ERROR = 4, 0.9
"""A change names the few largest causes, until they make up this share of the error."""
PROMISING = 0.2
"""Taking away less than this share of the error cannot gain 1 dB."""


@dataclasses.dataclass(frozen=True)
class Change:
    action: str
    """As it follows "with"."""
    code: str = ""
    formats: Formats | None = None
    """None if they stay."""
    layers: frozenset[str] = frozenset()
    """Those that it widens, if it singles some out."""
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
    changes = [Change("ranges from this data", "training.calibrate(net, batches, params=params)")]
    widenings = list({one.code: one for found in blamed for one in _widenings(planned, found)}.values())
    # A net with decisions needs them made anew for other formats, which is too slow to do often.
    changes += widenings[:1] if planned.plan.formats.decisions else widenings
    asked = net.plan.formats.activations
    if asked.names_default and asked.default == "int8" and not planned.calibrated:
        left_open = Formats(planned.plan.formats.weights, Formats.parse("int8", None).activations)
        action = "types that calibration chooses"
        changes.append(Change(action, "activations=None", left_open, repair=True))
    tried: list[Tried] = []
    for change in changes:
        if change.formats is None or stays_on_npu(planned, change.formats):
            other = planned if change.formats is None else traced_again(planned, change.formats)
            with _quietly():
                calibrated = calibrate(other, batches, params=params, repair=change.repair)
            after = evaluate(other, calibrated, batches)
            # Every change is calibrated anew, so it must also do better than that alone, which comes first.
            helps = all(_is_better(after, rival) for rival in (before, *(one.after for one in tried[:1])))
            tried.append(Tried(change, other.freeze(calibrated), before, after, helps))
    return tried


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """What calibration says of a trial would read as if it were of the user's net."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    LOGGER.addFilter(drop)
    try:
        with warnings.catch_warnings(action="ignore", category=QjaxWarning):
            yield
    finally:
        LOGGER.removeFilter(drop)


def _is_better(after: Evaluation, before: Evaluation) -> bool:
    gain, in_channel = after.db - before.db, after.worst_db - before.worst_db
    # A channel that is lost already, such as a probability that stays near zero, moves by chance.
    if gain < -GAIN_DB or (in_channel < -GAIN_DB and before.worst_db > LOST_DB):
        return False
    return gain >= GAIN_DB or (in_channel >= CHANNEL_GAIN_DB and after.worst_db > LOST_DB)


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
        wide = layers.around(net.plan, coarse) & layers.widenable if coarse else frozenset()
        activations = layers.int16_patterns(formats, layers.names if len(coarse) > MOST_NAMED else wide)
        changed = with_patterns(formats.with_decisions(()), weights, activations)
        pairs = (changed.weights, formats.weights), (changed.activations, formats.activations)
        if differing := [new for new, old in pairs if new != old]:
            what = " and ".join(patterns.argument for patterns in differing)
            code = ", ".join(_argument(patterns, bool(formats.decisions)) for patterns in differing)
            named = frozenset() if max(len(narrow), len(coarse)) > MOST_NAMED else heavy | wide
            yield Change(f"wider {what}", code, changed, named, repair=bool(formats.decisions))


def _argument(patterns: Patterns, decided: bool) -> str:
    """As it is given to `trace`. Naming the default would keep calibration from deciding."""
    if decided and patterns.argument == "activations" and not patterns.names_default:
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
