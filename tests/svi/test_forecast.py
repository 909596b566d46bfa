"""Forecasts and timings of `LowMemSVI`."""

import gc
import re

import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Trace_ELBO, autoguide

from numpyro_lowmem import AutoLowRank, LowMemSVI, options
from numpyro_lowmem._runtime import devices, forecast
from tests.support import KEY, assert_identical, regression


def wide(size):
    numpyro.sample("x", dist.Normal().expand([size]))


def fitter(model, guide):
    return LowMemSVI(model, guide, numpyro.optim.Adam(0.1), Trace_ELBO())


def test_a_forecast_leaves_even_a_wrapped_guide_as_it_was(monkeypatch):
    monkeypatch.delattr(gc, "get_objects")  # it misses whatever `gc.freeze` has put away

    def fit(forecasts):
        guide = autoguide.AutoNormal(regression)
        svi = fitter(regression, lambda: guide())
        assert not forecasts or svi.forecast().sites["beta_auto_loc"].shape == (2,)
        result = svi.run(KEY, 5)
        assert (svi.timing.steps, svi.timing.gradients, svi.timing.device) == (5, 5, "cpu:0")
        assert min(svi.timing.setup, svi.timing.compiling, svi.timing.sampling) > 0
        return result.params

    assert_identical(fit(True), fit(False))


@pytest.mark.full
def test_a_rank_that_cannot_fit_is_forecast_without_its_factor_and_the_one_offered_fits():
    with options(memory_budget="100MB"):
        found = fitter(wide, AutoLowRank(wide, rank=50_000)).forecast(100_000)
        assert found.sites["auto_cov_factor"].nbytes == 3 * 4 * 100_000 * 50_000
        assert not found.fits and f"rank={found.rank}" in str(found)
        assert "memory_budget is 95.4 MiB" in str(found)
        assert fitter(wide, AutoLowRank(wide, rank=found.rank)).forecast(100_000).fits
        fitter(wide, AutoLowRank(wide, rank=found.rank)).init(KEY, 100_000)
        with pytest.raises(MemoryError):
            fitter(wide, AutoLowRank(wide, rank=found.rank + 1)).init(KEY, 100_000)


@pytest.mark.full
def test_the_rank_that_a_refusal_offers_fits_its_forecast(monkeypatch):
    monkeypatch.setattr(forecast, "available_memory", lambda: 20 * 2**30)
    monkeypatch.setattr(devices, "available_memory", lambda: 20 * 2**30)
    with pytest.raises(MemoryError, match="20.0 GiB is free") as refusal:
        fitter(wide, AutoLowRank(wide, rank=50_000)).run(KEY, 1, 50_000)
    offered = int(re.search(r"would fit is (\d+)", str(refusal.value))[1])
    assert fitter(wide, AutoLowRank(wide, rank=offered)).forecast(50_000).fits
    found = fitter(wide, AutoLowRank(wide, rank=50_000)).forecast(50_000)
    assert found.rank == pytest.approx(offered, rel=0.05)


def test_a_dense_guide_that_cannot_fit_is_forecast_too():
    found = fitter(wide, autoguide.AutoMultivariateNormal(wide)).forecast(1_000_000)
    assert not found.fits and "AutoLowRank" in str(found)
