"""From what `data` yields to the arguments of the loss."""

import inspect
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NoReturn, TypeVar

import jax
import numpy as np

from qjax.errors import QjaxError
from qjax.typing import PyTree

Result = TypeVar("Result")


@jax.tree_util.register_static
class _LeftOut:
    """Stands for a leaf that `jit` cannot take, such as the file names beside a batch of images."""

    def __repr__(self) -> str:
        return "<a part of the batch that is not numbers, and so cannot reach the loss>"

    def __eq__(self, other: object) -> bool:
        return True if isinstance(other, _LeftOut) else self._refuse()

    def __hash__(self) -> int:
        return 0

    def _refuse(self, *_: object) -> NoReturn:
        raise QjaxError(
            "the loss uses a part of the batch that is neither an array nor a number, such as text: turn it "
            "into numbers, or hold the arrays in a tuple, a dict or another pytree"
        )

    __bool__ = __getitem__ = __iter__ = _refuse


def numeric_batches(data: Iterable[PyTree], steps: int | None) -> Iterator[PyTree]:
    if isinstance(data, list | tuple) and len(data) < (steps or 0):
        raise QjaxError(ran_out(len(data), steps))
    if isinstance(data, Mapping | str) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise QjaxError(f"`data` must yield batches, and is {type(data).__name__}")
    return map(_numeric, data)


def ran_out(count: int, steps: int | None) -> str:
    if not count:
        wanted = "at least 1 is needed" if steps is None else f"`steps` is {steps}"
        return f"`data` is empty: it gave 0 batches, and {wanted}. A generator is empty once it has been read"
    return (
        f"`data` ran out after {count} batches, and `steps` is {steps}: "
        "lower `steps`, or repeat the data with `itertools.cycle`"
    )


def _numeric(batch: PyTree) -> PyTree:
    def leaf(value: object) -> PyTree:
        if isinstance(value, jax.Array | numbers.Number):
            return value
        if isinstance(value, Mapping):  # A kind that JAX does not know, as tokenizers return.
            return _numeric(dict(value))
        if hasattr(value, "__array__") and np.asarray(value).dtype.kind not in "OSUTMm":
            return np.asarray(value)
        return _LeftOut()

    return jax.tree.map(leaf, batch)


def call_with_batch(loss: Callable[..., Result], leading: tuple[PyTree, ...], batch: PyTree) -> Result:
    """Call `loss` in the way that its signature takes: with the batch whole, or with its parts."""
    ways: list[tuple[tuple[PyTree, ...], Mapping[str, PyTree]]] = [((batch,), {})]
    if isinstance(batch, tuple | list):
        ways.insert(0, (tuple(batch), {}))
    elif isinstance(batch, Mapping):
        ways.append(((), batch))
    signature = inspect.signature(loss, follow_wrapped=not inspect.isfunction(loss))
    for positional, named in ways:
        try:
            signature.bind(*leading, *positional, **named)
        except TypeError:
            continue
        return loss(*leading, *positional, **named)
    raise QjaxError(
        f"`loss` takes {signature}, which does not fit a batch like {jax.tree.structure(batch)}: give it one "
        "argument for the whole batch, or one for each of a tuple's items or a dict's keys"
    )
