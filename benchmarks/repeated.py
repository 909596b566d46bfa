"""Calls that a script repeats: many fits in one process, and a plain loop over `update`."""

import ctypes
import gc
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from .child import use_devices
from .harness import MiB, Session

SETTLED = 10
"""By this fit, the libraries' own caches have filled."""
WAYS = (
    *("sequential", "threads", "vectorized", "a device per chain"),
    *("prediction", "run", "fit", "update"),
)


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
    """A new object of a driver's, as a function that fits a data set with it."""
    import jax
    from numpyro import infer, optim

    from numpyro_lowmem import BatchedPredictive, LowMemMCMC, LowMemSVI

    key, kept = jax.random.key(0), {"store": store, "if_exists": "overwrite"}
    if way == "prediction":
        draws = {"weights": np.ones((8, columns), np.float32), "noise": np.ones(8, np.float32)}
        predictive = BatchedPredictive(regression, draws, **kept)
        return lambda x, y: predictive(key, x)
    if way in ("run", "fit", "update"):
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
    """In MiB, once what is free has been given back."""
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


def leaks(session: Session) -> None:
    fits = session.size(200, 20)
    contenders = {way: {"way": way} for way in WAYS}
    results = session.measure("repeated:many_fits", contenders, fits=fits)
    for name, result in results.items():
        session.judge(f"{fits} fits, {name}: MiB a fit after the tenth", result.extra["mib"], 1)


def plain_loop(folder: Path, who: str, steps: int) -> Iterator[Any]:
    """A new batch and an annealed weight at every step. The first step is not timed."""
    import jax
    import numpyro
    from numpyro import infer

    from numpyro_lowmem import LowMemSVI

    def model(x: Any, y: Any, weight: float) -> None:
        with numpyro.handlers.scale(scale=weight):
            regression(x, y)

    guide = infer.autoguide.AutoNormal(model)
    svi = (infer.SVI if who == "stock" else LowMemSVI)(
        model, guide, numpyro.optim.Adam(0.01), infer.Trace_ELBO()
    )
    batches = [(*dataset(step, 100, 5), (step + 1) / (steps + 1)) for step in range(steps + 1)]
    yield
    state = svi.init(jax.random.key(0), *batches[0])
    state, loss = jax.block_until_ready(svi.update(state, *batches[0]))
    began = time.perf_counter()
    for batch in batches[1:]:
        state, loss = svi.update(state, *batch)
    yield {"loss": float(loss), "step_ms": 1000 * (time.perf_counter() - began) / steps}


def updates(session: Session) -> None:
    contenders = {who: {"who": who} for who in ("stock", "ours")}
    results = session.measure("repeated:plain_loop", contenders, steps=session.size(300, 30))
    stock, ours = results["stock"].extra, results["ours"].extra
    speedup = stock["step_ms"] / ours["step_ms"]
    session.judge("a small model: a step of the plain loop, stock's time / ours", speedup, None, 3)
    gap = abs(ours["loss"] / stock["loss"] - 1)
    session.judge("the same: relative difference of the last loss", gap, 1e-4)
