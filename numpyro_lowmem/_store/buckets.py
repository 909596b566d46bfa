"""Object stores: reaching one with bounded retries, and explaining its errors."""

import functools
import json
import os
import re
import urllib.parse
from http import HTTPStatus
from typing import Any

import tensorstore as ts

from .._pickles import stable
from .errors import NOTHING_LOST
from .failures import Failure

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
