"""HTML in which all text is escaped unless it was built here."""

import html

from qjax.text import printable


class Html(str):
    """Markup, as opposed to text."""


def joined(*children: object) -> Html:
    return Html(
        "".join(child if isinstance(child, Html) else html.escape(printable(child)) for child in children)
    )


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """An element. A trailing underscore in an attribute's name is dropped, as in `class_`."""
    listed = "".join(
        f' {key.rstrip("_")}="{html.escape(printable(value))}"' for key, value in attributes.items()
    )
    return Html(f"<{name}{listed}>" if name == "img" else f"<{name}{listed}>{joined(*children)}</{name}>")
