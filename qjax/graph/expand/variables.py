"""Turns the variables of a float model into inputs and outputs, which is how a net carries its state."""

import jax
import numpy as np

from ...errors import QjaxError
from ..builder import Builder, swapped
from ..control import Control, G, control_of
from ..execute import Executor
from ..ir import Tensor
from ..state import Memory, handle_of
from .dead_code import needed


def without_variables(model: G) -> tuple[G, list[np.ndarray]]:
    """The model with each state as a further input and output, and the states' first values.

    Only its main graph may use variables, but for giving them their first values. One that it never assigns
    becomes a constant.
    """
    memory = Memory(model)
    with jax.ensure_compile_time_eval():
        first = {key: np.asarray(x) for key, x in Executor(model, memory).initial_sample_state().items()}
    handles = [node for node in model.nodes if control_of(node) is Control.VAR_HANDLE]
    keys = {node.output: memory.keys.get(handle_of(node), "") for node in handles}
    assigned = {keys[node.inputs[0]] for node in model.nodes if control_of(node) is Control.ASSIGN_VARIABLE}
    # A net has a row of each state for each stream.
    first = {key: x if x.shape[:1] == (1,) else x[None] for key, x in first.items()}
    ports = {key: Tensor(key, x.shape, x.dtype) for key, x in first.items() if key in assigned}
    present = {key: ports.get(key) or Tensor.constant(key, x) for key, x in first.items()}
    b, values = Builder(), dict[Tensor, Tensor]()
    for node in model.nodes:
        b.layer, control = node.name, control_of(node)
        if control is None:
            b.nodes.append(swapped(node, values))
        elif control is Control.READ_VARIABLE:
            values[node.output] = _shaped(b, present[keys[node.inputs[0]]], node.output)
        elif control is Control.ASSIGN_VARIABLE:
            present[keys[node.inputs[0]]] = values.get(node.inputs[1], node.inputs[1])
    outputs, state = [values.get(tensor, tensor) for tensor in model.outputs], list[str]()
    while True:
        wanted = [*outputs, *(present[key] for key in state)]
        read = {*wanted, *(tensor for node in needed(b.nodes, wanted) for tensor in node.inputs)}
        if state == (state := [key for key, port in ports.items() if port in read]):
            break
    if others := [key for key in state if ports[key].dtype != np.float32]:
        raise QjaxError(
            f"qjax quantizes only a state of float32, and these variables hold another type: {', '.join(others)}"
            "\n  fix: convert the model with them as inputs and outputs"
        )
    for key in state:
        b.layer = f"{key}/next"
        outputs.append(_shaped(b, present[key], ports[key]))
    inputs = [*model.inputs, *(ports[key] for key in state)]
    flat = model.replace(inputs=inputs, outputs=outputs, nodes=needed(b.nodes, outputs), subgraphs=())
    return flat, [first[key] for key in state]


def _shaped(b: Builder, x: Tensor, like: Tensor) -> Tensor:
    return b.reshape(x, like.shape) if x.data is None else Tensor.constant(x.name, x.data.reshape(like.shape))
