"""Write the tables of docs/benchmarks.md from the record of figures.

    python -m benchmarks.tables [RESULTS.json ...]

Any files are those of full-size runs, named for their suites, and are recorded first. In the page,
each table lies between `<!-- table: name -->` and `<!-- end -->`. A row with no figure is left out.
"""

import argparse
import collections
import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path

from . import record
from .harness import ROOT
from .record import Figure, Run

PAGE = ROOT / "docs" / "benchmarks.md"
_BLOCK = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)

Figures = Mapping[tuple[str, str], Figure]
"""Recorded figures, by suite and key."""


@dataclasses.dataclass(frozen=True)
class Ref:
    """A reference to a figure. Of several keys it takes the one whose median `pick` chooses."""

    suite: str
    keys: Mapping[str, str]
    """Each key, and the label that is shown if it is chosen."""
    pick: Callable[..., str] = max
    style: str = "full"
    """The style "full" has the range and the note. "median", "note" and "target" show only that."""
    is_percent: bool = False

    def only(self, style: str) -> "Ref":
        return dataclasses.replace(self, style=style)

    def find_key(self, figures: Figures) -> str | None:
        found = [key for key in self.keys if (self.suite, key) in figures]
        return self.pick(found, key=lambda k: float(figures[self.suite, k]["median"]), default=None)

    def format(self, figures: Figures) -> str:
        key = self.find_key(figures)
        figure = figures[self.suite, key]
        if self.style == "note":
            return figure.get("note", "")
        if self.style == "target":
            bounds = (bound.split() for bound in figure.get("target", "").split(", ") if bound)
            signs = {"<=": "≤", ">=": "≥"}
            return ", ".join(f"{signs[sign]} {self._number(bound[:6])}" for sign, bound in bounds)
        text = self._number(figure["median"])
        text = f"**{text}**" if figure.get("met") is False else text
        if self.style == "median":
            return text
        if "range" in figure:
            text += f" ({'–'.join(map(self._number, figure['range']))})"
        return ", ".join(filter(None, (text, self.keys[key], figure.get("note"))))

    def _number(self, text: str) -> str:
        return f"{Decimal(text).scaleb(2):f}%" if self.is_percent else f"{Decimal(text):,f}"


Cell = str | Ref | tuple[str | Ref, ...]
Row = Sequence[Cell]


def ref(suite: str, key: str, is_percent: bool = False) -> Ref:
    return Ref(suite, {key: ""}, is_percent=is_percent)


def median(suite: str, key: str, is_percent: bool = False) -> Ref:
    return ref(suite, key, is_percent).only("median")


def extremes(suite: str, key: str, is_percent: bool = False, last: str = "median") -> Cell:
    """Refer to the two figures of `Session.judge_extremes`."""
    most = ref(suite, f"{key}, most", is_percent).only(last)
    return median(suite, f"{key}, least", is_percent), " to ", most


def row(suite: str, text: str, figure: str | Cell, is_percent: bool = False) -> Row:
    """Build a row under `MEASURES`, from a key or from a cell whose first figure has the target."""
    cell = ref(suite, figure, is_percent) if isinstance(figure, str) else figure
    return f"`{suite}`", text, cell, _refs(cell)[0].only("target")


def _refs(*cells: Cell) -> list[Ref]:
    return [part for cell in cells for part in _parts(cell) if isinstance(part, Ref)]


def _parts(cell: Cell) -> tuple[str | Ref, ...]:
    return cell if isinstance(cell, tuple) else (cell,)


MEASURES = ("Suite", "Measures", "Figure", "Target")
STOCK = {
    "stock, defaults": "default arguments",
    "stock": "sequential, no bar",
    "stock, vectorized": "vectorized, no bar",
    "stock, on devices": "a device for each chain, no bar",
    "stock, batches to disk": "20 `post_warmup_state` batches saved to disk, no bar",
}
OURS = {
    "memory, threads": "default arguments: in memory, chains in threads",
    "disk, threads": "to a store, chains in threads",
    "memory": "sequential, in memory",
    "disk": "sequential, to a store",
}
_FACTORS = "D = 1,000,000, rank 64"
_QUICKEST_STEP = "the same: CPU time of a step / stock's quickest"


def headline() -> Iterator[Row]:
    def least(suite: str, *keys: str) -> Ref:
        return Ref(suite, dict.fromkeys(keys, ""), pick=min, style="median")

    def quickest(workload: str) -> Ref:
        return least(workload, *(f"{workload}: seconds, {name}" for name in STOCK))

    def pair(suite: str, key: str, ours: str) -> tuple[Ref, Ref]:
        return median(suite, key.format("stock")), median(suite, key.format(ours))

    yield "Job", "Measure", "Stock", "Ours"
    job = "[NUTS](#sampling), 3 GB of draws, ours to a store"
    yield job, "peak, MiB", *pair("cohort", "cohort: peak, MiB, {}", "disk, threads")
    ours = median("cohort", "cohort: seconds, disk, threads")
    yield "The same", "seconds", quickest("cohort"), ours
    ours = median("cohort-full", "cohort at full size, with print_summary: peak, GiB")
    yield "NUTS, 60 GiB of draws, with a summary", "peak, GiB", "does not fit", ours
    ours = median("schools", "schools: seconds, memory, threads")
    yield "NUTS on eight schools, 4 chains", "seconds", quickest("schools"), ours
    for model in ("radon", "diamonds"):
        stock = median("time-to-ess", f"{model}, stock's best, on a device for each chain: seconds")
        job = f"To an ESS of 1,000 on {model}, ours by [`LowRankNUTS`](#lowranknuts)"
        yield job, "seconds", stock, median("time-to-ess", f"{model}, ours: seconds")
    job = "[Predicting](#after-sampling) 8 GB, ours to a store"
    yield job, "peak, MiB", *pair("coins", "coins: peak, MiB, {}", "disk")
    stock = least("coins", "coins: seconds, stock", "coins: seconds, stock, jitted")
    yield "The same", "seconds", stock, median("coins", "coins: seconds, disk")
    job = "A softmax on a million rows, ours [in chunks](#chunks-of-rows)"
    yield job, "net peak, MiB", *pair("crowd", "crowd: net peak, MiB, {}", "ours")
    ours = median("crowd", "crowd: a gradient's wall time a row / stock's in memory")
    yield "A gradient of that model", "relative time", "1", ours
    job = "A [low-rank guide](#variational-inference) over a million latents"
    key = _FACTORS + ", {}: net peak, in factors"
    yield job, "net peak, in factors of 244 MiB", *pair("factors", key, "ours")
    yield "A step of that guide", "relative CPU time", "1", median("factors", _QUICKEST_STEP)


def _side_by_side(names: dict[str, str], columns: dict[str, str], suite: str = "") -> Iterator[Row]:
    """Give each contender's own figures, from `suite` or else from each workload's own suite."""
    workloads = ("cohort", "schools")
    yield "", *(f"*{workload}*, {label}" for workload in workloads for label in columns.values())
    for name, label in names.items():
        keys = ((each, f"{each}: {key}, {name}") for each in workloads for key in columns)
        yield label, *(ref(suite or workload, key) for workload, key in keys)


def sampling() -> Iterator[Row]:
    names = {name: f"Stock, {label}" for name, label in STOCK.items()}
    names |= {name: f"Ours, {label}" for name, label in OURS.items()}
    return _side_by_side(names, {"peak, MiB": "peak MiB", "seconds": "seconds"})


def sampling_ratios() -> Iterator[Row]:
    yield "Ours", "*cohort*", "Target", "*schools*", "Target"
    keys = {
        "Time in memory, over stock's quickest": "time, memory, threads / stock's quickest",
        "Time to a store, over stock's quickest": "time, disk, threads / stock's quickest",
        "Time with default arguments, over stock's": "time with default arguments / stock's",
        "Sequential, in memory: time over stock's without a bar": "time, memory / tuned stock",
        "Sequential, to a store: the same": "time, disk / tuned stock",
        "Share of the time in checkpoints": "share of the time in checkpoints",
    }
    for text, key in keys.items():
        refs = (ref(name, f"{name}: {key}", "share" in key) for name in ("cohort", "schools"))
        yield text, *(cell for each in refs for cell in (each, each.only("target")))
    for text, key in {
        "To a store: time over sequential stock's": "cohort to disk, threads: time / stock",
        "To a store: peak over stock's": "cohort to disk, threads: peak / stock",
        "In memory: net peak over the draws": "cohort: net peak in memory, threads / draws",
        "Sequential, in memory: net peak over the draws": "cohort: net peak in memory / draws",
    }.items():
        yield text, ref("cohort", key), ref("cohort", key).only("target"), "", ""


def peers() -> Iterator[Row]:
    names = {"stock, defaults": "Stock", "memory, threads": "Ours, in memory"}
    names |= {"blackjax": "BlackJAX, in memory", "nutpie": "nutpie, to its Zarr store"}
    columns = {"peak, MiB": "peak MiB", "seconds": "seconds"}
    return _side_by_side(names, columns | {"median effective draws a second": "ESS/s"}, "peers")


def peer_ratios() -> Iterator[Row]:
    yield MEASURES
    for text, key in {
        "*cohort*, NUTS to a store: peak over nutpie's": "cohort to disk, threads: peak / nutpie",
        "The same: time": "cohort to disk, threads: time / nutpie",
        "*cohort*, `LowRankNUTS` to a store: peak over nutpie's": (
            "cohort, LowRankNUTS: peak / nutpie's"
        ),
        "The same: median ESS/s": "cohort, LowRankNUTS: median ESS/s / nutpie's",
        "*schools*, `LowRankNUTS`: time over ours with NUTS": (
            "schools: time of LowRankNUTS / memory, threads"
        ),
        "The same, over BlackJAX's": "schools: time of LowRankNUTS / blackjax",
    }.items():
        yield row("peers", text, key)


def long_runs() -> Iterator[Row]:
    yield MEASURES
    text = "400,000 people, 4 × 2,000 draws, 60 GiB, with `print_summary`: peak, GiB"
    yield row("cohort-full", text, "cohort at full size, with print_summary: peak, GiB")
    text = "*cohort* to a store: peak with ten times the draws, over the peak"
    yield row("scaling", text, "cohort: peak with ten times the draws / peak")
    grown = "200 fits, {}: MiB a fit after the tenth".format
    text = "200 fits of 4 MiB of new data: MiB gained a fit after the tenth, by each chain method"
    yield row("leaks", text, extremes("leaks", grown("MCMC")))
    yield row("leaks", "The same in prediction", grown("prediction"))
    text = "The same in SVI's `run`, `fit` and `update`"
    yield row("leaks", text, extremes("leaks", grown("SVI")))
    for name, text in (("ten batches", "Ten batches to a store"), ("fifty fits", "Fifty fits")):
        key = f"{name}: RSS in the last fifth / the second"
        yield row("leaks", f"{text}: late memory over early", key)
    for name in ("schools", "cohort"):
        text = f"*{name}*: time to resume, with JAX's compilation cache over without"
        yield row("restart", text, f"{name}, resumed: time to a new draw, with the cache / cold")
    text = "NUTS to a store: the worst error of a mean, on three of posteriordb's posteriors"
    key = "three posteriors, from a store: worst mean, in Monte Carlo standard errors"
    yield row("reference", text, key)
    survived = "kills that lost no commit, and were resumed to the same bits"
    text = "`kill -9` of runs, predictions and fits, half on a directory and half on a bucket"
    yield row("faults", text, f"a directory and a bucket: {survived}")
    yield row("faults", "Kills of `LowRankNUTS`, in warmup or sampling", f"LowRankNUTS: {survived}")
    text = "Those that fell while it learned the centring of a hierarchical model"
    yield row("faults", text, "LowRankNUTS: kills while it learned the centring")


def spectrum() -> Iterator[Row]:
    ours = ("Ours, s", "Over stock (≤ 0.7)", "Over no bar (≤ 1.05)")
    yield "The matrix is", "Stock, s", "Stock without a bar, s", *ours
    keys = [f"seconds, {name}" for name in ("stock, defaults", "stock", "ours")]
    keys += ["time / stock", "time / stock without a bar"]
    for how in ("closed over", "passed in"):
        yield how.capitalize(), *(ref("spectrum", f"spectrum, NUTS, {how}: {key}") for key in keys)


def data() -> Iterator[Row]:
    yield "Net peak over the data", "JAX 0.12", "JAX 0.10, Python 3.11"
    key = "a regression on 1 GB, JAX {}, {}: net peak / data".format
    for name, label in {
        "stock": "Stock, closed over",
        "stock, jit_model_args": "Stock, with `jit_model_args`",
        "ours, closed over": "Ours, closed over (≤ 1.3)",
        "ours, passed in": "Ours, passed in (≤ 1.3)",
        "ours, jit_model_args": "Ours, with `jit_model_args` (≤ 1.3)",
    }.items():
        yield label, *(ref("data", key(version, name)) for version in ("0.12", "0.10"))


def scaling() -> Iterator[Row]:
    def seconds(name: str) -> Cell:
        return ", or ", median("scaling", f"ten times the sites: seconds, {name}"), " s"

    yield "Ten times the", "Time (≤ 10)", "Peak"
    for what in ("draws", "elements", "sites"):
        time, peak = (
            ref("scaling", f"ten times the {what}: {cost} / the base's")
            for cost in ("time", "peak")
        )
        yield what.capitalize(), (time, *seconds("ours")) if what == "sites" else time, peak
    time = ref("scaling", "stock, ten times the sites: time / its base's")
    yield "Sites, for stock in memory", (time, *seconds("stock")), ""


def precision() -> Iterator[Row]:
    yield "Model", "Rows", "The run chose", "`LowRankNUTS`", "NUTS"
    problems = [("normal", 10**5), ("normal", 10**6), ("normal", 10**7)]
    problems += [(family, rows) for family in ("logistic", "poisson") for rows in (10**5, 10**6)]
    for family, rows in (*problems, ("counts", 3)):
        key = f"{family}, {rows:,} rows, {{}}: worst mean or deviation, in standard errors"
        ours, nuts = (median("precision", key.format(name)) for name in ("LowRankNUTS", "NUTS"))
        nuts = nuts if rows < 10**7 else "not run"
        yield family.capitalize(), f"{rows:,}", ours.only("note"), ours, nuts


_POSTERIORS = ("eight_schools", "kidiq_interaction", "arK", "radon", "diamonds", "irt")


def release() -> Iterator[Row]:
    yield "Runs", "Time over 0.2.0's (≤ 1.05)", "The worst", "Share of the time in the checks"
    time, share = "time / the release's", "share of the time in noise checks"
    for name in ("schools", "cohort"):
        checks = median("release", f"{name}, NUTS: {share}", is_percent=True)
        yield f"*{name}*", ref("release", f"{name}, NUTS: {time}"), "", checks
    suite = "release-posteriors"
    for kernel in ("LowRankNUTS", "NUTS"):
        each = {f"{name}, {kernel}: {time}": name for name in (*_POSTERIORS, "cohort of 400")}
        yield (
            f"Seven posteriors by `{kernel}`: geometric mean",
            ref(suite, f"efficiency suite, {kernel}: {time}"),
            Ref(suite, each),
            extremes(suite, f"efficiency suite, {kernel}: {share}", is_percent=True),
        )


def efficiency() -> Iterator[Row]:
    samplers = {"stock": "Stock", "stock, 400": "Stock, 400 of warmup"}
    samplers |= {"nutpie, low rank": "nutpie", "blackjax, low rank": "BlackJAX"}
    samplers |= {"ours": "`LowRankNUTS`", "ours, rank 0": "With `rank=0`"}
    rows = [(name, name, "bulk") for name in _POSTERIORS]
    rows += [("*cohort*, 400 people", "cohort", "bulk")]
    rows += [(f"Geometric mean, {kind} ESS", "geometric mean", kind) for kind in ("bulk", "tail")]
    yield "Posterior", *samplers.values()
    for label, model, kind in rows:
        keys = (f"{model}, {name}: least {kind} ESS for 1,000 gradients" for name in samplers)
        yield label, *(ref("efficiency", key) for key in keys)


_HIERARCHICAL = {"schools": "Eight schools", "funnel": "*funnel*", "radon": "radon", "irt": "irt"}
_HIERARCHICAL |= {name: f"*{name}*" for name in ("clinics", "volatility", "horseshoe")}
_RATE = "least bulk ESS for 1,000 gradients"


def hierarchical_peers() -> Iterator[Row]:
    samplers = {"stock": "Stock", "nutpie": "nutpie", "nutpie, low rank": "nutpie, low rank"}
    yield "Centred", *(cell for label in samplers.values() for cell in (label, "Divergences"))
    for model, label in _HIERARCHICAL.items():
        keys = (f"{model}, {name}: {what}" for name in samplers for what in (_RATE, "divergences"))
        yield label, *(ref("hierarchical-peers", key) for key in keys)


def hierarchical() -> Iterator[Row]:
    columns = {
        "divergences in 5,000 draws": "Divergences in 5,000 draws (≤ 1)",
        "worst mean, in deviations": "Worst mean, in deviations (≤ 0.05)",
        "worst mean, in standard errors": "In standard errors (≤ 4)",
    }
    yield "`LowRankNUTS`", "ESS for 1,000 gradients", "Target", *columns.values()
    for model, label in _HIERARCHICAL.items():
        only_centred = model in ("volatility", "horseshoe")
        for spelling in ("centred",) if only_centred else ("centred", "non-centred"):
            keys = (f"{model}, {spelling}: {what}" for what in (_RATE, *columns))
            rate, *others = (ref("hierarchical", key) for key in keys)
            yield f"{label}, {spelling}", rate, rate.only("target"), *others
    ratio = ref("hierarchical", "centred: bulk ESS a gradient / nutpie's best")
    yield "Centred, over nutpie's best: geometric mean", ratio, ratio.only("target"), "", "", ""


def held_out() -> Iterator[Row]:
    models = {
        "correlated": "Correlated effects",
        "hsgp": "An HSGP",
        "crossed": "Crossed effects",
        "autoregression": "An autoregression in `scan`",
    }
    yield "Model", "Learned", "Divergences", "`reparam=False`", "Divergences"
    for model, label in models.items():
        for spelling in ("centred", "non-centred"):
            ways = (f"{model}, {spelling}, {way}" for way in ("learned", "as written"))
            keys = (f"{way}: {what}" for way in ways for what in (_RATE, "divergences"))
            yield f"{label}, {spelling}", *(ref("held-out", key) for key in keys)


def warm_start() -> Iterator[Row]:
    yield "Start", "Over the cold run's", "Figure", "Target"
    warm = ("least bulk ESS a draw", "warmup's gradients")
    for start, label, measures in (
        ("radon, warm", "radon, from a fit of 90% of the rows", warm),
        ("clinics, warm", "*clinics*, from a fit of 90% of the rows", warm),
        (
            "clinics, narrow guide",
            "*clinics*, from a guide that is 100 times too narrow",
            ("gradients an effective draw",),
        ),
        ("diamonds, mode", "diamonds, from the mode", ("warmup's gradients",)),
    ):
        for what in measures:
            yield label, *row("warm-start", what, f"{start}: {what} / the cold run's")[1:]


def time_to_ess() -> Iterator[Row]:
    rivals = {
        "stock's best, on a device for each chain": "Stock's own `MCMC`",
        "stock's best, under LowMemMCMC": "Stock's NUTS under `LowMemMCMC`",
        "nutpie's best": "nutpie",
    }
    header = [cell for label in rivals.values() for cell in (f"{label}, s", "Ours over it")]
    yield "Posterior", "`LowRankNUTS`, s", *header[:4], "Target", header[4], f"{header[5]} (≤ 1)"
    for model in ("diamonds", "radon", "spectrum", "schools"):
        keys = [f"{model}, ours: seconds"]
        for name in rivals:
            keys += [f"{model}, {name}: seconds", f"{model}: time / {name}"]
        refs = [ref("time-to-ess", key) for key in keys]
        label = "Eight schools, centred" if model == "schools" else model
        yield label, *refs[:5], refs[2].only("target"), *refs[5:]


def centred_schools() -> Iterator[Row]:
    yield "Eight schools, centred", "ESS reached", "Target", "Draws a chain", "Divergences"
    for name, label in (("ours", "`LowRankNUTS`"), ("stock's best", "Stock")):
        measures = ("ESS reached", "draws a chain", "divergences")
        ess, *others = (ref("time-to-ess", f"schools, {name}: {what}") for what in measures)
        yield label, ess, ess.only("target"), *others


def kernel() -> Iterator[Row]:
    yield MEASURES
    for text, key in {
        "Bulk ESS a gradient, over stock's": "bulk ESS a gradient: ours / stock",
        "The same on the worst model": "bulk ESS a gradient: ours / stock, worst model",
        "The same with `rank=0`, on all": "bulk ESS a gradient: ours, rank 0 / stock",
        "The worst of 2,746 means and standard deviations, in standard errors": (
            "any model, ours: worst mean or deviation, in standard errors"
        ),
    }.items():
        yield row("efficiency", text, key)
    text = "The worst bias of a mean, a variance or a tail, in standard errors"
    yield row("exactness", text, "worst bias, in standard errors")
    faulty = extremes("exactness", "the same with a planted fault")
    yield row("exactness", "The same with a planted fault", faulty)
    for text, key in {
        "The worst bias in the calibration of a centred model": "worst bias, in standard errors",
        "The same with a planted fault in the Jacobian": "the same with a Jacobian without log b",
    }.items():
        yield row("exactness", text, f"a centred model's calibration: {key}")
    for text, key in {
        "A Gaussian of a million latents: a leapfrog's time over stock's": (
            "a million latents: time of a leapfrog / stock's"
        ),
        "The same: net peak over stock's": "a million latents: net peak / stock's",
        "100,000 latents with five strong correlations, rank 8, to a store: worst R-hat": (
            "five correlations: worst R-hat"
        ),
        "The same: net peak, MiB": "five correlations: net peak, MiB",
        "A second fit of a small regression, with new objects and data: time over the first's": (
            "a second fit: time / the first's"
        ),
        "The same: programs compiled": "a second fit: compilations",
    }.items():
        yield row("kernel", text, key)


def after_sampling() -> Iterator[Row]:
    yield MEASURES
    for text, key in {
        "2,000 predictions, 8 GB, to a store: peak over stock's": "peak to disk / stock",
        "That peak over the peak with 200": "peak / peak with a tenth of the draws",
        "Time to a store, over the quicker of stock and jitted stock": (
            "time to disk / stock's quickest"
        ),
        "Time in memory, over the same": "time in memory / stock's quickest",
        "Time to a store, over stock's": "time to disk / stock",
        "Time in memory, over stock's": "time in memory / stock",
        "Time to a simulated disk of 314 MB/s, over stock's": (
            "time to a simulated disk of 314 MB/s / stock"
        ),
    }.items():
        yield row("coins", text, f"coins: {key}")
    text = "Summary of every site, prediction and LOO from *cohort*'s store: peak, GiB"
    yield row("analysis", text, "cohort: summary, prediction and LOO: peak, GiB")
    for name, text in (("summary", "Summary: NumPyro's"), ("LOO", "LOO: ArviZ's")):
        speedup = ref("analysis", f"cohort: {name}, the peer's time (extrapolated) / ours")
        ours = median("analysis", f"cohort: {name}, our seconds")
        text += " time, extrapolated from a tenth, over ours"
        yield row("analysis", text, (speedup, "; ours ", ours, " s"))
    for text, key in {
        "Its report, under a budget of 100 MiB: net peak with matplotlib's import, MiB": (
            ", a budget of 100 MiB: net peak, MiB"
        ),
        "The report's time over the summary's": ", a budget of 100 MiB: time / summary's",
    }.items():
        yield row("analysis", text, f"cohort's report{key}")
    text = "The report's alarms in 100 sound simulated runs of 100,000 elements, ESS 600"
    yield row("false-alarms", text, "100 sound runs, independent, ESS 600: alarms")
    text = "The same with correlated draws, ESS 530"
    yield row("false-alarms", text, "100 sound runs, correlated, ESS 530: alarms")


def areas() -> Iterator[Row]:
    yield "Step", "3,000 draws, 573 MiB a site", "30,000 draws"
    key = "areas, {} draws, {}: net less compilation / budget".format
    for name, label in {
        "fit": "The fit",
        "np.exp(u).mean(0) with no option": "`np.exp(u).mean(0)`, with no option but the budget",
        "mean_odds_ratio": "The mean of `np.exp(u)`",
        "quantiles_of_odds_ratio": "Its quantiles",
        "interval_of_odds_ratio": "Its HPDI",
        "chance_of_excess": "`(u > 0).mean(0)`",
        "weighted_total": "A weighted total for each draw",
        "new_areas": "Predictions for new areas",
        "predictive_check": "A predictive check from 30 draws",
        "more_chains": "Two more chains, joined",
        "thinned_copy": "A thinned copy",
    }.items():
        yield label, *(ref("areas", key(draws, name)) for draws in (3000, 30_000))


def expressions() -> Iterator[Row]:
    columns = {
        "seconds": "Seconds",
        "time / loading it for NumPy": "Over loading it for NumPy (≤ 1)",
        "time / Dask": "Over Dask on zarr-python (≤ 1)",
    }
    yield "From the store of 3,000 draws", *columns.values()
    for text in ("(u > 0).mean(0)", "np.exp(u).mean(0)", "u @ w"):
        yield f"`{text}`", *(ref("areas", f"{text}: {key}") for key in columns)


def budgets() -> Iterator[Row]:
    from .budgets import CALLS

    yield "Store, of 4 chains", "The worst call (≤ 1.2)"
    key = "{}, {}: net less result and compilation / budget".format
    for shape, label in {
        "tall": "100,000 draws of 200 elements",
        "wide": "10 draws of 2,000,000 elements",
        "many sites": "500 draws of 100 sites of 400 elements",
        "one scalar": "1,000,000 draws of one scalar",
    }.items():
        yield label, Ref("budgets", {key(shape, call): f"`{call}`" for call in CALLS})


def chunks() -> Iterator[Row]:
    gradient = "{}: a gradient's {} time a row / stock's in memory".format
    yield MEASURES
    yield row("crowd", "1,000,000 rows: net peak over stock's", "crowd: net peak / stock's")
    yield row("crowd", "A gradient's CPU time over stock's", gradient("crowd", "cpu"))
    yield row("crowd", "The same in wall time", gradient("crowd", "wall"))
    yield row(
        "crowd",
        "20,000,000 rows, 687 MiB, the plain model: net peak over NUTS, a prediction and the first"
        " tile of `loo`, MiB. The target is the data plus 512",
        "crowd in full, NUTS, a prediction and a tile of loo: net peak, MiB",
    )
    for text, key in {
        "4,000,000 rows in memory: a gradient's CPU time over stock's": gradient("ledger", "cpu"),
        "The same in wall time": gradient("ledger", "wall"),
        "50,000,000 rows, 4.4 GB of memory maps: resident GiB, less the files' pages": (
            "ledger from files: allocated memory, GiB"
        ),
        "That over the same with a tenth of the rows": (
            "ledger from files: that / the same with a tenth of the rows"
        ),
        "Its time a row, from the page cache, over stock's on 4,000,000 rows in memory": (
            gradient("ledger from files", "wall")
        ),
    }.items():
        yield row("ledger", text, key)
    text = "1,000,000 answers of at most 3,200 kinds: a leapfrog's time over stock's gradient's"
    yield row("survey", text, "survey: a leapfrog step's time / that of stock's gradient")
    worst = "worst mean, in Monte Carlo standard errors"
    text = "The worst mean against stock's NUTS on the counts in float64, in standard errors"
    yield row("survey", text, f"survey: {worst}")
    text = "NUTS in chunks of 1,024 rows: the worst mean of diamonds, against posteriordb"
    yield row("reference", text, f"diamonds, chunked: {worst}")
    text = "That of radon, against a long run of stock's"
    yield row("reference", text, f"radon, chunked: {worst}")
    text = "*crowd* in PyMC, 1,000,000 rows: XLA's count of a gradient's temporaries, over stock's"
    yield row("pymc", text, "PyMC's softmax, chunked under our drivers: temporaries / stock's")


def pymc() -> Iterator[Row]:
    ours = ("Peak over stock's (≤ 1)", "Time over stock's (≤ 1.15)")
    yield "Draws", "Stock's peak, MiB", *ours
    for size, label in ((7500, "114 MiB"), (15_000, "229 MiB")):
        for way in ("in memory", "with a store"):
            stock = ref("pymc", f"{size} effects: stock's peak, MiB")
            keys = (f"{size} effects {way}: {cost} / stock's" for cost in ("peak", "time"))
            yield f"{label}, ours {way}", stock, *(ref("pymc", key) for key in keys)


def factors() -> Iterator[Row]:
    yield _FACTORS, "Net peak, in factors", "Target"
    for name, label in {
        "stock's run": "Stock, `run` without a bar",
        "stock": "Stock, a loop over jitted `update`",
        "ours": "Ours, `run` with Adam",
        "factored": "Ours, `run` with `factored_adam`",
    }.items():
        peak = ref("factors", f"{_FACTORS}, {name}: net peak, in factors")
        yield label, peak, peak.only("target")


def variational() -> Iterator[Row]:
    def both(suite: str, key: str, unit: str, stock: str = "stock") -> tuple[str | Ref, ...]:
        theirs, ours = (median(suite, key.format(name)) for name in (stock, "ours"))
        return "; stock ", theirs, f" {unit}, ours ", ours, f" {unit}"

    yield MEASURES
    step = "the same: {} time of a step / {}".format
    for text, key in {
        "A step of that guide: CPU time over stock's quickest": _QUICKEST_STEP,
        "The same in wall time": step("wall", "stock's quickest"),
        "CPU time of a step over that of stock's `run` without a bar": (
            step("CPU", "stock's run without a bar")
        ),
        "CPU time of a step over that of a loop over stock's jitted `update`": (
            step("CPU", "stock jitted")
        ),
    }.items():
        yield row("factors", text, key)
    for model, label in (("a small model", "A small model"), ("wide", "*wide* at rank 30")):
        what = f"{model}: a step of the plain loop"
        speedup = ref("updates", f"{what}, stock's time / ours")
        cell = (speedup, *both("updates", model + ", {}: ms a step", "ms"))
        yield row("updates", f"{label}, a plain loop over `update`: stock's time over ours", cell)
        text = "The same with stock's `update` jitted"
        yield row("updates", text, f"{what}, jitted stock's time / ours")
    ours, stock = (ref("updates", f"wide, {name}: peak, GiB") for name in ("ours", "stock"))
    yield row("updates", "The peak of that loop, GiB", (ours, "; stock ", stock))
    text = "The whole script, 1,000 steps and `quantiles`, which takes 14 minutes: peak, GiB"
    yield row("wide", text, "wide, 1,000 steps and quantiles: peak, GiB")
    text = "NeuTra with NUTS, D = 100,000, rank 16: peak, GiB"
    yield row("wide", text, "NeuTra with NUTS, rank 16: peak, GiB")
    what = "spectrum, 5,000 steps of SVI"
    text = "*spectrum*, 5,000 steps of `run`: time over stock's without a bar"
    yield row("fits", text, f"{what}: time / stock without a bar")
    speedup = ref("fits", f"{what}: stock's time with its bar / ours")
    cell = (speedup, *both("fits", what + ": seconds, {}", "s", stock="stock, defaults"))
    yield row("fits", "Stock's time with its default bar, over ours", cell)
    for steps in ("1,000", "10,000"):
        what = f"coins, {steps} steps of SVI"
        ratio = ref("fits", f"{what}: time / stock without a bar")
        text = f"*coins*, {steps} steps: time over stock's without a bar"
        yield row("fits", text, (ratio, *both("fits", what + ": seconds, {}", "s")))
    text = "A memory map of ten times the budget: growth of allocated memory"
    yield row("minibatches", text, "memory map: allocated memory at its most / in the first tenth")
    text = "The worst error of a mean, in standard deviations"
    yield row("minibatches", text, "memory map: worst mean, in posterior standard deviations")
    text = "The worst error of a standard deviation"
    yield row("minibatches", text, "memory map: worst standard deviation, relative error", True)


def forecasts() -> Iterator[Row]:
    def both_ends(key: str) -> Cell:
        return extremes("forecasts", key, last="full")

    peak, hopeless = "{}: forecast / net peak".format, "jobs that cannot fit: the forecast's own"
    yield MEASURES[1:]
    for text, figure in {
        "Forecast over the measured net peak": both_ends(peak("all but a large step")),
        "The same for NUTS on 5,000,000 latents, to a store": peak("a large step"),
        "The worst error in the size on disk": (
            ref("forecasts", "worst relative error in the size on disk", is_percent=True)
        ),
        "The worst net peak, over the budget plus the forecast's step and compilation": (
            "worst net peak / (budget + step + compilation)"
        ),
        "Forecasting a job that cannot fit: net peak, MiB": both_ends(f"{hopeless} net peak, MiB"),
        "The same: seconds": both_ends(f"{hopeless} seconds"),
    }.items():
        yield row("forecasts", text, figure)[1:]


def clusters() -> Iterator[Row]:
    yield MEASURES
    for text, key in {
        "4 chains of a logistic regression: one single-core Dask worker's time over two workers'": (
            "4 chains: one worker's time / two workers'"
        ),
        "The same without setup and compiling": "4 chains: the same without setup and compiling",
        "*cohort*: the client's peak, MiB": "cohort on Dask: the client's peak, MiB",
        "Its peak with ten times the draws, over that": (
            "cohort on Dask: the client's peak with ten times the draws / peak"
        ),
    }.items():
        yield row("cluster", text, key)
    for text, key in {
        "64 MB blocks of five sites: MiB/s written": "S3 on loopback: write_mib_s",
        "MiB/s read": "S3 on loopback: read_mib_s",
        "Writes a block": "S3 on loopback: writes_per_block",
        "Reads a block": "S3 on loopback: reads_per_block",
        "A checkpoint of running moments that is committed, resumed and read, GiB": (
            "a checkpoint in a bucket that was resumed exactly, GiB"
        ),
    }.items():
        yield row("bucket", text, key)


def build_tables() -> dict[str, list[Row]]:
    """Return the rows of each table, of which the first is its header."""
    builders = (
        *(headline, sampling, sampling_ratios, peers, peer_ratios, long_runs, spectrum, data),
        *(scaling, precision, release, efficiency, time_to_ess, kernel, after_sampling, areas),
        *(hierarchical_peers, hierarchical, held_out, warm_start, centred_schools),
        *(expressions, budgets, chunks, pymc, factors, variational, forecasts, clusters),
    )
    return {table.__name__.replace("_", "-"): list(table()) for table in builders}


def all_refs(tables: Mapping[str, list[Row]]) -> list[Ref]:
    return [each for rows in tables.values() for cells in rows for each in _refs(*cells)]


def _other_misses(tables: Mapping[str, list[Row]], figures: Figures) -> Iterator[Row]:
    """List the missed targets that no table shows, so that the page has every one."""
    shown = {(each.suite, each.find_key(figures)) for each in all_refs(tables)}
    yield "Suite", "Other missed targets", "Figure", "Target"
    for (suite, key), figure in figures.items():
        if figure.get("met") is False and (suite, key) not in shown:
            yield row(suite, key, key)


def _runs(recorded: Mapping[str, list[Run]]) -> Iterator[Row]:
    suites = collections.defaultdict(dict)
    for suite, runs in recorded.items():
        for run in runs:
            suites[run["machine"], run["passes"]][f"`{suite}`"] = None
    yield "Machine", "Passes", "Suites"
    for (machine, passes), names in sorted(suites.items()):
        yield machine, str(passes), ", ".join(names)


def _format_table(rows: list[Row], figures: Figures) -> str:
    def format_cell(cell: Cell) -> str:
        if not all(each.find_key(figures) for each in _refs(cell)):
            return ""
        return "".join(x if isinstance(x, str) else x.format(figures) for x in _parts(cell))

    def has_figure(cells: Row) -> bool:
        return not _refs(*cells) or any(format_cell(cell) for cell in cells if _refs(cell))

    lines, suite = [], None
    for cells in filter(has_figure, rows):
        first, *others = map(format_cell, cells)
        is_repeat, suite = rows[0][0] == "Suite" and first == suite, first
        lines.append(f"| {' | '.join(['' if is_repeat else first, *others])} |\n")
    header, *body = lines
    return "".join([header, "|---" * len(rows[0]) + "|\n", *body]) if body else ""


def render(page: str) -> str:
    """Return the page with each of its tables written afresh from the record."""
    recorded, tables = record.load(), build_tables()
    figures = {
        (suite, key): figure
        for suite, runs in recorded.items()
        for run in runs
        for key, figure in run["figures"].items()
    }
    tables |= {"other-misses": list(_other_misses(tables, figures)), "runs": list(_runs(recorded))}
    if unmatched := set(tables) ^ {match[2] for match in _BLOCK.finditer(page)}:
        raise ValueError(f"The page and benchmarks/tables.py must both have {sorted(unmatched)}.")
    return _BLOCK.sub(lambda m: f"{m[1]}\n{_format_table(tables[m[2]], figures)}\n{m[3]}", page)


def write_page() -> None:
    PAGE.write_text(render(PAGE.read_text(encoding="utf-8")), encoding="utf-8")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.tables",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("results", nargs="*", type=Path, help="such as results/cohort.json")
    try:
        for path in parser.parse_args(arguments).results:
            record.add_run(path.stem, json.loads(path.read_text()))
    except ValueError as error:
        parser.error(str(error))
    write_page()


if __name__ == "__main__":
    main()
