"""The stores that `options(store=...)` gives to calls, in their order."""

import itertools
import json
import os
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

StoreDirectory: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]


class StoreSequence:
    """A directory, and how many calls have had a store under it."""

    def __init__(self, directory: StoreDirectory) -> None:
        self.directory = _absolute(directory)
        self._numbers = itertools.count()

    def next_name(self, kind: str) -> str:
        return f"{next(self._numbers):03}-{kind}.zarr"


def is_spec(text: str) -> bool:
    """Whether it is JSON, and not a path or a URL."""
    return re.match(r'\s*\{\s*"', text) is not None


def spec_as_dict(spec: str | Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(spec) if isinstance(spec, str) else spec)
    except json.JSONDecodeError as error:
        raise ValueError(f"store is not a TensorStore kvstore spec in JSON: {error}.") from None


def _absolute(directory: StoreDirectory) -> str | dict[str, Any]:
    """A script may change its working directory between the calls."""
    given = directory if isinstance(directory, Mapping) else os.fspath(directory)
    if not isinstance(given, str) or is_spec(given):
        spec = spec_as_dict(given)
        is_local = spec.get("driver") == "file"
        return spec | {"path": _absolute(spec.get("path", ""))} if is_local else spec
    if not given.strip():
        raise ValueError('store must name a directory, such as "runs", and it is empty.')
    return given if "://" in given else os.path.abspath(os.path.expanduser(given))
