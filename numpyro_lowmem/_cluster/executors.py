"""Running tasks on the user's executor, with the model and its data sent once to each worker.

`Workers` is the client's side. `_serve` runs each task on a worker, under the client's settings.
"""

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
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Protocol, Self, TypeGuard, TypeVar

import cloudpickle
import jax
import numpy as np

from .. import _patches, _upstream
from .._pickles import stable
from .._runtime.budget import checks_memory
from .._runtime.devices import computing_on, is_accelerator, reserved_bytes, uses_x64
from .._runtime.messages import log_message
from .._runtime.options import MiB, Options, format_bytes, use_options
from .._runtime.stored_arrays import reduce_memmap
from .._runtime.types import Device
from .._store.cleanup import pickling_for_workers

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_NOTABLE_BYTES = 2048 * MiB
_MAX_WORKERS = 1024

# Kept open until the process ends.
_number_locks: list[socket.socket] = []

# A task that loses its worker this many times in a row, with no progress, is what kills them.
_MOST_LOSSES = 4

Result = TypeVar("Result")
Task = Callable[[Callable[[], Any]], object]
"""A small callable that a worker calls with a function that returns the prepared `Work`."""

_model_lock = threading.RLock()
_validation: ContextVar[bool] = ContextVar("numpyro_lowmem_validation")
_prepared: dict[str, object] = {}
"""The prepared work in this worker's process, by the id of its call."""


@stable
class WorkerError(RuntimeError):
    """An executor's workers cannot do their tasks. What they have committed is safe."""


class _NeedsPayload(Exception):
    """This worker has not been sent the call's work yet."""


class Work(Protocol):
    """The state that all the tasks of a call share. It is pickled once."""

    def prepare(self) -> object:
        """Set up once in each worker process, and return what its tasks share."""


class DaskClient(Protocol):
    """The part of `dask.distributed.Client` that is used here. Dask is an optional dependency."""

    asynchronous: bool
    status: str
    get_executor: Callable[..., futures.Executor]
    nthreads: Callable[[], dict[str, int]]
    run: Callable[..., dict[str, Any]]
    scatter: Callable[..., object]
    submit: Callable[..., object]


ExecutorLike = futures.Executor | DaskClient


def check_executor(executor: ExecutorLike | None) -> ExecutorLike | None:
    """Validate an `executor` argument and return it."""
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
        _disable_preallocation()
    return executor


def pickle_work(work: Work, parts: Mapping[str, object], maps_by_path: bool) -> bytes:
    """Pickle `work` for the workers.

    :param parts: the user's objects in `work` by description, so that an error can name the one
        that cannot be pickled.
    """

    def dumps(value: object) -> bytes:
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
        for name, part in reversed(list(parts.items())):
            try:
                dumps(part)
            except Exception:
                culprit = name
        raise TypeError(
            f"Cannot send {culprit} to the executor's workers, as it cannot be pickled: {error}. "
            "Keep locks, open files and connections out of it and out of the globals that it "
            "uses, or move the model to a module that the workers can import."
        ) from error


class _MapsByPath(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles memory maps by their paths, and not by their contents."""

    def reducer_override(self, value: object) -> object:
        reduced = reduce_memmap(value) if isinstance(value, np.ndarray) else None
        return reduced or super().reducer_override(value)


class Workers:
    """Runs the tasks of one call on an executor, and resubmits those whose worker dies."""

    def __init__(self, executor: ExecutorLike) -> None:
        self._executor, self._dask = executor, executor if _is_dask(executor) else None
        self._id, self._settings = uuid.uuid4().hex, _ClientSettings.current()
        self.payload = b""
        """The pickled `Work`, which each worker is sent once. Set it before the first task."""
        self._pool = (
            executor
            if isinstance(executor, futures.Executor)
            else executor.get_executor(pure=False)
        )
        self._shared: object = None
        """Dask's future of the payload."""
        self._may_scatter = self._dask is not None
        self._waiting: dict[Hashable, Task] = {}
        self._running: dict[futures.Future[object], tuple[Hashable, Task, futures.Executor]] = {}
        self._losses: dict[Hashable, int] = {}
        self._pool_size = None if self._dask else _upstream.pool_size(executor)
        self._payloads_due = self._pool_size or 0
        """How many more tasks carry the payload unasked. A worker that misses it asks for it."""
        self._require_open()
        if not isinstance(executor, futures.ThreadPoolExecutor):
            _report_reserved_memory()

    def _require_open(self) -> None:
        try:
            if self._dask and self._dask.status != "running":
                raise RuntimeError(self._dask.status)
            if not self._dask:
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
        if self._dask:
            with contextlib.suppress(Exception):  # the cluster may be why the call has ended
                self._dask.run(_forget, self._id, on_error="ignore")
        elif self._pool is not self._executor:
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._shared = None

    @property
    def size(self) -> int:
        """The number of tasks that can run at once, as far as is known."""
        return (sum(self._dask.nthreads().values()) if self._dask else self._pool_size) or 1

    def keys(self) -> set[Hashable]:
        """Return the keys of the tasks that have not ended."""
        return {*self._waiting, *(key for key, _, _ in self._running.values())}

    def ask_all(self, function: Callable[..., Result], *arguments: object) -> list[Result]:
        """Call a cheap function on every worker that can be reached, and return the results."""
        if not self._dask:
            asked = [self._send(function, *arguments) for _ in range(self.size)]
            try:
                return [future.result() for future in asked]
            except futures.BrokenExecutor as error:
                raise WorkerError(
                    "The executor's workers died as they started. A script that spawns processes "
                    'needs its work under `if __name__ == "__main__":`.'
                ) from error
        if not self._dask.nthreads():
            log_message("waiting for the cluster's first worker.")
            return [self._pool.submit(function, *arguments).result()]
        return list(self._dask.run(function, *arguments).values())

    def submit(self, key: Hashable, task: Task) -> None:
        """Queue a task. `finished` passes it to the executor."""
        self._waiting[key] = task

    def drop_waiting(self) -> bool:
        """Drop the tasks that the executor has not been given, and return whether any still run."""
        self._waiting.clear()
        return bool(self._running)

    def note_progress(self) -> None:
        """Reset the count of lost workers, since the call is advancing."""
        self._losses.clear()

    def finished(self, seconds: float) -> Iterator[tuple[Any, Any]]:
        """Wait for at most `seconds`, and yield the key and the result of each finished task."""
        while self._waiting and len(self._running) < (self._pool_size or sys.maxsize):
            key = next(iter(self._waiting))
            self._start(key, self._waiting.pop(key), self._payloads_due > 0 or bool(self._dask))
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
        payload: object = None
        if with_payload:
            payload = self._share_payload(self._dask) if self._dask else self.payload
        self._payloads_due -= with_payload
        future = self._send(_serve, self._id, self._settings, payload, task)
        self._running[future] = (key, task, self._pool)

    def _share_payload(self, client: DaskClient) -> object:
        """Put the payload on the cluster once, and return its future.

        Scattering bypasses the scheduler, but scattered data dies with its workers. So after a loss
        the payload is submitted instead.
        """
        if self._shared is None and self._may_scatter and client.nthreads():
            with contextlib.suppress(OSError):  # a worker has just gone
                self._shared = client.scatter(self.payload, broadcast=True, hash=False)
        if self._shared is None:
            self._may_scatter = False
            with _patches.ignoring_warnings():
                self._shared = client.submit(bytes, self.payload, pure=False)
        return self._shared

    def _send(self, function: Callable[..., Result], *arguments: object) -> futures.Future[Result]:
        try:
            return self._pool.submit(function, *arguments)
        except futures.BrokenExecutor as error:
            self._replace_pool(error)
            return self._pool.submit(function, *arguments)

    def _is_loss(self, error: Exception) -> bool:
        """Return whether an error means that the task's worker died."""
        if self._dask:
            lost = (futures.CancelledError, sys.modules["distributed"].KilledWorker)
            return isinstance(error, lost)
        return isinstance(error, futures.BrokenExecutor)

    def _recover(self, key: Hashable, task: Task, pool: futures.Executor, error: Exception) -> None:
        """Requeue a task whose worker died, unless that has happened too often."""
        self._losses[key] = self._losses.get(key, 0) + 1
        if self._losses[key] >= _MOST_LOSSES:
            raise WorkerError(
                f"A task lost its worker {_MOST_LOSSES} times and made no progress. The usual "
                "cause is too little memory for one step: `forecast` shows the need. What was "
                'committed is safe: run again with if_exists="resume".'
            ) from error
        if self._may_scatter:
            self._shared, self._may_scatter = None, False
        if not self._dask and pool is self._pool:
            self._replace_pool(error)
        self._waiting = {key: task, **self._waiting}

    def _replace_pool(
        self, error: Exception, cause: str = "a worker died and broke its pool"
    ) -> None:
        """Replace a `ProcessPoolExecutor`, which one dead process breaks for good."""
        fresh = _upstream.copy_pool(self._executor)
        if fresh is None:
            raise WorkerError(
                "The executor has lost a worker and takes no more tasks. What was committed is "
                'safe: make another, and run again with if_exists="resume".'
            ) from error
        log_message(f"{cause}; going on with a new pool like it.")
        if self._pool is not self._executor:
            self._pool.shutdown(wait=False)
        self._pool, self._payloads_due = fresh, self._pool_size or 0


@dataclasses.dataclass(frozen=True)
class _ClientSettings:
    """The client's settings that affect draws or refusals. A worker applies them per thread."""

    x64: bool
    prng_impl: str
    partitionable: bool
    matmul_precision: str | None
    validation: bool
    check_memory: bool
    client: tuple[str, int]

    @classmethod
    def current(cls) -> "_ClientSettings":
        names = ("default_prng_impl", "threefry_partitionable", "default_matmul_precision")
        prng, partitionable, precision = (getattr(jax.config, f"jax_{name}") for name in names)
        return cls(
            x64=uses_x64(),
            prng_impl=prng,
            partitionable=partitionable,
            matmul_precision=precision,
            validation=_upstream.is_validating(),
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
            use_options(Options(check_memory=self.check_memory)),
        ):
            yield


@contextlib.contextmanager
def model_lock() -> Iterator[None]:
    """Hold the lock under which a worker's threads run a model, with the client's validation.

    NumPyro's handler stack is global, so only one thread may run a model at a time.
    """
    with _model_lock, _patches.validating(_validation.get()):
        yield


def _serve(call: str, settings: _ClientSettings, payload: bytes | None, task: Task) -> object:
    """Run a task on a worker, first preparing the call's work if this process has not yet."""

    def prepared() -> object:
        with model_lock():
            if call not in _prepared:
                if payload is None:
                    raise _NeedsPayload
                _prepared.clear()  # a pool's worker cannot be told that a call has ended
                _prepared[call] = _unpickle_work(payload).prepare()
            return _prepared[call]

    _validation.set(settings.validation)
    device = None
    if settings.client != _process_name():  # the client's own threads keep its device
        _disable_preallocation()
        device = None if jax.config.jax_default_device else _worker_accelerator()  # type: ignore[attr-defined]
    with settings.applied(), computing_on(device):
        return task(prepared)


def _disable_preallocation() -> None:
    """Stop JAX from taking three quarters of a GPU, which leaves the next process short.

    This affects only a JAX that has not started yet, in this process or in its children.
    """
    os.environ.setdefault(_PREALLOCATE, "false")


def _report_reserved_memory() -> None:
    """Tell the user if the client holds much unused GPU memory, which JAX never returns."""
    if (nbytes := reserved_bytes()) > _NOTABLE_BYTES:
        log_message(
            f"this process holds {format_bytes(nbytes)} of its accelerator that it does not use, "
            f"and that workers on this machine cannot have. Start it with {_PREALLOCATE}=false."
        )


@functools.cache
def _worker_accelerator() -> Device | None:
    """Return this worker's accelerator by its number, or `None` unless there are several."""
    devices = [device for device in jax.local_devices() if is_accelerator(device)]
    if len(devices) < 2 or sys.platform != "linux":
        return None
    return devices[_worker_number() % len(devices)]


def _worker_number() -> int:
    """Reserve and return the lowest number that no other worker of this user holds.

    The name of an abstract socket is a lock that needs no file and ends with its process. Nothing
    listens on it.
    """
    _number_locks.append(lock := socket.socket(socket.AF_UNIX))
    for number in range(_MAX_WORKERS):
        with contextlib.suppress(OSError):
            lock.bind(f"\0numpyro-lowmem-worker-{os.getuid()}-{number}")
            return number
    return os.getpid()


def _is_dask(executor: object) -> TypeGuard[DaskClient]:
    module = sys.modules.get("distributed")
    return module is not None and isinstance(executor, module.Client)


def _process_name() -> tuple[str, int]:
    return platform.node(), os.getpid()


def _unpickle_work(payload: bytes) -> Work:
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
