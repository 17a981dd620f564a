"""A whole model as a list of nodes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from numpy.typing import ArrayLike

from ..typing import Array
from .batches import accept_inputs, accept_state
from .cutting import Places, cut
from .dataflow import Dataflow
from .execute import Executor
from .expand import runnable
from .state import Memory
from .verify import verify, verify_runnable


@dataclasses.dataclass(frozen=True)
class Signature:
    """The names by which LiteRT's signature runner knows the inputs and outputs, with their positions."""

    key: str
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph(Dataflow):
    """A model that computes what the device computes.

    ```python
    graph = qjax.export.load("model.tflite")
    yq = jax.jit(graph)(graph.inputs[0].quantize(x))
    ```

    Shapes are those of one sample, and a call takes any batch size along axis 0.

    Args:
        inputs: The tensors that a call takes.
        outputs: The tensors that it returns.
        nodes: In the order in which they run.
        name: Its name in a file.
        arithmetic: Whose rounding it follows where the runtimes differ: "tflm" or "litert".
        subgraphs: What IF, WHILE and CALL_ONCE run. They count from 1, since this graph is number 0.
        target: The `Target` that it was traced for. A loaded graph has none.
        rewrites: What was changed to fit that target.
        signatures: The names by which LiteRT's signature runner calls it.
        metadata: The named buffers of its file.
        description: The description in its file.
        attachments: Files that travel with the model, such as its labels.
    """

    # Targets are defined in terms of graphs, so their types cannot be named here.
    target: Any = None
    rewrites: tuple[Any, ...] = ()
    signatures: tuple[Signature, ...] = ()
    metadata: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    description: str = ""
    attachments: Mapping[str, bytes] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Graph({len(self.nodes)} operators, inputs={list(self.inputs)}, outputs={list(self.outputs)})"

    def __getstate__(self) -> dict[str, object]:
        # Pickle cannot hold the compiled functions, and they are made again when they are needed.
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __call__(self, *inputs: ArrayLike) -> Any:
        """One array for one output, else a tuple. A streaming model starts from its initial state.

        Args:
            inputs: One batch for each of `graph.inputs`, in that tensor's type.
        """
        outputs = self._compiled(*accept_inputs(self.inputs, inputs))
        return outputs[0] if len(outputs) == 1 else outputs

    def init_state(self, batch_size: int = 1) -> dict[str, jax.Array]:
        """What a streaming model remembers before its first frame.

        ```python
        state, outputs = jax.lax.scan(graph.step, graph.init_state(), frames)
        ```

        Args:
            batch_size: The number of streams. Each has a row in every entry.
        """
        graph = self._expanded or self
        return Executor(graph, graph.memory).initial_state(batch_size)

    def step(self, state: Mapping[str, Array], *inputs: ArrayLike) -> tuple[dict[str, jax.Array], Any]:
        """The state after one frame, and the outputs as a call gives them.

        ```python
        state, y = graph.step(state, frame)
        ```

        Args:
            state: From `init_state` or the last step. A state of one row serves a batch of any size.
            inputs: As in a call, with one frame of each stream.
        """
        step, arrays = self._compiled_step, accept_inputs(self.inputs, inputs)
        new_state, outputs = step(accept_state(self, (self._expanded or self).memory, state, arrays), *arrays)
        return new_state, outputs[0] if len(outputs) == 1 else outputs

    def cut(self, outputs: Places, inputs: Places | None = None) -> "Graph":
        """The part of the graph between the named tensors or layers, which computes the same values.

        ```python
        backbone = graph.cut("model/flatten/Reshape")
        head = graph.cut(graph.outputs, inputs="model/flatten/Reshape")
        ```

        A layer's name, short or full, stands for its results. A part of a streaming model keeps the state
        that it reads. The file's signatures, metadata and labels describe the whole, and are left behind.

        Args:
            outputs: A name or a tensor, or several: what the part returns.
            inputs: The same, for what it takes. Left out, they are those of the graph's inputs that it needs.
        """
        self.verify()
        part = cut(self, outputs, inputs)
        layers = {node.name for node in part.nodes}
        return part.replace(
            rewrites=tuple(rewrite for rewrite in self.rewrites if rewrite.name in layers),
            subgraphs=[called.replace(signatures=()) for called in part.subgraphs],
            signatures=(),
            metadata={},
            attachments={},
        )

    def verify(self) -> None:
        """Raise a `QjaxError` that names the first malformed node. Running and saving do this first."""
        _ = self._verified

    @functools.cached_property
    def memory(self) -> Memory:
        """The entries of the state. A model that does not stream has none."""
        return Memory(self._twin)

    @functools.cached_property
    def _twin(self) -> "Graph":
        """The same nodes, for what this graph caches to refer to. A cycle would delay freeing its weights."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    @functools.cached_property
    def _verified(self) -> Memory:
        verify(self)
        return self.memory  # Finding the entries checks the use of variables and subgraphs.

    @functools.cached_property
    def _expanded(self) -> "Graph | None":
        """What runs in its place, if it has hybrid or sparse weights, or loops whose shapes change."""
        self.verify()
        expanded = runnable(self)
        return None if expanded is self else expanded

    def _executor(self) -> Executor:
        if self._expanded is not None:
            return self._expanded._executor()
        verify_runnable(self, self.nodes)
        return Executor(self._twin, self.memory)

    @functools.cached_property
    def _compiled(self) -> Callable[..., tuple[jax.Array, ...]]:
        return jax.jit(self._executor().run, inline=True)

    @functools.cached_property
    def _compiled_step(self) -> Callable[..., tuple[dict[str, jax.Array], tuple[jax.Array, ...]]]:
        return jax.jit(self._executor().step, inline=True)
