"""The interpreter gives XLA's results, and `fused` changes nothing that JAX can see."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from qjax.core.fused import fused
from qjax.native import library
from qjax.native.interpreter import calls, instructions

pytestmark = pytest.mark.usefixtures("kernels")

INTEGERS = (np.int8, np.uint8, np.int16, np.int32, np.int64)
FLOATS = (np.float32, np.float64)


def edges(dtype):
    if dtype is np.bool_:
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        return np.array([info.min, info.max, -70, -3, -1, 0, 1, 2, 7, 31, 32, 63, 64, 200]).astype(dtype)
    below_half = np.nextafter(dtype(0.5), dtype(0))
    sizes = [0, below_half, 0.5, 1, 1.5, 2.5, 127.6, 300, 2.0**23 + 1, 2.0**31, 2.0**52 + 1, 2.0**63, np.inf]
    sizes += [np.finfo(dtype).tiny, np.finfo(dtype).smallest_subnormal]
    return np.array([*sizes, *np.negative(sizes), np.nan], dtype)


def both(function, *arguments):
    """The function's results in the interpreter and in XLA, and the primitives that the interpreter left over."""
    kernels = library.load()
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        closed = jax.make_jaxpr(function)(*arguments)
        interpreted = jax.jit(lambda *x: calls.interpret(kernels, closed, x)).trace(*arguments)
        left = {equation.primitive.name for equation in interpreted.jaxpr.eqns} - {"ffi_call", "reshape"}
        ours = interpreted.lower().compile()(*arguments)
        return ours, jax.tree.leaves(jax.jit(function)(*arguments)), left


def assert_same(function, *arguments, in_xla=()):
    ours, theirs, left = both(function, *arguments)
    assert left == set(in_xla)
    for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        np.testing.assert_array_equal(a, b, err_msg=f"result {index}", strict=True)


@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS])
def test_arithmetic_on_every_pair_of_edges(dtype):
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min]
    binary += [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lambda x, y: jnp.where(x < y, y, x)]
    unary = [lax.neg, lax.sign, lax.square, lambda x: x**3, lambda x: x**0]
    unary += [] if dtype is np.uint8 else [lax.abs]
    if dtype in INTEGERS:
        binary += [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.shift_left]
        binary += [jnp.right_shift] if dtype is not np.uint8 else []
        binary += [lax.shift_right_logical] if np.dtype(dtype).itemsize >= 4 else []
        unary += [lax.bitwise_not]
    else:
        unary += [
            lax.floor,
            lax.ceil,
            lax.round,
            jnp.round,
            jnp.trunc,
            lax.sqrt,
            lax.is_finite,
            jnp.nan_to_num,
        ]
    unary += [lambda x, to=to: lax.convert_element_type(x, to) for to in (np.bool_, *INTEGERS, *FLOATS)]
    x, y = np.meshgrid(edges(dtype), edges(dtype))
    assert_same(lambda x, y: [*(f(x, y) for f in binary), *(f(x) for f in unary)], x, y)


def test_functions_are_within_the_last_bits_of_float64():
    functions = [lax.exp, lax.expm1, lax.log, lax.log1p, lax.tanh, lax.erf, lax.erfc, lax.sin, lax.cos]
    functions += [lax.logistic, lax.rsqrt, lambda x: x**x, lambda x: x**-2]
    ours, theirs, left = both(lambda x: [f(x) for f in functions], np.linspace(0.01, 3, 50))
    assert not left
    np.testing.assert_allclose(ours, theirs, rtol=1e-13)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 5, 7), np.int8), ((9, 35, 13), np.float32), ((4, 40, 33), np.int64)]
)
def test_movement_and_reductions(shape, dtype):
    def function(x, row):
        y = x * row + 1
        moved = [y.transpose(2, 0, 1), y.transpose(1, 0, 2) + 2, y[1:, ::2, 3:].reshape(-1), y[::-1, :, ::-1]]
        moved += [
            jnp.concatenate([y, x[:, :2], y * 2], 1),
            *jnp.split(y, [1, 1 + 2], 2),
            jnp.stack([x, y], 2),
        ]
        moved += [
            lax.pad(y, row[0], [(1, -1, 0), (-2, 3, 2), (0, 0, 1)]),
            y.reshape(-1, shape[2]).T[:, 1:] - 1,
        ]
        moved += [*jnp.unstack(y), lax.broadcasted_iota(dtype, shape, 1) + y, y, y, x]
        over = [0, 1, 2, (0, 2), None]
        reduced = [reduce(y, axis) for reduce in (jnp.sum, jnp.max, jnp.min) for axis in over]
        return *moved, *reduced, y - y.max(1, keepdims=True), jnp.any(y > 20, 1), jnp.all(y > -20, 2)

    rng = np.random.default_rng(0)
    assert_same(
        function, rng.integers(-5, 6, shape).astype(dtype), rng.integers(-5, 6, shape[2]).astype(dtype)
    )


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_indices_outside_the_array(mode):
    def function(x, i):
        found = [x.at[i].get(mode=mode), x.at[:, i].get(mode=mode), x.at[i, i[::-1]].get(mode=mode)]
        found += [getattr(x.at[i], how)(x[:6] - 3, mode=mode) for how in ("add", "max", "min")]
        found += [x.at[:, i[start]].set(7.0, mode=mode) for start in range(3)]
        found += [lax.dynamic_slice(x, (i[start], i[2]), (2, 3)) for start in range(3)]
        return *found, lax.dynamic_update_slice(x, -x[:2, :3], (i[1], i[0]))

    assert_same(
        function, np.arange(7 * 300, dtype=np.float32).reshape(7, 300), np.int32([2, 900, -2, 2, -900, 6])
    )


@pytest.mark.parametrize("reverse", [False, True])
def test_loops(reverse):
    def function(xs, step):
        offset = step * 3

        def turn(carry, x):
            a, b = carry
            doubled = lax.while_loop(lambda v: v.max() < 50, lambda v: v * 2 + offset, jnp.abs(x) + 1)
            return (b[::-1], a + doubled), a - x

        never = lax.while_loop(lambda v: v < 0, lambda v: v - 1, step)
        return lax.scan(turn, (xs[0], xs[1] + offset), xs, reverse=reverse), never

    assert_same(function, np.random.default_rng(0).integers(-9, 9, (5, 1500), np.int32), np.int32(1))


def test_what_has_no_instruction_runs_in_xla_between_two_calls():
    def function(x):
        y = x * 2
        product = lax.dot(y.T[1:], y)
        looped = lax.fori_loop(0, 2, lambda _, v: lax.cumsum(v), y[0])
        return product + y[1:], looped + 1, x.astype(np.float16)

    x = np.arange(9, dtype=np.float32).reshape(3, 3)
    assert_same(function, x, in_xla={"dot_general", "scan", "convert_element_type"})


def test_instructions_are_numbered_as_in_the_kernels():
    source = (library.SOURCES / "interpreter.h").read_text()
    names = re.findall(r"k(\w+)", re.search(r"enum Op[^{]*{([^}]*)}", source)[1])
    assert [name.upper() for name in names] == [op.name.replace("_", "") for op in instructions.Op]


def model(wrap, w, b, x):
    def prepare():
        scale = lax.stop_gradient(jnp.abs(w).max())
        return {
            "w": jnp.tanh(w / scale) * b[None],
            "still": scale,
            "count": (w > 0).sum(),
            "fixed": np.float32(2),
        }

    found = wrap(prepare)
    assert isinstance(found["fixed"], np.float32)
    return jnp.sum((x @ found["w"]) ** 2) * found["still"] * found["fixed"] + found["count"].astype(
        np.float32
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.value_and_grad(f, (0, 1, 2)),
        lambda f: jax.grad(jax.checkpoint(f), 1),
        lambda f: jax.jacfwd(f, 1),
        lambda f: jax.hessian(f, 1),
        lambda f: jax.grad(lambda w, b, x: jax.grad(f)(w, b, x).sum(), 1),
        lambda f: lambda w, b, x: jax.vmap(jax.grad(f), (0, None, None))(jnp.stack([w, -w]), b, x),
        lambda f: (
            lambda w, b, x: jax.grad(lambda ws: lax.map(lambda w: f(w, b, x), ws).sum())(jnp.stack([w, -w]))
        ),
    ],
    ids=["reverse", "checkpoint", "forward", "hessian", "twice", "vmap", "scan"],
)
def test_fused_under_transformations(transform):
    rng = np.random.default_rng(0)
    arguments = [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in ((4, 3), (3,), (2, 4))]
    ours, theirs = (
        jax.jit(transform(lambda *x, wrap=wrap: model(wrap, *x)))(*arguments)
        for wrap in (fused, lambda f: f())
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5), ours, theirs)
