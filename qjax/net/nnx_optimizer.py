"""Tells someone who hands a net to `nnx.Optimizer` where its parameters are."""

import functools
import sys
import traceback
from types import ModuleType

from ..errors import QjaxError


def refuse_nnx_optimizer(kind: type) -> None:
    """NNX fails with an `IndexError` on an object that it does not know, so the type is made known to it."""
    if nnx := sys.modules.get("flax.nnx"):
        _register(nnx, kind)


@functools.cache
def _register(nnx: ModuleType, kind: type) -> None:
    def flatten(net: object) -> tuple[tuple[()], object]:
        # A module may hold a net as a constant, so only being the optimizer's own model is a mistake.
        callers = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe()))
        if any(
            isinstance(names.get("self"), nnx.Optimizer) and names.get("model") is net for names in callers
        ):
            raise QjaxError(
                "a net holds no parameters, so `nnx.Optimizer` cannot train it: they are in the `params` that "
                "`training.calibrate` returns\n"
                "  fix: use `training.fit(params, loss, batches, optimizer)`, or Optax on `params` directly"
            )
        return (), net

    nnx.graph.register_pytree_node_type(kind, flatten, lambda _, net: net)
