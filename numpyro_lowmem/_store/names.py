"""Turning any site name into an array name that is safe in Zarr, xarray and any file system."""

import hashlib
import re
import sys
import unicodedata
from collections.abc import Sequence

_LONGEST = 120  # bytes, which leaves room under the usual limit of 255
_UNSAFE = re.compile(
    r"""[\x00-\x1f\x7f\ud800-\udfff/\\%~:*?"<>|]   # not in a file name, or ours
    | ^[.\ ] | [.\ ]\Z | ^_(?=_)                   # hidden, dropped by Windows, or Zarr's
    | \.(?=__lock\Z)                               # TensorStore's
    | ^.(?=.*_dim_\d+\Z)                           # xarray would take it for a coordinate""",
    re.VERBOSE,
)
_RESERVED = {"chain", "draw", "zarr.json"}
_DEVICE = re.compile(
    r"(aux|con|nul|prn|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|\Z)", re.IGNORECASE
)


def is_reserved_here(name: str) -> bool:
    """Windows takes a few names for devices, with any extension. Other systems do not."""
    return sys.platform == "win32" and _DEVICE.match(name) is not None


def array_names(names: Sequence[str], as_folders: bool = False) -> list[str]:
    """One array name for each of a group's `names`, distinct even where case is ignored.

    With `as_folders`, they are to name folders on this machine.
    """
    result = [""] * len(names)
    taken: dict[str, int] = {}
    # Of "sigma" and "Sigma", the lower-case one keeps its name.
    for i in sorted(range(len(names)), key=lambda i: names[i], reverse=True):
        escaped = _escape(names[i], as_folders)
        folded = unicodedata.normalize("NFC", escaped).casefold()
        twins = taken[folded] = taken.get(folded, -1) + 1
        result[i] = f"{escaped}~{twins}" if twins else escaped
    return result


def _escape(name: str, as_folder: bool) -> str:
    escaped = _UNSAFE.sub(lambda match: _percent(match[0]), name) or "%"
    if escaped.casefold() in _RESERVED or (as_folder and is_reserved_here(escaped)):
        escaped = _percent(escaped[0]) + escaped[1:]
    raw = escaped.encode()
    if len(raw) > _LONGEST:
        head = raw[: _LONGEST - 20].decode(errors="ignore")
        return f"{head}~h{hashlib.sha256(raw).hexdigest()[:16]}"
    return escaped


def _percent(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode(errors="surrogatepass"))
