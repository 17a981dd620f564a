"""From a float ONNX file to a float graph."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from qjax.errors import QjaxError
from qjax.frontend import stepwise
from qjax.graph import Graph

from ..input_shapes import InputShapes, Shape, by_position, resolve
from ..tflite import limits
from .files import open_model, parts
from .naming import named
from .operators import Unsupported
from .operators.elementwise import held_type
from .program import Program
from .reference import Reference

Inputs = Sequence[onnx.ValueInfoProto]
_HALF_PRECISION = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def read(path: Path, input_shapes: InputShapes = None) -> Graph:
    """The float graph of one sample, with the file's names and layouts. It has been held to ONNX Runtime.

    Args:
        path: An ONNX file. Its external data must lie in the same folder, or below it.
        input_shapes: As in `export.load`.
    """
    model = open_model(path)
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [x for x in model.graph.input if x.name not in constants]
    names, open_batch = [x.name for x in inputs], _open_batch(inputs)
    if not names or len(set(names)) < len(names) or not all(name and isinstance(name, str) for name in names):
        raise QjaxError("it is damaged: it needs at least one input, and each needs a name of its own")
    asked = by_position(input_shapes, names)
    declared = [_declared(x, open_batch.get(x.name), len(asked.get(i, ()))) for i, x in enumerate(inputs)]
    wanted = dict(zip(names, resolve(input_shapes, names, declared), strict=True))

    # A file may spell its batch out in its reshapes, so a batch of 1 is got from the batch that it has.
    own = {
        n: (d[0] or 1, *s[1:]) if s[:1] == (1,) else s
        for (n, s), d in zip(wanted.items(), declared, strict=True)
    }
    shapes, (program, steps) = own, _traced(model, inputs, own)
    if (single := _for_one_sample(steps, own)) is not None:
        steps = single
    elif own != wanted:
        shapes, (program, steps) = wanted, _traced(model, inputs, wanted)

    low_precision = any(
        tensor.data_type in _HALF_PRECISION for tensor in parts(model.graph, onnx.TensorProto)
    )
    assembled = steps.assembled(low_precision)
    limits.require(len(assembled.graph.nodes), limits.OPERATORS, "the count of operators")
    graph = named(assembled, [str(y.name) for y in model.graph.output], program.constants)
    reference = Reference(model, inputs, low_precision)
    sample = reference.require_equal(graph, shapes, assembled.masks)
    if open_batch and not any(shape[0] for shape in asked.values() if shape):
        reference.require_independent_samples(sample, open_batch)
    return graph


def _open_batch(inputs: Inputs) -> dict[str, int]:
    """For each input, the open axis that is its batch: the first, or one that has the name of another's first."""
    sizes = {x.name: x.type.tensor_type.shape.dim for x in inputs}
    axes = {name: 0 for name, own in sizes.items() if own and own[0].dim_value <= 0}
    symbols = {sizes[name][0].dim_param for name in axes} - {""}
    others = {
        name: axis
        for name, own in sizes.items()
        for axis, size in enumerate(own)
        if size.dim_param in symbols
    }
    return others | axes


def _declared(x: onnx.ValueInfoProto, batch_axis: int | None, asked_rank: int) -> list[int | None]:
    if not x.type.HasField("tensor_type"):
        raise QjaxError(f"its input {x.name!r} is no tensor: export the model with tensors for inputs")
    if not x.type.tensor_type.HasField("shape"):
        if not asked_rank:
            raise QjaxError(f"it gives no shape for its input {x.name!r}\n  fix: give one in input_shapes")
        return [None] * asked_rank
    sizes = [size.dim_value if size.dim_value > 0 else None for size in x.type.tensor_type.shape.dim]
    return [1 if axis and axis == batch_axis else size for axis, size in enumerate(sizes)]


def _traced(
    model: onnx.ModelProto, inputs: Inputs, shapes: Mapping[str, Shape]
) -> tuple[Program, stepwise.Steps]:
    terms = {}
    for x in inputs:
        try:
            terms[x.name] = stepwise.new_input(
                x.name, shapes[x.name], held_type(x.type.tensor_type.elem_type)
            )
        except (Unsupported, ValueError):
            raise QjaxError(f"its input {x.name!r} must hold real numbers, integers or booleans") from None
    program = Program(model)
    return program, program.run(terms)


def _for_one_sample(steps: stepwise.Steps, shapes: Mapping[str, Shape]) -> stepwise.Steps | None:
    """None unless the first input's first axis is a batch of several samples."""
    size = next(iter(shapes.values()))[:1]
    if size in ((), (1,)):
        return None
    return steps.for_one_sample({name: s.index(*size) for name, s in shapes.items() if size[0] in s}, *size)
