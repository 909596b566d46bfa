"""Whether several threads may run a compiled program at once."""

import contextlib
import threading

import jax

from .census import Census

_factorising = threading.RLock()


def can_deadlock(census: Census) -> bool:
    """Whether two calls of the program at once can wait for each other for ever.

    A factorisation of a batch blocks one of XLA's threads until the others have done its parts.
    """
    return census.decomposes_batches and jax.__version_info__ < (0, 12)


def why_not_in_threads(census: Census) -> str | None:
    """The reason, if there is one, to run the program in only one thread."""
    if census.calls_python:
        return (
            "the model calls back into Python (as pure_callback, jax.debug.callback and "
            "equinox.error_if do), and that code may not be safe in several threads"
        )
    if can_deadlock(census):
        return (
            "the model factorises batches of matrices, and before JAX 0.12 two threads that do "
            "so at once can wait for each other for ever"
        )
    return None


def deadlock_guard(census: Census) -> contextlib.AbstractContextManager[object]:
    """Return a lock to hold until a call of the program has finished, if it can deadlock.

    The whole process shares it, since an executor's or Dask's threads are not ours to limit.
    """
    return _factorising if can_deadlock(census) else contextlib.nullcontext()
