"""Running contenders in fresh processes, and judging their ratios."""

import dataclasses
import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[1]
MiB = 2**20


@dataclasses.dataclass
class Result:
    """Medians over the repeats. Times leave out imports and building the data."""

    peak: float
    """Peak RSS in MiB, of the process and its children."""
    net: float
    """The peak less the RSS after importing and building the data."""
    wall: float
    cpu: float
    extra: dict[str, Any]
    trace: list[tuple[float, float]]
    """RSS in MiB over time, from the last repeat."""


@dataclasses.dataclass
class Session:
    """Collects the measurements and the verdicts of one invocation."""

    quick: bool
    repeats: int
    scratch: Path
    shorten: int = 1
    """Divides the iterations of the longest suites, whose rows then say so."""
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    results: dict[str, Result] = dataclasses.field(default_factory=dict)

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def measure(
        self,
        job: str,
        contenders: dict[str, dict[str, Any]],
        /,
        repeats: int | None = None,
        at_once: int = 1,
        **shared: Any,
    ) -> dict[str, Result]:
        """Run `job`, as "module:function", once per contender and repeat, in alternating order.

        Times mean nothing when several contenders run `at_once`.
        """
        runs: dict[str, list[Result]] = {name: [] for name in contenders}
        for repeat in range(repeats or self.repeats):
            names = list(contenders)[:: -1 if repeat % 2 else 1]
            with ThreadPoolExecutor(at_once) as pool:
                results = pool.map(lambda name: self._run(job, shared | contenders[name]), names)
                for name, result in zip(names, results, strict=True):
                    runs[name].append(result)
        medians = {name: _median(results) for name, results in runs.items()}
        for name, r in medians.items():
            self.results[f"{job} {name}"] = r
            print(
                f"  {name}: peak {r.peak:,.0f} MiB, net {r.net:,.0f} MiB, wall {r.wall:.2f} s",
                [round(run.wall, 1) for run in runs[name]],
                f"CPU {r.cpu:.2f} s",
                r.extra or "",
                flush=True,
            )
        return medians

    def judge(
        self, what: str, value: float, at_most: float | None = None, at_least: float | None = None
    ) -> None:
        """Record a figure, and whether it meets its target if it has one."""
        target, met = "", None
        if at_most is not None and at_least is not None:
            target, met = f"{at_least:g} to {at_most:g}", bool(at_least <= value <= at_most)
        elif at_most is not None:
            target, met = f"<= {at_most:g}", bool(value <= at_most)
        elif at_least is not None:
            target, met = f">= {at_least:g}", bool(value >= at_least)
        met = None if self.quick else met
        self.rows.append({"what": what, "value": value, "target": target, "met": met})

    def _run(self, job: str, settings: dict[str, Any]) -> Result:
        # NumPyro hides its bars under CI, and the bars' cost is part of what is measured.
        environment = {name: value for name, value in os.environ.items() if name != "CI"}
        with (
            tempfile.TemporaryDirectory(dir=self.scratch) as folder,
            tempfile.TemporaryFile() as log,
        ):
            command = [sys.executable, "-m", "benchmarks.child", job, folder, json.dumps(settings)]
            process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
            trace = _watch(process)
            if process.returncode:
                log.seek(0)
                raise RuntimeError(f"{job} {settings} failed:\n{log.read().decode()[-4000:]}")
            report = json.loads((Path(folder) / "result.json").read_text())
        trace = [(when - trace[0][0], rss) for when, rss in trace if when <= report["ended"]]
        peak = max(report["peak"], *(rss for _, rss in trace))
        return Result(
            peak, peak - report["base"], report["wall"], report["cpu"], report["extra"], trace
        )


def _watch(process: psutil.Popen) -> list[tuple[float, float]]:
    trace = []
    while process.poll() is None:
        try:
            family = [process, *process.children(recursive=True)]
            trace.append((time.time(), sum(p.memory_info().rss for p in family) / MiB))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.2)
    return trace


def _median(results: list[Result]) -> Result:
    fields = ("peak", "net", "wall", "cpu")
    numbers = [statistics.median(getattr(r, name) for r in results) for name in fields]
    extra = {
        name: statistics.median(r.extra[name] for r in results) if isinstance(v, float) else v
        for name, v in results[-1].extra.items()
    }
    return Result(*numbers, extra, results[-1].trace)
