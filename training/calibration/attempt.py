"""One calibration of one plan: its ranges, and how near they bring it to the float model."""

import dataclasses
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from qjax.errors import QjaxError
from qjax.graph import Graph, Tensor
from qjax.net import recipe
from qjax.net.masks import Masks, with_masks
from qjax.net.net import Net
from qjax.net.plan.plan import Plan
from qjax.net.prepare import operands, ranges
from qjax.net.prepare.repeats import once_each
from qjax.net.steps import INT8_MAGNITUDE
from qjax.net.zeros import with_found_zeros
from qjax.typing import Array, Params, PyTree

from ..samples import Inputs, size_of, unpadded
from .equalisation import equalised
from .observation import Observations, judged_tensors
from .reconstruction import reconstructed
from .smoothing import smoothed

Chunks = Sequence[tuple[Inputs, int]]


@dataclasses.dataclass(frozen=True)
class Job:
    """The arguments of `calibrate` that every attempt shares."""

    model: PyTree
    masks: Masks
    keeps_given: bool
    """Whether the 8-bit weights of an integer graph are still its own, and so lie on their grid already."""
    method: str
    equalise: bool | None
    correct_bias: bool | None
    adaround: bool | None


class Attempt:
    """Reads `stream` once and chooses the ranges. The slow corrections of weights wait for `params`."""

    def __init__(self, net: Net, job: Job, stream: Iterable[tuple[Inputs, int]]) -> None:
        self.net, self.job = net, job
        plan = net.plan
        self.narrow = [t for t, weights in plan.weights.items() if weights.max_magnitude < INT8_MAGNITUDE]
        given = {t for t in plan.weights if job.keeps_given and t.name in net.given_ranges}
        self._settled = given - set(self.narrow)
        self._coarse = any(t.dtype == np.uint8 and t not in self._settled for t in plan.weights)
        self.constants = self._unequalised = model_constants(net, job.model)
        self._corrections: dict[str, ranges.Entry] = {}
        if job.equalise or (job.equalise is None and self._coarse):
            self.constants, self._corrections = equalised(plan, self.constants)
        if plan.smoothing:
            # Only a remedy smooths, and remedies are tried on a bounded sample.
            stream = list(stream)
            inputs = [chunk for chunk, _ in stream]
            self.constants, self._corrections = smoothed(plan, self.constants, self._corrections, inputs)
        self.seen = Observations(net, self.constants, stream)
        self.activations = self.seen.entries(job.method)
        self.activations |= ranges.tied_entries(plan, self.activations)

    def params(self, sample: Chunks) -> Params:
        entries = self._entries(self.net.plan)
        if self.corrects:
            adaptive, correct_bias = self._adaptive, self._corrects_bias
            entries = reconstructed(self.net, self.constants, entries, sample, adaptive, correct_bias)
        return self._as_params(entries)

    def uncorrected_params(self) -> Params:
        return self._as_params(self._entries(self.net.plan))

    def _as_params(self, entries: dict[str, ranges.Entry]) -> Params:
        model = jax.tree.map(jnp.asarray, self.job.model)
        source, plan = self.net.source, self.net.plan
        masks = with_found_zeros(source, plan, self.job.model, self.job.masks, self._unequalised)
        return {"model": model, "ranges": jax.device_put(with_masks(self._completed(plan, entries), masks))}

    @property
    def corrects(self) -> bool:
        return bool(self._adaptive or self._corrects_bias)

    @property
    def _adaptive(self) -> list[Tensor]:
        if self.job.adaround is None:
            return self.narrow
        return list(self.net.plan.weights) if self.job.adaround else []

    @property
    def _corrects_bias(self) -> bool:
        return bool(self.narrow or self._coarse) if self.job.correct_bias is None else self.job.correct_bias

    def graph(self) -> Graph:
        """The integer graph with eight bits for every weight, since wider activations cannot mend narrow ones."""
        plan = self.net.plan
        full = {
            tensor: dataclasses.replace(one, levels=(one.zero_point - 127, one.zero_point + 127))
            for tensor, one in plan.weights.items()
            if tensor in self.narrow
        }
        plan = dataclasses.replace(plan, weights={**plan.weights, **full})
        entries = self._completed(plan, self._entries(plan))
        return operands.frozen_graph(plan, operands.prepare(plan, entries, self._unequalised))

    def outputs(self, graph: Graph, sample: Chunks) -> list[np.ndarray]:
        """The real values that a frozen form of this plan gives to `judged_tensors`."""
        frozen = dict(zip(self.net.plan.graph.tensors, graph.tensors, strict=True))
        judged = graph.replace(outputs=[frozen[tensor] for tensor in judged_tensors(self.net)], signatures=())
        parts = []
        for inputs, count in sample:
            results = judged(*(tensor.quantize(x) for tensor, x in zip(graph.inputs, inputs, strict=True)))
            pairs = zip(judged.outputs, jax.tree.leaves(results), strict=True)
            parts.append([unpadded(t.dequantize(y), count, size_of(self.net, inputs)) for t, y in pairs])
        return [np.concatenate(list(map(np.atleast_1d, pieces))) for pieces in zip(*parts, strict=True)]

    def _entries(self, plan: Plan) -> dict[str, ranges.Entry]:
        entries = dict(self._corrections)
        for tensor, weights in plan.weights.items():
            if tensor in self._settled and tensor.name not in entries:
                entries[tensor.name] = jax.device_get(self.net.given_ranges[tensor.name])
                continue
            values = self.constants[tensor]
            clips = self.job.method != "minmax" and weights.max_magnitude < INT8_MAGNITUDE
            scale = ranges.least_error_scale(weights, values) if clips else None
            entry = ranges.weight_entry(weights, values, scale)
            entries[tensor.name] = {**entry, **entries.get(tensor.name, {})}
        return entries | self.activations

    def _completed(self, plan: Plan, entries: dict[str, ranges.Entry]) -> dict[str, ranges.Entry]:
        return recipe.completed(plan, entries, self._unequalised, self.net.stats["model"], self.seen.silent)


def _read_only(values: Array) -> np.ndarray:
    view = np.asarray(values, order="C").view()
    view.flags.writeable = False
    return view


def model_constants(net: Net, model: PyTree) -> dict[Tensor, np.ndarray]:
    """The float constants that these parameters give, with BatchNorm folded in."""
    from_model = net.source.constants(*jax.tree.map(np.asarray, (model, net.source.stats)))
    real = operands.real_constants(net.plan, from_model)
    # Weights that are still as they were traced need no copy, so that all attempts share them.
    traced = {tensor: net.plan.sources[tensor].data for tensor in net.plan.weights}
    real |= {tensor: data for tensor, data in traced.items() if np.array_equal(data, real[tensor])}
    values = dict(zip(real, once_each(_read_only, list(real.values())), strict=True))
    for tensor, value in values.items():
        multiplies = tensor in net.plan.weights or tensor in net.plan.biases
        if np.isnan(value).any() or (multiplies and np.isinf(value).any()):
            raise QjaxError(f"the model's constant {tensor.name} is not finite; load parameters that are")
    return values
