"""Copies of a Keras model that hold other values.

Keras copies a model through its config, which many subclassed models and `Lambda` layers do not have. This copies
the objects themselves.
"""

import collections
import copy
import functools
import re
import types
from collections.abc import Callable
from typing import TypeVar

import keras

from ...typing import Array

T = TypeVar("T")

_COMPILED = ("train_function", "test_function", "predict_function")
"""They run the original, and Keras makes them again when it needs them."""
_NODE_KEY = re.compile(r"(\d+)(_ib-\d+)")


def copied(model: T, value_of: Callable[[keras.Variable], Array]) -> T:
    """A copy that shares no layer or variable with `model`. `value_of` gives the value of each variable's copy."""
    return _Copier(value_of).whole(model)


def _is_from_keras(x: object) -> bool:
    return any(base.__module__.partition(".")[0] == "keras" for base in type(x).__mro__)


def _holds_keras(cell: types.CellType) -> bool:
    try:
        x = cell.cell_contents
    except ValueError:  # Its name has not been assigned.
        return False
    return _is_from_keras(x.__self__ if isinstance(x, types.MethodType) else x)


class _Copier:
    """Objects start as empty shells and are filled from a queue, since a deep model would exhaust the stack."""

    def __init__(self, value_of: Callable[[keras.Variable], Array]) -> None:
        self._value_of = value_of
        self._copies: dict[int, object] = {}
        self._unfilled: collections.deque[tuple[object, object]] = collections.deque()
        self._keyed: list[tuple[dict | set, list]] = []
        """Dicts and sets with their contents. They are filled last, since Keras keeps `id`s in them."""

    def whole(self, root: T) -> T:
        result = self._copy(root)
        while self._unfilled:
            self._fill(*self._unfilled.popleft())
        for container, contents in self._keyed:
            if isinstance(container, set):
                set.update(container, map(self._rekeyed, contents))
                continue
            # Keras's own containers would track what is put into them once more.
            kind = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
            for key, value in contents:
                kind.__setitem__(container, self._rekeyed(key), value)
        return result

    def _copy(self, x: T) -> T:
        if id(x) not in self._copies:
            self._copies[id(x)] = self._started(x)
        return self._copies[id(x)]  # type: ignore[return-value]

    def _started(self, x: object) -> object:
        if isinstance(x, tuple):
            return tuple.__new__(type(x), map(self._copy, x))
        if isinstance(x, types.MethodType):
            return types.MethodType(x.__func__, self._copy(x.__self__))
        if isinstance(x, functools.partial):
            keywords = {name: self._copy(value) for name, value in x.keywords.items()}
            return functools.partial(self._copy(x.func), *self._copy(x.args), **keywords)
        if isinstance(x, types.FunctionType):
            return self._function(x)
        shell: object
        if isinstance(x, collections.defaultdict):
            shell = type(x)(x.default_factory)
        elif isinstance(x, list | dict | set):
            empty: Callable[[type], object] = type(x).__new__
            shell = empty(type(x))
        elif _is_from_keras(x):
            shell = object.__new__(type(x))
        else:
            return x
        self._unfilled.append((x, shell))
        return shell

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        """A closure over a layer, such as Keras puts round `build`, closes over that layer's copy."""
        cells = function.__closure__ or ()
        held = [cell for cell in cells if _holds_keras(cell)]
        if not held:
            return function
        copies = {id(cell): types.CellType(self._copy(cell.cell_contents)) for cell in held}
        closure = tuple(copies.get(id(cell), cell) for cell in cells)
        twin = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, closure
        )
        twin.__kwdefaults__ = copy.copy(function.__kwdefaults__)
        self._unfilled.append((function, twin))
        return twin

    def _fill(self, original: object, shell: object) -> None:
        if isinstance(original, list) and isinstance(shell, list):
            list.extend(shell, map(self._copy, original))
        elif isinstance(original, dict) and isinstance(shell, dict):
            self._keyed.append((shell, [(self._copy(k), self._copy(v)) for k, v in original.items()]))
        elif isinstance(original, set) and isinstance(shell, set):
            self._keyed.append((shell, [*map(self._copy, original)]))
        for name, value in getattr(original, "__dict__", {}).items():
            vars(shell)[name] = None if name in _COMPILED else self._copy(value)
        if isinstance(original, keras.Variable):
            value = self._value_of(original)
            vars(shell).update(_value=value, _shape=value.shape)

    def _rekeyed(self, key: object) -> object:
        """The copy's `id` in place of the original's."""
        if isinstance(key, str) and (match := _NODE_KEY.fullmatch(key)):
            return f"{self._rekeyed(int(match[1]))}{match[2]}"
        return id(self._copies[key]) if isinstance(key, int) and key in self._copies else key
