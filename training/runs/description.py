"""All that decides a net's integers besides its parameters and statistics, in a form that can be stored."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np

from qjax.core.promotion import standard_promotion
from qjax.graph import Node, Tensor
from qjax.net.net import Net
from qjax.net.plan.plan import Plan
from qjax.ops.registry import OPERATORS
from qjax.typing import Array, PyTree

from .trees import made_up, made_up_like

TOLERANCE = 1e-5
"""Constants are computed in float, whose last bits depend on the machine."""


@dataclasses.dataclass(frozen=True)
class Description:
    target: str
    input_shapes: list[list[int]]
    formats: Mapping[str, str]
    """Of each range and each layer's weights."""
    layers: Mapping[str, str]
    constants: Mapping[str, list[float]]
    """Two sums of each constant, as it is for made-up parameters. They show a change in what the model keeps
    outside its parameters, such as a mask or weights that it closes over."""

    @classmethod
    def of(cls, net: Net) -> "Description":
        plan, stats = net.plan, net.stats
        values = {tensor: tensor.data for tensor in plan.graph.tensors if tensor.data is not None}
        neutral = net.with_stats({**stats, "model": made_up_like(stats["model"])})
        values |= constants_of(neutral)(made_up_like(net.params["model"]))
        return cls(
            net.target.name,
            [list(map(int, tensor.shape)) for tensor in plan.graph.inputs],
            dict(_formats(plan)),
            {node.outputs[0].name: _layer(node) for node in plan.graph.nodes},
            {tensor.name: _sums(value) for tensor, value in values.items()},
        )

    def difference(self, saved: "Description") -> str | None:
        """The first way in which this net would give other integers than the saved one."""
        found = next(self._differences(saved), None)
        if found and self.target != saved.target:
            return f"its target was {saved.target} and here is {self.target}, so that {found}"
        return found

    def _differences(self, saved: "Description") -> Iterator[str]:
        for name, here in self.formats.items():
            if saved.formats.get(name, here) != here:
                yield f"{name} was {saved.formats[name]}, and here is {here}"
        if self.input_shapes != saved.input_shapes:
            return  # At another resolution, windows and reshapes differ by right.
        for name in {**self.layers, **saved.layers}:
            there, here = (net.layers.get(name, "absent") for net in (saved, self))
            if there != here:
                yield f"the layer {name} was {there}, and here is {here}"
        for name, (size, signed) in self.constants.items():
            if not np.allclose(saved.constants.get(name, np.inf), (size, signed), 0, TOLERANCE * size):
                yield f"{name} comes from values that are not among the parameters, and those differ"


def constants_of(net: Net) -> Callable[[PyTree], dict[Tensor, np.ndarray]]:
    """From the model's parameters to the float constants that they give. It is compiled once."""

    @jax.jit
    def listed(model: PyTree) -> list[Array]:
        with standard_promotion():
            found = net.constants(model)
        return [found[tensor] for tensor in net.plan.sources]

    return lambda model: dict(zip(net.plan.sources, jax.device_get(listed(model)), strict=True))


def _formats(plan: Plan) -> Iterator[tuple[str, str]]:
    agreeing = " with a scale that suits Vela"
    for range_ in dict.fromkeys(plan.ranges.values()):
        text = range_.dtype.name
        if range_.fixed:
            text += f" fixed at scale {np.float32(range_.fixed[0])!s} and zero point {int(range_.fixed[1])}"
        yield range_.name, text + agreeing if range_.product_of else text
    must_agree = {bias.weights for bias in plan.biases.values() if bias.must_agree}
    for tensor, weights in plan.weights.items():
        low, high = weights.levels
        text = f"integers from {low} to {high}, per {'layer' if weights.axis is None else 'channel'}"
        yield tensor.name, text + agreeing if tensor in must_agree else text


def _layer(node: Node) -> str:
    defaults = OPERATORS[node.op].attrs
    operands = [tensor.name for tensor in node.inputs if tensor is not None]
    options = [
        f"{name}={json.dumps(np.asarray(value).tolist())}"
        for name, value in sorted(node.attrs.items())
        if name in defaults and not np.array_equal(value, np.asarray(defaults[name]))
    ]
    return f"{node.op}({', '.join(operands + options)})"


def _sums(values: np.ndarray) -> list[float]:
    flat = np.nan_to_num(np.asarray(values, np.float64).ravel(), posinf=1, neginf=-1)
    return [float(np.abs(flat).sum()), float(flat @ made_up("", flat.shape))]
