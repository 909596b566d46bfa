"""Choosing a call's device from its options, measuring its memory, and moving arrays to it."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeGuard, cast

import jax
import numpy as np
from numpy.typing import DTypeLike

from .. import _upstream  # noqa: F401 (loaded now, and not in the middle of a fork)
from .budget import available_memory
from .options import Options, current_options, use_options
from .signals import is_broken_by_fork, require_not_forked
from .types import Device, DeviceName, PyTree

# Two are alive at once. The rest of an accelerator's room is for the states and the step.
_BUFFERS_IN_AN_ACCELERATOR = 8
# `jax.device_put` shares a host buffer, and does not copy it, if it is aligned to this.
_ALIGNMENT = 64


def resolve_device(device: DeviceName | None) -> Device | None:
    """Return the `jax.Device` that a `device` argument names, or `None` for `None`."""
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
    """Return the device on which this thread computes with uncommitted arrays."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return resolve_device(chosen) or jax.local_devices()[0]


def host_device() -> Device | None:
    """Return the CPU device that holds results. After `set_platform("cuda")` there is none."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def computing_on(device: Device | None) -> contextlib.AbstractContextManager[object]:
    """Make `device`, if there is one, JAX's default."""
    return contextlib.nullcontext() if device is None else jax.default_device(device)


@contextlib.contextmanager
def applying_options(
    remembered: Options, explicit: Options | None = None, data: PyTree = None
) -> Iterator[Device | None]:
    """Apply the options of one call, and yield its device, or `None` if none is chosen.

    The call's `explicit` arguments take precedence, then the caller's options, and then those that
    its object `remembered` when it was made. The device defaults to that of `data`.
    """
    require_not_forked("JAX")
    chosen = (explicit or Options()).over(current_options().over(remembered))
    device = resolve_device(chosen.device) or device_of(data)
    with use_options(chosen), computing_on(device):
        yield device


def is_accelerator(device: Device | None) -> bool:
    """Return whether a device, or for `None` the default one, has memory of its own."""
    return _has_own_memory(device or default_device())


def free_bytes(device: Device | None) -> int:
    """Return the free memory where `device` computes: an accelerator's own, or else the host's.

    Under `XLA_PYTHON_CLIENT_ALLOCATOR=platform` an accelerator reports none. Nothing is then
    refused beforehand, and XLA raises when the device is full.
    """
    if not is_accelerator(device):
        return available_memory()
    stats = _statistics(device or default_device())
    if not stats.get("bytes_limit"):
        return sys.maxsize
    return max(stats["bytes_limit"] - stats["bytes_in_use"], 0)


def buffer_bytes(device: Device | None) -> int:
    """Return the limit for one block, batch or tile on an accelerator. The host has a budget."""
    if not is_accelerator(device):
        return sys.maxsize
    return free_bytes(device) // _BUFFERS_IN_AN_ACCELERATOR


def reserved_bytes() -> int:
    """Return the bytes that this process has reserved on its default accelerator, but not used."""
    stats = _statistics(default_device()) if is_accelerator(None) else {}
    return max(stats.get("pool_bytes", 0) - stats.get("bytes_in_use", 0), 0)


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise XLA's error: a `JaxRuntimeError` on a first call, and later a `ValueError`."""
    is_from_xla = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    text = str(error)
    return is_from_xla and ("RESOURCE_EXHAUSTED" in text or "out of memory" in text.lower())


def _has_own_memory(device: Device) -> bool:
    return bool(device.platform != "cpu")


def _statistics(device: Device) -> Mapping[str, int]:
    return device.memory_stats() or {}


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike | None) -> np.ndarray:
    """Return an uninitialised array that `as_host_array` can hand to JAX without a copy."""
    dtype = np.dtype(dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + nbytes].view(dtype).reshape(shape)


def as_contiguous(values: np.ndarray) -> np.ndarray:
    """Return `values` if it is C-contiguous, and else an aligned copy."""
    if values.flags.c_contiguous:
        return values
    copy = aligned_empty(values.shape, values.dtype)
    copy[...] = values
    return copy


def as_host_array(values: np.ndarray) -> Any:
    """Return `values` as a `jax.Array` on the CPU, or a read-only view if JAX cannot hold them."""
    if is_narrowed(values.dtype) or is_broken_by_fork("JAX") or (host := host_device()) is None:
        view = values.view()
        view.flags.writeable = False
        return view
    # Left uncommitted, the array combines with data on any device, as stock's draws do.
    with jax.default_device(host), jax.ensure_compile_time_eval():
        return jax.device_put(values)


def would_leave_host() -> bool:
    """Return whether computing on a host array would copy all of it to another device."""
    return not is_broken_by_fork("JAX") and host_device() not in (None, default_device())


def uses_x64() -> bool:
    """Return whether 64-bit types are on in this thread."""
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def is_narrowed(dtype: np.dtype) -> bool:
    """Return whether JAX would cut a dtype to 32 bits, as it does where x64 is off."""
    return jax.dtypes.canonicalize_dtype(dtype) != dtype


def is_key(value: object) -> bool:
    """Return whether `value` is, or describes, an array of typed random keys."""
    dtype = getattr(value, "dtype", None)
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct) and jax.dtypes.issubdtype(
        dtype, jax.dtypes.prng_key
    )


def without_keys(value: Any) -> Any:
    """Return a typed random key's integers, and any other array unchanged."""
    return jax.random.key_data(value) if is_key(value) else value


def key_impl(value: object) -> str:
    """Return the name of a key's PRNG. Unlike `jax.random.key_impl`, it takes a shape too."""
    seen = []
    jax.eval_shape(lambda key: seen.append(str(jax.random.key_impl(key))), value)
    return seen[0]


def from_host(template: object, values: np.ndarray) -> jax.Array:
    """Undo `to_host`: copy values to the default device, as keys if `template` is a key."""
    array = jax.numpy.array(values)
    return jax.random.wrap_key_data(array, impl=key_impl(template)) if is_key(template) else array


def to_host(value: object) -> np.ndarray:
    """Convert an array to NumPy. On the CPU this gives a view, not a copy."""
    value = without_keys(value)
    if _is_concrete(value):
        require_one_host(value)
        # JAX caches the host copy on the array, so a temporary alias is converted instead.
        shards = [shard.data for shard in value.addressable_shards]
        if len(shards) > 1 or is_accelerator(shards[0].device):
            value = jax.make_array_from_single_device_arrays(value.shape, value.sharding, shards)
    return np.asarray(value)


def iter_host_rows(value: Any, most_bytes: int) -> Iterator[np.ndarray]:
    """Yield an array's rows in NumPy, some at a time, so that the host holds no whole copy."""
    on_accelerator = _is_concrete(value) and any(map(is_accelerator, value.devices()))
    is_sliced = on_accelerator and len(value.devices()) == 1 and value.ndim and not is_key(value)
    rows = value if is_sliced else np.atleast_1d(to_host(value))
    step = max(most_bytes * len(rows) // max(rows.nbytes, 1), 1)
    if step >= len(rows):
        yield to_host(rows)
        return
    for start in range(0, len(rows), step):
        with jax.ensure_compile_time_eval():
            piece = rows[start : start + step]
        yield to_host(piece)


def move_to(tree: PyTree, device: Device | None) -> PyTree:
    """Move a pytree's JAX arrays to `device`. The default device alone does not move them."""
    if device is None:
        return tree
    return _map_arrays(lambda array: jax.device_put(array, device), tree)


def match_shardings(tree: PyTree, shardings: PyTree) -> PyTree:
    """Give each array the sharding that a compiled function expects. `None` means any."""

    def placed(leaf: jax.Array, to: jax.sharding.Sharding | None) -> jax.Array:
        return leaf if to is None or leaf.sharding == to else jax.device_put(leaf, to)

    return jax.tree.map(placed, tree, shardings)


def device_of(tree: PyTree) -> Device | None:
    """Return the device that a pytree's arrays are committed to, if there is exactly one."""
    devices = {device for x in _arrays_in(tree) if x.committed for device in x.devices()}
    return devices.pop() if len(devices) == 1 else None


def require_one_host(tree: PyTree) -> None:
    """Refuse arrays of which this process has only a part."""
    for array in _arrays_in(tree):
        if not (array.is_fully_addressable or array.is_fully_replicated):
            raise ValueError(
                f"An array of shape {array.shape} is spread over several hosts, and this call "
                "must read all of it in one process. Shard it over jax.local_devices() alone. To "
                "use several machines, give each the data and pass executor=."
            )


def _arrays_in(tree: PyTree) -> list[jax.Array]:
    """Return a pytree's JAX arrays, other than tracers."""
    arrays = []
    for leaf in jax.tree.leaves(tree, is_leaf=_is_opaque_node):
        if type(leaf) is dict:
            arrays += _arrays_in(list(leaf.values()))
        elif _is_concrete(leaf):
            arrays.append(leaf)
    return arrays


def _map_arrays(function: Callable[[jax.Array], jax.Array], tree: PyTree) -> PyTree:
    """Map over JAX arrays. A container without any is kept, so the model may still write to it."""

    def of_leaf(leaf: object) -> object:
        if type(leaf) is dict and _arrays_in(leaf):
            return {key: _map_arrays(function, value) for key, value in leaf.items()}
        return function(leaf) if _is_concrete(leaf) else leaf

    return jax.tree.map(of_leaf, tree, is_leaf=lambda x: _is_opaque_node(x) or not _arrays_in(x))


def _is_opaque_node(node: object) -> bool:
    """Recognise a node not to flatten: JAX would sort a dict, and load a `DrawArray`."""
    return type(node) is dict or hasattr(type(node), "__array_function__")


def _is_concrete(value: object) -> TypeGuard[jax.Array]:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
