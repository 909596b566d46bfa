"""`BatchedPredictive` against stock's `Predictive`, on *coins*."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from .harness import Session

SLOW_DISK = 314e6
"""In bytes a second."""


def predict(
    folder: Path, where: str, coins: int, draws: int, is_slow: bool = False, is_jitted: bool = False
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
    if is_jitted:
        predictive = jax.jit(predictive, static_argnums=1)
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
    # Stock's `parallel=True` is left out: it is slower, and XLA counts 66 GB of temporaries.
    places["stock, jitted"] = {"where": "stock", "is_jitted": True}
    results = session.measure("prediction:predict", places, coins=size, draws=draws)
    (few,) = session.measure(
        "prediction:predict",
        {"disk, a tenth": places["disk"]},
        coins=size,
        draws=draws // 10,
    ).values()
    stock, memory, disk, slow, jitted = results.values()
    session.judge_costs("coins", results)
    session.judge("coins: peak to disk / stock", disk.peak / stock.peak, 1 / 8)
    session.judge("coins: peak / peak with a tenth of the draws", disk.peak / few.peak, 1.05)
    session.judge("coins: time to disk / stock", disk.wall / stock.wall, 1.15)
    session.judge(
        "coins: time to a simulated disk of 314 MB/s / stock", slow.wall / stock.wall, 1.15
    )
    session.judge("coins: the store's size, MB", disk.extra["disk_mb"])
    session.judge("coins: time in memory / stock", memory.wall / stock.wall, 1.0)
    quickest = min(stock.wall, jitted.wall)
    session.judge("coins: time to disk / stock's quickest", disk.wall / quickest, 1.15)
    session.judge("coins: time in memory / stock's quickest", memory.wall / quickest, 1.0)
