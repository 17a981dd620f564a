"""All that the page says about accuracy."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from qjax.core.promotion import standard_promotion
from qjax.graph import Graph
from qjax.net import Net
from qjax.training import Evaluation, LayerError, evaluate, samples
from qjax.training.analysis.attribution import Attribution
from qjax.training.analysis.clips import clips_from_batches
from qjax.training.analysis.sensitivity import layer_errors
from qjax.typing import Params, PyTree

from .noise import Noise, first_position, measure
from .trials import Tried, tried_changes

HIDDEN_DB = 10.0
"""A channel that is this much worse than the whole can have a cause of its own."""


@dataclasses.dataclass(frozen=True)
class Accuracy:
    evaluation: Evaluation
    """On all the data. The rest is on a bounded sample."""
    sampled: int
    noise: Mapping[int, Noise]
    causes: Sequence[LayerError]
    """The worst first."""
    caused: Mapping[int, LayerError]
    """The same by position, for those that are nodes."""
    channel_cause: LayerError | None
    """The largest cause in the worst channel, if the whole hides that channel."""
    tried: Sequence[Tried]

    def at(self, positions: Sequence[int]) -> "Accuracy":
        """For another graph, in which the nodes have these positions."""
        noise = {positions[index]: layer for index, layer in self.noise.items()}
        caused = {positions[index]: layer for index, layer in self.caused.items()}
        return dataclasses.replace(self, noise=noise, caused=caused)


def examine(net: Net, params: Params, graph: Graph, batches: Iterable[PyTree]) -> Accuracy:
    """`graph` is `net.freeze(params)`, and `batches` is read once."""
    params, planned = net.checked(params), net.for_params(params)
    with standard_promotion():
        evaluation, sample = _evaluated(planned, params, batches)
        noise, count = measure(planned, params, graph, sample)
        clips = clips_from_batches(planned, sample, params["model"])
        attribution = Attribution(planned, params, clips)
        causes, channel_cause, blamed = layer_errors(attribution), None, [attribution]
        if evaluation.worst_db < evaluation.db - HIDDEN_DB:
            worst = evaluation.worst_output, evaluation.worst_channel
            blamed.append(Attribution(planned, params, clips, [worst]))
            channel_cause = layer_errors(blamed[-1])[0]
        tried = tried_changes(net, params, sample, blamed)
    by_place = {(layer.name, layer.op, layer.source): layer for layer in causes}
    nodes = enumerate(planned.plan.graph.nodes, first_position(planned, graph))
    caused = {index: by_place[node.name, node.op, node.source] for index, node in nodes}
    return Accuracy(evaluation, count, noise, causes, caused, channel_cause, tried)


def _evaluated(net: Net, params: Params, batches: Iterable[PyTree]) -> tuple[Evaluation, list[PyTree]]:
    """With the batches to look at again: an even sample, or all frames of a streaming model."""
    stream, arguments = samples.checked_batches(net, batches, params["model"]), net.source.in_tree
    if net.source.state:
        frames = [arguments.unflatten(inputs[: arguments.num_leaves]) for inputs in stream]
        return evaluate(net, params, frames), frames
    reservoir = samples.Reservoir(net)
    watched = (
        samples.without_padding(net, *chunk) for chunk in reservoir.watching(samples.chunks(net, stream))
    )
    evaluation = evaluate(net, params, watched)
    return evaluation, [samples.without_padding(net, *chunk) for chunk in reservoir.chunks]
