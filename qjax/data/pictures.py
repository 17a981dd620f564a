"""Pictures as a viewer shows them: upright, in sRGB, and on white."""

import contextlib
import dataclasses
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..errors import QjaxError, QjaxWarning
from .samples import Samples, Shape

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows more formats, but some are no pictures, and it opens EPS by running another program.
_FORMATS = {
    "AVIF": ".avif",
    "BMP": ".bmp",
    "GIF": ".gif",
    "JPEG": ".jfif .jpe .jpeg .jpg",
    "JPEG2000": ".j2k .jp2",
    "PNG": ".apng .png",
    "PPM": ".pbm .pgm .pnm .ppm",
    "QOI": ".qoi",
    "TGA": ".tga",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
}
SUFFIXES = frozenset(" ".join(_FORMATS.values()).split())
_SUBFILE_TYPE, _BITS_PER_SAMPLE, _PHOTOMETRIC = 254, 258, 262  # TIFF's tags
_MOST_BEYOND_WHITE = 0.05
"""The share of a float picture's lit pixels that may overshoot, as they do after a filter."""


@dataclasses.dataclass(frozen=True)
class Geometry:
    height: int
    width: int
    channels: int
    channels_first: bool = False

    @staticmethod
    def of(sample: Shape) -> "Geometry | None":
        match sample:
            case (height, width, 1 | 3 as channels):
                return Geometry(height, width, channels)
            case (1 | 3 as channels, height, width):
                return Geometry(height, width, channels, channels_first=True)
            case (height, width):
                return Geometry(height, width, 1)
        return None


def picture_samples(path: Path, sample: Shape) -> Samples:
    """Pixels of 0 to 255. Each page or frame is a sample."""
    geometry = Geometry.of(sample)
    if geometry is None:
        raise QjaxError(
            f"{path} is a picture, and the input has the shape {sample}, which is not an image's: give a .npy file"
        )
    with _opened(path) as stored:
        pages = _pages(stored)

    def pieces(size: int) -> Iterator[np.ndarray]:
        with _opened(path) as stored:
            for page in pages:
                stored.seek(page)
                yield _pixels(path, stored, geometry).reshape(1, *sample)

    form = f"{'RGB' if geometry.channels == 3 else 'grey'} pictures resized to {geometry.width}x{geometry.height}"
    remarks = ("each page or frame is a sample",) if len(pages) > 1 else ()
    return Samples(path, "picture", np.dtype(np.uint8), len(pages), pieces, form, remarks)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator["Image"]:
    try:
        from PIL import Image
    except ImportError:
        raise QjaxError("reading images needs Pillow: pip install pillow") from None
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as stored:
            yield stored
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, Image.DecompressionBombError) as error:
        raise QjaxError(f"cannot read the image {path}: {getattr(error, 'strerror', 0) or error}") from None


def _pages(stored: "Image") -> list[int]:
    """Without the previews and depth maps that cameras store after the picture."""
    pages = [0]
    for page in range(1, 1 if stored.format == "MPO" else getattr(stored, "n_frames", 1)):
        if stored.format == "TIFF":
            stored.seek(page)
        if not _tag(stored, _SUBFILE_TYPE, 0) & 1:
            pages.append(page)
    return pages


def _tag(stored: "Image", tag: int, default: int) -> int:
    return int(np.ravel(getattr(stored, "tag_v2", {}).get(tag, default))[0])


def _pixels(path: Path, stored: "Image", geometry: Geometry) -> np.ndarray:
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(stored)
    if image.mode[0] in "IF":
        image = _in_8_bits(path, image, stored)
    opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = _in_srgb(path, image, stored.info.get("icc_profile"))
    if opacity is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), opacity)
    image = image if geometry.channels == 3 else image.convert("L")
    pixels = np.asarray(image.resize((geometry.width, geometry.height), Image.Resampling.BILINEAR))
    return np.atleast_3d(pixels).transpose(2, 0, 1) if geometry.channels_first else pixels


def _in_8_bits(path: Path, image: "Image", stored: "Image") -> "Image":
    """The file's type says which value is white. Pillow's own conversion would clip at 255."""
    from PIL import Image

    bits = _tag(stored, _BITS_PER_SAMPLE, 16)
    if image.mode == "F":
        kind, white = "float", 1
    elif bits == 32:
        kind, white = "32-bit", 255  # No picture fills 32 bits: this is what NumPy's integers are saved as.
    else:
        signed = image.mode == "I" and stored.format == "TIFF"
        kind, white = f"{bits}-bit", 2 ** (bits - signed) - 1
    values = np.asarray(image)
    levels = np.round(values * (255 / white))
    if np.isnan(levels).any():
        raise QjaxError(f"the image {path} contains NaN")
    if np.count_nonzero((levels < 0) | (levels > 255)) > _MOST_BEYOND_WHITE * np.count_nonzero(levels):
        raise QjaxError(
            f"the image {path} has values from {values.min():.6g} to {values.max():.6g}, and in a {kind} picture "
            f"0 is black and {white} is white: scale it to that, or save the values in a .npy file"
        )
    grey = np.clip(levels, 0, 255).astype(np.uint8)
    if _tag(stored, _PHOTOMETRIC, 1) == 0:  # 0 is white. Pillow turns only 8 bits or fewer round.
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _in_srgb(path: Path, image: "Image", profile: bytes | None) -> "Image":
    from PIL import Image, ImageCms

    image.info.pop("transparency", None)
    if image.mode != "CMYK":
        image = image.convert("L" if Image.getmodebase(image.mode) == "L" else "RGB")
    if profile:
        try:
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            # A profile for other channels says nothing, and one for sRGB would only add rounding.
            applies = own.profile.xcolor_space.strip() == {"L": "GRAY"}.get(image.mode, image.mode)
            if applies and "sRGB" not in (own.profile.profile_description or ""):
                srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
                image = ImageCms.ImageCmsTransform(own, srgb, image.mode, "RGB").apply(image)
        except (OSError, ValueError, ImageCms.PyCMSError) as error:
            message = f"the colour profile of {path} is damaged, and is left out as a viewer would: {error}"
            warnings.warn(message, QjaxWarning, stacklevel=1)
    return image.convert("RGB")
