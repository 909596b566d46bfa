"""Many coins, each with its own fairness: fit on one device, and predict within its memory."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

FLIPS = 10


def make_data(coins: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    return (rng.random((FLIPS, coins)) < rng.beta(10, 10, coins)).astype(np.float32)


def model(coins: int, flips: jax.Array | None = None) -> None:
    with numpyro.plate("coins", coins):
        fairness = numpyro.sample("fairness", dist.Beta(10, 10))
        with numpyro.plate("flips", FLIPS):
            numpyro.sample("heads", dist.Bernoulli(fairness), obs=flips)


def guide(coins: int, flips: jax.Array | None = None) -> None:
    alpha = numpyro.param("alpha", jnp.full(coins, 15.0), constraint=dist.constraints.positive)
    beta = numpyro.param("beta", jnp.full(coins, 15.0), constraint=dist.constraints.positive)
    with numpyro.plate("coins", coins):
        numpyro.sample("fairness", dist.Beta(alpha, beta))
