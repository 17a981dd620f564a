"""Where Vela really places operators."""

import functools
import pickle
import signal
import sys
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema

from . import needs
from .oracles import model_bytes
from .workers import start_worker


@functools.cache
def _worker():
    needs.posix("fork")
    command = [sys.executable, "-P", str(Path(__file__).with_name("vela_worker.py"))]
    return start_worker(command, OPENBLAS_NUM_THREADS="1")


def left_on_cpu(model, accelerator):
    """The first output's name for each operator outside the `ethos-u` ones, or None if Vela fails."""
    worker = _worker()
    pickle.dump((model_bytes(model), accelerator), worker.stdin)
    worker.stdin.flush()
    status, compiled = pickle.load(worker.stdout)
    assert status != signal.SIGVTALRM, "Vela ran out of time"
    if status:
        return None
    result = schema.Model.GetRootAs(compiled)
    subgraph = result.Subgraphs(0)
    operators = (subgraph.Operators(i) for i in range(subgraph.OperatorsLength()))
    return [
        subgraph.Tensors(operator.Outputs(0)).Name().decode() if operator.OutputsLength() else ""
        for operator in operators
        if result.OperatorCodes(operator.OpcodeIndex()).CustomCode() != b"ethos-u"
    ]
