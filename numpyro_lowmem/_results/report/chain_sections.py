"""The parts of the page that are about chains: the sites, their traces and the sampler."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..._diagnostics.classic import classic_statistics
from ..._diagnostics.health import R_HAT_EDGES, SiteHealth
from ..._diagnostics.ranks import RankStatistics
from ..._diagnostics.tolerance import FEW, USUAL_R_HAT
from ..._runtime.markup import Content, table, tag
from ..standing import counted, number
from . import figures
from .convergence import r_hat_text
from .findings import phrase
from .inspection import MOST_SCALARS, Inspection, Pictured
from .naming import Naming, short
from .page import aside, picture, small_histogram, wide
from .sampler import LEAST_BFMI, SamplerRecord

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
