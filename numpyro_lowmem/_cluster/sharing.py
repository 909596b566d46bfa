"""Sharing a machine's accelerators between a client and its workers."""

import contextlib
import functools
import os
import socket
import sys

import jax

from .._runtime.hardware import is_accelerator, reserved_bytes
from .._runtime.messages import say
from .._runtime.sizes import MiB, format_bytes
from .._runtime.types import Device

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
