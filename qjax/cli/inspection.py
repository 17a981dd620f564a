"""What is in a model."""

import collections
import dataclasses
from typing import Any

import numpy as np

from qjax.export.ethos_u.footprint import footprint_of_compiled_graph
from qjax.graph import Graph, Tensor
from qjax.graph.control import STRUCTURAL
from qjax.ops.registry import OPERATORS
from qjax.targets.board import Board
from qjax.targets.ethos_u.compiled import ETHOS_U, compiled_for
from qjax.targets.footprint import Footprint
from qjax.text import printable, table


def _tensor(tensor: Tensor) -> dict[str, Any]:
    scale, zero_point = (
        None if x is None else np.asarray(x).tolist() for x in (tensor.scale, tensor.zero_point)
    )
    return {
        "name": tensor.name,
        "shape": list(tensor.shape),
        "dtype": tensor.dtype.name,
        "scale": scale,
        "zero_point": zero_point,
    }


def describe(graph: Graph) -> dict[str, Any]:
    counts = collections.Counter(node.op for node in graph.nodes)
    return {
        "inputs": [_tensor(tensor) for tensor in graph.inputs],
        "outputs": [_tensor(tensor) for tensor in graph.outputs],
        "operators": [
            {
                "op": node.op,
                "name": node.name,
                "inputs": [tensor and tensor.name for tensor in node.inputs],
                "outputs": [_tensor(tensor) for tensor in node.outputs],
            }
            for node in graph.nodes
        ],
        "operator_counts": dict(counts.most_common()),
        "unsupported": [op for op in counts if op not in {*OPERATORS, *STRUCTURAL, "VAR_HANDLE", ETHOS_U}],
        "constant_bytes": sum(tensor.data.nbytes for tensor in graph.tensors if tensor.data is not None),
        "signatures": [signature.key for signature in graph.signatures],
        "metadata": list(graph.metadata),
        "compiled": _compilation(graph),
    }


def _compilation(graph: Graph) -> dict[str, Any] | None:
    """For a file that Vela compiled: its NPU, what it leaves to the CPU, and its memory."""
    if not (accelerators := compiled_for(graph)):
        return None
    ops = [node.op for each in (graph, *graph.subgraphs) for node in each.nodes]
    return {
        "accelerators": accelerators,
        "command_streams": ops.count(ETHOS_U),
        "cpu_operators": dict(collections.Counter(op for op in ops if op != ETHOS_U).most_common()),
        "footprint": footprint_of_compiled_graph(graph, Board()).to_dict(),
    }


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {op}" for op, count in counts.items())


def _compilation_notes(compiled: dict[str, Any]) -> list[str]:
    on_cpu = compiled["cpu_operators"]
    fields = {field.name: compiled["footprint"][field.name] for field in dataclasses.fields(Footprint)}
    return [
        f"compiled by Vela for {' and '.join(compiled['accelerators'])}",
        f"{sum(on_cpu.values())} operators on the CPU: {_listed(on_cpu)}" if on_cpu else "nothing on the CPU",
        f"{Footprint(**fields)}; the file does not record its memory mode, and `qjax check` takes another",
    ]


def _format(tensor: dict[str, Any]) -> str:
    text = f"{tensor['dtype']}{tensor['shape']}"
    if isinstance(tensor["scale"], float):
        text += f" scale {tensor['scale']:.6g} zero point {tensor['zero_point']}"
    return text


def as_text(description: dict[str, Any]) -> str:
    ends = [(side, t["name"], _format(t)) for side in ("input", "output") for t in description[f"{side}s"]]
    layers = [
        (str(index), node["op"], "; ".join(map(_format, node["outputs"])), node["name"])
        for index, node in enumerate(description["operators"])
    ]
    listed = _listed(description["operator_counts"])
    notes = [f"{len(layers)} operators: {listed}", f"{description['constant_bytes']:,} bytes of constants"]
    if description["unsupported"]:
        notes.append(f"qjax cannot run {', '.join(description['unsupported'])}")
    if description["compiled"]:
        notes += _compilation_notes(description["compiled"])
    return "\n\n".join([table(ends, "<<<"), table(layers, "><<<"), "\n".join(map(printable, notes))])
