"""Chooses the file that knows the model's library. A library that the user has not imported stays unloaded."""

import dataclasses
import functools
import sys
from collections.abc import Sequence

import jax

from ...errors import QjaxError
from ...typing import PyTree
from . import switches
from .calls import Function
from .model import Leaf, Model
from .pytree import from_pytree
from .tracing import Inputs


def adapt(model: object, params: PyTree, inputs: Inputs) -> Model:
    """`model` is a module or a method of one, a function of the inputs, or one of `params` and the inputs."""
    if not has_keras():
        return _without_keras(model, params)
    from . import keras, keras_stateless

    adapted = keras.adapt(model, params, inputs)
    if adapted is None:
        arrays = keras_stateless.with_arrays(params)
        adapted = _without_keras(model, arrays)
        if arrays is params:
            return adapted
    # Version 1 took whatever Keras's variables held for constants.
    return dataclasses.replace(adapted, version_1=functools.partial(_without_keras, model, params))


def has_keras() -> bool:
    """Whether the user has imported Keras 3. Keras 2 has no such scope."""
    return hasattr(sys.modules.get("keras"), "StatelessScope")


def _without_keras(model: object, params: PyTree) -> Model:
    if "haiku" in sys.modules:
        from . import haiku

        if (adapted := haiku.adapt(model, params)) is not None:
            return adapted
    if "flax.nnx" in sys.modules:
        from . import nnx

        if (adapted := nnx.adapt(model, params)) is not None:
            return adapted
    if "flax.linen" in sys.modules:
        from . import linen

        model = linen.as_function(model, params)
    if not callable(model):
        raise QjaxError(f"the model is a {type(model).__name__}, and must be a module, a function or a Graph")
    if params is not None:
        return _from_any_tree(params, [model])
    if not any(Leaf((), leaf).is_real for leaf in jax.tree.leaves(model)):
        return _from_any_tree({}, [lambda _, *inputs: switches.call(model, *inputs)])
    if "equinox" in sys.modules and isinstance(model, sys.modules["equinox"].Module):
        return _from_any_tree(model, [_for_each_sample, switches.call])
    return _from_any_tree(model, [switches.call])


def _for_each_sample(model: Function, *inputs: PyTree) -> PyTree:
    """Equinox modules are written for one example."""
    return jax.vmap(functools.partial(switches.call, model))(*inputs)


def _from_any_tree(tree: PyTree, functions: Sequence[Function]) -> Model:
    """Any tree may hold Equinox's layers, and any function may call Linen's or Haiku's."""
    model = from_pytree(tree, functions)
    if "equinox" in sys.modules:
        from . import equinox

        model = equinox.extended(model, tree)
    if "flax.linen" in sys.modules:
        from . import linen

        model = linen.extended(model, tree, functions[0])
    if "haiku" in sys.modules:
        from . import haiku

        model = haiku.extended(model)
    return model
