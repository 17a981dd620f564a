"""How much of the error at a net's outputs each source of error causes, by itself.

A pass for each source would take a time that grows with the square of the model's depth. Instead, one backward
pass carries a few random probes from the outputs to every tensor. The product of a probe's gradient with the
error at a tensor is that error's first-order effect on the probe, and its square estimates the squared error
at the outputs. Large errors are not linear, so the largest are then measured by real passes. One more pass,
with all the others together, shows whether the estimates have missed a cause, and halving finds it.
"""

import collections
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from qjax.core.promotion import standard_promotion
from qjax.graph import Node, Tensor
from qjax.net.net import Net
from qjax.net.plan.plan import Range
from qjax.typing import Array, Params

from .clips import ELEMENTS, Clip, activation_elements
from .node_programs import difference, is_real
from .passes import Cause, Errors, Passes, Slot, Step, Values
from .scores import Channel, Tally

Key = TypeVar("Key", bound=Hashable)

PROBES = 4
WORK, STEP_WORK = 1 << 30, 1 << 15
"""The elements that the real passes may compute, and how many take as long as calling a step does."""
FEWEST_PASSES, SEARCHES = 6, 3
MISSED = 2.0
"""The causes that are only estimated hide another if their error together is this many times the estimate."""


class Attribution:
    """Errors are shares of the outputs' variance, as `Evaluation.error` is. With `channels`, only those count."""

    def __init__(
        self, net: Net, params: Params, clips: Sequence[Clip], channels: Collection[Channel] = ()
    ) -> None:
        params, net = net.checked(params), net.for_params(params)
        self.plan, self._clips, frames = net.plan, clips, len(clips[0].frames)
        self._passes = Passes(net, params, frames)
        self.constants = self._passes.constants
        """Unrounded."""
        self.causes = list(dict.fromkeys(cause for step in self._passes.steps for cause in step.causes))
        moved = {name for name, entry in params["ranges"].items() if "nudge" in entry or "shift" in entry}
        nodes = (node for node in self.plan.graph.nodes if any(t.name in moved for t in node.tensors))
        self._corrected = {Cause(node.output, constants=True) for node in nodes}
        self._kept: dict[Clip, Values] = {}
        elements = activation_elements(net) * frames * sum(clip.count for clip in clips)
        self._keeps = elements <= ELEMENTS
        self._affordable = max(
            WORK // (elements + STEP_WORK * len(self._passes.steps) * len(clips)), FEWEST_PASSES
        )
        tally = Tally()
        for clip, values in self._in_float():
            for slots in self._passes.outputs:
                outputs = [self._rows(i, values[slot], clip) for i, slot in enumerate(slots)]
                tally.add(outputs, outputs)
        self._importance = tally.importance(channels)

    def by_range(self) -> dict[Range | Node, float]:
        """The error of each range, and that of each node's constants."""
        ranges, producers = self.plan.ranges, self.plan.graph.producers
        return self.by(lambda cause: producers[cause.tensor] if cause.constants else ranges[cause.tensor])

    def by(self, key: Callable[[Cause], Key]) -> dict[Key, float]:
        """The error of each group of causes that have one `key`, the largest first."""
        groups: dict[Key, list[Cause]] = collections.defaultdict(list)
        for cause in self.causes:
            groups[key(cause)].append(cause)
        is_small = len(groups) <= self._affordable
        effects: dict[Key, np.ndarray] = {}
        if self._corrected or not is_small:
            effects = self._effects(
                lambda step, values: ((key(c), self._passes.errors(step, c, values)) for c in step.causes)
            )
        if is_small:
            errors = dict(zip(groups, self.measured(list(groups.values())), strict=True))
        else:
            errors = self._estimated_and_checked(groups, effects)
        if self._corrected:
            for name, share in self._own_shares(groups, effects):
                errors[name] *= share
        return dict(sorted(errors.items(), key=lambda item: -item[1]))

    def measured(self, groups: Sequence[Collection[Cause]]) -> list[float]:
        """The error of each group, by a real pass."""
        errors = [0.0] * len(groups)
        for clip, values in self._in_float():
            for index, group in enumerate(groups):
                with standard_promotion():
                    changed = self._passes.disturbed(values, set(group))
                for position, slot in self._outputs():
                    if slot in changed:
                        error = self._rows(position, difference(changed[slot], values[slot]), clip)
                        errors[index] += float(
                            np.square(error, dtype=np.float64).sum(0) @ self._importance[position]
                        )
        return errors

    def with_other_weights(
        self, choices: Callable[[Tensor], Mapping[Key, Array]]
    ) -> dict[tuple[Tensor, Key], float]:
        """The estimated error of each weight tensor, if it had each of the values that `choices` gives for it."""

        def errors(step: Step, values: Values) -> Iterator[tuple[tuple[Tensor, Key], Errors]]:
            if step.programs is not None:
                operands, results = ([values[slot] for slot in slots] for slots in (step.reads, step.writes))
                for tensor in filter(self.plan.weights.__contains__, step.programs.node.inputs):
                    for name, weights in choices(tensor).items():
                        yield (tensor, name), step.programs.error_with({tensor: weights}, operands, results)

        return {key: _energy(effects) for key, effects in self._effects(errors).items()}

    def _own_shares(
        self, groups: Mapping[Key, Sequence[Cause]], effects: Mapping[Key, np.ndarray]
    ) -> Iterator[tuple[Key, float]]:
        """Calibration moves weights and biases to cancel the errors of earlier layers. That part is no fault.

        It is a least-squares fit, so its energy is minus its product with those errors. One standard error of
        that product stays with the layer, since few probes give it only roughly.
        """
        earlier = np.zeros(())
        for name, causes in groups.items():
            if all(cause.constants for cause in causes):
                products, whole = effects[name] * earlier, _energy(effects[name])
                if whole and self._corrected.issuperset(causes):
                    own = max(whole + float(products.sum()), 0) + _energy(products) ** 0.5
                    yield name, min(own / whole, 1)
                earlier = earlier + effects[name]

    def _estimated_and_checked(
        self, groups: Mapping[Key, Sequence[Cause]], effects: Mapping[Key, np.ndarray]
    ) -> dict[Key, float]:
        errors = {name: _energy(effects[name]) for name in groups}
        known: set[Key] = set()

        def measure(names: Sequence[Key]) -> None:
            errors.update(zip(names, self.measured([groups[name] for name in names]), strict=True))
            known.update(names)

        def together(names: Sequence[Key]) -> tuple[float, float]:
            """The measured error of several groups, and its estimate."""
            (found,) = self.measured([[cause for name in names for cause in groups[name]]])
            return found, _energy(np.sum([effects[name] for name in names], axis=0))

        # An estimate that proves too large gives its place to another, which is measured in the second round.
        for count in (self._affordable, FEWEST_PASSES // 2):
            largest = sorted(errors, key=errors.__getitem__, reverse=True)[:count]
            if names := [name for name in largest if name not in known]:
                measure(names)
        for _ in range(SEARCHES):
            if not (rest := [name for name in groups if name not in known]):
                break
            found, estimate = together(rest)
            if found <= max(MISSED * estimate, estimate + max(errors.values())):
                break
            while len(rest) > 1:
                halves = rest[: len(rest) // 2], rest[len(rest) // 2 :]
                rest = max(halves, key=lambda half: np.subtract(*together(half)))
            measure(rest)
        return errors

    def _effects(
        self, errors_of: Callable[[Step, Values], Iterator[tuple[Key, Errors]]]
    ) -> dict[Key, np.ndarray]:
        """The first-order effect of each error on each probe of each sample."""
        generator, ends = np.random.default_rng(0), np.cumsum([clip.count for clip in self._clips])
        effects: dict[Key, np.ndarray] = collections.defaultdict(lambda: np.zeros((PROBES, ends[-1])))
        for (clip, values), end in zip(self._in_float(), ends, strict=True):
            with standard_promotion():
                for step, gradients in self._passes.backwards(values, self._probes(values, generator)):
                    for key, errors in errors_of(step, values):
                        for gradient, error in zip(gradients, errors, strict=True):
                            if gradient is not None and error is not None:
                                effects[key][:, end - clip.count : end] += _products(gradient, error)[
                                    :, : clip.count
                                ]
        return effects

    def _probes(self, values: Values, generator: np.random.Generator) -> dict[Slot, np.ndarray]:
        """Each element of the outputs is in one probe, with a random sign. So a few outputs are probed exactly."""
        probes: dict[Slot, np.ndarray] = {}
        first = 0
        for position, slot in self._outputs():
            if not is_real(slot[0]):
                continue
            shape, factors = np.shape(values[slot]), np.sqrt(self._importance[position])
            weights = np.resize(factors, slot[0].size) * generator.choice([-1, 1], (shape[0], slot[0].size))
            owners = (first + np.cumsum(weights[0] != 0)) % PROBES
            probe = weights * (owners == np.arange(PROBES)[:, None, None])
            probes[slot] = probes.get(slot, 0) + probe.reshape(PROBES, *shape).astype(np.float32)
            first += int(np.count_nonzero(weights[0]))
        return probes

    def _outputs(self) -> Iterator[tuple[int, Slot]]:
        return (pair for slots in self._passes.outputs for pair in enumerate(slots))

    def _rows(self, position: int, values: Array, clip: Clip) -> np.ndarray:
        """An output's real samples, with a column for each channel. Logits count as the output behind them."""
        shape = self.plan.graph.outputs[position].shape
        return np.asarray(values)[: clip.count].reshape(-1, shape[-1] if len(shape) > 1 else 1)

    def _in_float(self) -> Iterator[tuple[Clip, Values]]:
        """A large model's activations are held for one clip at a time."""
        for clip in self._clips:
            if clip not in self._kept:
                if not self._keeps:
                    for values in self._kept.values():
                        values.clear()  # The caller's loop still refers to them.
                    self._kept.clear()
                with standard_promotion():
                    self._kept[clip] = self._passes.in_float(clip)
            yield clip, self._kept[clip]


def _products(gradient: Array, error: Array) -> np.ndarray:
    probes, samples = np.shape(gradient)[:2]
    return np.einsum(
        "psn,sn->ps",
        np.asarray(gradient).reshape(probes, samples, -1),
        np.asarray(error).reshape(samples, -1),
    )


def _energy(effects: np.ndarray) -> float:
    return float(np.square(effects).sum())
