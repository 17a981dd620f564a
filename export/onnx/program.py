"""Runs an ONNX graph on inputs of known shapes, without data.

What depends on no input's values, such as arithmetic on shapes, is computed at once. Every other node is
traced, and gives terms of the front end.
"""

import collections
import enum
from collections.abc import Mapping, MutableMapping, Sequence
from typing import cast

import jax
import numpy as np
import onnx
from onnx import helper

from qjax.errors import QjaxError
from qjax.frontend import stepwise
from qjax.frontend.jaxpr.moves import reshape
from qjax.frontend.jaxpr.sources import first_line
from qjax.frontend.jaxpr.terms import Term, literal, ordered
from qjax.graph.names import Names
from qjax.text import printable

from ..tflite import limits
from .files import DOMAINS, names_read, needed_nodes, opset_of, parts
from .folding import FOLDED_ONLY, READS_NO_VALUES, Folder, array_of
from .operators import DEFINITIONS, Definition, Unsupported


class Unknown(enum.Enum):
    """What follows an unsupported node. Reading goes on, to find the others."""

    CONSTANT = enum.auto()
    LIVE = enum.auto()


Value = np.ndarray | Term | list[Term] | Unknown
Scope = MutableMapping[str, Value]

_QUANTIZED = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention")
_MOST_TERMS = 8 * limits.OPERATORS
_INT32 = np.iinfo(np.int32)


class Program:
    """One run of a model."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._opset = model, opset_of(model)
        self._read = names_read(model.graph)
        self._layer_names = Names(first=1)
        self._unsupported: dict[str, list[str]] = collections.defaultdict(list)
        self._literals: dict[int, tuple[np.ndarray, Term]] = {}
        self._folder = Folder(self._opset)
        self._terms: set[Term] = set()
        self._values: dict[str, Term] = {}
        self.constants: dict[str, list[tuple[str, int]]] = {}
        """For each layer, the name and the size of each real constant that it reads."""

    def run(self, inputs: Mapping[str, Term]) -> stepwise.Steps:
        outputs = self._graph(self._model.graph, dict(inputs))
        if self._unsupported:
            raise QjaxError(_refusal(self._unsupported))
        terms = []
        for declared, value in zip(self._model.graph.output, outputs, strict=True):
            if not (isinstance(value, Term) and value.live and value.size):
                cause = (
                    "is a sequence" if isinstance(value, list) else "does not depend on the inputs' values"
                )
                raise QjaxError(f"its output {declared.name!r} {cause}: export the model without it")
            terms.append(value)
        return stepwise.Steps(inputs, terms, self._values)

    def _graph(self, graph: onnx.GraphProto, scope: Scope) -> list[Value]:
        scope.update((tensor.name, array_of(tensor)) for tensor in graph.initializer)
        for sparse in graph.sparse_initializer:
            self._unsupported["a sparse constant"].append(sparse.values.name)
            scope[sparse.values.name] = Unknown.CONSTANT
        names = [output.name for output in graph.output]
        for node in needed_nodes(graph.node, names):
            layer = self._layer_names.unique(str(node.name or node.output[0]))
            operands = [_named(name, scope, layer) if name else None for name in node.input]
            results = self._results(node, layer, operands, scope)
            for position, name in enumerate(node.output):
                if name and position >= len(results) and name in self._read:
                    self._unsupported[f"{node.op_type} with its output {position} in use"].append(layer)
                scope[name] = result = results[position] if position < len(results) else Unknown.LIVE
                if name and isinstance(result, Term) and result.live:
                    self._values[name] = result
        return [_named(name, scope, "an output") for name in names]

    def _results(
        self, node: onnx.NodeProto, layer: str, operands: list[Value | None], scope: Scope
    ) -> Sequence[Value]:
        try:
            return self._node(node, layer, operands, scope)
        except Unsupported as reason:
            domain = "" if node.domain in DOMAINS else f"{node.domain}."
            self._unsupported[f"{domain}{node.op_type} {reason}".strip()].append(layer)
            return [Unknown.LIVE] * len(node.output)
        except QjaxError as error:
            raise QjaxError(f"{printable(f'{layer}  {node.op_type}')}: {error}") from None
        except (
            Exception
        ) as error:  # JAX, NumPy and ONNX each have their own kinds, for operands that do not fit.
            shapes = ", ".join(str(x.shape) for x in operands if isinstance(x, np.ndarray | Term))
            message = f"{layer}  {node.op_type} cannot take operands of shapes {shapes}: {first_line(error)}"
            raise QjaxError(
                f"{printable(message)}\n  fix: give input_shapes that the model accepts; the file may also be damaged"
            ) from error

    def _node(
        self, node: onnx.NodeProto, layer: str, operands: list[Value | None], scope: Scope
    ) -> Sequence[Value]:
        name, unread = node.op_type, READS_NO_VALUES.get(node.op_type)
        if node.domain not in DOMAINS:
            raise Unsupported("")
        if name == "If":
            return self._branch(node, operands[0], scope)
        read = [x for position, x in enumerate(operands) if position != unread]
        is_live = any(isinstance(x, Term | list) or x is Unknown.LIVE for x in read)
        if name not in DEFINITIONS and (is_live or name not in FOLDED_ONLY):
            raise Unsupported("")
        if any(isinstance(x, Unknown) for x in operands):
            return [Unknown.LIVE if is_live else Unknown.CONSTANT] * len(node.output)
        if name == "InstanceNormalization" and isinstance(x := operands[0], Term):
            (y,) = self._traced(node, DEFINITIONS[name], layer, [_in_groups(x), *operands[1:]])
            return [reshape(y, x.shape) if isinstance(y, Term) else np.reshape(np.asarray(y), x.shape)]
        if is_live or "Sequence" in name:
            return self._traced(node, DEFINITIONS[name], layer, operands)
        return self._folder.results(node, operands)

    def _branch(self, node: onnx.NodeProto, condition: Value | None, scope: Scope) -> Sequence[Value]:
        # ONNX Runtime sets up the branch that is not taken too.
        if foreign := [inner for inner in parts(node, onnx.NodeProto) if inner.domain not in DOMAINS]:
            raise Unsupported(f"with {foreign[0].domain}.{foreign[0].op_type} in a branch")
        if condition is Unknown.CONSTANT:
            return [Unknown.LIVE] * len(node.output)
        if not isinstance(condition, np.ndarray):
            raise Unsupported("on a condition that depends on the data")
        taken = helper.get_node_attr_value(node, "then_branch" if condition.item() else "else_branch")
        return self._graph(taken, collections.ChainMap({}, scope))

    def _traced(
        self, node: onnx.NodeProto, definition: Definition, layer: str, operands: Sequence[Value | None]
    ) -> Sequence[Value]:
        options = {
            attribute.name: _plain(helper.get_attribute_value(attribute)) for attribute in node.attribute
        }
        if unknown := sorted(options.keys() - definition.parameters):
            raise Unsupported(f"with the attribute {unknown[0]}")
        context = {"opset": self._opset, "output_count": len(node.output)}
        options |= {name: value for name, value in context.items() if name in definition.parameters}
        static = {}
        for position, x in enumerate(operands):
            if x is not None and definition.is_static(position):
                if not isinstance(x, np.ndarray):
                    raise Unsupported(f"whose {definition.parameters[position]} depends on the data")
                limits.require(x.size, limits.OPERATORS, f"elements of {definition.parameters[position]}")
                static[position] = (x if x.dtype.kind in "iub" else x.astype(np.float64)).tolist()
        terms = [None if position in static else self._term(x) for position, x in enumerate(operands)]

        def step(*arrays: jax.Array) -> object:
            results = definition.function(*(static.get(at, x) for at, x in enumerate(arrays)), **options)
            for y in jax.tree.leaves(results):
                limits.require_shape(y.shape, "its result")
            return results

        results = stepwise.run_step(layer, step, terms)
        self._terms.update(
            ordered(jax.tree.leaves(results), lambda term: term.live and term not in self._terms)
        )
        limits.require(len(self._terms), _MOST_TERMS, "the count of steps, with loops unrolled")
        named = zip(node.input, terms, strict=True)
        self.constants[layer] = [(n, x.size) for n, x in named if isinstance(x, Term) and not x.live]
        several = results if isinstance(results, tuple) else (results,)
        return [_settled(y) if isinstance(y, Term) else y for y in cast(tuple[Value, ...], several)]

    def _term(self, x: Value | None) -> Value | None:
        """A constant is one term wherever it is used, so that layers share their weights."""
        if not isinstance(x, np.ndarray):
            return x
        if id(x) not in self._literals:
            self._literals[id(x)] = x, literal(_held(x))
        return self._literals[id(x)][1]


def _in_groups(x: Term) -> Term:
    """PyTorch exports GroupNorm as an InstanceNorm of flattened groups. Flat, they would have to be transposed."""
    image = x.args[0].shape if x.op == "reshape" else ()
    if x.ndim == 3 and len(image) > 2 and image[0] == x.shape[0] and image[1] % x.shape[1] == 0:
        return reshape(x, (*x.shape[:2], image[1] // x.shape[1], *image[2:]))
    return x


def _held(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind in "OSUc":
        raise Unsupported("on text or complex numbers")
    if x.dtype.kind in "iu":
        return np.clip(x.astype(np.float64), _INT32.min, _INT32.max).astype(np.int32)
    return x if x.dtype == bool else x.astype(np.float32, copy=False)


def _settled(y: Term) -> Value:
    """A result that turns out to be constant, such as a product with zero, is folded from here on."""
    if y.live:
        return y
    return np.asarray(y.value, np.int64 if y.dtype == np.int32 else y.dtype)


def _named(name: str, scope: Scope, reader: str) -> Value:
    if name not in scope:
        raise QjaxError(
            printable(f"it is damaged: {reader} reads {name!r}, which nothing before it computes")
        )
    return scope[name]


def _plain(attribute: object) -> object:
    if isinstance(attribute, list):
        return [_plain(item) for item in attribute]
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else attribute


def _refusal(unsupported: Mapping[str, Sequence[str]]) -> str:
    lines = [
        printable(
            f"  {what}: {', '.join(layers[:3])}{f' and {len(layers) - 3} more' if len(layers) > 3 else ''}"
        )
        for what, layers in sorted(unsupported.items())
    ]
    if any(word in what for what in unsupported for word in _QUANTIZED):
        head, fix = (
            "it is quantized already, and qjax reads only float ONNX",
            "load the float model, and let qjax quantize it",
        )
    else:
        head = "it has operators that qjax cannot read"
        fix = "export the model without these steps, and do them before or after it"
    return "\n".join([f"{head}:", *lines, f"  fix: {fix}"])
