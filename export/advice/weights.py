"""Narrower and sparser weights."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator

import numpy as np

from qjax.graph import Graph, Tensor, signatures
from qjax.net.formats import FLOAT, weights_of
from qjax.net.plan.plan import Weights
from qjax.net.prepare.ranges import least_error_scale
from qjax.net.prepare.rounding import quantize_weights
from qjax.targets.advice import Change

from .steps import CALIBRATED, PRUNED, Ladder, Step, Subject

BITS, USUAL_BITS = (6, 4, 3, 2), 4
SHARES = (0.5, 0.75)
TWO_OF_FOUR = "2:4"


def ladders(subject: Subject) -> Iterator[Ladder]:
    graph, plan = subject.graph, None if subject.net is None else subject.net.plan
    if not subject.is_traced and (graph.memory.tensors or signatures.others(graph)):
        return  # `trace` takes no integer file that keeps state, and no file of several models.
    invented = {t.name for t, weights in plan.weights.items() if not weights.trained} if plan else set()
    if not (kernels := [kernel for kernel in _kernels(graph) if kernel.name not in invented]):
        return
    names, widest = {kernel.name for kernel in kernels}, max(np.abs(_steps(k)).max() for k in kernels)

    def edit(change: Callable[[Tensor, int], Tensor], graph: Graph) -> Graph:
        chosen = ((kernel, axis) for kernel, axis in _kernels(graph).items() if kernel.name in names)
        return _with_kernels(graph, {kernel: change(kernel, axis) for kernel, axis in chosen})

    def pruning(sparsity: str | float, what: str) -> Step:
        how = f"`training.prune(net, params, batches, {json.dumps(sparsity)})`"
        how += "" if subject.is_traced else ", with `net = qjax.trace(graph)` and `params = net.params`"
        pruned = functools.partial(edit, functools.partial(_pruned, sparsity))
        return Step(Change("sparsity", sparsity, what, how), pruned, margin=PRUNED)

    # Of the Ethos-U, only the U85 skips the zeros of 2:4.
    half = (
        pruning(TWO_OF_FOUR, "2:4 sparsity")
        if "u85" in str(subject.target.accelerator)
        else pruning(SHARES[0], f"{SHARES[0]:.0%} zeros")
    )
    more = [pruning(share, f"{share:.0%} zeros") for share in SHARES[1:]]
    yield Ladder([half, *more], subject.moved_by_weights)
    if narrower := [bits for bits in BITS if 2 ** (bits - 1) - 1 < widest]:
        steps = [
            Step(
                _narrowing(subject, bits),
                functools.partial(edit, functools.partial(_narrowed, bits)),
                margin=CALIBRATED if subject.is_traced else 0,
            )
            for bits in narrower
        ]
        yield Ladder(
            steps, subject.moved_by_weights, narrower.index(USUAL_BITS) if USUAL_BITS in narrower else 0
        )


def _narrowing(subject: Subject, bits: int) -> Change:
    name = f"int{bits}"
    choice: str | dict[str, str] = name
    if subject.net is not None:
        asked = subject.net.plan.formats.weights
        given = {"*": asked.default, **asked.patterns}
        kept = {pattern: own if own == FLOAT else min(own, name) for pattern, own in given.items()}
        choice = name if set(kept.values()) == {name} else kept
    argument = f"weights={json.dumps(choice)}"
    how = f"`{argument}` in `qjax.trace`"
    if not subject.is_traced:
        how = f"`net = qjax.trace(graph, {argument})`, and then `net.freeze(net.params)`"
    elif subject.net is None:
        how += f", or `--weights {name}` with `--calibrate`"
    return Change("weights", choice, f"{name} weights", how)


def _kernels(graph: Graph) -> dict[Tensor, int]:
    """The integer weights of the layers that train, each with its axis of output channels."""
    slots = ((node, weights_of(node)) for node in graph.nodes if node.operator.bias is not None)
    found = {node.inputs[slot[0]]: slot[1] for node, slot in slots if slot and node.output.scale is not None}
    return {kernel: axis for kernel, axis in found.items() if kernel.scale is not None and kernel.size}


def _steps(kernel: Tensor) -> np.ndarray:
    return kernel.data.astype(np.int32) - int(np.ravel(kernel.zero_point)[0])


def _narrowed(bits: int, kernel: Tensor, axis: int) -> Tensor:
    """As `trace` narrows the weights of an integer graph."""
    top, zero = 2 ** (bits - 1) - 1, 128 if kernel.dtype == np.uint8 else 0
    if np.abs(_steps(kernel)).max() <= top:
        return kernel
    weights = Weights((zero - top, zero + top), axis if np.ndim(kernel.scale) else None, zero)
    values = np.asarray(kernel.dequantize(kernel.data))
    scale = np.maximum(least_error_scale(weights, values), kernel.spec.scale)
    data = quantize_weights(kernel, weights, values, scale).values
    return dataclasses.replace(kernel, data=data, scale=scale, zero_point=zero)


def _pruned(sparsity: str | float, kernel: Tensor, axis: int) -> Tensor:
    """Without the smallest weights. Real pruning also adjusts the others."""
    sizes = np.abs(_steps(kernel))
    if isinstance(sparsity, str):
        if axis:
            return kernel  # The NPU has no sparse mode for a depthwise layer.
        depth = sizes.shape[-1]
        fours = np.pad(sizes.reshape(-1, depth), [(0, 0), (0, -depth % 4)]).reshape(-1, 4)
        removed = (_ranks(fours) < 2).reshape(sizes.size // depth, -1)[:, :depth]
    else:
        rows = np.moveaxis(sizes, axis, 0).reshape(sizes.shape[axis], -1)
        removed = _ranks(rows) < int(sparsity * rows.shape[1])
        removed = removed.T if axis else removed
    zero = np.ravel(kernel.zero_point)[0].astype(kernel.dtype)
    return dataclasses.replace(kernel, data=np.where(removed.reshape(kernel.shape), zero, kernel.data))


def _ranks(rows: np.ndarray) -> np.ndarray:
    return rows.argsort(axis=1, kind="stable").argsort(axis=1)


def _with_kernels(graph: Graph, kernels: dict[Tensor, Tensor]) -> Graph:
    """Each bias follows the scale of its weights."""
    changed = dict(kernels)
    for node in graph.nodes:
        slot, position = weights_of(node), node.operator.bias
        if slot is None or position is None or position >= len(node.inputs):
            continue
        old, bias = node.inputs[slot[0]], node.inputs[position]
        is_rescaled = np.any(kernels.get(old, old).scale != old.scale)
        if is_rescaled and bias is not None and bias.data is not None:
            scale = kernels[old].scale
            data = np.round(bias.data * np.divide(old.scale, scale)).astype(bias.dtype)
            product = node.inputs[node.operator.data].spec.scale * kernels[old].spec.scale
            changed[bias] = dataclasses.replace(bias, data=data, scale=product, zero_point=0)
    return graph.with_tensors(changed)
