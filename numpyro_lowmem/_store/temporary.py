"""Temporary stores, for draws that exceed the budget when no path was given."""

import contextlib
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import psutil

from .._runtime.budget import Budget
from .._runtime.memory import available_memory
from .._runtime.messages import say
from .._runtime.sizes import format_bytes
from .erasing import OwnFiles, is_store_file
from .errors import NoRoomError
from .location import Location
from .manifest import Manifest

_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}
# The copy of the draws, its bytes, and perhaps the whole pickle.
_COPIES_IN_PICKLING = 3

_for_workers: ContextVar[bool] = ContextVar("numpyro_lowmem_for_workers", default=False)


class TemporaryStore:
    """A directory on a real disk that is deleted with its last reference, unless it is kept."""

    def __init__(
        self, nbytes: int, store_dir: str | None, table: str, manifest: Manifest, is_scratch: bool
    ) -> None:
        """It is for one table. With `is_scratch`, its draws can easily be computed again."""
        parent = choose_directory(nbytes, store_dir)
        parent.mkdir(parents=True, exist_ok=True)
        path = tempfile.mkdtemp(prefix="numpyro-lowmem-", suffix=".zarr", dir=parent)
        try:
            self.location = Location(path)
        except ValueError:
            os.rmdir(path)
            raise
        own = OwnFiles.of(table, manifest)
        self._cleanup = weakref.finalize(
            self, _remove, self.location, own, is_scratch, os.getpid(), _fatal_error_id()
        )

    @property
    def kept(self) -> bool:
        return not self._cleanup.alive

    def keep(self) -> None:
        self._cleanup.detach()

    def lends_copy(self, nbytes: int) -> bool:
        """Whether a pickle gets a copy of these many bytes of draws, or else the store's path.

        A path is of use only while the store lasts, so one that a pickle names is kept.
        """
        if self.kept:
            return False
        if is_pickling_for_workers():  # they are done before the draws are dropped
            return _COPIES_IN_PICKLING * nbytes <= Budget.of().nbytes
        if _COPIES_IN_PICKLING * nbytes <= available_memory():
            return True
        self.keep()
        say(
            f"{format_bytes(nbytes)} of draws are too large to copy into a pickle, so it holds the "
            f"path {self.location}, which will not be deleted. Pass store= to choose the place."
        )
        return False


@contextlib.contextmanager
def pickling_for_workers() -> Iterator[None]:
    """Inside the block, pickles are for one call's workers and not for keeping."""
    token = _for_workers.set(True)
    try:
        yield
    finally:
        _for_workers.reset(token)


def is_pickling_for_workers() -> bool:
    return _for_workers.get()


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
        f"The draws need a temporary store of {format_bytes(nbytes)}, but "
        f"{'; '.join(faults)}. Pass store= with a path on a larger disk, or keep less with "
        "collect_fields.",
    )


def _fatal_error_id() -> int | None:
    """What tells the exception that has ended the script, if one has, from an earlier one."""
    error = getattr(sys, "last_value", None)
    is_interactive = hasattr(sys, "ps1")  # there, an exception ends nothing
    return None if error is None or is_interactive else id(error)


def _remove(
    location: Location, own: OwnFiles, is_scratch: bool, owner: int, earlier_error: int | None
) -> None:
    """It may run as the interpreter exits, so it leaves TensorStore alone."""
    if os.getpid() != owner:  # a forked child does not own it
        return
    files = location.files_in("")
    has_draws = any(map(own.is_shard, files))
    if has_draws and not is_scratch and _fatal_error_id() not in (None, earlier_error):
        say(f"the script has failed, so its draws stay at {location}. Read them with open_run.")
    elif not all(key in own or is_store_file(key) for key in files):
        say(f"the temporary store {location} stays, as other files have been put into it.")
    else:
        with contextlib.suppress(OSError):
            location.delete(files)
            location.directory.rmdir()
