"""`SampleCollector`: the one road from the device to a store."""

import dataclasses
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

import jax
import numpy as np

from .._runtime.budget import resolve_budget
from .._runtime.devices import to_host
from .._runtime.executors import Workers
from .._runtime.messages import say
from .._runtime.options import current_options
from .._runtime.sizes import Bytes, format_bytes, whole_number
from .._runtime.timing import Stopwatch
from .._store.catalog import segment
from .._store.disk import DiskTable
from .._store.errors import NoRoomError, StoreError
from .._store.host import HostTable
from .._store.location import Address, Location, StorePath
from .._store.protocol import Layout, Readable, Writable
from .._store.reading import Draws, to_numpy
from .._store.schema import Schema
from .._store.target import IfExists, Target, open_table
from .._store.temporary import TemporaryStore
from .._store.writer import DiskWriter
from .dispatch import Dispatch
from .footprint import Intake
from .moments import Moments, read_moments
from .pipeline import Block, Pipeline
from .placement import Placement, limit_in_words, place
from .rules import CollectFields, parse_rules
from .selection import Selection, leaves_of, select
from .staging import Staging


class SampleCollector:
    """Collects blocks of draws from any device, in host memory or in a Zarr store.

    A thread writes one block while the caller computes the next.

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
    """

    def __init__(
        self,
        num_draws: int,
        *,
        num_chains: int = 1,
        collect_fields: CollectFields = None,
        store: StorePath | Target | None = None,
        if_exists: IfExists = "error",
        memory_budget: Bytes | None = None,
        block_size: int | None = None,
    ) -> None:
        self._num_draws = whole_number(num_draws, "num_draws", least=0)
        self._num_chains = whole_number(num_chains, "num_chains")
        self._rules = parse_rules(collect_fields)
        self._budget = resolve_budget(memory_budget)
        self._block_size = None if block_size is None else whole_number(block_size, "block_size")
        self._store_dir = current_options().store_dir
        if not isinstance(store, Target):
            store = Target(None if store is None else Location(store), if_exists)
        self._target = store
        self._table: Readable | None = None
        self._pipeline: Pipeline | None = None
        self._temporary: TemporaryStore | None = None
        self._staging: Staging | None = None
        self._finalizer: Any = None
        self._closed = False
        if store.inspect() is not None:
            self._table = DiskTable(segment(store.root, store.segment), store.table)  # type: ignore[arg-type]

    @property
    def num_draws(self) -> tuple[int, ...]:
        """The draws that each chain has so far, those of a resumed store included."""
        if self._staging is not None:
            return tuple(self._staging.counts)
        if self._table is None:
            return (0,) * self._num_chains
        return tuple(n for n in self._table.counts for _ in range(self._table.layout.lane_width))

    @property
    def path(self) -> Address | None:
        """Where the store is, or `None` for draws in memory."""
        root = self._target.root
        return None if root is None else segment(root, self._target.segment).path

    def append(self, block: Any, chain: int = 0) -> None:
        """Add draws to a chain.

        :param block: any pytree of arrays whose first axis runs over draws. Every block has the
            structure, event shapes and dtypes of the first. It is copied, so its buffers may be
            reused or donated.
        :param chain: which chain the draws continue.
        """
        if self._closed:
            raise RuntimeError("This SampleCollector is closed. Make another to collect more.")
        if whole_number(chain, "chain", least=0) >= self._num_chains:
            raise ValueError(f"There is no chain {chain}: num_chains is {self._num_chains}.")
        block = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.asarray(x), block)
        count, draw = _one_draw(block)
        if self.num_draws[chain] + count > self._num_draws:
            raise ValueError(
                f"Chain {chain} has {self.num_draws[chain]} draws, and {count} more exceed "
                f"num_draws={self._num_draws}. Make the collector with a larger num_draws."
            )
        if self._staging is None:
            self._draw = draw
            self._selection: Selection = select(draw, leaves_of(draw, "posterior"), self._rules)
            placement = self._open(self._selection.schema, staged_lanes=self._num_chains)
            submit = self._pipeline.submit if self._pipeline else None
            self._staging = Staging(self._readable(), placement.block_size, submit)
            if self._pipeline is not None:
                # A collector that is dropped, or alive at exit, still commits and lets go.
                self._finalizer = weakref.finalize(self, _finish, self._staging, self._pipeline)
        elif jax.tree.flatten(draw) != jax.tree.flatten(self._draw):
            raise ValueError(
                f"This block's draws are {_describe(draw)}, but the first block's were "
                f"{_describe(self._draw)}. Give every block the same structure, shapes and dtypes."
            )
        self._staging.add(chain, [to_host(array) for array in self._selection.pick(block)], count)
        self._report()

    def flush(self) -> None:
        """Commit everything appended so far, and wait for that."""
        if self._pipeline is not None:
            if self._staging is not None:
                self._staging.flush()
            self._pipeline.flush()

    def close(self) -> None:
        """Commit everything, and release the store. The draws can still be read."""
        self._closed = True
        pipeline, self._pipeline = self._pipeline, None
        if isinstance(self._table, DiskWriter):
            self._table = self._table.table
        if self._finalizer is not None:
            self._finalizer.detach()
        if pipeline is not None:
            _finish(self._staging, pipeline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def get_samples(self, group_by_chain: bool = False) -> Any:
        """The draws that every chain has, in the blocks' structure.

        Draws in memory, and stored sites of up to 32 MiB, are JAX arrays on the CPU. Larger
        stored sites are `DrawArray`s.
        """
        return self._draws().tree(group_by_chain)

    def get_moments(self, group_by_chain: bool = False) -> dict[str, Moments]:
        """The mean and variance of each site that is kept as `"moments"`."""
        return read_moments(self._draws().table, group_by_chain)

    def to_numpy(self, group_by_chain: bool = False) -> Any:
        """The draws as NumPy arrays, or a `MemoryError` with their size if they cannot fit."""
        return to_numpy(self.get_samples(group_by_chain))

    # The samplers know the shape of a draw in advance and fill whole blocks on the device, so
    # they enter here, past the copy that `append` makes.

    @classmethod
    def _opened(cls, intake: Intake, target: Target) -> tuple[Self, int]:
        """A collector with its room set aside, and the most draws to give it at once."""
        collector = cls(
            intake.num_draws,
            num_chains=intake.num_chains,
            store=target,
            memory_budget=intake.budget,
            block_size=intake.block_size,
        )
        try:
            placement = collector._open(intake.selection.schema, on_disk=intake.on_disk)
        except NoRoomError as error:
            raise StoreError(intake.explain(error)) from None
        return collector, placement.block_size

    @classmethod
    def _around(cls, table: Writable, report: Callable[[str], None]) -> Self:
        """A worker's collector, for its part of a table that the client has opened."""
        collector = cls(table.layout.num_draws, num_chains=table.layout.num_chains)
        collector._table, collector._pipeline = table, Pipeline(table, report)
        return collector

    def _dispatch(self, workers: Workers, watch: Stopwatch) -> Dispatch:
        assert isinstance(self._table, DiskWriter)
        return Dispatch(workers, self._table, self._target, watch)

    def _open(self, schema: Schema, staged_lanes: int = 1, on_disk: bool = False) -> Placement:
        """Set the room aside. Whatever is wrong with the budget or the store is raised here."""
        target = self._target
        placement = place(
            schema,
            self._num_chains,
            self._num_draws,
            target.lane_width,
            self._budget,
            self._block_size,
            on_disk=on_disk or target.root is not None,
            in_bucket=target.is_bucket,
            staged_lanes=staged_lanes,
        )
        layout = Layout(self._num_chains, self._num_draws, placement.block_size, target.lane_width)
        table: Writable | DiskTable
        if placement.in_memory:
            table = HostTable(schema, layout)
        else:
            if target.root is None:
                why = "are written by workers" if on_disk else None
                needed = target.room_for(target.plan(schema, layout, {}))
                self._spill(needed, placement.draws_bytes, why)
            table = open_table(self._target, schema, layout, self._temporary)
        # The callbacks lead back to the caller, and a cycle would keep the draws alive.
        self._target = dataclasses.replace(self._target, describe=dict, check=None, on_claim=None)
        self._table = table
        self._pipeline = None if isinstance(table, DiskTable) else Pipeline(table)
        block_size = min(placement.block_size, table.layout.block_size)
        return dataclasses.replace(placement, block_size=block_size)

    def _submit(self, block: Block) -> Future[None]:
        assert self._pipeline is not None
        return self._pipeline.submit(block)

    def _check(self) -> None:
        if self._pipeline is not None:
            self._pipeline.check()

    def _report(self) -> None:
        if self._pipeline is not None:
            self._pipeline.report()

    def _readable(self) -> Readable:
        if self._table is None:
            raise RuntimeError("Nothing has been collected yet. Call append first.")
        return self._table.table if isinstance(self._table, DiskWriter) else self._table

    def _draws(self) -> Draws:
        self.flush()
        return Draws(self._readable(), self._budget)

    def _leave(self) -> None:
        """Ready an unfinished store for this process to die. A temporary one then outlives it."""
        if self._temporary is not None:
            self._temporary.keep()
        if isinstance(self._table, DiskWriter):
            self._table.publish(each_array=True)

    def _spill(self, disk_bytes: int, draws_bytes: int, why: str | None) -> None:
        self._temporary = TemporaryStore(disk_bytes, self._store_dir)
        self._target = dataclasses.replace(
            self._target, root=self._temporary.location, segment=0, joins=False
        )
        why = why or f"do not fit {limit_in_words(self._budget)}"
        say(
            f"{format_bytes(draws_bytes)} of draws {why}, so they go to the temporary store "
            f"{self.path} (pass store= to keep them)."
        )


def _finish(staging: Staging | None, pipeline: Pipeline) -> None:
    try:
        if staging is not None:
            staging.flush()
    finally:
        pipeline.close()


def _one_draw(block: Any) -> tuple[int, Any]:
    """The number of draws in a block, and the shapes and dtypes of one."""
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(block)}
    if len(lengths) != 1 or lengths == {()}:
        raise ValueError(
            "Every array in a block needs a first axis of the same length, which runs over draws, "
            f"but this block is {_describe(block)}. For one draw, add that axis: x[None]."
        )
    draw = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), block)
    return lengths.pop()[0], draw


def _describe(tree: Any) -> str:
    return str(jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree))
