"""The summary with a row for each element: as a data frame, or as CSV."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import numpy as np

from .._runtime.budget import release_freed_memory
from .._runtime.extras import require_extra
from .._runtime.messages import plain
from .sites import Site
from .summary import Summarizer

# A spreadsheet takes a cell that begins with one of these for a formula.
_FORMULA_SIGNS = ("=", "+", "-", "@")
_LABELS_AT_ONCE = 2**14


def data_frame(sites: Sequence[Site], summarizer: Summarizer) -> Any:
    pandas = require_extra("pandas")
    columns, first = np.empty((len(summarizer.headings), sum(site.size for site in sites))), 0
    for site in sites:
        for positions, found in summarizer.pieces(site):
            columns[:, first + positions] = [found[name] for name in summarizer.headings]
        first += site.size
    release_freed_memory()
    # In parts, as pandas may keep text in less room than a list of it takes.
    labels = itertools.chain.from_iterable(_labels(str(site.name), site) for site in sites)
    parts = map(pandas.Index, iter(lambda: list(itertools.islice(labels, _LABELS_AT_ONCE)), []))
    index = next(parts, pandas.Index([])).append(list(parts))
    return pandas.DataFrame(columns.T, index, list(summarizer.headings.values()), copy=False)


def write_csv(sites: Sequence[Site], summarizer: Summarizer, file: TextIO) -> None:
    """One site's statistics are held at a time."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["element", *summarizer.headings.values()])
    for site in sites:
        name = plain(site.name)
        name = f"'{name}" if name.lstrip().startswith(_FORMULA_SIGNS) else name
        columns = (
            x.view(np.uint8) if x.dtype == bool else x for x in summarizer.columns(site).values()
        )
        writer.writerows(zip(_labels(name, site), *(map(str, x) for x in columns), strict=True))


def _labels(name: str, site: Site) -> Iterator[str]:
    if not site.event:
        yield name
        return
    for start in range(0, site.size, _LABELS_AT_ONCE):  # np.ndindex would hold every axis whole
        flat = np.arange(start, min(start + _LABELS_AT_ONCE, site.size))
        for index in np.transpose(np.unravel_index(flat, site.event)).tolist():
            yield f"{name}[{','.join(map(str, index))}]"
