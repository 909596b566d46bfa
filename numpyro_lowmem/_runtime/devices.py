"""Moving arrays between the host and JAX's devices."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import jax
import numpy as np

from .. import _upstream  # noqa: F401 (loaded now, and not in the middle of a fork)
from .budget import available_memory
from .signals import is_unusable
from .types import Device, DeviceName, PyTree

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
    """`values` as a `jax.Array` on the CPU, or where JAX cannot hold them as a read-only view."""
    is_narrowed = jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype  # without x64
    if is_narrowed or is_unusable("JAX") or (host := host_device()) is None:
        view = values.view()
        view.flags.writeable = False
        return view
    # Left uncommitted, the array combines with data on any device, as stock's draws do.
    with jax.default_device(host), jax.ensure_compile_time_eval():
        return jax.device_put(values)


def would_leave_host() -> bool:
    """Whether JAX would move what `as_host_array` returns elsewhere, whole, to compute on it."""
    return not is_unusable("JAX") and host_device() not in (None, default_device())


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
    value = without_keys(value)
    if _is_placed(value):
        require_one_host(value)
        # JAX keeps a host copy on the array that it was asked of, so a passing twin is asked.
        shards = [shard.data for shard in value.addressable_shards]
        if len(shards) > 1 or is_accelerator(shards[0].device):
            value = jax.make_array_from_single_device_arrays(value.shape, value.sharding, shards)
    return np.asarray(value)


def pieces_on_host(value: Any, most_bytes: int) -> Iterator[np.ndarray]:
    """An array's rows in NumPy, some at a time, so that no whole copy is made on the host."""
    is_apart = _is_placed(value) and any(map(is_accelerator, value.devices()))
    is_sliced = is_apart and len(value.devices()) == 1 and value.ndim and not is_key(value)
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


def placed_as(tree: PyTree, shardings: PyTree) -> PyTree:
    """A pytree with each array where a compiled function wants it: anywhere, if it is unused."""

    def placed(leaf: jax.Array, to: Any) -> jax.Array:
        return leaf if to is None or leaf.sharding == to else jax.device_put(leaf, to)

    return jax.tree.map(placed, tree, shardings)


def device_of(tree: PyTree) -> Device | None:
    """The one device that the user has put a pytree's arrays on, if there is one."""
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
    """A pytree's JAX arrays, but for tracers."""
    arrays = []
    for leaf in jax.tree.leaves(tree, is_leaf=_is_kept_whole):
        if type(leaf) is dict:
            arrays += _arrays_in(list(leaf.values()))
        elif _is_placed(leaf):
            arrays.append(leaf)
    return arrays


def _map_arrays(function: Callable[[jax.Array], jax.Array], tree: PyTree) -> PyTree:
    """What holds no array stays the object that it was, so the model may still write into it."""

    def of_leaf(leaf: Any) -> Any:
        if type(leaf) is dict and _arrays_in(leaf):
            return {key: _map_arrays(function, value) for key, value in leaf.items()}
        return function(leaf) if _is_placed(leaf) else leaf

    return jax.tree.map(of_leaf, tree, is_leaf=lambda x: _is_kept_whole(x) or not _arrays_in(x))


def _is_kept_whole(node: Any) -> bool:
    """JAX would sort a dict, whose order a model may follow, and would load a `DrawArray`."""
    return type(node) is dict or hasattr(type(node), "__array_function__")


def _is_placed(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
