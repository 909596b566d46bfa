"""What a report concludes."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from ..._pickles import stable
from ..._runtime.messages import plain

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
