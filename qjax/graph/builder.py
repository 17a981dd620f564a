"""Emits the nodes of a float or an integer graph, and infers the shapes of their results."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..ops.registry import lookup
from .abstract import result_shapes
from .blame import blaming
from .ir import Node, Tensor
from .names import Names

MOST_JOINED = 10
"""The inputs that TFLM's concatenation takes."""

Shape = Sequence[int]
Pads = Sequence[Sequence[int]]
Operands = Iterable[Tensor | None]


def replaced(shape: Shape, axis: int, *sizes: int) -> tuple[int, ...]:
    """`shape`, with `sizes` in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def around(shape: Shape, first: int, last: int | None = None) -> tuple[int, int, int, int]:
    """`(1, outer, middle, inner)`, where the axes from `first` to `last` make up the middle."""
    end = (first if last is None else last) + 1
    return 1, math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])


def swapped(node: Node, replacements: Mapping[Tensor, Tensor]) -> Node:
    """The node over other tensors, or itself if it has none of `replacements`."""
    if replacements.keys().isdisjoint((*node.inputs, *node.outputs)):
        return node
    inputs = tuple(replacements.get(tensor, tensor) for tensor in node.inputs)
    outputs = tuple(replacements.get(tensor, tensor) for tensor in node.outputs)
    return dataclasses.replace(node, inputs=inputs, outputs=outputs)


class Builder:
    """Collects nodes in `nodes`, in the order in which they run.

    ```python
    b = Builder()
    x = Tensor("x", (1, 8, 8, 4), np.int8, scale=0.1)
    y = b.op("MAX_POOL_2D", [b.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])], window=(2, 2))
    graph = Graph([x], [y], b.nodes)
    ```

    A result's format is its type, scale and zero point. Unless `op` is told one, an operator that only moves
    values gives its input's, and any other the builder's `like`, or failing that its input's too.

    Args:
        layer: What every name starts with. It may be changed between nodes, as may `source`.
        source: The user's `file:line`.
        like: A tensor with the format of computed results.
        names: Makes each name unique as it is given. Code that may discard nodes leaves it out, and
            applies `names.renamed_apart` to those that it keeps.
    """

    def __init__(
        self,
        layer: str = "",
        source: str | None = None,
        like: Tensor | None = None,
        names: Names | None = None,
    ) -> None:
        self.layer, self.source, self.like, self._names = layer, source, like, names
        self.nodes: list[Node] = []

    def name(self, suffix: str) -> str:
        name = f"{self.layer}/{suffix.lower()}" if self.layer else suffix.lower()
        return self._names.unique(name) if self._names else name

    def add(
        self,
        op: str,
        inputs: Operands,
        outputs: Iterable[Tensor],
        attrs: Mapping[str, object] | None = None,
        *,
        name: str = "",
        source: str | None = None,
    ) -> Node:
        """Add a node that writes tensors which exist already. `name` and `source` are as in `Node`."""
        self.nodes.append(Node(op, inputs, outputs, attrs, name, source or self.source))
        return self.nodes[-1]

    def several(
        self,
        op: str,
        inputs: Operands,
        shapes: int | Iterable[Shape],
        *,
        like: Tensor | None = None,
        **attrs: object,
    ) -> list[Tensor]:
        """As `op`, for several results. `shapes` has their shapes, or is their count."""
        operands = tuple(inputs)
        like = like or self._default_format(op, operands)
        blank = Tensor("", (), like.dtype, like.scale, like.zero_point)
        if isinstance(shapes, int):
            draft = Node(op, operands, (blank,) * shapes, attrs, self.layer, self.source)
            with blaming(draft):
                shapes = result_shapes(draft, "tflm", stated=False)
        outputs = [dataclasses.replace(blank, name=self.name(op), shape=tuple(shape)) for shape in shapes]
        self.add(op, operands, outputs, attrs)
        return outputs

    def op(
        self,
        op: str,
        inputs: Operands,
        shape: Shape | None = None,
        *,
        like: Tensor | None = None,
        **attrs: object,
    ) -> Tensor:
        """Add a node, and return its result.

        Args:
            op: TensorFlow Lite's name of the operator.
            inputs: Its operands, with None for an absent one.
            shape: The result's. Left out it is inferred, which takes a few milliseconds.
            like: A tensor with the result's format.
            attrs: The operator's attributes.
        """
        return self.several(op, inputs, 1 if shape is None else [shape], like=like, **attrs)[0]

    def _default_format(self, op: str, operands: Sequence[Tensor | None]) -> Tensor:
        operator = lookup(op)
        data = operands[operator.data]
        assert data is not None
        return data if operator.keeps_scale else self.like or data

    def integers(self, values: ArrayLike) -> Tensor:
        """A constant of shapes, axes or indices."""
        return Tensor.constant(self.name("indices"), values, np.int32)

    def constant(
        self,
        values: ArrayLike,
        dtype: DTypeLike = np.float32,
        scale: ArrayLike | None = None,
        zero_point: int | None = None,
    ) -> Tensor:
        """A constant that stores `values` as they are."""
        return Tensor.constant(self.name("constant"), values, dtype, scale=scale, zero_point=zero_point)

    def derived(self, function: Callable[[np.ndarray], np.ndarray], source: Tensor) -> Tensor:
        """The constant `function(source)`. Training reaches a float one; integers keep their format."""
        name = f"{source.name}/fitted"
        if source.dtype.kind == "f":
            return Tensor.derived(name, function, source)
        data = function(source.data)
        return Tensor.constant(name, data, source.dtype, scale=source.scale, zero_point=source.zero_point)

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        shape = tuple(shape)
        if x.shape == shape:
            return x
        if x.data is None:
            return self.op("RESHAPE", (x, self.integers(shape)), shape)
        if x.dtype.kind == "f":
            return self.derived(lambda values: values.reshape(shape), x)
        return dataclasses.replace(x, shape=shape, data=x.data.reshape(shape), shape_signature=None)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        shape = [x.shape[axis] for axis in order]
        moved = [axis for axis in order if x.shape[axis] > 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        return self.op("TRANSPOSE", (x, self.integers(order)), shape)

    def slice(self, x: Tensor, bounds: Mapping[int, tuple[int, int]]) -> Tensor:
        """`bounds` has a start and a size for some axes."""
        starts, sizes = zip(*(bounds.get(axis, (0, size)) for axis, size in enumerate(x.shape)), strict=True)
        if sizes == x.shape:
            return x
        return self.op("SLICE", (x, self.integers(starts), self.integers(sizes)), sizes)

    def split(self, x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
        if len(sizes) == 1:
            return [x]
        shapes = [replaced(x.shape, axis, size) for size in sizes]
        operands = x, self.integers(sizes), self.integers(axis)
        return self.several("SPLIT_V", operands, shapes, num_splits=len(sizes))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) > MOST_JOINED:
            groups = [tuple(parts[i : i + MOST_JOINED]) for i in range(0, len(parts), MOST_JOINED)]
            joined = {group: self.concat(group, axis) for group in dict.fromkeys(groups)}
            return self.concat([joined[group] for group in groups], axis)
        shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return parts[0] if len(parts) == 1 else self.op("CONCATENATION", parts, shape, axis=axis)

    def pad(self, x: Tensor, pads: Pads, value: float = 0.0) -> Tensor:
        """`pads` has what goes before and after each axis, and `value` is a real number."""
        if not np.any(pads):
            return x
        shape = [size + sum(pad) for size, pad in zip(x.shape, pads, strict=True)]
        if value:
            return self.op("PADV2", (x, self.integers(pads), self.number(value, x)), shape)
        return self.op("PAD", (x, self.integers(pads)), shape)

    def gather(self, x: Tensor, axis: int, indices: Iterable[int]) -> Tensor:
        indices = list(indices)
        if indices == list(range(x.shape[axis])):
            return x
        shape = replaced(x.shape, axis, len(indices))
        return self.op("GATHER", (x, self.integers(indices)), shape, axis=axis)

    def number(self, value: float, like: Tensor) -> Tensor:
        """A constant of one real number, rounded to the format of `like` if that is quantized."""
        if like.scale is None:
            return self.constant([value])
        return self.constant(like.quantize([value]), like.dtype, like.scale, like.zero_point)

    def binary(
        self, op: str, a: Tensor, b: Tensor | float, *, like: Tensor | None = None, **attrs: object
    ) -> Tensor:
        """An elementwise operator of two operands, which broadcast."""
        b = b if isinstance(b, Tensor) else self.number(b, a)
        return self.op(op, (a, b), np.broadcast_shapes(a.shape, b.shape), like=like, **attrs)
