"""A place for a store, and the small files in it, through TensorStore."""

import contextlib
import copy
import functools
import os
import re
import shutil
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import tensorstore as ts

from .._pickles import stable
from .._runtime.forks import require_own_threads
from .._runtime.messages import plain
from .buckets import Bucket, parse_remote, without_secrets
from .errors import StoreError

StorePath: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | ts.KvStore.Spec | ts.KvStore
Address = Path | str | dict[str, Any]
"""Where a store is, in a form that `store=` and `open_run` take."""

_FULL = ("No space left", "Disk quota", "File too large", "RESOURCE_EXHAUSTED")
_DAMAGED = ("NOT_FOUND", "DATA_LOSS", "OUT_OF_RANGE", "FAILED_PRECONDITION", "INVALID_ARGUMENT")
_DELETES_AT_ONCE = 256


@functools.cache
def _context() -> ts.Context:
    # Every concurrent copy holds a shard. The chunk cache stays off, as it is by default.
    return ts.Context({"data_copy_concurrency": {"limit": 2}, "file_io_concurrency": {"limit": 4}})


@stable
class Location:
    """A directory, or a prefix in a bucket, that holds a store or a part of one."""

    bucket: Bucket | None = None

    def __init__(self, store: StorePath) -> None:
        parsed = _parse(store)
        if isinstance(parsed, Path):
            self._place = str(parsed)
        else:
            self.bucket, self._place = parsed

    def __str__(self) -> str:
        return self._place if self.bucket is None else self.bucket.url(self._place)

    def __getstate__(self) -> dict[str, Any]:
        return {"bucket": self.bucket, "_place": self._place}

    @property
    def path(self) -> Address:
        return Path(self._place) if self.bucket is None else self.bucket.address(self._place)

    @property
    def directory(self) -> Path:
        assert self.bucket is None
        return Path(self._place)

    @property
    def real_name(self) -> str:
        """The same text for every path that leads to it."""
        return os.path.realpath(self._place) if self.bucket is None else str(self).rstrip("/")

    def child(self, name: str) -> "Location":
        child = copy.copy(self)
        child._place = f"{self._place}/{name}" if self._place else name
        return child

    @property
    def _kv(self) -> ts.KvStore:
        if self.bucket is None:
            return self._files
        return self.bucket.kv / f"{self._place}/" if self._place else self.bucket.kv

    @functools.cached_property
    def _files(self) -> ts.KvStore:
        spec = {"driver": "file", "path": f"{self._place}/"}
        return ts.KvStore.open(spec, context=_context()).result()

    @property
    def timeout(self) -> float | None:
        """The longest wait for one request."""
        return None if self.bucket is None else self.bucket.timeout

    @contextlib.contextmanager
    def explaining(self, action: str) -> Iterator[None]:
        """Turn TensorStore's errors, which are all `ValueError`s, into ones with a remedy."""
        require_own_threads("TensorStore")
        try:
            yield
        except (TimeoutError, ValueError) as error:
            text = "DEADLINE_EXCEEDED" if isinstance(error, TimeoutError) else str(error)
            cause = re.sub(r"\s*\[(source locations|tensorstore_spec|os_error_code).*", "", text)
            if self.bucket is None:
                remedy = self._remedy(text)
                raise StoreError(plain(f"Cannot {action} in {self}: {cause}. {remedy}")) from error
            remedy = self.bucket.remedy(text) or self._remedy(text)
            cause = without_secrets(cause).rstrip(".")
            raise StoreError(plain(f"Cannot {action} in {self}: {cause}. {remedy}")) from None
        if self.bucket is not None:
            self.bucket.is_patient = True

    def _remedy(self, text: str) -> str:
        if any(sign in text for sign in _FULL):
            return (
                "The disk is full. What was committed is safe: free some space, then run "
                'again with if_exists="resume".'
            )
        if text.startswith(_DAMAGED) and "OS error" not in text and "HTTP" not in text:
            return damaged(self)
        if self.bucket is not None:
            return "Check the bucket's name, its region and the endpoint."
        return "Check the path, its permissions and the disk."

    def read(self, key: str, length: int | None = None) -> bytes | None:
        """A file, or its first `length` bytes; `None` if it does not exist."""
        with self.explaining(f"read {key}"):
            found = self._kv.read(key, byte_range=None if length is None else slice(0, length))
            result = found.result(self.timeout)
        return result.value if result.state == "value" else None

    def read_versioned(self, key: str, known: bytes | None = None) -> tuple[bytes | None, bytes]:
        """A file and its generation. The file is `None` if it is missing or still `known`."""
        with self.explaining(f"read {key}"):
            result = self._kv.read(key, if_not_equal=known).result(self.timeout)
        if result.state == "unspecified" and known is not None:
            return None, known
        return (result.value if result.state == "value" else None), result.stamp.generation

    def write(self, key: str, value: bytes | None, if_equal: bytes | None = None) -> bytes:
        """Replace a file atomically and durably, or delete it, and return its new generation.

        With `if_equal`, a file of another generation is left alone and the result is empty.
        """
        with self.explaining(f"write {key}"):
            written = self._kv.write(key, value, if_equal=if_equal).result(self.timeout).generation
        if not written and value is not None and self.bucket is not None:
            # If a reply is lost, the request is sent again, and fails on its own first success.
            found, generation = self.read_versioned(key)
            return generation if found == value else written
        return written

    def write_all(self, files: dict[str, bytes]) -> None:
        """Write several files at once."""
        with self.explaining("write metadata"):
            wait_for([self._kv.write(key, value) for key, value in files.items()], self.timeout)

    def delete(self, keys: list[str]) -> None:
        """Delete these files, and the directories that this leaves empty. It follows no link."""
        if self.bucket is not None:
            with self.explaining("delete files"):
                for at in range(0, len(keys), _DELETES_AT_ONCE):
                    some = keys[at : at + _DELETES_AT_ONCE]
                    wait_for([self._kv.write(key, None) for key in some], self.timeout)
            return
        folders = {os.path.dirname(key) for key in keys}
        reachable = {folder for folder in folders if self.link_on_the_way(folder) is None}
        try:
            for key in keys:
                if os.path.dirname(key) in reachable:
                    (self.directory / key).unlink(missing_ok=True)
        except OSError as error:
            remedy = "Check the path, its permissions and the disk."
            raise StoreError(plain(f"Cannot delete files in {self}: {error}. {remedy}")) from error
        emptied = {above for folder in reachable for above in Path(folder, "file").parents[:-1]}
        for folder in sorted(emptied, reverse=True):
            with contextlib.suppress(OSError):  # something else is in it
                (self.directory / folder).rmdir()

    def link_on_the_way(self, folder: str) -> Path | None:
        """The first symbolic link between this place and a folder in it, that folder included."""
        steps = [*Path(folder, "file").parents[:-1]] if self.bucket is None else []
        paths = (self.directory / step for step in reversed(steps))
        return next(filter(os.path.islink, paths), None)

    def files_in(self, folder: str) -> list[str]:
        """Every file under a folder, temporary ones too. A link is listed, and not followed."""
        if self.bucket is not None:
            return self.keys(f"{folder}/")
        found = []
        for parent, folders, files in os.walk(self.directory / folder):
            links = (name for name in folders if os.path.islink(os.path.join(parent, name)))
            inside = Path(parent).relative_to(self.directory).as_posix()
            found += [f"{inside}/{name}".removeprefix("./") for name in (*files, *links)]
        return found

    def size_of(self, key: str) -> int:
        """The size of a file, where that is known without reading it; otherwise 0."""
        with contextlib.suppress(OSError):
            return 0 if self.bucket is not None else os.path.getsize(self.directory / key)
        return 0

    def keys(self, prefix: str = "") -> list[str]:
        """The files whose names start with `prefix`."""
        with self.explaining(f"list {prefix or 'the files'}"):
            listed = self._kv.list(_starting_with(prefix) if prefix else None)
            return [key.decode() for key in listed.result(self.timeout)]

    def open_array(self, key: str, metadata: dict[str, Any]) -> ts.TensorStore:
        """The Zarr array at `key`, as `metadata` describes it."""
        spec = {
            "driver": "zarr3",
            "metadata": metadata,
            # Otherwise a missing shard reads as the fill value, which looks like data.
            "fill_missing_data_reads": False,
            # Otherwise a write can turn into a delete, which S3 cannot make conditional.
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

    def may_hold_files(self) -> bool:
        return self.bucket is not None or self.directory.is_dir()

    def names(self) -> list[str]:
        """What the directory holds, less the temporary files that a killed writer leaves."""
        if self.bucket is not None:
            names = {key.partition("/")[0] for key in self.keys()}
            return [name for name in names if name and not name.startswith("probe-")]
        if not self.directory.exists():
            return []
        if not self.directory.is_dir():
            return [self.directory.name]
        return [name for name in os.listdir(self.directory) if not name.endswith(".__lock")]

    def require_writable(self) -> None:
        """Refuse a place in which a store could not be kept safely. It leaves nothing there."""
        if self.bucket is None:
            self._nearest_directory()
            return
        with self.explaining("write"):
            self.bucket.require_conditional_writes(self._place)

    def free_bytes(self) -> float:
        if self.bucket is not None:
            return float("inf")
        return shutil.disk_usage(self._nearest_directory()).free

    def used_bytes(self, prefix: str = "") -> int:
        """The size of the files under `prefix`, on a file system."""
        total = 0
        for folder, _, files in os.walk(self.directory / prefix):
            for name in files:
                with contextlib.suppress(FileNotFoundError):  # a live writer renamed it
                    total += os.path.getsize(os.path.join(folder, name))
        return total

    def _nearest_directory(self) -> Path:
        """The closest directory at or above the location that exists, checked for writing."""
        own = self.directory
        found = next(path for path in (own, *own.parents) if os.path.lexists(path))
        if not found.is_dir():
            raise NotADirectoryError(
                f"Cannot make a store at {self}: {found} is not a directory. Choose another path."
            )
        if not os.access(found, os.W_OK | os.X_OK):
            raise PermissionError(
                f"Cannot make a store at {self}: {found} cannot be written. Choose another path."
            )
        return found


def damaged(location: Location) -> str:
    """The remedy for a store that has lost or changed a file."""
    return (
        f"The store is damaged: `numpyro-lowmem info --verify {location}` lists the files. Restore "
        'them from a copy, or start again with if_exists="overwrite".'
    )


def as_argument(location: Location) -> str:
    """How a user would write the location after `store=`."""
    return repr(location.path if isinstance(location.path, dict) else str(location))


def wait_for(futures: list[Any], timeout: float | None = None) -> None:
    """Wait for every write, even after one has failed: dropping a future cancels its write."""
    errors = [future.exception(timeout) for future in futures]
    for error in errors:
        if error is not None:
            raise error


def _starting_with(prefix: str) -> ts.KvStore.KeyRange:
    return ts.KvStore.KeyRange(prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1))


def _parse(store: StorePath) -> Path | tuple[Bucket, str]:
    if isinstance(store, Mapping | ts.KvStore.Spec | ts.KvStore):
        parsed = parse_remote(store)
        return _parse(Path(parsed)) if isinstance(parsed, str) else parsed
    if not isinstance(store, str | os.PathLike):
        raise TypeError(f"store must be a path such as 'run.zarr', or a URL, not {store!r}.")
    text = os.fspath(store)
    if not text.strip():
        raise ValueError("store is empty. Give a path such as 'run.zarr', or None.")
    if text.lower().startswith("file://"):
        rest = text[len("file://") :].removeprefix("localhost")
        text = urllib.request.url2pathname(rest)
    elif re.match(r'[A-Za-z][A-Za-z0-9+.-]+://|\s*\{\s*"', text):
        parsed = parse_remote(text)
        return _parse(Path(parsed)) if isinstance(parsed, str) else parsed
    elif re.match("(s3|gs):/", text):
        raise ValueError(
            f"{text!r} would be a local directory: pathlib drops one of a URL's slashes. Give the "
            "URL as a str."
        )
    path = os.path.realpath(os.path.expanduser(text))
    if os.sep != "\\" and "\\" in path:
        # It would write to one directory, while our checks looked at another.
        raise ValueError(
            f"The store's path {path!r} has a backslash, which TensorStore takes for a separator "
            "and this system does not. Write it with '/', or choose a path without one."
        )
    return Path(path)
