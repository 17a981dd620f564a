"""Files as users bring them, and damaged ones."""

import gzip
import io
import struct
import zipfile

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from small_models import classifier, edited, packed, unpacked

from qjax import QjaxError, export
from qjax.export import tflite
from qjax.export.loading import model_bytes, read_model_bytes
from qjax.export.tflite import limits
from qjax.graph import Graph, Node, Tensor
from support.graphs import indices

MODEL = tflite.write(classifier())


def listed(form, values=MODEL):
    rows = (", ".join(form.format(value) for value in values[i : i + 12]) for i in range(0, len(values), 12))
    return ",\n  ".join(rows)


XXD = f"unsigned char model[] = {{\n  {listed('0x{:02x}')}\n}};\nint model_len = {len(MODEL)};\n"
ARM = f"""/* Copyright {{2024}}, see "x.h". // 0x00 */
#include "BufAttributes.hpp"
#define NAME {{ 1, 2 }}
namespace arm {{ namespace app {{
extern const int shape[] = {{1, 3, 3, 3}};
const char* url = "http://host/{{";
static const uint8_t nn_model[] MODEL_TFLITE_ATTRIBUTE =
{{ // The model's bytes, from 0x00
  {listed("0X{:X}")}, /* end */
}};
const uint8_t* GetModelPointer() {{ return nn_model; }}
}} }}
"""
FORMS = {
    "plain": MODEL,
    "gzip": gzip.compress(MODEL),
    "xxd": XXD.encode(),
    "xxd -u": XXD.upper().encode(),
    "xxd from a pipe": listed("0x{:02x}").encode(),
    "crlf and a mark": XXD.replace("\n", "\r\n").encode("utf-8-sig"),
    "with a suffix": f"char m[] = {{{listed('{}u')}}};".encode(),
    "arm": ARM.encode(),
    "arm with carriage returns": ARM.replace("\n", "\r").encode(),
    "gzipped source": gzip.compress(ARM.encode()),
    "decimal": f"char m[] = {{{listed('{}', np.frombuffer(MODEL, np.int8))}}};".encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_bytes(tmp_path, form):
    (tmp_path / "model.anything").write_bytes(FORMS[form])
    assert read_model_bytes(tmp_path / "model.anything") == MODEL
    assert len(export.load(tmp_path / "model.anything").nodes) == 4


def archive(*names):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as writer:
        for name in names:
            writer.writestr(name, "{}")
    return file.getvalue()


def shared_name(count, length):
    """A small file whose tensors all point at one long name."""
    builder = flatbuffers.Builder(0)
    stored = unpacked().subgraphs[0].tensors[0]
    stored.name = "n" * length
    offset = stored.Pack(builder)
    model = unpacked()
    model.subgraphs[0].tensors += [type("Same", (), {"Pack": lambda self, builder: offset})()] * count
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def with_long_vector(count):
    """A file that claims to have `count` operators."""
    table = schema.Model.GetRootAs(MODEL).Subgraphs(0)._tab
    data = bytearray(MODEL + bytes(4 * min(count, 10**5)))
    struct.pack_into("<I", data, table.Vector(table.Offset(10)) - 4, count)
    return bytes(data)


def with_open_result():
    """A result whose shape the file leaves open, and whose operands make it huge."""
    y = Tensor("y", (), np.int32)
    return tflite.write(Graph([], [y], [Node("FILL", (indices([2**20, 2**20]), indices(1)), (y,))]))


TENSOR = "subgraphs.0.tensors."
BAD = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "not its web page": b"\n\n<!DOCTYPE html>\n<html lang='en'>",
    "unpack an archive": archive("model.tflite"),
    "lacks a graph with outputs": b"\x08\x08\x12\x07pytorch\x1a\x052.1.0:\x00",
    "save a C array as UTF-8": XXD.encode("utf-16"),
    "not 'TFL3'": bytes(100),
    "nor UTF-8 text with a C array of one": b"int x[] = {1, 2, 3};",
    "'017', which is not a byte": XXD.replace("\n};", ", 017};").encode(),
    "'', which is not a byte": XXD.replace("\n};", ",, 0x01};").encode(),
    "holds 2 models": 2 * XXD.encode(),
    "no closing brace": XXD[:900].encode(),
    "'0x100', which is not a byte": XXD.replace("\n};", ", 0x100};").encode(),
    "'0x01 0x02', which is not a byte": XXD.replace("\n};", ", 0x01 0x02};").encode(),
    "gzip file that is cut short": gzip.compress(MODEL)[:-20],
    "refers to tensor 99": edited("subgraphs.0.operators.0.inputs", [0, 99, 2]),
    "refers to tensor -2": edited("subgraphs.0.operators.0.inputs", [0, -2, 2]),
    "refers to tensor -1": edited("subgraphs.0.outputs", [-1]),
    "refers to buffer 99": edited(TENSOR + "1.buffer", 99),
    "refers to operator code 7": edited("subgraphs.0.operators.0.opcodeIndex", 7),
    "refers to subgraph 3": edited("signatureDefs.0.subgraphIndex", 3),
    "no subgraph": edited("subgraphs", []),
    "reads filtered, which nothing before it writes": edited("subgraphs.0.operators.0.inputs", [6, 1, 2]),
    r"is int8\[3, 3, 3, 4\], and its buffer has 81 bytes": edited(TENSOR + "1.shape", [3, 3, 3, 4]),
    r"has the shape \[1, -5\]": edited(TENSOR + "0.shape", [1, -5]),
    "elements of x: .* above qjax's limit": edited(TENSOR + "0.shape", [2**31 - 1] * 4),
    "elements of mixed": edited(TENSOR + "3.shape", [0, 2**30, 2**30]),
    "elements of y": with_open_result(),
    "axes of x: 17": edited(TENSOR + "0.shape", [1] * 17),
    "has the type 99": edited(TENSOR + "0.type", 99),
    "3 scales and 2 zero points": edited(TENSOR + "1.quantization.zeroPoint", [0, 0]),
    "schema has version 9": edited("version", 9),
    "lies outside the file": edited("buffers.1.offset", 2**63),
    "count of operators: 50,001": with_long_vector(limits.OPERATORS + 1),
    "cut short or damaged": with_long_vector(2**32 - 1),
    "more than a file of its size can hold": shared_name(2000, 50_000),
    "compressed tensors": tflite.write(classifier().replace(metadata={"COMPRESSION_METADATA": b"1"})),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, message):
    (tmp_path / "model.tflite").write_bytes(BAD[message])
    with pytest.raises(QjaxError, match=f"(?s)cannot load .*model.tflite: .*{message}"):
        export.load(tmp_path / "model.tflite")


def test_a_file_cut_anywhere_is_an_error():
    # The last bytes are padding and a string's terminator, which nothing reads.
    for size in range(0, len(MODEL) - 4, 5):
        with pytest.raises(QjaxError):
            tflite.read(MODEL[:size])


def test_changed_bytes_give_a_graph_or_a_clear_error(rng):
    refused = 0
    for _ in range(300):
        data = np.frombuffer(MODEL, np.uint8).copy()
        data[rng.integers(8, len(data), 2)] = rng.choice([0, 1, 4, 127, 128, 255], 2)
        try:
            tflite.write(tflite.read(data.tobytes()))
        except QjaxError:
            refused += 1
    assert 0 < refused < 300


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing.tflite", "No such file"),
        (".", "Is a directory"),
        ("a\0b", "null byte"),
        (3, "path is needed"),
    ],
)
def test_a_bad_path(tmp_path, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(QjaxError, match=message):
        export.load(path)


def test_a_huge_file_is_refused_before_it_is_read(tmp_path):
    with (tmp_path / "huge.tflite").open("wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    with pytest.raises(QjaxError, match="size in bytes: 1,073,741,825 is above"):
        export.load(tmp_path / "huge.tflite")


def test_a_gzip_bomb_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "UNZIPPED_BYTES", 2**21)
    with pytest.raises(QjaxError, match="when unzipped: 2,097,153 is above"):
        model_bytes(gzip.compress(bytes(2**20)) * 10_000)


def test_weights_may_follow_the_flatbuffer():
    model, start = unpacked(), 4096
    buffer = model.buffers[model.subgraphs[0].tensors[1].buffer]
    stored, buffer.data, buffer.offset, buffer.size = bytes(buffer.data), None, start, len(buffer.data)
    graph = tflite.read(packed(model).ljust(start, b"\0") + stored)
    np.testing.assert_array_equal(graph.tensors[1].data, classifier().tensors[1].data)
