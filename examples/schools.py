"""Eight schools, stored and resumable. Stop it at any moment and run it again.

The data are from Rubin (1981), "Estimation in parallel randomized experiments".
"""

import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import NUTS

EFFECT = np.array([28, 8, -3, 7, -1, 1, 18, 12], np.float32)
ERROR = np.array([15, 10, 16, 11, 9, 11, 10, 18], np.float32)


def model(error: np.ndarray, effect: np.ndarray | None = None) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(error)):
        theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("eta", dist.Normal()))
        numpyro.sample("effect", dist.Normal(theta, error), obs=effect)


def main() -> None:
    from numpyro_lowmem import LowMemMCMC

    mcmc = LowMemMCMC(
        NUTS(model),
        num_warmup=1000,
        num_samples=10_000,
        num_chains=4,
        store=sys.argv[1] if len(sys.argv) > 1 else "schools.zarr",
        if_exists="resume",
    )
    mcmc.run(jax.random.key(0), ERROR, EFFECT)
    mcmc.print_summary()


if __name__ == "__main__":
    main()
