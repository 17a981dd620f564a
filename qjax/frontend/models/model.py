"""What the rest of the front end knows of a model, whichever library it was written in."""

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from ...typing import Array, PyTree
from .calls import Forward, Values, Writing

MEANS = ("mean", "running_mean", "moving_mean")
VARIANCES = ("var", "variance", "running_var", "running_variance", "moving_var", "moving_variance")
Path = tuple[str | int, ...]


class Role(enum.Enum):
    PARAMETER = "trains by gradient"
    STATISTIC = "follows the data in training, as BatchNorm's mean does"
    FROZEN = "is a weight that its library marks as not trainable"
    BUFFER = "is left alone by training"
    STATE = "is written by each call, and read by the next"


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    path: Path
    value: Any
    """An array, or anything else that a pytree holds, such as a function."""
    role: Role = Role.PARAMETER

    @property
    def trains(self) -> bool:
        return self.role is Role.PARAMETER

    @property
    def is_weight(self) -> bool:
        return self.role in (Role.PARAMETER, Role.FROZEN)

    @property
    def is_array(self) -> bool:
        return isinstance(self.value, jax.Array | np.ndarray | np.floating)

    @property
    def is_real(self) -> bool:
        return self.is_array and jnp.issubdtype(self.value.dtype, jnp.floating)

    @property
    def is_kernel(self) -> bool:
        return sum(size > 1 for size in self.value.shape) > 1 and self.path[-1:] not in (("bias",), ("b",))


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    leaves: Sequence[Leaf]
    arrange: Callable[[Collection[int]], PyTree]
    """From the positions of some leaves to a tree of those positions, under the user's own paths."""
    rebuild: Callable[[Values], PyTree]
    """From the values of all leaves to the user's kind of model."""
    forwards: Sequence[Forward]
    """Ways to call the model, of which the first that works is used."""
    in_training: Callable[[Forward, Collection[Path]], Writing]
    """From one of `forwards`, and the layers that are frozen, to that call in training mode."""
    writing: Writing | None = None
    """The call for inference, in a library whose models can write to their variables."""
    writable: Collection[int] = ()
    """The positions of the leaves that could be state."""
    expands_nets: bool = False
    """As in `Reader`."""
    declares_roles: bool = False
    """Its library says which leaves train."""
    input_names: Sequence[str | None] = ()
    """What the model itself calls each of its flat inputs, if anything."""
    output_names: Sequence[str | None] = ()
    scopes_layers: bool = False
    """Each layer runs in a JAX scope of its name."""
    version_1: Callable[[], "Model"] | None = None
    """The model as `params` of version 1 need it, if its library was not known then."""

    @functools.cached_property
    def params(self) -> PyTree:
        """The tree of what trains, with the position of each leaf in place of its value."""
        return self.arrange(self.positions(Role.PARAMETER))

    @functools.cached_property
    def stats(self) -> PyTree:
        positions = self.positions(Role.STATISTIC, Role.FROZEN, Role.BUFFER)
        return self.arrange(positions) if positions else {}

    def positions(self, *roles: Role) -> set[int]:
        """Of the real-valued leaves that have one of these roles."""
        return {index for index, leaf in enumerate(self.leaves) if leaf.is_real and leaf.role in roles}

    def with_role(self, role: Role, positions: Collection[int]) -> "Model":
        leaves = [
            dataclasses.replace(leaf, role=role) if index in positions else leaf
            for index, leaf in enumerate(self.leaves)
        ]
        return dataclasses.replace(self, leaves=leaves)

    def filled(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda index: jnp.asarray(self.leaves[index].value, jnp.float32), tree)

    def gather(self, params: PyTree, stats: PyTree) -> dict[int, Array]:
        """The real-valued leaves, by position."""
        positions = jax.tree.leaves((self.params, self.stats))
        return dict(zip(positions, jax.tree.leaves((params, stats)), strict=True))

    def values(self, real: Mapping[int, Array]) -> Values:
        """All leaves, in the user's types, with the real-valued ones replaced."""
        return [
            jnp.asarray(real[index], jax.dtypes.canonicalize_dtype(leaf.value.dtype))
            if index in real
            else leaf.value
            for index, leaf in enumerate(self.leaves)
        ]

    def to_model(self, params: PyTree, stats: PyTree) -> PyTree:
        return self.rebuild(self.values(self.gather(params, stats)))

    @functools.cached_property
    def layer_names(self) -> dict[int, str]:
        """For each real-valued leaf, the path of its layer, or its own where siblings could be confused."""
        real = {index: leaf for index, leaf in enumerate(self.leaves) if leaf.is_real}
        kernels = collections.Counter(leaf.path[:-1] for leaf in real.values() if leaf.is_kernel)
        names = {}
        for index, leaf in real.items():
            path = leaf.path[1:] if leaf.path[:1] in (("params",), ("batch_stats",)) else leaf.path
            own = len(path) < 2 or kernels[leaf.path[:-1]] > 1
            names[index] = "/".join(map(str, path if own else path[:-1])) or "params"
        return names


def nested_positions(leaves: Sequence[Leaf], positions: Collection[int]) -> PyTree:
    """Dicts in which the path of each of these leaves leads to its position."""
    tree: dict = {}
    for index in sorted(positions):
        *parents, name = leaves[index].path
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)[name] = index
    return tree


def plain_path(path: KeyPath) -> Path:
    """The keys alone, and without the `.value` of Flax's boxes."""
    if path[-1:] == (jax.tree_util.GetAttrKey("value"),):
        path = path[:-1]
    return tuple(next(getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)) for key in path)


def changed_leaves(leaves: Sequence[Leaf], before: Values, after: Mapping[Path, Array]) -> dict[int, Array]:
    """By position, the values in `after` that are not the very objects in `before`."""
    pairs = enumerate(zip(leaves, before, strict=True))
    return {index: after[leaf.path] for index, (leaf, old) in pairs if after.get(leaf.path, old) is not old}
