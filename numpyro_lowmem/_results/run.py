"""`Run`, the public view of a run's draws, and `open_run` and `concat`, which make one."""

import contextlib
import dataclasses
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Self, cast

from .._arrays.origin import record_categories
from .._chunked.chunking import Chunking
from .._collect.collect_fields import CollectFields, Sites
from .._collect.moments import Moments
from .._diagnostics.printing import to_data_frame
from .._diagnostics.summary import Quantiles
from .._fingerprint.compare import compare_model
from .._fingerprint.spec import Comparison
from .._pickles import stable
from .._runtime.budget import Budget
from .._runtime.devices import resolve_device
from .._runtime.messages import escape_unprintable, format_names, log_message
from .._runtime.options import Bytes, current_options
from .._runtime.timing import Timing
from .._runtime.types import Model, Params, PyTree
from .._store.backends import Address, StorePath
from .._store.lease import has_writer
from .._store.location import Location
from .._store.manifest import Catalog, segments
from .._store.reader import DiskTable, read_params
from .._store.schema import Readable
from .._store.target import IfExists, Target, is_prior_check
from .._tracing.model_args import validate_call
from .concat import join
from .known_errors import warn_if_marked, warn_if_misconstrained
from .map import DrawMap, map_run
from .posterior import Chunks, Coords, Dims, DrawsBySite, Posterior, RunFacts
from .recompute import ModelCall, model_digest
from .redaction import lacks_numeric_check
from .report import write_report
from .report.findings import Report
from .save import save_netcdf, save_store, to_datatree
from .select import Positions, select
from .status import RunStatus, notebook_table
from .views import ViewTable

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import DataTree

_PICKLED = ("_posterior", "_location", "_asked", "_store", "_follows_latest")


@stable
class Run:
    """The draws of a run, as they stood when it was opened or last refreshed.

    Get one from `open_run`, `LowMemMCMC.to_run` or `concat`; the constructor is not public. Readers
    return the draws that every chain has committed, so they never hold fill values.
    """

    _store: Location | None = None
    """The store that `_location` is a segment of. Release 0.1.0 did not pickle it."""
    _follows_latest = False
    """Whether `refresh` moves on to the store's latest segment."""

    def __init__(
        self,
        posterior: Posterior,
        location: Location | None = None,
        asked: str | None = None,
        store: Location | None = None,
    ) -> None:
        """`location` is its segment of a named store. `asked` names a non-default table."""
        self._posterior, self._asked = posterior, asked
        self._location, self._store = location, store

    def refresh(self) -> Self:
        """Pick up the draws committed since. Arrays that were returned earlier do not change.

        A run that was opened without `segment` moves on to a later one, if that has been begun.

        :return: the run itself.
        :raises StoreError: if the store is damaged, or has been overwritten or moved.
        """
        if self._location is None:
            return self
        store = self._store or self._location
        if self._follows_latest and not self._is_in(latest := _started_segments(store)[-1]):
            self._posterior, self._location = self._open_related(latest, None)._posterior, latest
        else:
            budget, call = self._posterior.draws.budget, self._posterior.call
            self._posterior = _open_table(self._location, self._asked, budget, store, call)
        return self

    @property
    def path(self) -> Address | None:
        """The address of its store, or `None` for a run that is selected, joined or in memory."""
        return self._posterior.path

    @property
    def num_chains(self) -> int:
        """The number of chains."""
        return self._posterior.num_chains

    @property
    def num_draws(self) -> tuple[int, ...]:
        """The committed draws of each chain. They differ while a run is unfinished."""
        table = self._table
        return table.layout.by_chain(table.counts)

    @property
    def total_draws(self) -> int:
        """The target number of draws per chain. It is fewer than asked once a run has converged."""
        return self._posterior.total_draws

    @property
    def complete(self) -> bool:
        """Whether every chain has all its draws, or `until_converged` has stopped the run.

        A fit that `patience` has stopped is complete too. A warmup alone is not a complete run.
        """
        table = self._table
        if isinstance(table, ViewTable):
            return table.is_complete
        if isinstance(table, DiskTable) and table.name == "warmup":
            return self._asked is not None and all(h.notes.get("done") for h in table.headers)
        return min(self.num_draws) == self.total_draws

    @property
    def timing(self) -> Timing | None:
        """The `Timing` of the latest call that wrote to its store and was not killed, or `None`."""
        return self._posterior.timing

    @property
    def segments(self) -> list["Run"]:
        """A `Run` for each call of `run` on the object that wrote the store, including this one."""
        if self._location is None:
            return [self]
        locations = _started_segments(self._store or self._location)
        own = self
        if self._follows_latest:  # refreshing a segment must not turn it into another
            own = Run(self._posterior, self._location, self._asked, self._store)
        return [
            own if self._is_in(place) else self._open_related(place, None) for place in locations
        ]

    @property
    def groups(self) -> dict[str, "Run"]:
        """A `Run` for each other table of its segment, by name, as in `"posterior_predictive"`."""
        if self._location is None:
            return {}
        locations = self._posterior.sibling_locations()
        return {name: self._open_related(location, name) for name, location in locations.items()}

    @property
    def categories(self) -> dict[str, list[str]]:
        """For each column that the model got as codes, their labels in order."""
        return {name: list(x) for name, x in (self._posterior.facts.categories or {}).items()}

    def select(
        self, sites: Sites = None, chains: Positions = None, draws: Positions = None
    ) -> "Run":
        """Select some sites, chains or draws. Nothing is read or copied.

        :param sites: names or patterns, such as `["mu", "beta_*"]` or `"~big"`.
        :param chains: an index, a slice, or a list of indices.
        :param draws: the same, within each chain: `slice(None, None, 10)` thins.
        :return: a `Run` with those draws and their extra fields, and without the store's other
            groups.
        :raises ValueError: if a site is unknown, nothing is selected, or a chain is named twice.
        :raises IndexError: if a chain or a draw is out of range.
        """
        return Run(select(self._posterior, sites, chains, draws))

    def map(
        self,
        fn: DrawMap,
        *,
        collect_fields: CollectFields = None,
        store: StorePath | None = None,
        if_exists: IfExists = "error",
    ) -> "Run":
        """Compute a function of each draw, a batch at a time.

        :param fn: from a dict of one draw's sites to a dict of arrays. It is compiled by JAX.
        :param collect_fields: what to keep, as in `LowMemMCMC` but with the names of the results.
        :param store: a path for the results. Without one they stay in memory if they fit.
        :param if_exists: `"error"`, `"resume"` or `"overwrite"`.
        :return: a `Run` of the results, with the same chains and draws.
        :raises TypeError: if `fn` cannot be traced, or does not return a dict of arrays.
        :raises FileExistsError: if the store is there already and `if_exists` is `"error"`, or the
            path holds something else.
        :raises ResumeError: if the store to resume holds a different call.
        :raises StoreError: if the store cannot be written.
        """
        target = Target(None if store is None else Location(store), if_exists)
        return Run(map_run(self._posterior, fn, collect_fields, target), target.root)

    def save(
        self,
        path: StorePath,
        if_exists: Literal["error", "overwrite"] = "error",
        *,
        observed: bool | None = None,
    ) -> None:
        """Write a copy within the budget: a store, or a netCDF file if the name ends in `.nc`.

        :param path: where to write it.
        :param if_exists: `"error"` or `"overwrite"`.
        :param observed: whether to include the observations, and the results that reveal them. By
            default, only if the run's store has them from `keep_observed=True`.
        :raises FileExistsError: if the path is taken.
        :raises ValueError: if the run is a fit or is read from that path, or if it lacks the model
            for the observations, or in netCDF for a recomputed site.
        :raises ImportError: for netCDF, without the `arviz` extra.
        """
        if if_exists not in ("error", "overwrite"):
            raise ValueError(f'if_exists must be "error" or "overwrite", not {if_exists!r}.')
        if isinstance(path, str | os.PathLike) and os.fspath(path).lower().endswith(".nc"):
            save_netcdf(self._posterior, os.fspath(path), if_exists == "overwrite", observed)
        else:
            save_store(self._posterior, Target(Location(path), if_exists), observed)

    def get_samples(self, group_by_chain: bool = False, lazy: bool | None = None) -> PyTree:
        """Return the draws, as `LowMemMCMC.get_samples` does.

        :param group_by_chain: whether the chains have an axis of their own, first. If not, they are
            put end to end.
        :param lazy: make every site a `DrawArray`. By default, the option of that name.
        :return: the draws that every chain has, by site.
        :raises StoreError: if the store is damaged, or has been overwritten or moved.
        """
        return self._posterior.get_samples(group_by_chain, lazy)

    def get_extra_fields(self, group_by_chain: bool = False) -> dict[str, PyTree]:
        """Return the collected fields of the kernel's state.

        :param group_by_chain: whether the chains have an axis of their own, first. If not, they are
            put end to end.
        :return: the arrays, by the name of the field.
        """
        return self._posterior.get_extra_fields(group_by_chain)

    def get_moments(self, group_by_chain: bool = False) -> dict[str, Moments]:
        """Return the mean and variance of each site kept as `"moments"`, at the latest commit.

        :param group_by_chain: whether to give each chain's own. If not, they are pooled.
        :return: the `Moments` of each such site, by name.
        """
        return self._posterior.get_moments(group_by_chain)

    def get_params(self) -> Params:
        """Return the params of the fit in this store, as `fit` would at its latest commit.

        :return: the constrained params, by name.
        :raises ValueError: if the store has no fit, or one that release 0.1.0 wrote. Resume that to
            get them.
        """
        tables = [] if self._location is None else Catalog.require(self._location).tables
        if self._location is None or "fit" not in tables:
            raise ValueError(f"{self!r} has no params. A store of LowMemSVI.fit has them.")
        table = DiskTable(self._location, "fit")
        record_categories(RunFacts.stored(table).categories or {}, params := read_params(table))
        return params

    def to_numpy(self, group_by_chain: bool = False) -> PyTree:
        """Load all the draws as NumPy arrays.

        :param group_by_chain: whether the chains have an axis of their own, first. If not, they are
            put end to end.
        :return: the arrays, by site.
        :raises MemoryError: if they exceed the free memory. The budget does not apply.
        """
        return self._posterior.to_numpy(group_by_chain)

    def to_datatree(
        self,
        *,
        coords: Coords | None = None,
        dims: Dims | None = None,
        log_likelihood: bool | DrawsBySite = False,
        chunks: Chunks = None,
        **groups: DrawsBySite,
    ) -> "DataTree":
        """Export the run as a lazy `xarray.DataTree` in ArviZ's schema.

        It has the observed data if the store has it, or if the model was given.

        :param coords: labels, by dimension.
        :param dims: the names of a site's axes. By default, those of its plates.
        :param log_likelihood: `True` for a group that is computed as it is read, or its draws.
        :param chunks: as in xarray. `"auto"` gives Dask arrays that compute within the budget.
        :param groups: more dicts of draws, such as `posterior_predictive=`. Predictions in the
            run's own store are included without asking.
        :return: the tree. Nothing is read until a variable is used.
        :raises ImportError: without the `arviz` extra, or with `chunks` the `dask` extra.
        :raises ValueError: if `coords` or `dims` do not fit the sites.
        """
        return to_datatree(self._posterior, coords, dims, log_likelihood, groups, chunks)

    def print_summary(
        self,
        prob: float = 0.9,
        exclude_deterministic: bool = True,
        *,
        sites: Sites = None,
        rank_normalized: bool = False,
        max_rows: int | None = 1000,
    ) -> None:
        """Print stock's table, computed within the budget.

        :param prob: the mass of the highest-density interval.
        :param exclude_deterministic: leave the deterministic sites out, unless `sites` names them.
        :param sites: names or patterns, such as `["mu", "beta_*"]`.
        :param rank_normalized: add the rank-normalised R-hat, and the bulk and tail ESS.
        :param max_rows: a site with more elements shows its first rows and its worst R-hat and ESS.
            `None` prints every row.
        :raises ValueError: if a site is unknown, or a chain has fewer than four draws.
        """
        self._posterior.print_summary(prob, exclude_deterministic, rank_normalized, max_rows, sites)

    def summary_frame(
        self,
        sites: Sites = None,
        *,
        prob: float = 0.9,
        exclude_deterministic: bool = False,
        rank_normalized: bool = False,
        quantiles: Quantiles | None = None,
    ) -> "DataFrame":
        """Return the statistics of `summary` as a pandas table.

        The ends of the highest-density interval are `hpdi_low` and `hpdi_high`.

        :param sites: names or patterns, such as `["mu", "beta_*"]`.
        :param prob: the mass of the highest-density interval.
        :param exclude_deterministic: leave the deterministic sites out, unless `sites` names them.
        :param rank_normalized: add the rank-normalised R-hat, and the bulk and tail ESS.
        :param quantiles: probabilities. `[0.025, 0.5]` adds the columns `"2.5%"` and `"50.0%"`.
        :return: a pandas `DataFrame` with a row for each element, such as `"beta[0]"`.
        :raises ValueError: if a site is unknown, a chain has fewer than four draws, or a quantile
            is not from 0 to 1.
        :raises ImportError: without pandas, which comes with the `arviz` extra.
        """
        chosen = self._posterior.summary_sites(sites, exclude_deterministic)
        if self._posterior.unreadable_sites and sites is None and not exclude_deterministic:
            log_message(
                f"{format_names(self._posterior.unreadable_sites)} is left out: give open_run the "
                "model for it."
            )
        asked = () if quantiles is None else quantiles
        return to_data_frame(chosen, self._posterior.summarizer(prob, rank_normalized, asked))

    def report(
        self,
        path: str | os.PathLike[str],
        *,
        sites: Sites = None,
        coords: Coords | None = None,
        dims: Dims | None = None,
        observed: bool | None = None,
    ) -> Report:
        """Write one HTML page that says whether the run has converged, and shows why.

        It reads each site once, within the budget. The run may be finished, killed or live.

        :param path: a local file. A page that is there already is replaced.
        :param sites: names or patterns of the sites to check. By default, all that are stored.
        :param coords: labels for each dimension, by which elements are then named.
        :param dims: the dimensions of a site, where they are not its plates.
        :param observed: whether to show the observations, in predictive checks. By default, only
            if the run's store has them from `keep_observed=True`.
        :return: the verdict.
        :raises ImportError: without the `report` extra.
        :raises FileExistsError: if `path` is a directory, or a file that is no page.
        :raises ValueError: if `sites`, `coords` or `dims` do not fit the run.
        """
        return write_report(
            self._posterior, self._status(), path, sites, dims or {}, coords or {}, observed
        )

    @property
    def _table(self) -> Readable:
        return self._posterior.draws.table

    def _is_in(self, segment: Location) -> bool:
        return str(segment) == str(self._location)

    def _open_related(self, location: Location, table: str | None) -> "Run":
        """Open another table. It gets this run's model only if it was fitted to the same data."""
        budget, call = self._posterior.draws.budget, self._posterior.call
        posterior = _open_table(location, table, budget, self._store)
        warn_if_marked(_disk_table(posterior))
        if call is not None and not call.changes():
            try:
                is_shared = not _compare_with_run(posterior, call).faults
            except ValueError:  # it has no model
                is_shared = False
            posterior = dataclasses.replace(posterior, call=call) if is_shared else posterior
        return Run(posterior, location, table, self._store or self._location)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({name: state[name] for name in _PICKLED if name in state})

    def __repr__(self) -> str:
        state = "complete" if self.complete else "unfinished"
        draws = f"num_draws={self.num_draws} of {self.total_draws}"
        if self._location is None:
            return f"Run({state}, {draws})"
        parts = repr(str(self._location)), state, draws, self._describe_segment()
        return f"Run({', '.join(filter(None, parts))})"

    def _repr_html_(self) -> str:
        return notebook_table(self._posterior, self._status())

    def _describe_segment(self) -> str | None:
        with contextlib.suppress(OSError):  # the store may have gone
            if (
                self._location
                and len(locations := _started_segments(self._store or self._location)) > 1
            ):
                number = next((n for n, place in enumerate(locations) if self._is_in(place)), "?")
                return f"segment {number} of 0 to {len(locations) - 1}"
        return None

    def _status(self) -> RunStatus:
        is_being_written = False
        with contextlib.suppress(OSError):
            if self._location and not self.complete:
                is_being_written = has_writer(self._store or self._location)
        return RunStatus(
            store=None if self._location is None else str(self._store or self._location),
            segment=self._describe_segment(),
            is_complete=self.complete,
            is_being_written=is_being_written,
            num_draws=self.num_draws,
            total_draws=self.total_draws,
        )


@stable
def open_run(
    path: StorePath,
    segment: int | None = None,
    *,
    model: Model | None = None,
    model_args: Sequence[object] = (),
    model_kwargs: Mapping[str, object] | None = None,
    memory_budget: Bytes | None = None,
) -> Run:
    """Open a store: finished, killed or still being written. Nothing in it is unpickled or run.

    :param path: what was passed as `store`.
    :param segment: an index into `Run.segments`, where 0 is the first. By default the latest,
        finished or not, which has the draws that the object which wrote it would return.
    :param model: with its arguments, for sites kept as `"recompute"` and for the observed data in
        `to_datatree`. They are checked to be the run's.
    :param model_args: the model's arguments.
    :param model_kwargs: the model's keywords.
    :param memory_budget: the most host memory for reductions and summaries of its draws.
    :return: a `Run` of the draws that are committed by now.
    :raises FileNotFoundError: if there is no store, or it has committed nothing yet.
    :raises ValueError: if there is no such segment, or the model or its data is not the run's.
    :raises StoreError: if the store is damaged, or of a newer format.
    """
    store = Location(path)
    location = _choose_segment(store, segment)
    posterior = _open_table(location, None, Budget.of(memory_budget), store)
    warn_if_marked(_disk_table(posterior))
    if model is not None:
        device = resolve_device(current_options().device)
        info = _disk_table(posterior).manifest.info
        model = Chunking.of(model, info=info).wrapped(model)
        call = ModelCall(model, *validate_call(model, model_args, model_kwargs), device)
        comparison = _compare_with_run(posterior, call)
        if comparison.faults:
            earlier = ", or segment= for an earlier call's" * (str(location) != str(store))
            raise ValueError(
                f"This is not the model and data of the run at {location}: "
                f"{escape_unprintable('; '.join(comparison.faults[:5]))}. Pass what was given to "
                f"`run`{earlier}."
            )
        warn_if_misconstrained(_disk_table(posterior), model, call.arguments)
        if comparison.unchecked:
            log_message(f"the model seems to be that of {location}. {comparison.caveat}")
        posterior = dataclasses.replace(posterior, call=call)
    elif model_args or model_kwargs:
        raise ValueError("model_args and model_kwargs need model= too.")
    run = Run(posterior, location, None, store)
    run._follows_latest = segment is None
    return run


@stable
def concat(
    runs: Iterable[Run], dim: Literal["chain", "draw"] = "chain", *, mix_posteriors: bool = False
) -> Run:
    """Join several runs of one model and one data set. Nothing is copied.

    :param runs: each a `Run` with the same sites. A `LowMemMCMC` stands for its `to_run()`.
    :param dim: `"chain"` for more chains, or `"draw"` for chains that go on, as in `Run.segments`.
    :param mix_posteriors: join them even if their data or their models differ, as after multiple
        imputation. The result then has no model.
    :return: a `Run` that reads from them all.
    :raises ValueError: if their data, models, sites or lengths differ, or they have a chain in
        common.
    :raises TypeError: if `runs` is not a list of runs.
    """
    given = list(runs) if isinstance(runs, Iterable) else []
    given = [run.to_run() if hasattr(run, "to_run") else run for run in given]
    if not given or not all(isinstance(run, Run) for run in given):
        raise TypeError("concat takes a list of runs, as in concat([open_run(a), open_run(b)]).")
    return Run(join([run._posterior for run in given], dim, mix_posteriors))


def _open_table(
    location: Location,
    table: str | None,
    budget: Budget,
    store: Location | None,
    call: ModelCall | None = None,
) -> Posterior:
    """Open a segment's table: by default its draws, or else its first, with prior checks last."""
    catalog = Catalog.read(location)
    if catalog is None:
        what = "is not a numpyro-lowmem store" if location.names() else "holds no store"
        raise FileNotFoundError(f"{location} {what}. Give the path that was passed as store=.")
    if not (tables := list(catalog.tables)):
        raise FileNotFoundError(
            f"The run at {location} has committed nothing yet. Try again in a moment."
        )
    name = table or ("draws" if "draws" in tables else min(tables, key=is_prior_check))
    if name not in tables:
        raise KeyError(f"{location} has no {name!r}. It has {format_names(tables)}.")
    return Posterior.stored(location, name, budget, call, store)


def _started_segments(store: Location) -> list[Location]:
    """Return the store's first segment, and the later ones that have a table."""
    return [store, *(place for place in segments(store)[1:] if Catalog.require(place).tables)]


def _choose_segment(store: Location, segment: int | None) -> Location:
    count = len(locations := _started_segments(store))
    if not -count <= (number := -1 if segment is None else operator.index(segment)) < count:
        _open_table(store, None, Budget.of(), store)  # there may be no store at all
        raise ValueError(f"There is no segment {number} in {store}: there are {count}.")
    return locations[number]


def _disk_table(posterior: Posterior) -> DiskTable:
    return cast(DiskTable, posterior.draws.table)


def _compare_with_run(posterior: Posterior, call: ModelCall) -> Comparison:
    """Compare a model and its data with the fingerprint of a stored run."""
    table = _disk_table(posterior)
    comparison = compare_model(table.location, table.manifest.info, call.model, call.arguments)
    if comparison.faults or comparison.is_proven or not lacks_numeric_check(table.manifest.info):
        return comparison
    if posterior.facts.model_digest == model_digest(call.model, call.arguments):
        return Comparison()
    raise ValueError(
        f"The model cannot be checked against {table.location}: its trace is not the run's, as "
        "under other versions, and a copy without the observations has no values to compare. Open "
        "the run's own store or a copy saved with observed=True, or leave out model=."
    )
