"""A run from `post_warmup_state` samples the posterior of its own model and data."""

import pickle
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import infer
from numpyro.infer.mcmc import MCMCKernel

from numpyro_lowmem import LowMemMCMC, LowRankNUTS
from tests.support import KEY, assert_same_run

OLD = np.random.default_rng(0).normal(size=40).astype("float32")
NEW = (0.8 + np.random.default_rng(1).normal(size=400)).astype("float32")
AGAIN = "warms up again"


def mean(y, batch=None):
    mu = numpyro.sample("mu", dist.Normal(0, 100))
    with numpyro.plate("rows", len(y), subsample_size=batch):
        numpyro.sample("y", dist.Normal(mu, 1), obs=numpyro.subsample(jnp.asarray(y), 0))


def with_coin(y):
    numpyro.sample("coin", dist.Bernoulli(0.5))
    mean(y)


def with_other(y):
    numpyro.sample("other", dist.Normal())
    mean(y)


def draw_other(rng_key, gibbs_sites, hmc_sites):
    return {"other": jax.random.normal(rng_key)}


State = namedtuple("State", ["z", "density", "rng_key"])


class Metropolis(MCMCKernel):
    """A user's own, which keeps its density under a name that nothing else knows."""

    sample_field = "z"

    def init(self, rng_key, num_warmup, init_params, model_args, model_kwargs):
        z = init_params or {"mu": jnp.zeros(())}
        return State(z, self.density(z, *model_args), rng_key)

    def density(self, z, y):
        return -jnp.square(y - z["mu"]).sum() / 2

    def sample(self, state, model_args, model_kwargs):
        key, move, accept = jax.random.split(state.rng_key, 3)
        z = {"mu": state.z["mu"] + 0.15 * jax.random.normal(move)}
        new = State(z, self.density(z, *model_args), key)
        is_accepted = -jax.random.exponential(accept) < new.density - state.density
        return jax.lax.cond(is_accepted, lambda: new, lambda: state._replace(rng_key=key))


def hmc(model):
    return infer.HMC(model, num_steps=3, trajectory_length=None, target_accept_prob=0.7)


KERNELS = {
    "NUTS": lambda: infer.NUTS(mean),
    "own": Metropolis,
    "LowRankNUTS": lambda: LowRankNUTS(mean),
    "SA": lambda: infer.SA(mean, adapt_state_size=20),
    "BarkerMH": lambda: infer.BarkerMH(mean),
    "HMCGibbs": lambda: infer.HMCGibbs(infer.NUTS(with_other), draw_other, ["other"]),
    "DiscreteHMCGibbs": lambda: infer.DiscreteHMCGibbs(infer.NUTS(with_coin)),
    "MixedHMC": lambda: infer.MixedHMC(infer.HMC(with_coin, trajectory_length=1.5)),
    "AIES": lambda: infer.AIES(mean),
}


def sampler(kernel, cls=LowMemMCMC, **settings):
    size = {"num_warmup": 400, "num_samples": 1000, "progress_bar": False}
    if kernel.is_ensemble_kernel:
        size |= {"num_chains": 8, "chain_method": "vectorized"}
    return cls(kernel, **size | settings)


def assert_posterior_of(y, mu):
    standard = (np.asarray(mu) - y.mean()) * len(y) ** 0.5
    assert abs(standard.mean()) < 0.5 and 0.75 < standard.std() < 1.3 and abs(standard).max() < 5


@pytest.mark.full_but("NUTS")
@pytest.mark.parametrize("name", KERNELS)
def test_the_same_data_goes_on_and_other_data_warms_up_again(name, capsys):
    mcmc = sampler(KERNELS[name]())
    mcmc.warmup(KEY, OLD)
    mcmc.run(KEY, OLD.copy())
    assert AGAIN not in capsys.readouterr().err
    assert mcmc.timing.steps == 1000 * mcmc.num_chains
    mcmc.post_warmup_state = mcmc.last_state
    mcmc.run(KEY, NEW)
    assert capsys.readouterr().err.count(AGAIN) == 1
    assert_posterior_of(NEW, mcmc.get_samples()["mu"])


@pytest.mark.full
@pytest.mark.parametrize("method", ["sequential", "vectorized", "parallel"])
def test_a_state_from_elsewhere_is_judged_by_its_energy(method):
    settings = {"num_chains": 2, "chain_method": method, "num_warmup": 0}
    earlier = sampler(infer.NUTS(mean), infer.MCMC, **settings | {"num_warmup": 100})
    earlier.warmup(KEY, OLD)
    ours, stock = (sampler(infer.NUTS(mean), cls, **settings) for cls in (LowMemMCMC, infer.MCMC))
    for mcmc in (ours, stock):
        mcmc.post_warmup_state = pickle.loads(pickle.dumps(earlier.post_warmup_state))
        mcmc.run(KEY, OLD)
    assert_same_run(ours, stock)
    ours.run(KEY, NEW)
    assert_posterior_of(NEW, ours.get_samples()["mu"])


@pytest.mark.full
def test_a_model_with_other_latents_starts_afresh():
    def groups(y):
        with numpyro.plate("groups", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 100))), obs=y)

    mcmc, other = sampler(infer.NUTS(groups)), sampler(infer.NUTS(with_other))
    mcmc.warmup(KEY, OLD[:1])
    mcmc.run(KEY, NEW[:3])
    np.testing.assert_allclose(mcmc.get_samples()["mu"].mean(0), NEW[:3], atol=0.25)
    other.post_warmup_state = mcmc.last_state
    other.run(KEY, NEW)
    assert_posterior_of(NEW, other.get_samples()["mu"])


@pytest.mark.full
def test_a_potential_that_has_changed_starts_where_the_state_stood():
    y = OLD.astype(float)
    mcmc = sampler(infer.NUTS(potential_fn=lambda mu: jnp.square(y - mu).sum() / 2))
    mcmc.warmup(KEY, init_params=jnp.zeros(()))
    y += 4
    mcmc.run(KEY)
    assert_posterior_of(y, mcmc.get_samples())


@pytest.mark.full
def test_a_row_outside_the_subsample_counts(capsys):
    mcmc = sampler(infer.HMCECS(hmc(mean)), num_warmup=20, num_samples=5)
    mcmc.warmup(KEY, OLD, 5)
    mcmc.run(KEY, OLD, 5)
    assert AGAIN not in capsys.readouterr().err
    edited = OLD + ~np.isin(np.arange(len(OLD)), mcmc.post_warmup_state.z["rows"])
    mcmc.run(KEY, edited, 5)
    assert AGAIN in capsys.readouterr().err


@pytest.mark.full
def test_a_stored_run_that_warmed_up_again_resumes(store):
    def script(**settings):
        mcmc = sampler(hmc(mean), num_warmup=20, num_samples=30, block_size=10, **settings)
        mcmc.warmup(KEY, OLD)
        mcmc.run(KEY, NEW)
        return mcmc

    script(store=store, callback=lambda progress: progress.num_draws == (10,))
    resumed = script(store=store, if_exists="resume")
    assert resumed.timing.steps == 20
    assert_same_run(resumed, script())


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:Out-of-support values")
def test_chains_that_the_new_data_rules_out_start_afresh():
    def model(y):
        top = numpyro.sample("top", dist.LogNormal())
        numpyro.sample("y", dist.Uniform(0, top, validate_args=True), obs=y)

    mcmc, y = sampler(infer.NUTS(model), num_chains=2), jnp.linspace(0.1, 1, 20)
    mcmc.warmup(KEY, y)
    mcmc.run(KEY, 3 * y)
    top = mcmc.get_samples()["top"]
    assert top.min() >= 3 and 3.1 < top.mean() < 3.25
