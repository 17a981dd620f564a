"""`qjax.stream`."""

import dataclasses
import warnings
from collections.abc import Mapping

import jax
import numpy as np

from ..core.operator import as_tuple
from ..errors import QjaxError, QjaxWarning
from ..graph import Graph, Node, Tensor, signatures
from ..graph.expand import plain
from ..graph.expand.weights import has_integer_activations
from ..graph.folding import after_folding
from ..graph.passes.offsets import as_reshapes, as_sums
from ..graph.passes.shapes import require_sizes
from ..graph.passes.variables import with_variables
from ..targets.ethos_u.compiled import compiled_for
from ..targets.legalize.dilation import fold_integer_dilations
from .steps import History, Step
from .timelines import Clip


def stream(graph: Graph, frames: int = 1, axis: int = 1) -> Graph:
    """A graph with state that takes only the new frames, and gives the integers of `graph` on the latest clip.

    ```python
    streaming = qjax.stream(net.freeze(params))
    state = streaming.init_state()
    state, scores = streaming.step(state, frame)  # frame has the shape (streams, 1, features)
    ```

    The initial state stands for a clip of real zeros. What causal padding reaches is computed again in each call.
    Padding after the newest frame, as with SAME, is refused.

    Args:
        graph: An integer graph without state, frozen or loaded.
        frames: The new steps of time in each call. It must be a multiple of the product of the strides.
        axis: The axis of time in the first input, and in each other input that has the same size there.
    """
    graph, offsets = as_sums(_plain(graph))
    clip = Clip(graph, _checked_axis(graph.inputs[0], frames, axis))
    step = Step(clip, int(frames))
    _warn_of_repeats(clip)
    return with_variables(as_reshapes(step.emit(), offsets), _after_silence(clip, step.histories))


def _plain(graph: Graph) -> Graph:
    """The graph in operators that qjax defines, with constants for its shapes, and no plan of its arena."""
    if not isinstance(graph, Graph):
        way_out = "net.freeze(params)" if hasattr(graph, "freeze") else "export.load(path)"
        raise QjaxError(f"stream takes a graph, and got {type(graph).__name__}: pass `{way_out}`")
    if compiled_for(graph):
        raise QjaxError(
            "the model is compiled already\n  fix: stream it as it was before, and then compile it"
        )
    signatures.require_one(graph, "a streaming model")
    require_sizes(graph)
    graph.verify()
    if not graph.inputs or not has_integer_activations(graph):
        raise QjaxError(
            "stream takes a model with integer activations, and this one computes in float\n"
            "  fix: quantize it first, with `qjax.trace` or --calibrate"
        )
    if graph.memory.tensors:
        raise QjaxError(
            f"the model keeps state already ({next(iter(graph.memory.tensors))}), so its result for a clip depends "
            "on earlier calls\n  fix: run it as it is, with `graph.step` or `qjax run --stream`"
        )
    graph, _ = plain(graph)
    graph = graph.replace(nodes=after_folding(graph.nodes, graph.folded), subgraphs=()).without_unused()
    computed = (tensor for tensor in graph.tensors if tensor.data is None)
    unplanned = {
        tensor: dataclasses.replace(tensor, offset=None, shape_signature=None) for tensor in computed
    }
    return fold_integer_dilations(graph.with_tensors(unplanned))


def _checked_axis(first: Tensor, frames: int, axis: int) -> int:
    shape = first.shape
    if not isinstance(axis, int | np.integer) or not -len(shape) <= axis < len(shape) or shape[axis] < 2:
        raise QjaxError(
            f"the axis of time is {axis!r}, and must be an axis of the input {shape} with more than one step"
        )
    if not isinstance(frames, int | np.integer) or not 1 <= frames <= shape[axis]:
        raise QjaxError(f"frames is {frames!r}, and must be a count from 1 to the clip's {shape[axis]}")
    if axis % len(shape) == 0 and frames == 1:
        raise QjaxError(
            f"the input {shape} has time as its first axis, where one frame would be read as a batch\n"
            "  fix: take two frames or more, or give the input a batch axis"
        )
    return int(axis) % len(shape)


def _after_silence(clip: Clip, histories: Mapping[Tensor, History]) -> list[np.ndarray]:
    """The real values of each history for a clip of zeros."""
    if not histories:
        return []
    silence = [x.quantize(np.zeros(x.shape)) for x in clip.graph.inputs]
    with jax.ensure_compile_time_eval():
        values = clip.graph.replace(outputs=list(histories)).without_unused()(*silence)
    return [
        np.asarray(tensor.dequantize(np.take(np.asarray(x), history.rows, clip.axes[tensor])))
        for (tensor, history), x in zip(histories.items(), as_tuple(values), strict=True)
    ]


def _warn_of_repeats(clip: Clip) -> None:
    """A head takes the whole clip and costs little. The same in the middle of a model undoes the saving."""
    total = 0
    causes: dict[Tensor, Node] = {}
    repeated: dict[Node, int] = {}
    for node in clip.graph.nodes:
        cause = next((causes[x] for x in node.inputs if x in causes), None)
        is_steady = node.output in clip.timelines and len(clip.timelines[node.output].steady) > 1
        if cause is None and node not in clip.stages and any(x in clip.timelines for x in node.inputs):
            cause = node
        if cause is not None and not is_steady:
            causes.update(dict.fromkeys(node.outputs, cause))
        if (slot := node.operator.weights) is not None:
            weights = node.inputs[slot[0]]
            uses = node.output.size // weights.shape[slot[1]]
            total += uses * weights.size
            if cause is not None and not is_steady and uses > 1:
                repeated[cause] = repeated.get(cause, 0) + uses * weights.size
    if 2 * sum(repeated.values()) > total:
        warnings.warn(
            f"{max(repeated, key=repeated.__getitem__).place}: it needs the whole clip, so each call repeats "
            f"{sum(repeated.values()) / total:.0%} of the model's multiplications. The integers are the same\n"
            "  fix: before the last layers, use only those that read a few neighbouring frames",
            QjaxWarning,
            stacklevel=3,
        )
