"""The models whose training is timed, as ordinary Flax modules. DS-CNN and ResNet-8 are MLPerf Tiny's."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def numpy_normal(key: jax.Array, shape: tuple[int, ...], dtype: Any = np.float32) -> jax.Array:
    """Initial weights from NumPy, since JAX compiles its own generator again for every shape."""
    values = np.random.default_rng(np.asarray(jax.random.key_data(key))).standard_normal(shape)
    return jax.device_put((values / math.sqrt(math.prod(shape[:-1]))).astype(dtype))


Conv = functools.partial(nnx.Conv, kernel_init=numpy_normal)
Linear = functools.partial(nnx.Linear, kernel_init=numpy_normal)


class ConvBlock(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, size: tuple[int, int], rngs: nnx.Rngs, **options: int
    ) -> None:
        self.conv = Conv(inputs, outputs, size, use_bias=False, rngs=rngs, **options)  # type: ignore[arg-type]
        self.norm = nnx.BatchNorm(outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class DSCNN(nnx.Module):
    input_shape, classes = (49, 10, 1), 12

    def __init__(self, rngs: nnx.Rngs) -> None:
        layers = [ConvBlock(1, 64, (10, 4), rngs, strides=2)]
        for _ in range(4):
            layers += [
                ConvBlock(64, 64, (3, 3), rngs, feature_group_count=64),
                ConvBlock(64, 64, (1, 1), rngs),
            ]
        self.layers = nnx.List(layers)
        self.head = Linear(64, self.classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = nnx.relu(layer(x))
        return self.head(x.mean(axis=(1, 2)))


class Residual(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.first = ConvBlock(inputs, outputs, (3, 3), rngs, strides=stride)
        self.second = ConvBlock(outputs, outputs, (3, 3), rngs)
        self.shortcut = Conv(inputs, outputs, (1, 1), stride, rngs=rngs) if stride > 1 else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.second(nnx.relu(self.first(x)))
        return nnx.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class ResNet8(nnx.Module):
    input_shape, classes = (32, 32, 3), 10

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stem = ConvBlock(3, 16, (3, 3), rngs)
        self.blocks = nnx.List(
            [Residual(16, 16, 1, rngs), Residual(16, 32, 2, rngs), Residual(32, 64, 2, rngs)]
        )
        self.head = Linear(64, self.classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=(1, 2)))


class Bottleneck(nnx.Module):
    """MobileNetV3's block, with hard-swish and squeeze-and-excite."""

    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        wide = 4 * inputs
        self.expand = ConvBlock(inputs, wide, (1, 1), rngs)
        self.filter = ConvBlock(wide, wide, (3, 3), rngs, feature_group_count=wide, strides=stride)
        self.squeeze, self.excite = Linear(wide, inputs, rngs=rngs), Linear(inputs, wide, rngs=rngs)
        self.project = ConvBlock(wide, outputs, (1, 1), rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = nnx.hard_swish(self.filter(nnx.hard_swish(self.expand(x))))
        gate = nnx.hard_sigmoid(self.excite(nnx.relu(self.squeeze(y.mean(axis=(1, 2))))))
        y = self.project(y * gate[:, None, None])
        return x + y if x.shape == y.shape else y


class Bottlenecks(nnx.Module):
    input_shape, classes = (32, 32, 3), 10

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stem = ConvBlock(3, 16, (3, 3), rngs)
        self.blocks = nnx.List(
            [Bottleneck(*sizes, rngs) for sizes in ((16, 24, 2), (24, 24, 1), (24, 32, 2))]
        )
        self.head = Linear(32, self.classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu6(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=(1, 2)))


class Dense(nnx.Module):
    """`depth` dense layers of one width, and a small head."""

    classes = 10

    def __init__(self, rngs: nnx.Rngs, width: int = 128, depth: int = 8) -> None:
        self.input_shape = (width,)
        self.layers = nnx.List([Linear(width, width, rngs=rngs) for _ in range(depth)])
        self.head = Linear(width, self.classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = nnx.relu(layer(x))
        return self.head(x)


class GRU(nnx.Module):
    features, width, classes = 16, 64, 10

    def __init__(self, rngs: nnx.Rngs, steps: int) -> None:
        self.input_shape = (steps, self.features)
        self.cell = nnx.GRUCell(
            self.features, self.width, kernel_init=numpy_normal, recurrent_kernel_init=numpy_normal, rngs=rngs
        )
        self.head = Linear(self.width, self.classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        start = jnp.zeros((len(x), self.width))
        state, _ = jax.lax.scan(lambda state, frame: self.cell(state, frame), start, x.swapaxes(0, 1))
        return self.head(state)


class EncoderBlock(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            heads, width, decode=False, kernel_init=numpy_normal, rngs=rngs
        )
        self.mlp_norm = nnx.LayerNorm(width, rngs=rngs)
        self.expand, self.project = Linear(width, 4 * width, rngs=rngs), Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.attention_norm(x))
        return x + self.project(nnx.gelu(self.expand(self.mlp_norm(x))))


class VisionTransformer(nnx.Module):
    """It classifies the mean of the tokens."""

    def __init__(
        self, rngs: nnx.Rngs, side: int, patch: int, width: int, heads: int, depth: int, classes: int
    ) -> None:
        self.input_shape, self.classes = (side, side, 3), classes
        self.embed = Conv(3, width, (patch, patch), patch, padding="VALID", rngs=rngs)
        self.positions = nnx.Param(numpy_normal(rngs.params(), ((side // patch) ** 2, width)))
        self.blocks = nnx.List([EncoderBlock(width, heads, rngs) for _ in range(depth)])
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = Linear(width, classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.embed(x).reshape(len(x), *self.positions.shape) + self.positions[...]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x).mean(axis=1))


MODELS: dict[str, Callable[[nnx.Rngs], Any]] = {
    "DS-CNN": DSCNN,
    "ResNet-8": ResNet8,
    "Eight dense layers": Dense,
    "Squeeze-and-excite blocks": Bottlenecks,
    "Small transformer": lambda rngs: VisionTransformer(
        rngs, side=32, patch=8, width=64, heads=4, depth=2, classes=10
    ),
    "GRU, 12 steps": lambda rngs: GRU(rngs, steps=12),
    "GRU, 120 steps": lambda rngs: GRU(rngs, steps=120),
    "ViT-Tiny": lambda rngs: VisionTransformer(
        rngs, side=224, patch=16, width=192, heads=3, depth=12, classes=1000
    ),
    "One wide layer": lambda rngs: Dense(rngs, width=1536, depth=1),
}


def build(name: str) -> Any:
    """The model, with its BatchNorms frozen."""
    model = MODELS[name](nnx.Rngs(0))
    model.eval()
    return model


def data(model: Any, batch: int) -> tuple[np.ndarray, np.ndarray]:
    """Random inputs and labels."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((batch, *model.input_shape), np.float32)
    return x, rng.integers(0, model.classes, batch, np.int32)


def as_function(model: Any) -> tuple[Callable[[Any, jax.Array], jax.Array], Any]:
    """The float model in the form of `net.apply`, and its parameters."""
    structure, params, rest = nnx.split(model, nnx.Param, ...)
    return lambda params, x: nnx.merge(structure, params, rest, copy=True)(x), params
