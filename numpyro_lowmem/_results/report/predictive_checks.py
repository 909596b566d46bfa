"""Predictive checks and LOO, from the tables that a store has beside its draws."""

import dataclasses
import math
from collections.abc import Iterator, Mapping

import numpy as np

from ..._arrays.draw_array import as_source
from ..._arrays.sources import Source, tile_shape, tiles
from ..._collect.collect_fields import name_lazy_leaves
from ..._fingerprint.compare import prediction_arguments
from ..._runtime.budget import Budget
from .. import side_tables
from ..posterior import Posterior
from ..side_tables import StoredLoo, is_loo
from ..status import counted, shorten
from .findings import Finding, Labeller

_REPLICATES = 30
K_EDGES = np.linspace(-0.5, 1.5, 41)
_MAX_BINS = 40
_TILE_VALUES = 2**20
_WORST_K = 5

_ARE_THE_DATA = (
    "These predictions are the observations themselves, so they check nothing. Predict again, and "
    "do not pass the observations to the model."
)
_OTHER_DATA = (
    "The model was given arrays for these predictions that the fit was not. If those are new "
    "data, the two need not look alike."
)
_STALE = "The run has got more draws since these predictions were made. Predict again."
_NOT_FINITE = "Some predictions are NaN or infinite, and are left out."


@dataclasses.dataclass
class Histogram:
    """A streaming histogram with its moments, and a bin at each end for values beyond the edges."""

    edges: np.ndarray
    centre: float
    """A value near the data, which is subtracted so that the squares do not cancel."""
    size: int = 0
    total: float = 0.0
    squares: float = 0.0
    low: float = math.inf
    high: float = -math.inf

    def __post_init__(self) -> None:
        self.counts = np.zeros(len(self.edges) + 1, int)

    def add(self, values: np.ndarray) -> None:
        values = values[np.isfinite(values)]
        self.counts += np.bincount(np.searchsorted(self.edges, values), minlength=len(self.counts))
        self.low = float(values.min(initial=self.low))
        self.high = float(values.max(initial=self.high))
        values = values - self.centre
        self.size, self.total = self.size + values.size, self.total + float(values.sum())
        self.squares += float(np.vecdot(values, values))

    def statistics(self) -> dict[str, float]:
        size = self.size or math.nan
        mean = self.total / size
        return {
            "mean": self.centre + mean,
            "standard deviation": math.sqrt(max(self.squares / size - mean * mean, 0)),
            "least": self.low,
            "greatest": self.high,
        }


@dataclasses.dataclass(frozen=True)
class PredictiveCheck:
    """The histogram of a site's observations, and those of some predictions of them."""

    group: str
    site: str
    observed: Histogram
    replicates: list[Histogram]
    stored: int
    """How many predictions the replicates are taken from."""
    caveat: str


class PredictiveChecks:
    """Yields a `PredictiveCheck` for each site that is both predicted and observed."""

    def __init__(
        self, posterior: Posterior, tables: Mapping[str, Posterior], shows_observed: bool
    ) -> None:
        """`tables` are all that the store has, by name."""
        self._fitted, self._tables, self._shows_observed = posterior, tables, shows_observed
        self._budget = posterior.draws.budget.in_force()
        # In ArviZ's schema, "predictions" are for other data.
        others = ("draws", "warmup", "fit", side_tables.OBSERVED_TABLE)
        self._predicted = {
            name: table
            for name, table in tables.items()
            if table.draws.count
            and not (name in others or is_loo(name) or name.startswith("predictions"))
        }
        self.remarks: list[str] = []
        """The reasons why a site or a group has no check."""

    def __iter__(self) -> Iterator[PredictiveCheck]:
        known = self._observed() if self._predicted and self._shows_observed else {}
        if self._predicted and not known:
            self.remarks.append(
                "The store has predictions, but a check of them would show the observations. For "
                "that, sample with keep_observed=True; or give open_run the model and its data, "
                "and the report observed=True."
            )
        for group, table in self._predicted.items() if known else ():
            pairs = [x for x in name_lazy_leaves(table.lazy_samples()) if x.name in known]
            if not pairs:
                self.remarks.append(f"{group} has none of the observed sites.")
            for leaf in pairs:
                predicted, data = as_source(leaf.value), known[leaf.name]
                if predicted.shape[2:] == data.shape[2:] and data.dtype.kind != "c":
                    yield from self._check(group, leaf.name, predicted, data)
                else:
                    self.remarks.append(
                        f"{shorten(leaf.name)} in {group} has shape {predicted.shape[2:]} and the "
                        f"observations {data.shape[2:]}, so they are not compared."
                    )

    def _observed(self) -> dict[str, Source]:
        table = side_tables.find_observed(self._fitted)
        sites = {} if table is None else table.lazy_samples()
        return {name: as_source(values) for name, values in sites.items()}

    def _check(
        self, group: str, site: str, predicted: Source, data: Source
    ) -> Iterator[PredictiveCheck]:
        if (edges := self._edges(data)) is None:
            self.remarks.append(f"{shorten(site)} has no observation that is finite.")
            return
        count = math.prod(predicted.shape[:2])
        chosen = np.unique(np.linspace(0, count - 1, _REPLICATES).round().astype(int))
        own, *replicates = (Histogram(edges, edges.mean()) for _ in range(1 + len(chosen)))
        differs = False
        for tile in _event_tiles(predicted, self._budget):
            values = _read_flat(data, 0, 0, tile)
            if predicted.dtype == np.float32:  # as the model saw them
                values = values.astype(np.float32).astype(float)
            own.add(values)
            for replicate, draw in zip(replicates, chosen.tolist(), strict=True):
                chain, row = divmod(draw, predicted.shape[1])
                prediction = _read_flat(predicted, chain, row, tile)
                replicate.add(
                    prediction[np.isfinite(values)]
                )  # what is missing is left out of both
                differs = differs or not np.array_equal(prediction, values, equal_nan=True)
        caveats = {
            _ARE_THE_DATA: not differs,
            _OTHER_DATA: self._has_other_data(group),
            _STALE: self._is_stale(group),
            _NOT_FINITE: any(replicate.size < own.size for replicate in replicates),
        }
        caveat = " ".join(text for text, applies in caveats.items() if applies)
        yield PredictiveCheck(group, site, own, replicates, count, caveat)

    def _edges(self, data: Source) -> np.ndarray | None:
        """Return equal bins over the observations. Whole numbers lie in the middle of theirs."""
        low, high, is_whole = math.inf, -math.inf, True
        for tile in _event_tiles(data, self._budget):
            values = (values := _read_flat(data, 0, 0, tile))[np.isfinite(values)]
            low, high = values.min(initial=low), values.max(initial=high)
            is_whole = is_whole and bool((values == values.round()).all())
        if low > high:
            return None
        bins = min(4 + math.isqrt(math.prod(data.shape)), _MAX_BINS)
        if is_whole and high - low < 2**40:
            width = math.ceil((high - low + 1) / bins)
            return low - 0.5 + width * np.arange(math.ceil((high - low + 1) / width) + 1)
        margin = (high - low) / bins or 0.5
        return np.linspace(low - margin, high + margin, bins + 1)

    def _is_stale(self, group: str) -> bool:
        """Whether the run has grown since a posterior group, which has a prediction per draw."""
        run, layout = self._tables.get("draws"), self._tables[group].draws.table.layout
        if run is None or not group.startswith("posterior"):
            return False
        return layout.num_chains * layout.num_draws < run.num_chains * run.draws.count

    def _has_other_data(self, group: str) -> bool:
        given = prediction_arguments(self._tables[group].info)
        fitted = self._fitted.origin.data
        return bool(given and fitted is not None and set(given) - set(fitted))


@dataclasses.dataclass(frozen=True)
class ParetoCheck:
    """The Pareto k of one site's observations."""

    loo: StoredLoo
    counts: np.ndarray
    """The histogram over `K_EDGES`, whose first and last bins take all that lies beyond."""
    high: int
    """The number of observations whose k is above `good_k`."""
    unfitted: int
    worst: list[tuple[float, int]]
    """The largest values of k, each with its flat position."""

    @classmethod
    def of(cls, loo: StoredLoo, budget: Budget) -> "ParetoCheck":
        shape = loo.pareto_k.shape[2:]
        counts, high, unfitted = np.zeros(len(K_EDGES) - 1, int), 0, 0
        worst: list[tuple[float, int]] = []
        for tile in _event_tiles(loo.pareto_k, budget):
            k = _read_flat(loo.pareto_k, 0, 0, tile)
            known = np.flatnonzero(~np.isnan(k))
            counts += np.histogram(np.clip(k[known], K_EDGES[0], K_EDGES[-1]), K_EDGES)[0]
            high, unfitted = high + int((k > loo.good_k).sum()), unfitted + k.size - known.size
            for row in known[np.argsort(-k[known], kind="stable")[:_WORST_K]]:
                inner = np.unravel_index(row, [axis.stop - axis.start for axis in tile] or [1])
                index = [axis.start + at for axis, at in zip(tile, inner, strict=False)]
                worst.append((float(k[row]), int(np.ravel_multi_index(index or [0], shape or [1]))))
            worst = sorted(worst, key=lambda pair: (-pair[0], pair[1]))[:_WORST_K]
        return cls(loo, counts, high, unfitted, worst)

    def findings(self, labeller: Labeller) -> Iterator[Finding]:
        if self.high:
            loo, (k, position) = self.loo, self.worst[0]
            shape = loo.pareto_k.shape[2:]
            yield Finding(
                "caution",
                "Influential observations",
                f"Pareto k is above {loo.good_k:.2f} for {self.high:,} of "
                f"{counted(math.prod(shape), 'observation')}, and {k:.2f} at "
                f"{labeller.element(loo.site, shape, position)}. LOO is unreliable for them.",
                "Look at those observations. Use a likelihood with heavier tails, or compare "
                "models on data that you hold out.",
            )


def _event_tiles(source: Source, budget: Budget) -> Iterator[tuple[slice, ...]]:
    """Yield tiles of one draw, small enough to be held a few times over in double precision."""
    shape, most = source.shape[2:], min(_TILE_VALUES, max(budget.nbytes // 64, 1))
    return tiles(shape, tile_shape(shape, source.chunks[2:], most))


def _read_flat(source: Source, chain: int, draw: int, tile: tuple[slice, ...]) -> np.ndarray:
    values = source.read((slice(chain, chain + 1), slice(draw, draw + 1), *tile))
    return values.astype(float).ravel()
