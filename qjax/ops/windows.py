"""The geometry of a window that slides over the height and width of an NHWC array."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from ..core.operator import Call, Spec
from ..errors import QjaxError
from ..typing import Array
from .axes import require_nhwc

Pair = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Window:
    image: Sequence[int]
    """Like the next three, a height and a width."""
    size: Sequence[int]
    stride: Pair
    dilation: Pair
    same: bool

    @classmethod
    def of(cls, call: Call, x: Array | Spec, size: Sequence[int]) -> "Window":
        require_nhwc(x)
        if call["padding"] not in ("SAME", "VALID"):
            raise QjaxError(f"the padding is {call['padding']!r}, and must be 'SAME' or 'VALID'")
        dilation = call.attrs.get("dilation", (1, 1))
        if min(*size, *call["stride"], *dilation) < 1:
            raise QjaxError(
                f"window {size}, stride {call['stride']} and dilation {dilation} must be positive"
            )
        window = cls(x.shape[1:3], size, call["stride"], dilation, call["padding"] == "SAME")
        if min(window.output) < 1:
            raise QjaxError(f"a window that spans {window.span} does not fit an image of {window.image}")
        return window

    @property
    def span(self) -> Pair:
        height, width = ((size - 1) * step + 1 for size, step in zip(self.size, self.dilation, strict=True))
        return height, width

    @property
    def output(self) -> Pair:
        height, width = (
            -(-(image if self.same else image - span + 1) // stride)
            for image, span, stride in zip(self.image, self.span, self.stride, strict=True)
        )
        return height, width

    @property
    def padding(self) -> list[Pair]:
        """Before and after, for height and width. An odd total puts more after."""
        sides = zip(self.output, self.stride, self.span, self.image, strict=True)
        totals = (max((output - 1) * stride + span - image, 0) for output, stride, span, image in sides)
        return [(total // 2, total - total // 2) for total in totals]

    def pad(self, x: Array, fill: Array | int) -> Array:
        if self.padding == [(0, 0), (0, 0)]:
            return x
        widths = [(0, 0, 0), *((before, after, 0) for before, after in self.padding), (0, 0, 0)]
        return lax.pad(x, jnp.asarray(fill).astype(x.dtype), widths)

    def shifts(self, padded: Array, axis: int) -> list[Array]:
        """For each row (axis 1) or column (axis 2) of the window: what lies under it at each output."""
        side = axis - 1
        stride, length = self.stride[side], (self.output[side] - 1) * self.stride[side] + 1
        starts = range(0, self.span[side], self.dilation[side])
        return [lax.slice_in_dim(padded, start, start + length, stride, axis) for start in starts]

    def shifted_copies(self, x: Array, fill: Array | int) -> list[Array]:
        """For each element of the window, row by row: what lies under it at every output position."""
        return [copy for row in self.shifts(self.pad(x, fill), 1) for copy in self.shifts(row, 2)]

    def patch_rows(self, x: Array, fill: Array | int) -> list[Array]:
        """For each row of the window: its shifted copies of `x`, joined along the channels.

        Joining the columns first copies longer runs than joining all copies at once, at twice the speed.
        """
        return self.shifts(jnp.concatenate(self.shifts(self.pad(x, fill), 2), axis=3), 1)
