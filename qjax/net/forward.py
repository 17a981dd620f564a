"""The forward pass of a plan: in integers with gradients, or in float as the model was."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from ..definition import Call, Spec
from ..fixedpoint.scales import Array
from ..graph import Node, Tensor
from ..graph.blame import blaming
from ..graph.execute import apply_node, over_batch
from ..ops.registry import lookup
from ..qarray import QArray
from .operands import Operands, quantize
from .plan import Plan


def real_value(x: QArray) -> Array:
    """The numbers that `x` stands for, with their gradient if they have one."""
    return jnp.asarray(x.to_float()) if x.real is None else x.real


def quantized_inputs(plan: Plan, operands: Operands, inputs: Sequence[Array]) -> dict[Tensor, QArray]:
    return {
        tensor: tensor.holding(x)
        if tensor.scale is None
        else quantize(x.astype(np.float32), operands.specs[tensor])
        for tensor, x in zip(plan.graph.inputs, inputs, strict=True)
    }


def quantized_node(
    plan: Plan, node: Node, specs: Mapping[Tensor, Spec], values: Mapping[Tensor, QArray]
) -> dict[Tensor, QArray]:
    """A node's results for one sample, from the device's arithmetic."""
    inputs = [tensor and values[tensor] for tensor in node.inputs]
    outputs = [specs[tensor] for tensor in node.outputs]
    results = apply_node(node, inputs, outputs, arithmetic=plan.graph.arithmetic, differentiable=True)
    return dict(zip(node.outputs, results, strict=True))


def run_quantized(
    plan: Plan, operands: Operands, inputs: Sequence[Array], wanted: Sequence[Tensor]
) -> list[Array]:
    """The dequantized values of the `wanted` tensors for a batch."""

    def one_sample(*sample: Array) -> list[Array]:
        values = {**operands.constants, **quantized_inputs(plan, operands, sample)}
        for node in plan.graph.nodes:
            values.update(quantized_node(plan, node, operands.specs, values))
        return [real_value(values[tensor]) for tensor in wanted]

    return over_batch(one_sample, plan.graph.inputs, inputs)


def _float_spec(tensor: Tensor) -> Spec:
    dtype = np.dtype(np.float32) if tensor.scale is not None else tensor.dtype
    return Spec(tensor.shape, np.dtype(f"{dtype.kind}4") if dtype.itemsize == 8 else dtype)


def float_node(node: Node, values: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
    """A node's results for one sample, with no rounding and no clipping to a range."""
    inputs = tuple(tensor and _float_spec(tensor) for tensor in node.inputs)
    call = Call(node.attrs, inputs, tuple(map(_float_spec, node.outputs)))
    with blaming(node):
        results = lookup(node.op).evaluate(call, *(tensor and values[tensor] for tensor in node.inputs))
    return dict(zip(node.outputs, results, strict=True))


def float_constants(plan: Plan, constants: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
    """`constants`, and the real values of those that do not come from the model."""
    fixed = {t: t.dequantize(t.data) for t in plan.graph.tensors if t.data is not None and t not in constants}
    return {**fixed, **constants}


def run_float(
    plan: Plan, constants: Mapping[Tensor, Array], inputs: Sequence[Array], wanted: Sequence[Tensor]
) -> list[Array]:
    """The float model's values of the `wanted` tensors for a batch."""

    def one_sample(*sample: Array) -> list[Array]:
        values = float_constants(plan, constants)
        values.update(
            (t, x.astype(_float_spec(t).dtype)) for t, x in zip(plan.graph.inputs, sample, strict=True)
        )
        for node in plan.graph.nodes:
            values.update(float_node(node, values))
        return [jnp.asarray(values[tensor]) for tensor in wanted]

    return over_batch(one_sample, plan.graph.inputs, inputs)
