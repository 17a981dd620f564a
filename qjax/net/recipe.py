"""The record in `params` of what they were calibrated for.

It is one more entry of `params["ranges"]`, and what it says lies in its keys. So it can be read under `jit`,
no optimizer changes it, and it goes wherever a tree of arrays goes.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from urllib.parse import quote, unquote

import jax
import numpy as np

from ..errors import QjaxError
from ..graph import Graph, Tensor
from ..typing import Params, PyTree
from .formats import VERSION, Decision, Formats, Patterns
from .plan.plan import Plan, Range
from .prepare.growth import Growth
from .prepare.ranges import Entry
from .trees import by_path

KEY = "qjax_recipe"
_CONVERT = "convert it with `params = training.calibrate(net, batches, params=params)`"


@dataclasses.dataclass(frozen=True)
class Recipe:
    formats: Formats | None
    """None in version 1, which kept no record."""
    statistics: str | None = None
    """A digest of BatchNorm's running statistics, if the model has any."""

    @property
    def version(self) -> int:
        return 1 if self.formats is None else self.formats.version

    @classmethod
    def of(cls, params: Params) -> "Recipe":
        """The recipe of calibrated `params`."""
        entry = params.get("ranges", {}).get(KEY)
        if entry is None:
            return cls(None)
        facts = {name: value for name, _, value in (key.partition("=") for key in entry)}
        if facts.get("version") != str(VERSION):
            raise QjaxError(
                f"`params` has format version {facts.get('version')}, and this qjax reads up to version "
                f"{VERSION}: use the qjax that wrote it"
            )
        formats = Formats(_read_patterns("weights", facts), _read_patterns("activations", facts))
        return cls(formats.with_decisions(_read_decisions(facts)), facts.get("statistics"))


def completed(
    plan: Plan,
    entries: Mapping[str, Entry],
    constants: Mapping[Tensor, np.ndarray],
    statistics: PyTree,
    silent: Sequence[Range] = (),
) -> dict[str, Entry]:
    """`params["ranges"]` from fresh entries: with what growth is measured from, and with the recipe."""
    if plan.formats.version == 1:
        return dict(entries)
    return {**Growth(plan).references(entries, constants, silent), KEY: _entry(plan.formats, statistics)}


def _entry(formats: Formats, statistics: PyTree) -> dict[str, np.ndarray]:
    keys = ["unit", f"version={formats.version}"]
    for patterns in (formats.weights, formats.activations):
        keys.append(f"{patterns.argument}={patterns.default}")
        # Patterns are numbered, since the later of two wins a tie and JAX sorts keys.
        for number, (pattern, name) in enumerate(patterns.patterns.items()):
            keys.append(f"{patterns.argument} {number} {quote(pattern)}={name}")
    keys += [f"decided {one.kind} {quote(one.place)}={quote(one.value)}" for one in formats.decisions]
    record = {key: np.ones((), np.float32) for key in keys}
    if (found := digest(statistics)) is not None:
        record[f"statistics={found}"] = _sizes(statistics)
    return record


def require_formats(params: Params, formats: Formats, graph: Graph) -> None:
    """Refuses `params` that were calibrated for other formats of any layer of the float `graph`."""
    found = Recipe.of(params).formats
    if found is not None and (difference := found.difference(formats, graph)):
        raise QjaxError(
            f"`params` was calibrated for {difference}\n"
            f"  fix: {_CONVERT}, or trace with {found.weights}, {found.activations}"
        )
    if found is not None and found.decisions and found.decisions != formats.decisions:
        for node in graph.nodes:
            if (
                node.outputs
                and not formats.leaves_open(node)
                and found.dtype_of(node) != formats.dtype_of(node)
            ):
                raise QjaxError(
                    f"`params` has {found.dtype_of(node)} activations in {node.name}, as calibration chose, and "
                    f"this net names {formats.dtype_of(node)}\n  fix: {_CONVERT}, or leave out `activations`"
                )


def require_statistics(params: Params, statistics: PyTree, its_digest: str | None) -> None:
    found = Recipe.of(params)
    if found.version > 1 and found.statistics != its_digest:
        raise QjaxError(
            "`params` was calibrated with other BatchNorm statistics than this net's model has, and does not "
            f"hold them: {_statistics_difference(params, statistics)}\n"
            "  fix: reopen a saved net with `training.restore(path, net)`, or pass its statistics to "
            f"`net.with_stats`. To keep this model's, {_CONVERT}"
        )


def require_entries(plan: Plan, entries: Mapping[str, Entry]) -> None:
    """Refuses ranges that were not calibrated for this plan."""
    if plan.range_names and not entries:
        raise QjaxError(
            "`params` has no ranges: calibrate first, with `params = qjax.training.calibrate(net, batches)`, "
            "or reopen a saved net with `training.restore`"
        )
    if KEY not in entries and any("bound" in entry or "norm" in entry for entry in entries.values()):
        raise QjaxError(f"`params['ranges']` has lost its entry {KEY!r}: restore it whole, or {_CONVERT}")
    for name in plan.range_names:
        if name not in entries:
            raise QjaxError(
                f"`params` has no range for {name}, so it is from a net with another target, other pins or other "
                f"formats: {_CONVERT}"
            )
    for tensor, weights in plan.weights.items():
        entry = entries[tensor.name]
        channels = 1 if weights.axis is None else tensor.shape[weights.axis]
        if np.size(entry["scale"]) != channels:
            raise QjaxError(
                f"`params` has {np.size(entry['scale'])} scale(s) for {tensor.name}, and this net needs "
                f"{channels}: {_CONVERT}"
            )
        if plan.formats.version == 1 and weights.max_magnitude < 127 and _spans_eight_bits(entry):
            raise QjaxError(
                f"`params` was calibrated for int8 weights in {tensor.name}, and not narrower: {_CONVERT}"
            )


def _spans_eight_bits(entry: Entry) -> bool:
    """Without a recipe only the values can tell."""
    if isinstance(entry["peak"], jax.core.Tracer):
        return False
    return np.allclose(np.asarray(entry["peak"]), 127 * np.asarray(entry["scale"]), rtol=1e-4, atol=0)


class _Uncalibrated(dict[str, Entry]):
    """Empty ranges. Flax restores only the keys that a template has, and into this one restores them all."""


jax.tree_util.register_pytree_with_keys(
    _Uncalibrated,
    lambda entries: (
        [(jax.tree_util.DictKey(key), entries[key]) for key in sorted(entries)],
        tuple(sorted(entries)),
    ),
    lambda keys, values: _Uncalibrated(zip(keys, values, strict=True)),
)


@functools.cache
def _tell_flax() -> None:
    from flax import serialization  # It takes most of a second, so `import qjax` leaves it out.

    serialization.register_serialization_state(_Uncalibrated, dict, lambda _, stored: stored)


def uncalibrated() -> dict[str, Entry]:
    _tell_flax()
    return _Uncalibrated()


def _read_patterns(argument: str, facts: Mapping[str, str]) -> Patterns:
    numbered = [(*key.split(" ")[1:], name) for key, name in facts.items() if key.startswith(f"{argument} ")]
    in_order = sorted(numbered, key=lambda row: int(row[0]))
    return Patterns(argument, facts[argument], {unquote(pattern): name for _, pattern, name in in_order})


def _read_decisions(facts: Mapping[str, str]) -> list[Decision]:
    rows = [(*key.split(" ")[1:], value) for key, value in facts.items() if key.startswith("decided ")]
    return [Decision(kind, unquote(place), unquote(value)) for kind, place, value in rows]


def _in_order(statistics: PyTree) -> dict[str, np.ndarray]:
    leaves = {"/".join(path): leaf for path, leaf in by_path(statistics).items()}
    return {path: np.asarray(leaves[path], "<f4") for path in sorted(leaves)}


def digest(statistics: PyTree) -> str | None:
    arrays = [values.tobytes() for values in _in_order(statistics).values()]
    return hashlib.sha256(b"".join(arrays)).hexdigest()[:12] if arrays else None


def _sizes(statistics: PyTree) -> np.ndarray:
    return np.array([np.abs(values).mean() for values in _in_order(statistics).values()], np.float32)


def _statistics_difference(params: Params, statistics: PyTree) -> str:
    """Where `statistics` differ from those of the recipe, as far as its leaves show."""
    record, paths, ours = params["ranges"][KEY], list(_in_order(statistics)), _sizes(statistics)
    theirs = next((leaf for key, leaf in record.items() if key.startswith("statistics=")), None)
    if theirs is not None and not isinstance(theirs, jax.core.Tracer) and np.shape(theirs) == ours.shape:
        theirs = np.asarray(theirs) / np.asarray(record["unit"])
        for index in np.flatnonzero(~np.isclose(theirs, ours, rtol=1e-4, atol=0)):
            return f"{paths[index]} had a mean size of {theirs[index]:.4g}, and here has {ours[index]:.4g}"
    return f"one or more of {', '.join(paths[:4])}{' and the rest' if len(paths) > 4 else ''}"
