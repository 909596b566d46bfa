"""What a named store keeps for checking a fit later."""

import warnings
from pathlib import Path

import numpy as np
import numpyro
import pytest
import xarray
from numpyro.infer import MCMC, NUTS, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

from numpyro_lowmem import LowMemMCMC, LowMemSVI, open_run
from tests.support import KEY, X, Y, assert_identical, assert_same_run, regression, stop_after, walk

FIELDS = {"energy": "energy", "num_steps": "n_steps", "accept_prob": "acceptance_rate"}
FIELDS |= {"adapt_state.step_size": "step_size", "potential_energy": "lp"}


def sampled(cls=LowMemMCMC, extra_fields=(), **settings):
    kernel = NUTS(regression, max_tree_depth=2)
    mcmc = cls(kernel, num_warmup=20, num_samples=20, progress_bar=False, **settings)
    mcmc.run(KEY, X, Y, extra_fields=extra_fields)
    return mcmc


@pytest.mark.full
def test_it_has_the_statistics_the_plates_the_timing_and_if_asked_the_data(store):
    stopped = sampled(store=store, block_size=5, callback=stop_after(5))
    tree = open_run(store).to_datatree()
    assert "observed_data" not in tree.children and 0 < tree.posterior.sizes["draw"] < 20
    assert 0 < open_run(store).timing.total <= stopped.timing.total

    mcmc, run = sampled(store=store, if_exists="resume", keep_observed=True), open_run(store)
    assert list(mcmc.get_extra_fields()) == list(run.get_extra_fields()) == ["diverging"]
    assert run.timing.steps == mcmc.timing.steps
    stock = sampled(MCMC, tuple(FIELDS))
    assert_identical(run.get_samples(), stock.get_samples())
    run.save(copy := store.with_name("copy.zarr"))
    for tree in (run.to_datatree(), open_run(copy).to_datatree(), mcmc.to_datatree()):
        for field, values in stock.get_extra_fields(True).items():
            found = tree.sample_stats[FIELDS.get(field, field)]
            np.testing.assert_array_equal(found, -values if found.name == "lp" else values)
        is_full = tree.sample_stats["reached_max_tree_depth"]
        assert is_full.any() and (is_full == (tree.sample_stats["n_steps"] > 1)).all()
        assert tree.posterior["mu"].dims[2:] == tree.observed_data["y"].dims == ("rows",)
        np.testing.assert_array_equal(tree.observed_data["y"], Y)


def test_keeping_the_data_needs_a_store_and_a_model(store):
    with pytest.raises(ValueError, match="needs a store"):
        walk(keep_observed=True)
    with pytest.raises(ValueError, match="needs a kernel with a model"):
        walk(keep_observed=True, store=store)


@pytest.mark.full_but("True")
@pytest.mark.parametrize("keep_best", [False, True])
def test_a_fits_params_are_read_without_the_model(keep_best, store):
    svi = LowMemSVI(regression, AutoNormal(regression), numpyro.optim.Adam(0.05), Trace_ELBO())
    result = svi.fit(KEY, 20, store=store, keep_best=keep_best, smoothing=2)
    assert_identical(open_run(store).get_params(), result.params)


def test_a_run_has_no_params(store):
    assert_same_run(walk(store=store).to_run(), walk(MCMC))
    with pytest.raises(ValueError, match="has no params"):
        open_run(store).get_params()


def test_arviz_is_told_the_version_of_numpyro_that_made_the_draws(store, tmp_path, monkeypatch):
    def versions(tree):
        return {group.attrs["inference_library_version"] for group in tree.children.values()}

    made_by, in_memory, _ = numpyro.__version__, walk(), walk(store=store)
    monkeypatch.setattr(numpyro, "__version__", "9.9")
    with warnings.catch_warnings(action="ignore"):
        loaded = walk(store=store, if_exists="resume")
    open_run(store).select(draws=slice(5)).save(tmp_path / "copy.zarr")
    for run in (in_memory, loaded, open_run(store), open_run(tmp_path / "copy.zarr")):
        assert versions(run.to_datatree()) == {made_by}
    assert versions(xarray.open_datatree(store, engine="zarr")) == {made_by}
    released = open_run(Path(__file__).parents[1] / "fixtures/format-1.zarr", 0)
    assert versions(released.to_datatree()) == {"0.22.0"}
