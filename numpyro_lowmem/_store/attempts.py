"""Repeating what may yet succeed, and raising the rest with its remedy."""

import errno
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from .._runtime.messages import plain, say
from .buckets import without_secrets
from .errors import DeniedError, StoreError, damaged
from .failures import TENSORSTORE_ERRORS, Failure
from .file_systems import PAUSES, QUICK_TRIES

Result = TypeVar("Result")


class Medium(Protocol):
    """A bucket or a file system."""

    def pause_after(self, failure: Failure, tries: int) -> float | None:
        """The seconds to wait before another try, or `None` to give up."""

    def remedy(self, failure: Failure) -> str: ...


def retrying(
    work: Callable[[], Result], *, action: str, place: object, medium: Medium, is_decoding: bool
) -> Result:
    """The result of `work`, or a `StoreError` that says that it cannot `action` in `place`."""
    tries, has_seemed_damaged = 0, False
    while True:
        try:
            return work()
        except StoreError:
            raise
        except (OSError, *TENSORSTORE_ERRORS) as error:
            failure = Failure.of(error)  # the error itself may repeat the credentials
        what = plain(f"Cannot {action} in {place}: {without_secrets(failure.words)}.")
        if failure.is_damage(is_decoding):
            if has_seemed_damaged:  # once, it may have been the network or a stale cache
                raise damaged(place, what)
            has_seemed_damaged = True
            continue
        tries += 1
        if (pause := medium.pause_after(failure, tries)) is None:
            kind = DeniedError if failure.errno in (errno.EACCES, errno.EPERM) else StoreError
            raise kind(f"{what} {plain(medium.remedy(failure))}")
        if tries == QUICK_TRIES + 1:
            say(f"trying again for up to {sum(PAUSES):.0f} s. {what}")
        time.sleep(pause)


def wait_for(futures: list[Any], timeout: float | None = None) -> None:
    """Wait for every write, even after one has failed: dropping a future cancels its write."""
    errors = [future.exception(timeout) for future in futures]
    for error in errors:
        if error is not None:
            raise error
