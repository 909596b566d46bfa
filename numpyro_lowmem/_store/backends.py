"""The two kinds of storage, buckets and file systems: their settings, retries and remedies.

`retry` runs one operation on either kind, and turns its failure into a `StoreError`.
"""

import errno
import functools
import json
import math
import os
import re
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Protocol, TypeAlias, TypeVar

import tensorstore as ts

from .._pickles import stable
from .._runtime.messages import escape_unprintable, log_message
from .._runtime.types import Json
from .errors import NOTHING_LOST, TENSORSTORE_ERRORS, DeniedError, Failure, StoreError, damage_error

StorePath: TypeAlias = str | os.PathLike[str] | Mapping[str, object] | ts.KvStore.Spec | ts.KvStore
Address = Path | str | Json
"""Where a store is, in a form that `store=` and `open_run` take."""
Result = TypeVar("Result")

SCHEMES = {"s3": "s3", "gcs": "gs"}
# The delays double up to the longest, so the patient retries outlast an outage of about 90 s.
_PATIENT = {"max_retries": 15, "initial_delay": "0.5s", "max_delay": "8s"}
_QUICK = {"max_retries": 3, "initial_delay": "0.25s", "max_delay": "1s"}
_PATIENT_SECONDS, _QUICK_SECONDS = 600.0, 20.0
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")

MAX_OBJECT_BYTES = {"s3": 5 * 2**30, "gcs": 5 * 2**40}
"""TensorStore sends an object in one request."""

_WRONG_REGION = (
    "AuthorizationHeaderMalformed",
    "IllegalLocationConstraintException",
    "InvalidRegion",
)
_BAD_TOKEN = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
_REFUSED = ("PERMISSION_DENIED", "UNAUTHENTICATED")
_DOWN = ("UNAVAILABLE", "ABORTED", "DEADLINE_EXCEEDED")
NO_CONDITIONS = (
    "does not honour conditional writes (If-Match and If-None-Match), without which two writers "
    "could corrupt a store. Use a service that does, or a file system."
)

# Every concurrent copy holds a shard. The chunk cache stays off, as it is by default.
_FILE_DEFAULTS = {"data_copy_concurrency": {"limit": 2}, "file_io_concurrency": {"limit": 4}}

# The delays before each further try. TensorStore's `file_io_retries` would cover only EIO, and no
# listing. A stale handle, as NFS gives for a file that another node replaces, needs just one.
RETRY_DELAYS = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0, 8.0, 8.0)
QUICK_TRIES = 3
_FAIL_FAST_SECONDS = 60.0

_TRANSIENT = "EIO ESTALE ETIMEDOUT EAGAIN EINTR EBUSY ESHUTDOWN ENOTCONN ECONNRESET ECONNABORTED "
_TRANSIENT += "EHOSTDOWN EHOSTUNREACH ENETDOWN ENETUNREACH EREMOTEIO"
_ERRNO_REMEDIES = {
    _TRANSIENT: (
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


class Backend(Protocol):
    """A bucket or a file system."""

    def retry_delay(self, failure: Failure, tries: int) -> float | None:
        """Return the seconds to wait before another try, or `None` to give up."""

    def remedy(self, failure: Failure) -> str:
        """Explain a failure, and what the user can do about it."""


def retry(
    work: Callable[[], Result], *, action: str, place: object, backend: Backend, is_decoding: bool
) -> Result:
    """Run `work`, retrying transient failures. A `StoreError` names `action` and `place`."""
    tries, has_seen_damage = 0, False
    while True:
        try:
            return work()
        except StoreError:
            raise
        except (OSError, *TENSORSTORE_ERRORS) as error:
            failure = Failure.of(error)  # the error itself may repeat the credentials
        what = escape_unprintable(f"Cannot {action} in {place}: {redact(failure.message)}.")
        if failure.is_damage(is_decoding):
            if has_seen_damage:  # the first time, the network or a stale cache may be at fault
                raise damage_error(place, what)
            has_seen_damage = True
            continue
        tries += 1
        if (delay := backend.retry_delay(failure, tries)) is None:
            kind = DeniedError if failure.errno in (errno.EACCES, errno.EPERM) else StoreError
            raise kind(f"{what} {escape_unprintable(backend.remedy(failure))}")
        if tries == QUICK_TRIES + 1:
            log_message(f"trying again for up to {sum(RETRY_DELAYS):.0f} s. {what}")
        time.sleep(delay)


def wait_for(futures: "Sequence[ts.Future[Result]]", timeout: float | None = None) -> None:
    """Wait for every write, even after one has failed: dropping a future cancels its write."""
    errors = [future.exception(timeout) for future in futures]
    for error in errors:
        if error is not None:
            raise error


@stable
class Bucket:
    """One bucket of one service. It is pickled as its spec, which never holds a credential.

    Until the service has answered once, and again after an outage, requests give up quickly: a
    wrong address should not take minutes to report.
    """

    def __init__(self, spec: Json) -> None:
        self.spec = spec
        self.is_patient = False
        self._asks_for_region = False
        self.is_checked = False
        """Whether the service has been seen to honour conditional writes."""

    def __reduce__(self) -> tuple[object, ...]:
        learned = {"is_patient": self.is_patient, "_asks_for_region": self._asks_for_region}
        return Bucket, (self.spec,), learned

    def url(self, prefix: str) -> str:
        return f"{SCHEMES[self.spec['driver']]}://{self.spec['bucket']}/{prefix}".rstrip("/")

    def address(self, prefix: str) -> str | Json:
        """Return the value for `store=`: the URL if that is enough, and else the spec."""
        by_url = with_environment({name: self.spec[name] for name in ("driver", "bucket")})
        return self.url(prefix) if by_url == self.spec else {**self.spec, "path": prefix}

    @property
    def timeout(self) -> float:
        """The longest wait for a service that accepts a request and never answers."""
        return _PATIENT_SECONDS if self.is_patient else _QUICK_SECONDS

    @property
    def kv(self) -> ts.KvStore:
        spec = dict(self.spec)
        if self._asks_for_region:
            spec.pop("aws_region", None)
        return _open_bucket(json.dumps(spec), self.is_patient, "AWS_ACCESS_KEY_ID" in os.environ)

    def retry_delay(self, failure: Failure, tries: int) -> float | None:
        """Return the seconds to wait before another try, or `None` to give up.

        TensorStore has already retried transient errors. But while it is given a region, which is
        mostly just the machine's, it does not ask for the bucket's own.
        """
        if _is_wrong_region(failure) and tries == 1:
            self._asks_for_region = True
            return 0
        self.is_patient = False  # otherwise closing the store would wait out the outage again
        _open_bucket.cache_clear()  # a driver remembers that it has failed to find the region
        return None

    def remedy(self, failure: Failure) -> str:
        return f"{self._cause(failure)} {NOTHING_LOST}"

    def _cause(self, failure: Failure) -> str:
        code, http, name = failure.service_code, failure.http, self.spec["bucket"]
        service = f"The service at {self.spec.get('endpoint', self.url(''))}"
        if _is_wrong_region(failure):
            return "The bucket is in another region. Give its own, in AWS_REGION or as aws_region."
        if http == HTTPStatus.NOT_IMPLEMENTED:
            return f"{service} {NO_CONDITIONS}"
        if code == "RequestTimeTooSkewed":
            return "This machine's clock is too far from the service's. Set it right."
        if code == "QuotaExceeded" or http == HTTPStatus.INSUFFICIENT_STORAGE:
            return "The bucket is full. Free some space, or have its quota raised."
        if code == "EntityTooLarge" or http == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            return f"{service} takes no object of this size. Have its limit raised."
        if code in _BAD_TOKEN or failure.status in _REFUSED:
            where = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            where = where if self.spec["driver"] == "s3" else "GOOGLE_APPLICATION_CREDENTIALS"
            return (
                f"The credentials were refused. Check {where}, on every machine that takes part, "
                "that they have not expired, and that they may list, read, write and delete there."
            )
        if http == HTTPStatus.NOT_FOUND:
            return f"There is no bucket {name!r}. Create it, or check its name and the endpoint."
        if http == HTTPStatus.BAD_REQUEST:
            return (
                f"{service} rejects the request. Check the region, the endpoint, and whether the "
                "bucket requires a setting such as encryption."
            )
        if http in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
            return f"{service} is overloaded or unavailable. Wait, or use fewer workers."
        if failure.status in _DOWN or failure.is_connection_error:
            return f"{service} does not answer as it should. Check the address and the network."
        return "Check the bucket's name, its region and the endpoint."


def _is_wrong_region(failure: Failure) -> bool:
    redirects = (HTTPStatus.MOVED_PERMANENTLY, HTTPStatus.TEMPORARY_REDIRECT)
    return failure.http in redirects or failure.service_code in _WRONG_REGION


@functools.lru_cache(maxsize=16)
def _open_bucket(text: str, is_patient: bool, has_keys: bool) -> ts.KvStore:
    spec = json.loads(text)
    driver = spec["driver"]
    defaults: Json = {f"{driver}_request_retries": _PATIENT if is_patient else _QUICK}
    if driver == "s3":
        # Otherwise the driver compares by a HEAD request of its own, which is not atomic, and
        # would hide a service that ignores the condition.
        defaults["use_conditional_write"] = True
        if has_keys:  # the default chain would choose them too, after logging each file it lacks
            defaults["aws_credentials"] = {"type": "environment"}
    unset = {name: value for name, value in defaults.items() if name not in spec.get("context", {})}
    return ts.KvStore.open(unset | spec).result(_QUICK_SECONDS)


def redact(text: str) -> str:
    """Strip an error of credentials, and of the request and the reply, which can repeat them."""
    for secret in filter(None, map(os.environ.get, _SECRETS)):
        text = text.replace(secret, "…") if len(secret) > 7 else text
    return re.sub(r"\s*(\[\w+=|<\?xml|<Error|with body).*", "", text, flags=re.DOTALL)


def with_environment(spec: Json) -> Json:
    """Fill in the endpoint and the region from the environment, which TensorStore does not do."""
    if spec["driver"] != "s3":
        return spec
    for key, names in (
        ("endpoint", ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")),
        ("aws_region", ("AWS_REGION", "AWS_DEFAULT_REGION")),
    ):
        if key not in spec and (value := next(filter(None, map(os.environ.get, names)), None)):
            spec[key] = value
    if "endpoint" in spec:
        spec["endpoint"] = spec["endpoint"].rstrip("/")
        parts = urllib.parse.urlsplit(spec["endpoint"])
        if "@" in spec["endpoint"] or parts.scheme not in ("http", "https"):
            raise ValueError(
                "An endpoint is http://host:port or https://host, with no credentials in it."
            )
        spec.setdefault("aws_region", "us-east-1")
    return spec


class FileSystem:
    """The TensorStore context and the retry state of directories that have the same settings."""

    def __init__(self, settings: Json) -> None:
        self._settings = settings
        self._gave_up_at = -math.inf

    @functools.cached_property
    def context(self) -> ts.Context:
        return ts.Context({**_FILE_DEFAULTS, **self._settings})

    @property
    def has_lock_files(self) -> bool:
        """Whether a lock is a file, which outlasts a process that is killed."""
        return locking_mode(self._settings) == "lockfile"

    def retry_delay(self, failure: Failure, tries: int) -> float | None:
        """Return the seconds to wait before another try, or `None` to give up."""
        is_retried_by_tensorstore = (
            failure.errno == errno.EIO and "file_io_retries" in self._settings
        )
        if not _has_errno(failure, _TRANSIENT) or is_retried_by_tensorstore:
            return None
        # Otherwise closing the store would wait out the outage again, for each file.
        is_patient = time.monotonic() - self._gave_up_at > _FAIL_FAST_SECONDS
        if tries <= (len(RETRY_DELAYS) if is_patient else QUICK_TRIES):
            return RETRY_DELAYS[tries - 1]
        if is_patient:
            self._gave_up_at = time.monotonic()
        return None

    def remedy(self, failure: Failure) -> str:
        cause, step = self._cause(failure)
        return f"{cause} To go on, {step}. {NOTHING_LOST}"

    def _cause(self, failure: Failure) -> tuple[str, str]:
        for names, found in _ERRNO_REMEDIES.items():
            if _has_errno(failure, names):
                return found
        if failure.status == "DEADLINE_EXCEEDED" and self.has_lock_files:
            cause = "A process that was killed may have left its lock."
            return cause, "stop any other writer and delete that lock file"
        return "The store cannot be reached.", "check that path and its disk"


def shared_file_system(settings: Json) -> FileSystem:
    """Return the one `FileSystem` for these settings, so that its limits are process-wide."""
    return _cached_file_system(json.dumps(settings, sort_keys=True))


@functools.cache
def _cached_file_system(settings: str) -> FileSystem:
    return FileSystem(json.loads(settings))


def locking_mode(settings: Json) -> str:
    return str(settings.get("file_io_locking", {}).get("mode", "os"))


def _has_errno(failure: Failure, names: str) -> bool:
    # Codes are given by name, since not every system has each.
    return errno.errorcode.get(failure.errno or 0) in names.split()
