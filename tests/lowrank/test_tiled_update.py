"""Updating the factor a few rows at a time changes the memory, and not the result."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.infer import SVI, Trace_ELBO

from numpyro_lowmem import AutoLowRank, LowMemSVI, factored_adam
from numpyro_lowmem._lowrank import tiled_update
from numpyro_lowmem._svi import loop
from tests.support import KEY

DIM, RANK = 1003, 100


def model():
    x = numpyro.sample("x", dist.Normal().expand([DIM]))
    numpyro.sample("total", dist.Normal(x.sum(), 30), obs=3.0)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(loop, "_MIN_TILED_BYTES", 0)
    monkeypatch.setattr(tiled_update, "TILE_VALUES", 20 * RANK)
    monkeypatch.setattr("numpyro_lowmem._lowrank.gaussian._GRAM_VALUES", 1)


def make(svi_class, optimiser, particles=1):
    return svi_class(model, AutoLowRank(model, rank=RANK), optimiser, Trace_ELBO(particles))


def assert_same_fit(ours, stock):
    np.testing.assert_allclose(ours[1], stock[1], rtol=1e-4)
    for name, expected in stock[0].items():
        # Adam's first steps take the sign of gradients that may be only rounding.
        assert np.isclose(ours[0][name], expected, rtol=1e-3, atol=1e-5).mean() > 0.999, name


@pytest.mark.full_but("factored")
@pytest.mark.parametrize(
    "optimiser, particles",
    [
        (numpyro.optim.Adam(0.01), 1),
        (numpyro.optim.ClippedAdam(0.01, clip_norm=0.1), 3),
        (factored_adam(0.01), 1),
        (optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9)), 1),
    ],
    ids=["Adam", "ClippedAdam, 3 particles", "factored", "global norm"],
)
def test_run_matches_stock_with_no_temporary_as_large_as_the_factor(
    optimiser, particles, monkeypatch
):
    loops, compile_loop = [], loop.FitLoop.compile
    monkeypatch.setattr(loop.FitLoop, "compile", lambda s: loops.append(s) or compile_loop(s))
    ours, stock = (
        make(c, optimiser, particles).run(KEY, 5, progress_bar=False) for c in (LowMemSVI, SVI)
    )
    assert_same_fit((ours.params, ours.losses), (stock.params, stock.losses))
    assert loops[0]._compiled.memory_analysis().temp_size_in_bytes < 4 * DIM * RANK


@pytest.mark.full
@pytest.mark.parametrize("method", ["update", "stable_update"])
def test_single_steps_match_stock_and_leave_the_old_state_alone(method):
    results = []
    for svi in (make(cls, numpyro.optim.Adam(0.01)) for cls in (LowMemSVI, SVI)):
        step = getattr(svi, method) if isinstance(svi, LowMemSVI) else jax.jit(getattr(svi, method))
        first = state = svi.init(KEY)
        for _ in range(3):
            state, loss = step(state)
        assert not svi.get_params(first)["auto_cov_factor"].any()
        results.append((svi.get_params(state), loss))
    assert_same_fit(*results)


@pytest.mark.full
def test_the_best_params_are_kept_exactly():
    svi = make(LowMemSVI, numpyro.optim.Adam(0.3))
    result = svi.fit(KEY, 12, keep_best=True, smoothing=1)
    assert result.best_step == np.argmin(result.losses) > 0
    then = make(LowMemSVI, numpyro.optim.Adam(0.3)).fit(
        KEY, result.best_step, keep_best=True, smoothing=1
    )
    jax.tree.map(np.testing.assert_array_equal, result.params, svi.get_params(then.state))
