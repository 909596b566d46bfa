"""`Report` and `Finding`: a report's verdict, and the naming of sites and elements in its text."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from ..._pickles import stable
from ..._runtime.messages import escape_unprintable, suggest
from ..posterior import Coords, Dims, Plates
from ..status import shorten

Level = Literal["fault", "caution", "note"]
_LEVELS: tuple[Level, ...] = ("fault", "caution", "note")


@stable
@dataclasses.dataclass(frozen=True)
class Finding:
    """One result of a report's checks."""

    level: Level
    """`"fault"`, which fails the run or the fit; or `"caution"`, or `"note"`."""
    title: str
    """A few words, such as `"Divergences"`."""
    text: str
    """What was seen, and where."""
    remedy: str = ""
    """What to try."""

    def __str__(self) -> str:
        return escape_unprintable(
            f"{self.title}. {self.text}" + f" What to try: {self.remedy}" * bool(self.remedy)
        )


@stable
@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The verdict of a page that `Run.report` has written. Print it for the same words."""

    path: Path
    """The path of the page."""
    converged: bool | None
    """Whether the run has converged. `None` if nothing can show it, as in warmup or predictions.

    It is never `True` for a fit, whose loss cannot show that: see `settled`.
    """
    headline: str
    """The verdict in a few words."""
    findings: tuple[Finding, ...]
    """The reasons, the most serious first."""
    settled: bool | None = None
    """Whether the loss of a fit has settled. `None` if that cannot be told, or this is no fit."""

    def __str__(self) -> str:
        return "\n".join(self._lines())

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        yield f"{self.headline}."
        yield from (f"- {finding}" for finding in self.findings)
        yield f"The report is in {escape_unprintable(self.path)}."


def build_report(
    path: Path, findings: Sequence[Finding], undecided: str | None, so_far: bool, is_fit: bool
) -> Report:
    """Sort the findings, and reach the verdict.

    `undecided` is the headline for a run in which nothing could be checked. A fault overrides it.
    """
    ranked = tuple(sorted(findings, key=lambda finding: _LEVELS.index(finding.level)))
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


def join_words(parts: Sequence[str], most: int = 4) -> str:
    """Join parts, as in "a, b and c" or "a, b, c, d and 7 more"."""
    shown = [*parts[:most], f"{len(parts) - most:,} more"] if len(parts) > most else list(parts)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def name_chains(chains: Sequence[int]) -> str:
    """Name chains, as in "Chain 2" and "Chains 0 and 3"."""
    return f"Chain{'s' * (len(chains) > 1)} {join_words(list(map(str, chains)), 8)}"


class Labeller:
    """Names the axes and the elements of sites, from their plates and the user's labels."""

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        plates: Plates,
        dims: Dims,
        coords: Coords,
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
        """Return the names of a site's axes, as `to_datatree` gives them."""
        plates = dict(enumerate(self._plates.get(name, ())))
        return [plates.get(axis) or f"{name}_dim_{axis}" for axis in range(len(shape))]

    def element(self, name: object, shape: tuple[int, ...], position: int) -> str:
        """Name the element at a flat position, as in "mu", "beta[3,1]" and "effect[Cornwall]"."""
        labels = [label for _, _, label in self._coordinates(str(name), shape, position)]
        return f"{shorten(name)}[{','.join(labels)}]" if shape else shorten(name)

    def location(self, name: object, shape: tuple[int, ...], position: int) -> str:
        """Name an element's place along each axis, as in "area = Cornwall (index 12)"."""
        return ", ".join(
            f"{shorten(axis)} = {label}" + f" (index {index})" * (label != str(index))
            for axis, index, label in self._coordinates(str(name), shape, position)
        )

    def _coordinates(
        self, name: str, shape: tuple[int, ...], position: int
    ) -> list[tuple[str, int, str]]:
        """Return the name, the index and the label for each axis of an element."""
        found = []
        indices = map(int, np.unravel_index(position, shape)) if shape else ()
        for axis, index, size in zip(self.axes(name, shape), indices, shape, strict=True):
            labels = self._coords.get(axis, ())
            label = labels[index] if len(labels) == size else index
            found.append((axis, index, shorten(getattr(label, "values", label))))
        return found
