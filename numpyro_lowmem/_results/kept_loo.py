"""The pointwise results of `loo`, as a table beside the draws that they were computed from."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from .._arrays.draw_array import as_source
from .._arrays.tiles import Source
from .._runtime.budget import Budget
from .._runtime.types import Json
from .._store.catalog import Catalog
from .._store.location import Location
from .._store.manifest import read_manifest
from .posterior import Posterior
from .single_draw import single_draw

_PREFIX = "loo-"
"""No prediction can have a name that begins so."""
NUMBERS = ("elpd", "se", "p", "good_k")
"""In the manifest they are text, since JSON has no NaN."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeptLoo:
    """What a store has of one site's LOO."""

    site: str
    elpd: float
    se: float
    p: float
    good_k: float
    n_samples: int
    dims: Sequence[str | None]
    pareto_k: Source
    """It has one chain of one draw."""


def is_loo(table: str) -> bool:
    return table.startswith(_PREFIX)


def table_for(location: Location, site: str) -> str:
    """The table that has this site's results, or else a new name."""
    tables = Catalog.require(location).tables
    for name in filter(is_loo, tables):
        if read_manifest(location, name).info.get("loo", {}).get("site") == site:
            return name
    return next(name for n in itertools.count() if (name := f"{_PREFIX}{n}") not in tables)


def as_table(
    name: str, totals: Json, arrays: Mapping[str, np.ndarray], dims: Sequence[str], budget: Budget
) -> Posterior:
    """`totals` has the fields of a `KeptLoo` that are not arrays."""
    plates: dict[str, list[str | None]] = {array: [*dims] for array in arrays}
    return single_draw(name, arrays, {"kind": "loo", "loo": totals}, plates, budget)


def kept_in(tables: Mapping[str, Posterior]) -> list[KeptLoo]:
    return [
        KeptLoo(
            site=str(totals["site"]),
            **{name: float(totals[name]) for name in NUMBERS},
            dims=table.facts.dims.get("pareto_k", []),
            n_samples=int(totals["n_samples"]),
            pareto_k=as_source(table.lazy_samples()["pareto_k"]),
        )
        for name, table in tables.items()
        if is_loo(name) and table.draws.count and (totals := table.info.get("loo"))
    ]
