"""Draws that were sliced, selected or copied from a run are still known to be that run's."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import infer

from numpyro_lowmem import LowMemMCMC, concat, log_likelihood, loo, open_run
from tests.support import KEY, X, Y, regression


@pytest.mark.full
def test_thinned_draws_are_scored_on_the_new_data_and_an_override_stays():
    mcmc = LowMemMCMC(infer.BarkerMH(regression), num_warmup=2, num_samples=6, progress_bar=False)
    mcmc.run(KEY, X, Y)
    thinned = {name: draws[::2] for name, draws in mcmc.get_samples().items()}
    latents = {name: thinned[name] for name in ("beta", "sigma")}
    overridden = thinned | {"mu": thinned["mu"] + 1}
    for given, meant, rows in (
        (thinned, latents, 12),
        (thinned, latents, 1),
        (overridden, overridden, 12),
    ):
        call = X[:rows] + 1, Y[:rows]
        expected = infer.log_likelihood(regression, meant, *call)["y"]
        found = np.asarray(log_likelihood(regression, given, *call)["y"])
        np.testing.assert_allclose(found, expected, 1e-5, strict=True)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*Pareto")
def test_a_store_confirms_the_params_of_a_selection_and_of_a_join(store):
    def model(y):
        mean = numpyro.sample("mean", dist.Normal()) + numpyro.param("shift", 1.0)
        numpyro.sample("y", dist.Normal(mean), obs=y)

    mcmc = LowMemMCMC(infer.BarkerMH(model), num_warmup=20, num_samples=60, store=store)
    mcmc.run(KEY, Y)
    halves = [open_run(store).select(draws=part) for part in (slice(30), slice(30, None))]
    for run in (halves[0], concat(halves, "draw")):
        given = loo(model, run, model_args=(Y,), params={"shift": 1.0})
        assert loo(model, run, model_args=(Y,)).elpd == given.elpd
        with pytest.raises(ValueError, match="param 'shift'.*not the model"):
            loo(model, run, model_args=(Y,), params={"shift": 3.0})
