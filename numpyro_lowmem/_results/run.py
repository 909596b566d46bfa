"""`Run`: a stored run, read without its model."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

from .._collect.moments import Moments
from .._job.recognising import recognise_model
from .._job.verdict import Verdict
from .._pickles import stable
from .._runtime.budget import Budget
from .._runtime.hardware import resolve_device
from .._runtime.messages import listing, plain, say
from .._runtime.options import current_options
from .._runtime.sizes import Bytes
from .._runtime.types import Model
from .._store.catalog import Catalog, segments
from .._store.disk import DiskTable
from .._store.location import Address, Location, StorePath
from .._tracing.arguments import checked_call
from .export import to_datatree
from .flaws import warn_of_flaws
from .model_call import ModelCall
from .posterior import Posterior


@stable
class Run:
    """One table of a store, as it stood when it was opened or last refreshed.

    Get one from `open_run`; the constructor is not public. Readers return the draws that every
    chain has committed, so they never hold fill values.
    """

    def __init__(
        self, location: Location, table: str | None, budget: Budget, call: ModelCall | None = None
    ) -> None:
        self._location, self._asked, self._budget, self._call = location, table, budget, call
        self.refresh()

    def refresh(self) -> Self:
        """Take in what has been committed since. Arrays that were handed out do not change."""
        catalog = Catalog.read(self._location)
        if catalog is None:
            what = "is not a numpyro-lowmem store" if self._location.names() else "holds no store"
            raise FileNotFoundError(
                f"{self._location} {what}. Give the path that was passed as store=."
            )
        self._tables = list(catalog.tables)
        if not self._tables:
            raise FileNotFoundError(
                f"The run at {self._location} has committed nothing yet. Try again in a moment."
            )
        name = self._asked or ("draws" if "draws" in self._tables else self._tables[0])
        if name not in self._tables:
            raise KeyError(f"{self._location} has no {name!r}. It has {listing(self._tables)}.")
        self._posterior = Posterior.stored(self._location, name, self._budget, self._call)
        self._table = cast(DiskTable, self._posterior.draws.table)
        return self

    @property
    def path(self) -> Address:
        return self._location.path

    @property
    def num_chains(self) -> int:
        return self._table.layout.num_chains

    @property
    def num_draws(self) -> tuple[int, ...]:
        """The committed draws of each chain. They differ while a run is unfinished."""
        return self._table.layout.by_chain(self._table.counts)

    @property
    def total_draws(self) -> int:
        """The draws that each chain is to have."""
        return self._table.layout.num_draws

    @property
    def complete(self) -> bool:
        """Whether every chain has all its draws. A warmup alone is not a complete run."""
        if self._table.name == "warmup":
            return self._asked is not None and all(h.notes.get("done") for h in self._table.headers)
        return min(self.num_draws) == self.total_draws

    @property
    def segments(self) -> list["Run"]:
        """A `Run` for each call of `run` on the object that wrote the store. This is the first."""
        later = [place for place in segments(self._location)[1:] if Catalog.require(place).tables]
        return [self, *(self._related(place, None) for place in later)]

    @property
    def groups(self) -> dict[str, "Run"]:
        """What else the store holds beside these draws, such as `"warmup"`."""
        others = (name for name in self._tables if name != self._table.name)
        return {name: self._related(self._location, name) for name in others}

    def get_samples(self, group_by_chain: bool = False) -> Any:
        """The draws, as `LowMemMCMC.get_samples` returns them."""
        return self._posterior.get_samples(group_by_chain)

    def get_extra_fields(self, group_by_chain: bool = False) -> dict[str, Any]:
        """The collected fields of the kernel's state, by name."""
        return self._posterior.get_extra_fields(group_by_chain)

    def get_moments(self, group_by_chain: bool = False) -> dict[str, Moments]:
        """The mean and variance of each site that is kept as `"moments"`, at the latest commit."""
        return self._posterior.get_moments(group_by_chain)

    def to_numpy(self, group_by_chain: bool = False) -> Any:
        """The draws as NumPy arrays, or a `MemoryError` with their size if they cannot fit."""
        return self._posterior.to_numpy(group_by_chain)

    def to_datatree(
        self,
        *,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        log_likelihood: bool | Mapping[str, Any] = False,
        **groups: Mapping[str, Any],
    ) -> Any:
        """As `LowMemMCMC.to_datatree`. The observed data is included if the model was given."""
        return to_datatree(self._posterior, coords, dims, log_likelihood, groups)

    def print_summary(
        self,
        prob: float = 0.9,
        exclude_deterministic: bool = True,
        *,
        rank_normalized: bool = False,
        max_rows: int | None = 1000,
    ) -> None:
        """Print the table of `LowMemMCMC.print_summary`."""
        self._posterior.print_summary(prob, exclude_deterministic, rank_normalized, max_rows)

    def _related(self, location: Location, table: str | None) -> "Run":
        """Another table, which shares the model only if it was fitted to the same data."""
        run = Run(location, table, self._budget)
        warn_of_flaws(run._table)
        if self._call is None or self._call.changes():
            return run
        try:
            is_shared = not run._recognise(self._call).faults
        except ValueError:  # it has no model
            is_shared = False
        return Run(location, table, self._budget, self._call) if is_shared else run

    def _recognise(self, call: ModelCall) -> Verdict:
        info = self._table.manifest.info
        return recognise_model(self._location, info, call.model, call.arguments)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _budget=Budget.unpickled(state["_budget"]))

    def __repr__(self) -> str:
        state = "complete" if self.complete else "unfinished"
        draws = f"num_draws={self.num_draws} of {self.total_draws}"
        return f"Run({str(self._location)!r}, {state}, {draws})"


@stable
def open_run(
    path: StorePath,
    *,
    model: Model | None = None,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    memory_budget: Bytes | None = None,
) -> Run:
    """Open a store: finished, killed or still being written. Nothing in it is unpickled or run.

    :param path: what was passed as `store`.
    :param model: with its arguments, for sites kept as `"recompute"` and for the observed data in
        `to_datatree`. They are checked to be the run's.
    :param memory_budget: the most host memory for reductions and summaries of its draws.
    """
    location, budget = Location(path), Budget.of(memory_budget)
    run = Run(location, None, budget)
    warn_of_flaws(run._table)
    if model is None:
        if model_args or model_kwargs:
            raise ValueError("model_args and model_kwargs need model= too.")
        return run
    call = ModelCall(
        model,
        *checked_call(model, model_args, model_kwargs),
        resolve_device(current_options().device),
    )
    verdict = run._recognise(call)
    if verdict.faults:
        raise ValueError(
            f"This is not the model and data of the run at {location}: "
            f"{plain('; '.join(verdict.faults[:5]))}. Pass what was given to `run`."
        )
    if verdict.unchecked:
        say(f"the model seems to be that of {location}. {verdict.caveat}")
    return Run(location, None, budget, call)
