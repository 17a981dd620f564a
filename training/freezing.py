"""Which leaves of `params` train, and which moving ranges move."""

import collections
import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, KeyPath, keystr

from qjax.errors import QjaxError
from qjax.graph import Node, Tensor
from qjax.net.formats import Patterns
from qjax.net.net import Net
from qjax.net.prepare import moving
from qjax.net.prepare import ranges as range_entries
from qjax.net.recipe import Recipe
from qjax.net.trees import first_difference
from qjax.typing import Params, PyTree

from .runs.description import constants_of
from .runs.step import Loss
from .runs.trees import Tree, is_params, made_up_like

Part = TypeVar("Part")
Frozen = str | Collection[str] | Mapping[str, bool]
"""Patterns of layers that do not train. In a mapping, False makes an exception."""


def trainable(params: Tree, ranges: str = "learned", *, frozen: Frozen = (), net: Net | None = None) -> Tree:
    """A tree like `params` that is True for each leaf that `fit` would train, for a loop of your own.

    ```python
    mask = training.trainable(params, frozen="backbone", net=net)
    optimizer = optax.partition({True: optimizer, False: optax.set_to_zero()}, mask)
    ```

    Args:
        params: A net's parameters, or any tree that holds them. What calibration found never trains.
        ranges: "learned", or "frozen" for no range to train.
        frozen: Patterns of layers that keep their parameters and ranges, as for `fit`.
        net: It tells which ranges belong to the `frozen` layers.
    """
    if net is None and frozen and any(map(is_params, jax.tree.leaves(params, is_leaf=is_params))):
        raise QjaxError("`frozen` needs `net=net` too, to tell which ranges belong to those layers")
    return training_mask(params, ranges, frozen, [] if net is None else [net])


def training_mask(params: Tree, ranges: str, frozen: Frozen, nets: Sequence[Net]) -> Tree:
    """`trainable` for a tree that may hold the parameters of several nets."""
    if ranges not in ("learned", "frozen"):
        raise QjaxError(f"`ranges` is {ranges!r}, and must be 'learned' or 'frozen'")
    patterns = _FrozenPatterns(frozen)

    def plain_mask(node: PyTree, learns: bool) -> PyTree:
        if range_entries.is_entry(node):
            learns = learns and ranges == "learned"
            return jax.tree.map_with_path(
                lambda at, _: learns and at == (DictKey(range_entries.LEARNED),), node
            )
        return learns

    def by_name(tree: Part, outer: KeyPath) -> Part:
        return jax.tree.map_with_path(
            lambda path, node: plain_mask(node, not patterns.freeze([_name((*outer, *path))])),
            tree,
            is_leaf=range_entries.is_entry,
        )

    def mask(path: KeyPath, node: PyTree) -> PyTree:
        if not frozen or not is_params(node):
            return by_name(node, path)
        net = next((net for net in nets if not first_difference(node["model"], net.params["model"])), None)
        model, held = _frozen_in(node, _name(path), net, patterns)
        entries = {name: plain_mask(entry, name not in held) for name, entry in node["ranges"].items()}
        others = {name: part for name, part in node.items() if name not in ("model", "ranges")}
        return {**by_name(others, path), "model": model, "ranges": entries}

    found = jax.tree.map_with_path(mask, params, is_leaf=lambda x: is_params(x) or range_entries.is_entry(x))
    patterns.require_all_used()
    if frozen and not any(jax.tree.leaves(found)):
        raise QjaxError(
            f"`frozen` is {frozen!r}, which leaves nothing to train; make an exception, as in "
            "`frozen={'*': True, 'head': False}`"
        )
    return found


class _FrozenPatterns:
    """Patterns as for number formats, which remember the names that they were tried on."""

    def __init__(self, frozen: Frozen) -> None:
        listed = [frozen] if isinstance(frozen, str) or not isinstance(frozen, Collection) else frozen
        if not all(isinstance(pattern, str) for pattern in listed):
            raise QjaxError(
                f"`frozen` is {frozen!r}, and must hold patterns such as 'backbone' or 'block*/conv'"
            )
        given = listed if isinstance(listed, Mapping) else dict.fromkeys(listed, True)
        choices = {pattern: "frozen" if freezes else "trains" for pattern, freezes in given.items()}
        self._patterns = Patterns("frozen", "trains", choices)
        self._tried: set[str] = set()

    def freeze(self, names: Iterable[str], outer: str = "") -> bool:
        """Whether something with these names is frozen. `outer` is the place of its net in a larger tree."""
        names = [name for name in names if name]
        names += [f"{outer}/{name}" for name in names if outer]
        self._tried.update(names)
        return self._patterns.chosen(names) == "frozen"

    def require_all_used(self) -> None:
        used = self._patterns.matching(self._tried)
        for pattern in self._patterns.patterns:
            if pattern not in used:
                near = difflib.get_close_matches(pattern, sorted(self._tried), n=5, cutoff=0)
                raise QjaxError(
                    f"the pattern {pattern!r} in `frozen` matches no layer or parameter; "
                    f"the nearest are {', '.join(near) or 'none'}"
                )


def _name(path: KeyPath) -> str:
    """A parameter's path as layers are named: without Linen's collection, or the `.value` of Flax's boxes."""
    path = path[:-1] if path[-1:] == (GetAttrKey("value"),) else path
    return keystr(path, simple=True, separator="/").removeprefix("params/")


def _frozen_in(
    params: Params, outer: str, net: Net | None, patterns: _FrozenPatterns
) -> tuple[PyTree, set[str]]:
    """The mask of one net's model, and the names of its ranges that are frozen."""
    # The parameters of a loaded file are named after tensors, and its layers have other names.
    layers: dict[str, list[str]] = collections.defaultdict(list)
    for node in net.plan.graph.nodes if net else ():
        for tensor in filter(None, node.inputs):
            layers[tensor.name] += [node.name, node.alias or node.name]

    def trains(path: KeyPath, _: PyTree) -> bool:
        return not patterns.freeze([_name(path), *layers[_name(path)]], outer)

    model = jax.tree.map_with_path(trains, params["model"])
    if net is None:
        return model, {name for name in params["ranges"] if patterns.freeze([name], outer)}
    return model, _frozen_ranges(net, model, outer, patterns)


def _frozen_ranges(net: Net, mask: PyTree, outer: str, patterns: _FrozenPatterns) -> set[str]:
    """The ranges of frozen layers, and of the steps without parameters that follow them or lead to them."""
    plan, constants, model = net.plan, constants_of(net), made_up_like(net.params["model"])

    def constants_made_from(trained: bool) -> set[Tensor]:
        # NaN spreads to whatever is computed from it, as a folded BatchNorm's weights are.
        marked = jax.tree.map(lambda trains, leaf: leaf * np.nan if trains == trained else leaf, mask, model)
        return {tensor for tensor, values in constants(marked).items() if np.isnan(values).any()}

    from_trained, from_frozen = constants_made_from(True), constants_made_from(False)

    def is_frozen(node: Node) -> bool | None:
        """None for a step that has no parameters."""
        has_trained, has_frozen = (not found.isdisjoint(node.inputs) for found in (from_trained, from_frozen))
        if has_trained != has_frozen:
            return has_frozen
        if has_trained:
            return patterns.freeze([node.name, node.alias or ""], outer)
        # Weights that the model itself freezes are no parameters, and a pattern can still hold their ranges.
        has_weights = not plan.weights.keys().isdisjoint(node.inputs)
        return True if has_weights and patterns.freeze([node.name], outer) else None

    layers = {node: is_frozen(node) for node in plan.graph.nodes}
    held: dict[Tensor, bool] = {}
    for node, frozen in layers.items():
        before = [held[tensor] for tensor in node.inputs if tensor in held]
        if frozen is not None or before:
            held |= dict.fromkeys(node.outputs, all(before) if frozen is None else frozen)
    # What is left comes before any parameter: the inputs, and what is done to them first.
    leading: set[Tensor] = set()
    for node, frozen in reversed(layers.items()):
        if frozen or (frozen is None and leading.intersection(node.outputs)):
            leading.update(tensor for tensor in filter(None, node.inputs) if tensor not in held)
    tensors = leading | {tensor for tensor, frozen in held.items() if frozen}
    names = {range_.name for range_ in plan.learned_ranges if tensors.intersection(range_.tensors)}
    return names | {tensor.name for tensor in plan.weights if tensor in tensors}


def holding_frozen_ranges(loss: Loss, mask: object) -> Loss:
    """`loss`, in which no batch moves a range whose stretch is False in `mask`.

    Only the loss sees the key that says so. The `stats` of the run keep their structure, and a later run
    that freezes other layers can go on from them.
    """
    held_by_place = {}
    repaired = {}  # These have more ranges than their statistics have averages.
    for place, node in jax.tree.leaves_with_path(mask, is_leaf=is_params):
        if is_params(node):
            activations = [entry for _, entry in sorted(node["ranges"].items()) if "zero_point" in entry]
            held_by_place[place] = tuple(not entry[range_entries.LEARNED] for entry in activations)
            if (formats := Recipe.of(node).formats) and formats.decisions:
                repaired[place] = held_by_place[place]

    def hold(place: KeyPath, node: object) -> object:
        if not moving.is_moving(node):
            return node
        fitting = {at: held for at, held in held_by_place.items() if len(held) == len(node["low"])}
        fitting = fitting or repaired
        choices = {fitting[place[:-1]]} if place[:-1] in fitting else set(fitting.values())
        if len(choices) > 1:
            raise QjaxError(
                f"`frozen` cannot tell which net stats{keystr(place[:-1])} belongs to: "
                "put each net's statistics under the same key as its parameters"
            )
        return {**node, moving.HELD: np.array(choices.pop(), np.float32)} if choices else node

    def release(node: object) -> object:
        if not moving.is_moving(node):
            return node
        return {name: x for name, x in node.items() if name != moving.HELD}

    def held_loss(params: object, stats: object, key: jax.Array | None, batch: object) -> tuple:
        stats = jax.tree.map_with_path(hold, stats, is_leaf=moving.is_moving)
        value, stats, metrics = loss(params, stats, key, batch)
        return value, jax.tree.map(release, stats, is_leaf=moving.is_moving), metrics

    return held_loss
