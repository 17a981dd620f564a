"""From a user's model to a float graph that computes the same."""

import collections
import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..errors import QjaxError
from ..graph import Tensor
from . import sources
from .assembly import assemble
from .builder import Builder
from .constants import Constants, Statistics
from .dropout import Drop, as_dropout
from .lowering import lower
from .models import Forward, Model, adapt
from .reading import Reader
from .recognised import Recognised
from .rules import GradientRules
from .simplify import Program, simplify
from .terms import INDEX, REAL, Term, held_as, live_terms
from .tracing import Inputs, first_that_traces, flat_function, jaxpr_of, real_leaves
from .verify import verify
from .verify_gradients import verified
from .views import View

QUANTIZED_INPUTS = ("int8", "uint8", "int16")
"""An input of such a type needs no work to become a real number: its scale is 1."""


class _SkippingDropout(Reader):
    def __init__(self) -> None:
        super().__init__()
        self.dropped: list[tuple[Term, Drop]] = []

    def _equation(self, parent: Any, equation: Any, args: list[Term], source: str) -> list[Term]:
        if (dropout := as_dropout(equation.primitive.name, args, source)) is None:
            return super()._equation(parent, equation, args, source)
        self.dropped.append(dropout[1].beneath(dropout[0]))
        return [dropout[0]]


def recognise(model: Any, inputs: Sequence[Any], params: Any = None) -> Recognised:
    """Read a model at batch 1, and check the result against it on random inputs.

    `model` is a module, a function of `inputs`, or a function of `params` and `inputs`.
    """
    adapted, examples = adapt(model, params), Inputs.of(inputs)
    if adapted.with_dropout is not None:
        # Dropouts can only be found where they are switched on. A model that cannot run that way, or
        # changes in other ways when it does, is read without them, and its faults are reported from there.
        with contextlib.suppress(Exception):
            traced = jaxpr_of(adapted, adapted.with_dropout, examples)
            return _recognised(adapted, examples, adapted.forwards[0], *traced, skip_dropout=True)
    return _recognised(adapted, examples, *first_that_traces(adapted, examples))


def _recognised(
    model: Model, inputs: Inputs, forward: Forward, jaxpr: Any, results: Any, skip_dropout: bool = False
) -> Recognised:
    caller, leaves, statistics = sources.of_caller(), real_leaves(model), Statistics(model)
    leaf_terms = [
        Term("leaf", (), {"index": index}, np.shape(value), REAL, leaves=frozenset([index]))
        for index, value in leaves.items()
    ]
    input_terms = [
        Term("input", (), {}, x.shape, held_as(x.dtype), live=True, source=caller) for x in inputs.abstract(1)
    ]
    reader = _SkippingDropout() if skip_dropout else Reader()
    outputs = reader.read(jaxpr, [*leaf_terms, *input_terms], caller)
    _require_outputs(outputs, results, caller)
    program, input_terms = _with_real_inputs(Program(outputs), input_terms)
    program = simplify(program, statistics.layers, reader.low_precision)

    b = Builder(lambda term: _layer_of(model, term))
    graph_inputs: list[Tensor] = []
    for name, term in zip(inputs.names, input_terms, strict=True):
        graph_inputs.append(b.input(name, term.shape, term.dtype))
        b.views[term] = View.of(graph_inputs[-1], term.shape)
    sizes = [y.shape if y.shape[:1] == (1,) else (1, *y.shape) for y in outputs]
    built = assemble(b, model, graph_inputs, lower(b, program, sizes))

    masks = [index for index, term in enumerate(input_terms) if term.params.get("binary")]
    trial = verify(built, model, flat_function(model, forward, inputs), inputs, masks, reader.low_precision)
    rules = verified(GradientRules.of(reader.readings[0], program, b, built.graph, model), built, trial)
    dropped = reader.dropped if isinstance(reader, _SkippingDropout) else []
    marks = dict(drop.beneath(image) for term, drop in dropped if (image := program.image(term)))
    placed = {term: drop for term, drop in marks.items() if term in b.views}
    used = set(live_terms(outputs))
    lost = collections.Counter(drop.place for term, drop in dropped if term in used)
    lost -= collections.Counter(drop.place for drop in placed.values())
    return Recognised(
        graph=built.graph,
        params=model.filled(model.params),
        stats=model.filled(model.stats),
        constants=Constants(model, built.trained),
        to_model=model.to_model,
        in_tree=inputs.tree,
        out_tree=jax.tree.structure(results),
        normalisations=tuple(statistics.normalisations(b, built.operand_names)),
        dropouts=tuple(drop.on(b.views[term]) for term, drop in placed.items()),
        lost_dropouts=tuple(lost),
        rules=rules,
    )


def _require_outputs(outputs: Sequence[Term], results: Any, caller: str) -> None:
    if not outputs:
        raise QjaxError(f"{caller}  the model returns no array")
    for (path, _), term in zip(jax.tree.leaves_with_path(results), outputs, strict=True):
        if not term.live:
            raise QjaxError(
                f"{caller}  output{jax.tree_util.keystr(path)} does not depend on any input\n"
                "  fix: return only what is computed from the inputs, and no state or statistics"
            )


def _with_real_inputs(program: Program, inputs: Sequence[Term]) -> tuple[Program, list[Term]]:
    """The inputs in the types that the graph takes.

    An integer that is only ever cast to float, as an image is, is a real number. With 8 or 16 bits it is
    quantized already and keeps its type. Any other integer is an index.
    """
    terms = live_terms(program.outputs)
    retyped = {}
    for x in (x for x in inputs if x.dtype.kind in "iu"):
        users = [term for term in terms if x in term.args]
        is_real = bool(users) and all(user.op == "convert" and user.dtype == REAL for user in users)
        dtype = (x.dtype if x.dtype in QUANTIZED_INPUTS else REAL) if is_real else INDEX
        if dtype != x.dtype:
            retyped[x] = Term("input", (), {}, x.shape, dtype, live=True, source=x.source)

    def retype(term: Term) -> Term:
        return (
            term.args[0]
            if term.op == "convert" and term.args[0].dtype == term.dtype
            else retyped.get(term, term)
        )

    return program.rewritten(retype) if retyped else program, [retyped.get(x, x) for x in inputs]


def _layer_of(model: Model, constant: Term) -> str | None:
    """The layer that gives a constant most of its values."""
    if not constant.leaves:
        return None
    leaves = model.leaves
    main = max(sorted(constant.leaves), key=lambda index: (leaves[index].trains, leaves[index].value.size))
    return model.layer_names[main]
