"""`SampleCollector`: a public sink for the draws of a user's own sampling loop."""

import contextlib
import dataclasses
import functools
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from .._pickles import stable
from .._runtime import timing
from .._runtime.budget import Budget
from .._runtime.devices import to_host
from .._runtime.messages import log_message
from .._runtime.options import Bytes, check_count, current_options
from .._runtime.signals import add_cleanup, remove_cleanup, uninterrupted
from .._runtime.types import PyTree
from .._store.backends import Address, StorePath
from .._store.errors import StoreError
from .._store.host import Draws, to_numpy
from .._store.location import Location
from .._store.reader import DiskTable
from .._store.schema import Readable
from .._store.target import IfExists, Target, mismatch_error
from .collect_fields import CollectFields, name_leaves, parse_rules, select_fields
from .moments import Moments, read_moments
from .output import Output
from .sink import Sink

_WRITER_STATE = ("_sink", "_selection", "_finalizer")


@stable
class SampleCollector:
    """Collects blocks of draws from any device, in host memory or in a Zarr store.

    A thread writes one block while the caller computes the next. Ctrl-C commits what has been
    appended and releases the store, and a later `append` reopens it.

    >>> import jax.numpy as jnp
    >>> with SampleCollector(num_draws=6) as collector:
    ...     for start in (0, 3):
    ...         collector.append({"x": jnp.arange(start, start + 3)})
    >>> collector.get_samples()["x"].tolist()
    [0, 1, 2, 3, 4, 5]

    :param num_draws: the most draws in each chain. Room for them is set aside once.
    :param num_chains: the number of chains.
    :param collect_fields: what to keep, as in `LowMemMCMC`. Names are paths into a block.
    :param store: a path. With `None`, draws stay in memory if they fit the budget, and go to a
        temporary store otherwise.
    :param if_exists: `"error"`, `"overwrite"`, or `"resume"` to append after what is committed.
    :param memory_budget: the most host memory to hold, in bytes or as text such as `"2GB"`.
    :param block_size: the most draws that are written at once.
    :raises FileExistsError: if the store is there already and `if_exists` is `"error"`, or the path
        holds something else.
    :raises ResumeError: if the store to resume was not made by a collector.
    """

    _sink: Sink | None = None
    _draw: PyTree = None
    """The shapes and dtypes of one draw, once a block has been appended."""
    _known: tuple[str, tuple[int, ...]] | None = None
    """The id and the counts of a store that is not held now, as last shown to the caller."""

    def __init__(
        self,
        num_draws: int,
        *,
        num_chains: int = 1,
        collect_fields: CollectFields = None,
        store: StorePath | None = None,
        if_exists: IfExists = "error",
        memory_budget: Bytes | None = None,
        block_size: int | None = None,
    ) -> None:
        self._num_draws = check_count(num_draws, "num_draws", least=0)
        self._num_chains = check_count(num_chains, "num_chains")
        self._rules = parse_rules(collect_fields)
        self._budget = Budget.of(memory_budget)
        self._block_size = None if block_size is None else check_count(block_size, "block_size")
        self._store_dir = current_options().store_dir
        self._target = Target(None if store is None else Location(store), if_exists)
        self._table: Readable | None = None
        self._closed = False
        self._set_up_interrupts()
        if (stored := self._target.inspect()) is not None:
            if stored.info:  # its checkpoints would be lost
                raise mismatch_error(self._target, ["it was not made by a SampleCollector"])
            self._table = DiskTable(self._target.location, self._target.table)
        if store is not None:  # now, as a callback of JAX's appends from another thread
            add_cleanup(self._cleanup)

    @property
    def num_draws(self) -> tuple[int, ...]:
        """The draws that each chain has so far, those of a resumed store included."""
        is_waiting = self._sink is None and self._draw is None and not self._closed
        if is_waiting and isinstance(self._table, DiskTable):
            self._table.refresh()  # an earlier collector commits when its variable is rebound
            self._known = self._table.manifest.id, self._table.counts
        return self._counts()

    @property
    def path(self) -> Address | None:
        """The store's address, or `None` for draws in memory."""
        root = self._target.root
        return None if root is None else root.path

    def append(self, block: PyTree, chain: int = 0) -> None:
        """Add draws to a chain.

        :param block: any pytree of arrays whose first axis runs over draws. Every block has the
            structure, event shapes and dtypes of the first. It is copied, so its buffers may be
            reused or donated.
        :param chain: which chain the draws continue.
        :raises ValueError: if the block is unlike the first, there is no such chain, or it would
            exceed `num_draws`.
        :raises RuntimeError: after `close`.
        :raises StoreError: if the store cannot be written.
        """
        if self._closed:
            raise RuntimeError("This SampleCollector is closed. Make another to collect more.")
        if check_count(chain, "chain", least=0) >= self._num_chains:
            raise ValueError(f"There is no chain {chain}: num_chains is {self._num_chains}.")
        block = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.asarray(x), block)
        count, draw = _block_shape(block)
        self._require_room(chain, count)
        if self._draw is not None and jax.tree.flatten(draw) != jax.tree.flatten(self._draw):
            raise ValueError(
                f"This block's draws are {_describe(draw)}, but the first block's were "
                f"{_describe(self._draw)}. Give every block the same structure, shapes and dtypes."
            )
        with self._writing():
            if self._sink is None:
                self._sink = self._open(draw)
                self._require_room(chain, count)
            self._sink.gather(chain, count, list(map(to_host, self._selection.pick(block))))
            if time.monotonic() - self._flushed_at > timing.COMMIT_SECONDS:
                self._flush()
            self._sink.report()

    def flush(self) -> None:
        """Commit everything appended so far, and wait for that.

        :raises StoreError: if the store cannot be written.
        """
        with self._writing():
            self._flush()

    def close(self) -> None:
        """Commit everything, and release the store. The draws can still be read.

        :raises StoreError: if the store cannot be written.
        """
        with self._writing():
            self._closed = True
            remove_cleanup(self._cleanup)
            if self._sink is not None:
                self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def get_samples(self, group_by_chain: bool = False, lazy: bool | None = None) -> PyTree:
        """Return the draws that every chain has, in the blocks' structure.

        Draws in memory, and stored sites of up to 32 MiB, are JAX arrays on the CPU. A larger
        stored site is a `DrawArray`.

        :param group_by_chain: whether the chains have an axis of their own, first. If not, they are
            put end to end.
        :param lazy: make every site a `DrawArray`. By default, the option of that name.
        :return: a pytree of draws.
        :raises RuntimeError: before the first `append`.
        """
        return self._draws().tree(group_by_chain, lazy=lazy)

    def get_moments(self, group_by_chain: bool = False) -> dict[str, Moments]:
        """Return the mean and variance of each site that is kept as `"moments"`.

        :param group_by_chain: whether to give each chain's own. If not, they are pooled.
        :return: the `Moments` of each such site, by name.
        """
        return read_moments(self._draws().table, group_by_chain)

    def to_numpy(self, group_by_chain: bool = False) -> PyTree:
        """Load all the draws as NumPy arrays.

        :param group_by_chain: whether the chains have an axis of their own, first. If not, they are
            put end to end.
        :return: the arrays, by site.
        :raises MemoryError: if they exceed the free memory. The budget does not apply.
        """
        return to_numpy(self.get_samples(group_by_chain))

    def __getstate__(self) -> dict[str, object]:
        # A closed collector needs only its table, so its pickle names no class of the writer.
        local = ("_lock", "_is_writing", "_cleanup", *(_WRITER_STATE if self._closed else ()))
        return {name: value for name, value in vars(self).items() if name not in local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Releases up to 0.2.0 pickled a closed collector's sink too.
        kept = {name: value for name, value in state.items() if name not in _WRITER_STATE}
        vars(self).update(kept, _budget=Budget.from_pickle(state["_budget"]))
        self._set_up_interrupts()

    def _set_up_interrupts(self) -> None:
        self._lock, self._is_writing = threading.RLock(), False
        self._cleanup = functools.partial(_release_on_signal, weakref.ref(self))
        weakref.finalize(self, remove_cleanup, self._cleanup)

    def _counts(self) -> tuple[int, ...]:
        if self._sink is not None:
            return self._sink.taken
        return (0,) * self._num_chains if self._table is None else self._table.counts

    def _require_room(self, chain: int, count: int) -> None:
        if (held := self._counts()[chain]) + count > self._num_draws:
            raise ValueError(
                f"Chain {chain} has {held} draws, and {count} more exceed "
                f"num_draws={self._num_draws}. Make the collector with a larger num_draws."
            )

    def _flush(self) -> None:
        if self._sink is not None:
            self._sink.flush()
            self._flushed_at = time.monotonic()

    def _open(self, draw: PyTree) -> Sink:
        self._selection = select_fields(draw, name_leaves(draw, "posterior"), self._rules)
        output = Output(
            selection=self._selection,
            num_chains=self._num_chains,
            num_draws=self._num_draws,
            target=self._target,
            budget=self._budget,
            block_size=self._block_size,
            staged_lanes=self._num_chains,
            store_dir=self._store_dir,
        )
        sink = Sink.open(output, resumed=self._target.inspect())
        if isinstance(table := sink.table, DiskTable):
            if self._known not in (None, (table.manifest.id, table.counts)):
                sink.close()
                raise StoreError(
                    f"Another writer has changed {sink.location} since this SampleCollector last "
                    'looked. Make a new one with if_exists="resume", and go on from its num_draws.'
                )
            if isinstance(self._table, DiskTable):
                table.temporary = self._table.temporary
        self._target, self._table, self._draw = sink.target, sink.table, draw
        self._flushed_at = time.monotonic()
        # A collector that is dropped, or alive at exit, still commits and releases its store.
        self._finalizer = weakref.finalize(self, sink.close)
        return sink

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Lock the sink, and defer Ctrl-C so that no block is left half copied."""
        table = self._table
        kept = table.kept_on_error() if isinstance(table, DiskTable) else contextlib.nullcontext()
        with uninterrupted(), self._lock, kept:
            self._is_writing = True
            try:
                yield
            finally:
                self._is_writing = False
                # Added after the lease's, so it runs first. A notebook resets handlers each cell.
                if self._sink is not None and self._sink.writer is not None:
                    add_cleanup(self._cleanup)

    def _release_store(self) -> None:
        """Commit and release the store, because a signal is about to raise."""
        with self._lock:
            if self._sink is None or not isinstance(table := self._table, DiskTable):
                return
            sink, self._sink, was_closed, self._closed = self._sink, None, self._closed, True
            self._finalizer.detach()
            if self._is_writing:  # a second Ctrl-C: what is not committed cannot be trusted
                return
            try:
                sink.close()
            except Exception as error:  # it must not take the place of the interrupt
                sink.keep()
                log_message(str(error))
                return
            self._closed, self._known = was_closed, (table.manifest.id, table.counts)
            self._target = dataclasses.replace(self._target, if_exists="resume")

    def _draws(self) -> Draws:
        self.flush()
        if self._table is None:
            raise RuntimeError("Nothing has been collected yet. Call append first.")
        return Draws(self._table, self._budget)


def _release_on_signal(reference: weakref.ref[SampleCollector], _: BaseException) -> None:
    if (collector := reference()) is not None:
        collector._release_store()


def _block_shape(block: PyTree) -> tuple[int, PyTree]:
    """Return the number of draws in a block, and the shapes and dtypes of a single draw."""
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(block)}
    if len(lengths) != 1 or lengths == {()}:
        raise ValueError(
            "Every array in a block needs a first axis of the same length, which runs over draws, "
            f"but this block is {_describe(block)}. For one draw, add that axis: x[None]."
        )
    draw = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), block)
    return lengths.pop()[0], draw


def _describe(tree: PyTree) -> str:
    return str(jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree))
