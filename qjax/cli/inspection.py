"""What is in a model, as JSON and as text."""

import collections
from collections.abc import Iterable

import numpy as np

from qjax.export.ethos_u.footprint import footprint_of_compiled_graph
from qjax.graph import Graph, Tensor, signatures
from qjax.graph.control import STRUCTURAL
from qjax.graph.expand import recurrent
from qjax.graph.passes.shapes import open_axes
from qjax.ops.registry import OPERATORS
from qjax.targets.board import Board
from qjax.targets.ethos_u.compiled import ETHOS_U, compiled_for
from qjax.text import printable, table


def as_json(graph: Graph) -> dict[str, object]:
    compiled = None
    if accelerators := compiled_for(graph):
        compiled = {
            "accelerators": accelerators,
            "command_streams": _all_operators(graph).count(ETHOS_U),
            "cpu_operators": _cpu_operators(graph),
            "footprint": footprint_of_compiled_graph(graph, Board()).to_dict(),
        }
    return {
        "inputs": [_tensor_as_json(tensor) for tensor in graph.inputs],
        "outputs": [_tensor_as_json(tensor) for tensor in graph.outputs],
        "operators": [
            {
                "op": node.op,
                "name": node.alias or node.name,
                "layer": node.name,
                "inputs": [None if tensor is None else tensor.name for tensor in node.inputs],
                "outputs": [_tensor_as_json(tensor) for tensor in node.outputs],
            }
            for node in graph.nodes
        ],
        "operator_counts": _counted(node.op for node in graph.nodes),
        "unsupported": _unsupported(graph),
        "constant_bytes": _constant_bytes(graph),
        "signatures": signatures.keys(graph),
        "metadata": list(graph.metadata),
        "compiled": compiled,
    }


def as_text(graph: Graph) -> str:
    ends = [("input", tensor.name, _tensor_as_text(tensor)) for tensor in graph.inputs]
    ends += [("output", tensor.name, _tensor_as_text(tensor)) for tensor in graph.outputs]
    layers = [
        (str(index), node.op, "; ".join(map(_tensor_as_text, node.outputs)), node.name)
        for index, node in enumerate(graph.nodes)
    ]
    counts = _counted(node.op for node in graph.nodes)
    notes = [f"{len(layers)} operators: {_listed(counts)}", f"{_constant_bytes(graph):,} bytes of constants"]
    if any(axis > 0 for tensor in graph.inputs for axis in open_axes(tensor)):
        notes.append("a size with ? is open in the file: --input-shape sets it")
    if signatures.others(graph):
        notes.append(
            f"the first of the signatures {', '.join(signatures.keys(graph))}: --signature shows another"
        )
    if unsupported := _unsupported(graph):
        notes.append(f"qjax cannot run {', '.join(unsupported)}")
    if accelerators := compiled_for(graph):
        on_cpu, footprint = _cpu_operators(graph), footprint_of_compiled_graph(graph, Board())
        cpu_note = f"{sum(on_cpu.values())} operators on the CPU: {_listed(on_cpu)}"
        notes += [
            f"compiled by Vela for {' and '.join(accelerators)}",
            cpu_note if on_cpu else "nothing on the CPU",
            f"{footprint}; the file does not record its memory mode, and `qjax check` takes another",
        ]
    return "\n\n".join([table(ends, "<<<"), table(layers, "><<<"), "\n".join(map(printable, notes))])


def _tensor_as_json(tensor: Tensor) -> dict[str, object]:
    return {
        "name": tensor.name,
        "shape": list(tensor.shape),
        "open_axes": open_axes(tensor),
        "dtype": tensor.dtype.name,
        "scale": np.asarray(tensor.scale).tolist(),
        "zero_point": np.asarray(tensor.zero_point).tolist(),
    }


def _tensor_as_text(tensor: Tensor) -> str:
    # Any batch size runs, so an open batch axis is no news.
    sizes = [
        f"{size}?" if axis and axis in open_axes(tensor) else str(size)
        for axis, size in enumerate(tensor.shape)
    ]
    text = f"{tensor.dtype.name}[{', '.join(sizes)}]"
    if isinstance(tensor.scale, float):
        text += f" scale {tensor.scale:.6g} zero point {tensor.zero_point}"
    return text


def _counted(ops: Iterable[str]) -> dict[str, int]:
    return dict(collections.Counter(ops).most_common())


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {op}" for op, count in counts.items())


def _all_operators(graph: Graph) -> list[str]:
    return [node.op for each in (graph, *graph.subgraphs) for node in each.nodes]


def _cpu_operators(compiled: Graph) -> dict[str, int]:
    return _counted(op for op in _all_operators(compiled) if op != ETHOS_U)


def _unsupported(graph: Graph) -> list[str]:
    known = {*OPERATORS, *STRUCTURAL, ETHOS_U, "DENSIFY"}
    return list(dict.fromkeys(n.op for n in graph.nodes if n.op not in known and not recurrent.is_layer(n)))


def _constant_bytes(graph: Graph) -> int:
    return sum(tensor.data.nbytes for tensor in graph.tensors if tensor.data is not None)
