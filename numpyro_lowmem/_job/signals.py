"""Holding back Ctrl-C and SIGTERM until the work so far is safe."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class DeferredSignals:
    """Inside the block, the first SIGINT or SIGTERM only sets `received`.

    The caller commits, leaves the block and calls `deliver`. A second Ctrl-C acts at once; a
    second SIGTERM does not, because job launchers often forward the one that they were sent.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # `None` is a handler installed from C, which could not be put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exc_info: object) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received is not None and number == signal.SIGINT:
            self.__exit__()
            signal.raise_signal(number)
        else:
            self.received = signal.Signals(number)

    def deliver(self) -> None:
        """Do what the signal would have done. Returns only if the user's own handler does."""
        number, self.received = self.received, None
        if number is not None:
            signal.raise_signal(number)
