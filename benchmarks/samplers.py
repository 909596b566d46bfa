"""Four chains of one model by any NUTS, with every gradient counted.

`LowRankNUTS` gets 400 steps of warmup, and each peer its own default. All get NumPyro's log
density. Stock's NUTS runs under `LowMemMCMC`, where it makes stock's draws on both cores.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.infer import NUTS
from numpyro.infer.util import initialize_model

import numpyro_lowmem

from .peers import for_nutpie

CHAINS = 4
KERNELS: dict[str, tuple[Callable[..., Any], int]] = {
    "ours": (numpyro_lowmem.LowRankNUTS, 400),
    "ours, rank 0": (functools.partial(numpyro_lowmem.LowRankNUTS, rank=0), 400),
    "ours, as written": (functools.partial(numpyro_lowmem.LowRankNUTS, reparam=False), 400),
    "stock": (NUTS, 1000),
    "stock, 400": (NUTS, 400),
    "stock, dense": (functools.partial(NUTS, dense_mass=True), 1000),
}
"""What makes each kernel of a model, and its steps of warmup."""
ADAPTATIONS = {"nutpie": "diag", "nutpie, low rank": "low_rank"}


class Sampled(NamedTuple):
    draws: dict[str, np.ndarray]
    """Of every site, by chain."""
    latents: list[str]
    gradients: int
    """Those of warmup too."""
    divergences: int


def sample(sampler: str, model: Any, data: dict[str, Any], seed: int, draws: int) -> Sampled:
    if sampler in ADAPTATIONS:
        return _nutpie(sampler, model, data, seed, draws)
    if sampler == "blackjax, low rank":
        return _blackjax(model, data, seed, draws)
    mcmc = mcmc_of(sampler, model, draws)
    mcmc.run(jax.random.key(seed), **data)
    divergences = int(mcmc.get_extra_fields()["diverging"].sum())
    return Sampled(mcmc.to_numpy(True), list(mcmc.last_state.z), mcmc.timing.gradients, divergences)


def mcmc_of(sampler: str, model: Any, draws: int, **settings: Any) -> Any:
    kernel, warmup = KERNELS[sampler]
    size = {"num_warmup": warmup, "num_samples": draws, "num_chains": CHAINS}
    return numpyro_lowmem.LowMemMCMC(kernel(model), progress_bar=False, **size, **settings)


def start_nutpie(
    sampler: str, model: Any, data: dict[str, Any], seed: int, draws: int
) -> tuple[Any, list[str]]:
    """The sampler, at work in the background, and the latents. All its chains advance together."""
    import nutpie

    found = initialize_model(jax.random.key(seed), model, model_kwargs=data)
    running = nutpie.sample(
        for_nutpie(found.potential_fn, found.postprocess_fn, found.param_info.z),
        draws=draws,
        chains=CHAINS,
        cores=CHAINS,
        seed=seed,
        adaptation=ADAPTATIONS[sampler],
        progress_bar=False,
        blocking=False,
    )
    return running, list(found.param_info.z)


def least_ess(draws: dict[str, Any], latents: list[str]) -> dict[str, float]:
    """The least bulk and tail effective sample size of any element of a latent."""
    table = numpyro_lowmem.summary({name: draws[name] for name in latents}, rank_normalized=True)
    return {
        kind: float(min(np.min(np.nan_to_num(site[f"ess_{kind}"])) for site in table.values()))
        for kind in ("bulk", "tail")
    }


def _nutpie(*settings: Any) -> Sampled:
    running, latents = start_nutpie(*settings)
    trace = running.wait()
    steps = (trace[f"{phase}sample_stats"]["n_steps"].sum() for phase in ("warmup_", ""))
    return Sampled(
        {name: site.values for name, site in trace["posterior"].data_vars.items()},
        latents,
        int(sum(steps)),
        int(trace["sample_stats"]["diverging"].sum()),
    )


def _blackjax(model: Any, data: dict[str, Any], seed: int, draws: int) -> Sampled:
    """With its low-rank adaptation."""
    import blackjax

    keys = jax.random.split(jax.random.key(seed), (2, CHAINS))
    found = initialize_model(keys[0], model, model_kwargs=data)

    def log_density(position: Any) -> Any:
        return -found.potential_fn(position)

    @jax.jit
    def chain(key: Any, start: Any) -> Any:
        warmup_key, key = jax.random.split(key)
        adaptation = blackjax.window_adaptation_low_rank(blackjax.nuts, log_density)
        (state, tuned), warmup = adaptation.run(warmup_key, start)
        step = blackjax.nuts(log_density, **tuned).step

        def one(state: Any, key: Any) -> Any:
            state, info = step(key, state)
            sites = found.postprocess_fn(state.position)
            return state, (sites, info.num_integration_steps, info.is_divergent)

        sites, steps, divergent = jax.lax.scan(one, state, jax.random.split(key, draws))[1]
        return sites, steps.sum() + warmup.info.num_integration_steps.sum(), divergent.sum()

    starts = found.param_info.z
    chains = [chain(keys[1, c], {n: x[c] for n, x in starts.items()}) for c in range(CHAINS)]
    sites, steps, divergences = jax.tree.map(lambda *parts: np.stack(parts), *chains)
    return Sampled(sites, list(starts), int(steps.sum()), int(divergences.sum()))
