"""A whole model as a list of nodes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from . import execute
from .ir import Node, Tensor
from .passes import folding
from .state import Memory
from .verify import verify, verify_runnable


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
    rewrites: tuple[Any, ...] = ()
    signatures: tuple[Signature, ...] = ()
    metadata: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    description: str = ""
    subgraphs: tuple["Graph", ...] = ()
    """What IF, WHILE and CALL_ONCE run. They count from 1, since this graph is number 0."""
    attachments: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    """Files that travel with the model, such as its labels."""

    def __post_init__(self) -> None:
        for field in ("inputs", "outputs", "nodes", "subgraphs"):
            object.__setattr__(self, field, tuple(getattr(self, field)))

    def __repr__(self) -> str:
        return f"Graph({len(self.nodes)} operators, inputs={list(self.inputs)}, outputs={list(self.outputs)})"

    def __call__(self, *inputs: Any) -> Any:
        """One array for one output, else a tuple. A streaming model starts from its initial state."""
        outputs = self._compiled(*execute.accept_inputs(self.inputs, inputs))
        return outputs[0] if len(outputs) == 1 else outputs

    def init_state(self, batch_size: int = 1) -> dict[str, jax.Array]:
        """What a streaming model remembers before its first frame, with one row for each stream.

        ```python
        state, outputs = jax.lax.scan(graph.step, graph.init_state(), frames)
        ```
        """
        self.verify()
        return execute.initial_state(self, batch_size)

    def step(self, state: Mapping[str, Any], *inputs: Any) -> tuple[dict[str, jax.Array], Any]:
        """The state after one frame, and the outputs. A state of one row serves a batch of any size."""
        step, arrays = self._compiled_step, execute.accept_inputs(self.inputs, inputs)
        state, outputs = step(execute.accept_state(self, state, arrays), *arrays)
        return dict(state), outputs[0] if len(outputs) == 1 else outputs

    def verify(self) -> None:
        """Raise a `QjaxError` that names the first malformed node. Running and saving do this first."""
        _ = self._verified

    @functools.cached_property
    def _verified(self) -> None:
        verify(self)

    def _jitted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.verify()
        verify_runnable(self, self.nodes)
        return jax.jit(functools.partial(function, self), inline=True)

    @functools.cached_property
    def _compiled(self) -> Callable[..., tuple[Any, ...]]:
        return self._jitted(execute.run)

    @functools.cached_property
    def _compiled_step(self) -> Callable[..., tuple[Any, Any]]:
        return self._jitted(execute.step)

    @functools.cached_property
    def memory(self) -> Memory:
        """The entries of the state. A model that does not stream has none."""
        return Memory(self)

    @functools.cached_property
    def folded(self) -> dict[Tensor, Tensor]:
        """The constant that each result of shape arithmetic equals."""
        return folding.folded_tensors(self)

    @functools.cached_property
    def variables(self) -> tuple[Tensor, ...]:
        """The tensors that keep their values between calls."""
        buffers = {tensor for node in self.nodes if node.op == "CIRCULAR_BUFFER" for tensor in node.outputs}
        return tuple(t for t in self.tensors if (t.variable or t in buffers) and t not in self.inputs)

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
