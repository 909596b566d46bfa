"""The calls that the fault campaign kills. Each starts its store, or resumes it."""

from typing import Any, NamedTuple

import numpy as np

WARMUP, DRAWS, BLOCK, STEPS = 150, 200, 8, 400


class Setup(NamedTuple):
    """The kind of call that is killed."""

    method: str = "sequential"
    """A chain method, or "predict" or "fit"."""
    low_rank: bool = False
    part_bytes: int = 0
    """If given, a checkpoint that is larger than this goes to a bucket in parts."""
    lock_files: bool = False


def work(store: str, setup: Setup) -> float:
    """Returns the seconds from the first step to the end."""
    from numpyro_lowmem._store import lease, records

    where: dict[str, Any] = {"store": store, "if_exists": "resume"}
    if setup.part_bytes:
        records.PART_BYTES = setup.part_bytes
    if setup.lock_files:
        where["store"] = {"driver": "file", "path": store, "file_io_locking": {"mode": "lockfile"}}
        lease.LEASE_SECONDS = 0.5  # for which each dead lock is watched
    timing = {"predict": _predict, "fit": _fit}.get(setup.method, _sample)(setup, **where).timing
    return timing.total - timing.setup - timing.compiling


def _model() -> None:
    import numpyro
    import numpyro.distributions as dist

    scale = numpyro.sample("scale", dist.LogNormal())
    x = numpyro.sample("x", dist.Normal().expand([20]))
    numpyro.deterministic("large", scale * np.linspace(0, 1, 500)[:, None] * x)
    numpyro.deterministic("summed", scale * x)


def _sample(setup: Setup, **where: Any) -> Any:
    import jax
    from numpyro.infer import NUTS

    from numpyro_lowmem import LowMemMCMC, LowRankNUTS

    mcmc = LowMemMCMC(
        (LowRankNUTS if setup.low_rank else NUTS)(_model, max_tree_depth=4),
        num_warmup=WARMUP,
        num_samples=DRAWS,
        num_chains=2,
        chain_method=setup.method,
        progress_bar=False,
        collect_fields={"z.summed": "moments"},
        block_size=BLOCK,
        callback=lambda progress: False,  # commits after every block of warmup too
        **where,
    )
    mcmc.run(jax.random.key(0))
    return mcmc


def _predict(setup: Setup, **where: Any) -> Any:
    import jax

    from numpyro_lowmem import BatchedPredictive

    predictive = BatchedPredictive(
        _model,
        {"scale": np.linspace(1, 2, 2 * DRAWS, dtype="f4").reshape(2, DRAWS)},
        batch_ndims=2,
        collect_fields={"summed": "moments"},
        memory_budget="3MB",  # for blocks of about eight draws
        **where,
    )
    predictive(jax.random.key(0))
    return predictive


def _fit(setup: Setup, **where: Any) -> Any:
    import jax
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import Trace_ELBO

    from numpyro_lowmem import AutoLowRank, LowMemSVI

    def regression(x: Any, y: Any) -> None:
        weights = numpyro.sample("weights", dist.Normal().expand([20]).to_event())
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", dist.Normal(x @ weights), obs=y)

    x = np.random.default_rng(0).standard_normal((1000, 20), np.float32)
    guide = AutoLowRank(regression, rank=3)
    svi = LowMemSVI(regression, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
    svi.fit(
        jax.random.key(0),
        STEPS,
        batches={"x": x, "y": x[:, 0]},
        batch_size=64,
        keep_best=True,
        callback=lambda progress: False,
        callback_every=5,
        progress_bar=False,
        **where,
    )
    return svi
