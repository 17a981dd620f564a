"""The operators that move data, against both runtimes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from movement_cases import FLOAT, INDEX, OPERATORS, draw, side_by_side

from qjax import QjaxError
from qjax.core.binding import bind
from qjax.core.operator import Call, Spec
from qjax.core.qarray import QArray
from qjax.export import tflite
from qjax.graph import Graph, Node, Tensor
from qjax.graph.passes.shapes import fold_shapes
from qjax.ops.registry import lookup
from support.graphs import indices, random_inputs, random_values, single_operator
from support.oracles import RuntimeRefused, assert_equal, litert, tflm

INT8 = (np.dtype(np.int8), 0.1, 3)
NO_RUNTIME_TAKES = {
    "int8": set(),
    "uint8": {"FILL", "ZEROS_LIKE", "DYNAMIC_UPDATE_SLICE"},
    "int16": {
        "ARG_MAX",
        "ARG_MIN",
        "DEPTH_TO_SPACE",
        "SPACE_TO_DEPTH",
        "SCATTER_ND",
        "ONE_HOT",
        "ZEROS_LIKE",
    },
    "int32": {"RESIZE_NEAREST_NEIGHBOR"},
    "float32": set(),
}


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def answers(graph, inputs):
    """What each runtime that takes the graph gives."""
    model, found = tflite.write(graph), {}
    for name, runtime in (("tflm", tflm), ("litert", litert)):
        try:
            found[name] = as_tuple(runtime(model, *inputs))
        except RuntimeRefused as refusal:
            reason = refusal
    assert found, f"{graph.nodes[0].op}: {reason}"
    return found


def check(rng, dtype, count):
    drawn = [
        draw(rng, op, dtype) for op in OPERATORS if op not in NO_RUNTIME_TAKES[dtype] for _ in range(count)
    ]
    whole = side_by_side([graph for graph, _ in drawn])
    graphs = {name: whole.replace(arithmetic=name) for name in ("tflm", "litert")}
    everything = [x for _, inputs in drawn for x in inputs]
    results = jax.jit(lambda *inputs: {name: graph(*inputs) for name, graph in graphs.items()})(*everything)
    for graph, inputs in drawn:
        node = graph.nodes[0]
        for name, expected in answers(graph, inputs).items():
            for tensor, theirs in zip(graph.outputs, expected, strict=True):
                ours = results[name][whole.outputs.index(tensor)]
                assert ours.shape == (tensor.shape or (1,))
                np.testing.assert_array_equal(ours.ravel(), theirs.ravel(), f"{name} {node.op} {node.attrs}")


@pytest.mark.parametrize(("dtype", "count"), [("int8", 3), ("uint8", 1), ("int16", 1), ("float32", 1)])
def test_equals_the_runtimes(rng, dtype, count):
    check(rng, dtype, count)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", NO_RUNTIME_TAKES)
@pytest.mark.exhaustive
def test_equals_the_runtimes_on_many_cases(rng, dtype):
    check(rng, dtype, 5)


def test_uint8_concatenation_rescales_every_value(rng):
    formats = [
        ("uint8", float(s), int(z))
        for s, z in zip(rng.uniform(0.01, 0.2, 30), rng.integers(0, 256, 30), strict=True)
    ]
    # Simple ratios put many values on ties.
    formats += [("uint8", 0.05 * ratio, 7) for ratio in (0.1, 0.25, 0.5, 1, 1.5, 2.5)]
    parts = [Tensor("x", (1, 256), *format_) for format_ in formats]
    graph = single_operator("CONCATENATION", parts, ("uint8", 0.05, 100), axis=1)
    inputs = [np.arange(256, dtype=np.uint8)[None]] * len(parts)
    assert_equal(graph(*inputs), litert(graph, *inputs))


def test_strided_slice_with_an_ellipsis_a_new_axis_or_offsets(rng):
    x = Tensor("x", (1, 4, 5, 6), *INT8)
    whole = side_by_side(
        single_operator("STRIDED_SLICE", [x, *map(indices, bounds)], INT8, **attrs)
        for bounds, attrs in [
            (([0, 1], [0, 5], [1, 2]), {"ellipsis_mask": 1}),
            (([0, 0, 1], [1, 0, 3], [1, 1, 1]), {"new_axis_mask": 2}),
            (
                ([0, 0, 0, 2], [1, 0, 0, 3], [1, 1, 1, 1]),
                {"ellipsis_mask": 2, "new_axis_mask": 4, "shrink_axis_mask": 8},
            ),
            (([0, 1], [1, 3], [1, 1]), {}),
            (([0, 1, 2, 3], [1, 2, 2, 2], [1, 1, 1, 1]), {"offset": True}),
        ]
    ).replace(inputs=[x])
    inputs = random_inputs(rng, whole)
    assert_equal(whole(*inputs), litert(whole, *inputs))


def test_each_sample_has_its_own_computed_place(rng):
    x, corner = Tensor("x", (1, 9, 4), *INT8), Tensor("corner", (1, 3), *INDEX)
    begin, end = Tensor("begin", (3,), *INDEX), Tensor("end", (3,), *INDEX)
    box, strided = Tensor("box", (1, 4, 2), *INT8), Tensor("strided", (1, 3), *INT8)
    nodes = [
        Node("RESHAPE", (corner, indices([3])), (begin,)),
        Node("ADD", (begin, indices([1, 5, 1])), (end,)),
        Node("SLICE", (x, begin, indices([1, 4, 2])), (box,)),
        Node("STRIDED_SLICE", (x, begin, end, indices([1, 2, 1])), (strided,), {"shrink_axis_mask": 4}),
    ]
    graph = Graph([x, corner], [box, strided], nodes)
    inputs = random_values(rng, (6, 9, 4), np.int8), rng.integers(0, [1, 5, 3], (6, 3), np.int32)
    assert_equal(graph(*inputs), litert(graph, *inputs))


def test_shape_arithmetic_becomes_constants_and_open_shapes_are_inferred(rng):
    x = Tensor("x", (1, 3, 5, 2), *INT8)
    shape, size, doubled = (
        Tensor(name, (n,), *INDEX) for name, n in (("shape", 4), ("size", 2), ("doubled", 2))
    )
    # A converter writes 1 for the sizes that it does not know.
    resized = Tensor("resized", (1, 1, 1, 2), *INT8, shape_signature=(-1, -1, -1, 2))
    padded = Tensor("padded", (1, 2, 1, 2), *INT8, shape_signature=(-1, -1, -1, 2))
    nodes = [
        Node("SHAPE", (x,), (shape,)),
        Node("STRIDED_SLICE", (shape, indices([1]), indices([3]), indices([1])), (size,)),
        Node("MUL", (size, indices([2, 3])), (doubled,)),
        Node("RESIZE_NEAREST_NEIGHBOR", (x, doubled), (resized,)),
        Node("PAD", (resized, indices([[0, 0], [1, 0], [0, 0], [0, 0]])), (padded,)),
    ]
    model = tflite.write(Graph([x], [padded], nodes))
    graph = tflite.read(model)
    inputs = random_inputs(rng, graph)
    assert graph.outputs[0].shape == (1, 7, 15, 2)
    assert_equal(jax.jit(graph)(*inputs), litert(model, *inputs))
    assert [node.op for node in fold_shapes(graph).nodes] == ["RESIZE_NEAREST_NEIGHBOR", "PAD"]


def test_an_open_first_axis_is_inferred_too(rng):
    x = Tensor("x", (1, 3, 2), *INT8, shape_signature=(-1, 3, 2))
    rows = Tensor("rows", (1, 2), *INT8, shape_signature=(-1, 2))
    model = tflite.write(Graph([x], [rows], [Node("RESHAPE", (x, indices([-1, 2])), (rows,))]))
    values = random_values(rng, (2, 3, 2), np.int8)
    assert_equal(tflite.read(model)(values), litert(model, values))


def test_a_table_with_a_scale_for_each_row_gives_floats(rng):
    table = Tensor.constant("table", random_values(rng, (6, 4), np.int8), scale=rng.uniform(0.1, 1, 6))
    graph = single_operator("EMBEDDING_LOOKUP", [Tensor("ids", (3,), *INDEX), table], FLOAT)
    ids = np.array([5, 0, 2], np.int32)
    assert_equal(graph(ids), litert(graph, ids))


def test_an_index_out_of_range_is_refused_if_constant_and_clamped_if_computed():
    table = Tensor.constant("table", [10, 20, 30], np.int32)
    with pytest.raises(QjaxError, match="from 0 to 3, for a size of 3"):
        single_operator("GATHER", [Tensor("x", (3,), *INT8), indices([0, 3])], INT8)
    graph = single_operator("GATHER", [table, Tensor("i", (3,), *INDEX)], INDEX)
    assert graph(np.array([-1, 1, 7], np.int32)).tolist() == [10, 20, 30]


def test_an_int64_input_that_jax_would_wrap_is_refused():
    x, y = (Tensor(name, (2,), np.int64) for name in "xy")
    graph = Graph([x], [y], [Node("REVERSE_V2", (x, indices([0])), (y,))])
    assert graph(np.array([1, -2])).tolist() == [-2, 1]
    with pytest.raises(QjaxError, match="jax_enable_x64"):
        graph(np.array([1, 2**40]))


def test_the_runtimes_differ_on_nan_in_an_arg_max():
    graph = single_operator("ARG_MAX", [Tensor("x", (1, 3), *FLOAT), indices(1)], INDEX)
    x = np.array([[np.nan, -np.inf, -np.inf], [1, np.nan, 2], [np.nan] * 3], np.float32)
    assert graph(x).tolist() == tflm(graph, x).tolist() == [0, 2, 0]
    assert graph.replace(arithmetic="litert")(x).tolist() == litert(graph, x).tolist() == [1, 2, 0]


def test_the_runtimes_differ_on_the_padding_of_space_to_batch():
    operands = [Tensor("x", (1, 1, 1), *INT8), indices([2]), indices([[0, 1]])]
    graph, x = single_operator("SPACE_TO_BATCH_ND", operands, INT8), np.full((1, 1, 1), 9, np.int8)
    assert graph(x).ravel().tolist() == tflm(graph, x).ravel().tolist() == [9, 0]
    assert (
        graph.replace(arithmetic="litert")(x).ravel().tolist() == litert(graph, x).ravel().tolist() == [9, 3]
    )


def test_training_gives_the_same_integers_and_the_gradient_of_the_real_function(rng):
    """Scales and operands are traced, as they are under `net.apply`."""
    without_gradient = {
        "ARG_MAX",
        "ARG_MIN",
        "SHAPE",
        "RANK",
        "BROADCAST_ARGS",
        "RANGE",
        "CAST",
        "EMBEDDING_LOOKUP",
    }
    drawn = [draw(rng, op, "int8") for op in OPERATORS if op not in without_gradient]

    def one(graph, inputs, offset):
        (node,), given = graph.nodes, dict(zip(graph.inputs, inputs, strict=True))
        operator, values = lookup(node.op), [given.get(tensor, tensor.data) for tensor in node.inputs]
        points = [
            t.dequantize(jnp.asarray(v)) if t.scale else v for t, v in zip(node.inputs, values, strict=True)
        ]
        scale, zero_point = node.output.scale + offset, node.output.zero_point + offset
        specs = [Spec(t.shape, t.dtype, *((scale, zero_point) if t.scale else ())) for t in node.outputs]
        moving = [i for i, tensor in enumerate(node.inputs) if tensor.scale]

        def quantized(*reals):
            operands = [QArray(v) for v in values]
            for i, real in zip(moving, reals, strict=True):
                operands[i] = QArray(jnp.asarray(values[i]), scale, zero_point, real)
            results = bind(operator, operands, specs, node.attrs)
            return results[0].real, [result.values for result in results]

        def plain(*reals):
            call = Call(node.attrs, tuple(t.spec for t in node.inputs), tuple(t.spec for t in node.outputs))
            replaced = dict(zip(moving, reals, strict=True))
            return as_tuple_or_list(operator.real(call, *(replaced.get(i, v) for i, v in enumerate(values))))[
                0
            ]

        weights = rng.standard_normal(node.output.shape).astype(np.float32)
        _, pull_back, integers = jax.vjp(quantized, *(points[i] for i in moving), has_aux=True)
        return integers, pull_back(weights), jax.vjp(plain, *(points[i] for i in moving))[1](weights)

    def as_tuple_or_list(results):
        return results if isinstance(results, tuple | list) else [results]

    everything = jax.jit(
        lambda inputs, offset: [one(g, x, offset) for (g, _), x in zip(drawn, inputs, strict=True)]
    )
    for (graph, inputs), (integers, ours, theirs) in zip(
        drawn, everything([x for _, x in drawn], 0.0), strict=True
    ):
        for result, expected in zip(integers, next(iter(answers(graph, inputs).values())), strict=True):
            np.testing.assert_array_equal(result.ravel(), expected.ravel(), graph.nodes[0].op)
        assert_equal(ours, theirs)
        assert graph.nodes[0].op == "ZEROS_LIKE" or any(np.any(gradient) for gradient in ours)
