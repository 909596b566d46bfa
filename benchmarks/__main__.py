"""Run benchmarks, print their figures beside the targets, and write JSON and plots."""

import argparse
import importlib
import json
import sys
import tempfile
import time
from pathlib import Path

from .harness import ROOT, Session
from .summing_up import VERDICTS, figures, in_words, machine, measurements

# Each is a function of a `Session`, named as "module:function".
SUITES = {
    "cohort": "sampling:cohort",
    "storing": "sampling:storing",
    "schools": "sampling:schools",
    "growth": "sampling:growth",
    "reuse": "sampling:reuse",
    "cohort-full": "sampling:cohort_full",
    "reference": "reference:suite",
    "precision": "precision:suite",
    "release": "release:workloads",
    "release-low-rank": "release:low_rank",
    "release-nuts": "release:nuts",
    "coins": "prediction:coins",
    "analysis": "prediction:analysis",
    "report": "reports:suite",
    "verdicts": "verdicts:suite",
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
    "restart": "restarts:suite",
    "crowd": "chunks:crowd",
    "crowd-full": "chunks:crowd_full",
    "ledger": "chunks:ledger",
    "chunks-release": "chunks_release:suite",
    "survey": "unedited:survey",
    "pymc-softmax": "unedited:pymc_softmax",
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
    "hopeless": "forecasts:hopeless",
    "workers": "cluster:workers",
    "client": "cluster:client",
    "bucket": "cluster:bucket",
    "checkpoint": "cluster:checkpoint",
    "faults": "faults:suite",
}
# Their figures are counts and errors from fixed seeds, so another pass would give the same.
SEEDED = {"verdicts", "reference", "chunked-reference", "efficiency", "exactness", "convergence"}
SEEDED |= {"precision", "pymc-softmax"}
LONG_MINUTES = 10


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--quick", action="store_true", help="small sizes; targets do not apply")
    parser.add_argument(
        "--repeats",
        type=int,
        help=f"passes of a suite: 3, or 1 if the first takes {LONG_MINUTES} minutes",
    )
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
        sessions = passes(name, settings)
        own, results = figures(sessions), measurements(sessions)
        report = {"quick": settings.quick, "machine": machine(), "rows": own, "results": results}
        (settings.out / f"{name}.json").write_text(json.dumps(report))
        if not settings.no_plots:
            plot(sessions[-1], settings.out / f"{name}.png")
        rows += own

    print(f"\n{machine()}")
    for row in rows:
        verdict = VERDICTS[row["met"]]
        print(f"{row['what']:<80} {in_words(row['values']):<32} {row['target']:<12} {verdict}")
    return int(any(row["met"] is False for row in rows))


def passes(name: str, settings: argparse.Namespace) -> list[Session]:
    """Run a suite from start to end several times, with its contenders in alternating order."""
    module, _, function = SUITES[name].partition(":")
    suite = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    sessions = []
    for number in range(settings.repeats or (1 if settings.quick or name in SEEDED else 3)):
        print(f"{name}, pass {number + 1}", flush=True)
        began = time.monotonic()
        with tempfile.TemporaryDirectory(dir=settings.out.resolve()) as scratch:
            sessions.append(
                Session(settings.quick, Path(scratch), settings.shorten, number % 2 > 0)
            )
            suite(sessions[-1])
        minutes = (time.monotonic() - began) / 60
        print(f"  That took {minutes:.1f} minutes.", flush=True)
        if not (number or settings.repeats) and minutes > LONG_MINUTES:
            break
    return sessions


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
