"""The median and the range of each figure, over the passes of a suite."""

import importlib.metadata
import os
import platform
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .harness import Session

VERDICTS = {True: "met", False: "MISSED", None: ""}


def figures(sessions: Sequence[Session]) -> list[dict[str, Any]]:
    """Join the passes' figures. Each is judged by its median over the passes."""
    rows = []
    for same in zip(*(session.rows for session in sessions), strict=True):
        values = [float(r["value"]) for r in same]
        value = statistics.median(values)
        target, met = against_target(value, same[0]["at_most"], same[0]["at_least"])
        rows.append(
            {
                "what": same[0]["what"],
                "value": value,
                "values": values,
                "target": target,
                "note": same[values.index(statistics.median_low(values))]["note"],
                "met": None if sessions[0].quick else met,
            }
        )
    return rows


def against_target(
    value: float, most: float | None, least: float | None
) -> tuple[str, bool | None]:
    """Return the target in words, and whether the value meets it, if there is one."""
    bounds = [f"{sign} {x:g}" for sign, x in ((">=", least), ("<=", most)) if x is not None]
    met = (most is None or value <= most) and (least is None or value >= least)
    return ", ".join(bounds), bool(met) if bounds else None


def measurements(sessions: Sequence[Session]) -> dict[str, dict[str, list[Any]]]:
    """Return each contender's measurements, as lists over the passes."""
    found: dict[str, dict[str, list[Any]]] = {}
    for session in sessions:
        for name, result in session.results.items():
            for field, value in vars(result).items():
                found.setdefault(name, {}).setdefault(field, []).append(value)
    return found


def in_words(values: Sequence[float]) -> str:
    spread = f"{min(values):.4g} to {max(values):.4g}" if len(values) > 1 else "once"
    return f"{statistics.median(values):.4g} ({spread})"


def machine() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("numpyro", "jax"))
    processor = f"{os.cpu_count()} cores of {named[1] if named else platform.machine()}"
    return ", ".join([processor, f"Python {platform.python_version()}", *versions])
