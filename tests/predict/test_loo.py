"""`loo` and `summary` on real fits, against ArviZ and NumPyro."""

import warnings

import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, BarkerMH
from numpyro.infer.reparam import LocScaleReparam
from scipy.stats import norm

from numpyro_lowmem import LowMemMCMC, LowMemWarning, loo, open_run, summary
from numpyro_lowmem._diagnostics import psis
from tests.support import KEY, X, Y, assert_identical, regression

OLD_ARVIZ = az.__version__.startswith("0.")
OUTLIER = np.where(np.arange(12) == 11, 40, Y).astype(np.float32)


def heavy(x, y):
    numpyro.sample("tail", dist.Cauchy())
    regression(x, y)


@pytest.fixture(scope="module", params=[(regression, Y), (heavy, OUTLIER)], ids=["light", "heavy"])
def fit(request, tmp_path_factory):
    model, y = request.param
    store = tmp_path_factory.mktemp("fit") / "run.zarr"
    mcmc = LowMemMCMC(NUTS(model), num_warmup=300, num_samples=400, num_chains=4, store=store)
    mcmc.run(KEY, X, y)
    return model, y, mcmc


def arviz_loo(mcmc, reff):
    tree = mcmc.to_datatree(log_likelihood=True).load()
    tree["log_likelihood"]["y"] = tree["log_likelihood"]["y"].astype(float)
    return az.loo(az.from_datatree(tree) if OLD_ARVIZ else tree, pointwise=True, reff=reff)


@pytest.mark.full_but("light")
@pytest.mark.filterwarnings("ignore:.*Pareto")
def test_loo_is_arvizs_and_warns_when_it_does(fit):
    model, y, mcmc = fit
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # With this efficiency, every ArviZ rounds the tail's length alike.
        ours = loo(model, open_run(mcmc.path), model_args=(X, y), reff=1.0)
    theirs = arviz_loo(mcmc, 1.0)
    elpd, p, elpd_i = ("elpd_loo", "p_loo", "loo_i") if OLD_ARVIZ else ("elpd", "p", "elpd_i")
    expected = [getattr(theirs, name) for name in (elpd, "se", p)]
    expected[1] *= (12 / 11) ** 0.5 if OLD_ARVIZ else 1  # its variance has ddof=0
    np.testing.assert_allclose([ours.elpd, ours.se, ours.p], expected, rtol=1e-4)
    np.testing.assert_allclose(ours.elpd_i, getattr(theirs, elpd_i), rtol=1e-4)
    # ArviZ 0.23 leaves draws that tie with the cutoff out of the tail, and NUTS repeats draws.
    np.testing.assert_allclose(ours.pareto_k, theirs.pareto_k, 1e-4, 0.05 if OLD_ARVIZ else 1e-6)
    assert ours.warning == theirs.warning == any("Pareto k" in str(w.message) for w in caught)
    assert ours.warning or model is regression
    table = az.compare({"ours": ours.to_arviz(), "theirs": theirs})
    assert table["elpd_diff"].abs().max() < 0.01


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*Pareto")
def test_a_small_budget_tiles_the_observations_and_changes_nothing(fit, monkeypatch):
    model, y, mcmc = fit
    whole, passes, finish = loo(model, mcmc, model_args=(X, y)), [], psis.StreamingPsis.finish
    monkeypatch.setattr(psis.StreamingPsis, "finish", lambda self: passes.append(1) or finish(self))
    tiled = loo(model, mcmc.get_samples(True), model_kwargs={"x": X, "y": y}, memory_budget="20kB")
    assert len(passes) > 1 and 0.05 < whole.reff < 2
    np.testing.assert_allclose(tiled.elpd_i, whole.elpd_i, rtol=1e-6)
    np.testing.assert_allclose(tiled.pareto_k, whole.pareto_k, rtol=1e-6)


def test_the_summary_of_a_store_is_numpyros(fit):
    mcmc = fit[2]
    ours = summary(open_run(mcmc.path))
    expected = numpyro.diagnostics.summary(
        {k: np.asarray(v, float) for k, v in mcmc.to_numpy(True).items()}
    )
    assert_identical(list(map(list, ours.values())), list(map(list, expected.values())))
    for site, columns in expected.items():
        for name, values in columns.items():
            np.testing.assert_allclose(ours[site][name], values, rtol=1e-4)


DRAWS = {"m": np.random.default_rng(0).normal(size=(2, 200)).astype(np.float32) / 9}


def observing(*names):
    def model():
        m = numpyro.sample("m", dist.Normal())
        numpyro.factor("penalty", -(m**2))
        for name in names:
            numpyro.sample(name, dist.Normal(m).mask(np.arange(3) >= (name == "masked")), obs=X[:3])

    return model


@pytest.mark.parametrize(
    "model, site, text",
    [
        (observing(), None, "no observed site"),
        (observing("a", "b"), None, "observes 'a', 'b'. Choose one"),
        (observing("data"), "dta", "Did you mean 'data'"),
    ],
)
def test_the_site_must_be_clear(model, site, text):
    with pytest.raises(ValueError, match=text):
        loo(model, DRAWS, site=site)


def test_a_factor_is_not_taken_for_data_and_a_masked_observation_is_reported():
    with pytest.warns(LowMemWarning, match="NaN for 1 of 3"):
        result = loo(observing("masked"), DRAWS)
    assert result.site == "masked" and result.elpd_i[0] == pytest.approx(0, abs=1e-9)


def test_draws_without_a_chain_axis_are_refused(fit):
    model, y, mcmc = fit
    with pytest.raises(ValueError, match="by chain"):
        loo(model, mcmc.get_samples(), model_args=(X, y))


@pytest.mark.filterwarnings("ignore:.*Pareto")
def test_another_model_or_other_data_than_the_runs_is_refused(fit):
    model, y, mcmc = fit
    for samples in (mcmc, open_run(mcmc.path)):
        with pytest.raises(ValueError, match="not those of the run"):
            loo(model, samples, model_args=(X, -y))
    if model is heavy:
        with pytest.raises(ValueError, match="latent 'tail', which this model does not"):
            loo(regression, mcmc, model_args=(X, y))


def shifted(y):
    mean = numpyro.param("w", 0.0) + numpyro.sample("m", dist.Normal())
    numpyro.sample("y", dist.Normal(mean), obs=y)


def shifted_elpd(samples, model=shifted, **params):
    return loo(model, samples, model_args=(Y,), params=params, reff=1.0).elpd_i


@pytest.mark.filterwarnings("ignore:.*Pareto")
def test_draws_that_do_not_say_which_params_they_had_need_them():
    with pytest.raises(ValueError, match="param 'w' has no fitted value.*params="):
        shifted_elpd(DRAWS, m_auto_loc=0.0)
    narrow = {"m": DRAWS["m"] / 100}
    np.testing.assert_allclose(shifted_elpd(narrow, w=3.0), norm.logpdf(Y, 3), 1e-3)


@pytest.mark.full_but("3.0")
@pytest.mark.filterwarnings("ignore:.*Pareto")
@pytest.mark.parametrize("w", [0.0, 3.0])
def test_the_params_are_those_that_the_run_had(w, store):
    sampled = handlers.substitute(shifted, {"w": w}) if w else shifted
    mcmc = LowMemMCMC(BarkerMH(sampled), num_warmup=20, num_samples=50, store=store)
    mcmc.run(KEY, Y)
    draws, run = mcmc.get_samples(True), open_run(store)
    expected = shifted_elpd({"m": np.array(draws["m"])}, w=w)
    for samples in (mcmc, draws, run):
        if samples is run and w:  # a store can confirm a value, and does not hold it
            with pytest.raises(ValueError, match="param 'w'.*not the model that the draws"):
                shifted_elpd(run)
        else:
            assert_identical(shifted_elpd(samples), expected)
        assert_identical(shifted_elpd(samples, w=w), expected)
        with pytest.raises(ValueError, match="param 'w'"):
            shifted_elpd(samples, w=1.0)
    with pytest.raises(ValueError, match="another value of the param 'w'"):
        shifted_elpd(mcmc, handlers.substitute(shifted, {"w": 1.0}))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*Pareto")
def test_stocks_mcmc_tells_its_params_too():
    mcmc = MCMC(BarkerMH(shifted), num_warmup=20, num_samples=50, progress_bar=False)
    mcmc.run(KEY, Y)
    assert_identical(shifted_elpd(mcmc), shifted_elpd(mcmc.get_samples(True), w=0.0))
    with pytest.raises(ValueError, match="another value of the param 'w'"):
        shifted_elpd(mcmc, w=1.0)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*Pareto")
def test_a_run_of_a_reparameterised_form_serves_the_plain_model():
    form = handlers.reparam(observing("y"), {"m": LocScaleReparam(0)})
    mcmc = LowMemMCMC(BarkerMH(form), num_warmup=20, num_samples=50)
    mcmc.run(KEY)
    np.testing.assert_allclose(loo(observing("y"), mcmc).elpd_i, loo(form, mcmc).elpd_i, 1e-5)


def test_a_model_that_seeds_itself_cannot_draw_a_latent_from_its_prior():
    with pytest.raises(ValueError, match="no draws of 'sigma'"):
        loo(handlers.seed(regression, 0), {"beta": np.ones((2, 50, 2), "f4")})
