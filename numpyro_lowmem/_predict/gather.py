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
from .._store.draw_array import is_lazy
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
    batch_size: int | None = None,
) -> Gathered:
    """Fill the collector, from wherever its chains stand, and close it.

    `label` names the progress bar.
    """
    per_chain = samples.count // samples.num_chains
    with collector:
        most = collector._open(selection.schema).block_size
        layout = collector._readable().layout
        spans = []
        for chain, done in enumerate(collector.num_draws):
            while done < per_chain:
                stop = layout.next_stop(done, layout.block_size)
                spans.append((chain * per_chain + done, chain * per_chain + stop))
                done = stop
        if spans:
            mapper.fit(most, exact=batch_size is not None)
            ends = {stop for _, stop in spans}
            with bar(samples.count, label, initial=sum(collector.num_draws)) as shown:

                def consume(start: int, count: int, arrays: list[Any]) -> Future[None]:
                    collector._report()
                    shown.update(count)
                    block = Block(start // per_chain, count, arrays, commit=start + count in ends)
                    return collector._submit(block)

                mapper.batches(spans, consume)
    return Gathered(collector._draws(), samples.batch_shape)


def bar(total: int, label: str | None, initial: int = 0) -> Any:
    """A progress bar that stays hidden for quick work."""
    enabled = label is not None and bars_allowed()
    settings: Mapping[str, Any] = {"initial": initial, "delay": _QUIET_SECONDS, "unit": "draw"}
    return progress_bar(total, label or "", enabled=enabled, **settings)
