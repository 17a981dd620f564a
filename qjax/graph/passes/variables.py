"""Turns state that a graph takes and returns into variables that the runtime keeps."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ..graph import Graph
from ..ir import Node, Tensor


def with_variables(graph: Graph, initial: Sequence[np.ndarray]) -> Graph:
    """The streaming form of a graph whose last outputs are the next values of its last inputs.

    `initial` has the real values of those inputs before the first frame.
    """
    count = len(initial)
    if not count:
        return graph
    setup: list[Node] = []
    reads, writes = [Node("CALL_ONCE", (), (), {"init_subgraph_index": 1}, name="initial_state")], []
    for old, new, values in zip(graph.inputs[-count:], graph.outputs[-count:], initial, strict=True):
        first = dataclasses.replace(old, name=f"{old.name}/initial", data=old.quantize(values))
        inner, outer = _handle(old.name), _handle(old.name)
        setup += [inner, Node("ASSIGN_VARIABLE", (inner.output, first), (), name=first.name)]
        reads += [outer, Node("READ_VARIABLE", (outer.output,), (old,))]
        writes.append(Node("ASSIGN_VARIABLE", (outer.output, new), (), name=f"{old.name}/write"))
    return graph.replace(
        inputs=graph.inputs[:-count],
        outputs=graph.outputs[:-count],
        nodes=(*reads, *graph.nodes, *writes),
        subgraphs=[Graph((), (), tuple(setup), name="initial_state")],
    )


def _handle(name: str) -> Node:
    handle = Tensor(f"{name}/handle", (), np.dtype(np.int32), file_type="RESOURCE")
    return Node("VAR_HANDLE", (), (handle,), {"container": "", "shared_name": name})
