"""A traced model."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import QjaxError
from ..fixedpoint.scales import Array
from ..frontend.recognised import Recognised
from ..graph import Graph, Tensor
from ..graph.execute import accept_inputs
from . import forward, live, moving, operands
from .plan import Plan
from .skeleton import skeleton
from .summary import summary
from .trees import first_difference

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

    _source: Recognised
    _plan: Plan
    _ranges: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _requantized: Any = None
    """From `(source, formats)` to the net that the same call of `trace` gives in other formats."""
    _moving: moving.Moving | None = None
    _jitted: dict[Any, Callable[..., Any]] = dataclasses.field(init=False, default_factory=dict)

    def __repr__(self) -> str:
        return summary(self._plan, self.target.name)

    @property
    def params(self) -> dict[str, Any]:
        """`{"model": the model's parameters, "ranges": ...}` as traced. Calibration fills the ranges."""
        return jax.tree.map(jnp.asarray, {"model": self._source.params, "ranges": dict(self._ranges)})

    @property
    def stats(self) -> dict[str, Any]:
        """What `train_apply` updates: BatchNorm's running statistics, and the moving ranges."""
        stats = {"model": self._source.stats, "ranges": self._moving or moving.unseen(self._plan)}
        return jax.tree.map(jnp.asarray, stats)

    def with_stats(self, stats: Params) -> "Net":
        """The net whose `apply`, `freeze` and `to_model` use these statistics."""
        self._check_stats(stats)
        source = dataclasses.replace(self._source, stats=stats["model"])
        net = dataclasses.replace(self, _source=source, _moving=stats["ranges"])
        # Statistics are arguments of the compiled functions, so an evaluation loop compiles once.
        object.__setattr__(net, "_jitted", self._jitted)
        return net

    @property
    def target(self) -> Any:
        return self._plan.graph.target

    @property
    def rewrites(self) -> Sequence[Any]:
        """What was changed to fit the target."""
        return self._plan.graph.rewrites

    @property
    def calibrated(self) -> bool:
        """Whether `params` has its ranges already, as when an integer graph was traced."""
        return all(name in self._ranges for name in self._plan.range_names)

    @functools.cached_property
    def skeleton(self) -> Graph:
        """The graph that `freeze` will give, with placeholders for the scales that calibration decides."""
        return self._plan.graph if self.calibrated else skeleton(self._plan)

    def apply(self, params: Params, *inputs: Any) -> Any:
        """The model's outputs, dequantized from the integers that the device computes."""
        return self._apply(self._checked(params), self._flat_inputs(inputs))

    def apply_float(self, params: Params, *inputs: Any) -> Any:
        """The outputs with nothing rounded or clipped. It needs no ranges."""
        return self._run(Net._float_pass, self._checked(params, ranges=False), self._flat_inputs(inputs))

    def train_apply(
        self, params: Params, stats: Params, key: jax.Array, *inputs: Any, moving_ranges: bool = True
    ) -> tuple[Any, dict[str, Any]]:
        """`(outputs, stats)` with BatchNorm on the batch's own statistics, and with dropout.

        The ranges of activations follow a moving average of what they see, times what they have learned.
        With `moving_ranges=False` they stay where calibration and learning put them.
        """
        arguments = self._checked(params), key, self._flat_inputs(inputs)
        return self.with_stats(stats)._run(Net._live_pass, *arguments, moving_ranges=moving_ranges)

    def freeze(self, params: Params) -> Graph:
        """The integer graph that computes what `apply` does."""
        params = self._checked(params)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(params)):
            raise QjaxError("`freeze` needs concrete parameters: call it outside `jit`, `grad` and `vmap`")
        for path, leaf in jax.tree.leaves_with_path(params):
            if not np.isfinite(leaf).all():
                raise QjaxError(
                    f"params{jax.tree_util.keystr(path)} is not finite, so there is nothing to freeze: "
                    "go back to a checkpoint, and lower the learning rate"
                )
        return operands.filled(self._plan, jax.device_get(self._run(Net._frozen_values, params)))

    def to_model(self, params: Params) -> Any:
        """The user's kind of model, in float, with these parameters."""
        return self._source.to_model(self._checked(params, ranges=False)["model"], self._source.stats)

    def _constants(self, params: Params) -> dict[Tensor, Array]:
        """The float value of each constant that comes from the model."""
        return operands.real_constants(
            self._plan, self._source.constants(params["model"], self._source.stats)
        )

    def _operands(self, params: Params) -> operands.Operands:
        entries = params["ranges"]
        if self._moving is not None:
            entries = moving.anchored(self._plan, entries, self._moving)
        return operands.resolve(self._plan, entries, self._constants(params))

    def _outputs(self, values: Sequence[Array]) -> Any:
        shaped = (
            value if tap is output else value.reshape(-1, *output.shape[1:])
            for value, tap, output in zip(values, self._plan.taps, self._plan.graph.outputs, strict=True)
        )
        return self._source.out_tree.unflatten(shaped)

    def _apply(self, params: Params, inputs: Sequence[Array]) -> Any:
        return self._run(Net._quantized_pass, params, inputs)

    def _quantized_pass(self, params: Params, inputs: Sequence[Array]) -> Any:
        return self._outputs(
            forward.run_quantized(self._plan, self._operands(params), inputs, self._plan.taps)
        )

    def _float_pass(self, params: Params, inputs: Sequence[Array]) -> Any:
        return self._outputs(forward.run_float(self._plan, self._constants(params), inputs, self._plan.taps))

    def _live_pass(self, params: Params, key: Array, inputs: Sequence[Array], moving_ranges: bool) -> Any:
        taps, stats = live.run_live(self._source, self._plan, params, self.stats, key, inputs, moving_ranges)
        return self._outputs(taps), stats

    def _frozen_values(self, params: Params) -> Any:
        return operands.frozen_values(self._plan, self._operands(params))

    def _run(self, method: Callable[..., Any], *arguments: Any, **static: Any) -> Any:
        """A method under `jit`, and under JAX's usual promotion rules whatever the caller's are."""

        key = (method, *static.items())
        if key not in self._jitted:
            # The compiled function outlives this call, so it must not hold statistics that may be traced.
            source = dataclasses.replace(self._source, stats=None)
            function = functools.partial(_compute, functools.partial(method, **static), source, self._plan)
            self._jitted[key] = jax.jit(function, inline=True)
        return self._jitted[key](self._source.stats, self._moving, *arguments)

    def _flat_inputs(self, inputs: Sequence[Any]) -> list[Array]:
        leaves, structure = jax.tree.flatten(tuple(inputs))
        if structure != self._source.in_tree:
            raise QjaxError(
                f"the inputs have the structure {structure}, and the model was traced with {self._source.in_tree}"
            )
        tensors = self._plan.real_inputs
        for position, (tensor, x) in enumerate(zip(tensors, leaves, strict=True)):
            if tensor.dtype == np.int32 and jnp.issubdtype(jnp.result_type(x), jnp.integer):
                leaves[position] = x.astype(np.int32)  # Indices of any width.
        return accept_inputs(tensors, leaves)

    def _check_stats(self, stats: Params) -> None:
        if difference := first_difference(
            stats, {"model": self._source.stats, "ranges": moving.unseen(self._plan)}
        ):
            raise QjaxError(f"these statistics are not this net's: stats{difference}; start from `net.stats`")

    def _checked(self, params: Params, *, ranges: bool = True) -> Params:
        if not isinstance(params, Mapping) or "model" not in params:
            raise QjaxError(
                "`params` must be what `training.calibrate` returns: {'model': ..., 'ranges': ...}"
            )
        if difference := first_difference(params["model"], self._source.params):
            raise QjaxError(f"these parameters are not this model's: params['model']{difference}")
        missing = [name for name in self._plan.range_names if name not in params.get("ranges", {})]
        if ranges and missing:
            raise QjaxError(
                f"`params` has no range for {missing[0]}: calibrate first, with "
                "`params = qjax.training.calibrate(net, batches)`"
            )
        return {"model": params["model"], "ranges": params.get("ranges", {})}


def _compute(
    method: Callable[..., Any],
    source: Recognised,
    plan: Plan,
    model_stats: Any,
    moving_stats: Any,
    *arguments: Any,
) -> Any:
    net = Net(dataclasses.replace(source, stats=model_stats), plan, _moving=moving_stats)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return method(net, *arguments)
