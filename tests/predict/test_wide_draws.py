"""Draws so wide that the budget has room for only one at a time."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive

from numpyro_lowmem import BatchedPredictive, loo, options
from numpyro_lowmem._map.mapper import Mapper
from numpyro_lowmem._store.writer import TableWriter
from tests.support import KEY, assert_identical

WIDTH, TIGHT = 500_000, "14MB"


def model(y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("u", dist.Normal().expand([WIDTH]))), obs=y)


def noting(events, name, method):
    def noted(*args):
        result = method(*args)
        events.append(name)
        return result

    return noted


def test_each_is_written_before_the_next_is_read(store, monkeypatch):
    draws, events = {"u": jax.random.normal(KEY, (5, WIDTH))}, []
    for owner, name in ((Mapper, "read"), (Mapper, "call"), (TableWriter, "write")):
        monkeypatch.setattr(owner, name, noting(events, name, getattr(owner, name)))
    with options(memory_budget=TIGHT):
        found = BatchedPredictive(model, draws, store=store)(KEY)
    assert [event for event in events if event != "call"] == ["read", "write"] * 5
    assert_identical(np.asarray(found["y"]), np.asarray(Predictive(model, draws)(KEY)["y"]))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*Pareto")
def test_loo_is_that_of_a_roomy_budget():
    draws, y = {"u": jax.random.normal(KEY, (1, 25, WIDTH))}, np.ones(WIDTH, "f4")
    tight, roomy = (
        loo(model, draws, model_args=(y,), memory_budget=budget) for budget in ("24MB", "1GB")
    )
    np.testing.assert_allclose(tight.elpd_i, roomy.elpd_i, 1e-5)
    np.testing.assert_allclose([tight.p, tight.se], [roomy.p, roomy.se], 1e-6)
