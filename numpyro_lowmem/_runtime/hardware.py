"""Which device a call computes on, and how much room it has there."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any, cast

import jax

from .memory import available_memory
from .types import Device, DeviceName

# Two are alive at once. The rest of an accelerator's room is for the states and the step.
_BUFFERS_IN_AN_ACCELERATOR = 8


def resolve_device(device: DeviceName | None) -> Device | None:
    """The `jax.Device` that a `device` argument names, or `None` for `None`."""
    if device is None or isinstance(device, jax.Device):
        return cast(Device | None, device)
    try:
        platform, _, index = str(device).lower().partition(":")
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (IndexError, RuntimeError, ValueError):
        found = ", ".join(f"'{d.platform}:{i}'" for i, d in enumerate(jax.local_devices()))
        raise ValueError(
            f"There is no device {device!r}. Give a jax.Device or one of {found}."
        ) from None


def default_device() -> Device:
    """Where JAX computes, in this thread, on arrays that are not committed to a device."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return resolve_device(chosen) or jax.local_devices()[0]


def host_device() -> Device | None:
    """The CPU device that holds results. `set_platform("cuda")` leaves none."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def computing_on(device: Device | None) -> contextlib.AbstractContextManager[Any]:
    """Make `device`, if there is one, JAX's default."""
    return contextlib.nullcontext() if device is None else jax.default_device(device)


def is_accelerator(device: Device | None) -> bool:
    """Whether a device, or for `None` the default one, has memory apart from the host's."""
    return _has_own_memory(device or default_device())


def free_bytes(device: Device | None) -> int:
    """The free memory where `device` computes: an accelerator's own, or else the host's.

    Under `XLA_PYTHON_CLIENT_ALLOCATOR=platform` an accelerator does not tell. Nothing is then
    refused beforehand, and it raises for itself when it is full.
    """
    if not is_accelerator(device):
        return available_memory()
    known = _statistics(device or default_device())
    if not known.get("bytes_limit"):
        return sys.maxsize
    return max(known["bytes_limit"] - known["bytes_in_use"], 0)


def buffer_bytes(device: Device | None) -> int:
    """The most that one block, batch or tile may take of an accelerator. The host has a budget."""
    if not is_accelerator(device):
        return sys.maxsize
    return free_bytes(device) // _BUFFERS_IN_AN_ACCELERATOR


def reserved_bytes() -> int:
    """What this process has taken of its default accelerator, and does not use."""
    known = _statistics(default_device()) if is_accelerator(None) else {}
    return max(known.get("pool_bytes", 0) - known.get("bytes_in_use", 0), 0)


def is_out_of_memory(error: BaseException) -> bool:
    """JAX raises a `JaxRuntimeError` on a program's first call, and a `ValueError` after that."""
    is_from_xla = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    text = str(error)
    return is_from_xla and ("RESOURCE_EXHAUSTED" in text or "out of memory" in text.lower())


def _has_own_memory(device: Device) -> bool:
    return bool(device.platform != "cpu")


def _statistics(device: Device) -> Mapping[str, int]:
    return device.memory_stats() or {}
