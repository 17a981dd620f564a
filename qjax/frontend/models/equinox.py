"""Equinox's state and dropout, wherever they are in a pytree."""

import dataclasses
from collections.abc import Collection

import equinox
import jax

from ...errors import QjaxError
from ...typing import PyTree
from .calls import Forward, Writing
from .model import Model, Path, Role, plain_path


def extended(model: Model, tree: PyTree) -> Model:
    """`model`, whose `State` does not train. Training mode is refused if it has dropout."""
    kinds = equinox.nn.State, equinox.nn.StateIndex, equinox.nn.Dropout
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, kinds))
    holders = [plain_path(path) for path, node in nodes if isinstance(node, kinds[:2])]
    state = [i for i, leaf in enumerate(model.leaves) if any(leaf.path[: len(h)] == h for h in holders)]

    def in_training(forward: Forward, frozen: Collection[Path]) -> Writing:
        for path, node in nodes:
            if isinstance(node, equinox.nn.Dropout) and node.p > 0:
                raise QjaxError(
                    f"the dropout {jax.tree_util.keystr(path)} is Equinox's, and qjax cannot pass it a key\n"
                    "  fix: set its `p` to 0, or train with `net.apply`"
                )
        return model.in_training(forward, frozen)

    return dataclasses.replace(model.with_role(Role.STATISTIC, state), in_training=in_training)
