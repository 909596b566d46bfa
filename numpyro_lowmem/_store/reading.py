"""Handing a table's draws to the user."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._arrays.draw_array import DrawArray, bytes_to_load, is_lazy
from .._arrays.tiles import MemorySource, everything
from .._pickles import stable
from .._runtime.budget import Budget
from .._runtime.devices import as_host_array, contiguous, would_leave_host
from .._runtime.memory import require_memory
from .._runtime.options import current_options
from .._runtime.sizes import MiB
from .._runtime.types import PyTree
from .protocol import Readable

LOADED_SITE_BYTES = 32 * MiB
# Small sites are loaded, smallest first, up to half the budget or this, whichever is more.
_LOADED_TOTAL_BYTES = 128 * MiB


@stable
class Draws:
    """The draws that every chain of a table has, at one moment."""

    def __init__(self, table: Readable, budget: Budget | int) -> None:
        self.table = table
        self.budget = Budget.unpickled(budget)
        self.count = min(table.counts)
        self._loaded: dict[int, np.ndarray] = {}
        self._arrays: dict[tuple[int, bool, bool], Any] = {}
        self._lazy = self._too_large()

    def tree(
        self,
        group_by_chain: bool,
        part: Callable[[Any], Any] = lambda tree: tree,
        lazy: bool | None = None,
    ) -> Any:
        """`part` of the table's pytree: JAX arrays on the CPU, and `DrawArray`s for large sites.

        With `lazy`, which is by default the option, all but random keys are `DrawArray`s.
        """
        lazy = chosen_laziness(lazy)
        return jax.tree.map(
            lambda n: self._array(n, group_by_chain, lazy), part(self.table.schema.skeleton)
        )

    def lazy_tree(
        self, group_by_chain: bool, part: Callable[[Any], Any] = lambda tree: tree
    ) -> Any:
        """The same, with nothing loaded."""
        return jax.tree.map(
            lambda n: self.lazy(n, group_by_chain), part(self.table.schema.skeleton)
        )

    def lazy(self, number: int, group_by_chain: bool, defers: bool | None = None) -> DrawArray:
        source = self.table.source(number, self.count)
        return DrawArray(source, not group_by_chain, self.budget, defers)

    def _array(self, number: int, group_by_chain: bool, lazy: bool | None) -> Any:
        field = self.table.schema.fields[number]
        nbytes = field.nbytes * self.table.layout.num_chains * self.count
        stays_lazy = number in self._lazy or (_must_stay(nbytes) and not field.key_impl)
        if (lazy and not field.key_impl) or (stays_lazy and lazy is not None):
            return self.lazy(number, group_by_chain, lazy)
        key = number, group_by_chain, stays_lazy
        if key not in self._arrays or _was_donated(self._arrays[key]):
            self._arrays[key] = (self.lazy if stays_lazy else self._load)(number, group_by_chain)
        return self._arrays[key]

    def _load(self, number: int, group_by_chain: bool) -> Any:
        if number not in self._loaded:
            whole = self.table.source(number, self.count)
            self._loaded[number] = contiguous(whole.read(everything(whole.shape)))
        # A reshape in NumPy is a view, and in JAX a copy.
        values = as_host_array(
            self._loaded[number].reshape(self.lazy(number, group_by_chain).shape)
        )
        impl = self.table.schema.fields[number].key_impl
        return jax.random.wrap_key_data(values, impl=impl) if impl else values

    def _too_large(self) -> set[int]:
        """The fields to leave where they are, among those whose loading would take memory."""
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

    def __reduce__(self) -> tuple[Any, ...]:
        return Draws, (self.table, self.budget)


def chosen_laziness(lazy: bool | None) -> bool | None:
    """The argument, else the option. `None` if neither is given."""
    return current_options().lazy if lazy is None else bool(lazy)


def delivered(values: np.ndarray) -> Any:
    """Results in host memory, as the kind of array that `Draws.tree` gives."""
    if values.ndim and _must_stay(values.nbytes):
        return DrawArray(MemorySource(values[None]), merged=True)
    return as_host_array(values)


def _was_donated(array: Any) -> bool:
    return isinstance(array, jax.Array) and array.is_deleted()


def _must_stay(nbytes: int) -> bool:
    """As a JAX array, even `x[0]` would move all of a large site to the default accelerator."""
    return nbytes > LOADED_SITE_BYTES and would_leave_host()


def to_numpy(tree: PyTree) -> Any:
    """Load a pytree of draws, or refuse with its size."""
    lazy = [leaf for leaf in jax.tree.leaves(tree, is_leaf=is_lazy) if is_lazy(leaf)]
    require_memory(
        sum(map(bytes_to_load, lazy)),
        "Loading all the draws",
        "Use get_samples(), whose large sites stay on disk, and index or reduce them.",
    )
    return jax.tree.map(
        lambda x: x.to_numpy() if is_lazy(x) else np.asarray(x), tree, is_leaf=is_lazy
    )
