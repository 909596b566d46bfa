"""Chains and predictions on Dask workers, into a store that they all see.

python examples/cluster.py run.zarr
python examples/cluster.py s3://runs/logistic --scheduler tcp://127.0.0.1:8786

Stop it at any moment, or kill a worker, and run it again.
"""

import argparse

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from dask.distributed import Client

from numpyro_lowmem.infer import MCMC, NUTS, Predictive


def model(x: np.ndarray, y: np.ndarray | None = None) -> None:
    weights = numpyro.sample("weights", dist.Normal().expand([x.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)


def main(store: str, scheduler: str | None, draws: int) -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 5))
    y = rng.logistic(size=1000) < x[:, 0]
    local = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with Client(scheduler) if scheduler else Client(**local) as client:
        where = {"store": store, "executor": client, "if_exists": "resume"}
        mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=draws, num_chains=4, **where)
        mcmc.run(jax.random.key(0), x, y)
        mcmc.print_summary()
        print(mcmc.timing)
        predicted = Predictive(model, mcmc, **where)(jax.random.key(1), x)["y"]
    print(f"Predicted {predicted.shape}, with mean {predicted.mean():.3f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("store")
    parser.add_argument("--scheduler", help="by default, two workers are started on this machine")
    parser.add_argument("--draws", type=int, default=1000)
    main(**vars(parser.parse_args()))
