"""Sound files, cut into samples of the input's length. Nothing is resampled."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..errors import QjaxError
from .samples import Samples, Shape, readable, squeezed

if TYPE_CHECKING:
    from soundfile import SoundFile

SUFFIXES = (".aif", ".aiff", ".flac", ".mp3", ".ogg", ".wav")
_PCM_FULL_SCALE = 1 << 15


def recording_samples(path: Path, sample: Shape, as_pcm: bool) -> Samples:
    """Values of -1 to 1, whatever the file's bit depth; or with `as_pcm`, 16-bit integers."""
    with _opened(path) as sound:
        frames, channels, rate = sound.frames, sound.channels, sound.samplerate
    if not frames:
        raise QjaxError(f"{path} holds no sound")
    match squeezed(sample):
        case (length,):
            mixed, channels_first = channels > 1, False
        case (length, width) if width == channels:
            mixed, channels_first = False, False
        case (width, length) if width == channels:
            mixed, channels_first = False, True
        case _:
            raise QjaxError(
                f"{path} is a waveform of {channels} channel(s), and the input has the shape {sample}. If the "
                "model takes features such as a spectrogram, compute them as in training and give a .npy file"
            )

    def pieces(size: int) -> Iterator[np.ndarray]:
        with _opened(path) as sound:
            for start in range(0, frames, size * length):
                count = min(size, -((start - frames) // length))
                x = sound.read(count * length, "float32", always_2d=True, fill_value=0)
                x = (x.mean(1) if mixed else x).reshape(count, length, -1)
                x = (x.swapaxes(1, 2) if channels_first else x).reshape(count, *sample)
                yield _pcm(x) if as_pcm else x

    remarks = {
        "the channels are averaged": mixed,
        f"cut into consecutive samples of {length:,} frames ({length / rate:.3g} s)": frames > length,
        "padded with silence at the end": frames % length,
    }
    dtype, unit = (np.int16, "16-bit PCM") if as_pcm else (np.float32, "-1 to 1")
    form, said = f"sound at {rate} Hz, {unit}", tuple(text for text, holds in remarks.items() if holds)
    return Samples(path, "recording", np.dtype(dtype), -(-frames // length), pieces, form, said)


def _pcm(x: np.ndarray) -> np.ndarray:
    return np.clip(np.round(x * _PCM_FULL_SCALE), -_PCM_FULL_SCALE, _PCM_FULL_SCALE - 1).astype(np.int16)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator["SoundFile"]:
    try:
        import soundfile
    except ImportError:
        raise QjaxError("reading sound needs soundfile: pip install soundfile") from None
    try:
        with readable(path), path.open("rb") as file, soundfile.SoundFile(file) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise QjaxError(f"cannot read the recording {path}: {error.error_string}") from None
