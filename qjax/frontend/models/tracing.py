"""Runs the user's function on abstract inputs, and explains why that failed if it did."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.tree_util import KeyPath, PyTreeDef, SequenceKey

from ...errors import QjaxError
from ...typing import Array, PyTree
from ..jaxpr import sources
from ..jaxpr.terms import REAL, Term, held_as
from .calls import Arguments, Forward
from .model import Model

_ON_DATA = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
_INFERENCE = "`model.eval()`, `train=False`, `deterministic=True` or `inference_mode`"
OWN_NOISE = (
    "an NPU draws no random numbers, so take the noise as another input, as in `mean + deviation * noise`, "
    "or use the mean alone"
)


@dataclasses.dataclass(frozen=True)
class Inputs:
    tree: PyTreeDef
    names: list[str]
    examples: list[Array | jax.ShapeDtypeStruct]

    @classmethod
    def of(cls, inputs: Arguments) -> "Inputs":
        flat, tree = jax.tree.flatten_with_path(tuple(inputs))
        if not flat:
            raise QjaxError("tracing needs an example of each input: `qjax.trace(model, x[:1])`")
        names = [_input_name(path, len(flat)) for path, _ in flat]
        for name, (_, x) in zip(names, flat, strict=True):
            if not (hasattr(x, "shape") and hasattr(x, "dtype")):
                raise QjaxError(
                    f"{name} is a {type(x).__name__}, and must be an array or a `jax.ShapeDtypeStruct`; "
                    "bind options to the model with `functools.partial`"
                )
            if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
                raise QjaxError(
                    f"{name} has type {x.dtype}, and must hold real numbers, integers or booleans"
                )
            if not x.shape or 0 in x.shape:
                raise QjaxError(f"{name} has shape {x.shape}, and needs a batch axis and no empty one")
        sizes = {name: x.shape[0] for name, (_, x) in zip(names, flat, strict=True)}
        if len(set(sizes.values()) - {1}) > 1:
            raise QjaxError(f"axis 0 of every input is the batch, but its sizes differ: {sizes}")
        return cls(tree, names, [x for _, x in flat])

    def named(self, names: Sequence[str | None]) -> "Inputs":
        """With the model's own names, where it has them and no key of a dict gives one."""
        paths = [path for path, _ in jax.tree.leaves_with_path(self.tree.unflatten(self.names))]
        if len(names) != len(paths) or not all(
            isinstance(key, SequenceKey) for path in paths for key in path
        ):
            return self
        return dataclasses.replace(
            self, names=[own or name for own, name in zip(names, self.names, strict=True)]
        )

    def abstract(self, batch: int) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct((batch, *x.shape[1:]), jax.dtypes.canonicalize_dtype(np.dtype(x.dtype)))
            for x in self.examples
        ]


def _input_name(path: KeyPath, count: int) -> str:
    keys = [str(getattr(key, "key", getattr(key, "name", getattr(key, "idx", "")))) for key in path]
    if not all(key.isdigit() for key in keys):
        return "_".join(keys[1:])
    return "input" if count == 1 else "_".join(["input", *keys])


def flat_function(model: Model, forward: Forward, inputs: Inputs) -> Callable[..., PyTree]:
    """A new function of the real-valued leaves, by position, and the flat inputs."""
    return lambda real, flat: forward(model.values(real), inputs.tree.unflatten(flat))


def real_leaves(model: Model) -> dict[int, Array]:
    return {index: leaf.value for index, leaf in enumerate(model.leaves) if leaf.is_real}


def leaf_terms(model: Model) -> list[Term]:
    """A term for each of `real_leaves`."""
    return [
        Term("leaf", (), {"index": index}, np.shape(value), REAL, leaves=frozenset([index]))
        for index, value in real_leaves(model).items()
    ]


def input_terms(examples: Sequence[Array | jax.ShapeDtypeStruct | Term], caller: str) -> list[Term]:
    return [Term("input", (), {}, x.shape, held_as(x.dtype), live=True, source=caller) for x in examples]


def jaxpr_of(
    model: Model, forward: Forward, inputs: Inputs, batch: int = 1
) -> tuple[core.ClosedJaxpr, PyTree]:
    """The jaxpr, and the tree of its results."""
    function = flat_function(model, forward, inputs)
    return jax.make_jaxpr(function, return_shape=True)(real_leaves(model), inputs.abstract(batch))


def first_that_traces(model: Model, inputs: Inputs) -> tuple[Forward, core.ClosedJaxpr, PyTree]:
    errors = []
    for forward in model.forwards:
        try:
            return forward, *jaxpr_of(model, forward, inputs)
        except QjaxError:
            raise
        except Exception as error:
            errors.append(error)
    raise QjaxError(_explanation(errors[0], inputs)) from errors[0]


@contextlib.contextmanager
def explaining(inputs: Inputs) -> Iterator[None]:
    """Reports what the model raises at the user's own line."""
    try:
        yield
    except QjaxError:
        raise
    except Exception as error:
        raise QjaxError(_explanation(error, inputs)) from error


def _explanation(error: Exception, inputs: Inputs) -> str:
    place, kind = sources.of_exception(error), type(error).__name__
    summary = sources.first_line(error)
    if isinstance(error, _ON_DATA):
        return (
            f"{place}  Python control flow, a shape or a NumPy call depends on the data ({kind})\n"
            "  fix: compute both branches and choose with `jnp.where`; keep shapes fixed; use `jax.numpy`"
        )
    if kind == "TraceContextError":
        fix = "pass the NNX module itself to `trace`, and not a function that closes over it"
    elif any(word in summary.lower() for word in ("batch_stats", "dropout", "inference")):
        fix = f"trace it for inference: {_INFERENCE}"
    elif "rng" in summary.lower():
        fix = f"{OWN_NOISE}. If the noise is only for training, trace for inference: {_INFERENCE}"
    elif "cache" in summary.lower():
        fix = "make its cache for a batch of one before tracing, and trace it on one step"
    else:
        shapes = ", ".join(f"{x.dtype}{list(x.shape)}" for x in inputs.abstract(1))
        fix = f"it must accept a batch of one, here {shapes}; axis 0 of each example is the batch"
    return f"{place}  the model raised {kind}: {summary}\n  fix: {fix}"
