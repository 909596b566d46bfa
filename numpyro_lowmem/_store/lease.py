"""One writer at a time.

File locks do not reach across the nodes of many clusters, so the claim is a file that names its
process and that a thread rewrites every few seconds. On the same machine, the process is looked
up. From another, the claim is watched, and taken over if it stands still.
"""

import contextlib
import functools
import json
import os
import queue
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from .._runtime.messages import plain, say
from .._runtime.signals import add_cleanup, remove_cleanup, uninterrupted
from .errors import ReplacedError, StoreError
from .location import Location
from .manifest import PRIVATE, Catalog, count, parse_json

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


CLAIM_KEY = f"{PRIVATE}/writer.json"
HEARTBEAT_SECONDS = 3.0
LEASE_SECONDS = 15.0
# A claim this old is dead even by a badly set clock.
_STALE_SECONDS = 600.0
# How long Ctrl-C waits for a store that does not answer. The release then goes on behind it.
_INTERRUPT_SECONDS = 2.0

_held: set[str] = set()


class FencingToken:
    """The right to write for as long as a claim with this token stands."""

    def __init__(self, location: Location, claim_token: str) -> None:
        self.token = uuid.uuid4().hex
        """What its commits are signed with."""
        self.location, self._claim_token = location, claim_token

    def is_valid(self) -> bool:
        return self._own_generation() is not None

    def has_store(self) -> bool:
        return Catalog.read(self.location) is not None

    def check(self) -> None:
        """Raise if another writer has taken over."""
        if not self.is_valid():
            raise replaced(self.location)

    def should_stop(self) -> bool:
        """Whether the claim has gone, or its holder asks for a commit and no more work."""
        holder = _parse(self.location.read(CLAIM_KEY))
        return holder is None or holder["token"] != self._claim_token or holder["stop"]

    def _own_generation(self) -> bytes | None:
        raw, generation = self.location.read_versioned(CLAIM_KEY)
        holder = _parse(raw)
        return generation if holder is not None and holder["token"] == self._claim_token else None


class Lease(FencingToken):
    """The right to write to a store, from construction until `release` or an interrupt."""

    interrupt: BaseException | None = None
    """What a signal raised, if that has ended the claim."""

    def __init__(self, location: Location) -> None:
        super().__init__(location, "")
        self._claim_token = self.token
        self._stop, self._rewriting = False, threading.Lock()
        # Unlike an `Event`, it may be used by a signal's handler in the middle of another use.
        self._released: queue.SimpleQueue[None] = queue.SimpleQueue()
        raw, generation = location.read_versioned(CLAIM_KEY)
        holder = _parse(raw)
        if holder is not None and _is_alive(holder, location):
            raise _refusal(location, holder)
        break_dead_locks(location, LEASE_SECONDS)
        self._heart = threading.Thread(target=self._beat, name="lowmem-claim", daemon=True)
        try:
            with uninterrupted():
                add_cleanup(self._on_interrupt)
                _held.add(self.token)
                self._heart.start()
                if not location.write(CLAIM_KEY, self._describe(), if_equal=generation):
                    raise _refusal(location, _parse(location.read(CLAIM_KEY)))
        except BaseException:
            self.release()
            raise

    def check(self) -> None:
        # Python drops an exception that is raised in a finalizer, and the call then goes on.
        if self.interrupt is not None:
            raise self.interrupt
        super().check()

    def ask_to_stop(self, stop: bool) -> None:
        """Tell those who write under this claim to commit and stop, or take that back."""
        self._stop = stop
        self._rewrite(self._describe)

    def release(self) -> None:
        """Let the store go. It may be called again, and from any thread."""
        self._released.put(None)
        if self._heart.is_alive() and self._heart is not threading.current_thread():
            self._heart.join(None if self.interrupt is None else _INTERRUPT_SECONDS)
        _held.discard(self.token)
        remove_cleanup(self._on_interrupt)

    def _on_interrupt(self, error: BaseException) -> None:
        self.interrupt = error
        self.release()

    def _describe(self) -> bytes:
        holder = {
            "token": self.token,
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
            "time": time.time(),
            "stop": self._stop,
        }
        return json.dumps(holder).encode()

    def _rewrite(self, value: Callable[[], bytes | None]) -> None:
        # A failure needs no report: the writer meets the same fault, and the claim expires.
        with self._rewriting, contextlib.suppress(StoreError):
            if generation := self._own_generation():
                self.location.write(CLAIM_KEY, value(), if_equal=generation)

    def _beat(self) -> None:
        """Renew the claim, and in the end remove it: no signal can interrupt this thread."""
        while True:
            try:
                self._released.get(timeout=HEARTBEAT_SECONDS)
                break
            except queue.Empty:
                self._rewrite(self._describe)
        # S3 has no atomic conditional delete, which could remove a successor's claim.
        self._rewrite(lambda: None if self.location.bucket is None else b"{}")


def has_writer(location: Location) -> bool:
    """Whether a writer seems to be at work, judged at once and without writing."""
    holder = _parse(location.read(CLAIM_KEY))
    if holder is None:
        return False
    known = _look_up(holder)
    return time.time() - holder["time"] < LEASE_SECONDS if known is None else known


def replaced(location: Location) -> ReplacedError:
    return ReplacedError(
        f"This process is no longer the writer of {location}: another has taken the store over, "
        "or it was moved or deleted. Nothing more was committed from here."
    )


def _refusal(location: Location, holder: dict[str, Any] | None) -> StoreError:
    who = plain(f"process {holder['pid']} on {holder['host']}") if holder else "another process"
    return StoreError(
        f"{location} is being written by {who}, and a store has one writer at a time. Wait for "
        "it, stop it, or choose another path. To watch it, use open_run."
    )


def _parse(raw: bytes | None) -> dict[str, Any] | None:
    try:
        holder = parse_json(raw or b"")
        kinds = {"token": str, "host": str, "machine": str, "started": float, "time": float}
        found: dict[str, Any] = {key: kind(holder[key]) for key, kind in kinds.items()}
        found["pid"] = count(holder["pid"], "pid", 2**31 - 1)
        return found | {"stop": bool(holder.get("stop"))}
    except (KeyError, OverflowError, TypeError, ValueError):
        return None


def _is_alive(holder: dict[str, Any], location: Location) -> bool:
    known = _look_up(holder)
    if known is not None:
        return known
    if time.time() - holder["time"] > _STALE_SECONDS:
        return False
    say(
        f"checking for up to {LEASE_SECONDS:.0f} s whether {holder['host']} still writes {location}"
    )
    deadline = time.monotonic() + LEASE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(HEARTBEAT_SECONDS / 10)
        if _parse(location.read(CLAIM_KEY)) != holder:
            return True
    return False


def _look_up(holder: dict[str, Any]) -> bool | None:
    """Whether the holder's process lives, or `None` if that cannot be told from here."""
    if holder["machine"] != _machine():
        return None
    try:
        process = psutil.Process(holder["pid"])
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        if abs(process.create_time() - holder["started"]) > 1:
            return None  # either the pid was reused or the clock was set
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None
    return holder["token"] in _held if holder["pid"] == os.getpid() else True


@functools.cache
def _machine() -> str:
    """What must match for a pid to mean the same: containers can share a name and a kernel."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(parts)
