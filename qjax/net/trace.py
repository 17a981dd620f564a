"""From a user's model to a `Net`."""

import dataclasses
import os
from collections.abc import Callable, Mapping

from .. import frontend, targets
from ..errors import QjaxError
from ..frontend.training_mode.reading import Behaviour
from ..graph import Graph
from ..graph.layer_names import with_short_conversions
from ..targets.legalize.forms.finding import with_named_norms
from ..targets.legalize.search import fuse_islands
from ..typing import PyTree
from . import recipe
from .batch_norms import with_batch_norms
from .formats import Choice, Formats
from .masks import with_masks
from .net import Net
from .nnx_optimizer import refuse_nnx_optimizer
from .output_names import by_position, output_position
from .plan import from_graph
from .plan.boundary import Pins, logits_of, parse_feedback, parse_pins, with_types
from .plan.decided import as_decided
from .plan.planner import plan_float_graph
from .program import Program
from .zeros import with_found_zeros


def trace(
    model: Callable[..., PyTree] | Graph,
    *inputs: PyTree,
    params: PyTree = None,
    target: targets.Target | str | os.PathLike[str] = "ethos-u55-128",
    weights: Choice = "int8",
    activations: Choice | None = None,
    pin_inputs: Pins = None,
    pin_outputs: Pins = None,
    feedback: Mapping[int | str, int | str] | None = None,
    batch_norms: Mapping[str, Behaviour] | None = None,
    logits: bool = False,
    rewrite: bool = True,
) -> Net:
    """Read an unmodified model, and give the net that trains on the target's integers.

    ```python
    net = qjax.trace(model, x[:1], weights={"*": "int4", "head": "int8"})
    ```

    Args:
        model: An NNX module, a function `f(*inputs)`, a function `f(params, *inputs)`, or a `Graph`.
        inputs: Examples, or `jax.ShapeDtypeStruct`s. Axis 0 is the batch. Their values count only if the model
            is NaN on random inputs. None for a `Graph`.
        params: The first argument of `model`, if it takes its parameters.
        target: A target, or its name.
        weights: "int2" to "int8"; or a mapping from patterns on the parameter path to those, in which
            "*" is the default, the longest match wins, and "float32" keeps a layer in float.
        activations: "int8", "int16" or "uint8", or such a mapping. A layer that it does not name is int8,
            unless `calibrate` finds that it needs more.
        pin_inputs: `(scale, zero_point)` or `(scale, zero_point, dtype)` for the first input, or a mapping
            from positions or names to those.
        pin_outputs: The same for outputs. Those of an integer graph can widen in training unless pinned.
        feedback: From an input to the output that is fed back to it; the two then share a format. Left
            out, only the state of a GRU, an LSTM or a buffer is found.
        batch_norms: What BatchNorms do in `train_apply`, by pattern: "frozen" keeps their running
            statistics, and a number is the momentum, which only Flax's layers state themselves.
        logits: `apply` stops before a final softmax or sigmoid, which `freeze` keeps.
        rewrite: Replace what would miss the NPU with an equivalent that does not.
    """
    refuse_nnx_optimizer(Net)
    target, formats = targets.target(target), Formats.parse(weights, activations)
    if not isinstance(model, Graph):
        traced = with_batch_norms(frontend.recognise(model, inputs, params), batch_norms or {})
    elif inputs or params is not None:
        raise QjaxError("a Graph knows its inputs and parameters: call `qjax.trace(graph)` without them")
    elif batch_norms:
        raise QjaxError("a Graph has no BatchNorm of its own: leave out `batch_norms`")
    elif from_graph.is_quantized(model):
        if pin_inputs or feedback:
            raise QjaxError(
                "an integer graph keeps the formats of its inputs: leave out `pin_inputs` and `feedback`"
            )
        graph = from_graph.trainable(model).replace(target=target)
        return _from_integers(fuse_islands(graph, target) if rewrite else graph, formats, pin_outputs, logits)
    else:
        traced = from_graph.from_floats(model)
    # A file's layers have names of their own.
    named = (
        traced
        if isinstance(model, Graph)
        else dataclasses.replace(traced, graph=with_named_norms(traced.graph))
    )

    def planned(formats: Formats) -> Net:
        source = traced.as_version_1() if formats.version == 1 else named
        graph, formats = formats.matched_to(source.graph)
        input_pins = parse_pins("pin_inputs", source.graph.inputs, pin_inputs)
        output_pins = parse_pins("pin_outputs", source.graph.outputs, by_position(source, pin_outputs))
        fed = feedback and {i: output_position(source, o) for i, o in feedback.items()}
        state = parse_feedback(source.graph, fed, len(source.state), formats.version)
        if formats.decisions and (input_pins or output_pins):
            plain = planned(formats.with_decisions(())).plan.graph
            input_pins, output_pins = (
                with_types(input_pins, plain.inputs),
                with_types(output_pins, plain.outputs),
            )
        graph, in_full = as_decided(graph, formats)
        plan = plan_float_graph(
            graph, in_full, target, input_pins, output_pins, state, rewrite, source.varying
        )
        typed = with_short_conversions(plan.graph, graph)
        typed = typed.replace(rewrites=(*graph.rewrites, *typed.rewrites))
        plan = dataclasses.replace(plan, graph=typed, formats=formats)
        if logits:
            count, outputs = source.out_tree.num_leaves, plan.graph.outputs
            results = (*logits_of(plan.graph.replace(outputs=outputs[:count])), *outputs[count:])
            plan = dataclasses.replace(plan, results=results)
        return Net(Program(source, plan), planned)

    return planned(formats)


def _from_integers(graph: Graph, formats: Formats, pins: Pins, logits: bool) -> Net:
    plan, ranges = from_graph.plan_integer_graph(*formats.matched_to(graph), pins)
    plan = dataclasses.replace(plan, results=logits_of(plan.graph)) if logits else plan
    source = from_graph.recognised(plan.graph, plan.sources)
    constants = {tensor: constant.data for tensor, constant in plan.sources.items()}
    masks = with_found_zeros(source, plan, source.params, {}, constants)
    ranges = with_masks(recipe.completed(plan, ranges, constants, {}), masks)
    return Net(Program(source, plan), lambda formats: _from_integers(graph, formats, pins, logits), ranges)
