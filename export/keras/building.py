"""Has Keras build the model of a file, and traces it."""

import contextlib
import dataclasses
import json
import math
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import keras
from jax.extend import core

from qjax import frontend
from qjax.errors import QjaxError
from qjax.frontend.models.keras import is_index, layers_of, own_error, require_jax_back_end
from qjax.graph import Graph
from qjax.graph.passes.variables import with_variables
from qjax.text import printable

from ..input_shapes import InputShapes, resolve
from ..tflite import limits
from . import legacy
from .config import checked
from .files import CONFIG_FILE, Config, Contents, unpacked
from .naming import named

_OWN_SHAPE = (
    "\n  fix: a layer with weights for each position, as after `Flatten`, takes only the file's own shape"
)


@dataclasses.dataclass(frozen=True)
class _Ports:
    """The model's inputs and outputs, in the file's order."""

    examples: list[jax.ShapeDtypeStruct]
    inputs: list[str]
    outputs: list[str]


def graph_of(path: Path, input_shapes: InputShapes) -> Graph:
    require_jax_back_end()
    with tempfile.TemporaryDirectory() as folder:
        with _blaming("it is damaged, or is no Keras model"):
            contents = unpacked(path, Path(folder))
            config = checked(legacy.upgraded(contents.config) if contents.is_keras_2 else contents.config)
        with _blaming("Keras cannot build it"), warnings.catch_warnings():
            # Where Keras does drop a mask, it says so again when the model is traced.
            warnings.filterwarnings("ignore", ".*does not support masking")
            ports = _tried_without_values(config, contents, input_shapes)
            model = _loaded(config, contents)
    traced = frontend.recognise(_flat_call, ports.examples, model)
    limits.require(len(traced.graph.nodes), limits.OPERATORS, "the count of operators")
    layers = {"/".join(map(str, path)) for path, _ in layers_of(model) if path}
    return with_variables(named(traced, ports.inputs, ports.outputs, layers), traced.state)


@contextlib.contextmanager
def _blaming(cause: str, fix: str = "") -> Iterator[None]:
    """Keras, h5py and zipfile raise errors of any type at a bad file."""
    try:
        yield
    except QjaxError:
        raise
    except Exception as raised:
        error = own_error(raised)
        # Keras prints the whole config before it comes to the reason.
        text = " ".join(str(error).rpartition("Exception encountered: ")[2].split())
        raise QjaxError(f"{cause}: {printable(text[:400])} ({type(error).__name__}){fix}") from raised


def _built(config: Config) -> keras.Model:
    # Keras takes a config apart as it reads it.
    return keras.saving.deserialize_keras_object(
        json.loads(json.dumps(config)), legacy.CUSTOM_OBJECTS, safe_mode=True
    )


def _loaded(config: Config, contents: Contents) -> keras.Model:
    if contents.is_archive:
        folder = contents.weights.parent
        (folder / CONFIG_FILE).write_text(json.dumps(config))
        model = keras.saving.load_model(folder, legacy.CUSTOM_OBJECTS, compile=False, safe_mode=True)
        return _prepared(model, contents)
    model = _built(config)
    model.load_weights(contents.weights)
    for _, layer in layers_of(model):
        # `Normalization` computes with copies of its weights, which Keras renews only outside nested models.
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
    return _prepared(model, contents)


def _prepared(model: keras.Model, contents: Contents) -> keras.Model:
    for _, layer in layers_of(model):
        if isinstance(layer, keras.Function):
            layer.input_spec = None  # Only its layers decide which shapes it takes.
        if contents.is_keras_2 and isinstance(layer, legacy.PASS_MASKS_ON):
            layer.supports_masking = True
    for layer in _stateful_layers(model):
        layer.reset_state()  # A file may hold what the last batch of training left.
    return model


def _stateful_layers(model: keras.Model) -> list[keras.layers.RNN]:
    return [layer for _, layer in layers_of(model) if isinstance(layer, keras.layers.RNN) and layer.stateful]


def _require_stored_order(model: keras.Layer, config: Config) -> None:
    """Keras gives out stored weights by position, so two layers of one shape must not have changed places."""
    if config["class_name"] not in ("Sequential", "Functional"):
        return
    stored = {entry["config"].get("name"): entry for entry in config["config"]["layers"]}
    built = {layer.name: layer for layer in model.layers if layer.weights and layer.name in stored}
    if [name for name in stored if name in built] != list(built):
        raise QjaxError(
            f"Keras {keras.version()} orders the layers of {printable(model.name)} in another way than the file, "
            "and would mix up their weights\n  fix: build the model in code, give each layer its weights, and pass "
            "it to `qjax.trace`"
        )
    for name, layer in built.items():
        _require_stored_order(layer, stored[name])


def _flat_call(model: keras.Model, *inputs: jax.Array) -> list[jax.Array]:
    given = keras.tree.pack_sequence_as(model.input, inputs) if len(inputs) > 1 else inputs[0]
    if len(inputs) == 1 and isinstance(getattr(model, "input", None), dict):
        given = dict.fromkeys(model.input, given)
    return keras.tree.flatten(model(given, training=False))


def _tried_without_values(config: Config, contents: Contents, input_shapes: InputShapes) -> _Ports:
    """Builds and calls the model on shapes alone, so that a size past a limit is refused before it is allocated."""
    found = []

    def attempt() -> None:
        model = _prepared(_built(config), contents)
        # A layer that two nested models share is stored once, and built here for each.
        if sum(math.prod(variable.shape) for variable in model.weights) > 4 * contents.values + 2**16:
            raise QjaxError("the model is damaged: its layers need more weights than the file holds")
        _require_stored_order(model, config)
        ports = _ports(model, config, input_shapes)
        found.append(ports)
        # A stateful layer takes only the batch size that it was built for.
        batch = next((layer.states[0].shape[0] for layer in _stateful_layers(model)), 1)
        inputs = [jnp.zeros((batch, *x.shape[1:]), x.dtype) for x in ports.examples]
        shapes = ", ".join(str(x.shape) for x in ports.examples)
        with _blaming(f"it cannot take inputs of {shapes}", "" if input_shapes is None else _OWN_SHAPE):
            _flat_call(model, *inputs)

    limits.require(_checked_steps(jax.make_jaxpr(attempt)().jaxpr), limits.TENSORS, "the count of its steps")
    return found[0]


def _checked_steps(jaxpr: core.Jaxpr) -> int:
    """The count of equations once loops are unrolled, if no result is too large."""
    count = 0
    for equation in jaxpr.eqns:
        for result in equation.outvars:
            limits.require_shape(getattr(result.aval, "shape", ()), "a tensor")
        inside = sum(map(_checked_steps, core.jaxprs_in_params(equation.params)))
        count += max(inside, 1) * equation.params.get("length", 1)
    return count


def _ports(model: keras.Model, config: Config, input_shapes: InputShapes) -> _Ports:
    if tensors := getattr(model, "inputs", None):
        names, declared = [_layer_name(x) for x in tensors], [x.shape for x in tensors]
        types = ["int32" if is_index(x) else x.dtype for x in tensors]
        outputs = [_layer_name(y) for y in model.outputs]
        if isinstance(getattr(model, "output", None), dict) and len(model.output) == len(outputs):
            outputs = keras.tree.flatten({key: key for key in model.output})
    else:
        shape = config.get("build_config", {}).get("input_shape")
        if not shape or not all(size is None or isinstance(size, int) for size in shape):
            raise QjaxError(
                "it does not say what its inputs are\n  fix: load it with `keras.saving.load_model`, and pass the "
                "model to `qjax.trace` with an example"
            )
        names, declared, types, outputs = ["input"], [shape], ["float32"], []
    shapes = resolve(input_shapes, names, [(None, *shape[1:]) for shape in declared])
    pairs = zip(shapes, map(jax.dtypes.canonicalize_dtype, types), strict=True)
    examples = [jax.ShapeDtypeStruct((1, *shape[1:]), dtype) for shape, dtype in pairs]
    return _Ports(examples, names, outputs)


def _layer_name(tensor: keras.KerasTensor) -> str:
    return tensor._keras_history.operation.name
