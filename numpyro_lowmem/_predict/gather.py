"""Mapping over draws into a `SampleCollector`."""

import dataclasses
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from .._collect.collector import SampleCollector
from .._collect.pipeline import Block
from .._collect.selection import Selection
from .._runtime.devices import as_host_array
from .._runtime.progress import bars_allowed, progress_bar
from .._runtime.timing import Stopwatch
from .._store.draw_array import is_lazy
from .._store.protocol import Layout
from .._store.reading import Draws
from .mapper import Mapper
from .samples import Samples

# A bar appears only once the work has taken this long.
_QUIET_SECONDS = 3.0


@dataclasses.dataclass(frozen=True)
class Gathered:
    """The results of one call."""

    draws: Draws
    batch_shape: tuple[int, ...]

    def tree(self) -> Any:
        """The arrays, with the batch axes of the draws that they were made from."""
        if len(self.batch_shape) in (1, 2):
            return self.draws.tree(group_by_chain=len(self.batch_shape) == 2)
        return jax.tree.map(
            lambda x: as_host_array(np.asarray(x).reshape(self.batch_shape + x.shape[1:])),
            self.draws.tree(group_by_chain=False),
            is_leaf=is_lazy,
        )


def gather(
    mapper: Mapper,
    selection: Selection,
    samples: Samples,
    collector: SampleCollector,
    label: str | None,
) -> Gathered:
    """Fill the collector, from wherever its chains stand, and close it.

    `label` names the progress bar.
    """
    with collector:
        most = collector._open(selection.schema).block_size
        fill(mapper, collector, most, label, Stopwatch())
    return Gathered(collector._draws(), samples.batch_shape)


def fill(
    mapper: Mapper,
    collector: SampleCollector,
    most: int,
    label: str | None,
    watch: Stopwatch,
    exact: bool = False,
) -> None:
    """Compute what an open collector lacks, at most `most` draws at a time."""
    layout, done = collector._readable().layout, collector.num_draws
    spans = [
        s for chain, n in enumerate(done) for s in spans_of(layout, chain, n, layout.num_draws)
    ]
    watch.end_setup(())
    if not spans:
        return
    with watch.measuring("compiling"):
        mapper.fit(most, exact)
    ends = {stop for _, stop in spans}
    with bar(layout.num_chains * layout.num_draws, label, initial=sum(done)) as shown:

        def consume(start: int, count: int, arrays: list[Any]) -> Future[None]:
            collector._report()
            shown.update(count)
            chain = start // layout.num_draws
            return collector._submit(Block(chain, count, arrays, commit=start + count in ends))

        mapper.batches(spans, consume, watch, mapper.most_threads)


def spans_of(layout: Layout, chain: int, start: int, stop: int) -> list[tuple[int, int]]:
    """Some draws of a chain, block by block, numbered through all the chains."""
    spans, first = [], chain * layout.num_draws
    while start < stop:
        end = layout.next_stop(start, min(layout.block_size, stop - start))
        spans.append((first + start, first + end))
        start = end
    return spans


def bar(total: int, label: str | None, initial: int = 0) -> Any:
    """A progress bar that stays hidden for quick work."""
    enabled = label is not None and bars_allowed()
    settings: Mapping[str, Any] = {"initial": initial, "delay": _QUIET_SECONDS, "unit": "draw"}
    return progress_bar(total, label or "", enabled=enabled, **settings)
