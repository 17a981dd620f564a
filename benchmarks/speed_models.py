"""MLPerf Tiny's keyword-spotting and image models, and two of other families, as ordinary Flax modules."""

import jax
from flax import nnx


class ConvBlock(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, size: tuple[int, int], rngs: nnx.Rngs, **options: int
    ) -> None:
        self.conv = nnx.Conv(inputs, outputs, size, use_bias=False, rngs=rngs, **options)  # type: ignore[arg-type]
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
        self.head = nnx.Linear(64, self.classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = nnx.relu(layer(x))
        return self.head(x.mean(axis=(1, 2)))


class Residual(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.first = ConvBlock(inputs, outputs, (3, 3), rngs, strides=stride)
        self.second = ConvBlock(outputs, outputs, (3, 3), rngs)
        self.shortcut = nnx.Conv(inputs, outputs, (1, 1), stride, rngs=rngs) if stride > 1 else None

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
        self.head = nnx.Linear(64, self.classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=(1, 2)))


class PooledCNN(nnx.Module):
    input_shape, classes = (32, 32, 3), 10

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([ConvBlock(*widths, (3, 3), rngs) for widths in ((3, 32), (32, 64), (64, 64))])
        self.head = nnx.Linear(4 * 4 * 64, self.classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = nnx.max_pool(nnx.relu(layer(x)), (2, 2), (2, 2))
        return self.head(x.reshape(len(x), -1))


class Bottleneck(nnx.Module):
    """MobileNetV3's block, with hard-swish and squeeze-and-excite."""

    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        wide = 4 * inputs
        self.expand = ConvBlock(inputs, wide, (1, 1), rngs)
        self.filter = ConvBlock(wide, wide, (3, 3), rngs, feature_group_count=wide, strides=stride)
        self.squeeze, self.excite = nnx.Linear(wide, inputs, rngs=rngs), nnx.Linear(inputs, wide, rngs=rngs)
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
        self.head = nnx.Linear(32, self.classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu6(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=(1, 2)))
