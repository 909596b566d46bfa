"""Chunked models in stock's drivers and in ours, and after sampling."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import infer
from numpyro.infer import HMC, MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from numpyro.primitives import mutable

import numpyro_lowmem as lm
from numpyro_lowmem import chunked
from numpyro_lowmem._predict.loo_passes import PsisPasses
from numpyro_lowmem._tiling import chunk_loop, transform
from tests.chunked import forms
from tests.chunked.checks import assert_close
from tests.support import KEY, assert_same_run, stop_after

DATA = forms.make_data(37)
slow = pytest.mark.slow


def draws(cls, kernel, model, **settings):
    mcmc = cls(kernel(model), num_warmup=4, num_samples=4, progress_bar=False, **settings)
    mcmc.run(KEY, DATA)
    return mcmc.get_samples(True)


def hmc(model):
    return HMC(model, step_size=0.05, num_steps=2, trajectory_length=None, adapt_step_size=False)


def short_nuts(model):
    """A masked latent has no density, so its trees would grow until rounding has added up."""
    return NUTS(model, max_tree_depth=4)


@pytest.mark.full
@pytest.mark.parametrize(
    "cls, kernel, model, method",
    [
        (lm.LowMemMCMC, hmc, forms.latent_rows, "vectorized"),
        (MCMC, hmc, forms.mixture, "parallel"),
        pytest.param(lm.LowMemMCMC, NUTS, forms.mixture, "parallel", marks=slow),
        pytest.param(MCMC, short_nuts, forms.masked_and_scaled, "vectorized", marks=slow),
        pytest.param(lm.LowMemMCMC, infer.BarkerMH, forms.imputed, "sequential", marks=slow),
    ],
)
def test_the_draws_are_those_of_the_whole_model(cls, kernel, model, method, x64):
    settings = {"num_chains": 2, "chain_method": method}
    ours = draws(cls, kernel, chunked(model, "data", 16), **settings)
    assert_close(ours, draws(MCMC, kernel, model, **settings), 1e-7)


@pytest.mark.full
@pytest.mark.parametrize(
    "cls, guide, model",
    [
        (lm.LowMemSVI, autoguide.AutoNormal, forms.latent_rows),
        (lm.LowMemSVI, autoguide.AutoDiagonalNormal, forms.regression),
        (SVI, autoguide.AutoLaplaceApproximation, forms.regression),
        pytest.param(SVI, autoguide.AutoMultivariateNormal, forms.factors, marks=slow),
        pytest.param(SVI, autoguide.AutoDelta, forms.latent_rows, marks=slow),
        pytest.param(lm.LowMemSVI, lm.AutoLowRank, forms.masked_and_scaled, marks=slow),
    ],
)
def test_a_fit_is_that_of_the_whole_model(cls, guide, model, x64):
    def fitted(cls, model):
        own = guide(model, init_loc_fn=infer.init_to_feasible)
        result = cls(model, own, numpyro.optim.Adam(0.1), Trace_ELBO()).run(
            KEY, 5, DATA, progress_bar=False
        )
        if guide is autoguide.AutoDelta:
            return result.losses, result.params
        return result.losses, result.params, jax.jit(lambda p: own.quantiles(p, 0.9))(result.params)

    assert_close(fitted(cls, chunked(model, "data", 16)), fitted(cls, model), 1e-8)


def test_a_mean_field_loss_keeps_its_exact_divergences(x64):
    def guide(data):
        numpyro.sample("w", dist.Normal(0.1, 1).expand([forms.FEATURES]).to_event())
        numpyro.sample("spread", dist.Delta(0.7))
        with forms.rows_of(data):
            numpyro.sample("own", dist.Normal(data["y"], 1e-12))
            numpyro.sample("noise", dist.Delta(data["positive"]))

    def loss(model, guide):
        return jax.jit(lambda: infer.TraceMeanField_ELBO().loss(KEY, {}, model, guide, DATA))()

    ours, expected = chunked(forms.latent_rows, "data", 16), loss(forms.latent_rows, guide)
    assert_close([loss(ours, guide), loss(ours, chunked(guide, "data", 8))], [expected] * 2)


def test_a_module_may_have_state_that_owes_nothing_to_the_rows(x64):
    def model(data):
        """It asks for its params and its state as `flax_module` does."""
        scale, state = numpyro.param("scale"), mutable("state")
        assert (scale is None) == (state is None)
        if scale is None:
            scale, state = numpyro.param("scale", 1.0), mutable("state", {"calls": 0.0})
        state["calls"] = state["calls"] + 1
        numpyro.sample("y", dist.Normal(state["calls"], scale), obs=data["y"])

    def fitted(model):
        svi = SVI(model, lambda data: None, numpyro.optim.Adam(0.1), Trace_ELBO())
        result = svi.run(KEY, 3, DATA, progress_bar=False)
        return result.losses, result.state.mutable_state

    assert_close(fitted(chunked(model, "data", 16)), fitted(model))


def posterior(model, data, *front):
    rng = np.random.default_rng(0)
    trace = numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace(data)
    latents = {n: s for n, s in trace.items() if s["type"] == "sample" and not s["is_observed"]}
    return {n: rng.uniform(1, 1.2, (*front, *site["value"].shape)) for n, site in latents.items()}


def test_log_likelihoods_and_deterministic_sites_are_the_whole_models(x64):
    model = forms.latent_rows
    ours, samples = chunked(model, "data", 16), posterior(model, DATA, 5)
    expected = infer.log_likelihood(model, samples, DATA)
    for log_likelihood in infer.log_likelihood, lm.log_likelihood:
        assert_close(log_likelihood(ours, samples, DATA), expected)
    for predictive in Predictive, lm.BatchedPredictive:
        assert_close(predictive(ours, samples)(KEY, DATA)["twice"], 2 * samples["own"])


@pytest.mark.full
@pytest.mark.parametrize("cls", [Predictive, lm.BatchedPredictive])
def test_a_prediction_is_stocks_whatever_the_size(cls):
    def model(x, y=None):
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(1 + x))), obs=y)

    x = np.arange(29, dtype=np.float32)
    expected = Predictive(model, num_samples=5)(KEY, x)
    for size in (4, 16):
        assert_close(cls(chunked(model, size=size), num_samples=5)(KEY, x), expected, 1e-6)


@pytest.mark.filterwarnings("ignore:.*Pareto")
@pytest.mark.parametrize("model", [forms.latent_rows, pytest.param(forms.mixture, marks=slow)])
def test_loo_by_tiles_computes_each_observation_once(model, monkeypatch, x64):
    data, computed, one_pass = forms.make_data(300), [], PsisPasses._one_pass
    samples = posterior(model, data, 2, 50)
    if model is forms.mixture:
        samples = {"centres": samples["centres"], "shares": np.full((2, 50, 3), 1 / 3)}
    whole = lm.loo(model, samples, model_args=(data,), reff=1.0)

    def counted(self, mapper, *others):
        computed.append(mapper.function.results[0].size)
        return one_pass(self, mapper, *others)

    monkeypatch.setattr(PsisPasses, "_one_pass", counted)
    ours = chunked(model, "data", 32)
    tiled = lm.loo(ours, samples, model_args=(data,), reff=1.0, memory_budget="300KB")
    assert_close((tiled.elpd_i, tiled.pareto_k), (whole.elpd_i, whole.pareto_k), 1e-6)
    assert len(computed) > 1 and sum(computed) == 300


@pytest.mark.full
def test_a_resumed_run_keeps_its_default_size(store, monkeypatch):
    data, taken, usual = forms.make_data(37, dtype=np.float32), [], chunk_loop.run_pass

    def noted(own, rows, size, whole):
        taken.append(size)
        return usual(own, rows, size, whole)

    def run(cpu_bytes, size=None, **settings):
        monkeypatch.setattr(transform, "_CPU_BYTES", cpu_bytes)
        kernel = hmc(chunked(forms.regression, "data", size))
        mcmc = lm.LowMemMCMC(kernel, num_warmup=2, num_samples=8, block_size=2, **settings)
        mcmc.run(KEY, data)
        return mcmc

    run(128, store=store, callback=stop_after(2))
    with pytest.raises(lm.ResumeError, match="size was 8 and is 16"):
        run(128, 16, store=store, if_exists="resume")
    monkeypatch.setattr(chunk_loop, "run_pass", noted)
    resumed = run(256, store=store, if_exists="resume")
    assert 8 in taken
    assert_same_run(resumed, run(128))
