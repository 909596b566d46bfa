"""Building HTML in which whatever is given as text stays text."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

from .messages import plain

Content = Element | str | None
"""An element, text, or nothing."""


def tag(name: str, /, *contents: Content, **attributes: str) -> Element:
    """An element. Write `class_` for the attribute `class`, and `aria_label` for `aria-label`."""
    named = {key.rstrip("_").replace("_", "-"): plain(text) for key, text in attributes.items()}
    element = Element(name, named)
    for content in contents:
        if isinstance(content, Element):
            element.append(content)
        elif content is not None and len(element):
            element[-1].tail = (element[-1].tail or "") + plain(content)
        elif content is not None:
            element.text = (element.text or "") + plain(content)
    return element


def table(headings: Sequence[str], rows: Iterable[Sequence[Content]], texts: int = 1) -> Element:
    """A table whose first `texts` columns are set to the left, and the others as numbers."""

    def line(kind: str, cells: Sequence[Content]) -> Element:
        sides = ("left" if number < texts else "right" for number in range(len(cells)))
        pairs = zip(cells, sides, strict=True)
        return tag("tr", *(tag(kind, cell, style=f"text-align:{side}") for cell, side in pairs))

    head = tag("thead", line("th", headings)) if headings else None
    return tag("table", head, tag("tbody", *(line("td", row) for row in rows)))


def to_html(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")


def for_notebook(*contents: Content) -> str:
    """The classes keep MathJax from taking a name with dollar signs for a formula."""
    return to_html(tag("div", *contents, class_="tex2jax_ignore mathjax_ignore"))
