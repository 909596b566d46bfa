"""The frame of the page, which fetches nothing and runs no script."""

import base64
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from ..._diagnostics.rhat_ess import RankStatistics, classic_statistics
from ..._diagnostics.screening import FEW, R_HAT_EDGES, USUAL_R_HAT, SiteHealth
from ..._runtime.messages import Content, table, tag, to_html
from ..._runtime.options import format_bytes
from ..._store.reader import DiskTable
from ..._version import __version__
from ..status import counted, held_arrays, number
from . import figures
from .convergence import LEAST_BFMI, SamplerRecord, r_hat_text
from .findings import Finding, Naming, Report, phrase, short
from .inspection import MOST_CHECKS, MOST_SCALARS, Inspection, Pictured
from .predictive_checks import ParetoCheck, PredictiveCheck

OPENING = '<!DOCTYPE html>\n<html lang="en" class="numpyro-lowmem-report">'
"""How every report begins."""

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white; margin: 0 }
main { max-width: 1000px; margin: 0 auto; padding: 1.5rem 1rem 3rem; overflow-wrap: anywhere }
h1 { font-size: 1.8rem; margin: 0 0 .4rem } h2 { margin: 2.2rem 0 .4rem; font-size: 1.3rem }
h3 { margin: 1.3rem 0 0; font-size: 1rem } p { margin: .4rem 0 }
.aside, figcaption { color: #555; font-size: .88rem }
.verdict { border-left: 6px solid #777; background: #f4f4f4; padding: 1rem 1.2rem }
.verdict.good { border-color: #1b7f4b; background: #eef8f1 }
.verdict.wary { border-color: #a86500; background: #fdf6e7 }
.verdict.bad { border-color: #b3261e; background: #fdf0ee }
.verdict ul { margin: 0; padding-left: 1.1rem } .verdict li { margin: .55rem 0 }
.fault { color: #b3261e; font-weight: 700 } .caution { color: #8a5300 }
.wide { overflow-x: auto } table { border-collapse: collapse; margin: .5rem 0; font-size: .88rem }
th, td { padding: .15rem .55rem; border-bottom: 1px solid #e3e3e3; overflow-wrap: normal }
td { font-variant-numeric: tabular-nums } th { vertical-align: bottom }
code { font-size: .95em; unicode-bidi: isolate; overflow-wrap: anywhere; white-space: pre-wrap }
td code { display: inline-block; min-width: 5em; max-width: 22em }
figure { margin: .3rem 0 1rem; break-inside: avoid } img { width: 100%; height: auto }
svg { width: 110px; height: 20px; vertical-align: middle; fill: #0072b2; background: #f6f6f6 }
svg path + path { stroke: #b3261e; stroke-width: 1; vector-effect: non-scaling-stroke }
summary { cursor: pointer; color: #0b57a4 }
"""


def document(title: str, sections: Iterable[Content]) -> str:
    style = tag("style", " ".join(_STYLE.split()))
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", title),
        style,
    )
    footer = aside(f"Made by numpyro-lowmem {__version__}. Chains and indices count from 0.")
    return (
        f"{OPENING}{to_html(head)}\n{to_html(tag('body', tag('main', *sections, footer)))}</html>\n"
    )


def picture(png: bytes, description: str, caption: str | None = None) -> Element:
    image = tag("img", alt=description)
    image.set("src", f"data:image/png;base64,{base64.b64encode(png).decode()}")
    return tag("figure", image, caption and tag("figcaption", caption))


def small_histogram(counts: np.ndarray, limit: float, description: str) -> Element:
    """One that fits a table's row, on a log scale, with a line at `limit` bins from the left."""
    heights = np.ceil(20 * np.log1p(3 * counts) / np.log1p(3 * max(counts.max(), 1)))
    bars = "".join(f"M{at} 20v-{heights[at]:.0f}h1V20" for at in np.flatnonzero(counts))
    return tag(
        "svg",
        tag("path", d=bars),
        tag("path", d=f"M{limit:.1f} 0V20"),
        viewBox=f"0 0 {len(counts)} 20",
        preserveAspectRatio="none",
        role="img",
        aria_label=description,
    )


def aside(*contents: Content) -> Element:
    return tag("p", *contents, class_="aside")


def wide(table: Element) -> Element:
    """A table that scrolls by itself on a narrow screen."""
    return tag("div", table, class_="wide")


_OPEN_ROWS, _MOST_ROWS = 25, 2000
_MOST_CHAIN_ROWS = 64
_SITE_HEADINGS = (
    *("site", "axes", "elements", "R-hat of each", "worst", "limit", "past it"),
    *("ESS of each", "least", "limit", "past it"),
)


def sites(run: Inspection) -> Iterator[Content]:
    if not (healths := run.healths):
        return
    yield tag("h2", "R-hat and effective sample size")
    needed = healths[0].tolerance.ess
    yield tag(
        "p",
        "R-hat is near 1 where the chains agree. The effective sample size (ESS) is the number of "
        f"independent draws that they are worth. The usual limits are {USUAL_R_HAT} and "
        f"{needed:,}. Among many elements chance takes some past those, so a site of more than "
        f"{FEW} has limits that allow for it.",
    )
    r_hat_counts, ess_counts = (
        np.sum([getattr(health, name) for health in healths], axis=0)
        for name in ("r_hat_counts", "ess_counts")
    )
    if r_hat_counts.any():
        png = figures.overview(r_hat_counts, ess_counts, healths[0].ess_edges, needed)
        caption = "The elements of all sites. The dashed lines are the usual limits."
        yield picture(png, "Histograms of R-hat and of the ESS", caption)
    rows = [_site_row(health, run.naming) for health in healths[:_MOST_ROWS]]
    yield wide(table(_SITE_HEADINGS, rows[:_OPEN_ROWS], texts=2))
    if rest := rows[_OPEN_ROWS:]:
        label = tag("summary", f"{len(rest):,} more, none of them worse")
        yield tag("details", label, wide(table(_SITE_HEADINGS, rest, texts=2)))
    if unlisted := len(healths) - len(rows):
        yield aside(f"Checked, no worse than these, and not listed: {counted(unlisted, 'site')}.")
    yield aside(
        "The worst sites come first. Each small histogram has the scale of the large one above, "
        f"and a line at the site's limit. In sites of up to {FEW} elements, each figure is the "
        "worse of NumPyro's and the rank-normalised one. In larger sites it is NumPyro's, but for "
        "the R-hat of elements whose chains seem to differ in their spread or tails."
    )


def traces(run: Inspection) -> Iterator[Content]:
    scalars, elements = run.scalars, run.worst_elements
    if not (scalars or elements):
        return
    chains, draws = len(run.standing.num_draws), run.posterior.draws.count
    ranks = RankStatistics(chains, draws)
    yield tag("h2", "Traces and ranks")
    yield tag(
        "p",
        "Chains that have mixed overlap in the trace on the left, and have flat ranks on the "
        "right. A red tick under a trace is a divergence.",
    )
    if len(run.shown_chains) < chains:
        shown = phrase(list(map(str, run.shown_chains)), 8)
        yield aside(f"Of {chains:,} chains, the plots show {shown}, with any that are in trouble.")
    for heading, chosen in (
        ("The worst elements of larger sites", elements),
        ("Scalars", scalars[:MOST_SCALARS]),
    )[:: -1 if scalars and scalars[0].health is run.healths[0] else 1]:
        if chosen:
            yield tag("h3", heading, style="font-size:1.15rem")
        if chosen and heading == "Scalars" and len(scalars) > len(chosen):
            yield aside(f"These are the worst {len(chosen)} of {len(scalars):,}.")
        for pictured in chosen:
            yield from _element(run, pictured, ranks)


def sampler(run: Inspection) -> Iterator[Content]:
    if (record := run.record) is None or not (columns := _sampler_columns(record)):
        return
    yield tag("h2", "The sampler")
    if png := figures.sampler(record, run.shown_chains):
        caption = "A sound run has no divergences."
        if record.bfmi is not None:
            caption += (
                " Its energy changes between draws by about as much as it spreads, which gives an "
                f"E-BFMI above {LEAST_BFMI}."
            )
        if record.depths is not None:
            caption += " Its trees end before the dashed line, which is the maximum depth."
        yield picture(png, "Divergences, energy and tree depth", caption)
    rows = [(str(chain), *cells) for chain, cells in enumerate(zip(*columns.values(), strict=True))]
    if len(rows) > _MOST_CHAIN_ROWS:
        yield aside(f"The table has {len(run.shown_chains)} of {len(rows):,} chains.")
        rows = [rows[chain] for chain in run.shown_chains]
    yield wide(table(("chain", *columns), rows))


def _site_row(health: SiteHealth, naming: Naming) -> Sequence[Content]:
    site, limits = health.site, health.tolerance
    axes = naming.axes(str(site.name), site.event)
    shape = " × ".join(
        f"{size:,}" + f" {short(axis)}" * (not axis.startswith(f"{site.name}_dim_"))
        for axis, size in zip(axes, site.event, strict=True)
    )
    others = {"constant": health.constant, "not finite": health.broken}
    size = ", ".join([f"{site.size:,}", *(f"{n:,} {kind}" for kind, n in others.items() if n)])
    front = tag("code", short(site.name)), shape, _marked(size, health.broken)
    if not health.varying:
        return (*front, *["–"] * 8)
    r_hat_at = np.interp(np.log(limits.r_hat - 1), np.log(R_HAT_EDGES - 1), range(len(R_HAT_EDGES)))
    ess_counts, ess_at = _on_log_scale(health)
    return (
        *front,
        small_histogram(health.r_hat_counts, r_hat_at, "The site's R-hat"),
        _marked(r_hat_text(health.worst_r_hat), health.high_r_hat),
        f"{limits.r_hat:g}",
        _marked(f"{health.high_r_hat:,}", health.high_r_hat),
        small_histogram(ess_counts, ess_at, "The site's ESS"),
        _marked(_ess_text(health.least_ess, site.chains * site.draws), health.low_ess),
        f"{health.ess_limit:,}",
        _marked(f"{health.low_ess:,}", health.low_ess),
    )


def _on_log_scale(health: SiteHealth) -> tuple[np.ndarray, float]:
    """The ESS in as many bins as R-hat has, and where the limit falls among them."""
    logs, bins = np.log(np.maximum(health.ess_edges, 1)), len(health.r_hat_counts)
    counts = np.histogram(logs[:-1], bins, (0, logs[-1]), weights=health.ess_counts)[0]
    return counts, bins * np.log(max(health.ess_limit, 1)) / logs[-1]


def _element(run: Inspection, pictured: Pictured, ranks: RankStatistics) -> Iterator[Content]:
    site, draws = pictured.health.site, pictured.draws()
    where = site.name, site.event, pictured.element.position
    name, place = run.naming.element(*where), run.naming.place(*where)
    yield tag("h3", tag("code", name), tag("span", f" {place}", class_="aside"))
    found = {
        key: x[0] for key, x in (classic_statistics(draws[None], 0.9) | ranks(draws[None])).items()
    }
    caption = f"{np.count_nonzero(~np.isfinite(draws)):,} of its draws are not finite."
    if np.isfinite(draws).all():
        sizes = (_ess_text(found[key], draws.size) for key in ("n_eff", "ess_bulk", "ess_tail"))
        caption = (
            f"Mean {number(found['mean'], 4)}, standard deviation {number(found['std'])}, 90% "
            f"HPDI {number(found['lower'], 4)} to {number(found['upper'], 4)}. R-hat "
            f"{r_hat_text(found['r_hat'])}, rank-normalised {r_hat_text(found['r_hat_rank'])}. "
            + "ESS {}, bulk {}, tail {}.".format(*sizes)
        )
    diverging = run.record.fields.get("diverging") if run.record else None
    png = figures.trace_and_ranks(draws.astype(float), run.shown_chains, diverging)
    yield picture(png, f"Trace and ranks of {name}", caption)


def _sampler_columns(record: SamplerRecord) -> dict[str, list[Content]]:
    columns: dict[str, list[Content]] = {}
    if record.divergences is not None:
        columns["divergences"] = [_marked(f"{n:,}", n) for n in record.divergences.tolist()]
    if (bfmi := record.bfmi) is not None:
        columns["E-BFMI"] = [_marked(number(x, 2), x < LEAST_BFMI) for x in bfmi]
    if (full := record.full_trees) is not None:
        columns["full trees"] = [f"{share:.1%}" for share in full]
    for name, heading in (
        ("num_steps", "gradients a draw"),
        ("step_size", "step size"),
        ("accept_prob", "acceptance"),
    ):
        if name in record.fields:
            columns[heading] = [number(x) for x in record.fields[name].mean(axis=1, dtype=float)]
    return columns


def _ess_text(ess: float, draws: int) -> str:
    """NumPyro's has no bound, and wraps round, where draws are better than independent."""
    return f"over {draws:,}" if ess < 0 or ess > 100 * draws else number(ess)


def _marked(text: str, is_bad: object) -> Content:
    return tag("span", text, class_="fault") if is_bad else text


_LARGEST = 10


def page(run: Inspection, report: Report) -> str:
    parts = (
        *(sites, traces, sampler),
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
