"""From a store to a trace plot, a predictive check and a comparison of two models.

It needs the arviz extra and matplotlib, and writes to the directory that it is given.
"""

import sys
from pathlib import Path

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import NUTS

from numpyro_lowmem import BatchedPredictive, LowMemMCMC, loo, open_run

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "analysis")
rng = np.random.default_rng(0)
x = np.linspace(-2, 2, 500)
y = 1 + 0.5 * x + 0.3 * x**2 + rng.normal(0, 0.5, len(x))


def polynomial(degree, x, y=None):
    weights = numpyro.sample("weights", dist.Normal(0, 2).expand([degree + 1]).to_event())
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    with numpyro.plate("row", len(x)):
        mean = numpyro.deterministic("mean", jax.numpy.polyval(weights, x))
        numpyro.sample("y", dist.Normal(mean, noise), obs=y)


scores = {}
for name, degree in {"line": 1, "parabola": 2}.items():
    store = folder / f"{name}.zarr"
    LowMemMCMC(
        NUTS(polynomial),
        num_warmup=500,
        num_samples=500,
        num_chains=4,
        collect_fields={"z.mean": "recompute"},
        store=store,
        if_exists="resume",
    ).run(jax.random.key(0), degree, x, y)

    # The rest could be another script, on another machine.
    run = open_run(store, model=polynomial, model_args=(degree, x, y))
    predictive = BatchedPredictive(
        polynomial, run, return_sites=["y"], store=store, if_exists="resume"
    )
    predictive(jax.random.key(1), degree, x)
    scores[name] = loo(polynomial, run, model_args=(degree, x, y)).to_arviz()

print(az.compare(scores))
run.print_summary(rank_normalized=True)

tree = run.to_datatree()  # the parabola's, with its predictions
data = az.from_datatree(tree) if az.__version__.startswith("0.") else tree
az.plot_trace(data, var_names=["weights", "noise"])
plt.savefig(folder / "trace.png")
if az.__version__.startswith("0."):
    az.plot_ppc(data, num_pp_samples=50)
else:
    az.plot_ppc_dist(data, num_samples=50)
plt.savefig(folder / "predictive-check.png")
