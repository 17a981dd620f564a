"""Pytrees as arrays by path, which is how they are stored and compared."""

import ast
import zlib
from collections.abc import Mapping
from typing import TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from qjax.typing import Array, Params, PyTree

Tree = TypeVar("Tree")
Arrays = Mapping[str, np.ndarray]
"""By paths such as `['model']['head']['kernel']`."""


def is_params(node: object) -> TypeGuard[Params]:
    """Whether a node is a net's `params` or `stats`. What `fit` trains may hold several of them, or none."""
    return isinstance(node, dict) and "model" in node and isinstance(node.get("ranges"), dict)


def leaves_by_path(tree: PyTree) -> dict[str, jax.Array]:
    return {keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def is_float(leaf: jax.typing.ArrayLike) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def _is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_arrays(tree: PyTree) -> dict[str, np.ndarray]:
    return {
        path: np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for path, leaf in leaves_by_path(tree).items()
    }


def filled(template: Tree, arrays: Mapping[str, Array], prefix: str = "") -> Tree:
    """`template`, with each leaf replaced by the array at its path if there is one."""

    def leaf_at(path: jax.tree_util.KeyPath, leaf: jax.Array) -> Array:
        found = arrays.get(prefix + keystr(path))
        if found is None:
            return leaf
        if _is_key(leaf):
            return jax.random.wrap_key_data(jnp.asarray(found), impl=jax.random.key_impl(leaf))
        return found

    return jax.tree.map_with_path(leaf_at, template)


def with_stored_ranges(template: Tree, arrays: Arrays) -> Tree:
    """Like `filled`, but each net's ranges are exactly the stored ones, whichever the template has."""

    def node_at(path: jax.tree_util.KeyPath, node: PyTree) -> PyTree:
        place = keystr(path)
        node = filled(node, arrays, place)
        return {**node, "ranges": stored_ranges(arrays, place)} if is_params(node) else node

    return jax.tree.map_with_path(node_at, template, is_leaf=is_params)


def below(arrays: Arrays, prefix: str) -> dict[str, np.ndarray]:
    return {path.removeprefix(prefix): array for path, array in arrays.items() if path.startswith(prefix)}


def shapes(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {path: array.shape for path, array in arrays.items()}


def stored_ranges(arrays: Arrays, prefix: str) -> dict[str, PyTree]:
    """The ranges below `prefix`. They are plain dicts, so their paths are all that it takes to rebuild them."""
    root: dict = {}
    for path, array in below(arrays, f"{prefix}['ranges']").items():
        *parents, name = _keys(ast.parse(f"root{path}", mode="eval").body)
        node = root
        for key in parents:
            node = node.setdefault(key, {})
        node[name] = array
    return root


def _keys(node: ast.expr) -> list[str]:
    return [*_keys(node.value), ast.literal_eval(node.slice)] if isinstance(node, ast.Subscript) else []


def made_up(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Values from 0.5 to 1.5 that are the same on every machine, to try a function on."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    return random.uniform(0.5, 1.5, shape).astype(np.float32)


def made_up_like(tree: Tree) -> Tree:
    def leaf_at(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.typing.ArrayLike:
        return made_up(keystr(path), np.shape(leaf)).astype(jnp.result_type(leaf)) if is_float(leaf) else leaf

    return jax.tree.map_with_path(leaf_at, tree)
