"""The kernels for int16, broadcasts, batched products and moves: in a graph, and with the traced scales of training."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from native_cases import assert_all_native, backend, convolution, dense, depthwise, mean, run_on, softmax
from transformer_cases import (
    CASES,
    FUNCTIONS,
    PAIRS,
    any_broadcast,
    format_of,
    function_of_int16,
    matmul,
    requantize,
    transpose,
)

import qjax
from qjax import training
from qjax.core.binding import bind
from qjax.core.qarray import QArray
from qjax.graph import Tensor
from qjax.native import library
from support.graphs import indices, random_inputs, random_values, single_operator
from support.oracles import assert_equal, litert, tflm

pytestmark = pytest.mark.usefixtures("kernels")


def slow(values):
    return [pytest.param(*np.atleast_1d(np.array(value, object)), marks=pytest.mark.slow) for value in values]


def assert_as_in_xla(graph, inputs, instruction_sets=("",)):
    assert_all_native(graph)
    expected = run_on("xla", graph, *inputs)
    for name in instruction_sets:
        assert_equal(run_on("native", graph, *inputs, instruction_set=name), expected)


@pytest.mark.parametrize(("family", "dtype"), CASES)
@pytest.mark.parametrize("seed", [0, *slow(range(1, 9))])
@pytest.mark.exhaustive
def test_every_instruction_set_gives_the_integers_of_xla(rng, family, dtype, seed):
    graph = family(rng, dtype)
    assert_as_in_xla(graph, random_inputs(rng, graph, batch=3), library.instruction_sets() if seed else [""])


@pytest.mark.parametrize("family", [convolution, depthwise, dense, mean, softmax, matmul, requantize])
@pytest.mark.parametrize("seed", slow(range(6)))
def test_int16_equals_tflm(rng, family, seed):
    graph = family(rng, "int16").replace(arithmetic="tflm")
    if family is depthwise:  # TFLM reads its bias as int64, whatever the file says.
        bias = graph.nodes[0].inputs[2]
        graph = graph.with_tensors({bias: Tensor.constant("b", bias.data, np.int64, scale=bias.scale)})
    inputs = random_inputs(rng, graph, batch=3)
    assert_equal(run_on("native", graph, *inputs), tflm(graph, *inputs))


@pytest.mark.parametrize(
    ("op", "dtype"), [("SUB", "int16"), *slow((op, t) for op in PAIRS for t in ("int8", "int16"))]
)
@pytest.mark.parametrize(("rows", "batch"), [(2999, 1), (7, 301)])
def test_a_statistic_of_each_row_across_threads_and_samples(rng, op, dtype, rows, batch):
    graph = any_broadcast(rng, dtype, op, [(1, rows, 77), (1, rows, 1)])
    inputs = random_inputs(rng, graph, batch)
    assert_all_native(graph)
    assert_equal(run_on("native", graph, *inputs), tflm(graph, *inputs))


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("seed", [0, *slow(range(1, 6))])
def test_a_batched_product_is_split_by_rows(rng, dtype, seed):
    graph = matmul(rng, dtype, (199, 301, 131))
    inputs = random_inputs(rng, graph, batch=1)
    assert_equal(run_on("native", graph, *inputs), tflm(graph, *inputs))


@pytest.mark.parametrize("op", ["FULLY_CONNECTED", "BATCH_MATMUL"])
def test_the_largest_sums_do_not_overflow(op):
    depth, second_type = 2032, np.int8 if op == "FULLY_CONNECTED" else np.int16
    lowest, highest = np.iinfo(second_type).min, np.iinfo(second_type).max
    x = Tensor("x", (1, 2, depth), np.int16, 1.0, 0)
    rows = np.repeat([[lowest], [highest], [-1]], depth, axis=1)
    weights = Tensor.constant("w", rows, second_type, scale=1.0, zero_point=0)
    attrs = {"keep_num_dims": True} if op == "FULLY_CONNECTED" else {"adj_y": True}
    graph = single_operator(op, [x, weights], (np.int16, 2048.0 * -lowest, 0), **attrs)
    ends = np.repeat([[[-32768], [32767]]], depth, axis=2).astype(np.int16)
    assert_as_in_xla(graph, [ends])
    assert run_on("native", graph, ends)[0, 0, 0] == 32768 * depth // 2048


@pytest.mark.parametrize("op", FUNCTIONS)
@pytest.mark.parametrize(
    ("arithmetic", "seed"), [("tflm", 0), *slow((a, s) for a in ("tflm", "litert") for s in (1, 2, 3))]
)
def test_a_function_at_every_int16(rng, op, arithmetic, seed):
    graph = function_of_int16(rng, "int16", op, (1, 2**16)).replace(arithmetic=arithmetic)
    assert_as_in_xla(graph, [np.arange(-(2**15), 2**15, dtype=np.int16)[None]])


@pytest.mark.slow
@pytest.mark.parametrize("op", ["LOGISTIC", "TANH", "RSQRT"])
@pytest.mark.parametrize("scale", [1e-14, 1e-7, 2.6, 7.0, 1e6])
def test_a_function_at_extreme_scales(op, scale):
    x = Tensor("x", (1, 2**16), np.int16, scale, 0)
    graph = single_operator(op, [x], (np.int16, 2.0**-15, 0))
    assert_as_in_xla(graph, [np.arange(-(2**15), 2**15, dtype=np.int16)[None]])


def test_a_sum_that_litert_computes_with_shifts(rng):
    a, b = Tensor("a", (1, 99), np.int16, 2.0**-9, 0), Tensor("b", (1, 99), np.int16, 2.0**-12, 0)
    graph = single_operator("ADD", [a, b], format_of(a), pot_scale_int16=True).replace(arithmetic="litert")
    inputs = random_inputs(rng, graph)
    with backend("native"):
        assert_equal(jax.jit(graph)(*inputs), litert(graph, *inputs))


def test_a_transposition_of_too_many_axes_is_left_to_xla(rng):
    x = Tensor("x", (1, *[2] * 6), np.int8, 0.1, 0)
    graph = single_operator("TRANSPOSE", [x, indices([0, 6, 5, 4, 3, 2, 1])], format_of(x))
    (values,) = random_inputs(rng, graph)
    with backend("native"):
        assert_equal(jax.jit(graph)(values), values.transpose(0, 6, 5, 4, 3, 2, 1))


def in_training(node):
    """The node as a function of its operands and of the result's format, all traced, and their values."""
    static = {index for index, t in enumerate(node.inputs) if t.scale is None}
    given = [
        None if i in static else t.holding(t.data) for i, t in enumerate(node.inputs) if t.data is not None
    ]

    def function(computed, constants, scale, zero_point):
        computed, constants = iter(computed), iter(constants)
        operands = [next(computed if t.data is None else constants) for t in node.inputs]
        operands = [t.holding(t.data) if x is None else x for x, t in zip(operands, node.inputs, strict=True)]
        spec = dataclasses.replace(node.output.spec, scale=scale, zero_point=zero_point)
        return bind(node.operator, operands, [spec], node.attrs)[0].values

    return function, (given, node.output.spec.scale, node.output.spec.zero_point.astype(np.float32))


def lowered_on(name, function, *arguments):
    with backend(name):
        return jax.jit(lambda *given: function(*given)).lower(*arguments)


QUICK_IN_TRAINING = [
    (any_broadcast, "int8"),
    (matmul, "int16"),
    (dense, "int16"),
    (softmax, "int8"),
    (transpose, "int8"),
]
IN_TRAINING = [(family, dtype) for family, dtype in CASES if not re.match("join|pad", family.__name__)]


@pytest.mark.parametrize(
    ("family", "dtype", "seed"),
    [
        *((*case, 0) for case in QUICK_IN_TRAINING),
        *slow((*case, seed) for case in IN_TRAINING for seed in (1, 2, 3)),
    ],
)
def test_traced_scales_and_constants(rng, family, dtype, seed):
    node = family(rng, dtype).nodes[-1]
    function, shared = in_training(node)
    tensors = [t for t in node.inputs if t.data is None]
    computed = [t.holding(random_values(rng, (3, *t.shape), t.dtype)) for t in tensors]

    def for_a_batch(computed, *shared):
        def one(values):
            return function(
                [QArray(v, x.scale, x.zero_point) for v, x in zip(values, computed, strict=True)], *shared
            )

        return jax.vmap(one)([x.values for x in computed])

    native, xla = (lowered_on(name, for_a_batch, computed, *shared) for name in ("native", "xla"))
    assert len(re.findall(r"custom_call @qjax_(?:pack_and_)?run", native.as_text())) == 1
    compiled = native.compile()
    # XLA may copy 8- and 16-bit tensors, and does no work on scales.
    assert set(re.findall(r"= (\w+)\S* fusion\(", compiled.as_text())) <= {"s8", "u8", "s16"}
    assert_equal(compiled(computed, *shared), xla.compile()(computed, *shared))


def test_operands_that_different_vmaps_run_over(rng):
    a, b = Tensor("a", (5, 7), np.int16, 0.01, 0), Tensor("b", (5, 1), np.int16, 0.02, 0)
    function, shared = in_training(single_operator("SUB", [a, b], (np.int16, 0.03, 0)).nodes[0])
    inputs = random_values(rng, (2, *a.shape), a.dtype), random_values(rng, (3, *b.shape), b.dtype)

    def each_with_each(first, second):
        return jax.vmap(
            lambda x: jax.vmap(lambda y: function([a.holding(x), b.holding(y)], *shared))(second)
        )(first)

    native, xla = (lowered_on(name, each_with_each, *inputs) for name in ("native", "xla"))
    assert "custom_call @qjax" in native.as_text()
    assert_equal(native.compile()(*inputs), xla.compile()(*inputs))


class VisionTransformer(nnx.Module):
    def __init__(self, width, rngs):
        self.patches = nnx.Conv(3, width, (4, 4), strides=4, rngs=rngs)
        self.token = nnx.Param(jax.random.normal(rngs(), (1, 1, width)))
        self.positions = nnx.Param(jax.random.normal(rngs(), (1, 10, width)))
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, width, decode=False, rngs=rngs)
        self.dense = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, images):
        x = self.patches(images)
        x = x.reshape(len(x), -1, x.shape[-1])
        token = jnp.broadcast_to(self.token[...], (len(x), 1, x.shape[-1]))
        x = jnp.concatenate([token, x], axis=1) + self.positions[...]
        x = x + self.attention(self.norm(x))
        return nnx.silu(self.dense(x))[:, 0]  # TFLM has no GELU.


@pytest.mark.slow
@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_a_transformer_is_one_call_and_trains_on_tflms_integers(rng, activations):
    model, x = VisionTransformer(18, nnx.Rngs(0)), random_values(rng, (5, 12, 12, 3), np.float32)
    model.eval()
    net = qjax.trace(model, x[:1], activations=activations)
    params = training.calibrate(net, [x])
    graph = net.freeze(params)
    quantized = graph.inputs[0].quantize(x)
    expected = tflm(graph, quantized)
    assert_all_native(graph)
    assert_equal(run_on("native", graph, quantized), expected)
    with backend("native"):
        assert_equal(jax.jit(net.apply)(params, x), graph.outputs[0].dequantize(expected))
