"""`ScopedPatch`: a change to JAX that is in place only while a call needs it."""

import contextlib
import threading
from collections.abc import Callable, Iterator

_lock = threading.RLock()


class ScopedPatch:
    """Applies a patch when the first thread asks for it, and undoes it after the last."""

    def __init__(self, patch: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._patch, self._undo = patch, contextlib.ExitStack()
        self._users: set[object] = set()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        user = object()
        try:
            with _lock:
                if not self._users:
                    self._undo.enter_context(self._patch())
                self._users.add(user)
            yield
        finally:
            with _lock:
                self._users.discard(user)
                if not self._users:
                    self._undo.close()
