"""A folder of images as a batch."""

from pathlib import Path

import numpy as np

from qjax.errors import QjaxError
from qjax.graph import Tensor

from .running import tell

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


def read_images(folder: Path, tensor: Tensor, pixel_range: tuple[float, float] | None) -> np.ndarray:
    """The real values of the images in order of name, at the size of `tensor`."""
    height, width, channels, channels_first = _geometry(folder, tensor)
    visible = (path for path in folder.rglob("*") if not path.name.startswith("."))
    paths = sorted(path for path in visible if path.suffix.lower() in SUFFIXES)
    if not paths:
        raise QjaxError(f"{folder} holds no images ({', '.join(SUFFIXES)})")
    low, high = pixel_range or _whole_range(tensor)
    pixels = np.stack([_pixels(path, height, width, channels) for path in paths])
    tell(
        f"{len(paths)} images in order of name, as {'RGB' if channels == 3 else 'grey'}, resized to "
        f"{width}x{height}; pixels 0 to 255 stand for {low:.6g} to {high:.6g} (--pixel-range changes that)"
    )
    pixels = pixels.reshape(len(paths), height, width, channels)
    pixels = pixels.transpose(0, 3, 1, 2) if channels_first else pixels
    return (low + pixels * ((high - low) / 255)).astype(np.float32).reshape(-1, *tensor.shape[1:])


def _geometry(folder: Path, tensor: Tensor) -> tuple[int, int, int, bool]:
    match tensor.shape:
        case (1, height, width, 1 | 3 as channels):
            return height, width, channels, False
        case (1, 1 | 3 as channels, height, width):
            return height, width, channels, True
        case (1, height, width):
            return height, width, 1, False
    raise QjaxError(
        f"{folder} is a folder, but input {tensor.name} has shape {tensor.shape}, which is not an image's: "
        "give a .npy file"
    )


def _whole_range(tensor: Tensor) -> tuple[float, float]:
    """An 8-bit input has as many values as a pixel. For any other the user must say."""
    if tensor.dtype not in (np.int8, np.uint8):
        raise QjaxError(
            f"input {tensor.name} is {tensor.dtype}, so say what pixels 0 and 255 stand for: "
            "for example --pixel-range 0 1"
        )
    low, high = tensor.dequantize(np.array(tensor.spec.limits, tensor.dtype))
    return float(low), float(high)


def _pixels(path: Path, height: int, width: int, channels: int) -> np.ndarray:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise QjaxError("reading images needs Pillow: pip install pillow") from None
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):
                # Pillow would clip 16-bit grey to 255.
                image = Image.fromarray(np.clip(np.round(np.asarray(image) / 257), 0, 255).astype(np.uint8))
            image = image.convert("RGB" if channels == 3 else "L")
            return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise QjaxError(f"cannot read the image {path}: {error}") from None
