"""Finding a funnel that the chains sample badly, from the draws and the divergences alone.

A funnel's shape is no fault, since a good sampler gives it too. So a scale is examined only if it
mixes badly or divergences gather at one of its ends. Then a few elements of every other latent are
read, to see whether their spread follows it.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from ..._arrays.sources import tile_shape
from ..._diagnostics.screening import SiteDiagnostics, WorstElement
from ..._diagnostics.tiled import Site
from ..._runtime.budget import Budget
from ..status import format_number, shorten
from .convergence import Remedies
from .findings import Finding, Labeller

# A scale mixes badly if it fails a limit, with an ESS below this share of the draws. A run that
# is merely short has a higher one.
_MAX_ESS_SHARE = 0.15
# How seldom chance may gather divergences as closely at one end.
_CHANCE = 0.002

# The draws are sorted by the scale into this many groups, and the outer ones are compared.
_GROUPS, _MIN_GROUP = 5, 30
_MIN_RATIO, _MIN_STEP_RATIO = 2.5, 1.6
# An empty stretch of this share of the scale's range separates modes, and not parts of a funnel.
_MODE_GAP = 0.25

_MAX_SCALES, _MAX_ELEMENTS, _MAX_FINDINGS = 32, 12, 3
_MIN_DRAWS, _MAX_DRAWS = 400, 4000
# Each scale holds a value and an index, and the fit a few copies of the elements.
_BYTES_PER_DRAW = 8 * (2 * _MAX_SCALES + 4 * _MAX_ELEMENTS)

_Elements = tuple[range, ...]
"""A box of a site's elements."""


class _End(NamedTuple):
    """The end of a scale at which divergences gather."""

    is_low: bool
    divergences: int
    """How many are in the outer third of the draws, at that end."""
    total: int


@dataclasses.dataclass(frozen=True)
class _Scale:
    """An element that is sampled badly, and so may be a funnel's scale."""

    site: Site
    element: WorstElement
    mixes_badly: bool
    end: _End | None
    values: np.ndarray
    """Its thinned draws, or their logarithms if they are all positive."""
    groups: list[np.ndarray]
    """Indices into those draws, from the lowest values to the highest."""


class _Funnel(NamedTuple):
    scale: _Scale
    site: Site
    is_slice: bool
    """Whether the scale governs only the elements that line up with it."""
    ratio: float
    """The site's spread at the wide end, over that at the narrow end."""
    is_narrow_when_low: bool

    @property
    def diverges_in_neck(self) -> bool:
        return self.scale.end is not None and self.scale.end.is_low == self.is_narrow_when_low


class FunnelCheck:
    """Names the funnels among a run's latents. It reads nothing for a run without a fault."""

    def __init__(
        self,
        sites: Sequence[SiteDiagnostics],
        latents: Collection[str] | None,
        diverging: np.ndarray | None,
        budget: Budget,
    ) -> None:
        """`diverging` is shaped (chain, draw). If `latents` is `None`, any site may be one."""
        self._sites = [
            diag
            for diag in sites
            if (latents is None or diag.site.name in latents)
            and diag.site.source.dtype.kind not in "biu"
            and diag.varying
        ]
        self._diverging = (
            diverging.astype(bool) if diverging is not None and diverging.any() else None
        )
        self._draws = sites[0].site.chains * sites[0].site.draws
        kept = min(max(budget.scratch // _BYTES_PER_DRAW, _MIN_DRAWS), _MAX_DRAWS)
        self._thinning = math.ceil(self._draws / kept)
        self._read_bytes = budget.scratch // 4

    def findings(self, labeller: Labeller, remedies: Remedies) -> Iterator[Finding]:
        """Yield the steepest funnels. A site is named once, with the scale it follows most."""
        with np.errstate(all="ignore"):
            scales = list(itertools.islice(self._scales(), _MAX_SCALES))
            funnels = [found for diag in self._sites for found in self._funnels(diag.site, scales)]
        steepest: dict[str, _Funnel] = {}
        for funnel in sorted(funnels, key=lambda funnel: -funnel.ratio):
            if funnel.scale.site.name not in steepest:
                steepest.setdefault(funnel.site.name, funnel)
        for funnel in list(steepest.values())[:_MAX_FINDINGS]:
            text, name = self._describe(funnel, labeller), shorten(funnel.site.name)
            yield Finding("fault", "A funnel", text, remedies.for_funnel(name))

    def _scales(self) -> Iterator[_Scale]:
        """Yield the elements that are sampled badly, those of the smallest sites first."""
        for diag in sorted(self._sites, key=lambda diag: diag.site.size):
            site = diag.site
            for element in diag.worst:
                fails = diag.fails and element.badness > 1
                mixes_badly = fails and element.ess < _MAX_ESS_SHARE * self._draws
                if math.isnan(element.ess) or not (mixes_badly or self._diverging is not None):
                    continue
                draws = self._read(site, _one_element(site, element.position), 1)
                draws = draws.reshape(site.chains, site.draws)
                end = None if self._diverging is None else _diverging_end(draws, self._diverging)
                if not (mixes_badly or end):
                    continue
                values = draws[:, :: self._thinning].flatten()
                values = np.log(values) if (values > 0).all() else values
                if groups := _groups(values):
                    yield _Scale(site, element, mixes_badly, end, values, groups)

    def _funnels(self, site: Site, scales: Sequence[_Scale]) -> Iterator[_Funnel]:
        """Yield a funnel for each scale that governs the spread of a site, or of its own slice."""
        by_box: dict[_Elements, list[_Scale]] = {}
        for scale in scales:
            for box in _boxes(site, scale) if scale.site is not site else ():
                by_box.setdefault(box, []).append(scale)
        for box, sharing in by_box.items():
            values = self._read(site, box, self._thinning)
            is_usable = np.isfinite(values).all(axis=0) & (values != values[0]).any(axis=0)
            values = values[:, is_usable]
            is_slice = box != _first_elements(site.event)
            for scale in sharing if values.size else ():
                trend = _spread_trend(scale, values)
                # A positive site that merely grows changes its spread, or else that of its logs.
                if abs(trend) > math.log(_MIN_RATIO) and (values > 0).all():
                    trend = float(np.median([0, trend, _spread_trend(scale, np.log(values))]))
                funnel = _Funnel(scale, site, is_slice, math.exp(abs(trend)), trend > 0)
                if funnel.ratio > _MIN_RATIO and (scale.mixes_badly or funnel.diverges_in_neck):
                    yield funnel

    def _read(self, site: Site, box: _Elements, thinning: int) -> np.ndarray:
        """Read some elements, shaped (draw, element), fetching few of a store's chunks at once."""
        source, width = site.source, math.prod(map(len, box))
        chunk_bytes = math.prod(source.chunks) * source.dtype.itemsize
        length = source.chunks[1] * max(self._read_bytes // (chunk_bytes * width), 1)
        length = math.ceil(length / thinning) * thinning
        elements, parts = [slice(axis.start, axis.stop) for axis in box], []
        for chain, start in itertools.product(range(site.chains), range(0, site.draws, length)):
            draws = slice(start, min(start + length, site.draws), thinning)
            part = source.read((slice(chain, chain + 1), draws, *elements))
            parts.append(part.reshape(-1, width).astype(float))
        return np.concatenate(parts)

    def _describe(self, funnel: _Funnel, labeller: Labeller) -> str:
        scale, signs = funnel.scale, []
        name = labeller.element(scale.site.name, scale.site.event, scale.element.position)
        narrow, wide = ("low", "high") if funnel.is_narrow_when_low else ("high", "low")
        if scale.end and funnel.diverges_in_neck:
            share = f"{scale.end.divergences:,} of the {scale.end.total:,} divergences"
            signs.append(f"has {share} in the {narrow}est third of its draws")
        if scale.mixes_badly:
            ess = format_number(scale.element.ess)
            signs.append(f"mixes slowly, with an ESS of {ess} from {self._draws:,} draws")
        governed = "its part of " * funnel.is_slice + shorten(funnel.site.name)
        return (
            f"{name} governs the spread of {governed}, which is about {funnel.ratio:,.0f} times as "
            f"wide where {name} is {wide} as where it is {narrow}. No one step size suits both "
            f"ends: {name} {', and '.join(signs)}."
        )


def _diverging_end(draws: np.ndarray, diverging: np.ndarray) -> _End | None:
    """Return the end of an element's range at which divergences gather, if there is one."""
    ordered, at = np.sort(draws, axis=None), draws[diverging]
    ranks = (np.searchsorted(ordered, at) + np.searchsorted(ordered, at, "right")) / (
        2 * draws.size
    )
    # A chain that is held in one place diverges again and again, which is one piece of evidence.
    is_first = np.diff(diverging, axis=1, prepend=False)[diverging]
    for is_low, share in ((True, ranks), (False, 1 - ranks)):
        # Fisher's method: if the ranks are uniform, this sum has a gamma distribution.
        chance = scipy.special.gammaincc(is_first.sum(), -np.log(share[is_first]).sum())
        count = int((share < 1 / 3).sum())
        if chance < _CHANCE and 2 * count >= len(at):
            return _End(is_low, count, len(at))
    return None


def _groups(values: np.ndarray) -> list[np.ndarray]:
    """Split the draws of the main mode by value. There is no group if they are too few."""
    # A chain that stands still repeats a draw, and shows no spread in any site.
    moved = np.flatnonzero(np.diff(values, prepend=np.nan) != 0)
    order = moved[np.argsort(values[moved])]
    tail = len(order) // 20
    central = values[order[tail : len(order) - tail]]
    gaps = np.flatnonzero(np.diff(central) > _MODE_GAP * (central[-1] - central[0]))
    order = max(np.split(order, gaps + tail + 1), key=len)
    return np.array_split(order, _GROUPS) if len(order) >= _GROUPS * _MIN_GROUP else []


def _one_element(site: Site, position: int) -> _Elements:
    index = np.unravel_index(position, site.event) if site.event else ()
    return tuple(range(at, at + 1) for at in index)


def _first_elements(shape: tuple[int, ...]) -> _Elements:
    return tuple(range(size) for size in tile_shape(shape, (1,) * len(shape), _MAX_ELEMENTS))


def _boxes(site: Site, scale: _Scale) -> Iterator[_Elements]:
    """Yield a site's first elements, and the first in each slice that lines up with the scale."""
    yield _first_elements(site.event)
    element = zip(_one_element(scale.site, scale.element.position), scale.site.event, strict=True)
    own = [(at, size) for at, size in element if size > 1]
    for start in range(len(site.event)) if own else ():
        stop = start + len(own)
        if list(site.event[start:stop]) == [size for _, size in own]:
            others = _first_elements(site.event[:start] + site.event[stop:])
            yield (*others[:start], *(at for at, _ in own), *others[start:])


def _spread_trend(scale: _Scale, values: np.ndarray) -> float:
    """Return the log of the elements' spread at the scale's high end, over that at its low end.

    It is 0 unless the middle group's spread lies between, and the chains' steps change with it.
    Chains that creep along a ridge cover more of it in some groups by chance, but in equal steps.
    """
    groups = scale.groups[0], scale.groups[_GROUPS // 2], scale.groups[-1]
    low, middle, high = (_log_spreads(scale.values[rows], values[rows]) for rows in groups)
    trend = float(np.median(high - low))
    is_gradual = np.median(middle - low) * np.median(high - middle) > 0
    steps_follow = np.sign(trend) * _step_trend(scale, values) > math.log(_MIN_STEP_RATIO)
    return trend if is_gradual and steps_follow else 0.0


def _step_trend(scale: _Scale, values: np.ndarray) -> float:
    """Return the log of the ratio of the elements' steps, at the scale's high and low ends.

    It is a regression within the chains, since each has a step size and a metric of its own.
    """
    rows = np.concatenate(scale.groups)
    steps = np.median(np.log(np.abs(values[rows] - values[rows - 1])), axis=1)
    rows, steps = rows[np.isfinite(steps)], steps[np.isfinite(steps)]
    chain, level = rows * scale.site.chains // len(values), scale.values[rows]
    level = level - (np.bincount(chain, level) / np.bincount(chain))[chain]
    span = scale.values[scale.groups[-1]].mean() - scale.values[scale.groups[0]].mean()
    return float(span * (level @ steps) / (level @ level))


def _log_spreads(scale: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the log of each element's spread about what the scale and its neighbours predict.

    The neighbours stand for a location that they share, such as a mean, a trend or a walk's level.
    """
    centred = (scale - scale.mean()) / scale.std()
    curve = np.linalg.qr(np.vander(centred, 3))[0]
    values = values - curve @ (curve.T @ values)
    sizes = np.sqrt(np.square(values).mean(axis=0))
    if not (np.isfinite(sizes) & (sizes > 0)).all():
        return np.full(len(sizes), np.nan)
    values /= sizes
    # The ridge keeps it finite for elements that determine each other, as on a simplex.
    precision = np.linalg.inv(values.T @ values / len(values) + 1e-6 * np.eye(len(sizes)))
    return np.log(sizes) - np.log(precision.diagonal()) / 2
