"""Draws in memory that XLA owns, for a library that donates them to a compiled function.

PyMC transforms its draws in place that way. XLA cannot reuse memory that NumPy owns, so with our
usual arrays it would hold the draws twice.
"""

import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.draw_array import DrawArray
from .._arrays.tiles import MemorySource, Source, tile_shape, tiles
from .._runtime.budget import release_freed_memory
from .._runtime.forks import is_unusable
from .._runtime.hardware import default_device, host_device
from .._runtime.memory import available_memory
from .._runtime.sizes import MiB
from .host import HostTable
from .protocol import Layout
from .reading import Draws
from .schema import Schema

# A second copy of less than this costs less than the compilation that would avoid it.
_LEAST_BYTES = MiB
_READ_BYTES = 4 * MiB


class DonatableTable(HostTable):
    """A table whose large fields are JAX arrays. As in stock, donating one uses it up."""

    def __init__(self, schema: Schema, layout: Layout) -> None:
        super().__init__(schema, layout)
        self._lock = threading.Lock()
        self.owned: dict[int, jax.Array] = {}
        """Each is made at its first write, when the memory that compiling takes is free again."""
        self._large = {
            number
            for number, field in schema.drawn.items()
            if not (field.narrowed or field.key_impl) and _is_worth_owning(self._arrays[number])
        }

    def source(self, field: int, count: int) -> Source:
        with self._lock:
            if field not in self.owned:
                return super().source(field, count)
            return MemorySource(np.asarray(self.owned[field])[:, :count])

    def write(self, lane: int, start: int, values: dict[int, np.ndarray]) -> None:
        super().write(lane, start, {n: x for n, x in values.items() if n not in self._large})
        with self._lock:
            for number in values.keys() & self._large:
                if number not in self.owned:
                    self.owned[number] = _zeros(self._arrays.pop(number))
                corner = (self.layout.chains(lane).start, start)
                self.owned[number] = _put(self.owned[number], values[number], corner)

    def __reduce__(self) -> tuple[Any, ...]:
        return HostTable.pickled_copy_of(self)


class DonatableDraws(Draws):
    """Draws whose large sites, by chain, reach a compiled function in memory that XLA owns."""

    def lazy(self, number: int, group_by_chain: bool, defers: bool | None = None) -> DrawArray:
        if self.table.in_memory or not group_by_chain:
            return super().lazy(number, group_by_chain, defers)
        return _DonatableArray(self.table.source(number, self.count), False, self.budget, defers)

    def _load(self, number: int, group_by_chain: bool) -> Any:
        table = self.table
        if group_by_chain and not table.schema.fields[number].key_impl:
            if isinstance(table, DonatableTable):
                if number in table.owned and self.count == table.layout.num_draws:
                    return table.owned[number]
            elif _is_worth_owning(source := table.source(number, self.count)):
                return _read(source)
        return super()._load(number, group_by_chain)


class _DonatableArray(DrawArray):
    _owned: Callable[[], jax.Array | None] | None = None

    def _as_leaf(self) -> Any:
        if not _is_worth_owning(self._source) or self.nbytes > available_memory():
            return self._load()
        # One call of a compiled function asks for the leaf several times.
        leaf = self._owned() if self._owned else None
        if leaf is None or leaf.is_deleted():
            self._tell_if_large(self.nbytes)
            leaf = _read(self._source)
            self._owned = weakref.ref(leaf)
        return leaf

    def __reduce__(self) -> tuple[Any, ...]:
        return DrawArray, (self._source, self._merged, self._budget, self._is_lazy)


jax.tree_util.register_pytree_node(
    _DonatableArray, lambda array: ((array._as_leaf(),), None), lambda _, leaves: next(iter(leaves))
)


def _is_worth_owning(draws: Source | np.ndarray) -> bool:
    return (
        math.prod(draws.shape) * draws.dtype.itemsize >= _LEAST_BYTES
        and jax.dtypes.canonicalize_dtype(draws.dtype) == draws.dtype
        and not is_unusable("JAX")
        and default_device() == host_device()
    )


def _read(source: Source) -> jax.Array:
    release_freed_memory()
    whole = _zeros(source)
    tile = tile_shape(source.shape, source.chunks, _READ_BYTES // source.dtype.itemsize)
    for part in tiles(source.shape, tile):
        whole = _put(whole, source.read(part), [axis.start for axis in part])
    return whole


@contextlib.contextmanager
def _on_host() -> Iterator[None]:
    # The writer's thread has none of the caller's settings.
    with jax.enable_x64(True), jax.default_device(host_device()), jax.ensure_compile_time_eval():
        yield


def _zeros(like: Source | np.ndarray) -> jax.Array:
    with _on_host():
        return jnp.zeros(like.shape, like.dtype)


def _put(whole: jax.Array, part: np.ndarray, corner: Sequence[int]) -> jax.Array:
    """`whole` with `part` written in. It is used up, unless NumPy has a view of it."""
    starts = [*corner, *[0] * (whole.ndim - len(corner))]
    with _on_host():
        return _update(whole, part, starts).block_until_ready()


@functools.partial(jax.jit, donate_argnums=0)
def _update(whole: jax.Array, part: jax.Array, starts: list[jax.Array]) -> jax.Array:
    return jax.lax.dynamic_update_slice(whole, part, starts)
