"""A place for a store, and the small files in it, through TensorStore."""

import contextlib
import functools
import os
import re
import shutil
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorstore as ts

from .errors import StoreError

StorePath = str | os.PathLike[str]

_FULL = ("No space left", "Disk quota", "File too large", "RESOURCE_EXHAUSTED")
_DAMAGED = ("NOT_FOUND", "DATA_LOSS", "OUT_OF_RANGE", "FAILED_PRECONDITION", "INVALID_ARGUMENT")


@functools.cache
def _context() -> ts.Context:
    # Every concurrent copy holds a shard. The chunk cache stays off, as it is by default.
    return ts.Context({"data_copy_concurrency": {"limit": 2}, "file_io_concurrency": {"limit": 4}})


class Location:
    """A directory that holds a store, or a part of one. It is pickled as its path."""

    def __init__(self, store: StorePath) -> None:
        self.path = _local_path(store)

    def __str__(self) -> str:
        return str(self.path)

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path}

    def child(self, name: str) -> "Location":
        return Location(self.path / name)

    @functools.cached_property
    def _kv(self) -> ts.KvStore:
        with self.explaining("open"):
            spec = {"driver": "file", "path": f"{self.path}/"}
            return ts.KvStore.open(spec, context=_context()).result()

    @contextlib.contextmanager
    def explaining(self, action: str) -> Iterator[None]:
        """Turn TensorStore's errors, which are all `ValueError`s, into ones with a remedy."""
        try:
            yield
        except ValueError as error:
            text = str(error)
            cause = re.sub(r"\s*\[(source locations|tensorstore_spec|os_error_code).*", "", text)
            if any(sign in text for sign in _FULL):
                remedy = (
                    "The disk is full. What was committed is safe: free some space, then run "
                    'again with if_exists="resume".'
                )
            elif text.startswith(_DAMAGED) and "OS error" not in text:
                remedy = damaged(self)
            else:
                remedy = "Check the path, its permissions and the disk."
            raise StoreError(f"Cannot {action} in {self}: {cause}. {remedy}") from error

    def read(self, key: str, length: int | None = None) -> bytes | None:
        """A file, or its first `length` bytes; `None` if it does not exist."""
        with self.explaining(f"read {key}"):
            found = self._kv.read(key, byte_range=None if length is None else slice(0, length))
            result = found.result()
        return result.value if result.state == "value" else None

    def read_versioned(self, key: str, known: bytes | None = None) -> tuple[bytes | None, bytes]:
        """A file and its generation. The file is `None` if it is missing or still `known`."""
        with self.explaining(f"read {key}"):
            result = self._kv.read(key, if_not_equal=known).result()
        return (result.value if result.state == "value" else None), result.stamp.generation

    def write(self, key: str, value: bytes | None, if_equal: bytes | None = None) -> bytes:
        """Replace a file atomically and durably, or delete it, and return its new generation.

        With `if_equal`, a file of another generation is left alone and the result is empty.
        """
        with self.explaining(f"write {key}"):
            return self._kv.write(key, value, if_equal=if_equal).result().generation

    def write_all(self, files: dict[str, bytes]) -> None:
        """Write several files at once."""
        with self.explaining("write metadata"):
            wait_for([self._kv.write(key, value) for key, value in files.items()])

    def delete(self, prefix: str) -> None:
        """Delete every file whose name starts with `prefix`."""
        with self.explaining(f"delete {prefix}"):
            self._kv.delete_range(_starting_with(prefix)).result()
        if prefix.endswith("/"):  # empty directories and a killed writer's temporary files
            shutil.rmtree(self.path / prefix, ignore_errors=True)

    def keys(self, prefix: str) -> list[str]:
        """The files whose names start with `prefix`."""
        with self.explaining(f"list {prefix}"):
            return [key.decode() for key in self._kv.list(_starting_with(prefix)).result()]

    def open_array(self, key: str, metadata: dict[str, Any]) -> ts.TensorStore:
        """The Zarr array at `key`, as `metadata` describes it."""
        spec = {
            "driver": "zarr3",
            "metadata": metadata,
            # Otherwise a missing shard reads as the fill value, which looks like data.
            "fill_missing_data_reads": False,
            "store_data_equal_to_fill_value": True,
        }
        with self.explaining(f"open {key}"):
            return ts.open(
                spec,
                kvstore=self._kv / f"{key}/",
                open=True,
                assume_metadata=True,
                context=_context(),
            ).result()

    def names(self) -> list[str]:
        """What the directory holds, less the temporary files that a killed writer leaves."""
        if not self.path.exists():
            return []
        if not self.path.is_dir():
            return [self.path.name]
        return [name for name in os.listdir(self.path) if not name.endswith(".__lock")]

    def nearest_directory(self) -> Path:
        """The closest directory at or above the location that exists, checked for writing."""
        found = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
        if not found.is_dir():
            raise NotADirectoryError(
                f"Cannot make a store at {self}: {found} is not a directory. Choose another path."
            )
        if not os.access(found, os.W_OK | os.X_OK):
            raise PermissionError(
                f"Cannot make a store at {self}: {found} cannot be written. Choose another path."
            )
        return found

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.nearest_directory()).free

    def used_bytes(self, prefix: str = "") -> int:
        """The size of the files under `prefix`."""
        total = 0
        for folder, _, files in os.walk(self.path / prefix):
            for name in files:
                with contextlib.suppress(FileNotFoundError):  # a live writer renamed it
                    total += os.path.getsize(os.path.join(folder, name))
        return total


def damaged(location: Location) -> str:
    """The remedy for a store that has lost or changed a file."""
    return (
        f"The store is damaged: `numpyro-lowmem info --verify {location}` lists the files. Restore "
        'them from a copy, or start again with if_exists="overwrite".'
    )


def wait_for(futures: list[Any]) -> None:
    """Wait for every write, even after one has failed: dropping a future cancels its write."""
    errors = [future.exception() for future in futures]
    for error in errors:
        if error is not None:
            raise error


def _starting_with(prefix: str) -> ts.KvStore.KeyRange:
    return ts.KvStore.KeyRange(prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1))


def _local_path(store: StorePath) -> Path:
    if not isinstance(store, str | os.PathLike):
        raise TypeError(f"store must be a path such as 'run.zarr', not {store!r}.")
    text = os.fspath(store)
    if not text.strip():
        raise ValueError("store is empty. Give a path such as 'run.zarr', or None.")
    if text.lower().startswith("file://"):
        rest = text[len("file://") :].removeprefix("localhost")
        text = urllib.request.url2pathname(rest)
    elif re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", text):
        raise ValueError(
            f"Cannot use a {urllib.parse.urlsplit(text).scheme}:// store: only local and mounted "
            "file systems are supported. Give a path or a file:// URL."
        )
    return Path(os.path.realpath(os.path.expanduser(text)))
