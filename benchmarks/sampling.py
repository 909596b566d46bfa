"""`LowMemMCMC` against stock `MCMC`, on *cohort* and *schools*.

*cohort* runs with `max_tree_depth=2`, so it measures storage and not convergence.
"""

import functools
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .child import peak_rss, use_devices
from .harness import MiB, Result, Session

# Chains run one at a time unless stated. With one device, so do stock's "parallel" chains.
STOCK = {
    "stock, defaults": {"where": "stock", "progress_bar": True, "chain_method": "parallel"},
    "stock": {"where": "stock"},
    "stock, vectorized": {"where": "stock", "chain_method": "vectorized"},
    "stock, on devices": {"where": "stock", "chain_method": "parallel", "devices": 4},
    "stock, batches to disk": {"where": "batches"},
}
# Ours always have their bars on.
OURS = {
    "memory": {"where": "memory"},
    "disk": {"where": "disk"},
    "memory, threads": {"where": "memory", "chain_method": "parallel"},
    "disk, threads": {"where": "disk", "chain_method": "parallel"},
}
# Of a large site, this many elements count towards the effective sample size.
_ESS_ELEMENTS = 100
_BATCHES = 20


def sample(
    folder: Path,
    workload: str,
    where: str,
    people: int = 0,
    summarise: bool = False,
    chain_method: str = "sequential",
    progress_bar: bool = False,
    low_rank: dict[str, Any] | None = None,
    devices: int = 1,
    **settings: Any,
) -> Iterator[Any]:
    """With `low_rank`, the kernel is `LowRankNUTS` with those arguments."""
    if devices > 1:
        use_devices(devices)
    import jax
    from numpyro.infer import MCMC, NUTS

    from examples import cohort, schools

    if where in ("memory", "disk"):
        from numpyro_lowmem import LowMemMCMC, LowRankNUTS
    make = NUTS if low_rank is None else functools.partial(LowRankNUTS, **low_rank)
    if workload == "cohort":
        kernel, data = make(cohort.model, max_tree_depth=2), cohort.make_data(people)
    else:
        kernel, data = make(schools.model), (schools.ERROR, schools.EFFECT)
    spent = {} if where != "disk" else _time_checkpoints()
    key = jax.random.key(0)
    yield

    if where == "batches":
        settings["num_samples"] //= _BATCHES
        mcmc = MCMC(kernel, progress_bar=False, chain_method=chain_method, **settings)
        for batch in range(_BATCHES):
            mcmc.run(mcmc.last_state.rng_key if batch else key, *data)
            mcmc.post_warmup_state = mcmc.last_state
            np.savez(folder / f"{batch}.npz", **mcmc.get_samples(group_by_chain=True))
        return
    if where == "stock":
        mcmc = MCMC(kernel, progress_bar=progress_bar, chain_method=chain_method, **settings)
    else:
        store = folder / "run.zarr" if where == "disk" else None
        mcmc = LowMemMCMC(kernel, store=store, chain_method=chain_method, **settings)
    mcmc.run(key, *data)
    draws = mcmc.get_samples()
    for site in draws.values():
        site.block_until_ready()
    extra = {"draws_mib": sum(site.nbytes for site in draws.values()) / MiB, **spent}
    if summarise:
        began, extra["peak_before_summary"] = time.perf_counter(), peak_rss()
        mcmc.print_summary()
        extra["summary_s"] = time.perf_counter() - began
    elif chain_method == "parallel" and settings.get("num_chains"):
        extra |= measure_ess(mcmc.get_samples(group_by_chain=True), mcmc.last_state.z)
    yield extra


def measure_ess(draws: dict[str, Any], latents: Any) -> dict[str, float]:
    """Return the latents' least and median effective sample size, which is kept off the clock."""
    from numpyro.diagnostics import effective_sample_size

    began, peak = time.perf_counter(), peak_rss()
    parts = (
        draws[name][:, :, :_ESS_ELEMENTS] if draws[name].ndim > 2 else draws[name]
        for name in latents
    )
    sizes = np.concatenate([np.ravel(effective_sample_size(np.asarray(x))) for x in parts])
    return {
        "least_ess": float(np.nanmin(sizes)),
        "median_ess": float(np.nanmedian(sizes)),
        "untimed_s": time.perf_counter() - began,
        "peak_until_then": peak,
    }


def _time_checkpoints() -> dict[str, float]:
    """Start timing commits, and the fingerprint that is taken once before sampling.

    Commits overlap sampling, so this overstates what they cost.
    """
    from numpyro_lowmem._fingerprint.compare import Fingerprint
    from numpyro_lowmem._store.writer import DiskWriter

    spent = {"checkpoint_s": 0.0, "fingerprint_s": 0.0}

    def timed(function: Any, name: str) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                spent[name] += time.perf_counter() - began

        return wrapper

    DiskWriter.commit = timed(DiskWriter.commit, "checkpoint_s")
    Fingerprint.take = timed(Fingerprint.take, "fingerprint_s")
    return spent


def _compare(session: Session, workload: str, most: float, **size: int) -> dict[str, Result]:
    """Run every contender. `most` is the target for default arguments on both sides."""
    results = session.measure("sampling:sample", STOCK | OURS, workload=workload, **size)
    session.judge_costs(workload, results)
    sequential = min(results["stock"].wall, results["stock, batches to disk"].wall)
    for name, target in (("memory", 1.05), ("disk", 1.05), ("memory, threads", 0.8)):
        ratio = results[name].wall / sequential
        session.judge(f"{workload}: time, {name} / tuned stock", ratio, target)
    quickest = min(results[name].wall for name in STOCK)
    for name in ("memory, threads", "disk, threads"):
        ratio = results[name].wall / quickest
        session.judge(f"{workload}: time, {name} / stock's quickest", ratio, 0.8)
    ours, disk = results["memory, threads"], results["disk"]
    defaults = ours.wall / results["stock, defaults"].wall
    session.judge(f"{workload}: time with default arguments / stock's", defaults, most)
    share = disk.extra["checkpoint_s"] / disk.wall
    session.judge(f"{workload}: share of the time in checkpoints", share, 0.03)
    judge_ess(session, workload, {n: results[n] for n in ("stock, defaults", "memory, threads")})
    return results


def judge_ess(session: Session, workload: str, results: dict[str, Result]) -> None:
    for name, result in results.items():
        for kind in ("least", "median"):
            rate = result.extra[f"{kind}_ess"] / result.wall
            session.judge(f"{workload}: {kind} effective draws a second, {name}", rate)


def schools_size(session: Session) -> dict[str, int]:
    return {"num_chains": 4, "num_warmup": 1000, "num_samples": session.size(10_000, 1000)}


def cohort_size(session: Session) -> dict[str, int]:
    return {
        "people": session.size(40_000, 4_000),
        "num_chains": 4,
        "num_warmup": session.size(500, 50),
        "num_samples": session.size(1000, 200),
    }


def cohort(session: Session) -> None:
    results = _compare(session, "cohort", 0.8, **cohort_size(session))
    session.judge(
        "cohort: peak to disk / stock", results["disk"].peak / results["stock"].peak, 1 / 8
    )
    for name in ("memory", "memory, threads"):
        share = results[name].net / results[name].extra["draws_mib"]
        session.judge(f"cohort: net peak in {name} / draws", share, 1.15)
    stock, ours = results["stock"], results["disk, threads"]
    session.judge("cohort to disk, threads: peak / stock", ours.peak / stock.peak, 1 / 8)
    session.judge("cohort to disk, threads: time / stock", ours.wall / stock.wall, 0.8)


def schools(session: Session) -> None:
    _compare(session, "schools", 0.5, **schools_size(session))


def cohort_full(session: Session) -> None:
    people, draws = session.size(400_000, 20_000), session.size(2000, 100)
    settings = {}
    if shutil.disk_usage(session.scratch).free < 1.05 * 5 * 4 * people * 4 * draws:
        print("  The disk is short, so the sites are stored as float16.")
        settings["collect_fields"] = {"z": "float16"}
    (result,) = session.measure(
        "sampling:sample",
        {"full size": settings},
        workload="cohort",
        where="disk",
        chain_method="parallel",
        summarise=True,
        people=people,
        num_chains=4,
        num_warmup=session.size(500, 20),
        num_samples=draws,
    ).values()
    session.judge("cohort at full size, with print_summary: peak, GiB", result.peak / 1024, 1.25)
