"""Rendering a report as one HTML page, which fetches nothing and runs no script."""

import base64
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from ..._diagnostics.rhat_ess import RankStatistics, classic_statistics
from ..._diagnostics.screening import R_HAT_EDGES, SMALL_SITE, USUAL_R_HAT, SiteDiagnostics
from ..._runtime.messages import Content, table, tag, to_html
from ..._runtime.options import format_bytes
from ..._store.reader import DiskTable
from ..._version import __version__
from ..status import counted, format_number, shorten, size_table, stored_sizes
from . import figures
from .convergence import MIN_BFMI, SamplerStats, format_r_hat
from .findings import Finding, Labeller, Report, join_words
from .inspection import MAX_CHECKS, MAX_SCALARS, Inspection, PlottedElement
from .predictive_checks import ParetoCheck, PredictiveCheck

OPENING = '<!DOCTYPE html>\n<html lang="en" class="numpyro-lowmem-report">'
"""The first bytes of every report, by which an old one is recognised."""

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

_OPEN_ROWS, _MAX_ROWS = 25, 2000
_MAX_CHAIN_ROWS = 64
_SITE_HEADINGS = (
    *("site", "axes", "elements", "R-hat of each", "worst", "limit", "past it"),
    *("ESS of each", "least", "limit", "past it"),
)

_MAX_SIZE_ROWS = 10


def render_page(run: Inspection, report: Report) -> str:
    """Return the HTML of a report."""
    parts = (
        _sites_section,
        _traces_section,
        _sampler_section,
        _loss_section,
        _predictive_section,
        _loo_section,
        _sizes_section,
        _timing_section,
    )
    with figures.styled():
        sections = [
            _verdict_section(run, report),
            *(content for part in parts for content in part(run)),
        ]
    return _document(f"{report.headline}: {run.status.name or 'a run'}", sections)


def _verdict_section(run: Inspection, report: Report) -> Content:
    def item(finding: Finding) -> Content:
        title = tag("b", f"{finding.title}.", class_=finding.level)
        remedy = (
            tag("p", tag("i", "What to try:"), f" {finding.remedy}") if finding.remedy else None
        )
        return tag("li", title, f" {finding.text}", remedy)

    is_wary = any(finding.level == "caution" for finding in report.findings)
    outcome = report.settled or report.converged
    tone = {True: "wary" if is_wary else "good", False: "bad", None: "open"}[outcome]
    store, status = run.status.name, run.status.describe(run.posterior.is_fit)
    return tag(
        "section",
        tag("h1", report.headline),
        _aside(tag("code", store) if store else "The run", f": {status}"),
        tag("ul", *map(item, report.findings)),
        class_=f"verdict {tone}",
    )


def _sites_section(run: Inspection) -> Iterator[Content]:
    if not (site_diagnostics := run.site_diagnostics):
        return
    yield tag("h2", "R-hat and effective sample size")
    needed = site_diagnostics[0].thresholds.ess
    yield tag(
        "p",
        "R-hat is near 1 where the chains agree. The effective sample size (ESS) is the number of "
        f"independent draws that they are worth. The usual limits are {USUAL_R_HAT} and "
        f"{needed:,}. Among many elements chance takes some past those, so a site of more than "
        f"{SMALL_SITE} has limits that allow for it.",
    )
    r_hat_counts = np.sum([diag.r_hat_counts for diag in site_diagnostics], axis=0)
    ess_counts = np.sum([diag.ess_counts for diag in site_diagnostics], axis=0)
    if r_hat_counts.any():
        png = figures.plot_overview(r_hat_counts, ess_counts, site_diagnostics[0].ess_edges, needed)
        caption = "The elements of all sites. The dashed lines are the usual limits."
        yield _figure(png, "Histograms of R-hat and of the ESS", caption)
    rows = [_site_row(diagnostics, run.labeller) for diagnostics in site_diagnostics[:_MAX_ROWS]]
    yield _scrollable(table(_SITE_HEADINGS, rows[:_OPEN_ROWS], texts=2))
    if rest := rows[_OPEN_ROWS:]:
        label = tag("summary", f"{len(rest):,} more, none of them worse")
        yield tag("details", label, _scrollable(table(_SITE_HEADINGS, rest, texts=2)))
    if unlisted := len(site_diagnostics) - len(rows):
        yield _aside(f"Checked, no worse than these, and not listed: {counted(unlisted, 'site')}.")
    yield _aside(
        "The worst sites come first. Each small histogram has the scale of the large one above, "
        f"and a line at the site's limit. In sites of up to {SMALL_SITE} elements, each figure "
        "is the worse of NumPyro's and the rank-normalised one. In larger sites it is NumPyro's, "
        "but for the R-hat of elements whose chains seem to differ in their spread or tails."
    )


def _site_row(diagnostics: SiteDiagnostics, labeller: Labeller) -> Sequence[Content]:
    site, limits = diagnostics.site, diagnostics.thresholds
    axes = labeller.axes(str(site.name), site.event)
    shape = " × ".join(
        f"{size:,}" + f" {shorten(axis)}" * (not axis.startswith(f"{site.name}_dim_"))
        for axis, size in zip(axes, site.event, strict=True)
    )
    others = {"constant": diagnostics.constant, "not finite": diagnostics.nonfinite}
    size = ", ".join([f"{site.size:,}", *(f"{n:,} {kind}" for kind, n in others.items() if n)])
    cells = _code(site.name), shape, _highlight(size, diagnostics.nonfinite)
    if not diagnostics.varying:
        return (*cells, *["–"] * 8)
    r_hat_at = np.interp(np.log(limits.r_hat - 1), np.log(R_HAT_EDGES - 1), range(len(R_HAT_EDGES)))
    ess_counts, ess_at = _rebin_ess(diagnostics)
    return (
        *cells,
        _sparkline(diagnostics.r_hat_counts, r_hat_at, "The site's R-hat"),
        _highlight(format_r_hat(diagnostics.worst_r_hat), diagnostics.high_r_hat),
        f"{limits.r_hat:g}",
        _highlight(f"{diagnostics.high_r_hat:,}", diagnostics.high_r_hat),
        _sparkline(ess_counts, ess_at, "The site's ESS"),
        _highlight(_format_ess(diagnostics.min_ess, site.chains * site.draws), diagnostics.low_ess),
        f"{diagnostics.ess_limit:,}",
        _highlight(f"{diagnostics.low_ess:,}", diagnostics.low_ess),
    )


def _rebin_ess(diagnostics: SiteDiagnostics) -> tuple[np.ndarray, float]:
    """Rebin the ESS into as many bins as R-hat has, and find where the limit falls among them."""
    logs, bins = np.log(np.maximum(diagnostics.ess_edges, 1)), len(diagnostics.r_hat_counts)
    counts = np.histogram(logs[:-1], bins, (0, logs[-1]), weights=diagnostics.ess_counts)[0]
    return counts, bins * np.log(max(diagnostics.ess_limit, 1)) / logs[-1]


def _traces_section(run: Inspection) -> Iterator[Content]:
    scalars, elements = run.scalars, run.worst_elements
    if not (scalars or elements):
        return
    chains, draws = len(run.status.num_draws), run.posterior.draws.count
    ranks = RankStatistics(chains, draws)
    yield tag("h2", "Traces and ranks")
    yield tag(
        "p",
        "Chains that have mixed overlap in the trace on the left, and have flat ranks on the "
        "right. A red tick under a trace is a divergence.",
    )
    if len(run.shown_chains) < chains:
        shown = join_words(list(map(str, run.shown_chains)), 8)
        yield _aside(f"Of {chains:,} chains, the plots show {shown}, with any that are in trouble.")
    groups = [("The worst elements of larger sites", elements), ("Scalars", scalars[:MAX_SCALARS])]
    if scalars and scalars[0].diagnostics is run.site_diagnostics[0]:  # the worst site comes first
        groups.reverse()
    for heading, chosen in groups:
        if chosen:
            yield tag("h3", heading, style="font-size:1.15rem")
        if chosen and heading == "Scalars" and len(scalars) > len(chosen):
            yield _aside(f"These are the worst {len(chosen)} of {len(scalars):,}.")
        for plotted in chosen:
            yield from _trace_plot(run, plotted, ranks)


def _trace_plot(
    run: Inspection, plotted: PlottedElement, ranks: RankStatistics
) -> Iterator[Content]:
    site, draws = plotted.diagnostics.site, plotted.draws()
    where = site.name, site.event, plotted.element.position
    name, place = run.labeller.element(*where), run.labeller.location(*where)
    yield tag("h3", tag("code", name), tag("span", f" {place}", class_="aside"))
    diverging = run.sampler_stats.fields.get("diverging") if run.sampler_stats else None
    png = figures.plot_trace(draws.astype(float), run.shown_chains, diverging)
    yield _figure(png, f"Trace and ranks of {name}", _trace_caption(draws, ranks))


def _trace_caption(draws: np.ndarray, ranks: RankStatistics) -> str:
    if nonfinite := np.count_nonzero(~np.isfinite(draws)):
        return f"{nonfinite:,} of its draws are not finite."
    columns = classic_statistics(draws[None], 0.9) | ranks(draws[None])
    found = {name: column[0] for name, column in columns.items()}
    mean, lower, upper = (format_number(found[key], 4) for key in ("mean", "lower", "upper"))
    r_hat, r_hat_rank = (format_r_hat(found[key]) for key in ("r_hat", "r_hat_rank"))
    ess, bulk, tail = (_format_ess(found[k], draws.size) for k in ("n_eff", "ess_bulk", "ess_tail"))
    return (
        f"Mean {mean}, standard deviation {format_number(found['std'])}, 90% HPDI {lower} to "
        f"{upper}. R-hat {r_hat}, rank-normalised {r_hat_rank}. ESS {ess}, bulk {bulk}, tail "
        f"{tail}."
    )


def _sampler_section(run: Inspection) -> Iterator[Content]:
    if (sampler_stats := run.sampler_stats) is None or not (
        columns := _sampler_columns(sampler_stats)
    ):
        return
    yield tag("h2", "The sampler")
    if png := figures.plot_sampler(sampler_stats, run.shown_chains):
        caption = "A sound run has no divergences."
        if sampler_stats.bfmi is not None:
            caption += (
                " Its energy changes between draws by about as much as it spreads, which gives an "
                f"E-BFMI above {MIN_BFMI}."
            )
        if sampler_stats.depths is not None:
            caption += " Its trees end before the dashed line, which is the maximum depth."
        yield _figure(png, "Divergences, energy and tree depth", caption)
    rows = [(str(chain), *cells) for chain, cells in enumerate(zip(*columns.values(), strict=True))]
    if len(rows) > _MAX_CHAIN_ROWS:
        yield _aside(f"The table has {len(run.shown_chains)} of {len(rows):,} chains.")
        rows = [rows[chain] for chain in run.shown_chains]
    yield _scrollable(table(("chain", *columns), rows))


def _sampler_columns(sampler_stats: SamplerStats) -> dict[str, list[Content]]:
    columns: dict[str, list[Content]] = {}
    if sampler_stats.divergences is not None:
        columns["divergences"] = [
            _highlight(f"{n:,}", n) for n in sampler_stats.divergences.tolist()
        ]
    if (bfmi := sampler_stats.bfmi) is not None:
        columns["E-BFMI"] = [_highlight(format_number(x, 2), x < MIN_BFMI) for x in bfmi]
    if (full := sampler_stats.full_trees) is not None:
        columns["full trees"] = [f"{share:.1%}" for share in full]
    for name, heading in (
        ("num_steps", "gradients a draw"),
        ("step_size", "step size"),
        ("accept_prob", "acceptance"),
    ):
        if name in sampler_stats.fields:
            columns[heading] = [
                format_number(x) for x in sampler_stats.fields[name].mean(axis=1, dtype=float)
            ]
    return columns


def _loss_section(run: Inspection) -> Iterator[Content]:
    if run.losses is not None and len(run.losses) > 1:
        yield tag("h2", "The loss of the fit")
        caption = "The loss of each step, and its median over each stretch of steps."
        yield _figure(figures.plot_loss(run.losses), "The loss by step", caption)


def _predictive_section(run: Inspection) -> Iterator[Content]:
    checks = list(itertools.islice(run.checks, MAX_CHECKS + 1))
    if checks or run.checks.remarks:
        yield tag("h2", "Predictive checks")
    for check in checks[:MAX_CHECKS]:
        yield from _predictive_check(check)
    if checks[MAX_CHECKS:]:
        yield _aside(f"These are the first {MAX_CHECKS}. The store has more.")
    yield from map(_aside, run.checks.remarks[:MAX_CHECKS])


def _predictive_check(check: PredictiveCheck) -> Iterator[Content]:
    yield tag("h3", _code(check.site), " in ", _code(check.group))
    if check.caveat:
        yield tag("p", check.caveat, class_="caution")
    caption = (
        f"The {counted(check.observed.size, 'observation')}, and "
        f"{counted(len(check.replicates), 'prediction')} of them all, taken evenly from the "
        f"{check.stored:,} that are stored. The grey bins hold whatever lies beyond."
    )
    yield _figure(figures.plot_predictive(check), "Observed and predicted values", caption)
    predicted = [replicate.statistics() for replicate in check.replicates]
    rows = []
    for name, value in check.observed.statistics().items():
        own = np.array([statistics[name] for statistics in predicted])
        span = f"{format_number(own.min(), 4)} to {format_number(own.max(), 4)}"
        rows.append((name, format_number(value, 4), span, f"{(own > value).sum()} of {len(own)}"))
    yield _scrollable(table(("", "observed", "predicted", "predictions above the observed"), rows))


def _loo_section(run: Inspection) -> Iterator[Content]:
    if run.pareto_checks:
        yield tag("h2", "Leave-one-out cross-validation")
    for check in run.pareto_checks[:MAX_CHECKS]:
        yield from _pareto_check(run, check)
    if rest := run.pareto_checks[MAX_CHECKS:]:
        yield _aside(f"Not shown: {counted(len(rest), 'site')}.")


def _pareto_check(run: Inspection, check: ParetoCheck) -> Iterator[Content]:
    loo, shape = check.loo, check.loo.pareto_k.shape[2:]
    yield tag("h3", _code(loo.site))
    yield tag(
        "p",
        f"The expected log predictive density is {loo.elpd:,.1f}, with a standard error of "
        f"{format_number(loo.se)}. The effective number of parameters is {format_number(loo.p)}.",
    )
    fitted = run.tables.get("draws", run.posterior)
    if (now := fitted.draws.count * fitted.num_chains) != loo.n_samples:
        text = f"That is from {loo.n_samples:,} draws, and the run has {now:,}. Call loo again."
        yield tag("p", text, class_="caution")
    caption = (
        f"Pareto k is above the dashed line, where LOO is unreliable, for {check.high:,} of "
        f"{counted(math.prod(shape), 'observation')}."
    )
    caption += f" No tail could be fitted for {check.unfitted:,}." * bool(check.unfitted)
    yield _figure(figures.plot_pareto(check), "A histogram of Pareto k", caption)
    rows = [
        (tag("code", run.labeller.element(loo.site, shape, position)), f"{k:.2f}")
        for k, position in check.worst
    ]
    yield _scrollable(table(("most influential", "Pareto k"), rows))


def _sizes_section(run: Inspection) -> Iterator[Content]:
    yield tag("h2", "Sizes")
    held = sorted(
        (array for own in run.tables.values() for array in stored_sizes(own)),
        key=lambda array: -array.nbytes,
    )
    total = f"The draws take {format_bytes(sum(array.nbytes for array in held))} uncompressed."
    stored = run.posterior.draws.table
    if isinstance(stored, DiskTable) and stored.location.bucket is None:
        total += f" The store has {format_bytes(stored.location.used_bytes())} on disk in all."
    yield tag("p", total)
    yield _scrollable(size_table(held, _MAX_SIZE_ROWS, _code))


def _timing_section(run: Inspection) -> Iterator[Content]:
    yield tag("h2", "Timing")
    if (timing := run.posterior.timing) is None:
        yield _aside("There is none. A store gets it when a call that writes to it ends.")
        return
    rows = [(name, f"{seconds:,.2f}", f"{share:.0%}") for name, seconds, share in timing._parts()]
    yield _scrollable(table(("", "seconds", "share"), rows))
    yield _aside(
        f"{timing._rates()}. This is the latest call that was not killed, and no earlier one."
    )


def _document(title: str, sections: Iterable[Content]) -> str:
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
    footer = _aside(f"Made by numpyro-lowmem {__version__}. Chains and indices count from 0.")
    return (
        f"{OPENING}{to_html(head)}\n{to_html(tag('body', tag('main', *sections, footer)))}</html>\n"
    )


def _figure(png: bytes, description: str, caption: str | None = None) -> Element:
    image = tag("img", alt=description)
    image.set("src", f"data:image/png;base64,{base64.b64encode(png).decode()}")
    return tag("figure", image, caption and tag("figcaption", caption))


def _sparkline(counts: np.ndarray, limit: float, description: str) -> Element:
    """Draw a log-scale histogram for a table's row, with a line `limit` bins from the left."""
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


def _aside(*contents: Content) -> Element:
    return tag("p", *contents, class_="aside")


def _scrollable(table: Element) -> Element:
    """Wrap a table so that it scrolls by itself on a narrow screen."""
    return tag("div", table, class_="wide")


def _format_ess(ess: float, draws: int) -> str:
    """Format an ESS. NumPyro's is unbounded, or negative, for draws better than independent."""
    return f"over {draws:,}" if ess < 0 or ess > 100 * draws else format_number(ess)


def _highlight(text: str, is_bad: object) -> Content:
    return tag("span", text, class_="fault") if is_bad else text


def _code(name: object) -> Element:
    return tag("code", shorten(name))
