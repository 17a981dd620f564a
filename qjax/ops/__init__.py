"""The quantized operators as functions, for layers written by hand."""

# Importing a family defines its operators.
from . import (  # noqa: F401
    activations,
    binary,
    blocks,
    conversion,
    convolution,
    indexing,
    joining,
    layout,
    normalisation,
    padding,
    pooling,
    reductions,
    shapes,
    slicing,
)
