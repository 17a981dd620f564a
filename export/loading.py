"""Opening a model as a user brings it. The contents decide how it is read, not the suffix."""

import contextlib
import functools
import gzip
import importlib.util
import io
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from qjax.errors import QjaxError
from qjax.graph import Graph, signatures
from qjax.graph.passes.resize import resized
from qjax.graph.passes.shapes import unsized_axes
from qjax.targets.ethos_u.compiled import compiled_for

from . import tflite
from .input_shapes import InputShapes, resolve
from .tflite import limits
from .tflite.types import IDENTIFIER

_NO_MODEL = (
    "it is neither a .tflite model (bytes 4 to 7 are not 'TFL3') nor UTF-8 text with a C array of one, "
    "nor a Keras or ONNX model\n"
    "  fix: download the raw file and not its web page, unpack an archive, save a C array as UTF-8, "
    "or export a PyTorch model to ONNX"
)
_HDF5 = b"\x89HDF\r\n\x1a\n"
_ONNX = re.compile(rb"\x08[\x03-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]")
"""A protocol buffer whose first field is a version of ONNX's format, and whose next is another of a model's."""
_COMMENT_OR_STRING = re.compile(r'(//|#)[^\r\n]*+|/\*.*?(\*/|\Z)|"([^"\\\r\n]|\\.)*+"?', re.DOTALL)


def load(
    path: str | os.PathLike[str],
    input_shapes: InputShapes | str = None,
    arithmetic: str = "tflm",
    *,
    signature: str | None = None,
) -> Graph:
    """The graph in a `.tflite`, ONNX or Keras file. The last two give a float graph.

    ```python
    graph = export.load("model.tflite")
    yq = graph(graph.inputs[0].quantize(x))
    smaller = export.load("model.tflite", input_shapes=(1, 96, 96, 3))
    ```

    Args:
        path: A `.onnx`, `.keras` or `.h5` file; or a `.tflite` flatbuffer or a C array of one, which may be
            gzipped. The contents decide, not the suffix.
        input_shapes: Another resolution or length, with the batch axis: one shape, a shape for each input, or
            a mapping from some inputs' names or positions to shapes. A string here is taken as `arithmetic`.
        arithmetic: Whose integers the graph computes: "tflm" for TensorFlow Lite Micro's, or "litert" for
            those of LiteRT's reference kernels.
        signature: The key of the one model to take from a `.tflite` file that holds several.
    """
    shapes = None if isinstance(input_shapes, str) else input_shapes
    arithmetic = input_shapes if isinstance(input_shapes, str) else arithmetic
    if arithmetic not in ("tflm", "litert"):
        raise QjaxError(f"arithmetic is {arithmetic!r}, and must be 'tflm' or 'litert'")
    with _opening(path) as file:
        read = _reader_of(file)
        if read is None:
            return _from_tflite(model_bytes(file.read_bytes()), shapes, arithmetic, signature)
        if signature is not None:
            raise QjaxError("only a .tflite file has signatures: leave out `signature`")
        graph = read(file, shapes)
        return graph if graph.arithmetic == arithmetic else graph.replace(arithmetic=arithmetic)


@contextlib.contextmanager
def _opening(path: str | os.PathLike[str]) -> Iterator[Path]:
    """The path of a file that is not too large. Errors about the file name it."""
    if not isinstance(path, str | os.PathLike):
        raise QjaxError(f"a model's path is needed, and this is of type {type(path).__name__}")
    try:
        try:
            size = Path(path).stat().st_size
        except ValueError as error:  # A path with a null character.
            raise OSError(0, str(error)) from None
        limits.require(size, limits.FILE_BYTES, "its size in bytes")
        if Path(path).is_char_device() or Path(path).is_block_device():
            raise QjaxError("it is a device, and not a file")
        yield Path(path)
    except OSError as error:
        raise QjaxError(f"cannot read {path}: {error.strerror or error}") from None
    except QjaxError as error:
        raise QjaxError(f"cannot load {path}: {error}") from None


def _reader_of(file: Path) -> Callable[[Path, InputShapes], Graph] | None:
    """What reads a Keras or an ONNX file. Their libraries are extras, and slow to import."""
    if not file.is_file():
        return None  # A pipe can be read only once.
    with file.open("rb") as stream:
        head = stream.read(64)
    if head[4:8] == IDENTIFIER:
        return None
    if head.startswith(_HDF5) or (head.startswith(b"PK") and _is_keras_archive(file, head)):
        from .keras import reader as keras_reader

        return keras_reader.read
    if _ONNX.match(head):
        if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
            raise QjaxError(
                "reading an ONNX file needs the extra `onnx`: run `python -m pip install onnx onnxruntime`"
            )
        from .onnx import reader as onnx_reader

        return onnx_reader.read
    return None


def _is_keras_archive(file: Path, head: bytes) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return "config.json" in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return b"metadata.json" in head  # Keras writes that first, so it shows in a file that is cut short.


def _from_tflite(data: bytes, input_shapes: InputShapes, arithmetic: str, signature: str | None) -> Graph:
    graph = tflite.read(data, arithmetic)
    if signature is not None:
        graph = signatures.alone(graph, signature)
    if input_shapes is None:
        return graph
    declared = [
        [None if axis in unsized_axes(t) else n for axis, n in enumerate(t.shape)] for t in graph.inputs
    ]
    aliases = {name: position for each in graph.signatures for name, position in each.inputs.items()}
    shapes = resolve(input_shapes, [tensor.name for tensor in graph.inputs], declared, aliases)
    if shapes == [tuple(shape) for shape in declared]:
        return graph
    if compiled_for(graph):
        raise QjaxError("Vela has compiled it for the shapes that it has: load the model from before that")
    return resized(graph, shapes)


def read_model_bytes(path: str | os.PathLike[str]) -> bytes:
    """The `.tflite` flatbuffer in a file.

    ```python
    Path("model.tflite").write_bytes(read_model_bytes("model_data.cc"))
    ```

    Args:
        path: A flatbuffer or a C array of one, either of which may be gzipped.
    """
    with _opening(path) as file:
        return model_bytes(file.read_bytes())


def model_bytes(data: bytes) -> bytes:
    """As `read_model_bytes`, from the file's contents."""
    if data[4:8] != IDENTIFIER and data.startswith(b"\x1f\x8b"):
        data = _gunzipped(data)
    if data[4:8] == IDENTIFIER:
        return data
    if not data:
        raise QjaxError("it is empty")
    if data.startswith(b"version https://git-lfs"):
        raise QjaxError("it is a Git LFS pointer, and not the model itself: run `git lfs pull`")
    if b"\0" in data:
        raise QjaxError(_NO_MODEL)
    return _from_c_array(data.decode("utf-8-sig", errors="replace"))


def _gunzipped(data: bytes) -> bytes:
    try:
        unzipped = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limits.UNZIPPED_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise QjaxError(f"it is a gzip file that is cut short or damaged ({error})") from None
    limits.require(len(unzipped), limits.UNZIPPED_BYTES, "its size in bytes when unzipped")
    return unzipped


def _from_c_array(source: str) -> bytes:
    code = _COMMENT_OR_STRING.sub(" ", source)
    if "{" not in code:
        code = "{" + code + "}"  # `xxd -i < file` writes the elements alone.
    arrays = re.findall(r"\{([^{}]*+)(\}?)", code)
    models = [(elements, closed) for elements, closed in arrays if _is_model(elements)]
    if not models:
        raise QjaxError(_NO_MODEL)
    if len(models) > 1:
        raise QjaxError(f"it holds {len(models)} models as C arrays: keep one of them in a file of its own")
    elements, closed = models[0]
    if not closed:
        raise QjaxError("it is cut short: its C array has no closing brace")
    elements = elements.rstrip().removesuffix(",") + ","
    return bytes(_byte(match[1]) for match in re.finditer(r"([^,]*+),", elements))


def _is_model(elements: str) -> bool:
    try:
        return bytes(map(_byte, elements.split(",", 8)[4:8])) == IDENTIFIER
    except QjaxError:
        return False


@functools.lru_cache(maxsize=2048)  # Millions of elements, and few different ones.
def _byte(literal: str) -> int:
    with contextlib.suppress(ValueError):
        if -128 <= (value := int(literal.rstrip().rstrip("uU"), 0)) <= 255:
            return value % 256
    raise QjaxError(f"its C array holds {literal.strip()[:20]!r}, which is not a byte in hex or decimal")
