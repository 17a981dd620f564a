"""Rewrites the config of a Keras 2 model as Keras 3 would have written it."""

import inspect
from collections.abc import Callable, Iterator, Mapping

import keras

from .files import Config
from .tensorflow_functions import FUNCTIONS, TensorFlowFunction, hard_sigmoid_of_keras_2

CUSTOM_OBJECTS: dict[str, Callable] = {
    "TensorFlowFunction": TensorFlowFunction,
    "hard_sigmoid_of_keras_2": hard_sigmoid_of_keras_2,
}
"""What a rewritten config may name beside Keras's own."""
PASS_MASKS_ON = keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed
"""In Keras 2 they hand a mask to the next layer, and not in every Keras 3."""

_ONLY_FOR_BUILDING = ("input_length", "query_shape", "key_shape", "value_shape", "implementation", "fused")
_ONLY_FOR_TRAINING = ("_initializer", "_regularizer", "_constraint", "virtual_batch_size", "adjustment")
_CONSTANT = "_CONSTANT_VALUE"

FirstCalls = Mapping[str, int]
"""The number of each layer's first call. Keras 2 counts a nested model's own graph as call 0."""


def upgraded(layer: Config) -> Config:
    kind, options = layer["class_name"], layer["config"]
    options = {"layers": options} if isinstance(options, list) else dict(options)
    if "name" in options:
        options["name"] = _name(options["name"])
    if kind == "Sequential":
        options = _sequential(options)
    elif kind in ("Model", "Functional"):
        kind, options = "Functional", _functional(options)
    elif kind in ("TFOpLambda", "SlicingOpLambda"):
        # A function without a counterpart is refused under its own name.
        kind = "TensorFlowFunction" if options["function"] in FUNCTIONS else f"tf.{options['function']}"
        options = {"function": options["function"], "name": options["name"]}
    elif kind == "TensorFlowOpLayer":
        kind, options = f"TensorFlow's {options['node_def']['op']}", {"name": options["name"]}
    elif kind == "ThresholdedReLU":
        kind, options = "ReLU", {"name": options["name"], "threshold": options["theta"]}
    elif inspect.isclass(getattr(keras.layers, kind, None)):
        options = _layer(getattr(keras.layers, kind), options)
    else:
        return {**layer, "config": options}
    return {"class_name": kind, "config": options}


def _name(name: str) -> str:
    """Keras 3 allows no slash."""
    return name.replace("/", "_")


def _sequential(options: Config) -> Config:
    layers, first = options["layers"], options["layers"][0]
    shape = _input_shape(first) or options.get("build_input_shape")
    if shape and first["class_name"] != "InputLayer":
        name = f"{first['config'].get('name', 'model')}_input"
        layers = [{"class_name": "InputLayer", "config": {"batch_input_shape": shape, "name": name}}, *layers]
    kept: Config = {name: options[name] for name in ("name", "trainable") if name in options}
    return {**kept, "layers": [upgraded(layer) for layer in layers]}


def _input_shape(layer: Config) -> list[int | None] | None:
    options = layer["config"]
    inner = options if isinstance(options, list) else options.get("layers")
    return _input_shape(inner[0]) if inner else options.get("batch_input_shape")


def _layer(kind: type, options: Config) -> Config:
    if (shape := options.pop("batch_input_shape", None)) and kind is keras.layers.InputLayer:
        options["batch_shape"] = shape
    if kind is keras.layers.LeakyReLU:
        options["negative_slope"] = options.pop("alpha")
    if kind in (keras.layers.GRU, keras.layers.GRUCell):
        options.setdefault("reset_after", False)
    if kind is keras.layers.BatchNormalization and isinstance(options["axis"], list):
        options["axis"] = options["axis"][0] if len(options["axis"]) == 1 else options["axis"]
    if isinstance(options.get("dtype"), dict):
        options["dtype"] = options["dtype"]["config"]["name"]
    known = {
        name for base in kind.__mro__ for name in inspect.signature(vars(base).get("__init__", id)).parameters
    }
    for name, value in list(options.items()):
        is_idle = not value or (name, value) == ("groups", 1)
        if name in _ONLY_FOR_BUILDING or (
            name not in known and (is_idle or name.endswith(_ONLY_FOR_TRAINING))
        ):
            del options[name]
        elif name.endswith("activation"):
            options[name] = _activation(value)
        elif name in ("layer", "backward_layer", "cell") and value:
            options[name] = upgraded(value)
        elif name == "cells":
            options[name] = [upgraded(cell) for cell in value]
    return options


def _activation(stored: object) -> object:
    """It is a function's name, a function, or a layer."""
    if isinstance(stored, dict):
        return _activation(stored["config"]) if stored["class_name"] == "function" else upgraded(stored)
    return "hard_sigmoid_of_keras_2" if stored == "hard_sigmoid" else stored


def _functional(options: Config) -> Config:
    first: dict[str, int] = {}
    uses = [layer["inbound_nodes"] for layer in options["layers"]], options["output_layers"]
    for name, call, *_ in _references(uses):
        first[name] = min(call, first.get(name, call))
    layers = []
    for layer in options["layers"]:
        new = upgraded(layer)
        calls = [_call(new["class_name"], node, first) for node in layer["inbound_nodes"]]
        layers.append({**new, "name": _name(layer["name"]), "inbound_nodes": calls})
    nested = {layer["name"] for layer in layers if layer["class_name"] == "Functional"}

    def end(name: str, call: int, output: int) -> list:
        # Here alone, Keras 3 still counts a functional model's calls from 1.
        return [_name(name), call - first.get(name, 0) + (_name(name) in nested), output]

    ends = {key: _mapped(end, options[key]) for key in ("input_layers", "output_layers")}
    return {**options, "layers": layers, **ends}


def _call(kind: str, node: object, first: FirstCalls) -> Config:
    """Keras 2 lists the tensors of the first argument, each with all the other arguments after it."""

    def tensor(name: str, call: int, output: object, _: object = None) -> object:
        if name == _CONSTANT:
            return output
        history = [_name(name), call - first[name], output]
        return {
            "class_name": "__keras_tensor__",
            "config": {"shape": [], "dtype": None, "keras_history": history},
        }

    others: Config = next((reference[3] for reference in _references(node) if len(reference) == 4), {})
    keywords = {name: _mapped(tensor, value) for name, value in others.items() if name != "name"}
    argument = _mapped(tensor, node)
    if isinstance(argument, list) and not _is_reference(node):
        if len(argument) == 1 and kind != "TensorFlowFunction":
            argument = argument[0]
        elif issubclass(getattr(keras.layers, kind, object), keras.layers.RNN | keras.layers.Bidirectional):
            argument, keywords["initial_state"] = argument[0], argument[1:]
    return {"args": [argument], "kwargs": keywords}


def _is_reference(x: object) -> bool:
    """A layer's name, the number of its call, the number of that call's output, and perhaps further arguments."""
    return isinstance(x, list) and len(x) in (3, 4) and isinstance(x[0], str) and isinstance(x[1], int)


def _references(x: object) -> Iterator[list]:
    if isinstance(x, list) and _is_reference(x):
        yield x
        x = x[3:]
    if isinstance(x, list | tuple | dict):
        for part in x.values() if isinstance(x, dict) else x:
            yield from _references(part)


def _mapped(function: Callable[..., object], x: object) -> object:
    """`x` with `function(*reference)` in place of each reference."""
    if isinstance(x, list):
        return function(*x) if _is_reference(x) else [_mapped(function, part) for part in x]
    return {key: _mapped(function, part) for key, part in x.items()} if isinstance(x, dict) else x
