"""Parsing what a user gives as `store=`: a path, a URL or a TensorStore kvstore spec."""

import os
import re
import urllib.request
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import tensorstore as ts

from .._runtime.messages import warn_or_log
from .._runtime.options import is_spec, spec_as_dict
from .._runtime.types import Json
from .backends import SCHEMES, Bucket, StorePath, locking_mode, redact, with_environment
from .errors import Failure

_Spec: TypeAlias = str | Mapping[str, object] | ts.KvStore.Spec | ts.KvStore


class ParsedAddress(NamedTuple):
    """The parts of a `Location`."""

    place: str
    """A directory's real path, or a prefix in the bucket."""
    bucket: Bucket | None
    file_settings: Json


def parse_address(store: StorePath) -> ParsedAddress:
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
    return ParsedAddress(_resolve_directory(text), None, {})


def _resolve_directory(text: str) -> str:
    if re.match("(s3|gs):/", text):
        raise ValueError(
            f"{text!r} would be a local directory: pathlib drops one of a URL's slashes. Give the "
            "URL as a str."
        )
    path = os.path.realpath(os.path.expanduser(text))
    if os.sep != "\\" and "\\" in path:
        # TensorStore would write to one directory, while our checks looked at another.
        raise ValueError(
            f"The store's path {path!r} has a backslash, which TensorStore takes for a separator "
            "and this system does not. Write it with '/', or choose a path without one."
        )
    return path


def _from_spec(store: _Spec) -> ParsedAddress:
    given = _as_json(store)
    if given.get("driver") == "file":
        return _from_file_spec(given)
    try:
        spec = ts.KvStore.Spec(given).to_json()
    except ValueError as error:
        message = redact(Failure.of(error).message)
        cause = re.sub(r"(Expected|, but received).*", "", message)
        raise ValueError(
            f"store is not a TensorStore kvstore spec: {cause}. An example: "
            '{"driver": "s3", "bucket": "name", "path": "run", "aws_region": "eu-west-1"}.'
        ) from None
    path = spec.pop("path", "")
    if spec["driver"] not in SCHEMES:
        raise _unsupported(f"the {spec['driver']!r} driver")
    if spec.get("use_conditional_write") is False:
        raise ValueError("A store needs conditional writes. Leave use_conditional_write out.")
    return ParsedAddress(_check_prefix(path), Bucket(with_environment(spec)), {})


def _from_file_spec(given: Json) -> ParsedAddress:
    # The path is parsed like a plain one, since TensorStore would refuse "./run.zarr".
    try:
        spec = ts.KvStore.Spec(given | {"path": ""}).to_json()
    except ValueError as error:
        raise ValueError(
            f"store is not a TensorStore kvstore spec: {Failure.of(error).message}. An example: "
            '{"driver": "file", "path": "run.zarr", "file_io_locking": {"mode": "lockfile"}}.'
        ) from None
    return ParsedAddress(
        _resolve_directory(os.fspath(given.get("path", ""))), None, _file_settings(spec)
    )


def _as_json(store: _Spec) -> Json:
    if isinstance(store, ts.KvStore):
        # An open bucket's context has TensorStore's own retries, which would replace ours.
        spec = store.spec().to_json()
        return store.spec(unbind_context=True).to_json() if spec["driver"] == "file" else spec
    return store.to_json() if isinstance(store, ts.KvStore.Spec) else spec_as_dict(store)


def _from_url(url: str) -> ParsedAddress:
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
    return ParsedAddress(_check_prefix(prefix), Bucket(spec), {})


def _check_prefix(path: str) -> str:
    parts = [part for part in path.split("/") if part]
    if {".", ".."} & set(parts):
        raise ValueError(f"A path in a bucket cannot have '.' or '..' in it, as {path!r} has.")
    return "/".join(parts)


def _unsupported(what: str) -> ValueError:
    return ValueError(
        f"Cannot use {what}: a store needs atomic conditional writes. Give a path, a file://, "
        's3:// or gs:// URL, or a kvstore spec with the "file", "s3" or "gcs" driver.'
    )


def _file_settings(spec: Json) -> Json:
    """Collect the settings of a spec of the "file" driver, direct or in its context."""
    context = spec.get("context", {})
    given = {name: value for name, value in context.items() if "#" not in name}
    given |= {name: value for name, value in spec.items() if name.startswith("file_io_")}
    # A setting may be the name of one in the context, and `{}` is a default.
    found = {name: context.get(x, {}) if isinstance(x, str) else x for name, x in given.items()}
    settings = {name: value for name, value in found.items() if value not in ({}, None)}
    if locking_mode(settings) == "non_atomic":
        warn_or_log(
            'With file_io_locking "non_atomic", a crash would destroy committed draws. The mode '
            '"none" is used instead, which also takes no locks.'
        )
        settings["file_io_locking"] = {"mode": "none"}
    return settings
