"""A model on an emulated NPU."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from qjax import targets
from qjax.errors import QjaxError, QjaxWarning
from qjax.graph import Graph, Tensor, execute
from qjax.targets.definition import BY_OPERATOR, COMMAND_STREAM
from qjax.text import printable

from . import tflite
from .compilation import Model, TargetLike, as_graph, choose_target, run_vela
from .npu_operator import ETHOS_U, is_compiled, with_reshapes
from .schedule import Schedule, State

_MEMORY_AT_ONCE = 1 << 27
"""Bytes. A larger batch runs in groups."""


@dataclasses.dataclass(frozen=True)
class Difference:
    """The first tensor on which the emulated NPU and the graph disagree."""

    tensor: str
    op: str
    name: str
    """The layer that computes it."""
    source: str | None
    count: int
    """Of the `size` values of the whole batch."""
    size: int
    largest: float
    """In steps of the tensor's integers."""

    def __str__(self) -> str:
        place = "  ".join(part for part in (self.source, self.name, self.op) if part)
        found = f"{self.count:,} of {self.size:,} values differ, by up to {self.largest:g}"
        return printable(f"{place}: the first tensor to differ is {self.tensor}; {found}")


class Emulator:
    """What `emulate` returns. It is called like a graph, and gives NumPy arrays."""

    kind: str
    """Either "command stream" or "by operator"."""
    target: str
    assumptions: tuple[str, ...]
    """Arithmetic that the result depends on, and that nothing published defines for the silicon."""
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    cpu_operators: tuple[str, ...]
    """The operators that stay on the CPU."""

    def __init__(self, graph: Graph, target: targets.Target | None, options: Mapping[str, Any]) -> None:
        self._graph, self._target, self._options = graph, target, options
        self.inputs, self.outputs = graph.inputs, graph.outputs
        if target is None or target.emulation == COMMAND_STREAM:
            compiled = graph if target is None else _compiled(graph, target, options)
            self._schedule = Schedule(with_reshapes(compiled))
            programs = [operator.program for operator in self._schedule.npu_operators]
            self.kind, self.target = (
                COMMAND_STREAM,
                programs[0].accelerator if target is None else target.name,
            )
            self.assumptions = tuple(dict.fromkeys(each for p in programs for each in p.assumptions))
            self.cpu_operators = tuple(node.op for node in compiled.nodes if node.op != ETHOS_U)
        else:
            parts = targets.partition(graph, target)
            self._schedule = Schedule(graph, [part.nodes for part in parts])
            self.kind, self.target = BY_OPERATOR, target.name
            runtime = "LiteRT's reference kernels" if graph.arithmetic == "litert" else "TFLM"
            self.assumptions = (f"every operator gives the integers of {runtime}",)
            self.cpu_operators = tuple(
                node.op for part in parts if part.device == "cpu" for node in part.nodes
            )

    def __repr__(self) -> str:
        how = {COMMAND_STREAM: "Vela's command stream is executed"}.get(self.kind, "emulated by operator")
        lines = [f"{self.target}: {how}"]
        if self.cpu_operators:
            lines.append(f"on the CPU: {printable(', '.join(dict.fromkeys(self.cpu_operators)))}")
        return "\n  ".join([*lines, *(f"assumed: {each}" for each in self.assumptions)])

    def __call__(self, *inputs: Any) -> Any:
        """One array for one output, else a tuple. A streaming model starts from its initial state."""
        return self.step(self.init_state(), *inputs)[1]

    def init_state(self, batch_size: int = 1) -> State:
        """What a streaming model remembers before its first frame, with one row for each stream."""
        return jax.device_get(self._schedule.graph.init_state(batch_size))

    def step(self, state: Mapping[str, Any], *inputs: Any) -> tuple[State, Any]:
        """The state after one frame, and the outputs. A state of one row serves a batch of any size."""
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((state, inputs))):
            raise QjaxError("the emulator runs in NumPy: call it outside `jit`, `vmap` and `scan`")
        arrays = [np.asarray(x) for x in execute.accept_inputs(self.inputs, inputs)]
        state = execute.accept_state(self._schedule.graph, state, arrays)
        batched = [execute.is_batched(tensor) for tensor in self.inputs]
        samples = next((len(x) for x, mapped in zip(arrays, batched, strict=True) if mapped), 1)
        arrays = [x[:, None] if mapped else x[None] for x, mapped in zip(arrays, batched, strict=True)]
        state, outputs = self._run(state, arrays, samples)
        outputs = [_joined(y) if any(batched) else y[0] for y in outputs]
        return state, outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run(
        self, state: Mapping[str, Any], inputs: Sequence[np.ndarray], samples: int
    ) -> tuple[State, list[Any]]:
        graph = self._schedule.graph
        state, inputs = jax.tree.map(lambda x: np.broadcast_to(x, (samples, *x.shape[1:])), (state, inputs))
        if not samples:
            return dict(state), [np.empty((0, *tensor.shape), tensor.dtype) for tensor in graph.outputs]
        size = sum(tensor.size * tensor.dtype.itemsize for tensor in graph.tensors if tensor.data is None)
        at_once = max(1, _MEMORY_AT_ONCE // max(size, 1))
        results = []
        for start in range(0, samples, at_once):
            group = slice(start, start + at_once)
            some = {key: value[group] for key, value in state.items()}
            results.append(
                self._schedule.run(some, [x[group] for x in inputs], min(at_once, samples - start))
            )
        return jax.tree.map(lambda *groups: np.concatenate(groups), *results)

    def compare(self, *inputs: Any) -> Difference | None:
        """None if the outputs are the graph's, and otherwise the first tensor that differs.

        To find that, the model is compiled once more with all its tensors as outputs.
        """
        graph = self._graph
        if self._target is None:
            raise QjaxError(
                "a compiled file holds no graph to compare with: use the model it was compiled from"
            )
        at_outputs = _first_difference(graph, self(*inputs), graph(*inputs))
        if at_outputs is None:
            return None
        computed = [
            t for node in graph.nodes for t in node.outputs if t.scale is not None or t in graph.outputs
        ]
        computed = [tensor for tensor in computed if tensor not in graph.variables]
        exposed = graph.replace(outputs=computed, signatures=())
        try:
            emulator = Emulator(exposed, self._target, self._options)
        except QjaxError:  # with so many outputs it may no longer fit
            return at_outputs
        return _first_difference(exposed, emulator(*inputs), exposed(*inputs)) or at_outputs


def emulate(path_or_graph: Model, target: TargetLike = None, **options: Any) -> Emulator:
    """The model on an emulated NPU, to be called like a graph.

    ```python
    npu = export.emulate("model.tflite", "ethos-u55-128")
    assert (npu(xq) == graph(xq)).all()
    print(npu)  # which kind of emulation it is, and what it assumes
    ```

    For an Ethos-U55 or U65, Vela compiles the model and its command stream is executed. `options` are Vela's, as
    in `compile`. A file that Vela has compiled runs as it is, and needs no target. Other NPUs are emulated by
    operator, over the target's partition.
    """
    graph = as_graph(path_or_graph, "emulate")
    given = ", ".join(option for option, value in options.items() if value is not None)
    if is_compiled(graph):
        if given:
            raise QjaxError(f"Vela has compiled this model already, so {given} can have no effect")
        wanted = None if target is None else targets.target(target)
        emulator = Emulator(graph, None, {})
        if wanted is not None and wanted.accelerator != emulator.target:
            message = (
                f"the model was compiled for {emulator.target} and runs as that; {wanted} would refuse it"
            )
            warnings.warn(message, QjaxWarning, stacklevel=2)
        return emulator
    chosen = choose_target(graph, target)
    if chosen.emulation is None:
        raise QjaxError(f"{chosen} has no NPU to emulate: call the graph itself, or name an NPU")
    if given and chosen.emulation != COMMAND_STREAM:
        raise QjaxError(f"{chosen} is emulated by operator, without Vela, so {given} can have no effect")
    return Emulator(graph, chosen, options)


def _compiled(graph: Graph, target: targets.Target, options: Mapping[str, Any]) -> Graph:
    compiled = tflite.read(run_vela(graph, target, options).model, graph.arithmetic)
    for ours, theirs in ((graph.inputs, compiled.inputs), (graph.outputs, compiled.outputs)):
        if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
            raise QjaxError(f"Vela changed the model's inputs or outputs from {list(ours)} to {list(theirs)}")
    return compiled


def _joined(samples: np.ndarray) -> np.ndarray:
    shape = samples.shape
    return samples.reshape(shape[0] * shape[1], *shape[2:]) if samples.ndim > 1 else samples


def _first_difference(graph: Graph, emulated: Any, expected: Any) -> Difference | None:
    for tensor, ours, theirs in zip(graph.outputs, *map(jax.tree.leaves, (emulated, expected)), strict=True):
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
        if differs.any():
            node, largest = graph.producers[tensor], float(np.abs(ours[differs] - theirs[differs]).max())
            return Difference(
                tensor.name, node.op, node.name, node.source, int(differs.sum()), ours.size, largest
            )
    return None
