"""Chunked models against whole ones.

*crowd* has a step that does not fit, *ledger* has data that does not fit, and *survey* has rows
that repeat.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from .child import peak_rss
from .harness import MiB, Result, Session

_SHORT = {"num_warmup": 2, "num_samples": 2, "progress_bar": False}
_TURNS = 7


def nuts(
    folder: Path, workload: str, rows: int, way: str, files: str = "", stock_rows: int = 0
) -> Iterator[Any]:
    """A few steps from the start, for the memory. Then steps beside stock's, for the time."""
    import jax
    from numpyro.infer import MCMC, NUTS

    from examples import crowd, ledger
    from numpyro_lowmem import LowMemMCMC, chunked
    from numpyro_lowmem._chunked.chunking import Chunking

    example, names = (crowd, ("x", "y")) if workload == "crowd" else (ledger, ledger.COLUMNS)
    data = ledger.open_data(Path(files)) if files else example.make_data(rows)
    data = tuple(column[:rows] for column in data)
    model = example.model if way == "stock" else chunked(example.model, rows=names)
    kernel = NUTS(model, step_size=1e-5, max_tree_depth=2)
    stored = {"store": folder / "run.zarr"} if files else {}
    mcmc = MCMC(kernel, **_SHORT) if way == "stock" else LowMemMCMC(kernel, **_SHORT, **stored)
    yield

    with _allocated() as sizes:
        mcmc.run(jax.random.key(0), *data)
        jax.block_until_ready(mcmc.last_state)
    figures = {"allocated": max(sizes), "peak_until_then": peak_rss()}
    wall, cpu = time.perf_counter(), time.process_time()
    if stock_rows:
        in_memory = jax.device_put(tuple(np.array(column[:stock_rows]) for column in data))
        ours = stepper(model, data if files else in_memory, Chunking.of(model).cut)
        figures |= times_a_row(ours=ours, stock=stepper(example.model, in_memory))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    yield {**figures, "untimed_s": wall, "untimed_cpu_s": cpu}


def stepper(
    model: Any, data: tuple[Any, ...], cut: Callable[..., Any] = lambda step: step
) -> Callable[[], int]:
    """A compiled step of NUTS, which returns the rows times the gradients that it has taken."""
    import jax
    from numpyro.infer import NUTS

    kernel = NUTS(model, step_size=1e-7, max_tree_depth=2)  # so short that it fills its tree
    state = kernel.init(jax.random.key(0), 0, None, data, {})
    given = data if isinstance(data[0], jax.Array) else None  # `jit` would load a memory map
    step = jax.jit(cut(lambda state, given: kernel.sample(state, given or data, {})))
    jax.block_until_ready(step(state, given))
    return lambda: int(jax.block_until_ready(step(state, given)).num_steps) * len(data[0])


def times_a_row(**steppers: Callable[[], int]) -> dict[str, float]:
    """Median nanoseconds. The contenders take turns, since the machine's speed drifts."""
    times: dict[str, list[float]] = collections.defaultdict(list)
    for _ in range(_TURNS):
        for name, step in steppers.items():
            wall, cpu = time.perf_counter_ns(), time.process_time_ns()
            rows = step()
            times[f"{name}_wall"].append((time.perf_counter_ns() - wall) / rows)
            times[f"{name}_cpu"].append((time.process_time_ns() - cpu) / rows)
    return {name: float(np.median(each)) for name, each in times.items()}


@contextlib.contextmanager
def _allocated() -> Iterator[list[float]]:
    """The process's resident MiB over time, without the pages of mapped files, which are cache."""
    sizes, done, process = [], threading.Event(), psutil.Process()

    def watch() -> None:
        while not done.wait(0.01):
            info = process.memory_info()
            sizes.append((info.rss - info.shared) / MiB)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()


class _FirstTileDoneError(Exception):
    pass


def analysis(folder: Path, rows: int) -> Iterator[Any]:
    """A few steps of NUTS, a prediction, and the first tile of `loo`, all on the plain model."""
    import jax
    from numpyro.infer import NUTS

    from examples import crowd
    from numpyro_lowmem import BatchedPredictive, LowMemMCMC, loo
    from numpyro_lowmem._diagnostics.psis import StreamingPsis

    x, y = crowd.make_data(rows)
    model, finish = crowd.model, StreamingPsis.finish
    figures: dict[str, Any] = {"data": (x.nbytes + y.nbytes) / MiB}

    def finish_and_stop(psis: StreamingPsis) -> None:
        figures["tile_rows"] = len(finish(psis).elpd)
        raise _FirstTileDoneError

    @contextlib.contextmanager
    def part(name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        figures.update({f"{name}_s": time.perf_counter() - began, f"{name}_peak": peak_rss()})

    StreamingPsis.finish = finish_and_stop
    yield

    with part("nuts"):
        kernel = NUTS(model, step_size=1e-5, max_tree_depth=2)
        mcmc = LowMemMCMC(kernel, **_SHORT, store=folder / "run.zarr")
        mcmc.run(jax.random.key(0), x, y)
    with part("prediction"):
        predictive = BatchedPredictive(model, mcmc.get_samples(), store=folder / "predicted.zarr")
        predictive(jax.random.key(1), x)
    with part("loo"), contextlib.suppress(_FirstTileDoneError):
        # As many draws as a real run has, near those that were made.
        weights = np.asarray(mcmc.get_samples()["weights"][-1])
        noise = np.random.default_rng(0).normal(0, 1e-3, (4, 250, *weights.shape))
        loo(model, {"weights": (weights + noise).astype(np.float32)}, model_args=(x, y))
    yield figures


def _against_stock(session: Session, workload: str, rows: int) -> Any:
    ways = {"stock": {"way": "stock"}, "chunked": {"way": "chunked", "stock_rows": rows}}
    return session.measure("chunks:nuts", ways, workload=workload, rows=rows).values()


def _judge_gradient(session: Session, name: str, ours: Result, **limits: float) -> None:
    for clock, limit in limits.items():
        ratio = ours.extra[f"ours_{clock}"] / ours.extra[f"stock_{clock}"]
        session.judge(f"{name}: a gradient's {clock} time a row / stock's in memory", ratio, limit)


def crowd(session: Session) -> None:
    stock, ours = _against_stock(session, "crowd", session.size(1_000_000, 20_000))
    session.judge("crowd: net peak, MiB, stock", stock.net)
    session.judge("crowd: net peak, MiB, ours", ours.net)
    session.judge("crowd: net peak / stock's", ours.net / stock.net, 1 / 8)
    _judge_gradient(session, "crowd", ours, cpu=0.4, wall=0.6)

    settings = {"rows": session.size(20_000_000, 100_000)}
    (ours,) = session.measure("chunks:analysis", {"unedited": settings}, 1).values()
    what = "crowd in full, NUTS, a prediction and a tile of loo: net peak, MiB"
    session.judge(what, ours.net, round(ours.extra["data"] + 512))


def ledger(session: Session) -> None:
    from examples.ledger import write_data

    few, full = session.size(4_000_000, 100_000), session.size(50_000_000, 1_000_000)
    stock, ours = _against_stock(session, "ledger", few)
    session.judge("ledger: net peak / stock's", ours.net / stock.net)
    _judge_gradient(session, "ledger", ours, cpu=0.8, wall=1)

    write_data(files := session.scratch / "ledger", full)
    sizes = {"a tenth, mapped": {"rows": full // 10}, "mapped": {"rows": full, "stock_rows": few}}
    tenth, mapped = session.measure(
        "chunks:nuts", sizes, workload="ledger", way="chunked", files=str(files)
    ).values()
    allocated = mapped.extra["allocated"]
    session.judge("ledger from files: allocated memory, GiB", allocated / 1024, 0.75)
    growth = allocated / tenth.extra["allocated"]
    session.judge("ledger from files: that / the same with a tenth of the rows", growth, 1.1)
    _judge_gradient(session, "ledger from files", mapped, wall=1.3)


def survey_run(folder: Path, rows: int, draws: int) -> Iterator[Any]:
    """`LowRankNUTS` on the rows, and stock on counts of them, in float64, as the reference."""
    import jax
    import numpyro
    from numpyro.diagnostics import effective_sample_size
    from numpyro.infer import MCMC, NUTS
    from numpyro.infer.util import initialize_model

    from examples import survey
    from numpyro_lowmem import LowMemMCMC, LowRankNUTS

    def counted(cells: Any) -> None:
        answers = numpyro.distributions.Binomial(
            cells["size"].values, logits=survey.logits_of(cells)
        )
        numpyro.sample("answer", answers, obs=cells["sum"].values)

    frame, key = survey.make_data(rows), jax.random.key(0)
    size = {"num_warmup": 500, "num_samples": draws, "num_chains": 2, "progress_bar": False}
    yield
    ours = LowMemMCMC(LowRankNUTS(survey.model), chain_method="sequential", **size)
    ours.run(key, frame)
    wall, cpu = time.perf_counter(), time.process_time()

    start, potential, *_ = initialize_model(key, survey.model, model_args=(frame,))
    gradient, times = jax.jit(jax.value_and_grad(potential)), []
    for _ in range(16):
        began = time.perf_counter()
        jax.block_until_ready(gradient(start.z))
        times.append(time.perf_counter() - began)

    cells = frame.groupby([*survey.LEVELS, "sex"], observed=True).answer.agg(["sum", "size"])
    with jax.enable_x64(True):
        stock = MCMC(NUTS(counted, dense_mass=True), chain_method="sequential", **size)
        stock.run(key, cells.reset_index())
    worst = 0.0
    for name, reference in stock.get_samples(True).items():
        both = [np.asarray(x, float) for x in (ours.get_samples(True)[name], reference)]
        error = np.sqrt(sum(x.var((0, 1)) / effective_sample_size(x) for x in both))
        worst = max(worst, np.max(np.abs(both[0].mean((0, 1)) - both[1].mean((0, 1))) / error))
    yield {
        "ours_ms": 1e3 * ours.timing.sampling / ours.timing.gradients,
        "stock_ms": 1e3 * float(np.median(times)),
        "worst": float(worst),
        "untimed_s": time.perf_counter() - wall,
        "untimed_cpu_s": time.process_time() - cpu,
    }


def survey(session: Session) -> None:
    size = {"rows": session.size(1_000_000, 50_000), "draws": session.size(1000, 200)}
    (ours,) = session.measure("chunks:survey_run", {"LowRankNUTS": size}).values()
    ratio = ours.extra["ours_ms"] / ours.extra["stock_ms"]
    session.judge("survey: a leapfrog step's time / that of stock's gradient", ratio, 1 / 30)
    session.judge("survey: worst mean, in Monte Carlo standard errors", ours.extra["worst"], 4)
