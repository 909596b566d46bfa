"""Predicting from a run: its missing latents, and its own store."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray
from numpyro import infer
from numpyro.contrib.control_flow import scan
from numpyro.infer import BarkerMH, Predictive

from numpyro_lowmem import BatchedPredictive, LowMemMCMC, log_likelihood, loo, open_run
from tests.support import KEY, X, assert_identical, regression, snapshot


def model(x=X, y=None, horizon=0):
    regression(x, y)
    if horizon:
        numpyro.sample("future", dist.Normal().expand([horizon]))


def fit(extra_fields=(), **settings):
    mcmc = LowMemMCMC(BarkerMH(model), num_warmup=5, num_samples=6, num_chains=3, **settings)
    mcmc.run(KEY, y=X, extra_fields=extra_fields)
    return mcmc


@pytest.mark.full
@pytest.mark.parametrize("rule, why", [(False, "dropped"), ("moments", "kept only as moments")])
def test_a_latent_without_draws_is_refused_unless_its_prior_is_asked_for(rule, why, store):
    mcmc = fit(collect_fields={"z.sigma": rule}, store=store)
    draws = mcmc.get_samples()
    for given in (draws, {"beta": draws["beta"]}, mcmc.to_numpy(), open_run(store)):
        with pytest.raises(ValueError, match=rf"'sigma' was {why}.*redraw=\['sigma'\]"):
            BatchedPredictive(model, given)(KEY)
    assert_identical(
        BatchedPredictive(model, draws, redraw=["sigma"])(KEY), Predictive(model, draws)(KEY)
    )
    thinned = {name: values[::2] for name, values in draws.items()}
    for wrapped in (model, numpyro.handlers.scale(model, 2.0)):
        with pytest.raises(ValueError, match=f"'sigma' was {why}"):
            BatchedPredictive(wrapped, thinned)(KEY)
    # Giving it a value is no redraw.
    BatchedPredictive(numpyro.handlers.condition(model, {"sigma": 1.0}), draws)(KEY)
    BatchedPredictive(model, {**draws, "sigma": np.ones(18)})(KEY)


def test_a_latent_dropped_the_stock_way_is_refused_wherever_it_is_needed():
    mcmc = fit(extra_fields=("~z.sigma",))
    draws, seeded = mcmc.get_samples(), numpyro.handlers.seed(model, 0)
    mu = BatchedPredictive(model, draws, return_sites=["mu"])(KEY)
    assert_identical(mu, Predictive(model, draws, return_sites=["mu"])(KEY))
    for attempt in (
        lambda: BatchedPredictive(model, draws)(KEY),
        lambda: BatchedPredictive(model, {**mu, "beta": draws["beta"]}, return_sites=["y"])(KEY),
        lambda: jax.jit(BatchedPredictive(model, draws))(KEY),
        lambda: log_likelihood(model, draws, y=X),
        lambda: log_likelihood(seeded, draws, y=X),
        lambda: loo(model, mcmc, model_kwargs={"y": X}),
        lambda: mcmc.to_datatree(log_likelihood=True),
    ):
        with pytest.raises(ValueError, match="'sigma'.* was dropped by a \"~\""):
            attempt()


@pytest.mark.full
def test_a_latent_of_a_scan_that_was_left_out_is_refused(store):
    def series(y=None):
        def step(level, y):
            level = numpyro.sample("level", dist.Normal(level, scale))
            return level, numpyro.sample("y", dist.Normal(level), obs=y)

        scale = numpyro.sample("scale", dist.HalfNormal())
        scan(step, 0.0, y, length=len(X))

    LowMemMCMC(BarkerMH(series), num_warmup=2, num_samples=4, store=store).run(KEY, X)
    run = open_run(store).select(sites=["scale"])
    with pytest.raises(ValueError, match="'level' was left out by select"):
        BatchedPredictive(series, run, return_sites=["y"])(KEY)
    with pytest.raises(ValueError, match="no draws of 'level', as it was left out by select"):
        log_likelihood(series, run, X)


@pytest.mark.full
def test_a_run_without_any_draws_is_not_taken_for_the_prior():
    with pytest.raises(ValueError, match="no draws of any site"):
        BatchedPredictive(model, fit(collect_fields={"z.*": "moments"}), num_samples=3)


@pytest.mark.full
def test_a_stored_deterministic_site_does_not_hide_new_data_from_the_log_likelihood():
    draws = fit().get_samples()
    latents = {name: draws[name] for name in ("beta", "sigma")}
    assert_identical(log_likelihood(model, draws, y=X), infer.log_likelihood(model, draws, y=X))
    copied = {name: np.array(values) for name, values in draws.items()}
    for given, x in ((draws, X + 1), (draws, X[:1]), (draws, X[:5]), (copied, X[:5])):
        expected = infer.log_likelihood(model, latents, x, x)["y"]
        np.testing.assert_allclose(log_likelihood(model, given, x, x)["y"], expected, 1e-5)


@pytest.mark.full
def test_a_fit_of_one_group_may_broadcast_and_cannot_be_indexed_for_others():
    def shops(count, shop=None):
        with numpyro.plate("shops", count):
            effect = numpyro.sample("effect", dist.Normal())
        numpyro.deterministic("mean", effect * X if shop is None else effect[shop])

    mcmc = LowMemMCMC(BarkerMH(shops), num_warmup=2, num_samples=4)
    mcmc.run(KEY, 1)
    draws = mcmc.get_samples()
    assert_identical(BatchedPredictive(shops, draws)(KEY, 12), Predictive(shops, draws)(KEY, 12))
    with pytest.raises(ValueError, match=r"'effect' have the shape \(1,\).*\(5,\).*indexes"):
        BatchedPredictive(shops, mcmc)(KEY, 5, np.array([0, 3]))


@pytest.mark.full
def test_new_latents_and_dropped_deterministic_sites_work_as_in_stock():
    draws = fit(collect_fields=["~z.mu"]).get_samples()
    assert_identical(
        *(cls(model, draws)(KEY, horizon=3) for cls in (BatchedPredictive, Predictive))
    )


def test_predictions_join_the_runs_store_by_chain_and_leave_the_run_alone(store):
    mcmc = fit(store=store)
    before = snapshot(store / "posterior")
    for if_exists in ("error", "overwrite"):
        predictive = BatchedPredictive(model, open_run(store), store=store, if_exists=if_exists)
        y = predictive(KEY)["y"]
    assert_identical(y, Predictive(model, mcmc.get_samples())(KEY)["y"])
    again = predictive(jax.random.key(1))
    tree, run = xarray.open_datatree(store, engine="zarr"), open_run(store)
    assert_identical(tree.posterior_predictive["y"].values, y.reshape(3, 6, 12))
    assert_identical(run.groups["posterior_predictive_1"].get_samples(), again)
    assert run.complete and snapshot(store / "posterior") == before
    with pytest.raises(FileExistsError, match="posterior_predictive"):
        BatchedPredictive(model, run, store=store)(KEY)
    with pytest.raises(ValueError, match="another run"):
        BatchedPredictive(model, fit(), store=store, group="predictions")(KEY)
