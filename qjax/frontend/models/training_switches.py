"""Calls a model in training mode, in such a way that its jaxpr can be read for one sample.

Dropout is switched on. Flax's BatchNorm goes on using its running statistics, and leaves a mark that says
what it would have measured.
"""

import contextlib
import dataclasses
import functools
import inspect
import json
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from ...errors import QjaxError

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

_NNX_FLAGS = ("deterministic", "use_running_average")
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
    def on(cls, equation: Any) -> "Mark | None":
        name = equation.params["name"] if equation.primitive.name == "name" else ""
        return cls(**json.loads(name.removeprefix(_MARK))) if name.startswith(_MARK) else None


def _marked(layer: Any, x: jax.Array, mean: jax.Array, variance: jax.Array, live: bool, mask: Any) -> Any:
    axes = layer.axis if isinstance(layer.axis, Sequence) else [layer.axis]
    features = sorted(axis % x.ndim for axis in axes)
    mark = Mark(
        live, float(layer.momentum), x.shape, features, mask is not None, jax.tree.leaves(layer.axis_name)
    )
    return checkpoint_name((mean, variance, mask, x), _MARK + json.dumps(dataclasses.asdict(mark)))[-1]


def traced_anew() -> contextlib.AbstractContextManager[None]:
    """Keeps a `jit` inside the model from reusing a trace that was made without our interceptors."""
    return _CALL(object())


@contextlib.contextmanager
def training() -> Iterator[None]:
    with _TRAINING(True), traced_anew():
        yield


def call(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`. Under `training`, a switch that it has, such as `train=False`, is turned over."""
    return function(*args, **_switches(function, len(args))) if _TRAINING.value else function(*args)


def _switches(function: Callable[..., Any], given: int) -> dict[str, bool]:
    parameters = list(inspect.signature(function).parameters.values())
    left = [p for i, p in enumerate(parameters) if i >= given or p.kind is p.KEYWORD_ONLY]
    return {p.name: FLAGS[p.name] for p in left if p.name in FLAGS and isinstance(p.default, bool)}


def refuse_equinox_dropout(tree: Any) -> None:
    if (equinox := sys.modules.get("equinox")) is None:
        return
    layers = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, equinox.nn.Dropout))
    for path, layer in layers:
        if isinstance(layer, equinox.nn.Dropout) and layer.p > 0:
            raise QjaxError(
                f"the dropout {jax.tree_util.keystr(path)} is Equinox's, and qjax cannot pass it a key\n"
                "  fix: set its `p` to 0, or train with `net.apply`"
            )


def set_nnx_to_training(nnx: Any, module: Any, frozen: Collection[tuple[Any, ...]]) -> None:
    """As `module.train()`; but if part of it is in training mode already, the rest was frozen on purpose."""
    layers = {path: layer for path, layer in nnx.iter_graph(module) if isinstance(layer, nnx.Module)}
    flags = [(layer, flag) for layer in layers.values() for flag in _NNX_FLAGS if hasattr(layer, flag)]
    partly = any(getattr(layer, flag) is False for layer, flag in flags)
    for layer, flag in flags:
        if not partly or getattr(layer, flag) is None:
            setattr(layer, flag, False)
    for seed, (path, layer) in enumerate(layers.items()):
        if path in frozen:
            layer.eval()
        if isinstance(layer, nnx.BatchNorm):
            kind: type = type(layer)
            object.__setattr__(layer, "__class__", _marking(nnx, kind))
        if isinstance(layer, nnx.Dropout | nnx.MultiHeadAttention) and layer.rngs is None:
            layer.rngs = nnx.data(nnx.Rngs(seed).dropout)


@functools.cache
def _marking(nnx: Any, kind: type) -> type:
    """`kind` with a step just before Flax's own call, so that a subclass's call still runs round it."""

    class Marking(nnx.BatchNorm):
        def __call__(self, x: jax.Array, use_running_average: bool | None = None, *, mask: Any = None) -> Any:
            frozen = self.use_running_average if use_running_average is None else use_running_average
            return super().__call__(_marked(self, x, self.mean[...], self.var[...], not frozen, mask), True)

    return Marking if kind is nnx.BatchNorm else type(kind.__name__, (kind, Marking), {})


def is_root(linen: Any, module: Any) -> bool:
    return module.scope is not None and not module.path and not isinstance(module.parent, linen.Module)


def linen_in_training() -> contextlib.AbstractContextManager[None]:
    """Every Linen BatchNorm is live in here, and every dropout is on."""
    linen = sys.modules.get("flax.linen")
    return (
        linen.intercept_methods(functools.partial(_intercept, linen)) if linen else contextlib.nullcontext()
    )


def _intercept(linen: Any, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    # `apply` runs copies of the user's modules, so these may be changed.
    module, own = context.module, inspect.unwrap(context.orig_method.func)
    bound = inspect.signature(context.orig_method).bind(*args, **kwargs)
    given = bound.arguments
    if own is inspect.unwrap(linen.BatchNorm.__call__):
        object.__setattr__(module, "use_running_average", None)
        mean, variance = (module.get_variable("batch_stats", name) for name in ("mean", "var"))
        return method(_marked(module, given["x"], mean, variance, True, given.get("mask")), True)
    dropping = {linen.Dropout: "rng", linen.MultiHeadDotProductAttention: "dropout_rng"}
    for kind, key in dropping.items():
        if own is inspect.unwrap(kind.__call__):
            object.__setattr__(module, "deterministic", None)
            given.update({"deterministic": False, key: jax.random.key(ANY_KEY)})
            return method(*bound.args, **bound.kwargs)
    if is_root(linen, module):
        _switch_root(module, bound)
    return method(*bound.args, **bound.kwargs)


def _switch_root(module: Any, bound: inspect.BoundArguments) -> None:
    """Turn the model's own switch, for what it does only in training, and give it a key for that."""
    key = sys.modules["flax.core.scope"].LazyRng.create(jax.random.key(ANY_KEY))
    module.scope.rngs.setdefault("params", key)  # Linen falls back on this stream for any other.
    module.scope.rng_counters.setdefault("params", 0)
    bound.apply_defaults()
    for name, value in FLAGS.items():
        if isinstance(bound.arguments.get(name), bool):
            bound.arguments[name] = value
        if isinstance(getattr(module, name, None), bool):
            object.__setattr__(module, name, value)
