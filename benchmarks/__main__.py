"""Run benchmarks, print their figures beside the targets, and write JSON and plots."""

import argparse
import dataclasses
import importlib
import json
import sys
import tempfile
from pathlib import Path

from .harness import ROOT, Session

# Each is a function of a `Session`, named as "module:function".
SUITES = {
    "cohort": "sampling:cohort",
    "storing": "sampling:storing",
    "schools": "sampling:schools",
    "growth": "sampling:growth",
    "reuse": "sampling:reuse",
    "cohort-full": "sampling:cohort_full",
    "reference": "reference:suite",
    "coins": "prediction:coins",
    "analysis": "prediction:analysis",
    "areas": "areas:suite",
    "budgets": "budgets:suite",
    "pymc": "libraries:suite",
    "factors": "variational:factors",
    "wide": "variational:wide",
    "neutra": "variational:neutra",
    "spectrum": "variational:spectrum",
    "updates": "repeated:updates",
    "leaks": "repeated:leaks",
    "minibatches": "variational:minibatches",
    "convergence": "variational:convergence",
    "spectrum-nuts": "speed:spectrum",
    "fits": "speed:fits",
    "data": "speed:data",
    "scaling": "speed:scaling",
    "crowd": "chunks:crowd",
    "crowd-full": "chunks:crowd_full",
    "ledger": "chunks:ledger",
    "chunked-reference": "reference:chunked_suite",
    "efficiency": "efficiency:suite",
    "exactness": "exactness:suite",
    "answers": "answers:suite",
    "leapfrog": "kernel:leapfrog",
    "correlated": "kernel:correlated",
    "kernel-cohort": "kernel:cohort",
    "kernel-schools": "kernel:schools",
    "kernel-faults": "faults:kernel_suite",
    "forecasts": "forecasts:suite",
    "workers": "cluster:workers",
    "client": "cluster:client",
    "bucket": "cluster:bucket",
    "checkpoint": "cluster:checkpoint",
    "faults": "faults:suite",
    "gpu": "gpu:suite",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--quick", action="store_true", help="small sizes; targets do not apply")
    parser.add_argument("--repeats", type=int, help="runs per timing: 3, or 1 with --quick")
    parser.add_argument(
        "--shorten", type=int, default=1, help="divide the iterations of spectrum-nuts, fits, wide"
    )
    parser.add_argument("--no-plots", action="store_true", help="do without matplotlib")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks" / "results")
    settings = parser.parse_args()
    if unknown := set(settings.suites) - set(SUITES):
        parser.error(f"unknown suites {sorted(unknown)}: choose from {', '.join(SUITES)}")

    settings.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in settings.suites or SUITES:
        print(name, flush=True)
        with tempfile.TemporaryDirectory(dir=settings.out.resolve()) as scratch:
            repeats = settings.repeats or (1 if settings.quick else 3)
            session = Session(settings.quick, repeats, Path(scratch), settings.shorten)
            module, _, function = SUITES[name].partition(":")
            getattr(importlib.import_module(f"benchmarks.{module}"), function)(session)
        results = {key: dataclasses.asdict(result) for key, result in session.results.items()}
        report = {"quick": session.quick, "rows": session.rows, "results": results}
        (settings.out / f"{name}.json").write_text(json.dumps(report))
        if not settings.no_plots:
            plot(session, settings.out / f"{name}.png")
        rows += session.rows

    print()
    for row in rows:
        verdict = {True: "met", False: "MISSED", None: ""}[row["met"]]
        print(f"{row['what']:<80} {row['value']:>10.4g}  {row['target']:<12} {verdict}")
    return int(any(row["met"] is False for row in rows))


def plot(session: Session, path: Path) -> None:
    """Memory over time, for each contender."""
    from matplotlib.figure import Figure

    if session.results:
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for name, result in session.results.items():
            axes.plot(*zip(*result.trace, strict=True), label=name.partition(" ")[2])
        axes.set(xlabel="seconds", ylabel="resident memory, MiB", ylim=(0, None))
        axes.legend(frameon=False)
        figure.savefig(path, dpi=120)


if __name__ == "__main__":
    sys.exit(main())
