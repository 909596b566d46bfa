"""Prediction, summaries and LOO against stock NumPyro and ArviZ."""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from .harness import Session

SLOW_DISK = 314e6
"""In bytes a second."""


def predict(
    folder: Path, where: str, coins: int, draws: int, is_slow: bool = False
) -> Iterator[Any]:
    import jax
    from numpyro.infer import Predictive

    from examples import coins as workload
    from numpyro_lowmem import BatchedPredictive

    heads = workload.make_data(coins).sum(0)
    params = {"alpha": 10 + heads, "beta": 10 + workload.FLIPS - heads}  # the exact posterior
    settings = {"guide": workload.guide, "params": jax.device_put(params), "num_samples": draws}
    if is_slow:
        _slow_the_disk()
    yield

    if where == "stock":
        predictive = Predictive(workload.model, **settings)
    else:
        store = folder / "run.zarr" if where == "disk" else None
        predictive = BatchedPredictive(workload.model, store=store, **settings)
    predictive(jax.random.key(0), coins)["heads"].block_until_ready()
    yield {"disk_mb": sum(file.stat().st_size for file in folder.rglob("*")) / 1e6}


def _slow_the_disk() -> None:
    """After each write of draws, also wait as long as a slow disk would take over its bytes."""
    from numpyro_lowmem._store.writer import TableWriter

    write, process = TableWriter.write, psutil.Process()

    def slowly(*arguments: Any) -> None:
        before = process.io_counters().write_chars
        write(*arguments)
        time.sleep((process.io_counters().write_chars - before) / SLOW_DISK)

    TableWriter.write = slowly


def coins(session: Session) -> None:
    size, draws = session.size(100_000, 5_000), session.size(2000, 200)
    places = {where: {"where": where} for where in ("stock", "memory", "disk")}
    places["slow disk"] = {"where": "disk", "is_slow": True}
    results = session.measure("prediction:predict", places, coins=size, draws=draws)
    (few,) = session.measure(
        "prediction:predict",
        {"disk, a tenth": places["disk"]},
        coins=size,
        draws=draws // 10,
    ).values()
    stock, memory, disk, slow = results.values()
    session.judge("coins: peak to disk / stock", disk.peak / stock.peak, 1 / 8)
    session.judge("coins: peak / peak with a tenth of the draws", disk.peak / few.peak, 1.05)
    session.judge("coins: time to disk / stock", disk.wall / stock.wall, 1.15)
    session.judge(
        "coins: time to a simulated disk of 314 MB/s / stock", slow.wall / stock.wall, 1.15
    )
    session.judge("coins: the store's size, MB", disk.extra["disk_mb"])
    session.judge("coins: time in memory / stock", memory.wall / stock.wall, 1.0)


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
    import numpy as np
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


def analysis(session: Session) -> None:
    people = session.size(40_000, 4_000)
    shared = {"store": str(session.scratch / "cohort.zarr"), "people": people}
    size = {"warmup": session.size(500, 50), "draws": session.size(1000, 200)}
    session.measure("prediction:make_store", {"sampling": size}, **shared)
    (ours,) = session.measure("prediction:analyse", {"ours": {}}, **shared).values()
    # At the full size the peers need more memory than there is; their times are scaled up.
    part = people // 10
    tasks = {f"{task} of a tenth": {"task": task} for task in ("summary", "loo")}
    summary, loo = session.measure("prediction:peer", tasks, part=part, **shared).values()
    session.judge("cohort: summary, prediction and LOO: peak, GiB", ours.peak / 1024, 1)
    session.judge("cohort: bytes read by summary / stored", ours.extra["read"], 1.5)
    for name, result, stage, target in (
        ("summary", summary, "summary_s", 4),
        ("LOO", loo, "loo_s", 10),
    ):
        speedup = result.wall * people / part / ours.extra[stage]
        session.judge(
            f"cohort: {name}, the peer's time (extrapolated) / ours", speedup, at_least=target
        )
