"""What warmup achieves."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.diagnostics import effective_sample_size

from examples import schools
from numpyro_lowmem import LowRankNUTS
from tests.support import KEY

COVARIANCE = np.outer([0.01, 1, 30], [0.01, 1, 30]) * (0.999 + 0.001 * np.eye(3))


def narrow():
    numpyro.sample("x", dist.MultivariateNormal(0, COVARIANCE.astype("f4")))


def chains(kernel, count, num_warmup, num_samples, *args):
    """The states after warmup, with a chain axis and then one for the draws."""

    def chain(state):
        def step(state, _):
            state = kernel.sample(state, args)
            return state, state._replace(warmup=None, rng_key=None)

        states = jax.lax.scan(step, state, length=num_warmup + num_samples)[1]
        return jax.tree.map(lambda x: x[num_warmup:], states)

    first = kernel.init(jax.random.split(KEY, count), num_warmup, None, args)
    return jax.device_get(jax.lax.map(chain, first))


def test_a_narrow_ridge_costs_a_few_gradients_an_independent_draw():
    states = chains(LowRankNUTS(narrow), 4, 400, 1000)
    x = states.z["x"]
    assert states.num_steps.sum() / effective_sample_size(x).min() < 6
    np.testing.assert_allclose(np.cov(x.reshape(-1, 3).T), COVARIANCE, 0.12)
    assert states.accept_prob.mean() == pytest.approx(0.8, abs=0.07)
    np.testing.assert_allclose(states.mean_accept_prob[:, -1], states.accept_prob.mean(1), 1e-4)
    for fixed in jax.tree.leaves(states.adapt_state):
        assert (fixed == fixed[:, :1]).all()


@pytest.mark.full
@pytest.mark.parametrize("num_warmup", [0, 2, 19, 20, 45])
def test_any_warmup_leaves_chains_that_move(num_warmup):
    def model():
        numpyro.sample("x", dist.Normal(0, 0.05).expand([4]))

    states = chains(LowRankNUTS(model, rank=2), 16, num_warmup, 300)
    assert states.accept_prob.mean(1).min() > 0.3 and states.diverging.mean() < 0.01
    assert states.z["x"][:, 100:].std() == pytest.approx(0.05, rel=0.05)


@pytest.mark.full
def test_chains_arrive_from_where_float32_hides_a_steps_change_of_energy():
    rng = np.random.default_rng(0)
    group, x = rng.integers(10, size=100), rng.normal(2, 1.5, (100, 3))
    y = rng.poisson(np.exp(rng.normal(0, 0.5, 10)[group] + x @ [0.2, -0.3, 0.1]))

    def counts():
        scale = numpyro.sample("scale", dist.HalfNormal())
        effects = scale * numpyro.sample("effects", dist.Normal().expand([10]))
        slopes = numpyro.sample("slopes", dist.Normal().expand([3]))
        numpyro.sample("y", dist.Poisson(jnp.exp(effects[group] + x @ slopes)), obs=y)

    kernel = LowRankNUTS(counts)
    assert (kernel.init(jax.random.split(KEY, 40), 150).potential_energy > 1e7).sum() >= 3
    states = chains(kernel, 40, 150, 1)
    assert states.potential_energy.max() < 200 and states.adapt_state.step_size.min() > 0.05


@pytest.mark.full
def test_a_short_warmup_leaves_a_far_start():
    def model():
        numpyro.sample("x", dist.Normal(50, 0.1))

    assert abs(chains(LowRankNUTS(model), 16, 10, 100).z["x"][:, -1] - 50).max() < 0.5


@pytest.mark.full
def test_a_step_too_short_to_move_a_float32_grows_again():
    def model():
        numpyro.sample("x", dist.Normal(1e7, 10))

    x = chains(LowRankNUTS(model), 200, 400, 50).z["x"] - 1e7
    assert abs(x).max() < 50 and x.std(1).min() > 3


@pytest.mark.full
@pytest.mark.parametrize(("others", "rank"), [(1, 0), (1, None), (70, 8)])
def test_a_latent_between_walls_gets_the_scale_of_its_draws_and_not_of_its_prior(others, rank):
    def model():
        numpyro.sample("others", dist.Normal().expand([others]))
        x = numpyro.sample("x", dist.Normal(0, 100))
        numpyro.factor("walls", jnp.where(abs(x) < 1, 0, -jnp.inf))

    metric = chains(LowRankNUTS(model, rank=rank), 4, 200, 1).adapt_state.metric
    along = metric.directions[..., -1]
    stretched = 1 + np.sum(along**2 * (metric.stretch**2 - 1), -1)
    widths = metric.scale[..., -1] * np.sqrt(stretched)
    assert widths.min() > 0.3 and widths.max() < 2
    assert metric.scale[..., -1].min() > 0.3


@pytest.mark.full
def test_near_divergences_make_warmup_aim_higher():
    kernel = LowRankNUTS(schools.model, reparam=False)
    states = chains(kernel, 8, 400, 500, schools.ERROR, schools.EFFECT)
    assert states.accept_prob.mean() > 0.86 and states.diverging.sum() <= 3


@pytest.mark.full
def test_among_many_latents_a_few_that_narrow_make_warmup_aim_higher():
    def model():
        scale = jnp.exp(0.6 * numpyro.sample("log_scale", dist.Normal()))
        numpyro.sample("x", dist.Normal(0, jnp.where(np.arange(100) < 5, scale, 1)))

    kernel = LowRankNUTS(model, rank=0, reparam=False)
    assert 0.86 < chains(kernel, 8, 400, 300).accept_prob.mean() < 0.94
