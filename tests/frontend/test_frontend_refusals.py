"""What cannot be traced is refused with the user's line, the cause and a way out."""

import inspect
import re

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from qjax import QjaxError
from qjax.frontend import recognise
from qjax.frontend.lower import elementwise

X = np.ones((1, 4), np.float32)


def refusal(model, *inputs, params=None):
    with pytest.raises(QjaxError) as error:
        recognise(model, inputs, params)
    return str(error.value)


def reported(message, function):
    """The operation at each line, counted from the start of `function`."""
    first = inspect.getsourcelines(function)[1]
    entries = re.findall(r"test_frontend_refusals\.py:(\d+)  (\w+).*\n  fix: \w", message)
    return {int(line) - first: name for line, name in entries}


def test_everything_is_reported_at_once():
    def model(x):
        x = jnp.sort(x)
        x = jnp.floor(x)
        x = lax.cond(x.sum() > 0, jnp.tanh, jnp.exp, x)
        x = lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x)
        x = jnp.sort(x) + x
        return jnp.arctan(x)

    expected = {1: "sort", 2: "floor", 3: "cond", 4: "while", 5: "sort", 6: "atan"}
    assert reported(refusal(model, X), model) == expected


def test_what_does_not_reach_an_output_or_is_constant_is_no_obstacle():
    def model(x):
        jnp.sort(x)
        return x + jnp.sin(jnp.sort(jnp.arange(4.0)))

    assert [node.op for node in recognise(model, [X]).graph.nodes] == ["ADD"]


def test_python_control_flow_on_data():
    def model(x):
        return x if x.sum() > 0 else -x

    message = refusal(model, X)
    assert reported(message, model) == {1: "Python"} and "jnp.where" in message


def test_an_error_in_the_model_is_placed():
    def model(x):
        return x @ np.ones((5, 2))

    message = refusal(model, X)
    assert reported(message, model) == {1: "the"} and "float32[1, 4]" in message


def test_dropout_that_is_forced_on():
    layer = linen.Dropout(0.5, deterministic=False)
    assert "model.eval()" in refusal(lambda x: layer.apply({}, x, rngs={"dropout": jax.random.key(0)}), X)
    assert "model.eval()" in refusal(lambda x: layer.apply({}, x), X)


def test_batch_norm_that_is_forced_to_use_the_batch():
    class Model(nnx.Module):
        def __init__(self):
            self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.norm(x, use_running_average=False)

    assert "model.eval()" in refusal(Model(), np.ones((1, 3, 4), np.float32))
    assert "model.eval()" in refusal(Model(), X)


@pytest.mark.parametrize("model", [lambda x: x / x.max(), lambda x: jnp.tanh(x).T, lambda x: x.mean(0)])
def test_samples_that_affect_one_another(model):
    assert "samples affect one another" in refusal(model, X)


def test_a_wrong_match_is_an_error(monkeypatch):
    monkeypatch.setitem(elementwise.UNARY, "tanh", "LOGISTIC")
    assert "differs from the model" in refusal(jnp.tanh, X)


@pytest.mark.parametrize(
    ("model", "inputs", "params", "cause"),
    [
        (jnp.tanh, [], None, "an example of each input"),
        (jnp.add, [X, 2.0], None, "input_1 is a float"),
        (jnp.tanh, [np.float32(1)], None, "needs a batch axis"),
        (jnp.tanh, [X.astype(complex)], None, "complex128"),
        (jnp.add, [np.ones((2, 4)), np.ones((3, 4))], None, "sizes differ"),
        ("model.tflite", [X], None, "the model is a str"),
        (linen.Dense(2), [X], None, "params=variables"),
        (nnx.Sequential(), [X], {}, "without `params`"),
        (lambda x: None, [X], None, "returns no array"),
        (lambda x: (x, jnp.ones(1)), [X], None, "output[1] does not depend on any input"),
        (lambda x: x.astype(int), [X], None, "cast to an integer"),
    ],
)
def test_bad_arguments(model, inputs, params, cause):
    assert cause in refusal(model, *inputs, params=params)
