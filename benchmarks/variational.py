"""`LowMemSVI` and `AutoLowRank` against stock. A *factor* is D × rank floats."""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from .harness import MiB, Result, Session
from .leaks import dataset, regression


def _classes(who: str) -> tuple[Any, Any]:
    from numpyro.infer import SVI
    from numpyro.infer.autoguide import AutoLowRankMultivariateNormal

    from numpyro_lowmem import AutoLowRank, LowMemSVI

    return (SVI, AutoLowRankMultivariateNormal) if who == "stock" else (LowMemSVI, AutoLowRank)


def _optimiser(who: str, step_size: Any) -> Any:
    import numpyro

    from numpyro_lowmem import factored_adam

    return factored_adam(step_size) if who == "factored" else numpyro.optim.Adam(step_size)


def low_rank(
    folder: Path, who: str, latents: int, rank: int, steps: int, how: str
) -> Iterator[Any]:
    """Time steps on *wide*, without compilation.

    `how` is "run" on one batch, or a "loop" or "jitted loop" over `update` with new batches.
    """
    import jax
    from numpyro.infer import Trace_ELBO

    from examples import wide
    from numpyro_lowmem._svi.loop import FitLoop

    data, rng = wide.make_data(latents), np.random.default_rng(1)
    svi_class, guide_class = _classes(who)
    guide, optimiser = guide_class(wide.model, rank=rank), _optimiser(who, 0.0005)
    svi = svi_class(wide.model, guide, optimiser, Trace_ELBO(), **wide.sizes(data))
    key, batch = jax.random.key(0), wide.random_batch(data, rng)
    clocks: list[tuple[float, float]] = []
    yield

    def tick() -> None:
        clocks.append((time.perf_counter(), time.process_time()))

    if how == "run" and who != "stock":
        advance, marks = FitLoop.advance, []

        def timed(loop: FitLoop, *args: Any) -> Any:
            result = advance(loop, *args)
            tick()
            marks.append(loop.step)
            return result

        FitLoop.advance = timed
        svi.run(key, steps, **batch)
        steps -= marks[0]
    elif how == "run":

        def restart_clock(event: str, _: float, fun_name: str = "", **__: object) -> None:
            if event.endswith("backend_compile_duration") and "scan" in fun_name:
                clocks.clear()
                tick()

        state = svi.init(key, **batch)
        jax.block_until_ready(svi.get_params(state))  # `run` ends with this, now compiled
        # Without a bar, stock's `run` is one `scan`, whose steps begin once it is compiled.
        jax.monitoring.register_event_duration_secs_listener(restart_clock)
        jax.block_until_ready(svi.run(key, steps, init_state=state, progress_bar=False, **batch))
        assert clocks, "JAX did not report compiling the loop"
        tick()
    else:
        state = svi.init(key, **batch)
        update = jax.jit(svi.update) if how == "jitted loop" else svi.update
        for _ in range(steps + 1):
            state, _ = jax.block_until_ready(update(state, **wide.random_batch(data, rng)))
            tick()
    wall, cpu = np.subtract(clocks[-1], clocks[0]) / steps
    yield {"step_s": float(wall), "step_cpu_s": float(cpu)}


def factors(session: Session) -> None:
    latents, rank = session.size(1_000_000, 100_000), 64
    contenders = {
        "stock": {"who": "stock", "how": "jitted loop", "steps": 5},
        # Its `scan` begins with a copy of the state, which many steps make negligible.
        "stock's run": {"who": "stock", "how": "run", "steps": session.size(40, 10)},
        "ours": {"who": "ours", "how": "run", "steps": 20},
        "factored": {"who": "factored", "how": "run", "steps": 10},
    }
    results = session.measure("variational:low_rank", contenders, latents=latents, rank=rank)
    for name, result in results.items():
        size, target = result.net * MiB / (4 * latents * rank), {"ours": 4, "factored": 2.5}
        what = f"D = {latents:,}, rank 64, {name}"
        session.judge(f"{what}: net peak, in factors", size, target.get(name))
        session.judge(f"{what}: seconds a step", result.extra["step_s"])
        session.judge(f"{what}: CPU seconds a step", result.extra["step_cpu_s"])
    for clock, field, target in (("CPU", "step_cpu_s", 0.4), ("wall", "step_s", None)):
        ours, jitted, run = (results[n].extra[field] for n in ("ours", "stock", "stock's run"))
        what = f"the same: {clock} time of a step"
        session.judge(f"{what} / stock's quickest", ours / min(jitted, run), target)
        session.judge(f"{what} / stock jitted", ours / jitted, target)
        session.judge(f"{what} / stock's run without a bar", ours / run)


def small_loop(folder: Path, who: str, how: str, steps: int) -> Iterator[Any]:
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
    update = jax.jit(svi.update) if how == "jitted loop" else svi.update
    yield
    state = svi.init(jax.random.key(0), *batches[0])
    state, loss = jax.block_until_ready(update(state, *batches[0]))
    began = time.perf_counter()
    for batch in batches[1:]:
        state, loss = update(state, *batch)
    yield {"loss": float(loss), "step_s": (time.perf_counter() - began) / steps}


def _compare_loops(
    session: Session, model: str, results: dict[str, Result], least_speedup: float
) -> None:
    step = {name: result.extra["step_s"] for name, result in results.items()}
    for name, result in results.items():
        session.judge(f"{model}, {name}: ms a step", 1000 * step[name])
        session.judge(f"{model}, {name}: peak, GiB", result.peak / 1024)
    what = f"{model}: a step of the plain loop"
    speedup = step["stock"] / step["ours"]
    session.judge(f"{what}, stock's time / ours", speedup, at_least=least_speedup)
    session.judge(f"{what}, jitted stock's time / ours", step["stock, jitted"] / step["ours"])


def updates(session: Session) -> None:
    loops = {
        "stock": {"who": "stock", "how": "loop"},
        "stock, jitted": {"who": "stock", "how": "jitted loop"},
        "ours": {"who": "ours", "how": "loop"},
    }
    results = session.measure("variational:small_loop", loops, steps=session.size(300, 30))
    _compare_loops(session, "a small model", results, 3)
    gap = abs(results["ours"].extra["loss"] / results["stock"].extra["loss"] - 1)
    session.judge("a small model: relative difference of the last loss", gap, 1e-4)

    loops = {name: {**own, "steps": 3 if name == "stock" else 30} for name, own in loops.items()}
    latents = session.size(2_198_596, 100_000)
    results = session.measure("variational:low_rank", loops, latents=latents, rank=30)
    _compare_loops(session, "wide", results, 5)


def wide_script(folder: Path, latents: int, steps: int) -> Iterator[Any]:
    from examples import wide

    data = wide.make_data(latents)
    yield
    assert np.isfinite(wide.fit(data, steps)["effect"]).all()


def reparameterised(folder: Path, latents: int) -> Iterator[Any]:
    import jax
    import numpyro
    from numpyro.infer.reparam import NeuTraReparam

    from examples import wide
    from numpyro_lowmem import AutoLowRank, LowMemMCMC, LowMemSVI

    data = wide.make_data(latents)
    data |= wide.sizes(data)
    yield
    guide = AutoLowRank(wide.model, rank=16)
    svi = LowMemSVI(wide.model, guide, numpyro.optim.Adam(0.01), numpyro.infer.Trace_ELBO())
    neutra = NeuTraReparam(guide, svi.run(jax.random.key(0), 200, **data).params)
    kernel = numpyro.infer.NUTS(neutra.reparam(wide.model), max_tree_depth=4)
    mcmc = LowMemMCMC(kernel, num_warmup=50, num_samples=50)
    mcmc.run(jax.random.key(1), **data)
    assert np.isfinite(
        neutra.transform_sample(mcmc.get_samples()["auto_shared_latent"])["effect"]
    ).all()


def wide(session: Session) -> None:
    steps = session.size(1000 // session.shorten, 10)
    script = {"the script": {"latents": session.size(2_198_596, 100_000), "steps": steps}}
    (result,) = session.measure("variational:wide_script", script).values()
    session.judge(f"wide, {steps:,} steps and quantiles: peak, GiB", result.peak / 1024, 2.5)
    contender = {"NeuTra": {"latents": session.size(100_000, 10_000)}}
    (result,) = session.measure("variational:reparameterised", contender).values()
    session.judge("NeuTra with NUTS, rank 16: peak, GiB", result.peak / 1024, 1.5)


def fit(
    folder: Path, who: str, workload: str, size: int, steps: int, has_bar: bool
) -> Iterator[Any]:
    import jax
    import numpyro
    from numpyro.infer import SVI, Trace_ELBO, autoguide

    from examples import coins, spectrum
    from numpyro_lowmem import LowMemSVI

    if workload == "coins":
        model, guide, data = coins.model, coins.guide, (size, jax.device_put(coins.make_data(size)))
    else:
        model, data = spectrum.model, jax.block_until_ready(spectrum.make_data(size))
        guide = autoguide.AutoMultivariateNormal(model)
    svi = (LowMemSVI if who == "ours" else SVI)(
        model, guide, numpyro.optim.Adam(0.005), Trace_ELBO()
    )
    yield
    svi.run(jax.random.key(0), steps, *data, progress_bar=has_bar).losses.block_until_ready()


def fits(session: Session) -> None:
    """Compare `run` on guides that are not low-rank. Suite `factors` has the low-rank guide."""
    ways = {"stock": {"who": "stock", "has_bar": False}, "ours": {"who": "ours", "has_bar": True}}
    with_bar = {"stock, defaults": {"who": "stock", "has_bar": True}}
    for workload, others, size, steps in (
        ("spectrum", with_bar, session.size(2500, 500), session.size(5000, 500)),
        ("coins", {}, session.size(100_000, 5000), session.size(10_000 // session.shorten, 100)),
    ):
        settings = {"workload": workload, "size": size, "steps": steps}
        results = session.measure("variational:fit", others | ways, **settings)
        what, ours = f"{workload}, {steps:,} steps of SVI", results["ours"].wall
        session.judge_costs(what, results)
        session.judge(f"{what}: time / stock without a bar", ours / results["stock"].wall, 1.05)
        for name in others:
            speedup = results[name].wall / ours
            session.judge(f"{what}: stock's time with its bar / ours", speedup, at_least=10)


def mapped(folder: Path, rows: int, budget: int) -> Iterator[Any]:
    """A linear regression, whose exact posterior is what a full-batch fit converges to."""
    import jax
    import numpyro
    import numpyro.distributions as dist
    import optax

    from numpyro_lowmem import AutoLowRank, LowMemSVI, options

    rng, width = np.random.default_rng(0), 15
    table = np.lib.format.open_memmap(folder / "data.npy", "w+", np.float32, (rows, width + 1))
    precision, moment = np.eye(width), np.zeros(width)
    for start in range(0, rows, 100_000):
        x = rng.normal(size=(min(100_000, rows - start), width))
        y = x.sum(1) + 30 * rng.normal(size=len(x))
        table[start : start + len(x)] = np.column_stack([x, y])
        precision, moment = precision + x.T @ x / 900, moment + x.T @ y / 900
    mean, std = np.linalg.solve(precision, moment), np.sqrt(np.diag(np.linalg.inv(precision)))

    def model(table: Any) -> None:
        weights = numpyro.sample("weights", dist.Normal().expand([width]).to_event())
        numpyro.sample("y", dist.Normal(table[:, :-1] @ weights, 30), obs=table[:, -1])

    def allocated() -> float:
        info = psutil.Process().memory_info()
        return (info.rss - info.shared) / MiB  # the map's own pages are cache

    steps, sizes = 6000, []
    guide, schedule = AutoLowRank(model, rank=1), optax.cosine_decay_schedule(0.02, steps)
    svi = LowMemSVI(model, guide, optax.adam(schedule), numpyro.infer.Trace_ELBO(4))
    yield
    with options(memory_budget=budget):
        result = svi.fit(
            jax.random.key(0),
            steps,
            batches=(table,),
            batch_size=rows // 200,
            callback=lambda progress: sizes.append(allocated()),
        )
    posterior = guide.get_posterior(result.params)
    yield {
        "growth": max(sizes) / max(sizes[:6]),
        "mean_error": float(np.max(np.abs(posterior.mean - mean) / std)),
        "std_error": float(np.max(np.abs(np.sqrt(posterior.variance) / std - 1))),
    }


def minibatches(session: Session) -> None:
    rows = session.size(2_000_000, 200_000)
    contender = {"ours": {"rows": rows, "budget": rows * 16 * 4 // 10}}
    (result,) = session.measure("variational:mapped", contender).values()
    for what, name, target in (
        ("allocated memory at its most / in the first tenth", "growth", 1.05),
        ("worst mean, in posterior standard deviations", "mean_error", 0.5),
        ("worst standard deviation, relative error", "std_error", 0.2),
    ):
        session.judge(f"memory map: {what}", result.extra[name], target)


def final_losses(folder: Path, who: str, target: str, steps: int) -> Iterator[Any]:
    import jax
    import numpyro
    import numpyro.distributions as dist

    rng = np.random.default_rng(0)
    loadings, scale = rng.normal(size=(60, 4)), np.exp(rng.normal(size=60) / 2)
    group, x = rng.integers(40, size=400), rng.normal(1, 1, 400)
    y = 1 + 2 * x + rng.normal(size=40)[group] + rng.normal(size=400)

    def gaussian() -> None:
        numpyro.sample(
            "x", dist.LowRankMultivariateNormal(scale, loadings * scale[:, None], scale**2)
        )

    def hierarchical() -> None:
        level, slope = numpyro.sample("fixed", dist.Normal(0, 5).expand([2]).to_event())
        spread, noise = numpyro.sample("scales", dist.HalfNormal(2).expand([2]).to_event())
        effect = numpyro.sample("effect", dist.Normal(0, spread).expand([40]).to_event())
        numpyro.sample("y", dist.Normal(level + slope * x + effect[group], noise), obs=y)

    model = {"gaussian": gaussian, "hierarchical": hierarchical}[target]
    svi_class, guide_class = _classes(who)
    warnings.simplefilter("error")
    yield
    guide, losses = guide_class(model, rank=4), []
    schedule = lambda step: 0.03 * 0.01 ** (step / steps)  # noqa: E731
    svi = svi_class(model, guide, _optimiser(who, schedule), numpyro.infer.Trace_ELBO())
    judge = jax.jit(
        lambda p: numpyro.infer.Trace_ELBO(5000).loss(jax.random.key(9), p, model, guide)
    )
    for seed in range(5):
        losses.append(float(judge(svi.run(jax.random.key(seed), steps, progress_bar=False).params)))
    yield {"losses": [round(loss, 3) for loss in losses]}


def convergence(session: Session) -> None:
    steps = session.size(10_000, 2000)
    contenders = {who: {"who": who, "steps": steps} for who in ("stock", "ours")}
    contenders["factored"] = {"who": "factored", "steps": 2 * steps}
    for target in ("gaussian", "hierarchical"):
        results = session.measure("variational:final_losses", contenders, target=target)
        stock = results["stock"].extra["losses"]
        for who in ("ours", "factored"):
            gap = (np.mean(results[who].extra["losses"]) - np.mean(stock)) / np.ptp(stock)
            session.judge(
                f"{target}, {who}: mean final loss above stock's / its range", float(gap), 1
            )
