"""HTML in which all text is escaped unless it was built here."""

import html

from qjax.text import printable


class Html(str):
    """Markup, as opposed to text."""


def _escaped(text: object) -> str:
    return html.escape(printable(text))


def joined(*children: object) -> Html:
    return Html("".join(child if isinstance(child, Html) else _escaped(child) for child in children))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """An element. A trailing underscore in an attribute's name is dropped, as in `class_`."""
    listed = "".join(f' {key.rstrip("_")}="{_escaped(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{listed}>" if name == "img" else f"<{name}{listed}>{joined(*children)}</{name}>")
