"""A loaded model in plain operators. The graph itself stays as its file has it, to be judged and saved."""

from collections.abc import Callable
from typing import cast

import numpy as np

from ...ops.registry import OPERATORS
from ..control import Control, G, changes_shapes, control_of, reached, without_uncalled
from ..dataflow import Dataflow
from ..ir import Node
from ..verify import is_hybrid, refusals, refuse, verify
from . import recurrent, weights
from .calls import inlined, with_output_names
from .variables import without_variables


def runnable(model: G) -> G:
    """The same function as a verified model, in operators that the executor has. Mostly the model itself."""
    nodes = _nodes(model)
    if not any(_is_compact(node) or changes_shapes(model, node) for node in nodes):
        return model
    refuse(obstacles(model))
    flat = _each(without_uncalled(model), weights.with_dense_weights)
    if any(changes_shapes(model, node) for node in nodes):
        flat = without_uncalled(inlined(flat))
        refuse([f"{node.place}: {_OPEN_SHAPES}" for node in _nodes(flat) if changes_shapes(flat, node)])
    if any(recurrent.is_layer(node) and _is_compact(node) for node in _nodes(flat)):
        graphs = [flat, *flat.subgraphs]
        flat = _each(flat, lambda graph: recurrent.unrolled(graph, graph.variables, graphs.index(graph)))
    return _each(flat, weights.with_hybrid_arithmetic)


def plain(model: G) -> tuple[G, list[np.ndarray]]:
    """A verified model without calls in its main graph, to be quantized or trained; and its first state.

    A model with float activations gets float32 weights, and its recurrent layers are unrolled. If it streams,
    its state becomes its last inputs and outputs.
    """
    is_float = not weights.has_integer_activations(model)

    def stays(node: Node) -> bool:
        is_narrow = is_float and any(map(weights.is_narrow, node.tensors))
        return not (is_narrow or _is_compact(node) or control_of(node) or recurrent.is_layer(node))

    refuse(obstacles(model))
    if all(map(stays, model.nodes)):
        return model, []
    flat = _each(model, weights.with_dense_weights)
    if is_float:
        flat = _each(without_uncalled(flat), weights.with_float_weights)
    flat = inlined(flat)
    refuse([f"{node.place}: {_OPEN_COURSE}" for node in flat.nodes if _branches(node)])
    refuse([f"{node.place}: {_PARTLY}" for node in flat.nodes if is_hybrid(node)][:1])
    state: list[np.ndarray] = []
    if is_float:
        flat = recurrent.unrolled(flat, recurrent.streaming_variables(flat.nodes))
        flat, state = without_variables(flat)
        flat = with_output_names(inlined(flat), model.outputs)
    return flat, state


def keeping_state(model: G) -> G:
    """The model, in a form whose recurrent layers go on from the last call's state once it is quantized.

    ```python
    net = qjax.trace(keeping_state(export.load("lstm_on_chunks.tflite")))
    ```

    Args:
        model: A float graph whose fused layers take several steps a call, which would each start from zero.
    """
    verify(model)
    dense = weights.with_dense_weights(model)
    return with_output_names(recurrent.unrolled(dense, dense.variables), model.outputs)


def obstacles(model: Dataflow) -> list[str]:
    """Why qjax cannot run a model: a line for each operator or kind of tensor that it lacks."""
    nodes = [node for graph in reached(model) for node in weights.with_dense_weights(graph).nodes]
    return refusals([node for node in nodes if not recurrent.is_layer(node)], takes_hybrid=True)


_PARTLY = (
    "it has float inputs and integer weights, in a model whose other layers have integer inputs:"
    " start from the float model, or from one that is dynamic-range throughout"
)
_OPEN_SHAPES = (
    "its tensors change their shapes, and its length depends on the input's values:"
    " convert the model with a fixed number of steps"
)
_OPEN_COURSE = (
    "its course depends on the input's values, and qjax quantizes only branches and loops that are known"
    " beforehand: convert the model with a fixed number of steps, or with both branches and a select"
)


def _branches(node: Node) -> bool:
    return control_of(node) in (Control.IF, Control.WHILE)


def _nodes(model: Dataflow) -> list[Node]:
    return [node for graph in reached(model) for node in graph.nodes]


def _is_compact(node: Node) -> bool:
    """No operator's definition covers it, and plain operators can stand for it."""
    is_undefined_layer = recurrent.is_layer(node) and node.op not in OPERATORS
    return is_undefined_layer or is_hybrid(node) or any(map(weights.is_sparse, node.tensors))


def _each(model: G, change: Callable[[G], G]) -> G:
    main, *subgraphs = map(change, cast(list[G], [model, *model.subgraphs]))
    return main.replace(subgraphs=subgraphs)
