"""Runs the integer net beside the float model."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from qjax.core.promotion import standard_promotion
from qjax.errors import QjaxError
from qjax.net import forward
from qjax.net.net import Net
from qjax.typing import Params, PyTree

from ..samples import Inputs, checked_batches, chunks, require_net, size_of, unpadded
from .labels import Labels, Metric, Score
from .scores import Evaluation, Tally


def evaluate(
    net: Net,
    params: Params,
    batches: Iterable[PyTree],
    labels: PyTree = None,
    metric: Metric | None = None,
) -> Evaluation:
    """How near the integer net is to the float model, and with labels how good each of them is.

    ```python
    found = training.evaluate(net, params, [x], labels=y)
    print(found.db, found.worst_db, found.agreement, found.score, found.float_score)
    ```

    Args:
        net: What `qjax.trace` returned.
        params: As for `net.apply`. The float model has the same weights, unrounded.
        batches: Inputs, as for `calibrate`. Each side of a streaming model carries its own state.
        labels: An array with a row for each sample, or an iterable with one for each batch.
        metric: `metric(outputs, labels)` gives the score instead of top-1 accuracy. It is called once for
            each side with all samples, in NumPy arrays, so the outputs are kept in memory.
    """
    require_net(net, "evaluate")
    if metric is not None and (labels is None or not callable(metric)):
        raise QjaxError("`metric` must be a function of the outputs and the labels, and needs `labels`")
    params, net = net.checked(params), net.for_params(params)
    tally, scores = Tally(), (Score(metric), Score(metric))
    given = None if labels is None else Labels(labels)
    with standard_promotion():
        stream = checked_batches(net, batches, params["model"])
        for count, *sides in (_frames if net.source.state else _samples)(net, params, stream):
            tally.add(*map(jax.tree.leaves, sides))
            if given is not None:
                truth = given.take(count)
                for score, outputs in zip(scores, sides, strict=True):
                    score.add(outputs, truth)
    if given is None:
        return tally.result()
    given.require_end()
    return dataclasses.replace(tally.result(), score=scores[0].result(), float_score=scores[1].result())


def _samples(net: Net, params: Params, stream: Iterable[Inputs]) -> Iterator[tuple[int, PyTree, PyTree]]:
    """The number of samples in each chunk, with their integer and their float outputs."""
    for inputs, count in chunks(net, stream):
        arguments, size = net.source.in_tree.unflatten(inputs), size_of(net, inputs)
        sides = net.apply(params, *arguments), net.apply_float(params, *arguments)
        found, wanted = jax.tree.map(functools.partial(unpadded, count=count, size=size), sides)
        yield count, found, wanted


def _frames(net: Net, params: Params, stream: Iterable[Inputs]) -> Iterator[tuple[int, PyTree, PyTree]]:
    """The same for each frame. The stream's inputs end in the float model's state."""
    plan, arguments = net.plan, net.source.in_tree

    @jax.jit
    def in_float(model: PyTree, inputs: Inputs) -> list[jax.Array]:
        results = plan.results[: net.source.out_tree.num_leaves]
        return forward.run_float(plan, net.constants(model), inputs, results)

    first = jax.device_get(net.init_state(1))
    state = {name: values[:0] for name, values in first.items()}
    for inputs in stream:
        # As in calibration, a batch with more rows than the last starts new streams.
        count = size_of(net, inputs)
        state = {
            name: np.concatenate([state[name][:count], *[values] * (count - len(state[name]))])
            for name, values in first.items()
        }
        frame = arguments.unflatten(inputs[: arguments.num_leaves])
        state, outputs = jax.device_get(net.step(params, state, *frame))
        leaves, tree = jax.tree.flatten(outputs)
        pairs = zip(in_float(params["model"], inputs), leaves, strict=True)
        yield count, outputs, jax.tree.unflatten(tree, [np.reshape(y, x.shape) for y, x in pairs])
