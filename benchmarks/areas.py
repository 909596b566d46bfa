"""Each step of an analysis within its budget, and lazy arithmetic against NumPy and Dask."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from .child import peak_rss
from .harness import MiB, Result, Session

BUDGET_MIB = 100e6 / MiB
_CHECKED_AREAS = 200
PLAIN_MEAN = "np.exp(u).mean(0) with no option"
_STEPS_THAT_COMPILE = ("new_areas", "predictive_check", "more_chains")
EXPRESSIONS = {
    "(u > 0).mean(0)": lambda u, w: (u > 0).mean(0),
    "np.exp(u).mean(0)": lambda u, w: np.exp(u).mean(0),
    "u @ w": lambda u, w: u @ w,
}


def step(folder: Path, name: str, store: str, areas: int, draws: int) -> Iterator[Any]:
    from examples import areas as workload
    from numpyro_lowmem import open_run, options

    data = workload.make_data(areas)
    yield
    if name == PLAIN_MEAN:
        # A script as it is written for stock. The run is told its budget, and nothing else.
        run = open_run(store, memory_budget=workload.BUDGET)
        found = np.asarray(np.exp(run.get_samples()["u"]).mean(0))
    else:
        with options(memory_budget=workload.BUDGET):
            if name == "fit":
                workload.fit(data, Path(store), draws)
                return
            found = getattr(workload, name)(run := open_run(store), data, folder)
    peak, began = peak_rss(), time.perf_counter()
    error = float(np.max(_errors(name, found, run, data, folder)))
    yield {"error": error, "peak_until_then": peak, "untimed_s": time.perf_counter() - began}


def _errors(name: str, found: np.ndarray, run: Any, data: Any, folder: Path) -> np.ndarray:
    """Against NumPy and stock NumPyro on the first areas or draws, over the size of the values."""
    import jax
    from numpyro.diagnostics import hpdi
    from numpyro.infer import Predictive

    from examples.areas import model
    from numpyro_lowmem import open_run

    sites, first = run.get_samples(True), slice(_CHECKED_AREAS)
    u = np.asarray(sites["u"][:, :, first])
    if name == "weighted_total":
        found = found[first][: run.total_draws]
        expected = np.asarray(sites["u"][0, first]) @ (data.population / data.population.sum())
    elif name == "predictive_check":
        rows = np.linspace(0, run.total_draws - 1, 15, dtype=int)
        few = {n: np.concatenate(np.asarray(x[:, rows])) for n, x in sites.items()}
        expected = Predictive(model, few)(jax.random.key(2), *data[:2])["cases"].sum(1)
    elif name == "new_areas":
        # A value's random numbers depend on its place alone, so the first areas' are the same.
        shared = {n: np.concatenate(np.asarray(sites[n])) for n in ("level", "slopes", "spread")}
        new = -data.covariates[first], data.population[first]
        found, expected = found[first], Predictive(model, shared)(jax.random.key(1), *new)["cases"]
        expected = np.asarray(expected).mean(0)
    else:
        if name == "more_chains":
            u = np.concatenate(
                [u, open_run(folder / "more.zarr").get_samples(True)["u"][..., first]]
            )
        u, found = np.concatenate(u[:, ::10] if name == "thinned_copy" else u), found[..., first]
        expected = {
            **dict.fromkeys(("mean_odds_ratio", PLAIN_MEAN), np.exp(u).mean(0, np.float64)),
            "quantiles_of_odds_ratio": np.quantile(np.exp(u), [0.05, 0.5, 0.95], axis=0),
            "interval_of_odds_ratio": hpdi(np.exp(u), 0.9),
        }.get(name, (u > 0).mean(0))
    return np.abs(found - expected) / np.abs(expected).max()


def expression(folder: Path, who: str, text: str, store: str) -> Iterator[Any]:
    from numpyro_lowmem import open_run

    run = open_run(store, memory_budget="100MB")
    u = run.get_samples(lazy=who != "ours")["u"]
    stored, weights = u.nbytes, np.linspace(0, 1, u.shape[1], dtype="f4")
    if who == "Dask":
        import dask.array

        u = dask.array.from_zarr(f"{store}/posterior/u", chunks="auto")
    read = psutil.Process().io_counters().read_chars
    yield
    if who == "Dask":
        u = dask.array.concatenate(list(u))
    np.asarray(EXPRESSIONS[text](u.to_numpy() if who == "NumPy" else u, weights))
    yield {"read": (psutil.Process().io_counters().read_chars - read) / stored}


def suite(session: Session) -> None:
    from examples.areas import STEPS

    areas, draws = session.size(50_000, 2000), session.size(3000, 200)
    steps = (PLAIN_MEAN, *(step.__name__ for step in STEPS))

    def analysis(count: int, steps: tuple[str, ...]) -> dict[str, Result]:
        store, found = str(session.scratch / f"{count}.zarr"), {}
        # The fit comes first even in a pass whose contenders run in reverse.
        for names in (("fit",), steps):
            named = {f"{name}, {count} draws": {"name": name} for name in names}
            found |= session.measure("areas:step", named, store=store, areas=areas, draws=count)
        if count == draws:
            _expressions(session, store)
        shutil.rmtree(store)
        return dict(zip(("fit", *steps), found.values(), strict=True))

    # With so few draws, a step takes little but what loading libraries and compiling take.
    # But the site is then a JAX array, whose operators compile where a large site's do not.
    least = analysis(4, (PLAIN_MEAN, *_STEPS_THAT_COMPILE))
    for count in (draws, 10 * draws):
        for name, result in analysis(count, steps).items():
            share = (result.net - least.get(name, least[PLAIN_MEAN]).net) / BUDGET_MIB
            session.judge(f"areas, {count} draws, {name}: net less compilation / budget", share, 1)
            if "error" in result.extra:
                session.judge(f"areas, {count} draws, {name}: error", result.extra["error"], 1e-5)


def _expressions(session: Session, store: str) -> None:
    peers = {"NumPy": "loading it for NumPy"} | ({"Dask": "Dask"} if session.has("dask") else {})
    for text in EXPRESSIONS:
        contenders = {f"{text}, {who}": {"who": who} for who in ("ours", *peers)}
        results = session.measure("areas:expression", contenders, text=text, store=store)
        ours, *others = results.values()
        session.judge(f"{text}: seconds", ours.wall)
        session.judge(f"{text}: bytes read / stored", ours.extra["read"], 1.02)
        for peer, result in zip(peers.values(), others, strict=True):
            session.judge(f"{text}: time / {peer}", ours.wall / result.wall, 1)
