"""Temporary stores, for draws that exceed the budget when no path was given."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

import psutil

from .._runtime.sizes import format_bytes
from .errors import NoRoomError
from .location import Location

_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}


class TemporaryStore:
    """A directory on a real disk that is deleted with its last reference, unless it is kept."""

    def __init__(self, nbytes: int, store_dir: str | None) -> None:
        parent = choose_directory(nbytes, store_dir)
        parent.mkdir(parents=True, exist_ok=True)
        path = tempfile.mkdtemp(prefix="numpyro-lowmem-", suffix=".zarr", dir=parent)
        self.location = Location(path)
        self._cleanup = weakref.finalize(self, _remove, path, os.getpid())

    @property
    def kept(self) -> bool:
        return not self._cleanup.alive

    def keep(self) -> None:
        self._cleanup.detach()


def is_in_memory(directory: Path) -> bool:
    """Whether files in `directory` take memory, as on a tmpfs."""
    mounts = [m for m in psutil.disk_partitions(all=True) if directory.is_relative_to(m.mountpoint)]
    # Of several mounts on one point, the last hides the others.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in _IN_MEMORY


def choose_directory(nbytes: int, store_dir: str | None) -> Path:
    """Where a temporary store of this size would go."""
    cache = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "numpyro-lowmem")
    faults, most = [], 0.0
    for candidate in [store_dir] if store_dir else [tempfile.gettempdir(), "/var/tmp", cache, "."]:
        location = Location(candidate)
        try:
            free = location.free_bytes()
        except OSError:
            faults.append(f"{location} cannot be written")
            continue
        if not store_dir and is_in_memory(location.directory):
            faults.append(f"{location} is held in memory")
        elif free < nbytes:
            faults.append(f"{location} has {format_bytes(free)} free")
            most = max(most, free)
        else:
            return location.directory
    raise NoRoomError.having(
        most,
        f"The draws do not fit in memory, and need {format_bytes(nbytes)} of disk, but "
        f"{'; '.join(faults)}. Pass store= with a path on a larger disk, or keep less with "
        "collect_fields.",
    )


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child does not own it
        shutil.rmtree(path, ignore_errors=True)
