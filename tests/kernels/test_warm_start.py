"""`warm_start`: what it takes, what it gains, and that poor draws do no harm."""

import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, init_to_value

from examples import hierarchical, schools
from numpyro_lowmem import LowMemMCMC, LowRankNUTS, open_run
from tests.support import KEY, assert_identical, assert_same_run, stop_after

MEAN, WIDTHS = np.array([100, -3, 0.5]), np.array([0.01, 1, 30])
COVARIANCE = np.outer(WIDTHS, WIDTHS) * (0.99 + 0.01 * np.eye(3))
EXACT = np.random.default_rng(0).multivariate_normal(MEAN, COVARIANCE, 200)
SCHOOLS = {"error": schools.ERROR, "y": schools.EFFECT, "centred": True}


def ridge():
    numpyro.sample("x", dist.MultivariateNormal(MEAN, COVARIANCE))


def run(kernel, num_warmup, num_samples=500, cls=LowMemMCMC, data=None, **settings):
    size = {"num_warmup": num_warmup, "num_samples": num_samples, "num_chains": 4}
    mcmc = cls(kernel, progress_bar=False, **{"chain_method": "sequential"} | size | settings)
    mcmc.run(KEY, extra_fields=("num_steps",), **data or {})
    return mcmc


def starts(kernel, *args, count=200, num_warmup=0, **kwargs):
    return kernel.init(jax.random.split(KEY, count), num_warmup, None, args, kwargs)


def warmup_gradients(mcmc):
    return mcmc.timing.gradients - int(mcmc.get_extra_fields()["num_steps"].sum())


def assert_ridge_is_right(mcmc):
    x = np.asarray(mcmc.get_samples(True)["x"], float)
    assert mcmc.get_extra_fields()["num_steps"].sum() / effective_sample_size(x).min() < 12
    np.testing.assert_allclose((x.mean((0, 1)) - MEAN) / WIDTHS, 0, atol=0.15)
    np.testing.assert_allclose(x.std((0, 1)), WIDTHS, 0.12)


@functools.cache
def cold():
    return run(LowRankNUTS(ridge), 400)


@functools.cache
def cold_schools():
    return run(LowRankNUTS(hierarchical.schools), 400, data=SCHOOLS)


def test_draws_give_the_metric_and_the_step_size_with_no_warmup():
    assert_ridge_is_right(run(LowRankNUTS(ridge, warm_start={"x": EXACT}), 0))


@pytest.mark.full
@pytest.mark.parametrize("narrowing", [1, 100])
def test_chains_start_as_far_apart_as_the_posterior_is_wide(narrowing):
    draws = MEAN + (EXACT - MEAN) / narrowing
    x = np.asarray(starts(LowRankNUTS(ridge, warm_start={"x": draws})).z["x"], float)
    assert len(np.unique(x, axis=0)) == len(x)
    np.testing.assert_allclose(x.std(0), WIDTHS, 0.25)


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        {"warm_start": {"x": MEAN + (EXACT - MEAN) / 100}},
        {"warm_start": {"x": EXACT[:, ::-1] * 10}},
        {"warm_start": {"x": np.tile(MEAN, (50, 1))}},
        {"warm_start": {"x": np.full((50, 3), np.nan)}},
        {"init_strategy": init_to_value(values={"x": MEAN})},
    ],
    ids=["too narrow", "far off", "all at the mode", "not finite", "one point at the mode"],
)
def test_a_poor_start_costs_little_more_than_a_cold_one(settings):
    mcmc = run(LowRankNUTS(ridge, **settings), 400)
    assert_ridge_is_right(mcmc)
    assert warmup_gradients(mcmc) < 1.25 * warmup_gradients(cold())


@pytest.mark.full
@pytest.mark.parametrize(("shift", "lines"), [(0, 0), (50, 1), (np.nan, 1)])
def test_one_line_says_when_the_draws_are_set_aside(shift, lines, capsys):
    kernel = LowRankNUTS(ridge, warm_start={"x": EXACT + shift})
    for _ in range(2):
        assert starts(kernel, count=2).is_warm.all() != lines
    assert capsys.readouterr().err.count("far from this posterior") == lines


@pytest.mark.full
@pytest.mark.parametrize("num_warmup", [0, 30, 100])
def test_it_sets_the_map(num_warmup):
    kernel = LowRankNUTS(hierarchical.schools, warm_start=cold_schools())
    mcmc = run(kernel, num_warmup, data=SCHOOLS)
    assert warmup_gradients(mcmc) < warmup_gradients(cold_schools()) / 3
    assert effective_sample_size(np.log(mcmc.get_samples(True)["tau"])) > 400
    assert mcmc.get_extra_fields()["diverging"].sum() <= 1


@pytest.mark.full
def test_an_mcmc_a_stored_run_and_their_draws_are_alike(store):
    earlier = run(NUTS(ridge, dense_mass=True), 20, 10, store=store)
    lists = {"x": earlier.get_samples()["x"].tolist()}
    sources = earlier, open_run(store), earlier.get_samples(), lists
    first, *others = (starts(LowRankNUTS(ridge, warm_start=x), count=2) for x in sources)
    for other in others:
        assert_identical(other, first)


@pytest.mark.full
def test_it_starts_stocks_driver_from_a_guide():
    guide = numpyro.infer.autoguide.AutoNormal(hierarchical.schools)
    svi = numpyro.infer.SVI(
        hierarchical.schools, guide, numpyro.optim.Adam(0.05), numpyro.infer.Trace_ELBO()
    )
    params = svi.run(KEY, 500, progress_bar=False, **SCHOOLS).params
    draws = guide.sample_posterior(KEY, params, sample_shape=(100,))
    kernel = LowRankNUTS(hierarchical.schools, warm_start=draws)
    mcmc = run(kernel, 100, cls=MCMC, data=SCHOOLS, chain_method="vectorized")
    log_tau = np.log(mcmc.get_samples(True)["tau"])
    assert effective_sample_size(log_tau) > 400 and abs(log_tau.mean() - 0.8) < 0.2


@pytest.mark.full
def test_new_and_grown_sites_start_cold_and_one_line_says_so(capsys):
    def model():
        ridge()
        numpyro.sample("grown", dist.Normal().expand([3]))
        numpyro.sample("new", dist.HalfNormal())

    draws = {"x": EXACT, "grown": 50 + EXACT[:, :2], "gone": EXACT}
    kernel = LowRankNUTS(model, warm_start=draws)
    z = starts(kernel, num_warmup=100).z
    assert abs(z["x"][:, 0] - 100).max() < 0.1
    assert abs(z["grown"]).max() < 2 and abs(z["new"]).max() < 2 and z["new"].std() > 1
    assert_ridge_is_right(run(kernel, 100))
    (line,) = capsys.readouterr().err.splitlines()
    assert "'grown' (its draws have shape (2,)), 'new' (no draws)" in line


@pytest.mark.full
def test_draws_are_unconstrained_by_supports_that_depend_on_each_other():
    def model():
        top = numpyro.sample("top", dist.LogNormal(5, 0.1))
        numpyro.sample("x", dist.TruncatedNormal(0.9 * top, 1, low=0, high=top))
        numpyro.sample("shares", dist.Dirichlet(np.array([100.0, 200, 700])))

    draws = numpyro.infer.Predictive(model, num_samples=100)(KEY)
    kernel = LowRankNUTS(model, warm_start=draws)
    z = starts(kernel).z
    sites = jax.vmap(kernel.postprocess_fn((), {}))(z)
    for name, x in sites.items():
        assert (abs(x.mean(0) - draws[name].mean(0)) < 0.4 * draws[name].std(0)).all()


@pytest.mark.full
def test_a_potential_fn_needs_no_init_params_and_given_ones_are_kept():
    def potential(x):
        return -dist.MultivariateNormal(MEAN, COVARIANCE).log_prob(x)

    kernel = LowRankNUTS(potential_fn=potential, warm_start=EXACT)
    warm, given = kernel.init(KEY, 0), kernel.init(KEY, 0, jnp.asarray(MEAN))
    assert (abs(warm.z - MEAN) < 5 * WIDTHS).all() and (given.z == MEAN).all()
    assert_identical(warm.adapt_state.metric, given.adapt_state.metric)


@pytest.mark.full
def test_it_resumes_and_runs_on_workers_to_the_same_bits(store, tmp_path):
    raw = pickle.dumps(LowRankNUTS(hierarchical.schools, warm_start=cold_schools()))

    def again(**settings):
        return run(pickle.loads(raw), 100, 20, data=SCHOOLS, **settings)

    again(store=store, block_size=15, callback=stop_after(2))
    assert_same_run(again(store=store, if_exists="resume"), expected := again())
    with ThreadPoolExecutor(2) as pool:
        assert_same_run(again(executor=pool, store=tmp_path / "workers.zarr"), expected)


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        ({"x": EXACT[:9]}, ValueError, "at least 10 draws.* has 9"),
        ({"x": EXACT.reshape(4, 50, 3)}, ValueError, "has 4. Put chains end to end"),
        ({"x": MEAN, "y": 1.0}, ValueError, "'y' has fewer than 3.*init_to_value"),
        ({}, ValueError, "has 0"),
        ("run.zarr", TypeError, "open_run"),
        (MCMC(NUTS(ridge), num_warmup=1, num_samples=1), ValueError, "no draws yet"),
    ],
)
def test_what_is_not_enough_draws_is_refused(source, error, words):
    with pytest.raises(error, match=words):
        LowRankNUTS(ridge, warm_start=source)


def test_draws_of_another_model_are_refused_before_a_store_is_made(store):
    with pytest.raises(ValueError, match=r"shares no site .* has 'y', and the latents are 'x'"):
        run(LowRankNUTS(ridge, warm_start={"y": EXACT}), 100, store=store)
    assert not store.exists()


@pytest.mark.parametrize("place", [jnp.asarray, np.asarray])
def test_a_site_that_is_too_large_to_load_at_once_starts_warm(place, monkeypatch):
    monkeypatch.setattr("numpyro_lowmem._kernels.warm_draws._MAX_ELEMENTS_TO_LOAD", 2)
    assert starts(LowRankNUTS(ridge, warm_start={"x": place(EXACT)}), count=2).is_warm.all()
