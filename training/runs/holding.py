"""Keeps the moving ranges of frozen layers where they are."""

import jax
import numpy as np
from jax.tree_util import KeyPath, keystr

from qjax.errors import QjaxError
from qjax.net.prepare import moving, ranges

from .step import Loss
from .trees import is_params


def holding_frozen_ranges(loss: Loss, mask: object) -> Loss:
    """`loss`, in which no batch moves a range whose stretch is False in `mask`.

    Only the loss sees the key that says so. The `stats` of the run keep their structure, and a later run
    that freezes other layers can go on from them.
    """
    held_by_place = {}
    for place, node in jax.tree.leaves_with_path(mask, is_leaf=is_params):
        if is_params(node):
            activations = [entry for _, entry in sorted(node["ranges"].items()) if "zero_point" in entry]
            held_by_place[place] = tuple(not entry[ranges.LEARNED] for entry in activations)

    def hold(place: KeyPath, node: object) -> object:
        if not moving.is_moving(node):
            return node
        fitting = {at: held for at, held in held_by_place.items() if len(held) == len(node["low"])}
        choices = {fitting[place[:-1]]} if place[:-1] in fitting else set(fitting.values())
        if len(choices) > 1:
            raise QjaxError(
                f"`frozen` cannot tell which net stats{keystr(place[:-1])} belongs to: "
                "put each net's statistics under the same key as its parameters"
            )
        return {**node, moving.HELD: np.array(choices.pop(), np.float32)} if choices else node

    def release(node: object) -> object:
        return (
            {name: x for name, x in node.items() if name != moving.HELD} if moving.is_moving(node) else node
        )

    def held_loss(params: object, stats: object, key: jax.Array | None, batch: object) -> tuple:
        stats = jax.tree.map_with_path(hold, stats, is_leaf=moving.is_moving)
        value, stats, metrics = loss(params, stats, key, batch)
        return value, jax.tree.map(release, stats, is_leaf=moving.is_moving), metrics

    return held_loss
