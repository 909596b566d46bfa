"""File systems: a spec's settings, outlasting passing errors, and explaining the others."""

import errno
import functools
import json
import math
import time
from collections.abc import Mapping
from typing import Any

import tensorstore as ts

from .._runtime.messages import warn_and_go_on
from .errors import NOTHING_LOST
from .failures import Failure

# Every concurrent copy holds a shard. The chunk cache stays off, as it is by default.
_DEFAULTS = {"data_copy_concurrency": {"limit": 2}, "file_io_concurrency": {"limit": 4}}

# The pauses before each further try. TensorStore's `file_io_retries` would cover only EIO, and no
# listing. A stale handle, as NFS gives for a file that another node replaces, needs just one.
PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0, 8.0, 8.0)
QUICK_TRIES = 3
_IMPATIENT_SECONDS = 60.0

_PASSING = "EIO ESTALE ETIMEDOUT EAGAIN EINTR EBUSY ESHUTDOWN ENOTCONN ECONNRESET ECONNABORTED "
_PASSING += "EHOSTDOWN EHOSTUNREACH ENETDOWN ENETUNREACH EREMOTEIO"
_CAUSES = {
    _PASSING: (
        "The file system keeps failing, as a shared one does while its server is away.",
        "wait until it works",
    ),
    "ENOSPC": ("The disk is full.", "free some space"),
    "EDQUOT": (
        "Your quota of bytes or of files is used up.",
        "delete some files or have the quota raised",
    ),
    "EFBIG": (
        "The file is larger than `ulimit -f` or this file system allows.",
        "raise the limit or move the store",
    ),
    "EMFILE ENFILE": (
        "No more files can be opened.",
        "close some or raise the limit with `ulimit -n`",
    ),
    "EACCES EPERM": (
        "This user lacks the permission.",
        "correct the owner or the permissions of that file and of its directories",
    ),
    "EROFS": (
        "The file system is read-only here.",
        "mount it for writing or copy the store to one that is",
    ),
    "ENOTDIR": (
        "A file stands where a directory should.",
        "move that file away and put back any directory that it replaced",
    ),
    "EISDIR": ("A directory stands where a file should.", "move that directory away"),
    "ENOENT": (
        "A directory was moved or deleted, or its file system is not mounted.",
        "put it back",
    ),
    "ELOOP": ("Symbolic links lead in a circle.", "correct them"),
    "ENAMETOOLONG": ("The path is too long.", "choose a shorter one"),
    "ENOMEM": ("The system is out of memory.", "free some"),
    "ENOLCK ENOSYS ENOTSUP EOPNOTSUPP": (
        "The file system seems to have no locks, like Lustre without its flock option.",
        'give the store as a spec, {"driver": "file", "path": ..., '
        '"file_io_locking": {"mode": "lockfile"}}',
    ),
}


class FileSystem:
    """The directories that have one set of settings."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._gave_up_at = -math.inf

    @functools.cached_property
    def context(self) -> ts.Context:
        return ts.Context({**_DEFAULTS, **self._settings})

    @property
    def has_lock_files(self) -> bool:
        """Whether a lock is a file, which outlasts a process that is killed."""
        return _locking(self._settings) == "lockfile"

    def pause_after(self, failure: Failure, tries: int) -> float | None:
        """The seconds to wait before another try, or `None` to give up."""
        is_tensorstores = failure.errno == errno.EIO and "file_io_retries" in self._settings
        if not _is_among(failure, _PASSING) or is_tensorstores:
            return None
        # Or closing the store would wait the outage out again, for each file.
        is_patient = time.monotonic() - self._gave_up_at > _IMPATIENT_SECONDS
        if tries <= (len(PAUSES) if is_patient else QUICK_TRIES):
            return PAUSES[tries - 1]
        if is_patient:
            self._gave_up_at = time.monotonic()
        return None

    def remedy(self, failure: Failure) -> str:
        cause, step = self._cause(failure)
        return f"{cause} To go on, {step}. {NOTHING_LOST}"

    def _cause(self, failure: Failure) -> tuple[str, str]:
        for names, found in _CAUSES.items():
            if _is_among(failure, names):
                return found
        if failure.status == "DEADLINE_EXCEEDED" and self.has_lock_files:
            cause = "A process that was killed may have left its lock."
            return cause, "stop any other writer and delete that lock file"
        return "The store cannot be reached.", "check that path and its disk"


def file_system(settings: Mapping[str, Any]) -> FileSystem:
    """One for each set of settings, so that its limits hold for the whole process."""
    return _shared(json.dumps(settings, sort_keys=True))


@functools.cache
def _shared(settings: str) -> FileSystem:
    return FileSystem(json.loads(settings))


def settings_in(spec: Mapping[str, Any]) -> dict[str, Any]:
    """What a spec of the "file" driver sets, directly or in its context."""
    context = spec.get("context", {})
    given = {name: value for name, value in context.items() if "#" not in name}
    given |= {name: value for name, value in spec.items() if name.startswith("file_io_")}
    # A setting may be the name of one in the context, and `{}` is a default.
    found = {name: context.get(x, {}) if isinstance(x, str) else x for name, x in given.items()}
    settings = {name: value for name, value in found.items() if value not in ({}, None)}
    if _locking(settings) == "non_atomic":
        warn_and_go_on(
            'With file_io_locking "non_atomic", a crash would destroy committed draws. The mode '
            '"none" is used instead, which also takes no locks.'
        )
        settings["file_io_locking"] = {"mode": "none"}
    return settings


def _locking(settings: Mapping[str, Any]) -> str:
    return str(settings.get("file_io_locking", {}).get("mode", "os"))


def _is_among(failure: Failure, names: str) -> bool:
    """They are given by name, since not every system has each."""
    return errno.errorcode.get(failure.errno or 0) in names.split()
