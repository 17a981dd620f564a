"""Hides a model's bool inputs and outputs from Vela.

For the Ethos-U55 and U65, Vela converts them with operators that those NPUs lack, and then compiles nothing. Only
the CPU touches them, so they can pass through Vela as int8, which has the same size.
"""

from collections.abc import Sequence

from ai_edge_litert import schema_py_generated as schema

_TYPE_FIELD = 6
"""The place of `type` in a tensor's table."""


def _ports(model: bytes | bytearray) -> list[schema.Tensor]:
    graph = schema.Model.GetRootAs(model).Subgraphs(0)
    inputs = [graph.Inputs(position) for position in range(graph.InputsLength())]
    outputs = [graph.Outputs(position) for position in range(graph.OutputsLength())]
    return [graph.Tensors(index) for index in (*inputs, *outputs)]


def find(model: bytes) -> list[int]:
    """Their positions among the inputs followed by the outputs."""
    return [position for position, port in enumerate(_ports(model)) if port.Type() == schema.TensorType.BOOL]


def with_type(model: bytes, positions: Sequence[int], file_type: str) -> bytes:
    """The same bytes but for the type of some ports, so that nothing in the file moves."""
    if not positions:
        return model
    changed, ports = bytearray(model), _ports(model)
    for position in positions:
        table = ports[position]._tab
        changed[table.Pos + table.Offset(_TYPE_FIELD)] = getattr(schema.TensorType, file_type)
    return bytes(changed)
