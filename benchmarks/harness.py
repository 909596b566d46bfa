"""Running contenders in fresh processes, and recording their ratios."""

import contextlib
import dataclasses
import importlib.util
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[1]
MiB = 2**20


@dataclasses.dataclass
class Result:
    """One run of a contender. Times leave out imports and building the data."""

    peak: float
    """Peak RSS in MiB, of the process and its children."""
    net: float
    """The peak less the RSS after importing and building the data."""
    wall: float
    cpu: float
    extra: dict[str, Any]
    trace: list[tuple[float, float]]
    """RSS in MiB over time."""

    def __str__(self) -> str:
        memory = f"peak {self.peak:,.0f} MiB, net {self.net:,.0f} MiB"
        return f"{memory}, wall {self.wall:.2f} s, CPU {self.cpu:.2f} s {self.extra or ''}".rstrip()


@dataclasses.dataclass
class Session:
    """Collects the measurements and the figures of one pass of a suite."""

    quick: bool
    scratch: Path
    shorten: int = 1
    """Divides the iterations of the longest suites, whose rows then say so."""
    is_reversed: bool = False
    """Whether the contenders run from the last to the first."""
    deadline: float = math.inf
    """When, by `time.monotonic`, a contender that is still running is killed."""
    only: Collection[str] = ()
    """The parts of the suite to run. By default, all."""
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    results: dict[str, Result] = dataclasses.field(default_factory=dict)

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def wants(self, part: str) -> bool:
        """Return whether to run a part. Give a figure of several parts only if all were run."""
        return not self.only or part in self.only

    def has(self, package: str) -> bool:
        """Return whether an optional package is installed, and say so if it is not."""
        is_installed = importlib.util.find_spec(package) is not None
        if not is_installed:
            print(f"  {package} is not installed, so its figures are left out.")
        return is_installed

    def measure(
        self,
        job: str,
        contenders: dict[str, dict[str, Any]],
        /,
        at_once: int = 1,
        **shared: Any,
    ) -> dict[str, Result]:
        """Run `job`, as "module:function", once for each contender.

        Times mean nothing when several contenders run `at_once`.
        """
        names = list(contenders)[:: -1 if self.is_reversed else 1]
        with ThreadPoolExecutor(at_once) as pool:
            runs = pool.map(lambda name: self._run(job, shared | contenders[name]), names)
            found = dict(zip(names, runs, strict=True))
        results = {name: found[name] for name in contenders}
        for name, result in results.items():
            self.results[f"{job} {name}"] = result
            print(f"  {name}: {result}", flush=True)
        return results

    def judge(
        self,
        what: str,
        value: float,
        at_most: float | None = None,
        at_least: float | None = None,
        *,
        note: str = "",
    ) -> None:
        """Add a figure, with its target if it has one.

        `what` is the figure's key in the record, so no measured value may be part of it. Whatever
        varies from run to run goes in `note`.
        """
        self.rows.append(
            {"what": what, "value": value, "at_most": at_most, "at_least": at_least, "note": note}
        )

    def judge_extremes(self, what: str, values: Collection[float], **settings: Any) -> None:
        """Add the least and the most of several like figures, which is all that the docs show."""
        if values:
            self.judge(f"{what}, least", min(values), **settings)
            self.judge(f"{what}, most", max(values), **settings)

    def judge_costs(self, workload: str, results: dict[str, Result]) -> None:
        """Add each contender's own peak and time."""
        for name, result in results.items():
            self.judge(f"{workload}: peak, MiB, {name}", result.peak)
            self.judge(f"{workload}: seconds, {name}", result.wall)

    def _run(self, job: str, settings: dict[str, Any]) -> Result:
        # NumPyro hides its bars under CI, and the bars' cost is part of what is measured.
        environment = {name: value for name, value in os.environ.items() if name != "CI"}
        with (
            tempfile.TemporaryDirectory(dir=self.scratch) as folder,
            tempfile.TemporaryFile() as log,
        ):
            command = [sys.executable, "-m", "benchmarks.child", job, folder, json.dumps(settings)]
            process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
            trace = _watch(process, self.deadline)
            if process.returncode:
                log.seek(0)
                how = "ran out of time" if time.monotonic() > self.deadline else "failed"
                raise RuntimeError(f"{job} {settings} {how}:\n{log.read().decode()[-4000:]}")
            report = json.loads((Path(folder) / "result.json").read_text())
        trace = [(when - trace[0][0], rss) for when, rss in trace if when <= report["ended"]]
        peak = max(report["peak"], *(rss for _, rss in trace))
        return Result(
            peak, peak - report["base"], report["wall"], report["cpu"], report["extra"], trace
        )


def _watch(process: psutil.Popen, deadline: float) -> list[tuple[float, float]]:
    trace = []
    while process.poll() is None:
        try:
            family = [process, *process.children(recursive=True)]
            trace.append((time.time(), sum(p.memory_info().rss for p in family) / MiB))
        except psutil.NoSuchProcess:
            continue
        if time.monotonic() > deadline:
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        time.sleep(0.2)
    return trace
