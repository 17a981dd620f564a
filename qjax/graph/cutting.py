"""The part of a graph that lies between some of its tensors."""

import collections
import dataclasses
import difflib
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from ..errors import QjaxError
from ..text import printable
from .control import Control, callees, control_of, without_uncalled
from .dataflow import Dataflow
from .folding import after_folding
from .ir import Node, Tensor
from .names import shortened, unique_names
from .state import handle_of, stalls

G = TypeVar("G", bound=Dataflow)

Places = str | Tensor | Sequence[str | Tensor]
"""Tensors, their names, or the names of the layers that write them."""


def cut(graph: G, outputs: Places, inputs: Places | None) -> G:
    """`Graph.cut`, for the tensors and nodes. `graph` has been verified."""
    ends = _tensors(graph, outputs, "outputs")
    starts = graph.inputs if inputs is None else _tensors(graph, inputs, "inputs")
    # Shape arithmetic may read a tensor before the cut, of which it needs only the shape.
    whole = graph if inputs is None else graph.replace(nodes=_folded_after(graph, starts, ends))
    nodes = _needed(whole, starts, ends)
    read = {*ends, *(tensor for node in nodes for tensor in node.inputs)}
    if inputs is not None:
        _require_closed(graph, nodes, starts, read)
    for node in nodes:
        if node.op == "ethos-u":
            raise QjaxError(
                f"{node.place}: its command stream has the addresses of the whole model, so it cannot be cut\n"
                "  fix: cut the model as it was before it was compiled"
            )
    part = without_uncalled(graph.replace(inputs=[t for t in starts if t in read], outputs=ends, nodes=nodes))
    # In a plan of the arena, a tensor that is now an output may be overwritten by a later one.
    return _unplanned(part).replace(subgraphs=[_unplanned(called) for called in part.subgraphs])


def _tensors(graph: Dataflow, places: Places, argument: str) -> list[Tensor]:
    listed = [places] if isinstance(places, str) or not isinstance(places, Iterable) else list(places)
    if not listed:
        raise QjaxError(f"`{argument}` is empty, and must name a tensor or a layer")
    tensors = [tensor for place in listed for tensor in _find(graph, place, argument)]
    for tensor, count in collections.Counter(tensors).items():
        if count > 1:
            raise QjaxError(f"`{argument}` names {_shown(graph, tensor)} twice: name it once")
        is_computed = tensor in graph.producers or tensor in graph.inputs
        if not is_computed or tensor.file_type == "RESOURCE":
            what = "a variable" if tensor.data is None else "a constant, whose values are in `tensor.data`"
            raise QjaxError(f"`{argument}` names {_shown(graph, tensor)}, {what}: name a layer's result")
    return tensors


def _find(graph: Dataflow, place: object, argument: str) -> Sequence[Tensor]:
    if isinstance(place, Tensor) and place in graph.consumers:
        return [place]
    if not isinstance(place, str):
        raise QjaxError(f"`{argument}` has {place!r}, which is neither a name nor a tensor of this graph")
    # `trace` and `save` number the tensors that share a name, or have none.
    numbered = unique_names(graph.tensors)
    layers = [node for node in graph.nodes if node.outputs]
    kinds: list[list[Sequence[Tensor]]] = [
        # A layer's short name is often that of its weights too.
        [[tensor] for tensor in graph.tensors if tensor.name == place and tensor.data is None],
        [node.outputs for node in layers if node.name == place],
        [node.outputs for node in layers if node.alias == place],
        [[tensor] for tensor, name in numbered.items() if name == place],
    ]
    for found in kinds:
        if len(found) == 1:
            return found[0]
    if found := kinds[0] or kinds[1] or kinds[2]:
        choices = ", ".join(printable(numbered[tensors[0]]) for tensors in found[:5])
        raise QjaxError(
            f"{place!r} in `{argument}` is the name of {len(found)} tensors or layers\n"
            f"  fix: pass the tensor itself, or one of the names {choices}"
        )
    names = [*(tensor.name for tensor in graph.inputs), *(node.name for node in layers)]
    below = [name for name in names if place in name][-5:]
    near = below or difflib.get_close_matches(place, names, n=5, cutoff=0)
    raise QjaxError(
        f"the graph has no tensor or layer {place!r}; the nearest are {printable(', '.join(near))}\n"
        "  fix: take a name from `[node.name for node in graph.nodes]`, or from `qjax inspect FILE`"
    )


def _shown(graph: Dataflow, tensor: Tensor) -> str:
    node = graph.producers.get(tensor)
    return printable(node.name if node and len(node.outputs) == 1 else shortened(tensor.name))


def _folded_after(graph: Dataflow, starts: Sequence[Tensor], ends: Sequence[Tensor]) -> list[Node]:
    named = {*starts, *ends}
    return after_folding(graph.nodes, {t: value for t, value in graph.folded.items() if t not in named})


def _needed(graph: Dataflow, starts: Sequence[Tensor], ends: Sequence[Tensor]) -> list[Node]:
    """The nodes that `ends` depend on, in this frame or through the state that earlier frames left."""
    uses = {node: _state_of(graph, graph, node) for node in graph.nodes}
    writers = collections.defaultdict(list)
    for node, entries in uses.items():
        if control_of(node) not in (Control.VAR_HANDLE, Control.READ_VARIABLE):
            for entry in entries:
                writers[entry].append(node)
    producers = {tensor: node for tensor, node in graph.producers.items() if tensor not in starts}
    pending = [producers[tensor] for tensor in ends if tensor in producers]
    # A node that skips frames stops all that come after it, whatever they read.
    last = max(map(graph.nodes.index, pending), default=0)
    pending += [node for node in graph.nodes[:last] if stalls(node) and tuple(starts) == graph.inputs]
    kept: set[Node] = set()
    while pending:
        if (node := pending.pop()) not in kept:
            kept.add(node)
            pending += [producers[tensor] for tensor in node.inputs if tensor in producers]
            if control_of(node) is not Control.CALL_ONCE:
                pending += [writer for entry in uses[node] for writer in writers[entry]]
    return [node for node in graph.nodes if node in kept]


def _state_of(model: Dataflow, graph: Dataflow, node: Node) -> set[Hashable]:
    """The variables that a node of `graph`, or a subgraph that it calls, may read or write."""
    makers = [node, *(graph.producers[tensor] for tensor in node.inputs if tensor in graph.producers)]
    entries: set[Hashable] = {handle_of(one) for one in makers if control_of(one) is Control.VAR_HANDLE}
    entries.update(tensor for tensor in node.inputs if tensor and tensor.variable)
    for called in callees(model, node):
        entries.update(*(_state_of(model, called, inner) for inner in called.nodes))
    return entries


def _require_closed(
    graph: Dataflow, nodes: Sequence[Node], starts: Sequence[Tensor], read: set[Tensor | None]
) -> None:
    for tensor in starts:
        if tensor not in read:
            raise QjaxError(
                f"the outputs do not depend on {_shown(graph, tensor)}, or only by way of other `inputs`\n"
                "  fix: leave it out of `inputs`, or name outputs that come after it"
            )
        if graph.producers.get(tensor) in nodes:
            raise QjaxError(
                f"{graph.producers[tensor].place}: `inputs` names one of its results, and the outputs need "
                "another\n  fix: name every result that they need"
            )
    if any(tensor in read and tensor not in starts for tensor in graph.inputs):
        # The branches that pass by the cut are the values that its nodes read and that come from before it.
        after = set(starts)
        for node in nodes:
            if not after.isdisjoint(node.inputs):
                after.update(node.outputs)
        operands = (t for node in nodes if not after.isdisjoint(node.inputs) for t in node.inputs)
        passing = [t for t in operands if t not in after and (t in graph.producers or t in graph.inputs)]
        missing = dict.fromkeys(passing or (t for t in graph.inputs if t in read and t not in starts))
        raise QjaxError(
            f"the outputs also depend on {', '.join(_shown(graph, tensor) for tensor in missing)}, "
            "which `inputs` does not lead to\n  fix: add that to `inputs`, or cut where no branch passes by"
        )


def _unplanned(graph: G) -> G:
    placed = (tensor for tensor in graph.tensors if tensor.offset is not None)
    return graph.with_tensors({tensor: dataclasses.replace(tensor, offset=None) for tensor in placed})
