"""How near some outputs are to their reference, summed batch by batch in constant memory."""

import dataclasses
import math
from collections.abc import Collection, Sequence

import numpy as np

from qjax.errors import QjaxError

FLOAT32_NOISE = 2 * float(np.finfo(np.float32).eps)
"""A channel that moves by less than this share of its mean is constant."""

Channel = tuple[int, int]
"""The position of an output, and a position along its last axis."""


def decibels(share: float) -> float:
    """The signal-to-noise ratio of a squared error that is `share` of the signal."""
    return math.inf if share == 0 else -10 * math.log10(share)


@dataclasses.dataclass(frozen=True, repr=False)
class Evaluation:
    """What `evaluate` measured. A channel is a position along an output's last axis.

    ```python
    assert training.evaluate(net, params, batches).worst_db > 20
    ```
    """

    db: float
    """Variance over squared error. Each channel's mean is taken out, and several outputs count alike."""
    worst_db: float
    """The same for the worst channel."""
    worst_output: int
    """The position of its output, among the flattened outputs."""
    worst_channel: int
    cosine: float
    """The mean, over samples and outputs, of the cosine with the reference."""
    agreement: float
    """How often the top class is the reference's, in the first output that has classes. NaN if none has."""
    samples: int
    varied: bool
    """False if no output varied, as with one sample. The dB then count the channels' offsets as signal."""
    channel_db: tuple[np.ndarray, ...] = dataclasses.field(compare=False)
    """For each output, the dB of each channel."""
    score: float | None = None
    """With labels: the integer net's top-1 accuracy, or its metric."""
    float_score: float | None = None
    """The same for the float model."""

    @property
    def error(self) -> float:
        """The squared error as a share of the variance. Unlike dB, those of separate causes nearly add up."""
        return 10 ** (-self.db / 10)

    def __repr__(self) -> str:
        output = f" of output {self.worst_output}" if len(self.channel_db) > 1 else ""
        parts = [
            f"{self.db:.1f} dB on {self.samples:,} sample(s)" + ("" if self.varied else " that do not vary"),
            f"{self.worst_db:.1f} dB in the worst channel ({self.worst_channel}{output})",
            f"cosine {self.cosine:.4f}",
        ]
        if not math.isnan(self.agreement):
            parts.append(f"agreement {self.agreement:.1%}")
        if self.score is not None:
            parts.append(f"score {self.score:.4g}, and {self.float_score:.4g} in float")
        return "; ".join(parts)


class Tally:
    """Running sums over batches: `add` each, and then take the `result`."""

    def __init__(self) -> None:
        self._sums: list[_Sums] = []
        self._samples = 0

    def add(self, outputs: Sequence[np.ndarray], reference: Sequence[np.ndarray]) -> "Tally":
        """One batch: an array of real values for each output, with the samples along axis 0."""
        found, wanted = ([np.atleast_1d(x) for x in arrays] for arrays in (outputs, reference))
        shapes, wanted_shapes = [x.shape for x in found], [x.shape for x in wanted]
        if shapes != wanted_shapes or not wanted:
            raise QjaxError(f"outputs of the shapes {shapes} cannot be compared with {wanted_shapes}")
        channels = [x.shape[-1] if x.ndim > 1 else 1 for x in wanted]
        if not self._sums:
            self._sums = [_Sums(n, x.dtype.kind in "biu") for n, x in zip(channels, wanted, strict=True)]
        if channels != (before := [sums.channels for sums in self._sums]):
            raise QjaxError(f"the outputs have {channels} channels, and those before had {before}")
        for sums, x, y in zip(self._sums, found, wanted, strict=True):
            if y.size:
                sums.add(x.astype(np.float64), y.astype(np.float64))
        self._samples += max(map(len, wanted))
        return self

    def result(self) -> Evaluation:
        counted, shares = self._counted(), [sums.channel_shares() for sums in self._sums]
        worst = max(counted, key=lambda position: shares[position].max())
        classes = next((s for s in self._sums if s.rows and (s.discrete or s.channels > 1)), None)
        return Evaluation(
            db=decibels(float(np.mean([sums.share() for sums in counted.values()]))),
            worst_db=decibels(float(shares[worst].max())),
            worst_output=worst,
            worst_channel=int(shares[worst].argmax()),
            cosine=float(np.mean([sums.cosine() for sums in counted.values()])),
            agreement=math.nan if classes is None else classes.agreeing / classes.choices,
            samples=self._samples,
            varied=any(sums.varies().any() for sums in counted.values()),
            channel_db=tuple(np.array([decibels(share) for share in channels]) for channels in shares),
        )

    def importance(self, channels: Collection[Channel] = ()) -> list[np.ndarray]:
        """For each output, the factors that turn its channels' sums of squared errors into `Evaluation.error`.

        With `channels`, into the mean of just those channels' own shares.
        """
        factors = [np.zeros(sums.channels) for sums in self._sums]
        if channels:
            signals = [sums.channel_signals() for sums in self._sums]
            for output, channel in channels:
                factors[output][channel] = 1 / (signals[output][channel] or 1) / len(channels)
        else:
            counted = self._counted()
            for output, sums in counted.items():
                factors[output][:] = 1 / (sums.signal() or 1) / len(counted)
        return factors

    def _counted(self) -> dict[int, "_Sums"]:
        filled = {position: sums for position, sums in enumerate(self._sums) if sums.rows}
        if not filled:
            raise QjaxError("there are no outputs to compare: give at least 1 sample")
        # The distance between two class numbers means little, so they count only where there is nothing else.
        return {position: sums for position, sums in filled.items() if not sums.discrete} or filled


class _Sums:
    """One output's sums, for each channel. Where the reference is not finite, as under a mask, nothing counts."""

    def __init__(self, channels: int, discrete: bool) -> None:
        self.channels, self.discrete = channels, discrete
        self.rows = self.choices = self.agreeing = 0
        self._count, self._mean, self._error = np.zeros((3, channels))
        self._spread = np.zeros(channels)
        """The sum of squared distances from the mean."""
        self._cosines, self._products, self._is_scalar = 0.0, np.zeros(3), False

    def add(self, found: np.ndarray, wanted: np.ndarray) -> None:
        samples = len(wanted)
        found, wanted = found.reshape(-1, self.channels), wanted.reshape(-1, self.channels)
        same = found == wanted if self.discrete else found.argmax(1) == wanted.argmax(1)
        self.rows += samples
        self.choices += same.size
        self.agreeing += int(same.sum())

        counts = np.isfinite(wanted)
        lost = counts & ~np.isfinite(found)
        found, wanted = np.where(counts & ~lost, found, 0), np.where(counts, wanted, 0)
        self._error += np.where(lost.any(0), np.inf, np.square(found - wanted).sum(0))

        # Chan's update. Plain sums of squares would lose a small variance beside a large offset.
        count = counts.sum(0)
        mean, weight = wanted.sum(0) / np.maximum(count, 1), count / np.maximum(self._count + count, 1)
        self._spread += np.square((wanted - mean) * counts).sum(0)
        self._spread += np.square(mean - self._mean) * self._count * weight
        self._mean += (mean - self._mean) * weight
        self._count += count

        x, y = found.reshape(samples, -1), wanted.reshape(samples, -1)
        products = np.stack([(x * y).sum(1), (x * x).sum(1), (y * y).sum(1)])
        self._cosines += float(_cosine(products).sum())
        self._products += products.sum(1)
        self._is_scalar = y.shape[1] == 1

    def cosine(self) -> float:
        """The cosine of two numbers is only a sign, so the samples of such an output make one vector."""
        return float(_cosine(self._products)) if self._is_scalar else self._cosines / self.rows

    def varies(self) -> np.ndarray:
        return self._spread > self._count * np.square(FLOAT32_NOISE * self._mean)

    def share(self) -> float:
        return float(_ratio(self._error.sum(), self.signal()))

    def channel_shares(self) -> np.ndarray:
        return _ratio(self._error, self.channel_signals())

    def channel_signals(self) -> np.ndarray:
        """A constant channel has no signal of its own, so its error is set against the average channel's."""
        return np.where(self.varies(), self._spread, self.signal() / self.channels)

    def signal(self) -> float:
        """If no channel varies, what is left is how they differ; and if they are all alike, their size."""
        if self.varies().any():
            return float(self._spread.sum())
        mean = self._count @ self._mean / max(self._count.sum(), 1)
        between, size = self._count @ np.square(self._mean - mean), self._count @ np.square(self._mean)
        return float(between if between > FLOAT32_NOISE**2 * size else size)


def _ratio(error: np.ndarray | float, signal: np.ndarray | float) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(error == 0, 0, np.divide(error, signal))


def _cosine(products: np.ndarray) -> np.ndarray:
    """From x.y, x.x and y.y. Two vectors of zeros are alike, and one is unlike any other."""
    both, first, second = products
    norms = np.sqrt(first) * np.sqrt(second)
    return np.where(norms > 0, np.clip(both / np.where(norms > 0, norms, 1), -1, 1), first == second)
