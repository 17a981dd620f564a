"""Calls a model in training mode, in such a way that its jaxpr can be read for one sample.

Dropout is switched on. A library's BatchNorm goes on using its running statistics, and leaves a mark that says
what it would have measured.
"""

import contextlib
import dataclasses
import inspect
import json
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from ...typing import PyTree
from .calls import Function

FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "inference": False,
    "use_running_average": False,
}
"""The usual names of a model's switch, and the value that means training."""
ANY_KEY = 0x71_6A_61_78
"""The seed of the key that layers without one are given. Each draw from it counts as independent."""

_MARK = "qjax_batch_norm "
_TRAINING = jax.make_user_context(False)
_CALL = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Mark:
    """One call of a BatchNorm. Equations carry it on the mean, the variance, any mask, and the input."""

    live: bool
    momentum: float
    shape: Sequence[int]
    feature_axes: Sequence[int]
    masked: bool = False
    axis_names: Sequence[str] = ()
    """The user's axes over devices, along which the statistics are taken too."""

    @classmethod
    def on(cls, equation: core.JaxprEqn) -> "Mark | None":
        name = equation.params["name"] if equation.primitive.name == "name" else ""
        return cls(**json.loads(name.removeprefix(_MARK))) if name.startswith(_MARK) else None


def marked(
    x: jax.Array,
    mean: jax.Array,
    variance: jax.Array,
    mask: jax.Array | None,
    *,
    live: bool,
    momentum: float,
    axes: int | Sequence[int],
    axis_names: str | Sequence[str] | None = None,
) -> jax.Array:
    """`x`, with the mark of a BatchNorm in the jaxpr. `axes` are those of the features."""
    features = sorted(axis % x.ndim for axis in jax.tree.leaves(axes))
    mark = Mark(live, float(momentum), x.shape, features, mask is not None, jax.tree.leaves(axis_names))
    return checkpoint_name((mean, variance, mask, x), _MARK + json.dumps(dataclasses.asdict(mark)))[-1]


def marked_for_flax(
    layer: Any, x: jax.Array, mean: jax.Array, variance: jax.Array, live: bool, mask: jax.Array | None
) -> jax.Array:
    """`layer` is a BatchNorm of NNX or of Linen."""
    return marked(
        x,
        mean,
        variance,
        mask,
        live=live,
        momentum=layer.momentum,
        axes=layer.axis,
        axis_names=layer.axis_name,
    )


def traced_anew() -> contextlib.AbstractContextManager[None]:
    """Keeps a `jit` inside the model from reusing a trace that was made without our interceptors."""
    return _CALL(object())


@contextlib.contextmanager
def training() -> Iterator[None]:
    with _TRAINING(True), traced_anew():
        yield


def call(function: Function, *args: PyTree) -> PyTree:
    """`function(*args)`. Under `training`, a switch that it has, such as `train=False`, is turned over."""
    return function(*args, **_switches(function, len(args))) if _TRAINING.value else function(*args)


def _switches(function: Function, given: int) -> dict[str, bool]:
    parameters = list(inspect.signature(function).parameters.values())
    left = [p for i, p in enumerate(parameters) if i >= given or p.kind is p.KEYWORD_ONLY]
    return {p.name: FLAGS[p.name] for p in left if p.name in FLAGS and isinstance(p.default, bool)}
