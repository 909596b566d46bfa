"""The summary with a row for each element: as a data frame, or as CSV."""

import csv
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import numpy as np

from .._runtime.extras import require_extra
from .._runtime.messages import plain
from .sites import Site
from .summary import Summarizer

# A spreadsheet takes a cell that begins with one of these for a formula.
_FORMULA_SIGNS = ("=", "+", "-", "@")


def data_frame(sites: Sequence[Site], summarizer: Summarizer) -> Any:
    pandas = require_extra("pandas")
    columns = [summarizer.columns(site) for site in sites]
    return pandas.DataFrame(
        {
            heading: np.concatenate(
                [own[name] for own in columns] or [np.empty(0)], dtype=np.float64
            )
            for name, heading in summarizer.headings.items()
        },
        index=[label for site in sites for label in _labels(str(site.name), site)],
    )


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
        return iter([name])
    return (f"{name}[{','.join(map(str, index))}]" for index in np.ndindex(site.event))
