"""What is in a model."""

import collections
from typing import Any

import numpy as np

from qjax.graph import Graph, Tensor
from qjax.graph.state import STRUCTURAL
from qjax.ops.registry import OPERATORS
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
        "unsupported": [op for op in counts if op not in {*OPERATORS, *STRUCTURAL, "VAR_HANDLE", "ethos-u"}],
        "constant_bytes": sum(tensor.data.nbytes for tensor in graph.tensors if tensor.data is not None),
        "signatures": [signature.key for signature in graph.signatures],
        "metadata": list(graph.metadata),
    }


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
    counts = description["operator_counts"]
    listed = ", ".join(f"{count} {op}" for op, count in counts.items())
    notes = [f"{len(layers)} operators: {listed}", f"{description['constant_bytes']:,} bytes of constants"]
    if description["unsupported"]:
        notes.append(f"qjax cannot run {', '.join(description['unsupported'])}")
    if "ethos-u" in counts:
        notes.append("compiled by Vela: `qjax emulate` runs it")
    return "\n\n".join([table(ends, "<<<"), table(layers, "><<<"), "\n".join(map(printable, notes))])
