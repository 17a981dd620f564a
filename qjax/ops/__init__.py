"""The quantized operators as functions, for layers written by hand.

```python
x = ops.quantize(images, scale=1 / 255, zero_point=-128)
x = ops.conv_2d(x, weights, bias, scale=0.05, zero_point=-128, activation="relu")
y = ops.dequantize(ops.mean(x, (1, 2)))  # the device's numbers, with a straight-through gradient
```
"""

from ..core.qarray import QArray

# Importing a family defines its operators.
from . import (  # noqa: F401
    activations,
    bilinear,
    binary,
    blocks,
    conversion,
    convolution,
    detection,
    indexing,
    joining,
    layout,
    logic,
    lstm,
    matmul,
    normalisation,
    padding,
    pooling,
    reductions,
    shapes,
    sigmoids,
    slicing,
    streaming,
    transposed,
    unary,
)
from .functions import (
    add,
    apply,
    average_pool_2d,
    conv_2d,
    dense,
    depthwise_conv_2d,
    dequantize,
    fold_batch_norm,
    max_pool_2d,
    mean,
    multiply,
    quantize,
    quantize_weights,
    relu,
    relu6,
    reshape,
    sigmoid,
    softmax,
    tanh,
)

__all__ = [
    "QArray",
    "add",
    "apply",
    "average_pool_2d",
    "conv_2d",
    "dense",
    "depthwise_conv_2d",
    "dequantize",
    "fold_batch_norm",
    "max_pool_2d",
    "mean",
    "multiply",
    "quantize",
    "quantize_weights",
    "relu",
    "relu6",
    "reshape",
    "sigmoid",
    "softmax",
    "tanh",
]
