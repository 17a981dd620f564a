"""Masks, which hold pruned parameters at zero whatever an optimizer does to them.

A mask has the shape of a parameter and lies in the recipe, so it holds for any formats and any target. It is 1 for
an element that trains and -1 for one that is removed. Only the sign counts, which survives weight decay and noise.
A parameter whose zeros are all meant to train has a single 1 for a mask, which costs nothing.
"""

from collections.abc import Mapping
from urllib.parse import quote

import jax
import numpy as np

from ..errors import QjaxError
from ..fixedpoint.scales import namespace
from ..typing import Array, Params, PyTree
from .prepare.ranges import keeping_zeros
from .recipe import KEY
from .trees import by_path

Masks = Mapping[str, Array]
"""Under their keys in the recipe."""

_PREFIX = "mask "


def _removing(masks: Masks) -> Masks:
    return {key: mask for key, mask in masks.items() if np.ndim(mask)}


def masks_of(params: Params) -> dict[str, Array]:
    record = params.get("ranges", {}).get(KEY, {})
    return {key: leaf for key, leaf in record.items() if key.startswith(_PREFIX)}


def without_ranges(model: PyTree, masks: Masks) -> Params:
    """The part of `params` that `calibrate` keeps."""
    return {"model": model, "ranges": {KEY: dict(masks)}}


def with_masks(entries: Mapping[str, Mapping[str, Array]], masks: Masks) -> dict[str, Mapping[str, Array]]:
    """Fresh `params["ranges"]` with these masks. Version 1 has no recipe to hold them."""
    if KEY not in entries:
        return dict(entries)
    sparse = {name: keeping_zeros(entry) for name, entry in entries.items()} if _removing(masks) else entries
    return {**sparse, KEY: {**entries[KEY], **masks}}


def mask_keys(model: PyTree) -> list[str]:
    """The key of the mask for each leaf of `params["model"]`."""
    return [_PREFIX + quote("/".join(path)) for path in by_path(model)]


def as_mask(removed: np.ndarray) -> np.ndarray:
    return np.where(removed, np.float32(-1), np.float32(1)) if removed.any() else np.ones((), np.float32)


def is_removed(mask: Array) -> Array:
    return mask < 0


def masked(model: PyTree, masks: Masks) -> PyTree:
    """`params["model"]` with zeros for what is removed. Those elements have no gradient."""
    masks = _removing(masks)
    if not masks:
        return model
    leaves, structure = jax.tree.flatten(model)
    by_key = dict(zip(mask_keys(model), leaves, strict=True))
    for key, mask in masks.items():
        if key not in by_key or np.shape(by_key[key]) != np.shape(mask):
            raise QjaxError(
                f"`params` has a {key} of shape {np.shape(mask)}, and no such parameter: if you replaced that "
                "layer, calibrate with `params={'model': params['model']}`"
            )
        by_key[key] = namespace(by_key[key], mask).where(is_removed(mask), 0, by_key[key])
    return jax.tree.unflatten(structure, by_key.values())
