"""The lease that gives a store one writer at a time, and the fencing token of its workers.

File locks do not reach across the nodes of many clusters, so the lease is a file that names its
process and that a thread rewrites every few seconds. On the same machine, the process is looked
up. From another, the lease is watched, and taken over if it stays unchanged.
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
from typing import NamedTuple

import psutil

from .._runtime.messages import escape_unprintable, log_message
from .._runtime.signals import add_cleanup, remove_cleanup, uninterrupted
from .errors import ReplacedError, StoreError
from .location import Location
from .manifest import PRIVATE, Catalog, check_count, parse_json

_OWN_LOCK_FILE = re.compile(r"(.*/)?((zarr|writer|manifest)\.json|commit-\d+|c([./]\d+)*)\.__lock")
LEASE_KEY = f"{PRIVATE}/writer.json"
HEARTBEAT_SECONDS = 3.0
LEASE_SECONDS = 15.0
# A lease this old is dead even by a badly set clock.
_STALE_SECONDS = 600.0
# How long Ctrl-C waits for a store that does not answer. The release then goes on behind it.
_INTERRUPT_SECONDS = 2.0

_held_tokens: set[str] = set()


class _Holder(NamedTuple):
    """The content of the lease's file."""

    token: str
    host: str
    machine: str
    pid: int
    started: float
    time: float
    stop: bool


class FencingToken:
    """The right to write to a store, which lasts as long as the lease that it names."""

    def __init__(self, location: Location, lease_token: str) -> None:
        self.token = uuid.uuid4().hex
        """The writer's id in its commit records."""
        self.location, self._lease_token = location, lease_token

    def is_valid(self) -> bool:
        return self._own_generation() is not None

    def has_store(self) -> bool:
        return Catalog.read(self.location) is not None

    def check(self) -> None:
        """Raise if another writer has taken over."""
        if not self.is_valid():
            raise replaced_error(self.location)

    def should_stop(self) -> bool:
        """Whether the lease has gone, or its holder asks for a commit and no more work."""
        holder = _parse_holder(self.location.read(LEASE_KEY))
        return holder is None or holder.token != self._lease_token or holder.stop

    def _own_generation(self) -> bytes | None:
        raw, generation = self.location.read_versioned(LEASE_KEY)
        holder = _parse_holder(raw)
        return generation if holder is not None and holder.token == self._lease_token else None


class Lease(FencingToken):
    """The right to write to a store, from construction until `release` or an interrupt."""

    interrupt: BaseException | None = None
    """The exception from a signal, if one has ended the lease."""

    def __init__(self, location: Location) -> None:
        super().__init__(location, "")
        self._lease_token = self.token
        self._stop, self._rewriting = False, threading.Lock()
        # Unlike an `Event`, it may be used by a signal's handler in the middle of another use.
        self._released: queue.SimpleQueue[None] = queue.SimpleQueue()
        raw, generation = location.read_versioned(LEASE_KEY)
        holder = _parse_holder(raw)
        if holder is not None and _is_alive(holder, location):
            raise _busy_error(location, holder)
        break_dead_locks(location, LEASE_SECONDS)
        self._heartbeat = threading.Thread(
            target=self._renew_until_released, name="lowmem-lease", daemon=True
        )
        try:
            with uninterrupted():
                add_cleanup(self._on_interrupt)
                _held_tokens.add(self.token)
                self._heartbeat.start()
                if not location.write(LEASE_KEY, self._encode_holder(), if_equal=generation):
                    raise _busy_error(location, _parse_holder(location.read(LEASE_KEY)))
        except BaseException:
            self.release()
            raise

    def check(self) -> None:
        # Python drops an exception that is raised in a finalizer, and the call then goes on.
        if self.interrupt is not None:
            raise self.interrupt
        super().check()

    def ask_to_stop(self, stop: bool) -> None:
        """Ask the workers under this lease to commit and stop, or withdraw that request."""
        self._stop = stop
        self._rewrite(self._encode_holder)

    def release(self) -> None:
        """Release the lease. This may be called repeatedly, and from any thread."""
        self._released.put(None)
        if self._heartbeat.is_alive() and self._heartbeat is not threading.current_thread():
            self._heartbeat.join(None if self.interrupt is None else _INTERRUPT_SECONDS)
        _held_tokens.discard(self.token)
        remove_cleanup(self._on_interrupt)

    def _on_interrupt(self, error: BaseException) -> None:
        self.interrupt = error
        self.release()

    def _encode_holder(self) -> bytes:
        started = psutil.Process().create_time()
        process = socket.gethostname(), _machine(), os.getpid(), started
        return json.dumps(_Holder(self.token, *process, time.time(), self._stop)._asdict()).encode()

    def _rewrite(self, value: Callable[[], bytes | None]) -> None:
        # A failure needs no report: the writer meets the same fault, and the lease expires.
        with self._rewriting, contextlib.suppress(StoreError):
            if generation := self._own_generation():
                self.location.write(LEASE_KEY, value(), if_equal=generation)

    def _renew_until_released(self) -> None:
        """Renew the lease, and in the end remove it: no signal can interrupt this thread."""
        while True:
            try:
                self._released.get(timeout=HEARTBEAT_SECONDS)
                break
            except queue.Empty:
                self._rewrite(self._encode_holder)
        # S3 has no atomic conditional delete, which could remove a successor's lease.
        self._rewrite(lambda: None if self.location.bucket is None else b"{}")


def break_dead_locks(location: Location, seconds: float) -> None:
    """Delete the lock files of a killed writer, each of which would block its file for good.

    A worker may outlive its client, so a lock is dead only if it stays unchanged for `seconds`.
    """
    if not location.file_system.has_lock_files:
        return
    locks = filter(_OWN_LOCK_FILE.fullmatch, location.files_in(""))
    unchanged = {key: stamp for key in locks if (stamp := location.change_stamp(key))}
    if unchanged:
        log_message(
            f"checking for up to {seconds:.0f} s whether the lock files in {location} are in use"
        )
    deadline = time.monotonic() + seconds
    while unchanged and time.monotonic() < deadline:
        time.sleep(seconds / 50)
        unchanged = {
            key: stamp for key, stamp in unchanged.items() if location.change_stamp(key) == stamp
        }
    location.delete(list(unchanged))


def has_writer(location: Location) -> bool:
    """Whether a writer seems to be at work, judged at once and without writing."""
    holder = _parse_holder(location.read(LEASE_KEY))
    if holder is None:
        return False
    known = _is_process_alive(holder)
    return time.time() - holder.time < LEASE_SECONDS if known is None else known


def replaced_error(location: Location) -> ReplacedError:
    """Build the error for a writer that has lost its lease."""
    return ReplacedError(
        f"This process is no longer the writer of {location}: another has taken the store over, "
        "or it was moved or deleted. Nothing more was committed from here."
    )


def _busy_error(location: Location, holder: _Holder | None) -> StoreError:
    who = (
        escape_unprintable(f"process {holder.pid} on {holder.host}")
        if holder
        else "another process"
    )
    return StoreError(
        f"{location} is being written by {who}, and a store has one writer at a time. Wait for "
        "it, stop it, or choose another path. To watch it, use open_run."
    )


def _parse_holder(raw: bytes | None) -> _Holder | None:
    try:
        found = parse_json(raw or b"")
        return _Holder(
            token=str(found["token"]),
            host=str(found["host"]),
            machine=str(found["machine"]),
            pid=check_count(found["pid"], "pid", 2**31 - 1),
            started=float(found["started"]),
            time=float(found["time"]),
            stop=bool(found.get("stop")),
        )
    except (KeyError, OverflowError, TypeError, ValueError):
        return None


def _is_alive(holder: _Holder, location: Location) -> bool:
    known = _is_process_alive(holder)
    if known is not None:
        return known
    if time.time() - holder.time > _STALE_SECONDS:
        return False
    log_message(
        f"checking for up to {LEASE_SECONDS:.0f} s whether {holder.host} still writes {location}"
    )
    deadline = time.monotonic() + LEASE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(HEARTBEAT_SECONDS / 10)
        if _parse_holder(location.read(LEASE_KEY)) != holder:
            return True
    return False


def _is_process_alive(holder: _Holder) -> bool | None:
    """Whether the holder's process lives, or `None` if that cannot be told from here."""
    if holder.machine != _machine():
        return None
    try:
        process = psutil.Process(holder.pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        if abs(process.create_time() - holder.started) > 1:
            return None  # either the pid was reused or the clock was set
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None
    return holder.token in _held_tokens if holder.pid == os.getpid() else True


@functools.cache
def _machine() -> str:
    """Identify this process's pid namespace. Containers can share a host name and a kernel."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(parts)
