"""Chains under a learned centring: their draws, their states, and each way to drive them."""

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
from numpyro.infer import MCMC
from numpyro.infer.util import initialize_model
from scipy import stats

from examples import hierarchical, schools
from numpyro_lowmem import LowMemMCMC, LowRankNUTS, ResumeError, chunked, open_run
from tests.released import calls
from tests.released.conftest import Release
from tests.support import (
    KEY,
    assert_identical,
    assert_names_lasting_modules,
    assert_same_run,
    stop_after,
)

SCHOOLS = {"error": schools.ERROR, "y": schools.EFFECT, "centred": True}
SIZE = {"num_warmup": 100, "num_samples": 20, "num_chains": 2, "chain_method": "sequential"}
LONG = {"num_warmup": 400, "num_samples": 2000}


def run(kernel=None, cls=LowMemMCMC, data=SCHOOLS, init_params=None, **settings):
    mcmc = cls(kernel or LowRankNUTS(hierarchical.schools), progress_bar=False, **SIZE | settings)
    mcmc.run(KEY, init_params=init_params, **data)
    return mcmc


@functools.cache
def whole():
    return run()


def is_learned(mcmc):
    surrogate = mcmc.last_state.adapt_state.surrogate
    return surrogate is not None and bool((surrogate.precision >= 0).any(-1).all())


@functools.cache
def log_tau_moments():
    """By quadrature, with the effects integrated out."""
    log_tau, mu = np.meshgrid(np.linspace(-12, 6, 600), np.linspace(-25, 35, 200))
    spread = np.hypot(np.exp(log_tau)[..., None], schools.ERROR)
    likelihood = stats.norm.logpdf(schools.EFFECT, mu[..., None], spread).sum(-1)
    prior = stats.norm.logpdf(mu, 0, 5) + stats.halfcauchy.logpdf(np.exp(log_tau), 0, 5) + log_tau
    weights = np.exp(likelihood + prior)
    mean = np.average(log_tau, weights=weights)
    return mean, np.average((log_tau - mean) ** 2, weights=weights) ** 0.5


def assert_schools_are_right(log_tau):
    mean, deviation = log_tau_moments()
    assert effective_sample_size(np.asarray(log_tau)) > 0.25 * log_tau.size
    assert float(log_tau.mean()) == pytest.approx(mean, abs=0.1 * deviation)
    assert float(log_tau.std()) == pytest.approx(deviation, rel=0.12)


def test_centred_eight_schools_is_sampled_without_bias_and_in_its_own_sites():
    mcmc = run(**LONG)
    assert_schools_are_right(np.log(mcmc.get_samples(True)["tau"]))
    assert mcmc.get_extra_fields()["diverging"].sum() <= 1
    assert set(mcmc.get_samples()) == {"mu", "tau", "theta"}
    state = jax.tree.map(lambda x: x[0], mcmc.last_state)
    np.testing.assert_array_equal(state.z["theta"], mcmc.get_samples(True)["theta"][0, -1])
    potential = initialize_model(KEY, hierarchical.schools, model_kwargs=SCHOOLS).potential_fn
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
    jax.tree.map(
        close, (state.potential_energy, state.z_grad), jax.value_and_grad(potential)(state.z)
    )


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        {"chain_method": "vectorized"},
        {"chain_method": "parallel"},
        {"cls": MCMC},
        {"cls": MCMC, "chain_method": "vectorized"},
        {"rank": 0},
        {"centred": False},
    ],
    ids=["vectorized", "parallel", "stock's MCMC", "stock's, vectorized", "rank 0", "non-centred"],
)
def test_it_is_right_however_it_is_driven(settings):
    settings = dict(settings)
    kernel = LowRankNUTS(hierarchical.schools, rank=settings.pop("rank", None))
    mcmc = run(
        kernel, data=SCHOOLS | {"centred": settings.pop("centred", True)}, **LONG, **settings
    )
    assert is_learned(mcmc)
    assert_schools_are_right(np.log(mcmc.get_samples(True)["tau"]))


@pytest.mark.full
def test_a_potential_fn_of_a_flat_vector_is_right():
    def potential(z):
        mu, log_tau, theta = z[0], z[1], z[2:]
        prior = mu**2 / 50 + jnp.log1p(jnp.exp(2 * log_tau) / 25) + 7 * log_tau
        terms = (theta - mu) / jnp.exp(log_tau), (schools.EFFECT - theta) / schools.ERROR
        return prior + sum((x**2).sum() for x in terms) / 2

    mcmc = run(LowRankNUTS(potential_fn=potential), data={}, init_params=np.ones((2, 10)), **LONG)
    assert_schools_are_right(mcmc.get_samples(True)[..., 1])


@pytest.mark.full
def test_the_whole_of_neals_funnel_is_reached():
    mcmc = run(LowRankNUTS(hierarchical.funnel), data={"centred": True}, **LONG)
    draws = mcmc.get_samples()
    assert stats.kstest(draws["v"] / 3, "norm").statistic < 0.03
    assert float((draws["x"] * np.exp(-draws["v"][:, None] / 2)).std()) == pytest.approx(1, 0.01)


def run_far_from_zero(mean_prior, scale_prior, num_chains):
    rng, group = np.random.default_rng(0), np.arange(400) % 20
    y = rng.normal(rng.normal(1010, 1, 20)[group])

    def model():
        mu = numpyro.sample("mu", mean_prior)
        tau, noise = (numpyro.sample(name, scale_prior) for name in ("tau", "noise"))
        effects = numpyro.sample("effects", dist.Normal(mu, tau).expand([20]))
        numpyro.sample("y", dist.Normal(effects[group], noise), obs=y)

    return run(LowRankNUTS(model), data={}, num_warmup=400, num_samples=100, num_chains=num_chains)


@pytest.mark.full
def test_chains_that_start_far_from_the_data_all_arrive_and_learn():
    mcmc = run_far_from_zero(dist.Normal(1000, 200), dist.HalfNormal(10), num_chains=24)
    np.testing.assert_allclose(mcmc.get_samples(True)["noise"].mean(1), 1, atol=0.08)
    assert mcmc.last_state.adapt_state.step_size.min() > 0.25
    precision = mcmc.last_state.adapt_state.surrogate.precision[:, :20]
    np.testing.assert_allclose(np.median(precision, 1), 20, 0.25)


@pytest.mark.full
def test_crossing_a_neck_in_warmup_is_no_reason_for_float64():
    mcmc = run_far_from_zero(dist.Normal(0, 1e4), dist.HalfCauchy(5), num_chains=48)
    assert mcmc.last_state.z["mu"].dtype == np.float32
    np.testing.assert_allclose(mcmc.get_samples(True)["noise"].mean(1), 1, atol=0.08)


@pytest.mark.full
def test_an_enumerated_mixture_with_effects_is_right():
    def model(error, y, centred):
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        tau = numpyro.sample("tau", dist.HalfCauchy(5))
        with numpyro.plate("schools", 8):
            theta = numpyro.sample("theta", dist.Normal(mu, tau))
            k = numpyro.sample("k", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            numpyro.sample("y", dist.Normal(theta + 0 * k, error), obs=y)

    assert_schools_are_right(np.log(run(LowRankNUTS(model), **LONG).get_samples(True)["tau"]))


@pytest.mark.full
def test_rows_in_chunks_from_files_give_the_posterior_of_the_whole(tmp_path):
    data = hierarchical.clinics_data(12) | {"centred": True}
    for name in ("clinic", "x", "y"):
        np.save(tmp_path / f"{name}.npy", data[name].astype("i4" if name == "clinic" else "f4"))
    files = {path.stem: np.load(path, mmap_mode="r") for path in tmp_path.glob("*.npy")}
    size = {"num_warmup": 150, "num_samples": 500}
    cut = run(LowRankNUTS(chunked(hierarchical.clinics, size=256)), data=data | files, **size)
    expected = run(LowRankNUTS(hierarchical.clinics), data=data, **size).get_samples()
    assert is_learned(cut)
    for name, x in cut.get_samples().items():
        assert (abs(x.mean(0) - expected[name].mean(0)) < 0.25 * expected[name].std(0)).all()


@pytest.mark.full
def test_it_resumes_between_the_fits_and_runs_on_workers_to_the_same_bits(store, tmp_path):
    for _ in range(3):
        run(store=store, if_exists="resume", block_size=15, callback=stop_after(1))
    with pytest.raises(ResumeError, match="reparam"):
        run(LowRankNUTS(hierarchical.schools, reparam=False), store=store, if_exists="resume")
    assert_same_run(run(store=store, if_exists="resume"), whole())
    with ThreadPoolExecutor(2) as pool:
        assert_same_run(run(executor=pool, store=tmp_path / "workers.zarr"), whole())


@pytest.mark.full
def test_a_pickled_state_goes_on_under_its_map():
    mcmc = LowMemMCMC(LowRankNUTS(hierarchical.schools), **SIZE)
    mcmc.warmup(KEY, **SCHOOLS)
    assert_names_lasting_modules(raw := pickle.dumps(mcmc))
    mcmc = pickle.loads(raw)
    mcmc.run(mcmc.post_warmup_state.rng_key, **SCHOOLS)
    assert_identical(mcmc.get_samples(), whole().get_samples())


@pytest.mark.full
@pytest.mark.parametrize("settings", [{"reparam": False}, {"num_warmup": 49}])
def test_without_it_or_with_a_short_warmup_the_state_has_no_map(settings):
    kernel = LowRankNUTS(hierarchical.schools, reparam=settings.get("reparam", True))
    state = kernel.init(KEY, settings.get("num_warmup", 400), None, (), SCHOOLS)
    assert state.adapt_state.surrogate is None and state.remainder is None


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:Resuming in another environment")
def test_a_run_that_the_last_release_began_goes_on_without_it(tmp_path):
    store = Release("0.2.0", tmp_path).folder / "low-rank-groups.zarr"
    calls.sample_groups(store=store, if_exists="resume", callback=stop_after(2))
    resumed = calls.sample_groups(store=store, if_exists="resume")
    assert open_run(store).complete and not is_learned(resumed)
    assert resumed.sampler.init(KEY, 60, None, (calls.Y[:6],)).adapt_state.surrogate is not None
