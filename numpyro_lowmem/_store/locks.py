"""Lock files, which a spec may choose for a file system that has no locks of its own."""

import re
import time

from .._runtime.messages import say
from .location import Location

_OURS = re.compile(r"(.*/)?((zarr|writer|manifest)\.json|commit-\d+|c([./]\d+)*)\.__lock")


def break_dead_locks(location: Location, seconds: float) -> None:
    """Delete those of a writer that was killed, each of which would block its file for good.

    A worker may outlive its client, so a lock is dead only if it stands still for `seconds`.
    """
    if not location.file_system.has_lock_files:
        return
    locks = filter(_OURS.fullmatch, location.files_in(""))
    still = {key: stamp for key in locks if (stamp := location.stamp_of(key))}
    if still:
        say(f"checking for up to {seconds:.0f} s whether the lock files in {location} are in use")
    deadline = time.monotonic() + seconds
    while still and time.monotonic() < deadline:
        time.sleep(seconds / 50)
        still = {key: stamp for key, stamp in still.items() if location.stamp_of(key) == stamp}
    location.delete(list(still))
