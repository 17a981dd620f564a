"""Compares the recognised graph with the user's function, so that a wrong match is never a wrong model."""

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ...core.operator import Family
from ...errors import QjaxError
from ...graph import Graph
from ...typing import Array, PyTree
from ..gradients.gradient_pass import run_in_float
from ..jaxpr.windows import HUGE
from ..lower.building import Built
from ..lower.constants import value_now
from ..models.model import Model
from ..models.tracing import Inputs, real_leaves

_BATCH = 2
_TOLERANCE, _LOW_PRECISION_TOLERANCE = 5e-3, 0.15
"""Of the largest magnitude of an output."""
_UNOPTIMISED: Sequence[dict[str, Any]] = (
    {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False},
    {"xla_backend_optimization_level": 0},
)
"""XLA's options come and go, so these are tried in turn."""


def _index_limit(graph: Graph) -> int:
    gathers = (node for node in graph.nodes if node.operator.family is Family.GATHER)
    sizes = (
        node.inputs[0].shape[node.attrs.get("axis", 0)] for node in gathers if node.inputs[1].data is None
    )
    return min(sizes, default=4)


def _draw(graph: Graph, inputs: Inputs, binary: Collection[int], positive: bool) -> list[np.ndarray]:
    random, arrays = np.random.default_rng(0), []
    for index, (tensor, like) in enumerate(zip(graph.inputs, inputs.abstract(_BATCH), strict=True)):
        if like.dtype == bool or index in binary:
            x = random.random(like.shape) < 0.75
            x.reshape(_BATCH, -1)[:, 0] = True
        elif tensor.dtype == np.int32:
            x = random.integers(0, min(_index_limit(graph), np.iinfo(like.dtype).max), like.shape)
        elif like.dtype.kind in "iu":
            x = random.integers(0, min(255, np.iinfo(like.dtype).max), like.shape, endpoint=True)
        else:
            x = random.uniform(0.05, 1, like.shape) if positive else random.normal(size=like.shape)
        arrays.append(x.astype(like.dtype))
    return arrays


def _candidates(graph: Graph, inputs: Inputs, binary: Collection[int]) -> Iterator[list[np.ndarray]]:
    """Batches to try in turn, since a model may be NaN outside the domain of its data."""
    yield _draw(graph, inputs, binary, positive=False)
    positive = _draw(graph, inputs, binary, positive=True)
    yield positive
    examples = [x for x in inputs.examples if isinstance(x, Array) and not isinstance(x, jax.core.Tracer)]
    if len(examples) == len(positive):
        pairs = zip(examples, positive, strict=True)
        yield [np.resize(np.asarray(x[:_BATCH], like.dtype), like.shape) for x, like in pairs]
    for factor in (-1, 1e2, 1e4):
        yield [(x * factor).astype(x.dtype) if x.dtype.kind == "f" else x for x in positive]


def _without_zeros(model: Model) -> Model:
    """Parameters that start at zero get random values. A head of zeros would hide all that is before it."""
    random, leaves = np.random.default_rng(0), list(model.leaves)
    for index, leaf in enumerate(leaves):
        if leaf.is_real and leaf.is_weight and not np.asarray(leaf.value).any():
            value = random.uniform(-0.1, 0.1, leaf.value.shape).astype(leaf.value.dtype)
            leaves[index] = dataclasses.replace(leaf, value=value)
    return dataclasses.replace(model, leaves=leaves)


def _runner(built: Built, model: Model) -> Callable[..., list[np.ndarray]]:
    """Like calling the graph, but with the weights as arguments, which compiles much faster."""
    graph = built.graph
    weights = [tensor for tensor in graph.tensors if tensor.data is not None and tensor.dtype.kind == "f"]
    data = [value_now(model, built.trained[t.name]) if t.name in built.trained else t.data for t in weights]

    def sample(constants: Sequence[jax.Array], flat: Sequence[jax.Array]) -> list[jax.Array]:
        values = {tensor: tensor.data for tensor in graph.tensors if tensor.data is not None}
        values.update(zip((*weights, *graph.inputs), (*constants, *flat), strict=True))
        return run_in_float(graph, values, graph.outputs)

    shapes = [jax.ShapeDtypeStruct((_BATCH, *tensor.shape), tensor.dtype) for tensor in graph.inputs]
    run = compiled(jax.jit(jax.vmap(sample, (None, 0))).lower(data, shapes))
    return lambda arrays: _arrays(
        run(data, [x.astype(tensor.dtype)[:, None] for x, tensor in zip(arrays, graph.inputs, strict=True)])
    )


def compiled(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """It runs once, so optimising it would cost more than it saves."""
    for options in _UNOPTIMISED:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return lowered.compile(options)
    return lowered.compile()


def _arrays(tree: PyTree) -> list[np.ndarray]:
    return [np.asarray(y) for y in jax.tree.leaves(tree)]


def _error(expected: np.ndarray, found: np.ndarray) -> float:
    """The largest difference as a share of the largest magnitude; for integers, the share that differs."""
    if expected.size != found.size:
        return np.inf
    expected = expected.reshape(found.shape)
    if found.dtype.kind != "f":
        # A near tie may go either way.
        return max(float(np.mean(expected != found)) - 0.02, 0)
    expected = expected.astype(np.float64)
    # What a mask hides is hugely negative in the model, and minus infinity in the graph.
    usable = (np.abs(expected) < 1e30) & ~((expected < -HUGE / 2) & (found < -1e30))
    difference = np.nan_to_num(np.abs(found[usable] - expected[usable]), nan=np.inf)
    return float(difference.max(initial=0) / (np.abs(expected[usable]).max(initial=0) + 1e-6))


def _finite_share(outputs: Sequence[np.ndarray]) -> float:
    """Of the output that has the fewest finite values."""
    return min(float(np.isfinite(y.astype(np.float32)).mean()) for y in outputs)


@dataclasses.dataclass(frozen=True)
class Trial:
    """Parameters and inputs on which the graph gave the model's outputs."""

    function: Callable[..., PyTree]
    """From the real-valued leaves and the flat inputs to the outputs."""
    leaves: dict[int, Array]
    inputs: list[np.ndarray]
    """A batch of one if the model takes no other."""


def verify(built: Built, model: Model, function: Callable[..., PyTree], inputs: Inputs) -> Trial:
    """`function` takes the real-valued leaves and the flat inputs."""
    graph, model = built.graph, _without_zeros(model)
    leaves, jitted = real_leaves(model), jax.jit(function)
    tolerance = _LOW_PRECISION_TOLERANCE if built.low_precision else _TOLERANCE

    def one_by_one(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        samples = [jax.tree.leaves(jitted(leaves, [x[i : i + 1] for x in arrays])) for i in range(_BATCH)]
        return [np.stack(outputs) for outputs in zip(*samples, strict=True)]

    with plain_settings():
        try:
            lowered = jitted.lower(leaves, inputs.abstract(_BATCH))
        except Exception:
            lowered = None  # The model spells out a batch of 1.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pending = pool.submit(compiled, lowered) if lowered else None
            run = _runner(built, model)
        tried = []
        for arrays in _candidates(graph, inputs, built.masks):
            expected = _arrays(pending.result()(leaves, arrays)) if pending else one_by_one(arrays)
            tried.append((arrays, expected))
            if _finite_share(expected) == 1:
                break
        arrays, expected = max(tried, key=lambda pair: _finite_share(pair[1]))
        _require_finite(graph, expected)
        found = run(arrays)
        if all(_error(*pair) <= tolerance for pair in zip(expected, found, strict=True)):
            return Trial(function, leaves, arrays if pending else [x[:1] for x in arrays])
        # Far from its data, a deep model can blow the last bits of float32 up. Such inputs settle nothing.
        if pending and not _is_steady(pending.result(), leaves, arrays, tolerance):
            others = _candidates(graph, inputs, built.masks)
            arrays = next((x for x in others if _is_steady(pending.result(), leaves, x, tolerance)), arrays)
            expected, found = _arrays(pending.result()(leaves, arrays)), run(arrays)
            if all(_error(*pair) <= tolerance for pair in zip(expected, found, strict=True)):
                return Trial(function, leaves, arrays)
        errors = [_error(*pair) for pair in zip(one_by_one(arrays), found, strict=True)]
    if max(errors) > tolerance:
        worst = graph.outputs[int(np.argmax(errors))]
        raise QjaxError(
            f"{graph.producers[worst].source}  the graph that qjax recognised differs from the model: output "
            f"{worst.name} is off by {max(errors):.1%} of its range on random inputs\n"
            "  fix: trace with a real example, in case the model is unstable on other inputs. Unless the model is "
            "random, this is otherwise a fault of qjax; please report it"
        )
    # A model that takes only the first sample, as `f(x[0])[None]` does, mixes nothing.
    if not all(_error(y, z[:1]) <= tolerance for y, z in zip(expected, found, strict=True)):
        raise QjaxError(
            "the model gives other outputs for a batch than for its samples one by one: samples affect one "
            "another, as in BatchNorm in training mode, or axis 0 of an input or output is not the batch\n"
            "  fix: call `model.eval()` or pass `use_running_average=True`; keep the batch on axis 0"
        )
    return Trial(function, leaves, [x[:1] for x in arrays])


def _is_steady(
    function: Callable[..., PyTree], leaves: dict[int, Array], arrays: list[np.ndarray], tolerance: float
) -> bool:
    """Whether the model's own outputs are finite, and stay well within `tolerance` when last bits change."""
    random = np.random.default_rng(0)

    def nudged(x: Array) -> np.ndarray:
        x = np.asarray(x)
        return (x * random.uniform(1 - 2e-7, 1 + 2e-7, x.shape)).astype(x.dtype) if x.dtype.kind == "f" else x

    first, second = (
        _arrays(function(*args)) for args in ((leaves, arrays), jax.tree.map(nudged, (leaves, arrays)))
    )
    errors = (_error(*pair) for pair in zip(first, second, strict=True))
    return _finite_share(first) == 1 and all(error <= tolerance / 10 for error in errors)


def _require_finite(graph: Graph, outputs: Sequence[np.ndarray]) -> None:
    for tensor, y in zip(graph.outputs, outputs, strict=True):
        if not _finite_share([y]):
            raise QjaxError(
                f"{graph.producers[tensor].source}  output {tensor.name} is NaN or infinite on every input "
                "that qjax tried, so the graph cannot be checked against the model\n"
                "  fix: trace with a real example on which the model is finite, and check its parameters"
            )


@contextlib.contextmanager
def plain_settings() -> Iterator[None]:
    with jax.disable_jit(False), jax.debug_nans(False), jax.default_matmul_precision("highest"):
        yield
