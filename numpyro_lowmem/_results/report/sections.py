"""The page's parts in their order, and those that are not about chains."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from ..._runtime.markup import Content, table, tag
from ..._runtime.sizes import format_bytes
from ..._store.disk import DiskTable
from ..standing import counted, held_arrays, number
from . import chain_sections, figures
from .findings import Finding, Report
from .inspection import MOST_CHECKS, Inspection
from .naming import short
from .page import aside, document, picture, wide
from .predictions import ParetoCheck, PredictiveCheck

_LARGEST = 10


def page(run: Inspection, report: Report) -> str:
    parts = (
        *(chain_sections.sites, chain_sections.traces, chain_sections.sampler),
        *(_loss, _predictive_checks, _loo, _sizes, _timing),
    )
    with figures.styled():
        sections = [_verdict(run, report), *(content for part in parts for content in part(run))]
    return document(f"{report.headline}: {run.standing.name or 'a run'}", sections)


def _verdict(run: Inspection, report: Report) -> Content:
    def item(finding: Finding) -> Content:
        title = tag("b", f"{finding.title}.", class_=finding.level)
        remedy = (
            tag("p", tag("i", "What to try:"), f" {finding.remedy}") if finding.remedy else None
        )
        return tag("li", title, f" {finding.text}", remedy)

    is_wary = any(finding.level == "caution" for finding in report.findings)
    outcome = report.settled or report.converged
    tone = {True: "wary" if is_wary else "good", False: "bad", None: "open"}[outcome]
    store, standing = run.standing.name, run.standing.in_words(run.posterior.is_fit)
    return tag(
        "section",
        tag("h1", report.headline),
        aside(tag("code", store) if store else "The run", f": {standing}"),
        tag("ul", *map(item, report.findings)),
        class_=f"verdict {tone}",
    )


def _loss(run: Inspection) -> Iterator[Content]:
    if run.losses is not None and len(run.losses) > 1:
        yield tag("h2", "The loss of the fit")
        caption = "The loss of each step, and its median over each stretch of steps."
        yield picture(figures.loss(run.losses), "The loss by step", caption)


def _predictive_checks(run: Inspection) -> Iterator[Content]:
    checks = list(itertools.islice(run.checks, MOST_CHECKS + 1))
    if checks or run.checks.remarks:
        yield tag("h2", "Predictive checks")
    for check in checks[:MOST_CHECKS]:
        yield from _predictive_check(check)
    if checks[MOST_CHECKS:]:
        yield aside(f"These are the first {MOST_CHECKS}. The store has more.")
    yield from map(aside, run.checks.remarks[:MOST_CHECKS])


def _predictive_check(check: PredictiveCheck) -> Iterator[Content]:
    yield tag("h3", tag("code", short(check.site)), " in ", tag("code", short(check.group)))
    if check.caveat:
        yield tag("p", check.caveat, class_="caution")
    caption = (
        f"The {counted(check.observed.size, 'observation')}, and "
        f"{counted(len(check.replicates), 'prediction')} of them all, taken evenly from the "
        f"{check.stored:,} that are stored. The grey bins hold whatever lies beyond."
    )
    yield picture(figures.predictive(check), "Observed and predicted values", caption)
    predicted = [replicate.statistics() for replicate in check.replicates]
    rows = []
    for name, value in check.observed.statistics().items():
        own = np.array([statistics[name] for statistics in predicted])
        span = f"{number(own.min(), 4)} to {number(own.max(), 4)}"
        rows.append((name, number(value, 4), span, f"{(own > value).sum()} of {len(own)}"))
    yield wide(table(("", "observed", "predicted", "predictions above the observed"), rows))


def _loo(run: Inspection) -> Iterator[Content]:
    if run.paretos:
        yield tag("h2", "Leave-one-out cross-validation")
    for check in run.paretos[:MOST_CHECKS]:
        yield from _pareto(run, check)
    if rest := run.paretos[MOST_CHECKS:]:
        yield aside(f"Not shown: {counted(len(rest), 'site')}.")


def _pareto(run: Inspection, check: ParetoCheck) -> Iterator[Content]:
    loo, shape = check.loo, check.loo.pareto_k.shape[2:]
    yield tag("h3", tag("code", short(loo.site)))
    yield tag(
        "p",
        f"The expected log predictive density is {loo.elpd:,.1f}, with a standard error of "
        f"{number(loo.se)}. The effective number of parameters is {number(loo.p)}.",
    )
    fitted = run.tables.get("draws", run.posterior).draws
    if (now := fitted.count * fitted.table.layout.num_chains) != loo.n_samples:
        text = f"That is from {loo.n_samples:,} draws, and the run has {now:,}. Call loo again."
        yield tag("p", text, class_="caution")
    caption = (
        f"Pareto k is above the dashed line, where LOO is unreliable, for {check.high:,} of "
        f"{counted(math.prod(shape), 'observation')}."
    )
    caption += f" No tail could be fitted for {check.unfitted:,}." * bool(check.unfitted)
    yield picture(figures.pareto(check), "A histogram of Pareto k", caption)
    rows = [
        (tag("code", run.naming.element(loo.site, shape, position)), f"{k:.2f}")
        for k, position in check.worst
    ]
    yield wide(table(("most influential", "Pareto k"), rows))


def _sizes(run: Inspection) -> Iterator[Content]:
    yield tag("h2", "Sizes")
    held = sorted(
        (array for own in run.tables.values() for array in held_arrays(own)),
        key=lambda array: -array.nbytes,
    )
    total = f"The draws take {format_bytes(sum(array.nbytes for array in held))} uncompressed."
    stored = run.posterior.draws.table
    if isinstance(stored, DiskTable) and stored.location.bucket is None:
        total += f" The store has {format_bytes(stored.location.used_bytes())} on disk in all."
    yield tag("p", total)
    rows: list[tuple[Content, ...]] = [
        (
            tag("code", short(x.name)),
            short(x.group),
            str(x.shape),
            x.kept_as,
            format_bytes(x.nbytes),
        )
        for x in held[:_LARGEST]
    ]
    if rest := held[_LARGEST:]:
        rows.append((f"{len(rest):,} more", "", "", "", format_bytes(sum(x.nbytes for x in rest))))
    yield wide(table(("name", "group", "shape of a draw", "kept as", "size"), rows, texts=4))


def _timing(run: Inspection) -> Iterator[Content]:
    yield tag("h2", "Timing")
    if (timing := run.posterior.timing) is None:
        yield aside("There is none. A store gets it when a call that writes to it ends.")
        return
    rows = [(name, f"{seconds:,.2f}", f"{share:.0%}") for name, seconds, share in timing._parts()]
    yield wide(table(("", "seconds", "share"), rows))
    yield aside(
        f"{timing._rates()}. This is the latest call that was not killed, and no earlier one."
    )
