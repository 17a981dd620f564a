"""The forms in which a model is called."""

from collections.abc import Callable, Sequence

from ...typing import Array, PyTree

Function = Callable[..., PyTree]
"""The user's own: from any parameters and the inputs to the outputs."""
Values = Sequence[object]
"""One for each leaf of the model. Not all of them are arrays."""
Arguments = Sequence[PyTree]
"""The inputs, as the model takes them."""
Forward = Callable[[Values, Arguments], PyTree]
Written = tuple[PyTree, dict[int, Array]]
"""The outputs, and the new value of each leaf that the call may have written, by position."""
Writing = Callable[[Values, Arguments], Written]
