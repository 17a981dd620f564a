"""A traced model."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.qarray import QArray
from ..errors import QjaxError
from ..frontend.recognised import Recognised
from ..graph import Graph, Tensor
from ..graph.batches import accept_inputs
from ..graph.passes.offsets import as_reshapes
from ..graph.passes.variables import with_variables
from ..targets import Rewrite, Target
from ..typing import Array, Params, PyTree, Stats
from . import recipe, usage
from .formats import Formats
from .masks import masked, masks_of
from .output_names import frozen_names, with_output_names
from .plan.plan import Plan
from .prepare import moving
from .prepare.ranges import Entry
from .prepare.skeleton import skeleton
from .program import Program
from .recipe import Recipe
from .summary import summary
from .trees import first_difference, shaped_like


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Net:
    """A model whose forward pass is the device's integer arithmetic. `qjax.trace` makes one.

    ```python
    params = qjax.training.calibrate(net, batches)
    logits = net.apply(params, x)
    graph = net.freeze(params)
    ```

    It never changes. What trains is in `params`, which every method takes. `print(net)` shows its layers,
    shapes, formats and sizes.
    """

    _program: Program
    _replan: Callable[[Formats], "Net"]
    """Gives the net that the same call of `trace` would in other formats."""
    given_ranges: Mapping[str, Entry] = dataclasses.field(default_factory=dict)
    """Those of an integer graph, which needs no calibration."""
    _replanned: dict[str, "Net"] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return summary(self.plan, self.target.name)

    @property
    def params(self) -> Params:
        """`{"model": the model's parameters, "ranges": ...}` as traced. Calibration fills the ranges."""
        ranges = dict(self.given_ranges) or recipe.uncalibrated()
        return jax.tree.map(jnp.asarray, {"model": self.source.params, "ranges": ranges})

    @property
    def stats(self) -> Stats:
        """What `train_apply` updates: the model's statistics under their own paths, and the moving ranges.

        ```python
        means = net.stats["model"]["norm"]["mean"]  # A BatchNorm's running mean.
        ```

        `stats["model"]` has the structure of the model's variables that do not train by gradient.
        """
        stats = {"model": self.source.stats, "ranges": self._as_stats(self.averages)}
        return jax.tree.map(jnp.asarray, stats)

    @property
    def target(self) -> Target:
        """What it was traced for."""
        return self.plan.graph.target

    @property
    def rewrites(self) -> Sequence[Rewrite]:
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
        return self._finished(graph)

    def apply(self, params: Params, *inputs: PyTree) -> Any:
        """The model's outputs, dequantized from the integers that the device computes.

        ```python
        gradients = jax.grad(lambda params: net.apply(params, x).sum())(params)
        ```

        It is pure, and works under `jit`, `grad`, `vmap`, `scan`, `remat` and sharding. Its gradient is the float
        model's. A sample with NaN in it gives NaN, and a streaming model starts from its initial state.

        Args:
            params: From `training.calibrate`, or trained from those.
            inputs: Float, in the structure that the model was traced with. Axis 0 is a batch of any size.
        """
        usage.record(self, params)
        params, net = self.checked(params), self.for_params(params)
        return net._program.run(Program.apply, params, net.flat_inputs(inputs))

    def apply_float(self, params: Params, *inputs: PyTree) -> Any:
        """The outputs with nothing rounded or clipped.

        ```python
        noise = net.apply(params, x) - net.apply_float(params, x)
        ```

        A model that calls it is traced to this net's own operators, which is how a backbone gets a new head.

        Args:
            params: They need no ranges, so `net.params` will do.
            inputs: As for `apply`.
        """
        usage.record(self, params)
        net = self._in_version_of(params)
        return net._program.run(Program.apply_float, net._with_own_model(params), net.flat_inputs(inputs))

    def intermediates(self, params: Params, *inputs: PyTree) -> dict[str, QArray]:
        """The integers of each tensor of the frozen graph, weights too, under that tensor's name.

        ```python
        features = qjax.ops.dequantize(net.intermediates(params, x)["conv2"])
        ```

        `ops.dequantize` of one has its gradient. Activations have the batch on axis 0. Under `jit`, the
        layers after the last one that is read are not computed.

        Args:
            params: As for `apply`.
            inputs: As for `apply`.
        """
        usage.record(self, params)
        params, net = self.checked(params), self.for_params(params)
        values = net._program.run(Program.intermediates, params, net.flat_inputs(inputs))
        names = frozen_names(net.source, net.plan)
        return {names.get(t.name, t.name): x for t, x in zip(net.plan.graph.tensors, values, strict=True)}

    def train_apply(
        self, params: Params, stats: Stats, key: jax.Array, *inputs: PyTree, moving_ranges: bool = True
    ) -> tuple[Any, Stats]:
        """`(outputs, stats)` of the model in training mode: BatchNorm on the batch's statistics, and dropout.

        ```python
        logits, stats = net.train_apply(params, stats, jax.random.key(step), x)
        ```

        A training mode that qjax cannot reproduce is refused.

        Args:
            params: As for `apply`.
            stats: `net.stats` at first, and then what the last call returned.
            key: For dropout.
            inputs: As for `apply`.
            moving_ranges: The ranges of activations follow a moving average of what they see. Without that
                they stay with calibration and learning, which saves a float forward pass.
        """
        usage.record(self, params)
        net = self.with_stats(stats)
        params, net = net.checked(params), net.for_params(params)
        if net.source.state:
            raise QjaxError(
                f"`train_apply` cannot carry the state {net._program.state_names[0]} from frame to frame\n"
                "  fix: train with `net.step`, which uses BatchNorm's running statistics and no dropout"
            )
        flat = net.flat_inputs(inputs)
        outputs, after = net._program.run(Program.train_apply, params, key, flat, moving_ranges=moving_ranges)
        return outputs, {**after, "ranges": net._as_stats(after["ranges"])}

    def with_stats(self, stats: Stats) -> "Net":
        """The net whose `apply`, `freeze` and `to_model` use these statistics. It takes the same `params`.

        ```python
        graph = net.with_stats(stats).freeze(params)
        ```

        Args:
            stats: What `train_apply` returned.
        """
        averages = stats.get("ranges") if isinstance(stats, Mapping) else None
        if isinstance(averages, Mapping) and "size" not in averages and self.plan.formats.version > 1:
            return self.in_formats(self._first_version).with_stats(stats)
        held = (
            {moving.HELD: averages[moving.HELD]}
            if moving.is_moving(averages) and moving.HELD in averages
            else {}
        )
        expected = {"model": self.source.stats, "ranges": {**moving.unseen(self._undecided), **held}}
        stats = shaped_like(expected, stats)
        if difference := first_difference(stats, expected):
            raise QjaxError(f"these statistics are not this net's: stats{difference}; start from `net.stats`")
        return self._using(stats["model"], stats["ranges"])

    def init_state(self, batch_size: int = 1) -> dict[str, Array]:
        """What a streaming model remembers before its first frame, as real numbers.

        ```python
        state, outputs = net.step(params, net.init_state(len(frame)), frame)
        ```

        Args:
            batch_size: The number of streams. Each has a row.
        """
        pairs = zip(self._program.state_names, self.source.state, strict=True)
        return {name: jnp.repeat(first, batch_size, axis=0) for name, first in pairs}

    def step(
        self, params: Params, state: Mapping[str, Array], *inputs: PyTree
    ) -> tuple[dict[str, Array], Any]:
        """`apply` for one frame of a streaming model: the state after it, and the outputs.

        ```python
        _, outputs = jax.lax.scan(functools.partial(net.step, params), net.init_state(32), frames)
        ```

        Args:
            params: As for `apply`.
            state: From `init_state` or the last step. Gradients pass through it.
            inputs: One frame of each stream.
        """
        usage.record(self, params)
        params, net = self.checked(params), self.for_params(params)
        return net._program.run(Program.step, params, net.flat_inputs(inputs, state))

    def freeze(self, params: Params) -> Graph:
        """The integer graph that computes what `apply` does. A streaming model's keeps its own state.

        ```python
        export.save(net.freeze(params), "model.tflite")
        ```

        Args:
            params: As for `apply`, but concrete: call it outside `jit`.
        """
        graph = self.freeze_plan(params)
        return self.for_params(params)._finished(graph)

    def to_model(self, params: Params) -> Any:
        """Your kind of model, in float, or your kind of parameters if the model was a function of them.

        ```python
        trained = net.to_model(params)
        ```

        Args:
            params: Their ranges play no part. Pruned weights come out as zeros.
        """
        net = self._in_version_of(params)
        return net.source.to_model(net._with_own_model(params)["model"], net.source.stats)

    # What follows is for the rest of qjax, and is no part of the public interface.

    @property
    def source(self) -> Recognised:
        return self._program.source

    @property
    def plan(self) -> Plan:
        return self._program.plan

    @property
    def averages(self) -> moving.Moving | None:
        return self._program.averages

    def constants(self, model: PyTree) -> dict[Tensor, Array]:
        return self._program.constants(model)

    def freeze_plan(self, params: Params) -> Graph:
        """The plan's graph with its integers, node for node. It takes and returns any state."""
        params, net = self.checked(params), self.for_params(params)
        for path, leaf in jax.tree.leaves_with_path(params):
            if isinstance(leaf, jax.core.Tracer):
                raise QjaxError(
                    "`freeze` needs concrete parameters: call it outside `jit`, `grad` and `vmap`"
                )
            if not np.isfinite(leaf).all():
                raise QjaxError(
                    f"params{jax.tree_util.keystr(path)} is not finite, so there is nothing to freeze: "
                    "go back to a checkpoint, and lower the learning rate"
                )
        return net._program.freeze(params)

    def flat_inputs(self, inputs: Sequence[PyTree], state: Mapping[str, Array] | None = None) -> list[Array]:
        """The graph's inputs. They end in those of `state`, or of the initial state."""
        leaves, structure = jax.tree.flatten(tuple(inputs))
        if structure != self.source.in_tree:
            raise QjaxError(
                f"the inputs have the structure {structure}, and the model was traced with {self.source.in_tree}"
            )
        if state is None:
            state = self.init_state(len(leaves[0]) if self.source.state and np.ndim(leaves[0]) else 1)
        names = self._program.state_names
        if not isinstance(state, Mapping) or set(state) != set(names):
            raise QjaxError("the state is not this net's: start from `net.init_state(batch_size)`")
        leaves += [state[name] for name in names]
        for position, (tensor, x) in enumerate(zip(self.plan.real_inputs, leaves, strict=True)):
            given = getattr(x, "dtype", np.dtype(object))
            if tensor.dtype == np.int32 and jnp.issubdtype(given, jnp.integer):
                leaves[position] = x.astype(np.int32)  # Indices of any width.
            elif tensor.dtype == np.float32 and given in (np.int32, np.int64):
                leaves[position] = x.astype(np.float32)  # Positions and masks, which the model casts itself.
        return accept_inputs(self.plan.real_inputs, leaves)

    def model_params(self, params: Params) -> PyTree:
        """`params["model"]` in the model's own containers and under its masks, whatever it was calibrated for."""
        _require_params(params)
        model = shaped_like(self.source.params, params["model"])
        if difference := first_difference(model, self.source.params):
            raise QjaxError(f"these parameters are not this model's: params['model']{difference}")
        return masked(model, masks_of(params))

    def checked(self, params: Params) -> Params:
        """`params` in the model's own containers, or a `QjaxError` if they are not calibrated for this net."""
        checked = self._in_version_of(params)._with_own_model(params)
        recipe.require_formats(params, self.plan.formats, self.source.graph)
        recipe.require_entries(self.for_params(params).plan, checked["ranges"])
        return checked

    def for_params(self, params: Params) -> "Net":
        """The same model, planned as it was when `params` was calibrated."""
        if not params.get("ranges"):
            return self
        return self.in_formats(Recipe.of(params).formats or self._first_version)

    def in_formats(self, formats: Formats) -> "Net":
        """The same model, with the same statistics, planned for other formats."""
        if formats == self.plan.formats:
            return self
        net = self._planned(formats)
        if self.averages is None:
            return net
        # Averages that were taken over other ranges start afresh.
        ours, theirs = ([range_.name for range_ in one._undecided.ranges_by_name] for one in (self, net))
        same_stats = first_difference(self.source.stats, net.source.stats) is None
        stats = self.source.stats if same_stats else net.source.stats
        return net._using(stats, self._as_stats(self.averages) if ours == theirs else net._as_stats(None))

    def _planned(self, formats: Formats) -> "Net":
        if repr(formats) not in self._replanned:
            with jax.ensure_compile_time_eval():
                self._replanned[repr(formats)] = self._replan(formats)
        return self._replanned[repr(formats)]

    def _finished(self, graph: Graph) -> Graph:
        """A graph with the plan's nodes, as a user gets it."""
        graph = as_reshapes(graph, self.plan.offsets)
        return with_output_names(with_variables(graph, self.source.state), self.source, self.plan)

    def _using(self, stats: PyTree, averages: moving.Moving) -> "Net":
        source = dataclasses.replace(self.source, stats=stats)
        used = (
            moving.for_decisions(averages, self._undecided, self.plan)
            if self.plan.formats.decisions
            else averages
        )
        program = dataclasses.replace(self._program, source=source, averages=used)
        return dataclasses.replace(self, _program=program)

    @property
    def _undecided(self) -> Plan:
        """The plan without calibration's decisions."""
        formats = self.plan.formats
        return self._planned(formats.with_decisions(())).plan if formats.decisions else self.plan

    def _as_stats(self, averages: moving.Moving | None) -> moving.Moving:
        """This plan's averages as `stats` hold them: in one shape, whatever calibration has decided."""
        if averages is None:
            return moving.unseen(self._undecided)
        return moving.moved(averages, self.plan, self._undecided) if self.plan.formats.decisions else averages

    @property
    def _first_version(self) -> Formats:
        return dataclasses.replace(self.plan.formats, version=1, decisions=())

    def _in_version_of(self, params: Params) -> "Net":
        """Version 1 divided some models into parameters, statistics and state in another way."""
        _require_params(params)
        return self.for_params(params) if Recipe.of(params).version == 1 else self

    def _with_own_model(self, params: Params) -> Params:
        """`params`, if they are this model's and were calibrated with its statistics."""
        model = self.model_params(params)
        # Statistics that the user passed to `with_stats` are the ones that they mean.
        if self.averages is None:
            recipe.require_statistics(params, self.source.stats, self._statistics_digest)
        return {"model": model, "ranges": params.get("ranges", {})}

    @functools.cached_property
    def _statistics_digest(self) -> str | None:
        return recipe.digest(self.source.stats)


def _require_params(params: object) -> None:
    if not isinstance(params, Mapping) or "model" not in params:
        raise QjaxError("`params` must be what `training.calibrate` returns: {'model': ..., 'ranges': ...}")
