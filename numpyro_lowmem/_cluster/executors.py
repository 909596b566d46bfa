"""Running tasks on the user's executor, with the model and its data sent to each worker once."""

import concurrent.futures as futures
import contextlib
import dataclasses
import functools
import io
import os
import pickle
import platform
import socket
import sys
import threading
import uuid
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol, Self

import cloudpickle
import jax
import numpy as np

from .. import _patches, _upstream
from .._pickles import stable
from .._runtime.budget import checks_memory
from .._runtime.devices import computing_on, is_accelerator, reserved_bytes, uses_x64
from .._runtime.messages import say
from .._runtime.options import MiB, Options, format_bytes, layered
from .._runtime.stored_arrays import by_path
from .._runtime.types import Device
from .._store.cleanup import pickling_for_workers


class Work(Protocol):
    """What all the tasks of a call share. It is pickled once."""

    def prepare(self) -> Any:
        """Called once in each worker's process. Its tasks share the result."""


class _MapsByPath(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        reduced = by_path(value) if isinstance(value, np.ndarray) else None
        return reduced or super().reducer_override(value)


def pickled(work: Work, parts: dict[str, Any], maps_by_path: bool) -> bytes:
    """`parts` names what the user put into `work`, for the error if it cannot be pickled."""

    def dumps(value: Any) -> bytes:
        with io.BytesIO() as file, pickling_for_workers():
            pickler = _MapsByPath if maps_by_path else cloudpickle.Pickler
            pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
            return file.getvalue()

    try:
        return dumps(work)
    except MemoryError:
        raise
    except Exception as error:
        culprit = "the call"
        for name, part in reversed(parts.items()):
            try:
                dumps(part)
            except Exception:
                culprit = name
        raise TypeError(
            f"Cannot send {culprit} to the executor's workers, as it cannot be pickled: {error}. "
            "Keep locks, open files and connections out of it and out of the globals that it "
            "uses, or move the model to a module that the workers can import."
        ) from error


_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_WORTH_SAYING = 2048 * MiB
_MOST_WORKERS = 1024

_held: list[socket.socket] = []


def take_memory_as_needed() -> None:
    """By default each process takes three quarters of a GPU, and leaves the next one short.

    This holds for a JAX that has not started yet, here or in a process that is started from here.
    """
    os.environ.setdefault(_PREALLOCATE, "false")


def say_what_the_client_holds() -> None:
    """What JAX has taken of an accelerator, it never gives back."""
    if (nbytes := reserved_bytes()) > _WORTH_SAYING:
        say(
            f"this process holds {format_bytes(nbytes)} of its accelerator that it does not use, "
            f"and that workers on this machine cannot have. Start it with {_PREALLOCATE}=false."
        )


@functools.cache
def own_accelerator() -> Device | None:
    """Where a worker sees several, the one that its number on this machine gives it."""
    devices = [device for device in jax.local_devices() if is_accelerator(device)]
    if len(devices) < 2 or sys.platform != "linux":
        return None
    return devices[_own_number() % len(devices)]


def _own_number() -> int:
    """The least number that no other worker of this user holds.

    The name of an abstract socket is a lock that needs no file and ends with its process. Nothing
    listens on it.
    """
    _held.append(lock := socket.socket(socket.AF_UNIX))
    for number in range(_MOST_WORKERS):
        with contextlib.suppress(OSError):
            lock.bind(f"\0numpyro-lowmem-worker-{os.getuid()}-{number}")
            return number
    return os.getpid()


# A task that loses its worker this often in a row, with nothing gained, is what kills them.
_MOST_LOSSES = 4


@stable
class WorkerError(RuntimeError):
    """An executor's workers cannot do their tasks. What they have committed is safe."""


Task = Callable[[Callable[[], Any]], Any]
"""Small, and called on a worker with a function that returns the prepared work."""


def check_executor(executor: Any) -> Any:
    """Return an `executor` argument that can be used, or say why it cannot."""
    if executor is None:
        return None
    if _is_dask(executor) and executor.asynchronous:
        raise ValueError("executor= needs a Client that was made without asynchronous=True.")
    if not (_is_dask(executor) or isinstance(executor, futures.Executor)):
        hint = " For a cluster, pass Client(cluster)." if hasattr(executor, "get_client") else ""
        raise TypeError(
            "executor must be a dask.distributed.Client or a concurrent.futures.Executor, not "
            f"{executor!r}.{hint}"
        )
    if _upstream.pool_start_method(executor) == "fork":
        raise ValueError(
            "This ProcessPoolExecutor forks its workers, and a fork of a process that uses JAX "
            'deadlocks. Make it with mp_context=multiprocessing.get_context("spawn").'
        )
    if not isinstance(executor, futures.ThreadPoolExecutor):
        take_memory_as_needed()
    return executor


class Workers:
    """The tasks of one call. The executor places them; this sends again those that it loses."""

    def __init__(self, executor: Any) -> None:
        self._executor, self._is_dask = executor, _is_dask(executor)
        self._id, self._settings = uuid.uuid4().hex, _ClientSettings.here()
        self.payload = b""
        """What each worker is sent once. Set it before the first task."""
        self._pool = executor.get_executor(pure=False) if self._is_dask else executor
        self._shared: Any = None
        self._may_scatter = self._is_dask
        self._waiting: dict[Hashable, Task] = {}
        self._running: dict[futures.Future[Any], tuple[Hashable, Task, Any]] = {}
        self._losses: dict[Hashable, int] = {}
        self._window = None if self._is_dask else _upstream.pool_size(executor)
        self._copies_due = self._window or 0
        self._require_open()
        if not isinstance(executor, futures.ThreadPoolExecutor):
            say_what_the_client_holds()

    def _require_open(self) -> None:
        try:
            if self._is_dask and self._executor.status != "running":
                raise RuntimeError(self._executor.status)
            if not self._is_dask:
                self._pool.submit(int)
        except futures.BrokenExecutor as error:
            self._replace_pool(error, "this process pool was broken before the call")
        except RuntimeError:
            raise ValueError(
                "The executor has been closed. Make the call inside its `with` block."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._waiting.clear()
        for future in self._running:
            future.cancel()
        _forget(self._id)
        if self._is_dask:
            with contextlib.suppress(Exception):  # the cluster may be why the call has ended
                self._executor.run(_forget, self._id, on_error="ignore")
        elif self._pool is not self._executor:
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._shared = None

    @property
    def size(self) -> int:
        """How many tasks can run at once, as far as is known."""
        return (sum(self._executor.nthreads().values()) if self._is_dask else self._window) or 1

    def keys(self) -> set[Hashable]:
        """The tasks that have not ended."""
        return {*self._waiting, *(key for key, _, _ in self._running.values())}

    def ask_all(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """The answers to a small question, from every worker that can be reached."""
        if not self._is_dask:
            asked = [self._send(function, *arguments) for _ in range(self.size)]
            try:
                return [future.result() for future in asked]
            except futures.BrokenExecutor as error:
                raise WorkerError(
                    "The executor's workers died as they started. A script that spawns processes "
                    'needs its work under `if __name__ == "__main__":`.'
                ) from error
        if not self._executor.nthreads():
            say("waiting for the cluster's first worker.")
            return [self._pool.submit(function, *arguments).result()]
        return list(self._executor.run(function, *arguments).values())

    def submit(self, key: Hashable, task: Task) -> None:
        self._waiting[key] = task

    def drop_waiting(self) -> bool:
        """Forget the tasks that the executor has not been given, and say if it has any."""
        self._waiting.clear()
        return bool(self._running)

    def note_progress(self) -> None:
        self._losses.clear()

    def finished(self, seconds: float) -> Iterator[tuple[Any, Any]]:
        """Wait for at most this long, and yield the key and the result of each task that ended."""
        while self._waiting and len(self._running) < (self._window or sys.maxsize):
            key = next(iter(self._waiting))
            self._start(key, self._waiting.pop(key), self._copies_due > 0 or self._is_dask)
        for future in futures.wait(self._running, seconds, futures.FIRST_COMPLETED).done:
            key, task, pool = self._running.pop(future)
            try:
                result = future.result()
            except _NeedsPayload:
                self._start(key, task, True)
            except Exception as error:
                if not self._is_loss(error):
                    raise
                self._recover(key, task, pool, error)
            else:
                self.note_progress()
                yield key, result

    def _start(self, key: Hashable, task: Task, with_payload: bool) -> None:
        payload = None
        if with_payload:
            payload = self._on_cluster() if self._is_dask else self.payload
        self._copies_due -= with_payload
        future = self._send(_serve, self._id, self._settings, payload, task)
        self._running[future] = (key, task, self._pool)

    def _on_cluster(self) -> Any:
        """Scattering bypasses the scheduler, but what was scattered dies with its workers."""
        if self._shared is None and self._may_scatter and self._executor.nthreads():
            with contextlib.suppress(OSError):  # a worker has just gone
                self._shared = self._executor.scatter(self.payload, broadcast=True, hash=False)
        if self._shared is None:
            self._may_scatter = False
            with _patches.ignoring_warnings():
                self._shared = self._executor.submit(bytes, self.payload, pure=False)
        return self._shared

    def _send(self, *call: Any) -> futures.Future[Any]:
        try:
            return self._pool.submit(*call)
        except futures.BrokenExecutor as error:
            self._replace_pool(error)
            return self._pool.submit(*call)

    def _is_loss(self, error: Exception) -> bool:
        if self._is_dask:
            lost = (futures.CancelledError, sys.modules["distributed"].KilledWorker)
            return isinstance(error, lost)
        return isinstance(error, futures.BrokenExecutor)

    def _recover(self, key: Hashable, task: Task, pool: Any, error: Exception) -> None:
        self._losses[key] = self._losses.get(key, 0) + 1
        if self._losses[key] >= _MOST_LOSSES:
            raise WorkerError(
                f"A task lost its worker {_MOST_LOSSES} times and made no progress. The usual "
                "cause is too little memory for one step: `forecast` shows the need. What was "
                'committed is safe: run again with if_exists="resume".'
            ) from error
        if self._may_scatter:
            self._shared, self._may_scatter = None, False
        if not self._is_dask and pool is self._pool:
            self._replace_pool(error)
        self._waiting = {key: task, **self._waiting}

    def _replace_pool(
        self, error: Exception, cause: str = "a worker died and broke its pool"
    ) -> None:
        """One dead process breaks a `ProcessPoolExecutor` for good, so another is made like it."""
        fresh = _upstream.pool_like(self._executor)
        if fresh is None:
            raise WorkerError(
                "The executor has lost a worker and takes no more tasks. What was committed is "
                'safe: make another, and run again with if_exists="resume".'
            ) from error
        say(f"{cause}; going on with a new pool like it.")
        if self._pool is not self._executor:
            self._pool.shutdown(wait=False)
        self._pool, self._copies_due = fresh, self._window or 0


def _is_dask(executor: Any) -> bool:
    module = sys.modules.get("distributed")
    return module is not None and isinstance(executor, module.Client)


@dataclasses.dataclass(frozen=True)
class _ClientSettings:
    """Those that decide a draw or a refusal. A worker takes them for the task's thread alone."""

    x64: bool
    prng_impl: str
    partitionable: bool
    matmul_precision: str | None
    validation: bool
    check_memory: bool
    client: tuple[str, int]

    @classmethod
    def here(cls) -> "_ClientSettings":
        names = ("default_prng_impl", "threefry_partitionable", "default_matmul_precision")
        prng, partitionable, precision = (getattr(jax.config, f"jax_{name}") for name in names)
        return cls(
            x64=uses_x64(),
            prng_impl=prng,
            partitionable=partitionable,
            matmul_precision=precision,
            validation=_upstream.validates(),
            check_memory=checks_memory(),
            client=_process_name(),
        )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with (
            jax.enable_x64(self.x64),
            jax.default_prng_impl(self.prng_impl),
            jax.threefry_partitionable(self.partitionable),
            jax.default_matmul_precision(self.matmul_precision),
            layered(Options(check_memory=self.check_memory)),
        ):
            yield


class _NeedsPayload(Exception):
    """This worker has not been sent the call's work yet."""


_tracing = threading.RLock()
_validation: ContextVar[bool] = ContextVar("numpyro_lowmem_validation")
_prepared: dict[str, Any] = {}


@contextlib.contextmanager
def tracing_turn() -> Iterator[None]:
    """NumPyro's handler stack is global, so only one of a worker's threads may run a model."""
    with _tracing, _patches.validating(_validation.get()):
        yield


def _serve(call: str, settings: _ClientSettings, payload: bytes | None, task: Task) -> Any:
    def prepared() -> Any:
        with tracing_turn():
            if call not in _prepared:
                if payload is None:
                    raise _NeedsPayload
                _prepared.clear()  # a pool's worker cannot be told that a call has ended
                _prepared[call] = _unpickled(payload).prepare()
            return _prepared[call]

    _validation.set(settings.validation)
    device = None
    if settings.client != _process_name():  # a thread of the client's stays where that is
        take_memory_as_needed()
        device = None if jax.config.jax_default_device else own_accelerator()  # type: ignore[attr-defined]
    with settings.applied(), computing_on(device):
        return task(prepared)


def _process_name() -> tuple[str, int]:
    return platform.node(), os.getpid()


def _unpickled(payload: bytes) -> Work:
    try:
        return pickle.loads(payload)
    except (AttributeError, ImportError) as error:
        raise WorkerError(
            f"A worker cannot load the model: {error}. Give the workers the client's packages and "
            "modules, or define the model in the script that you run."
        ) from error
    except FileNotFoundError as error:
        raise WorkerError(
            f"A worker cannot open the data: {error}. A chunked model's memory maps are sent by "
            "their paths, so put them on a file system that the workers share."
        ) from error


def _forget(call: str) -> None:
    _prepared.pop(call, None)
