"""Compares the recognised graph with the user's function, so that a wrong match is never a wrong model."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from ..definition import Call
from ..errors import QjaxError
from ..graph import Graph, Tensor
from ..ops.registry import lookup
from .tracing import Inputs
from .windows import HUGE

_BATCH = 2
_TOLERANCE, _LOW_PRECISION_TOLERANCE = 5e-3, 0.15
"""Of the largest magnitude of an output."""
_UNOPTIMISED = (
    {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False},
    {"xla_backend_optimization_level": 0},
)
"""XLA's options come and go, so these are tried in turn."""


def _index_limit(graph: Graph) -> int:
    gathers = (node for node in graph.nodes if node.op == "GATHER" and node.inputs[1].data is None)
    return min((node.inputs[0].shape[node.attrs["axis"]] for node in gathers), default=4)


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


def _run(graph: Graph, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Like calling the graph, but with the weights as arguments, which compiles much faster."""
    weights = [tensor for tensor in graph.tensors if tensor.data is not None and tensor.dtype.kind == "f"]

    def sample(constants: Sequence[Any], flat: Sequence[Any]) -> list[Any]:
        values: dict[Tensor, Any] = {tensor: tensor.data for tensor in graph.tensors}
        values.update(zip((*weights, *graph.inputs), (*constants, *flat), strict=True))
        for node in graph.nodes:
            call = Call(node.attrs, tuple(x and x.spec for x in node.inputs), (node.output.spec,))
            (values[node.output],) = lookup(node.op).evaluate(call, *(x and values[x] for x in node.inputs))
        return [values[tensor] for tensor in graph.outputs]

    flat = [x.astype(tensor.dtype)[:, None] for x, tensor in zip(arrays, graph.inputs, strict=True)]
    operands = [tensor.data for tensor in weights], flat
    return _arrays(_compiled(jax.jit(jax.vmap(sample, (None, 0))).lower(*operands))(*operands))


def _compiled(lowered: Any) -> Callable[..., Any]:
    """It runs once, so optimising it would cost more than it saves."""
    for options in _UNOPTIMISED:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return lowered.compile(options)
    return lowered.compile()


def _arrays(tree: Any) -> list[np.ndarray]:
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


def verify(
    graph: Graph,
    function: Callable[..., Any],
    leaves: Any,
    inputs: Inputs,
    binary: Collection[int],
    low_precision: bool,
) -> None:
    """`function` takes `leaves` and the flat inputs. Inputs at the `binary` positions are masks."""
    tolerance = _LOW_PRECISION_TOLERANCE if low_precision else _TOLERANCE

    def one_by_one(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        compiled = jax.jit(function)
        samples = [jax.tree.leaves(compiled(leaves, [x[i : i + 1] for x in arrays])) for i in range(_BATCH)]
        return [np.stack(outputs) for outputs in zip(*samples, strict=True)]

    with jax.disable_jit(False), jax.debug_nans(False), jax.default_matmul_precision("highest"):
        try:
            lowered = jax.jit(function).lower(leaves, inputs.abstract(_BATCH))
        except Exception:
            lowered = None  # The model spells out a batch of 1.
        for positive in (False, True):
            arrays = _draw(graph, inputs, binary, positive)
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                pending = pool.submit(_compiled, lowered) if lowered else None
                found = _run(graph, arrays)
            expected = _arrays(pending.result()(leaves, arrays)) if pending else one_by_one(arrays)
            if all(np.isfinite(y.astype(np.float32)).all() for y in expected):
                break
        if all(_error(*pair) <= tolerance for pair in zip(expected, found, strict=True)):
            return
        errors = [_error(*pair) for pair in zip(one_by_one(arrays), found, strict=True)]
    if max(errors) > tolerance:
        worst = graph.outputs[int(np.argmax(errors))]
        raise QjaxError(
            f"{graph.producers[worst].source}  the graph that qjax recognised differs from the model: output "
            f"{worst.name} is off by {max(errors):.1%} of its range on random inputs\n"
            "  fix: unless the model is random, this is a fault of qjax; please report it"
        )
    # A model that takes only the first sample, as `f(x[0])[None]` does, mixes nothing.
    if not all(_error(y, z[:1]) <= tolerance for y, z in zip(expected, found, strict=True)):
        raise QjaxError(
            "the model gives other outputs for a batch than for its samples one by one: samples affect one "
            "another, as in BatchNorm in training mode, or axis 0 of an input or output is not the batch\n"
            "  fix: call `model.eval()` or pass `use_running_average=True`; keep the batch on axis 0"
        )
