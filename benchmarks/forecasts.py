"""Forecasts against measured peaks and stores. Each is made in a process of its own."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .harness import MiB, Session

# A name, what to build, its size, and its settings.
JOBS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "cohort to disk": ("cohort", 40_000, {"store": True, "num_chains": 4}),
    "cohort in memory": ("cohort", 40_000, {"num_chains": 2, "memory_budget": "2GB"}),
    "cohort, large, in memory": ("cohort", 400_000, {"num_samples": 850, "memory_budget": "8GB"}),
    "cohort, spilled": ("cohort", 100_000, {"num_chains": 2, "memory_budget": "100MB"}),
    "cohort, vectorized": (
        "cohort",
        200_000,
        {"store": True, "num_chains": 4, "chain_method": "vectorized", "num_samples": 50},
    ),
    "cohort, moments and float16": (
        "cohort",
        500_000,
        {
            "num_chains": 2,
            "num_samples": 100,
            "collect_fields": {"z.state": "moments", "z.logits": "float16", "z.a": False},
            "memory_budget": "3GB",
        },
    ),
    "a large step": ("normal", 5_000_000, {"store": True, "num_samples": 10}),
    "a dense mass matrix": ("dense", 4000, {"num_samples": 20, "num_chains": 2}),
    "LowRankNUTS, rank 8": (
        "window",
        500_000,
        {"num_warmup": 30, "num_samples": 20, "num_chains": 2},
    ),
    "LowRankNUTS, small": ("small", 5000, {"num_warmup": 400, "num_chains": 4}),
    "a regression on 1 GB": ("regression", 2_500_000, {"num_samples": 5, "num_warmup": 5}),
    "prediction in memory": ("predict", 500_000, {"num_samples": 1000, "memory_budget": "5GB"}),
    "prediction to disk": ("predict", 5_000_000, {"num_samples": 50, "store": True}),
    "low-rank guide": ("low rank", 1_000_000, {"rank": 64}),
    "low-rank guide, large": ("low rank", 2_000_000, {"rank": 128}),
    "mean-field guide": ("mean field", 10_000_000, {}),
    "crowd, 300,000 rows": ("crowd", 300_000, {"num_samples": 2, "num_warmup": 2}),
    "crowd, 1,000,000 rows": ("crowd", 1_000_000, {"num_samples": 2, "num_warmup": 2}),
    "crowd, a fit": ("crowd fit", 1_000_000, {}),
}
# These are only forecast: each needs 60 GiB or more.
HOPELESS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "a dense mass matrix, large": ("dense", 200_000, {}),
    "a dense guide": ("dense guide", 200_000, {}),
    "crowd in full, as a series": ("series", 20_000_000, {}),
}


def _build(kind: str, size: int, settings: dict[str, Any]) -> tuple[Any, tuple[Any, ...]]:
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import NUTS, Trace_ELBO, autoguide

    from examples import cohort, crowd
    from numpyro_lowmem import AutoLowRank, BatchedPredictive, LowMemMCMC, LowMemSVI, LowRankNUTS

    def normal() -> None:
        numpyro.sample("x", dist.Normal(numpyro.sample("mean", dist.Normal())).expand([size]))

    def regression(x: Any, y: Any) -> None:
        numpyro.sample(
            "y", dist.Normal(x @ numpyro.sample("w", dist.Normal().expand([100]))), obs=y
        )

    def series(x: Any, y: Any) -> None:
        w = numpyro.sample("w", dist.Normal().expand([crowd.FEATURES, crowd.CLASSES]))
        numpyro.sample("y", dist.Categorical(logits=(x @ w).cumsum(0)), obs=y)

    if kind == "predict":
        return BatchedPredictive(normal, **settings), ()
    if kind in ("low rank", "mean field"):
        guide = (AutoLowRank if kind == "low rank" else autoguide.AutoNormal)(normal, **settings)
        return LowMemSVI(normal, guide, numpyro.optim.Adam(0.01), Trace_ELBO()), ()
    if kind == "dense guide":
        guide = autoguide.AutoMultivariateNormal(normal)
        return LowMemSVI(normal, guide, numpyro.optim.Adam(0.01), Trace_ELBO()), ()
    if kind == "crowd fit":
        guide, optimiser = autoguide.AutoNormal(crowd.model), numpyro.optim.Adam(0.01)
        return LowMemSVI(crowd.model, guide, optimiser, Trace_ELBO()), crowd.make_data(size)
    model, data = normal, ()
    if kind in ("cohort", "crowd"):
        workload = cohort if kind == "cohort" else crowd
        model, data = workload.model, workload.make_data(size)
    elif kind == "series":
        model, data = series, crowd.make_data(size)
    elif kind in ("regression", "small"):
        x = np.random.default_rng(0).standard_normal((size, 100), np.float32)
        model, data = regression, (x, x[:, 0].copy())
    kernel = NUTS(model, max_tree_depth=1 if size > 300_000 else 2, dense_mass=kind == "dense")
    if kind == "window":
        kernel = LowRankNUTS(model, rank=8, max_tree_depth=2)
    elif kind == "small":
        kernel = LowRankNUTS(model)
    return LowMemMCMC(kernel, **{"num_warmup": 10, "num_samples": 400, **settings}), data


def job(folder: Path, name: str, shrink: int, forecasts: bool) -> Iterator[Any]:
    import jax

    from numpyro_lowmem import BatchedPredictive, LowMemSVI, options

    kind, size, settings = (JOBS | HOPELESS)[name]
    if settings.get("store"):
        settings = {**settings, "store": folder / "run.zarr"}
    warnings.simplefilter("ignore")
    with options(store_dir=folder):
        driver, data = _build(kind, size // shrink, settings)
    yield
    if forecasts:
        found = driver.forecast(*data)
        parts = ("peak", "held", "step", "compile", "disk")
        yield {part: getattr(found, f"{part}_bytes") / MiB for part in parts} | {"fits": found.fits}
    key = jax.random.key(0)
    if isinstance(driver, BatchedPredictive):
        result = driver(key, *data)
    else:
        result = driver.run(key, *((4,) if isinstance(driver, LowMemSVI) else ()), *data)
    yield {"disk": sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / MiB}
    del result  # only now may a temporary store go


def _jobs_that_fit(session: Session) -> None:
    from numpyro_lowmem._runtime.options import parse_bytes

    peaks, disk_errors, budget_shares = {}, [], []
    for name, (_, _, settings) in JOBS.items():
        contenders = {f"{name}, forecast": {"forecasts": True}, name: {"forecasts": False}}
        shrink = session.size(1, 20)
        told, real = session.measure("forecasts:job", contenders, name=name, shrink=shrink).values()
        session.results.pop(f"forecasts:job {name}, forecast")
        peaks[name], size = told.extra["peak"] / real.net, f"of {real.net / 1024:.2f} GiB"
        session.judge(f"{name}: forecast / net peak", peaks[name], 1.2, 0.9, note=size)
        if real.extra["disk"]:
            disk_errors.append(abs(told.extra["disk"] / real.extra["disk"] - 1))
        if "memory_budget" in settings:
            allowed = parse_bytes(settings["memory_budget"]) / MiB
            budget_shares.append(real.net / (allowed + told.extra["step"] + told.extra["compile"]))
    del peaks["a large step"]  # the docs show it by itself
    what, count = "all but a large step: forecast / net peak", f"over {len(peaks)} jobs"
    session.judge_extremes(what, peaks.values(), at_most=1.2, at_least=0.9, note=count)
    session.judge("worst relative error in the size on disk", max(disk_errors), 0.02)
    session.judge("worst net peak / (budget + step + compilation)", max(budget_shares), 1)


def _jobs_that_cannot_fit(session: Session) -> None:
    contenders, shrink = {name: {"name": name} for name in HOPELESS}, session.size(1, 200)
    results = session.measure("forecasts:job", contenders, shrink=shrink, forecasts=True).values()
    what = "jobs that cannot fit"
    session.judge(f"{what}: said to fit", sum(told.extra["fits"] for told in results), 0)
    peaks, seconds = [told.net for told in results], [told.wall for told in results]
    session.judge_extremes(f"{what}: the forecast's own net peak, MiB", peaks, at_most=300)
    session.judge_extremes(f"{what}: the forecast's own seconds", seconds, at_most=10)


def suite(session: Session) -> None:
    _jobs_that_fit(session)
    _jobs_that_cannot_fit(session)
