"""Writes the array, its header and its self-test."""

import os
import re
import secrets
import shutil
import textwrap
import warnings
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.errors import QjaxError, QjaxWarning
from qjax.graph import Graph, Tensor
from qjax.graph.batches import accept_inputs, is_batched

from .. import tflite
from ..atomic import write_atomically
from ..outputs import side_files
from . import arena
from .guards import build_guards
from .operators import REGISTRATIONS, operator_names, variable_count
from .self_test import self_test_source

_FIRST_LINE = "// Written by qjax. Saving the model again replaces this file."
_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_C_TYPES = {
    "bool": "uint8_t",
    "float32": "float",
    "float64": "double",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


class Runner(Protocol):
    """What gives the outputs of the test vectors: a graph, or an emulator."""

    def init_state(self) -> Mapping[str, Any]: ...
    def step(self, state: Mapping[str, Any], *inputs: Any) -> tuple[Mapping[str, Any], Any]: ...


def save(
    graph: Graph,
    model: bytes,
    path: str | os.PathLike[str],
    *,
    name: str | None = None,
    section: str | None = None,
    test_inputs: Any = None,
    runner: Runner | None = None,
) -> None:
    """Write `model`, the `.tflite` bytes of `graph` or what Vela made of them, to `path` and its `.h`.

    `name` starts every identifier, and is by default the file's. `section` is the array's linker section.
    `test_inputs` is a batch, or a tuple of them, that is stored with the outputs that `runner`, or else
    `graph`, gives. A self-test that runs them is then written too.
    """
    source = Path(path)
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
    declarations = _declarations(name, graph, unpacked, len(model), vectors)
    written = tflite.read(model)
    declarations += build_guards(name, written)
    definitions = _definitions(name, model, section, vectors)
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
        files[self_test] = self_test_source(
            name,
            header.name,
            stamp_check,
            ports=(len(graph.inputs), len(graph.outputs)),
            operators=operator_names(unpacked),
            needs_fast_memory=arena.fast_scratch_size(unpacked) > 0,
            computes_in_float=_computes_in_float(written),
        )
    _write_together({path: os.fsencode(f"{_FIRST_LINE}\n{text}") for path, text in files.items()})
    if not vectors and _is_ours(self_test):
        self_test.unlink()  # It was for an earlier model, and would stop the build.


def _is_ours(path: Path) -> bool:
    try:
        return path.is_file() and path.read_bytes().startswith(_FIRST_LINE.encode())
    except OSError:
        return False


def _computes_in_float(graph: Graph) -> bool:
    return any(
        node.op != "DEQUANTIZE" and t.dtype == np.float32 for node in graph.nodes for t in node.outputs
    )


def _check_runtime(graph: Graph, model: Any) -> None:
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
    on_cpu = set(operator_names(model)) - {"QUANTIZE"}
    if unsigned := {n.op for n in graph.nodes if n.op in on_cpu and _computes_in_uint8(n.op, n.outputs)}:
        warnings.warn(
            f"TFLM has no uint8 kernels for {', '.join(sorted(unsigned))}; "
            "use int8, or compile the model for an NPU with export.compile",
            QjaxWarning,
            stacklevel=4,
        )


def _computes_in_uint8(op: str, outputs: Sequence[Tensor]) -> bool:
    return op not in ("RESHAPE", "SQUEEZE") and any(tensor.dtype == np.uint8 for tensor in outputs)


def _test_vectors(graph: Graph, runner: Runner, test_inputs: Any) -> dict[str, np.ndarray]:
    """A row for each test. The tests are consecutive calls, so a streaming model carries its state on."""
    given = test_inputs if isinstance(test_inputs, tuple | list) else (test_inputs,)
    inputs = [np.asarray(x) for x in accept_inputs(graph.inputs, given)]
    pairs = list(zip(graph.inputs, inputs, strict=True))
    count = max((len(x) for tensor, x in pairs if is_batched(tensor)), default=1)
    if not count:
        raise QjaxError("test_inputs is an empty batch; pass at least one sample, or None")
    state, rows = runner.init_state(), []
    for index in range(count):
        sample = [x[index : index + 1] if is_batched(tensor) else x for tensor, x in pairs]
        state, outputs = runner.step(state, *sample)
        rows.append([*sample, *(outputs if isinstance(outputs, tuple) else (outputs,))])
    return {
        port: np.stack([np.ravel(row[column]) for row in rows]).astype(tensor.dtype)
        for column, (port, tensor) in enumerate(_ports(graph).items())
    }


def _ports(graph: Graph) -> dict[str, Tensor]:
    sides = {"input": graph.inputs, "output": graph.outputs}
    return {f"{side}_{i}": tensor for side, tensors in sides.items() for i, tensor in enumerate(tensors)}


def _string(text: str) -> str:
    """A C literal. Octal escapes end after three digits, and leave no quote, trigraph or comment mark."""
    plain = re.compile(rb"[A-Za-z0-9 _.,:;/()\[\]+=-]")
    data = text.encode(errors="replace")
    return '"' + "".join(chr(byte) if plain.match(bytes([byte])) else f"\\{byte:03o}" for byte in data) + '"'


def _number(value: Any) -> str:
    if not isinstance(value, np.floating):
        return "INT64_MIN" if int(value) == -(2**63) else str(int(value))
    if not np.isfinite(value):
        return "NAN" if np.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return np.format_float_scientific(value, trim="0") + "f" * (value.dtype == np.float32)


def _c_type(dtype: np.dtype) -> str:
    if dtype.name not in _C_TYPES:
        raise QjaxError(f"C has no type for an input or output of {dtype}; save a .tflite file")
    return _C_TYPES[dtype.name]


def _list(items: Iterable[str]) -> str:
    return "{" + ", ".join(items) + "}"


def _vector(name: str, port: str, values: np.ndarray) -> str:
    macro = name.upper()
    return (
        f"const {_c_type(values.dtype)} {name}_test_{port}[{macro}_TEST_COUNT][{macro}_{port.upper()}_SIZE]"
    )


def _declarations(name: str, graph: Graph, model: Any, length: int, vectors: dict[str, np.ndarray]) -> str:
    macro, operators = name.upper(), operator_names(model)
    registrations = " && \\\n   ".join(f"(resolver).{REGISTRATIONS[op]}() == kTfLiteOk" for op in operators)
    lines = [
        f"#define {macro}_DATA_SIZE {length}",
        "",
        "// Align the arena, and any fast scratch, to a line of the data cache.",
        f"#define {macro}_ALIGNMENT {arena.CACHE_LINE}",
        "// Bytes. Enough for the reference kernels, CMSIS-NN's and the Ethos-U operator.",
        f"#define {macro}_ARENA_SIZE {arena.arena_size(model)}",
        "// Bytes of SRAM, apart from the arena, to pass to ethosu_init as fast memory. If 0, pass NULL.",
        f"#define {macro}_FAST_SCRATCH_SIZE {arena.fast_scratch_size(model)}",
        f"#define {macro}_RESOURCE_VARIABLE_COUNT {variable_count(model)}",
        "",
        f"// {', '.join(operators)}",
        f"#define {macro}_OPERATOR_COUNT {len(operators)}",
        f"// Fills a tflite::MicroMutableOpResolver<{macro}_OPERATOR_COUNT>, and is true if that worked.",
        f"#define {macro}_ADD_OPERATORS(resolver) \\\n  ({registrations or 'true'})",
        "",
        "// An integer q stands for SCALE * (q - ZERO_POINT). SIZE counts elements.",
        f"#define {macro}_INPUT_COUNT {len(graph.inputs)}",
        f"#define {macro}_OUTPUT_COUNT {len(graph.outputs)}",
    ]
    for port, tensor in _ports(graph).items():
        facts = {
            "NAME": _string(tensor.name),
            "TYPE": _c_type(tensor.dtype),
            "RANK": len(tensor.shape),
            "SHAPE": _list(map(str, tensor.shape)),
            "SIZE": tensor.size,
        }
        if isinstance(tensor.scale, float):
            facts |= {"SCALE": _number(np.float32(tensor.scale)), "ZERO_POINT": f"({tensor.zero_point})"}
        elif tensor.scale is not None:
            facts["SCALES"] = _list(map(_number, tensor.scale))
            facts["ZERO_POINTS"] = _list(map(_number, tensor.zero_point))
        lines += ["", *(f"#define {macro}_{port.upper()}_{fact} {value}" for fact, value in facts.items())]
    lines += ["", "#ifdef __cplusplus", 'extern "C" {', "#endif", ""]
    lines += [f"extern const unsigned char {name}_data[{macro}_DATA_SIZE];"]
    if vectors:
        lines += ["", "// Inputs and the outputs that they give, when run in order from the initial state."]
        lines += [f"#define {macro}_TEST_COUNT {len(next(iter(vectors.values())))}"]
        lines += [f"extern {_vector(name, port, values)};" for port, values in vectors.items()]
        lines += ["", "// Runs them in TFLM. Gives NULL if all outputs match, and otherwise what went wrong."]
        lines += [f"const char* {name}_self_test(uint8_t* arena, size_t arena_size);"]
    return "\n".join([*lines, "", "#ifdef __cplusplus", "}", "#endif", ""])


def _definitions(name: str, model: bytes, section: str | None, vectors: dict[str, np.ndarray]) -> str:
    if section is not None and not (isinstance(section, str) and re.fullmatch(r"[\w.$]+", section, re.A)):
        raise QjaxError(f"section is {section!r}, and must be a linker section's name, such as '.rodata.nn'")
    placed = f' __attribute__((section("{section}")))' if section else ""
    rows = (model[start : start + 16].hex(",").replace(",", ", 0x") for start in range(0, len(model), 16))
    text = f"alignas({arena.CACHE_LINE}){placed} const unsigned char {name}_data[] = {{\n"
    text += "".join(f"  0x{row},\n" for row in rows) + "};\n"
    for port, values in vectors.items():
        text += f"\n{_vector(name, port, values)} = {{\n"
        for row in values:
            numbers = [_number(value) + "," for value in row]
            lines = (" ".join(numbers[start : start + 16]) for start in range(0, len(numbers), 16))
            text += "  {\n" + textwrap.indent("\n".join(lines), "    ") + "\n  },\n"
        text += "};\n"
    return text


def _write_together(files: dict[Path, bytes]) -> None:
    """No file is replaced until all are on the disk."""
    staged: dict[Path, Path] = {}
    try:
        for path, data in files.items():
            destination = Path(os.path.realpath(path))
            if destination.exists() and not destination.is_file():
                raise QjaxError(f"cannot write {path}: it is not a regular file")
            staged[destination] = temporary = destination.with_name(f".qjax-{secrets.token_hex(8)}.tmp")
            try:
                write_atomically(temporary, data)
            except QjaxError as error:
                raise QjaxError(str(error).replace(str(temporary), str(path))) from None
            if destination.exists():
                shutil.copymode(destination, temporary)
        for destination, temporary in staged.items():
            temporary.replace(destination)
    except OSError as error:
        raise QjaxError(f"cannot write {' and '.join(map(str, files))}: {error.strerror}") from None
    finally:
        for temporary in staged.values():
            if os.path.lexists(temporary):
                temporary.unlink()
