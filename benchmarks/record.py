"""The committed record of the current figures: one JSON file for each suite, in `figures/`.

A file lists runs, each with its machine, its number of passes and its figures by key. A new run
replaces the figures that it measured. Any others, such as those of a peer that was not installed,
stay under the run that measured them. Numbers are kept as text, which keeps their precision.
"""

import json
import math
import statistics
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from .summing_up import against_target

FOLDER = Path(__file__).with_name("figures")


class Figure(TypedDict):
    median: str
    range: NotRequired[list[str]]
    target: NotRequired[str]
    met: NotRequired[bool]
    note: NotRequired[str]


class Run(TypedDict):
    machine: str
    passes: int
    figures: dict[str, Figure]


def load() -> dict[str, list[Run]]:
    """Return the recorded runs of each suite."""
    return {
        path.stem: json.loads(path.read_text(encoding="utf-8"))
        for path in sorted(FOLDER.glob("*.json"))
    }


def medians(suite: str) -> dict[str, float]:
    """Return a suite's recorded figures by key."""
    runs = load().get(suite, [])
    return {key: float(x["median"]) for run in runs for key, x in run["figures"].items()}


def add_run(suite: str, report: dict[str, Any]) -> None:
    """Record a full-size run, from the JSON that `python -m benchmarks` writes."""
    if report["quick"]:
        raise ValueError(f"A quick run of {suite} cannot be recorded. Run it without --quick.")
    if not (rows := report["rows"]):
        return
    figures = {row["what"]: _to_figure(row) for row in rows}
    runs = load().get(suite, [])
    for run in runs:
        run["figures"] = {key: old for key, old in run["figures"].items() if key not in figures}
    runs.append(Run(machine=report["machine"], passes=len(rows[0]["values"]), figures=figures))
    save(suite, [run for run in runs if run["figures"]])


def save(suite: str, runs: list[Run]) -> None:
    """Write a line for each figure, so that a diff shows which ones changed."""
    blocks = []
    for run in runs:
        lines = (f" {json.dumps(key)}: {json.dumps(x)}" for key, x in run["figures"].items())
        head = f'"machine": {json.dumps(run["machine"])}, "passes": {run["passes"]}'
        blocks.append("{" + head + ', "figures": {\n' + ",\n".join(lines) + "\n}}")
    (FOLDER / f"{suite}.json").write_text("[" + ",\n".join(blocks) + "]\n", encoding="utf-8")


def _to_figure(row: dict[str, Any]) -> Figure:
    values, median = row["values"], statistics.median(row["values"])
    places = _decimal_places(values)
    # A miss must not be rounded onto its target.
    while row["met"] is False and places < 9 and meets(round(median, places), row["target"]):
        places += 1
    figure = Figure(median=f"{median:.{places}f}")
    if len(values) > 1:
        figure["range"] = [f"{end(values):.{places}f}" for end in (min, max)]
    if row["target"]:
        figure["target"], figure["met"] = row["target"], row["met"]
    if row.get("note"):
        figure["note"] = row["note"]
    return figure


def _decimal_places(values: list[float]) -> int:
    """Keep three significant digits, or two below 1. Counts stay whole."""
    size = abs(statistics.median(values))
    if not 0 < size < math.inf or all(float(value).is_integer() for value in values):
        return 0
    return max((2 if size >= 1 else 1) - math.floor(math.log10(size)), 0)


def meets(value: float, target: str) -> bool:
    """Return whether a value meets a target such as ">= 0.9, <= 1.2"."""
    bounds = {sign: float(bound) for sign, bound in map(str.split, target.split(", "))}
    return bool(against_target(value, bounds.get("<="), bounds.get(">="))[1])
