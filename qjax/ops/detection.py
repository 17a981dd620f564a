"""TFLite_Detection_PostProcess: decodes an SSD's boxes, and keeps the best of those that overlap.

The results are boxes, classes, scores and a count. Slots beyond the count, which the runtimes leave
unwritten, are zero. Of equal scores, the lower index comes first.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.operator import Call, Family
from ..core.qarray import QArray
from ..errors import QjaxError
from ..fixedpoint.scales import fence
from ..typing import Array
from .custom import custom_option
from .registry import define

MOST_DETECTIONS = 2**16


def _precise(x: Array) -> Array:
    """float64 wherever the device's result is computed, and float32 for its shape or gradient."""
    return jnp.asarray(x).astype(jax.dtypes.canonicalize_dtype(np.float64))


def _rounded(x: Array) -> Array:
    """The float32 nearest to one operation's result. XLA's own float32 would fuse neighbouring ones."""
    return _precise(fence(x.astype(np.float32)))


def _decode(call: Call, encodings: Array, anchors: Array) -> Array:
    """From offsets (y, x, height, width) against anchors to corners (top, left, bottom, right)."""
    scales = np.array([custom_option(call.attrs, f"{part}_scale") for part in "yxhw"], np.float32)
    offsets = _precise(encodings[:, :4]) / fence(_precise(np.broadcast_to(scales, anchors.shape)))
    anchor_centres, sizes = jnp.split(_precise(anchors), 2, axis=1)
    centres = _rounded(offsets[:, :2] * sizes + anchor_centres)
    halves = _rounded(jnp.exp(offsets[:, 2:]) * sizes / 2)
    return _rounded(jnp.concatenate([centres - halves, centres + halves], axis=1))


def _area(low: Array, high: Array) -> Array:
    sides = jnp.maximum(_rounded(high - low), 0)
    return _rounded(sides[..., 0] * sides[..., 1])


def _suppress(call: Call, boxes: Array, scores: Array, count: int) -> tuple[Array, Array]:
    """Up to `count` boxes, best first, that overlap no better one too much: indices, and which exist."""
    least, most_overlap = (
        np.float32(custom_option(call.attrs, f"nms_{name}_threshold")) for name in ("score", "iou")
    )
    if not 0 < most_overlap <= 1:
        raise QjaxError(f"nms_iou_threshold is {most_overlap}, and must be above 0 and at most 1")
    low, high = jnp.split(boxes, 2, axis=1)
    areas = _area(low, high)

    def pick(active: jax.Array, _: None) -> tuple[jax.Array, tuple[Array, Array]]:
        best = lax.argmax(jnp.where(active, scores, -np.inf), 0, np.int32)
        shared = _area(jnp.maximum(low, low[best]), jnp.minimum(high, high[best]))
        overlap = _rounded(shared / _rounded(_rounded(areas + areas[best]) - shared))
        return active.at[best].set(False) & ~(overlap > most_overlap), (best, active[best])

    return lax.scan(pick, jnp.asarray(scores >= least), length=count)[1]


def _per_class(call: Call, boxes: Array, scores: Array, count: int) -> tuple[Array, ...]:
    each = min(int(custom_option(call.attrs, "detections_per_class", 100)), count)
    if not 0 < each * scores.shape[1] <= MOST_DETECTIONS * 256:
        raise QjaxError(f"it cannot keep {each} detections for each of {scores.shape[1]} classes")
    rows, found = jax.vmap(lambda column: _suppress(call, boxes, column, each), 1)(scores)
    classes, rows, found = np.arange(scores.shape[1]).repeat(each), rows.ravel(), found.ravel()
    order = jnp.argsort(jnp.where(found, -scores[rows, classes], np.inf), stable=True)[:count]
    return rows[order, None], jnp.asarray(classes)[order, None], found[order]


def _over_all_classes(call: Call, boxes: Array, scores: Array, count: int, labels: int) -> tuple[Array, ...]:
    rows, found = _suppress(call, boxes, scores.max(axis=1), count)
    return rows[:, None], lax.top_k(scores[rows], min(labels, scores.shape[1]))[1], found


def _detect(call: Call, encodings: Array, scores: Array, anchors: Array) -> tuple[Array, ...]:
    count, labels, class_count = (
        int(custom_option(call.attrs, name))
        for name in ("max_detections", "max_classes_per_detection", "num_classes")
    )
    if min(count, labels, class_count) < 1 or count * labels > MOST_DETECTIONS:
        raise QjaxError(f"it cannot give {count} detections with {labels} of {class_count} classes each")
    if not (
        encodings.ndim == scores.ndim == 3
        and encodings.shape[:2] == scores.shape[:2] == (1, anchors.shape[0])
        and anchors.shape[1:] == (4,)
        and encodings.shape[2] >= 4
        and scores.shape[2] - class_count in (0, 1)
    ):
        raise QjaxError(
            f"boxes {encodings.shape}, scores {scores.shape} and anchors {anchors.shape} must have the shapes"
            f" (1, n, 4), (1, n, {class_count} or {class_count + 1}) and (n, 4)"
        )
    boxes, scores = _decode(call, encodings[0], anchors), jnp.asarray(scores[0, :, -class_count:])
    fixed = lax.stop_gradient((boxes, scores))
    if custom_option(call.attrs, "use_regular_nms", False):
        rows, classes, found = _per_class(call, *fixed, count)
        width = 1
    else:
        rows, classes, found = _over_all_classes(call, *fixed, count, labels)
        width = labels
    rows = jnp.broadcast_to(rows, classes.shape)

    def in_slots(values: Array) -> Array:
        values = jnp.where(found.reshape(-1, *[1] * (values.ndim - 1)), values, 0).astype(np.float32)
        rest = [(0, 0)] * (values.ndim - 2)
        values = jnp.pad(values, [(0, 0), (0, width - values.shape[1]), *rest]).reshape(-1, *values.shape[2:])
        return jnp.pad(values, [(0, count * labels - len(values)), *rest])[None]

    total = found.sum(keepdims=True).astype(np.float32)
    return in_slots(boxes[rows]), in_slots(classes), in_slots(scores[rows, classes]), total


def _detect_quantized(call: Call, *operands: Array) -> tuple[Array, ...]:
    pairs = zip(operands, call.inputs, strict=True)
    return _detect(call, *(fence(QArray(x, spec.scale, spec.zero_point).to_float()) for x, spec in pairs))


define(
    "TFLite_Detection_PostProcess",
    _detect,
    _detect_quantized,
    attrs={"custom_options": b""},
    family=Family.OTHER,
    result_kinds=("biuf",),
)
