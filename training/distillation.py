"""Distillation: the quantized net learns to give the float model's outputs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from qjax.errors import QjaxError
from qjax.net.net import Net
from qjax.net.trees import first_difference
from qjax.typing import Params, PyTree

from .samples import require_net


def distillation_loss(
    net: Net,
    teacher: Callable[..., PyTree] | None = None,
    *,
    temperature: float | None = None,
    task: Callable[..., jax.Array] | None = None,
) -> Callable[..., jax.Array]:
    """A loss for `fit` that needs no labels.

    ```python
    params = training.fit(params, training.distillation_loss(net), batches, optax.adam(1e-4), steps=2000)
    ```

    Args:
        net: The student.
        teacher: A function of the model's inputs. By default it is the float model as it was traced.
        temperature: Compare the outputs as logits, by the divergence of their softmax at this temperature.
            Without one they are compared by squared error, relative to the teacher's mean square.
        task: `task(outputs, *labels)` is added. The labels are what follows the inputs in a batch.
    """
    require_net(net, "distillation_loss")
    if temperature is not None:
        if not temperature > 0:
            raise QjaxError(f"`temperature` is {temperature}, and must be positive")
        producers = (net.plan.graph.producers.get(result) for result in net.plan.results)
        if any(node is not None and node.op == "SOFTMAX" for node in producers):
            raise QjaxError(
                "a temperature needs logits, and the net ends in a softmax: trace with `logits=True`"
            )
    teach = teacher or functools.partial(net.apply_float, net.params)
    count = len(net.source.in_tree.children())

    def loss(params: Params, *batch: PyTree) -> jax.Array:
        outputs, wanted = net.apply(params, *batch[:count]), jax.lax.stop_gradient(teach(*batch[:count]))
        if difference := first_difference(wanted, outputs):
            raise QjaxError(f"the teacher's outputs are not like the net's: output{difference}")
        pairs = zip(jax.tree.leaves(outputs), jax.tree.leaves(wanted), strict=True)
        total = sum(_gap(*pair, temperature) for pair in pairs if jnp.issubdtype(pair[0].dtype, jnp.floating))
        return jnp.asarray(total if task is None else total + task(outputs, *batch[count:]))

    return loss


def _gap(output: jax.Array, wanted: jax.Array, temperature: float | None) -> jax.Array:
    if temperature is None:
        finite = jnp.isfinite(wanted)  # Masked outputs saturate, whatever is learned.
        output, wanted = jnp.where(finite, output, 0), jnp.where(finite, wanted, 0)
        # As a share of the mean square, so that outputs of any size count alike.
        return jnp.mean(jnp.square(output - wanted)) / (jnp.mean(jnp.square(wanted)) + 1e-12)
    student, teacher = jax.nn.log_softmax(output / temperature), jax.nn.softmax(wanted / temperature)
    return temperature**2 * jnp.mean(optax.kl_divergence(student, teacher))
