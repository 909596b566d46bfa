"""Ctrl-C, SIGTERM and forks: the events that can interrupt or copy a running process.

Signals are deferred until the work is safe. `KeyboardInterrupt` can be raised between any two
instructions, even in a `finally` or an `__exit__`, and a notebook then keeps every frame alive in
its traceback. So neither unwinding nor garbage collection can be trusted to release a store. The
signal's handler does that itself, before it raises. Python handles signals in the main thread
alone, so in other threads none of this has an effect.

A fork copies the locks of JAX's and TensorStore's thread pools, but not their threads. If the
parent had started either library, the child refuses to use it, where it would hang or abort.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Literal, Self

Cleanup = Callable[[BaseException], None]
"""Takes the exception that a signal is about to raise. It may interrupt any of the main thread."""
Library = Literal["JAX", "TensorStore"]

_deferrals: list["DeferredSignals"] = []
_cleanups: dict[Cleanup, bool] = {}
"""Whether each cleanup keeps our handler installed. It does not once the user has set another."""
_started: set[Library] = set()
_inherited: set[Library] = set()


class DeferredSignals:
    """Inside the block, the first SIGINT or SIGTERM only sets `received`.

    The caller commits, leaves the block and calls `deliver`. A second Ctrl-C acts at once; a
    second SIGTERM does not, because job launchers often forward the one that they were sent.
    """

    def __init__(self, defers_exit: bool = True) -> None:
        """Unless `defers_exit`, a signal that has no handler still ends the process at once."""
        self.received: signal.Signals | None = None
        self.defers_exit = defers_exit

    def __enter__(self) -> Self:
        if _is_main_thread():
            _update_handlers(entering=self)
            _deferrals.append(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self in _deferrals:
            _deferrals.remove(self)
            _update_handlers()

    def deliver(self) -> None:
        """Raise the deferred signal, if any. This returns only if the user's handler does."""
        number, self.received = self.received, None
        if number is not None:
            signal.raise_signal(number)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer the first Ctrl-C until the end of a short block."""
    deferred = DeferredSignals(defers_exit=False)
    try:
        with deferred:
            yield
    finally:
        deferred.deliver()


def add_cleanup(cleanup: Cleanup) -> None:
    """Call `cleanup` once if a signal raises an exception. The latest added runs first."""
    if _is_main_thread():
        _cleanups.pop(cleanup, None)
        _update_handlers(adding=cleanup)


def remove_cleanup(cleanup: Cleanup) -> None:
    """Undo `add_cleanup`. It may be called from any thread, and more than once."""
    _cleanups.pop(cleanup, None)
    if _is_main_thread():
        _update_handlers()


class _Handler:
    """Wraps a signal's previous handler, which it calls unless the signal is deferred."""

    def __init__(self, previous: Callable[[int, FrameType | None], object] | int) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_repeat = number == signal.SIGINT and any(each.received for each in _deferrals)
        if _deferrals and not is_repeat:
            _deferrals[-1].received = signal.Signals(number)
        elif not callable(self.previous):
            signal.signal(number, self.previous)
            signal.raise_signal(number)
        else:
            try:
                self.previous(number, frame)
            except BaseException as error:
                _clean_up(error)
                raise


def _clean_up(error: BaseException) -> None:
    while _deferrals:  # their blocks are being left, perhaps without a call of `__exit__`
        _deferrals.pop().received = None
    try:
        while _cleanups:
            cleanup = next(reversed(_cleanups))
            cleanup(error)  # it stays listed meanwhile, in case of another Ctrl-C
            _cleanups.pop(cleanup, None)
    finally:
        _update_handlers()


def _update_handlers(
    entering: DeferredSignals | None = None, adding: Cleanup | None = None
) -> None:
    """Install our handlers while they are needed, and restore the previous ones afterwards."""
    if not isinstance(signal.getsignal(signal.SIGINT), _Handler):
        for cleanup in list(_cleanups):
            _cleanups[cleanup] = False
    if adding is not None:
        _cleanups[adding] = True
    deferrals = [*_deferrals, entering] if entering else _deferrals
    for number in (signal.SIGINT, signal.SIGTERM):
        current = signal.getsignal(number)
        own = current.previous if isinstance(current, _Handler) else current
        if own is None or own is signal.SIG_IGN:  # a handler from C could not be restored
            continue
        # Only a Python handler raises. Replacing the default would make an exit wait for XLA.
        is_needed = any(each.defers_exit for each in deferrals) or (
            callable(own) and any([*deferrals, *_cleanups.values()])
        )
        if is_needed != isinstance(current, _Handler):
            signal.signal(number, _Handler(own) if is_needed else own)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def is_broken_by_fork(library: Library) -> bool:
    """Return whether this process was forked from one that had started the library."""
    return library in _inherited


def require_not_forked(library: Library) -> None:
    """Record that the library is in use, or raise if a fork has made it unusable."""
    if is_broken_by_fork(library):
        raise RuntimeError(
            f"This process was forked from one that had used {library}, which cannot work after a "
            'fork. Start processes with multiprocessing.get_context("spawn"), or use threads.'
        )
    _started.add(library)


def _before_fork() -> None:
    """Record whether JAX has started, which it may have done without this package."""
    if "jax" in sys.modules and "JAX" not in _started:
        from .._upstream import jax_has_started

        if jax_has_started():
            _started.add("JAX")


def _after_fork() -> None:
    _inherited.update(_started)
    _cleanups.clear()  # the stores are the parent's


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
