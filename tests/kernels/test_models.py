"""`LowRankNUTS` samples what stock's NUTS samples, and refuses what cannot be sampled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, init_to_median, init_to_value
from numpyro.infer.autoguide import AutoDiagonalNormal
from numpyro.infer.reparam import NeuTraReparam
from numpyro.infer.util import initialize_model

from numpyro_lowmem import LowMemMCMC, LowRankNUTS, _patches, chunked, summary
from tests.support import KEY, X, Y, regression


def sampled(kernel, *args, cls=LowMemMCMC, init_params=None, **settings):
    settings = {"num_warmup": 150, "num_samples": 2000, "progress_bar": False, **settings}
    mcmc = cls(kernel, **settings)
    mcmc.run(KEY, *args, init_params=init_params)
    return mcmc


def hidden_states(x, y):
    level = numpyro.sample("level", dist.HalfNormal(2))

    def step(state, y):
        chances = dist.Categorical(jnp.array([[0.8, 0.2], [0.3, 0.7]])[state])
        state = numpyro.sample("state", chances, infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(level * state), obs=y)
        return state, None

    scan(step, 0, y)


def neutra():
    guide = AutoDiagonalNormal(regression)
    svi = SVI(regression, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
    return NeuTraReparam(guide, svi.get_params(svi.init(KEY, X, Y))).reparam(regression)


def with_a_param(x, y):
    offset = numpyro.param("offset", lambda key: jnp.ones(2))
    numpyro.sample("mu", dist.Normal(offset.sum()))


MODELS = {
    "enumerated": lambda: hidden_states,
    "NeuTra": neutra,
    "chunked": lambda: chunked(regression, rows=("x", "y"), size=5),
    "a param": lambda: with_a_param,
}


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_the_potential_and_the_sites_are_stocks(name):
    model = MODELS[name]()
    kernel = LowRankNUTS(model, rank=1, max_tree_depth=4)
    mcmc = sampled(kernel, X, Y, num_warmup=30, num_samples=20, jit_model_args=name == "NeuTra")
    stock, last = initialize_model(KEY, model, model_args=(X, Y)), mcmc.last_state
    np.testing.assert_allclose(last.potential_energy, stock.potential_fn(last.z), 1e-5)
    sites, draws = stock.postprocess_fn(last.z), mcmc.get_samples()
    assert set(sites) == set(draws)
    for site, value in sites.items():
        assert len(np.unique(draws[site], axis=0)) > 10
        np.testing.assert_allclose(draws[site][-1], value, 1e-4, 1e-6)


@pytest.mark.full
def test_the_posterior_is_stocks():
    ours, stock = (summary(sampled(make(regression))) for make in (LowRankNUTS, NUTS))
    for site, a in ours.items():
        b = stock[site]
        error = np.hypot(a["std"] / a["n_eff"] ** 0.5, b["std"] / b["n_eff"] ** 0.5)
        assert (abs(a["mean"] - b["mean"]) < 4 * error).all()
        np.testing.assert_allclose(a["std"], b["std"], 0.15)


@pytest.mark.full
def test_a_support_that_depends_on_a_latent_is_followed_under_stocks_driver_too():
    def model():
        top = numpyro.sample("top", dist.Normal(0, 3))
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.less_than(top), (), ()))
        numpyro.factor("gap", x - top)

    draws = sampled(LowRankNUTS(model, rank=0), cls=MCMC).get_samples()
    gap = draws["top"] - draws["x"]
    assert gap.min() >= 0 and gap.mean() == pytest.approx(1, abs=0.15)


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_potential_of_any_pytree_keeps_its_precision_under_x64(dtype):
    def potential(z):
        return ((z[0] - np.float64(3)) ** 2).sum() / 8 + z[1]["b"] ** 2 / 2

    with jax.enable_x64():
        start = np.zeros((2, 2), dtype), {"b": np.zeros((), dtype)}
        draws = sampled(LowRankNUTS(potential_fn=potential), init_params=start).get_samples()
    a = np.asarray(draws[0])
    assert (a.shape, a.dtype) == ((2000, 2, 2), dtype)
    np.testing.assert_allclose(
        [a.mean(), a.std(), np.std(np.asarray(draws[1]["b"]))], [3, 2, 1], 0.1
    )


@pytest.mark.full
def test_the_start_follows_the_strategy_or_init_params():
    def start(given=None, **settings):
        return LowRankNUTS(regression, **settings).init(KEY, 50, given).z

    assert start(init_strategy=init_to_value(values={"sigma": 1.0}))["sigma"] == 0
    assert abs(start(init_strategy=init_to_median(num_samples=1001))["beta"]).max() < 0.3
    assert 0 < abs(start(init_strategy=numpyro.infer.init_to_uniform(radius=0.1))["sigma"]) < 0.1
    given = start({"beta": np.array([1, 2]), "sigma": 0})
    assert given["beta"].tolist() == [1, 2] and given["sigma"].dtype == np.float32


def test_a_start_is_tried_again_until_it_is_finite():
    def model():
        numpyro.factor("half", jnp.log(numpyro.sample("x", dist.Normal()) - 1))

    assert LowRankNUTS(model).init(jax.random.split(KEY, 20), 50).z["x"].min() > 1


def test_a_rank_above_the_latents_is_their_number():
    state = LowRankNUTS(regression, rank=99).init(KEY, 50)
    assert state.adapt_state.metric.directions.shape == (3, 3)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rank": -1}, "rank must be a whole number of at least 0, not -1"),
        ({"rank": 2.5}, "rank must be a whole number"),
        ({"target_accept_prob": 80}, "between 0 and 1, not 80"),
        ({"max_tree_depth": 0}, "max_tree_depth must be a whole number"),
        ({"max_tree_depth": 31}, "at most 29"),
        ({"potential_fn": jnp.sum}, "either a model or a potential_fn"),
    ],
)
def test_a_bad_setting_is_refused(settings, words):
    with pytest.raises(ValueError, match=words):
        LowRankNUTS(regression, **settings)


def no_latent():
    numpyro.sample("y", dist.Normal(), obs=1.0)


def only_discrete():
    numpyro.sample("k", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})


def root_of_zero():
    numpyro.factor("f", jnp.sqrt(0 * numpyro.sample("x", dist.Normal())))


def chance_above_one():
    numpyro.sample("y", dist.Bernoulli(3 + numpyro.sample("x", dist.Normal())), obs=1)


@pytest.mark.full_but("no_latent-None-ValueError-no continuous latent")
@pytest.mark.filterwarnings("ignore:Out-of-support")
@pytest.mark.parametrize(
    ("model", "init_params", "error", "words"),
    [
        (no_latent, None, ValueError, "no continuous latent"),
        (only_discrete, None, ValueError, "no continuous latent"),
        (root_of_zero, None, RuntimeError, "cannot start.*The gradient for 'x' is not"),
        (lambda: regression(X, Y * np.nan), None, RuntimeError, "log probability of 'y' is not"),
        (chance_above_one, None, ValueError, "at 'y' got an invalid probs"),
        (regression, {"sigma": 0.0}, ValueError, "latents, 'beta'.*'sigma', and has 'sigma'"),
        (regression, {"beta": X, "sigma": 0.0}, ValueError, r"\['beta'\] has shape \(12,\)"),
    ],
)
def test_a_start_that_cannot_work_is_explained(model, init_params, error, words, store):
    with _patches.validating(True), pytest.raises(error, match=words):
        sampled(LowRankNUTS(model), init_params=init_params, store=store)
    assert not store.exists()


@pytest.mark.full_but("model")
@pytest.mark.parametrize("given", ["model", "potential_fn"])
def test_an_array_that_is_memoised_is_computed(given):
    grid = functools.cache(lambda: 100 * jnp.arange(3.0))
    if given == "model":
        kernel, start = LowRankNUTS(lambda: numpyro.sample("x", dist.Normal(grid()))), None
    else:
        kernel, start = LowRankNUTS(None, lambda z: jnp.sum(z["x"] * grid())), {"x": jnp.ones(3)}
    state = kernel.init(KEY, 0, start)
    np.testing.assert_array_equal(grid(), [0, 100, 200])
    expected = state.z["x"] - grid() if given == "model" else grid()
    np.testing.assert_allclose(state.z_grad["x"], expected, rtol=1e-6)


def test_a_strategy_must_be_a_function():
    with pytest.raises(TypeError, match="init_strategy must be a function"):
        LowRankNUTS(regression, init_strategy="median")


def test_a_potential_needs_a_start():
    with pytest.raises(ValueError, match="as init_params"):
        sampled(LowRankNUTS(potential_fn=jnp.sum))


@pytest.mark.parametrize("cls", [MCMC, LowMemMCMC])
def test_one_bad_start_among_mapped_chains_is_refused(cls):
    kernel = LowRankNUTS(potential_fn=lambda x: x - jnp.log(x), rank=0, max_tree_depth=1)
    with pytest.raises(Exception, match="LowRankNUTS cannot start"):
        settings = {"num_chains": 2, "chain_method": jax.vmap, "init_params": jnp.array([1.0, -1])}
        jax.block_until_ready(sampled(kernel, cls=cls, **settings).get_samples())


@pytest.mark.full
@pytest.mark.parametrize("eager", [jax.disable_jit, numpyro.util.control_flow_prims_disabled])
def test_a_model_can_be_debugged_without_compiling(eager):
    seen = []

    def model():
        seen.append(bool(numpyro.sample("x", dist.Normal()) > 0))

    with eager():
        mcmc = sampled(LowRankNUTS(model, max_tree_depth=2), cls=MCMC, num_warmup=1, num_samples=2)
    assert mcmc.get_samples()["x"].shape == (2,) and len(seen) > 3
