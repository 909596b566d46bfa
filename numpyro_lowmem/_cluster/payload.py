"""What all the tasks of a call share, as the bytes that each worker is sent once."""

import io
import pickle
from typing import Any, Protocol

import cloudpickle
import numpy as np

from .._runtime.stored_arrays import by_path
from .._store.temporary import pickling_for_workers


class Work(Protocol):
    """What all the tasks of a call share. It is pickled once."""

    def prepare(self) -> Any:
        """Called once in each worker's process. Its tasks share the result."""


class _MapsByPath(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        reduced = by_path(value) if isinstance(value, np.ndarray) else None
        return reduced or super().reducer_override(value)


def pickled(work: Work, parts: dict[str, Any], maps_by_path: bool) -> bytes:
    """`parts` names what the user put into `work`, for the error if it cannot be pickled."""

    def dumps(value: Any) -> bytes:
        with io.BytesIO() as file, pickling_for_workers():
            pickler = _MapsByPath if maps_by_path else cloudpickle.Pickler
            pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
            return file.getvalue()

    try:
        return dumps(work)
    except MemoryError:
        raise
    except Exception as error:
        culprit = "the call"
        for name, part in reversed(parts.items()):
            try:
                dumps(part)
            except Exception:
                culprit = name
        raise TypeError(
            f"Cannot send {culprit} to the executor's workers, as it cannot be pickled: {error}. "
            "Keep locks, open files and connections out of it and out of the globals that it "
            "uses, or move the model to a module that the workers can import."
        ) from error
