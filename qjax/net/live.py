"""The forward pass of training from scratch: BatchNorm on the batch's statistics, dropout, moving ranges."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..errors import QjaxError, QjaxWarning
from ..fixedpoint.scales import Array
from ..frontend.recognised import Dropout, Normalisation, Recognised
from ..graph import Node, Tensor
from ..graph.execute import is_batched
from ..qarray import QArray
from . import forward, moving, operands
from .plan import Plan, Range, made_from

BATCH = "qjax_batch"


def run_live(
    source: Recognised,
    plan: Plan,
    params: Mapping[str, Any],
    stats: Mapping[str, Any],
    key: Array,
    inputs: Sequence[Array],
    moving_ranges: bool,
) -> tuple[list[Array], dict[str, Any]]:
    """The dequantized taps for a batch, and the statistics after it."""
    if source.normalisations and any("input_gain" in entry for entry in params["ranges"].values()):
        raise QjaxError("equalised layers need BatchNorm's frozen statistics: calibrate without equalisation")
    names = {tensor.name for tensor in plan.graph.tensors}
    for place in (*source.lost_dropouts, *(d.tensor for d in source.dropouts if d.tensor not in names)):
        warnings.warn(
            f"{place}  this dropout is left out: what it acts on is merged into the next step, or has another one\n"
            "  fix: put one dropout just before the next layer with weights",
            QjaxWarning,
            stacklevel=2,
        )

    def one_sample(*sample: Array) -> tuple[list[Array], dict[str, Any]]:
        run = _LivePass(
            source, plan, params, stats, jax.random.fold_in(key, lax.axis_index(BATCH)), moving_ranges
        )
        return run(sample)

    axes = [0 if is_batched(tensor) else None for tensor in plan.graph.inputs]
    samples = [x if axis is None else x[:, None] for x, axis in zip(inputs, axes, strict=True)]
    taps, after = jax.vmap(one_sample, axes, (0, None), axis_name=BATCH)(*samples)
    return [lax.collapse(tap, 0, 2) for tap in taps], after


class _LivePass:
    def __init__(
        self,
        source: Recognised,
        plan: Plan,
        params: Mapping[str, Any],
        stats: Mapping[str, Any],
        key: Array,
        observes: bool,
    ) -> None:
        self.source, self.plan, self.model, self.stats = source, plan, params["model"], stats
        self.key, self.observes = key, observes
        self.entries = params["ranges"]
        self.from_model = dict(source.constants(self.model, stats["model"]))
        self.resolved = operands.prepare(
            plan, self.entries, operands.real_constants(plan, self.from_model), stats["ranges"]
        )
        self.values = dict(self.resolved.constants)
        self.by_name = {tensor.name: tensor for tensor in plan.graph.tensors}
        self.dropouts = {self.by_name[d.tensor]: d for d in source.dropouts if d.tensor in self.by_name}
        self.averages: dict[tuple[Any, ...], Array] = {}
        self.spans: dict[Range, list[tuple[Array, Array]]] = {range_: [] for range_ in plan.ranges_by_name}

    def __call__(self, sample: Sequence[Array]) -> tuple[list[Array], dict[str, Any]]:
        plan, layers = self.plan, {node.name: node for node in self.source.graph.nodes}
        waiting = {norm: layers[norm.node] for norm in self.source.normalisations}
        self.values.update(forward.quantized_inputs(plan, self.resolved, sample))
        for tensor, x in self.resolved.constants.items():
            self.observe(tensor, forward.real_value(x))
        for tensor, x in zip(plan.graph.inputs, sample, strict=True):
            self.finish(tensor, x)
        for node in plan.graph.nodes:
            read = {name for t in node.inputs if t in plan.sources for name in made_from(plan.sources[t])}
            for norm, layer in list(waiting.items()):
                if read & {tensor.name for tensor in layer.inputs if tensor and tensor.data is not None}:
                    self.normalise(norm, waiting.pop(norm))
            self.values.update(forward.quantized_node(plan, node, self.resolved.specs, self.values))
            # The integers cannot show what lies beyond their range.
            unclipped = forward.float_node(node, self.reals(node)) if self.observes else {}
            for tensor in node.outputs:
                self.finish(tensor, unclipped.get(tensor))
        return [forward.real_value(self.values[tensor]) for tensor in plan.taps], self.stats_after()

    def reals(self, node: Node) -> dict[Tensor, Array]:
        held = {tensor: self.values[tensor] for tensor in node.inputs if tensor}
        return {t: x.values if x.scale is None else lax.stop_gradient(x.to_float()) for t, x in held.items()}

    def finish(self, tensor: Tensor, unclipped: Array | None) -> None:
        dropout = self.dropouts.get(tensor)
        if dropout:
            self.drop(tensor, dropout)
        if unclipped is not None:
            self.observe(tensor, unclipped / (1 - dropout.rate) if dropout else unclipped)

    def observe(self, tensor: Tensor, values: Array) -> None:
        range_ = self.plan.ranges.get(tensor)
        if not self.observes or range_ is None or range_.fixed is not None:
            return
        values = lax.stop_gradient(jnp.asarray(values, np.float32))
        if self.holds_a_mask(range_):
            # Masks and padding saturate, and must not drag the range along.
            spec = self.resolved.specs[tensor]
            steps = values / spec.scale + spec.zero_point
            values = jnp.where((steps < spec.limits[0] + 0.5) | jnp.isinf(values), 0, values)
        self.spans[range_].append((lax.pmin(values.min(), BATCH), lax.pmax(values.max(), BATCH)))

    def holds_a_mask(self, range_: Range) -> bool:
        return any(
            np.isinf(self.plan.sources[t].data).any() for t in range_.members if t in self.plan.sources
        )

    def drop(self, tensor: Tensor, dropout: Dropout) -> None:
        self.key, key = jax.random.split(self.key)
        kept = jax.random.bernoulli(key, 1 - dropout.rate, dropout.mask_shape)
        real = jnp.where(kept, forward.real_value(self.values[tensor]) / (1 - dropout.rate), 0)
        spec = self.resolved.specs[tensor]
        self.values[tensor] = QArray(real) if spec.scale is None else operands.quantize(real, spec)

    def normalise(self, norm: Normalisation, layer: Node) -> None:
        """Measures the layer's float result on this batch, and folds those statistics into its weights."""
        running = self.stats["model"]
        unfolded = norm.unfolded(self.model, running)

        def operand(tensor: Tensor) -> Array:
            if tensor.data is None:
                return forward.real_value(self.values[self.by_name[tensor.name]])
            return unfolded.get(tensor.name, tensor.data)

        linear = dataclasses.replace(layer, attrs={**layer.attrs, "activation": "NONE"})
        z = forward.float_node(linear, {t: operand(t) for t in layer.inputs if t})[layer.output]
        z = z.reshape(-1, z.shape[-1])
        mean = lax.pmean(z.mean(axis=0), BATCH)
        batch: dict[Any, Array] = {
            norm.mean: mean,
            norm.variance: lax.pmean(jnp.square(z - mean).mean(axis=0), BATCH),
        }
        measured = jax.tree.map_with_path(
            lambda path, old: batch[path].reshape(old.shape) if path in batch else old, running
        )
        for path, old in jax.tree.leaves_with_path(running):
            if path in batch:
                new = lax.stop_gradient(batch[path]).reshape(old.shape)
                self.averages[path] = (norm.momentum * old + (1 - norm.momentum) * new).astype(old.dtype)
        refolded = norm.constants(self.model, measured)
        self.from_model.update(refolded)
        self.requantize([t for t, source in self.plan.sources.items() if made_from(source) & refolded.keys()])

    def requantize(self, tensors: Sequence[Tensor]) -> None:
        constants = operands.real_constants(self.plan, self.from_model)
        self.resolved = operands.prepare_again(self.plan, self.entries, constants, tensors, self.resolved)
        self.values.update(self.resolved.constants)

    def stats_after(self) -> dict[str, Any]:
        model = jax.tree.map_with_path(lambda path, old: self.averages.get(path, old), self.stats["model"])
        if not self.observes:
            return {"model": model, "ranges": self.stats["ranges"]}
        seen = [jnp.asarray(spans) for spans in self.spans.values()]
        spans = [(pairs[:, 0].min(), pairs[:, 1].max()) for pairs in seen]
        return {"model": model, "ranges": moving.updated(self.stats["ranges"], spans, self.resolved.sizes)}
