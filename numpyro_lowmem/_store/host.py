"""Draws in host memory: the in-memory table, and the arrays that users get from any table.

The `Donatable` classes keep draws in memory that XLA owns, for a library that donates them to a
compiled function, as PyMC does to transform its draws in place. XLA cannot reuse memory that NumPy
owns, so with our usual arrays it would hold the draws twice.
"""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.draw_array import DrawArray, PickledArray, bytes_to_load, is_draw_array
from .._arrays.sources import MemorySource, Source, iter_tiles, nbytes_of, read_all
from .._pickles import stable
from .._runtime.budget import Budget, available_memory, release_freed_memory, require_memory
from .._runtime.devices import (
    aligned_empty,
    as_contiguous,
    as_host_array,
    default_device,
    host_device,
    is_narrowed,
    would_leave_host,
)
from .._runtime.options import MiB, current_options
from .._runtime.signals import is_broken_by_fork
from .._runtime.types import Array, PyTree
from .schema import Commit, Layout, Readable, Schema

LOADED_SITE_BYTES = 32 * MiB
# Small sites are loaded, smallest first, up to half the budget or this, whichever is more.
_LOADED_TOTAL_BYTES = 128 * MiB
# A second copy of less than this costs less than the compilation that would avoid it.
_MIN_DONATED_BYTES = MiB
_READ_BYTES = 4 * MiB


@stable
class HostTable:
    """A table in host memory: one array per field, whose unwritten pages cost nothing."""

    in_memory = True

    def __init__(self, schema: Schema, layout: Layout) -> None:
        self.schema = schema
        self.layout = layout
        self._commits = [Commit()] * layout.num_lanes
        self._written = [0] * layout.num_lanes
        self._arrays = {
            number: aligned_empty((layout.num_chains, layout.num_draws, *field.shape), field.stored)
            for number, field in schema.drawn.items()
        }

    @staticmethod
    def pickled_copy_of(table: Readable) -> tuple[object, ...]:
        """Return a `__reduce__` value that copies the commits, and the draws of all chains."""
        count, lanes = min(table.counts), range(table.layout.num_lanes)
        state = {
            "schema": table.schema,
            "layout": dataclasses.replace(table.layout, num_draws=count),
            # A commit keeps its own count, as its running sums are over that many draws.
            "_commits": [table.last_commit(lane) for lane in lanes],
            "_written": [count for _ in lanes],
            "_arrays": {
                number: PickledArray(table.source(number, count), dtype=field.stored)
                for number, field in table.schema.drawn.items()
            },
        }
        return object.__new__, (HostTable,), state

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(commit.count for commit in self._commits)

    def source(self, field: int, count: int) -> Source:
        dtype = jnp.dtype(self.schema.fields[field].dtype)
        return MemorySource(self._arrays[field][:, :count], dtype)

    def last_commit(self, lane: int) -> Commit:
        return self._commits[lane]

    def write(self, lane: int, start: int, values: dict[int, np.ndarray]) -> None:
        for number, block in values.items():
            self._written[lane] = stop = start + block.shape[1]
            self._arrays[number][self.layout.chains(lane), start:stop] = block

    def widen(self, field: int) -> None:
        schema, narrow = self.schema.with_widened(field), self._arrays[field]
        wide = aligned_empty(narrow.shape, schema.fields[field].stored)
        for lane, count in enumerate(self._written):
            wide[self.layout.chains(lane), :count] = narrow[self.layout.chains(lane), :count]
        self._arrays[field] = wide
        self.schema = schema

    def commit(self, lane: int, commit: Commit) -> None:
        self._commits[lane] = commit

    def close(self) -> Readable:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if min(self.counts) < self.layout.num_draws:  # the rest is uninitialised memory
            return HostTable.pickled_copy_of(self)
        return super().__reduce_ex__(protocol)


@stable
class Draws:
    """The draws that every chain of a table has, at one moment."""

    def __init__(self, table: Readable, budget: Budget | int) -> None:
        self.table = table
        self.budget = Budget.from_pickle(budget)
        self.count = min(table.counts)
        self._loaded: dict[int, np.ndarray] = {}
        self._arrays: dict[tuple[int, bool, bool], Array | DrawArray] = {}
        self._lazy = self._choose_lazy_fields()

    def tree(
        self,
        group_by_chain: bool,
        part: Callable[[PyTree], PyTree] = lambda tree: tree,
        lazy: bool | None = None,
    ) -> PyTree:
        """Return `part` of the table's pytree, as JAX arrays on the CPU or, if large, `DrawArray`s.

        With `lazy`, which is by default the option, all but random keys are `DrawArray`s.
        """
        lazy = resolve_lazy(lazy)
        return jax.tree.map(
            lambda n: self._array(n, group_by_chain, lazy), part(self.table.schema.skeleton)
        )

    def lazy_tree(
        self, group_by_chain: bool, part: Callable[[PyTree], PyTree] = lambda tree: tree
    ) -> PyTree:
        """Return `part` of the table's pytree as `DrawArray`s, loading nothing."""
        return jax.tree.map(
            lambda n: self.draw_array(n, group_by_chain), part(self.table.schema.skeleton)
        )

    def draw_array(self, number: int, group_by_chain: bool) -> DrawArray:
        source = self.table.source(number, self.count)
        return DrawArray(source, not group_by_chain, self.budget)

    def _array(self, number: int, group_by_chain: bool, lazy: bool | None) -> Array | DrawArray:
        field = self.table.schema.fields[number]
        nbytes = field.nbytes * self.table.layout.num_chains * self.count
        stays_lazy = number in self._lazy or (
            _would_move_to_accelerator(nbytes) and not field.key_impl
        )
        if lazy and not field.key_impl:
            return self.draw_array(number, group_by_chain)
        key = number, group_by_chain, stays_lazy
        if key not in self._arrays or _was_donated(self._arrays[key]):
            self._arrays[key] = (self.draw_array if stays_lazy else self._load)(
                number, group_by_chain
            )
        return self._arrays[key]

    def _load(self, number: int, group_by_chain: bool) -> Array:
        if number not in self._loaded:
            self._loaded[number] = as_contiguous(read_all(self.table.source(number, self.count)))
        # A reshape in NumPy is a view, and in JAX a copy.
        values = as_host_array(
            self._loaded[number].reshape(self.draw_array(number, group_by_chain).shape)
        )
        impl = self.table.schema.fields[number].key_impl
        return jax.random.wrap_key_data(values, impl=impl) if impl else values

    def _choose_lazy_fields(self) -> set[int]:
        """Choose the fields not to load, among those whose loading would take memory."""
        layout, fields = self.table.layout, self.table.schema.drawn
        room = max(self.budget.loaded_sites, _LOADED_TOTAL_BYTES)
        whole = self.count == layout.num_draws or layout.num_chains == 1
        lazy = set()
        for number, field in sorted(fields.items(), key=lambda pair: pair[1].nbytes):
            plain = self.table.in_memory and not field.narrowed
            if plain and whole:
                continue
            nbytes = field.nbytes * layout.num_chains * self.count
            room -= nbytes
            if room < 0 or (nbytes > LOADED_SITE_BYTES and not plain):
                lazy.add(number)
        return lazy

    def __reduce__(self) -> tuple[object, ...]:
        return Draws, (self.table, self.budget)


def resolve_lazy(lazy: bool | None) -> bool:
    """Whether every site is to be a `DrawArray`: the argument, else the option."""
    return bool(current_options().lazy if lazy is None else lazy)


def as_result_array(values: np.ndarray) -> Array | DrawArray:
    """Wrap results in host memory as the kind of array that `Draws.tree` gives."""
    if values.ndim and _would_move_to_accelerator(values.nbytes):
        return DrawArray(MemorySource(values[None]), merged=True)
    return as_host_array(values)


def _was_donated(array: object) -> bool:
    return isinstance(array, jax.Array) and array.is_deleted()


def _would_move_to_accelerator(nbytes: int) -> bool:
    # As a JAX array, even `x[0]` would move all of a large site to the default accelerator.
    return nbytes > LOADED_SITE_BYTES and would_leave_host()


def to_numpy(tree: PyTree) -> PyTree:
    """Load a pytree of draws, or refuse with its size."""
    lazy = [leaf for leaf in jax.tree.leaves(tree, is_leaf=is_draw_array) if is_draw_array(leaf)]
    require_memory(
        sum(map(bytes_to_load, lazy)),
        "Loading all the draws",
        "Use get_samples(), whose large sites stay on disk, and index or reduce them.",
    )
    return jax.tree.map(
        lambda x: x.to_numpy() if is_draw_array(x) else np.asarray(x), tree, is_leaf=is_draw_array
    )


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
                    self.owned[number] = _owned_zeros(self._arrays.pop(number))
                corner = (self.layout.chains(lane).start, start)
                self.owned[number] = _write_into(self.owned[number], values[number], corner)

    def __reduce__(self) -> tuple[object, ...]:
        return HostTable.pickled_copy_of(self)


class DonatableDraws(Draws):
    """Draws whose large sites, by chain, reach a compiled function in memory that XLA owns."""

    def draw_array(self, number: int, group_by_chain: bool) -> DrawArray:
        if self.table.in_memory or not group_by_chain:
            return super().draw_array(number, group_by_chain)
        return _DonatableArray(self.table.source(number, self.count), False, self.budget)

    def _load(self, number: int, group_by_chain: bool) -> Array:
        table = self.table
        if group_by_chain and not table.schema.fields[number].key_impl:
            if isinstance(table, DonatableTable):
                if number in table.owned and self.count == table.layout.num_draws:
                    return table.owned[number]
            elif _is_worth_owning(source := table.source(number, self.count)):
                return _read_owned(source)
        return super()._load(number, group_by_chain)


class _DonatableArray(DrawArray):
    _owned: Callable[[], jax.Array | None] | None = None

    def _as_leaf(self) -> Array:
        if not _is_worth_owning(self._source) or self.nbytes > available_memory():
            return self._load()
        # One call of a compiled function asks for the leaf several times.
        leaf = self._owned() if self._owned else None
        if leaf is None or leaf.is_deleted():
            self._warn_if_large(self.nbytes)
            leaf = _read_owned(self._source)
            self._owned = weakref.ref(leaf)
        return leaf

    def __reduce__(self) -> tuple[object, ...]:
        return DrawArray, (self._source, self._merged, self._budget)


jax.tree_util.register_pytree_node(
    _DonatableArray, lambda array: ((array._as_leaf(),), None), lambda _, leaves: next(iter(leaves))
)


def _is_worth_owning(draws: Source | np.ndarray) -> bool:
    return (
        nbytes_of(draws) >= _MIN_DONATED_BYTES
        and not is_narrowed(draws.dtype)
        and not is_broken_by_fork("JAX")
        and default_device() == host_device()
    )


def _read_owned(source: Source) -> jax.Array:
    release_freed_memory()
    whole = _owned_zeros(source)
    for part in iter_tiles(source.shape, source.chunks, _READ_BYTES // source.dtype.itemsize):
        whole = _write_into(whole, source.read(part), [axis.start for axis in part])
    return whole


@contextlib.contextmanager
def _on_host() -> Iterator[None]:
    # The writer's thread has none of the caller's settings.
    with jax.enable_x64(True), jax.default_device(host_device()), jax.ensure_compile_time_eval():
        yield


def _owned_zeros(like: Source | np.ndarray) -> jax.Array:
    with _on_host():
        return jnp.zeros(like.shape, like.dtype)


def _write_into(whole: jax.Array, part: np.ndarray, corner: Sequence[int]) -> jax.Array:
    """Return `whole` with `part` written in. `whole` is donated, unless NumPy has a view of it."""
    starts = [*corner, *[0] * (whole.ndim - len(corner))]
    with _on_host():
        return _update(whole, part, starts).block_until_ready()


@functools.partial(jax.jit, donate_argnums=0)
def _update(whole: jax.Array, part: jax.Array, starts: list[jax.Array]) -> jax.Array:
    return jax.lax.dynamic_update_slice(whole, part, starts)
