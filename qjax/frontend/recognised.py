"""What the front end hands to the rest of qjax."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ..fixedpoint.scales import Array
from ..graph import Graph


@dataclasses.dataclass(frozen=True, eq=False)
class Recognised:
    """A user's model as a float graph, and the way from its parameters to that graph's constants."""

    graph: Graph
    """Float32 (but for indices and masks), for one sample, with unique tensor names that come from parameter
    paths. Constants hold the values that they had when the model was traced."""
    params: Any
    """What trains: a pytree under the user's own paths."""
    stats: Any
    """What does not, such as BatchNorm's running statistics."""
    constants: Callable[[Any, Any], Mapping[str, Array]]
    """From `(params, stats)` to the constants that depend on them, by tensor name. It is differentiable,
    and gives the same bits however it is run."""
    to_model: Callable[[Any, Any], Any]
    """From `(params, stats)` to the user's kind of model, or of parameters. It changes nothing."""
    in_tree: Any
    """The structure of the tuple of inputs, whose leaves are the graph's inputs."""
    out_tree: Any
