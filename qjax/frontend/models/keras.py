"""Keras 3 on its JAX back end. Each call runs on a copy of the model, so the user's is never changed."""

import functools
import re
from collections.abc import Callable, Collection, Iterator, Sequence

import jax
import jax.numpy as jnp
import keras
import numpy as np

from ...errors import QjaxError
from ...graph.names import Names
from ...typing import Array, PyTree
from . import switches
from .calls import Arguments, Forward, Function, Values, Writing, Written
from .keras_copies import copied
from .model import Leaf, Model, Path, Role, nested_positions
from .tracing import Inputs, explaining


def adapt(model: object, params: PyTree, inputs: Inputs) -> Model | None:
    """For a model or a layer, a method of one, or a function whose `params` are one. None for any other model."""
    bare, args, keywords = model, (), {}
    if isinstance(model, functools.partial):
        bare, args, keywords = model.func, model.args, model.keywords
    owner = getattr(bare, "__self__", bare)
    if not isinstance(owner, keras.Layer):
        return (
            _from_layer(params, model, inputs)
            if isinstance(params, keras.Layer) and callable(model)
            else None
        )
    method = getattr(bare, "__func__", _call)
    if method is keras.Layer.stateless_call:
        return None
    if params is not None:
        raise QjaxError("a Keras model holds its own weights: call `qjax.trace` without `params`")
    # qjax sets the mode itself, so that `train_apply` can turn it over.
    options = {name: value for name, value in keywords.items() if (name, value) != ("training", False)}
    if args or options:
        return _from_layer(owner, lambda layer, *xs: method(layer, *args, *xs, **options), inputs)
    return _from_layer(owner, method, inputs)


def _call(layer: keras.Layer, *inputs: PyTree, **options: object) -> PyTree:
    """A functional model takes all its inputs in one argument."""
    if len(inputs) > 1 and len(inputs) == len(getattr(layer, "inputs", None) or ()):
        return layer(list(inputs), **options)
    return layer(*inputs, **options)


def require_jax_back_end() -> None:
    if (back_end := keras.backend.backend()) != "jax":
        raise QjaxError(
            f"Keras runs on its {back_end!r} back end, and qjax needs the one for JAX\n"
            '  fix: set `os.environ["KERAS_BACKEND"] = "jax"` before Keras is first imported. To bring a model '
            'from another back end, `model.save("model.keras")` there and load it here'
        )


def _from_layer(original: keras.Layer, function: Function, inputs: Inputs) -> Model:
    require_jax_back_end()
    # Keras's `fit` frees the arrays that it starts from, so no copy may share any.
    model = copied(original, lambda variable: jnp.asarray(np.array(variable.value)))
    if not all(layer.built for _, layer in layers_of(model)):
        with explaining(inputs), keras.StatelessScope():
            arguments = inputs.tree.unflatten(inputs.abstract(inputs.examples[0].shape[0]))
            jax.eval_shape(lambda xs: _in_mode(False, lambda: function(model, *xs)), arguments)
    variables, leaves, writable = _leaves(model)
    positions = {id(variable): index for index, variable in enumerate(variables)}
    originals = {id(variable): variable for variable in original.variables}

    def holding(values: Values, convert: Callable[..., Array]) -> tuple:
        def value_of(variable: keras.Variable) -> Array:
            index = positions.get(id(variable))
            return convert(variable, variable.value if index is None else values[index])

        return copied((model, variables), value_of)

    def rebuild(values: Values) -> keras.Layer:
        # The state of one stream starts each of the model's own.
        return holding(values, lambda variable, x: jnp.array(jnp.broadcast_to(x, variable.shape)))[0]

    def run(training: bool, frozen: Collection[Path], values: Values, arguments: Arguments) -> Written:
        copy, own = holding(values, lambda _, x: jnp.asarray(x))
        for path, layer in layers_of(copy):
            _loosen_inputs(layer)
            if training and isinstance(layer, keras.layers.BatchNormalization):
                layer.trainable = layer.trainable and path not in frozen
                kind: type = type(layer)
                object.__setattr__(layer, "__class__", _with_marking(kind))
        with _WatchfulScope() as scope:
            outputs = _in_mode(training, lambda: switches.call(function, copy, *arguments))
        for variable in (originals[key] for key in scope.read if key in originals):
            raise QjaxError(
                f"the model reaches {variable.path} through a global name or an object that is not Keras's, so a "
                "trained copy would go on using the old weights\n  fix: call that layer as an attribute of `self`"
            )
        written = {index: scope.get_current_value(variable) for index, variable in enumerate(own)}
        return outputs, {index: value for index, value in written.items() if value is not None}

    def in_training(_: Forward, frozen: Collection[Path]) -> Writing:
        return switches.training()(functools.partial(run, True, frozen))

    writing = functools.partial(run, False, ())
    is_called = function is _call
    return Model(
        leaves,
        functools.partial(nested_positions, leaves),
        rebuild,
        [lambda values, arguments: writing(values, arguments)[0]],
        in_training,
        writing,
        writable,
        declares_roles=True,
        scopes_layers=True,
        input_names=_given_names(getattr(model, "inputs", None)) if is_called else (),
        output_names=_given_names(getattr(model, "outputs", None)) if is_called else (),
    )


def layers_of(layer: keras.Layer, path: Path = ()) -> Iterator[tuple[Path, keras.Layer]]:
    """Each layer after those inside it, under their names. Siblings of one name are numbered."""
    children = layer._flatten_layers(include_self=False, recursive=False)
    names = Names(reserved=(child.name for child in children), first=1)
    for child in children:
        yield from layers_of(child, (*path, names.unique(child.name)))
    yield path, layer


def _leaves(model: keras.Layer) -> tuple[list[keras.Variable], list[Leaf], list[int]]:
    """The variables, a leaf for each, and the positions of those that could be state."""
    trainable, layers = set(map(id, model.trainable_variables)), list(layers_of(model))
    found: dict[int, keras.Variable] = {}
    leaves: list[Leaf] = []
    writable: list[int] = []
    for path, layer in layers:
        is_norm = isinstance(layer, keras.layers.BatchNormalization)
        statistics = {id(layer.moving_mean), id(layer.moving_variance)} if is_norm else set()
        # Keras does not count the state of a recurrent layer among its variables.
        states = jax.tree.leaves(layer.states) if isinstance(layer, keras.layers.RNN) else []
        own = [variable for variable in (*layer.weights, *states) if id(variable) not in found]
        names = Names(
            (str(inner[-1]) for inner, _ in layers if own and inner and inner[:-1] == path), first=1
        )
        made_as_weights = set(map(id, layer._trainable_variables))
        for variable in own:
            key, value = id(variable), np.asarray(variable.value)
            if key in trainable or key in made_as_weights:
                role = Role.PARAMETER if key in trainable else Role.FROZEN
            else:
                role = Role.STATISTIC if key in statistics else Role.BUFFER
            if role is Role.BUFFER and not is_norm:
                writable.append(len(leaves))
            if any(variable is state for state in states):
                value = _one_stream(layer, value)
            found[key] = variable
            leaves.append(Leaf((*path, names.unique(variable.name)), value, role))
    return list(found.values()), leaves, writable


def _one_stream(layer: keras.Layer, state: np.ndarray) -> np.ndarray:
    if (state != state[:1]).any():
        raise QjaxError(
            f"the stateful layer {layer.name} holds another state for each of its {len(state)} streams, so the "
            "initial state on the device is unknown\n  fix: call that layer's `reset_state()` before tracing"
        )
    return state[:1]


def _given_names(tensors: Sequence[keras.KerasTensor] | None) -> list[str | None]:
    """Of the layers that give a functional model's inputs or outputs. None where Keras made a name up."""
    names: list[str | None] = []
    for tensor in tensors or ():
        layer = tensor._keras_history.operation
        is_made_up = re.sub(r"_\d+$|_", "", layer.name) == type(layer).__name__.lower()
        names.append(None if is_made_up else layer.name)
    return names


def _loosen_inputs(layer: keras.Layer) -> None:
    """A stateful layer takes one stream, and tokens stay integers on their way to an `Embedding`."""
    if isinstance(layer, keras.layers.RNN):
        layer._expected_batch_size = None
    if isinstance(layer, keras.Model):
        for tensor in filter(is_index, getattr(layer, "inputs", None) or ()):
            tensor._dtype = "int32"


def is_index(tensor: keras.KerasTensor) -> bool:
    """Whether an `Embedding` reads this input of a functional model. Keras declares it as float by default."""
    for node in tensor._keras_history.operation._outbound_nodes:
        inner = zip(node.input_tensors, getattr(node.operation, "inputs", None) or (), strict=False)
        if isinstance(node.operation, keras.layers.Embedding) or any(
            x is tensor and is_index(y) for x, y in inner
        ):
            return True
    return False


class _WatchfulScope(keras.StatelessScope):
    """Takes what a call assigns, and notes the `id` of each variable that it reads."""

    def __init__(self) -> None:
        super().__init__()
        self.read: set[int] = set()

    def get_current_value(self, variable: keras.Variable) -> Array | None:
        self.read.add(id(variable))
        return super().get_current_value(variable)


def _in_mode(training: bool, call: Callable[[], PyTree]) -> PyTree:
    """Keras hands the mode down from the outermost layer, and the model may be a method or a function."""
    results = []

    def inside(x: Array, training: bool) -> Array:
        results.append(call())
        return x

    try:
        keras.layers.Lambda(inside, name="model")(np.zeros(1, np.float32), training=training)
    except Exception as error:
        raise own_error(error) from None
    return results[0]


def own_error(error: BaseException) -> BaseException:
    """What a layer raised. Keras buries that in a new error, with the call's arguments and colour codes."""
    while str(error).startswith("Exception encountered when calling") and error.__context__:
        error = error.__context__
    return error


class _Marking(keras.layers.BatchNormalization):
    def call(
        self, inputs: jax.Array, training: bool | None = None, mask: jax.Array | None = None
    ) -> jax.Array:
        live = bool(training and self.trainable)
        if live and self.renorm:
            raise QjaxError(
                f"`train_apply` cannot reproduce the batch renormalisation of {self.name}\n"
                f"  fix: trace with `batch_norms={{'*{self.name}': 'frozen'}}`, or train with `net.apply`"
            )
        mask = None if mask is None else jnp.broadcast_to(mask[..., None], inputs.shape)
        statistics = self.moving_mean.value, self.moving_variance.value
        marked = switches.marked(inputs, *statistics, mask, live=live, momentum=self.momentum, axes=self.axis)
        return super().call(marked, training=False)


@functools.cache
def _with_marking(kind: type) -> type:
    """`kind` with the mark just before Keras's own call, so that a subclass's call still runs round it."""
    if issubclass(kind, _Marking):
        return kind
    return _Marking if kind is keras.layers.BatchNormalization else type(kind.__name__, (kind, _Marking), {})
