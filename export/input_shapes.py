"""The `input_shapes` argument of `export.load`, matched to the inputs of a model in any format."""

import numbers
from collections.abc import Mapping, Sequence
from typing import TypeAlias, cast

import numpy as np

from qjax.errors import QjaxError

from .tflite import limits

Shape: TypeAlias = tuple[int, ...]
OpenShape: TypeAlias = Sequence[int | None]
"""A shape in which None stands for a size that is left open."""
InputShapes: TypeAlias = (
    OpenShape | Sequence[OpenShape | None] | Mapping[str, OpenShape] | Mapping[int, OpenShape] | None
)


def resolve(
    input_shapes: InputShapes,
    names: Sequence[str],
    declared: Sequence[OpenShape],
    aliases: Mapping[str, int] | None = None,
) -> list[Shape]:
    """The shape that each input has: the one that is asked for, or else the declared one.

    An open first axis is the batch, and becomes 1. Any other open axis must be given a size.

    Args:
        input_shapes: One shape for a model of one input, a shape (or None) for each input in order, or a mapping
            from some inputs' names or positions to shapes. None or -1 in a shape keeps the declared size.
        names: The inputs' names.
        declared: The inputs' shapes in the file, with None for an open axis.
        aliases: Further names, each with the position of its input.
    """
    asked = by_position(input_shapes, names, aliases)
    shapes = [
        _merged(asked.get(i), name, own) for i, (name, own) in enumerate(zip(names, declared, strict=True))
    ]
    if unsized := {name: shape for name, shape in zip(names, shapes, strict=True) if None in shape}:
        example = ", ".join(f"{name!r}: {_text(shape)}" for name, shape in unsized.items())
        raise QjaxError(
            f"it leaves sizes of {', '.join(map(repr, unsized))} open, and an NPU needs them fixed\n"
            f"  fix: pass input_shapes={{{example}}} with a size for each ?, or --input-shape on the command line"
        )
    return cast(list[Shape], shapes)


def by_position(
    input_shapes: InputShapes, names: Sequence[str], aliases: Mapping[str, int] | None = None
) -> dict[int, OpenShape]:
    """The shapes that are asked for, under the positions of their inputs. See `resolve` for the arguments."""
    if input_shapes is None:
        return {}
    listed = ", ".join(map(repr, names))
    if isinstance(input_shapes, Mapping):
        positions = {**(aliases or {}), **{name: i for i, name in enumerate(names)}}
        asked: dict[int, OpenShape] = {}
        for key, shape in input_shapes.items():
            position = positions.get(key) if isinstance(key, str) else key
            if position is None or not _is_integer(position) or not 0 <= position < len(names):
                raise QjaxError(f"input_shapes has the key {key!r}, and the model's inputs are {listed}")
            if position in asked:
                raise QjaxError(f"input_shapes gives two shapes for the input {names[position]!r}")
            asked[int(position)] = _sizes(shape, names[position])
        return asked
    items = _items(input_shapes)
    if items is None:
        raise QjaxError(
            f"input_shapes is {input_shapes!r}, and must be a shape such as (1, 96, 96, 3), a list of shapes, "
            "or a dict from the inputs' names to shapes"
        )
    if any(isinstance(item, numbers.Number) for item in items):
        items = [items]
    if len(items) != len(names):
        raise QjaxError(
            f"input_shapes has {len(items)} shape(s), and the model has {len(names)} input(s): {listed}\n"
            "  fix: give a shape for each, or a dict from some of their names to shapes"
        )
    return {i: _sizes(shape, names[i]) for i, shape in enumerate(items) if shape is not None}


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _items(value: object) -> list[object] | None:
    if isinstance(value, np.ndarray):
        return value.tolist() if value.ndim else None
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str | bytes) else None


def _sizes(shape: object, name: str) -> OpenShape:
    items = _items(shape)
    if items is not None and all(size is None or _is_integer(size) for size in items):
        sizes = [None if size is None or size == -1 else int(cast(int, size)) for size in items]
        if all(size is None or size > 0 for size in sizes):
            return sizes
    raise QjaxError(f"input_shapes gives {shape!r} for {name!r}, and a shape is a tuple of positive integers")


def _merged(asked: OpenShape | None, name: str, declared: OpenShape) -> tuple[int | None, ...]:
    if asked is None:
        asked = declared
    if len(asked) != len(declared):
        fix = f"\n  fix: put the batch first: {_text((1, *asked))}" if len(asked) == len(declared) - 1 else ""
        raise QjaxError(
            f"input_shapes gives {_text(asked)} for {name!r}, which has {len(declared)} axes: {_text(declared)}{fix}"
        )
    sizes = [own if size is None else size for size, own in zip(asked, declared, strict=True)]
    if sizes and sizes[0] is None:
        sizes[0] = 1
    limits.require_shape([1 if size is None else size for size in sizes], f"the input {name!r}")
    return tuple(sizes)


def _text(shape: OpenShape) -> str:
    return str(tuple(shape)).replace("None", "?")
