"""Gives a float graph its integer types, with a conversion wherever two formats meet."""

import dataclasses
from collections.abc import Container, Hashable, Mapping, Sequence

import numpy as np

from ...core.operator import Family
from ...errors import QjaxError
from ...graph import Graph, Node, Tensor
from ...graph.builder import Builder
from ...graph.names import Names
from ...ops.signatures import QUANTIZED_TYPES
from ...targets import Rewrite, Target
from ...targets.legalize.cpu import fit_board
from ...targets.legalize.forms.applying import Choices, with_forms
from ...targets.legalize.forms.builder import Notes, Span
from ...targets.legalize.forms.functions import with_functions
from ...targets.legalize.pixels import Layers, Levels, fold_normalisation
from ...targets.legalize.search import fit
from ..formats import Formats, weights_of
from .boundary import Pin
from .plan import Bias, InputOffset, Plan, Tie, Weights, made_from
from .sharing import Groups, ScaleRules, with_headroom, with_ties
from .types import FLOAT32, INT8, INT16, NodeTypes, Types, casts_to_float, is_real

SMOOTHING = "smoothing"
"""A kind of decision, for a tensor that dense layers read. Its value is "channels"."""


def plan_float_graph(
    original: Graph,
    formats: Formats,
    target: Target,
    pinned_inputs: Mapping[int, Pin],
    pinned_outputs: Mapping[int, Pin],
    feedback: Sequence[tuple[int, int]],
    rewrite: bool,
    varying: Container[str] = (),
) -> Plan:
    """The plan of a float graph. The pins, and `feedback`'s inputs and outputs, are by position.

    `varying` names the constants that come from the model's variables.
    """
    legalize = fit_board if formats.version >= 2 else fit
    followed = target.for_version_1(target) if target.for_version_1 and formats.version == 1 else target
    formed, forms, notes = _with_forms(original, formats, followed, rewrite)
    asked = NodeTypes(formed, formats, notes.types)
    offsets: set[str] = set()
    if rewrite and formats.version >= 2:
        layers = _layers(formed, formats, asked, pinned_inputs, varying)
        formed, folded, offsets = fold_normalisation(formed, target, layers)
        forms = [*folded, *forms]
    graph, rewrites = legalize(formed, followed, asked.dtype_of) if rewrite else (formed, [])
    planner = _Planner(original, graph, formats, asked, followed, rewrite)
    inputs = [planner.add_input(tensor, pinned_inputs.get(i)) for i, tensor in enumerate(graph.inputs)]
    for node in graph.nodes:
        planner.add_node(node)
    outputs = [planner.output(tensor, pinned_outputs.get(i)) for i, tensor in enumerate(graph.outputs)]
    for i, o in feedback:
        outputs[o] = planner.fed_back(outputs[o], inputs[i])
    nodes, changes = planner.builder.nodes, (*forms, *rewrites, *planner.types.rewrites)
    typed = graph.replace(inputs=inputs, outputs=outputs, nodes=nodes, target=target, rewrites=changes)
    ranges = planner.groups.ranges(typed, planner.rules.scale_bounds)
    masks = [tensor for tensor, source in planner.sources.items() if np.isneginf(source.data).any()]
    ranges = with_ties(with_headroom(typed, ranges, masks, notes.softmaxes), planner.ties(notes))
    plan = Plan(
        graph=typed,
        results=tuple(outputs),
        sources=planner.sources,
        ranges=ranges,
        weights=planner.weights,
        biases=planner.biases,
        real_inputs=tuple(graph.inputs),
        formats=formats,
        pinned_outputs=tuple(outputs[position] for position in pinned_outputs),
        agreeing_matmuls=tuple(planner.agreeing_matmuls),
        smoothing=tuple(node for node in nodes if node.output.name in notes.smoothed),
        limits={node: notes.limits[node.output.name] for node in nodes if node.output.name in notes.limits},
        unclipped={t: notes.unclipped[t.name] for t in typed.tensors if t.name in notes.unclipped},
        offsets=tuple(node for node in nodes if node.op == "ADD" and node.output.name in offsets),
    )
    return _with_input_offsets(plan)


def _with_input_offsets(plan: Plan) -> Plan:
    """The plan, with each bias told of the offset that its layer reads."""
    constants = {t: node.inputs[1] for node in plan.offsets for t in plan.ranges[node.output].tensors}
    biases = dict(plan.biases)
    for tensor, bias in plan.biases.items():
        if constant := constants.get(bias.input):
            layout = plan.graph.producers[bias.output].operator.weights
            assert layout is not None
            summed = tuple(axis for axis in range(len(bias.weights.shape)) if axis != layout[1])
            offset = InputOffset(constant, plan.sources[constant].data.item(), summed)
            biases[tensor] = dataclasses.replace(bias, offset=offset)
    return dataclasses.replace(plan, biases=biases)


def _layers(
    graph: Graph, formats: Formats, asked: NodeTypes, pins: Mapping[int, Pin], varying: Container[str]
) -> Layers:
    inputs: dict[Tensor, Levels | None] = {}
    for position, tensor in enumerate(graph.inputs):
        pin = pins.get(position) if is_real(tensor) else Pin(1.0, 0, tensor.dtype)
        dtype = np.dtype(formats.activations.default) if pin is None or pin.dtype is None else pin.dtype
        if pin is not None and dtype in (np.int8, np.uint8):
            inputs[tensor] = Levels(pin.scale, pin.scale * (128 * (dtype == np.uint8) - pin.zero_point))
        elif is_real(tensor):
            inputs[tensor] = None
    return Layers(
        inputs,
        asked.dtype_of,
        has_own_type=lambda node: asked.is_named(node) or asked.is_decided(node),
        has_narrow_weights=lambda node: formats.highest_level(node) < 127,
        varying=varying,
    )


def _with_forms(
    graph: Graph, formats: Formats, target: Target, rewrite: bool
) -> tuple[Graph, list[Rewrite], Notes]:
    if formats.version == 1:
        return graph, [], Notes()
    asked = NodeTypes(graph, formats, {})
    choices = Choices(
        is_wide=lambda node: asked.dtype_of(node) == np.int16,
        is_named=asked.is_named,
        is_decided=asked.is_decided,
        is_smoothed=lambda tensor: formats.decided(SMOOTHING, tensor) is not None,
        rewrite=rewrite,
    )
    graph, rewrites, notes = with_forms(graph, target, choices)
    if not rewrite:
        return graph, rewrites, notes
    asked = NodeTypes(graph, formats, dict(notes.types))
    graph, functions = with_functions(graph, target, asked.dtype_of, asked.is_named, notes)
    return graph, [*rewrites, *functions], notes


class _Planner:
    """Takes the nodes of a float graph in order, and emits each with integer types."""

    def __init__(
        self, original: Graph, graph: Graph, formats: Formats, asked: NodeTypes, target: Target, rewrite: bool
    ) -> None:
        self.graph, self.formats, self.rules = graph, formats, ScaleRules(target)
        self.types = Types(graph, formats, asked, self.rules, rewrite)
        self.from_model = {tensor.name for tensor in original.tensors}
        self.builder = Builder()
        self.names = Names(reserved=(tensor.name for tensor in graph.tensors))
        self.groups = Groups()
        self.sources: dict[Tensor, Tensor] = {}
        self.weights: dict[Tensor, Weights] = {}
        self.biases: dict[Tensor, Bias] = {}
        self.agreeing_matmuls: list[Node] = []
        self.typed: dict[Tensor, Tensor] = {}
        self.made: dict[Hashable, Tensor] = {}
        """Conversions and constants, so that each exists once."""
        self.exclusive: set[Tensor] = set()
        """Typed activations that only one node reads."""

    @property
    def inputs(self) -> list[Tensor | None]:
        return [self.typed.get(tensor) for tensor in self.graph.inputs]

    def activation(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype, fixed: tuple[float, int] | None = None
    ) -> Tensor:
        tensor = Tensor(self.names.unique(name), shape, dtype, _placeholder_scale(dtype))
        if dtype != FLOAT32:
            self.groups.add(tensor, fixed)
        return tensor

    def define(self, tensor: Tensor, dtype: np.dtype, fixed: tuple[float, int] | None) -> Tensor:
        """The typed counterpart of one of the model's activations."""
        typed = self.activation(tensor.name, tensor.shape, dtype, fixed) if is_real(tensor) else tensor
        self.typed[tensor] = typed
        boundary = tensor in self.graph.inputs or tensor in self.graph.outputs
        if len(self.graph.consumers[tensor]) <= 1 and not boundary:
            self.exclusive.add(typed)
        return typed

    def add_input(self, tensor: Tensor, pin: Pin | None) -> Tensor:
        if tensor.dtype.name in QUANTIZED_TYPES and all(map(casts_to_float, self.graph.consumers[tensor])):
            # Integers that the model casts to float, such as an image's bytes, are quantized as they stand.
            self.typed[tensor] = self.activation(tensor.name, tensor.shape, tensor.dtype, (1.0, 0))
            return self.typed[tensor]
        dtype = self.types.of_input(tensor) if pin is None or pin.dtype is None else pin.dtype
        self.types.wanted[tensor] = dtype
        return self.define(tensor, dtype, pin.checked(tensor, dtype) if pin else None)

    def convert(self, tensor: Tensor, dtype: np.dtype, source: str | None) -> Tensor:
        """A copy of a typed activation, with a range of its own."""
        if {tensor.dtype.name, dtype.name} == {"uint8", "int16"}:
            tensor = self.as_type(tensor, INT8, source)  # No runtime converts between these two.
        copy = self.activation(f"{tensor.name}/to_{dtype}", tensor.shape, dtype)
        fixed = self.groups.of[tensor].fixed if (tensor.dtype, dtype) == (np.uint8, INT8) else None
        if fixed is not None and self.formats.version >= 2 and tensor in self.inputs:
            self.groups.of[copy].fixed = fixed[0], fixed[1] - 128  # A camera's bytes keep all their levels.
        self.builder.add("DEQUANTIZE" if dtype == FLOAT32 else "QUANTIZE", [tensor], [copy], source=source)
        return copy

    def as_type(self, tensor: Tensor, dtype: np.dtype, source: str | None) -> Tensor:
        if tensor.dtype != dtype and (tensor, dtype) not in self.made:
            self.made[tensor, dtype] = self.convert(tensor, dtype, source)
        return self.made.get((tensor, dtype), tensor)

    def constant(self, source: Tensor, dtype: np.dtype, axis: int = 0) -> Tensor:
        name, zeros = self.names.unique(source.name), np.zeros(source.shape, dtype)
        tensor = Tensor.constant(name, zeros, scale=_placeholder_scale(dtype), axis=axis)
        self.sources[tensor] = source
        return tensor

    def operand(self, node: Node, tensor: Tensor | None, dtype: np.dtype) -> Tensor | None:
        if tensor is None or not is_real(tensor):
            return tensor
        if tensor.data is None:
            return self.as_type(self.typed[tensor], dtype, node.source)
        if self.rules.keeps_scale(node) and dtype != FLOAT32:
            constant = self.constant(tensor, dtype)
            self.groups.add(constant)
            return constant
        if node.operator.is_elementwise and node.operator.parameters and dtype == np.int16:
            dtype = INT8  # PReLU's slopes are stored as weights are.
        if (tensor, dtype) not in self.made:
            self.made[tensor, dtype] = self.constant(tensor, dtype)
        return self.made[tensor, dtype]

    def add_node(self, node: Node) -> None:
        if self.narrows_an_index(node):
            # Its integers are real numbers of scale 1 already, so no float is needed between the two casts.
            self.typed[node.output] = self.activation(node.output.name, node.output.shape, INT16, (1.0, 0))
            self.builder.nodes.append(dataclasses.replace(node, outputs=(self.typed[node.output],)))
            return
        if not any(map(is_real, (*node.inputs, *node.outputs))):
            self.typed.update((tensor, tensor) for tensor in node.outputs)
            self.builder.nodes.append(node)
            return
        if casts_to_float(node) and self.typed.get(node.inputs[0]) in self.groups.of:
            self.typed[node.output] = self.typed[node.inputs[0]]
            return
        dtype = self.types.of_node(node)
        quantized = dtype != FLOAT32
        fixed = self.rules.target.scales.fixed_format(node, dtype)
        outputs = [self.define(tensor, dtype, fixed) for tensor in node.outputs]
        if quantized and weights_of(node):
            inputs = self.weighted_operands(node, dtype, outputs[0])
        else:
            inputs = [self.operand(node, tensor, dtype) for tensor in node.inputs]
        if quantized and self.rules.keeps_scale(node):
            inputs = self.sharing_a_scale(node, inputs, outputs)
        typed = dataclasses.replace(node, inputs=tuple(inputs), outputs=tuple(outputs))
        if quantized:
            typed = self.with_movable_operand(node, typed)
            self.note_matching(typed)
        self.builder.nodes.append(typed)

    def narrows_an_index(self, node: Node) -> bool:
        """Whether it casts int32 to int16 only for that to be cast to float."""
        if self.formats.version == 1 or node.operator.family is not Family.CAST:
            return False
        is_only_cast = node.output not in self.graph.outputs and all(
            map(casts_to_float, self.graph.consumers[node.output])
        )
        return (node.inputs[0].dtype, node.output.dtype) == (np.int32, INT16) and is_only_cast

    def with_movable_operand(self, original: Node, node: Node) -> Node:
        """A matrix product needs an operand whose scale may move. The products of a rotation hold theirs."""
        matching = self.rules.target.toolchain.matching
        if matching is None or matching.scale_to_move(node, self.formats.version) != "operand":
            return node
        first, second = node.inputs
        if first.data is not None or second.data is not None:
            return node
        for source, typed in zip(original.inputs, node.inputs, strict=True):
            is_factor = any(reader.op == "MUL" for reader in self.graph.consumers[source])
            is_held = not self.groups.of[typed].is_free or (is_factor and typed is self.typed[source])
            if not is_held and self.groups.of[first] is not self.groups.of[second]:
                return node
        return dataclasses.replace(node, inputs=(first, self.convert(second, second.dtype, node.source)))

    def note_matching(self, node: Node) -> None:
        """Notes which scale must move for the target's compiler to find the runtime's multiplier."""
        matching = self.rules.target.toolchain.matching
        moved = None if matching is None else matching.scale_to_move(node, self.formats.version)
        if moved == "result":
            self.groups.of[node.output].product_of = node.inputs
        elif moved == "operand":
            self.agreeing_matmuls.append(node)
        elif moved == "weights":
            for tensor in node.inputs:
                bias = self.biases.get(tensor)
                if bias is not None and self.weights[bias.weights].axis is None:
                    self.biases[tensor] = dataclasses.replace(bias, must_agree=True)

    def weighted_operands(self, node: Node, dtype: np.dtype, output: Tensor) -> list[Tensor | None]:
        operator = node.operator
        assert operator.weights is not None and operator.bias is not None
        (position, axis), bias_position = operator.weights, operator.bias
        given = dict(enumerate(node.inputs))
        source, bias = given.pop(position), given.pop(bias_position, None)
        inputs = {index: self.operand(node, tensor, dtype) for index, tensor in given.items()}
        weights = inputs[position] = self.weights_for(node, source, axis, dtype)
        if bias is None:  # LiteRT's convolutions need one.
            bias = Tensor.constant(f"{node.name}/bias", np.zeros(weights.shape[axis], FLOAT32))
        if bias.data is None:
            raise QjaxError(
                f"{node.place}: the bias is computed from the input; add it after the layer instead"
            )
        x = inputs[operator.data]
        assert x is not None
        bias_type = np.dtype(np.int64 if dtype == np.int16 else np.int32)
        typed_bias = inputs[bias_position] = self.constant(bias, bias_type)
        self.biases[typed_bias] = Bias(x, weights, output)
        return [inputs[index] for index in sorted(inputs)]

    def weights_for(self, node: Node, source: Tensor, axis: int, dtype: np.dtype) -> Tensor:
        # Weights that a rewrite invented, to interpolate or average, have to stay as they are.
        trained = bool(made_from(source) & self.from_model)
        top = self.formats.highest_level(node) if trained else 127
        unsigned = dtype == np.uint8
        per_tensor = unsigned or node.op in self.rules.target.scales.per_tensor_weights
        scale_axis = None if per_tensor or source.shape[axis] == 1 else axis
        key = (source, top, unsigned, scale_axis)
        if key not in self.made:
            zero = 128 if unsigned else 0
            weights = self.made[key] = self.constant(source, dtype if unsigned else INT8, scale_axis or 0)
            self.weights[weights] = Weights((zero - top, zero + top), scale_axis, zero, trained=trained)
        return self.made[key]

    def can_adopt_a_scale(self, tensor: Tensor) -> bool:
        """Nothing else reads it, so nothing loses precision if its range changes."""
        group = self.groups.of[tensor]
        return group.is_free and all(m in self.exclusive or m.data is not None for m in group.members)

    def sharing_a_scale(
        self, node: Node, inputs: list[Tensor | None], outputs: list[Tensor]
    ) -> list[Tensor | None]:
        """Puts operands and results on one scale. An operand that must keep its own is requantized."""
        scaled = [tensor for tensor in inputs if tensor is not None and tensor in self.groups.of]
        computed = list(dict.fromkeys(tensor for tensor in scaled if tensor.data is None))
        groups = {self.groups.of[tensor] for tensor in computed}
        constants = [self.sources[tensor].data for tensor in scaled if tensor.data is not None]
        mixed = len(groups) > 1 or not all(_holds(self.groups.of[t].fixed, t, constants) for t in computed)
        copies = {
            tensor: self.convert(tensor, tensor.dtype, node.source)
            for tensor in computed
            if mixed and not self.can_adopt_a_scale(tensor)
        }
        self.exclusive.update(copies.values())
        results = [tensor for tensor in outputs if tensor in self.groups.of]
        self.groups.join([*(copies.get(tensor, tensor) for tensor in scaled), *results])
        return [None if tensor is None else copies.get(tensor, tensor) for tensor in inputs]

    def output(self, tensor: Tensor, pin: Pin | None) -> Tensor:
        if tensor.data is not None:
            raise QjaxError(
                f"the output {tensor.name} does not depend on the input; leave it out of the model"
            )
        typed = self.typed[tensor]
        dtype = self.types.wanted.get(tensor, typed.dtype) if is_real(tensor) else typed.dtype
        if pin is None:
            return self.as_type(typed, dtype, None)
        dtype = dtype if pin.dtype is None else pin.dtype
        fixed = pin.checked(tensor, dtype)
        if dtype == typed.dtype and self.groups.of[typed].fixed == fixed:
            return typed
        if not self.graph.consumers[tensor] and tensor not in self.graph.inputs:
            self.exclusive.add(typed)
        if dtype != typed.dtype or not self.can_adopt_a_scale(typed):
            typed = self.convert(typed, dtype, None)
        self.groups.of[typed].fixed = fixed
        return typed

    def fed_back(self, result: Tensor, state: Tensor) -> Tensor:
        """`result`, in the format of the input `state`."""
        if state.dtype != result.dtype:
            result = self.convert(result, state.dtype, None)
        if state.dtype == FLOAT32 or self.groups.of[result] is self.groups.of[state]:
            return result
        # A first state can lie outside a fixed range, so a result with one is rescaled to the state's.
        if not self.groups.of[result].is_free:
            result = self.convert(result, state.dtype, None)
        self.groups.join([state, result])
        return result

    def ties(self, notes: Notes) -> dict[Tensor, Tie]:
        """The ranges that forms state, for the typed tensors and their conversions."""
        by_name = {tensor.name: typed for tensor, typed in self.typed.items()}

        def tie(span: Span) -> Tie:
            source = None if span.of is None else by_name[span.of]
            return Tie(span.low, span.high, self.made.get((source, INT16), source), span.degree)

        ties: dict[Tensor | None, Tie] = {}
        for name in by_name.keys() & notes.spans:
            typed = by_name[name]
            ties |= dict.fromkeys([typed, self.made.get((typed, INT16))], tie(notes.spans[name]))
        for name in by_name.keys() & notes.narrowed:
            ties[self.made.get((by_name[name], INT8))] = tie(notes.narrowed[name])
        return {tensor: found for tensor, found in ties.items() if tensor is not None}


def _placeholder_scale(dtype: np.dtype) -> float | None:
    return None if dtype == FLOAT32 else 1.0


def _holds(fixed: tuple[float, int] | None, tensor: Tensor, constants: Sequence[np.ndarray]) -> bool:
    """Whether a range can take in the finite values of some constants."""
    if fixed is None:
        return True
    scale, zero_point = fixed
    low, high = (scale * (end - zero_point) for end in tensor.spec.limits)
    return all(np.all(np.isinf(x) | (x >= low - scale) & (x <= high + scale)) for x in constants)
