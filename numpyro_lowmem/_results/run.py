"""`Run`: a stored run, read without its model."""

from pathlib import Path
from typing import Any, Self

from .._collect.moments import Moments
from .._runtime.budget import resolve_budget
from .._runtime.messages import listing
from .._runtime.sizes import Bytes
from .._store.catalog import Catalog, segments
from .._store.disk import DiskTable
from .._store.location import Location, StorePath
from .._store.reading import Draws, to_numpy
from .posterior import Posterior, RunFacts


class Run:
    """One table of a store, as it stood when it was opened or last refreshed.

    Get one from `open_run`; the constructor is not public. Readers return the draws that every
    chain has committed, so they never hold fill values.
    """

    def __init__(self, location: Location, table: str | None, budget: int) -> None:
        self._location, self._asked, self._budget = location, table, budget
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
        self._table = DiskTable(self._location, name)
        facts = RunFacts(**self._table.manifest.info.get("facts", {}))
        self._posterior = Posterior(Draws(self._table, self._budget), facts)
        return self

    @property
    def path(self) -> Path:
        return self._location.path

    @property
    def num_chains(self) -> int:
        return self._table.layout.num_chains

    @property
    def num_draws(self) -> tuple[int, ...]:
        """The committed draws of each chain. They differ while a run is unfinished."""
        return tuple(n for n in self._table.counts for _ in range(self._table.layout.lane_width))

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
        return [self, *(Run(place, None, self._budget) for place in later)]

    @property
    def groups(self) -> dict[str, "Run"]:
        """What else the store holds beside these draws, such as `"warmup"`."""
        others = (name for name in self._tables if name != self._table.name)
        return {name: Run(self._location, name, self._budget) for name in others}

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
        return to_numpy(self.get_samples(group_by_chain))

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

    def __repr__(self) -> str:
        state = "complete" if self.complete else "unfinished"
        return f"Run({str(self.path)!r}, {state}, num_draws={self.num_draws} of {self.total_draws})"


def open_run(path: StorePath, *, memory_budget: Bytes | None = None) -> Run:
    """Open a store: finished, killed or still being written. Nothing in it is unpickled or run.

    :param path: what was passed as `store`.
    :param memory_budget: the most host memory for reductions and summaries of its draws.
    """
    return Run(Location(path), None, resolve_budget(memory_budget))
