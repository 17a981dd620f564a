"""Data files as users bring them, turned into the arrays that a model takes."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile

import numpy as np

from qjax.errors import QjaxError
from qjax.graph import Tensor
from qjax.graph.batches import is_batched

from .images import read_images

LARGEST_ARCHIVE = 16 << 30
"""Bytes, unpacked."""
_DAMAGED_ARCHIVE = (BadZipFile, RuntimeError, zlib.error)
_DAMAGED_ARRAY = (ValueError, EOFError, MemoryError, OverflowError, TokenError)


def read_inputs(
    paths: Sequence[Path], tensors: Sequence[Tensor], pixel_range: tuple[float, float] | None
) -> list[np.ndarray]:
    """One array for each tensor, from `.npy` files, an `.npz` or folders of images."""
    if len(paths) == 1 and not paths[0].is_dir():
        arrays = _in_order(paths[0], _read_arrays(paths[0]), tensors)
        return [_fitted(paths[0], x, tensor) for x, tensor in zip(arrays, tensors, strict=True)]
    if len(paths) != len(tensors):
        raise QjaxError(
            f"{_needs(tensors)}, and {len(paths)} were given: give one file for each, or one .npz"
        )
    return [
        _fitted(path, read_images(path, tensor, pixel_range), tensor)
        if path.is_dir()
        else read_inputs([path], [tensor], pixel_range)[0]
        for path, tensor in zip(paths, tensors, strict=True)
    ]


def _needs(tensors: Sequence[Tensor]) -> str:
    return f"the model takes {len(tensors)} input(s) ({', '.join(tensor.name for tensor in tensors)})"


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        # Mapping the file allocates nothing for a header that lies about its size.
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"": loaded}
        with loaded as archive:
            size = sum(member.file_size for member in archive.zip.infolist())
            if size > LARGEST_ARCHIVE:
                raise QjaxError(f"{path} unpacks to {size:,} bytes, and the limit is {LARGEST_ARCHIVE:,}")
            return {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise QjaxError(f"cannot read {path}: {error.strerror or error}") from None
    except (*_DAMAGED_ARCHIVE, *_DAMAGED_ARRAY):
        raise QjaxError(
            f"cannot read {path}: it is not a .npy or .npz file, is damaged or cut short, or holds pickled "
            "Python objects, which qjax never opens; write a plain array of numbers with numpy.save"
        ) from None


def _in_order(path: Path, arrays: dict[str, np.ndarray], tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """By the inputs' names, or by position if they were saved without names."""
    by_name, by_position = [tensor.name for tensor in tensors], [f"arr_{i}" for i in range(len(tensors))]
    if all(name in arrays for name in by_name):
        return [arrays[name] for name in by_name]
    if list(arrays) == by_position or len(arrays) == len(tensors) == 1:
        return list(arrays.values())
    # An archive of samples and their labels, or of inputs under other names, is clear if the shapes are.
    fitting = [[name for name, x in arrays.items() if _batch_shape(x.shape, tensor)] for tensor in tensors]
    if all(len(names) == 1 for names in fitting) and len({names[0] for names in fitting}) == len(tensors):
        return [arrays[names[0]] for names in fitting]
    held = ", ".join(f"{name} {x.shape}".strip() for name, x in arrays.items()) or "nothing"
    raise QjaxError(
        f"{_needs(tensors)}, and {path} holds {held}: use those names in a .npz, or one file for each"
    )


def _batch_shape(shape: tuple[int, ...], tensor: Tensor) -> tuple[int, ...] | None:
    """The shape that an array has with its batch axis, if it fits at all."""
    if shape == tensor.shape:
        return shape or (1,)
    sample = tensor.shape[1:]
    if is_batched(tensor) and shape == sample:
        return tensor.shape
    if is_batched(tensor) and shape and shape[1:] in (sample, tensor.shape):
        return (shape[0], *sample)
    return None


def _fitted(path: Path, x: np.ndarray, tensor: Tensor) -> np.ndarray:
    shape = _batch_shape(x.shape, tensor)
    if shape is None:
        of_sample = f"{tensor.shape[1:]}, with or without a batch axis in front"
        wanted = of_sample if is_batched(tensor) else tensor.shape
        raise QjaxError(f"{path} has shape {x.shape}, and input {tensor.name} needs {wanted}")
    if x.size == 0:
        raise QjaxError(f"{path} has shape {x.shape}, and so holds no sample")
    if x.dtype.kind not in "biuf":
        raise QjaxError(f"{path} has type {x.dtype}, and must hold real numbers or integers")
    x = np.array(x, x.dtype.newbyteorder("="), order="C").reshape(shape if tensor.shape else ())
    if x.dtype.kind == "f" and np.isnan(x).any():
        raise QjaxError(f"{path} contains NaN, first at {tuple(np.argwhere(np.isnan(x))[0].tolist())}")
    if tensor.dtype.kind == "f" or (x.dtype.kind == "f" and tensor.scale is not None):
        return np.asarray(tensor.quantize(x))
    low, high = (0, 1) if tensor.dtype == bool else (np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max)
    if x.min().item() < low or x.max().item() > high or (x.dtype.kind == "f" and np.any(x != np.floor(x))):
        way_out = "" if tensor.scale is None else "; save real values as floats, and they will be quantized"
        raise QjaxError(
            f"{path} has {x.dtype} values from {x.min()} to {x.max()}, and input {tensor.name} takes "
            f"{tensor.dtype}: whole numbers from {low} to {high}{way_out}"
        )
    return x.astype(tensor.dtype)
