"""Writes again the constants in which a converter spelled out the size of a model's input.

A file does not say what its author meant by them, so each rule takes only a reading that leaves little doubt,
and refuses the rest.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...core.operator import Family
from ...errors import QjaxError
from ...ops.axes import integers, one_axis
from ...ops.slicing import slice_bounds
from ..builder import swapped
from ..graph import Graph
from ..ir import Node, Tensor

Shape = tuple[int, ...]


class NewSizes:
    """Is shown the nodes of `graph` in order.

    Args:
        graph: At its old size.
        new: The new form of each input, and of each result up to the node that is shown.
    """

    def __init__(self, graph: Graph, new: Mapping[Tensor, Tensor]) -> None:
        self._graph, self._new = graph, new
        self._learned: set[Tensor] = set()
        """The tensors that have passed through weights."""
        self._overhang: dict[Tensor, np.ndarray] = {}
        """Inside a dilated convolution: the further padding that filled the last block of each side."""
        self._in_means: dict[Node, dict[Tensor, Tensor]] = {}
        """For the nodes of a mean that is spelled as a sum and a factor: their tensors for the new count."""

    def rewritten(self, old: Node, node: Node) -> Node:
        """`node`, which is `old` over the new operands, with constants and options that suit those."""
        if node.op == "SUM" and node.inputs[1].data is not None:
            self._follow_mean(old, node)
        node = swapped(node, self._in_means.get(old, {}))
        operator, family = node.operator, node.operator.family
        if operator.sums_products or not self._learned.isdisjoint(old.inputs):
            self._learned.update(old.outputs)
        for tensor in filter(self._overhang.__contains__, old.inputs):
            self._overhang.update(dict.fromkeys(old.outputs, self._overhang[tensor]))
        if operator.data >= len(node.inputs) or node.inputs[operator.data] is None:
            return node
        before, after = old.inputs[operator.data].shape, node.inputs[operator.data].shape
        steering = (
            t for i, t in enumerate(node.inputs) if t and i in (*operator.static, *operator.parameters)
        )
        if any(tensor.data is None for tensor in steering):
            return node  # The model works them out itself.
        if family is Family.RESIZE:
            return _with_constant(node, 1, self._image_size(old, before[1:3], after[1:3]))
        if node.op == "BATCH_TO_SPACE_ND" and old.inputs[0] in self._overhang:
            return _with_more_after(node, self._overhang.pop(old.output))
        if operator.is_elementwise:
            _require_no_stretching(old, node)
        if before == after:
            return node
        if family is Family.POOL:
            return self._pool(node, before[1:3], after[1:3], old.output.shape[1:3])
        if family is Family.MATMUL and operator.weights is not None:
            _require_same_features(node.inputs[operator.weights[0]].shape[-1], before, after)
        if family is Family.CONVOLUTION and before[-1] != after[-1]:
            raise QjaxError(f"its weights take {before[-1]} channels, and its input would have {after[-1]}")
        if operator.is_transposed:
            return _with_constant(node, 0, self._upsampled(old, before, after))
        match node.op:
            case "RESHAPE":
                stated = node.inputs[1].data if any(node.inputs[1:]) else node.attrs["new_shape"] or ()
                shape = self._reshaped(before, after, old.output.shape, integers(np.asarray(stated), "shape"))
                attrs = {**node.attrs, "new_shape": None}
                return _with_constant(dataclasses.replace(node, attrs=attrs), 1, shape)
            case "SLICE":
                return _slice(node, before, after)
            case "STRIDED_SLICE":
                return _strided_slice(node, before, after)
            case "GATHER" if node.inputs[1].data is not None:
                return _gather(node, before, after)
            case "SPACE_TO_BATCH_ND":
                block, padding = node.inputs[1].data, node.inputs[2].data.sum(axis=1)
                self._overhang[old.output] = -(np.array(after[1:-1]) + padding) % block
                return _with_more_after(node, self._overhang[old.output])
        return node

    def _follow_mean(self, old: Node, node: Node) -> None:
        """PyTorch's converter writes a global mean as a sum, times the reciprocal of its count."""
        axes = list({one_axis(axis, len(old.inputs[0].shape)) for axis in old.inputs[1].data.flat})
        before, after = (int(np.take(n.inputs[0].shape, axes).prod()) for n in (old, node))
        chain = [old]
        while len(readers := self._graph.consumers[chain[-1].output]) == 1:
            if readers[0].operator.family is not Family.RESHAPE:
                break
            chain += readers
        for reader in readers if before != after else ():
            power = -1 if reader.op == "MUL" else 1 if reader.op == "DIV" else 0
            for constant in (t for t in reader.inputs if power and t.data is not None):
                if np.allclose(constant.dequantize(constant.data), float(before) ** power, rtol=0.01, atol=0):
                    self._in_means[reader] = {constant: _times(constant, (after / before) ** power)}
                    sums = (link for link in chain if link.output.scale is not None)
                    self._in_means |= {
                        link: {link.output: _times(link.output, after / before)} for link in sums
                    }

    def _earlier(self) -> Iterator[tuple[Shape, Shape]]:
        """The old and the new shape of each tensor so far, the latest first."""
        return ((old.shape, new.shape) for old, new in reversed(list(self._new.items())))

    def _images_of(self, size: Shape) -> Iterator[Shape]:
        """The new height and width of the earlier images that had this size."""
        return (new[1:3] for old, new in self._earlier() if len(old) == 4 and old[1:3] == size)

    def _image_size(self, old: Node, before: Shape, after: Shape) -> Sequence[int]:
        """An image is resized to match an earlier one, by a whole factor, or else to a size of its own."""
        size = old.output.shape[1:3]
        if size != (1, 1) and (matched := next(self._images_of(size), None)):
            return matched
        if old.output not in self._learned and any(np.less(size, before)):
            return size  # It fits pictures to the layers that follow.
        for corner in (0, 1) if old.attrs["align_corners"] else (0,):
            spans = [
                (a - corner, b - corner, c - corner) for a, b, c in zip(before, size, after, strict=True)
            ]
            if all(min(a, b) > 0 and max(a, b) % min(a, b) == 0 for a, b, _ in spans):
                return [c * b // a + corner for a, b, c in spans]
        return size

    def _upsampled(self, old: Node, before: Shape, after: Shape) -> Shape:
        """Several sizes lead to one input. That of an earlier image is meant, since the two will be joined."""
        _, *size, depth = old.output.shape
        stride = np.array(old.attrs["stride"])
        plain = size + stride * np.subtract(after[1:3], before[1:3])
        least = stride * np.subtract(after[1:3], 1) + (
            1 if old.attrs["padding"] == "SAME" else old.inputs[1].shape[1:3]
        )
        fitting = (s for s in self._images_of(tuple(size)) if np.all((least <= s) & (s < least + stride)))
        return after[0], *next(fitting, plain), depth

    def _pool(self, node: Node, before: Shape, after: Shape, results: Shape) -> Node:
        """A window that covered a whole side still does, unless it is one of a series that each shrink it."""
        window, stride = list(node.attrs["window"]), list(node.attrs["stride"])
        alike = (n for n in self._graph.nodes if n.op == node.op and n.attrs == node.attrs)
        if (
            window == stride
            and max(window) <= 3
            and any(np.any(np.greater(n.inputs[0].shape[1:3], before)) for n in alike)
        ):
            return node
        for side in (0, 1):
            is_whole = results[side] == 1 and window[side] >= before[side]
            if is_whole and (before[side] > 1 or results == (1, 1)):
                window[side] = after[side]
                stride[side] = (
                    after[side] if node.attrs["padding"] == "SAME" else min(stride[side], after[side])
                )
        return dataclasses.replace(
            node, attrs={**node.attrs, "window": tuple(window), "stride": tuple(stride)}
        )

    def _reshaped(self, before: Shape, after: Shape, result: Shape, stated: Shape) -> Shape:
        """Each run of axes that became a run of the result is treated on its own."""
        shape: list[int] = []
        for source, target in _runs(before, after, result):
            free = stated[target].index(-1) if len(stated) == len(result) and -1 in stated[target] else None
            sizes = self._regrouped(before[source], after[source], result[target], free)
            if sizes is None:
                raise QjaxError(f"it turns the shape {before} into {result}, which says nothing of {after}")
            shape += sizes
        return tuple(shape)

    def _regrouped(self, before: Shape, after: Shape, result: Shape, free: int | None) -> Shape | None:
        count = math.prod(after)
        if before == after:
            return result
        if not result or not before:
            return None
        if math.prod(before) == 1:
            if len(before) == len(result):
                return after
            return (count, *result[1:]) if count == after[0] else None
        if len(result) == 1:
            return (count,)
        # It merges sizes that changed, and parts others that did not.
        changed = [axis for axis, (a, b) in enumerate(zip(before, after, strict=True)) if a != b]
        if math.prod(before[changed[-1] + 1 :]) % math.prod(result[1:]) == 0:
            return count // math.prod(result[1:]), *result[1:]
        if math.prod(before[: changed[0]]) % math.prod(result[:-1]) == 0:
            return *result[:-1], count // math.prod(result[:-1])
        # It brings back the axes of an earlier tensor.
        for length in range(len(result), 0, -1):
            for old, new in self._earlier():
                for i, j in np.ndindex(max(len(old) - length + 1, 0), len(result) - length + 1):
                    sizes = (*result[:j], *new[i : i + length], *result[j + length :])
                    is_telling = length > 1 or result.count(result[j]) == 1
                    if (
                        is_telling
                        and old[i : i + length] == result[j : j + length]
                        and math.prod(sizes) == count
                    ):
                        return sizes
        if free is not None and count % (rest := math.prod(result) // result[free]) == 0:
            return *result[:free], count // rest, *result[free + 1 :]
        return None


def _runs(before: Shape, after: Shape, result: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes with equal counts of elements. Axes of size 1 between them make runs too."""
    if math.prod(before) != math.prod(result) or 0 in before:
        raise QjaxError(f"it turns the shape {before} into {result}, which says nothing of {after}")
    i = j = 0
    while i < len(before) or j < len(result):
        start, first = i, j
        while before[i : i + 1] == (1,):
            i += 1
        while result[j : j + 1] == (1,):
            j += 1
        takes_in_batch = (start, i, j) == (0, 1, 0) and after[0] != 1 and len(before) > 1
        if (i, j) == (start, first) or takes_in_batch:
            i, j = i + 1, j + 1
            while (surplus := math.prod(before[start:i]) - math.prod(result[first:j])) != 0:
                i, j = (i + 1, j) if surplus < 0 else (i, j + 1)
        yield slice(start, i), slice(first, j)


def _with_constant(node: Node, position: int, values: Sequence[int] | np.ndarray) -> Node:
    earlier = node.inputs[position] if position < len(node.inputs) else None
    dtype = np.int32 if earlier is None else earlier.dtype
    constant = Tensor.constant(f"{node.name}/operand_{position}", values, dtype)
    return dataclasses.replace(node, inputs=(*node.inputs[:position], constant, *node.inputs[position + 1 :]))


def _times(tensor: Tensor, factor: float) -> Tensor:
    """A constant with larger values, or a quantized tensor with a range for them."""
    if tensor.scale is None:
        return dataclasses.replace(tensor, data=(tensor.data * factor).astype(tensor.dtype))
    return dataclasses.replace(tensor, scale=tensor.scale * factor)


def _with_more_after(node: Node, amounts: np.ndarray) -> Node:
    """Its third operand has what is padded or cropped before and after each side."""
    return _with_constant(node, 2, node.inputs[2].data + np.outer(amounts, (0, 1)))


def _require_same_features(depth: int, before: Shape, after: Shape) -> None:
    """The runtimes would take any multiple of the features for a batch."""
    last_changed = max(axis for axis, (a, b) in enumerate(zip(before, after, strict=True)) if a != b)
    if math.prod(before[last_changed + 1 :]) % depth:
        raise QjaxError(f"its weights take the {depth} features of {before}, and its input would be {after}")


def _require_no_stretching(old: Node, node: Node) -> None:
    """An axis that shrinks to 1 would broadcast to the old size, where another operand keeps that."""
    pairs = [(a.shape[::-1], b.shape[::-1]) for a, b in zip(old.inputs, node.inputs, strict=True) if a]
    for sizes in itertools.zip_longest(*(zip(*pair, strict=True) for pair in pairs), fillvalue=(1, 1)):
        if any(a > b == 1 for a, b in sizes) and (kept := max(b for _, b in sizes)) > 1:
            raise QjaxError(f"one of its operands has the size {kept} where the other would have 1")


def _stretch(start: int, stop: int, before: int, after: int) -> tuple[int, int]:
    """Most of an axis keeps its margins. A smaller part stays at the end that it touches."""
    if before == after:
        return start, stop
    if 2 * (stop - start) > before:
        bounds = start, stop + after - before
    elif 2 * (stop - start) < before and start == 0:
        bounds = start, stop
    elif 2 * (stop - start) < before and stop == before:
        bounds = start + after - before, after
    else:
        bounds = 0, 0
    if not 0 <= bounds[0] < bounds[1] <= after:
        raise QjaxError(
            f"it takes positions {start} to {stop - 1} of {before}, which says nothing of {after}"
        )
    return bounds


def _slice(node: Node, before: Shape, after: Shape) -> Node:
    bounds = zip(*slice_bounds(before, node.inputs[1].data, node.inputs[2].data), before, after, strict=True)
    stretches = [
        (start, new) if size == -1 else _stretch(start, stop, old, new)
        for (start, stop, old, new), size in zip(bounds, node.inputs[2].data.flat, strict=True)
    ]
    starts, stops = np.transpose(stretches)
    return _with_constant(_with_constant(node, 1, starts), 2, stops - starts)


def _strided_slice(node: Node, before: Shape, after: Shape) -> Node:
    """Bounds that are masked, or that count from the end, suit any size already."""
    begin, end, strides = (list(integers(tensor.data, "bounds")) for tensor in node.inputs[1:])
    masks = {
        name: node.attrs[f"{name}_mask"] for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    }
    axis = 0
    for i, stride in enumerate(strides):
        has = {name for name, mask in masks.items() if mask >> i & 1}
        if "ellipsis" in has:
            axis += len(before) - (len(strides) - 1 - masks["new_axis"].bit_count())
        if has & {"ellipsis", "new_axis"}:
            continue
        old, new, axis = before[axis], after[axis], axis + 1
        start = 0 if "begin" in has else begin[i]
        if old == new:
            continue
        if "shrink_axis" in has:
            if start > 0:
                begin[i], end[i] = _stretch(start, start + 1, old, new)
        elif stride < 0 or node.attrs["offset"]:
            if not has >= {"begin", "end"}:
                raise QjaxError(
                    f"its bounds {begin[i]} and {end[i]} for a size of {old} say nothing of {new}"
                )
        elif "end" not in has and end[i] >= 0:
            if start < 0 or end[i] > old:
                end[i] += new - old if end[i] <= old else max(new - end[i], 0)
            else:
                begin[i], end[i] = _stretch(start, end[i], old, new)
    return _with_constant(_with_constant(node, 1, begin), 2, end)


def _gather(node: Node, before: Shape, after: Shape) -> Node:
    axis, indices = one_axis(node.attrs["axis"], len(before)), node.inputs[1].data
    if before[axis] == after[axis]:
        return node
    if indices.size != 1:
        raise QjaxError(
            f"it picks {indices.size} of {before[axis]} positions, which says nothing of {after[axis]}"
        )
    start, _ = _stretch(indices.item(), indices.item() + 1, before[axis], after[axis])
    return _with_constant(node, 1, np.full_like(indices, start))


def with_new_length(old: Node, node: Node, condition: Graph, body: Graph) -> tuple[Node, list[Graph]]:
    """A loop, and its subgraphs, with a step for each row of its resized operands, if it had one before."""
    pairs = zip(old.inputs, node.inputs, strict=True)
    lengths = {(a.shape[0], b.shape[0]) for a, b in pairs if a.shape[:1] != b.shape[:1]}
    if not lengths:
        return node, [condition, body]
    (before, after), *more = lengths

    def counts(tensors: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        scalars = (t for t in tensors if t.data is not None and t.dtype.kind == "i" and t.size == 1)
        return {
            t: dataclasses.replace(t, data=np.full_like(t.data, after)) for t in scalars if t.data == before
        }

    bounds = {**counts(condition.tensors), **counts(node.inputs)}
    if more or before < 3 or not bounds or counts(body.tensors):
        raise QjaxError(
            f"its steps are counted for a length of {before}, in a way that says nothing of {after}"
        )
    blanks = (t for t in node.inputs if t.data is not None and t.shape[:1] == (before,) and not t.data.any())
    results = {t: np.zeros((after, *t.shape[1:]), t.dtype) for t in blanks}
    changed = bounds | {t: dataclasses.replace(t, shape=x.shape, data=x) for t, x in results.items()}
    node = dataclasses.replace(node, inputs=tuple(changed.get(tensor, tensor) for tensor in node.inputs))
    return node, [condition.with_tensors(changed), body]
