"""The public interface is documented, its page is current, and its types check a user's script."""

import importlib.util
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from support import needs

ROOT = Path(__file__).parents[1]
GENERATOR = runpy.run_path(str(ROOT / "docs" / "generate_interface.py"))
FUNCTIONS = {
    f"{module.__name__}.{name}": value
    for module, values in GENERATOR["public"]().items()
    for name, value in values.items()
    if not isinstance(value, type)
}

SCRIPT = """
import jax, numpy as np, optax, qjax
from flax import nnx
from qjax import export, training

x = np.zeros((8, 4), np.float32)
target = qjax.target("ethos-u55-128", sram="256K")
net = qjax.trace(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), x[:1], target=target, weights={"*": "int4"})
params: qjax.Params = training.calibrate(net, [x])

def loss(params: qjax.Params, x: jax.Array) -> jax.Array:
    return net.apply(params, x).sum()

params = training.fit(params, loss, [(x,)], optax.adam(1e-3), frozen="bias")
training.save("net.npz", net, params)
net, params = training.restore("net.npz", net)
graph = net.freeze(params)
ok: bool = qjax.check(graph).ok
cycles: int = export.estimate(graph, target, optimise="Size").cycles
export.compile(graph, "model.cc", target, test_inputs=graph.inputs[0].quantize(x))
export.save(export.load("model.tflite"), "model.tosa")

net.apply(x, params)  # wrong
export.save(net, "model.tflite")  # wrong
training.calibrate(graph, [x])  # wrong
qjax.trace(loss, x, target=128)  # wrong
export.compile(graph, "model.cc", optimize="Size")  # wrong
name: str = net.freeze(params)  # wrong
"""


def test_the_page_is_current():
    assert GENERATOR["PAGE"].read_text() == GENERATOR["page"](), "run python docs/generate_interface.py"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_documents_its_arguments_with_an_example(name):
    text, arguments = inspect.getdoc(FUNCTIONS[name]), inspect.signature(FUNCTIONS[name]).parameters
    assert "```python" in text
    prose = re.sub(r"(?s)```.*?```", "", text)
    # Options that are passed as `**options` stand under their own names.
    named = [argument for argument in arguments if argument != "options"]
    assert [argument for argument in named if not re.search(rf"\b{argument}\b[\w, *]*[:`]", prose)] == []


@pytest.mark.slow
def test_mypy_checks_a_users_script(tmp_path):
    if importlib.util.find_spec("mypy") is None:
        needs.missing("mypy is not installed: `make lint` installs it")
    (tmp_path / "qjax").mkdir()
    for path in (*(ROOT / "qjax").iterdir(), ROOT / "export", ROOT / "training"):
        (tmp_path / "qjax" / path.name).symlink_to(path)
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--ignore-missing-imports",
        "--follow-imports=silent",
        "script.py",
    ]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"script.py:(\d+): error", output))) == wrong, output
