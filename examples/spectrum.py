"""A dense constant covariance: SVI in a hand-written loop, then NUTS under NeuTra.

It is a stock NumPyro script but for its imports. `svi.fit(key, steps, keep_best=True)` would do
what its loop does.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_lowmem.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro_lowmem.infer.autoguide import AutoMultivariateNormal
from numpyro_lowmem.infer.reparam import NeuTraReparam

PARAMETERS = 16


def spectrum(theta: Any, length: int) -> jax.Array:
    waves = jnp.cos(jnp.pi * jnp.linspace(0, 1, length)[:, None] * jnp.arange(PARAMETERS))
    return jnp.exp(waves @ theta / 8)


def make_data(length: int) -> tuple[jax.Array, jax.Array]:
    rng, lags = np.random.default_rng(0), np.arange(length, dtype=np.float32)
    covariance = 0.01 * 0.5 ** np.abs(lags[:, None] - lags)
    noise = np.linalg.cholesky(covariance) @ rng.normal(size=length)
    return jnp.asarray(covariance), spectrum(rng.normal(size=PARAMETERS), length) + noise


def model(covariance: jax.Array, observed: jax.Array) -> None:
    theta = numpyro.sample("theta", dist.Normal(0, 1).expand([PARAMETERS]).to_event())
    mean = spectrum(theta, len(observed))
    numpyro.sample("observed", dist.MultivariateNormal(mean, covariance), obs=observed)


def main(length: int, steps: int, warmup: int, draws: int) -> None:
    data = make_data(length)
    guide = AutoMultivariateNormal(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.005), Trace_ELBO())

    def step(_: Any, carry: Any) -> Any:
        state, best, lowest = carry
        new, loss = svi.update(state, *data)
        best = jax.lax.cond(loss < lowest, lambda: state, lambda: best)
        return new, best, jnp.minimum(loss, lowest)

    state = svi.init(jax.random.key(0), *data)
    _, best, _ = jax.lax.fori_loop(0, steps, step, (state, state, jnp.inf))

    neutra = NeuTraReparam(guide, svi.get_params(best))
    kernel = NUTS(neutra.reparam(model), dense_mass=True, max_tree_depth=5)
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws)
    mcmc.run(jax.random.key(1), *data)
    theta = neutra.transform_sample(mcmc.get_samples()["auto_shared_latent"])["theta"]
    print("mean", theta.mean(0), "std", theta.std(0), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"length": 2500, "steps": 5000, "warmup": 1000, "draws": 8000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    main(**vars(parser.parse_args()))
