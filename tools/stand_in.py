"""An accelerator for tests and benchmarks: a GPU where there is one, or else CPU devices.

A CPU device that is not the first is as foreign to the host's arrays as a GPU is: JAX moves them
to it, logs that, and refuses to mix arrays that are committed to the two. The stand-in adds a
memory of its own, which holds whatever arrays are alive on it.
"""

import contextlib
import gc
import math
import os
import re
import resource
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import psutil

from numpyro_lowmem._runtime import devices

_TRANSFER = re.compile(r"transfer: aval=ShapedArray\((\w+)\[([\d,]*)\]")


def accelerator() -> Any:
    """The first GPU, or else the second CPU device."""
    try:
        return jax.local_devices(backend="gpu")[0]
    except RuntimeError:
        return jax.local_devices(backend="cpu")[1]


def bytes_on(device: Any) -> int:
    """The size of the arrays that are alive on a device. A view of another is counted once."""
    arrays = (x for x in jax.live_arrays(device.platform) if device in x.devices())
    plain = (x for x in arrays if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key))
    parts = [s.data for x in plain for s in x.addressable_shards if s.device == device]
    return sum({part.unsafe_buffer_pointer(): part.nbytes for part in parts}.values())


@contextlib.contextmanager
def standing_in(
    room: int | None = 2**30, *, default: bool = True, has_cpu: bool = True
) -> Iterator[Any]:
    """Yield the accelerator, with this much `room` left. With `None` it gives no statistics.

    :param default: whether it is JAX's default device, or the CPU is.
    :param has_cpu: without, there is no CPU backend, as after `numpyro.set_platform("cuda")`.
    """
    device, host, listed = accelerator(), jax.local_devices(backend="cpu")[0], jax.local_devices
    gc.collect()  # or garbage that goes later would add to the room
    before = bytes_on(device)

    def statistics(asked: Any) -> dict[str, int]:
        if room is None:
            return {}
        return {"bytes_limit": room, "bytes_in_use": max(bytes_on(asked) - before, 0)}

    def without_cpu(*args: Any, backend: str | None = None, **kwargs: Any) -> Any:
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu.")
        return listed(*args, backend=backend, **kwargs)

    with (
        mock.patch.object(devices, "_has_own_memory", lambda asked: asked != host),
        mock.patch.object(devices, "_statistics", statistics),
        mock.patch.object(jax, "local_devices", listed if has_cpu else without_cpu),
        _for_every_thread("jax_default_device", device if default else host),
    ):
        yield device


@contextlib.contextmanager
def transfers() -> Iterator[list[int]]:
    """At the end of the block, the list has the size of each array that was moved to a device.

    They are read from the log of JAX's transfer guard, which gives the size only the first time
    that a program is called.
    """
    sizes: list[int] = []
    with (
        tempfile.TemporaryFile("w+") as log,
        _for_every_thread("jax_transfer_guard", "log_explicit"),
    ):
        kept = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield sizes
        finally:
            os.dup2(kept, 2)
            os.close(kept)
        log.seek(0)
        for dtype, shape in _TRANSFER.findall(log.read()):
            sizes.append(jnp.dtype(dtype).itemsize * math.prod(map(int, re.findall(r"\d+", shape))))


@contextlib.contextmanager
def squeezed(device: Any, nbytes: int) -> Iterator[None]:
    """Have allocations beyond `nbytes` really fail. On the CPU that binds the whole process."""
    if device.platform != "cpu":
        stats, piece = device.memory_stats(), 2**24
        count = (stats["bytes_limit"] - stats["bytes_in_use"] - nbytes) // piece
        ballast = [jnp.zeros(piece, "uint8", device=device) for _ in range(count)]
        yield
        ballast.clear()
        return
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    held = psutil.Process().memory_info().data
    resource.setrlimit(resource.RLIMIT_DATA, (held + nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


@contextlib.contextmanager
def _for_every_thread(setting: str, value: Any) -> Iterator[None]:
    before = getattr(jax.config, setting)
    jax.config.update(setting, value)
    try:
        yield
    finally:
        jax.config.update(setting, before)
