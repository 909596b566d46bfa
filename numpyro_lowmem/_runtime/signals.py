"""Ctrl-C and SIGTERM: holding them back until the work is safe, and cleaning up when they act.

`KeyboardInterrupt` can be raised between any two instructions, those of a `finally` or an
`__exit__` included, and a notebook then keeps every frame alive in its traceback. So neither
unwinding nor garbage collection can be trusted to release a store. The signal's handler does that
itself, before the exception starts on its way.

Python handles signals in the main thread alone. In any other, nothing here has an effect.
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
"""Given what a signal is about to raise. It may be called at any point of the main thread."""

_deferrals: list["DeferredSignals"] = []
_cleanups: dict[Cleanup, bool] = {}
"""For each, whether it keeps our handler in place: not once the user has set another."""


class DeferredSignals:
    """Inside the block, the first SIGINT or SIGTERM only sets `received`.

    The caller commits, leaves the block and calls `deliver`. A second Ctrl-C acts at once; a
    second SIGTERM does not, because job launchers often forward the one that they were sent.
    """

    def __init__(self, defers_exit: bool = True) -> None:
        """Without `defers_exit`, a signal that has no handler still ends the process at once."""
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
        """Do what the signal would have done. Returns only if the user's own handler does."""
        number, self.received = self.received, None
        if number is not None:
            signal.raise_signal(number)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off the first Ctrl-C until the end of a short block."""
    deferred = DeferredSignals(defers_exit=False)
    try:
        with deferred:
            yield
    finally:
        deferred.deliver()


def add_cleanup(cleanup: Cleanup) -> None:
    """Call `cleanup`, once, if a signal raises an exception. The latest one added comes first."""
    if _is_main_thread():
        _cleanups.pop(cleanup, None)
        _update_handlers(adding=cleanup)


def remove_cleanup(cleanup: Cleanup) -> None:
    """Undo `add_cleanup`, if need be, from any thread."""
    _cleanups.pop(cleanup, None)
    if _is_main_thread():
        _update_handlers()


class _Handler:
    """Stands in front of a signal's own handler. With nothing to do, it passes the signal on."""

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
            cleanup(error)  # it stays listed meanwhile, for a further Ctrl-C
            _cleanups.pop(cleanup, None)
    finally:
        _update_handlers()


def _update_handlers(
    entering: DeferredSignals | None = None, adding: Cleanup | None = None
) -> None:
    """Have our handler in place for just as long as it is needed."""
    if not isinstance(signal.getsignal(signal.SIGINT), _Handler):
        for cleanup in list(_cleanups):
            _cleanups[cleanup] = False
    if adding is not None:
        _cleanups[adding] = True
    deferrals = [*_deferrals, entering] if entering else _deferrals
    for number in (signal.SIGINT, signal.SIGTERM):
        current = signal.getsignal(number)
        own = current.previous if isinstance(current, _Handler) else current
        if own is None or own is signal.SIG_IGN:  # one from C could not be put back
            continue
        # Only a handler in Python raises. Ours in place of none would wait for XLA to return.
        is_needed = any(each.defers_exit for each in deferrals) or (
            callable(own) and any([*deferrals, *_cleanups.values()])
        )
        if is_needed != isinstance(current, _Handler):
            signal.signal(number, _Handler(own) if is_needed else own)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_cleanups.clear)  # the stores are the parent's


# Refusing to work in a forked child, where JAX would hang and TensorStore would abort.
#
# Both keep pools of threads, and a fork copies their locks but not their threads. A child is safe
# as
# long as its parent had not started the library in question.

Library = Literal["JAX", "TensorStore"]

_started: set[Library] = set()
_inherited: set[Library] = set()


def is_unusable(library: Library) -> bool:
    """Whether this process was forked from one that had started the library."""
    return library in _inherited


def require_own_threads(library: Library) -> None:
    """Call this before using the library."""
    if is_unusable(library):
        raise RuntimeError(
            f"This process was forked from one that had used {library}, which cannot work after a "
            'fork. Start processes with multiprocessing.get_context("spawn"), or use threads.'
        )
    _started.add(library)


def _note_jax() -> None:
    """The parent may have used JAX without this package."""
    if "jax" in sys.modules and "JAX" not in _started:
        from .._upstream import jax_has_started

        if jax_has_started():
            _started.add("JAX")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_jax, after_in_child=lambda: _inherited.update(_started))
