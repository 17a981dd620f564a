"""Turns state that a graph takes and returns into variables that the runtime keeps."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ..builder import Builder
from ..graph import Graph
from ..ir import Tensor


def with_variables(graph: Graph, initial: Sequence[np.ndarray]) -> Graph:
    """The streaming form of a graph whose last outputs are the next values of its last inputs.

    `initial` has the real values of those inputs before the first frame.
    """
    count = len(initial)
    if not count:
        return graph
    setup, before, after = Builder(), Builder(), Builder()
    before.add("CALL_ONCE", (), (), {"init_subgraph_index": 1}, name="initial_state")
    for old, new, values in zip(graph.inputs[-count:], graph.outputs[-count:], initial, strict=True):
        first = dataclasses.replace(old, name=f"{old.name}/initial", data=old.quantize(values))
        setup.add("ASSIGN_VARIABLE", (_handle(setup, old.name), first), (), name=first.name)
        handle = _handle(before, old.name)
        before.add("READ_VARIABLE", (handle,), (old,))
        after.add("ASSIGN_VARIABLE", (handle, new), (), name=f"{old.name}/write")
    return graph.replace(
        inputs=graph.inputs[:-count],
        outputs=graph.outputs[:-count],
        nodes=(*before.nodes, *graph.nodes, *after.nodes),
        subgraphs=[Graph((), (), setup.nodes, name="initial_state")],
    )


def _handle(builder: Builder, name: str) -> Tensor:
    handle = Tensor(f"{name}/handle", (), np.int32, file_type="RESOURCE")
    return builder.add("VAR_HANDLE", (), (handle,), {"container": "", "shared_name": name}).output
