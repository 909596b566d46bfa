"""The summary, LOO and report of *cohort*'s store, and the report's rate of false alarms."""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from .harness import MiB, Session

_REPORT_BUDGET = 100 * MiB


def make_store(folder: Path, store: str, people: int, warmup: int, draws: int) -> Iterator[Any]:
    import jax
    from numpyro.infer import NUTS

    from examples import cohort
    from numpyro_lowmem import LowMemMCMC

    yield
    kernel = NUTS(cohort.model, max_tree_depth=2)
    mcmc = LowMemMCMC(kernel, num_warmup=warmup, num_samples=draws, num_chains=4, store=store)
    mcmc.run(jax.random.key(0), *cohort.make_data(people))


def analyse(folder: Path, store: str, people: int) -> Iterator[Any]:
    import jax

    from examples import cohort
    from numpyro_lowmem import BatchedPredictive, loo, open_run, summary

    male, diagnosis = cohort.make_data(people)
    warnings.simplefilter("ignore")  # one latent per observation gives high Pareto k
    yield

    run, clock = open_run(store), [time.perf_counter()]
    stored = sum(draws.nbytes for draws in run.get_samples().values())
    read = psutil.Process().io_counters().read_chars
    summary(run)
    read = psutil.Process().io_counters().read_chars - read
    clock.append(time.perf_counter())
    BatchedPredictive(cohort.model, run, return_sites=["diagnosis"], store=folder / "predicted")(
        jax.random.key(1), male
    )
    clock.append(time.perf_counter())
    loo(cohort.model, run, model_args=(male, diagnosis), site="diagnosis")
    clock.append(time.perf_counter())
    stages = ("summary_s", "predict_s", "loo_s")
    yield {**{s: clock[i + 1] - clock[i] for i, s in enumerate(stages)}, "read": read / stored}


def peer(folder: Path, store: str, people: int, part: int, task: str) -> Iterator[Any]:
    """The peers get `part` of the people, already in memory, and only the work that remains."""
    import arviz
    import numpyro
    import xarray

    from examples import cohort
    from numpyro_lowmem import open_run

    draws = open_run(store).get_samples(group_by_chain=True)
    draws = {name: np.array(x[:, :, :part] if x.ndim > 2 else x) for name, x in draws.items()}
    male, diagnosis = (column[:part] for column in cohort.make_data(people))
    warnings.simplefilter("ignore")
    yield

    if task == "summary":
        numpyro.diagnostics.summary(draws)
        return
    likelihood = numpyro.infer.log_likelihood(cohort.model, draws, male, diagnosis, batch_ndims=2)
    latents = {name: draws[name] for name in ("a_male", "b_male", "w_state", "w_male", "base")}
    groups = {"posterior": latents, "log_likelihood": {"y": np.asarray(likelihood["diagnosis"])}}
    tree = xarray.DataTree.from_dict(
        {
            group: xarray.Dataset(
                {n: (("chain", "draw", "i")[: x.ndim], x) for n, x in own.items()}
            )
            for group, own in groups.items()
        }
    )
    arviz.loo(arviz.from_datatree(tree) if arviz.__version__ < "1" else tree, pointwise=True)


def read(folder: Path, store: str, task: str, budget: int | None) -> Iterator[Any]:
    """Importing matplotlib counts as the report's own time and memory."""
    from numpyro_lowmem import open_run, summary

    yield
    run = open_run(store, memory_budget=budget)
    if task == "summary":
        summary(run)
    else:
        yield {"mb": run.report(folder / "report.html").path.stat().st_size / 1e6}


def _report(session: Session, store: str) -> None:
    for label, budget in (("a budget of 100 MiB", _REPORT_BUDGET), ("the default budget", None)):
        tasks = {f"{task}, {label}": {"task": task} for task in ("summary", "report")}
        summary, report = session.measure(
            "analysis:read", tasks, store=store, budget=budget
        ).values()
        most = None if budget is None else budget / MiB + 150
        session.judge(f"cohort's report, {label}: net peak, MiB", report.net, most)
        session.judge(
            f"cohort's report, {label}: time / summary's", report.wall / summary.wall, 1.5
        )
    session.judge("cohort's report: its size, MB", report.extra["mb"], 5)


def suite(session: Session) -> None:
    people = session.size(40_000, 4_000)
    shared = {"store": str(session.scratch / "cohort.zarr"), "people": people}
    size = {"warmup": session.size(500, 50), "draws": session.size(1000, 200)}
    session.measure("analysis:make_store", {"sampling": size}, **shared)
    (ours,) = session.measure("analysis:analyse", {"ours": {}}, **shared).values()
    # At the full size the peers need more memory than there is; their times are scaled up.
    part = people // 10
    tasks = {f"{task} of a tenth": {"task": task} for task in ("summary", "loo")}
    summary, loo = session.measure("analysis:peer", tasks, part=part, **shared).values()
    session.judge("cohort: summary, prediction and LOO: peak, GiB", ours.peak / 1024, 1)
    session.judge("cohort: bytes read by summary / stored", ours.extra["read"], 1.5)
    for name, result, stage, target in (
        ("summary", summary, "summary_s", 4),
        ("LOO", loo, "loo_s", 10),
    ):
        session.judge(f"cohort: {name}, our seconds", ours.extra[stage])
        speedup = result.wall * people / part / ours.extra[stage]
        session.judge(
            f"cohort: {name}, the peer's time (extrapolated) / ours", speedup, at_least=target
        )
    _report(session, shared["store"])


def simulated(folder: Path, elements: int, runs: int, rho: float, draws: int) -> Iterator[Any]:
    """Sound AR(1) chains, of which only chance can make an element look bad."""
    import scipy.signal

    from numpyro_lowmem._diagnostics.screening import screen_sites
    from numpyro_lowmem._diagnostics.tiled import find_sites
    from numpyro_lowmem._runtime.budget import Budget

    yield
    alarms = past_the_usual = 0
    for seed in range(runs):
        noise = np.random.default_rng(seed).standard_normal((4, draws, elements), np.float32)
        noise[:, 1:] *= np.sqrt(1 - rho**2)
        x = scipy.signal.lfilter(np.float32([1]), np.float32([1, -rho]), noise, axis=1)
        (health,) = screen_sites(find_sites({"x": x}), Budget.of())
        alarms += health.fails
        past_the_usual += bool(health.above_usual_r_hat or health.below_usual_ess)
    yield {"alarms": alarms, "past_the_usual": past_the_usual}


def false_alarms(session: Session) -> None:
    elements, runs = session.size(100_000, 2000), session.size(100, 2)
    chains = {
        "independent, ESS 600": {"rho": 0.0, "draws": 150},
        "correlated, ESS 530": {"rho": 0.5, "draws": 400},
    }
    results = session.measure("analysis:simulated", chains, elements=elements, runs=runs)
    for name, result in results.items():
        what = f"{runs} sound runs, {name}"
        session.judge(f"{what}: alarms", result.extra["alarms"], runs / 10)
        session.judge(f"{what}: past the usual limits somewhere", result.extra["past_the_usual"])
