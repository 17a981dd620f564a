"""Ways of writing a model: what trains, what things are called, and what comes back."""

import dataclasses
import functools
import inspect

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from qjax.frontend import recognise
from support.models import Conv, Linear, as_if_trained, numpy_normal
from support.recognition import assert_close, assert_same, batch_of, operators

RNG = np.random.default_rng(0)
IMAGE = (6, 6, 3)


def weights(*shape):
    return (RNG.normal(size=shape) / 2).astype(np.float32)


class Classifier(nnx.Module):
    def __init__(self, **types):
        rngs = nnx.Rngs(0)
        self.stem = nnx.Dict(
            conv=Conv(3, 4, (3, 3), rngs=rngs, **types),
            norm=nnx.BatchNorm(4, momentum=0.9, rngs=rngs, **types),
        )
        self.drop = nnx.Dropout(0.25, broadcast_dims=(1, 2), rngs=rngs)
        self.head = Linear(4, 2, rngs=rngs, **types)

    def __call__(self, x):
        x = nnx.relu(self.stem["norm"](self.stem["conv"](x)))
        return self.head(self.drop(x).mean((1, 2)))


@pytest.fixture(scope="module")
def classifier():
    model = as_if_trained(Classifier())
    model.train()
    return model, recognise(model, [jax.ShapeDtypeStruct((8, *IMAGE), jnp.float32)])


def with_constants(graph, constants):
    changed = {
        t: dataclasses.replace(t, data=np.asarray(constants[t.name]))
        for t in graph.tensors
        if t.name in constants
    }
    return graph.with_tensors(changed)


def test_a_module_in_training_mode_is_read_for_inference_and_left_alone(classifier):
    model, recognised = classifier
    assert not model.drop.deterministic and not model.stem["norm"].use_running_average
    assert model.drop.rngs.count[...] == 0
    copy = nnx.clone(model)
    copy.eval()
    (x,) = batch_of([IMAGE])
    assert_close(recognised.graph(x), copy(x))


def test_parameters_and_statistics_are_under_the_users_paths(classifier):
    _, recognised = classifier
    assert jax.tree.map(jnp.shape, recognised.params) == {
        "stem": {"conv": {"kernel": (3, 3, 3, 4), "bias": (4,)}, "norm": {"scale": (4,), "bias": (4,)}},
        "head": {"kernel": (4, 2), "bias": (2,)},
    }
    assert jax.tree.map(jnp.shape, recognised.stats) == {"stem": {"norm": {"mean": (4,), "var": (4,)}}}


def test_names_and_source_lines(classifier):
    graph = classifier[1].graph
    assert [node.name for node in graph.nodes] == ["stem/conv", "stem/conv/mean", "stem/conv/reshape", "head"]
    assert len({tensor.name for tensor in graph.tensors}) == len(graph.tensors)
    line = inspect.getsourcelines(Classifier.__call__)[1]
    assert graph.nodes[0].source.endswith(f"test_frontend_models.py:{line + 1}")
    assert graph.nodes[-1].source.endswith(f"test_frontend_models.py:{line + 2}")


def test_a_model_without_lines_of_its_own_points_at_the_call():
    line = inspect.currentframe().f_lineno + 1
    recognised = recognise(nnx.Sequential(Linear(3, 2, rngs=nnx.Rngs(0)), nnx.gelu), batch_of([(3,)]))
    assert all(node.source.endswith(f"test_frontend_models.py:{line}") for node in recognised.graph.nodes)


def test_constants_follow_the_parameters(classifier):
    _, recognised = classifier
    params, stats = jax.tree.map(lambda x: x * 1.5 + 0.1, (recognised.params, recognised.stats))
    constants = jax.jit(recognised.constants)(params, stats)
    model = recognised.to_model(params, stats)
    model.eval()
    (x,) = batch_of([IMAGE])
    assert_close(with_constants(recognised.graph, constants)(x), model(x))
    total = lambda params: sum((x**2).sum() for x in recognised.constants(params, stats).values())  # noqa: E731
    assert all(np.all(gradient != 0) for gradient in jax.tree.leaves(jax.jit(jax.grad(total))(params)))


def test_constants_have_the_same_bits_however_they_are_run():
    params = {"w": weights(3, 4096), "scale": weights(4096), "mean": weights(4096), "var": abs(weights(4096))}
    model = lambda p, x: (x @ p["w"] - p["mean"]) * p["scale"] / jnp.sqrt(p["var"] + 1e-5)  # noqa: E731
    recognised = recognise(model, batch_of([(3,)]), params)
    assert set(recognised.stats) == {"mean", "var"}
    arguments = recognised.params, recognised.stats
    closed = jax.jit(functools.partial(recognised.constants, *arguments))
    stored = {tensor.name: tensor.data for tensor in recognised.graph.tensors}
    for constants in (recognised.constants(*arguments), jax.jit(recognised.constants)(*arguments), closed()):
        assert set(constants) == {"w/weights", "w/bias"}
        for name, values in constants.items():
            np.testing.assert_array_equal(values, stored[name])


def test_bfloat16_trains_in_float32_and_comes_back():
    model = nnx.Sequential(as_if_trained(Classifier(dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)), nnx.gelu)
    recognised = assert_same(model, IMAGE, tolerance=0.03)
    assert operators(recognised) == "CONV_2D+RELU MEAN FULLY_CONNECTED GELU"
    assert {x.dtype.name for x in jax.tree.leaves(recognised.params)} == {"float32"}
    assert (
        recognised.to_model(recognised.params, recognised.stats).layers[0].head.kernel.dtype == jnp.bfloat16
    )


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(4, (3, 3), use_bias=False, name="conv")(x)
        return linen.relu(linen.BatchNorm(use_running_average=True, name="norm")(x))


def test_linen_trains_all_but_batch_stats():
    variables = {
        "params": {
            "conv": {"kernel": weights(3, 3, 3, 4)},
            "norm": {"scale": weights(4), "bias": weights(4)},
        },
        "batch_stats": {"norm": {"mean": weights(4), "var": abs(weights(4))}},
    }
    recognised = assert_same(LinenModel().apply, IMAGE, params=variables)
    assert (list(recognised.params), list(recognised.stats)) == (["params"], ["batch_stats"])
    assert [node.name for node in recognised.graph.nodes] == ["conv"]
    jax.tree.map(
        np.testing.assert_array_equal, recognised.to_model(recognised.params, recognised.stats), variables
    )


def equinox_layers(*middle):
    key = jax.random.key(0)
    first = [eqx.nn.Conv2d(3, 4, 3, padding=1, key=key), *middle, eqx.nn.Lambda(jax.nn.relu)]
    last = [eqx.nn.AvgPool2d(2, 2), eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(36, 2, key=key)]
    return eqx.nn.Sequential(first + last)


CHANNELS_FIRST = "TRANSPOSE CONV_2D+RELU AVERAGE_POOL_2D FULLY_CONNECTED"


def test_an_equinox_module_is_mapped_over_the_batch_and_transposed_once():
    model, (x,) = equinox_layers(), batch_of([(3, 6, 6)])
    recognised = recognise(model, [x])
    assert operators(recognised) == CHANNELS_FIRST
    assert_close(recognised.graph(x), jax.jit(jax.vmap(model))(x))
    assert len(jax.tree.leaves(recognised.params)) == 4
    assert eqx.tree_equal(recognised.to_model(recognised.params, recognised.stats), model)


def test_equinox_state_does_not_train():
    model, state = eqx.nn.make_with_state(equinox_layers)(eqx.nn.BatchNorm(4, "batch", mode="batch"))
    run = lambda both, x: jax.vmap(both[0], (0, None), (0, None), axis_name="batch")(x, both[1])  # noqa: E731
    _, state = eqx.filter_jit(run)((model, state), *batch_of([(3, 6, 6)]))
    recognised = assert_same(
        lambda both, x: run(both, x)[0], (3, 6, 6), params=(eqx.nn.inference_mode(model), state)
    )
    assert operators(recognised) == CHANNELS_FIRST
    assert len(jax.tree.leaves(recognised.params)) == 6


def test_pytrees_of_inputs_and_outputs_keep_a_leading_one():
    w = weights(3, 1)

    def model(inputs, unused):
        score = (inputs["left"] + inputs["right"]) @ w
        return {"score": score.squeeze(), "again": (score, score), "same": inputs["left"]}

    left, right, unused = batch_of([(3,)] * 3)
    recognised = assert_same(model, {"left": left, "right": right}, unused)
    assert [tensor.name for tensor in recognised.graph.inputs] == ["left", "right", "input_1"]
    assert [tensor.shape for tensor in recognised.graph.outputs] == [(1, 1), (1, 1), (1, 3), (1,)]
    assert len({*recognised.graph.inputs, *recognised.graph.outputs}) == 7
    assert recognised.out_tree == jax.tree.structure({"score": 0, "again": (0, 0), "same": 0})


@pytest.mark.parametrize("model", [lambda x: jnp.tanh(x.reshape(1, 6)), lambda x: jnp.tanh(x[0])[None]])
def test_a_model_that_takes_one_sample_only(model):
    (x,) = batch_of([(6,)])
    assert_close(recognise(model, [x]).graph(x), np.tanh(x))


def test_transformations_inside_the_model_are_seen_through():
    @jax.custom_vjp
    def rounded(w):
        return jnp.round(w)

    rounded.defvjp(lambda w: (rounded(w), None), lambda _, gradient: (gradient,))
    double = jax.custom_jvp(lambda x: 2 * x)
    double.defjvps(lambda tangent, *_: 2 * tangent)

    def model(w, x):
        return jax.checkpoint(jax.jit(lambda x: jax.nn.relu(double(x @ rounded(w)))))(x)

    recognised = assert_same(model, (3,), params=4 * weights(3, 2))
    assert operators(recognised) == "FULLY_CONNECTED+RELU"
    gradient = jax.grad(lambda w: recognised.constants(w, {})["params/weights"].sum())(recognised.params)
    np.testing.assert_array_equal(gradient, np.full((3, 2), 2))


def test_an_unrolled_scan_stores_its_weights_once():
    cell = nnx.GRUCell(4, 3, kernel_init=numpy_normal, recurrent_kernel_init=numpy_normal, rngs=nnx.Rngs(0))
    model = as_if_trained(nnx.Sequential(nnx.RNN(cell), lambda steps: steps[:, -1]))
    recognised = recognise(model, x := batch_of([(4, 4)]))
    assert_close(recognised.graph(*x), nnx.jit(lambda model, x: model(x))(model, *x))
    dense = [node for node in recognised.graph.nodes if node.op == "FULLY_CONNECTED"]
    assert (len(dense), len({node.inputs[1] for node in dense})) == (7, 2)
    assert "CONCATENATION" not in operators(recognised)


class Attention(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(11, 8, embedding_init=numpy_normal, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(
            2, 8, decode=False, dropout_rate=0.1, kernel_init=numpy_normal, rngs=rngs
        )

    def __call__(self, tokens):
        mask = nnx.combine_masks(
            nnx.make_attention_mask(tokens > 0, tokens > 0), nnx.make_causal_mask(tokens)
        )
        return self.embed.attend(self.attend(self.embed(tokens), mask=mask))


def test_attention_with_padding_and_a_tied_embedding():
    recognised = assert_same(as_if_trained(Attention()), np.array([[3, 10, 1, 0], [5, 0, 0, 0]], np.int32))
    listed = operators(recognised)
    assert "BATCH_MATMUL SELECT_V2 SOFTMAX" in listed.replace("GREATER ", "").replace("LOGICAL_AND ", "")
    assert listed.count("GATHER") == 1 and " MUL" not in listed
    assert {"attend/query", "attend/out"} < {node.name for node in recognised.graph.nodes}
    replay = recognised.training.replay
    (dropped,) = (replay.views[term].tensor for term in replay.noise)
    assert dropped.name.endswith("/softmax")


def test_an_image_of_bytes_stays_bytes():
    w = weights(3, 2)
    recognised = assert_same(
        lambda x: x.reshape(len(x), -1, 3) / 255 @ w, RNG.integers(0, 256, (2, *IMAGE), np.uint8)
    )
    assert (recognised.graph.inputs[0].dtype, operators(recognised)) == (np.uint8, "CAST MUL FULLY_CONNECTED")


def test_a_row_of_the_data_at_a_computed_index():
    model = lambda x, lengths: jnp.take_along_axis(x, lengths[:, None, None], 1)  # noqa: E731
    assert operators(assert_same(model, (5, 4), np.array([4, 0, 2], np.int16))) == "GATHER"


def test_an_index_that_a_subtraction_makes_negative_counts_from_the_end():
    model = lambda x, lengths: jnp.take_along_axis(x, lengths[:, None, None] - 1, 1)  # noqa: E731
    assert_same(model, (5, 4), np.array([5, 0, 2], np.int32))


def test_positions_counted_from_a_mask():
    table = weights(7, 2)
    model = lambda tokens: jnp.take(table, jnp.cumsum(tokens > 0, 1) % 3, 0)  # noqa: E731
    assert_same(model, np.array([[3, 0, 1, 2, 2], [0, 0, 1, 1, 0]], np.int32))


def test_64_bit_mode():
    w = RNG.normal(size=(3, 2))
    with jax.enable_x64(True):
        graph = recognise(lambda x: jnp.tanh(x @ w), [np.ones((1, 3))]).graph
    assert {tensor.dtype.name for tensor in graph.tensors} == {"float32"}


@pytest.mark.slow
def test_depth_costs_neither_recursion_nor_longer_names():
    model = lambda x: jax.lax.fori_loop(0, 1100, lambda _, y: jnp.tanh(y), x)  # noqa: E731
    graph = recognise(model, batch_of([(2,)])).graph
    assert len(graph.nodes) == 1100 and graph.nodes[-1].name == "input/tanh_1099"
