"""What the front end hands to the rest of qjax."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ..fixedpoint.scales import Array
from ..graph import Graph
from .rules import GradientRules


@dataclasses.dataclass(frozen=True, eq=False)
class Normalisation:
    """A BatchNorm that was folded into a node with weights."""

    node: str
    """The name of that node, and of its output."""
    mean: tuple[Any, ...]
    """The path of the running mean in `stats`, as `jax.tree.leaves_with_path` gives it."""
    variance: tuple[Any, ...]
    momentum: float
    unfolded: Callable[[Any, Any], Mapping[str, Array]]
    """From `(params, stats)` to the node's weights and bias by tensor name, as they are before this
    BatchNorm. With those and no activation, the node computes what is normalised, channels last."""
    constants: Callable[[Any, Any], Mapping[str, Array]]
    """Like `Recognised.constants`, for this node alone."""


@dataclasses.dataclass(frozen=True)
class Dropout:
    """A dropout that the graph leaves out."""

    tensor: str
    rate: float
    mask_shape: tuple[int, ...]
    """The tensor's shape, with 1 where one decision holds along a whole axis."""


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
    rules: GradientRules = dataclasses.field(default_factory=GradientRules)
    normalisations: tuple[Normalisation, ...] = ()
    dropouts: tuple[Dropout, ...] = ()
    lost_dropouts: tuple[str, ...] = ()
    """The user's line of each dropout that has no tensor of its own to act on."""
