"""A traced model."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import QjaxError
from ..frontend.recognised import Recognised
from ..graph import Graph, Tensor
from ..graph.execute import accept_inputs
from ..graph.passes.variables import with_variables
from ..typing import Array
from . import forward, live, pressure, recipe, usage
from .formats import Formats
from .plan.plan import Plan
from .prepare import moving, operands
from .prepare.skeleton import skeleton
from .recipe import Recipe
from .summary import summary
from .trees import first_difference, shaped_like

Params = Mapping[str, Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Net:
    """A model whose forward pass is the device's integer arithmetic. `qjax.trace` makes one.

    ```python
    params = qjax.training.calibrate(net, batches)
    logits = net.apply(params, x)
    graph = net.freeze(params)
    ```

    It never changes. What trains is in `params`, which every method takes.
    """

    source: Recognised
    plan: Plan
    given_ranges: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _requantized: Any = None
    """From `(source, formats)` to the net that the same call of `trace` gives in other formats."""
    averages: moving.Moving | None = None
    _parent: "Net | None" = None
    """The net as it was traced, if this one came from `with_stats`."""
    _jitted: dict[Any, Callable[..., Any]] = dataclasses.field(init=False, default_factory=dict)
    _variants: dict[str, "Net"] = dataclasses.field(init=False, default_factory=dict)

    def __repr__(self) -> str:
        return summary(self.plan, self.target.name)

    @property
    def params(self) -> dict[str, Any]:
        """`{"model": the model's parameters, "ranges": ...}` as traced. Calibration fills the ranges."""
        ranges = dict(self.given_ranges) or recipe.uncalibrated()
        return jax.tree.map(jnp.asarray, {"model": self.source.params, "ranges": ranges})

    @property
    def stats(self) -> dict[str, Any]:
        """What `train_apply` updates: BatchNorm's running statistics, and the moving ranges."""
        stats = {"model": self.source.stats, "ranges": self.averages or moving.unseen(self.plan)}
        return jax.tree.map(jnp.asarray, stats)

    def with_stats(self, stats: Params) -> "Net":
        """The net whose `apply`, `freeze` and `to_model` use these statistics."""
        ranges = stats.get("ranges") if isinstance(stats, Mapping) else None
        if isinstance(ranges, Mapping) and "size" not in ranges and self.plan.formats.version > 1:
            return self.in_formats(self._first_version).with_stats(stats)
        return self._with_stats(self._checked_stats(stats))

    def _with_stats(self, stats: Params) -> "Net":
        source = dataclasses.replace(self.source, stats=stats["model"])
        net = dataclasses.replace(self, source=source, averages=stats["ranges"], _parent=self._parent or self)
        # Statistics are arguments of the compiled functions, so an evaluation loop compiles once.
        object.__setattr__(net, "_jitted", self._jitted)
        return net

    @property
    def target(self) -> Any:
        return self.plan.graph.target

    @property
    def rewrites(self) -> Sequence[Any]:
        """What was changed to fit the target."""
        return self.plan.graph.rewrites

    @property
    def calibrated(self) -> bool:
        """Whether `params` has its ranges already, as when an integer graph was traced."""
        return all(name in self.given_ranges for name in self.plan.range_names)

    @functools.cached_property
    def skeleton(self) -> Graph:
        """The graph that `freeze` will give, with placeholders for the scales that calibration decides."""
        graph = self.plan.graph if self.calibrated else skeleton(self.plan)
        return with_variables(graph, self.source.state)

    def apply(self, params: Params, *inputs: Any) -> Any:
        """The model's outputs, dequantized from the integers that the device computes.

        A streaming model starts from its initial state.
        """
        usage.record(self, params)
        params = self.checked(params)
        net = self.for_params(params)
        return net._run(Net._quantized_pass, params, net.flat_inputs(inputs))

    def init_state(self, batch_size: int = 1) -> dict[str, jax.Array]:
        """What a streaming model remembers before its first frame, as real numbers, with a row for each stream."""
        pairs = zip(self._state_names, self.source.state, strict=True)
        return {name: jnp.repeat(first, batch_size, axis=0) for name, first in pairs}

    def step(
        self, params: Params, state: Mapping[str, jax.Array], *inputs: Any
    ) -> tuple[dict[str, jax.Array], Any]:
        """`apply` for one frame of a streaming model: the state after it, and the outputs.

        ```python
        _, outputs = jax.lax.scan(functools.partial(net.step, params), net.init_state(32), frames)
        ```

        Args:
            state: From `init_state` or the last step. Gradients pass through it.
            inputs: One frame of each stream.
        """
        usage.record(self, params)
        params, net = self.checked(params), self.for_params(params)
        return net._run(Net._step_pass, params, net.flat_inputs(inputs, state))

    def apply_float(self, params: Params, *inputs: Any) -> Any:
        """The outputs with nothing rounded or clipped. It needs no ranges."""
        usage.record(self, params)
        net = self._reading(params)
        return net._run(Net._float_pass, net._checked_model(params), net.flat_inputs(inputs))

    def train_apply(
        self, params: Params, stats: Params, key: jax.Array, *inputs: Any, moving_ranges: bool = True
    ) -> tuple[Any, dict[str, Any]]:
        """`(outputs, stats)` of the model in training mode: BatchNorm on the batch's statistics, and dropout.

        A training mode that qjax cannot reproduce is refused.

        The ranges of activations follow a moving average of what they see, times what they have learned.
        With `moving_ranges=False` they stay where calibration and learning put them.
        """
        usage.record(self, params)
        net = self.with_stats(stats)
        params, net = net.checked(params), net.for_params(params)
        if net.source.state:
            raise QjaxError(
                f"`train_apply` cannot carry the state {net._state_names[0]} from frame to frame\n"
                "  fix: train with `net.step`, which uses BatchNorm's running statistics and no dropout"
            )
        return net._run(Net._live_pass, params, key, net.flat_inputs(inputs), moving_ranges=moving_ranges)

    def freeze(self, params: Params) -> Graph:
        """The integer graph that computes what `apply` does. A streaming model's keeps its own state."""
        return with_variables(self.freeze_plan(params), self.for_params(params).source.state)

    def freeze_plan(self, params: Params) -> Graph:
        """The plan's graph, node for node. It takes and returns any state."""
        params, net = self.checked(params), self.for_params(params)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(params)):
            raise QjaxError("`freeze` needs concrete parameters: call it outside `jit`, `grad` and `vmap`")
        for path, leaf in jax.tree.leaves_with_path(params):
            if not np.isfinite(leaf).all():
                raise QjaxError(
                    f"params{jax.tree_util.keystr(path)} is not finite, so there is nothing to freeze: "
                    "go back to a checkpoint, and lower the learning rate"
                )
        return operands.filled(net.plan, jax.device_get(net._run(Net._frozen_values, params)))

    def to_model(self, params: Params) -> Any:
        """The user's kind of model, in float, with these parameters."""
        net = self._reading(params)
        return net.source.to_model(net._checked_model(params)["model"], net.source.stats)

    def constants(self, model: Any) -> dict[Tensor, Array]:
        """The float value of each constant that comes from the model."""
        return operands.real_constants(self.plan, self.source.constants(model, self.source.stats))

    def _operands(self, params: Params) -> operands.Operands:
        return operands.prepare(self.plan, params["ranges"], self.constants(params["model"]), self.averages)

    def _outputs(self, values: Sequence[Array]) -> Any:
        shaped = (
            value if tap is output else value.reshape(-1, *output.shape[1:])
            for value, tap, output in zip(values, self.plan.results, self.plan.graph.outputs, strict=True)
        )
        return self.source.out_tree.unflatten(itertools.islice(shaped, self.source.out_tree.num_leaves))

    @property
    def _state_names(self) -> list[str]:
        return [tensor.name for tensor in self.plan.real_inputs[self.source.in_tree.num_leaves :]]

    def _watched(self, values: Sequence[Array]) -> list[Array]:
        return [pressure.watched(self.plan, tap, x) for tap, x in zip(self.plan.results, values, strict=True)]

    def _quantized_pass(self, params: Params, inputs: Sequence[Array]) -> Any:
        return self._step_pass(params, inputs)[1]

    def _step_pass(self, params: Params, inputs: Sequence[Array]) -> tuple[dict[str, Array], Any]:
        rules = forward.bound_rules(self.source, self.plan, params)
        taps = forward.run_quantized(self.plan, self._operands(params), inputs, self.plan.results, rules)
        taps = self._watched(taps)
        state = zip(self._state_names, taps[self.source.out_tree.num_leaves :], strict=True)
        return dict(state), self._outputs(taps)

    def _float_pass(self, params: Params, inputs: Sequence[Array]) -> Any:
        rules = forward.bound_rules(self.source, self.plan, {"model": params["model"]})
        taps = forward.run_float(self.plan, self.constants(params["model"]), inputs, self.plan.results, rules)
        return self._outputs(taps)

    def _live_pass(self, params: Params, key: Array, inputs: Sequence[Array], moving_ranges: bool) -> Any:
        taps, stats = live.run_live(self.source, self.plan, params, self.stats, key, inputs, moving_ranges)
        return self._outputs(self._watched(taps)), stats

    def _frozen_values(self, params: Params) -> Any:
        return operands.frozen_values(self.plan, self._operands(params))

    def _run(self, method: Callable[..., Any], *arguments: Any, **static: Any) -> Any:
        """A method under `jit`, and under JAX's usual promotion rules whatever the caller's are."""

        key = (method, *static.items())
        if key not in self._jitted:
            # The compiled function outlives this call, so it must not hold statistics that may be traced.
            source = dataclasses.replace(self.source, stats=None)
            function = functools.partial(_compute, functools.partial(method, **static), source, self.plan)
            self._jitted[key] = jax.jit(function, inline=True)
        return self._jitted[key](self.source.stats, self.averages, *arguments)

    def flat_inputs(self, inputs: Sequence[Any], state: Mapping[str, Any] | None = None) -> list[Array]:
        """The graph's inputs. They end in those of `state`, or of the initial state."""
        leaves, structure = jax.tree.flatten(tuple(inputs))
        if structure != self.source.in_tree:
            raise QjaxError(
                f"the inputs have the structure {structure}, and the model was traced with {self.source.in_tree}"
            )
        if state is None:
            state = self.init_state(len(leaves[0]) if self.source.state and np.ndim(leaves[0]) else 1)
        if not isinstance(state, Mapping) or set(state) != set(self._state_names):
            raise QjaxError("the state is not this net's: start from `net.init_state(batch_size)`")
        tensors, leaves = self.plan.real_inputs, [*leaves, *(state[name] for name in self._state_names)]
        for position, (tensor, x) in enumerate(zip(tensors, leaves, strict=True)):
            if tensor.dtype == np.int32 and jnp.issubdtype(jnp.result_type(x), jnp.integer):
                leaves[position] = x.astype(np.int32)  # Indices of any width.
        return accept_inputs(tensors, leaves)

    def _checked_stats(self, stats: Params) -> Params:
        expected = {"model": self.source.stats, "ranges": moving.unseen(self.plan)}
        stats = shaped_like(expected, stats)
        if difference := first_difference(stats, expected):
            raise QjaxError(f"these statistics are not this net's: stats{difference}; start from `net.stats`")
        return stats

    def checked(self, params: Params) -> Params:
        """`params` in the model's own containers, or a `QjaxError` if they are not calibrated for this net."""
        checked, formats = self._reading(params)._checked_model(params), Recipe.of(params).formats
        if formats is not None and (difference := formats.difference(self.plan.formats, self.source.graph)):
            raise QjaxError(
                f"`params` was calibrated for {difference}\n"
                "  fix: convert it with `params = training.calibrate(net, batches, params=params)`, or trace with "
                f"{formats.weights}, {formats.activations}"
            )
        recipe.require_entries(self.for_params(params).plan, checked["ranges"])
        return checked

    def for_params(self, params: Params) -> "Net":
        """The same model, planned as it was when `params` was calibrated."""
        if not params.get("ranges"):
            return self
        return self.in_formats(Recipe.of(params).formats or self._first_version)

    def _reading(self, params: Params) -> "Net":
        """The net that reads the model as the version of `params` did."""
        if not isinstance(params, Mapping) or "model" not in params:
            raise QjaxError(
                "`params` must be what `training.calibrate` returns: {'model': ..., 'ranges': ...}"
            )
        return self.for_params(params) if Recipe.of(params).version == 1 else self

    @property
    def _first_version(self) -> Formats:
        return dataclasses.replace(self.plan.formats, version=1)

    def in_formats(self, formats: Formats) -> "Net":
        if formats == self.plan.formats:
            return self
        traced, key = self._parent or self, repr(formats)
        if key not in traced._variants:
            with jax.ensure_compile_time_eval():
                traced._variants[key] = traced._requantized(traced.source, formats)
        net = traced._variants[key]
        if self.averages is None:
            return net
        # Averages that were taken over other ranges start afresh.
        same_ranges = [r.name for r in net.plan.ranges_by_name] == [r.name for r in self.plan.ranges_by_name]
        averages = self.averages if same_ranges else moving.unseen(net.plan)
        same_stats = first_difference(self.source.stats, net.source.stats) is None
        model = self.source.stats if same_stats else net.source.stats
        return net._with_stats({"model": model, "ranges": averages})

    def model_params(self, params: Params) -> Any:
        """`params["model"]` in the model's own containers, whatever the ranges beside it were calibrated for."""
        self._reading(params)
        model = shaped_like(self.source.params, params["model"])
        if difference := first_difference(model, self.source.params):
            stored = self.source.version_1 and Recipe.of(params).version == 1
            way_out = (
                "\n  fix: if they hold running statistics, as an earlier qjax had them, trace the model again "
                "with `params=net.to_model(params)`"
            )
            raise QjaxError(
                f"these parameters are not this model's: params['model']{difference}{way_out if stored else ''}"
            )
        return model

    def _checked_model(self, params: Params) -> Params:
        model, found = self.model_params(params), Recipe.of(params)
        # Statistics that the user passed to `with_stats` are the ones that they mean.
        if found.version > 1 and self.averages is None and found.statistics != self._statistics:
            raise QjaxError(
                "`params` was calibrated with other BatchNorm statistics than this net's model has, and does not "
                f"hold them: {recipe.statistics_difference(params, self.source.stats)}\n"
                "  fix: reopen a saved net with `training.restore(path, net)`, or pass its statistics to "
                "`net.with_stats`. To keep this model's: `params = training.calibrate(net, batches, params=params)`"
            )
        return {"model": model, "ranges": params.get("ranges", {})}

    @functools.cached_property
    def _statistics(self) -> str | None:
        return recipe.digest(self.source.stats)


def _compute(
    method: Callable[..., Any],
    source: Recognised,
    plan: Plan,
    model_stats: Any,
    moving_stats: Any,
    *arguments: Any,
) -> Any:
    net = Net(dataclasses.replace(source, stats=model_stats), plan, averages=moving_stats)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return method(net, *arguments)
