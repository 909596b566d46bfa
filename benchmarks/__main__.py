"""Run benchmarks, print their figures beside the targets, and write JSON and plots."""

import argparse
import importlib
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from . import record, tables
from .harness import ROOT, Session
from .summing_up import VERDICTS, figures, in_words, machine, measurements

# Each is a function of a `Session`, named as "module:function".
SUITES = {
    "cohort": "sampling:cohort",
    "schools": "sampling:schools",
    "cohort-full": "sampling:cohort_full",
    "peers": "peers:suite",
    "spectrum": "speed:spectrum",
    "data": "speed:data",
    "scaling": "speed:scaling",
    "restart": "speed:restart",
    "leaks": "leaks:suite",
    "faults": "faults:suite",
    "reference": "reference:suite",
    "precision": "precision:suite",
    "release": "release:suite",
    "release-posteriors": "release:posteriors",
    "efficiency": "efficiency:suite",
    "hierarchical-peers": "hierarchical:peers",
    "hierarchical": "hierarchical:suite",
    "held-out": "hierarchical:held_out",
    "warm-start": "warm_start:suite",
    "time-to-ess": "time_to_ess:suite",
    "exactness": "exactness:suite",
    "kernel": "kernel:suite",
    "coins": "prediction:coins",
    "analysis": "analysis:suite",
    "false-alarms": "analysis:false_alarms",
    "areas": "areas:suite",
    "budgets": "budgets:suite",
    "crowd": "chunks:crowd",
    "ledger": "chunks:ledger",
    "survey": "chunks:survey",
    "pymc": "libraries:suite",
    "factors": "variational:factors",
    "updates": "variational:updates",
    "wide": "variational:wide",
    "fits": "variational:fits",
    "minibatches": "variational:minibatches",
    "convergence": "variational:convergence",
    "forecasts": "forecasts:suite",
    "cluster": "cluster:cluster",
    "bucket": "cluster:bucket",
}
# Their figures are counts and errors from fixed seeds, so another pass would give the same.
SEEDED = {"false-alarms", "reference", "efficiency", "exactness", "convergence", "precision"}
SEEDED |= {"hierarchical-peers", "hierarchical", "held-out", "warm-start"}
# What `--only` can choose. A suite asks `Session.wants` about each.
_HIERARCHICAL = ("schools", "funnel", "radon", "irt", "clinics", "volatility", "horseshoe")
PARTS = {
    "faults": ("LowRankNUTS", "drivers"),
    "hierarchical-peers": _HIERARCHICAL,
    "hierarchical": _HIERARCHICAL,
    "held-out": ("correlated", "hsgp", "crossed", "autoregression"),
    "warm-start": ("radon", "clinics", "diamonds"),
    "time-to-ess": ("diamonds", "radon", "schools", "spectrum"),
    "efficiency": ("ours", "peers", "accuracy"),
    "exactness": ("trajectories", "centring"),
    "kernel": ("million", "correlations", "second-fit"),
}
LONG_MINUTES = 10


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--quick", action="store_true", help="small sizes; targets do not apply")
    size.add_argument(
        "--record", action="store_true", help="keep the figures, and rewrite docs/benchmarks.md"
    )
    parser.add_argument(
        "--repeats",
        type=int,
        help=f"passes of a suite: 3, or 1 if the first takes {LONG_MINUTES} minutes",
    )
    parser.add_argument(
        "--shorten", type=int, default=1, help="divide the iterations of spectrum, fits, wide"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=(),
        metavar="PART",
        help="run these parts of one suite, such as some models; docs/benchmarks.md lists them",
    )
    parser.add_argument("--no-plots", action="store_true", help="do without matplotlib")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks" / "results")
    settings = parser.parse_args(arguments)
    if unknown := set(settings.suites) - set(SUITES):
        parser.error(f"unknown suites {sorted(unknown)}: choose from {', '.join(SUITES)}")
    if settings.only:
        if len(settings.suites) != 1:
            parser.error("--only needs one suite, named before it")
        parts = PARTS.get(settings.suites[0], ())
        if unknown := set(settings.only) - set(parts):
            choices = f"choose from {', '.join(parts)}" if parts else "this suite runs only whole"
            parser.error(f"unknown parts {sorted(unknown)}: {choices}")

    settings.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in settings.suites or SUITES:
        sessions = passes(name, settings)
        own, results = figures(sessions), measurements(sessions)
        report = {"quick": settings.quick, "machine": machine(), "rows": own, "results": results}
        (settings.out / f"{name}.json").write_text(json.dumps(report))
        if settings.record:
            record.add_run(name, report)
            tables.write_page()
        if not settings.no_plots:
            plot(sessions[-1], settings.out / f"{name}.png")
        rows += own

    print(f"\n{machine()}")
    for row in rows:
        verdict = VERDICTS[row["met"]]
        print(f"{row['what']:<80} {in_words(row['values']):<32} {row['target']:<12} {verdict}")
    return int(any(row["met"] is False for row in rows))


def load_suite(name: str) -> Callable[[Session], None]:
    module, _, function = SUITES[name].partition(":")
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)


def passes(name: str, settings: argparse.Namespace) -> list[Session]:
    """Run a suite from start to end several times, with its contenders in alternating order."""
    suite, sessions = load_suite(name), []
    for number in range(settings.repeats or (1 if settings.quick or name in SEEDED else 3)):
        print(f"{name}, pass {number + 1}", flush=True)
        began = time.monotonic()
        with tempfile.TemporaryDirectory(dir=settings.out.resolve()) as scratch:
            size = settings.quick, Path(scratch), settings.shorten
            sessions.append(Session(*size, is_reversed=number % 2 > 0, only=settings.only))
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
