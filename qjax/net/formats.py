"""The number format of each layer: what the user asked for, and what calibration decided beyond that."""

import dataclasses
import difflib
import functools
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np

from ..errors import QjaxError
from ..graph import Graph, Node, Tensor
from ..graph.layer_names import translated, with_full_names
from ..ops.registry import OPERATORS

Choice = str | Mapping[str, str]
"""One format for all layers, or a format for each pattern on the parameter path."""

VERSION = 2
"""Of `params`. Stored ones must keep their integers, so a change to what is planned applies from a version on."""

FLOAT = "float32"
WEIGHT_FORMATS = (*(f"int{bits}" for bits in range(2, 9)), FLOAT)
ACTIVATION_FORMATS = ("int8", "int16", "uint8", FLOAT)


def _matches(path: str, pattern: str) -> bool:
    return path == pattern or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")


@dataclasses.dataclass(frozen=True)
class Patterns:
    """A pattern matches a path and all below it, with shell wildcards. The longest that matches wins."""

    argument: str
    default: str
    patterns: Mapping[str, str]
    names_default: bool = dataclasses.field(default=False, compare=False, repr=False)
    """Whether the user wrote `default` out, so that calibration must keep to it."""

    @classmethod
    def parse(cls, argument: str, choice: Choice | None, known: Sequence[str]) -> "Patterns":
        if choice is None:
            return cls(argument, "int8", {})
        given = dict(choice) if isinstance(choice, Mapping) else {"*": choice}
        for pattern, name in given.items():
            if not isinstance(pattern, str):
                raise QjaxError(
                    f"a pattern in `{argument}` is {pattern!r}, and must be text such as 'head/*'"
                )
            if not isinstance(name, str) or name not in known:
                raise QjaxError(f"`{argument}` names the format {name!r}; the formats are {', '.join(known)}")
        names_default = "*" in given
        return cls(argument, given.pop("*", "int8"), given, names_default)

    def matching(self, paths: Iterable[str]) -> list[str]:
        paths = list(paths)
        return [pattern for pattern in self.patterns if any(_matches(path, pattern) for path in paths)]

    def chosen(self, paths: Iterable[str]) -> str | None:
        """The format that a pattern gives to any of `paths`."""
        matches = self.matching(paths)
        return self.patterns[max(reversed(matches), key=len)] if matches else None

    def __str__(self) -> str:
        """As it is given to `trace`."""
        choice = {"*": self.default, **self.patterns} if self.patterns else self.default
        return f"{self.argument}={choice!r}"

    def unused(self, nodes: Sequence[Node]) -> list[str]:
        used = self.matching(path for node in nodes for path in paths_of(node))
        return [pattern for pattern in self.patterns if pattern not in used]

    def require_matches(self, nodes: Sequence[Node]) -> None:
        for pattern in self.unused(nodes):
            near = difflib.get_close_matches(pattern, [node.name for node in nodes], n=5, cutoff=0)
            raise QjaxError(
                f"the pattern {pattern!r} in `{self.argument}` matches no layer; "
                f"the nearest are {', '.join(near) or 'none'}, and `print(net)` lists them all"
            )


def weights_of(node: Node) -> tuple[int, int] | None:
    """The position and channel axis of a node's constant weights."""
    weights = OPERATORS[node.op].weights if node.op in OPERATORS else None
    return weights if weights and node.inputs[weights[0]].data is not None else None


def paths_of(node: Node) -> list[str]:
    """What patterns are tried on: a layer's short and full names, and that of its weights."""
    weights = weights_of(node)
    # A layer that has no name in its file goes by the number that `trace` gives its result.
    names = [node.name] if node.alias is None else [node.name, node.alias or node.output.name]
    return [*names, node.inputs[weights[0]].name] if weights else names


@dataclasses.dataclass(frozen=True, order=True)
class Decision:
    """One thing that calibration chose, since plain int8 lost too much. The recipe keeps it as text."""

    kind: str
    """One word. For "activations" the value is a format; the pass that reads another kind describes it."""
    place: str
    """The name of a tensor of the traced graph. For a node, that of its first result."""
    value: str


@dataclasses.dataclass(frozen=True)
class Formats:
    weights: Patterns
    activations: Patterns
    version: int = VERSION
    decisions: tuple[Decision, ...] = ()
    """Sorted, and at most one of a kind for each place."""
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    """Each layer's other name, by which patterns also match the nodes that a rewrite puts in its place."""

    @classmethod
    def parse(cls, weights: Choice, activations: Choice | None) -> "Formats":
        return cls(
            Patterns.parse("weights", weights, WEIGHT_FORMATS),
            Patterns.parse("activations", activations, ACTIVATION_FORMATS),
        )

    def with_decisions(self, decisions: Iterable[Decision]) -> "Formats":
        """These formats with `decisions` in place of their own. Of two for one place, the later holds."""
        latest = {(decision.kind, decision.place): decision for decision in decisions}
        return dataclasses.replace(self, decisions=tuple(sorted(latest.values())))

    def decided(self, kind: str, tensor: Tensor) -> str | None:
        return self._decided.get((kind, tensor.name))

    @functools.cached_property
    def _decided(self) -> dict[tuple[str, str], str]:
        return {(decision.kind, decision.place): decision.value for decision in self.decisions}

    def leaves_open(self, node: Node) -> bool:
        """Whether calibration may choose the type of a node's activations, since the user named none."""
        stays_float = bool(weights_of(node)) and self.weight_format(node) == FLOAT
        return not (
            self.activations.names_default or self.activations.chosen(self.paths(node)) or stays_float
        )

    def require_matches(self, graph: Graph) -> None:
        self.weights.require_matches([node for node in graph.nodes if weights_of(node)])
        self.activations.require_matches(graph.nodes)

    def matched_to(self, graph: Graph) -> tuple[Graph, "Formats"]:
        """The graph and the formats to plan with. A pattern that matches no layer is refused."""
        self.require_matches(graph)
        if all(node.alias is None for node in graph.nodes):
            return graph, self
        if self.version == 1:
            # Its ranges are stored under full names, and a short name must not give a layer another format.
            graph = with_full_names(graph)
            plain = [dataclasses.replace(node, alias=None) for node in graph.nodes]
            if not (self.weights.unused(list(filter(weights_of, plain))) or self.activations.unused(plain)):
                graph = graph.replace(nodes=plain)
        aliases = {node.name: node.alias or node.name for node in graph.nodes}
        return graph, dataclasses.replace(self, aliases=aliases)

    def paths(self, node: Node) -> list[str]:
        return [*paths_of(node), translated(node.name, self.aliases)] if self.aliases else paths_of(node)

    def difference(self, other: "Formats", graph: Graph) -> str | None:
        """The first layer of `graph` that the two give other formats."""
        if (self.weights, self.activations) == (other.weights, other.activations):
            return None
        if self.decisions or other.decisions:
            return self.with_decisions(()).difference(other.with_decisions(()), graph)
        for node in graph.nodes:
            if weights_of(node) and (ours := self.weight_format(node)) != other.weight_format(node):
                return f"{ours} weights in {node.name}, and not {other.weight_format(node)}"
            if self.dtype_of(node) != other.dtype_of(node):
                return f"{self.dtype_of(node)} activations in {node.name}, and not {other.dtype_of(node)}"
        return None

    def weight_format(self, node: Node) -> str:
        return self.weights.chosen(self.paths(node)) or self.weights.default

    def highest_level(self, node: Node) -> int:
        """The largest magnitude of a node's integer weights: 7 for int4."""
        return 2 ** (int(self.weight_format(node).removeprefix("int")) - 1) - 1

    def singles_out(self, node: Node) -> bool:
        return self._own_format(node) is not None

    def dtype_of(self, node: Node) -> np.dtype:
        """The type of a node's activations. A layer with float weights is float throughout."""
        if weights_of(node) and self.weight_format(node) == FLOAT:
            return np.dtype(FLOAT)
        return np.dtype(self._own_format(node) or self.activations.default)

    def _own_format(self, node: Node) -> str | None:
        decided = self.decided("activations", node.outputs[0]) if node.outputs else None
        return self.activations.chosen(self.paths(node)) or decided
