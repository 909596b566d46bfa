"""Four chains of one model by any NUTS, with every gradient counted.

`LowRankNUTS` gets 400 steps of warmup, and each peer its own default. All get NumPyro's log density
in float32. Stock's NUTS runs under `LowMemMCMC`, where it makes stock's draws on both cores.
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


class Sampled(NamedTuple):
    draws: dict[str, np.ndarray]
    """Of every site, by chain."""
    latents: list[str]
    gradients: int
    """Those of warmup too."""
    divergences: int


def by_kernel(kernel: Any, warmup: int, data: dict[str, Any], seed: int, draws: int) -> Sampled:
    mcmc = numpyro_lowmem.LowMemMCMC(
        kernel, num_warmup=warmup, num_samples=draws, num_chains=CHAINS, progress_bar=False
    )
    mcmc.run(jax.random.key(seed), **data)
    divergences = int(mcmc.get_extra_fields()["diverging"].sum())
    return Sampled(mcmc.to_numpy(True), list(mcmc.last_state.z), mcmc.timing.gradients, divergences)


def ours(model: Any, *call: Any, rank: int | None = None) -> Sampled:
    return by_kernel(numpyro_lowmem.LowRankNUTS(model, rank=rank), 400, *call)


def stock(model: Any, *call: Any, warmup: int = 1000, dense_mass: bool = False) -> Sampled:
    return by_kernel(NUTS(model, dense_mass=dense_mass), warmup, *call)


def nutpie(model: Any, data: dict[str, Any], seed: int, draws: int, adaptation: str) -> Sampled:
    import nutpie

    found = initialize_model(jax.random.key(seed), model, model_kwargs=data)
    trace = nutpie.sample(
        for_nutpie(found.potential_fn, found.postprocess_fn, found.param_info.z),
        draws=draws,
        chains=CHAINS,
        seed=seed,
        adaptation=adaptation,
        progress_bar=False,
    )
    steps = (trace[f"{phase}sample_stats"]["n_steps"].sum() for phase in ("warmup_", ""))
    return Sampled(
        {name: site.values for name, site in trace["posterior"].data_vars.items()},
        list(found.param_info.z),
        int(sum(steps)),
        int(trace["sample_stats"]["diverging"].sum()),
    )


def blackjax(model: Any, data: dict[str, Any], seed: int, draws: int) -> Sampled:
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


SAMPLERS: dict[str, Callable[..., Sampled]] = {
    "ours": ours,
    "ours, rank 0": functools.partial(ours, rank=0),
    "stock": stock,
    "stock, 400": functools.partial(stock, warmup=400),
    "stock, dense": functools.partial(stock, dense_mass=True),
    "nutpie": functools.partial(nutpie, adaptation="diag"),
    "nutpie, low rank": functools.partial(nutpie, adaptation="low_rank"),
    "blackjax, low rank": blackjax,
}
"""Each takes a model, its keyword arguments, a seed and the draws of a chain."""
