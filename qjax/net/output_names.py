"""Names a graph's outputs by the keys of the dict, or the fields of the tuple, that the model returns."""

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

import jax
from jax.tree_util import FlattenedIndexKey, SequenceKey, keystr

from ..frontend.recognised import Recognised
from ..graph import Graph, Signature, Tensor
from ..graph.names import Names
from .plan.boundary import Pins
from .plan.plan import Plan

Key = TypeVar("Key")


def output_keys(source: Recognised) -> dict[int, str]:
    """By position, for each output that has a key. Nested keys are joined by underscores."""
    names, keys, stated = Names(), {}, dict(enumerate(source.output_names))
    for path, position in jax.tree.leaves_with_path(
        source.out_tree.unflatten(range(source.out_tree.num_leaves))
    ):
        named = [not isinstance(key, SequenceKey | FlattenedIndexKey) for key in path]
        if any(named):
            keys[position] = names.unique(keystr(path[named.index(True) :], simple=True, separator="_"))
        elif name := stated.get(position):
            keys[position] = names.unique(name)
    return keys


def output_position(source: Recognised, name: Key) -> Key | int:
    """The position of the output with this key. Anything else, such as a layer's name, is passed on."""
    if any(tensor.name == name for tensor in source.graph.outputs):
        return name
    return next((position for position, key in output_keys(source).items() if key == name), name)


def by_position(source: Recognised, pins: Pins) -> Pins:
    """`pin_outputs`, with positions in the place of the model's keys."""
    if not isinstance(pins, Mapping):
        return pins
    return {output_position(source, name): pin for name, pin in pins.items()}


def frozen_names(source: Recognised, plan: Plan) -> dict[str, str]:
    """From the names of the plan's tensors to those in the frozen graph, where they differ.

    The plan keeps its layers' names, under which the ranges are stored.
    """
    graph = plan.graph
    keys = output_keys(source) if plan.formats.version > 1 else {}
    wanted = {graph.outputs[position]: key for position, key in keys.items()}
    # Inputs have first claim to a name, then outputs.
    names = Names((t.name for t in graph.inputs), reserved=(*keys.values(), *(t.name for t in graph.tensors)))
    renamed: dict[Tensor, str] = {}
    for tensor in (*wanted, *graph.tensors) if keys else ():
        if tensor not in renamed and tensor not in graph.inputs:
            renamed[tensor] = names.unique(wanted.get(tensor, tensor.name))
    return {tensor.name: name for tensor, name in renamed.items() if name != tensor.name}


def with_output_names(graph: Graph, source: Recognised, plan: Plan) -> Graph:
    """`graph`, which is the plan's with its integers and variables, with the model's keys on its outputs."""
    names: Mapping[str, str] = frozen_names(source, plan)
    if not names:
        return graph
    renamed = (tensor for tensor in graph.tensors if tensor.name in names)
    graph = graph.with_tensors({t: dataclasses.replace(t, name=names[t.name]) for t in renamed})
    keys = output_keys(source)
    if all(graph.outputs[position].name == key for position, key in keys.items()):
        return graph
    # An input has the name of an output. Tensors cannot share one, but a signature's two sides can.
    inputs = {tensor.name: position for position, tensor in enumerate(graph.inputs)}
    outputs = {keys.get(position, tensor.name): position for position, tensor in enumerate(graph.outputs)}
    return graph.replace(signatures=(Signature("serving_default", inputs, outputs),))
