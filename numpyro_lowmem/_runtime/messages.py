"""Warnings, log lines, progress bars, and the text and HTML that they are built from."""

import contextlib
import difflib
import importlib
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, TypeAlias
from xml.etree.ElementTree import Element, tostring

from tqdm import tqdm

from .._pickles import stable

Content: TypeAlias = Element | str | None
"""A child of an HTML element: an element, text, or nothing."""

_PACKAGE = str(Path(__file__).parents[1])


@stable
class LowMemWarning(UserWarning):
    """The category of every warning from this package."""


def warn(message: str) -> None:
    """Issue a `LowMemWarning`, attributed to the first caller outside this package."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or frame.f_globals.get("__name__") in ("contextlib", "weakref")
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(escape_unprintable(message), LowMemWarning, stacklevel=level)


def warn_or_log(message: str) -> None:
    """Warn without raising. If warnings are errors, print it, since stock would not have raised."""
    try:
        warn(message)
    except LowMemWarning:
        log_message(message)


def log_message(message: str) -> None:
    """Print one line on stderr without tearing a progress bar."""
    with contextlib.suppress(OSError):  # a job's log is often on the disk that has just failed
        tqdm.write(f"numpyro-lowmem: {escape_unprintable(message)}", file=sys.stderr)


def escape_unprintable(text: object) -> str:
    """Escape unprintable characters, so that the text cannot send commands to a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def suggest(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice closest to `name`, or else lists the first few."""
    known = list(choices)
    close = difflib.get_close_matches(name, known, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"The choices are {format_names(known)}." if known else "There is none to choose from."


def format_names(names: Iterable[str], most: int = 8, quote: Callable[[str], str] = repr) -> str:
    """Quote the first few names, and count the rest."""
    known = list(names)
    rest = f" and {len(known) - most} more" if len(known) > most else ""
    return ", ".join(map(quote, known[:most])) + rest


def join_phrases(parts: Iterable[str]) -> str:
    """Join distinct phrases with semicolons."""
    return "; ".join(dict.fromkeys(parts))


def bars_allowed() -> bool:
    """Return whether progress bars are shown. Like NumPyro, we hide them in CI and xdist."""
    return "CI" not in os.environ and "PYTEST_XDIST_WORKER" not in os.environ


def progress_bar(total: int, description: str, *, enabled: bool = True, **settings: Any) -> Any:
    """Return a tqdm bar: a widget in a notebook that has them, and text elsewhere."""
    from .._patches import ignoring_warnings  # it imports JAX, which the command puts off

    with ignoring_warnings():  # a notebook without widgets warns that "IProgress" is not found
        from tqdm.auto import tqdm

    return tqdm(total=total, desc=description, disable=not enabled, dynamic_ncols=True, **settings)


def require_extra(module: str, extra: str = "arviz") -> Any:
    """Import an optional dependency, or raise with the command that installs its extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # For this very Python, pip finds the package installed and fetches only the extra.
        command = f'{shlex.quote(sys.executable)} -m pip install "numpyro-lowmem[{extra}]"'
        raise ImportError(
            f"This needs {module}, which comes with the {extra} extra. Install it with: {command}"
        ) from error


def tag(name: str, /, *contents: Content, **attributes: str) -> Element:
    """Build an HTML element. Write `class_` for `class`, and `aria_label` for `aria-label`."""
    named = {
        key.rstrip("_").replace("_", "-"): escape_unprintable(text)
        for key, text in attributes.items()
    }
    element = Element(name, named)
    for content in contents:
        if isinstance(content, Element):
            element.append(content)
        elif content is not None and len(element):
            element[-1].tail = (element[-1].tail or "") + escape_unprintable(content)
        elif content is not None:
            element.text = (element.text or "") + escape_unprintable(content)
    return element


def table(headings: Sequence[str], rows: Iterable[Sequence[Content]], texts: int = 1) -> Element:
    """Build an HTML table. The first `texts` columns align left, and the others right."""

    def line(kind: str, cells: Sequence[Content]) -> Element:
        sides = ("left" if number < texts else "right" for number in range(len(cells)))
        pairs = zip(cells, sides, strict=True)
        return tag("tr", *(tag(kind, cell, style=f"text-align:{side}") for cell, side in pairs))

    head = tag("thead", line("th", headings)) if headings else None
    return tag("table", head, tag("tbody", *(line("td", row) for row in rows)))


def to_html(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")


def for_notebook(*contents: Content) -> str:
    """Return HTML for a notebook, in which MathJax leaves names with dollar signs alone."""
    return to_html(tag("div", *contents, class_="tex2jax_ignore mathjax_ignore"))
