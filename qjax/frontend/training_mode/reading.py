"""Reads a model a second time, in training mode, when `train_apply` is first called.

The jaxpr is read twice in step. With its noise left out it must give the graph that was traced, which shows
that dropout and BatchNorm are all that training changes. As it stands it gives the terms of a `Replay`.
"""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.extend import core

from ...errors import QjaxError
from ...graph import Graph, Node, Tensor
from ..jaxpr import sources
from ..lower.building import build
from ..models.calls import Forward, Writing
from ..models.model import Model, Role
from ..models.tracing import Inputs, input_terms, jaxpr_of, leaf_terms
from ..patterns.statistics import leaves_under, means_and_variances
from .readers import AsWritten, Callers, WithoutNoise, draws_in
from .replay import Behaviour, Replay

_WAY_OUT = "train with `net.apply`, which is the model in inference mode"


@dataclasses.dataclass(frozen=True, eq=False)
class Training:
    model: Model
    forward: Forward
    inputs: Inputs
    graph: Graph
    caller: str
    stated: Mapping[int, Behaviour] = dataclasses.field(default_factory=dict)
    """What the user said of some statistics, by position."""

    @property
    def layers(self) -> dict[int, str]:
        """The name of the layer of each statistic, by position."""
        return {index: self.model.layer_names[index] for index in jax.tree.leaves(self.model.stats)}

    @functools.cached_property
    def replay(self) -> Replay:
        # The caller is being traced by JAX, and reading needs concrete values. A thread starts afresh.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(self._read, jax.enable_x64.value).result()

    def _read(self, x64: bool) -> Replay:
        with jax.enable_x64(x64):
            frozen = {self.model.leaves[i].path[:-1] for i, mode in self.stated.items() if mode == "frozen"}
            return self._replay_of(self.model.in_training(self.forward, frozen))

    def _replay_of(self, call: Writing) -> Replay:
        model, examples = self.model, self.inputs.abstract(1)
        jaxpr, written = self._traced(call)
        leaves, given = leaf_terms(model), input_terms(examples, self.caller)
        plain = WithoutNoise(model.expands_nets)
        results = plain.read(jaxpr, [*leaves, *given], self.caller)
        count = len(results) - len(written)
        outputs = results[:count]
        used = leaves_under(outputs)
        for index, term in zip(written, results[count:], strict=True):
            if index in used and not (term.op == "leaf" and term["index"] == index):
                raise QjaxError(
                    f"{term.source or self.caller}  in training mode the model updates "
                    f"{model.layer_names[index]} in a way of its own, which qjax cannot reproduce\n"
                    f"  fix: use your library's own BatchNorm; or {self._freezing(index)}; or {_WAY_OUT}"
                )
        try:
            built = build(model, self.inputs.names, given, outputs, plain.low_precision)
        except QjaxError as error:
            faults = "\n".join(line for line in str(error).splitlines() if not line.startswith("  fix:"))
            raise QjaxError(
                f"`train_apply` cannot follow the model: in training mode, {faults}\n"
                f"  fix: take such steps out of the model, and augment the data before it; or {_WAY_OUT}"
            ) from None
        self._require_same(built.graph)

        pairs = means_and_variances(model, outputs)
        reader = AsWritten(plain, model, leaves, self.stated, pairs, self._shared_draws(call, jaxpr))
        inputs = input_terms(examples, self.caller)
        results = reader.read(jaxpr, [*leaves, *inputs], self.caller)
        known = {index for norm in reader.norms for index in norm.leaves} | self.stated.keys()
        for index in sorted(used & model.positions(Role.STATISTIC) - known):
            raise QjaxError(
                f"{self.caller}  {model.layer_names[index]} holds running statistics, and is no BatchNorm that "
                "qjax can switch, so it cannot tell how training updates them\n"
                f"  fix: {self._freezing(index)}, or give its momentum there in place of 'frozen'"
            )
        return Replay(
            model=model,
            inputs=inputs,
            outputs=results[:count],
            views=built.views(inputs, reader.twins),
            noise=reader.noise,
            rules=reader.rules,
            norms=reader.norms,
            norms_read=reader.norms_read,
            trained=built.trained,
            refusal=reader.refusal,
        )

    def _freezing(self, index: int) -> str:
        return f"trace with `batch_norms={{{self.model.layer_names[index]!r}: 'frozen'}}`"

    def _traced(self, call: Writing) -> tuple[core.ClosedJaxpr, list[int]]:
        """The jaxpr, and the positions of the leaves whose new values are its last results."""
        try:
            jaxpr, results = jaxpr_of(self.model, call, self.inputs)
        except QjaxError:
            raise
        except Exception as error:
            raise QjaxError(
                f"{sources.of_exception(error)}  in training mode the model raised "
                f"{type(error).__name__}: {sources.first_line(error)}\n"
                f"  fix: use the BatchNorm and dropout of Flax, Keras or Haiku, which qjax can switch; or {_WAY_OUT}"
            ) from error
        assert isinstance(results, tuple)
        return jaxpr, sorted(results[1])

    def _shared_draws(self, call: Writing, jaxpr: core.ClosedJaxpr) -> set[Callers]:
        """Each equation that draws once for the whole batch, as attention's dropout does."""
        draws = draws_in(jaxpr)
        if not draws:
            return set()
        try:
            for_two = draws_in(jaxpr_of(self.model, call, self.inputs, batch=2)[0])
        except (TypeError, ValueError):
            return set()  # The model spells out a batch of 1, so its samples share nothing.
        return {path for path, shape in zip(draws, for_two.values(), strict=False) if draws[path] == shape}

    def _require_same(self, graph: Graph) -> None:
        for ours, theirs in zip(self.graph.nodes, graph.nodes, strict=False):
            if not _same(ours, theirs):
                place = theirs.place
                break
        else:
            if _names(graph.outputs) == _names(self.graph.outputs):
                return
            place = self.caller
        raise QjaxError(
            f"{place}: in training mode the model differs from inference here, by more than dropout and "
            f"BatchNorm\n  fix: take that step out of the model, or {_WAY_OUT}"
        )


def _names(tensors: Sequence[Tensor | None]) -> list[tuple[str, tuple[int, ...]]]:
    return [(tensor.name, tensor.shape) for tensor in tensors if tensor]


def _same(a: Node, b: Node) -> bool:
    if (a.op, a.attrs, _names(a.inputs + a.outputs)) != (b.op, b.attrs, _names(b.inputs + b.outputs)):
        return False
    pairs = ((x.data, y.data) for x, y in zip(a.inputs, b.inputs, strict=True) if x and y)
    return all(np.allclose(x, y, rtol=1e-5, atol=0, equal_nan=True) for x, y in pairs if x is not None)
