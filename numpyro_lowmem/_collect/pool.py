"""Blocks that go round between the device and the writer, so their memory is allocated once."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax


class BlockPool:
    """Reusable device buffers for blocks. Safe across threads."""

    def __init__(self, new_block: Callable[[], list[jax.Array]]) -> None:
        self._new_block = new_block
        self._lent: dict[Future[Any], list[jax.Array]] = {}
        self._lock = threading.Lock()

    def take(self) -> list[jax.Array]:
        """A block that nothing reads any more, and that may be donated."""
        with self._lock:
            for written in self._lent:
                if written.done():
                    return self._lent.pop(written)
        return self._new_block()

    def give(self, block: list[jax.Array], written: Future[Any] | None) -> None:
        """Hand a block back, for use once `written` is done, or at once."""
        if written is None:
            written = Future()
            written.set_result(None)
        with self._lock:
            self._lent[written] = block
