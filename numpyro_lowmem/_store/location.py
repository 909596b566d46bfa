"""`Location`: reading, writing, listing and deleting a store's files, on a disk or in a bucket."""

import contextlib
import copy
import functools
import os
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path

import tensorstore as ts

from .._pickles import stable
from .._runtime.messages import escape_unprintable
from .._runtime.signals import require_not_forked
from .._runtime.types import Json
from .address import parse_address
from .backends import (
    NO_CONDITIONS,
    Address,
    Bucket,
    FileSystem,
    Result,
    StorePath,
    retry,
    shared_file_system,
    wait_for,
)
from .errors import StoreError, damage_error, store_missing

_DELETES_AT_ONCE = 256
_SLOW_WRITE_SECONDS = 10.0
_MAX_ATTEMPTS = 3
_NOT_FOUND = (FileNotFoundError, NotADirectoryError)


@stable
class Location:
    """A directory, or a prefix in a bucket, that holds a store or a part of one."""

    bucket: Bucket | None = None
    _file_settings: Mapping[str, object] = {}

    def __init__(self, store: StorePath) -> None:
        self._place, self.bucket, self._file_settings = parse_address(store)

    def __str__(self) -> str:
        return self._place if self.bucket is None else self.bucket.url(self._place)

    def __getstate__(self) -> dict[str, object]:
        return {"bucket": self.bucket, "_place": self._place, "_file_settings": self._file_settings}

    @property
    def path(self) -> Address:
        return Path(self._place) if self.bucket is None else self.bucket.address(self._place)

    @property
    def as_argument(self) -> str:
        """The source text that a user would write after `store=`."""
        if self._file_settings:
            return repr({"driver": "file", "path": self._place, **self._file_settings})
        return repr(self.path if isinstance(self.path, dict) else str(self))

    @functools.cached_property
    def file_system(self) -> FileSystem:
        return shared_file_system(dict(self._file_settings))

    @property
    def directory(self) -> Path:
        assert self.bucket is None
        return Path(self._place)

    @property
    def real_name(self) -> str:
        """A canonical name, which is equal for all paths that lead here."""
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
        return ts.KvStore.open(spec, context=self.file_system.context).result()

    @property
    def timeout(self) -> float | None:
        """The longest wait for one request."""
        return None if self.bucket is None else self.bucket.timeout

    def attempt(self, action: str, work: Callable[[], Result], is_decoding: bool = False) -> Result:
        """Run a TensorStore operation, with retries. A lasting failure is a `StoreError`.

        :param is_decoding: whether `work` reads part of a file that must exist and be complete.
        """
        require_not_forked("TensorStore")
        result = self._retry(action, work, is_decoding)
        if self.bucket is not None:
            self.bucket.is_patient = True
        return result

    def _retry(self, action: str, work: Callable[[], Result], is_decoding: bool = False) -> Result:
        backend = self.bucket or self.file_system
        return retry(work, action=action, place=self, backend=backend, is_decoding=is_decoding)

    def read(self, key: str, length: int | None = None) -> bytes | None:
        """Read a file, or its first `length` bytes. Return `None` if it does not exist."""
        result = self._read(key, byte_range=None if length is None else slice(0, length))
        return result.value if result.state == "value" else None

    def read_versioned(self, key: str, known: bytes | None = None) -> tuple[bytes | None, bytes]:
        """Read a file and its generation. The file is `None` if it is missing or still `known`."""
        result = self._read(key, if_not_equal=known)
        if result.state == "unspecified" and known is not None:
            return None, known
        return (result.value if result.state == "value" else None), result.stamp.generation

    def _read(
        self, key: str, byte_range: slice | None = None, if_not_equal: bytes | None = None
    ) -> ts.KvStore.ReadResult:
        def read() -> ts.KvStore.ReadResult:
            found = self._kv.read(key, byte_range=byte_range, if_not_equal=if_not_equal)
            return found.result(self.timeout)

        for _ in range(_MAX_ATTEMPTS):
            result = self.attempt(f"read {key}", read, byte_range is not None)
            if result.state != "missing" or not self.has(key):
                return result
        if self.bucket is None:
            cause = "it is there, but not as a file that can be read. Check what stands there"
        else:
            cause = "the service lists it, and answers 404 for it. Check the service and any proxy"
        raise StoreError(escape_unprintable(f"Cannot read {key} in {self}: {cause}."))

    def has(self, key: str) -> bool:
        """Whether there is such a file.

        A read also finds nothing if the bucket has gone, or if a file stands in a directory's
        place. This raises for those.
        """
        if self.bucket is not None:
            return key in self.keys(key)
        return self._stat(key, absent=(FileNotFoundError,)) is not None

    def missing_file_error(self, key: str) -> StoreError:
        """Build the error for a required file. If the whole store has gone, that is not damage."""
        if self.has("zarr.json"):
            return damage_error(self, f"{key} is missing from {self}.")
        return store_missing(self)

    def write(self, key: str, value: bytes | None, if_equal: bytes | None = None) -> bytes:
        """Replace a file atomically and durably, or delete it, and return its new generation.

        With `if_equal`, a file of another generation is left alone and the result is empty.
        """

        def write() -> bytes:
            return self._kv.write(key, value, if_equal=if_equal).result(self.timeout).generation

        for _ in range(_MAX_ATTEMPTS):
            if (written := self.attempt(f"write {key}", write)) or value is None:
                return written
            found, generation = self.read_versioned(key)
            if generation == if_equal:  # the condition held, so it was refused for another cause
                self._require_bucket_for_writing()
            elif found != value:
                return written
            elif self.bucket is not None:  # a reply was lost, and the repeat met its own success
                return generation
            else:  # likewise after a failed sync, which is still owed
                if_equal = generation
        raise StoreError(
            escape_unprintable(f"Cannot write {key} in {self}: it is refused with no reason given.")
        )

    def wait_for_shards(self, futures: "list[ts.Future[None]]") -> None:
        """Wait for writes of shards, which TensorStore would retry forever in a deleted bucket."""
        if self.bucket is None:
            return wait_for(futures)
        deadline = time.monotonic() + self.bucket.timeout
        while time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                return wait_for(futures, _SLOW_WRITE_SECONDS)
            self._require_bucket_for_writing()
        raise TimeoutError

    def _require_bucket_for_writing(self) -> None:
        """Raise if the bucket has gone, which a conditional write takes for an unmet condition."""
        if self.bucket is not None:
            for value in (b"1", None):
                self.write_all({"probe-write": value}, "write")

    def write_all(self, files: Mapping[str, bytes | None], action: str = "write metadata") -> None:
        """Write several files at once."""
        self.attempt(
            action,
            lambda: wait_for([self._kv.write(key, files[key]) for key in files], self.timeout),
        )

    def delete(self, keys: list[str]) -> None:
        """Delete these files, and the directories that this leaves empty. It follows no link."""
        if self.bucket is not None:
            for at in range(0, len(keys), _DELETES_AT_ONCE):
                self.write_all(dict.fromkeys(keys[at : at + _DELETES_AT_ONCE]), "delete files")
            return
        folders = {os.path.dirname(key) for key in keys}
        reachable = {folder for folder in folders if self.first_symlink(folder) is None}
        for key in keys:
            if os.path.dirname(key) in reachable:
                unlink = functools.partial((self.directory / key).unlink, missing_ok=True)
                self._retry(f"delete {key}", unlink)
        emptied = {above for folder in reachable for above in Path(folder, "file").parents[:-1]}
        for folder in sorted(emptied, reverse=True):
            with contextlib.suppress(OSError):  # something else is in it
                (self.directory / folder).rmdir()

    def first_symlink(self, folder: str) -> Path | None:
        """Find the first symbolic link on the path from here to a folder, that folder included."""
        steps = [*Path(folder, "file").parents[:-1]] if self.bucket is None else []
        paths = (self.directory / step for step in reversed(steps))
        return next(filter(os.path.islink, paths), None)

    def files_in(self, folder: str) -> list[str]:
        """List every file under a folder, temporary ones too. A link is listed, not followed."""
        if self.bucket is not None:
            return self.keys(f"{folder}/")

        def on_error(error: OSError) -> None:
            if not isinstance(error, (*_NOT_FOUND, PermissionError)):  # a folder of the user's
                raise error

        found, top = [], self.directory / folder
        walked = self._retry(f"list {folder}", lambda: list(os.walk(top, onerror=on_error)))
        for parent, folders, files in walked:
            links = (name for name in folders if os.path.islink(os.path.join(parent, name)))
            inside = Path(parent).relative_to(self.directory).as_posix()
            found += [f"{inside}/{name}".removeprefix("./") for name in (*files, *links)]
        return found

    def change_stamp(self, key: str) -> tuple[int, int] | None:
        """Return a value that changes when a local file is replaced or written to."""
        found = self._stat(key)
        return None if found is None else (found.st_ino, found.st_mtime_ns)

    def size_of(self, key: str) -> int:
        """Return the size of a local file, or 0 if it is missing or in a bucket."""
        found = self._stat(key) if self.bucket is None else None
        return 0 if found is None else found.st_size

    def keys(self, prefix: str = "") -> list[str]:
        """List the files whose names start with `prefix`."""
        listed = self.attempt(
            f"list {prefix or 'the files'}",
            lambda: self._kv.list(_prefix_range(prefix) if prefix else None).result(self.timeout),
        )
        return [key.decode() for key in listed]

    def open_array(self, key: str, metadata: Json) -> ts.TensorStore:
        """Open the Zarr array at `key`, as `metadata` describes it."""
        spec = {
            "driver": "zarr3",
            "metadata": metadata,
            # Otherwise a missing shard reads as the fill value, which looks like data.
            "fill_missing_data_reads": False,
            # Otherwise a write can turn into a delete, which S3 cannot make conditional.
            "store_data_equal_to_fill_value": True,
        }
        return self.attempt(
            f"open {key}",
            lambda: ts.open(
                spec,
                kvstore=self._kv / f"{key}/",
                open=True,
                assume_metadata=True,
                context=self.file_system.context,
            ).result(),
        )

    def may_hold_files(self) -> bool:
        return self.bucket is not None or self._is_directory()

    def names(self) -> list[str]:
        """List the directory's entries, less the temporary files that a killed writer leaves."""
        if self.bucket is not None:
            names = {key.partition("/")[0] for key in self.keys()}
            return [name for name in names if name and not name.startswith("probe-")]
        if not self._is_directory():
            return [] if self._stat("") is None else [self.directory.name]
        listed = self._retry("list the files", lambda: os.listdir(self.directory))
        return [name for name in listed if not name.endswith(".__lock")]

    def require_writable(self) -> None:
        """Refuse a place in which a store could not be kept safely. It leaves nothing there."""
        if self.bucket is None:
            self._nearest_directory()
        elif not self.bucket.is_checked:
            if not self._honours_conditions():
                raise StoreError(f"The service behind {self.bucket.url('')} {NO_CONDITIONS}")
            self.bucket.is_checked = True

    def _honours_conditions(self) -> bool:
        key = f"probe-{uuid.uuid4().hex}"
        absent = self.read_versioned(key)[1]
        first = self.write(key, b"1", absent)
        is_sound = bool(
            first and not self.write(key, b"2", absent) and self.write(key, b"3", first)
        )
        is_sound = is_sound and not self.write(key, b"4", first)
        self.write(key, None)
        return is_sound

    def free_bytes(self) -> float:
        if self.bucket is not None:
            return float("inf")
        directory = self._nearest_directory()
        return self._retry("find the free space", lambda: shutil.disk_usage(directory).free)

    def used_bytes(self, prefix: str = "") -> int:
        """Sum the sizes of the files under `prefix`, on a file system."""
        return sum(map(self.size_of, self.files_in(prefix)))

    def _stat(
        self, key: str, absent: tuple[type[OSError], ...] = _NOT_FOUND
    ) -> os.stat_result | None:
        """Call `os.stat`, and return `None` for an error of the `absent` types."""

        def look() -> os.stat_result | None:
            with contextlib.suppress(*absent):
                return os.stat(self.directory / key)
            return None

        return self._retry(f"look for {key or 'a store'}", look)

    def _is_directory(self, key: str = "") -> bool:
        return (found := self._stat(key)) is not None and stat.S_ISDIR(found.st_mode)

    def _nearest_directory(self) -> Path:
        """Find the closest existing directory at or above here, and check that it is writable."""
        own = self.directory
        found = next(path for path in (own, *own.parents) if os.path.lexists(path))
        if not self._is_directory(str(found)):
            raise NotADirectoryError(
                f"Cannot make a store at {self}: {found} is not a directory. Choose another path."
            )
        if not os.access(found, os.W_OK | os.X_OK):
            raise PermissionError(
                f"Cannot write a store at {self}: {found} cannot be written. Correct its "
                "permissions, or choose another path."
            )
        return found


def _prefix_range(prefix: str) -> ts.KvStore.KeyRange:
    return ts.KvStore.KeyRange(prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1))
