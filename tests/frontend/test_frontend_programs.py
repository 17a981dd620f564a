"""Random programs of reshapes, slices, reductions and products keep their meaning, whatever the layout."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.recognition import assert_same


def weights(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def any_axis(rng, x):
    return int(rng.integers(x.ndim))


def reshape(rng, x):
    sizes, left = [], x.size
    for _ in range(rng.integers(4)):
        sizes.append(int(rng.choice([d for d in range(1, left + 1) if left % d == 0])))
        left //= sizes[-1]
    return x.reshape(*sizes, left)


def section(rng, x):
    axis = any_axis(rng, x)
    start = int(rng.integers(max(x.shape[axis] // 2, 1)))
    return lax.slice_in_dim(x, start, None, int(rng.integers(1, 3)), axis)


def affine(rng, x):
    shape = [size if rng.random() < 0.4 else 1 for size in x.shape]
    return x * weights(rng, *shape) + weights(rng, *shape)


def dense(rng, x):
    axis = any_axis(rng, x)
    w = weights(rng, x.shape[axis], int(rng.integers(1, 5)))
    return jnp.tensordot(x, w, (axis, 0)) if rng.random() < 0.5 else jnp.tensordot(w, x, (0, axis))


def convolution(rng, x):
    if x.ndim < 2:
        return x
    sides = x.ndim - 1
    groups = int(rng.choice([d for d in (1, 2, x.shape[0]) if x.shape[0] % d == 0]))
    w = weights(rng, groups * int(rng.integers(1, 3)), x.shape[0] // groups, *rng.integers(1, 4, sides))
    stride, spacing, dilation = (rng.choice([1, 1, 2], sides).tolist() for _ in range(3))
    widths = rng.integers(0, 3, (sides, 2)).tolist()
    return lax.conv_general_dilated(x[None], w, stride, widths, spacing, dilation, None, groups)[0]


def pool(rng, x):
    window, stride = (rng.choice([1, 1, 2, 3], x.ndim).tolist() for _ in range(2))
    start, combine = [(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)][rng.integers(3)]
    return lax.reduce_window(x, start, combine, window, stride, str(rng.choice(["SAME", "VALID"])))


def reduction(rng, x):
    function = [jnp.mean, jnp.sum, jnp.max, jnp.min][rng.integers(4)]
    return x - function(x, tuple({any_axis(rng, x), any_axis(rng, x)}), keepdims=True)


def gather(rng, x):
    axis = any_axis(rng, x)
    return jnp.take(x, rng.integers(0, x.shape[axis], rng.integers(1, 13)), axis)


def resize(rng, x):
    shape = [size * int(rng.choice([1, 1, 2, 3])) for size in x.shape]
    return jax.image.resize(x, shape, str(rng.choice(["nearest", "linear"])))


def product(rng, x):
    return x @ jnp.tanh(x).swapaxes(-1, -2) if x.ndim > 1 else jnp.outer(x, x)


STEPS = [
    *(reshape, section, affine, dense, convolution, pool, reduction, gather, resize, product),
    *(reshape, affine),
    *[lambda rng, x: x.transpose(rng.permutation(x.ndim))] * 3,
    lambda rng, x: jnp.flip(x, any_axis(rng, x)),
    lambda rng, x: jnp.repeat(x, int(rng.integers(2, 4)), any_axis(rng, x)),
    lambda rng, x: jnp.concatenate([x, jnp.tanh(x)], any_axis(rng, x)),
    lambda rng, x: jnp.stack([x, -x], any_axis(rng, x)),
    lambda rng, x: lax.pad(x, 0.5, [(*rng.integers(-(n > 4), 3, 2), rng.integers(2)) for n in x.shape]),
    lambda rng, x: jax.nn.softmax(x, any_axis(rng, x)),
    lambda rng, x: jnp.clip(x, *[(0, None), (-1, 1), (-0.5, 2), (None, 0.3)][rng.integers(4)]),
    lambda rng, x: x * jax.nn.sigmoid(x.mean(any_axis(rng, x), keepdims=True)),
    lambda rng, x: jnp.where(weights(rng, *x.shape) > 0, x, jnp.flip(x)),
    lambda rng, x: x.at[..., : x.shape[-1] // 2].mul(2),
]


def program(seed):
    def sample(x):
        rng, kept = np.random.default_rng(seed), []
        for _ in range(7):
            y = STEPS[rng.integers(len(STEPS))](rng, x)
            x = y if 1 < math.prod(y.shape) < 2000 and 0 < y.ndim < 5 else x
            kept += [x] * (rng.random() < 0.15)
        return *kept, x

    return jax.vmap(sample)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 6)) for seed in range(60)]
)
def test_random_program(seed):
    assert_same(program(seed), [(4, 6, 2), (3, 1, 4), (6, 4), (12,)][seed % 4])
