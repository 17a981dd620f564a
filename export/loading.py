"""Opening a `.tflite` model as a user brings it. The contents decide how it is read, not the suffix."""

import contextlib
import functools
import gzip
import io
import os
import re
import zlib
from pathlib import Path

from qjax.errors import QjaxError
from qjax.graph import Graph, signatures
from qjax.graph.passes.resize import resized
from qjax.graph.passes.shapes import unsized_axes

from . import tflite
from .input_shapes import InputShapes, resolve
from .tflite import limits
from .tflite.types import IDENTIFIER

_NO_MODEL = (
    "it is neither a .tflite model (bytes 4 to 7 are not 'TFL3') nor UTF-8 text with a C array of one\n"
    "  fix: download the raw file and not its web page, unpack an archive, save a C array as UTF-8, "
    "or convert a Keras, ONNX or PyTorch model to .tflite"
)
_COMMENT_OR_STRING = re.compile(r'(//|#)[^\r\n]*+|/\*.*?(\*/|\Z)|"([^"\\\r\n]|\\.)*+"?', re.DOTALL)


def load(
    path: str | os.PathLike[str],
    input_shapes: InputShapes | str = None,
    arithmetic: str = "tflm",
    *,
    signature: str | None = None,
) -> Graph:
    """The graph in a `.tflite` file.

    ```python
    graph = export.load("model.tflite")
    yq = graph(graph.inputs[0].quantize(x))
    smaller = export.load("model.tflite", input_shapes=(1, 96, 96, 3))
    ```

    Args:
        path: A flatbuffer or a C array of one, with any suffix. It may be gzipped.
        input_shapes: Another resolution or length, with the batch axis: one shape, a shape for each input, or
            a mapping from some inputs' names or positions to shapes. A string here is taken as `arithmetic`.
        arithmetic: Whose integers the graph computes: "tflm" for TensorFlow Lite Micro's, or "litert" for
            those of LiteRT's reference kernels.
        signature: The key of the one model to take from a `.tflite` file that holds several.
    """
    if isinstance(input_shapes, str):
        input_shapes, arithmetic = None, input_shapes
    if arithmetic not in ("tflm", "litert"):
        raise QjaxError(f"arithmetic is {arithmetic!r}, and must be 'tflm' or 'litert'")
    data = read_model_bytes(path)
    try:
        return _from_tflite(data, input_shapes, arithmetic, signature)
    except QjaxError as error:
        raise QjaxError(f"cannot load {path}: {error}") from None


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
    return resized(graph, shapes)


def read_model_bytes(path: str | os.PathLike[str]) -> bytes:
    """The `.tflite` flatbuffer in a file.

    ```python
    Path("model.tflite").write_bytes(read_model_bytes("model_data.cc"))
    ```

    Args:
        path: A flatbuffer or a C array of one, either of which may be gzipped.
    """
    if not isinstance(path, str | os.PathLike):
        raise QjaxError(f"a model's path is needed, and this is of type {type(path).__name__}")
    try:
        limits.require(Path(path).stat().st_size, limits.FILE_BYTES, "its size in bytes")
        if Path(path).is_char_device() or Path(path).is_block_device():
            raise QjaxError("it is a device, and not a file")
        return model_bytes(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise QjaxError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    except QjaxError as error:
        raise QjaxError(f"cannot load {path}: {error}") from None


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
