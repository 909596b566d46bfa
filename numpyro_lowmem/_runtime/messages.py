"""How the package speaks to its user."""

import contextlib
import difflib
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

from tqdm import tqdm

from .._pickles import stable

_PACKAGE = str(Path(__file__).parents[1])


@stable
class LowMemWarning(UserWarning):
    """The category of every warning from this package."""


def warn(message: str) -> None:
    """Warn at the user's line, however deep in the package the cause lies."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or frame.f_globals.get("__name__") in ("contextlib", "weakref")
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(plain(message), LowMemWarning, stacklevel=level)


def warn_and_go_on(message: str) -> None:
    """Warn where stock is silent. If warnings are errors, print it: stock would not have raised."""
    try:
        warn(message)
    except LowMemWarning:
        say(message)


def say(message: str) -> None:
    """Print one line on stderr without tearing a progress bar."""
    with contextlib.suppress(OSError):  # a job's log is often on the disk that has just failed
        tqdm.write(f"numpyro-lowmem: {plain(message)}", file=sys.stderr)


def plain(text: object) -> str:
    """Text that cannot drive a terminal: whatever does not print is written as its escape."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice closest to `name`, or else lists the first few."""
    known = list(choices)
    close = difflib.get_close_matches(name, known, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"The choices are {listing(known)}." if known else "There is none to choose from."


def listing(names: Iterable[str], most: int = 8) -> str:
    """Quote the first few names, and count the rest."""
    known = list(names)
    rest = f" and {len(known) - most} more" if len(known) > most else ""
    return ", ".join(map(repr, known[:most])) + rest


def joined(parts: Iterable[str]) -> str:
    """Phrases as a list in a sentence, each once."""
    return "; ".join(dict.fromkeys(parts))
