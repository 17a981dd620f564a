"""From a file as a user brings it to the bytes of a `.tflite` model. The contents decide, not the suffix."""

import binascii
import gzip
import io
import os
import re
import stat
import zlib
from pathlib import Path
from typing import Any

from qjax.errors import QjaxError

from .tflite import limits
from .tflite.types import IDENTIFIER

LARGEST_EXPANSION = 1 << 28
"""The bytes that a gzipped file may expand to."""

_TRACE_IT = "qjax reads .tflite files, and traces JAX and Flax models"
_FOREIGN = [
    (rb"version https://git-lfs", "a Git LFS pointer, and not the model itself: run `git lfs pull`"),
    (
        rb"(?is)(\xef\xbb\xbf)?\s*(<\?xml|<!--.*?-->\s*<)?.{0,200}?(<!doctype html|<html)",
        "an HTML page: download the raw file, and not the page that shows it",
    ),
    (rb"\x89HDF\r\n", f"a Keras HDF5 model: convert it to .tflite first ({_TRACE_IT})"),
    (
        rb"(?s)PK\x03\x04.{26}(metadata\.json|config\.json|model\.weights\.h5)",
        f"a Keras model: convert it to .tflite first ({_TRACE_IT})",
    ),
    (rb"(?s)PK\x03\x04.{26}[^/]{1,200}/data\.pkl", f"a PyTorch checkpoint: convert it first ({_TRACE_IT})"),
    (rb"PK\x03\x04", "a zip archive: unpack it, and give the .tflite file inside"),
    (rb"(?s).{257}ustar", "a tar archive: unpack it, and give the .tflite file inside"),
    (rb"\x08\x01\x12", f"a TensorFlow SavedModel: convert it to .tflite first ({_TRACE_IT})"),
    (rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", f"an ONNX model: convert it first ({_TRACE_IT})"),
    (rb"(?s).{4}TOSA", f"a TOSA flatbuffer ({_TRACE_IT})"),
    (rb"(?s).{4}ET[0-9]{2}", f"an ExecuTorch program ({_TRACE_IT})"),
    (rb"\x93NUMPY", "a NumPy array: that is data, and a model is needed here"),
]

# Comments, directives, and literals, which can hold what looks like a comment. None backtracks.
_C_SKIPPED = re.compile(
    rb"""//[^\r\n]*+|/\*.*?(?:\*/|\Z)|#[^\r\n]*+|"(?:[^"\\\r\n]|\\.)*+"?|'(?:[^'\\\r\n]|\\.)*+'?""", re.DOTALL
)
_C_LIST = re.compile(rb"\{([^{}]*+)(\}?)")
_C_NUMBER = re.compile(rb"(-?)(?:0[xX]([0-9a-fA-F]{1,8})|(0[0-7]{0,4})|([1-9][0-9]{0,3}))[uU]?")


def read_model_bytes(path: str | os.PathLike[str]) -> bytes:
    """The `.tflite` flatbuffer in a file, which may be gzipped or written as a C array."""
    if not isinstance(path, str | os.PathLike):
        raise QjaxError(f"a model's path is needed, and this is of type {type(path).__name__}")
    try:
        with Path(path).open("rb") as file:
            status = os.fstat(file.fileno())
            if not (stat.S_ISREG(status.st_mode) or stat.S_ISFIFO(status.st_mode)):
                raise QjaxError("it is a device, and not a file")
            limits.require(status.st_size, limits.FILE_BYTES, "its size in bytes")
            return model_bytes(_read_at_most(file, limits.FILE_BYTES, "its size in bytes"))
    except (OSError, ValueError) as error:
        raise QjaxError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    except QjaxError as error:
        raise QjaxError(f"cannot load {path}: {error}") from None


def _read_at_most(file: Any, limit: int, what: str) -> bytes:
    collected = io.BytesIO()
    while chunk := file.read(1 << 20):
        limits.require(collected.tell() + len(chunk), limit, what)
        collected.write(chunk)
    return collected.getvalue()


def _is_model(data: bytes) -> bool:
    return data[4:8] == IDENTIFIER


def model_bytes(data: bytes) -> bytes:
    """As `read_model_bytes`, from the file's contents."""
    if data.startswith(b"\x1f\x8b") and not _is_model(data):
        data = _gunzipped(data)
    if _is_model(data):
        return data
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        # PowerShell's `>` writes UTF-16.
        data = data.decode("utf-16", errors="replace").encode()
    if not data.strip():
        raise QjaxError("it is empty")
    for pattern, description in _FOREIGN:
        if re.match(pattern, data[:2048]):
            raise QjaxError(f"it is {description}")
    if b"\0" in data[:2048]:
        raise QjaxError("it is not a TensorFlow Lite model: bytes 4 to 7 are not 'TFL3'")
    return _from_c_source(data)


def _gunzipped(data: bytes) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            return _read_at_most(file, LARGEST_EXPANSION, "its size in bytes when unzipped")
    except (OSError, EOFError, zlib.error) as error:
        raise QjaxError(f"it is a gzip file that is cut short or damaged ({error})") from None


def _c_byte(token: bytes) -> int:
    if match := _C_NUMBER.fullmatch(token):
        sign, hexadecimal, octal, decimal = match.groups()
        value = int(hexadecimal, 16) if hexadecimal else int(octal, 8) if octal else int(decimal)
        if value <= (128 if sign else 255):
            return (-value if sign else value) % 256
    raise QjaxError(f"its C array holds {token[:20].decode(errors='replace')!r}, which is not a byte")


def _c_bytes(elements: bytes) -> bytes:
    elements = elements.strip().removesuffix(b",")
    if re.fullmatch(rb"(?:\s*+0[xX][0-9a-fA-F]{2}\s*+(?:,|\Z))*+", elements):
        # The usual form, converted at once.
        return binascii.unhexlify(elements.lower().replace(b"0x", b"").translate(None, b", \t\r\n\f\v"))
    return bytes(_c_byte(match[1].strip()) for match in re.finditer(rb"([^,]*+),", elements + b","))


def _starts_a_model(elements: bytes) -> bool:
    identifier = elements.split(b",", 8)[4:8]
    try:
        return bytes(_c_byte(token.strip()) for token in identifier) == IDENTIFIER
    except QjaxError:
        return False


def _from_c_source(source: bytes) -> bytes:
    code = _C_SKIPPED.sub(b" ", source)
    # `xxd -i < file` writes the elements alone.
    lists = _C_LIST.finditer(code if b"{" in code else b"{" + code + b"}")
    models = [match for match in lists if _starts_a_model(match[1])]
    if not models:
        raise QjaxError(
            "it is text without a model: neither a .tflite file nor a C array of the bytes of one"
        )
    if len(models) > 1:
        raise QjaxError(f"it holds {len(models)} models as C arrays: keep one of them in a file of its own")
    if not models[0][2]:
        raise QjaxError("it is cut short: its C array has no closing brace")
    return _c_bytes(models[0][1])
