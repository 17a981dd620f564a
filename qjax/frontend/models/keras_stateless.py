"""Keras layers that a function calls on values of its own, with `stateless_call` or a `StatelessScope`."""

import concurrent.futures
import sys
from types import FrameType

import jax
import keras
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from ...typing import PyTree
from ..jaxpr import sources
from ..jaxpr.reading import Reader
from ..jaxpr.terms import Term
from . import switches
from .calls import Forward
from .model import Model
from .tracing import Inputs, input_terms, jaxpr_of, leaf_terms

_MARK = "qjax_not_trainable"
_LOOK_UP = keras.StatelessScope.get_current_value.__code__


def with_arrays(params: PyTree) -> PyTree:
    """`params` with each Keras variable's value in its place. It is the same object if it has none."""
    if not any(isinstance(leaf, keras.Variable) for leaf in jax.tree.leaves(params)):
        return params
    return jax.tree.map(lambda x: np.array(x.value) if isinstance(x, keras.Variable) else x, params)


def not_trainable(model: Model, forward: Forward, inputs: Inputs, jaxpr: core.ClosedJaxpr) -> list[Term]:
    """What the call, whose jaxpr is given, puts in place of variables that Keras marks as not trainable.

    Nothing in the arrays says so, and the call may hold its layers anywhere. So it is traced once more, watched as
    by a profiler, and a mark goes into the jaxpr whenever Keras looks such a variable up.
    """
    if not _calls_keras(jaxpr.jaxpr):
        return []

    def watched(x64: bool) -> core.ClosedJaxpr:
        sys.setprofile(_mark_look_up)
        with jax.enable_x64(x64), switches.traced_anew():
            return jaxpr_of(model, forward, inputs)[0]

    # Each thread has a profiler of its own, so the user's stays as it is.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        marked = pool.submit(watched, jax.enable_x64.value).result()
    reader = Reader()
    reader.read(marked, [*leaf_terms(model), *input_terms(inputs.abstract(1), "")], "")
    names = (visit for visit in reader.visits if visit.name == "name")
    return [visit.args[0] for visit in names if visit.equation.params["name"] == _MARK]


def _calls_keras(jaxpr: core.Jaxpr) -> bool:
    for equation in jaxpr.eqns:
        frames = equation.source_info.traceback
        if frames and any(sources.is_keras(code.co_filename) for code in frames.raw_frames()[0]):
            return True
        if any(map(_calls_keras, core.jaxprs_in_params(equation.params))):
            return True
    return False


def _mark_look_up(frame: FrameType, event: str, value: object) -> None:
    is_found = frame.f_code is _LOOK_UP and event == "return" and isinstance(value, jax.core.Tracer)
    if is_found and not frame.f_locals["variable"].trainable:
        checkpoint_name(value, _MARK)
