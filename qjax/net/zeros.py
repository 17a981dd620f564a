"""The way back from a plan's weights to the model's parameters, and the zeros there that were put on purpose."""

import math
from collections.abc import Mapping

import jax
import numpy as np

from ..frontend.recognised import Recognised
from ..graph import Graph, Node, Tensor
from ..graph.expand.weights import has_integer_activations
from ..typing import PyTree
from .formats import weights_of
from .masks import Masks, as_mask, is_removed, mask_keys
from .plan.plan import Plan

GROUP, KEPT_IN_GROUP = 4, 2
"""2:4 sparsity: of each four weights along the last axis, which holds the input channels, at most two remain."""


class Parameters:
    """A copy of `params["model"]` and its masks, as vectors in which each element has a number.

    Number 0 stands for no parameter.
    """

    def __init__(self, source: Recognised, model: PyTree, masks: Masks) -> None:
        self._source, self._keys = source, mask_keys(model)
        leaves, self._structure = jax.tree.flatten(model)
        self._shapes = [np.shape(leaf) for leaf in leaves]
        self._starts = np.cumsum([1, *map(math.prod, self._shapes)])
        self.values = np.concatenate([np.zeros(1), *map(np.ravel, leaves)], dtype=np.float32)
        self.removed = np.zeros(len(self.values), bool)
        self.has_mask = np.zeros(len(self.values), bool)
        for key, removed, has_mask in zip(
            self._keys, *map(self._split, (self.removed, self.has_mask)), strict=True
        ):
            if key in masks:
                removed[...], has_mask[...] = is_removed(np.asarray(masks[key])), True

    def _split(self, vector: np.ndarray) -> list[np.ndarray]:
        """A view for each leaf."""
        starts = zip(self._starts, self._shapes, strict=False)
        return [vector[start : start + math.prod(shape)].reshape(shape) for start, shape in starts]

    @property
    def model(self) -> PyTree:
        """Views of `values`."""
        return jax.tree.unflatten(self._structure, self._split(self.values))

    @property
    def masks(self) -> dict[str, np.ndarray]:
        leaves = zip(self._keys, *map(self._split, (self.removed, self.has_mask)), strict=True)
        return {key: as_mask(removed) for key, removed, has_mask in leaves if has_mask.any()}

    def remove(self, numbers: np.ndarray) -> None:
        self.values[numbers], self.removed[numbers], self.has_mask[numbers] = 0, True, True

    def release(self, numbers: np.ndarray) -> None:
        """Lets these train. Their mask stays, to say that their zeros are not to be held again."""
        self.removed[numbers], self.has_mask[numbers] = False, True

    def zeros_among_others(self) -> np.ndarray:
        """Whether each parameter is a zero in an array that does not hold only zeros."""
        zeros = np.zeros(len(self.values), bool)
        for found, leaf in zip(self._split(zeros), self._split(self.values), strict=True):
            found[...] = (leaf == 0) & leaf.any()
        return zeros

    def numbers(self, constant: Tensor) -> np.ndarray:
        """For each element of one of `plan.sources`, the number of the parameter that it is a multiple of."""
        if constant.origin is None:
            numbers = self._source.parameter_numbers(constant.name, self._numbers_of_leaf)
            return np.zeros(constant.shape, np.int32) if numbers is None else numbers
        # A rewrite's function moves and scales its largest argument. If it does more, the ratio is no integer.
        function, arguments = constant.origin
        largest = max(argument.size for argument in arguments)
        given = [self.numbers(one) if one.size == largest else None for one in arguments]

        def result(of_numbers: bool) -> np.ndarray:
            pairs = zip(arguments, given, strict=True)
            values = (one.data if x is None else x if of_numbers else x > 0 for one, x in pairs)
            return np.asarray(function(*(np.asarray(x, np.float64) for x in values)))

        with np.errstate(all="ignore"):
            ratio = result(True) / result(False)
            found = np.rint(ratio)
            is_number = (np.abs(ratio - found) < 1e-6) & (found > 0) & (found < len(self.values))
        return np.where(is_number, found, 0).astype(np.int32)

    def _numbers_of_leaf(self, index: int) -> np.ndarray:
        return np.arange(*self._starts[index : index + 2], dtype=np.int32).reshape(self._shapes[index])


def _by_channel(weights: np.ndarray, axis: int) -> np.ndarray:
    """With a row for each output channel."""
    return np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)


def in_groups(weights: np.ndarray) -> np.ndarray:
    """With a new last axis for each aligned group of input channels. The last group is filled up with zeros."""
    padded = np.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, -weights.shape[-1] % GROUP)])
    return padded.reshape(*weights.shape[:-1], -1, GROUP)


def with_found_zeros(
    source: Recognised, plan: Plan, model: PyTree, masks: Masks, constants: Mapping[Tensor, np.ndarray]
) -> Masks:
    """`masks`, and masks for the layers that were pruned elsewhere. `constants` are those that `model` gives."""
    layers = {}
    for node in plan.graph.nodes:
        if (slot := weights_of(node)) and (tensor := node.inputs[slot[0]]) in constants:
            layers[tensor] = node, slot[1]
    layers = {tensor: layer for tensor, layer in layers.items() if not np.all(constants[tensor])}
    if not layers:
        return masks
    parameters, hidden = Parameters(source, model, masks), _hidden(plan.graph)
    is_zero, is_rounded = parameters.zeros_among_others(), has_integer_activations(source.graph)
    for tensor, (node, axis) in layers.items():
        numbers = parameters.numbers(plan.sources[tensor])
        own = numbers[numbers > 0]
        values, is_pruned = parameters.values[numbers], parameters.removed[own].any()
        if parameters.values[own].all() or (parameters.has_mask[own].all() and not is_pruned):
            continue
        if is_zero[own].any() and not _is_initial(_by_channel(values, axis), node in hidden):
            if not (is_rounded and _is_rounding(tensor, values)):
                parameters.remove(own[is_zero[own]])
        elif not is_pruned:
            # Weights behind a dead unit will still be zero at the next calibration, and must not look pruned.
            parameters.release(own)
    return parameters.masks


def _hidden(graph: Graph) -> set[Node]:
    """The nodes whose results reach a layer with weights."""
    nodes: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = (reader for tensor in node.outputs for reader in graph.consumers[tensor])
        if any(reader in nodes or weights_of(reader) for reader in readers):
            nodes.add(node)
    return nodes


def _is_initial(rows: np.ndarray, is_hidden: bool) -> bool:
    """Whether the zeros are where a layer starts, and are meant to train."""
    counts, others = np.count_nonzero(rows, axis=1), rows[rows != 0]
    if not others.size or rows.shape[1] == 1:  # All zeros, or the gains of a norm.
        return True
    is_identity = counts.max() == 1 and (others == others[0]).all()
    has_new_outputs = not is_hidden and np.isin(counts, (0, rows.shape[1])).all()
    return bool(is_identity or has_new_outputs)


def _is_rounding(tensor: Tensor, values: np.ndarray) -> bool:
    """Whether an integer graph's weights have only the zeros that rounding gives: about half as many as ones."""
    if values.shape[-1] >= GROUP and np.count_nonzero(in_groups(values), axis=-1).max() <= KEPT_IN_GROUP:
        return False
    steps = np.abs(tensor.quantize(values).astype(int) - np.ravel(tensor.zero_point)[0])
    ones = int(np.count_nonzero(steps == 1))
    return int(np.count_nonzero(values == 0)) <= ones + 3 * math.sqrt(ones + 1)
