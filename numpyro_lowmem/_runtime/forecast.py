"""`Forecast`, the memory and disk that a call will need. docs/planning.md has the arithmetic."""

import dataclasses
from collections.abc import Iterator
from typing import Self

import jax

from .._pickles import stable
from .budget import CHECK_MEMORY_HINT, available_memory
from .devices import free_bytes, is_accelerator, without_keys
from .messages import escape_unprintable, for_notebook, table, tag
from .options import MiB, format_bytes
from .types import Device, PyTree

_SITE_HEADINGS = ("site", "shape", "kept as", "size", "in stock")


@stable
@dataclasses.dataclass(frozen=True)
class SiteForecast:
    """The memory or disk that one site, or one param of a fit, will take."""

    shape: tuple[int, ...]
    dtype: str
    kept_as: str
    nbytes: int
    """The size of all its draws, or of a param with its optimiser's state."""
    stock_nbytes: int


@stable
@dataclasses.dataclass(frozen=True)
class Forecast:
    """The bytes that a call will need, beyond those the process holds. Print it for a table."""

    sites: dict[str, SiteForecast]
    """For each site, or each param with its optimiser's state: its `shape`, `dtype`, `kept_as`,
    `nbytes` and `stock_nbytes`."""
    held_bytes: int
    """Blocks, queues and in-memory draws: the memory that `memory_budget` limits."""
    step_bytes: int
    """The host's share of the model's step: states, temporaries and a copy of data in NumPy."""
    compile_bytes: int
    """An allowance for XLA that grows with the size of the program, fitted on Linux."""
    device_bytes: int
    """The peak on the device, or on each of several. On the CPU it is a part of `peak_bytes`."""
    disk_bytes: int
    """The size of the store. Where integer or boolean sites are compressed, an upper bound."""
    stock_peak_bytes: int
    """A rougher figure for stock NumPyro: twice the draws, or all of a prediction at once."""
    where: str
    """Where the results go."""
    problems: tuple[str, ...] = ()
    """Why the call cannot finish here, each with its remedy."""
    notes: tuple[str, ...] = ()
    """Advice that is no reason to refuse."""
    collect_fields: dict[str, object] | None = None
    """The rules under which the draws would fit, or stay in memory, if that is needed."""
    memory_budget: int | None = None
    """The budget, in bytes, under which the draws would stay in memory, if one is needed."""
    rank: int | None = None
    """The rank at which a low-rank guide would fit, if a lower one is needed."""

    @property
    def peak_bytes(self) -> int:
        """The peak on the host: `held_bytes`, `step_bytes` and `compile_bytes` together."""
        return self.held_bytes + self.step_bytes + self.compile_bytes

    @property
    def fits(self) -> bool:
        """Whether this machine has the memory and the disk."""
        return not self.problems

    def with_problems(self, problems: tuple[str, ...]) -> "Forecast":
        """Return a copy with more problems.

        :meta private:
        """
        return dataclasses.replace(self, problems=self.problems + problems)

    def __str__(self) -> str:
        totals = [f"{name:<21}{size:>11}  {note}".rstrip() for name, size, note in self._totals()]
        sites = [*self._site_lines(), ""] if self.sites else []
        return "\n".join([*sites, *totals, "", *self._conclusions()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        totals = ((name.replace("  ", "· "), note, size) for name, size, note in self._totals())
        return for_notebook(
            table(_SITE_HEADINGS, self._largest_sites(), texts=3) if self.sites else None,
            table((), totals, texts=2),
            *(tag("p", sentence) for sentence in self._conclusions()),
        )

    def _totals(self) -> list[tuple[str, str, str]]:
        held = ("  blocks and draws", self.held_bytes, "what memory_budget caps")
        totals = [
            ("peak on the host", self.peak_bytes, ""),
            *([held] if self.held_bytes else []),
            ("  state and step", self.step_bytes, "with the data and the step's temporaries"),
            ("  compilation", self.compile_bytes, ""),
            ("peak on the device", self.device_bytes, "on a CPU, a part of the host's"),
            ("disk", self.disk_bytes, self.where),
            ("stock NumPyro's peak", self.stock_peak_bytes, ""),
        ]
        return [(name, format_bytes(nbytes), note) for name, nbytes, note in totals]

    def _conclusions(self) -> list[str]:
        verdict = [f"Does not fit: {problem}" for problem in self.problems] or ["It fits."]
        return [*verdict, *self.notes]

    def _largest_sites(self, most: int = 20) -> list[tuple[str, ...]]:
        ranked = sorted(self.sites.items(), key=lambda pair: -pair[1].stock_nbytes)
        rows: list[tuple[str, ...]] = []
        for name, site in ranked[:most]:
            sizes = format_bytes(site.nbytes), format_bytes(site.stock_nbytes)
            rows.append((escape_unprintable(name), str(site.shape), site.kept_as, *sizes))
        if rest := [site for _, site in ranked[most:]]:
            ours, stock = sum(s.nbytes for s in rest), sum(s.stock_nbytes for s in rest)
            rows.append((f"{len(rest)} more", "", "", format_bytes(ours), format_bytes(stock)))
        return rows

    def _site_lines(self) -> Iterator[str]:
        rows = [_SITE_HEADINGS, *self._largest_sites()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            cells = (*map(str.ljust, row[:3], widths), *map(str.rjust, row[3:], widths[3:]))
            yield "  ".join(cells)


class DoesNotFit(MemoryError):
    """Raised before a call has stored anything, if it lacks the memory to finish."""

    def __init__(self, forecast: Forecast, message: str | None = None) -> None:
        """Show `message`, if given, in place of the forecast's table."""
        super().__init__(forecast, message)
        self.forecast, self._message = forecast, message

    def __str__(self) -> str:
        if self._message is not None:
            return f"{self._message} {CHECK_MEMORY_HINT}"
        details = f"{self.forecast}\n{CHECK_MEMORY_HINT}"
        return f"This call cannot finish, so it was not started.\n\n{details}"

    @classmethod
    def for_device(cls, nbytes: int, device: Device | None, remedy: str) -> Self:
        """Refuse a call of which only these bytes on the device could be estimated."""
        found = _bare_forecast(0 if is_accelerator(device) else nbytes, nbytes)
        return cls(found.with_problems(memory_problems(found, device, remedy)))

    @classmethod
    def on_host(cls, nbytes: int, remedy: str) -> Self:
        """Refuse a call in which NumPy would take these bytes."""
        found = _bare_forecast(nbytes, 0)
        return cls(found.with_problems(memory_problems(found, None, remedy)))

    @classmethod
    def for_workers(cls, nbytes: int) -> Self:
        """Refuse a step that needs more than an executor's worker has."""
        problem = f"A step needs {format_bytes(nbytes)}, which is more than a worker has free."
        return cls.with_message(nbytes, None, problem)

    @classmethod
    def with_message(cls, nbytes: int, device: Device | None, problem: str) -> Self:
        """Refuse a call with `problem` as the whole message."""
        found = _bare_forecast(0 if is_accelerator(device) else nbytes, nbytes)
        return cls(found.with_problems((problem,)), problem)


def _bare_forecast(on_host: int, on_device: int) -> Forecast:
    return Forecast(
        {},
        held_bytes=0,
        step_bytes=on_host,
        compile_bytes=compile_bytes(0),
        device_bytes=on_device,
        disk_bytes=0,
        stock_peak_bytes=max(on_host, on_device) + compile_bytes(0),
        where="not counted, as the model itself does not fit",
    )


def tree_bytes(tree: PyTree) -> int:
    """Return the size of a pytree of arrays, or of their shapes."""
    plain = jax.eval_shape(lambda tree: jax.tree.map(without_keys, tree), tree)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(plain))


def temporary_bytes(compiled: jax.stages.Compiled) -> int:
    """Return XLA's own count of a compiled function's scratch memory."""
    return int(getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0))


def compile_bytes(operations: int, evaluates: bool = True) -> int:
    """Estimate the memory that starting XLA and compiling leave in the process.

    With `evaluates` the model is also run eagerly, which compiles each of its operations alone.
    """
    return (222 if evaluates else 115) * MiB + 18_000 * operations


def low_rank_compile_bytes(operations: int) -> int:
    """Do as `compile_bytes` for `LowRankNUTS`, whose peak is in compiling one large loop."""
    nbytes = 170 * MiB + 75_000 * operations
    return nbytes if jax.__version_info__ >= (0, 11) else nbytes * 5 // 4


def memory_problems(
    forecast: Forecast, device: Device | None, remedy: str, taken: int = 0
) -> tuple[str, ...]:
    """Describe each shortage on the host or the device, which already holds `taken` bytes."""
    needs = [("memory", forecast.peak_bytes, available_memory())]
    if is_accelerator(device):
        needs.append(("the device's memory", forecast.device_bytes, free_bytes(device) + taken))
    return tuple(
        f"It needs {format_bytes(needed)} of {what}, and {format_bytes(room)} is free. {remedy}"
        for what, needed, room in needs
        if needed > room
    )
