"""The stores that `options(store=...)` gives to calls, in their order."""

import itertools
import os


class StoreSequence:
    """A directory, and how many calls have had a store under it."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        name = os.fspath(directory)
        if not name.strip():
            raise ValueError('store must name a directory, such as "runs", and it is empty.')
        self.directory = name if "://" in name else os.path.abspath(os.path.expanduser(name))
        self._numbers = itertools.count()

    def next_name(self, kind: str) -> str:
        return f"{next(self._numbers):03}-{kind}.zarr"
