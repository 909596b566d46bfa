"""The export to xarray and ArviZ."""

import arviz as az
import numpy as np
import pytest
from numpyro import infer

from numpyro_lowmem import BatchedPredictive, LowMemMCMC, log_likelihood, open_run
from numpyro_lowmem._store import reader
from tests.support import KEY, X, Y, assert_identical, regression, walk

FIELDS = ("potential_energy", "num_steps", "accept_prob", "adapt_state.step_size", "energy")


@pytest.fixture(scope="module")
def mcmc(tmp_path_factory):
    store = tmp_path_factory.mktemp("fit") / "run.zarr"
    mcmc = LowMemMCMC(
        infer.NUTS(regression), num_warmup=40, num_samples=30, num_chains=3, store=store
    )
    mcmc.warmup(KEY, X, Y, collect_warmup=True, extra_fields=FIELDS)
    mcmc.run(KEY, X, Y, extra_fields=FIELDS)
    BatchedPredictive(regression, mcmc, store=store, return_sites=["y"])(KEY, X, None)
    return mcmc


def test_it_has_arvizs_groups_and_names_and_the_plates_as_dims(mcmc):
    tree, extra = mcmc.to_datatree(log_likelihood=True), mcmc.get_extra_fields(True)
    assert set(tree.children) == {
        *("posterior", "sample_stats", "observed_data", "posterior_predictive", "log_likelihood"),
        *("warmup_posterior", "warmup_sample_stats"),
    }
    stats = {"diverging", "lp", "n_steps", "tree_depth", "acceptance_rate", "step_size", "energy"}
    assert set(tree.sample_stats.data_vars) == {*stats, "reached_max_tree_depth"}
    assert_identical(tree.sample_stats["lp"].values, -extra["potential_energy"])
    assert (tree.sample_stats["tree_depth"] == np.log2(extra["num_steps"]).astype(int) + 1).all()
    for group, site in [
        ("posterior", "mu"),
        ("posterior_predictive", "y"),
        ("log_likelihood", "y"),
    ]:
        assert tree[group][site].dims == ("chain", "draw", "rows")
    assert tree.observed_data["y"].dims == ("rows",)
    expected = infer.log_likelihood(regression, mcmc.get_samples(True), X, Y, batch_ndims=2)
    assert_identical(tree.log_likelihood["y"].values, expected["y"])


def test_a_run_needs_no_model_and_reads_only_what_is_selected(mcmc, monkeypatch):
    expected = np.asarray(mcmc.get_samples(True)["beta"])
    sizes, read = [], reader.DiskSource.read
    monkeypatch.setattr(
        reader.DiskSource, "read", lambda *a: sizes.append((x := read(*a)).size) or x
    )
    tree = open_run(mcmc.path).to_datatree(
        dims={"beta": ["term"]}, coords={"term": ["level", "slope"]}
    )
    assert tree.posterior["mu"].dims[-1] == "rows"
    sizes.clear()
    picked = tree.posterior["beta"].sel(term="slope", chain=[2, 0], draw=slice(20, 5, -3))
    assert_identical(picked.values, expected[[2, 0], 20:4:-3, 1])
    assert sizes == [12]


@pytest.mark.full
def test_groups_can_be_given_with_or_without_a_chain_axis(mcmc):
    likelihood = log_likelihood(regression, mcmc.get_samples(), X, Y)
    prior = BatchedPredictive(regression, num_samples=7)(KEY, X[:5], None)
    tree = mcmc.to_datatree(log_likelihood=likelihood, prior=prior, coords={"rows": X})
    assert tree.log_likelihood["y"].shape == (3, 30, 12) and tree.prior["y"].shape == (1, 7, 5)


@pytest.mark.parametrize(
    "settings, text",
    [
        ({"coords": {"rows": [1, 2]}}, "but it has 12"),
        ({"coords": {"row": X}}, "Did you mean 'rows'"),
        ({"dims": {"sigma": ["a"]}}, "it has shape"),
    ],
)
def test_labels_that_do_not_fit_are_refused(mcmc, settings, text):
    with pytest.raises(ValueError, match=text):
        mcmc.to_datatree(**settings)


def test_awkward_names_survive():
    mcmc = walk(num_chains=1, run=False)
    mcmc.run(KEY, init_params={"a/b": 0.0, "chain": np.zeros(2)})
    assert set(mcmc.to_datatree().posterior.data_vars) == {"a%2Fb", "%63hain"}


def test_from_numpyro_keeps_working(mcmc):
    data = az.from_numpyro(mcmc, log_likelihood=True)
    assert_identical(data.posterior["mu"].values, mcmc.get_samples(True)["mu"])
    assert data.log_likelihood["y"].shape == (3, 30, 12)
