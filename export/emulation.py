"""A model on an emulated NPU."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import jax
import numpy as np

from qjax import targets
from qjax.errors import QjaxError, QjaxWarning
from qjax.graph import Graph, Tensor, batches
from qjax.targets.ethos_u.compiled import ETHOS_U, compiled_for
from qjax.targets.toolchain import BY_OPERATOR, COMMAND_STREAM
from qjax.text import printable
from qjax.typing import Array, PyTree

from .arguments import Model, TargetLike, as_graph, choose_target
from .ethos_u.building import build, run_vela
from .ethos_u.compiled import CompiledFile
from .ethos_u.operator import with_reshapes
from .ethos_u.reference import computed_tensors
from .ethos_u.schedule import Schedule, State
from .ethos_u.verdict import UNVERIFIED, Difference, Verdict
from .ethos_u.verification import difference
from .options import VelaOptions

_MEMORY_AT_ONCE = 1 << 27
"""Bytes. A larger batch runs in groups."""
_OWN_OPERATORS = "qjax's own operators run, so qjax would be compared with itself"
_NO_GRAPH = "a compiled file holds no graph to compare with: use the model it was compiled from"


class Emulator:
    """What `emulate` returns. It is called like a graph, and gives NumPy arrays."""

    kind: str
    """Either "command stream" or "by operator"."""
    target: str
    assumptions: tuple[str, ...]
    """Arithmetic that the result depends on, and that nothing published defines for the silicon."""
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    cpu_operators: tuple[str, ...]
    """The operators that stay on the CPU."""
    verdict: Verdict
    """Whether the emulated file gives the graph's integers, as `compile` would say it."""
    comparable: bool
    """Whether `compare` has both a graph and a command stream. Otherwise it would compare qjax with itself."""

    def __init__(
        self, graph: Graph, target: targets.Target | None, compiled: CompiledFile | None = None
    ) -> None:
        """It runs `compiled`; or else `graph` by operator; or, without a target, a graph that Vela compiled."""
        self._graph, self._compiled = graph, compiled
        self.inputs, self.outputs = graph.inputs, graph.outputs
        if target and not compiled:
            parts = targets.partition(graph, target)
            self._schedule = Schedule(graph, [part.nodes for part in parts])
            self.kind, self.target = BY_OPERATOR, target.name
            runtime = "LiteRT's reference kernels" if graph.arithmetic == "litert" else "TFLM"
            self.assumptions = (f"every operator gives the integers of {runtime}",)
            on_cpu = [node for part in parts if part.device == "cpu" for node in part.nodes]
            self.verdict = Verdict(UNVERIFIED, _OWN_OPERATORS)
        else:
            self._schedule = compiled.binary.schedule if compiled else Schedule(with_reshapes(graph))
            self.kind, self.assumptions = COMMAND_STREAM, self._schedule.assumptions
            self.target = target.name if target else self._schedule.npu_operators[0].program.accelerator
            on_cpu = [n for n in (compiled.binary.loaded if compiled else graph).nodes if n.op != ETHOS_U]
            self.verdict = compiled.verdict if compiled else Verdict(UNVERIFIED, _NO_GRAPH)
        self.cpu_operators = tuple(node.op for node in on_cpu)
        self.comparable = bool(compiled and self._schedule.npu_operators)

    def __repr__(self) -> str:
        how = "Vela's command stream is executed" if self.kind == COMMAND_STREAM else "emulated by operator"
        lines = [f"{self.target}: {how}"]
        if self.cpu_operators:
            lines.append(f"on the CPU: {printable(', '.join(dict.fromkeys(self.cpu_operators)))}")
        lines += [f"assumed: {each}" for each in self.assumptions]
        lines += (self._compiled.findings if self._compiled else str(self.verdict)).splitlines()
        return "\n  ".join(lines)

    def __call__(self, *inputs: Array) -> Any:
        """One array for one output, else a tuple. A streaming model starts from its initial state.

        Args:
            inputs: One for each of `self.inputs`, in its type, with the batch on axis 0.
        """
        return self.step(self.init_state(), *inputs)[1]

    def init_state(self, batch_size: int = 1) -> State:
        """What a streaming model remembers before its first frame, with one row for each stream."""
        return self._schedule.initial_state(batch_size)

    def step(self, state: Mapping[str, Array], *inputs: Array) -> tuple[State, Any]:
        """The state after one frame, and the outputs.

        ```python
        state = npu.init_state()
        for frame in frames:
            state, yq = npu.step(state, frame)
        ```

        Args:
            state: From `init_state` or the last step. A state of one row serves a batch of any size.
            inputs: One frame of each stream.
        """
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((state, inputs))):
            raise QjaxError("the emulator runs in NumPy: call it outside `jit`, `vmap` and `scan`")
        arrays = [np.asarray(x) for x in batches.accept_inputs(self.inputs, inputs)]
        state = batches.accept_state(self._schedule.graph, self._schedule.graph.memory, state, arrays)
        batched = [batches.is_batched(tensor) for tensor in self.inputs]
        samples = next((len(x) for x, mapped in zip(arrays, batched, strict=True) if mapped), 1)
        arrays = [x[:, None] if mapped else x[None] for x, mapped in zip(arrays, batched, strict=True)]
        state, outputs = self._run(state, arrays, samples)
        outputs = [_joined(y) if any(batched) else y[0] for y in outputs]
        return state, outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run(
        self, state: Mapping[str, Array], inputs: Sequence[np.ndarray], samples: int
    ) -> tuple[State, list[np.ndarray]]:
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
            count = min(at_once, samples - start)
            results.append(self._schedule.run(some, [x[group] for x in inputs], count))
        return jax.tree.map(lambda *groups: np.concatenate(groups), *results)

    def compare(self, *inputs: Array) -> Difference | None:
        """None if the outputs are the graph's, and otherwise the first tensor that differs.

        To find that, the model is compiled once more with all its tensors as outputs. It raises a `QjaxError`
        unless the emulator is `comparable`.

        Args:
            inputs: As for a call.
        """
        graph, compiled = self._graph, self._compiled
        if compiled is None or not self.comparable:
            raise QjaxError(f"the outputs {self.verdict}")
        at_outputs = _first_difference(graph, self(*inputs), graph(*inputs))
        if at_outputs is None:
            return None
        computed = [t for t in computed_tensors(graph) if t.scale is not None or t in graph.outputs]
        revised = compiled.revision.graph()
        computed = [t for t in computed if t in revised.consumers]  # A cheaper form may do without some.
        exposed = graph.replace(outputs=computed, signatures=())
        revised = revised.replace(outputs=computed, signatures=())
        try:
            emulator = Emulator(run_vela(revised, compiled.target, compiled.revision.options).loaded, None)
        except QjaxError:  # with so many outputs it may no longer fit
            return at_outputs
        return _first_difference(exposed, emulator(*inputs), exposed(*inputs)) or at_outputs


def emulate(
    path_or_graph: Model, target: TargetLike = None, verify: bool = True, **options: Unpack[VelaOptions]
) -> Emulator:
    """The model on an emulated NPU, to be called like a graph.

    ```python
    npu = export.emulate("model.tflite", "ethos-u55-128")
    assert (npu(xq) == graph(xq)).all()
    print(npu)  # which kind of emulation it is, what it assumes, and the verdict
    ```

    For an Ethos-U55, U65 or U85 it executes the command stream of the file that `compile` would write. Other NPUs
    are emulated by operator, over the target's partition.

    Args:
        path_or_graph: A graph or a model's path. A file that Vela has compiled runs as it is.
        target: By default the one that the graph was traced or compiled for.
        verify: As in `compile`.
        options: Vela's, as in `compile`.
    """
    graph = as_graph(path_or_graph, "emulate")
    given = ", ".join(option for option, value in options.items() if value is not None)
    if compiled_for(graph):
        if given:
            raise QjaxError(f"Vela has compiled this model already, so {given} can have no effect")
        wanted = None if target is None else targets.target(target)
        emulator = Emulator(graph, None)
        if wanted is not None and wanted.accelerator != emulator.target:
            raise QjaxError(
                f"the model was compiled for {emulator.target}, and {wanted} would refuse it: compile its "
                f"source for {wanted}, or name no target to run it as {emulator.target}"
            )
        return emulator
    chosen = choose_target(graph, target)
    if chosen.emulation is None:
        raise QjaxError(f"{chosen} has no NPU to emulate: call the graph itself, or name an NPU")
    if chosen.emulation != COMMAND_STREAM:
        if given:
            raise QjaxError(f"{chosen} is emulated by operator, without Vela, so {given} can have no effect")
        return Emulator(graph, chosen)
    compiled = build(graph, chosen, options, verify=verify)
    if compiled.verdict.faults:
        warnings.warn(
            f"`compile` would refuse this file, which {compiled.verdict}", QjaxWarning, stacklevel=2
        )
    return Emulator(graph, chosen, compiled)


def _joined(samples: np.ndarray) -> np.ndarray:
    shape = samples.shape
    return samples.reshape(shape[0] * shape[1], *shape[2:]) if samples.ndim > 1 else samples


def _first_difference(graph: Graph, emulated: PyTree, expected: PyTree) -> Difference | None:
    outputs = zip(graph.outputs, jax.tree.leaves(emulated), jax.tree.leaves(expected), strict=True)
    return next(filter(None, (difference(graph, *output) for output in outputs)), None)
