"""The summary as a table: printed in NumPyro's layout, as a pandas frame, or as CSV."""

import csv
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TextIO

import numpy as np

from .._arrays.draw_array import budget_for
from .._collect.collect_fields import Sites
from .._map.function import get_draws
from .._pickles import stable
from .._runtime.budget import release_freed_memory
from .._runtime.messages import escape_unprintable, require_extra
from .._runtime.options import Bytes, check_count
from .._runtime.types import PyTree
from .summary import Summarizer
from .tiled import Columns, Site, find_sites, require_draws

if TYPE_CHECKING:
    from pandas import DataFrame

_FIRST_ROWS = 10
_NAME_WIDTH = 10
_CELL_WIDTH = 9
# The diagnostics, each with the sign that makes a larger value a worse one.
_BADNESS_SIGNS = {"r_hat": 1, "n_eff": -1, "r_hat_rank": 1, "ess_bulk": -1, "ess_tail": -1}

# A spreadsheet takes a cell that begins with one of these for a formula.
_FORMULA_SIGNS = ("=", "+", "-", "@")
_LABELS_AT_ONCE = 2**14


@stable
def print_summary(
    samples: PyTree,
    prob: float = 0.9,
    group_by_chain: bool = True,
    *,
    sites: Sites = None,
    rank_normalized: bool = False,
    max_rows: int | None = 1000,
    memory_budget: Bytes | None = None,
) -> None:
    """Print `summary` in NumPyro's layout, one site at a time.

    :param samples: a dict or other pytree of draws, in memory or stored; an `MCMC`; or a `Run`.
    :param prob: the mass of the highest-density interval.
    :param group_by_chain: whether the draws are shaped (chain, draw, ...).
    :param sites: names or patterns, such as `["mu", "beta_*"]`. By default, all.
    :param rank_normalized: add the rank-normalised R-hat, and the bulk and tail ESS.
    :param max_rows: a site with more elements than this shows only its first ten, and then its
        worst R-hat and ESS. `None` prints every row.
    :param memory_budget: the most host memory to hold, in bytes or as text such as `"2GB"`.
    :raises ValueError: if a site is unknown, or a chain has fewer than four draws.
    """
    samples = get_draws(samples, group_by_chain)
    summarizer = Summarizer(prob, rank_normalized, budget_for(samples, memory_budget))
    print_table(find_sites(samples, group_by_chain, sites), summarizer, max_rows)


def print_table(sites: list[Site], summarizer: Summarizer, max_rows: int | None) -> None:
    """Print the sites' statistics. A site of more than `max_rows` elements is abridged."""
    if max_rows is not None:
        max_rows = check_count(max_rows, "max_rows", least=0)
    require_draws(sites)
    if not sites:
        return
    # NumPyro leaves room for a pair of brackets after a scalar's name too.
    longest = (_format_index(site.name, [size - 1 for size in site.event]) for site in sites)
    layout = _TableLayout(max(_NAME_WIDTH, *map(len, longest)), summarizer.headings)

    print()
    print(layout.header())
    for site in sites:
        if max_rows is None or site.size <= max(max_rows, _FIRST_ROWS):
            lines = layout.rows(site, summarizer.columns(site))
        else:
            lines = _abridged_rows(site, summarizer, layout)
        for line in lines:
            print(line)
    print()


def to_data_frame(sites: Sequence[Site], summarizer: Summarizer) -> "DataFrame":
    """Return the sites' statistics as a pandas frame, with a row for each element."""
    pandas = require_extra("pandas")
    columns, first = np.empty((len(summarizer.headings), sum(site.size for site in sites))), 0
    for site in sites:
        for positions, found in summarizer.pieces(site):
            columns[:, first + positions] = [found[name] for name in summarizer.headings]
        first += site.size
    release_freed_memory()
    # In parts, as pandas may keep text in less room than a list of it takes.
    labels = itertools.chain.from_iterable(_element_labels(str(site.name), site) for site in sites)
    parts = map(pandas.Index, iter(lambda: list(itertools.islice(labels, _LABELS_AT_ONCE)), []))
    index = next(parts, pandas.Index([])).append(list(parts))
    return pandas.DataFrame(columns.T, index, list(summarizer.headings.values()), copy=False)


def write_csv(sites: Sequence[Site], summarizer: Summarizer, file: TextIO) -> None:
    """Write a row for each element, holding one site's statistics at a time."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["element", *summarizer.headings.values()])
    for site in sites:
        name = escape_unprintable(site.name)
        name = f"'{name}" if name.lstrip().startswith(_FORMULA_SIGNS) else name
        columns = (
            x.view(np.uint8) if x.dtype == bool else x for x in summarizer.columns(site).values()
        )
        writer.writerows(
            zip(_element_labels(name, site), *(map(str, x) for x in columns), strict=True)
        )


class _TableLayout:
    """The column widths of the printed table."""

    def __init__(self, name_width: int, headings: dict[str, str]) -> None:
        self._name_width = name_width
        self._headings = headings
        self._widths = {name: max(_CELL_WIDTH, len(text)) for name, text in headings.items()}

    def header(self) -> str:
        cells = (self._headings[name].rjust(width) for name, width in self._widths.items())
        return " ".join([" " * self._name_width, *cells])

    def rows(self, site: Site, columns: Columns) -> Iterator[str]:
        for row in range(len(columns["mean"])):
            cells = (f"{float(columns[name][row]):{w}.2f}" for name, w in self._widths.items())
            yield " ".join([_element_label(site, row).rjust(self._name_width), *cells])


def _abridged_rows(site: Site, summarizer: Summarizer, layout: _TableLayout) -> Iterator[str]:
    """Yield a site's first rows and its worst diagnostics, without holding the other rows."""
    first = {name: np.empty(_FIRST_ROWS) for name in summarizer.headings}
    signs = {name: sign for name, sign in _BADNESS_SIGNS.items() if name in first}
    # Badness and the negated position: of equally bad elements, the first is named.
    worst: dict[str, tuple[float, int]] = {}
    undefined = 0
    for positions, columns in summarizer.pieces(site):
        shown = positions < _FIRST_ROWS
        for name, column in first.items():
            column[positions[shown]] = columns[name][shown]
        undefined += int(np.isnan(columns["r_hat"]).sum())
        for name, sign in signs.items():
            if not np.isnan(badness := sign * columns[name]).all():
                row = np.nanargmax(badness)
                found = (float(badness[row]), -int(positions[row]))
                worst[name] = max(worst.get(name, (-math.inf, -site.size)), found)

    yield from layout.rows(site, first)
    remarks = [
        f"worst {name} {sign * worst[name][0]:.2f} at {_element_label(site, -worst[name][1])}"
        for name, sign in signs.items()
        if name in worst
    ]
    if undefined:
        remarks.append(f"{undefined:,} constant or not finite")
    yield (
        f"... {escape_unprintable(site.name)} has {site.size:,} elements: {', '.join(remarks)}. "
        "For every row, pass max_rows=None or use summary()."
    )


def _element_label(site: Site, position: int) -> str:
    if not site.event:
        return escape_unprintable(site.name)
    return _format_index(site.name, np.unravel_index(position, site.event))


def _format_index(name: object, index: Iterable[object]) -> str:
    return f"{escape_unprintable(name)}[{','.join(map(str, index))}]"


def _element_labels(name: str, site: Site) -> Iterator[str]:
    """Yield the label of each element of a site, such as `beta[0,1]`."""
    if not site.event:
        yield name
        return
    for start in range(0, site.size, _LABELS_AT_ONCE):  # np.ndindex would hold every axis whole
        flat = np.arange(start, min(start + _LABELS_AT_ONCE, site.size))
        for index in np.transpose(np.unravel_index(flat, site.event)).tolist():
            yield f"{name}[{','.join(map(str, index))}]"
