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
        name = (
            json.dumps(dict(directory)) if isinstance(directory, Mapping) else os.fspath(directory)
        )
        if not name.strip():
            raise ValueError('store must name a directory, such as "runs", and it is empty.')
        is_path = "://" not in name and not re.match(r'\s*\{\s*"', name)
        self.directory = os.path.abspath(os.path.expanduser(name)) if is_path else name
        self._numbers = itertools.count()

    def next_name(self, kind: str) -> str:
        return f"{next(self._numbers):03}-{kind}.zarr"
