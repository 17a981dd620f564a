"""What a computation becomes, whichever way it is spelled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from qjax.frontend import recognise
from support.models import Conv, Linear, as_if_trained, numpy_normal
from support.recognition import assert_close, assert_same, batch_of, operators

ROW, SEQUENCE, IMAGE = (4,), (5, 4), (6, 6, 4)
W = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
KEEP = np.random.default_rng(1).random((3, 4)) < [2, 0.6, 0.6, 0.6]
RNGS = nnx.Rngs(0)


def cases(*rows, quick=1):
    """Each row ends in any number of spellings, of which all but the first few are slow."""
    return [
        pytest.param(
            expected, function, id=f"{expected}-{index}", marks=[pytest.mark.slow] * (index >= quick)
        )
        for expected, *functions in rows
        for index, function in enumerate(functions)
    ]


def erf_gelu(x):
    return 0.5 * x * (1 + lax.erf(x / np.sqrt(2)))


@pytest.mark.parametrize(
    ("expected", "function"),
    cases(
        (
            "+RELU",
            lambda x: (x + abs(x)) / 2,
            jax.nn.relu,
            lambda x: jnp.where(x > 0, x, 0),
            lambda x: x * (x > 0),
        ),
        (
            "+RELU6",
            lambda x: jax.nn.relu(x) - jax.nn.relu(x - 6),
            jax.nn.relu6,
            lambda x: lax.clamp(0.0, x, 6.0),
        ),
        ("+RELU_N1_TO_1", jax.nn.hard_tanh),
        (
            "+RELU6 MUL",
            jax.nn.hard_sigmoid,
            lambda x: jnp.clip(0.2 * x + 0.5, 0, 1),
            lambda x: x.clip(0, 255),
        ),
        ("+RELU6 MUL ADD", lambda x: x.clip(-2, 0.5)),
        (
            " LOGISTIC",
            lambda x: 1 / (1 + jnp.exp(-x)),
            jax.nn.sigmoid,
            lambda x: jnp.exp(x) / (jnp.exp(x) + 1),
        ),
        (" TANH", lambda x: jnp.expm1(2 * x) / (jnp.exp(2 * x) + 1), jnp.tanh),
        (" HARD_SWISH", lambda x: x * jnp.clip(x / 6 + 0.5, 0, 1), jax.nn.hard_swish),
        (" LOGISTIC MUL", lambda x: x / (1 + jnp.exp(-x)), jax.nn.silu),
        (" GELU", erf_gelu, jax.nn.gelu, lambda x: jax.nn.gelu(x, approximate=False)),
        (" LEAKY_RELU", lambda x: jnp.maximum(x, 0.1 * x), jax.nn.leaky_relu),
        (" ELU", jax.nn.elu, jax.nn.celu),
        (
            " PRELU",
            lambda x: jnp.maximum(x, 0) + W[0] * jnp.minimum(x, 0),
            lambda x: jnp.where(x < 0, W[0] * x, x),
        ),
        (" SOFTMAX", lambda x: jnp.exp(x) / jnp.exp(x).sum(1)[:, None], jax.nn.softmax),
        (" SOFTMAX", lambda x: jnp.exp(x - jax.nn.logsumexp(x, 1, keepdims=True))),
        (" LOG_SOFTMAX", jax.nn.log_softmax, lambda x: x - jax.nn.logsumexp(x, 1, keepdims=True)),
        (" MEAN SUB MUL MEAN ADD RSQRT MUL", jax.nn.standardize),
        (" RELU ABS LOGISTIC LOG SUB", jax.nn.softplus),
    ),
)
def test_activation_after_a_dense_layer(expected, function):
    assert operators(assert_same(lambda x: function(x @ W + 1), ROW)) == "FULLY_CONNECTED" + expected


def resized(size, method):
    return lambda x: jax.image.resize(x, (len(x), *size, 4), method)


def padded(x, fill):
    return jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=fill)


@pytest.mark.parametrize(
    ("expected", "function"),
    cases(
        ("MUL ADD", lambda x: x / 2 - 0.25),
        ("DEPTHWISE_CONV_2D+RELU", lambda x: jax.nn.relu((x - W[0]) / W[1])),
        ("MAXIMUM MINIMUM", lambda x: x.clip(-2, 0.5)),
        ("MEAN", lambda x: x.sum((1, 2)) / 36, lambda x: jnp.mean(x, (1, 2))),
        (
            "RESIZE_NEAREST_NEIGHBOR",
            resized((12, 12), "nearest"),
            resized((9, 15), "nearest"),
            lambda x: x.repeat(2, 1).repeat(2, 2),
            lambda x: jnp.tile(x[:, :, None, :, None], (1, 1, 2, 1, 2, 1)).reshape(-1, 12, 12, 4),
        ),
        ("RESIZE_BILINEAR", resized((12, 12), "bilinear"), resized((9, 15), "bilinear")),
        ("PAD AVERAGE_POOL_2D", lambda x: nnx.avg_pool(x, (3, 3), padding="SAME")),
        ("AVERAGE_POOL_2D", lambda x: nnx.avg_pool(x, (3, 3), padding="SAME", count_include_pad=False)),
        (
            "MAX_POOL_2D",
            lambda x: nnx.max_pool(padded(x, -np.inf), (3, 3)),
            lambda x: nnx.max_pool(padded(x, -1e9), (3, 3)),
        ),
        ("PAD MAX_POOL_2D", lambda x: nnx.max_pool(padded(x, 0), (3, 3))),
        ("PADV2 MAX_POOL_2D", lambda x: nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))),
        (
            "TRANSPOSE",
            lambda x: x[..., np.array([0, 2, 1, 3])],
            lambda x: x.reshape(-1, 6, 6, 2, 2).swapaxes(3, 4).reshape(x.shape),
            lambda x: x.reshape(-1, 6, 6, 2, 2).swapaxes(2, 3).reshape(-1, 12, 12, 1),
        ),
        ("MAX_POOL_2D", lambda x: x.reshape(-1, 3, 2, 3, 2, 4).max((2, 4))),
        ("ARG_MAX", lambda x: x.argmax(-1)),
    ),
)
def test_function_of_an_image(expected, function):
    assert operators(assert_same(function, IMAGE)) == expected


@pytest.mark.parametrize(
    ("expected", "options"),
    cases(
        ("CONV_2D", {"padding": 1}, {"padding": ((0, 1), (0, 1)), "strides": 2}, {"feature_group_count": 2}),
        ("PAD CONV_2D", {"padding": 1, "strides": 2}, {"padding": ((2, 0), (0, 1))}),
        ("DEPTHWISE_CONV_2D", {"feature_group_count": 4, "kernel_dilation": 2}),
    ),
)
def test_padding_is_explicit_only_where_it_is_not_same(expected, options):
    assert operators(assert_same(as_if_trained(Conv(4, 8, (3, 3), rngs=RNGS, **options)), IMAGE)) == expected


@pytest.mark.parametrize(
    ("size", "padding"),
    [
        (3, ((1, 2), (1, 2))),
        *(pytest.param(*row, marks=pytest.mark.slow) for row in [(1, "SAME"), (2, "SAME"), (3, "SAME")]),
        *(pytest.param(*row, marks=pytest.mark.slow) for row in [(4, "SAME"), (1, "VALID"), (3, "VALID")]),
    ],
)
def test_transposed_convolution_is_one_node(size, padding):
    layer = nnx.ConvTranspose(
        4, 3, (size, size), (2, 2), padding=padding, kernel_init=numpy_normal, rngs=RNGS
    )
    model = as_if_trained(nnx.Sequential(layer, nnx.BatchNorm(3, rngs=RNGS), nnx.relu))
    assert operators(assert_same(model, IMAGE)) == "TRANSPOSE_CONV+RELU"


def test_causal_convolution_and_its_last_step():
    layer = Conv(4, 4, (3,), padding="CAUSAL", kernel_dilation=2, rngs=RNGS)
    assert operators(assert_same(nnx.Sequential(layer, lambda x: x[:, -1]), SEQUENCE)) == "PAD CONV_2D SLICE"


def test_batch_norm_folds_only_backwards():
    norms = [nnx.BatchNorm(4, rngs=RNGS) for _ in range(3)]
    pool = lambda x: nnx.max_pool(x, (2, 2))  # noqa: E731
    layers = Conv(4, 4, (3, 3), rngs=RNGS), norms[0], nnx.relu, norms[1], pool, norms[2]
    model = as_if_trained(nnx.Sequential(*layers))
    norms[0].scale[...] = jnp.array([0.01, 10, -1, 1])
    expected = "CONV_2D+RELU DEPTHWISE_CONV_2D MAX_POOL_2D DEPTHWISE_CONV_2D"
    assert operators(assert_same(model, IMAGE)) == expected


def test_nothing_folds_into_a_result_that_is_also_used_as_it_is():
    def model(x):
        y = x @ W
        return jax.nn.relu(y.reshape(-1, 2, 2)), y * 2, y

    assert operators(assert_same(model, ROW)) == "FULLY_CONNECTED RELU MUL"


def test_layer_norm_subtracts_the_mean_before_squaring():
    model = as_if_trained(nnx.Sequential(Linear(4, 4, rngs=RNGS), nnx.LayerNorm(4, rngs=RNGS)))
    expected = "FULLY_CONNECTED MEAN SUB MUL MEAN ADD RSQRT MUL DEPTHWISE_CONV_2D"
    assert operators(assert_same(model, SEQUENCE)) == expected


@pytest.mark.parametrize(
    "masked",
    [
        lambda x, keep: jax.nn.softmax(jnp.where(keep, x, -1e9)),
        lambda x, keep: jax.nn.softmax(x + (1 - keep.astype(float)) * -1e4),
        lambda x, keep: jax.nn.softmax(x - 1e9 * ~keep),
        lambda x, keep: jax.nn.softmax(x + jnp.where(keep, 0, -np.inf)),
        lambda x, keep: jax.nn.softmax(x + np.array([0, 0.5, -1e30, 0], np.float32)),
        lambda x, keep: jax.nn.softmax(x, where=keep),
    ],
)
def test_a_mask_selects_minus_infinity(masked):
    graph = assert_same(masked, ROW, KEEP).graph
    softmax = next(node for node in graph.nodes if node.op == "SOFTMAX")
    selection = graph.producers[softmax.inputs[0]]
    assert selection.op == "SELECT_V2"
    assert any(tensor.data == -np.inf for tensor in selection.inputs[1:])
    constants = [tensor.data for tensor in graph.tensors if tensor.data is not None]
    assert all(np.abs(data[np.isfinite(data)]).max(initial=0) < 10 for data in constants)


def test_masked_log_probabilities_pass_the_check():
    model = lambda x, keep: jax.nn.log_softmax(jnp.where(keep, x, -1e9))  # noqa: E731
    x, keep = batch_of([ROW, KEEP])
    found = np.asarray(recognise(model, [x, keep]).graph(x, keep))
    assert_close(found[keep], np.asarray(model(x, keep))[keep])
    assert (found[~keep] < -1e9).all() and not keep.all()


def test_a_mask_of_floats_is_compared_with_a_half():
    model = lambda x, keep: jax.nn.softmax(x + (1 - keep) * -1e9)  # noqa: E731
    assert operators(assert_same(model, ROW, KEEP.astype(np.float32))).endswith("LESS SELECT_V2 SOFTMAX")


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        *(
            jax.nn.selu,
            jax.nn.mish,
            jax.nn.soft_sign,
            jax.nn.log_sigmoid,
            jax.nn.glu,
            jax.nn.squareplus,
            jnp.sign,
        ),
        lambda x: x.cumsum(1),
        lambda x: x[..., :2].prod(-1) + x[..., 0] ** 3 + (1 + abs(x[..., 1])) ** 1.5,
        lambda x: jnp.roll(x, 1, 1),
        lambda x: x.at[:, 1].set(0).at[:, :, ::2].add(1),
        lambda x: lax.dynamic_update_slice_in_dim(x, x[:, :2] * 2, 3, 1),
        lambda x: x[:, np.array([0, 3, 1]), np.array([1, 1, 2])],
        lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True),
        lambda x: (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 1e-6),
        lambda x: jnp.pad(x, ((0, 0), (2, 2), (1, 3), (0, 0)), "reflect"),
        lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True),
        lambda x: lax.fori_loop(0, 3, lambda i, y: jnp.tanh(y @ W) + i, x),
        lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] @ W), (0, x))[1],
        resized((12, 3), "cubic"),
        nnx.GroupNorm(4, 2, rngs=RNGS),
    ],
)
def test_general_forms_keep_their_meaning(function):
    assert_same(function, IMAGE)
