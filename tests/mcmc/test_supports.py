"""Draws lie in a support that depends on another latent, in every form."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import infer
from numpyro.distributions import constraints

from numpyro_lowmem import LowMemMCMC, open_run
from tests.support import KEY, assert_identical, assert_same_run

SETTINGS = {"num_warmup": 0, "num_samples": 8, "progress_bar": False}


def improper(support, shape=()):
    return dist.ImproperUniform(support, (), shape)


def between(a, free):
    return a * jax.nn.sigmoid(free)


# The prior of `b` given `a`, and `b` given `a` and its unconstrained value.
FORMS = {
    "improper interval": (lambda a: improper(constraints.interval(0, a)), between),
    "improper lower bound": (
        lambda a: improper(constraints.greater_than(a), (2,)),
        lambda a, free: a + jnp.exp(free),
    ),
    "upper bound": (
        lambda a: dist.TruncatedNormal(0.0, 1.0, high=a),
        lambda a, free: a - jnp.exp(free),
    ),
    "to_event": (lambda a: dist.Uniform(0, a).expand([2]).to_event(), between),
    "transformed": (
        lambda a: dist.TransformedDistribution(
            dist.Beta(2, 2), dist.transforms.AffineTransform(0, a, constraints.unit_interval)
        ),
        between,
    ),
}


def model_of(prior, deterministic=False):
    def model():
        a = numpyro.sample("a", dist.LogNormal())
        b = numpyro.sample("b", prior(a))
        if deterministic:
            numpyro.deterministic("twice", 2 * b)

    return model


def hmc(model):
    return infer.HMC(
        model, step_size=0.3, num_steps=2, trajectory_length=None, adapt_step_size=False
    )


def assert_right(mcmc, constrain):
    draws, free = mcmc.get_samples(), mcmc.get_extra_fields()["z.b"]
    assert len(set(draws["a"].tolist())) > 2
    np.testing.assert_allclose(draws["b"], jax.vmap(constrain)(draws["a"], free), 1e-5, 1e-6)


@pytest.mark.full_but("improper interval")
@pytest.mark.parametrize("form", FORMS)
def test_each_draw_is_constrained_by_its_own_bounds(form):
    prior, constrain = FORMS[form]
    ours = LowMemMCMC(hmc(model_of(prior)), **SETTINGS)
    ours.run(KEY, extra_fields=("z.b",))
    assert_right(ours, constrain)


@pytest.mark.full
def test_the_chain_is_stocks_and_only_the_wrong_site_differs():
    model = model_of(FORMS["to_event"][0])
    ours, stock = (cls(hmc(model), **SETTINGS) for cls in (LowMemMCMC, infer.MCMC))
    ours.run(KEY), stock.run(KEY)
    assert_identical(ours.last_state.z, stock.last_state.z)
    assert_identical(ours.get_samples()["a"], stock.get_samples()["a"])
    assert not np.allclose(ours.get_samples()["b"], stock.get_samples()["b"])


@pytest.mark.full
def test_a_form_that_stock_gets_right_keeps_its_bits():
    model = model_of(lambda a: dist.Uniform(0, a))
    ours, stock = (cls(hmc(model), **SETTINGS) for cls in (LowMemMCMC, infer.MCMC))
    ours.run(KEY), stock.run(KEY)
    assert_same_run(ours, stock)


@pytest.mark.full
def test_vectorized_chains_and_recomputed_sites_are_right_too(store):
    prior, constrain = FORMS["improper interval"]
    model, kept = model_of(prior, deterministic=True), {"z.twice": "recompute"}
    together = {"num_chains": 2, "chain_method": "vectorized"}
    ours = LowMemMCMC(hmc(model), store=store, collect_fields=kept, **together, **SETTINGS)
    ours.run(KEY, extra_fields=("z.b",))
    assert_right(ours, constrain)
    draws = open_run(store, model=model).get_samples()
    np.testing.assert_allclose(draws["twice"], 2 * draws["b"], 1e-6)
