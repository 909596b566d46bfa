"""Many coins, each with its own fairness: fit on one device, and predict within its memory.

It is a stock NumPyro script but for its imports. With `JAX_PLATFORMS=cpu,cuda` and
`--platform gpu`, the CPU is JAX's default and only the data is put on the GPU.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_lowmem.infer import SVI, Predictive, Trace_ELBO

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


def main(coins: int, steps: int, draws: int, platform: str | None) -> tuple[dict, Predictive]:
    flips = jax.device_put(make_data(coins), jax.devices(platform)[-1])
    svi = SVI(model, guide, numpyro.optim.Adam(0.005), Trace_ELBO())
    params = svi.run(jax.random.key(0), steps, coins, flips).params
    predictive = Predictive(model, guide=guide, params=params, num_samples=draws)
    heads = predictive(jax.random.key(1), coins)["heads"]
    print(f"Fitted on {params['alpha'].device}.")
    print(f"Predicted {heads.shape}, with mean {heads.mean():.3f}.")
    return params, predictive


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"coins": 100_000, "steps": 10_000, "draws": 2000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--platform", help="where the data goes; by default, JAX's own choice")
    main(**vars(parser.parse_args()))
