"""Writes the array, its header and its self-test."""

import os
import re
import warnings
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import jax
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.errors import QjaxError, QjaxWarning
from qjax.graph import Graph
from qjax.graph.batches import accept_inputs, is_batched
from qjax.typing import Array

from .. import tflite
from ..atomic import write_together
from ..options import SourceOptions
from ..outputs import side_files
from . import text
from .guards import build_guards
from .operators import REGISTRATIONS, operator_names
from .self_test import self_test_source

_FIRST_LINE = "// Written by qjax. Saving the model again replaces this file."
_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


class Runner(Protocol):
    """What gives the outputs of the test vectors: a graph, or an emulator."""

    def init_state(self) -> Mapping[str, Array]: ...
    def step(self, state: Mapping[str, Array], *inputs: Array) -> tuple[Mapping[str, Array], object]: ...


def save(graph: Graph, model: bytes, source: Path, options: SourceOptions, runner: Runner | None) -> None:
    """Write `model`, the `.tflite` bytes of `graph` or what Vela made of them, to `source` and its `.h`.

    With `test_inputs`, a self-test is written too. It expects the outputs that `runner`, or else `graph`, gives.
    """
    name, test_inputs = options.get("name"), options.get("test_inputs")
    header, self_test = side_files(source)
    if re.search(r'["\\\x00-\x1f\x7f]|\?\?', header.name):
        raise QjaxError(f"C cannot include a file named {header.name!r}; choose a plainer name")
    if name is None:
        name = re.sub(r"[^A-Za-z0-9]+", "_", source.stem).strip("_")
        name = name if _IDENTIFIER.fullmatch(name) else f"model_{name}".rstrip("_")
    elif not (isinstance(name, str) and _IDENTIFIER.fullmatch(name)):
        raise QjaxError(f"name is {name!r}, and must be a C identifier that starts with a letter")
    for side_file in (header,) if test_inputs is None else (header, self_test):
        if side_file.is_file() and not _is_ours(side_file):
            raise QjaxError(f"{side_file} exists and qjax did not write it; move it, or choose another name")
    unpacked = schema.ModelT.InitFromPackedBuf(model)
    _check_runtime(graph, unpacked)
    vectors = {} if test_inputs is None else _test_vectors(graph, runner or graph, test_inputs)
    declarations = text.declarations(name, graph, unpacked, len(model), vectors)
    written = tflite.read(model)
    declarations += build_guards(name, written)
    definitions = text.definitions(name, model, options.get("section"), vectors)
    # A kill between the renames leaves files that do not compile, and not ones that disagree.
    stamp = f"0x{zlib.crc32(model + declarations.encode()):08x}u"
    macro = name.upper()
    stamp_check = (
        f"#if {macro}_STAMP != {stamp}\n"
        '#error "The header was written for another model. Save the model again."\n#endif\n'
    )
    files = {
        header: f"#ifndef QJAX_{macro}_H_\n#define QJAX_{macro}_H_\n\n#include <stddef.h>\n#include <stdint.h>\n\n"
        f"#define {macro}_STAMP {stamp}\n{declarations}\n#endif\n",
        source: f'#include "{header.name}"\n\n#include <math.h>\n\n{stamp_check}\n{definitions}',
    }
    if vectors:
        files[self_test] = self_test_source(name, header.name, stamp_check, written, unpacked)
    write_together({file: os.fsencode(f"{_FIRST_LINE}\n{code}") for file, code in files.items()})
    if not vectors and _is_ours(self_test):
        self_test.unlink()  # It was for an earlier model, and would stop the build.


def _is_ours(path: Path) -> bool:
    try:
        return path.is_file() and path.read_bytes().startswith(_FIRST_LINE.encode())
    except OSError:
        return False


def _check_runtime(graph: Graph, model: schema.ModelT) -> None:
    if missing := [op for op in operator_names(model) if op not in REGISTRATIONS]:
        raise QjaxError(
            f"TensorFlow Lite Micro, which a .cc file is for, has no {', '.join(map(ascii, missing))}; "
            "trace the model with target='tflm', or save a .tflite file for LiteRT"
        )
    if graph.arithmetic != "tflm":
        raise QjaxError(
            f"the graph has {graph.arithmetic!r} arithmetic, and a board computes TFLM's; "
            "load the model with arithmetic='tflm'"
        )
    on_cpu = set(operator_names(model)) - {"QUANTIZE", "RESHAPE", "SQUEEZE"}
    if unsigned := {n.op for n in graph.nodes for t in n.outputs if n.op in on_cpu and t.dtype == np.uint8}:
        warnings.warn(
            f"TFLM has no uint8 kernels for {', '.join(sorted(unsigned))}; "
            "use int8, or compile the model for an NPU with export.compile",
            QjaxWarning,
            stacklevel=4,
        )


def _test_vectors(
    graph: Graph, runner: Runner, test_inputs: Array | Sequence[Array]
) -> dict[str, np.ndarray]:
    """A row for each test. The tests are consecutive calls, so a streaming model carries its state on."""
    given = test_inputs if isinstance(test_inputs, Sequence) else (test_inputs,)
    inputs = [np.asarray(x) for x in accept_inputs(graph.inputs, given)]
    pairs = list(zip(graph.inputs, inputs, strict=True))
    count = max((len(x) for tensor, x in pairs if is_batched(tensor)), default=1)
    if not count:
        raise QjaxError("test_inputs is an empty batch; pass at least one sample, or None")
    state, rows = runner.init_state(), []
    for index in range(count):
        sample = [x[index : index + 1] if is_batched(tensor) else x for tensor, x in pairs]
        state, outputs = runner.step(state, *sample)
        rows.append([*sample, *jax.tree.leaves(outputs)])
    return {
        port: np.stack([np.ravel(row[column]) for row in rows]).astype(tensor.dtype)
        for column, (port, tensor) in enumerate(text.ports(graph).items())
    }
