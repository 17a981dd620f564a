"""The examples in the docstrings of `qjax.ops` and `qjax.fixedpoint` run, and give what they say."""

import inspect
import re

import jax.numpy as jnp
import pytest

from qjax import fixedpoint, ops

FUNCTIONS = [getattr(module, name) for module in (ops, fixedpoint) for name in module.__all__]
FUNCTIONS = [function for function in FUNCTIONS if inspect.isfunction(function)]


def example_of(function):
    return re.search(r"```python\n(.*?)```", inspect.getdoc(function), re.DOTALL)[1]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f"{f.__module__}.{f.__name__}")
def test_every_argument_is_documented_and_the_example_runs(function):
    arguments = inspect.getdoc(function).partition("Args:\n")[2]
    documented = {name for line in arguments.splitlines() for name in re.findall(r"\w+", line.split(":")[0])}
    assert documented == set(inspect.signature(function).parameters)

    images = jnp.linspace(0, 1, 48).reshape(1, 4, 4, 3)
    names = {"ops": ops, "jnp": jnp, "images": images, "x": ops.quantize(images, 1 / 255, -128)}
    names.update(vars(fixedpoint))
    code, _, stated = example_of(function).partition("#")
    if stated:
        assert eval(code, names) == float(stated)
    else:
        exec(code, names)
