"""Keras, which is traced through `stateless_call`. Its variables come without names."""

from collections.abc import Collection

from .model import Model


def state_in(model: Model, read: Collection[int]) -> set[int]:
    """In `(trainable, non_trainable)`, the leaves of the second list that are not `read` in inference.

    Only training mode has a use for those, as for the averages of a BatchNorm with `renorm`.
    """
    paths = [leaf.path for leaf in model.leaves]
    if not all(len(path) == 2 and path[0] in (0, 1) and isinstance(path[1], int) for path in paths):
        return set()
    return {index for index, path in enumerate(paths) if path[0] == 1 and index not in read}
