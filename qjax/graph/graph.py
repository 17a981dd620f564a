"""A whole model as a list of nodes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from . import execute
from .ir import Node, Tensor


@dataclasses.dataclass(frozen=True)
class Signature:
    """The names by which LiteRT's signature runner knows the inputs and outputs, with their positions."""

    key: str
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A model that computes what the device computes.

    ```python
    graph = qjax.export.load("model.tflite")
    yq = jax.jit(graph)(graph.inputs[0].quantize(x))
    ```

    Shapes are those of one sample, and a call takes any batch size along axis 0.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    """In the order in which they run."""
    name: str = "main"
    arithmetic: str = "tflm"
    target: Any = None
    """What it was traced for. A loaded graph has none."""
    signatures: tuple[Signature, ...] = ()
    metadata: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    description: str = ""

    def __post_init__(self) -> None:
        for field in ("inputs", "outputs", "nodes"):
            object.__setattr__(self, field, tuple(getattr(self, field)))

    def __repr__(self) -> str:
        return f"Graph({len(self.nodes)} operators, inputs={list(self.inputs)}, outputs={list(self.outputs)})"

    def __call__(self, *inputs: Any) -> Any:
        """One array for one output, else a tuple."""
        outputs = self._compiled(*execute.accept_inputs(self.inputs, inputs))
        return outputs[0] if len(outputs) == 1 else outputs

    @functools.cached_property
    def _compiled(self) -> Callable[..., tuple[Any, ...]]:
        return jax.jit(functools.partial(execute.run, self), inline=True)

    @functools.cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """Every tensor, once, in order of first use."""
        used = (tensor for node in self.nodes for tensor in (*node.inputs, *node.outputs) if tensor)
        return tuple(dict.fromkeys((*self.inputs, *used, *self.outputs)))

    @functools.cached_property
    def producers(self) -> dict[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    @functools.cached_property
    def consumers(self) -> dict[Tensor, list[Node]]:
        consumers: dict[Tensor, list[Node]] = {tensor: [] for tensor in self.tensors}
        for node in self.nodes:
            for tensor in dict.fromkeys(filter(None, node.inputs)):
                consumers[tensor].append(node)
        return consumers

    def replace(self, **changes: Any) -> "Graph":
        return dataclasses.replace(self, **changes)

    def with_tensors(self, replacements: Mapping[Tensor, Tensor]) -> "Graph":
        """The same graph over other tensors."""

        def swapped(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(replacements.get(tensor, tensor) for tensor in tensors)

        nodes = [
            dataclasses.replace(n, inputs=swapped(n.inputs), outputs=swapped(n.outputs)) for n in self.nodes
        ]
        return self.replace(inputs=swapped(self.inputs), outputs=swapped(self.outputs), nodes=nodes)
