"""A model that writes variables in its call, as one that takes its state and returns the next."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ...typing import Array, PyTree
from ..jaxpr import sources
from ..jaxpr.reading import Reader
from ..jaxpr.terms import live_terms
from .calls import Arguments, Forward, Values, Writing, Written
from .model import Model, Path, Role
from .tracing import Inputs, explaining, input_terms, leaf_terms, real_leaves


def with_state_passed(model: Model, inputs: Inputs) -> tuple[Model, Inputs, list[np.ndarray]]:
    """The model and its inputs, and the state of one stream at the start, which may be empty.

    A model with state then takes `(inputs, state)` and returns `(outputs, state)`.
    """
    writing = model.writing
    if writing is None or not model.writable:
        return model, inputs, []
    single = _for_one_stream(model, inputs.examples[0].shape[0])
    with explaining(inputs):
        positions = _carried(single, writing, inputs)
    if not positions:
        return model, inputs, []
    leaves = [(single if index in positions else model).leaves[index] for index in range(len(model.leaves))]
    model = dataclasses.replace(model, leaves=leaves)
    shapes = {index: np.shape(model.leaves[index].value) for index in positions}
    initial = [np.asarray(_with_batch_axis(np.asarray(model.leaves[index].value))) for index in positions]
    names = ["/".join(map(str, model.leaves[index].path)) for index in positions]
    arguments = inputs.tree.unflatten(inputs.examples), initial
    inputs = Inputs(jax.tree.structure(arguments), inputs.names + names, [*inputs.examples, *initial])

    def forward(values: Values, arguments: Arguments) -> PyTree:
        def one_stream(arguments: Arguments) -> PyTree:
            return _passing(shapes, writing, values, arguments)[0]

        if len(jax.tree.leaves(arguments[1])[0]) == 1:
            return one_stream(arguments)
        results = jax.vmap(one_stream)(jax.tree.map(lambda x: x[:, None], arguments))
        return jax.tree.map(lambda y: y[:, 0] if y.shape[1:2] == (1,) else y, results)

    def in_training(_: Forward, frozen: Collection[Path]) -> Writing:
        return functools.partial(_passing, shapes, model.in_training(model.forwards[0], frozen))

    passing = dataclasses.replace(model, forwards=[forward], in_training=in_training)
    return passing.with_role(Role.STATE, positions), inputs, initial


def _with_batch_axis(x: Array) -> Array:
    return x if x.shape[:1] == (1,) else x[None]


def _passing(
    shapes: Mapping[int, tuple[int, ...]], writing: Writing, values: Values, arguments: Sequence[Any]
) -> Written:
    inputs, state = arguments
    before = {index: x.reshape(shapes[index]) for index, x in zip(shapes, state, strict=True)}
    outputs, written = writing([before.get(index, value) for index, value in enumerate(values)], inputs)
    after = [_with_batch_axis(written.pop(index, before[index])) for index in shapes]
    return (outputs, after), written


def _for_one_stream(model: Model, batch: int) -> Model:
    """A cache that was made for the examples' whole batch keeps its first row."""
    leaves = list(model.leaves)
    for index in model.writable:
        rows = leaves[index].value
        if np.ndim(rows) > 1 and len(rows) == batch and (rows == rows[:1]).all():
            leaves[index] = dataclasses.replace(leaves[index], value=rows[:1])
    return dataclasses.replace(model, leaves=leaves)


def _carried(model: Model, writing: Writing, inputs: Inputs) -> list[int]:
    """The positions of the leaves that a call changes, and that a later call's outputs depend on."""

    def call(real: Mapping[int, Array], state: Mapping[int, Array], flat: Sequence[Array]) -> PyTree:
        values = [state.get(index, value) for index, value in enumerate(model.values(real))]
        outputs, written = writing(values, inputs.tree.unflatten(flat))
        return written, outputs

    real, examples, caller = real_leaves(model), inputs.abstract(1), sources.of_caller()
    written = sorted(jax.eval_shape(call, real, {}, examples)[0])
    if not written:
        return []
    # A transformation such as `nnx.scan` writes back what it did not change, so the terms must tell.
    state = {index: jax.numpy.asarray(model.leaves[index].value) for index in written}
    jaxpr, (after, _) = jax.make_jaxpr(call, return_shape=True)(real, state, examples)
    given = input_terms([*state.values(), *examples], caller)
    results = Reader().read(jaxpr, [*leaf_terms(model), *given], caller)
    old, new = dict(zip(written, given, strict=False)), dict(zip(sorted(after), results, strict=False))
    changed = {old[index]: index for index in new if new[index] is not old[index]}
    needed: set[int] = set()
    roots = results[len(new) :]
    while found := {changed[term] for term in live_terms(roots) if term in changed} - needed:
        needed |= found
        roots = [new[index] for index in found]
    return sorted(needed)
