"""A run's checkpoints, in Orbax's format."""

import os
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from qjax.errors import QjaxError
from qjax.net.trees import first_shape_difference, shapes_by_path

from .loop import State

FORMAT_VERSION = 1


def _shapes(state: State) -> dict[str, dict[str, tuple[int, ...]]]:
    return {part: shapes_by_path(tree) for part, tree in state._asdict().items()}


def _arrays(state: State) -> dict[str, Any]:
    """Orbax takes neither empty arrays nor every path as a name, so the leaves are numbered."""
    return {str(index): leaf for index, leaf in enumerate(jax.tree.leaves(state)) if leaf.size}


class Checkpoints:
    """Orbax renames a checkpoint into place once it is whole, so a kill leaves the one before it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).absolute()
        # With a prefix of its own, no folder of the user's is taken for an old checkpoint and removed.
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, step_prefix="qjax_step", enable_async_checkpointing=False
        )
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._manager = ocp.CheckpointManager(self._folder, options=options)
        except OSError as error:
            raise QjaxError(f"cannot keep checkpoints in the folder {self._folder}: {error}") from error

    def close(self) -> None:
        self._manager.close()

    def save(self, state: State, step: int) -> None:
        contents = {"format_version": FORMAT_VERSION, "shapes": _shapes(state)}
        items = ocp.args.Composite(
            contents=ocp.args.JsonSave(contents), state=ocp.args.StandardSave(_arrays(state))
        )
        self._manager.save(step, args=items, force=True)

    def resume(self, state: State, steps: int | None) -> tuple[State, int]:
        """The latest checkpoint and its step, or `state` and 0 if there is none."""
        step = self._manager.latest_step()
        if step is None:
            return state, 0
        place = f"the checkpoint of step {step} in {self._folder}"
        contents = self._restore(step, place, contents=ocp.args.JsonRestore())["contents"]
        if (version := contents.get("format_version")) != FORMAT_VERSION:
            raise QjaxError(
                f"{place} has format version {version}, and this qjax reads version {FORMAT_VERSION}; "
                "use the qjax that wrote it, or another folder"
            )
        for part, shapes in _shapes(state).items():
            if difference := first_shape_difference(contents["shapes"][part], shapes):
                owner = "optimizer" if part == "optimizer" else "model"
                raise QjaxError(
                    f"{place} is from another {owner}: its {part}{difference}. Use another folder"
                )
        if steps is not None and step > steps:
            raise QjaxError(
                f"{place} is past `steps`, which is {steps}; raise `steps`, or use another folder"
            )
        arrays = self._restore(step, place, state=ocp.args.StandardRestore(_arrays(state)))["state"]
        leaves, structure = jax.tree.flatten(state)
        return jax.tree.unflatten(
            structure, [arrays.get(str(i), leaf) for i, leaf in enumerate(leaves)]
        ), step

    def _restore(self, step: int, place: str, **items: Any) -> Any:
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax and TensorStore raise many kinds, and plain Exception too.
            raise QjaxError(
                f"{place} cannot be read ({type(error).__name__}: {str(error)[:200]}); "
                "remove it to resume from the one before"
            ) from error
