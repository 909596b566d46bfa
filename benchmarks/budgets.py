"""Every reader's memory against its budget, on stores of awkward shapes."""

import contextlib
import gc
import io
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from .child import peak_rss
from .harness import MiB, Session

BUDGET = 64 * MiB
# Sites, draws in each of four chains, and elements.
SHAPES = {
    "tall": (1, 100_000, 200),
    "wide": (1, 10, 2_000_000),
    "many sites": (100, 500, 400),
    "one scalar": (1, 1_000_000, 1),
}
CALLS = (
    *("summary", "print_summary", "summary_frame", "mean", "std", "quantile", "hpdi", "expression"),
    *("predict", "log_likelihood", "loo", "map", "save", "netCDF", "Dask"),
)


def collect(folder: Path, store: str, sites: int, draws: int, size: int) -> Iterator[Any]:
    from numpyro_lowmem import SampleCollector

    rng, rows = np.random.default_rng(0), max(min(draws, 250_000 // (sites * size)), 1)
    yield
    with SampleCollector(draws, num_chains=4, store=store, memory_budget=4 * BUDGET) as collector:
        for chain in range(4):
            for start in range(0, draws, rows):
                shape = (min(rows, draws - start), size)
                collector.append({f"s{n}": rng.random(shape, "f4") for n in range(sites)}, chain)


def call(folder: Path, name: str, store: str, tiny: str) -> Iterator[Any]:
    """It is made twice on a tiny store first: for the imports, and to see what compiling takes."""
    from numpyro_lowmem import open_run, options
    from numpyro_lowmem._runtime.budget import release_freed_memory

    warnings.simplefilter("ignore")
    yield
    growths = []
    with options(memory_budget=BUDGET), contextlib.redirect_stdout(io.StringIO()):
        for number, path in enumerate((tiny, tiny, store)):
            make = _calls(open_run(path, memory_budget=BUDGET))[name]
            gc.collect()
            release_freed_memory()
            Path("/proc/self/clear_refs").write_text("5")
            before = psutil.Process().memory_info().rss / MiB
            result = make(folder / f"{number}")
            growths.append(peak_rss() - before)
    yield {"growth": growths[2], "compiling": growths[1], "result": _bytes_of(result) / MiB}


def _calls(run: Any) -> dict[str, Any]:
    import jax
    import numpyro
    import numpyro.distributions as dist

    import numpyro_lowmem as lowmem

    sites = run.get_samples(lazy=True)
    x, size, names = sites["s0"], sites["s0"].shape[1], list(sites)

    def model(y: Any = None) -> None:
        total = sum(numpyro.sample(name, dist.Normal().expand([size])) for name in names)
        numpyro.sample("y", dist.Normal(total), obs=y)

    y = np.zeros(size, "f4")
    return {
        "summary": lambda _: lowmem.summary(run),
        "print_summary": lambda _: run.print_summary(max_rows=10),
        "summary_frame": lambda _: run.summary_frame(),
        "mean": lambda _: x.mean(0),
        "std": lambda _: x.std(0),
        "quantile": lambda _: x.quantile([0.1, 0.9], 0),
        "hpdi": lambda _: lowmem.hpdi(x),
        "expression": lambda _: np.where(x > 0.5, np.exp(x), x * 2).var(0),
        "predict": lambda path: lowmem.BatchedPredictive(model, run, store=path)(jax.random.key(0)),
        "log_likelihood": lambda _: lowmem.log_likelihood(model, run, y),
        "loo": lambda _: vars(lowmem.loo(model, run, model_args=(y,), reff=1.0)),
        "map": lambda path: run.map(lambda draw: {"total": sum(draw.values())}, store=path),
        "save": run.save,
        "netCDF": lambda path: run.save(path.with_suffix(".nc")),
        "Dask": lambda _: (
            run.to_datatree(chunks="auto").posterior["s0"].mean(["chain", "draw"]).values
        ),
    }


def _bytes_of(result: Any) -> int:
    """What is in memory of a result."""
    import jax

    if isinstance(result, dict):
        return sum(map(_bytes_of, result.values()))
    if hasattr(result, "memory_usage"):
        return int(result.memory_usage(deep=True).sum())
    return result.nbytes if isinstance(result, np.ndarray | jax.Array) else 0


def suite(session: Session) -> None:
    for label, (sites, draws, size) in SHAPES.items():
        store, tiny = (str(session.scratch / label / name) for name in ("run.zarr", "tiny.zarr"))
        shape = {"sites": sites, "draws": session.size(draws, 8), "size": session.size(size, 10)}
        stores = {label: {"store": store}, "tiny": {"store": tiny, "draws": 8, "size": 2}}
        session.measure("budgets:collect", stores, **shape)
        calls = {f"{label}, {name}": {"name": name} for name in CALLS}
        found = session.measure("budgets:call", calls, store=store, tiny=tiny)
        for name, result in found.items():
            held = result.extra["growth"] - result.extra["compiling"] - result.extra["result"]
            session.judge(
                f"{name}: net less result and compilation / budget", held * MiB / BUDGET, 1.2
            )
        shutil.rmtree(store)
