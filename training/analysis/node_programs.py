"""One node at a time, for a chunk of samples: in float, backwards, and with the errors that it adds.

A whole model's program would take XLA longer to compile than all passes take to run. These programs depend
only on a node's operator, attributes and shapes, so a transformer's blocks, and a net planned again, share them.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from qjax.core.qarray import QArray
from qjax.fixedpoint.scales import namespace
from qjax.graph import Node, Tensor
from qjax.graph.interpret import float_spec, float_step, quantized_step
from qjax.net.plan.sharing import ScaleRules
from qjax.typing import Array

Format = tuple[Array, Array]
"""A scale and a zero point."""
Bounds = tuple[np.float32, np.float32]


def is_real(tensor: Tensor) -> bool:
    return float_spec(tensor).dtype.kind == "f"


def on_grid(tensor: Tensor, format_: Format, values: Array) -> Array:
    """The real numbers that `values` are rounded and clipped to."""
    return _steps(tensor, format_, values) * format_[0]


def _steps(tensor: Tensor, format_: Format, values: Array) -> Array:
    xp, (scale, zero_point) = namespace(values, *format_), format_
    low, high = (np.float32(limit) - zero_point.astype(np.float32) for limit in tensor.spec.limits)
    return xp.clip(xp.round(values / scale), low, high)


@dataclasses.dataclass(frozen=True)
class _Form:
    """A node without its weights, scales and names. As a static argument it finds the compiled program."""

    key: Hashable
    node: Node = dataclasses.field(compare=False)
    constants: tuple[Tensor, ...] = dataclasses.field(compare=False)
    computed: tuple[Tensor, ...] = dataclasses.field(compare=False)

    def in_float(self, constants: Sequence[Array], computed: Sequence[Array]) -> list[Array]:
        values = dict(zip((*self.constants, *self.computed), (*constants, *computed), strict=True))
        operands = [None if t is None else values.get(t, t.data) for t in self.node.inputs]
        return list(float_step(self.node, operands))


class NodePrograms:
    """Activations have an axis of samples before their tensor's own shape."""

    def __init__(
        self, node: Node, frozen: Node, constants: Mapping[Tensor, Array], rules: ScaleRules, arithmetic: str
    ) -> None:
        """`frozen` is the node with its scales and integers, and `constants` has the float values."""
        self.node, self._arithmetic = node, arithmetic
        given = [i for i, t in enumerate(node.inputs) if t and not _is_compiled_in(node, i)]
        fixed = [i for i in given if node.inputs[i].data is not None]
        live = [i for i in given if node.inputs[i].data is None]
        self.computed = [node.inputs[i] for i in live]
        self._fixed = [node.inputs[i] for i in fixed]
        self._values = [constants[tensor] for tensor in self._fixed]
        self._integers = [frozen.inputs[i].holding(frozen.inputs[i].data) for i in fixed]
        self._formats = [format_of(t) for t in (*(frozen.inputs[i] for i in live), *frozen.outputs)]
        self.rounds_constants = any(frozen.inputs[i].scale is not None for i in fixed)
        same_step = node.operator.rounds_operand and frozen.inputs[0].scale == frozen.output.scale
        self._keeps_grid = bool(rules.keeps_scale(node) or same_step)
        only_moves = node.operator.keeps_scale and node.operator.integer is None
        self.rounds_result = not only_moves and any(tensor.scale is not None for tensor in node.outputs)

        inputs = [
            None if t is None else _bare(t, keep_data=i not in given) for i, t in enumerate(node.inputs)
        ]
        bare = dataclasses.replace(node, inputs=tuple(inputs), outputs=tuple(map(_bare, node.outputs)))
        key = node.op, repr(node.attrs), *map(_description, (*bare.inputs, *bare.outputs)), tuple(fixed)
        self._form = _Form(key, bare, *(tuple(bare.inputs[i] for i in part) for part in (fixed, live)))

    def forward(
        self,
        computed: Sequence[Array],
        size: int,
        bounds: Sequence[Bounds] | None = None,
        replaced: Mapping[Tensor, Array] | None = None,
    ) -> list[Array]:
        """The float results, held within `bounds`, and with some constants `replaced`."""
        bounds = bounds or [(np.float32(-np.inf), np.float32(np.inf))] * len(self.node.outputs)
        values = list(map(replaced.get, self._fixed, self._values)) if replaced else self._values
        return _forward(self._form, size, values, list(computed), list(bounds))

    def backward(self, computed: Sequence[Array], gradients: Sequence[Array | None]) -> list[Array | None]:
        """The gradient of each real operand from those of the results. Gradients have an axis of probes first."""
        return _backward(self._form, self._values, list(computed), list(gradients))

    def constants_error(self, computed: Sequence[Array], results: Sequence[Array]) -> list[np.ndarray | None]:
        """What rounding its weights, bias and other constants adds to each real result."""
        rounded = {t: np.asarray(q.to_float()) for t, q in zip(self._fixed, self._integers, strict=True)}
        return self.error_with(rounded, computed, results)

    def error_with(
        self, replaced: Mapping[Tensor, Array], computed: Sequence[Array], results: Sequence[Array]
    ) -> list[np.ndarray | None]:
        rows = zip(
            self.node.outputs,
            self.forward(computed, len(results[0]), replaced=replaced),
            results,
            strict=True,
        )
        return [difference(found, wanted) if is_real(tensor) else None for tensor, found, wanted in rows]

    def result_error(self, computed: Sequence[Array], results: Sequence[Array]) -> list[Array | None]:
        """What rounding, clipping and the device's own arithmetic add to each quantized result."""
        arguments = self._integers, self._formats, list(computed), list(results)
        return _result_error(self._form, self._arithmetic, self._keeps_grid, *arguments)


def difference(found: Array, wanted: Array) -> np.ndarray:
    """Without the infinite values of masks, which saturate on purpose."""
    with np.errstate(invalid="ignore"):
        error = np.asarray(found, np.float32) - np.asarray(wanted, np.float32)
    return np.nan_to_num(error, copy=False, posinf=0, neginf=0)


def format_of(tensor: Tensor) -> Format | None:
    return None if tensor.scale is None else (tensor.spec.scale, tensor.spec.zero_point)


def _is_compiled_in(node: Node, position: int) -> bool:
    """Shapes, axes and indices are part of the program."""
    tensor = node.inputs[position]
    return tensor.data is not None and (position in node.operator.static or not is_real(tensor))


def _bare(tensor: Tensor, keep_data: bool = False) -> Tensor:
    if keep_data:
        return tensor
    return Tensor(tensor.name, tensor.shape, tensor.dtype, None if tensor.scale is None else 1.0)


def _description(tensor: Tensor | None) -> Hashable:
    if tensor is None:
        return None
    return tensor.shape, tensor.dtype, tensor.scale, None if tensor.data is None else tensor.data.tobytes()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(
    form: _Form, size: int, constants: list[Array], computed: list[Array], bounds: list[Bounds]
) -> list[Array]:
    results = jax.vmap(form.in_float, (None, 0), axis_size=size)(constants, computed)
    # An error can take an operand out of its function's domain, where the device gives some integer.
    return [
        jnp.clip(jnp.where(jnp.isnan(y), 0, y), *ends) if is_real(tensor) else y
        for tensor, y, ends in zip(form.node.outputs, results, bounds, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=0)
def _backward(
    form: _Form, constants: list[Array], computed: list[Array], gradients: list[Array | None]
) -> list[Array | None]:
    def results(real: list[Array | None]) -> list[Array | None]:
        operands = [x if given is None else given for x, given in zip(computed, real, strict=True)]
        found = jax.vmap(form.in_float, (None, 0))(constants, operands)
        return [None if gradient is None else y for y, gradient in zip(found, gradients, strict=True)]

    _, pull = jax.vjp(
        results, [x if is_real(t) else None for t, x in zip(form.computed, computed, strict=True)]
    )
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), jax.vmap(pull)(gradients)[0])


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _result_error(
    form: _Form,
    arithmetic: str,
    keeps_grid: bool,
    integers: list[QArray],
    formats: list[Format | None],
    computed: list[Array],
    results: list[Array],
) -> list[Array | None]:
    node, held_as = form.node, dict(zip((*form.computed, *form.node.outputs), formats, strict=True))

    def held(tensor: Tensor, x: Array) -> QArray:
        if (format_ := held_as[tensor]) is None:
            return QArray(x)
        return QArray(
            (_steps(tensor, format_, x).astype(np.int32) + format_[1]).astype(tensor.dtype), *format_
        )

    def error(tensor: Tensor, wanted: Array, ideal: Array, device: QArray) -> Array | None:
        if (format_ := held_as[tensor]) is None:
            return None
        if keeps_grid:  # Its operands were rounded to this grid already, by the layers that made them.
            found = device.to_float() - ideal
        else:
            # The kernel is compared on the operands that it got, so that their error is not laid at this node.
            found = on_grid(tensor, format_, wanted) - wanted
            found += device.to_float() - on_grid(tensor, format_, ideal)
        return jnp.where(jnp.isfinite(found), found, 0)

    def one_sample(computed: list[Array], results: list[Array]) -> list[Array | None]:
        operands = list(map(held, form.computed, computed))
        ideal = form.in_float([q.to_float() for q in integers], [q.to_float() for q in operands])
        values = dict(zip((*form.constants, *form.computed), (*integers, *operands), strict=True))
        specs = {t: t.spec for t in node.outputs}
        for tensor in node.outputs:
            if (format_ := held_as[tensor]) is not None:
                specs[tensor] = dataclasses.replace(tensor.spec, scale=format_[0], zero_point=format_[1])
        given = [None if t is None else values[t] if t in values else t.holding(t.data) for t in node.inputs]
        device = quantized_step(specs, arithmetic, differentiable=False)(node, given)
        return list(map(error, node.outputs, results, ideal, device))

    return jax.vmap(one_sample)(computed, results)
