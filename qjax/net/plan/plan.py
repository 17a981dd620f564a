"""How a traced model is quantized: all that is decided before there is data."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping

import numpy as np

from ...graph import Graph, Node, Tensor
from ...graph.loops.schedule import Schedule
from ...targets.legalize.forms.builder import Limit
from ...targets.toolchain import ScaleMatching
from ..formats import Formats

LOWEST_SCALE, HIGHEST_SCALE = 1e-18, 2.0**30
"""A product of two scales is still a normal float32, as the runtimes require of a bias's. Compilers
refuse scales from 2**31."""


def made_from(source: Tensor) -> set[str]:
    """The names of the constants behind one that a rewrite may have derived from them."""
    return set().union(*map(made_from, source.origin[1])) if source.origin else {source.name}


@dataclasses.dataclass(frozen=True)
class ScaleBound:
    """A result's scale is at least the product of the scales of `factors`, divided by `limit`."""

    factors: tuple[Tensor, ...]
    limit: float


@dataclasses.dataclass(frozen=True)
class Tie:
    """A range from `low` to `high`, times `size ** degree`, where the learned range of `source` reaches `size`."""

    low: float
    high: float
    source: Tensor | None = None
    degree: float = 0.0


@dataclasses.dataclass(frozen=True, eq=False)
class Range:
    """The scale and zero point that some tensors share."""

    name: str
    """Its key in `params["ranges"]`."""
    dtype: np.dtype
    tensors: tuple[Tensor, ...]
    """Calibration covers the finite values of all of these."""
    fixed: tuple[float, int] | None = None
    """The scale and zero point, if an operator or the user dictates them. Then it is not in `params`."""
    headroom: float = 0.0
    """How far it must reach below the lowest value, for masked logits to vanish in a softmax."""
    scale_bounds: tuple[ScaleBound, ...] = ()
    product_of: tuple[Tensor, ...] = ()
    """The operands of the MUL that makes it, if its scale must suit `Plan.matching`."""
    signed: bool = True
    """Whether training can make its values negative."""
    ceiling: float = np.inf
    """What training cannot make them exceed, as after a ReLU6."""
    tie: Tie | None = None
    """Its ends, if they follow from arithmetic. Neither data nor training has a say in them then."""


@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
    """Weights with a learned scale for each channel along `axis`, or with one scale if that is None."""

    levels: tuple[int, int]
    """The lowest and highest integer."""
    axis: int | None
    zero_point: int = 0
    lowest_scale: float = LOWEST_SCALE
    lowest_multiplier: float = 2.0**-30
    """The scale widens until the rescaling to each result is this large, since runtimes refuse less."""
    trained: bool = True
    """False for weights that a rewrite invented, to interpolate or to average."""

    @property
    def max_magnitude(self) -> int:
        """The steps from zero to the farther end."""
        return max(self.levels[1] - self.zero_point, self.zero_point - self.levels[0])


@dataclasses.dataclass(frozen=True, eq=False)
class InputOffset:
    """One of `Plan.offsets`, as the layer after it sees it. Its bias makes up for what rounding takes off."""

    constant: Tensor
    value: float
    summed: tuple[int, ...]
    """The axes of the layer's weights that one output sums over."""


@dataclasses.dataclass(frozen=True, eq=False)
class Bias:
    """A bias, whose scale is the product of two others. The weights' scale widens until it fits."""

    input: Tensor
    weights: Tensor
    output: Tensor
    limit: float = 2.0**30
    """Half of int32 is left for the sum of products."""
    remainder: np.ndarray | None = None
    """What float32 lost of a file's large integers."""
    must_agree: bool = False
    """The weights' one scale must suit `Plan.matching`."""
    offset: InputOffset | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A quantized constant that is in none of `ranges`, `weights` and `biases` spans its own values."""

    graph: Graph
    """The frozen graph, but for its scales and integers."""
    results: tuple[Tensor, ...]
    """What `apply` returns: the outputs, or the logits before them."""
    sources: Mapping[Tensor, Tensor]
    """For each constant that is computed from the model: the front end's float constant."""
    ranges: Mapping[Tensor, Range]
    """For each quantized activation, and each constant that shares a scale with one."""
    weights: Mapping[Tensor, Weights]
    biases: Mapping[Tensor, Bias]
    real_inputs: tuple[Tensor, ...]
    """The inputs as `apply` takes them."""
    formats: Formats
    pinned_outputs: tuple[Tensor, ...] = ()
    agreeing_matmuls: tuple[Node, ...] = ()
    """Products of two matrices whose operands' scales must suit `Plan.matching`."""
    smoothing: tuple[Node, ...] = ()
    """Products with a constant of ones, to which calibration gives a gain for each channel."""
    limits: Mapping[Node, Limit] = dataclasses.field(default_factory=dict)
    """For the nodes whose results a form holds only up to some size."""
    unclipped: Mapping[Tensor, np.ndarray] = dataclasses.field(default_factory=dict)
    """What the float model has for the constants that only clip integers to a narrower type."""
    offsets: tuple[Node, ...] = ()
    """Sums with one number, which are given the formats that leave their integers as they are."""

    @property
    def matching(self) -> ScaleMatching | None:
        """How scales are moved so that the target's compiler and the runtime find the same multipliers."""
        return self.graph.target.toolchain.matching

    @functools.cached_property
    def schedules(self) -> dict[Hashable, Schedule]:
        """Those that `schedule_of` has made."""
        return {}

    @functools.cached_property
    def learned_ranges(self) -> list[Range]:
        return [range_ for range_ in dict.fromkeys(self.ranges.values()) if range_.fixed is None]

    @functools.cached_property
    def observed_ranges(self) -> list[Range]:
        """The learned ranges that calibration chooses from data."""
        return [range_ for range_ in self.learned_ranges if range_.tie is None]

    def learns_scale(self, tensor: Tensor) -> bool:
        """Eight bits hold every weight well enough, so only narrower ones learn where to clip."""
        return self.weights[tensor].max_magnitude < 127 or self.formats.version == 1

    @functools.cached_property
    def ranges_by_name(self) -> list[Range]:
        """The learned ranges, in the order that they have in every vector."""
        return sorted(self.learned_ranges, key=lambda range_: range_.name)

    @functools.cached_property
    def head(self) -> set[Tensor]:
        """The learned activations of the last layers with weights, and all after them.

        Their clipped elements keep their gradient. An output that has overshot its range could not come back
        otherwise, and no later layer makes up for it. Version 1 has no such rule, and resumes as it began.
        """
        if self.formats.version == 1:
            return set()
        hidden: set[Tensor | None] = set()
        for node in reversed(self.graph.nodes):
            if node.attrs.get("activation", "NONE") != "NONE" and node.output not in self.results:
                hidden.update(node.outputs)
            if node.operator.weights is not None or not hidden.isdisjoint(node.outputs):
                hidden.update(node.inputs)
        # Beyond its range, a function such as a logarithm has a slope that would swamp all others.
        linear = {tensor for tensor, node in self.graph.producers.items() if node.operator.degree == 1}
        learned = {tensor for range_ in self.learned_ranges for tensor in range_.tensors}
        return (learned & linear) - hidden

    @functools.cached_property
    def range_names(self) -> list[str]:
        """The keys that calibration gives to `params["ranges"]`."""
        return [range_.name for range_ in self.learned_ranges] + [tensor.name for tensor in self.weights]
