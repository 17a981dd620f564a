"""The Ethos-U85's weight streams decode to the kernels that Vela was given."""

import dataclasses

import numpy as np
import pytest
from side_by_side import joined

from qjax import export
from qjax.emulator.stream import StreamError
from qjax.emulator.u85 import decoder, weights
from qjax.graph import Graph, Node, Tensor

# Outputs, height, width and inputs. They span several blocks, and end within one.
SHAPES = [(70, 1, 1, 260), (3, 3, 3, 3), (40, 3, 3, 20), (10, 9, 11, 5), (150, 1, 1, 130), (20, 2, 5, 64)]


def layer(rng, kernel, dtype, depthwise=False):
    """`kernel` has its zero point taken off. The result is one pixel, so that decoding it limits the NPU."""
    zero_point = 100 if dtype == np.uint8 else 0
    stride, dilation = [((1, 1), (1, 1)), ((2, 3), (1, 1)), ((1, 1), (2, 1))][rng.integers(3)]
    sides = [(size - 1) * step + 1 for size, step in zip(kernel.shape[1:3], dilation, strict=True)]
    side = 1 if stride == (1, 1) else 2
    sides = [size + (side - 1) * step for size, step in zip(sides, stride, strict=True)]
    stored = (kernel.swapaxes(0, 3) if depthwise else kernel) + zero_point
    x = Tensor("x", (1, *sides, stored.shape[3]), dtype, 2**-6)
    y = Tensor("y", (1, side, side, len(kernel)), dtype, 1.0)
    operands = [
        Tensor.constant("w", stored, np.uint8 if zero_point else np.int8, scale=2**-6, zero_point=zero_point),
        Tensor.constant(
            "b", np.zeros(len(kernel)), np.int64 if dtype == np.int16 else np.int32, scale=2**-12
        ),
    ]
    attrs = {"stride": stride, "dilation": dilation, "padding": "VALID"}
    return Graph(
        [x], [y], [Node("DEPTHWISE_CONV_2D" if depthwise else "CONV_2D", [x, *operands], [y], attrs)]
    )


def cases(rng):
    for dtype in (np.int8, np.int16):
        for shape in SHAPES:
            dense = rng.integers(-127, 128, shape)
            sparse = dense * (np.arange(shape[3]) % 4 % 3 == 0)
            few = [rng.choice(rng.integers(-127, 128, count), shape) for count in (3, 13)]
            yield from ((kernel, layer(rng, kernel, dtype)) for kernel in (dense, sparse, *few))
            yield dense[..., :1], layer(rng, dense[..., :1], dtype, depthwise=True)
    beyond_int8 = rng.integers(-100, 156, SHAPES[0])
    yield beyond_int8, layer(rng, beyond_int8, np.uint8)


@pytest.mark.parametrize(
    "macs", [512, *(pytest.param(n, marks=pytest.mark.slow) for n in (128, 256, 1024, 2048))]
)
def test_every_format_and_order(rng, monkeypatch, macs):
    kernels, graphs = zip(*cases(rng), strict=True)
    channels, orders = set(), []

    def decode_kernel(streams, order):
        kernel = weights.decode_kernel(streams, order)
        channels.update(channel.tobytes() for channel in kernel)
        orders.append(order)
        return kernel

    monkeypatch.setattr(decoder, "decode_kernel", decode_kernel)
    export.emulate(joined(graphs), f"ethos-u85-{macs}", verify=False, memory_mode="Sram_Only")
    # Vela may cut a layer into several operations, each with some of its output channels.
    assert channels == {channel.astype(np.int16).tobytes() for kernel in kernels for channel in kernel}
    for field in ("fast", "sparse", "depthwise", "part_kernel_first"):
        assert {getattr(order, field) for order in orders} == {False, True}


ORDER = weights.Traversal((8, 1, 1, 64), 256, 1, 16, (2, 2), (1, 1), (1, 1), 8, False, False, False, True)


@pytest.mark.parametrize(
    ("changes", "stream", "message"),
    [
        ({}, bytes(20), "within the header"),
        ({}, bytes(32 + 255), "needs 512 and the stream holds 510"),
        ({"fast": False}, b"\xff" * 16, "needs 512 and the stream holds 0"),
        ({"shape": (65536, 64, 64, 65536)}, bytes(64), "cannot hold a kernel"),
        ({"micro_block": (4, 4)}, b"", "no micro-block of 4x4"),
        ({"depthwise": True}, b"", "fast format"),
    ],
)
def test_damaged_weights(changes, stream, message):
    with pytest.raises(StreamError, match=message):
        weights.decode_kernel((stream,), dataclasses.replace(ORDER, **changes))


def test_truncated_scales():
    with pytest.raises(StreamError, match="cannot hold 2 channels"):
        weights.decode_scales(bytes(19), 2, 32)
