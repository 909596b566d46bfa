"""What a report concludes."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..._pickles import stable
from ..._runtime.messages import plain, suggest
from ..._store.reader import DiskTable
from ..posterior import Posterior

Level = Literal["fault", "caution", "note"]
_ORDER: tuple[Level, ...] = ("fault", "caution", "note")


@stable
@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that a report has found."""

    level: Level
    """`"fault"`, which decides against the run or the fit; or `"caution"`, or `"note"`."""
    title: str
    """A few words, such as `"Divergences"`."""
    text: str
    """What was seen, and where."""
    remedy: str = ""
    """What to try."""

    def __str__(self) -> str:
        return plain(
            f"{self.title}. {self.text}" + f" What to try: {self.remedy}" * bool(self.remedy)
        )


@stable
@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The verdict of a page that `Run.report` has written. Print it for the same words."""

    path: Path
    """The page."""
    converged: bool | None
    """`None` where there is nothing to tell it by, as in warmup, or for predictions.

    It is never `True` for a fit, whose loss cannot show that: see `settled`.
    """
    headline: str
    """The verdict in a few words."""
    findings: tuple[Finding, ...]
    """The reasons, the gravest first."""
    settled: bool | None = None
    """Whether the loss of a fit has settled. `None` if that cannot be told, or this is no fit."""

    def __str__(self) -> str:
        return "\n".join(self._lines())

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        yield f"{self.headline}."
        yield from (f"- {finding}" for finding in self.findings)
        yield f"The report is in {plain(self.path)}."


def conclude(
    path: Path, findings: Sequence[Finding], undecided: str | None, so_far: bool, is_fit: bool
) -> Report:
    """`undecided` is the headline where nothing could be checked, unless a fault decides."""
    ranked = tuple(sorted(findings, key=lambda finding: _ORDER.index(finding.level)))
    levels, when = [finding.level for finding in ranked], " so far" * so_far
    if "fault" in levels:
        if is_fit:
            return Report(path, False, f"Not settled{when}", ranked, settled=False)
        return Report(path, False, f"Not converged{when}", ranked)
    if undecided is not None:
        return Report(path, None, undecided, ranked)
    cautions = ("", ", with a caution", ", with cautions")[min(levels.count("caution"), 2)]
    if is_fit:
        return Report(path, None, f"Settled{when}{cautions}", ranked, settled=True)
    return Report(path, True, f"Converged{when}{cautions}", ranked)


def phrase(parts: Sequence[str], most: int = 4) -> str:
    """As in "a, b and c", or "a, b, c, d and 7 more"."""
    shown = [*parts[:most], f"{len(parts) - most:,} more"] if len(parts) > most else list(parts)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def chains_named(chains: Sequence[int]) -> str:
    """As in "Chain 2" and "Chains 0 and 3"."""
    return f"Chain{'s' * (len(chains) > 1)} {phrase(list(map(str, chains)), 8)}"


_LONGEST = 120


class Naming:
    """The axes of each site, and the labels along them."""

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        plates: Mapping[str, Sequence[str | None]],
        dims: Mapping[str, Sequence[str]],
        coords: Mapping[str, Any],
    ) -> None:
        """`dims` and `coords` are the user's, and are checked against the sites' `shapes`."""
        for name, axes in dims.items():
            if name not in shapes:
                raise ValueError(f"dims names {name!r}, which is no site. {suggest(name, shapes)}")
            if isinstance(axes, str) or len(axes) > len(shapes[name]):
                raise ValueError(
                    f"dims gives {name!r} the axes {axes!r}, but it has shape {shapes[name]}. "
                    "Give a list with at most one name for each axis."
                )
        self._plates = {**plates, **dims}
        # A pandas Series would be indexed by its labels.
        self._coords = {dim: x.array if hasattr(x, "iloc") else x for dim, x in coords.items()}
        sizes = {
            pair
            for name, shape in shapes.items()
            for pair in zip(self.axes(name, shape), shape, strict=True)
        }
        for dim, labels in coords.items():
            if not (fitting := {size for axis, size in sizes if axis == dim}):
                hint = suggest(str(dim), sorted({axis for axis, _ in sizes}))
                raise ValueError(f"coords names {dim!r}, which is no dimension. {hint}")
            if isinstance(labels, Mapping | str) or not hasattr(labels, "__getitem__"):
                raise TypeError(f"coords must give {dim!r} a list or an array of labels.")
            if len(labels) not in fitting:
                raise ValueError(
                    f"coords gives {dim!r} {len(labels)} values, but it has {max(fitting)}."
                )

    def axes(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """As `to_datatree` names them."""
        plates = dict(enumerate(self._plates.get(name, ())))
        return [plates.get(axis) or f"{name}_dim_{axis}" for axis in range(len(shape))]

    def element(self, name: Any, shape: tuple[int, ...], position: int) -> str:
        """As in "mu", "beta[3,1]" and "effect[Cornwall]"."""
        labels = [label for _, _, label in self._along(str(name), shape, position)]
        return f"{short(name)}[{','.join(labels)}]" if shape else short(name)

    def place(self, name: Any, shape: tuple[int, ...], position: int) -> str:
        """As in "area Cornwall (index 12)"."""
        return ", ".join(
            f"{short(axis)} = {label}" + f" (index {index})" * (label != str(index))
            for axis, index, label in self._along(str(name), shape, position)
        )

    def _along(
        self, name: str, shape: tuple[int, ...], position: int
    ) -> list[tuple[str, int, str]]:
        found = []
        indices = map(int, np.unravel_index(position, shape)) if shape else ()
        for axis, index, size in zip(self.axes(name, shape), indices, shape, strict=True):
            labels = self._coords.get(axis, ())
            label = labels[index] if len(labels) == size else index
            found.append((axis, index, short(getattr(label, "values", label))))
        return found


def short(name: Any) -> str:
    """A name, without its middle if it is too long for a page."""
    text = str(name)
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 21]}…{text[-20:]}"


_LOW_RANK = "LowRankNUTS"
_REPLACEABLE = ("NUTS", "HMC")
_TUNE_THEIR_STEPS = (*_REPLACEABLE, _LOW_RANK, "BarkerMH")


@dataclasses.dataclass(frozen=True)
class Remedies:
    """Advice that names only the settings that the run has. An unknown kernel has none."""

    kernels: Sequence[str]
    """As in `RunFacts`."""
    is_resumable: bool
    has_converged: bool
    """Whether `until_converged` stopped it."""

    @classmethod
    def of(cls, posterior: Posterior) -> "Remedies":
        table = posterior.draws.table
        is_named = isinstance(table, DiskTable) and table.temporary is None
        return cls(
            kernels=posterior.facts.kernels,
            is_resumable=is_named and posterior.info.get("kind") == "mcmc",
            has_converged=posterior.total_draws < table.layout.num_draws,
        )

    @property
    def more_draws(self) -> str:
        """How to get them, where there is more to say than to ask for them."""
        if self.has_converged:
            resume = ', and pass if_exists="resume"' * self.is_resumable
            return f"Give until_converged stricter limits{resume}."
        resume = 'The run goes on if you raise num_samples and pass if_exists="resume".'
        return resume * self.is_resumable

    @property
    def faster_mixing(self) -> str:
        if _LOW_RANK in self.kernels:
            return "If the latents are correlated, a higher rank may help."
        # It cannot take the place of a kernel that also samples discrete latents.
        if len(self.kernels) == 1 and self.kernels[0] in _REPLACEABLE:
            return f"{_LOW_RANK}, which adapts to correlations, often mixes faster."
        return ""

    @property
    def smaller_steps(self) -> str:
        if any(name in _TUNE_THEIR_STEPS for name in self.kernels):
            return "Raise target_accept_prob to 0.95 or 0.99."
        return "Have the sampler take smaller steps."


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))
