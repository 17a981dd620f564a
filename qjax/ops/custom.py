"""The options of custom operators, which a file stores as a FlexBuffer map."""

import struct
from collections.abc import Mapping

from flatbuffers import flexbuffers

from ..errors import QjaxError


def custom_option(attrs: Mapping[str, object], name: str, default: float | None = None) -> float:
    """A number or a flag. Only that entry is decoded, so damaged bytes cannot expand."""
    stored = attrs.get("custom_options")
    try:
        entry = flexbuffers.GetRoot(stored).AsMap[name] if stored else None
        if entry is not None and (entry.IsNumeric or entry.IsBool):
            return entry.Value
    except KeyError:
        pass
    except (IndexError, OverflowError, TypeError, ValueError, struct.error):
        raise QjaxError("its options are damaged") from None
    if default is None:
        raise QjaxError(f"its options lack the number {name}")
    return default
