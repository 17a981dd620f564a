"""What `calibrate` tells the user: what it chose and what that costs, and where it has doubts."""

import math
from collections.abc import Iterator

import numpy as np

from qjax.core.operator import Family
from qjax.graph import Graph, Node
from qjax.targets.boundary import float_boundary
from qjax.text import printable
from qjax.typing import Params

from ..analysis.attribution import Attribution
from ..analysis.sensitivity import LayerError, layer_errors
from .repair import FEWEST_SAMPLES, POOR_DB, Repair, Trial


def announcement(search: Repair) -> str:
    before, after = search.plain_net.plan.graph, search.best.attempt.net.plan.graph
    costs = [f"{len(after.nodes)} operators in place of {len(before.nodes)}"]
    if share := _wide_share(after) - _wide_share(before):
        costs.append(f"{share:.0%} of the multiplications have 16 bits, and take at least twice the cycles")
    if on_cpu := float_boundary(after):
        costs.append(
            f"{len(on_cpu)} operators run in float on the CPU, which pinning the input or output turns off"
        )
    for role, old, new in (("input", before.inputs, after.inputs), ("output", before.outputs, after.outputs)):
        costs += [
            f"the {role} {b.name!r} is {b.dtype}" for a, b in zip(old, new, strict=True) if a.dtype != b.dtype
        ]
    lines = [
        f"calibrate: plain int8 gave {search.plain_db:.1f} dB at the outputs, and this gives {search.best.db:.1f} dB",
        *(f"chose: {remedy.description}" for remedy in search.taken),
        f"cost: {'; '.join(costs)}",
        'to keep plain int8, trace with activations="int8"',
    ]
    return "\n  ".join(map(printable, lines))


def _wide_share(graph: Graph) -> float:
    products = {node: _multiplications(node) for node in graph.nodes if node.operator.sums_products}
    wide = sum(count for node, count in products.items() if node.output.dtype == np.int16)
    return wide / max(sum(products.values()), 1)


def _multiplications(node: Node) -> int:
    if node.operator.family is Family.CONVOLUTION and node.operator.weights is not None:
        return node.output.size * node.inputs[node.operator.weights[0]].size // node.output.shape[-1]
    return node.output.size * node.inputs[0].shape[-1]


def doubts(search: Repair, params: Params) -> Iterator[str]:
    """The text of each warning about the calibrated `params`."""
    result, attempt = search.best, search.best.attempt
    if attempt.corrects or attempt.narrow:
        result = search.trial_of(attempt, attempt.net.freeze_plan(params))
    samples = search.samples
    if samples < FEWEST_SAMPLES or search.is_constant:
        data = f"{samples} sample(s)" if samples < FEWEST_SAMPLES else f"{samples} samples that are all alike"
        figure = f" ({result.db:.1f} dB on those)" if math.isfinite(result.db) else ""
        yield (
            f"the calibration data has only {data}, too little to set the ranges or to tell how near the integer "
            f"net is to the float model{figure}\n  fix: give a hundred or more varied samples of real data"
        )
    elif result.db < POOR_DB and result.evaluation.varied:
        worst = layer_errors(Attribution(attempt.net, params, search.clips))[0]
        place = "  ".join(part for part in (worst.source, worst.name, worst.op) if part)
        lines = [
            f"the integer net is far from the float model: {result.db:.1f} dB at the outputs, "
            f"cosine {result.evaluation.cosine:.3f}",
            f"the largest cause is the {'weights' if worst.weights > worst.activations else 'result'} of {place}",
            f"fix: {_next_step(search, result, worst)}; `training.sensitivity` lists every layer",
        ]
        yield "\n  ".join(map(printable, lines))


def _next_step(search: Repair, result: Trial, worst: LayerError) -> str:
    formats = result.attempt.net.plan.formats
    if search.best.db >= POOR_DB and result.attempt.narrow:
        return f"train it with `training.fit`, or widen that layer with weights={{{worst.name!r}: 'int8'}}"
    if port := next((port for port in search.ports if not port.is_open), None):
        return (
            f"the {port.role} {port.tensor.name!r} has channels with their own units or offsets: standardise it "
            "outside the model, or leave out its pin and `activations` so that calibration can"
        )
    if search.hardly_varies:
        return "the outputs hardly differ between samples: calibrate a trained model, on real data"
    if formats.activations.names_default or formats.activations.patterns:
        return "leave out `activations`, so that calibration may choose wider types and better forms"
    return f"train it with `training.fit`, or keep that layer in float with activations={{{worst.name!r}: 'float32'}}"
