"""The label files and vocabularies of a model with metadata: a zip archive after the flatbuffer."""

import io
import zipfile
import zlib
from collections.abc import Mapping

from qjax.errors import QjaxError

from . import limits

_LARGEST = 2**26
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


def read_attachments(data: bytes) -> dict[str, bytes]:
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return {}
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = archive.infolist()
            limits.require(sum(entry.file_size for entry in entries), _LARGEST, "the bytes of attached files")
            if {entry.compress_type for entry in entries} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
                raise ValueError("unusual compression")
            return {entry.filename: archive.open(entry).read(entry.file_size) for entry in entries}
    except _DAMAGE as error:
        raise QjaxError(f"the files attached to the model are damaged ({error})") from None


def with_attachments(data: bytes, attachments: Mapping[str, bytes]) -> bytes:
    if not attachments:
        return data
    file = io.BytesIO(data)
    with zipfile.ZipFile(file, "a") as archive:
        for name, contents in attachments.items():
            archive.writestr(zipfile.ZipInfo(name), contents)
    return file.getvalue()
