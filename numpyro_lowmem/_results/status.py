"""Describing a run's progress and the sizes of its arrays, for the report and for a notebook."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from .._runtime.messages import Content, for_notebook, table, tag
from .._runtime.options import format_bytes
from .posterior import Posterior
from .views import is_statistic

_NOTEBOOK_ROWS = 30

_MAX_NAME_LENGTH = 120


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunStatus:
    """A run's progress, and whether a process is still writing it."""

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
        """The store's name without its folders, which a shared page should not reveal."""
        return self.store and PurePath(self.store).name

    def describe(self, is_fit: bool) -> str:
        least, most = min(self.num_draws), max(self.num_draws)
        count = f"{least:,}" if least == most else f"{least:,} to {most:,}"
        count += "" if least == self.total_draws else f" of {self.total_draws:,}"
        chains = counted(len(self.num_draws), "chain")
        amount = f"{count} steps of a fit" if is_fit else f"{chains} of {count} draws"
        return ", ".join(filter(None, [self.state, amount, self.segment]))


class StoredSize(NamedTuple):
    """The size and form of one site, or of one statistic of the sampler."""

    name: str
    group: str
    shape: tuple[int, ...]
    kept_as: str
    nbytes: int
    """The size of the draws that every chain has, before any compression."""


def stored_sizes(posterior: Posterior) -> list[StoredSize]:
    """List a run's sites, and then its statistics."""
    count = posterior.num_chains * posterior.draws.count
    held = [
        StoredSize(f.name, f.group, f.shape, f.kept_as, f.stored_nbytes * count)
        for f in posterior.draws.table.schema.fields
    ]
    for name, row in posterior.facts.recomputed.items():
        held.append(StoredSize(name, "posterior", tuple(row["shape"]), "recompute", 0))
    return sorted(held, key=lambda array: is_statistic(array.group))


def size_table(
    arrays: Sequence[StoredSize], max_rows: int, label: Callable[[str], Content] = str
) -> Element:
    """Tabulate the first arrays, and sum the rest in a last row. `label` formats a name."""
    rows: list[tuple[Content, ...]] = [
        (label(x.name), shorten(x.group), str(x.shape), x.kept_as, format_bytes(x.nbytes))
        for x in arrays[:max_rows]
    ]
    if rest := arrays[max_rows:]:
        rows.append((f"{len(rest):,} more", "", "", "", format_bytes(sum(x.nbytes for x in rest))))
    return table(("name", "group", "shape of a draw", "kept as", "size"), rows, texts=4)


def notebook_table(posterior: Posterior, status: RunStatus) -> str:
    """Return the HTML that a notebook shows for a run. No draws are read."""
    place = f" at {status.store}" if status.store else ""
    return for_notebook(
        tag("p", tag("b", "Run"), f"{place}: {status.describe(posterior.is_fit)}"),
        size_table(stored_sizes(posterior), _NOTEBOOK_ROWS),
    )


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 chain" and "2,000 draws"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_number(value: float | np.generic, digits: int = 3) -> str:
    """Format with at least `digits` significant digits, and no exponent where that is short."""
    value = float(value)
    if math.isnan(value):
        return "–"
    if 10 ** (digits - 1) <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.{digits}g}"


def shorten(name: object) -> str:
    """Return a name as text, without its middle if it is too long for a page."""
    text = str(name)
    return (
        text if len(text) <= _MAX_NAME_LENGTH else f"{text[: _MAX_NAME_LENGTH - 21]}…{text[-20:]}"
    )
