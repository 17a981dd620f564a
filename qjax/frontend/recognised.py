"""What the front end hands to the rest of qjax."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from ..graph import Graph
from ..typing import Array, PyTree
from .gradients.rules import GradientRules
from .jaxpr.terms import Term
from .lower.constants import Constants
from .training_mode.reading import Training


@dataclasses.dataclass(frozen=True, eq=False)
class Recognised:
    """A user's model as a float graph, and the way from its parameters to that graph's constants."""

    graph: Graph
    """Float32 (but for indices and masks), for one sample, with unique tensor names that come from parameter
    paths. Constants hold the values that they had when the model was traced."""
    params: PyTree
    """What trains: a pytree under the user's own paths."""
    stats: PyTree
    """What does not, such as BatchNorm's running statistics."""
    constants: Callable[[PyTree, PyTree], Mapping[str, Array]]
    """From `(params, stats)` to the constants that depend on them, by tensor name. It is differentiable,
    and gives the same bits however it is run."""
    to_model: Callable[[PyTree, PyTree], PyTree]
    """From `(params, stats)` to the user's kind of model, or of parameters. It changes nothing."""
    in_tree: PyTreeDef
    """The structure of the tuple of inputs, whose leaves are the graph's inputs."""
    out_tree: PyTreeDef
    rules: GradientRules = dataclasses.field(default_factory=GradientRules)
    state: tuple[np.ndarray, ...] = ()
    """What a streaming model remembers at the start. The graph's last inputs take it and its last outputs
    give the next, and `in_tree` and `out_tree` leave those out."""
    training: Training | None = None
    """The model in training mode. A graph from a file has no such mode."""
    version_1: Callable[[], "Recognised"] | None = None
    """Reads the model as `params` of version 1 need it, if that differs: statistics were then known by name
    only, and state was constant."""
    output_names: Sequence[str | None] = ()
    """What the model itself calls its flat outputs, where it has names other than the keys of `out_tree`."""
    layer_results: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """For a model whose layers all have names, the layer that each tensor is the result of, by the tensor's name."""
    calls_nets: bool = False
    """It calls the `apply_float` of a net."""

    @property
    def varying(self) -> set[str]:
        """The names of the constants that come from the model's variables. A file does not say."""
        return self.constants.names if isinstance(self.constants, Constants) else set()

    def constant_terms(self, params: PyTree, stats: PyTree) -> Mapping[str, Term]:
        """`constants` for a model that calls this one, and so holds the leaves as terms."""
        if isinstance(self.constants, Constants):
            return self.constants.over(params, stats)
        assert isinstance(params, Mapping)
        return params  # A file's parameters are its constants.

    def some_constants(self, names: Collection[str], params: PyTree) -> Mapping[str, Array]:
        """At least these of `constants`, in NumPy."""
        constants = self.constants.only(names) if isinstance(self.constants, Constants) else self.constants
        return constants(*jax.tree.map(np.asarray, (params, self.stats)))

    def parameter_numbers(self, name: str, numbers_of_leaf: Callable[[int], np.ndarray]) -> np.ndarray | None:
        """For each element of a constant, the number of the parameter that it is a multiple of, or else 0.

        `numbers_of_leaf` numbers the elements of the nth leaf of `params`. None if the constant is fixed.
        """
        if isinstance(self.constants, Constants):
            return self.constants.parameter_numbers(name, numbers_of_leaf)
        assert isinstance(self.params, Mapping)
        return numbers_of_leaf(sorted(self.params).index(name)) if name in self.params else None

    def as_version_1(self) -> "Recognised":
        if self.version_1 is None:
            return self
        earlier = self.version_1()
        assert self.training is not None and earlier.training is not None
        training = dataclasses.replace(earlier.training, stated=self.training.stated)
        return dataclasses.replace(earlier, training=training)
