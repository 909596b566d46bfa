"""Moving arrays between the host and JAX's devices."""

import contextlib
import math
from typing import Any, cast

import jax
import numpy as np

from .. import _upstream  # noqa: F401 (loaded now, and not in the middle of a fork)
from .forks import is_unusable
from .types import Device, DeviceName, PyTree

# `jax.device_put` shares a host buffer, and does not copy it, if it is aligned to this.
_ALIGNMENT = 64


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An uninitialised array that `as_host_array` can hand to JAX without a copy."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + nbytes].view(dtype).reshape(shape)


def contiguous(values: np.ndarray) -> np.ndarray:
    """`values` itself if it is in one piece, and else an aligned copy."""
    if values.flags.c_contiguous:
        return values
    copy = aligned_empty(values.shape, values.dtype)
    copy[...] = values
    return copy


def as_host_array(values: np.ndarray) -> Any:
    """`values` as a `jax.Array` on the CPU, or unchanged where JAX cannot hold them there."""
    if jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
        return values  # without x64, JAX would narrow them silently
    if is_unusable("JAX"):
        return values
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # `set_platform("cuda")` leaves no CPU backend
        return values
    # Left uncommitted, the array combines with data on any device, as stock's draws do.
    with jax.default_device(cpu), jax.ensure_compile_time_eval():
        return jax.device_put(values)


def uses_x64() -> bool:
    """Whether 64-bit types are on, in this thread."""
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def is_key(value: Any) -> bool:
    """Whether `value` is, or describes, an array of typed random keys."""
    dtype = getattr(value, "dtype", None)
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct) and jax.dtypes.issubdtype(
        dtype, jax.dtypes.prng_key
    )


def without_keys(value: Any) -> Any:
    """A typed random key as its integers; any other array as it is."""
    return jax.random.key_data(value) if is_key(value) else value


def key_impl(value: Any) -> str:
    """`jax.random.key_impl` wants an array, and `value` may be only a shape and a dtype."""
    seen = []
    jax.eval_shape(lambda key: seen.append(str(jax.random.key_impl(key))), value)
    return seen[0]


def like(template: Any, values: np.ndarray) -> Any:
    """What `to_host` returned, copied to the default device as the kind of array it was."""
    array = jax.numpy.array(values)
    return jax.random.wrap_key_data(array, impl=key_impl(template)) if is_key(template) else array


def to_host(value: Any) -> np.ndarray:
    """One array in NumPy. On the CPU this is a view, not a copy."""
    return np.asarray(without_keys(value))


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


def computing_on(device: Device | None) -> contextlib.AbstractContextManager[Any]:
    """Make `device`, if there is one, JAX's default."""
    return contextlib.nullcontext() if device is None else jax.default_device(device)


def move_to(tree: PyTree, device: Device | None) -> PyTree:
    """Move a pytree's JAX arrays to `device`. The default device alone does not move them."""
    if device is None:
        return tree
    return jax.tree.map(
        lambda leaf: jax.device_put(leaf, device) if isinstance(leaf, jax.Array) else leaf, tree
    )


def placed_as(tree: PyTree, shardings: PyTree) -> PyTree:
    """A pytree with each array where a compiled function wants it."""
    return jax.tree.map(
        lambda leaf, to: leaf if leaf.sharding == to else jax.device_put(leaf, to), tree, shardings
    )


def device_of(tree: PyTree) -> Device | None:
    """The one device that the user has put a pytree's arrays on, if there is one."""
    placed = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    devices = {device for leaf in placed if leaf.committed for device in leaf.devices()}
    return devices.pop() if len(devices) == 1 else None
