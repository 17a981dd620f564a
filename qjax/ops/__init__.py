"""The quantized operators as functions, for layers written by hand."""

# Importing a family defines its operators.
from . import (  # noqa: F401
    activations,
    bilinear,
    binary,
    blocks,
    conversion,
    convolution,
    indexing,
    joining,
    layout,
    logic,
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
