"""`LowMemMCMC` against stock `MCMC`.

*cohort* runs with `max_tree_depth=2`, so these measure storage and not convergence.
"""

import functools
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from . import peers
from .child import peak_rss
from .harness import MiB, Result, Session

# Stock runs one chain at a time. So do "memory" and "disk"; ours always have their bars on.
CONTENDERS = {
    "stock, defaults": {"where": "stock", "progress_bar": True, "chain_method": "parallel"},
    "stock": {"where": "stock"},
    "stock, batches to disk": {"where": "batches"},
    "memory": {"where": "memory"},
    "disk": {"where": "disk"},
    "memory, threads": {"where": "memory", "chain_method": "parallel"},
}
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
    depth: int = 2,
    **settings: Any,
) -> Iterator[Any]:
    """With `low_rank`, the kernel is `LowRankNUTS` with those arguments."""
    import jax
    from numpyro.infer import MCMC, NUTS

    from examples import cohort, schools

    if where in ("memory", "disk"):
        from numpyro_lowmem import LowMemMCMC, LowRankNUTS
    make = NUTS if low_rank is None else functools.partial(LowRankNUTS, **low_rank)
    if workload == "cohort":
        kernel, data = make(cohort.model, max_tree_depth=depth), cohort.make_data(people)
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
        extra |= peers.efficiency(mcmc.get_samples(group_by_chain=True), mcmc.last_state.z)
    yield extra


def _time_checkpoints() -> dict[str, float]:
    """The wall time of commits, and of the fingerprint that is taken once before sampling.

    Commits overlap sampling, so this overstates what they cost.
    """
    from numpyro_lowmem._fingerprint.compare import Fingerprint
    from numpyro_lowmem._mcmc import driver
    from numpyro_lowmem._store.writer import DiskWriter

    spent = {"checkpoint_s": 0.0, "fingerprint_s": 0.0}

    def timed(function: Any, name: str) -> Any:
        def wrapper(*args: Any) -> Any:
            began = time.perf_counter()
            try:
                return function(*args)
            finally:
                spent[name] += time.perf_counter() - began

        return wrapper

    DiskWriter.commit = timed(DiskWriter.commit, "checkpoint_s")
    driver.subject_of = timed(driver.subject_of, "fingerprint_s")
    Fingerprint.take = timed(Fingerprint.take, "fingerprint_s")
    return spent


def _compare(session: Session, workload: str, most: float, **size: int) -> dict[str, Result]:
    """Every contender and peer. `most` is the target for default arguments on both sides."""
    results = session.measure("sampling:sample", CONTENDERS, workload=workload, **size)
    others = session.measure("peers:sample", peers.installed(), workload=workload, **size)
    expert = min(results["stock"].wall, results["stock, batches to disk"].wall)
    for name, target in (("memory", 1.05), ("disk", 1.05), ("memory, threads", 0.8)):
        session.judge(
            f"{workload}: time, {name} / tuned stock", results[name].wall / expert, target
        )
    ours, disk = results["memory, threads"], results["disk"]
    defaults = ours.wall / results["stock, defaults"].wall
    session.judge(f"{workload}: time with default arguments / stock's", defaults, most)
    share = disk.extra["checkpoint_s"] / disk.wall
    session.judge(f"{workload}: share of the time in checkpoints", share, 0.03)
    for name, result in (results | others).items():
        for kind in ("least", "median") if "least_ess" in result.extra else ():
            rate = result.extra[f"{kind}_ess"] / result.wall
            session.judge(f"{workload}: {kind} effective draws a second, {name}", rate)
    return results | others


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


def storing(session: Session) -> None:
    """Ours to a store with default arguments, against stock and the peer that also has a store."""
    size = {"workload": "cohort", **cohort_size(session)}
    contenders = {
        "stock": {"where": "stock"},
        "ours": {"where": "disk", "chain_method": "parallel"},
    }
    stock, ours = session.measure("sampling:sample", contenders, **size).values()
    session.judge("cohort to disk, threads: peak / stock", ours.peak / stock.peak, 1 / 8)
    session.judge("cohort to disk, threads: time / stock", ours.wall / stock.wall, 0.8)
    nutpie = {name: peer for name, peer in peers.installed().items() if name == "nutpie"}
    for peer in session.measure("peers:sample", nutpie, **size).values():
        session.judge("cohort to disk, threads: peak / nutpie", ours.peak / peer.peak, 1)
        session.judge("cohort to disk, threads: time / nutpie", ours.wall / peer.wall, 1)


def schools(session: Session) -> None:
    draws = session.size(10_000, 1000)
    _compare(session, "schools", 0.5, num_chains=4, num_warmup=1000, num_samples=draws)


def growth(session: Session) -> None:
    draws = session.size(400, 100)
    results = session.measure(
        "sampling:sample",
        {"few": {"num_samples": draws}, "ten times as many": {"num_samples": 10 * draws}},
        workload="cohort",
        where="disk",
        people=session.size(40_000, 4_000),
        num_warmup=session.size(500, 50),
    )
    few, many = results.values()
    session.judge("cohort: peak with ten times the draws / peak", many.peak / few.peak, 1.05)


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


def repeat(folder: Path, people: int, runs: int, new_data: bool) -> Iterator[Any]:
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


def reuse(session: Session) -> None:
    results = session.measure(
        "sampling:repeat",
        {
            "ten batches": {"runs": 10, "new_data": False},
            "fifty fits": {"runs": session.size(50, 10), "new_data": True},
        },
        people=session.size(40_000, 4_000),
    )
    for name, result in results.items():
        session.judge(f"{name}: RSS in the last fifth / the second", result.extra["growth"], 1.05)
        session.judge(f"{name}: compilations of the sampler", result.extra["compilations"], 1)
