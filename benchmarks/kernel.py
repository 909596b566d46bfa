"""`LowRankNUTS`'s time and memory on models with very many latents, and on a second fit."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .child import peak_rss
from .harness import Session

# The posterior's variance along each of five directions, relative to the rest.
_VARIANCES = (1e-3, 1e-2, 100.0, 400.0, 1000.0)


def gaussian(folder: Path, kernel: str, latents: int, warmup: int, draws: int) -> Iterator[Any]:
    """One chain that keeps only its running moments, so that the peak is the kernel's."""
    import jax
    import numpyro
    import numpyro.distributions as dist

    from numpyro_lowmem import LowMemMCMC, LowRankNUTS

    widths = np.linspace(0.5, 2, latents, dtype=np.float32)

    def model() -> None:
        numpyro.sample("x", dist.Normal(0, widths))

    sampler = {"ours": LowRankNUTS, "stock": numpyro.infer.NUTS}[kernel](model, max_tree_depth=7)
    size = {"num_warmup": warmup, "num_samples": draws, "progress_bar": False}
    mcmc = LowMemMCMC(sampler, collect_fields={"z.x": "moments"}, **size)
    yield
    mcmc.run(jax.random.key(0))
    began, figures = time.perf_counter(), {"peak_until_then": peak_rss()}
    figures["leapfrog_ms"] = 1000 / mcmc.timing.gradients_per_second
    states = {"sampling": mcmc.last_state, "warmup": sampler.init(jax.random.key(0), warmup)}
    for phase, state in states.items():
        step = jax.jit(lambda state: sampler.sample(state, (), {})).lower(state).compile()
        figures[f"vectors_{phase}"] = step.memory_analysis().temp_size_in_bytes / widths.nbytes
    yield {**figures, "untimed_s": time.perf_counter() - began}


def _leapfrog(session: Session) -> None:
    contenders = {name: {"kernel": name} for name in ("ours", "stock")}
    size = {"latents": session.size(1_000_000, 200_000), "warmup": 30, "draws": 20}
    ours, stock = session.measure("kernel:gaussian", contenders, **size).values()
    ratio = ours.extra["leapfrog_ms"] / stock.extra["leapfrog_ms"]
    session.judge("a million latents: time of a leapfrog / stock's", ratio, 0.45)
    vectors = max(ours.extra["vectors_sampling"], ours.extra["vectors_warmup"])
    session.judge("a million latents: temporary vectors, in warmup or sampling", vectors, 16)
    session.judge("a million latents: net peak / stock's", ours.net / stock.net, 1)


def five_correlations(folder: Path, latents: int, rank: int, draws: int) -> Iterator[Any]:
    """Four chains to a store, and a summary of every latent."""
    import jax
    import numpyro
    import numpyro.distributions as dist

    from numpyro_lowmem import LowMemMCMC, LowRankNUTS, summary

    rng, variances = np.random.default_rng(0), np.float32(_VARIANCES)
    widths = np.exp(rng.uniform(-1, 1, latents)).astype(np.float32)
    directions = np.linalg.qr(rng.normal(size=(latents, len(variances))))[0].T.astype(np.float32)

    def model() -> None:
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (latents,)))
        along = numpyro.deterministic("along", directions @ (x / widths))
        rest = x / widths - along @ directions
        numpyro.factor("density", -((rest**2).sum() + (along**2 / variances).sum()) / 2)

    size = {"num_warmup": 400, "num_samples": draws, "num_chains": 4}
    mcmc = LowMemMCMC(LowRankNUTS(model, rank=rank), store=folder / "run.zarr", **size)
    yield
    mcmc.run(jax.random.key(0))
    began, figures = time.perf_counter(), {"peak_until_then": peak_rss()}
    table = summary(mcmc)
    yield {
        **figures,
        "r_hat": float(max(site["r_hat"].max() for site in table.values())),
        "least_ess": float(min(site["n_eff"].min() for site in table.values())),
        "widths_off": float(np.abs(table["along"]["std"] / np.sqrt(variances) - 1).max()),
        "gradients": mcmc.timing.gradients,
        "untimed_s": time.perf_counter() - began,
    }


def _correlated(session: Session) -> None:
    size = {"latents": session.size(100_000, 2000), "draws": session.size(1000, 200)}
    (ours,) = session.measure("kernel:five_correlations", {"ours": {"rank": 8}}, 1, **size).values()
    session.judge("five correlations: worst R-hat", ours.extra["r_hat"], 1.01)
    session.judge("five correlations: least ESS", ours.extra["least_ess"], at_least=400)
    session.judge("five correlations: worst error in their widths", ours.extra["widths_off"], 0.1)
    session.judge("five correlations: net peak, MiB", ours.net, 512)


def two_fits(folder: Path, rows: int) -> Iterator[Any]:
    """A regression with 26 latents, and then another with a new model, kernel, driver and data."""
    import jax
    import numpyro
    import numpyro.distributions as dist

    from numpyro_lowmem import LowMemMCMC, LowRankNUTS

    compiled: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, *_, **__: compiled.append(name)
    )

    def fit(seed: int) -> float:
        def model(x: Any, y: Any) -> None:
            weights = numpyro.sample("weights", dist.Normal().expand([x.shape[1]]).to_event())
            noise = numpyro.sample("noise", dist.HalfNormal())
            numpyro.sample("y", dist.Normal(x @ weights, noise), obs=y)

        rng = np.random.default_rng(seed)
        x = rng.normal(size=(rows, 25))
        y = x @ rng.normal(size=25) + rng.normal(size=rows)
        compiled.clear()
        began, size = time.perf_counter(), {"num_warmup": 400, "num_samples": 200, "num_chains": 4}
        mcmc = LowMemMCMC(LowRankNUTS(model), progress_bar=False, **size)
        mcmc.run(jax.random.key(seed), x, y)
        jax.block_until_ready(mcmc.get_samples())
        return time.perf_counter() - began

    yield
    first, second = fit(0), fit(1)
    count = sum(name.endswith("backend_compile_duration") for name in compiled)
    yield {"first_s": first, "second_s": second, "compilations": count}


def _second_fit(session: Session) -> None:
    (ours,) = session.measure("kernel:two_fits", {"ours": {"rows": 1000}}).values()
    ratio = ours.extra["second_s"] / ours.extra["first_s"]
    session.judge("a second fit: time / the first's", ratio, 0.25)
    session.judge("a second fit: compilations", ours.extra["compilations"], 0)


def suite(session: Session) -> None:
    parts = {"million": _leapfrog, "correlations": _correlated, "second-fit": _second_fit}
    for name in filter(session.wants, parts):
        parts[name](session)
