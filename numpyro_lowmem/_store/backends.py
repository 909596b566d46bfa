"""Reading what a user gives as `store=`: a path, a URL or a kvstore spec."""

import errno
import functools
import json
import math
import os
import re
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import tensorstore as ts

from .._pickles import stable
from .._runtime.messages import plain, say, warn_and_go_on
from .._runtime.options import is_spec, spec_as_dict
from .errors import NOTHING_LOST, TENSORSTORE_ERRORS, DeniedError, Failure, StoreError, damaged

SCHEMES = {"s3": "s3", "gcs": "gs"}
# The delays double up to the longest, so the patient retries outlast an outage of about 90 s.
_PATIENT = {"max_retries": 15, "initial_delay": "0.5s", "max_delay": "8s"}
_QUICK = {"max_retries": 3, "initial_delay": "0.25s", "max_delay": "1s"}
_PATIENT_SECONDS, _QUICK_SECONDS = 600.0, 20.0
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")

MOST_OBJECT_BYTES = {"s3": 5 * 2**30, "gcs": 5 * 2**40}
"""TensorStore sends an object in one request."""

_MOVED = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "InvalidRegion")
_BAD_TOKEN = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
_REFUSED = ("PERMISSION_DENIED", "UNAUTHENTICATED")
_DOWN = ("UNAVAILABLE", "ABORTED", "DEADLINE_EXCEEDED")
NO_CONDITIONS = (
    "does not honour conditional writes (If-Match and If-None-Match), without which two writers "
    "could corrupt a store. Use a service that does, or a file system."
)


@stable
class Bucket:
    """One bucket of one service. It is pickled as its spec, which never holds a credential.

    Until the service has answered once, and again after an outage, requests give up quickly: a
    wrong address should not take minutes to report.
    """

    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec = spec
        self.is_patient = False
        self._asks_for_region = False
        self.is_checked = False
        """Whether it has been seen to honour conditional writes."""

    def __reduce__(self) -> tuple[Any, ...]:
        learned = {"is_patient": self.is_patient, "_asks_for_region": self._asks_for_region}
        return Bucket, (self.spec,), learned

    def url(self, prefix: str) -> str:
        return f"{SCHEMES[self.spec['driver']]}://{self.spec['bucket']}/{prefix}".rstrip("/")

    def address(self, prefix: str) -> str | dict[str, Any]:
        """What `store=` takes to get here: the URL if that is enough, and else the spec."""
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
        return _open(json.dumps(spec), self.is_patient, "AWS_ACCESS_KEY_ID" in os.environ)

    def pause_after(self, failure: Failure, tries: int) -> float | None:
        """The seconds to wait before another try, or `None` to give up.

        TensorStore has retried what may pass. But while it is given a region, which is mostly just
        the machine's, it does not ask for the bucket's own.
        """
        if _is_elsewhere(failure) and tries == 1:
            self._asks_for_region = True
            return 0
        self.is_patient = False  # or closing the store would wait an outage out again
        _open.cache_clear()  # a driver remembers that it has failed to find the region
        return None

    def remedy(self, failure: Failure) -> str:
        return f"{self._cause(failure)} {NOTHING_LOST}"

    def _cause(self, failure: Failure) -> str:
        code, http, name = failure.service_code, failure.http, self.spec["bucket"]
        service = f"The service at {self.spec.get('endpoint', self.url(''))}"
        if _is_elsewhere(failure):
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
        if failure.status in _DOWN or failure.is_unconnected:
            return f"{service} does not answer as it should. Check the address and the network."
        return "Check the bucket's name, its region and the endpoint."


def _is_elsewhere(failure: Failure) -> bool:
    redirects = (HTTPStatus.MOVED_PERMANENTLY, HTTPStatus.TEMPORARY_REDIRECT)
    return failure.http in redirects or failure.service_code in _MOVED


@functools.lru_cache(maxsize=16)
def _open(text: str, is_patient: bool, has_keys: bool) -> ts.KvStore:
    spec = json.loads(text)
    driver = spec["driver"]
    defaults: dict[str, Any] = {f"{driver}_request_retries": _PATIENT if is_patient else _QUICK}
    if driver == "s3":
        # Otherwise the driver compares by a HEAD request of its own, which is not atomic, and
        # would hide a service that ignores the condition.
        defaults["use_conditional_write"] = True
        if has_keys:  # the default chain would choose them too, after logging each file it lacks
            defaults["aws_credentials"] = {"type": "environment"}
    unset = {name: value for name, value in defaults.items() if name not in spec.get("context", {})}
    return ts.KvStore.open(unset | spec).result(_QUICK_SECONDS)


def without_secrets(text: str) -> str:
    """A service's error, less the request and the reply, which can repeat the credentials."""
    for secret in filter(None, map(os.environ.get, _SECRETS)):
        text = text.replace(secret, "…") if len(secret) > 7 else text
    return re.sub(r"\s*(\[\w+=|<\?xml|<Error|with body).*", "", text, flags=re.DOTALL)


def with_environment(spec: dict[str, Any]) -> dict[str, Any]:
    """TensorStore takes credentials from the environment, but not the endpoint or the region."""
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


StorePath: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | ts.KvStore.Spec | ts.KvStore
Address = Path | str | dict[str, Any]
"""Where a store is, in a form that `store=` and `open_run` take."""


class Parsed(NamedTuple):
    place: str
    """A directory's real path, or a prefix in the bucket."""
    bucket: Bucket | None
    file_settings: dict[str, Any]


def parse_address(store: StorePath) -> Parsed:
    if isinstance(store, Mapping | ts.KvStore.Spec | ts.KvStore):
        return _from_spec(store)
    if not isinstance(store, str | os.PathLike):
        raise TypeError(f"store must be a path such as 'run.zarr', or a URL, not {store!r}.")
    text = os.fspath(store)
    if not text.strip():
        raise ValueError("store is empty. Give a path such as 'run.zarr', or None.")
    if text.lower().startswith("file://"):
        text = urllib.request.url2pathname(text[len("file://") :].removeprefix("localhost"))
    elif is_spec(text):
        return _from_spec(text)
    elif re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", text):
        return _from_url(text)
    return Parsed(_directory(text), None, {})


def _directory(text: str) -> str:
    if re.match("(s3|gs):/", text):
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
    return path


def _from_spec(store: str | Mapping[str, Any] | ts.KvStore.Spec | ts.KvStore) -> Parsed:
    given = _as_json(store)
    if given.get("driver") == "file":
        return _from_file_spec(given)
    try:
        spec = ts.KvStore.Spec(given).to_json()
    except ValueError as error:
        words = without_secrets(Failure.of(error).words)
        cause = re.sub(r"(Expected|, but received).*", "", words)
        raise ValueError(
            f"store is not a TensorStore kvstore spec: {cause}. An example: "
            '{"driver": "s3", "bucket": "name", "path": "run", "aws_region": "eu-west-1"}.'
        ) from None
    path = spec.pop("path", "")
    if spec["driver"] not in SCHEMES:
        raise _unsupported(f"the {spec['driver']!r} driver")
    if spec.get("use_conditional_write") is False:
        raise ValueError("A store needs conditional writes. Leave use_conditional_write out.")
    return Parsed(_checked_prefix(path), Bucket(with_environment(spec)), {})


def _from_file_spec(given: dict[str, Any]) -> Parsed:
    """Its path may be whatever a plain one may. TensorStore would refuse "./run.zarr"."""
    try:
        spec = ts.KvStore.Spec(given | {"path": ""}).to_json()
    except ValueError as error:
        raise ValueError(
            f"store is not a TensorStore kvstore spec: {Failure.of(error).words}. An example: "
            '{"driver": "file", "path": "run.zarr", "file_io_locking": {"mode": "lockfile"}}.'
        ) from None
    return Parsed(_directory(os.fspath(given.get("path", ""))), None, settings_in(spec))


def _as_json(store: str | Mapping[str, Any] | ts.KvStore.Spec | ts.KvStore) -> Any:
    if isinstance(store, ts.KvStore):
        # An open bucket's context has TensorStore's own retries, which would replace ours.
        spec = store.spec().to_json()
        return store.spec(unbind_context=True).to_json() if spec["driver"] == "file" else spec
    return store.to_json() if isinstance(store, ts.KvStore.Spec) else spec_as_dict(store)


def _from_url(url: str) -> Parsed:
    scheme, _, rest = url.partition("://")
    driver = next((name for name, own in SCHEMES.items() if own == scheme.lower()), None)
    if driver is None:
        raise _unsupported(f"a {scheme}:// store")
    bucket, _, prefix = rest.partition("/")
    if re.match(r"[^/]*[:@]", rest):
        raise ValueError(
            f"A store's URL is {scheme}://bucket/path. Put credentials in the environment, and an "
            "endpoint in AWS_ENDPOINT_URL or in a kvstore spec."
        )
    try:
        ts.KvStore.Spec({"driver": driver, "bucket": bucket})
    except ValueError:
        raise ValueError(
            f"{bucket!r} is not a valid name for a bucket. A store's URL is {scheme}://bucket/path."
        ) from None
    spec = with_environment({"driver": driver, "bucket": bucket})
    return Parsed(_checked_prefix(prefix), Bucket(spec), {})


def _checked_prefix(path: str) -> str:
    parts = [part for part in path.split("/") if part]
    if {".", ".."} & set(parts):
        raise ValueError(f"A path in a bucket cannot have '.' or '..' in it, as {path!r} has.")
    return "/".join(parts)


def _unsupported(what: str) -> ValueError:
    return ValueError(
        f"Cannot use {what}: a store needs atomic conditional writes. Give a path, a file://, "
        's3:// or gs:// URL, or a kvstore spec with the "file", "s3" or "gcs" driver.'
    )


Result = TypeVar("Result")


class Backend(Protocol):
    """A bucket or a file system."""

    def pause_after(self, failure: Failure, tries: int) -> float | None:
        """The seconds to wait before another try, or `None` to give up."""

    def remedy(self, failure: Failure) -> str: ...


def retrying(
    work: Callable[[], Result], *, action: str, place: object, medium: Backend, is_decoding: bool
) -> Result:
    """The result of `work`, or a `StoreError` that says that it cannot `action` in `place`."""
    tries, has_seemed_damaged = 0, False
    while True:
        try:
            return work()
        except StoreError:
            raise
        except (OSError, *TENSORSTORE_ERRORS) as error:
            failure = Failure.of(error)  # the error itself may repeat the credentials
        what = plain(f"Cannot {action} in {place}: {without_secrets(failure.words)}.")
        if failure.is_damage(is_decoding):
            if has_seemed_damaged:  # once, it may have been the network or a stale cache
                raise damaged(place, what)
            has_seemed_damaged = True
            continue
        tries += 1
        if (pause := medium.pause_after(failure, tries)) is None:
            kind = DeniedError if failure.errno in (errno.EACCES, errno.EPERM) else StoreError
            raise kind(f"{what} {plain(medium.remedy(failure))}")
        if tries == QUICK_TRIES + 1:
            say(f"trying again for up to {sum(PAUSES):.0f} s. {what}")
        time.sleep(pause)


def wait_for(futures: list[Any], timeout: float | None = None) -> None:
    """Wait for every write, even after one has failed: dropping a future cancels its write."""
    errors = [future.exception(timeout) for future in futures]
    for error in errors:
        if error is not None:
            raise error
