"""Deterministic sites that are rebuilt from the latents."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, BarkerMH, Predictive

from numpyro_lowmem import (
    BatchedPredictive,
    DrawArray,
    LowMemMCMC,
    LowMemWarning,
    open_run,
    summary,
)
from numpyro_lowmem._cli import main
from numpyro_lowmem._store import host
from tests.support import KEY, X, Y, assert_identical, regression

SIZE = {"num_warmup": 50, "num_samples": 30, "num_chains": 2, "chain_method": "sequential"}


def fit(rules, model=regression, **settings):
    mcmc = LowMemMCMC(BarkerMH(model), collect_fields=rules, **SIZE, **settings)
    mcmc.run(KEY, X, Y)
    return mcmc


@pytest.fixture(scope="module")
def mcmc(tmp_path_factory):
    return fit({"z.mu": "recompute"}, store=tmp_path_factory.mktemp("fit") / "run.zarr")


@pytest.fixture(scope="module")
def stock():
    stock = MCMC(BarkerMH(regression), progress_bar=False, **SIZE)
    stock.run(KEY, X, Y)
    return stock


def test_it_is_not_stored_and_reads_as_if_it_were(mcmc, stock):
    assert not (mcmc.path / "posterior" / "mu").exists()
    opened = open_run(
        mcmc.path, model=regression, model_args=[jnp.asarray(X)], model_kwargs={"y": Y}
    )
    for reader in (mcmc, opened, pickle.loads(pickle.dumps(mcmc))):
        for grouped in (False, True):
            ours, expected = reader.get_samples(grouped), stock.get_samples(grouped)
            assert list(ours) == list(expected)
            np.testing.assert_allclose(ours["mu"], expected["mu"], atol=1e-6)


@pytest.mark.full
def test_a_large_one_is_lazy_and_is_computed_once_for_a_summary(mcmc, stock, monkeypatch):
    monkeypatch.setattr(host, "LOADED_SITE_BYTES", 0)
    run = open_run(mcmc.path, model=regression, model_args=(X, Y), memory_budget="4kB")
    mu, expected = run.get_samples(True)["mu"], np.asarray(stock.get_samples(True)["mu"])
    assert isinstance(mu, DrawArray)
    for index in [(1, slice(3, 25, 7)), (slice(None), [29, 0], 5), (0, 4, [1, 2])]:
        np.testing.assert_allclose(mu[index], expected[index], atol=1e-6)
    np.testing.assert_allclose(np.median(mu, (0, 1)), np.median(expected, (0, 1)), atol=1e-6)
    np.testing.assert_allclose(summary(run)["mu"]["mean"], expected.mean((0, 1)), atol=1e-5)


@pytest.mark.full
def test_without_the_model_it_says_what_it_needs_and_the_rest_works(mcmc, stock, capsys):
    run = open_run(mcmc.path)
    with pytest.raises(ValueError, match=r"open_run\(path, model=model"):
        run.get_samples()["mu"][0]
    predicted = BatchedPredictive(regression, run)(KEY, X, None)
    assert_identical(predicted, Predictive(regression, stock.get_samples())(KEY, X, None))
    assert main(["summary", "--deterministic", "--rank-normalized", str(mcmc.path)]) == 0
    text = capsys.readouterr().out
    assert "ess_bulk" in text and "beta[1]" in text and "give open_run the model: 'mu'" in text


@pytest.mark.parametrize(
    "model, args",
    [
        (regression, (X, Y + 1e-5)),
        (regression, (Y, X)),
        (lambda x, y: regression(2 * x, y), (X, Y)),
    ],
)
def test_another_model_or_other_data_is_refused(mcmc, model, args):
    with pytest.raises(ValueError, match="not the model and data of the run"):
        open_run(mcmc.path, model=model, model_args=args)


@pytest.mark.full
@pytest.mark.parametrize(
    "rules, text",
    [
        ({"z.mu": "recompute", "z.sigma": False}, "without the draws of the latent 'sigma'"),
        ({"z.mu": "recompute", "z.beta": "moments"}, "without the draws of the latent 'beta'"),
        ({"z.sigma": "recompute"}, "it is a latent"),
        ({"accept_prob": "recompute"}, "only a deterministic site"),
    ],
)
def test_it_is_refused_where_it_cannot_work(rules, text):
    with pytest.raises(ValueError, match=text):
        fit(rules)


def test_it_is_refused_for_a_site_that_is_random_given_the_latents():
    def model(x, y):
        w = numpyro.param("w", lambda key: dist.Normal().sample(key))
        numpyro.deterministic("mu", w * numpyro.sample("z", dist.Normal()))

    with pytest.raises(ValueError, match="follows from the latents"):
        fit({"z.mu": "recompute"}, model)


def test_it_is_refused_for_a_random_site_that_happens_to_agree_at_the_start():
    def model(x, y):
        w = numpyro.param("w", lambda key: dist.Normal().sample(key))
        numpyro.deterministic("mu", w * jnp.maximum(numpyro.sample("z", dist.Normal(9)) - 5, 0))

    with pytest.raises(ValueError, match="follows from the latents"):
        fit({"z.mu": "recompute"}, model)


@pytest.mark.full
def test_it_warns_of_a_narrowed_latent():
    with pytest.warns(LowMemWarning, match="rounded draws of 'beta'"):
        fit({"z.mu": "recompute", "z.beta": "float16"})


@pytest.mark.full
def test_changing_the_data_after_the_run_does_not_change_its_sites():
    data = {"x": X.copy(), "y": Y.copy()}
    mcmc = LowMemMCMC(
        BarkerMH(lambda: regression(**data)), collect_fields={"z.mu": "recompute"}, **SIZE
    )
    mcmc.run(KEY)
    data["x"] *= 10
    data["y"] = Y + 100
    draws = mcmc.get_samples()
    np.testing.assert_allclose(draws["mu"], draws["beta"] @ np.stack([X**0, X]), atol=1e-5)
    with pytest.warns(LowMemWarning, match="observed_data is left out"):
        assert "observed_data" not in mcmc.to_datatree().children
        with pytest.raises(ValueError, match=r"has changed since the run \(data\['x'\]"):
            mcmc.to_datatree(log_likelihood=True)


@pytest.mark.parametrize(
    "arguments, text", [((X, Y, 1), "cannot be called with"), (X, "must be a tuple")]
)
def test_arguments_that_do_not_fit_the_model_are_named(mcmc, arguments, text):
    with pytest.raises(TypeError, match=text):
        open_run(mcmc.path, model=regression, model_args=arguments)
