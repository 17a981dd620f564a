"""Small models of the families that users bring, written as users write them.

`ARCHITECTURES[name]()` gives a `Case`; `case.trace(**options)` gives its net, `case.batch(rng)` its inputs,
and `calibrated(name)` both a net and its parameters, once per process.
"""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import qjax


@dataclasses.dataclass
class Case:
    model: Any
    shapes: list
    """Of one sample of each input. An `int` is a sequence of that many tokens."""
    params: Any = None
    target: str = "ethos-u55-128"
    on_npu: bool = True

    def batch(self, rng, size=8):
        return tuple(
            rng.integers(0, 20, (size, shape), np.int32)
            if isinstance(shape, int)
            else rng.uniform(-1, 1, (size, *shape)).astype(np.float32)
            for shape in self.shapes
        )

    def __call__(self, *inputs):
        return self.model(*inputs) if self.params is None else self.model(self.params, *inputs)

    def trace(self, **options):
        example = self.batch(np.random.default_rng(0), 1)
        return qjax.trace(self.model, *example, params=self.params, **{"target": self.target, **options})


def as_if_trained(model, seed=0):
    """An NNX module in evaluation mode, with its biases and statistics away from their first values."""
    rng = np.random.default_rng(seed)
    state = nnx.state(model, (nnx.Param, nnx.BatchStat))
    moved = jax.tree.map(
        lambda x: x + rng.uniform(-0.2, 0.2, x.shape).astype(x.dtype) if x.ndim == 1 else x, state
    )
    nnx.update(model, moved)
    model.eval()
    return model


def numpy_normal(key, shape, dtype=jnp.float32):
    """An initializer that compiles nothing, unlike JAX's random numbers."""
    rng = np.random.default_rng([*np.asarray(jax.random.key_data(key)).tolist(), *shape])
    return jnp.asarray(rng.normal(0, np.sqrt(1.5 / np.prod(shape[:-1])), shape).astype(dtype))


Conv = functools.partial(nnx.Conv, kernel_init=numpy_normal)
Linear = functools.partial(nnx.Linear, kernel_init=numpy_normal)


class ConvBlock(nnx.Module):
    def __init__(self, inputs, outputs, rngs, size=3, stride=1, groups=1, activation=nnx.relu):
        self.conv = Conv(
            inputs, outputs, (size, size), stride, feature_group_count=groups, use_bias=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(outputs, rngs=rngs)
        self.activation = activation

    def __call__(self, x):
        x = self.norm(self.conv(x))
        return self.activation(x) if self.activation else x


class DsCnn(nnx.Module):
    def __init__(self, rngs, width=8):
        self.stem = ConvBlock(1, width, rngs, stride=2)
        self.depthwise = ConvBlock(width, width, rngs, groups=width, activation=nnx.relu6)
        self.pointwise = ConvBlock(width, width, rngs, size=1)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = Linear(width, 5, rngs=rngs)

    def __call__(self, x):
        x = self.pointwise(self.depthwise(self.stem(x)))
        return self.head(self.dropout(x.mean(axis=(1, 2))))


class ResNet(nnx.Module):
    def __init__(self, rngs):
        self.stem = ConvBlock(3, 8, rngs)
        self.first = ConvBlock(8, 12, rngs, stride=2)
        self.second = ConvBlock(12, 12, rngs, activation=None)
        self.shortcut = ConvBlock(8, 12, rngs, size=1, stride=2, activation=None)
        self.head = Linear(48, 6, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(self.stem(x), (3, 3), (2, 2), padding="SAME")
        x = nnx.relu(self.second(self.first(x)) + self.shortcut(x))
        x = nnx.avg_pool(x, (2, 2), (2, 2))
        return nnx.softmax(self.head(x.reshape(len(x), -1)))


class MobileNetV3(nnx.Module):
    def __init__(self, rngs):
        self.stem = ConvBlock(3, 8, rngs, stride=2, activation=jax.nn.hard_swish)
        self.expand = ConvBlock(8, 16, rngs, size=1, activation=nnx.relu6)
        self.depthwise = ConvBlock(16, 16, rngs, size=5, groups=16, activation=nnx.silu)
        self.squeeze = Linear(16, 8, rngs=rngs)
        self.excite = Linear(8, 16, rngs=rngs)
        self.project = ConvBlock(16, 8, rngs, size=1, activation=None)
        self.head = Linear(8, 4, rngs=rngs)

    def __call__(self, x):
        x = self.stem(x)
        y = self.depthwise(self.expand(x))
        gate = jax.nn.hard_sigmoid(self.excite(nnx.relu(self.squeeze(y.mean(axis=(1, 2))))))
        x = x + self.project(y * gate[:, None, None, :])
        return self.head(x.mean(axis=(1, 2)))


class UNet(nnx.Module):
    def __init__(self, rngs):
        self.first = Conv(2, 4, (3, 3), rngs=rngs)
        self.second = Conv(4, 8, (3, 3), 2, padding=((1, 1), (1, 0)), rngs=rngs)
        self.prelu = nnx.PReLU(0.2)
        self.up = nnx.ConvTranspose(8, 4, (3, 3), (2, 2), kernel_init=numpy_normal, rngs=rngs)
        self.last = Conv(24, 3, (1, 1), rngs=rngs)

    def __call__(self, x):
        skip = nnx.leaky_relu(self.first(x / 2 - 0.25), 0.1)
        low = self.prelu(self.second(skip))
        shape = (*skip.shape[:3], low.shape[3])
        resized = [jax.image.resize(low, shape, method) for method in ("nearest", "bilinear")]
        return self.last(jnp.concatenate([skip, self.up(low), *resized], axis=-1))


class TemporalConv(nnx.Module):
    def __init__(self, rngs):
        self.stem = Conv(3, 8, (3,), padding="CAUSAL", rngs=rngs)
        self.gated = Conv(8, 16, (2,), kernel_dilation=2, padding="CAUSAL", rngs=rngs)
        self.head = Linear(8, 4, rngs=rngs)

    def __call__(self, x):
        x = self.stem(x)
        value, gate = jnp.split(self.gated(x), 2, axis=-1)
        x = x + jnp.tanh(value) * nnx.sigmoid(gate)
        return self.head(x[:, -1])


class Detector(nnx.Module):
    def __init__(self, rngs):
        self.colour = ConvBlock(3, 8, rngs, stride=2)
        self.depth = ConvBlock(1, 8, rngs, stride=2)
        self.boxes = Conv(8, 8, (3, 3), rngs=rngs)
        self.classes = Conv(8, 6, (1, 1), rngs=rngs)

    def __call__(self, colour, depth):
        x = jnp.maximum(self.colour(colour), self.depth(depth))
        x = nnx.avg_pool(x, (3, 3), padding="SAME")
        scores = nnx.softmax(self.classes(x).reshape(len(x), -1, 3), axis=-1)
        return {"boxes": self.boxes(x).reshape(len(x), -1, 4), "scores": scores}


def _cell(kind, rngs):
    return kind(4, 8, kernel_init=numpy_normal, recurrent_kernel_init=numpy_normal, rngs=rngs)


class Recurrent(nnx.Module):
    def __init__(self, rngs, kind):
        self.cell = _cell(kind, rngs)
        self.head = Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        zeros = jnp.zeros((len(x), 8))
        state = zeros if isinstance(self.cell, nnx.GRUCell) else (zeros, zeros)
        _, outputs = jax.lax.scan(lambda state, frame: self.cell(state, frame), state, x.swapaxes(0, 1))
        return self.head(outputs[-1])


class GruStep(nnx.Module):
    def __init__(self, rngs):
        self.cell = _cell(nnx.GRUCell, rngs)
        self.head = Linear(8, 3, rngs=rngs)

    def __call__(self, x, state):
        state, y = self.cell(state, x)
        return self.head(y), state


class LstmStep(nnx.Module):
    def __init__(self, rngs):
        self.cell = _cell(nnx.OptimizedLSTMCell, rngs)

    def __call__(self, x, memory, hidden):
        return self.cell((memory, hidden), x)[0]


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(20, 16, embedding_init=numpy_normal, rngs=rngs)
        self.positions = nnx.Param(numpy_normal(rngs.params(), (6, 16)) / 2)
        self.attention_norm = nnx.LayerNorm(16, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, kernel_init=numpy_normal, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(16, rngs=rngs)
        self.expand = Linear(16, 24, rngs=rngs)
        self.project = nnx.Param(numpy_normal(rngs.params(), (24, 16)))
        self.head = Linear(16, 5, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens) + self.positions[...]
        x = x + self.attention(self.attention_norm(x), mask=nnx.make_causal_mask(tokens))
        x = x + jnp.einsum("btf,fd->btd", nnx.gelu(self.expand(self.mlp_norm(x))), self.project[...])
        return self.head(x.mean(axis=1))


class ShuffleNet(nnx.Module):
    def __init__(self, rngs):
        self.stem = ConvBlock(3, 8, rngs, stride=2)
        self.first = ConvBlock(8, 12, rngs, size=1, groups=2)
        self.second = ConvBlock(12, 8, rngs, groups=2)
        self.head = Linear(8, 4, rngs=rngs)

    def __call__(self, x):
        x = self.first(self.stem(x))
        x = x.reshape(*x.shape[:3], 2, 6).swapaxes(3, 4).reshape(x.shape)
        return self.head(self.second(x).mean(axis=(1, 2)))


class LinenCnn(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(8, (3, 3), use_bias=False, param_dtype=jnp.bfloat16, name="stem")(x)
        x = linen.relu(linen.BatchNorm(use_running_average=True)(x))
        shared = linen.remat(linen.Conv)(8, (3, 3), name="shared")
        x = shared(linen.relu(shared(linen.max_pool(x, (2, 2), (2, 2)))))
        return linen.Dense(4, name="head")(x.mean(axis=(1, 2)))


def _linen():
    module = LinenCnn()
    return Case(module.apply, [(8, 8, 2)], jax.jit(module.init)(jax.random.key(0), jnp.zeros((1, 8, 8, 2))))


class EquinoxCnn(eqx.Module):
    first: eqx.nn.Conv2d
    second: eqx.nn.Conv2d
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.first = eqx.nn.Conv2d(3, 8, 3, padding=1, key=keys[0])
        self.second = eqx.nn.Conv2d(8, 8, 3, stride=2, padding=1, key=keys[1])
        self.head = eqx.nn.Linear(32, 4, key=keys[2])

    def __call__(self, x):
        x = eqx.nn.MaxPool2d(2, 2)(jax.nn.relu(self.first(x)))
        return self.head(jax.nn.relu(self.second(x)).ravel())


def _equinox():
    return Case(
        lambda model, x: jax.vmap(model)(x), [(3, 8, 8)], eqx.filter_jit(EquinoxCnn)(jax.random.key(0))
    )


def _nnx(module, *shapes, arguments=(), **options):
    return lambda: Case(as_if_trained(module(nnx.Rngs(0), *arguments)), list(shapes), **options)


ARCHITECTURES = {
    "ds_cnn": _nnx(DsCnn, (12, 10, 1)),
    "resnet": _nnx(ResNet, (16, 16, 3)),
    "mobilenet_v3": _nnx(MobileNetV3, (12, 12, 3)),
    "unet": _nnx(UNet, (8, 8, 2)),
    "temporal": _nnx(TemporalConv, (10, 3)),
    "detector": _nnx(Detector, (8, 8, 3), (8, 8, 1)),
    "gru": _nnx(Recurrent, (3, 4), arguments=[nnx.GRUCell]),
    "lstm": _nnx(Recurrent, (3, 4), arguments=[nnx.LSTMCell]),
    "gru_step": _nnx(GruStep, (4,), (8,)),
    "lstm_step": _nnx(LstmStep, (4,), (8,), (8,)),
    "transformer": _nnx(Transformer, 6, target="ethos-u85-256"),
    "shufflenet": _nnx(ShuffleNet, (8, 8, 3)),
    "linen": _linen,
    "equinox": _equinox,
}


@functools.cache
def calibrated(name, **options):
    """`(case, net, params)`, calibrated on the case's own kind of data."""
    from qjax import training

    case = ARCHITECTURES[name]()
    net = case.trace(**options)
    rng = np.random.default_rng(1)
    return case, net, training.calibrate(net, [case.batch(rng, 32) for _ in range(4)])
