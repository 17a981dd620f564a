"""Checks a model's config before Keras sees it, since Keras imports and calls what a config names.

What passes names only Keras's own layers, operations and activations, and what the user's program has registered
with Keras. All else is listed in one error.
"""

import inspect
import sys

import keras

from qjax.errors import QjaxError
from qjax.text import printable

from ..tflite import limits
from .files import Config
from .legacy import CUSTOM_OBJECTS

_CODE = "it would run code from the file, or open another file"
_TEXT = "it looks values up in a vocabulary or by a hash; do that before the model"
_REFUSED = {
    **dict.fromkeys(("Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"), _CODE),
    **dict.fromkeys(
        ("StringLookup", "IntegerLookup", "TextVectorization", "Hashing", "HashedCrossing"), _TEXT
    ),
}
_UNKNOWN = "it is not Keras's own, and this program has not registered it"
_MODELS = {"Sequential": "keras", "Functional": "keras.src.models.functional"}
_OPERATIONS = [
    f"keras.src.ops.{name}" for name in ("numpy", "nn", "math", "core", "image", "linalg", "einops")
]
_VALUES = ("__tuple__", "__slice__", "__ellipsis__", "__bytes__", "__keras_tensor__")
_ARRAYS = ("__tensor__", "__numpy__")
_ARRAY_TYPES = (
    "bool",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "int8",
    "uint8",
    "int16",
    "int32",
    "int64",
)
_POLICIES = ("DTypePolicy", "FloatDTypePolicy")


def checked(model: Config) -> Config:
    """A config for the same inference, in which every class has the module that qjax found it in."""
    checker = _Checker()
    result = checker.layer(model)
    if checker.faults:
        lines = (
            f"  {what} in {_some(list(places))}: {why}" for (what, why), places in checker.faults.items()
        )
        raise QjaxError(
            "it has layers that qjax does not load:\n"
            + "\n".join(map(printable, lines))
            + "\n  fix: if you trust the file, load it with `keras.saving.load_model` and your own classes, and "
            "pass the model to `qjax.trace`"
        )
    limits.require(_calls(result), limits.OPERATORS, "the count of calls of layers")
    return result


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _calls(x: object) -> int:
    """Models that each call the next one twice make a huge graph of a small file."""
    if not isinstance(x, list | dict):
        return 0
    inside = sum(map(_calls, x.values() if isinstance(x, dict) else x))
    if isinstance(x, dict) and isinstance(x.get("config"), dict) and "module" in x:
        return max(inside, 1) * max(len(x.get("inbound_nodes", ())), 1)
    return inside


def _is_registered(name: object) -> bool:
    return isinstance(name, str) and keras.saving.get_registered_object(name, CUSTOM_OBJECTS) is not None


def _is_activation(name: object) -> bool:
    function = getattr(keras.activations, str(name), None)
    return inspect.isfunction(function) and name not in ("get", "serialize", "deserialize")


def _module_of(entry: Config) -> str | None:
    """Where Keras has this layer or operation. An `.h5` names no module, and only its layers say `trainable`."""
    name, module = entry["class_name"], entry.get("module")
    if name in _MODELS:
        return _MODELS[name]
    may_be_operation = module in _OPERATIONS or (module is None and "trainable" not in entry["config"])
    for candidate in _OPERATIONS if may_be_operation else ():
        kind = getattr(sys.modules.get(candidate), name, None)
        is_operation = inspect.isclass(kind) and issubclass(kind, keras.Operation)
        if is_operation and kind.__module__ == candidate and module in (None, candidate):
            return candidate
    kind = getattr(keras.layers, name, None)
    is_from_keras = module is None or str(module).partition(".")[0] == "keras"
    return (
        "keras.layers" if is_from_keras and inspect.isclass(kind) and issubclass(kind, keras.Layer) else None
    )


class _Checker:
    def __init__(self) -> None:
        self.faults: dict[tuple[str, str], dict[str, None]] = {}
        """For each thing that is refused and the reason, the names of the layers."""

    def layer(self, entry: Config, outer: str = "the model") -> Config:
        kind, options = entry["class_name"], entry["config"]
        place = str(options.get("name", outer))
        registered = entry.get("registered_name") or kind
        module = _module_of(entry)
        if module is not None and kind in _REFUSED:
            return self._refuse(kind, _REFUSED[kind], place)
        if _is_registered(registered):
            found = {"module": None, "registered_name": registered}
        elif module is not None:
            found, options = {"module": module, "registered_name": None}, self._for_inference(options, place)
        else:
            self._value(options.get("layers"), place)  # A custom model may hold further faults.
            return self._refuse(kind, _UNKNOWN, place)
        kept = ("name", "inbound_nodes", "build_config", "shared_object_id")
        found |= {key: self._value(entry[key], place) for key in kept if key in entry}
        if kind == "Sequential" and (shape := options["layers"][0]["config"].get("batch_shape")):
            found["build_config"] = {"input_shape": shape}  # An `.h5` has none, and Keras would not build it.
        return {**found, "class_name": kind, "config": self._value(options, place)}

    def _for_inference(self, options: Config, place: str) -> Config:
        """The options of one of Keras's own layers, without what only training or a first start needs."""
        options = dict(options)
        for name, value in options.items():
            if name.endswith(("_regularizer", "_constraint")):
                options[name] = None
            elif name.endswith("_initializer") and value is not None:
                options[name] = "zeros"
            elif name == "unroll":
                options[name] = False  # The length of a scan can be checked before it is unrolled.
            elif name == "time_major" and value:
                self._refuse("time_major=True", "axis 0 must be the batch", place)
            elif name.endswith("activation") and isinstance(value, str):
                options[name] = {"class_name": "function", "config": value}
        return options

    def _function(self, name: object, place: str) -> Config:
        if not _is_registered(name):
            if not _is_activation(name):
                return self._refuse(f"the function {name}", _UNKNOWN, place)
            name = getattr(keras.activations, str(name)).__name__  # Keras finds `swish` only as `silu`.
        return {"module": "builtins", "class_name": "function", "config": name, "registered_name": "function"}

    def _value(self, x: object, place: str) -> object:
        if isinstance(x, list):
            return [self._value(part, place) for part in x]
        if not isinstance(x, dict):
            return x
        kind = x.get("class_name", "")
        if "class_name" not in x or kind in _VALUES:
            return {key: self._value(part, place) for key, part in x.items()}
        if kind in _ARRAYS:
            dtype = x["config"]["dtype"]
            return (
                x
                if dtype in _ARRAY_TYPES
                else self._refuse(f"an array of {dtype}", "it holds no numbers", place)
            )
        if kind == "function":
            return self._function(x["config"], place)
        if kind == "__lambda__":
            return self._refuse("a Python lambda", _CODE, place)
        if kind in _POLICIES:
            return str(x["config"]["name"])
        if str(kind).endswith(("DTypePolicy", "DTypePolicyMap", "QuantizationConfig")):
            return self._refuse("Keras's own quantization", "start from the float model", place)
        if _is_for_training(kind):
            module = next(m for m in _FOR_TRAINING if hasattr(m, kind)).__name__
            return {"module": module, "class_name": kind, "config": self._value(x["config"], place)}
        return self.layer(x, place)

    def _refuse(self, what: str, why: str, place: str) -> Config:
        self.faults.setdefault((what, why), {})[place] = None
        return {}


_FOR_TRAINING = keras.initializers, keras.regularizers, keras.constraints
"""A registered layer keeps its objects of these kinds, since qjax cannot know what it uses them for."""


def _is_for_training(kind: str) -> bool:
    return any(inspect.isclass(getattr(module, kind, None)) for module in _FOR_TRAINING)
