"""Tensors and nodes. They mirror TensorFlow Lite's, one to one, and may be malformed until verified."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..core.binding import bind
from ..core.operator import Call, Operator, Spec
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
    """The file format's own record of them."""


Origin = tuple[Callable[..., Array], tuple["Tensor", ...]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)
class Tensor:
    """A value in a graph. Tensors are compared by identity.

    ```python
    x = Tensor("x", (1, 8), np.int8, scale=0.05, zero_point=-3)
    x.dequantize(x.quantize(np.ones((4, 8))))
    ```

    Args:
        name: Its name in files and messages.
        shape: Its shape for one sample.
        dtype: Its type on the device.
        scale: An integer `q` stands for `scale * (q - zero_point)`. A float, a vector for per-channel
            weights, or None where the values are ordinary floats or indices.
        zero_point: An int, a vector or None, as `scale` is. It is 0 if only a scale is given.
        axis: The axis that a vector of scales runs along.
        data: The values of a constant, as a NumPy array in its type and shape. None for any other tensor.
        variable: It keeps its value between calls.
        offset: Its place in the arena, if a compiler planned that.
        origin: For a constant made from others: the function and its arguments, so that training reaches them.
        file_type: The type in the file, where NumPy has none like it: "INT4" is held as int8.
        shape_signature: The shape with -1 for each size that LiteRT may change. None unless it was loaded.
        encoding: Its values, if they are stored in a form that qjax cannot compute with.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    # `| Any` stands for the cases above that most code never meets, and so need not rule out.
    scale: float | Any
    zero_point: int | Any
    axis: int
    data: np.ndarray | Any
    variable: bool
    offset: int | None
    origin: Origin | None
    file_type: str | None
    shape_signature: tuple[int, ...] | None
    encoding: Encoding | None

    def __init__(
        self,
        name: str,
        shape: Iterable[int],
        dtype: DTypeLike,
        scale: ArrayLike | None = None,
        zero_point: ArrayLike | None = None,
        axis: int = 0,
        data: np.ndarray | None = None,
        variable: bool = False,
        offset: int | None = None,
        origin: Origin | None = None,
        file_type: str | None = None,
        shape_signature: tuple[int, ...] | None = None,
        encoding: Encoding | None = None,
    ) -> None:
        scale, zero_point = (None, None) if scale is None else _quantization(scale, zero_point)
        fields = vars(self)  # The class is frozen, so they cannot be assigned.
        fields.update(name=name, shape=tuple(map(int, shape)), dtype=np.dtype(dtype), data=data)
        fields.update(scale=scale, zero_point=zero_point, axis=axis, variable=variable, origin=origin)
        fields.update(offset=offset, file_type=file_type, shape_signature=shape_signature, encoding=encoding)

    @classmethod
    def constant(cls, name: str, data: ArrayLike, dtype: DTypeLike | None = None, **fields: Any) -> "Tensor":
        """A tensor that holds `data`, converted to `dtype` if that is given. `fields` are as in `Tensor`."""
        data = np.asarray(data, dtype)
        return cls(name, data.shape, data.dtype, data=data, **fields)

    @classmethod
    def derived(cls, name: str, function: Callable[..., Array], *sources: "Tensor") -> "Tensor":
        """The float constant `function(*sources)`. It must take NumPy and JAX arrays of any float type."""
        data = np.asarray(function(*(source.data for source in sources)), np.float32)
        return cls(name, data.shape, data.dtype, data=data, origin=(function, sources))

    def __repr__(self) -> str:
        scale = ""
        if isinstance(self.scale, float):
            scale = f" scale {self.scale:.6g} zero point {self.zero_point}"
        return f"Tensor({self.name!r} {self.dtype}{list(self.shape)}{scale})"

    def __getstate__(self) -> dict[str, object]:
        # `origin` holds a function that may have no name, and serves only the net that made the tensor.
        return {**vars(self), "origin": None}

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

    def quantize(self, real: ArrayLike) -> Array:
        """The integers that stand for `real`, rounded and saturated as the device's QUANTIZE does.

        Args:
            real: Real numbers, of one sample or of a batch. NumPy's give NumPy's, and it works under `jit`.
        """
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

    def dequantize(self, values: ArrayLike) -> Array:
        """The float32 numbers that `values` stand for.

        Args:
            values: Integers in this tensor's format, of one sample or of a batch.
        """
        return self.holding(values if isinstance(values, jax.core.Tracer) else np.asarray(values)).to_float()


def _quantization(scale: ArrayLike, zero_point: ArrayLike | None) -> tuple[ArrayLike, ArrayLike]:
    """A float and an int, or else two vectors."""
    scales = np.asarray(scale, np.float32).reshape(-1)
    zero_points = np.asarray(0 if zero_point is None else zero_point, np.int64).reshape(-1)
    if scales.size == 1:
        return float(scales[0]), int(zero_points[0])
    return scales, np.full(scales.shape, zero_points[0]) if zero_points.size == 1 else zero_points


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Node:
    """One use of an operator.

    ```python
    Node("ADD", [a, b], [total], {"activation": "RELU"})
    ```

    Args:
        op: TensorFlow Lite's name for the operator, or a custom operator's own.
        inputs: Tensors, with None for an optional one that is absent. Shapes and axes are constant tensors.
        outputs: The tensors that it writes.
        attrs: Those left out have their defaults. A custom operator has its bytes under `custom_options`.
        name: The layer's parameter path if traced, and a short name if loaded. Left out, it is the name of
            the first output.
        source: The user's `file:line`, if traced.
        intermediates: Tensors that only carry the scales of steps within the operator.
        version: The operator's version in the file that it came from. Saving raises it where it is too low.
        alias: A loaded layer's full name, if `name` differs from that. Patterns match both.
    """

    op: str
    inputs: tuple[Tensor | Any, ...]  # `Any` stands for None, as in `Tensor`.
    outputs: tuple[Tensor, ...]
    attrs: Mapping[str, Any]
    name: str
    source: str | None
    intermediates: tuple[Tensor, ...]
    version: int
    alias: str | None

    def __init__(
        self,
        op: str,
        inputs: Iterable[Tensor | None],
        outputs: Iterable[Tensor],
        attrs: Mapping[str, object] | None = None,
        name: str = "",
        source: str | None = None,
        intermediates: Iterable[Tensor] = (),
        version: int = 1,
        alias: str | None = None,
    ) -> None:
        outputs = tuple(outputs)
        if not name and outputs:
            name = outputs[0].name
        fields = vars(self)
        fields.update(op=op, inputs=tuple(inputs), outputs=outputs, intermediates=tuple(intermediates))
        attrs = {**traits_of(op).attrs, **(attrs or {})}
        fields.update(attrs=attrs, name=name, source=source, version=version, alias=alias)

    @property
    def operator(self) -> Operator:
        """Its roles and traits. An operator without a definition gives `UNDEFINED`, which has none."""
        return traits_of(self.op)

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The inputs that are present, and the outputs."""
        return (*filter(None, self.inputs), *self.outputs)

    def call(self, arithmetic: str) -> Call:
        """What the operator's functions are told about this use of it."""
        inputs = tuple(None if tensor is None else tensor.spec for tensor in self.inputs)
        return Call(self.attrs, inputs, tuple(tensor.spec for tensor in self.outputs), arithmetic)

    @property
    def place(self) -> str:
        """Where a message about this node points."""
        return "  ".join(part for part in (self.source, self.name, self.op) if part)
