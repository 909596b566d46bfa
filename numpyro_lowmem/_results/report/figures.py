"""The report's pictures, as PNG. No name of the user's is drawn: those stay text in the page."""

import contextlib
import io
import math
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from ..._diagnostics.screening import R_HAT_EDGES, USUAL_R_HAT
from .convergence import SamplerRecord
from .predictive_checks import K_EDGES, ParetoCheck, PredictiveCheck

# Okabe and Ito's colours, which people with any kind of colour blindness can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999999")
_LIMIT = {"color": "#b3261e", "linestyle": "--", "linewidth": 1}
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
    """Draw inside this, so that the user's own settings, such as LaTeX, play no part."""
    with matplotlib.style.context(["default", _STYLE]), np.errstate(all="ignore"):
        yield


def overview(
    r_hat_counts: np.ndarray, ess_counts: np.ndarray, ess_edges: np.ndarray, needed: int
) -> bytes:
    """R-hat and the ESS of all elements. The counts are on a log scale, so that one can be seen."""
    figure, (left, right) = _panels(2, 2.3)
    left.stairs(r_hat_counts, R_HAT_EDGES - 1, fill=True, color=COLOURS[0])
    left.axvline(USUAL_R_HAT - 1, **_LIMIT)
    left.set(xscale="log", xlabel="R-hat", ylabel="elements")
    ticks = {1e-4: "≤ 1.0001", 1e-3: "1.001", 0.01: "1.01", 0.1: "1.1", 1: "2", 10: "≥ 11"}
    left.set_xticks(list(ticks), list(ticks.values()))
    right.stairs(ess_counts, np.maximum(ess_edges, 0.8), fill=True, color=COLOURS[0])
    right.axvline(needed, **_LIMIT)
    right.set(xscale="log", xlabel="effective sample size")
    for axes, counts in ((left, r_hat_counts), (right, ess_counts)):
        axes.set(ylim=(0.6, max(2 * counts.max(), 10)), yscale="log")
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.minorticks_off()
    right.xaxis.set_major_formatter("{x:,.0f}")
    return _png(figure)


def trace_and_ranks(
    draws: np.ndarray, chains: Sequence[int], diverging: np.ndarray | None
) -> bytes:
    """`draws` of one element are shaped (chain, draw), and `chains` are those to show."""
    figure, (left, right) = _panels(2, 1.9, (2.2, 1))
    for chain, colour in zip(chains, COLOURS, strict=False):
        left.plot(*_outline(draws[chain]), color=colour, linewidth=0.6, alpha=0.8)
    if diverging is not None and (at := np.flatnonzero(diverging[list(chains)].any(axis=0))).size:
        at = at[:: at.size // _POINTS + 1]
        along = left.get_xaxis_transform()
        left.plot(at, np.full(at.size, 0.02), "|", color=_LIMIT["color"], transform=along)
    left.set(xlabel="draw", xlim=(0, draws.shape[1] - 1))

    # Ties are broken at random, so that a discrete site that mixes well is flat too.
    shuffled = np.random.default_rng(0).permutation(draws.size)
    bins = min(_RANK_BINS, draws.shape[1] // 2)
    ranks = np.empty(draws.size, np.int8)
    order = shuffled[np.argsort(draws.ravel()[shuffled], kind="stable")]
    ranks[order] = np.arange(draws.size) * bins // draws.size
    shares = [np.bincount(ranks.reshape(draws.shape)[c], minlength=bins) for c in chains]
    top, edges = 1.1 * max(np.max(shares), 2 * draws.shape[1] / bins), np.linspace(0, 1, bins + 1)
    for row, (counts, colour) in enumerate(zip(shares, COLOURS, strict=False)):
        right.stairs(counts / top - row, edges, baseline=-row, fill=True, color=colour)
    flat = draws.shape[1] / bins / top - np.arange(len(chains))
    right.hlines(flat, 0, 1, color="black", linewidth=0.5)
    right.set_yticks(flat, [f"chain {chain}" for chain in chains])
    right.set(xlabel="rank among all draws", xlim=(0, 1), xticks=[])
    return _png(figure)


def sampler(record: SamplerRecord, chains: Sequence[int]) -> bytes | None:
    """Divergences, energy and tree depth, as far as they were kept."""
    kept = {
        _divergences: record.fields.get("diverging"),
        _energy: record.fields.get("energy"),
        _depths: record.depths,
    }
    if not (drawn := [draw for draw, values in kept.items() if values is not None]):
        return None
    figure, panels = _panels(len(drawn), 2.3)
    for draw, axes in zip(drawn, panels, strict=True):
        draw(axes, record, chains)
    return _png(figure)


def predictive(check: PredictiveCheck) -> bytes:
    figure, (axes,) = _panels(1, 2.4)
    inner = check.observed.edges
    edges = np.concatenate([[2 * inner[0] - inner[1]], inner, [2 * inner[-1] - inner[-2]]])
    for number, replicate in enumerate(check.replicates):
        label = None if number else "predicted"
        axes.stairs(replicate.counts, edges, color=COLOURS[4], alpha=0.5, label=label)
    axes.stairs(check.observed.counts, edges, color="black", linewidth=1.2, label="observed")
    for span in (edges[:2], edges[-2:]):
        axes.axvspan(*span, color="#eeeeee", zorder=0)
    axes.set(xlabel="value", ylabel="observations", xlim=edges[[0, -1]])
    axes.legend()
    return _png(figure)


def pareto(check: ParetoCheck) -> bytes:
    figure, (axes,) = _panels(1, 2.1)
    axes.stairs(check.counts, K_EDGES, fill=True, color=COLOURS[0])
    axes.axvline(check.loo.good_k, **_LIMIT)
    axes.set(ylim=(0.6, max(2 * check.counts.max(), 10)), yscale="log")
    axes.set(xlabel="Pareto k", ylabel="observations")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()
    return _png(figure)


def loss(losses: np.ndarray) -> bytes:
    """All the steps, and the second half on a scale of its own."""
    figure, panels = _panels(2, 2.4)
    for axes, start in zip(panels, (0, len(losses) // 2), strict=True):
        steps, values = _outline(losses[start:])
        axes.plot(start + steps, values, color=COLOURS[4], linewidth=0.6)
        length = max((len(losses) - start) // 40, 1)
        whole = losses[start + (len(losses) - start) % length :].reshape(-1, length)
        middles = len(losses) - whole.size + length * np.arange(len(whole)) + (length - 1) / 2
        axes.plot(middles, _drawable(np.median(whole, axis=1)), color=COLOURS[0])
        axes.set(xlabel="step" + ", the second half" * bool(start))
        axes.ticklabel_format(axis="y", useOffset=False)
    panels[0].set(ylabel="loss")
    return _png(figure)


def _divergences(axes: Any, record: SamplerRecord, chains: Sequence[int]) -> None:
    diverging = record.fields["diverging"] != 0
    for chain, colour in zip(chains, COLOURS, strict=False):
        axes.plot(*_outline(diverging[chain].cumsum()), color=colour)
    most = max(diverging.sum(axis=1).max(), 1)
    axes.set(xlabel="draw", ylabel="divergences so far", ylim=(-0.05 * most, 1.05 * most))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def _energy(axes: Any, record: SamplerRecord, chains: Sequence[int]) -> None:
    energy = _drawable(record.fields["energy"])
    both = {"energy": energy - energy.mean(axis=1, keepdims=True), "change": np.diff(energy)}
    both = {name: values[np.isfinite(values)] for name, values in both.items()}
    reach = max((np.quantile(np.abs(x), 0.995) for x in both.values() if x.size), default=0) or 1
    for (name, values), colour in zip(both.items(), COLOURS, strict=False):
        counts, edges = np.histogram(values, 30, (-1.1 * reach, 1.1 * reach))
        axes.stairs(counts, edges, fill=True, alpha=0.55, color=colour, label=name)
    axes.set(xlabel="energy, less its chain's mean", yticks=[])
    axes.legend(loc="upper right", handlelength=1, borderaxespad=0)


def _depths(axes: Any, record: SamplerRecord, chains: Sequence[int]) -> None:
    assert record.depths is not None and record.max_tree_depth is not None
    counts = np.bincount(record.depths.ravel())
    axes.bar(np.arange(len(counts)), counts, color=COLOURS[0])
    axes.axvline(record.max_tree_depth + 0.5, **_LIMIT)
    axes.set(xlabel="tree depth", ylabel="draws")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _outline(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points of a line. A long one keeps the least and the greatest of each stretch."""
    values = _drawable(values)
    if len(values) <= _POINTS:
        return np.arange(len(values)), values
    starts = np.arange(0, len(values), math.ceil(2 * len(values) / _POINTS))
    ends = [extreme.reduceat(values, starts) for extreme in (np.fmin, np.fmax)]
    return np.repeat(starts, 2), np.column_stack(ends).ravel()


def _drawable(values: np.ndarray) -> np.ndarray:
    """In double precision, with a gap for what would overflow an axis."""
    values = values.astype(float)
    return np.where(np.abs(values) < 1e150, values, np.nan)


def _panels(count: int, height: float, widths: Sequence[float] | None = None) -> tuple[Figure, Any]:
    figure = Figure(figsize=(_WIDTH, height), dpi=_DPI)
    margins = {"left": 0.09, "right": 0.975, "bottom": 0.42 / height, "top": 1 - 0.16 / height}
    spacing = {"wspace": 0.07 + 0.07 * count, "width_ratios": widths, **margins}
    return figure, figure.subplots(1, count, squeeze=False, gridspec_kw=spacing)[0]


def _png(figure: Figure) -> bytes:
    """With a palette, a noisy trace takes a third of the room."""
    canvas, file = FigureCanvasAgg(figure), io.BytesIO()
    canvas.draw()
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    image.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(file, "PNG")
    figure.clear()
    return file.getvalue()
