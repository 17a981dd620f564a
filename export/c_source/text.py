"""The C text of a model: the header's declarations, and the arrays."""

import re
import textwrap
from collections.abc import Iterable

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.errors import QjaxError
from qjax.graph import Graph, Tensor

from . import arena
from .operators import REGISTRATIONS, operator_names, variable_count

_C_TYPES = {
    "bool": "uint8_t",
    "float32": "float",
    "float64": "double",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


def ports(graph: Graph) -> dict[str, Tensor]:
    sides = {"input": graph.inputs, "output": graph.outputs}
    return {f"{side}_{i}": tensor for side, tensors in sides.items() for i, tensor in enumerate(tensors)}


def _string(text: str) -> str:
    """A C literal. Octal escapes end after three digits, and leave no quote, trigraph or comment mark."""
    plain = re.compile(rb"[A-Za-z0-9 _.,:;/()\[\]+=-]")
    data = text.encode(errors="replace")
    return '"' + "".join(chr(byte) if plain.match(bytes([byte])) else f"\\{byte:03o}" for byte in data) + '"'


def _number(value: np.integer | np.floating) -> str:
    if not isinstance(value, np.floating):
        return "INT64_MIN" if int(value) == -(2**63) else str(int(value))
    if not np.isfinite(value):
        return "NAN" if np.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    suffix = "f" if value.dtype == np.float32 else ""
    return np.format_float_scientific(value, trim="0") + suffix


def _c_type(dtype: np.dtype) -> str:
    if dtype.name not in _C_TYPES:
        raise QjaxError(f"C has no type for an input or output of {dtype}; save a .tflite file")
    return _C_TYPES[dtype.name]


def _list(items: Iterable[str]) -> str:
    return "{" + ", ".join(items) + "}"


def _vector(name: str, port: str, values: np.ndarray) -> str:
    macro = name.upper()
    sizes = f"[{macro}_TEST_COUNT][{macro}_{port.upper()}_SIZE]"
    return f"const {_c_type(values.dtype)} {name}_test_{port}{sizes}"


def declarations(
    name: str, graph: Graph, model: schema.ModelT, length: int, vectors: dict[str, np.ndarray]
) -> str:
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
    for port, tensor in ports(graph).items():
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
            facts["SCALES"] = _list(map(_number, np.ravel(tensor.scale)))
            facts["ZERO_POINTS"] = _list(map(_number, np.ravel(tensor.zero_point)))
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


def definitions(name: str, model: bytes, section: str | None, vectors: dict[str, np.ndarray]) -> str:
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
