"""The nodes of a net that the model calls. Each is emitted as it was, in float."""

import numpy as np

from ...graph import Tensor
from ...graph.interpret import float_spec
from ..jaxpr.graph_calls import Operation
from ..jaxpr.terms import INDEX, Term, held_as
from .drafts import Draft, Drafts, Operand
from .views import View


def operation(d: Drafts, term: Term) -> View:
    key = term["run"], term.args
    if key not in d.called:
        d.called[key] = _draft(d, term["run"], term.args)
    return View.of(d.called[key].outputs[term["index"]], term.shape)


def _draft(d: Drafts, operation: Operation, args: tuple[Term, ...]) -> Draft:
    node, operator = operation.node, operation.node.operator
    operands = [_operand(d, x) for x in operation.operands(args)]
    # A file's other attributes follow from its types, which the calling model chooses anew.
    attrs = {name: node.attrs[name] for name in operator.attrs}
    if operator.bias is not None:
        operands += [None] * (operator.bias + 1 - len(operands))
    # Later steps fold only into a node that states no activation, and a layer needs constant weights for that.
    is_computed = [isinstance(x, Tensor) for x in operands]
    if attrs.get("activation") == "NONE" and (operator.weights is None or sum(is_computed) == 1):
        del attrs["activation"]
    layer = "/".join([*_prefix(d, operation), node.name or node.op.lower()])
    results = [(tensor.shape, held_as(float_spec(tensor).dtype)) for tensor in node.outputs]
    return d.emit_layer(layer, node.op, operands, results, attrs)


def _operand(d: Drafts, x: Term | np.ndarray | None) -> Operand:
    if isinstance(x, Term):
        return d.arranged(d.views[x], None, x.shape) if x.live else x
    return x.clip(-(2**31), 2**31 - 1).astype(INDEX) if x is not None and x.dtype == np.int64 else x


def _prefix(d: Drafts, operation: Operation) -> list[str]:
    """Where the model holds the net's parameters: `backbone`, for `params["backbone"]["model"]`."""
    if operation.scope is None:
        return []
    path = list(map(str, d.paths[operation.scope.leaf]))
    path = path[: max(len(path) - operation.scope.depth, 0)]
    return path[path[:1] == ["params"] : -1 if path[-1:] == ["model"] else None]
