"""Object stores: naming one, reaching it with bounded retries, and explaining its errors."""

import functools
import json
import os
import re
import urllib.parse
import uuid
from collections.abc import Mapping
from typing import Any

import tensorstore as ts

from .._pickles import stable
from .errors import StoreError

_SCHEMES = {"s3": "s3", "gcs": "gs"}
# The delays double up to the longest, so the patient retries outlast an outage of about 90 s.
_PATIENT = {"max_retries": 15, "initial_delay": "0.5s", "max_delay": "8s"}
_QUICK = {"max_retries": 3, "initial_delay": "0.25s", "max_delay": "1s"}
_PATIENT_SECONDS, _QUICK_SECONDS = 600.0, 20.0
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")

_REFUSED = (
    "PERMISSION_DENIED",
    "UNAUTHENTICATED",
    "AccessDenied",
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "ExpiredToken",
)
_NO_BUCKET = ("NoSuchBucket", "bucket does not exist")
_DOWN = ("UNAVAILABLE", "ABORTED", "DEADLINE_EXCEEDED", "retry attempts failed", "CURL error")


@stable
class Bucket:
    """One bucket of one service. It is pickled as its spec, which never holds a credential.

    Until the service has answered once, and again after an outage, requests give up quickly: a
    wrong address should not take minutes to report.
    """

    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec = spec
        self.is_patient = False
        self._is_checked = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Bucket, (self.spec,), {"is_patient": self.is_patient}

    def url(self, prefix: str) -> str:
        return f"{_SCHEMES[self.spec['driver']]}://{self.spec['bucket']}/{prefix}".rstrip("/")

    def address(self, prefix: str) -> str | dict[str, Any]:
        """What `store=` takes to get here: the URL if that is enough, and else the spec."""
        url = self.url(prefix)
        return url if _from_url(url)[0] == self.spec else {**self.spec, "path": prefix}

    @property
    def timeout(self) -> float:
        """The longest wait for a service that accepts a request and never answers."""
        return _PATIENT_SECONDS if self.is_patient else _QUICK_SECONDS

    @property
    def kv(self) -> ts.KvStore:
        return _open(json.dumps(self.spec), self.is_patient, "AWS_ACCESS_KEY_ID" in os.environ)

    def require_conditional_writes(self, prefix: str) -> None:
        """Refuse a service that would let two writers commit."""
        if self._is_checked:
            return
        kv, key = self.kv, f"{prefix}/probe-{uuid.uuid4().hex}"

        def write(value: bytes, if_equal: bytes) -> bytes:
            return kv.write(key, value, if_equal=if_equal).result(self.timeout).generation

        absent = kv.read(key).result(self.timeout).stamp.generation
        try:
            first = write(b"1", absent)
            is_sound = bool(first and not write(b"2", absent) and write(b"3", first))
            is_sound = is_sound and not write(b"4", first)
        except ValueError as error:
            if not re.search("NotImplemented|UNIMPLEMENTED|501", str(error)):
                raise
            is_sound = False
        kv.write(key, None).result(self.timeout)
        if not is_sound:
            raise StoreError(
                f"The service behind {self.url('')} does not honour conditional writes (If-Match "
                "and If-None-Match), without which two writers could corrupt a store. Use a "
                "service that does, or a file system."
            )
        self._is_checked = True

    def remedy(self, text: str) -> str | None:
        """What to do about an error, if it is the service's and not the store's."""
        if any(sign in text for sign in _NO_BUCKET):
            return f"There is no bucket {self.spec['bucket']!r}. Create it, or check its name."
        if any(sign in text for sign in _REFUSED):
            where = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            where = where if self.spec["driver"] == "s3" else "GOOGLE_APPLICATION_CREDENTIALS"
            return (
                f"The credentials were refused. Check {where}, on every machine that takes part, "
                "and that they may list, read, write and delete there."
            )
        if any(sign in text for sign in _DOWN):
            self.is_patient = False  # or closing the store would wait the outage out again
            return (
                f"The service at {self.spec.get('endpoint', self.url(''))} does not answer. Check "
                "the address and the network. What was committed is safe: when it is back, run "
                'again with if_exists="resume".'
            )
        return None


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


def parse_remote(store: Any) -> tuple[Bucket, str] | str:
    """The bucket and the prefix of a URL or a kvstore spec, or the path of a spec for files."""
    if isinstance(store, str) and not store.lstrip().startswith("{"):
        spec, prefix = _from_url(store)
        return Bucket(spec), prefix
    try:
        if isinstance(store, ts.KvStore):
            store = store.spec(retain_context=False)
        elif not isinstance(store, ts.KvStore.Spec):
            store = ts.KvStore.Spec(
                dict(store) if isinstance(store, Mapping) else json.loads(store)
            )
        spec = store.to_json()
    except ValueError as error:
        cause = re.sub(r"(Expected|, but received).*", "", without_secrets(str(error)))
        raise ValueError(
            f"store is not a TensorStore kvstore spec: {cause}. An example: "
            '{"driver": "s3", "bucket": "name", "path": "run", "aws_region": "eu-west-1"}.'
        ) from None
    path = spec.pop("path", "")
    if spec["driver"] == "file":
        return str(path)
    if spec["driver"] not in _SCHEMES:
        raise _unsupported(f"the {spec['driver']!r} driver")
    if spec.get("use_conditional_write") is False:
        raise ValueError("A store needs conditional writes. Leave use_conditional_write out.")
    return Bucket(_with_environment(spec)), _checked_prefix(path)


def _from_url(url: str) -> tuple[dict[str, Any], str]:
    scheme, _, rest = url.partition("://")
    driver = next((name for name, own in _SCHEMES.items() if own == scheme.lower()), None)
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
    return _with_environment({"driver": driver, "bucket": bucket}), _checked_prefix(prefix)


def _with_environment(spec: dict[str, Any]) -> dict[str, Any]:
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
