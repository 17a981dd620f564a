"""A trained net in one file, and back."""

import dataclasses
import os
import warnings
from pathlib import Path

import jax
import numpy as np

from qjax.errors import QjaxError, QjaxWarning
from qjax.net.net import Net
from qjax.net.trees import first_shape_difference, shapes_by_path
from qjax.typing import Params, Stats

from .runs import archive, version_1
from .runs.archive import Archive
from .runs.description import Description
from .runs.folder import STEP, Folder, local_path
from .runs.trees import Arrays, below, filled, shapes, stored_ranges, to_arrays, with_stored_ranges
from .samples import require_net

FILE = "qjax_net.npz"
"""What `save` writes if it is given a folder."""


def save(path: str | os.PathLike[str], net: Net, params: Params) -> None:
    """Write all that `restore` needs to give the same integers: parameters, ranges, formats and statistics.

    ```python
    training.save("trained.npz", net, params)
    ```

    Args:
        path: The file to write, or an existing folder to put it in. An earlier `save` is replaced in one
            step, and nothing else ever is.
        net: After `fit_with_stats`, this is `net.with_stats(stats)`.
        params: The net's parameters.
    """
    require_net(net, "save")
    file = _destination(local_path(path))
    arrays, net = to_arrays(net.checked(params)), net.for_params(params)
    for name, array in arrays.items():
        if np.isnan(array).any():
            raise QjaxError(f"params{name} holds NaN, so it is not saved: go back to a checkpoint")
    parts = {"params": arrays, "net_stats": to_arrays([net.stats])}
    contents = Archive(parts, {"nets": [dataclasses.asdict(Description.of(net))]})
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise QjaxError(f"cannot write {file}: {error}") from None
    archive.write(file, contents)


def restore(path: str | os.PathLike[str], net: Net) -> tuple[Net, Params]:
    """Open what `save` or `fit` wrote, and return the `(net, params)` that give its integers.

    ```python
    net, params = training.restore("run", qjax.trace(Model(nnx.Rngs(0)), x[:1]))
    ```

    Args:
        path: A file from `save`, a folder from `fit`, or one of that folder's `qjax_step_N`. A run gives its
            best checkpoint if it keeps one, and otherwise its last.
        net: Traced from a model of the same architecture, for the same target and with the same pins. Its
            weights, statistics and number formats do not matter.
    """
    require_net(net, "restore")
    place, saved = _open(local_path(path))
    net, stored = _part_for(net, saved.parts["params"], place)
    params = jax.device_put(with_stored_ranges({"model": net.params["model"], "ranges": {}}, stored))
    if saved.version == 1:
        version_1.require_same_widths(net, stored, place)
    stats = _statistics(net, saved, _position_among_saved(net, saved, place))
    if stats is not None:
        net = net.with_stats(jax.device_put(stats))
    elif saved.version == 1 and jax.tree.leaves(net.stats["model"]):
        warnings.warn(
            f"{place} is of format version 1, which does not hold BatchNorm's statistics. The net keeps its "
            "own, so it must be traced from the model that was trained; `training.save` then stores them",
            QjaxWarning,
            stacklevel=2,
        )
    return net, net.checked(params)


def _destination(path: Path) -> Path:
    if Folder(path).steps() or any(map(STEP.fullmatch, path.parts)):
        raise QjaxError(f"{path} belongs to the checkpoints of `fit`; save to another path")
    file = path / FILE if path.is_dir() else path
    if file.is_file() and file.stat().st_size:
        try:
            archive.read(file)
        except QjaxError as error:
            raise QjaxError(f"{error}. So it is not replaced: remove it, or save to another path") from None
    return file


def _open(path: Path) -> tuple[Path, Archive]:
    folder = Folder(path)
    if latest := folder.latest():
        step, saved = latest
        best = saved.record.get("best")
        if best is None or best["step"] == step:
            return folder.at(step), saved
        return folder.at(best["step"]), folder.read(best["step"])
    file = path / FILE if path.is_dir() else path
    if file.is_file():
        return file, archive.read(file)
    if path.is_dir() and (name := STEP.fullmatch(path.name)):
        return path, Folder(path.parent).read(int(name[1]))
    raise QjaxError(f"there is no checkpoint at {path}; give what `training.save` or `fit` wrote")


def _prefixes(arrays: Arrays) -> list[str]:
    """The places of trees like `{"model": ..., "ranges": ...}`, which a run may have held in a larger one."""
    return sorted({"", *(path.rpartition("['ranges'][")[0] for path in arrays)})


def _part_for(net: Net, arrays: Arrays, place: Path) -> tuple[Net, Arrays]:
    """The net in the stored formats, and its stored parameters."""
    found, faults = {}, []
    for prefix in _prefixes(arrays):
        try:
            planned = net.for_params({"ranges": stored_ranges(arrays, prefix)})
        except QjaxError as error:
            faults.append(str(error))
            continue
        model = shapes(below(arrays, f"{prefix}['model']"))
        if difference := first_shape_difference(model, shapes_by_path(planned.params["model"])):
            faults.append(f"params{prefix}['model']{difference}")
        else:
            found[prefix] = planned, below(arrays, prefix)
    if not found:
        raise QjaxError(f"{place} is from another model: {faults[-1]}. Trace the model that was trained")
    if len(found) > 1:
        raise QjaxError(
            f"{place} holds several nets like this one, at {' and '.join(found)}: resume the run, and "
            "write each with `training.save`"
        )
    return next(iter(found.values()))


def _position_among_saved(net: Net, saved: Archive, place: Path) -> int | None:
    """Which of the saved nets this one is; None if no net was described."""
    described = saved.record.get("nets")
    if not described:
        return None
    here = Description.of(net)
    differences = [here.difference(Description(**there)) for there in described]
    if None not in differences:
        raise QjaxError(
            f"this net would not give the integers of {place}: {differences[0]}. Trace the same model, with "
            "the `target`, pins and `feedback` that it was trained with"
        )
    return differences.index(None)


def _statistics(net: Net, saved: Archive, position: int | None) -> Stats | None:
    """Those that `fit_with_stats` trained, or else those that the net had."""
    trained = saved.parts.get("stats", {})
    candidates = [below(trained, prefix) for prefix in _prefixes(trained)]
    if position is not None:
        candidates.append(below(saved.parts["net_stats"], f"[{position}]"))
    for arrays in candidates:
        if shapes_by_path(net.stats).items() <= shapes(arrays).items():
            return filled(net.stats, arrays)
    return None
