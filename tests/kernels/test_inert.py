"""Latents on which the density does not depend, as under `obs_mask`, must not harm the others."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, init_to_feasible
from numpyro.infer.util import initialize_model

from numpyro_lowmem import LowMemMCMC, LowRankNUTS, open_run
from tests.support import KEY, assert_same_run, stop_after

Y, IS_SEEN = np.random.default_rng(0).normal(1, 1, 20), np.arange(20) >= 3
# The posterior of mu, from a standard normal prior and 17 rows with a noise of 1.
MEAN, WIDTH = Y[IS_SEEN].sum() / 18, 18**-0.5
FLAT = dist.ImproperUniform(dist.constraints.real, (), ())


def imputed(family=dist.Normal, y=Y):
    mu = numpyro.sample("mu", dist.Normal())
    with numpyro.plate("rows", 20):
        numpyro.sample("y", family(mu, 1), obs=y, obs_mask=IS_SEEN)


def imputed_and_positive():
    imputed(dist.LogNormal, np.exp(Y))


def imputed_in_a_scan():
    def step(mu, row):
        numpyro.sample("y", dist.Normal(mu, 1), obs=row[0], obs_mask=row[1])
        return mu, None

    scan(step, numpyro.sample("mu", dist.Normal()), (jnp.asarray(Y), jnp.asarray(IS_SEEN)))


def padded():
    mu = numpyro.sample("mu", dist.Normal())
    with numpyro.plate("rows", 20), handlers.mask(mask=IS_SEEN):
        effect = mu + 0.6 * numpyro.sample("z", dist.Normal())
        numpyro.sample("y", dist.Normal(effect, 0.8), obs=Y)


def unused_level():
    levels = numpyro.sample("levels", FLAT.expand([3]))
    numpyro.factor("prior", -(numpyro.deterministic("mu", levels[0]) ** 2) / 2)
    numpyro.sample("y", dist.Normal(levels[0], 1), obs=Y[IS_SEEN])


def run(kernel, cls=LowMemMCMC, init_params=None, **settings):
    size = {"num_warmup": 200, "num_samples": 1000, "num_chains": 2, "chain_method": "sequential"}
    mcmc = cls(kernel, progress_bar=False, **size | settings)
    mcmc.run(KEY, extra_fields=("num_steps",), init_params=init_params)
    return mcmc


def assert_right(mcmc):
    mu, fields = np.asarray(mcmc.get_samples(True)["mu"]), mcmc.get_extra_fields()
    np.testing.assert_allclose(mu.mean(1), MEAN, atol=0.2 * WIDTH)
    np.testing.assert_allclose(mu.std(1), WIDTH, 0.15)
    assert not fields["diverging"].any() and fields["num_steps"].mean() < 16


def inert_at_start(model, **settings):
    return LowRankNUTS(model, **settings).init(KEY, 0).inert


@pytest.mark.full
@pytest.mark.parametrize(
    "model", [imputed, imputed_and_positive, imputed_in_a_scan, padded, unused_level]
)
def test_the_other_latents_are_right(model):
    assert_right(run(LowRankNUTS(model)))


@pytest.mark.full
def test_imputed_values_are_right_and_the_state_is_the_models():
    mcmc = run(LowRankNUTS(imputed), MCMC, chain_method="vectorized")
    assert_right(mcmc)
    missing = mcmc.get_samples()["y_unobserved"][:, ~IS_SEEN]
    np.testing.assert_allclose(missing.mean(0), MEAN, atol=0.1)
    np.testing.assert_allclose(missing.std(0), np.hypot(1, WIDTH), 0.1)
    state = mcmc.last_state
    energy, gradient = jax.vmap(jax.value_and_grad(mcmc.sampler.get_potential_fn()))(state.z)
    np.testing.assert_allclose(state.potential_energy, energy, 1e-5)
    np.testing.assert_allclose(state.z_grad["y_unobserved"], gradient["y_unobserved"], atol=1e-5)


@pytest.mark.full
def test_a_potential_may_start_with_them_at_any_distance():
    potential = initialize_model(KEY, imputed).potential_fn
    start = {"mu": np.zeros(2), "y_unobserved": np.tile(1e15 * IS_SEEN, (2, 1))}
    assert_right(run(LowRankNUTS(potential_fn=potential), init_params=start))


@pytest.mark.full
def test_a_warm_start_may_have_them_at_any_distance():
    rng = np.random.default_rng(1)
    mu = rng.normal(MEAN, WIDTH, 100)
    y = rng.normal(mu[:, None], np.where(IS_SEEN, 1e15, 1))
    mcmc = run(LowRankNUTS(imputed, warm_start={"mu": mu, "y_unobserved": y}), num_warmup=50)
    assert mcmc.last_state.is_warm.all()
    assert_right(mcmc)


@pytest.mark.full
def test_a_run_resumes_to_the_same_draws(tmp_path):
    size = {"num_samples": 40, "block_size": 10}
    run(LowRankNUTS(imputed), store=tmp_path / "whole", **size)
    run(LowRankNUTS(imputed), store=tmp_path / "parts", callback=stop_after(10), **size)
    run(LowRankNUTS(imputed), store=tmp_path / "parts", if_exists="resume", **size)
    assert_same_run(open_run(tmp_path / "parts"), open_run(tmp_path / "whole"))


def test_they_are_named_and_a_chance_gradient_of_zero_is_not_taken_for_one(capfd):
    np.testing.assert_array_equal(
        inert_at_start(imputed, init_strategy=init_to_feasible), [False, *IS_SEEN]
    )
    assert "17 of the elements of 'y_unobserved'" in capfd.readouterr().err


@pytest.mark.parametrize("beyond", [-jnp.inf, -0.5, 0.5])
def test_a_flat_latent_with_a_wall_or_a_jump_is_not_inert(beyond):
    def model():
        imputed()
        numpyro.factor("jump", jnp.where(numpyro.sample("a", FLAT) < 1e6, 0, beyond))

    np.testing.assert_array_equal(inert_at_start(model), [False, False, *IS_SEEN])


def test_a_model_with_proper_priors_is_not_searched():
    assert inert_at_start(lambda: numpyro.sample("x", dist.Normal().expand([2]).to_event())) is None


@pytest.mark.full
def test_a_latent_loses_the_stand_in_once_the_density_depends_on_it():
    def potential(z):
        is_used = z["switch"] > 0
        return (z["switch"] - 10) ** 2 / 2 + jnp.where(is_used, (z["x"] - 2) ** 2 / 8, 0)

    kernel, start = LowRankNUTS(potential_fn=potential), {"switch": -5.0, "x": 0.0}
    assert kernel.init(KEY, 0, start).inert.tolist() == [False, True]
    x = run(kernel, init_params=start, num_chains=1, num_samples=3000).get_samples()["x"]
    np.testing.assert_allclose([x.mean(), x.std()], 2, atol=0.2)
