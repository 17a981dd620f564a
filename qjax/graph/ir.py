"""Tensors and nodes. They mirror TensorFlow Lite's, one to one, and may be malformed until verified."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from ..core.binding import bind
from ..core.operator import Operator, Spec
from ..core.qarray import QArray, along
from ..errors import QjaxError
from ..ops.registry import OPERATORS, traits_of
from ..typing import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """Values in a form that qjax does not compute with, kept so that the file can be written again."""

    kind: str
    """For messages, such as "sparse"."""
    stored: Any


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A value in a graph, with the shape that it has for one sample. Tensors are compared by identity.

    An integer `q` stands for `scale * (q - zero_point)`. Those two are numbers, vectors along `axis`
    for per-channel weights, or None where the values are ordinary floats or indices.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    scale: Any = None
    zero_point: Any = None
    axis: int = 0
    data: Any = None
    """The values of a constant, as a NumPy array."""
    variable: bool = False
    """It keeps its value between calls."""
    offset: int | None = None
    """Its place in the arena, if a compiler planned that."""
    origin: tuple[Callable[..., Array], tuple["Tensor", ...]] | None = None
    """For a constant made from others: the function and its arguments, so that training reaches them."""
    file_type: str | None = None
    """The type in the file, where NumPy has none like it: "INT4" is held as int8, "RESOURCE" as int32."""
    shape_signature: tuple[int, ...] | None = None
    """The shape with -1 for each size that LiteRT may change. None unless it was loaded."""
    encoding: Encoding | None = None

    def __post_init__(self) -> None:
        scale = self.scale
        zero_point: Any = None
        if scale is not None:
            scale = np.asarray(scale, np.float32).reshape(-1)
            zero_point = np.asarray(0 if self.zero_point is None else self.zero_point, np.int64).reshape(-1)
            if scale.size == 1:
                scale, zero_point = float(scale[0]), int(zero_point[0])
            elif zero_point.size == 1:
                zero_point = np.full(scale.shape, zero_point[0])
        normalised = {"shape": tuple(int(size) for size in self.shape), "dtype": np.dtype(self.dtype)}
        for field, value in {**normalised, "scale": scale, "zero_point": zero_point}.items():
            object.__setattr__(self, field, value)

    @classmethod
    def constant(cls, name: str, data: Any, dtype: Any = None, **quantization: Any) -> "Tensor":
        data = np.asarray(data, dtype)
        return cls(name, data.shape, data.dtype, data=data, **quantization)

    @classmethod
    def derived(cls, name: str, function: Callable[..., Array], *sources: "Tensor") -> "Tensor":
        """The float constant `function(*sources)`. It must take NumPy and JAX arrays of any float type."""
        data = np.asarray(function(*(source.data for source in sources)), np.float32)
        return cls(name, data.shape, data.dtype, data=data, origin=(function, sources))

    def __repr__(self) -> str:
        scale = (
            f" scale {self.scale:.6g} zero point {self.zero_point}" if isinstance(self.scale, float) else ""
        )
        return f"Tensor({self.name!r} {self.dtype}{list(self.shape)}{scale})"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def spec(self) -> Spec:
        if self.scale is None:
            return Spec(self.shape, self.dtype)
        scale, zero_point = np.asarray(self.scale, np.float32), np.asarray(self.zero_point).astype(np.int32)
        return Spec(self.shape, self.dtype, scale, zero_point, self.axis)

    def holding(self, values: Array) -> QArray:
        """`values` with this tensor's scale and zero point."""
        spec = self.spec
        stored_as = self.dtype if self.dtype.itemsize == 8 else None
        return QArray(values, spec.scale, spec.zero_point, axis=spec.axis, stored_as=stored_as)

    def quantize(self, real: Any) -> Array:
        """The integers that stand for `real`, rounded and saturated as the device's QUANTIZE does."""
        spec = self.spec
        if isinstance(real, jax.core.Tracer):
            if self.scale is None:
                return real.astype(jax.dtypes.canonicalize_dtype(self.dtype))
            operands, output = [QArray(real.astype(np.float32))], dataclasses.replace(spec, shape=None)
            return bind(OPERATORS["QUANTIZE"], operands, [output], {}, differentiable=False)[0].values
        if self.scale is None:
            return np.asarray(real).astype(self.dtype)
        real = np.asarray(real).astype(np.float32)
        if np.isnan(real).any():
            raise QjaxError(f"the data for {self.name} contains NaN, which no integer stands for")
        scale, zero_point = (along(part, self.axis, real.ndim) for part in (spec.scale, spec.zero_point))
        return dataclasses.replace(spec, scale=scale, zero_point=zero_point).quantize(real).astype(self.dtype)

    def dequantize(self, values: Any) -> Array:
        """The float32 numbers that `values` stand for."""
        return self.holding(values if isinstance(values, jax.core.Tracer) else np.asarray(values)).to_float()


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One use of an operator. `op` is TensorFlow Lite's name for it, or a custom operator's own."""

    op: str
    inputs: tuple[Any, ...]
    """Tensors, with None for an optional one that is absent. Shapes and axes are constant tensors."""
    outputs: tuple[Tensor, ...]
    attrs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Those left out have their defaults. A custom operator has its bytes under `custom_options`."""
    name: str = ""
    """The layer's parameter path if traced, else the name of its first output."""
    source: str | None = None
    """The user's `file:line`, if traced."""
    intermediates: tuple[Tensor, ...] = ()
    """Tensors that only carry the scales of steps within the operator."""
    version: int = 1
    """The operator's version in the file that it came from. Saving raises it where that is too low."""

    def __post_init__(self) -> None:
        defaults = OPERATORS[self.op].attrs if self.op in OPERATORS else {}
        object.__setattr__(self, "attrs", {**defaults, **self.attrs})
        object.__setattr__(self, "inputs", tuple(self.inputs))
        object.__setattr__(self, "outputs", tuple(self.outputs))
        if not self.name and self.outputs:
            object.__setattr__(self, "name", self.outputs[0].name)

    @property
    def operator(self) -> Operator:
        """Its roles and traits. An operator without a definition gives `UNDEFINED`, which has none."""
        return traits_of(self.op)

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def place(self) -> str:
        """Where a message about this node points."""
        return "  ".join(part for part in (self.source, self.name, self.op) if part)
