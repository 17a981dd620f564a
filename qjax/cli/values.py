"""What stored numbers stand for. The kind of file, its type and the options decide that, and never the values."""

import dataclasses
import enum
import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from qjax.data.pictures import Geometry
from qjax.data.sources import Request, Source
from qjax.errors import QjaxError, QjaxWarning
from qjax.graph import Tensor
from qjax.graph.batches import is_batched

WHITE = 255
REFUSED_SHARE, WARNED_SHARE = 0.5, 0.05
"""Of the values that are clipped."""
FEW_STEPS = 3


class Meaning(enum.StrEnum):
    real = "real"
    integers = "integers"
    pixels = "pixels"


_RAW_TYPES: dict[Meaning | None, type] = {Meaning.real: np.float32, Meaning.pixels: np.uint8}


@dataclasses.dataclass(frozen=True)
class Reading:
    """The command's options on data."""

    pixel_range: tuple[float, float] | None = None
    values: Meaning | None = None
    rescale: tuple[float, float] | None = None
    clip: bool = False
    columns: str | None = None

    def __post_init__(self) -> None:
        if not np.isfinite([*(self.pixel_range or ()), *(self.rescale or ())]).all():
            raise QjaxError("--pixel-range and --rescale take finite numbers")
        if self.rescale and self.values not in (None, Meaning.real):
            raise QjaxError(f"--rescale is for real values, and --values says that these are {self.values}")

    def request(self, tensor: Tensor, origin: Tensor) -> Request:
        said = None if _is_index(origin) else self.values
        return Request(
            sample_shape(tensor),
            raw_dtype=np.dtype(_RAW_TYPES.get(said, origin.dtype)),
            as_pcm=_is_index(origin) or said is Meaning.integers,
            columns=[column.strip() for column in self.columns.split(",")] if self.columns else (),
        )


def sample_shape(tensor: Tensor) -> tuple[int, ...]:
    return tensor.shape[1:] if is_batched(tensor) else tensor.shape


class Conversion:
    """From a source's values to an input's. Making one checks that they fit.

    Args:
        source: The data.
        tensor: The input that it goes to.
        origin: The input that it was made for, which is another model's where several are compared.
        reading: The options.
        shared_pixels: Pixels take the range of `origin` even where `tensor` has 8 bits.
    """

    def __init__(
        self, source: Source, tensor: Tensor, origin: Tensor, reading: Reading, shared_pixels: bool
    ) -> None:
        self._source, self._tensor, self._origin = source, tensor, origin
        self.meaning = _meaning(source, origin, reading)
        self._gain, self._offset = 1.0, 0.0
        self.note = ""
        """How the values are taken, unless that goes without saying."""
        first = source.files[0]
        if self.meaning is Meaning.integers:
            if first.dtype != origin.dtype:
                self._require_integers(_Extent.of(source.pieces(self._at_once)), reading)
            if origin.scale is not None and (first.kind != "array" or first.dtype != origin.dtype):
                self.note = "the values are the input's own integers (--values changes that)"
        elif self.meaning is Meaning.pixels:
            low, high = reading.pixel_range or self._whole_range(shared_pixels)
            self._gain, self._offset = (high - low) / WHITE, low
            self.note = f"pixels 0 to 255 stand for {low:.6g} to {high:.6g} (--pixel-range changes that)"
            if first.dtype != np.uint8:
                self._require_pixels(_Extent.of(source.pieces(self._at_once)))
            self._require_range([np.arange(WHITE + 1)], reading)
        else:
            self._gain, self._offset = reading.rescale or (1.0, 0.0)
            if reading.rescale:
                self.note = f"the real values are {_formula(self._gain, self._offset)}"
            elif first.dtype.kind != "f":
                self.note = (
                    "the values are real numbers as they stand (--pixel-range or --rescale scales them)"
                )
            self._require_range(source.pieces(self._at_once), reading)

    def __call__(self, stored: np.ndarray) -> np.ndarray:
        if self.meaning is not Meaning.integers:
            real = self._real(stored)
        elif self._origin is self._tensor:
            return stored.astype(self._tensor.dtype)
        elif self._origin.scale is None:
            real = stored
        else:
            real = np.asarray(self._origin.dequantize(stored.astype(self._origin.dtype)))
        if _is_index(self._tensor):
            real = np.clip(np.round(real), *_limits(self._tensor))
        return np.asarray(self._tensor.quantize(real))

    @property
    def _at_once(self) -> int:
        return max(1, (1 << 18) // max(self._tensor.size, 1))

    def _real(self, stored: np.ndarray) -> np.ndarray:
        if (self._gain, self._offset) == (1, 0):
            return stored
        return self._offset + stored.astype(np.float64) * self._gain

    def _whole_range(self, shared: bool) -> tuple[float, float]:
        """An 8-bit input has as many values as a pixel. For any other the user must say."""
        tensors = [self._origin] if shared else [self._tensor, self._origin]
        if not (with_8_bits := [tensor for tensor in tensors if tensor.dtype in (np.int8, np.uint8)]):
            other = (
                "" if self._source.files[0].kind == "picture" else "; if they are no pixels, pass --values"
            )
            raise QjaxError(
                f"{self._source.path} holds pixels and input {self._origin.name} is {self._origin.dtype}, so say "
                f"what 0 and 255 stand for: for example --pixel-range 0 1{other}"
            )
        return _real_range(with_8_bits[0])

    def _require_pixels(self, extent: "_Extent") -> None:
        if extent.least < 0 or extent.greatest > WHITE:
            raise QjaxError(
                f"{self._source.path} has values {extent}, and pixels go from 0 to 255: see --rescale"
            )

    def _require_integers(self, extent: "_Extent", reading: Reading) -> None:
        tensor, (low, high) = self._origin, _limits(self._origin)
        found = f"{self._source.path} has {self._source.files[0].dtype} values {extent}"
        if extent.least < low or extent.greatest > high or not extent.whole:
            way_out = "; for real values pass --values real, and for pixels --values pixels"
            raise QjaxError(
                f"{found}, and input {tensor.name} takes {tensor.dtype}: whole numbers from {low} to {high}"
                + ("" if tensor.scale is None else way_out)
            )
        # Bright pixels were refused above, and dark ones must not pass for the input's integers.
        may_be_pixels = tensor.dtype == np.int8 and _is_image(tensor) and extent.least >= 0
        if may_be_pixels and tensor.scale is not None and reading.values is None:
            raise QjaxError(
                f"{found}, which may be dark pixels or the int8 of input {tensor.name}: pass --values pixels or "
                "--values integers, or save them as uint8 or int8"
            )

    def _require_range(self, pieces: Iterable[np.ndarray], reading: Reading) -> None:
        tensor, extent, clipped, counted = self._tensor, _Extent(), 0, 0
        if tensor.dtype.kind == "f":
            _Extent.of(pieces)  # Reading them finds a NaN before any work is done.
            return
        (low, high), step = _real_range(tensor), 1.0 if tensor.scale is None else float(np.max(tensor.scale))
        for stored in pieces:
            real = self._real(stored)
            outside = (real < low - step) | (real > high + step)
            extent.add(stored)
            clipped += int(outside.sum())
            # Zeros fit at any scale, and a digit on black is mostly zeros.
            counted += int((outside | (stored != 0)).sum())
        share, path = clipped / max(counted, 1), self._source.path
        ends = sorted(self._real(np.array([extent.least, extent.greatest], np.float64)))
        found = f"{path} stands for {ends[0]:.6g} to {ends[1]:.6g}, and input {tensor.name} takes "
        found += f"{low:.6g} to {high:.6g}"
        if share > REFUSED_SHARE and not reading.clip:
            raise QjaxError(
                f"{found}, so {share:.0%} of the values other than 0 would be clipped. {self._advice(extent)}. "
                "If clipping is meant, pass --clip"
            )
        if self._source.files[0].kind == "recording" and abs(self._gain) <= FEW_STEPS * step:
            raise QjaxError(
                f"{found} in steps of {step:.3g}, so the sound would be lost: if the model takes 16-bit PCM, "
                "pass --rescale 32768 0"
            )
        if share > WARNED_SHARE and not reading.clip:
            warnings.warn(
                f"{found}, so {share:.0%} of the values other than 0 are clipped", QjaxWarning, stacklevel=1
            )
        elif 0 < ends[1] - ends[0] <= FEW_STEPS * step:
            message = (
                f"{found} in steps of {step:.3g}, so rounding leaves little of it. {self._advice(extent)}"
            )
            warnings.warn(message, QjaxWarning, stacklevel=1)

    def _advice(self, extent: "_Extent") -> str:
        low, high = _real_range(self._tensor)
        if self.meaning is Meaning.pixels:
            return f"--pixel-range {low:.6g} {high:.6g} would fit"
        least, greatest = min(extent.least, 0), max(extent.greatest, 0)
        if not np.isfinite([least, greatest]).all():
            return "No scaling fits an infinite value"
        if _is_image(self._tensor) and least == 0 and greatest <= WHITE:
            greatest = 1 if greatest <= 1 else WHITE
        elif extent.least < extent.greatest:
            least, greatest = extent.least, extent.greatest
        gain = (high - low) / ((greatest - least) or 1)
        offset = round((low - least * gain) / (high - low), 6) * (high - low) + 0.0
        advice = (
            f"{_formula(gain, offset)} would fit {least:.6g} to {greatest:.6g} into it: if the model was trained "
            f"so, pass --rescale {gain:.6g} {offset:.6g}"
        )
        smallest, largest = _limits(self._tensor)
        if extent.whole and smallest <= extent.least and extent.greatest <= largest:
            advice += "; if these are the input's own integers, --values integers"
        return advice


@dataclasses.dataclass
class _Extent:
    least: float = np.inf
    greatest: float = -np.inf
    whole: bool = True

    @staticmethod
    def of(pieces: Iterable[np.ndarray]) -> "_Extent":
        extent = _Extent()
        for piece in pieces:
            extent.add(piece)
        return extent

    def add(self, x: np.ndarray) -> None:
        self.least, self.greatest = min(self.least, x.min().item()), max(self.greatest, x.max().item())
        self.whole = self.whole and (x.dtype.kind != "f" or np.array_equal(x, np.floor(x)))

    def __str__(self) -> str:
        return f"from {self.least:.10g} to {self.greatest:.10g}"


def warn_of_idle_options(
    reading: Reading, sources: Sequence[Source], conversions: Sequence[Conversion]
) -> None:
    meanings = {conversion.meaning for conversion in conversions}
    idle = {
        "--pixel-range is for pictures, uint8 arrays and --values pixels": reading.pixel_range
        and Meaning.pixels not in meanings,
        "--rescale is for real values": reading.rescale and Meaning.real not in meanings,
        "--columns is for CSV files": reading.columns and all(s.files[0].kind != "table" for s in sources),
    }
    for purpose in filter(idle.get, idle if sources else ()):
        warnings.warn(f"{purpose}, and does not change {sources[0].path}", QjaxWarning, stacklevel=1)


def _meaning(source: Source, tensor: Tensor, reading: Reading) -> Meaning:
    kind, dtype = source.files[0].kind, source.files[0].dtype
    if kind == "picture":
        return Meaning.pixels
    if _is_index(tensor):
        is_picture = dtype == np.uint8 and tensor.dtype == np.int8 and _is_image(tensor)
        return Meaning.pixels if is_picture and reading.values is not Meaning.integers else Meaning.integers
    if reading.values is Meaning.integers and tensor.scale is None:
        return Meaning.real
    if reading.values or reading.rescale:
        return reading.values or Meaning.real
    if dtype == np.uint8 and (reading.pixel_range or (tensor.scale is not None and tensor.dtype != dtype)):
        return Meaning.pixels
    return Meaning.integers if dtype.kind in "iu" and tensor.scale is not None else Meaning.real


def _is_index(tensor: Tensor) -> bool:
    """Its integers have no scale, as with tokens, masks and PCM."""
    return tensor.scale is None and tensor.dtype.kind != "f"


def _is_image(tensor: Tensor) -> bool:
    return Geometry.of(sample_shape(tensor)) is not None


def _limits(tensor: Tensor) -> tuple[int, int]:
    return (0, 1) if tensor.dtype == bool else (np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max)


def _real_range(tensor: Tensor) -> tuple[float, float]:
    low, high = _limits(tensor)
    if tensor.scale is None:
        return low, high
    scale, zero_point = np.asarray(tensor.scale, np.float32), np.asarray(tensor.zero_point, np.float32)
    return float(np.min(scale * (low - zero_point))), float(np.max(scale * (high - zero_point)))


def _formula(gain: float, offset: float) -> str:
    product = f"x / {1 / gain:.6g}" if 0 < gain < 1 else f"x * {gain:.6g}"
    return product + (f" {'-' if offset < 0 else '+'} {abs(offset):.6g}" if offset else "")
