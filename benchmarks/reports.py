"""The report of a large store, against its summary."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .harness import MiB, Session

BUDGET = 100 * MiB


def read(folder: Path, store: str, task: str, budget: int | None) -> Iterator[Any]:
    """Importing matplotlib counts as the report's own time and memory."""
    from numpyro_lowmem import open_run, summary

    yield
    run = open_run(store, memory_budget=budget)
    if task == "summary":
        summary(run)
    else:
        yield {"mb": run.report(folder / "report.html").path.stat().st_size / 1e6}


def suite(session: Session) -> None:
    store, people = str(session.scratch / "cohort.zarr"), session.size(40_000, 4_000)
    size = {"warmup": session.size(500, 50), "draws": session.size(1000, 200)}
    session.measure("prediction:make_store", {"sampling": size}, store=store, people=people)
    for label, budget in (("a budget of 100 MiB", BUDGET), ("the default budget", None)):
        tasks = {f"{task}, {label}": {"task": task} for task in ("summary", "report")}
        summary, report = session.measure(
            "reports:read", tasks, store=store, budget=budget
        ).values()
        most = None if budget is None else budget / MiB + 150
        session.judge(f"cohort's report, {label}: net peak, MiB", report.net, most)
        session.judge(
            f"cohort's report, {label}: time / summary's", report.wall / summary.wall, 1.5
        )
    session.judge("cohort's report: its size, MB", report.extra["mb"], 5)
