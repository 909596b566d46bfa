"""The report's figures, as PNG. None draws a name of the user's: those stay text in the page."""

import contextlib
import io
import math
from collections.abc import Iterator, Sequence

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from ..._diagnostics.screening import R_HAT_EDGES, USUAL_R_HAT
from .convergence import SamplerStats
from .predictive_checks import K_EDGES, ParetoCheck, PredictiveCheck

# Okabe and Ito's colours, which people with any kind of colour blindness can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999999")
_RED = "#b3261e"
_WIDTH, _DPI = 9.0, 120
_POINTS = 1500
_RANK_BINS = 20
_STYLE = {
    "font.size": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "patch.force_edgecolor": False,
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Apply the report's style, so that the user's own settings, such as LaTeX, play no part."""
    with matplotlib.style.context(["default", _STYLE]), np.errstate(all="ignore"):
        yield


def plot_overview(
    r_hat_counts: np.ndarray, ess_counts: np.ndarray, ess_edges: np.ndarray, needed: int
) -> bytes:
    """Plot histograms of all R-hats and ESSs, on a log scale so that one element shows."""
    figure, (left, right) = _new_figure(2, 2.3)
    left.stairs(r_hat_counts, R_HAT_EDGES - 1, fill=True, color=_COLOURS[0])
    _mark_limit(left, USUAL_R_HAT - 1)
    left.set(xscale="log", xlabel="R-hat", ylabel="elements")
    ticks = {1e-4: "≤ 1.0001", 1e-3: "1.001", 0.01: "1.01", 0.1: "1.1", 1: "2", 10: "≥ 11"}
    left.set_xticks(list(ticks), list(ticks.values()))
    right.stairs(ess_counts, np.maximum(ess_edges, 0.8), fill=True, color=_COLOURS[0])
    _mark_limit(right, needed)
    right.set(xscale="log", xlabel="effective sample size")
    for axes, counts in ((left, r_hat_counts), (right, ess_counts)):
        _use_log_counts(axes, counts)
    right.xaxis.set_major_formatter("{x:,.0f}")
    return _to_png(figure)


def plot_trace(draws: np.ndarray, chains: Sequence[int], diverging: np.ndarray | None) -> bytes:
    """Plot the trace and the ranks of some `chains`, from draws shaped (chain, draw)."""
    figure, (left, right) = _new_figure(2, 1.9, (2.2, 1))
    for chain, colour in zip(chains, _COLOURS, strict=False):
        left.plot(*_decimate(draws[chain]), color=colour, linewidth=0.6, alpha=0.8)
    if diverging is not None and (at := np.flatnonzero(diverging[list(chains)].any(axis=0))).size:
        at = at[:: at.size // _POINTS + 1]
        along = left.get_xaxis_transform()
        left.plot(at, np.full(at.size, 0.02), "|", color=_RED, transform=along)
    left.set(xlabel="draw", xlim=(0, draws.shape[1] - 1))

    # Ties are broken at random, so that a discrete site that mixes well is flat too.
    shuffled = np.random.default_rng(0).permutation(draws.size)
    bins = min(_RANK_BINS, draws.shape[1] // 2)
    ranks = np.empty(draws.size, np.int8)
    order = shuffled[np.argsort(draws.ravel()[shuffled], kind="stable")]
    ranks[order] = np.arange(draws.size) * bins // draws.size
    shares = [np.bincount(ranks.reshape(draws.shape)[c], minlength=bins) for c in chains]
    top, edges = 1.1 * max(np.max(shares), 2 * draws.shape[1] / bins), np.linspace(0, 1, bins + 1)
    for row, (counts, colour) in enumerate(zip(shares, _COLOURS, strict=False)):
        right.stairs(counts / top - row, edges, baseline=-row, fill=True, color=colour)
    flat = draws.shape[1] / bins / top - np.arange(len(chains))
    right.hlines(flat, 0, 1, color="black", linewidth=0.5)
    right.set_yticks(flat, [f"chain {chain}" for chain in chains])
    right.set(xlabel="rank among all draws", xlim=(0, 1), xticks=[])
    return _to_png(figure)


def plot_sampler(stats: SamplerStats, chains: Sequence[int]) -> bytes | None:
    """Plot the divergences, energy and tree depth that were kept, or return `None` if none were."""
    kept = {
        _plot_divergences: stats.fields.get("diverging"),
        _plot_energy: stats.fields.get("energy"),
        _plot_depths: stats.depths,
    }
    if not (drawn := [draw for draw, values in kept.items() if values is not None]):
        return None
    figure, panels = _new_figure(len(drawn), 2.3)
    for draw, axes in zip(drawn, panels, strict=True):
        draw(axes, stats, chains)
    return _to_png(figure)


def plot_predictive(check: PredictiveCheck) -> bytes:
    """Plot the histogram of the observations over those of the predictions."""
    figure, (axes,) = _new_figure(1, 2.4)
    inner = check.observed.edges
    edges = np.concatenate([[2 * inner[0] - inner[1]], inner, [2 * inner[-1] - inner[-2]]])
    for number, replicate in enumerate(check.replicates):
        label = None if number else "predicted"
        axes.stairs(replicate.counts, edges, color=_COLOURS[4], alpha=0.5, label=label)
    axes.stairs(check.observed.counts, edges, color="black", linewidth=1.2, label="observed")
    for span in (edges[:2], edges[-2:]):
        axes.axvspan(*span, color="#eeeeee", zorder=0)
    axes.set(xlabel="value", ylabel="observations", xlim=edges[[0, -1]])
    axes.legend()
    return _to_png(figure)


def plot_pareto(check: ParetoCheck) -> bytes:
    """Plot the histogram of Pareto k."""
    figure, (axes,) = _new_figure(1, 2.1)
    axes.stairs(check.counts, K_EDGES, fill=True, color=_COLOURS[0])
    _mark_limit(axes, check.loo.good_k)
    axes.set(xlabel="Pareto k", ylabel="observations")
    _use_log_counts(axes, check.counts)
    return _to_png(figure)


def plot_loss(losses: np.ndarray) -> bytes:
    """Plot the loss over all steps, and over the second half on a scale of its own."""
    figure, panels = _new_figure(2, 2.4)
    for axes, start in zip(panels, (0, len(losses) // 2), strict=True):
        steps, values = _decimate(losses[start:])
        axes.plot(start + steps, values, color=_COLOURS[4], linewidth=0.6)
        length = max((len(losses) - start) // 40, 1)
        whole = losses[start + (len(losses) - start) % length :].reshape(-1, length)
        middles = len(losses) - whole.size + length * np.arange(len(whole)) + (length - 1) / 2
        axes.plot(middles, _to_plottable(np.median(whole, axis=1)), color=_COLOURS[0])
        axes.set(xlabel="step" + ", the second half" * bool(start))
        axes.ticklabel_format(axis="y", useOffset=False)
    panels[0].set(ylabel="loss")
    return _to_png(figure)


def _plot_divergences(axes: Axes, stats: SamplerStats, chains: Sequence[int]) -> None:
    diverging = stats.fields["diverging"] != 0
    for chain, colour in zip(chains, _COLOURS, strict=False):
        axes.plot(*_decimate(diverging[chain].cumsum()), color=colour)
    most = max(diverging.sum(axis=1).max(), 1)
    axes.set(xlabel="draw", ylabel="divergences so far", ylim=(-0.05 * most, 1.05 * most))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def _plot_energy(axes: Axes, stats: SamplerStats, chains: Sequence[int]) -> None:
    energy = _to_plottable(stats.fields["energy"])
    both = {"energy": energy - energy.mean(axis=1, keepdims=True), "change": np.diff(energy)}
    both = {name: values[np.isfinite(values)] for name, values in both.items()}
    reach = max((np.quantile(np.abs(x), 0.995) for x in both.values() if x.size), default=0) or 1
    for (name, values), colour in zip(both.items(), _COLOURS, strict=False):
        counts, edges = np.histogram(values, 30, (-1.1 * reach, 1.1 * reach))
        axes.stairs(counts, edges, fill=True, alpha=0.55, color=colour, label=name)
    axes.set(xlabel="energy, less its chain's mean", yticks=[])
    axes.legend(loc="upper right", handlelength=1, borderaxespad=0)


def _plot_depths(axes: Axes, stats: SamplerStats, chains: Sequence[int]) -> None:
    assert stats.depths is not None and stats.max_tree_depth is not None
    counts = np.bincount(stats.depths.ravel())
    axes.bar(np.arange(len(counts)), counts, color=_COLOURS[0])
    _mark_limit(axes, stats.max_tree_depth + 0.5)
    axes.set(xlabel="tree depth", ylabel="draws")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _mark_limit(axes: Axes, limit: float) -> None:
    axes.axvline(limit, color=_RED, linestyle="--", linewidth=1)


def _use_log_counts(axes: Axes, counts: np.ndarray) -> None:
    axes.set(ylim=(0.6, max(2 * counts.max(), 10)), yscale="log")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()


def _decimate(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the points of a line. A long one keeps only the extremes of each window."""
    values = _to_plottable(values)
    if len(values) <= _POINTS:
        return np.arange(len(values)), values
    starts = np.arange(0, len(values), math.ceil(2 * len(values) / _POINTS))
    ends = [extreme.reduceat(values, starts) for extreme in (np.fmin, np.fmax)]
    return np.repeat(starts, 2), np.column_stack(ends).ravel()


def _to_plottable(values: np.ndarray) -> np.ndarray:
    """Convert to double precision, with a gap for values that would overflow an axis."""
    values = values.astype(float)
    return np.where(np.abs(values) < 1e150, values, np.nan)


def _new_figure(
    count: int, height: float, widths: Sequence[float] | None = None
) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(_WIDTH, height), dpi=_DPI)
    margins = {"left": 0.09, "right": 0.975, "bottom": 0.42 / height, "top": 1 - 0.16 / height}
    spacing = {"wspace": 0.07 + 0.07 * count, "width_ratios": widths, **margins}
    return figure, list(figure.subplots(1, count, squeeze=False, gridspec_kw=spacing)[0])


def _to_png(figure: Figure) -> bytes:
    """Render with a palette, in which a noisy trace takes a third of the room."""
    canvas, file = FigureCanvasAgg(figure), io.BytesIO()
    canvas.draw()
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    image.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(file, "PNG")
    figure.clear()
    return file.getvalue()
