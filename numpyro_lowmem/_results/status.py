"""Where a run stands and what it holds, in words and rows: for the report, and for a notebook."""

import dataclasses
import math
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from .._runtime.messages import Content, for_notebook, table, tag
from .._runtime.options import format_bytes
from .posterior import Posterior

_NOTEBOOK_ROWS = 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunStatus:
    """How far a run has come."""

    store: str | None
    segment: str | None
    """Which of the store's segments it is, if there are several."""
    is_complete: bool
    is_being_written: bool
    num_draws: tuple[int, ...]
    total_draws: int

    @property
    def state(self) -> str:
        if self.is_complete:
            return "complete"
        return "still being written" if self.is_being_written else "unfinished"

    @property
    def name(self) -> str | None:
        """The store without its folders, which a page that is passed on should not give away."""
        return self.store and PurePath(self.store).name

    def in_words(self, is_fit: bool) -> str:
        least, most = min(self.num_draws), max(self.num_draws)
        count = f"{least:,}" if least == most else f"{least:,} to {most:,}"
        count += "" if least == self.total_draws else f" of {self.total_draws:,}"
        chains = counted(len(self.num_draws), "chain")
        amount = f"{count} steps of a fit" if is_fit else f"{chains} of {count} draws"
        return ", ".join(filter(None, [self.state, amount, self.segment]))


class HeldArray(NamedTuple):
    """A site, or a statistic of the sampler."""

    name: str
    group: str
    shape: tuple[int, ...]
    kept_as: str
    nbytes: int
    """Of the draws that every chain has, before any compression."""


def held_arrays(posterior: Posterior) -> list[HeldArray]:
    """The sites first, and then the statistics."""
    own = posterior.draws.table
    count = own.layout.num_chains * posterior.draws.count
    held = [
        HeldArray(f.name, f.group, f.shape, f.kept_as, f.stored_nbytes * count)
        for f in own.schema.fields
    ]
    for name, row in posterior.facts.recomputed.items():
        held.append(HeldArray(name, "posterior", tuple(row["shape"]), "recompute", 0))
    return sorted(held, key=lambda array: array.group.endswith("sample_stats"))


def notebook_table(posterior: Posterior, standing: RunStatus) -> str:
    """It reads no draws."""
    held = held_arrays(posterior)
    rows: list[tuple[Content, ...]] = [
        (x.name, x.group, str(x.shape), x.kept_as, format_bytes(x.nbytes))
        for x in held[:_NOTEBOOK_ROWS]
    ]
    if rest := held[_NOTEBOOK_ROWS:]:
        rows.append((f"{len(rest):,} more", "", "", "", format_bytes(sum(x.nbytes for x in rest))))
    place = f" at {standing.store}" if standing.store else ""
    return for_notebook(
        tag("p", tag("b", "Run"), f"{place}: {standing.in_words(posterior.is_fit)}"),
        table(("name", "group", "shape of a draw", "kept as", "size"), rows, texts=4),
    )


def counted(count: int, noun: str) -> str:
    """As in "1 chain" and "2,000 draws"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def number(value: float | np.generic, digits: int = 3) -> str:
    """With at least this many significant digits, and without an exponent where that is short."""
    value = float(value)
    if math.isnan(value):
        return "–"
    if 10 ** (digits - 1) <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.{digits}g}"
