"""A folder of pictures with a subfolder for each class, as arrays to train on."""

import os
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from ..errors import QjaxError
from . import pictures
from .folders import list_folder, some_of
from .sources import Source


def read_images(
    folder: str | os.PathLike[str], size: tuple[int, int], channels: int = 3
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The pictures in a folder as uint8 `(N, height, width, channels)`, their labels, and the classes' names.

    ```python
    images, labels, classes = qjax.data.read_images("flowers", (96, 96))
    ```

    They are read as the command line reads them, and come class by class: shuffle them before training.

    Args:
        folder: It has one subfolder for each class. A label is that subfolder's place in natural order.
        size: The height and width to resize to.
        channels: 3 for RGB, or 1 for grey.
    """
    if np.shape(size) != (2,) or np.asarray(size).dtype.kind not in "iu" or min(size) < 1:
        raise QjaxError(f"size is {size!r}, and must be a height and a width in pixels, such as (96, 96)")
    if channels not in (1, 3):
        raise QjaxError(f"channels is {channels!r}, and must be 3 for RGB or 1 for grey")
    found, shape = list_folder(Path(folder), [pictures.SUFFIXES]), (*size, channels)
    source = Source(found.root, [pictures.picture_samples(path, shape) for path in found.files], found)
    labels = source.labels()
    if labels is None:
        loose = some_of([path.name for path in found.files if found.subfolder(path) is None])
        raise QjaxError(f"{folder} has pictures without a class: move {loose} into a subfolder for it")
    found.warn_of_skipped()
    images = np.empty((source.count, *shape), np.uint8)
    for index, piece in enumerate(
        tqdm(source.pieces(1), total=len(images), unit="image", leave=False, disable=None)
    ):
        images[index] = piece[0]
    return images, np.array(labels, np.int32), found.subfolders
