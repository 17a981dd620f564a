"""Reshapes, transposes and broadcasts that have not been carried out.

A view says where each element of a term lies in a tensor. Data moves only when an operator needs an order
that it does not have, so a channels-first model is transposed once on the way in and once on the way out.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax

from ...graph import Tensor
from ..jaxpr.moves import expand, reshape, transpose
from ..jaxpr.terms import Shape, Term, long_axes, squeezed


class Run(NamedTuple):
    """`size` elements, `stride` apart in the tensor. A stride of 0 repeats one element."""

    size: int
    stride: int


Frame = list[int | None]
"""For each axis of a tensor, the axis of the term that it holds, or None for a spare axis of size 1."""


def merged(runs: Iterable[Run]) -> list[Run]:
    result: list[Run] = []
    for run in runs:
        if result and result[-1].stride == run.size * run.stride:
            result[-1] = Run(result[-1].size * run.size, run.stride)
        else:
            result.append(run)
    return result


def framed_shape(frame: Frame, shape: Shape) -> Shape:
    return tuple(1 if axis is None else shape[axis] for axis in frame)


def frame_order(frame: Frame, rank: int) -> list[int]:
    """All axes, in the order of the frame. Those that it leaves out have size 1."""
    return [axis for axis in range(rank) if axis not in frame] + [axis for axis in frame if axis is not None]


def constant_in_frame(term: Term, frame: Frame) -> Term:
    return reshape(transpose(term, frame_order(frame, term.ndim)), framed_shape(frame, term.shape))


@dataclasses.dataclass(frozen=True)
class View:
    tensor: Tensor
    axes: tuple[tuple[Run, ...], ...]
    """Each axis of the term as nested runs, outermost first. An axis of size 1 has none."""

    @classmethod
    def of(cls, tensor: Tensor, shape: Shape, order: Sequence[int] | None = None) -> "View":
        """`tensor` holds a term of `shape`, with its axes in `order`."""
        axes: list[tuple[Run, ...]] = [()] * len(shape)
        stride = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            if shape[axis] != 1:
                axes[axis] = (Run(shape[axis], stride),)
                stride *= shape[axis]
        return cls(tensor, tuple(axes))

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(run.size for run in runs) for runs in self.axes)

    @property
    def repeats(self) -> bool:
        return math.prod(self.shape) != self.tensor.size

    def runs(self, order: Iterable[int] | None = None) -> list[Run]:
        return list(itertools.chain(*(self.axes if order is None else (self.axes[axis] for axis in order))))

    def over(self, tensor: Tensor) -> "View":
        return View(tensor, self.axes)

    def transposed(self, order: Sequence[int]) -> "View":
        return View(self.tensor, tuple(self.axes[axis] for axis in order))

    def expanded(self, shape: Shape) -> "View":
        pairs = zip(self.axes, shape, strict=True)
        axes = tuple(runs if runs or size == 1 else (Run(size, 0),) for runs, size in pairs)
        return View(self.tensor, axes)

    def reshaped(self, shape: Shape) -> "View | None":
        """None if the new axes cut across runs, so that the data must move first."""
        for runs in (self.runs(), merged(self.runs())):
            if (axes := _regrouped(runs, shape)) is not None:
                return View(self.tensor, axes)
        return None

    def read(self, values: jax.Array) -> jax.Array:
        """The term's values, from the tensor's. The view must not repeat."""
        runs = self.runs()
        stored = sorted(runs, key=lambda run: -run.stride)
        split = values.reshape([run.size for run in stored])
        return split.transpose([stored.index(run) for run in runs]).reshape(self.shape)

    def written(self, values: jax.Array) -> jax.Array:
        """The tensor's values, from the term's. The view must not repeat."""
        runs = self.runs()
        order = sorted(range(len(runs)), key=lambda index: -runs[index].stride)
        return values.reshape([run.size for run in runs]).transpose(order).reshape(self.tensor.shape)

    def frame(self, needed: Iterable[int] = ()) -> Frame:
        """The layout that moves the least data, with a place even for `needed` axes of size 1."""
        shape = self.shape
        stored = [axis for axis in long_axes(shape) if any(run.stride for run in self.axes[axis])]
        stored.sort(key=lambda axis: -max(run.stride for run in self.axes[axis]))
        frame: Frame = list(stored)
        if tuple(shape[axis] for axis in stored) == squeezed(self.tensor.shape):
            frame = [None if size == 1 else stored.pop(0) for size in self.tensor.shape]
        for axis in sorted({*long_axes(shape), *needed} - set(frame)):
            earlier = [place for place, held in enumerate(frame) if held is not None and held < axis]
            place = max(earlier, default=0 if frame[:1] == [None] else -1) + 1
            if frame[place : place + 1] == [None]:
                frame[place] = axis
            elif len(frame) == 4 and frame[-1] is None:
                frame[-1] = axis
            else:
                frame.insert(place, axis)
        while len(frame) > 4 and None in frame:
            del frame[max(place for place, held in enumerate(frame) if held is None)]
        has_batch_axis = len(frame) >= 4 or (len(frame) > 1 and frame[0] is None)
        return frame if has_batch_axis else [None, *(frame or [None])]

    def stored_order(self) -> list[int]:
        return frame_order(self.frame(), len(self.axes))

    def along_channels(self, constant: Term, channels: int) -> Term | None:
        """A constant that broadcasts with the term, as one value for each of the tensor's innermost
        `channels` elements. None if it varies in any other direction."""
        if constant.size == 1:
            return expand(reshape(constant, (1,)), (channels,))
        runs = self.runs()
        varying = [size != 1 for size, axis in zip(constant.shape, self.axes, strict=True) for _ in axis]
        inner = [0 < run.stride < channels for run in runs]
        if math.prod(run.size for run, inside in zip(runs, inner, strict=True) if inside) != channels:
            return None
        if any(varies and not inside for varies, inside in zip(varying, inner, strict=True)):
            return None
        split = reshape(constant, [run.size if v else 1 for run, v in zip(runs, varying, strict=True)])
        split = expand(split, [run.size if inside else 1 for run, inside in zip(runs, inner, strict=True)])
        order = sorted(range(len(runs)), key=lambda index: -runs[index].stride)
        return reshape(transpose(split, order), (channels,))


def _regrouped(runs: Sequence[Run], shape: Shape) -> tuple[tuple[Run, ...], ...] | None:
    left, axes = list(runs), []
    for size in shape:
        axis = []
        while size != 1:
            run = left.pop(0)
            if run.size % size == 0 and run.size != size:
                left.insert(0, Run(run.size // size, run.stride))
                run = Run(size, run.stride * (run.size // size))
            if size % run.size:
                return None
            axis.append(run)
            size //= run.size
        axes.append(tuple(axis))
    return tuple(axes)
