"""Haiku, which is traced through `apply`. Its state is known by the names that its modules give it."""

from .model import Model

_BATCH_NORM = ("mean_ema", "var_ema")
_MODULES = ({"average", "hidden", "counter"}, {"u0", "sigma"})
"""The variables of `ExponentialMovingAverage` and of `SpectralNorm`."""


def state_in(model: Model) -> set[int]:
    paths = {leaf.path for leaf in model.leaves}
    found = set()
    for index, leaf in enumerate(model.leaves):
        siblings = ({(*leaf.path[:-1], name) for name in names} for names in _MODULES)
        is_of_module = any(leaf.path in module and module <= paths for module in siblings)
        if is_of_module or any(str(key).endswith(_BATCH_NORM) for key in leaf.path):
            found.add(index)
    return found
