"""The calls that made the fixtures of each release. Their pickles name this module.

They use public names only, so that any release can run them. Add to them, and change none.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import HMC, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import numpyro_lowmem as lowmem

KEY = jax.random.key(11)
X = np.stack([np.linspace(-1, 1, 20), np.cos(np.arange(20))], 1).astype(np.float32)
Y = (0.5 + 2 * X[:, 0] + np.sin(np.arange(20))).astype(np.float32)
DRAWS = {"slope": np.linspace(1, 3, 24, dtype="f4"), "noise": np.linspace(1, 2, 24, dtype="f4")}
SAMPLING = {"num_warmup": 12, "num_samples": 16, "num_chains": 2, "chain_method": "sequential"}


def line(x, y=None, column=0):
    slope = numpyro.sample("slope", dist.Normal(0, 2))
    noise = numpyro.sample("noise", dist.HalfNormal(2))
    with numpyro.plate("rows", len(x)):
        mean = numpyro.deterministic("mean", slope * x[:, column])
        numpyro.sample("y", dist.Normal(mean, noise), obs=y)


def triangle():
    """Stock NumPyro, and so release 0.1.0, returns draws of `b` outside its support."""
    a = numpyro.sample("a", dist.Uniform())
    numpyro.sample("b", dist.ImproperUniform(dist.constraints.interval(0, 1 - a), (), ()))


def kernel(model=line):
    return HMC(model, num_steps=3, trajectory_length=None)


def sample(model=line, args=(X, Y), **settings):
    mcmc = lowmem.LowMemMCMC(kernel(model), block_size=4, **SAMPLING, **settings)
    mcmc.run(KEY, *args)
    return mcmc


def predictive(model=line, **settings):
    return lowmem.BatchedPredictive(model, DRAWS, batch_size=4, **settings)


def fit(model=line, step_size=0.05, **settings):
    svi = lowmem.LowMemSVI(model, AutoNormal(model), numpyro.optim.Adam(step_size), Trace_ELBO())
    batches = {"x": X, "y": Y}
    return svi.fit(KEY, 30, batches=batches, batch_size=5, keep_best=True, smoothing=3, **settings)


def descend(step, gradient, params):
    return jax.tree.map(lambda param, slope: param - 0.001 * slope, params, gradient)


def low_rank_svi():
    """NumPyro's own optimisers hold closures, and cannot be pickled."""
    same = numpyro.util.identity
    optimiser = jax.example_libraries.optimizers.Optimizer(same, descend, same)
    return lowmem.LowMemSVI(line, lowmem.AutoLowRank(line, rank=1), optimiser, Trace_ELBO())


# The calls below need release 0.2.0.


def plane(x, y=None, prior=2.0, noise=1.0):
    weights = numpyro.sample("weights", dist.Normal(0, prior).expand([2]).to_event())
    with numpyro.plate("rows", len(x)):
        mean = numpyro.deterministic("mean", x @ weights)
        numpyro.sample("y", dist.Normal(mean, noise), obs=y)


WEIGHTS = {"weights": np.stack([DRAWS["slope"], DRAWS["noise"]], 1)}


def in_chunks(model=plane):
    return lowmem.chunked(model, rows=("x", "y"), size=8)


def low_rank_kernel(model=plane):
    return lowmem.LowRankNUTS(model, rank=1, max_tree_depth=3)


def sample_low_rank(model=plane, **settings):
    mcmc = lowmem.LowMemMCMC(
        low_rank_kernel(model), num_warmup=40, num_samples=16, block_size=8, **settings
    )
    mcmc.run(KEY, X, Y)
    return mcmc


def groups(y):
    scale = numpyro.sample("scale", dist.HalfNormal())
    effects = numpyro.sample("effects", dist.Normal(0, scale).expand([len(y)]))
    numpyro.sample("y", dist.Normal(effects, 0.3), obs=y)


def sample_groups(**settings):
    """Its warmup is long enough for later releases to learn the centring."""
    mcmc = lowmem.LowMemMCMC(
        low_rank_kernel(groups), num_warmup=60, num_samples=16, block_size=8, **settings
    )
    mcmc.run(KEY, Y[:6])
    return mcmc


def predict_in_chunks(model=plane, **settings):
    return lowmem.BatchedPredictive(in_chunks(model), WEIGHTS, batch_size=4, **settings)(KEY, X)


def fit_low_rank(model=plane, **settings):
    guide = lowmem.AutoLowRank(model, rank=1)
    svi = lowmem.LowMemSVI(model, guide, numpyro.optim.Adam(0.05), Trace_ELBO())
    return svi.fit(KEY, 30, model_args=(X, Y), **settings)


def map_draws(source, factor=2.0, **settings):
    """`source` is the store of a whole run of `line`. The budget makes blocks of a few draws."""
    run = lowmem.open_run(source, memory_budget=2000)
    return run.map(lambda draw: {"line": factor * draw["slope"] * X[:, 0]}, **settings)


def coarse(x, y):
    """Release 0.2.0 sampled it in float32, which moves in steps of 8 at such an energy."""
    line(x, y)
    numpyro.factor("many rows", -1e8)
