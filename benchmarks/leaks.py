"""Whether memory grows when a script fits again and again in one process."""

import ctypes
import gc
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from .child import use_devices
from .harness import MiB, Session

SETTLED = 10
"""By this fit, the libraries' own caches have filled."""
CHAIN_WAYS = ("sequential", "threads", "vectorized", "a device per chain")
SVI_WAYS = ("run", "fit", "update")
WAYS = (*CHAIN_WAYS, "prediction", *SVI_WAYS)


def regression(x: Any, y: Any = None) -> None:
    import numpyro
    import numpyro.distributions as dist

    weights = numpyro.sample("weights", dist.Normal().expand([x.shape[1]]).to_event())
    noise = numpyro.sample("noise", dist.HalfNormal())
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(x @ weights, noise), obs=y)


def dataset(seed: int, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(seed).random((rows, columns), np.float32)
    return x, x[:, 0].copy()


def fitter(way: str, columns: int, store: Path | None) -> Callable[[Any, Any], object]:
    """Build a driver, and return a function that fits a data set with it."""
    import jax
    from numpyro import infer, optim

    from numpyro_lowmem import BatchedPredictive, LowMemMCMC, LowMemSVI

    key, kept = jax.random.key(0), {"store": store, "if_exists": "overwrite"}
    if way == "prediction":
        draws = {"weights": np.ones((8, columns), np.float32), "noise": np.ones(8, np.float32)}
        predictive = BatchedPredictive(regression, draws, **kept)
        return lambda x, y: predictive(key, x)
    if way in SVI_WAYS:
        guide = infer.autoguide.AutoNormal(regression)
        svi = LowMemSVI(regression, guide, optim.Adam(1e-4), infer.Trace_ELBO())
        return {
            "run": lambda *data: svi.run(key, 3, *data, progress_bar=False),
            "fit": lambda *data: svi.fit(key, 3, model_args=data, progress_bar=False, **kept),
            "update": lambda *data: svi.update(svi.init(key, *data), *data),
        }[way]
    mcmc = LowMemMCMC(
        infer.HMC(regression, num_steps=1, trajectory_length=None, adapt_step_size=False),
        num_warmup=1,
        num_samples=2,
        num_chains=3 if way == "threads" else 2,  # there are two devices
        chain_method=way if way in ("sequential", "vectorized") else "parallel",
        progress_bar=False,
        **kept,
    )
    return lambda *data: mcmc.run(key, *data)


def resident() -> float:
    """Return the resident MiB, after giving freed memory back to the system."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return psutil.Process().memory_info().rss / MiB


def many_fits(folder: Path, way: str, fits: int) -> Iterator[Any]:
    """Each data set has 4 MiB. A new object with a store, and one reused object, take turns."""
    use_devices(2)
    import jax

    process, store, seen = psutil.Process(), folder / "run.zarr", []
    reused = fitter(way, 256, None)
    yield
    for seed in range(fits):
        (reused if seed % 2 else fitter(way, 256, store))(*dataset(seed, 4096, 256))
        shutil.rmtree(store, ignore_errors=True)
        if seed + 1 in (SETTLED, fits):
            size, programs = resident(), jax.devices()[0].client.live_executables()
            seen.append((size, len(programs), len(process.memory_maps(grouped=False))))
            del programs
    growth = np.subtract(seen[1], seen[0]) / (fits - SETTLED)
    yield dict(zip(("mib", "executables", "mappings"), growth.round(3).tolist(), strict=True))


def repeated_runs(folder: Path, people: int, runs: int, new_data: bool) -> Iterator[Any]:
    import jax
    from numpyro.infer import NUTS

    from examples import cohort
    from numpyro_lowmem import LowMemMCMC

    compiled: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, fun_name="", **__: (
            compiled.append(fun_name) if event.endswith("backend_compile_duration") else None
        )
    )
    male, diagnosis = cohort.make_data(people)
    yield

    mcmc = LowMemMCMC(
        NUTS(cohort.model, max_tree_depth=2),
        num_warmup=10,
        num_samples=20 if new_data else 250,  # over 32 MiB a site, which is then not loaded
        store=None if new_data else folder / "run.zarr",
        jit_model_args=new_data,
    )
    rss, batches = [], []
    for run in range(runs):
        if new_data:
            mcmc.run(jax.random.key(run), np.roll(male, run), np.roll(diagnosis, run))
        else:
            mcmc.run(jax.random.key(run), male, diagnosis)
            mcmc.post_warmup_state = mcmc.last_state
            batches.append((mcmc.get_samples()["state"], mcmc.get_samples()["state"][-1].copy()))
        rss.append(psutil.Process().memory_info().rss / MiB)
    assert all(np.array_equal(lazy[-1], last) for lazy, last in batches)
    fifth = runs // 5
    yield {
        "growth": max(rss[-fifth:]) / max(rss[fifth : 2 * fifth]),
        "compilations": sum("advance" in name for name in compiled),
        "rss": [round(size) for size in rss[::fifth]],
    }


def suite(session: Session) -> None:
    fits = session.size(200, 20)
    results = session.measure("leaks:many_fits", {way: {"way": way} for way in WAYS}, fits=fits)
    growth = {way: result.extra["mib"] for way, result in results.items()}
    for way in WAYS:
        session.judge(f"{fits} fits, {way}: MiB a fit after the tenth", growth[way], 1)
    for driver, ways in (("MCMC", CHAIN_WAYS), ("SVI", SVI_WAYS)):
        what = f"{fits} fits, {driver}: MiB a fit after the tenth"
        session.judge_extremes(what, [growth[way] for way in ways], at_most=1)

    results = session.measure(
        "leaks:repeated_runs",
        {
            "ten batches": {"runs": 10, "new_data": False},
            "fifty fits": {"runs": session.size(50, 10), "new_data": True},
        },
        people=session.size(40_000, 4_000),
    )
    for name, result in results.items():
        session.judge(f"{name}: RSS in the last fifth / the second", result.extra["growth"], 1.05)
        session.judge(f"{name}: compilations of the sampler", result.extra["compilations"], 1)
