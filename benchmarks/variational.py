"""`LowMemSVI` and `AutoLowRank` against stock. A *factor* is D × rank floats."""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from .harness import MiB, Session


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
    """*wide*, by `run` on one batch or by a plain loop. Steps are timed without compilation."""
    import jax
    from numpyro.infer import Trace_ELBO

    from examples import wide
    from numpyro_lowmem._svi.loop import Loop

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
        advance, marks = Loop.advance, []

        def timed(loop: Loop, *args: Any) -> Any:
            result = advance(loop, *args)
            tick()
            marks.append(loop.step)
            return result

        Loop.advance = timed
        svi.run(key, steps, **batch)
        steps -= marks[0]
    else:
        state = svi.init(key, **batch)
        update = jax.jit(svi.update) if how == "run" else svi.update
        for _ in range(steps + 1):
            state, _ = jax.block_until_ready(update(state, **wide.random_batch(data, rng)))
            tick()
    wall, cpu = np.subtract(clocks[-1], clocks[0]) / steps
    yield {"step_s": float(wall), "step_cpu_s": float(cpu)}


def factors(session: Session) -> None:
    latents, rank = session.size(1_000_000, 100_000), 64
    contenders = {"stock": {"who": "stock", "steps": 5}, "ours": {"who": "ours", "steps": 20}}
    contenders["factored"] = {"who": "factored", "steps": 10}
    results = session.measure(
        "variational:low_rank", contenders, latents=latents, rank=rank, how="run"
    )
    for name, target in (("stock", None), ("ours", 4), ("factored", 2.5)):
        size = results[name].net * MiB / (4 * latents * rank)
        session.judge(f"D = {latents:,}, rank 64, {name}: net peak, in factors", size, target)
    ratio = results["ours"].extra["step_cpu_s"] / results["stock"].extra["step_cpu_s"]
    session.judge("the same: CPU time of a step / stock jitted", ratio, 0.4)


def wide_script(folder: Path, latents: int, steps: int) -> Iterator[Any]:
    from examples import wide

    data = wide.make_data(latents)
    yield
    assert np.isfinite(wide.fit(data, steps)["effect"]).all()


def wide(session: Session) -> None:
    latents = session.size(2_198_596, 100_000)
    loops = {"stock": {"who": "stock", "steps": 3}, "ours": {"who": "ours", "steps": 30}}
    results = session.measure("variational:low_rank", loops, latents=latents, rank=30, how="loop")
    speedup = results["stock"].extra["step_s"] / results["ours"].extra["step_s"]
    session.judge("wide: a step of the plain loop, stock's time / ours", speedup, at_least=5)
    script = {
        "the script": {
            "latents": latents,
            "steps": (steps := session.size(1000 // session.shorten, 10)),
        }
    }
    (result,) = session.measure("variational:wide_script", script).values()
    session.judge(f"wide, {steps:,} steps and quantiles: peak, GiB", result.peak / 1024, 2.5)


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


def neutra(session: Session) -> None:
    contender = {"ours": {"latents": session.size(100_000, 10_000)}}
    (result,) = session.measure("variational:reparameterised", contender).values()
    session.judge("NeuTra with NUTS, rank 16: peak, GiB", result.peak / 1024, 1.5)


def dense(folder: Path, who: str, length: int, steps: int) -> Iterator[Any]:
    import jax
    from numpyro.infer import Trace_ELBO, autoguide

    from examples import spectrum

    data = jax.block_until_ready(spectrum.make_data(length))
    guide = autoguide.AutoMultivariateNormal(spectrum.model)
    svi = _classes(who)[0](spectrum.model, guide, _optimiser(who, 0.005), Trace_ELBO())
    yield
    yield {"loss": float(svi.run(jax.random.key(0), steps, *data).losses[-100:].mean())}


def spectrum(session: Session) -> None:
    size = {"length": session.size(2500, 500), "steps": session.size(5000, 500)}
    results = session.measure(
        "variational:dense", {w: {"who": w} for w in ("stock", "ours")}, **size
    )
    speedup = results["stock"].wall / results["ours"].wall
    session.judge("spectrum: run, stock's time / ours", speedup, at_least=10)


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
