"""A graph is the program of one sample. These check a batch against it, and map it over the batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import QjaxError
from ..typing import Array
from .dataflow import Dataflow
from .ir import Tensor
from .state import Memory

T = TypeVar("T")


def is_batched(tensor: Tensor) -> bool:
    """An input without a leading 1 is shared by the whole batch."""
    return tensor.shape[:1] == (1,)


def accept_inputs(tensors: Sequence[Tensor], inputs: Sequence[object]) -> list[Array]:
    """`inputs` as arrays, if they have the count, types and shapes that `tensors` ask for."""
    if len(inputs) != len(tensors):
        names = ", ".join(tensor.name for tensor in tensors)
        raise QjaxError(f"the model takes {len(tensors)} input(s) ({names}), and got {len(inputs)}")
    arrays = [_accept(tensor, x) for tensor, x in zip(tensors, inputs, strict=True)]
    sizes = {t.name: x.shape[0] for t, x in zip(tensors, arrays, strict=True) if is_batched(t)}
    if len(set(sizes.values())) > 1:
        raise QjaxError(f"the inputs must have one batch size, and have {sizes}")
    return arrays


def _accept(tensor: Tensor, given: object) -> Array:
    x = given if isinstance(given, jax.Array) else np.asarray(given)
    if (
        isinstance(x, np.ndarray)
        and x.dtype == np.int64
        and tensor.scale is None
        and tensor.dtype.itemsize == 4
    ):
        # Tokenizers give int64, for ids and for masks.
        x = x.astype(tensor.dtype) if np.array_equal(x.astype(tensor.dtype), x) else x
    if jnp.issubdtype(tensor.dtype, jnp.floating) and jnp.issubdtype(x.dtype, jnp.floating):
        x = x.astype(jax.dtypes.canonicalize_dtype(tensor.dtype))
    elif x.dtype not in (tensor.dtype, jax.dtypes.canonicalize_dtype(tensor.dtype)):
        quantize = tensor.scale is not None and jnp.issubdtype(x.dtype, jnp.floating)
        way_out = "quantize it with `graph.inputs[i].quantize`" if quantize else "convert it"
        raise QjaxError(f"input {tensor.name} has type {x.dtype}, and must be {tensor.dtype}: {way_out}")
    held_as = jax.dtypes.canonicalize_dtype(x.dtype)
    if isinstance(x, np.ndarray) and x.dtype != held_as and not np.array_equal(x, x.astype(held_as)):
        raise QjaxError(f"input {tensor.name} has values beyond {held_as}: turn on JAX's jax_enable_x64")
    sample_shape = tensor.shape[1:] if is_batched(tensor) else tensor.shape
    if x.ndim != len(tensor.shape) or x.shape[x.ndim - len(sample_shape) :] != sample_shape:
        wanted = ", ".join(map(str, ("batch", *sample_shape) if is_batched(tensor) else sample_shape))
        is_open = -1 in (tensor.shape_signature or ())[1:]
        fix = (
            ": its file leaves sizes open, so set them with `export.load(path, input_shapes=...)`"
            if is_open
            else ""
        )
        raise QjaxError(f"input {tensor.name} has shape {x.shape}, and must have shape ({wanted}){fix}")
    return x


def over_batch(program: Callable[..., T], tensors: Sequence[Tensor], inputs: Sequence[Array]) -> T:
    """The arrays that `program` gives for each sample, joined along axis 0.

    Mapping the program of one sample makes any batch size work, even where a reshape spells out the 1.
    """
    batched = [is_batched(tensor) for tensor in tensors]
    if not any(batched):
        return program(*inputs)
    samples = [jnp.expand_dims(x, 1) if mapped else x for x, mapped in zip(inputs, batched, strict=True)]
    outputs = jax.vmap(program, in_axes=[0 if mapped else None for mapped in batched])(*samples)
    return jax.tree.map(joined, outputs)


def joined(samples: Array) -> jax.Array:
    """The samples' results as one batch: stacked if they are scalars, else joined along their first axis."""
    samples = jnp.asarray(samples)
    return jax.lax.collapse(samples, 0, 2) if samples.ndim > 1 else samples


def batch_size(tensors: Sequence[Tensor], inputs: Sequence[Array]) -> int:
    return next((x.shape[0] for tensor, x in zip(tensors, inputs, strict=True) if is_batched(tensor)), 1)


def accept_state(
    model: Dataflow, memory: Memory, state: Mapping[str, Array], inputs: Sequence[Array]
) -> dict[str, Array]:
    """`state`, if it is this model's, with one row or with one for each sample of `inputs`."""
    tensors, rows = memory.tensors, batch_size(model.inputs, inputs)
    if not isinstance(state, Mapping) or state.keys() != tensors.keys():
        raise QjaxError("the state is not this model's: start from `graph.init_state()`")
    for key, tensor in tensors.items():
        dtype, shape = jax.dtypes.canonicalize_dtype(tensor.dtype), np.shape(state[key])
        if shape not in ((1, *tensor.shape), (rows, *tensor.shape)) or jnp.result_type(state[key]) != dtype:
            raise QjaxError(
                f"state {key} is {jnp.result_type(state[key])}{list(shape)}, and must be"
                f" {dtype}{[rows, *tensor.shape]}: start from `graph.init_state({rows})`"
            )
    return dict(state)
