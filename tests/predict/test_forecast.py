"""Forecasts, timings and threads of `BatchedPredictive`."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive

from numpyro_lowmem import BatchedPredictive
from numpyro_lowmem._map import mapper
from numpyro_lowmem._memory import estimate
from numpyro_lowmem._predict import memory
from numpyro_lowmem._store.location import Location
from tests.support import KEY, assert_identical


def model(size):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())).expand([size]))


def test_a_forecast_gives_the_bytes_that_the_call_then_stores(store):
    predictive = BatchedPredictive(model, num_samples=100, store=store)
    found = predictive.forecast(10_000)
    assert not store.exists() and found.sites["y"].nbytes == 4_000_000
    predictive(KEY, 10_000)
    assert found.disk_bytes == pytest.approx(Location(store).used_bytes(), rel=0.02)
    assert (predictive.timing.steps, predictive.timing.device) == (100, "cpu:0")


@pytest.mark.full
def test_too_many_predictions_are_offered_as_moments(store):
    found = BatchedPredictive(model, num_samples=10**7, store=store).forecast(10**6)
    assert not found.fits and found.collect_fields == {"y": "moments"}


def test_a_forecast_never_offers_to_drop_every_result():
    predictive = BatchedPredictive(model, {"mu": np.zeros(100, "f4")}, memory_budget="250kB")
    found = predictive.forecast(10_000)
    assert found.where == "a temporary store" and found.collect_fields is None


def test_a_draw_that_cannot_fit_is_refused(monkeypatch):
    for module in (memory, estimate):
        monkeypatch.setattr(module, "available_memory", lambda: 10**5)
    with pytest.raises(MemoryError, match="not started"):
        BatchedPredictive(model, num_samples=5)(KEY, 100_000)


@pytest.mark.full
def test_batches_that_run_at_the_same_time_come_back_in_order(monkeypatch):
    monkeypatch.setattr(mapper, "usable_cores", lambda: 3)
    predictive = BatchedPredictive(model, num_samples=101, batch_size=2)
    assert_identical(predictive(KEY, 500), Predictive(model, num_samples=101)(KEY, 500))
    assert predictive.timing.workers == 3
