"""Predicting from a run: its missing latents, and its own store."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray
from numpyro.infer import BarkerMH, Predictive

from numpyro_lowmem import BatchedPredictive, LowMemMCMC, LowMemWarning, open_run
from tests.support import KEY, X, assert_identical, regression, snapshot


def model(x=X, y=None, horizon=0):
    regression(x, y)
    if horizon:
        numpyro.sample("future", dist.Normal().expand([horizon]))


def fit(extra_fields=(), **settings):
    mcmc = LowMemMCMC(BarkerMH(model), num_warmup=5, num_samples=6, num_chains=3, **settings)
    mcmc.run(KEY, y=X, extra_fields=extra_fields)
    return mcmc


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
    with pytest.warns(LowMemWarning, match="'sigma' was left out"):
        BatchedPredictive(model, {name: values[::2] for name, values in draws.items()})(KEY)
    # Giving it a value is no redraw.
    BatchedPredictive(numpyro.handlers.condition(model, {"sigma": 1.0}), draws)(KEY)
    BatchedPredictive(model, {**draws, "sigma": np.ones(18)})(KEY)


def test_a_latent_dropped_the_stock_way_only_warns():
    draws = fit(extra_fields=("~z.sigma",)).get_samples()
    with pytest.warns(LowMemWarning, match="drawn from its prior"):
        assert_identical(BatchedPredictive(model, draws)(KEY), Predictive(model, draws)(KEY))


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
