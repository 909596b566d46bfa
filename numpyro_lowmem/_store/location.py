"""A place for a store, and the small files in it, through TensorStore."""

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
from typing import Any

import tensorstore as ts

from .._pickles import stable
from .._runtime.messages import plain
from .._runtime.signals import require_own_threads
from .backends import (
    NO_CONDITIONS,
    Address,
    Bucket,
    FileSystem,
    Result,
    StorePath,
    file_system,
    parse_address,
    retrying,
    wait_for,
)
from .errors import StoreError, damaged, gone

_DELETES_AT_ONCE = 256
_SLOW_WRITE_SECONDS = 10.0
_LOOKS = 3
_NOT_THERE = (FileNotFoundError, NotADirectoryError)


@stable
class Location:
    """A directory, or a prefix in a bucket, that holds a store or a part of one."""

    bucket: Bucket | None = None
    _file_settings: Mapping[str, Any] = {}

    def __init__(self, store: StorePath) -> None:
        self._place, self.bucket, self._file_settings = parse_address(store)

    def __str__(self) -> str:
        return self._place if self.bucket is None else self.bucket.url(self._place)

    def __getstate__(self) -> dict[str, Any]:
        return {"bucket": self.bucket, "_place": self._place, "_file_settings": self._file_settings}

    @property
    def path(self) -> Address:
        return Path(self._place) if self.bucket is None else self.bucket.address(self._place)

    @property
    def as_argument(self) -> str:
        """How a user would write it after `store=`."""
        if self._file_settings:
            return repr({"driver": "file", "path": self._place, **self._file_settings})
        return repr(self.path if isinstance(self.path, dict) else str(self))

    @functools.cached_property
    def file_system(self) -> FileSystem:
        return file_system(self._file_settings)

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
        return ts.KvStore.open(spec, context=self.file_system.context).result()

    @property
    def timeout(self) -> float | None:
        """The longest wait for one request."""
        return None if self.bucket is None else self.bucket.timeout

    def attempt(self, action: str, work: Callable[[], Result], is_decoding: bool = False) -> Result:
        """Use TensorStore. `work` is repeated after an error that may pass, and any other is raised
        as a `StoreError` with its remedy.

        :param is_decoding: whether it reads a part of a file that must be there, and whole.
        """
        require_own_threads("TensorStore")
        result = self._retrying(action, work, is_decoding)
        if self.bucket is not None:
            self.bucket.is_patient = True
        return result

    def _retrying(
        self, action: str, work: Callable[[], Result], is_decoding: bool = False
    ) -> Result:
        medium = self.bucket or self.file_system
        return retrying(work, action=action, place=self, medium=medium, is_decoding=is_decoding)

    def read(self, key: str, length: int | None = None) -> bytes | None:
        """A file, or its first `length` bytes; `None` if it does not exist."""
        result = self._read(key, byte_range=None if length is None else slice(0, length))
        return result.value if result.state == "value" else None

    def read_versioned(self, key: str, known: bytes | None = None) -> tuple[bytes | None, bytes]:
        """A file and its generation. The file is `None` if it is missing or still `known`."""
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

        for _ in range(_LOOKS):
            result = self.attempt(f"read {key}", read, byte_range is not None)
            if result.state != "missing" or not self.has(key):
                return result
        if self.bucket is None:
            cause = "it is there, but not as a file that can be read. Check what stands there"
        else:
            cause = "the service lists it, and answers 404 for it. Check the service and any proxy"
        raise StoreError(plain(f"Cannot read {key} in {self}: {cause}."))

    def has(self, key: str) -> bool:
        """Whether there is such a file.

        A read also finds nothing if the bucket has gone, or if a file stands in a directory's
        place. This raises for those.
        """
        if self.bucket is not None:
            return key in self.keys(key)
        return self._stat(key, absent=FileNotFoundError) is not None

    def lacking(self, key: str) -> StoreError:
        """The error for a file that a store must have. It is no damage if the whole has gone."""
        if self.has("zarr.json"):
            return damaged(self, f"{key} is missing from {self}.")
        return gone(self)

    def write(self, key: str, value: bytes | None, if_equal: bytes | None = None) -> bytes:
        """Replace a file atomically and durably, or delete it, and return its new generation.

        With `if_equal`, a file of another generation is left alone and the result is empty.
        """

        def write() -> bytes:
            return self._kv.write(key, value, if_equal=if_equal).result(self.timeout).generation

        for _ in range(_LOOKS):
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
            plain(f"Cannot write {key} in {self}: it is refused with no reason given.")
        )

    def wait_for_shards(self, futures: list[Any]) -> None:
        """As `wait_for`. TensorStore repeats a shard's conditional write until it succeeds."""
        if self.bucket is None:
            return wait_for(futures)
        deadline = time.monotonic() + self.bucket.timeout
        while time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                return wait_for(futures, _SLOW_WRITE_SECONDS)
            self._require_bucket_for_writing()
        raise TimeoutError

    def _require_bucket_for_writing(self) -> None:
        """To a conditional write, a bucket that has gone looks like an unmet condition."""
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
        reachable = {folder for folder in folders if self.link_on_the_way(folder) is None}
        for key in keys:
            if os.path.dirname(key) in reachable:
                unlink = functools.partial((self.directory / key).unlink, missing_ok=True)
                self._retrying(f"delete {key}", unlink)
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

        def on_error(error: OSError) -> None:
            if not isinstance(error, (*_NOT_THERE, PermissionError)):  # a folder of the user's
                raise error

        found, top = [], self.directory / folder
        walked = self._retrying(f"list {folder}", lambda: list(os.walk(top, onerror=on_error)))
        for parent, folders, files in walked:
            links = (name for name in folders if os.path.islink(os.path.join(parent, name)))
            inside = Path(parent).relative_to(self.directory).as_posix()
            found += [f"{inside}/{name}".removeprefix("./") for name in (*files, *links)]
        return found

    def stamp_of(self, key: str) -> tuple[int, int] | None:
        """What changes when a file in a directory is replaced or written to."""
        found = self._stat(key)
        return None if found is None else (found.st_ino, found.st_mtime_ns)

    def size_of(self, key: str) -> int:
        """The size of a file, where that is known without reading it; otherwise 0."""
        found = self._stat(key) if self.bucket is None else None
        return 0 if found is None else found.st_size

    def keys(self, prefix: str = "") -> list[str]:
        """The files whose names start with `prefix`."""
        listed = self.attempt(
            f"list {prefix or 'the files'}",
            lambda: self._kv.list(_starting_with(prefix) if prefix else None).result(self.timeout),
        )
        return [key.decode() for key in listed]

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
        """What the directory holds, less the temporary files that a killed writer leaves."""
        if self.bucket is not None:
            names = {key.partition("/")[0] for key in self.keys()}
            return [name for name in names if name and not name.startswith("probe-")]
        if not self._is_directory():
            return [] if self._stat("") is None else [self.directory.name]
        listed = self._retrying("list the files", lambda: os.listdir(self.directory))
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
        return self._retrying("find the free space", lambda: shutil.disk_usage(directory).free)

    def used_bytes(self, prefix: str = "") -> int:
        """The size of the files under `prefix`, on a file system."""
        return sum(map(self.size_of, self.files_in(prefix)))

    def _stat(self, key: str, absent: Any = _NOT_THERE) -> os.stat_result | None:
        """`None` for an error of the `absent` types."""

        def look() -> os.stat_result | None:
            with contextlib.suppress(absent):
                return os.stat(self.directory / key)
            return None

        return self._retrying(f"look for {key or 'a store'}", look)

    def _is_directory(self, key: str = "") -> bool:
        return (found := self._stat(key)) is not None and stat.S_ISDIR(found.st_mode)

    def _nearest_directory(self) -> Path:
        """The closest directory at or above the location that exists, checked for writing."""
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


def _starting_with(prefix: str) -> ts.KvStore.KeyRange:
    return ts.KvStore.KeyRange(prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1))
