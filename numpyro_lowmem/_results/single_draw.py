"""Arrays that are no draws, as a table of one chain with one draw, which a store can hold."""

from collections.abc import Mapping

import numpy as np

from .._arrays.tiles import MemorySource
from .._runtime.budget import Budget
from .._runtime.types import Json
from .._store.reading import Draws
from .._store.schema import Field, Schema, storable
from .posterior import Posterior, RunFacts
from .views import ViewTable


def single_draw(
    table: str,
    values: Mapping[str, np.ndarray],
    info: Json,
    dims: dict[str, list[str | None]],
    budget: Budget,
) -> Posterior:
    fields = (Field(n, table, x.shape, x.dtype.name, storable(x.dtype)) for n, x in values.items())
    view = ViewTable(
        schema=Schema(tuple(fields), {name: number for number, name in enumerate(values)}),
        num_chains=1,
        num_draws=1,
        sources={n: MemorySource(x[None, None]) for n, x in enumerate(values.values())},
        sums=[[]],
        info=info,
        stores=frozenset(),
        is_complete=True,
    )
    return Posterior(Draws(view, budget), RunFacts(dims=dims), table_name=table)
