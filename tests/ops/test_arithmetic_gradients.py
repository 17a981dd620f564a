"""The straight-through gradient of every differentiable operator."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qjax.core.binding import bind
from qjax.core.operator import Call, Scale, Spec
from qjax.graph import Node, Tensor
from qjax.ops.registry import OPERATORS
from support.arithmetic import Draw
from support.references import USES

DIFFERENTIABLE = sorted(op for op, signature in USES if signature == "int8")
QUICK = {
    "CONV_2D",
    "DEPTHWISE_CONV_2D",
    "MUL",
    "PRELU",
    "BATCH_MATMUL",
    "TRANSPOSE_CONV",
    "RESIZE_BILINEAR",
    "GELU",
}


def quantized_result(node, integers, reals):
    operands = [t and t.holding(integers.get(i, t.data)) for i, t in enumerate(node.inputs)]
    for i, real in reals.items():
        operands[i] = dataclasses.replace(operands[i], real=real)
    return bind(OPERATORS[node.op], operands, [node.output.spec], node.attrs)[0]


def float_result(node, reals):
    """What the operator computes in a float graph."""
    specs = [
        t and Spec(t.shape, np.dtype("float32") if t.scale is not None else t.dtype) for t in node.inputs
    ]
    call = Call(node.attrs, tuple(specs), (Spec(node.output.shape, np.dtype("float32")),))
    return OPERATORS[node.op].evaluate(
        call, *(t and reals.get(i, t.data) for i, t in enumerate(node.inputs))
    )[0]


def unclipped(node, integers):
    call = Call(node.attrs, (), (node.output.spec,))
    low, high = call.bounds()
    saturates = OPERATORS[node.op].scale is Scale.OWN
    inside_low = (integers > low) | (not saturates and np.isinf(call.activation[0]))
    return inside_low & ((integers < high) | (not saturates and np.isinf(call.activation[1])))


@pytest.mark.parametrize(
    "op", [pytest.param(op, marks=[] if op in QUICK else pytest.mark.slow) for op in DIFFERENTIABLE]
)
def test_gradient_is_the_float_one_where_unclipped(rng, op):
    draw = Draw(rng, op, "int8")
    node = draw.node
    # The first sample alone, and then two of them under vmap. Constants are shared, and get gradients too.
    integers = {
        i: draw.values[t][:2, None] if t in draw.values else t.data
        for i, t in enumerate(node.inputs)
        if t and t.scale is not None
    }
    if op in ("LOG", "RSQRT", "SQRT"):
        integers[0] = np.maximum(integers[0], node.inputs[0].zero_point + 1)
    axes = {i: 0 if node.inputs[i] in draw.values else None for i in integers}
    reals = {i: node.inputs[i].dequantize(values) for i, values in integers.items()}
    weights = rng.standard_normal((2, *node.output.shape)).astype(np.float32)

    def gradients(integers, reals):
        ours = jax.vmap(lambda *args: quantized_result(node, *args), (axes, axes))
        mask = unclipped(node, ours(integers, reals).values)
        passed = weights * mask if op == "QUANTIZE" else weights
        through_vmap = jax.grad(lambda reals: jnp.sum(ours(integers, reals).real * passed))(reals)
        theirs = jax.vmap(lambda reals: float_result(node, reals), (axes,))
        expected = jax.grad(lambda reals: jnp.sum(theirs(reals) * weights * mask))(reals)
        one = jax.grad(lambda reals, integers, w: jnp.sum(quantized_result(node, integers, reals).real * w))
        per_sample = jax.vmap(one, (axes, axes, 0))(reals, integers, passed)
        return through_vmap, {i: g if axes[i] == 0 else g.sum(0) for i, g in per_sample.items()}, expected

    *results, expected = (
        jax.jit(gradients)
        .lower(integers, reals)
        .compile({"xla_backend_optimization_level": 0})(integers, reals)
    )
    assert any(np.any(gradient) for gradient in expected.values())
    for result in results:
        for i, gradient in expected.items():
            np.testing.assert_allclose(result[i], gradient, rtol=1e-4, atol=1e-5 * np.abs(gradient).max())


def test_a_pole_or_an_overflow_leaves_gradients_finite():
    x, y = (Tensor(name, (1, 4), "int8", 1.0, 0) for name in "xy")
    values = np.int8([[-5, 0, 3, 127]])

    def total(real):
        nodes = [Node(op, [x], [y]) for op in ("LOG", "SQRT", "RSQRT", "EXP")] + [Node("DIV", [x, x], [y])]
        uses = [(node, range(len(node.inputs))) for node in nodes]
        return sum(
            quantized_result(n, dict.fromkeys(at, values), dict.fromkeys(at, real)).real.sum()
            for n, at in uses
        )

    gradient = jax.jit(jax.grad(total))(values.astype(np.float32))
    assert np.isfinite(gradient).all()
    assert gradient[0, 2] > np.exp(3)
