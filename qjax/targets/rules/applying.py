"""Applies rules to one node, however malformed."""

import traceback
from collections.abc import Iterable

from ...errors import QjaxError
from ...graph import Graph, Node
from ...graph.names import with_names_shortened
from ...ops.registry import OPERATORS
from ..definition import Target
from ..report import Finding
from .rule import Producers, Rule

MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What a predicate raises when operands or attributes are missing or make no sense."""

_ALTERNATIVES = {
    "DEQUANTIZE": "keep the model in integers, and dequantize its outputs in the application",
    "GATHER": "look the values up before the model, or use constant indices",
    "DIV": "multiply by a reciprocal, or by the square of an inverse square root",
    "LOG_SOFTMAX": "end the model at the logits, and take the log-softmax in the loss",
    "ARG_MIN": "take the arg max of the negated values",
    **dict.fromkeys(
        ["CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"],
        "none is needed if the CPU may keep the model's state, which it only copies; otherwise make the state "
        "an input and an output of the model, and name the pair in `qjax.trace(..., feedback=)`",
    ),
}


def finding(node: Node, index: int | None, rule: str, message: str, fix: str = "") -> Finding:
    return Finding(node.op, rule, with_names_shortened(message, node), node.source, fix, node.name, index)


def breaches(
    rules: Iterable[Rule],
    node: Node,
    index: int | None = None,
    scaled: bool = True,
    producers: Producers | None = None,
) -> tuple[list[Finding], list[Finding]]:
    """The rules that a node breaks, and those that wait for scales."""
    found, pending = [], []
    failed: list[tuple[Rule, Exception]] = []
    for rule in rules:
        if not rule.applies_to(node):
            continue
        try:
            if not scaled and rule.waits(node):
                pending.append(finding(node, index, rule.id, rule.sentence, rule.fix))
            elif message := rule.complaint(node, producers):
                found.append(finding(node, index, rule.id, message, rule.fix))
        except MALFORMED as error:
            failed.append((rule, error))
        except (NameError, ImportError, AssertionError) as error:
            raise _broken_rule(rule, node, error) from error
    # One fault, such as an operand that is not constant, can leave other rules nothing to read.
    if found or not failed:
        return found, pending
    rule, cause = failed[0]
    if not _is_built_in(rule) and _is_well_formed(node):
        raise _broken_rule(rule, node, cause) from cause
    message = f"rule {rule.id} cannot judge it ({type(cause).__name__}: {cause})"
    fix = f"give it the operands and attributes that {node.op} takes"
    return [finding(node, index, "malformed", message, fix)], pending


def _is_built_in(rule: Rule) -> bool:
    return str(getattr(rule.predicate, "__module__", "")).startswith("qjax.")


def _is_well_formed(node: Node) -> bool:
    inputs = dict.fromkeys(tensor for tensor in node.inputs if tensor and tensor.data is None)
    try:
        Graph(tuple(inputs), node.outputs, (node,)).verify()
    except QjaxError:
        return False
    return True


def _broken_rule(rule: Rule, node: Node, error: Exception) -> QjaxError:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return QjaxError(
        f"rule {rule.id} failed at {frame.filename}:{frame.lineno} with {type(error).__name__}: {error}. "
        f"Mend the rule. It was judging {node.place}, whose attributes are {', '.join(node.attrs) or 'none'}"
    )


def violations_of(
    node: Node,
    target: Target,
    index: int | None = None,
    scaled: bool = True,
    producers: Producers | None = None,
) -> tuple[list[Finding], list[Finding]]:
    """What keeps a node off a target, and the rules that wait for scales."""
    if node.op in OPERATORS and not (any(node.inputs) and node.outputs):
        inputs = sum(map(bool, node.inputs))
        message = f"it has {inputs} inputs and {len(node.outputs)} outputs, and must have both"
        return [finding(node, index, "malformed", message, f"give it the operands that {node.op} takes")], []
    if node.op in target.operators:
        return breaches(target.rules, node, index, scaled, producers)
    message = f"the operator is {node.op}, and must be one that {target} has (docs/targets.md lists them)"
    usual_fix = "build it from operators that the target has, or move it out of the model"
    return [finding(node, index, "operator", message, _ALTERNATIVES.get(node.op, usual_fix))], []
