"""A chunked model's log-likelihood for some of its rows, at the cost of those rows alone."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpyro import handlers

from .._chunked import refusals
from .._chunked.model import Chunked
from .._chunked.plan import FEWEST_COMPARED, Plan
from .._chunked.reading import read, row_bytes
from .._chunked.rows import RowCall
from .._map.function import DrawFunction
from .._map.guard import Guard
from .._map.likelihood import trace_marginal_likelihood
from .._map.rows import Window
from .._map.samples import Samples
from .._runtime.types import Arguments


@dataclasses.dataclass(frozen=True)
class RowTiles:
    model: Chunked
    rows: RowCall
    plan: Plan
    params: Mapping[str, Any]
    site: str
    axis: int
    """That of the rows in the site's log-likelihood."""

    @classmethod
    def of(
        cls, model: Any, call: Arguments, params: Mapping[str, Any], site: str
    ) -> "RowTiles | None":
        """`None` unless the model is chunked, and the site has a log-likelihood for each row."""
        if not isinstance(model, Chunked):
            return None
        with handlers.substitute(data=dict(params)):
            setting, plan = model.plan(model.rows_of(call))
        planned = plan.sites.get(("sample", site))
        if planned is None or not (role := planned.roles["density"][0]).has_rows:
            return None
        return cls(model, setting.rows, plan, params, site, role.axis)

    def require_apart(self, guard: Guard, draws: Samples) -> None:
        """`guard` has seen the whole model. A latent without draws is summed out in each tile."""
        for name, site in guard.sites.items():
            is_summed = site["type"] == "sample" and not site["is_observed"]
            if is_summed and name not in draws.arrays and ("sample", name) not in self.plan.sites:
                raise refusals.of_shared_enumeration(self.site, name)

    def spans(
        self, bytes_per_row: int, most_bytes: int, device_bytes: int
    ) -> list[tuple[int, int]]:
        """Each tile's first row, and the one after its last. None is too short to be checked.

        A tile takes at most `most_bytes` of the host, and its data `device_bytes` of the device.
        """
        count, data = self.rows.count, row_bytes(self.rows.columns)
        share = max((bytes_per_row + 2 * data) / most_bytes, data / max(device_bytes, 1))
        tiles = max(min(math.ceil(count * share), count // FEWEST_COMPARED), 1)
        return list(itertools.pairwise(count * number // tiles for number in range(tiles + 1)))

    def traced(self, draws: Samples, start: int, stop: int) -> tuple[DrawFunction, Samples]:
        """The function for these rows, and the part of the draws that it reads."""
        rows = self.rows.with_columns([read(c, start, stop) for c in self.rows.columns])
        params = dict(self.params)
        for name, (axis, part) in self._windows(params, 0, start, stop):
            params[name] = params[name][(*[slice(None)] * axis, part)]
        windows = dict(self._windows(draws.arrays, len(draws.batch_shape), start, stop))
        draws = dataclasses.replace(draws, windows=windows)
        guard = Guard(handlers.substitute(lambda: self.model.on(rows), params), draws, redraw=None)
        function = trace_marginal_likelihood(guard, draws, Arguments((), {}))
        return function.only_site(self.site), draws

    def _windows(
        self, values: Mapping[str, Any], batch_ndims: int, start: int, stop: int
    ) -> Iterator[tuple[str, Window]]:
        for (_, name), site in self.plan.sites.items():
            if hasattr(values.get(name), "shape"):
                shape = np.shape(values[name])[batch_ndims:]
                if (axis := site.row_axis(name, shape)) is not None:
                    each = shape[axis] // self.rows.count
                    yield name, (len(shape) + axis, slice(start * each, stop * each))
